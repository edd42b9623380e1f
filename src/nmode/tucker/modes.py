"""Unfoldings and products of the small arrays that gradients and fits with holes work on."""

from collections.abc import Mapping, Sequence

import numpy as np

from nmode.algebra.arrays import adjoint
from nmode.algebra.norms import widened
from nmode.algebra.products import multiply_modes
from nmode.algebra.subspace import eigenpairs
from nmode.operands.base import Operand
from nmode_backends import Array

# One matrix for each of some modes.
Matrices = Mapping[int, Array]


class Modes:
    """Products along the modes of arrays with the order and the batch of `operand`."""

    def __init__(self, operand: Operand) -> None:
        self.backend, self.xp, self.ndim = operand.backend, operand.xp, len(operand.shape)
        self.batch, self.first = operand.batch, len(operand.batch)

    def listed(self, matrices: Matrices) -> list[Array | None]:
        return [matrices.get(n) for n in range(self.ndim)]

    def expand(self, x: Array, matrices: Matrices) -> Array:
        return multiply_modes(self.backend, x, self.listed(matrices)) if matrices else x

    def project(self, x: Array, bases: Matrices) -> Array:
        return self.expand(x, {n: adjoint(self.xp, basis) for n, basis in bases.items()})

    def unfold(self, x: Array, mode: int) -> Array:
        moved = self.xp.moveaxis(x, mode - self.ndim, -self.ndim)
        return self.xp.reshape(moved, (*moved.shape[: x.ndim - self.ndim + 1], -1))

    def fold(self, matrix: Array, mode: int, like: Array) -> Array:
        shape = list(like.shape)
        shape.insert(self.first, shape.pop(self.first + mode))
        return self.xp.moveaxis(
            self.xp.reshape(matrix, tuple(shape)), self.first, self.first + mode
        )

    def contract(self, x: Array, y: Array, mode: int) -> Array:
        """X_(mode) Y_(mode)^H."""
        return self.unfold(x, mode) @ adjoint(self.xp, self.unfold(y, mode))

    def between(self, x: Array, n: int, m: int) -> tuple[Array, Array]:
        """One copy of x, seen as a matrix whose rows are mode n and as one whose columns are m."""
        moved = self.xp.moveaxis(x, (self.first + n, self.first + m), (self.first, x.ndim - 1))
        wide = self.xp.reshape(moved, (*moved.shape[: self.first + 1], -1))
        return wide, self.xp.reshape(wide, (*self.batch, -1, moved.shape[-1]))


def principal_axes(
    operand: Operand, core: Array, modes: Sequence[int]
) -> tuple[dict[int, Array], dict[int, np.ndarray]]:
    """The rotations that make a core all-orthogonal, and its slices' descending energies then."""
    backend, products = operand.backend, Modes(operand)
    wide, rotations, energies = widened(backend, core), {}, {}
    for mode in modes:
        rows = products.unfold(wide, mode)
        values, vectors = eigenpairs(backend, rows @ adjoint(operand.xp, rows))
        energies[mode] = np.asarray(backend.to_numpy(values), np.float64)
        rotations[mode] = operand.xp.astype(vectors, operand.dtype, copy=False)
    return rotations, energies
