"""A binary tensor held as one byte a cell, and counted by matrix products."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from nmode.algebra.arrays import block_entries
from nmode.algebra.products import row_khatri_rao
from nmode.boolean.slices import Slices, gain, least_overlap
from nmode_backends import Array, Backend, DType

# Matrix products run fastest on a multiple of this many components.
_LANES = 8


class DenseSlices(Slices):
    """The rows of all slices as one uint8 matrix, of which a block at a time becomes floats."""

    def __init__(self, backend: Backend, x: Array) -> None:
        self.backend, self.device, self.shape = backend, x.device, tuple(x.shape)
        self._row_modes = min(2, x.ndim - 1)
        self._width = math.prod(self.shape[self._row_modes :])
        self._matrix = backend.xp.reshape(x, (-1, self._width))
        self._block = 4 * block_entries(backend, x)
        self._last_overlaps: tuple[Sequence[Array], Array] | None = None
        everything = backend.xp.ones((1, self._width), dtype=x.dtype, device=x.device)
        sums = backend.to_numpy(self._row_overlaps([everything]))
        self._row_sums = sums.astype(np.int64).reshape(self.shape[0], -1)
        self.ones = self._row_sums.sum(axis=1)

    @property
    def pass_cost(self) -> int:
        return math.prod(self.shape)

    def coordinates(self) -> list[Array]:
        return list(self.xp.nonzero(self.xp.reshape(self._matrix, self.shape)))

    def counts(self, others: Sequence[Array], mode: int) -> Array:
        xp, rank = self.xp, others[0].shape[0]
        # Partial results for this many components take no more memory than the data.
        step = max(self.pass_cost // 4, 4 * self._block) // max(self._matrix.shape) + 1
        if rank > step:
            cuts = [slice(start, min(start + step, rank)) for start in range(0, rank, step)]
            return xp.concat([self.counts([f[cut, :] for f in others], mode) for cut in cuts])
        split = self._row_modes
        if mode < split:
            partial, sizes = self._row_overlaps(others[split - 1 :]), self.shape[:split]
            return self._summed(partial, sizes, others[: split - 1], mode)
        partial, sizes = self._column_overlaps(others[:split]), self.shape[split:]
        return self._summed(partial, sizes, others[split:], mode - split)

    def _row_overlaps(self, factors: Sequence[Array]) -> Array:
        """The ones that each row has within each component, (R, rows)."""
        # An update of the rows and the assignment that follows it need the same product.
        last = self._last_overlaps
        if last is None or any(old is not new for old, new in zip(last[0], factors, strict=False)):
            columns = self._padded(factors, self.counting_type(self._width))
            parts = [columns @ block.mT for _, block in self._float_blocks(columns.dtype)]
            overlaps = self.xp.concat(parts, axis=1)[: factors[0].shape[0], :]
            self._last_overlaps = last = (factors, overlaps)
        return last[1]

    def _column_overlaps(self, factors: Sequence[Array]) -> Array:
        """The ones that each column has within each component, (R, columns)."""
        rows = self._padded(factors, self.counting_type(self._matrix.shape[0]))
        total: Array = sum(rows[:, cut] @ block for cut, block in self._float_blocks(rows.dtype))
        return total[: factors[0].shape[0], :]

    def _padded(self, factors: Sequence[Array], dtype: DType) -> Array:
        xp, rank = self.xp, factors[0].shape[0]
        spare = -rank % _LANES if rank > 2 else 0
        padded = [xp.concat([factor, *[factor[:1, :]] * spare]) for factor in factors]
        return row_khatri_rao(xp, [xp.astype(factor, dtype) for factor in padded])

    def _float_blocks(self, dtype: DType) -> Iterator[tuple[slice, Array]]:
        rows, step = self._matrix.shape[0], self._block // self._width + 1
        for start in range(0, rows, step):
            cut = slice(start, min(start + step, rows))
            yield cut, self.xp.astype(self._matrix[cut, :], dtype)

    def _summed(
        self, partial: Array, sizes: Sequence[int], others: Sequence[Array], mode: int
    ) -> Array:
        """Add up `partial`, (R, *sizes), within the factors of all of its modes but one."""
        xp, rank = self.xp, partial.shape[0]
        dtype = self.counting_type(self.pass_cost // sizes[mode])
        # Not by matmul, which a device may run with fewer digits than these counts have.
        partial = xp.reshape(xp.astype(partial, dtype, copy=False), (rank, *sizes))
        axes = tuple(axis for axis in range(len(sizes)) if axis != mode)
        for axis, factor in zip(axes, others, strict=True):
            shape = [size if n == axis else 1 for n, size in enumerate(sizes)]
            partial = partial * xp.reshape(xp.astype(factor, dtype), (rank, *shape))
        if axes:
            partial = xp.sum(partial, axis=tuple(axis + 1 for axis in axes))
        return xp.astype(partial, self.wide)

    def best_rows(self, chosen: np.ndarray, weight: float) -> "DenseSlices":
        """Compare only the fullest rows of a slice, and more until no other row can win."""
        order = np.argsort(-self._row_sums[chosen], axis=1)
        rows = chosen[:, None] * self.shape[1] + order
        sizes = np.take(self._row_sums, rows)
        reach, bounds = _reach_and_bounds(sizes, weight)
        gains = np.zeros(sizes.shape)
        compared, needed = np.zeros_like(chosen), reach[:, 0]
        while np.any(needed > compared):
            for group, depth in self._groups(np.flatnonzero(needed > compared), needed):
                fullest = np.s_[group, :depth]
                gains[fullest] = self._gains(rows[fullest], sizes[fullest], weight)
                compared[group] = depth
            needed = np.max(reach * (bounds >= gains.max(axis=1, keepdims=True)), axis=1)
        best = np.where(gains == gains.max(axis=1, keepdims=True), rows, rows.max()).min(axis=1)
        taken = self.xp.take(self._matrix, self.beside(best), axis=0)
        return DenseSlices(self.backend, self.xp.reshape(taken, (len(chosen), *self.shape[2:])))

    def _groups(self, slices: np.ndarray, depths: np.ndarray) -> Iterator[tuple[np.ndarray, int]]:
        """Slices that need about as many rows, as many at a time as fill a block."""
        slices = slices[np.argsort(-depths[slices])]
        while len(slices):
            depth = int(depths[slices[0]])
            count = self._block // 2 // (depth * max(depth, self._width)) + 1
            yield slices[:count], depth
            slices = slices[count:]

    def _gains(self, rows: np.ndarray, sizes: np.ndarray, weight: float) -> np.ndarray:
        """What each of `rows`, (slices, depth), gains from those of the same slice."""
        xp, depth = self.xp, rows.shape[1]
        dtype = self.counting_type(depth * self._width)
        taken = xp.take(self._matrix, self.beside(rows.ravel()), axis=0)
        taken = xp.reshape(xp.astype(taken, dtype), (*rows.shape, self._width))
        least = self.beside(least_overlap(sizes, weight)[..., None], dtype)
        totals, step = [], 4 * self._block // depth + 1
        for start in range(0, depth, step):
            cut = slice(start, min(start + step, depth))
            overlaps = taken[:, cut, :] @ taken.mT
            joins = xp.astype(overlaps >= least[:, cut, :], dtype)
            totals.append(xp.stack([xp.sum(overlaps * joins, axis=2), xp.sum(joins, axis=2)]))
        hits, members = self.backend.to_numpy(xp.concat(totals, axis=2)).astype(np.float64)
        gains: np.ndarray = gain(hits, members * sizes, weight)
        return gains


def _reach_and_bounds(sizes: np.ndarray, weight: float) -> tuple[np.ndarray, np.ndarray]:
    """For rows in descending order of size, how many can gain from each, and how much at most.

    Two rows share at most the ones of the smaller.
    """
    slices, rows = sizes.shape
    first = np.arange(slices)[:, None]
    offsets = first * (sizes.max() + 2)
    ascending = (offsets - sizes).ravel()
    reach = np.searchsorted(ascending, offsets - least_overlap(sizes, weight), side="right")
    reach -= first * rows
    totals = np.cumulative_sum(sizes, axis=1, include_initial=True)
    hits = np.arange(rows) * sizes + np.take_along_axis(totals, reach, axis=1) - totals[:, :-1]
    return reach, gain(hits, reach * sizes, weight)
