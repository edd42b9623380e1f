"""Turns one block into an operand in memory, and learns what the whole tensor is like."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nmode.algebra.arrays import permute_modes
from nmode.operands.chunked.blocks import Region, Terms, added, corner
from nmode.operands.chunked.storage import unmasked
from nmode.operands.dense import DenseOperand
from nmode.operands.in_memory import in_memory_operand
from nmode.operands.masked import MaskedOperand
from nmode_backends import Array, asarray, backend_of


@dataclass(frozen=True)
class Survey:
    """What the first pass finds out. The surveys of blocks add up to that of the tensor.

    Attributes:
        order: The modes of a block from slowest to fastest in memory.
        seen: For each mode, tiles that tell which slices have an observed entry.
    """

    norm: float
    missing: int
    order: tuple[int, ...]
    seen: Terms

    @classmethod
    def of(cls, block: DenseOperand, region: Region) -> "Survey":
        """The survey of a block that is in the data's own units."""
        unseen = block.unobserved_slices() or [np.zeros(size, dtype=bool) for size in block.shape]
        seen: Terms = {(mode, (region[mode].start,)): ~run for mode, run in enumerate(unseen)}
        return cls(float(block.scale * block.energy), block.missing, block.order, seen)

    def __add__(self, other: "Survey") -> "Survey":
        norm, seen = math.hypot(self.norm, other.norm), added([self.seen, other.seen])
        return Survey(norm, self.missing + other.missing, self.order, seen)


@dataclass(frozen=True)
class Reader:
    """Makes the operand of a block, in the units of the whole tensor. It runs beside the block.

    Attributes:
        like: An empty array with the library, device and type to work in.
        scale: What the entries are divided by.
        order: The modes of each operand's `data`, or None for those that spare a copy.
        unchecked: Whether the tensor is known to be complete, finite and of ordinary size.
    """

    like: Array
    scale: float = 1.0
    order: tuple[int, ...] | None = None
    unchecked: bool = False

    def __call__(self, region: Region, pieces: Sequence[Array]) -> DenseOperand:
        """The operand of a region's entries, which come first in `pieces`, and its masks."""
        backend, (x, masks) = backend_of(self.like), unmasked(pieces)
        x = backend.detach(asarray(x, backend, device=self.like.device))
        x = backend.xp.astype(x, self.like.dtype, copy=False)
        if self.order is not None and self.unchecked:
            one = backend.xp.ones((), dtype=backend.widest_float(x.device), device=x.device)
            data = backend.contiguous(permute_modes(backend.xp, x, self.order))
            return DenseOperand(backend, data, self.order, one / self.scale, one, one)
        return self._in_units(in_memory_operand(backend, x, masks, origin=corner(region)))

    def _in_units(self, block: DenseOperand) -> DenseOperand:
        backend, order = block.backend, self.order or block.order

        def stored(array: Array) -> Array:
            axes = [block.order.index(mode) for mode in order]
            return backend.contiguous(permute_modes(backend.xp, array, axes))

        gain = block.gain * (block.scale * block.energy / self.scale)
        filled = DenseOperand(backend, stored(block.data), order, gain, block.scale, block.energy)
        if isinstance(block, MaskedOperand):
            return MaskedOperand(filled, stored(block.observed), block.missing)
        return filled
