"""A tensor in memory."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from nmode.algebra.arrays import (
    adjoints,
    block_entries,
    blocks,
    inverse_order,
    memory_order,
    only,
    permute_modes,
    without,
    working_dtype,
)
from nmode.algebra.cells import flat_positions
from nmode.algebra.mttkrp import DimensionTree
from nmode.algebra.norms import squared_norm
from nmode.algebra.products import Unfolding, multiply_modes
from nmode.models.base import Model
from nmode.operands.base import Operand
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
        self._partial: tuple[int, Array, Array] | None = None  # an axis, a basis, and the product

    @cached_property
    def _tree(self) -> DimensionTree:
        return DimensionTree(self.xp, self.data, self.order, self.gain)

    @staticmethod
    def part_of(whole: Operand, values: Array) -> "DenseOperand":
        """The operand of a projection of `whole`, whose scale and energy it keeps."""
        backend, order = whole.backend, memory_order(whole.backend, values, len(whole.batch))
        return DenseOperand(
            backend, stored(backend, values, order), order, None, whole.scale, whole.energy
        )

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
        product = (
            self._gained(self.data) if whole else self._projected([bases[n] for n in self.order])
        )
        return permute_modes(self.xp, product, self._axes)

    def _projected(self, bases: Sequence[Array | None]) -> Array:
        """`project` in the order of `data`. The first product is kept while its basis is."""
        backend = self.backend
        matrices: list[Array] = adjoints(backend.xp, bases)
        if self._partial is None or bases[self._partial[0]] is not self._partial[1]:
            self.forget()
            sizes = tuple(self.data.shape)[len(self.batch) :]
            ranks = tuple([0 if basis is None else basis.shape[-1] for basis in bases])
            axis, slabs = _projection_plan(sizes, self.order, ranks, self.memory_budget)
            if self.gain is not None:
                matrices[axis] = matrices[axis] * self.gain[..., None, None]
            if slabs:
                return self._in_slabs(matrices, sizes, slabs)
            first = multiply_modes(backend, self.data, only(matrices[axis], axis, len(sizes)))
            self._partial = axis, bases[axis], first
        return multiply_modes(backend, self._partial[2], without(matrices, self._partial[0]))

    def _in_slabs(
        self, matrices: Sequence[Array | None], sizes: Sequence[int], count: int
    ) -> Array:
        """The product with `matrices`, from about `count` slabs along the slowest axis."""
        axis = next(n for n, size in enumerate(sizes) if size > 1)
        after, whole, cut = [slice(None)] * (len(sizes) - axis - 1), matrices[axis], list(matrices)
        parts: list[Array] = []
        for (rows,) in blocks([sizes[axis]], math.ceil(sizes[axis] / count)):
            cut[axis] = None if whole is None else whole[..., rows]
            part = multiply_modes(self.backend, self.data[(..., rows, *after)], cut)
            parts.append(parts.pop() + part if parts and whole is not None else part)
        return self.xp.concat(parts, axis=axis - len(sizes))

    def forget(self) -> None:
        self._partial = None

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
        build = model._builder(self.order)
        items = model.shape[: model.batch_dims]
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
        places = flat_positions([coords[n, :] for n in self.order], self.data.shape)
        values = xp.take(xp.reshape(self.data, (-1,)), places)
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


def stored(backend: Backend, x: Array, order: Sequence[int]) -> Array:
    """`x` in C order with its modes in `order`, and with any axes before them as one."""
    x = backend.contiguous(permute_modes(backend.xp, x, order))
    return backend.xp.reshape(x, (-1, *x.shape[-len(order) :])) if x.ndim > len(order) + 1 else x


def dense_operand(backend: Backend, x: Array, batch_dims: int = 0) -> DenseOperand | None:
    """The operand of `x`, if that is finite and its squares are far from the limits of its type.

    It takes one pass, and no copy of data in a working type.
    """
    xp, order = backend.xp, memory_order(backend, x, batch_dims)
    x = xp.astype(x, working_dtype(backend, x.dtype, x.device), copy=False)
    return normalized(backend, stored(backend, x, order), order)


def normalized(backend: Backend, data: Array, order: Sequence[int]) -> DenseOperand | None:
    """`dense_operand` of data that is `stored`."""
    xp, limit = backend.xp, float(backend.xp.finfo(data.dtype).max) ** 0.7
    with np.errstate(all="ignore"):  # overflow and NaN are what is looked for
        squares = squared_norm(backend, data, data.ndim - len(order))
    values = backend.to_numpy(squares)
    if not np.all((1 / limit < values) & (values < limit)):
        return None
    norm = xp.sqrt(squares)
    return DenseOperand(backend, data, order, 1 / norm, norm, xp.ones_like(norm))


@lru_cache(maxsize=1024)
def _projection_plan(
    shape: tuple[int, ...], order: tuple[int, ...], ranks: tuple[int, ...], budget: int
) -> tuple[int, int]:
    """The axis to start at, and the slabs for a product over the budget. Rank 0 skips an axis."""
    entries = {n: math.prod(shape) // shape[n] * rank for n, rank in enumerate(ranks) if rank}
    skipped = [mode for axis, mode in enumerate(order) if not ranks[axis]]

    def cost(axis: int) -> tuple[bool, float]:
        # In a sweep, the product serves every update until that of its own mode.
        uses = min(((order[axis] - mode) % len(shape) for mode in skipped), default=1)
        return entries[axis] > budget, (ranks[axis] + 16) / uses + 64 * ranks[axis] / shape[axis]

    axis = min(entries, key=cost)
    fits = entries[axis] <= budget or len(entries) == 1
    return axis, 0 if fits else math.ceil(4 * entries[axis] / budget)
