"""A binary tensor held cell by cell."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property, reduce
from operator import is_, mul

import numpy as np

from nmode.algebra.arrays import block_entries, blocks
from nmode.algebra.products import row_khatri_rao
from nmode.boolean.slices import Slices, gain, least_overlap
from nmode_backends import Array, Backend
from nmode_backends.bits import BinaryMatrix, binary_matrix, counting_type


class DenseSlices(Slices):
    """A Boolean array of any layout.

    It is counted as a matrix that has a row for each row of each slice or, if that would leave
    larger partial results, one for each slice.
    """

    def __init__(self, backend: Backend, x: Array) -> None:
        self.backend, self.device, self.shape = backend, x.device, tuple(x.shape)
        self._x, self._row_modes = x, 2 if math.prod(x.shape[2:]) > x.shape[0] else 1
        self._matrix = binary_matrix(backend, x, self._row_modes)
        self._last_overlaps: tuple[Sequence[Array], Array] | None = None

    @cached_property
    def _row_sizes(self) -> np.ndarray:
        return self._sizes(self._matrix)

    def _sizes(self, matrix: BinaryMatrix) -> np.ndarray:
        """The ones in each row of `matrix`, (slices, rows of a slice)."""
        everything = self.xp.ones((1, matrix.width), dtype=self.xp.bool, device=self.device)
        sizes = self.backend.to_numpy(matrix.row_overlaps(everything))
        return sizes.astype(np.int64).reshape(self.shape[0], -1)

    @property
    def ones(self) -> np.ndarray:
        ones: np.ndarray = self._row_sizes.sum(axis=1)
        return ones

    @property
    def pass_cost(self) -> int:
        return math.prod(self.shape)

    def coordinates(self) -> list[Array]:
        return list(self.xp.nonzero(self._x))

    def counts(self, others: Sequence[Array], mode: int) -> Array:
        matrix, split = self._matrix, self._row_modes
        # Partial results for this many components take about as much memory as the data.
        entries = max(self.pass_cost // 4, 16 * block_entries(self.backend, self._x))
        cuts = blocks(others[0].shape[:1], entries // max(matrix.height, matrix.width))
        if len(cuts) > 1:
            return self.xp.concat([self.counts([f[c, :] for f in others], mode) for (c,) in cuts])
        if mode < split:
            partial, sizes = self._row_overlaps(others[split - 1 :]), self.shape[:split]
            return self._summed(partial, sizes, others[: split - 1], mode)
        partial = matrix.column_overlaps(self._patterns(others[:split]))
        return self._summed(partial, self.shape[split:], others[split:], mode - split)

    def _row_overlaps(self, factors: Sequence[Array]) -> Array:
        # An update of the rows and the assignment that follows it need the same product.
        if self._last_overlaps is None or not all(map(is_, self._last_overlaps[0], factors)):
            self._last_overlaps = factors, self._matrix.row_overlaps(self._patterns(factors))
        return self._last_overlaps[1]

    def _patterns(self, factors: Sequence[Array]) -> Array:
        """Each component's block, flattened."""
        xp = self.xp
        return row_khatri_rao(xp, [xp.astype(factor, xp.uint8) for factor in factors]) > 0

    def _summed(
        self, partial: Array, sizes: Sequence[int], others: Sequence[Array], mode: int
    ) -> Array:
        """Add up `partial`, (R, *sizes), within the factors of all of its modes but one."""
        xp, rank = self.xp, partial.shape[0]
        dtype = counting_type(self.backend, self.device, self.pass_cost // sizes[mode])
        partial = xp.reshape(xp.astype(partial, dtype, copy=False), (rank, *sizes))
        axes = tuple(axis + 1 for axis in range(len(sizes)) if axis != mode)
        masks = [
            xp.reshape(
                xp.astype(f, dtype),
                (rank, *(-1 if n == axis else 1 for n in range(1, partial.ndim))),
            )
            for axis, f in zip(axes, others, strict=True)
        ]
        if axes:  # not by matmul, which a device may run with fewer digits than the counts have
            cuts = blocks((rank,), block_entries(self.backend, partial) // math.prod(sizes))
            terms = (reduce(mul, [part[cut, ...] for part in (partial, *masks)]) for (cut,) in cuts)
            partial = xp.concat([xp.sum(term, axis=axes) for term in terms])
        return xp.astype(partial, self.wide)

    def take(self, chosen: np.ndarray) -> "DenseSlices":
        each = self._matrix.height // self.shape[0]
        return self._of_rows(self._matrix, chosen[:, None] * each + np.arange(each), self.shape[1:])

    def best_rows(self, chosen: np.ndarray, weight: float) -> "DenseSlices":
        matrix, sizes = self._matrix, self._row_sizes
        if self._row_modes == 1:
            matrix = binary_matrix(self.backend, self._x, 2)
            sizes = self._sizes(matrix)
        return self._of_rows(matrix, _best_rows(matrix, sizes, chosen, weight), self.shape[2:])

    def _of_rows(
        self, matrix: BinaryMatrix, rows: np.ndarray, shape: Sequence[int]
    ) -> "DenseSlices":
        taken = matrix.rows(self.beside(rows.ravel()))
        return DenseSlices(self.backend, self.xp.reshape(taken, (len(rows), *shape)))


def _best_rows(
    matrix: BinaryMatrix, sizes: np.ndarray, chosen: np.ndarray, weight: float
) -> np.ndarray:
    """Compare only the fullest rows of each slice, and then more until no other row can win."""
    rows = chosen[:, None] * sizes.shape[1] + np.argsort(-sizes[chosen], axis=1)
    sizes = np.take(sizes, rows)
    reach, bounds = _reach_and_bounds(sizes, weight)
    gains = np.zeros(sizes.shape)
    compared, needed = np.zeros_like(chosen), reach[:, 0]
    while np.any(needed > compared):
        for group, depth in _alike(np.flatnonzero(needed > compared), needed):
            fullest = np.s_[group, :depth]
            gains[fullest] = _gains(matrix, rows[fullest], sizes[fullest], weight)
            compared[group] = depth
        needed = np.max(reach * (bounds >= gains.max(axis=1, keepdims=True)), axis=1)
    best: np.ndarray = np.where(gains == gains.max(axis=1)[:, None], rows, rows.max()).min(axis=1)
    return best


def _gains(matrix: BinaryMatrix, rows: np.ndarray, sizes: np.ndarray, weight: float) -> np.ndarray:
    """What each of `rows`, (slices, depth), gains from those of the same slice."""
    backend, least = matrix.backend, least_overlap(sizes, weight)
    totals = matrix.neighbours(*(backend.from_numpy(a, matrix.device) for a in (rows, least)))
    hits, members = backend.to_numpy(totals).astype(np.float64)
    gains: np.ndarray = gain(hits, members * sizes, weight)
    return gains


def _alike(slices: np.ndarray, depths: np.ndarray) -> Iterator[tuple[np.ndarray, int]]:
    """Groups of slices that need about as many rows, and the most that each group needs."""
    while len(slices):
        depth = int(depths[slices].max())
        alike = depths[slices] + 16 > 0.7 * depth
        yield slices[alike], depth
        slices = slices[~alike]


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
