"""What a weight costs at each pair of ranks, and how several weights share a budget.

A table has the ranks (i + 1, j + 1) at (i, j). Its last row and column stand for None, which leaves
a mode whole and saves its factor. A matrix has that last column only.
"""

import heapq
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

Ranks = tuple[int | None, int | None]


def cost_table(
    shape: Sequence[int], cells: tuple[int, ...], positions: Sequence[int] = (1, 1)
) -> np.ndarray:
    """The parameters of a (groups, outputs, inputs, *kernel) weight, in a table of shape `cells`.

    Given how many `positions` the layer's outputs and inputs have, it is the multiply-adds.
    """
    groups, outputs, inputs, *kernel = shape
    rows, columns = (np.arange(1, size + 1) for size in cells)
    out_factor, in_factor = rows * outputs, columns * inputs
    rows[-1], columns[-1], out_factor[-1], in_factor[-1] = outputs, inputs, 0, 0
    at_outputs = np.outer(rows, columns) * math.prod(kernel) + out_factor[:, None]
    return groups * (positions[0] * at_outputs + positions[1] * in_factor)


def ranks_at(cell: Any, cells: tuple[int, ...]) -> Ranks:
    """The ranks of a cell, counted row by row, in a table of shape `cells`."""
    i, j = divmod(int(cell), cells[1])
    return i + 1 if i + 1 < cells[0] else None, j + 1 if j + 1 < cells[1] else None


class Frontier(NamedTuple):
    """The ranks that no others match in both cost and loss, from the cheapest to the exact."""

    ranks: list[Ranks]
    costs: np.ndarray
    losses: np.ndarray


def frontier(costs: np.ndarray, losses: np.ndarray) -> Frontier:
    """The frontier of two tables. An infinite loss rules a cell out."""
    cells = np.argsort(costs, axis=None, kind="stable")
    ordered = losses.flat[cells]
    cells = cells[ordered < np.minimum.accumulate(np.r_[np.inf, ordered[:-1]])]
    cells = np.extract(np.diff(costs.flat[cells], append=np.inf) > 0, cells)
    return Frontier(
        [ranks_at(c, costs.shape) for c in cells], costs.flat[cells], losses.flat[cells]
    )


def share(frontiers: dict[str, Frontier], budget: float) -> dict[str, Ranks]:
    """The ranks of the weights to factorize, for a small sum of losses within `budget`.

    All start at their cheapest, and the growth that gains most for its cost is taken next.
    """
    steps = dict.fromkeys(frontiers, 0)
    spare = budget - sum(line.costs[0] for line in frontiers.values())
    offers: list[tuple[float, str, int]] = []

    def offer(name: str) -> None:
        now, (_, costs, losses) = steps[name], frontiers[name]
        within = slice(now + 1, np.searchsorted(costs, costs[now] + spare, "right"))
        slopes = (losses[within] - losses[now]) / (costs[within] - costs[now])
        if slopes.size:
            heapq.heappush(offers, (slopes.min(), name, now + 1 + int(slopes.argmin())))

    for name in frontiers:
        offer(name)
    while offers:
        _, name, step = heapq.heappop(offers)
        cost = frontiers[name].costs[step] - frontiers[name].costs[steps[name]]
        if cost <= spare:
            steps[name], spare = step, spare - cost
        offer(name)
    chosen = {name: frontiers[name].ranks[step] for name, step in steps.items()}
    return {name: ranks for name, ranks in chosen.items() if any(ranks)}


def share_within(frontiers: dict[str, Frontier], limit: float) -> dict[str, Ranks]:
    """The ranks of the weights to factorize, none with a loss above `limit`.

    As in `share`, all weights pay one price in loss for a unit of cost. It is the price at which
    the first of them would pass the limit.
    """
    firsts = {name: int(np.argmax(line.losses <= limit)) for name, line in frontiers.items()}
    lines = {name: line for name, line in frontiers.items() if any(line.ranks[firsts[name]])}
    price = min((_price_to_pass(line, firsts[name]) for name, line in lines.items()), default=0.0)
    chosen = {}
    for name, (ranks, costs, losses) in lines.items():
        first = firsts[name]
        # Measured from the cheapest, so that a tie at the very price goes to it.
        gains = (losses[first] - losses[first + 1 :]) / (costs[first + 1 :] - costs[first])
        step = (
            first if gains.max() <= price else first + np.argmin((losses + price * costs)[first:])
        )
        chosen[name] = ranks[step]
    return {name: ranks for name, ranks in chosen.items() if any(ranks)}


def _price_to_pass(line: Frontier, step: int) -> float:
    """The least price at which a weight has come down to `step`, and would go further."""
    with np.errstate(invalid="ignore"):  # at the step itself
        slopes = (line.losses[step] - line.losses) / (line.costs - line.costs[step])
    return float(max(slopes[step + 1 :].max(), slopes[:step].min(initial=np.inf)))


def budget_for(
    frontiers: dict[str, Frontier], total: int, dense: int, goal: str, factor: float
) -> float:
    """What weights that cost `dense` may cost, if the `total` is to fall by `factor`."""
    untouched = total - dense
    least = untouched + sum(int(line.costs[0]) for line in frontiers.values())
    if least > total / factor:
        unit = "parameters" if goal == "ratio" else "multiply-adds"
        raise ValueError(
            f"{goal}={factor:g} is out of reach: it can be {total / least:.4g} at most, since "
            f"{untouched:,} of the {total:,} {unit} are not in weights that can be factorized"
        )
    return total / factor - untouched
