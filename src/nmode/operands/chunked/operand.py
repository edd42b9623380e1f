"""A tensor on disk or on Dask, whose contractions are sums of those of its blocks."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from operator import methodcaller
from typing import Any

import numpy as np
from array_api_compat import is_dask_array

from nmode import checks
from nmode.algebra.arrays import adjoint, conj
from nmode.algebra.products import multiply_modes
from nmode.models.cp import CPTensor
from nmode.models.tucker import TuckerTensor
from nmode.operands.base import Operand
from nmode.operands.chunked import storage
from nmode.operands.chunked.blocks import Job, Layout, Region, assembled, cutter, ranges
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
            return self.project_each([bases])[0]
        rest, cut = [None if n in held.used else u for n, u in enumerate(bases)], cutter(-2)
        (result,) = self._passes.finish(
            held.blocks, lambda region: partial(_projected, cut(rest, region)), [_layout(bases)]
        )
        return result * held.gain

    def project_each(self, choices: Sequence[Matrices]) -> list[Array]:
        return self._passes.linear(_projecting(choices), [_layout(bases) for bases in choices])

    def holdable_modes(self, ranks: Sequence[int | None], share: float = 0.25) -> list[int]:
        shape, room = self._passes.largest_block()
        shares = {n: rank / shape[n] for n, rank in reversed(list(enumerate(ranks))) if rank}
        limit = min(room / math.prod(shape), share)
        return sorted((mode for mode in shares if shares[mode] <= limit), key=shares.__getitem__)

    def hold(self, mode: int, basis: Array) -> None:
        self.forget()
        self._held = Kept({mode: basis}, *self._passes.keep(_projecting([self._only(mode, basis)])))

    def forget(self) -> None:
        self._held = None

    def _hold_for_sweep(self, bases: Matrices) -> None:
        """Hold the projection that serves the most updates, if any serves more than this one."""
        self.forget()
        skipped = [mode for mode, basis in enumerate(bases) if basis is None]
        ranks = [None if basis is None else basis.shape[-1] for basis in bases]
        uses = {
            mode: min(((mode - n) % len(bases) for n in skipped), default=1)
            for mode in self.holdable_modes(ranks, share=0.1)  # a larger one costs what it saves
        }
        if max(uses.values(), default=0) > 1:
            self.hold(best := max(uses, key=uses.__getitem__), bases[best])

    def _only(self, mode: int, basis: Array) -> Matrices:
        return [basis if n == mode else None for n in range(len(self.shape))]

    def gram(self, mode: int, basis: Array | None = None) -> Array:
        if basis is not None and (rows := self._rows(mode, basis)) is not None:
            return DenseOperand.part_of(self, rows).gram(mode)
        return self._total(lambda region: methodcaller("gram", mode, basis), whole=mode)

    def gram_product(self, mode: int, vectors: Array) -> Array:
        rows = self._rows(mode, vectors)
        if rows is None:
            return self._total(lambda at: methodcaller("gram_product", mode, vectors), whole=mode)

        def job(region: Region) -> Any:
            facing = (*region[:mode], slice(None), *region[mode + 1 :])
            return partial(_times_adjoint, rows[facing], mode)

        return self._passes.add_up(job, [[mode, None]])[0]

    def _rows(self, mode: int, basis: Array) -> Array | None:
        """basis^H @ X_(mode) as a tensor, if there is room. That spares cutting new blocks."""
        if self.pass_cost // self.shape[mode] * basis.shape[-1] > self.memory_budget:
            return None
        return self.project_each([self._only(mode, basis)])[0]

    def squared_residual(self, model: CPTensor | TuckerTensor) -> Array:
        return self._total(lambda region: methodcaller("squared_residual", _part(model, region)))

    def residual(self, model: CPTensor | TuckerTensor) -> Operand:
        return _Residual(self, model)

    def _total(self, job: Job, whole: int | None = None) -> Array:
        """The sum of one array from each block."""
        return self._passes.add_up(lambda region: partial(_listed, job(region)), [()], whole)[0]


class _Residual(ChunkedOperand):
    """The tensor minus a model, which each pass forms anew, a block at a time."""

    missing = 0  # its holes hold zeros

    def __init__(self, data: ChunkedOperand, model: CPTensor | TuckerTensor) -> None:
        passes = data._passes.through(lambda region: methodcaller("residual", _part(model, region)))
        super().__init__(passes, data.shape)
        self._data, self._model = data, model

    @cached_property
    def energy(self) -> Array:
        return self._data.squared_residual(self._model)


def _layout(bases: Matrices) -> Layout:
    return [mode if basis is None else None for mode, basis in enumerate(bases)]


def _projecting(choices: Sequence[Matrices]) -> Job:
    cut = cutter(-2)
    return lambda region: methodcaller("project_each", [cut(bases, region) for bases in choices])


def _projected(bases: Matrices, kept: list[Array]) -> list[Array]:
    backend = backend_of(kept[0])
    adjoints = [None if basis is None else adjoint(backend.xp, basis) for basis in bases]
    return [multiply_modes(backend, kept[0], adjoints)]


def _part(model: Any, region: Region) -> Any:
    items = [range(size) for size in model.shape[: model.batch_dims]]
    return model.section([*items, *ranges(region)])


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
    masks = [mask if hasattr(mask, "shape") else np.asarray(mask) for mask in masks]
    for mask in masks:
        if storage.known_shape(mask, "mask") != shape:
            raise ValueError(f"mask must have the shape of x, {shape}, got {tuple(mask.shape)}")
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
