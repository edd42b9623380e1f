"""The sparse contraction as one compiled loop, for real floating types.

Numba compiles it once for each type and order, and keeps the code on disk.
"""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

# The columns that are summed at once, in vector registers.
_LANES = 16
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
    )
    gathered = int(offsets[-1]) * len(matrices) * max(width, _LANES)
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


def _thread_limit() -> int:
    asked = os.environ.get("OMP_NUM_THREADS", "")
    most: int = numba.config.NUMBA_NUM_THREADS
    return min(most, int(asked) or most) if asked.isdigit() else most


def _readable(array: np.ndarray, dtype: Any) -> np.ndarray:
    """A read-only view in C order, so that Numba sees one type whatever the array's flags."""
    view = np.ascontiguousarray(array, dtype).view()
    view.flags.writeable = False
    return view


@numba.njit(nogil=True, cache=True)  # type: ignore[untyped-decorator]
def _sum_runs(offsets: Any, values: Any, columns: Any, matrices: Any, sums: Any) -> None:
    for run in range(len(sums)):
        for first in range(0, sums.shape[1], _LANES):
            total, stop = _spread(sums, 0), offsets[run + 1]
            for start in range(offsets[run], stop, _PART):
                part = _spread(sums, 0)
                # Unsigned, to spare each access the test for a negative index.
                for e in range(np.uint64(start), np.uint64(min(start + _PART, stop))):
                    term = _spread(sums, values[e] if len(values) else sums.dtype.type(1))
                    for n in range(len(matrices)):
                        term = _times(term, _load(matrices[n], columns[n][e], first))
                    part = _plus(part, term)
                total = _plus(total, part)
            _store(sums, run, first, total)


# Numba has no vector type, and loops over the columns keep their sums in memory, which takes
# three to six times as long. What follows is such a type, with the five operations used above.


class _Lanes(numba.types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Lanes({dtype})")


@numba.extending.register_model(_Lanes)
class _LanesModel(numba.extending.models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, models: Any, lanes: _Lanes) -> None:
        number = models.lookup(lanes.dtype).get_value_type()
        super().__init__(models, lanes, ir.VectorType(number, _LANES))


_ALIGNMENT = ir.IntType(32)(4)


def _in_every_lane(builder: Any, number: Any) -> Any:
    zeros = ir.VectorType(number.type, _LANES)(None)
    first_lane = builder.insert_element(zeros, number, ir.IntType(32)(0))
    return builder.shuffle_vector(first_lane, zeros, ir.VectorType(ir.IntType(32), _LANES)(None))


def _place(context: Any, builder: Any, signature: Any, args: Any) -> tuple[Any, Any]:
    """The address of matrix[row, first:], and a mask of the lanes that lie within the row."""
    matrix, row, first = (
        context.make_array(signature.args[0])(context, builder, args[0]),
        *args[1:3],
    )
    width = builder.extract_value(matrix.shape, 1)
    address = builder.gep(matrix.data, [builder.add(builder.mul(row, width), first)])
    lanes = ir.VectorType(width.type, _LANES)(list(range(_LANES)))
    mask = builder.icmp_signed("<", lanes, _in_every_lane(builder, builder.sub(width, first)))
    vector = context.get_value_type(_Lanes(signature.args[0].dtype))
    return builder.bitcast(address, vector.as_pointer()), mask


def _masked(builder: Any, operation: str, matrix: Any, result: Any, args: list[Any]) -> Any:
    name = f"llvm.masked.{operation}.v{_LANES}f{matrix.dtype.bitwidth}.p0"
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


@intrinsic  # type: ignore[untyped-decorator]
def _spread(typing: Any, like: Any, number: Any) -> Any:
    signature = _Lanes(like.dtype)(like, like.dtype)
    return signature, lambda context, builder, signature, args: _in_every_lane(builder, args[1])


@intrinsic  # type: ignore[untyped-decorator]
def _times(typing: Any, a: Any, b: Any) -> Any:
    return a(a, b), lambda context, builder, signature, args: builder.fmul(*args)


@intrinsic  # type: ignore[untyped-decorator]
def _plus(typing: Any, a: Any, b: Any) -> Any:
    return a(a, b), lambda context, builder, signature, args: builder.fadd(*args)


@intrinsic  # type: ignore[untyped-decorator]
def _load(typing: Any, matrix: Any, row: Any, first: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address, mask = _place(context, builder, signature, args)
        vector = context.get_value_type(signature.return_type)
        return _masked(builder, "load", matrix, vector, [address, _ALIGNMENT, mask, vector(None)])

    return _Lanes(matrix.dtype)(matrix, numba.intp, numba.intp), generate


@intrinsic  # type: ignore[untyped-decorator]
def _store(typing: Any, matrix: Any, row: Any, first: Any, lanes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address, mask = _place(context, builder, signature, args)
        _masked(builder, "store", matrix, ir.VoidType(), [args[3], address, _ALIGNMENT, mask])

    return numba.types.void(matrix, numba.intp, numba.intp, lanes), generate
