"""A vector type for Numba: `LANES` adjacent columns of a C-ordered matrix, held in registers.

Numba does not keep a row's sums in vector registers: as loops over columns or as tuples, the sparse
product takes two to six times as long, with AVX-512 or with AVX2.
Numba's cache does not notice a change to this file: touch the kernel's file after making one.
"""

# mypy: disable-error-code="import-untyped, misc, untyped-decorator"

from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

LANES = 16

_INT = ir.IntType(32)
_CACHE_LINE = 64


class _Lanes(numba.types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Lanes({dtype})")


@register_model(_Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, known: Any, lanes: _Lanes) -> None:
        number = known.lookup(lanes.dtype).get_value_type()
        super().__init__(known, lanes, ir.VectorType(number, LANES))


@intrinsic
def spread(typing: Any, like: Any, number: Any) -> Any:
    """`number` in every lane, in the type of the array `like`."""
    signature = _Lanes(like.dtype)(like, like.dtype)
    return signature, lambda context, builder, signature, args: _spread(builder, args[1])


@intrinsic
def times(typing: Any, a: Any, b: Any) -> Any:
    """a * b, lane by lane."""
    return a(a, b), lambda context, builder, signature, args: builder.fmul(*args)


@intrinsic
def plus(typing: Any, a: Any, b: Any) -> Any:
    """a + b, lane by lane."""
    return a(a, b), lambda context, builder, signature, args: builder.fadd(*args)


@intrinsic
def added(typing: Any, a: Any) -> Any:
    """The sum of all lanes, by halves."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes, width = args[0], LANES
        while width := width // 2:
            picks = [ir.VectorType(_INT, width)([*range(n, n + width)]) for n in (0, width)]
            lanes = builder.fadd(*[builder.shuffle_vector(lanes, lanes, pick) for pick in picks])
        return builder.extract_element(lanes, _INT(0))

    return a.dtype(a), generate


@intrinsic
def load(typing: Any, matrix: Any, row: Any, first: Any) -> Any:
    """matrix[row, first : first + LANES], with zeros beyond the row's end."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address, mask = _place(context, builder, matrix, args)
        vector = context.get_value_type(signature.return_type)
        name = f"masked.load.v{LANES}f{matrix.dtype.bitwidth}"
        return _call(builder, name, vector, address, _INT(4), mask, vector(None))

    return _Lanes(matrix.dtype)(matrix, numba.intp, numba.intp), generate


@intrinsic
def store(typing: Any, matrix: Any, row: Any, first: Any, lanes: Any) -> Any:
    """Write `lanes` where `load` reads, and nothing beyond the row's end."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address, mask = _place(context, builder, matrix, args)
        name = f"masked.store.v{LANES}f{matrix.dtype.bitwidth}"
        _call(builder, name, ir.VoidType(), args[3], address, _INT(4), mask)

    return numba.void(matrix, numba.intp, numba.intp, lanes), generate


@intrinsic
def prefetch(typing: Any, matrix: Any, row: Any, first: Any) -> Any:
    """Start to bring what `load` will read into the cache."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        start = builder.bitcast(_place(context, builder, matrix, args)[0], cgutils.voidptr_t)
        for offset in range(0, LANES * matrix.dtype.bitwidth // 8, _CACHE_LINE):
            to_read, to_keep, data = _INT(0), _INT(3), _INT(1)
            line = builder.gep(start, [_INT(offset)])
            _call(builder, "prefetch", ir.VoidType(), line, to_read, to_keep, data)

    return numba.void(matrix, numba.intp, numba.intp), generate


def _spread(builder: Any, number: Any) -> Any:
    zeros = ir.VectorType(number.type, LANES)(None)
    first_lane = builder.insert_element(zeros, number, _INT(0))
    return builder.shuffle_vector(first_lane, zeros, ir.VectorType(_INT, LANES)(None))


def _place(context: Any, builder: Any, kind: Any, args: Any) -> tuple[Any, Any]:
    """The address of matrix[row, first], and a mask of the lanes that lie within the row."""
    matrix, row, first = context.make_array(kind)(context, builder, args[0]), args[1], args[2]
    width = builder.extract_value(matrix.shape, 1)
    address = builder.gep(matrix.data, [builder.add(builder.mul(row, width), first)])
    lanes = ir.VectorType(width.type, LANES)(list(range(LANES)))
    mask = builder.icmp_signed("<", lanes, _spread(builder, builder.sub(width, first)))
    return builder.bitcast(address, context.get_value_type(_Lanes(kind.dtype)).as_pointer()), mask


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(
        cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.p0"), args
    )
