"""A binary tensor held as the coordinates of its ones, at a cost that follows their number."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from nmode.algebra.arrays import block_entries
from nmode.algebra.cells import cell_keys, group_numbers, numbered
from nmode.boolean.slices import Slices, first_best_rows, gain, least_overlap
from nmode_backends import Array, Backend
from nmode_backends.kernels.bits import counting_type
from nmode_backends.kernels.sparse import SparseRows

# A gathered multiplication takes about as long as this many within a dense matrix product.
_GATHER_COST = 64
# Candidates for the best row that share their columns are tried this many at a time.
_BUNDLE = 32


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
        winners = self.beside(_RowSearch(self, slices, rows, columns, weight).winners())
        return self._where(self.xp.take(winners, rows), [slices, *rest], shape)


def densified(backend: Backend, coords: Sequence[Array], shape: Sequence[int]) -> Array:
    """The Boolean array with ones at `coords`."""
    xp, (cells, _) = backend.xp, cell_keys(backend, coords, shape)
    return backend.sparse.scattered(cells, xp.ones_like(cells, dtype=xp.bool), shape)


class _Lists:
    """Lists of indices, one after another: a compressed row or column format."""

    def __init__(self, xp: Any, items: Array, sizes: Array) -> None:
        self._xp, self.items, self.sizes = xp, items, sizes
        self.starts = xp.cumulative_sum(sizes) - sizes

    def expand(self, lists: Array) -> tuple[Array, Array]:
        """All items of `lists`, and for each the position in `lists` that it came from."""
        xp, sizes = self._xp, self._xp.take(self.sizes, lists)
        ends = xp.cumulative_sum(sizes)
        places = xp.arange(int(ends[-1]), dtype=ends.dtype, device=ends.device)
        sources = xp.searchsorted(ends, places, side="right")
        shifts = xp.take(self.starts, lists) - ends + sizes
        return xp.take(self.items, places + xp.take(shifts, sources)), sources


class _RowSearch:
    """The rows of all slices as one block-diagonal matrix: each one's slice, row and column.

    Their Gram matrix would be quadratic in the ones of a popular column, so bounds rule most out.
    """

    def __init__(
        self, data: Slices, slices: Array, rows: Array, columns: Array, weight: float
    ) -> None:
        backend, xp, kernels = data.backend, data.xp, data.backend.sparse
        self._data, self._weight = data, weight
        height, width = int(xp.max(rows)) + 1, int(xp.max(columns)) + 1
        sizes = kernels.segment_sum(rows, xp.ones_like(rows), height)
        degrees = kernels.segment_sum(columns, xp.ones_like(rows), width)
        _, by_column = kernels.sort(columns, width)
        self._columns = _Lists(xp, xp.take(rows, by_column), degrees)
        # Within a row, the most popular columns come first.
        _, by_row = kernels.sort((rows + 1) * height - xp.take(degrees, columns), height**2)
        self._rows = _Lists(xp, xp.take(columns, by_row), sizes)
        owners = xp.take(slices, xp.take(by_row, self._rows.starts))
        self._sizes, self._slices = backend.to_numpy(xp.stack([sizes, owners]))
        self._least = least_overlap(self._sizes, weight)
        self._bounds, self._pairs = self._bounds_and_pairs()

    def _bounds_and_pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """The most that each row can gain, and the ones in its columns, which trying it visits.

        The gain is convex in the overlaps, so it is largest if the columns are nested. Then the
        rows that share t or more ones with it are those of its t-th most popular column.
        """
        xp, rows, least = self._data.xp, self._rows, self._data.beside(self._least)
        degrees = xp.take(self._columns.sizes, rows.items)
        totals = xp.cumulative_sum(degrees, include_initial=True)
        members, last = xp.take(degrees, rows.starts + least - 1), rows.starts + rows.sizes
        hits = least * members + xp.take(totals, last) - xp.take(totals, rows.starts + least)
        pairs = xp.take(totals, last) - xp.take(totals, rows.starts)
        hits, members, pairs = self._data.backend.to_numpy(xp.stack([hits, members, pairs]))
        return gain(hits, members * self._sizes, self._weight), pairs

    def winners(self) -> np.ndarray:
        """For each row, whether it is the best of its slice."""
        rows = np.lexsort((-self._bounds, self._slices))
        budget = min(8 * block_entries(self._data.backend, self._rows.items), 2**26)

        def gains_of(due: np.ndarray) -> np.ndarray:  # in runs that visit a bounded number of ones
            cuts = np.flatnonzero(np.diff(self._pairs[rows[due]].cumsum() // budget)) + 1
            return np.concatenate([self._gains(run) for run in np.split(rows[due], cuts)])

        heights = np.unique_counts(self._slices).counts
        best = first_best_rows(rows, heights, self._bounds[rows], gains_of, quota=1)
        return np.bincount(best, minlength=len(rows)) > 0

    def _gains(self, candidates: np.ndarray, bundle: int = _BUNDLE) -> Array:
        """The gain of each candidate row. A bundle of them visits each of its columns once."""
        data, xp, kernels = self._data, self._data.xp, self._data.backend.sparse
        height, width = self._rows.sizes.shape[0], self._columns.sizes.shape[0]
        bundles = -(-len(candidates) // bundle)
        columns, owners = self._rows.expand(data.beside(candidates))
        places, used = numbered(data.backend, owners // bundle * width + columns, bundles * width)
        visits = int(xp.sum(xp.take(self._columns.sizes, used % width)))
        if bundle > 1 and 4 * visits > self._pairs[candidates].sum():
            return self._gains(candidates, 1)

        dtype = counting_type(data.backend, data.device, visits * bundle)
        ones = xp.ones(columns.shape, dtype=dtype, device=data.device)
        cells = places * bundle + owners % bundle
        patterns = kernels.scattered(cells, ones, (used.shape[0], bundle))
        rows, sources = self._columns.expand(used % width)
        keys = xp.take(used // width, sources) * height + rows
        keys, order = kernels.sort(keys, bundles * height)
        rows, firsts = group_numbers(data.backend, keys)
        matrix = kernels.by_row(rows, [xp.take(sources, order)], None, firsts.shape[0])
        overlaps = matrix.multiply([patterns])

        bundle_of_row = xp.take(keys, firsts) // height
        least = data.beside(np.resize(self._least[candidates], (bundles, bundle)), dtype)
        joins = xp.astype(overlaps >= xp.take(least, bundle_of_row, axis=0), dtype)
        totals = [kernels.segment_sum(bundle_of_row, t, bundles) for t in (overlaps * joins, joins)]
        counts = data.backend.to_numpy(xp.stack(totals)).astype(np.float64)
        hits, members = counts.reshape(2, -1)[:, : len(candidates)]
        return gain(hits, members * self._sizes[candidates], self._weight)
