"""Contractions of sparse data on NumPy."""

from itertools import pairwise

import numpy as np

from nmode_backends.kernels.postponed import Loops
from nmode_backends.kernels.sparse import Array, Arrays, WritableSparseKernels

# With fewer gathered numbers than this, a whole fit takes less time than importing Numba.
_COMPILED_FROM = 2**14
# The gathered numbers that stay in cache.
_BLOCK = 2**16
_CACHE_LINE = 64

LOOPS = Loops(compile_seconds=1.5)


class NumpySparseKernels(WritableSparseKernels):
    """Numba's loop where Numba is installed, and blocks of gathered rows where not."""

    def longest_run(self, entries: int) -> int:
        # The compiled loop holds no temporary, so its runs need not fit the cache.
        return 2**16 if entries >= _COMPILED_FROM and LOOPS.may_load() else 2**11

    def sort(self, keys: Array, bound: int) -> tuple[Array, Array]:
        bits = len(keys).bit_length()
        if bound.bit_length() + bits > 63:
            return super().sort(keys, bound)
        # NumPy sorts values several times faster than it finds their order.
        packed = keys << bits
        packed |= np.arange(len(keys))
        packed.sort()
        order = packed & (2**bits - 1)
        packed >>= bits
        return packed, order

    def segment_sum(self, index: Array, terms: Array, size: int) -> Array:
        if terms.ndim > 1:
            return super().segment_sum(index, terms, size)
        # A vector needs no sort. The wide type stands in for short runs.
        sums = np.zeros(
            size, np.result_type(terms, float) if terms.dtype.kind in "fc" else terms.dtype
        )
        np.add.at(sums, index, terms.astype(sums.dtype, copy=False))
        return sums.astype(terms.dtype, copy=False)

    def for_gathering(self, matrix: Array) -> Array:
        if matrix.flags.c_contiguous and matrix.size > _BLOCK:
            return matrix
        # A row that starts on a cache line spans one line fewer, which repays a small copy.
        memory = np.empty(matrix.nbytes + _CACHE_LINE, np.uint8)
        start = -memory.ctypes.data % _CACHE_LINE
        aligned = np.ndarray(matrix.shape, matrix.dtype, memory, start)
        aligned[...] = matrix
        return aligned

    def sum_components(self, columns: Arrays, matrices: Arrays) -> Array:
        if _suits_numba(len(columns[0]), matrices) and LOOPS.may_load():
            from nmode_backends.kernels.numba_sparse import sum_components

            return sum_components(columns, matrices)
        return super().sum_components(columns, matrices)

    def sum_runs(
        self, offsets: Array, values: Array | None, columns: Arrays, matrices: Arrays
    ) -> Array:
        if not _suits_numba(offsets[-1], matrices):
            return self._sum_blocks(offsets, values, columns, matrices)

        def compiled(offsets: Array = offsets[:1]) -> Array:
            from nmode_backends.kernels.numba_sparse import sum_runs

            return sum_runs(offsets, values, columns, matrices)

        if LOOPS.are_due(compiled, (matrices[0].dtype, len(matrices), columns[0].dtype)):
            return compiled(offsets)
        with LOOPS.done_without():
            return self._sum_blocks(offsets, values, columns, matrices)

    def _sum_blocks(
        self, offsets: Array, values: Array | None, columns: Arrays, matrices: Arrays
    ) -> Array:
        width, dtype = matrices[0].shape[1], matrices[0].dtype
        sums = np.zeros((len(offsets) - 1, width), dtype)
        runs = np.flatnonzero(np.diff(offsets))  # reduceat cannot sum an empty run
        starts = np.append(offsets[runs], offsets[-1])
        cuts = np.flatnonzero(np.diff(starts[:-1] * width // _BLOCK, prepend=-1))
        matrices = [np.ascontiguousarray(matrix) for matrix in matrices]
        for first, last in pairwise([*cuts.tolist(), len(runs)]):
            block = slice(starts[first], starts[last])
            terms = matrices[0].take(columns[0][block], axis=0)
            for column, matrix in zip(columns[1:], matrices[1:], strict=True):
                terms *= matrix.take(column[block], axis=0)
            if values is not None:
                terms *= values[block, None]
            sums[runs[first:last]] = np.add.reduceat(terms, starts[first:last] - block.start)
        return sums


def _suits_numba(entries: int, matrices: Arrays) -> bool:
    large = entries * matrices[0].shape[1] * len(matrices) >= _COMPILED_FROM
    return large and matrices[0].dtype in (np.float32, np.float64)
