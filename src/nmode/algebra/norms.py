"""Frobenius norms and inner products that keep their digits on long, tiny and huge data."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nmode.algebra.arrays import (
    conj,
    is_complex,
    is_double,
    memory_order,
    nonzero_or_one,
    permute_modes,
)
from nmode_backends import Array, Backend, DType

# Sums are taken in runs, and the runs are added up in double precision. At these lengths the
# rounding within a run stays near 1e-7 in single and 1e-13 in double precision.
_SINGLE_RUN, _DOUBLE_RUN = 256, 2**16
_SHORTEST_ROW = 4
# A temporary of this many entries costs less than planning runs.
_SMALL = 2**15


def wide_dtype(backend: Backend, x: Array) -> DType:
    """The widest type of the device that is real or complex as `x` is."""
    xp, wide = backend.xp, backend.widest_float(x.device)
    if is_complex(xp, x.dtype):
        return xp.complex128 if wide == xp.float64 else xp.complex64
    return wide


def widened(backend: Backend, x: Array) -> Array:
    """`x` in the widest real or complex type of its device."""
    return x if is_double(backend.xp, x.dtype) else backend.xp.astype(x, wide_dtype(backend, x))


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


def _sum_all(backend: Backend, total: Callable[..., Array], batch_dims: int, *xs: Array) -> Array:
    """What `total` sums over all but the batch axes, read in the order of memory."""
    xp, first = backend.xp, xs[0]
    if first.ndim == batch_dims + 1:
        return _sum_in_runs(backend, total, *xs)
    order = memory_order(backend, first, batch_dims)
    rows = [permute_modes(xp, x, order) for x in xs]
    if all(backend.is_contiguous(x) for x in rows) or rows[0].shape[-1] < _SHORTEST_ROW:
        shape = (*first.shape[:batch_dims], math.prod(first.shape[batch_dims:]))
        return _sum_in_runs(backend, total, *[xp.reshape(x, shape) for x in rows])
    sums = _sum_in_runs(backend, total, *rows)  # row by row, since a flat form would be a copy
    return xp.sum(sums, axis=tuple(range(batch_dims, sums.ndim)))


def squared_norm(backend: Backend, x: Array, batch_dims: int = 0) -> Array:
    """The sum of squared magnitudes over all but the batch axes, in the widest float."""
    return _sum_all(backend, backend.sum_of_squares, batch_dims, x)


def dot(backend: Backend, x: Array, y: Array) -> Array:
    """The sum of conj(x) * y, for arrays of one shape and working type."""
    xp = backend.xp
    if is_double(xp, x.dtype) and backend.is_contiguous(x) and backend.is_contiguous(y):
        return backend.dot(x, y)
    size = math.prod(x.shape)
    if size <= _SINGLE_RUN:
        return backend.dot(x, y)
    if size <= _SMALL:
        return xp.sum(conj(xp, x) * y)  # libraries add in pairs, which keeps the digits
    return xp.astype(_sum_all(backend, xp.vecdot, 0, x, y), x.dtype, copy=False)


def safe_root(xp: Any, squares: Array) -> Array:
    """The square root, whose value and gradient are 0 at 0 and at the rounding noise below it."""
    vanishes = squares <= 0
    return xp.where(vanishes, 0, xp.sqrt(xp.where(vanishes, 1, squares)))


def peak(backend: Backend, x: Array, axes: tuple[int, ...]) -> Array:
    """A constant divisor that brings the largest magnitude along `axes` near 1, if it is finite."""
    xp = backend.xp
    largest = xp.max(xp.abs(backend.detach(x)), axis=axes, keepdims=True)
    least = float(xp.finfo(largest.dtype).smallest_normal)  # whose reciprocal is still finite
    return xp.where(xp.isfinite(largest), xp.clip(nonzero_or_one(xp, largest), min=least), 1)


def safe_norm(backend: Backend, x: Array, batch_dims: int = 0) -> Array:
    """The norm over all but the batch axes, scaled first so that no square leaves the range."""
    xp, scale = backend.xp, peak(backend, x, tuple(range(batch_dims, x.ndim)))
    root = safe_root(xp, squared_norm(backend, x / scale, batch_dims))
    return xp.astype(root, scale.dtype) * xp.reshape(scale, root.shape)


def in_range(backend: Backend, squares: Array, double: bool) -> bool:
    """Whether a sum of squares is so far from its type's limits that none of them was lost."""
    limit = 1e250 if double else 1e22
    return 1 / limit < backend.to_float(squares) < limit


def norm(backend: Backend, x: Array) -> Array:
    """The norm of an array of a working type. On the host, only extreme data is scaled."""
    xp, double = backend.xp, is_double(backend.xp, x.dtype)
    if backend.on_host(x):
        if (double and backend.is_contiguous(x)) or math.prod(x.shape) <= _DOUBLE_RUN:
            # One sum in double precision: a small copy costs less than runs.
            if not double:
                return xp.astype(backend.norm(xp.astype(x, wide_dtype(backend, x))), xp.float32)
            if 1e-125 < backend.to_float(root := backend.norm(x)) < 1e125:
                return root
        else:
            with np.errstate(all="ignore"):
                squares = squared_norm(backend, x)
            if in_range(backend, squares, double):
                return xp.sqrt(squares) if double else xp.astype(xp.sqrt(squares), xp.float32)
    return xp.sum(xp.abs(x)) if 0 in x.shape else safe_norm(backend, x)
