"""The randomized range finder: leading eigenvectors of a Gram matrix, from its products alone."""

from collections.abc import Callable

import numpy as np

from nmode.algebra.arrays import adjoint, real_dot
from nmode.algebra.bases import eigenpairs, orthonormal
from nmode_backends import Array, Backend

# Vectors to ten digits. Residuals stall at rounding errors soon after.
_FINEST = 1e-20


def find_range(
    backend: Backend,
    product: Callable[[Array], Array],
    start: Array,
    rank: int,
    accuracy: float,
    steps: int,
) -> tuple[np.ndarray, Array, bool]:
    """Block Lanczos with thick restarts, until the eigenvectors' residuals are small enough.

    The matrix has a trace of at most about 1.

    Args:
        product: Multiplies the matrix by a block of vectors.
        start: A first block, with a few more columns than `rank`.
        accuracy: It stops when more steps would lower the squared error by less than this share.
        steps: The most products after the first.

    Returns:
        Eigenvalues on the host and their vectors, as many as `start` has columns, and whether
        they reached the accuracy.
    """
    xp, width, eps = backend.xp, start.shape[-1], float(backend.xp.finfo(start.dtype).eps)
    basis = orthonormal(backend, start)
    images = product(basis)
    residuals = images - basis @ (adjoint(xp, basis) @ images)
    done, vectors = np.zeros(start.shape[:-2], dtype=bool), basis
    for _ in range(steps):
        fresh = _new_directions(backend, basis, residuals)
        basis = xp.concat([basis, fresh], axis=-1)
        images = xp.concat([images, product(fresh)], axis=-1)
        values, rotation = eigenpairs(backend, adjoint(xp, basis) @ images)
        rotation = xp.astype(rotation[..., : 2 * width], start.dtype)
        basis, images = basis @ rotation, images @ rotation
        scaled = basis[..., :width] * xp.astype(values[..., None, :width], start.dtype)
        residuals = images[..., :width] - scaled

        # An item of a batch that is done keeps the vectors that it would get alone.
        frozen = backend.from_numpy(done[..., None, None], start.device)
        vectors = xp.where(frozen, vectors, basis[..., :width])
        squares = backend.to_numpy(values[..., :width])
        lengths = np.sqrt(backend.to_numpy(real_dot(xp, residuals.mT, residuals.mT)))
        done = done | _is_accurate(squares, lengths - 8 * eps * squares[..., :1], rank, accuracy)
        if done.all():
            break
    return squares, vectors, bool(done.all())


def _new_directions(backend: Backend, basis: Array, residuals: Array) -> Array:
    """Orthonormal columns that are orthogonal to `basis`, and with it span `residuals`."""
    xp = backend.xp
    fresh = orthonormal(backend, residuals - basis @ (adjoint(xp, basis) @ residuals))
    if xp.max(xp.abs(adjoint(xp, basis) @ fresh)) < 16 * xp.finfo(basis.dtype).eps:
        return fresh
    # The residuals were dependent or nearly zero, so that QR made up directions of its own.
    return orthonormal(backend, xp.concat([basis, fresh], axis=-1))[..., basis.shape[-1] :]


def _is_accurate(
    squares: np.ndarray, residuals: np.ndarray, rank: int, accuracy: float
) -> np.ndarray:
    """An eigenvalue is short by about its residual squared over its gap to those not held."""
    residuals = np.maximum(residuals[..., :rank], 0)
    gaps = np.maximum(squares[..., :rank] - squares[..., -1:], residuals)
    shortfall = np.sum(residuals**2 / np.where(gaps > 0, gaps, 1), axis=-1)
    captured = np.sum(squares[..., :rank], axis=-1)
    # Where little can be captured, as in very sparse data, the error alone would accept anything.
    squared_error = np.clip(1 - captured, 0, 30 * np.abs(captured))
    accurate: np.ndarray = shortfall <= max(accuracy, _FINEST) * squared_error
    return accurate
