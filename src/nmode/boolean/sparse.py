"""A binary tensor held as the coordinates of its ones, at a cost that follows their number."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from nmode.boolean.slices import Slices
from nmode.boolean.sparse_rows import RowSearch
from nmode.models.coordinates import cell_keys, numbered
from nmode_backends import Array, Backend
from nmode_backends.bits import counting_type
from nmode_backends.sparse import SparseRows

# A gathered multiplication takes about as long as this many within a dense matrix product.
_GATHER_COST = 64


class SparseSlices(Slices):
    """Distinct coordinates in any order, sorted once for each mode that is counted."""

    def __init__(self, backend: Backend, coords: Sequence[Array], shape: Sequence[int]) -> None:
        super().__init__(backend, coords[0].device, shape)
        self.pass_cost = _GATHER_COST * (int(coords[0].shape[0]) + sum(shape))
        self._coords = list(coords)
        self._unfoldings: dict[int, SparseRows] = {}

    @cached_property
    def ones(self) -> np.ndarray:
        slices = self._coords[0]
        sums = self.backend.sparse.segment_sum(slices, self.xp.ones_like(slices), self.shape[0])
        return self.backend.to_numpy(sums)

    def coordinates(self) -> list[Array]:
        _, order = self.backend.sparse.sort(*cell_keys(self.backend, self._coords, self.shape))
        return [self.xp.take(index, order) for index in self._coords]

    def counts(self, others: Sequence[Array], mode: int) -> Array:
        xp, coords = self.xp, self._coords
        if mode not in self._unfoldings:
            columns = [*coords[:mode], *coords[mode + 1 :]]
            unfolding = self.backend.sparse.by_row(coords[mode], columns, None, self.shape[mode])
            self._unfoldings[mode] = unfolding
        dtype = counting_type(self.backend, self.device, coords[0].shape[0])
        matrices = [xp.astype(self.backend.contiguous(factor.mT), dtype) for factor in others]
        return self._unfoldings[mode].multiply(matrices).mT

    def take(self, chosen: np.ndarray) -> "SparseSlices":
        xp, places = self.xp, np.full(self.shape[0], -1)
        places[chosen] = np.arange(len(chosen))
        slices = xp.take(self.beside(places), self._coords[0])
        return self._where(slices >= 0, [slices, *self._coords[1:]], (len(chosen), *self.shape[1:]))

    def vectors(self, chosen: np.ndarray) -> Array:
        return densified(self.backend, self.take(chosen)._coords, (len(chosen), self.shape[1]))

    def _where(self, kept: Array, coords: Sequence[Array], shape: Sequence[int]) -> "SparseSlices":
        (entries,) = self.xp.nonzero(kept)
        return SparseSlices(self.backend, [self.xp.take(index, entries) for index in coords], shape)

    def best_rows(self, chosen: np.ndarray, weight: float) -> "SparseSlices":
        backend, shape = self.backend, (len(chosen), *self.shape[2:])
        slices, index, *rest = self.take(chosen)._coords
        if not slices.shape[0]:
            return SparseSlices(backend, [slices, *rest], shape)
        rows, _ = numbered(backend, *cell_keys(backend, [slices, index], self.shape[:2]))
        columns, _ = numbered(backend, *cell_keys(backend, [slices, *rest], shape))
        winners = self.beside(RowSearch(self, slices, rows, columns, weight).winners())
        return self._where(self.xp.take(winners, rows), [slices, *rest], shape)


def densified(backend: Backend, coords: Sequence[Array], shape: tuple[int, ...]) -> Array:
    """The Boolean array with ones at `coords`."""
    xp, (cells, size) = backend.xp, cell_keys(backend, coords, shape)
    ones = xp.ones_like(cells, dtype=xp.bool)
    return xp.reshape(backend.sparse.scatter(cells, ones, backend.sparse.zeros(size, ones)), shape)
