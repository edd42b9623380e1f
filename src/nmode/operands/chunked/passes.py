"""Passes over the blocks of a tensor, the first of which also checks it and finds its norm."""

import math
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial
from itertools import count
from operator import itemgetter
from typing import Any, cast

import numpy as np

from nmode.algebra.arrays import working_dtype
from nmode.operands.chunked import storage
from nmode.operands.chunked.blocks import Blocks, Job, Layout, Region, Tiles, added, corner, extent
from nmode.operands.dense import DenseOperand, stored
from nmode.operands.in_memory import in_memory_operand
from nmode.operands.masked import MaskedOperand
from nmode.progress import Progress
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
    seen: Tiles

    @classmethod
    def of(cls, block: DenseOperand, region: Region) -> "Survey":
        """The survey of a block that is in the data's own units."""
        unseen = block.unobserved_slices() or [np.zeros(size, dtype=bool) for size in block.shape]
        seen: Tiles = {(mode, (region[mode].start,)): ~run for mode, run in enumerate(unseen)}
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
        order: The modes of each operand's `data`, or None in the first pass, which copies none.
        unchecked: Whether the tensor is known to be complete, finite and of ordinary size.
    """

    like: Array
    scale: float = 1.0
    order: tuple[int, ...] | None = None
    unchecked: bool = False

    def __call__(self, region: Region, functions: Sequence[Any], pieces: Sequence[Array]) -> Any:
        """Apply `functions` in turn to the block. The first pass adds its survey to the results."""
        results: Any = (block := self._operand(region, pieces))
        for function in functions:
            results = function(results)
        return results if self.order else [*results, Survey.of(block, region)]

    def _operand(self, region: Region, pieces: Sequence[Array]) -> DenseOperand:
        """The operand of a region's entries, which come first in `pieces`, and its masks."""
        backend, (x, masks) = backend_of(self.like), storage.unmasked(pieces)
        x = backend.detach(asarray(x, backend, device=self.like.device))
        x = backend.xp.astype(x, self.like.dtype, copy=False)
        if self.order is not None and self.unchecked:
            one = backend.xp.ones((), dtype=backend.widest_float(x.device), device=x.device)
            data = stored(backend, x, self.order)
            return DenseOperand(backend, data, self.order, one / self.scale, one, one)
        return self._in_units(in_memory_operand(backend, x, masks, origin=corner(region)))

    def _in_units(self, block: DenseOperand) -> DenseOperand:
        backend, order = block.backend, self.order or block.order
        axes = [block.order.index(mode) for mode in order]
        gain = block.gain * (block.scale * block.energy / self.scale)
        data = stored(backend, block.data, axes)
        filled = DenseOperand(backend, data, order, gain, block.scale, block.energy)
        if isinstance(block, MaskedOperand):
            return MaskedOperand(filled, stored(backend, block.observed, axes), block.missing)
        return filled


class Passes:
    """Runs jobs whose functions take the `DenseOperand` of a block.

    Args:
        arrays: The tensor, and then its masks.

    Attributes:
        like: An empty array with the library, device and type of the results.
    """

    def __init__(self, arrays: Sequence[Any], progress: Progress) -> None:
        empty = storage.empty_block(arrays[0])
        backend = backend_of(empty)
        dtype = working_dtype(backend, empty.dtype, empty.device)
        self.xp, self.like = backend.xp, backend.xp.empty(0, dtype=dtype, device=empty.device)
        self._blocks = self._small_blocks = storage.blocks_of(arrays)
        self._budget = storage.HELD_ENTRIES * self._blocks.processes
        self._arrays, self._progress = arrays, progress
        self._numbers, self._count = count(1), 0
        self._steps: tuple[Job, ...] = ()
        self._reader = Reader(self.like)
        self._survey: Survey | None = None

    def survey(self) -> Survey:
        """What the first pass found. If there has been none, this makes it."""
        if self._survey is None:
            self.linear(lambda region: _nothing, [])
        return cast(Survey, self._survey)

    def linear(self, job: Job, layouts: Sequence[Layout]) -> list[Array]:
        """As `add_up`, for results that are linear in the data, and so need not await its norm."""
        if self._survey:
            return self.add_up(job, layouts)
        *results, survey = self.finish(self._blocks, self._next_pass(job), [*layouts, ()])
        self._learn(survey)
        return [result / self._reader.scale for result in results]

    def add_up(self, job: Job, layouts: Sequence[Layout], copies: bool = False) -> list[Array]:
        """The results of one pass, whose blocks are small if the job `copies` them."""
        self.survey()
        blocks = self._small_blocks if copies else self._blocks
        return self.finish(blocks, self._next_pass(job), layouts)

    def total(self, function: Callable[[DenseOperand], list[Array]], whole: int) -> Array:
        """The sum of one array from each of some blocks that span the mode `whole`."""
        self.survey()
        job = self._next_pass(lambda region: function)
        if self.spans(whole):
            return self.finish(self._blocks, job, [()])[0]
        self._blocks.release()  # Dask fuses the new graph otherwise, under the same keys
        parts = storage.spanning_blocks(self._arrays, whole, self._budget)
        return sum(self.finish(blocks, job, [()])[0] for blocks in parts)

    def keep(self, job: Job) -> tuple[Blocks, float]:
        """Make one pass, and leave its linear results beside their blocks, but for a gain."""
        kept = self._blocks.keep(self._next_pass(job), self._report)
        if self._survey:
            return kept, 1.0
        self._learn(*self.finish(kept, lambda region: itemgetter(slice(-1, None)), [()]))
        return kept, 1 / self._reader.scale

    def finish(self, blocks: Blocks, job: Job, layouts: Sequence[Layout]) -> list[Array]:
        """The results of `job` on what a pass has kept."""
        return blocks.add_up(job, layouts, self._report)

    def through(self, step: Job) -> "Passes":
        """The same passes, in which `step` turns each block's operand into another first."""
        self.survey()
        passes = copy(self)
        passes._steps = (*self._steps, step)
        return passes

    def spans(self, mode: int) -> bool:
        """Whether every block holds all of a mode."""
        return all(region[mode].start == 0 for region in self._blocks.regions)

    def reads(self, whole: int) -> float:
        """How often `total` reads the data, as its blocks split chunks; inf if it cannot run."""
        x = self._arrays[0]
        if self.spans(whole):
            return 1.0
        # The steps of `through` need each block's place, which a part of the arrays does not tell.
        if self._steps or not storage.can_be_recut(x):
            return math.inf
        return max(1.0, storage.row_entries(x, whole) / self._budget)

    def largest_block(self) -> tuple[tuple[int, ...], int]:
        """Its shape, and how many entries may be kept for it."""
        regions = self._blocks.regions
        return max(map(extent, regions), key=math.prod), self._budget // len(regions)

    def _next_pass(self, job: Job) -> Job:
        self._count = next(self._numbers)
        reader, jobs = self._reader, [*self._steps, job]
        return lambda region: partial(reader, region, [make(region) for make in jobs])

    def _report(self, share: float) -> None:
        self._progress.update(0, f"pass {self._count}: {share:.0%}")

    def _learn(self, survey: Survey) -> None:
        x, largest = self._arrays[0], float(self.xp.finfo(self.like.dtype).max)
        if survey.missing == math.prod(x.shape):
            raise ValueError("x has no observed entry: all are NaN or masked (True marks observed)")
        if survey.norm >= largest:
            raise ValueError(f"the norm of x is above {largest:.1e}, the limit of its type")
        unchecked = not survey.missing and largest**-0.35 < survey.norm < largest**0.35
        self._survey = survey
        self._reader = Reader(self.like, survey.norm or 1.0, survey.order, unchecked)
        if unchecked and storage.is_viewable(x, self.like.dtype):
            self._blocks = storage.blocks_of([x], storage.VIEWED_ENTRIES)


def _nothing(block: DenseOperand) -> list[Array]:
    return []
