"""Passes over the blocks of a tensor, the first of which also checks it and finds its norm."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from nmode.algebra.arrays import working_dtype
from nmode.operands.chunked.blocks import Blocks, Job, Region, Terms, extent
from nmode.operands.chunked.reading import Reader, Survey
from nmode.operands.chunked.storage import HELD_ENTRIES, blocks_of, empty_block, is_viewable
from nmode.operands.chunked.tiles import Layout, assembled, tiled
from nmode.progress import Progress
from nmode_backends import Array, backend_of


class Passes:
    """Runs jobs whose functions take the `DenseOperand` of a block.

    Args:
        arrays: The tensor, and then its masks.

    Attributes:
        like: An empty array with the library, device and type of the results.
    """

    def __init__(self, arrays: Sequence[Any], progress: Progress) -> None:
        empty = empty_block(arrays[0])
        backend = backend_of(empty)
        dtype = working_dtype(backend, empty.dtype, empty.device)
        self.xp, self.like = backend.xp, backend.xp.empty(0, dtype=dtype, device=empty.device)
        self.blocks = blocks_of(arrays)
        self._arrays, self._progress, self._count = arrays, progress, 0
        self._reader = Reader(self.like)
        self._survey: Survey | None = None

    def survey(self) -> Survey:
        """What the first pass found. If there has been none, this makes it."""
        return self._survey or self._first(lambda region: _nothing)[0]

    def linear(self, job: Job, layouts: Sequence[Layout]) -> list[Array]:
        """As `add_up`, for results that are linear in the data, and so need not await its norm."""
        if self._survey:
            return self.add_up(job, layouts)
        _, terms = self._first(tiled(job, layouts))
        return [result / self._reader.scale for result in assembled(self.xp, terms)]

    def add_up(self, job: Job, layouts: Sequence[Layout], whole: int | None = None) -> list[Array]:
        """The results of one pass, whose blocks all span the mode `whole`."""
        job = self._next_pass(job)
        blocks = self.blocks if whole is None else blocks_of(self._arrays, HELD_ENTRIES // 2, whole)
        return self.finish(blocks, job, layouts)

    def keep(self, job: Job) -> Blocks:
        """Make one pass, and leave each result beside its block."""
        job = self._next_pass(job)
        return self.blocks.keep(job, self._report)

    def finish(self, blocks: Blocks, job: Job, layouts: Sequence[Layout]) -> list[Array]:
        """The results of `job` on what a pass has kept."""
        return assembled(self.xp, blocks.add_up(tiled(job, layouts), self._report))

    def largest_block(self) -> tuple[tuple[int, ...], int]:
        """Its shape, and how many entries may be kept for it."""
        self.survey()
        regions = self.blocks.regions
        room = HELD_ENTRIES * self.blocks.processes // len(regions)
        return max(map(extent, regions), key=math.prod), room

    def _next_pass(self, job: Job) -> Job:
        self.survey()
        self._count += 1
        return lambda region: partial(_on_operand, self._reader, region, job(region))

    def _report(self, share: float) -> None:
        self._progress.update(0, f"pass {self._count}: {share:.0%}")

    def _first(self, job: Job) -> tuple[Survey, Terms]:
        self._count += 1
        terms = self.blocks.add_up(
            lambda region: partial(_surveying, self._reader, region, job(region)), self._report
        )
        survey, x = terms.pop("survey"), self._arrays[0]
        largest = float(self.xp.finfo(self.like.dtype).max)
        if survey.missing == math.prod(x.shape):
            raise ValueError("x has no observed entry: all are NaN or masked (True marks observed)")
        if survey.norm >= largest:
            raise ValueError(f"the norm of x is above {largest:.1e}, the limit of its type")
        unchecked = not survey.missing and largest**-0.35 < survey.norm < largest**0.35
        self._reader = Reader(self.like, survey.norm or 1.0, survey.order, unchecked)
        if unchecked and is_viewable(x, self.like.dtype):
            self.blocks = blocks_of([x], HELD_ENTRIES)
        self._survey = survey
        return survey, terms


def _on_operand(reader: Reader, region: Region, function: Callable[..., Any], pieces: Any) -> Any:
    return function(reader(region, pieces))


def _surveying(
    reader: Reader, region: Region, function: Callable[..., Terms], pieces: Any
) -> Terms:
    block = reader(region, pieces)
    return function(block) | {"survey": Survey.of(block, region)}


def _nothing(block: Any) -> Terms:
    return {}
