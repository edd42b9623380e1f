"""Contractions of sparse data on CuPy."""

from functools import cache
from typing import Any

import cupy

from nmode_backends.kernels.sparse import Array, Arrays, WritableSparseKernels


@cache
def _kernel(modes: int, weighted: bool) -> Any:
    """One thread for each column of each run, so that neighbours read adjacent numbers."""
    inputs = ["raw int64 offsets", "int64 width"]
    inputs += [f"raw I column{n}" for n in range(modes)]
    inputs += [f"raw T matrix{n}" for n in range(modes)] + ["raw T values"] * weighted
    factors = [f"matrix{n}[column{n}[e] * width + r]" for n in range(modes)]
    factors += ["values[e]"] * weighted
    code = f"""
        const long long run = i / width, r = i % width, stop = offsets[run + 1];
        T sum = T(0);
        for (long long e = offsets[run]; e < stop; ++e) sum += {" * ".join(factors)};
        total = sum;
    """
    return cupy.ElementwiseKernel(", ".join(inputs), "T total", code, "nmode_sum_runs")


class CupySparseKernels(WritableSparseKernels):
    """One fused kernel, with no temporary and no atomic addition."""

    def longest_run(self, entries: int) -> int:
        return 64

    def sum_runs(
        self, offsets: Array, values: Array | None, columns: Arrays, matrices: Arrays
    ) -> Array:
        width, dtype = matrices[0].shape[1], matrices[0].dtype
        with offsets.device:
            sums = cupy.empty((len(offsets) - 1, width), dtype)
            flat = [matrix.ravel() for matrix in matrices]
            weights = [] if values is None else [values]
            _kernel(len(flat), values is not None)(offsets, width, *columns, *flat, *weights, sums)
        return sums
