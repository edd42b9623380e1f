"""A binary tensor held cell by cell."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from operator import is_

import numpy as np

from nmode.algebra.arrays import block_entries, blocks
from nmode.boolean.slices import Slices, first_best_rows, gain, least_overlap
from nmode_backends import Array, Backend
from nmode_backends.kernels.bits import BinaryMatrix, counting_type
from nmode_backends.kernels.matrix_choice import matrix_type

# Comparing this many more rows of a slice costs less than a further call.
_FEW_ROWS = 16


class DenseSlices(Slices):
    """A Boolean array of any layout.

    It is counted as a matrix that has a row for each row of each slice or, if that would leave
    larger partial results, one for each slice.
    """

    def __init__(self, backend: Backend, x: Array, kind: type[BinaryMatrix] | None = None) -> None:
        super().__init__(backend, x.device, x.shape)
        self._x, self._kind, self.pass_cost = x, kind or matrix_type(backend, x), math.prod(x.shape)
        self._row_modes = 2 if math.prod(x.shape[2:]) >= x.shape[0] and x.ndim > 2 else 1
        self._held: BinaryMatrix | None = None
        self._last_overlaps: tuple[Sequence[Array], Array] | None = None
        # Partial results with this many entries take about as much memory as the data.
        self._entries = max(self.pass_cost // 8, 16 * block_entries(backend, x))

    @property
    def _matrix(self) -> BinaryMatrix:
        if self._kind is BinaryMatrix:  # compiled loops may have become due in a long fit
            self._kind = matrix_type(self.backend, self._x)
        if type(self._held) is not self._kind:
            self._held = self._kind(self.backend, self._x, self._row_modes)
        return self._held

    @cached_property
    def ones(self) -> Array:
        return self._matrix.sizes.reshape(self.shape[0], -1).sum(axis=1)

    def coordinates(self) -> list[Array]:
        return list(self.xp.nonzero(self._x))

    def counts(self, others: Sequence[Array], mode: int) -> Array:
        matrix, split, rank = self._matrix, self._row_modes, others[0].shape[0]
        if rank > (most := max(self._entries // max(matrix.height, matrix.width), 1)):
            cuts = blocks((rank,), most)
            return self.xp.concat([self.counts([f[c, :] for f in others], mode) for (c,) in cuts])
        if mode < split:
            partial = self._row_overlaps(others[split - 1 :])
            return self._summed(partial, others[:mode], mode, others[mode : split - 1])
        partial = matrix.column_overlaps(self._patterns(others[:split]))
        return self._summed(partial, others[split:mode], mode, others[mode:])

    def _row_overlaps(self, factors: Sequence[Array]) -> Array:
        # An update of the rows and the assignment that follows it need the same product.
        if self._last_overlaps is None or not all(map(is_, self._last_overlaps[0], factors)):
            self._last_overlaps = factors, self._matrix.row_overlaps(self._patterns(factors))
        return self._last_overlaps[1]

    def _patterns(self, factors: Sequence[Array]) -> Array:
        """Each component's block, flattened."""
        block, *rest = factors
        for factor in rest:
            block = self.xp.reshape(block[:, :, None] & factor[:, None, :], (block.shape[0], -1))
        return block

    def _summed(
        self, partial: Array, before: Sequence[Array], mode: int, after: Sequence[Array]
    ) -> Array:
        """Add up `partial` within the factors of the modes before and after `mode`."""
        xp, rank = self.xp, partial.shape[0]
        if before or after:  # a device may multiply float32 with fewer digits than the counts have
            fast = counting_type(self.backend, self.device, self.pass_cost // self.shape[mode])
            dtype = fast if self.backend.on_host(partial) else self.wide
            partial = xp.astype(partial, dtype, copy=False)
        if before:
            mask = xp.astype(self._patterns(before), partial.dtype)
            partial = (mask[:, None, :] @ xp.reshape(partial, (rank, mask.shape[1], -1)))[:, 0, :]
        if after:
            mask = xp.astype(self._patterns(after), partial.dtype)
            partial = xp.reshape(partial, (rank, -1, mask.shape[1])).mT
            partial = (mask[:, None, :] @ partial)[:, 0, :]
        return partial

    def vectors(self, chosen: np.ndarray) -> Array:
        if self.backend.is_contiguous(self._x):  # else `take` would copy all of it first
            return self.xp.take(self._x, self.beside(chosen), axis=0)
        return self._matrix.rows(chosen)

    def take(self, chosen: np.ndarray) -> Slices:
        each = self._matrix.height // self.shape[0]
        return self._of_rows(self._matrix, chosen[:, None] * each + np.arange(each), self.shape[1:])

    def best_rows(self, chosen: np.ndarray, weight: float) -> Slices:
        matrix = self._matrix if self._row_modes == 2 else self._kind(self.backend, self._x, 2)
        sizes = matrix.sizes.reshape(self.shape[:2])
        return self._of_rows(matrix, _best_rows(matrix, sizes, chosen, weight), self.shape[2:])

    def _of_rows(self, matrix: BinaryMatrix, rows: np.ndarray, shape: Sequence[int]) -> Slices:
        taken = self.xp.reshape(matrix.rows(rows.ravel()), (len(rows), *shape))
        return DenseSlices(self.backend, taken, self._kind)


def _best_rows(matrix: BinaryMatrix, sizes: np.ndarray, chosen: np.ndarray, weight: float) -> Array:
    """Try the fullest rows first, against only those that are full enough to gain from them."""
    height = sizes.shape[1]
    firsts = chosen[:, None] * height

    def among(rows: np.ndarray, sizes: np.ndarray) -> Array:  # what each gains from the others
        hits, members = matrix.neighbours(rows, least_overlap(sizes, weight))
        return gain(hits, members * sizes, weight)

    if height <= _FEW_ROWS:
        return firsts[:, 0] + among(firsts + np.arange(height), sizes[chosen]).argmax(axis=1)
    rows = firsts + (-sizes[chosen]).argsort(axis=1)
    reach, bounds = _reach_and_bounds(sizes := sizes.take(rows), weight)

    def gains_of(due: np.ndarray) -> Array:
        gains = np.zeros(sizes.shape)
        for part in _alike((reach * due.reshape(sizes.shape)).max(axis=1)):
            gains[part] = among(rows[part], sizes[part])
        return gains.ravel()[due]

    heights, quota = np.full(len(chosen), height), reach[:, 0].clip(min=1)
    return first_best_rows(rows.ravel(), heights, bounds.ravel(), gains_of, quota)


def _alike(depths: np.ndarray) -> Iterator[tuple[np.ndarray, slice]]:
    """Groups of slices that need about as many rows, with the rows that each group needs."""
    (slices,) = depths.nonzero()
    while len(slices):
        depth = int(depths[slices].max())
        alike = depths[slices] + _FEW_ROWS > 0.7 * depth
        yield slices[alike], slice(depth)
        slices = slices[~alike]


def _reach_and_bounds(sizes: np.ndarray, weight: float) -> tuple[np.ndarray, np.ndarray]:
    """For rows in descending order of size, how many can gain from each, and how much at most.

    Two rows share at most the ones of the smaller.
    """
    own = np.arange(sizes.size).reshape(sizes.shape)
    offsets = own[:, :1] * (sizes.max() + 2)
    ends = (
        (offsets - sizes).ravel().searchsorted(offsets - least_overlap(sizes, weight), side="right")
    )
    totals, reach = sizes.cumsum(), ends - own[:, :1]
    hits = (own[0] + 1) * sizes + totals[np.maximum(ends - 1, own)] - totals[own]
    return reach, gain(hits, reach * sizes, weight)
