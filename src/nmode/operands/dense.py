"""A tensor in memory."""

import math
from collections.abc import Iterator, Sequence

from nmode.algebra.arrays import adjoint, block_entries, blocks, conj, inverse_order, permute_modes
from nmode.algebra.mttkrp import DimensionTree
from nmode.algebra.norms import squared_norm
from nmode.algebra.products import multiply_modes
from nmode.models.cp import CPTensor
from nmode.models.tucker import TuckerTensor
from nmode.operands.base import Operand
from nmode_backends import Array, Backend


class DenseOperand(Operand):
    """A dense tensor, which is never copied or unfolded.

    Args:
        data: The entries in C order. An axis before the modes is the batch.
        order: The mode that each axis of `data` stands for.
        gain: For each tensor, what `data` is multiplied by to give `x / scale`.
    """

    def __init__(
        self,
        backend: Backend,
        data: Array,
        order: Sequence[int],
        gain: Array,
        scale: Array,
        energy: Array,
    ) -> None:
        self.backend, self.data, self.order = backend, data, tuple(order)
        self.dtype, self.device = data.dtype, data.device
        self.batch = tuple(data.shape[: -len(order)])
        self.shape = tuple(data.shape[len(self.batch) + axis] for axis in inverse_order(order))
        self.gain, self.scale, self.energy = backend.xp.astype(gain, data.dtype), scale, energy
        self._tree = DimensionTree(backend.xp, data, order, self.gain)

    @property
    def pass_cost(self) -> int:
        return math.prod(self.shape)

    def mttkrps(self, factors: Sequence[Array], modes: Sequence[int]) -> Iterator[Array]:
        conjugates = [conj(self.xp, factor) for factor in factors]
        for mode in modes:
            yield self._tree.mttkrp(conjugates, mode)
            conjugates[mode] = conj(self.xp, factors[mode])

    def project(self, bases: Sequence[Array | None]) -> Array:
        adjoints = [None if basis is None else adjoint(self.xp, basis) for basis in bases]
        x = permute_modes(self.xp, self.data, inverse_order(self.order))
        return self._gained(multiply_modes(self.backend, x, adjoints))

    def _gained(self, values: Array) -> Array:
        return values * self.gain[(..., *[None] * len(self.shape))]

    def squared_residual(self, model: CPTensor | TuckerTensor) -> Array:
        model = model.transpose(self.order)
        lead = model.shape[: model.batch_dims]
        entries = block_entries(self.backend, self.data) // math.prod(lead)
        total = self.xp.zeros_like(self.energy)
        for block in blocks(model.shape[len(lead) :], max(entries, 2**12)):
            residual = self._residual(block, model[(..., *block)])
            total = total + squared_norm(self.backend, residual, len(lead))
        return total

    def _residual(self, block: tuple[slice, ...], fitted: Array) -> Array:
        return self._gained(self.data[(..., *block)]) - fitted

    def take(self, items: Array) -> "DenseOperand":
        if not self.batch:
            return self
        parts = (self.data, self.gain, self.scale, self.energy)
        data, *numbers = (self.xp.take(part, items, axis=0) for part in parts)
        return DenseOperand(self.backend, data, self.order, *numbers)
