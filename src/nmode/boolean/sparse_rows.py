"""Finds the best row of every slice of a sparse tensor, by branch and bound.

The slices form one block-diagonal matrix. A full Gram matrix of its rows would be quadratic in
the ones of a popular column, so rows are tried in the order of a bound on their gain.
"""

from typing import NamedTuple

import numpy as np

from nmode.algebra.arrays import block_entries
from nmode.boolean.slices import Slices, first_best_rows, gain, least_overlap
from nmode.models.coordinates import group_numbers, numbered
from nmode_backends import Array, Backend
from nmode_backends.bits import counting_type

# Candidates that share their columns are compared with the other rows this many at a time.
_BUNDLE = 32


class _Lists(NamedTuple):
    """Lists of indices, one after another: a compressed row or column format."""

    backend: Backend
    items: Array
    sizes: Array
    starts: Array

    @classmethod
    def of(cls, backend: Backend, items: Array, sizes: Array) -> "_Lists":
        return cls(backend, items, sizes, backend.xp.cumulative_sum(sizes) - sizes)

    def expand(self, lists: Array) -> tuple[Array, Array]:
        """All items of `lists`, and for each the position in `lists` that it came from."""
        xp = self.backend.xp
        sizes = xp.take(self.sizes, lists)
        ends = xp.cumulative_sum(sizes)
        places = xp.arange(int(ends[-1]), dtype=ends.dtype, device=ends.device)
        sources = xp.searchsorted(ends, places, side="right")
        shifts = xp.take(self.starts, lists) - ends + sizes
        return xp.take(self.items, places + xp.take(shifts, sources)), sources


class RowSearch:
    """The search over a matrix, given as the slice, row and column number of each of its ones."""

    def __init__(
        self, data: Slices, slices: Array, rows: Array, columns: Array, weight: float
    ) -> None:
        backend, xp, kernels = data.backend, data.xp, data.backend.sparse
        self._data, self._weight = data, weight
        height, width = int(xp.max(rows)) + 1, int(xp.max(columns)) + 1
        sizes = kernels.segment_sum(rows, xp.ones_like(rows), height)
        degrees = kernels.segment_sum(columns, xp.ones_like(rows), width)
        _, by_column = kernels.sort(columns, width)
        self._columns = _Lists.of(backend, xp.take(rows, by_column), degrees)
        # Within a row, the most popular columns come first.
        _, by_row = kernels.sort((rows + 1) * height - xp.take(degrees, columns), height**2)
        self._rows = _Lists.of(backend, xp.take(columns, by_row), sizes)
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
        heights = np.unique_counts(self._slices).counts
        best = first_best_rows(
            rows, heights, self._bounds[rows], lambda due: self._in_batches(rows[due]), quota=1
        )
        return np.bincount(best, minlength=len(rows)) > 0

    def _in_batches(self, candidates: np.ndarray) -> np.ndarray:
        """The gain of each candidate row, from runs of them that visit a bounded number of ones."""
        budget = 8 * block_entries(self._data.backend, self._rows.items)
        batches = np.cumulative_sum(self._pairs[candidates]) // min(budget, 2**26)
        runs = np.split(candidates, np.flatnonzero(np.diff(batches)) + 1)
        return np.concatenate([self._gains(run) for run in runs])

    def _gains(self, candidates: np.ndarray, bundle: int = _BUNDLE) -> np.ndarray:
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
        patterns = kernels.segment_sum(
            places * bundle + owners % bundle, ones, used.shape[0] * bundle
        )
        rows, sources = self._columns.expand(used % width)
        keys, order = kernels.sort(
            xp.take(used // width, sources) * height + rows, bundles * height
        )
        rows, firsts = group_numbers(data.backend, keys)
        matrix = kernels.by_row(rows, [xp.take(sources, order)], None, firsts.shape[0])
        overlaps = matrix.multiply([xp.reshape(patterns, (-1, bundle))])

        bundle_of_row = xp.take(keys, firsts) // height
        least = data.beside(np.resize(self._least[candidates], (bundles, bundle)), dtype)
        joins = xp.astype(overlaps >= xp.take(least, bundle_of_row, axis=0), dtype)
        totals = [kernels.segment_sum(bundle_of_row, t, bundles) for t in (overlaps * joins, joins)]
        counts = data.backend.to_numpy(xp.stack(totals)).astype(np.float64)
        hits, members = counts.reshape(2, -1)[:, : len(candidates)]
        gains: np.ndarray = gain(hits, members * self._sizes[candidates], self._weight)
        return gains
