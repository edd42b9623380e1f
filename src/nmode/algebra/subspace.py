"""The one way to the leading left singular vectors of an unfolding, for any storage.

- Gram: they are eigenvectors of the Gram matrix of the unfolding's shorter side.
- QR: if singular values that matter are so small that their squares drown in rounding, a second
  Gram matrix gives the unfolding's triangular factor, which holds them in full.
- Range finder: if the Gram matrix is large beside the rank, Lanczos steps from random vectors go on
  until a residual test passes. If that takes too many, the Gram matrix is formed after all.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from nmode.algebra.arrays import nonzero_or_one
from nmode.algebra.bases import eigenpairs, orthonormal, random_columns
from nmode.algebra.gram import Tensor
from nmode.algebra.range_finder import find_range
from nmode_backends import Array

# The range finder carries this many columns beyond the rank.
_EXTRA_COLUMNS = 8
_MOST_STEPS = 300
# No iteration beats factorizing a matrix of this size.
_SMALL = 96
# Reading an entry from storage takes as long as this many multiplications.
_READ_COST = 64


class Spectrum(NamedTuple):
    """Squared singular values on the host, descending, and a function from rank to vectors."""

    squares: np.ndarray
    vectors: Callable[[int], Array]


class _ShortSide:
    """An unfolding or, if that is tall and in memory, its transpose."""

    def __init__(self, x: Tensor, mode: int) -> None:
        self.x, self.mode, self.rows = x, mode, x.shape[mode]
        self.tall = x.unfolding(mode) if self.rows**2 > math.prod(x.shape) else None
        self.wide = self.tall and self.tall.transpose()
        if self.wide:
            self.rows = self.wide.rows

    def gram(self, basis: Array | None = None) -> Array:
        return self.wide.gram(basis) if self.wide else self.x.gram(self.mode, basis)

    def gram_product(self, vectors: Array) -> Array:
        if self.wide:
            return self.wide.gram_product(vectors)
        return self.x.gram_product(self.mode, vectors)

    def to_left(self, vectors: Array, rank: int) -> Array:
        """The unfolding's leading left singular vectors, from this side's."""
        backend = self.x.backend
        vectors = backend.xp.astype(vectors[..., :rank], self.x.dtype)
        return orthonormal(backend, self.wide.project(vectors).mT) if self.wide else vectors

    def from_left(self, vectors: Array) -> Array:
        """Vectors of this side that capture no less than `vectors` of the unfolding."""
        return self.tall.project(vectors).mT if self.tall else vectors


def leading_subspace(
    x: Tensor, mode: int, rank: int, accuracy: float = 0.0, guess: Array | None = None
) -> Array:
    """The `rank` leading left singular vectors of X_(mode), as (*batch, I_mode, rank).

    Args:
        accuracy: The share by which the squared error may exceed that of the exact vectors.
        guess: Vectors to improve on. The result then captures no less than they do.
    """
    side = _ShortSide(x, mode)
    worth = _steps_per_spectrum(side, rank + _EXTRA_COLUMNS)
    if guess is not None and accuracy and worth >= 2.5:  # later sweeps finish the work
        return _iterated(side, rank, accuracy, guess, steps=1 if worth < 8 else 2)[0]
    if worth >= (4 if accuracy else 100):  # a try that fails adds half to the cost
        steps = int(min(worth / 2, _MOST_STEPS))
        vectors, converged = _iterated(side, rank, accuracy, guess, steps)
        if converged or steps == _MOST_STEPS:
            return vectors
    return side.to_left(_factorized(side, partial(_needs_qr, rank, x.eps))[1], rank)


def spectrum(x: Tensor, mode: int, needs_qr: Callable[[np.ndarray], bool]) -> Spectrum:
    """All singular values of X_(mode), through QR if `needs_qr` says so of their squares."""
    side = _ShortSide(x, mode)
    squares, vectors = _factorized(side, needs_qr)
    return Spectrum(squares, partial(side.to_left, vectors))


def exact_spectrum(x: Tensor, mode: int, rank: int) -> Spectrum:
    """`spectrum` for a gradient, which needs even the vectors that matter little to the error."""
    weak = x.eps**0.35
    return spectrum(x, mode, lambda s: (s[..., :rank] < weak * s[..., :1]).any())


def has_spectrum(x: Tensor, mode: int) -> bool:
    """Whether a Gram matrix of X_(mode) takes no more memory than the data or an intermediate."""
    return x.shape[mode] ** 2 <= x.memory_budget or x.unfolding(mode) is not None


def _factorized(
    side: _ShortSide, needs_qr: Callable[[np.ndarray], bool]
) -> tuple[np.ndarray, Array]:
    """The eigenvalues of the side's Gram matrix on the host, and their vectors."""
    backend = side.x.backend
    values, vectors = eigenpairs(backend, side.gram())
    squares = backend.to_numpy(values)
    if needs_qr(squares):
        return _through_qr(side, backend.xp.astype(vectors, side.x.dtype))
    return squares, vectors


def _steps_per_spectrum(side: _ShortSide, width: int) -> float:
    """How many Lanczos steps of this width cost as much as the Gram matrix and its eigenvectors.

    Costs are in the multiplications of a matmul, of which a factorization's count for many.
    """
    x, rows = side.x, side.rows
    if rows <= max(_SMALL, 3 * width):
        return 0
    if not has_spectrum(x, side.mode):
        return math.inf
    direct = rows * x.pass_cost + 25 * rows**3
    if rows**2 > x.memory_budget:  # spend time to save memory
        direct *= 4
    step = 4 * width * x.pass_cost + 40 * rows * width**2 + 100 * width**3 + 10**7
    reads, read = x.gram_reads(side.mode), _READ_COST * x.pass_cost
    return (direct + reads * read) / (step + min(2 * reads, 2) * read)


def _needs_qr(rank: int, eps: float, squares: np.ndarray) -> bool:
    """Whether rounding in a Gram matrix could add noticeably to the error of `rank` vectors."""
    kept = squares[..., :rank]
    squared_error = np.maximum(1 - kept.sum(axis=-1), squares[..., rank:].sum(axis=-1)) - 16 * eps
    if squared_error.min() > 1e3 * rank * eps:
        return False
    noise = eps * kept[..., 0]
    # Noise turns a vector with singular value s by noise / s^2, which loses (noise / s)^2.
    loss = np.sum(noise[..., None] ** 2 / np.maximum(kept, noise[..., None] + 1e-300), axis=-1)
    return bool((loss > 1e-3 * np.maximum(squared_error, 0) + (20 * eps) ** 2).any())


def _through_qr(side: _ShortSide, vectors: Array) -> tuple[np.ndarray, Array]:
    """Rotate nearly singular vectors to full accuracy, at the cost of one more Gram matrix.

    The rows of Z = vectors^H X are nearly orthogonal, so scaled to unit length they have a
    well-conditioned Gram matrix. It gives the small factor R of Z = R Q, and the SVD of R has
    the accuracy of one of X itself.
    """
    backend, xp, graded = side.x.backend, side.x.backend.xp, side.gram(vectors)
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
    """The vectors by the range finder, and whether they reached the accuracy."""
    x, backend, product = side.x, side.x.backend, side.gram_product
    count = _EXTRA_COLUMNS + (rank if guess is None else 0)
    start = random_columns(x, np.random.default_rng(side.mode), side.rows, count)
    if guess is not None:
        start = x.backend.xp.concat([side.from_left(guess), start], axis=-1)
    squares, vectors, converged = find_range(backend, product, start, rank, accuracy, steps)
    # Plain subspace iteration keeps each vector's digits, however weak it is.
    for _ in range(3 if _needs_qr(rank, x.eps, squares) else 0):
        vectors = _through_qr(side, orthonormal(backend, product(vectors)))[1]
    return side.to_left(vectors, rank), converged
