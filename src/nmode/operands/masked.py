"""A tensor in memory, of which some entries were not observed."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, cast

import numpy as np

from nmode.algebra.arrays import permute_modes, real
from nmode.algebra.mttkrp import DimensionTree
from nmode.algebra.norms import squared_norm
from nmode.models.tucker import TuckerTensor
from nmode.operands.base import Residual
from nmode.operands.dense import DenseOperand
from nmode.operands.pairs import ComponentPairs
from nmode_backends import Array


class MaskedOperand(DenseOperand):
    """A dense tensor with holes, whose rows each have their own normal equations.

    Args:
        filled: The tensor with zeros in its holes.
        observed: Ones and zeros, in the type and layout of `filled.data`.
        missing: The number of holes.
    """

    def __init__(self, filled: DenseOperand, observed: Array, missing: int) -> None:
        super().__init__(
            filled.backend, filled.data, filled.order, filled.gain, filled.scale, filled.energy
        )
        self.observed, self.missing = observed, missing
        self._pattern = DimensionTree(self.xp, observed, self.order)
        self._pairs = ComponentPairs(self.backend)

    def normal_matrices(self, factors: Sequence[Array], modes: Sequence[int]) -> Iterator[Array]:
        for mode in modes:
            sums = self._pattern.mttkrp(self._pairs.products(factors, mode), mode)
            yield self._pairs.matrices(sums)

    def _residual(self, block: tuple[slice, ...], fitted: Array) -> Array:
        residual = super()._residual(block, fitted)
        residual *= self.observed[(..., *block)]
        return residual

    def misfit(self, model: TuckerTensor) -> Residual:
        """Built in the array of the model's entries, and with the data's units and other sign."""
        if not self._suits_own_units:
            return self.residual(model)
        xp, gain = self.xp, cast(Array, self.gain)
        everything = tuple([slice(0, self.shape[n]) for n in self.order])
        core = model.core / gain[(..., *[None] * len(self.shape))]
        fitted = TuckerTensor._of(core, model.factors)._builder(self.order)(everything)
        data = self.backend.contiguous(fitted)
        data *= self.observed
        data -= self.data
        squares = squared_norm(self.backend, data, len(self.batch))
        energy = squares * xp.astype(real(xp, gain), squares.dtype) ** 2
        return DenseOperand(self.backend, data, self.order, -gain, self.scale, energy)

    @cached_property
    def _suits_own_units(self) -> bool:
        """Whether the data has no weights, and the squares of a residual cannot underflow."""
        plain = self.gain is not None and self is self.unweighted
        return plain and bool(self.xp.all(self.scale > self.eps))

    def seen(self) -> Array:
        return permute_modes(self.xp, self.observed != 0, self._axes)

    def unobserved_slices(self) -> Sequence[np.ndarray]:
        seen, axes = self.seen(), range(-len(self.shape), 0)
        others = [tuple(n for n in axes if n != axis) for axis in axes]
        return [~self.backend.to_numpy(self.xp.any(seen, axis=axis)) for axis in others]

    def _fiber_counts(self, mode: int) -> tuple[Any, Any]:
        counts = self.xp.sum(real(self.xp, self.observed), axis=self._axes[mode] - len(self.shape))
        counts = self.backend.to_numpy(counts).reshape(*self.batch, -1).astype(np.float64)
        return counts.sum(axis=-1), np.vecdot(counts, counts)

    def take(self, items: Array) -> "MaskedOperand":
        if not self.batch:
            return self
        observed = self.xp.take(self.observed, items, axis=0)
        missing = math.ceil(self.missing * items.shape[0] / self.batch[0])  # which needs no read
        return MaskedOperand(super().take(items), observed, missing)
