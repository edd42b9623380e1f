"""Brings the arrays of one call to one library and one type, by the same rule on every backend."""

from collections.abc import Sequence
from typing import Any

from nmode.algebra.arrays import is_complex, is_double, working_dtype
from nmode_backends import Array, Backend, common_backend, find_backend, ready_backend

_WHOLE = ("bool", "integral")


def as_floats(values: Sequence[Any], name: str) -> tuple[Backend, Sequence[Array]]:
    """Return the backend of `values`, and them as arrays of one floating type.

    The widest floating array sets the precision, which is at least single. Integers, Booleans
    and nested lists follow it; among themselves they give float64, which counts exactly.
    """
    if backend := ready_backend(values):
        return backend, values
    backend, arrays = common_backend(values)
    xp, device = backend.xp, getattr(arrays[0], "device", None)
    types = [working_dtype(backend, x.dtype, device, name) for x in arrays]
    deciding = [
        dtype
        for value, x, dtype in zip(values, arrays, types, strict=True)
        if find_backend(value) and not xp.isdtype(x.dtype, _WHOLE)
    ] or [backend.widest_float(device)]
    double = any(is_double(xp, dtype) for dtype in deciding)
    if any(is_complex(xp, dtype) for dtype in types):
        dtype = xp.complex128 if double else xp.complex64
    else:
        dtype = xp.float64 if double else xp.float32
    return backend, [xp.astype(x, dtype, copy=False) for x in arrays]


def as_numbers(values: Sequence[Any], name: str) -> tuple[Backend, Sequence[Array]]:
    """As `as_floats`, but integers among themselves give int64, and Booleans stay Booleans."""
    if backend := ready_backend(values):
        return backend, values
    backend, arrays = common_backend(values)
    xp = backend.xp
    if all(x.dtype == xp.bool for x in arrays):
        return backend, arrays
    if all(xp.isdtype(x.dtype, _WHOLE) and x.dtype != xp.uint64 for x in arrays):
        return backend, [xp.astype(x, xp.int64, copy=False) for x in arrays]
    return as_floats(values, name)
