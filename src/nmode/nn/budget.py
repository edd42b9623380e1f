"""Shares a number of parameters among layers."""

import heapq
from collections.abc import Sequence

import numpy as np

from nmode.nn.channels import Ranks, RankTable


def share_parameters(tables: Sequence[RankTable], budget: float) -> list[Ranks]:
    """Choose ranks for each table, with at most `budget` parameters in all.

    The aim is the largest product of the shares of their squared norms that the weights keep. It
    spares small layers, which cost little, and never gives up a layer for the sake of the others.
    All start at their smallest, and the growth that gains most for each parameter is taken next.
    """
    frontiers = [table.frontier() for table in tables]
    sizes = [table.parameters.flat[cells] for table, cells in zip(tables, frontiers, strict=True)]
    kept = [
        np.log(np.maximum(1 - table.errors.flat[cells] ** 2, 1e-12))
        for table, cells in zip(tables, frontiers, strict=True)
    ]
    steps, spare = [0] * len(tables), budget - sum(size[0] for size in sizes)
    offers: list[tuple[float, int, int]] = []

    def offer(layer: int) -> None:
        now, size = steps[layer], sizes[layer]
        within = slice(now + 1, np.searchsorted(size, size[now] + spare, "right"))
        gains = (kept[layer][within] - kept[layer][now]) / (size[within] - size[now])
        if gains.size:
            heapq.heappush(offers, (-gains.max(), layer, now + 1 + int(gains.argmax())))

    for layer in range(len(tables)):
        offer(layer)
    while offers:
        _, layer, step = heapq.heappop(offers)
        cost = sizes[layer][step] - sizes[layer][steps[layer]]
        if cost <= spare:
            steps[layer], spare = step, spare - cost
        offer(layer)
    return [
        t.ranks_at(cells[step]) for t, cells, step in zip(tables, frontiers, steps, strict=True)
    ]
