"""Leading left singular vectors of an unfolding, by the cheapest route that keeps their digits.

They are eigenvectors of the Gram matrix of the unfolding's shorter side. If that matrix is large
beside the rank, a Krylov method finds them without it. If the singular values that matter are so
small that their squares drown in rounding, a second Gram matrix recovers them.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from nmode.algebra.arrays import nonzero_or_one
from nmode.operands.base import Operand
from nmode.tucker.bases import eigenpairs, orthonormal, random_columns
from nmode.tucker.krylov import krylov_vectors
from nmode_backends import Array

_EXTRA_COLUMNS = 8
_MOST_STEPS = 300
_SMALL = 96  # no iteration beats factorizing a matrix of this size


class Spectrum(NamedTuple):
    """Squared singular values on the host, descending, and a function from rank to vectors."""

    squares: np.ndarray
    vectors: Callable[[int], Array]


class _ShortSide:
    """An unfolding or, if that is tall and in memory, its transpose."""

    def __init__(self, operand: Operand, mode: int) -> None:
        self.operand, self.mode, self.matrix = operand, mode, operand.unfolding(mode)
        tall = self.matrix and self.matrix.rows > self.matrix.columns
        self.turned = self.matrix.transpose() if self.matrix and tall else None
        side = self.turned or self.matrix
        self.rows = side.rows if side else operand.shape[mode]
        self.gram = side.gram if side else partial(operand.gram, mode)
        self.gram_product = side.gram_product if side else partial(operand.gram_product, mode)

    def to_left(self, vectors: Array) -> Array:
        """The unfolding's left singular vectors, from this side's."""
        if self.turned is None:
            return vectors
        return orthonormal(self.operand.backend, self.turned.project(vectors).mT)

    def from_left(self, vectors: Array) -> Array:
        """Vectors of this side that capture no less than `vectors` of the unfolding."""
        return self.matrix.project(vectors).mT if self.matrix and self.turned else vectors


def singular_vectors(
    operand: Operand, mode: int, rank: int, accuracy: float = 0.0, guess: Array | None = None
) -> Array:
    """The `rank` leading left singular vectors of X_(mode), as (*batch, I_mode, rank).

    Args:
        accuracy: The share by which the squared error may exceed that of the exact vectors.
        guess: Vectors to improve on. The result then captures no less than they do.
    """
    products = _affordable_products(operand, mode, rank + _EXTRA_COLUMNS)
    if guess is not None and accuracy and products >= 2.5:  # later sweeps finish the work
        return _iterated(_ShortSide(operand, mode), rank, accuracy, guess, 1 + (products >= 8))[0]
    if products >= (4 if accuracy else 100):
        steps = int(min(products / 2, _MOST_STEPS))
        vectors, converged = _iterated(_ShortSide(operand, mode), rank, accuracy, guess, steps)
        if converged or steps == _MOST_STEPS:
            return vectors
    return spectrum(operand, mode, partial(_blurred, rank=rank, eps=operand.eps)).vectors(rank)


def spectrum(operand: Operand, mode: int, is_blurred: Callable[[np.ndarray], bool]) -> Spectrum:
    """All singular values of X_(mode), refined if `is_blurred` says so of their squares."""
    backend, xp, side = operand.backend, operand.xp, _ShortSide(operand, mode)
    values, vectors = eigenpairs(backend, side.gram(None))
    squares = backend.to_numpy(values)
    if is_blurred(squares):
        squares, vectors = _refined(side, xp.astype(vectors, operand.dtype))
    return Spectrum(squares, lambda r: side.to_left(xp.astype(vectors[..., :r], operand.dtype)))


def has_spectrum(operand: Operand, mode: int) -> bool:
    """Whether a Gram matrix of X_(mode) takes no more memory than the data or an intermediate."""
    return operand.shape[mode] ** 2 <= operand.room or operand.unfolding(mode) is not None


def _affordable_products(operand: Operand, mode: int, width: int) -> float:
    """How many Krylov steps cost as much as the spectrum, counting slow factorizations dearly."""
    rows = operand.shape[mode]
    if rows > _SMALL:
        rows = _ShortSide(operand, mode).rows
    if rows <= max(_SMALL, 3 * width):
        return 0
    if not has_spectrum(operand, mode):
        return math.inf
    direct = rows * operand.pass_cost + 25 * rows**3
    if rows**2 > operand.room:  # spend time to save memory
        direct *= 4
    step = 4 * width * operand.pass_cost + 40 * rows * width**2 + 100 * width**3 + 10**7
    return 0 if operand.streamed else direct / step


def _blurred(squares: np.ndarray, rank: int, eps: float) -> bool:
    """Whether rounding in a Gram matrix could add noticeably to the error of `rank` vectors."""
    kept = squares[..., :rank]
    squared_error = np.maximum(1 - kept.sum(axis=-1), squares[..., rank:].sum(axis=-1)) - 16 * eps
    if squared_error.min() > 1e3 * rank * eps:
        return False
    noise = eps * kept[..., 0]
    # Noise turns a vector with singular value s by noise / s^2, which loses (noise / s)^2.
    loss = np.sum(noise[..., None] ** 2 / np.maximum(kept, noise[..., None] + 1e-300), axis=-1)
    return bool((loss > 1e-3 * np.maximum(squared_error, 0) + (20 * eps) ** 2).any())


def _refined(side: _ShortSide, vectors: Array) -> tuple[np.ndarray, Array]:
    """Rotate nearly singular vectors to full accuracy, at the cost of one more Gram matrix.

    The rows of Z = vectors^H X are nearly orthogonal, so scaled to unit length they have a
    well-conditioned Gram matrix. It gives the small factor R of Z = R Q, and the SVD of R has
    the accuracy of one of X itself.
    """
    backend, xp, graded = side.operand.backend, side.operand.xp, side.gram(vectors)
    lengths = xp.sqrt(xp.abs(xp.linalg.diagonal(graded)))[..., :, None]
    divisors = nonzero_or_one(xp, lengths)
    values, rotation = eigenpairs(backend, graded / divisors / divisors.mT)
    factor = lengths * rotation * xp.sqrt(xp.abs(values))[..., None, :]
    rotation, singular_values, _ = xp.linalg.svd(factor, full_matrices=False)
    rotated = vectors @ xp.astype(rotation, vectors.dtype)
    return backend.to_numpy(singular_values) ** 2, orthonormal(backend, rotated)


def _iterated(
    side: _ShortSide, rank: int, accuracy: float, guess: Array | None, steps: int
) -> tuple[Array, bool]:
    """The vectors by a Krylov method, and whether they reached the accuracy."""
    operand, backend, product = side.operand, side.operand.backend, side.gram_product
    count = _EXTRA_COLUMNS + (rank if guess is None else 0)
    start = random_columns(operand, np.random.default_rng(side.mode), side.rows, count)
    if guess is not None:
        start = operand.xp.concat([side.from_left(guess), start], axis=-1)
    squares, vectors, converged = krylov_vectors(backend, product, start, rank, accuracy, steps)
    # Plain subspace iteration keeps each vector's digits, however weak it is.
    for _ in range(3 if _blurred(squares, rank, operand.eps) else 0):
        vectors = _refined(side, orthonormal(backend, product(vectors)))[1]
    return side.to_left(vectors[..., :rank]), converged
