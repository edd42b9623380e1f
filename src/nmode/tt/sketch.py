"""A shortcut of the TT-SVD for large data of low rank, which reads it two or three times.

Take the unfolding X that is nearest to square. If a few of its rows span nearly all of them, with
an orthonormal basis V, then X V has the left singular vectors of X at every bond before that one.
"""

import math
from typing import NamedTuple

import numpy as np

from nmode.algebra.arrays import adjoint, permute_modes
from nmode.algebra.norms import squared_norm
from nmode.algebra.rounding import Budget
from nmode.algebra.subspace import tails
from nmode.operands.base import Operand
from nmode.operands.dense import DenseOperand
from nmode.tt.unfoldings import Merged, is_matrix_view, is_reversed, merged_in_memory
from nmode_backends import Array

# Smaller tensors stay in cache, where passes are cheap.
_LARGE = 2**19
# The rows that are drawn beyond the rank, and with a target, the numbers of rows that are tried.
_EXTRA = 8
_TRIES = (24, 48, 96)
# The share by which a sketch may raise the squared error.
_EXCESS = 1e-3


class Sketch(NamedTuple):
    """X V, for the unfolding whose rows run over the first `modes`.

    Attributes:
        rows: V^H, as a tensor.
        complete: Whether V seems to miss nothing that matters, so that X V V^H can stand for X.
    """

    modes: int
    matrix: Merged
    factor: Array
    rows: Array
    complete: bool

    def project(self, basis: Array) -> Array:
        """basis^H X, as a tensor."""
        if not self.complete:
            return self.matrix.project(basis)
        xp = self.matrix.operand.xp
        return xp.tensordot(xp.matmul(adjoint(xp, basis), self.factor), self.rows, axes=1)

    def is_faithful(self, rank: int, error: float, seen: float) -> bool:
        """Whether a train of fixed ranks from the sketch is as good as the one from X itself.

        Args:
            rank: That of the train at the sketch's bond.
            seen: The part of its squared error that was known when the ranks were cut.
        """
        x = self.matrix.operand
        if error**2 <= seen * (1 + _EXCESS) + (32 * x.eps) ** 2:
            return True
        if self.complete or rank >= self.factor.shape[1]:
            return False
        # What V misses turns the subspace by an angle whose square is at most missed / weakest.
        missed = float(x.energy - squared_norm(x.backend, self.factor)) + 16 * x.eps
        squares = x.xp.linalg.eigvalsh(adjoint(x.xp, self.factor) @ self.factor)
        weakest, following = float(squares[-rank]), float(squares[-rank - 1])
        return missed <= weakest / 2 and missed * following <= _EXCESS * weakest * error**2


def is_near_rounding(share: float | None, x: Operand) -> bool:
    """Whether a bond may discard so little that the rounding of a shortcut would raise its rank."""
    return share is not None and share < (16 * x.eps) ** 2


def sketch_of(x: Operand, budget: Budget) -> Sketch | None:
    """The sketch, unless the rows that are drawn show that it would fail."""
    xp, cells, rng = x.xp, math.prod(x.shape), np.random.default_rng(0)
    if cells < _LARGE or is_near_rounding(budget.share, x):
        return None
    if not (isinstance(x, DenseOperand) and is_matrix_view(x)):
        return None
    sizes = [math.prod(x.shape[:n]) for n in range(1, len(x.shape))]
    bond = min(range(len(sizes)), key=lambda n: sizes[n] + cells // sizes[n])
    size, bound, flipped = sizes[bond], budget.bounds[bond], is_reversed(x)
    values = xp.reshape(x.data, (-1, size)).mT if flipped else xp.reshape(x.data, (size, -1))
    rounding = (32 * x.eps) ** 2
    for count in _TRIES if budget.share else [bound + _EXTRA]:
        if 8 * count > min(values.shape):
            break
        # Samples of a smooth function are most unlike the others at its ends.
        drawn = [0, size - 1, *(1 + rng.choice(size - 2, count - 2, replace=False)).tolist()]
        sample = xp.stack([values[row, :] for row in drawn]) * x.gain
        basis, triangle = xp.linalg.qr(adjoint(xp, sample))
        rotation, singular_values, _ = xp.linalg.svd(triangle)
        squares = x.backend.to_numpy(singular_values).astype(np.float64) ** 2 * size / count
        # The rows that were not drawn lie further from these than they do from each other.
        beyond, rank = tails(squares) * (count / _EXTRA) ** 2, count - _EXTRA
        if beyond[rank - 1] > max(budget.share or squares[rank - 1], rounding):
            continue
        needed = 1 + int(np.sum(beyond > max((budget.share or 0) * _EXCESS, 16 * rounding)))
        width = min(count, max(needed + 2, 0 if budget.share else bound))
        basis = xp.matmul(basis, rotation[:, :width])
        matrix, rest = merged_in_memory(x, bond + 1), x.shape[bond + 1 :]
        rows = xp.reshape(adjoint(xp, basis), (-1, *(rest[::-1] if flipped else rest)))
        rows = permute_modes(xp, rows, range(len(rest))[:: -1 if flipped else 1])
        factor = matrix.in_c_order(xp.matmul(values, basis * x.gain))
        return Sketch(bond + 1, matrix, factor, rows, needed <= rank)
    return None
