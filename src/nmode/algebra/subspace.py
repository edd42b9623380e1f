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
from typing import Any, NamedTuple, Protocol

import numpy as np

from nmode.algebra.arrays import (
    adjoint,
    nonzero_or_one,
    real_dot,
)
from nmode.algebra.norms import widened
from nmode.algebra.products import Unfolding
from nmode_backends import Array, Backend, Device, DType

# The range finder carries this many columns beyond the rank.
_EXTRA_COLUMNS = 8
_MOST_STEPS = 300
# No iteration beats factorizing a matrix of this size.
_SMALL = 96
# Reading an entry from storage takes as long as this many multiplications.
_READ_COST = 64
# Vectors to ten digits. Residuals stall at rounding errors soon after.
_FINEST = 1e-20
# From this many operations on, Householder's QR takes several times as long as Cholesky's.
_LARGE = 10**6


class Tensor(Protocol):
    """What `leading_subspace` needs of a tensor, however it is stored. Every operand is one.

    It has a norm of 1, or is a projection of a tensor that has.
    """

    backend: Backend
    shape: tuple[int, ...]
    batch: tuple[int, ...]
    dtype: DType
    device: Device

    @property
    def eps(self) -> float: ...
    @property
    def pass_cost(self) -> int: ...
    @property
    def memory_budget(self) -> int: ...
    def gram(self, mode: int, basis: Array | None = None) -> Array: ...
    def gram_product(self, mode: int, vectors: Array) -> Array: ...
    def gram_reads(self, mode: int) -> float: ...
    def unfolding(self, mode: int) -> Unfolding | None: ...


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
        return _iterated(side, rank, accuracy, guess, steps=1)[0]
    if worth >= (4 if accuracy else 100):  # a try that fails adds half to the cost
        steps = int(min(worth / 2, _MOST_STEPS))
        vectors, converged = _iterated(side, rank, accuracy, guess, steps)
        if converged or steps == _MOST_STEPS:
            return vectors
    return side.to_left(_factorized(side, partial(needs_qr, rank, x.eps))[1], rank)


def spectrum(x: Tensor, mode: int, needs_qr: Callable[[np.ndarray], bool]) -> Spectrum:
    """All singular values of X_(mode), through QR if `needs_qr` says so of their squares."""
    side = _ShortSide(x, mode)
    squares, vectors = _factorized(side, needs_qr)
    return Spectrum(squares, partial(side.to_left, vectors))


def exact_spectrum(x: Tensor, mode: int, rank: int) -> Spectrum:
    """`spectrum` for a gradient, which needs even the vectors that matter little to the error."""
    return spectrum(x, mode, lambda s: (s[..., :rank] < x.eps**0.35 * s[..., :1]).any())


def tails(squares: np.ndarray) -> np.ndarray:
    """For each rank from 1 up, the sum of the squares after it."""
    sums = np.cumsum(np.maximum(squares[..., :0:-1], 0), axis=-1)[..., ::-1]
    return np.concatenate([sums, np.zeros_like(squares[..., :1])], axis=-1)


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


def needs_qr(rank: int, eps: float, squares: np.ndarray) -> bool:
    """Whether rounding in a Gram matrix could add noticeably to the error of `rank` vectors."""
    kept = squares[..., :rank]
    squared_error = np.maximum(1 - kept.sum(axis=-1), squares[..., rank:].sum(axis=-1)) - 16 * eps
    if squared_error.min() > 1e3 * rank * eps:
        return False
    noise = eps * kept[..., 0]
    # Noise turns a vector with singular value s by noise / s^2, which loses (noise / s)^2.
    loss = np.sum(noise[..., None] ** 2 / np.maximum(kept, noise[..., None] + 1e-300), axis=-1)
    return bool((loss > 1e-3 * np.maximum(squared_error, 0) + (20 * eps) ** 2).any())


def is_too_coarse(bound: int, share: float | None, eps: float, squares: np.ndarray) -> bool:
    """Whether a Gram matrix is too coarse to keep `bound` vectors, or to discard only `share`."""
    if share is None:
        return needs_qr(bound, eps, squares)
    return bool(np.any(share < 100 * eps * squares.shape[-1] ** 0.5))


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
    squares, vectors, converged = lanczos(backend, product, start, rank, accuracy, steps)
    # Plain subspace iteration keeps each vector's digits, however weak it is.
    for _ in range(3 if needs_qr(rank, x.eps, squares) else 0):
        vectors = _through_qr(side, orthonormal(backend, product(vectors)))[1]
    return side.to_left(vectors, rank), converged


def lanczos(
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


def eigenpairs(backend: Backend, hermitian: Array) -> tuple[Array, Array]:
    """Eigenvalues in descending order and their vectors, in the widest type."""
    xp = backend.xp
    values, vectors = xp.linalg.eigh(-widened(backend, hermitian))
    return -values, vectors


def orthonormal(backend: Backend, matrix: Array) -> Array:
    """Q of a QR decomposition. It has as many columns as `matrix`, even if they are dependent."""
    xp, q = backend.xp, widened(backend, matrix)
    rows, columns = matrix.shape[-2:]
    for _ in range(2 if rows * columns**2 >= _LARGE and rows >= 2 * columns else 0):
        gram = adjoint(xp, q) @ q
        lengths = nonzero_or_one(xp, xp.sqrt(xp.abs(xp.linalg.diagonal(gram))))[..., None, :]
        gram = gram / (lengths * lengths.mT)
        independence = float(xp.min(xp.linalg.eigvalsh(gram)))
        if independence < 1e5 * float(xp.finfo(q.dtype).eps):
            break
        q = q @ (adjoint(xp, xp.linalg.inv(xp.linalg.cholesky(gram))) / lengths.mT)
        if independence > 0.1:
            return xp.astype(q, matrix.dtype, copy=False)
    return xp.astype(xp.linalg.qr(q)[0], matrix.dtype, copy=False)


def random_columns(x: Tensor, rng: np.random.Generator, rows: int, count: int) -> Array:
    """Columns of about unit length, the same on every backend and for every item of a batch."""
    draws = (rng.random((rows, count), dtype=np.float32) - 0.5) * (12 / rows) ** 0.5
    columns = x.backend.xp.astype(x.backend.from_numpy(draws, x.device), x.dtype)
    return x.backend.xp.broadcast_to(columns, (*x.batch, rows, count))


def column_phases(xp: Any, basis: Array) -> Array:
    """The sign or phase of the largest entry of each unit column. Near ties go to the first."""
    sizes = xp.abs(basis)
    near = xp.max(sizes, axis=-2, keepdims=True) * (1 - float(xp.finfo(basis.dtype).eps) ** 0.7)
    ties = sizes >= near
    first = ties & (xp.cumulative_sum(xp.astype(ties, sizes.dtype), axis=-2) == 1)
    largest = xp.sum(xp.where(first, basis, 0), axis=-2, keepdims=True)
    return largest / xp.abs(largest)
