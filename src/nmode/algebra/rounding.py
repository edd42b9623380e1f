"""Lowers the ranks of a train: a sweep makes it orthogonal, and one back truncates it.

That is the rounding of Oseledets (2011). Its cost is that of the first sweep, at the old ranks.
So that sweep here keeps only the range of a random sketch of each core, where the Gram matrix of
the cores to its right shows that the rest is negligible. The sketch decides the time, and the
bound on the error holds for any draw.
"""

import math
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, cast

import numpy as np

from nmode.algebra.arrays import adjoint, real
from nmode.algebra.norms import squared_norm
from nmode.algebra.products import Unfolding
from nmode.algebra.subspace import Tensor, is_too_coarse, orthonormal, spectrum, tails
from nmode.algebra.trains import Cores, in_units, mirrored
from nmode_backends import Array, Backend

# The share of the error that sketches may take.
_SKETCH_SHARE = 0.1
# The columns of a first sketch. Below three times this rank, none is tried.
_COLUMNS = 16
# A weight this far below the largest may have underflowed.
_TINY = 1e-30

# The rows and the columns of a core's matrices that each block covers, and its entries.
_Blocks = list[tuple[slice, slice, Array]]
# A Gram matrix over a power of two, and the exponent.
_Gram = tuple[Array, float]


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


def orthogonalized(backend: Backend, cores: Cores, max_error: float, least: int) -> Orthogonal:
    """Make a train orthogonal, and drop a small part of what `max_error` allows.

    Args:
        least: A rank below which nothing is dropped.
    """
    chain = [_diagonal_blocks(backend, core) for core in mirrored(backend.xp, cores)]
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
    chain: Sequence[_Blocks],
    grams: Sequence[_Gram | None],
    share: float,
    width: int,
) -> Orthogonal:
    """One sweep, in which each core with a Gram matrix may lose `share` of the energy."""
    xp, rng, like = backend.xp, np.random.default_rng(0), chain[0][0][2]
    carried = xp.ones((1, 1), dtype=like.dtype, device=like.device)
    done, exponent, log_lost = [], 0.0, -math.inf
    for blocks, gram in zip(chain, grams, strict=True):
        parts = [
            xp.reshape(xp.matmul(carried[:, rows], _wide(xp, block)), (-1, block.shape[2]))
            for rows, _, block in blocks
        ]
        matrix, step = in_units(backend, xp.concat(parts, axis=1))
        exponent += float(step)
        if not math.isfinite(float(squared_norm(backend, matrix))):
            raise ValueError("the cores must be finite to be rounded, but hold NaN or inf")
        basis, lost = _range(backend, matrix, gram, share, width, rng)
        if gram and lost:
            log_lost = np.logaddexp2(log_lost, math.log2(lost) + 2 * exponent + gram[1])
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
        product = xp.matmul(xp.matmul(adjoint(xp, basis), matrix), _wide(xp, following))
        core = xp.reshape(product, (-1, *following.shape[1:]))
    return [*done, core]


def rescaled(xp: Any, cores: Cores, log_norm: float, dtype: Any) -> list[Array]:
    """The train times 2^log_norm. The last core takes that, unless it is huge or tiny."""
    if abs(log_norm) < math.log2(float(xp.finfo(dtype).max)) / 4:
        cores = [*cores[:-1], cores[-1] * 2**log_norm]
    else:
        cores = [core * 2 ** (log_norm / len(cores)) for core in cores]
    return [xp.astype(core, dtype, copy=False) for core in cores]


def _wide(xp: Any, core: Array) -> Array:
    return xp.reshape(core, (core.shape[0], -1))


def _diagonal_blocks(backend: Backend, core: Array) -> _Blocks:
    """The blocks that a sum of trains leaves on the diagonal, of at least `_COLUMNS` / 2 rows."""
    rank, _, bond = core.shape
    cuts = [(0, 0)]
    if min(rank, bond) >= 3 * _COLUMNS:
        filled = backend.to_numpy(backend.xp.any(core != 0, axis=1))
        columns = np.arange(bond)
        ends = np.maximum.accumulate(np.where(filled, columns + 1, 0).max(axis=1))
        starts = np.minimum.accumulate(np.where(filled, columns, bond).min(axis=1)[::-1])[::-1]
        for row in np.nonzero(ends[:-1] <= starts[1:])[0].tolist():
            if row + 1 - cuts[-1][0] >= _COLUMNS // 2 and cuts[-1][1] < ends[row] < bond:
                cuts.append((row + 1, int(ends[row])))
    spans = [(slice(a, b), slice(c, d)) for (a, c), (b, d) in pairwise([*cuts, (rank, bond)])]
    return [(rows, cols, backend.contiguous(core[rows, :, cols])) for rows, cols in spans]


@np.errstate(all="ignore")
def _right_grams(backend: Backend, chain: Sequence[_Blocks]) -> list[_Gram] | None:
    """For each core, an upper bound on the Gram matrix of all after it; None if one overflows."""
    xp, like = backend.xp, chain[0][0][2]
    gram = xp.ones((1, 1), dtype=like.dtype, device=like.device)
    grams = [(gram, 0.0)]
    for blocks in reversed(chain[1:]):
        table: list[list[Array]] = []
        adjoints = [(theirs, adjoint(xp, _wide(xp, b))) for _, theirs, b in blocks]
        for n, (_, ours, a) in enumerate(blocks):
            tall, rows, shape = xp.reshape(a, (-1, a.shape[2])), gram[ours, :], (a.shape[0], -1)
            upper = [xp.reshape(tall @ rows[:, theirs], shape) @ b for theirs, b in adjoints[n:]]
            table.append([*(adjoint(xp, row[n]) for row in table), *upper])
        gram, step = in_units(backend, xp.concat([xp.concat(row, axis=1) for row in table]))
        if not bool(xp.all(xp.isfinite(gram))):
            return None
        size, eps = gram.shape[0], float(xp.finfo(gram.dtype).eps)
        rounding = size * eps * xp.abs(xp.linalg.diagonal(gram)) + _TINY
        gram = gram + xp.eye(size, dtype=gram.dtype, device=gram.device) * rounding
        grams.append((gram, grams[-1][1] + float(step)))
    return grams[::-1]


def _range(
    backend: Backend,
    matrix: Array,
    gram: _Gram | None,
    share: float,
    width: int,
    rng: np.random.Generator,
) -> tuple[Array, float]:
    """Orthonormal columns for a core, and a bound on the train's energy that they miss."""
    xp, most = backend.xp, min(matrix.shape) // 2
    if gram is None or width > most:
        return orthonormal(backend, matrix), 0.0
    weights, rest, basis = gram[0], matrix, matrix[:, :0]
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
