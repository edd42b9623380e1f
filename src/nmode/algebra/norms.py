"""Frobenius norms and inner products that keep their digits on long, tiny and huge data."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nmode.algebra.arrays import is_complex, memory_order, nonzero_or_one, permute_modes
from nmode_backends import Array, Backend, DType

# Sums are taken in runs, and the runs are added up in double precision. At these lengths the
# rounding within a run stays near 1e-7 in single and 1e-13 in double precision.
_SINGLE_RUN, _DOUBLE_RUN = 256, 2**16


def is_double(xp: Any, dtype: DType) -> bool:
    """Whether a working type has double precision."""
    return bool(dtype == xp.float64 or dtype == xp.complex128)


def wide_dtype(backend: Backend, x: Array) -> DType:
    """The widest type of the device that is real or complex as `x` is."""
    xp, wide = backend.xp, backend.widest_float(x.device)
    if is_complex(xp, x.dtype):
        return xp.complex128 if wide == xp.float64 else xp.complex64
    return wide


def _sum_in_runs(backend: Backend, total: Callable[..., Array], *rows: Array) -> Array:
    """What `total` sums along the last axis of `rows`, in the widest type."""
    xp, (*batch, size) = backend.xp, rows[0].shape
    run = _DOUBLE_RUN if is_double(xp, rows[0].dtype) else _SINGLE_RUN
    if size <= run:
        result = total(*rows)
        return result if run == _DOUBLE_RUN else xp.astype(result, wide_dtype(backend, result))
    whole = size - size % run
    runs = total(*[xp.reshape(row[..., :whole], (*batch, size // run, run)) for row in rows])
    result = xp.sum(runs, axis=-1, dtype=wide_dtype(backend, runs))
    return result if whole == size else result + total(*[row[..., whole:] for row in rows])


def _flat(xp: Any, x: Array, order: tuple[int, ...]) -> Array:
    """`x` with the modes of `order`, its last, as one axis."""
    batch_dims = x.ndim - len(order)
    shape = (*x.shape[:batch_dims], math.prod(x.shape[batch_dims:]))
    return x if len(order) == 1 else xp.reshape(permute_modes(xp, x, order), shape)


def squared_norm(backend: Backend, x: Array, batch_dims: int = 0) -> Array:
    """The sum of squared magnitudes over all but the batch axes, in the widest float."""
    flat = _flat(backend.xp, x, memory_order(backend, x, batch_dims))
    return _sum_in_runs(backend, backend.sum_of_squares, flat)


def dot(backend: Backend, x: Array, y: Array) -> Array:
    """The sum of conj(x) * y, for arrays of one shape and working type."""
    xp, order = backend.xp, memory_order(backend, x)
    total = _sum_in_runs(backend, xp.vecdot, _flat(xp, x, order), _flat(xp, y, order))
    return total if total.dtype == x.dtype else xp.astype(total, x.dtype)


def safe_root(xp: Any, squares: Array) -> Array:
    """The square root, whose value and gradient are 0 at 0 and at the rounding noise below it."""
    vanishes = squares <= 0
    return xp.where(vanishes, 0, xp.sqrt(xp.where(vanishes, 1, squares)))


def peak(backend: Backend, x: Array, axes: tuple[int, ...]) -> Array:
    """A constant divisor that brings the largest magnitude along `axes` to 1, if it is finite."""
    xp = backend.xp
    largest = xp.max(xp.abs(backend.detach(x)), axis=axes, keepdims=True)
    return xp.where(xp.isfinite(largest), nonzero_or_one(xp, largest), 1)


def safe_norm(backend: Backend, x: Array, batch_dims: int = 0) -> Array:
    """The norm over all but the batch axes, scaled first so that no square leaves the range."""
    xp, scale = backend.xp, peak(backend, x, tuple(range(batch_dims, x.ndim)))
    root = safe_root(xp, squared_norm(backend, x / scale, batch_dims))
    return xp.astype(root, scale.dtype) * xp.reshape(scale, root.shape)


def in_range(backend: Backend, squares: Array, double: bool) -> bool:
    """Whether a sum of squares is so far from its type's limits that none of them was lost."""
    limit = 1e250 if double else 1e22
    return 1 / limit < float(backend.detach(squares)) < limit


def norm(backend: Backend, x: Array) -> Array:
    """The norm of an array of a working type. On the host, only extreme data is scaled."""
    xp, double = backend.xp, is_double(backend.xp, x.dtype)
    if backend.on_host(x):
        with np.errstate(all="ignore"):
            squares = squared_norm(backend, x)
        if in_range(backend, squares, double):
            return xp.sqrt(squares) if double else xp.astype(xp.sqrt(squares), xp.float32)
    if 0 in x.shape:
        return xp.sum(xp.abs(x))
    return safe_norm(backend, x)
