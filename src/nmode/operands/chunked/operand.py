"""A tensor on disk or on Dask, whose contractions are sums of those of its blocks."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from operator import methodcaller
from typing import Any

import numpy as np
from array_api_compat import is_dask_array

from nmode import checks
from nmode.algebra.arrays import adjoints, blocks, conj, only
from nmode.algebra.products import multiply_modes
from nmode.models.base import Model
from nmode.operands.base import Operand
from nmode.operands.chunked import storage
from nmode.operands.chunked.blocks import Job, Layout, Region, assembled, cutter
from nmode.operands.chunked.contractions import Contractions, Kept, Matrices
from nmode.operands.chunked.passes import Passes
from nmode.operands.dense import DenseOperand
from nmode.operands.in_memory import in_memory_operand
from nmode.progress import Progress
from nmode_backends import Array, backend_of


class ChunkedOperand(Operand):
    """A tensor that is never in one place. Its norm and holes are found by the first pass."""

    streamed = True

    def __init__(self, passes: Passes, shape: tuple[int, ...]) -> None:
        self.backend, self.shape = backend_of(passes.like), shape
        self.dtype, self.device = passes.like.dtype, passes.like.device
        self._passes, self._contractions = passes, Contractions(passes)
        self._held: Kept | None = None

    @cached_property
    def scale(self) -> Array:
        return self._wide(self._passes.survey().norm or 1.0)

    @cached_property
    def energy(self) -> Array:
        return self._wide(float(self._passes.survey().norm > 0))

    @cached_property
    def missing(self) -> int:  # type: ignore[override]
        return self._passes.survey().missing

    def _wide(self, value: float) -> Array:
        wide = self.backend.widest_float(self.device)
        return self.xp.asarray(value, dtype=wide, device=self.device)

    @property
    def pass_cost(self) -> int:
        return math.prod(self.shape)

    @property
    def memory_budget(self) -> int:
        return storage.HELD_ENTRIES * 3 // 4  # factorizing an array takes a few copies of it

    def unobserved_slices(self) -> Sequence[np.ndarray]:
        seen = self._passes.survey().seen
        return [~slices for slices in assembled(seen)] if self.missing else []

    def _fiber_counts(self, mode: int) -> tuple[float, float]:
        holes = ChunkedOperand(self._passes.through(lambda region: _holes), self.shape)
        ones = self.xp.ones((self.shape[mode], 1), dtype=self.dtype, device=self.device)
        return float(self.missing), float(holes.energy_along(mode, ones))

    def mttkrps(self, factors: Sequence[Array], modes: Sequence[int]) -> Iterator[Array]:
        return (self._contractions(factors, mode)[0] for mode in modes)

    def normal_matrices(self, factors: Sequence[Array], modes: Sequence[int]) -> Iterator[Array]:
        if not self.missing:
            return super().normal_matrices(factors, modes)
        pairs = self._contractions.pairs
        return (pairs.matrices(self._contractions(factors, mode)[1]) for mode in modes)

    def project(self, bases: Matrices) -> Array:
        if not (self._held and self._held.serves(bases)):
            self._hold_for_sweep(bases)
        if not (held := self._held):
            return self._projection(bases)
        rest, cut = [None if n in held.used else u for n, u in enumerate(bases)], cutter(-2)
        (result,) = self._passes.finish(
            held.blocks, lambda region: partial(_projected, cut(rest, region)), [_layout(bases)]
        )
        return result * held.gain

    def _projection(self, bases: Matrices) -> Array:
        return self._passes.linear(_projecting(bases), [_layout(bases)])[0]

    def forget(self) -> None:
        self._held = None

    def _hold_for_sweep(self, bases: Matrices) -> None:
        """Hold the projection that serves the most updates, if any serves more than this one."""
        self.forget()
        ndim, (shape, budget) = len(bases), self._passes.largest_block()
        skipped = [mode for mode, basis in enumerate(bases) if basis is None]
        shares = {n: u.shape[-1] / shape[n] for n, u in enumerate(bases) if u is not None}
        limit = min(budget / math.prod(shape), 0.1)  # a larger one costs what it saves
        uses = {
            mode: min(((mode - n) % ndim for n in skipped), default=1)
            for mode in shares
            if shares[mode] <= limit
        }
        if max(uses.values(), default=0) > 1:
            best = max(uses, key=uses.__getitem__)
            job = _projecting(only(bases[best], best, ndim))
            self._held = Kept({best: bases[best]}, *self._passes.keep(job))

    def gram_reads(self, mode: int) -> float:
        return min(self._passes.reads(mode), 2.0 * len(self._column_groups(mode, self.shape[mode])))

    def gram(self, mode: int, basis: Array | None = None) -> Array:
        size, reads = self.shape[mode], self._passes.reads(mode)
        if basis is None and reads > self.gram_reads(mode):
            return self.gram_product(mode, self.xp.eye(size, dtype=self.dtype, device=self.device))
        few = basis is not None and len(self._column_groups(mode, basis.shape[-1])) == 1
        if reads == math.inf or (few and reads > 1):
            return DenseOperand.part_of(self, self._rows(mode, basis)).gram(mode)
        return self._passes.total(partial(_listed, methodcaller("gram", mode, basis)), mode)

    def gram_product(self, mode: int, vectors: Array) -> Array:
        groups = self._column_groups(mode, vectors.shape[-1])
        # Two passes over the blocks as they are cost less than cutting new ones.
        if self._passes.spans(mode) or 1 < len(groups) > self._passes.reads(mode) / 2:
            product = methodcaller("gram_product", mode, vectors)
            return self._passes.total(partial(_listed, product), mode)
        return self.xp.concat([self._in_two_passes(mode, vectors[:, g]) for g in groups], axis=1)

    def _in_two_passes(self, mode: int, vectors: Array) -> Array:
        rows = self._rows(mode, vectors)

        def job(region: Region) -> Any:
            facing = (*region[:mode], slice(None), *region[mode + 1 :])
            return partial(_times_adjoint, rows[facing], mode)

        return self._passes.add_up(job, [[mode, None]], copies=True)[0]

    def _column_groups(self, mode: int, width: int) -> list[slice]:
        """Groups of vectors whose `_rows` are within the memory budget."""
        step = self.memory_budget * self.shape[mode] // self.pass_cost
        return [group for (group,) in blocks([width], max(step, 1))]

    def _rows(self, mode: int, basis: Array) -> Array:
        """basis^H @ X_(mode), as a tensor."""
        return self._projection(only(basis, mode, len(self.shape)))

    def squared_residual(self, model: Model) -> Array:
        def job(region: Region) -> Any:
            return partial(_listed, methodcaller("squared_residual", model._part(region)))

        return self._passes.add_up(job, [()])[0]

    def residual(self, model: Model) -> Operand:
        return _Residual(self, model)


class _Residual(ChunkedOperand):
    """The tensor minus a model, which each pass forms anew, a block at a time."""

    missing = 0  # its holes hold zeros

    def __init__(self, data: ChunkedOperand, model: Model) -> None:
        passes = data._passes.through(lambda region: methodcaller("residual", model._part(region)))
        super().__init__(passes, data.shape)
        self._data, self._model = data, model

    @cached_property
    def energy(self) -> Array:
        return self._data.squared_residual(self._model)


def _holes(block: DenseOperand) -> DenseOperand:
    """Ones at the holes of a block, and zeros elsewhere."""
    holes = block.xp.astype(~block.seen(), block.dtype)
    return DenseOperand.part_of(block, holes)


def _layout(bases: Matrices) -> Layout:
    return [mode if basis is None else None for mode, basis in enumerate(bases)]


def _projecting(bases: Matrices) -> Job:
    cut = cutter(-2)
    return lambda region: partial(_listed, methodcaller("project", cut(bases, region)))


def _projected(bases: Matrices, kept: list[Array]) -> list[Array]:
    backend = backend_of(kept[0])
    return [multiply_modes(backend, kept[0], adjoints(backend.xp, bases))]


def _listed(function: Callable[[DenseOperand], Array], block: DenseOperand) -> list[Array]:
    return [function(block)]


def _times_adjoint(rows: Array, mode: int, block: DenseOperand) -> list[Array]:
    xp, others = block.xp, [n for n in range(rows.ndim) if n != mode]
    x = block.project([None] * rows.ndim)
    return [xp.tensordot(x, conj(xp, rows), axes=(others, others))]


def chunked_operand(x: Any, masks: Sequence[Any], batch_dims: Any, progress: Progress) -> Operand:
    """The operand of `x` and its masks. What is on disk and fits one block is simply read."""
    shape = storage.known_shape(x)
    batch_dims = checks.tensor_shape(shape, batch_dims)
    if not batch_dims and (is_dask_array(x) or math.prod(shape) > storage.BLOCK_ENTRIES):
        return ChunkedOperand(Passes([x, *masks], progress), shape)
    if math.prod(shape) > storage.HELD_ENTRIES:
        raise ValueError(
            f"batch_dims reads x into memory, so it may have {storage.HELD_ENTRIES:,} entries at "
            f"most, got shape {shape}; fit it in groups, as numpy.asarray(x[start:stop])"
        )
    everything = tuple(slice(0, size) for size in shape)
    x, masks = storage.unmasked(storage.read_all([x, *masks], everything))
    backend = backend_of(x)
    return in_memory_operand(backend, backend.adopt(x), masks, batch_dims)
