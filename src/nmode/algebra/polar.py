"""The nearest matrices with orthonormal rows: the solutions of Procrustes problems."""

import numpy as np

from nmode.algebra.norms import widened
from nmode_backends import Array, Backend

# A Gram matrix serves if rounding in it costs the result less than this share of its digits.
_LOST_DIGITS = 0.4


def polar(backend: Backend, matrices: Array) -> Array:
    """U Vᵀ, where U S Vᵀ is the SVD of each of a stack of real matrices that are not tall.

    On the host that is (M Mᵀ)^(-1/2) M, in a third of the time, unless M is ill conditioned.
    """
    xp = backend.xp
    if not backend.on_host(matrices):
        return _by_svd(backend, matrices)
    wide = widened(backend, matrices)
    limits = xp.finfo(wide.dtype)
    largest = float(limits.max) ** 0.9  # a product may overflow
    squares, vectors = xp.linalg.eigh(xp.clip(wide @ wide.mT, -largest, largest))
    good = squares[..., :1] > float(limits.eps) ** _LOST_DIGITS * squares[..., -1:]
    roots = xp.sqrt(xp.where(good, squares, 1.0))[..., None, :]
    result = xp.astype((vectors / roots) @ vectors.mT @ wide, matrices.dtype, copy=False)
    bad = np.flatnonzero(~backend.to_numpy(good))
    if not len(bad):
        return result
    flat, given = (xp.reshape(x, (-1, *x.shape[-2:])) for x in (result, matrices))
    exact = _by_svd(backend, xp.take(given, backend.from_numpy(bad, given.device), axis=0))
    sources = np.arange(flat.shape[0])
    sources[bad] = len(sources) + np.arange(len(bad))
    merged = xp.take(xp.concat([flat, exact]), backend.from_numpy(sources, flat.device), axis=0)
    return xp.reshape(merged, result.shape)


def _by_svd(backend: Backend, matrices: Array) -> Array:
    left, _, right = backend.xp.linalg.svd(matrices.mT, full_matrices=False)
    return (left @ right).mT
