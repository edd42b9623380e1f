"""The size and the error of a weight at all channel ranks, and choices made from such tables.

`hosvd` looks for one point that meets a target. A budget for a network needs the whole frontier of
each layer, and may leave a mode whole to save its factor.
"""

import heapq
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from nmode.algebra.implicit import resolution
from nmode.algebra.subspace import spectrum
from nmode.operands.in_memory import in_memory_operand
from nmode.tucker.ranks import tails
from nmode_backends import backend_of

Ranks = tuple[int | None, int | None]


def inputs_last(weight: torch.Tensor) -> torch.Tensor:
    """The same weight with the kernel between the channels in memory, where it slows no matmul."""
    return weight.movedim(2, -1).contiguous().movedim(-1, 2)


class RankTable:
    """The size and the error of a weight at every pair of ranks, from one HOSVD.

    Truncating the HOSVD loses exactly the squares of the core's entries that are cut off.

    Args:
        max_error: The smallest error that will be asked for, which decides the digits needed.

    Attributes:
        bases: All singular vectors of the output mode and, for a convolution, of the input mode.
        parameters: At (i, j), for ranks (i + 1, j + 1). The last row and column stand for None.
        errors: Likewise. They include the rounding to the weight's type.
    """

    def __init__(self, weight: torch.Tensor, max_error: float = 1.0) -> None:
        groups, outputs, inputs, *kernel = weight.shape
        backend, self.dtype, is_linear = backend_of(weight), weight.dtype, not kernel
        with backend.fitting(weight.device):
            operand = in_memory_operand(backend, inputs_last(weight), batch_dims=1)
            tight = max_error**2 < resolution(operand.xp, operand.dtype)
            spectra = [spectrum(operand, mode, lambda _: tight) for mode in range(2 - is_linear)]
            self.bases = [vectors(squares.shape[-1]) for squares, vectors in spectra]
            core = operand.project([*self.bases, *[None] * (weight.ndim - 1 - len(self.bases))])
            shares = (operand.scale * operand.energy / operand.scale.max()) ** 2
            squares = (core.abs() ** 2).reshape(*core.shape[:3], -1).sum(-1)
            cells = backend.to_numpy((shares[:, None, None] * squares).sum(0)).astype(np.float64)
        if is_linear:
            cells = cells.sum(axis=1, keepdims=True)
        lost = tails(cells.sum(axis=1))[:, None] + np.cumsum(tails(cells), axis=0)
        rounding = max(torch.finfo(weight.dtype).eps, 16 * torch.finfo(core.dtype).eps)
        self.errors = np.pad(np.sqrt(lost / (cells.sum() or 1)), (0, 1), "edge") + rounding
        self.errors[-1, -1] = 0

        rows, columns = (np.arange(1, size + 2) for size in cells.shape)
        out_factor, in_factor = rows * outputs, columns * inputs
        rows[-1], columns[-1], out_factor[-1], in_factor[-1] = outputs, inputs, 0, 0
        core_sizes = np.outer(rows, columns) * math.prod(kernel)
        self.parameters = groups * (core_sizes + out_factor[:, None] + in_factor)
        if is_linear:
            self.errors, self.parameters = self.errors[:, -1:], self.parameters[:, -1:]

    def ranks_at(self, cell: Any) -> Ranks:
        """The ranks of a cell, counted row by row."""
        rows, columns = self.errors.shape
        i, j = divmod(int(cell), columns)
        return i + 1 if i + 1 < rows else None, j + 1 if j + 1 < columns else None

    def frontier(self) -> np.ndarray:
        """The cells that no other matches in both size and error, from smallest to exact."""
        cells = np.argsort(self.parameters, axis=None, kind="stable")
        errors = self.errors.flat[cells]
        cells = cells[errors < np.minimum.accumulate(np.r_[np.inf, errors[:-1]])]
        return np.extract(np.diff(self.parameters.flat[cells], append=np.inf) > 0, cells)

    def smallest(self, max_error: float, bounds: Ranks = (None, None)) -> Ranks:
        """The fewest parameters that meet `max_error`, with ranks of at most `bounds`."""
        window = np.zeros(self.errors.shape, dtype=bool)
        window[: bounds[0], : bounds[1]] = True
        allowed = window & (self.errors <= max_error)
        if not allowed.any():
            raise ValueError(
                f"max_error={max_error:g} is out of reach: at these ranks and in "
                f"{self.dtype}, it must be at least {self.errors[window].min():.3g}"
            )
        return self.ranks_at(np.argmin(np.where(allowed, self.parameters, np.inf)))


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
