"""The sparse contractions as compiled loops, for real floating types.

Numba compiles each once for each type and order, and keeps the code on disk.
"""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

import numba
import numpy as np

from nmode_backends.kernels.jit import compiled
from nmode_backends.kernels.numba_lanes import (
    LANES,
    added,
    load,
    plus,
    prefetch,
    spread,
    store,
    times,
)

# Rows of matrices with more bytes than this are asked for some entries before they are needed.
_CACHED, _AHEAD = 2**23, np.uint64(32)
# Partial sums of this many terms keep the rounding error of a long run small.
_PART = 256
# The gathered numbers that repay a thread, even one that shares its core with a waiting BLAS.
_PER_THREAD = 2**25


def sum_runs(
    offsets: np.ndarray,
    values: np.ndarray | None,
    columns: Sequence[np.ndarray],
    matrices: Sequence[np.ndarray],
) -> np.ndarray:
    """`SparseKernels.sum_runs`, on as many threads as the work can use."""
    width, dtype = matrices[0].shape[1], matrices[0].dtype
    sums = np.empty((len(offsets) - 1, width), dtype)
    operands = (
        _readable(np.empty(0) if values is None else values, dtype),
        tuple(_readable(column, column.dtype) for column in columns),
        tuple(_readable(matrix, dtype) for matrix in matrices),
        sum(matrix.nbytes for matrix in matrices) > _CACHED,
    )
    gathered = int(offsets[-1]) * len(matrices) * max(width, LANES)
    threads = min(gathered // _PER_THREAD, _thread_limit())
    if threads < 2:
        _sum_runs(offsets, *operands, sums)
        return sums
    cuts = np.searchsorted(offsets, np.linspace(0, offsets[-1], 16 * threads, endpoint=False))
    pieces = iter(list(pairwise([*cuts.tolist(), len(sums)])))

    def work() -> None:
        for start, stop in pieces:
            _sum_runs(offsets[start : stop + 1], *operands, sums[start:stop])

    # Numba's own pools spin against those of BLAS, and abort on a fork or a concurrent call.
    with ThreadPoolExecutor(threads - 1) as pool:
        others = [pool.submit(work) for _ in range(threads - 1)]
        work()
        for other in others:
            other.result()
    return sums


def sum_components(columns: Sequence[np.ndarray], matrices: Sequence[np.ndarray]) -> np.ndarray:
    """`SparseKernels.sum_components`."""
    sums = np.zeros(len(columns[0]), matrices[0].dtype)
    _sum_components(
        tuple(_readable(column, column.dtype) for column in columns),
        tuple(_readable(matrix, sums.dtype) for matrix in matrices),
        sums,
    )
    return sums


def _thread_limit() -> int:
    asked = os.environ.get("OMP_NUM_THREADS", "")
    most: int = numba.config.NUMBA_NUM_THREADS
    return min(most, int(asked) or most) if asked.isdigit() else most


def _readable(array: np.ndarray, dtype: Any) -> np.ndarray:
    """A read-only view in C order, so that Numba sees one type whatever the array's flags."""
    view = np.ascontiguousarray(array, dtype).view()
    view.flags.writeable = False
    return view


@compiled
def _sum_runs(offsets: Any, values: Any, columns: Any, matrices: Any, far: bool, sums: Any) -> None:
    # Positions are unsigned, which spares each access the test for a negative index.
    last = np.uint64(len(columns[0]) - 1)
    for run in range(len(sums)):
        for first in range(0, sums.shape[1], LANES):
            total, stop = spread(sums, 0), offsets[run + 1]
            for start in range(offsets[run], stop, _PART):
                part = spread(sums, 0)
                for e in range(np.uint64(start), np.uint64(min(start + _PART, stop))):
                    term = spread(sums, values[e] if len(values) else sums.dtype.type(1))
                    for n in range(len(matrices)):
                        if far:
                            prefetch(matrices[n], columns[n][min(e + _AHEAD, last)], first)
                        term = times(term, load(matrices[n], columns[n][e], first))
                    part = plus(part, term)
                total = plus(total, part)
            store(sums, run, first, total)


@compiled
def _sum_components(columns: Any, matrices: Any, sums: Any) -> None:
    for first in range(0, matrices[0].shape[1], LANES):
        for e in range(np.uint64(len(sums))):
            term = load(matrices[0], columns[0][e], first)
            for n in range(1, len(matrices)):
                term = times(term, load(matrices[n], columns[n][e], first))
            sums[e] += added(term)
