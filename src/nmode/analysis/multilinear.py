"""The ranks of a tensor's unfoldings, and the bounds on its CP rank that follow from shapes."""

import math
from collections.abc import Sequence
from typing import Any

from nmode.algebra.arrays import adjoint, conj, inverse_order, memory_order, permute_modes
from nmode.algebra.norms import squared_norm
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
    """The core of an exact Tucker model of `x` with the least ranks."""
    xp, size, eps = backend.xp, math.prod(x.shape), float(backend.xp.finfo(x.dtype).eps)
    # Short modes are cheap and go first, since each may shrink the tensor for the next.
    order = sorted(memory_order(backend, x), key=x.shape.__getitem__)
    x, ranks = permute_modes(xp, x, order), []
    for length in tuple(x.shape):
        # Each pass takes the first mode and puts it last, so that no unfolding is a copy.
        x = xp.reshape(x, (length, -1)).mT
        least = tolerance(rtol, max(rounding, eps * max(length, size // length)))
        x = _with_independent_columns(backend, x, least, math.prod(x.shape) == size)
        ranks.append(x.shape[1])
        if not ranks[-1]:
            return xp.reshape(x, (0,) * len(order))
    return permute_modes(xp, xp.reshape(x, tuple(ranks)), inverse_order(order))


def _with_independent_columns(backend: Backend, x: Array, rtol: float, may_be_full: bool) -> Array:
    """The rows of a matrix in a basis of their span, which is orthonormal unless they are one.

    A Gram matrix has half the digits. That shows which singular values are clearly not zero, and
    the residual shows whether all others are. Only values in between need the SVD.
    """
    xp, is_wide = backend.xp, x.shape[0] < x.shape[1]
    tall = x.mT if is_wide else x
    gram, clear = adjoint(xp, tall) @ tall, rtol**2 + float(xp.finfo(x.dtype).eps) ** 0.5
    if may_be_full:
        squares = backend.to_numpy(xp.linalg.eigvalsh(gram))
        if squares[0] > clear * squares[-1]:
            return gram.mT if is_wide else x
    values, vectors = xp.linalg.eigh(gram)
    squares = backend.to_numpy(values)
    spare = int((squares <= clear * squares[-1]).sum())
    values, coordinates = values[spare:] ** 0.5, tall @ vectors[:, spare:]
    residual = conj(xp, vectors[:, spare:]) @ coordinates.mT
    residual -= tall.mT
    if backend.to_float(squared_norm(backend, residual)) > rtol**2 * squares[-1]:
        _, values, rows = xp.linalg.svd(xp.linalg.qr(tall)[1])
        rank = int(xp.count_nonzero(values > rtol * values[0]))
        values, coordinates = values[:rank], tall @ adjoint(xp, rows[:rank, :])
    return x @ (conj(xp, coordinates) / values) if is_wide else coordinates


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
