"""The ranks of a tensor's unfoldings, and the bounds on its CP rank that follow from shapes."""

import math
from collections.abc import Sequence
from typing import Any

from nmode.algebra.arrays import adjoint, inverse_order, permute_modes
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
    xp, size, eps = backend.xp, math.prod(x.shape), float(backend.xp.finfo(x.dtype).eps)
    # Short modes are cheap and go first, since each may shrink the tensor for the next.
    order = sorted(range(x.ndim), key=x.shape.__getitem__)
    x, ranks = permute_modes(xp, x, order), []
    for length in tuple(x.shape):
        # Each pass takes the first mode and puts it last, so that no unfolding is a copy.
        x = xp.reshape(x, (length, -1)).mT
        least = tolerance(rtol, max(rounding, eps * max(length, size // length)))
        if math.prod(x.shape) < size or not _is_clearly_full(backend, x, least**2 + eps**0.5):
            x = _in_row_basis(backend, x, least)
        elif length > x.shape[0]:
            x = xp.linalg.qr(x.mT)[1].mT
        ranks.append(x.shape[1])
        if not ranks[-1]:
            return xp.reshape(x, (0,) * len(order))
    return permute_modes(xp, xp.reshape(x, tuple(ranks)), inverse_order(order))


def _is_clearly_full(backend: Backend, matrix: Array, least_square: float) -> bool:
    """A Gram matrix has half the digits, which is enough to show that nothing is near zero."""
    xp, tall = backend.xp, matrix if matrix.shape[0] >= matrix.shape[1] else matrix.mT
    squares = backend.to_numpy(xp.linalg.eigvalsh(adjoint(xp, tall) @ tall))
    return bool(squares.min() > least_square * squares.max())


def _in_row_basis(backend: Backend, rows: Array, rtol: float) -> Array:
    """The coordinates of the rows of a matrix in an orthonormal basis of their span."""
    xp = backend.xp
    if rows.shape[0] < rows.shape[1]:
        rows = xp.linalg.qr(rows.mT)[1].mT
    square = xp.linalg.qr(rows)[1] if rows.shape[0] > rows.shape[1] else rows
    _, values, basis = xp.linalg.svd(square, full_matrices=False)
    values = backend.to_numpy(values)
    return rows @ adjoint(xp, basis[: int((values > rtol * values[0]).sum()), :])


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
