"""A tensor in memory."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from nmode.algebra.arrays import (
    block_entries,
    blocks,
    inverse_order,
    memory_order,
    permute_modes,
)
from nmode.algebra.cells import flat_positions
from nmode.algebra.gram import Unfolding
from nmode.algebra.mttkrp import DimensionTree
from nmode.algebra.norms import squared_norm
from nmode.models.base import Model
from nmode.operands.base import Operand
from nmode.operands.projector import Projector
from nmode_backends import Array, Backend


class DenseOperand(Operand):
    """A dense tensor, which is never copied or unfolded.

    Args:
        data: The entries in C order. An axis before the modes is the batch.
        order: The mode that each axis of `data` stands for.
        gain: For each tensor, what `data` is multiplied by to give `x / scale`, or None for 1.
    """

    def __init__(
        self,
        backend: Backend,
        data: Array,
        order: Sequence[int],
        gain: Array | None,
        scale: Array,
        energy: Array,
    ) -> None:
        self.backend, self.data, self.order = backend, data, tuple(order)
        self.dtype, self.device = data.dtype, data.device
        sizes, self._axes = tuple(data.shape), inverse_order(self.order)
        self.batch = sizes[: -len(order)]
        self.shape = tuple([sizes[axis - len(order)] for axis in self._axes])
        self.gain = None if gain is None else backend.xp.astype(gain, data.dtype)
        self.scale, self.energy = scale, energy
        self._projector = Projector(backend, data, self.order, self.gain, self.memory_budget)

    @cached_property
    def _tree(self) -> DimensionTree:
        return DimensionTree(self.xp, self.data, self.order, self.gain)

    @staticmethod
    def part_of(whole: Operand, values: Array) -> "DenseOperand":
        """The operand of a projection of `whole`, whose scale and energy it keeps."""
        backend = whole.backend
        order = memory_order(backend, values, len(whole.batch))
        data = backend.contiguous(permute_modes(backend.xp, values, order))
        return DenseOperand(backend, data, order, None, whole.scale, whole.energy)

    @property
    def pass_cost(self) -> int:
        return math.prod(self.shape)

    @property
    def memory_budget(self) -> int:
        return max(math.prod(self.shape) // 5, 2**21)

    def mttkrps(self, factors: Sequence[Array], modes: Sequence[int]) -> Iterator[Array]:
        return self._conjugated(self._tree.mttkrp, factors, modes)

    def project(self, bases: Sequence[Array | None]) -> Array:
        whole = all(basis is None for basis in bases)
        product = self._gained(self.data) if whole else self._projector(bases)
        return permute_modes(self.xp, product, self._axes)

    def forget(self) -> None:
        self._projector.forget()

    def gram(self, mode: int, basis: Array | None = None) -> Array:
        return self.unfolding(mode).gram(basis)

    def gram_product(self, mode: int, vectors: Array) -> Array:
        return self.unfolding(mode).gram_product(vectors)

    def unfolding(self, mode: int) -> Unfolding:
        return Unfolding(self.backend, self.data, self._axes[mode], len(self.batch), self.gain)

    def _gained(self, values: Array) -> Array:
        return values if self.gain is None else values * self.gain[(..., *[None] * len(self.shape))]

    def residual(self, model: Model) -> "DenseOperand":
        everything = tuple([slice(0, self.shape[n]) for n in self.order])
        data = self._residual(everything, model._builder(self.order)(everything))
        data = self.backend.contiguous(data)
        energy = squared_norm(self.backend, data, len(self.batch))
        return DenseOperand(self.backend, data, self.order, None, self.scale, energy)

    def residual_blocks(self, model: Model) -> Iterator[tuple[tuple[slice, ...], Array]]:
        """Yield blocks of `data`, in its own order of axes, each with the residual there."""
        self.forget()
        build, items = (
            model._builder(self.order, self.memory_budget),
            model.shape[: model.batch_dims],
        )
        entries = block_entries(self.backend, self.data) // math.prod(items)
        for block in blocks(self.data.shape[len(self.batch) :], max(entries, 2**12)):
            yield block, self._residual(block, build(block))

    def squared_residual(self, model: Model) -> Array:
        parts = self.residual_blocks(model)
        return sum(squared_norm(self.backend, part, model.batch_dims) for _, part in parts)

    def _residual(self, block: tuple[slice, ...], fitted: Array) -> Array:
        return self._gained(self.data[(..., *block)]) - fitted

    def seen(self) -> Array:
        """Where the tensor is observed, as Booleans with its modes in their own order."""
        return self.xp.ones(self.batch + self.shape, dtype=self.xp.bool, device=self.device)

    def entries(self, numbers: np.ndarray | None = None) -> tuple[Array, Array]:
        backend, xp = self.backend, self.xp
        cells: Any = numbers
        if self.missing or numbers is None:
            cells = np.flatnonzero(backend.to_numpy(self.seen()))
            cells = cells if numbers is None else cells[numbers]
        coords = backend.from_numpy(np.stack(np.unravel_index(cells, self.shape)), self.device)
        stored = flat_positions([coords[n, :] for n in self.order], self.data.shape)
        values = xp.take(xp.reshape(self.data, (-1,)), stored)
        return coords, values if self.gain is None else values * self.gain

    def slice_squares(self, model: Model, mode: int) -> tuple[Array, Array]:
        xp, axis, spans = self.xp, self.order.index(mode), defaultdict[int, Array](float)
        for block, residual in self.residual_blocks(model):
            shape = residual.shape
            runs = xp.reshape(residual, (math.prod(shape[:axis]), shape[axis], -1))
            is_last = runs.shape[2] == 1  # then sums of one term each would be slow
            sums = xp.abs(runs[..., 0]) ** 2 if is_last else squared_norm(self.backend, runs, 2)
            spans[block[axis].start] += xp.sum(sums, axis=0, dtype=self.scale.dtype)
        squares = xp.concat(list(spans.values()))
        if not self.missing:
            return squares, xp.full_like(squares, self.count // self.shape[mode], dtype=xp.int64)
        others = tuple(n for n in range(len(self.shape)) if n != mode)
        return squares, xp.astype(xp.count_nonzero(self.seen(), axis=others), xp.int64)

    def take(self, items: Array) -> "DenseOperand":
        if not self.batch:
            return self
        parts = (self.data, self.gain, self.scale, self.energy)
        data, *numbers = (p if p is None else self.xp.take(p, items, axis=0) for p in parts)
        return DenseOperand(self.backend, data, self.order, *numbers)
