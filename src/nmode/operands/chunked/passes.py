"""Passes over the blocks of a tensor, the first of which also checks it and finds its norm."""

import math
from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from itertools import count
from operator import itemgetter
from typing import Any, cast

from nmode.algebra.arrays import working_dtype
from nmode.operands.chunked import storage
from nmode.operands.chunked.blocks import Blocks, Job, Region, extent
from nmode.operands.chunked.reading import Reader, Survey
from nmode.operands.chunked.tiles import Layout, assembled, tiled
from nmode.operands.dense import DenseOperand
from nmode.progress import Progress
from nmode_backends import Array, backend_of

Function = Callable[[DenseOperand], list[Any]]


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
        self._blocks = storage.blocks_of(arrays)
        self._room = storage.HELD_ENTRIES * self._blocks.processes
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

    def add_up(self, job: Job, layouts: Sequence[Layout], whole: int | None = None) -> list[Array]:
        """The results of one pass, whose blocks all span the mode `whole`."""
        self.survey()
        blocks = self._blocks
        if whole is not None:
            blocks = storage.blocks_of(self._arrays, storage.HELD_ENTRIES // 2, whole)
        return self.finish(blocks, self._next_pass(job), layouts)

    def keep(self, job: Job) -> tuple[Blocks, float]:
        """Make one pass, and leave its linear results beside their blocks, but for a gain."""
        kept = self._blocks.keep(self._next_pass(job), self._report)
        if self._survey:
            return kept, 1.0
        self._learn(*self.finish(kept, lambda region: itemgetter(slice(-1, None)), [()]))
        return kept, 1 / self._reader.scale

    def finish(self, blocks: Blocks, job: Job, layouts: Sequence[Layout]) -> list[Array]:
        """The results of `job` on what a pass has kept."""
        return assembled(self.xp, blocks.add_up(tiled(job, layouts), self._report))

    def through(self, step: Job) -> "Passes":
        """The same passes, in which `step` turns each block's operand into another first."""
        self.survey()
        passes = copy(self)
        passes._steps = (*self._steps, step)
        return passes

    def largest_block(self) -> tuple[tuple[int, ...], int]:
        """Its shape, and how many entries may be kept for it."""
        regions = self._blocks.regions
        return max(map(extent, regions), key=math.prod), self._room // len(regions)

    def _next_pass(self, job: Job) -> Job:
        self._count = next(self._numbers)
        reader = self._reader
        if self._survey is None:
            return lambda region: partial(_surveying, reader, region, job(region))
        jobs: list[Job] = [lambda region: partial(reader, region), *self._steps, job]
        return lambda region: partial(_chained, [make(region) for make in jobs])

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


def _chained(functions: Sequence[Callable[[Any], Any]], block: Any) -> Any:
    for function in functions:
        block = function(block)
    return block


def _surveying(reader: Reader, region: Region, function: Function, pieces: Any) -> list[Any]:
    block = reader(region, pieces)
    return [*function(block), Survey.of(block, region)]


def _nothing(block: DenseOperand) -> list[Any]:
    return []
