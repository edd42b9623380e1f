"""Brings the arrays of one call to one library and one type, by the same rule on every backend."""

from collections.abc import Sequence
from typing import Any

from nmode.algebra.arrays import is_complex, working_dtype
from nmode_backends import Array, Backend, DType, common_backend, find_backend


def as_floats(values: Sequence[Any], name: str) -> tuple[Backend, list[Array]]:
    """Return the backend of `values`, and them as arrays of one floating type.

    The widest floating array sets the precision, which is at least single. Integers, Booleans
    and nested lists follow it; among themselves they give float64, which counts exactly.
    """
    backend, arrays = common_backend(values)
    dtype = arrays[0].dtype
    for x in arrays:
        if x.dtype != dtype:
            break
    else:
        if dtype in backend.working_types:
            return backend, arrays
    dtype = _float_type(backend, values, arrays, name)
    return backend, [backend.xp.astype(x, dtype, copy=False) for x in arrays]


def as_numbers(values: Sequence[Any], name: str) -> tuple[Backend, list[Array]]:
    """As `as_floats`, but integers among themselves give int64, and Booleans stay Booleans."""
    backend, arrays = as_floats(values, name)
    if arrays[0] is values[0]:
        return backend, arrays
    xp, given = backend.xp, common_backend(values)[1]
    if all(x.dtype == xp.bool for x in given):
        return backend, given
    if all(xp.isdtype(x.dtype, ("bool", "integral")) and x.dtype != xp.uint64 for x in given):
        return backend, [xp.astype(x, xp.int64, copy=False) for x in given]
    return backend, arrays


def _float_type(
    backend: Backend, values: Sequence[Any], arrays: Sequence[Array], name: str
) -> DType:
    xp, device = backend.xp, getattr(arrays[0], "device", None)
    types = [working_dtype(backend, x.dtype, device, name) for x in arrays]
    deciding = [
        dtype
        for value, x, dtype in zip(values, arrays, types, strict=True)
        if find_backend(value) and not xp.isdtype(x.dtype, ("bool", "integral"))
    ] or [backend.widest_float(device)]
    double = any(dtype == xp.float64 or dtype == xp.complex128 for dtype in deciding)
    if any(is_complex(xp, dtype) for dtype in types):
        return xp.complex128 if double else xp.complex64
    return xp.float64 if double else xp.float32
