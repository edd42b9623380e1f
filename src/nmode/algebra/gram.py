"""Gram matrices of unfoldings: what a tensor must offer, and how a dense one does it in blocks."""

import math
from collections.abc import Iterator
from functools import reduce
from operator import add
from typing import Protocol

from nmode.algebra.arrays import adjoint, block_entries, blocks, permute_modes
from nmode.algebra.norms import wide_dtype
from nmode_backends import Array, Backend, Device, DType

# Columns in a block, below which adding up the blocks' Gram matrices costs as much as making them.
_COLUMNS = 4096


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
    def unfolding(self, mode: int) -> "Unfolding | None": ...


class Unfolding:
    """The matrix A = gain * X_(axis), or its transpose. Its columns are in no set order.

    Args:
        x: The tensor in C order, after `batch_dims` axes of a batch.
        gain: A number for each item of the batch, or None for 1.
    """

    def __init__(
        self,
        backend: Backend,
        x: Array,
        axis: int,
        batch_dims: int = 0,
        gain: Array | None = None,
        transposed: bool = False,
    ) -> None:
        self.backend, self.gain, self.transposed = backend, gain, transposed
        self.batch, shape = tuple(x.shape[:batch_dims]), x.shape[batch_dims:]
        left, size, right = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
        self.x = backend.xp.reshape(x, (*self.batch, left, size, right))
        self.rows: int = left * right if transposed else size
        self.columns: int = size if transposed else left * right

    def transpose(self) -> "Unfolding":
        """A^T, whose columns are the slices of the tensor in their order."""
        return Unfolding(self.backend, self.x, 1, len(self.batch), self.gain, not self.transposed)

    def gram(self, basis: Array | None = None) -> Array:
        """Z @ Z^H for Z = A or basis^H @ A, added up in the widest type."""
        xp, wide = self.backend.xp, wide_dtype(self.backend, self.x)
        parts = self._blocks(_COLUMNS) if basis is None else self._projected(basis)
        total = reduce(add, (xp.astype(z @ adjoint(xp, z), wide, copy=False) for z in parts))
        return self._gained(self._gained(total)) if basis is None else total

    def gram_product(self, vectors: Array) -> Array:
        """A @ (A^H @ vectors), with both products taken while a block is in cache."""
        xp = self.backend.xp
        rows = self._gained(adjoint(xp, vectors))
        terms = ((rows @ block) @ adjoint(xp, block) for block in self._blocks(_COLUMNS // 16))
        return adjoint(xp, self._gained(reduce(add, terms)))

    def project(self, basis: Array) -> Array:
        """basis^H @ A."""
        return self.backend.xp.concat(list(self._projected(basis)), axis=-1)

    def _projected(self, basis: Array) -> Iterator[Array]:
        rows = self._gained(adjoint(self.backend.xp, basis))
        return (rows @ block for block in self._blocks(_COLUMNS))

    def _gained(self, matrices: Array) -> Array:
        return matrices if self.gain is None else matrices * self.gain[..., None, None]

    def _blocks(self, columns: int) -> Iterator[Array]:
        """Blocks that are views, or for an axis in the middle, small copies."""
        left, size, right = self.x.shape[-3:]
        fewest = block_entries(self.backend, self.x) // self.rows
        if fewest >= self.columns:
            yield self._matrix(self.x)
            return
        step, every = max(fewest, min(columns, self.columns // 12), 1), slice(None)
        for cut in blocks((size,) if self.transposed else (left, right), step):
            lefts, middle, rights = (
                (every, *cut, every) if self.transposed else (cut[0], every, cut[1])
            )
            yield self._matrix(self.x[..., lefts, middle, rights])

    def _matrix(self, block: Array) -> Array:
        xp, (left, size, right) = self.backend.xp, block.shape[-3:]
        if left == 1 or right == 1:
            matrix = block[..., 0, :, :] if left == 1 else block[..., 0].mT
        else:
            matrix = xp.reshape(permute_modes(xp, block, (1, 0, 2)), (*self.batch, size, -1))
        return matrix.mT if self.transposed else matrix
