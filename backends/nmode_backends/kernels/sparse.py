"""Contractions of sparse data, in portable form.

There is one contraction, `SparseKernels.sum_runs`: gather rows of dense matrices, multiply them,
and add up runs of adjacent entries. Entries are sorted by the row of the result beforehand, so
nothing is scattered and every sum is taken in the same order on every call.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

Array: TypeAlias = Any
Arrays: TypeAlias = Sequence[Array]


class SparseRows(NamedTuple):
    """A sparse matrix, or the unfolding of a sparse tensor, sorted by row.

    Attributes:
        columns: For each of the other modes, the entries' indices.
        values: The entries, or None if all are 1.
        order: The position that each entry was given at, or None if they came sorted.
        levels: Offsets that cut the entries into short runs within a row, then those runs' sums
            into runs, and so on until each row is one run. Short runs balance the work, and keep
            the rounding error of a long row small.
    """

    kernels: "SparseKernels"
    columns: Arrays
    values: Array | None
    order: Array | None
    levels: Arrays

    def with_values(self, values: Array | None) -> "SparseRows":
        """The matrix with other values, in the order in which the entries were given."""
        if values is not None and self.order is not None:
            values = self.kernels.backend.xp.take(values, self.order)
        return self._replace(values=values)

    def multiply(self, matrices: Arrays) -> Array:
        """The product with the Khatri-Rao product of `matrices`, each (size of its mode, R).

        That is result[row, r] = sum of value * prod_n matrices[n][columns[n], r] over the row.
        The matrices have one floating type, which is that of the values.
        """
        xp = self.kernels.backend.xp
        sums = self.kernels.sum_runs(self.levels[0], self.values, self.columns, matrices)
        for offsets in self.levels[1:]:
            each = xp.arange(sums.shape[0], dtype=offsets.dtype, device=offsets.device)
            sums = self.kernels.sum_runs(offsets, None, [each], [sums])
        return sums


class SparseKernels:
    """What a backend does with index and value arrays.

    Indices are within range and int64, though the columns of a matrix may all be int32.
    """

    def __init__(self, backend: Any) -> None:
        self.backend = backend

    def cheaply(self, function: Callable[..., Any], *arrays: Array, **options: Any) -> Any:
        """`function(backend, *arrays, **options)`, which returns an array or a tuple of them.

        An adapter may pass views of the arrays in a library whose small calls cost less.
        """
        return function(self.backend, *arrays, **options)

    def by_row(self, rows: Array, columns: Arrays, values: Array | None, size: int) -> SparseRows:
        """Sort entries into a matrix of `size` rows, once for many products. Repeats add up."""
        xp, order = self.backend.xp, None
        if rows.shape[0] > 1 and bool(xp.any(rows[1:] < rows[:-1])):
            rows, order = self.sort(rows, size)
            columns = [xp.take(column, order) for column in columns]
        return SparseRows(self, columns, None, order, self._levels(rows, size)).with_values(values)

    def _levels(self, rows: Array, size: int) -> tuple[Array, ...]:
        xp, levels = self.backend.xp, []
        offsets = xp.searchsorted(rows, xp.arange(size + 1, dtype=rows.dtype, device=rows.device))
        limit = self.longest_run(rows.shape[0])
        while offsets.shape[0] > 1 and int(xp.max(lengths := offsets[1:] - offsets[:-1])) > limit:
            counts = (lengths + (limit - 1)) // limit
            firsts = xp.cumulative_sum(counts, include_initial=True)
            runs = xp.arange(int(firsts[-1]), dtype=offsets.dtype, device=offsets.device)
            owners = xp.searchsorted(firsts[1:], runs, side="right")
            starts = xp.take(offsets - limit * firsts, owners) + limit * runs
            levels.append(xp.concat([starts, offsets[-1:]]))
            offsets = firsts
        return *levels, offsets

    def longest_run(self, entries: int) -> int:
        """The most entries that `sum_runs` is given in one run, if there are so many in all."""
        return 32

    def sort(self, keys: Array, bound: int) -> tuple[Array, Array]:
        """Keys from 0 to `bound` - 1 in ascending order, and the stable order that sorts them."""
        xp = self.backend.xp
        order = xp.argsort(keys, stable=True)
        return xp.take(keys, order), order

    def for_gathering(self, matrix: Array) -> Array:
        """`matrix` in the layout that `sum_runs` reads fastest, to keep for several products."""
        return self.backend.contiguous(matrix)

    def sum_runs(
        self, offsets: Array, values: Array | None, columns: Arrays, matrices: Arrays
    ) -> Array:
        """For each run of entries e, the sum of values[e] * prod_n matrices[n][columns[n][e], :].

        Run k is from offsets[k] to offsets[k + 1]; the offsets go from 0 to the number of entries.
        """
        xp, first = self.backend.xp, matrices[0]
        starts, stops = offsets[:-1], offsets[1:]
        total = xp.zeros((starts.shape[0], first.shape[1]), dtype=first.dtype, device=first.device)
        # One entry of every run at a time, so that no temporary is larger than the result.
        for step in range(int(xp.max(stops - starts)) if starts.shape[0] else 0):
            inside = starts + step < stops
            entries = xp.where(inside, starts + step, offsets[:1])
            term = 1 if values is None else xp.take(values, entries)[:, None]
            for column, matrix in zip(columns, matrices, strict=True):
                term = term * xp.take(matrix, xp.take(column, entries), axis=0)
            total = xp.where(inside[:, None], total + term, total)
        return total

    def sum_components(self, columns: Arrays, matrices: Arrays) -> Array:
        """For each entry e, the sum over r of prod_n matrices[n][columns[n][e], r].

        There are two or more real matrices, and at least one entry.
        """
        xp, first, count = self.backend.xp, matrices[0], columns[0].shape[0]
        step = max((2**16 if self.backend.on_host(first) else 2**26) // first.shape[1], 1)
        parts = []
        for start in range(0, count, step):
            cut = slice(start, min(start + step, count))
            rows = [xp.take(m, c[cut], axis=0) for c, m in zip(columns, matrices, strict=True)]
            parts.append(xp.vecdot(math.prod(rows[2:], start=rows[1]), rows[0]))
        return xp.concat(parts)

    def segment_sum(self, index: Array, terms: Array, size: int) -> Array:
        """Add up the rows of `terms`, (n,) or (n, R) of any numeric type, that share an index."""
        xp = self.backend.xp
        if terms.ndim == 1:
            return self.segment_sum(index, terms[:, None], size)[:, 0]
        positions = xp.arange(index.shape[0], dtype=index.dtype, device=index.device)
        return self.by_row(index, [positions], None, size).multiply([terms])

    def scattered(self, cells: Array, values: Array, shape: Sequence[int], fill: Any = 0) -> Array:
        """The dense array with `values` at distinct `cells` of its flattened form, else `fill`."""
        xp = self.backend.xp
        flat = xp.zeros(math.prod(shape), dtype=values.dtype, device=values.device)
        flat = xp.full_like(flat, fill) if fill else flat
        return xp.reshape(self.assigned(flat, cells, values), tuple(shape))

    def assigned(self, flat: Array, cells: Array, values: Array) -> Array:
        """`flat`, which may be overwritten, with `values` at `cells`."""
        xp = self.backend.xp
        if not cells.shape[0]:
            return flat
        cells, order = self.sort(cells, flat.shape[0])
        everywhere = xp.arange(flat.shape[0], dtype=cells.dtype, device=cells.device)
        nearest = xp.searchsorted(cells[:-1], everywhere)
        found = xp.take(cells, nearest) == everywhere
        return xp.where(found, xp.take(xp.take(values, order), nearest), flat)


class WritableSparseKernels(SparseKernels):
    """The kernels of a library whose arrays can be assigned to through an index vector."""

    def assigned(self, flat: Array, cells: Array, values: Array) -> Array:
        flat[cells] = values
        return flat
