"""Leading subspaces of an operand."""

from collections.abc import Sequence

from nmode.algebra.arrays import adjoint
from nmode.operands.base import Operand
from nmode_backends import Array


def leading_vectors(operand: Operand, mode: int, rank: int) -> Array:
    """The `rank` leading left singular vectors of an unfolding, as (*batch, I_mode, rank)."""
    xp, x = operand.xp, operand.project([None] * len(operand.shape))
    axis = len(operand.batch)
    matrix = xp.reshape(
        xp.moveaxis(x, axis + mode, axis), (*operand.batch, operand.shape[mode], -1)
    )
    return xp.flip(xp.linalg.eigh(matrix @ adjoint(xp, matrix))[1], axis=-1)[..., :rank]


def compress(operand: Operand, ranks: Sequence[int | None]) -> tuple[Array, list[Array | None]]:
    """A core and orthonormal bases that hold nearly the most of the operand, in few passes."""
    bases = [None if r is None else leading_vectors(operand, n, r) for n, r in enumerate(ranks)]
    return operand.project(bases), bases
