"""Lowers the ranks of a train: a sweep makes it orthogonal, and one back truncates it.

That is the rounding of Oseledets (2011). Its cost is that of the first sweep, at the old ranks.
So that sweep here keeps only the range of a random sketch of each core, where the Gram matrix of
the cores to its right shows that the rest is negligible. The sketch decides the time, and the
bound on the error holds for any draw. Where half the digits do, `gram_rounding` is quicker.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from nmode.algebra.arrays import adjoint, real
from nmode.algebra.bond_grams import (
    HIGH_RANK,
    Blocks,
    Gram,
    diagonal_blocks,
    extended,
    times_blocks,
)
from nmode.algebra.norms import squared_norm
from nmode.algebra.products import Unfolding
from nmode.algebra.subspace import Tensor, is_too_coarse, orthonormal, spectrum, tails
from nmode.algebra.trains import Cores, in_units, mirrored, wide
from nmode_backends import Array, Backend

# The share of the error that sketches may take.
_SKETCH_SHARE = 0.1
# The columns of a first sketch. Below three times this rank, none is tried.
_COLUMNS = HIGH_RANK // 3


class Budget:
    """Chooses each rank in turn. What a bond leaves of its share of the error goes to the next.

    Args:
        bounds: The most that each rank may be.
        squared_error: What all bonds together may discard, or None to keep the bounds.
    """

    def __init__(self, bounds: Sequence[int], squared_error: float | None) -> None:
        self.bounds, self.left, self.spent = list(bounds), squared_error, 0.0

    @property
    def share(self) -> float | None:
        """What the next bond may discard."""
        return None if self.left is None else max(self.left, 0) / len(self.bounds)

    def rank(self, squares: np.ndarray, unseen: float = 0.0) -> int:
        """The next rank, for these squared singular values and `unseen` in those after them."""
        lost = tails(squares) + unseen
        rank = min(self.bounds[0], len(squares))
        if self.left is not None:
            rank = min(rank, 1 + int(np.sum(lost > self.share)))
            self.left -= float(lost[rank - 1])
        self.spent += float(lost[rank - 1])
        self.bounds = self.bounds[1:]
        return rank


class _Matrix:
    """A matrix of norm 1 or less, with what `spectrum` asks of a tensor."""

    def __init__(self, backend: Backend, values: Array) -> None:
        self.backend, self.shape, self.dtype = backend, values.shape, values.dtype
        self.rows = Unfolding(backend, values, 0)

    def unfolding(self, mode: int) -> Unfolding:
        return self.rows

    def gram(self, mode: int, basis: Array | None = None) -> Array:
        return self.rows.gram(basis)


class Orthogonal(NamedTuple):
    """A train of norm 1 or 0, whose cores but the first have orthonormal rows.

    Attributes:
        log_norm: The binary logarithm of the norm that it was divided by.
        error: A bound on the relative error that it was made with.
    """

    cores: list[Array]
    log_norm: float
    error: float


class Rounded(NamedTuple):
    """A train over 2^log_norm, and the share of its squared norm that truncation discarded."""

    cores: list[Array]
    log_norm: float
    lost: float


def rounded(
    backend: Backend, cores: Cores, bounds: Sequence[int], max_error: float, by_ranks: bool
) -> Rounded:
    """The train at the lowest ranks up to `bounds` that meet `max_error`.

    Args:
        by_ranks: Keep the bounds, even if lower ranks would do.
    """
    cores, log_norm, error = _orthogonalized(backend, cores, max_error, max(bounds) * by_ranks)
    budget = Budget(bounds, None if by_ranks else (max_error - error) ** 2)
    return Rounded(truncated(backend, cores, budget), log_norm, budget.spent)


def _orthogonalized(backend: Backend, cores: Cores, max_error: float, least: int) -> Orthogonal:
    """Make a train orthogonal, and drop a small part of what `max_error` allows.

    Args:
        least: A rank below which nothing is dropped.
    """
    chain = [diagonal_blocks(backend, core) for core in mirrored(backend.xp, cores)]
    width, allowed = max(_COLUMNS, least), _SKETCH_SHARE * max_error
    if any(core.shape[0] >= 3 * width for core in cores) and (
        grams := _right_grams(backend, chain)
    ):
        train = _swept(backend, chain, grams, allowed**2 / len(cores), width)
        if train.error <= allowed:  # not so where terms cancel, and the norm was overestimated
            return train
    return _swept(backend, chain, [None] * len(chain), 0.0, width)


def _swept(
    backend: Backend,
    chain: Sequence[Blocks],
    grams: Sequence[Gram | None],
    share: float,
    width: int,
) -> Orthogonal:
    """One sweep, in which each core with a Gram matrix may lose `share` of the energy."""
    xp, rng, like = backend.xp, np.random.default_rng(0), chain[0][0][2]
    carried = xp.ones((1, 1), dtype=like.dtype, device=like.device)
    done, exponent, log_lost = [], 0.0, -math.inf
    for blocks, gram in zip(chain, grams, strict=True):
        matrix, step = in_units(backend, times_blocks(xp, carried, blocks))
        exponent += float(step)
        if not math.isfinite(float(squared_norm(backend, matrix))):
            raise ValueError("the cores must be finite to be rounded, but hold NaN or inf")
        basis, lost = _range(backend, matrix, gram, share, width, rng)
        if gram and lost:
            log_lost = np.logaddexp2(log_lost, math.log2(lost) + 2 * exponent + gram.exponent)
        if lost or matrix.shape[0] > matrix.shape[1]:  # a rank that stayed high ends the tries
            width = max(width, basis.shape[1])
        done.append(xp.reshape(basis, (carried.shape[0], -1, basis.shape[1])))
        carried = xp.matmul(adjoint(xp, basis), matrix)
    size = float(xp.abs(carried[0, 0]))
    done[-1], exponent = done[-1] * (carried[0, 0] / (size or 1)), exponent + math.log2(size or 1)
    return Orthogonal(mirrored(xp, done), exponent, 2 ** min(log_lost / 2 - exponent, 0))


def truncated(backend: Backend, cores: Cores, budget: Budget) -> list[Array]:
    """Truncate the bonds of an `Orthogonal` train from left to right."""
    xp, done, core = backend.xp, [], cores[0]
    eps = float(xp.finfo(core.dtype).eps)
    for following in cores[1:]:
        matrix = xp.reshape(core, (-1, core.shape[2]))
        too_coarse = partial(is_too_coarse, budget.bounds[0], budget.share, eps)
        squares, vectors = spectrum(cast(Tensor, _Matrix(backend, matrix)), 0, too_coarse)
        basis = vectors(budget.rank(squares))
        done.append(xp.reshape(basis, (*core.shape[:2], -1)))
        product = xp.matmul(xp.matmul(adjoint(xp, basis), matrix), wide(xp, following))
        core = xp.reshape(product, (-1, *following.shape[1:]))
    return [*done, core]


def rescaled(xp: Any, cores: Cores, log_norm: float, dtype: Any) -> list[Array]:
    """The train times 2^log_norm. The last core takes that, unless it is huge or tiny."""
    if abs(log_norm) < math.log2(float(xp.finfo(dtype).max)) / 4:
        cores = [*cores[:-1], cores[-1] * 2**log_norm]
    else:
        cores = [core * 2 ** (log_norm / len(cores)) for core in cores]
    return [xp.astype(core, dtype, copy=False) for core in cores]


def _right_grams(backend: Backend, chain: Sequence[Blocks]) -> list[Gram] | None:
    """For each core, the Gram matrix of all after it; None if one is out of range."""
    like = chain[0][0][2]
    grams = [Gram(backend.xp.ones((1, 1), dtype=like.dtype, device=like.device), 0.0)]
    for blocks in reversed(chain[1:]):
        if (gram := extended(backend, blocks, grams[-1])) is None:
            return None
        grams.append(gram)
    return grams[::-1]


def _range(
    backend: Backend,
    matrix: Array,
    gram: Gram | None,
    share: float,
    width: int,
    rng: np.random.Generator,
) -> tuple[Array, float]:
    """Orthonormal columns for a core, and a bound on the train's energy that they miss."""
    xp, most = backend.xp, min(matrix.shape) // 2
    if gram is None or width > most:
        return orthonormal(backend, matrix), 0.0
    weights, rest, basis = gram.matrix, matrix, matrix[:, :0]
    lengths = xp.sqrt(xp.abs(xp.linalg.diagonal(weights)))

    def energy(rows: Array) -> float:
        return abs(float(real(xp, backend.dot(rows, xp.matmul(rows, weights)))))

    while width := min(width, most - basis.shape[1]):
        draws = backend.from_numpy(rng.standard_normal((rest.shape[1], width)), rest.device)
        sketch = xp.matmul(rest, weights @ xp.astype(draws / lengths[:, None], rest.dtype))
        basis = orthonormal(backend, xp.concat([basis, sketch], axis=1))
        kept = xp.matmul(adjoint(xp, basis), matrix)
        rest = xp.matmul(basis, kept)
        rest -= matrix
        allowed, width = share * energy(kept), basis.shape[1] // 2
        # By Cauchy and Schwarz, which spares the product with the Gram matrix.
        bound = float(xp.sum(xp.sqrt(backend.sum_of_squares(rest.mT)) * lengths)) ** 2
        lost = bound if bound <= allowed else energy(rest)
        if lost <= allowed:
            return basis, lost
    return orthonormal(backend, matrix), 0.0
