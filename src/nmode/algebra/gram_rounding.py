"""Rounds a train of high ranks without making it orthogonal (Al Daas, Ballard and Manning, 2022).

If H is the Gram matrix to the left of a bond and L L^H the one to its right, the eigenvalues of
L^H H L are the bond's squared singular values. So one sweep truncates, and it works at the new
ranks. Squares hold half the digits: it gives up wherever their rounding could change the result.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nmode.algebra.arrays import adjoint, real
from nmode.algebra.bond_grams import (
    HIGH_RANK,
    Blocks,
    Gram,
    bounded,
    diagonal_blocks,
    extended,
    margins,
    times_blocks,
)
from nmode.algebra.rounding import Budget, Rounded
from nmode.algebra.subspace import eigenpairs, tails
from nmode.algebra.trains import Cores, identity_core, in_units, mirrored, wide
from nmode_backends import Array, Backend

# A square counts as measured if it is this many times the noise.
_CLEAR = 1e3


@np.errstate(all="ignore")
def rounded(
    backend: Backend, cores: Cores, bounds: Sequence[int], max_error: float, by_ranks: bool
) -> Rounded | None:
    """What `rounding.rounded` gives, or None if Gram matrices do not pay or are too coarse."""
    xp, highest = backend.xp, max(core.shape[0] for core in cores)
    if highest < HIGH_RANK:
        return None
    budget = Budget(bounds, None if by_ranks else max_error**2)
    cores, first = _trimmed(backend, mirrored(xp, cores))
    cores, second = _trimmed(backend, mirrored(xp, cores))
    noise = len(cores) * highest * float(xp.finfo(cores[0].dtype).eps)
    sides = _right_sides(backend, cores, budget.share is not None and budget.share < noise)
    done = sides and _truncated(backend, cores, sides, budget)
    return Rounded(done, first + second, budget.spent) if done else None


def _trimmed(backend: Backend, cores: Cores) -> tuple[list[Array], float]:
    """The same train over 2^exponent, with no bond above the rows of the core before it."""
    xp, done, exponent = backend.xp, [cores[0]], 0.0
    for following in cores[1:]:
        rank, size, bond = done[-1].shape
        if (rows := rank * size) < bond:
            matrix, step = in_units(backend, xp.reshape(done[-1], (rows, bond)))
            done[-1] = xp.reshape(identity_core(xp, matrix, rows), (rank, size, rows))
            following = xp.reshape(matrix @ wide(xp, following), (rows, *following.shape[1:]))
            exponent += float(step)
        done.append(following)
    return done, exponent


def _right_sides(
    backend: Backend, cores: Cores, is_tight: bool
) -> list[tuple[Blocks, Array, Array]] | None:
    """For each bond the next core, the Gram matrix to its right, and that one's Cholesky factor.

    Args:
        is_tight: Noise alone exceeds the error, so that no rank can fall.
    """
    xp, sides = backend.xp, []
    gram: Gram | None = Gram(identity_core(xp, cores[0], 1)[0, ...], 0.0)
    for core in reversed(cores[1:]):
        blocks = diagonal_blocks(backend, core)
        if not (gram := gram and extended(backend, blocks, gram)):
            return None
        try:
            root = xp.linalg.cholesky(gram.matrix)
        except (np.linalg.LinAlgError, RuntimeError):  # the second is torch's
            return None
        pivots = xp.abs(xp.linalg.diagonal(root)) ** 2
        if is_tight and bool(xp.any(pivots < _CLEAR * margins(xp, gram.matrix))):
            return None
        sides.append((blocks, gram.matrix, root))
    return sides[::-1]


def _truncated(
    backend: Backend, cores: Cores, sides: Sequence[tuple[Blocks, Array, Array]], budget: Budget
) -> list[Array] | None:
    """Cut each bond in turn. One that keeps its rank stays as it is, with its blocks."""
    xp, done, core = backend.xp, [], cores[0]
    left = _own_gram(backend, core)
    for following, (blocks, right, root) in zip(cores[1:], sides, strict=True):
        if left is None:
            return None
        rows = adjoint(xp, root) @ left.matrix.mT
        products = rows @ root
        total = float(real(xp, xp.linalg.trace(products)))
        noise = (_noise(xp, left.matrix, right) + _noise(xp, right, left.matrix)) / total
        if not noise < math.sqrt(float(xp.finfo(root.dtype).eps)):  # terms cancel
            return None
        values, vectors = eigenpairs(backend, products)
        squares = backend.to_numpy(values) * ((1 - budget.spent) / total)
        if not (rank := _sure_rank(squares, budget, noise, noise * len(sides))):
            return None
        if rank == len(squares):
            done.append(core)
            core = following
            turned = [(b, a, backend.contiguous(*mirrored(xp, [block]))) for a, b, block in blocks]
            left = extended(backend, turned, left)
        else:
            scaled = vectors[:, :rank] / xp.sqrt(values[:rank])
            basis = xp.reshape(core, (-1, core.shape[2])) @ (root @ scaled)
            done.append(xp.reshape(basis, (*core.shape[:2], rank)))
            matrix = times_blocks(xp, adjoint(xp, scaled) @ rows, blocks)
            core = xp.reshape(matrix, (rank, -1, matrix.shape[1]))
            left = _own_gram(backend, core)
    return [*done, core]


def _own_gram(backend: Backend, core: Array) -> Gram | None:
    """The transposed Gram matrix to the left of a bond, if all before this core is orthonormal."""
    columns = backend.xp.reshape(core, (-1, core.shape[2])).mT
    return bounded(backend, columns @ adjoint(backend.xp, columns))


def _noise(xp: Any, gram: Array, other: Array) -> float:
    """What the margins of one side's Gram matrix add to the sum of a bond's squares."""
    return float(xp.sum(margins(xp, gram) * xp.abs(xp.linalg.diagonal(other))))


def _sure_rank(squares: np.ndarray, budget: Budget, noise: float, excess: float) -> int:
    """The next rank, or 0 if the true squares, whose sum is up to `excess` less, might differ."""
    share, lost = budget.share, tails(squares)
    keeps_all = len(squares) <= budget.bounds[0] and (share is None or squares[-1] > share)
    rank = budget.rank(squares, 0.0 if keeps_all else noise)
    is_needed = share is None or rank == 1 or lost[rank - 2] - excess > share
    is_enough = keeps_all or (share is not None and lost[rank - 1] + noise <= share)
    return rank if is_needed and (is_enough or lost[rank - 1] > _CLEAR * excess) else 0
