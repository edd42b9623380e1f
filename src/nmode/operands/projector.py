"""Projections of a dense tensor on bases, which share their pass over the data."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from nmode.algebra.arrays import adjoint
from nmode.algebra.products import multiply_modes
from nmode_backends import Array, Backend


class _Partial(NamedTuple):
    """The tensor projected on `basis` along one axis."""

    axis: int
    basis: Array
    values: Array


class Projector:
    """Computes x ×_n bases[n]^H, and keeps the first product while its basis is the same.

    Args:
        x: The tensor in C order, with the modes of `order` last. Any axes before them are a batch.
        order: The mode that each axis of `x` stands for.
        gain: A number for each item of the batch, which multiplies the results, or None.
        budget: The most entries of the first product, for each item.
    """

    def __init__(
        self, backend: Backend, x: Array, order: Sequence[int], gain: Array | None, budget: int
    ) -> None:
        self.backend, self.x, self.order, self.gain, self.budget = backend, x, order, gain, budget
        self.shape = tuple(x.shape[-len(order) :])
        self.partial: _Partial | None = None

    def forget(self) -> None:
        """Free the product that is kept."""
        self.partial = None

    def __call__(self, bases: Sequence[Array | None]) -> Array:
        """Project on at least one basis. The result's axes are in the order of those of x."""
        xp, given = self.backend.xp, [bases[mode] for mode in self.order]
        matrices: list[Array] = [None if basis is None else adjoint(xp, basis) for basis in given]
        if self.partial is None or given[self.partial.axis] is not self.partial.basis:
            self.forget()
            ranks = tuple([0 if basis is None else basis.shape[-1] for basis in given])
            axis, slabs = _plan(self.shape, self.order, ranks, self.budget)
            if self.gain is not None:
                matrices[axis] = matrices[axis] * self.gain[..., None, None]
            if slabs:
                return self._in_slabs(matrices, slabs)
            first = [matrix if n == axis else None for n, matrix in enumerate(matrices)]
            self.partial = _Partial(axis, given[axis], multiply_modes(self.backend, self.x, first))
        matrices[self.partial.axis] = None
        return multiply_modes(self.backend, self.partial.values, matrices)

    def _in_slabs(self, matrices: Sequence[Array | None], count: int) -> Array:
        """The projection, from about `count` slabs along the slowest axis."""
        axis = next(n for n, size in enumerate(self.shape) if size > 1)
        size, after = self.shape[axis], [slice(None)] * (len(self.shape) - axis - 1)
        step, whole, cut = math.ceil(size / count), matrices[axis], list(matrices)
        parts: list[Array] = []
        for start in range(0, size, step):
            rows = slice(start, min(start + step, size))
            cut[axis] = None if whole is None else whole[..., rows]
            part = multiply_modes(self.backend, self.x[(..., rows, *after)], cut)
            parts.append(parts.pop() + part if parts and whole is not None else part)
        return self.backend.xp.concat(parts, axis=axis - len(self.shape))


@lru_cache(maxsize=1024)
def _plan(
    shape: tuple[int, ...], order: tuple[int, ...], ranks: tuple[int, ...], budget: int
) -> tuple[int, int]:
    """The axis to start at, and the slabs for a product over the budget. Rank 0 skips an axis."""
    entries = {n: math.prod(shape) // shape[n] * rank for n, rank in enumerate(ranks) if rank}
    skipped = [mode for axis, mode in enumerate(order) if not ranks[axis]]

    def cost(axis: int) -> tuple[bool, float]:
        # In a sweep, the product serves every update until that of its own mode.
        uses = min(((order[axis] - mode) % len(shape) for mode in skipped), default=1)
        return entries[axis] > budget, (ranks[axis] + 16) / uses + 64 * ranks[axis] / shape[axis]

    axis = min(entries, key=cost)
    fits = entries[axis] <= budget or len(entries) == 1
    return axis, 0 if fits else math.ceil(4 * entries[axis] / budget)
