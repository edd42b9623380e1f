"""A tensor in memory."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property

from nmode.algebra.arrays import (
    block_entries,
    blocks,
    inverse_order,
    memory_order,
    permute_modes,
)
from nmode.algebra.gram import Unfolding
from nmode.algebra.mttkrp import DimensionTree
from nmode.algebra.norms import squared_norm
from nmode.algebra.products import multiply_modes
from nmode.models.cp import CPTensor
from nmode.models.tucker import TuckerTensor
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

    def residual(self, model: CPTensor | TuckerTensor) -> "DenseOperand":
        everything = (slice(None),) * len(self.shape)
        data = self._residual(everything, model.transpose(self.order).to_dense())
        data = self.backend.contiguous(data)
        energy = squared_norm(self.backend, data, len(self.batch))
        return DenseOperand(self.backend, data, self.order, None, self.scale, energy)

    def residual_blocks(
        self, model: CPTensor | TuckerTensor
    ) -> Iterator[tuple[tuple[slice, ...], Array]]:
        """Yield blocks of `data`, in its own order of axes, each with the residual there."""
        model = model.transpose(self.order)
        if isinstance(model, TuckerTensor):
            model = self._nearly_built(model)
        lead = model.shape[: model.batch_dims]
        entries = block_entries(self.backend, self.data) // math.prod(lead)
        for block in blocks(model.shape[len(lead) :], max(entries, 2**12)):
            yield block, self._residual(block, model[(..., *block)])

    def _nearly_built(self, model: TuckerTensor) -> TuckerTensor:
        """If there is room, the model with one factor left, so that a block is one product."""
        *others, last = model.factors
        if last is None or self.pass_cost // last.shape[-2] * last.shape[-1] > self.memory_budget:
            return model
        self.forget()
        core = multiply_modes(self.backend, model.core, [*others, None])
        return TuckerTensor._of(self.backend.contiguous(core), [*[None] * len(others), last])

    def squared_residual(self, model: CPTensor | TuckerTensor) -> Array:
        parts = self.residual_blocks(model)
        return sum(squared_norm(self.backend, part, model.batch_dims) for _, part in parts)

    def _residual(self, block: tuple[slice, ...], fitted: Array) -> Array:
        return self._gained(self.data[(..., *block)]) - fitted

    def take(self, items: Array) -> "DenseOperand":
        if not self.batch:
            return self
        parts = (self.data, self.gain, self.scale, self.energy)
        data, *numbers = (p if p is None else self.xp.take(p, items, axis=0) for p in parts)
        return DenseOperand(self.backend, data, self.order, *numbers)
