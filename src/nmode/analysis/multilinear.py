"""The ranks of a tensor's unfoldings, and the bounds on its CP rank that follow from shapes."""

import math
from collections.abc import Sequence
from typing import Any

from nmode.algebra.arrays import adjoint, conj
from nmode.analysis.arguments import checked_shape, complete_array, tolerance
from nmode_backends import Array, Backend


def multilinear_rank(x: Any, *, rtol: float | None = None) -> tuple[int, ...]:
    """Return the n-rank of every mode: the dimension of the span of its fibers.

    These are the smallest ranks of an exact Tucker model. For the ranks that suffice at a given
    error, see `hosvd(x, max_error=...)`.

    Args:
        x: A tensor without missing entries.
        rtol: Singular values up to this share of the largest count as zero. By default, those
            that rounding in the type of `x` can explain.

    Example:
        >>> import numpy as np, nmode
        >>> nmode.multilinear_rank(np.arange(24).reshape(2, 3, 4))
        (2, 2, 2)
    """
    backend, x, rounding = complete_array(x, "x")
    with backend.fitting(x.device):
        return tuple(concise_core(backend, x, rounding, rtol).shape)


def concise_core(backend: Backend, x: Array, rounding: float, rtol: float | None = None) -> Array:
    """The core of an exact Tucker model of `x` with orthonormal factors and the least ranks."""
    xp, size = backend.xp, math.prod(x.shape)
    eps, shape = float(xp.finfo(x.dtype).eps), list(x.shape)
    for length in tuple(shape):
        # Each pass takes the first mode and puts it last, so that no unfolding is a copy.
        fibers = xp.reshape(x, (length, -1)).mT
        summation = eps * max(length, size // length)
        x = _in_row_basis(backend, fibers, tolerance(rtol, max(rounding, summation)), eps)
        shape = [*shape[1:], x.shape[1]]
        if not x.shape[1]:
            return xp.reshape(x, (0,) * len(shape))
    return xp.reshape(x, tuple(shape))


def _in_row_basis(backend: Backend, rows: Array, rtol: float, eps: float) -> Array:
    """The coordinates of the rows of a matrix in an orthonormal basis of their span."""
    xp, (count, length) = backend.xp, rows.shape
    if length > count:
        rows = xp.linalg.qr(rows.mT)[1].mT
    # A Gram matrix has half the digits, which is enough to show that nothing is near zero.
    squares = backend.to_numpy(xp.linalg.eigvalsh(adjoint(xp, rows) @ rows))
    if squares.min() > (rtol**2 + eps**0.5) * squares.max():
        return rows
    _, values, basis = xp.linalg.svd(xp.linalg.qr(rows)[1], full_matrices=False)
    values = backend.to_numpy(values)
    return rows @ conj(xp, basis[: int((values > rtol * values[0]).sum()), :]).mT


def max_rank_bound(shape: Sequence[int]) -> int:
    """Return a CP rank that no tensor of this shape exceeds: min(IJ, IK, JK) for three modes.

    A tensor is the sum of its fibers along its longest mode, each of which has rank one.

    Example:
        >>> import nmode
        >>> nmode.max_rank_bound((3, 4, 5))
        12
    """
    sizes = checked_shape(shape)
    return math.prod(sizes) // max(sizes)
