"""The one thing that is done to a tensor in pieces: map over its blocks, and add up."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, pairwise, product
from typing import Any

from nmode_backends import Array

Region = tuple[slice, ...]
# What a block contributes to a pass. Values under equal keys are added.
Terms = dict[Any, Any]
# Given a block's region, makes the function to run on that block. Only the function travels, so
# it holds just the rows of the factors that the block needs.
Job = Callable[[Region], Callable[[Any], Any]]
# Is told the share of a pass that is done.
Report = Callable[[float], None]


class Blocks(ABC):
    """One value for each region of a grid that covers a tensor."""

    regions: list[Region]

    @abstractmethod
    def add_up(self, job: Job, report: Report) -> Terms:
        """Run `job` on every block, and add the terms that it returns, in a fixed order."""

    @abstractmethod
    def keep(self, job: Job, report: Report) -> "Blocks":
        """Run `job` on every block, and hold each result where its block lives."""

    @property
    def processes(self) -> int:
        """How many processes share what `keep` holds."""
        return 1


class LocalBlocks(Blocks):
    """Blocks that this process reads, one at a time.

    Args:
        read: Returns the block of a region.
    """

    def __init__(self, regions: list[Region], read: Callable[[Region], Any]) -> None:
        self.regions, self._read = regions, read

    def _results(self, job: Job, report: Report) -> Iterable[Any]:
        for done, region in enumerate(self.regions):
            report(done / len(self.regions))
            yield job(region)(self._read(region))

    def add_up(self, job: Job, report: Report) -> Terms:
        return added(self._results(job, report))

    def keep(self, job: Job, report: Report) -> "LocalBlocks":
        held = dict(zip(map(corner, self.regions), self._results(job, report), strict=True))
        return LocalBlocks(self.regions, lambda region: held[corner(region)])


def added(parts: Iterable[Terms]) -> Terms:
    """The sum of the terms under each key."""
    total: Terms = {}
    for part in parts:
        for key, term in part.items():
            total[key] = total[key] + term if key in total else term
    return total


def grid(sizes: Sequence[Sequence[int]]) -> list[Region]:
    """The regions, in C order, of blocks that have these sizes along each axis."""
    edges = [pairwise(accumulate(along, initial=0)) for along in sizes]
    return list(product(*([slice(*pair) for pair in pairs] for pairs in edges)))


def corner(region: Region) -> tuple[int, ...]:
    """The index of a region's first entry."""
    return tuple(span.start for span in region)


def extent(region: Region) -> tuple[int, ...]:
    """The shape of a region."""
    return tuple(span.stop - span.start for span in region)


def ranges(region: Region) -> list[range]:
    """A region as `Model.section` takes it."""
    return [range(span.start, span.stop) for span in region]


def cutter(axis: int) -> Callable[[Sequence[Array | None], Region], list[Any]]:
    """A function that cuts one matrix or None for each mode, along `axis`, to a region's spans.

    Equal cuts are one object. So they are pickled once, and a block can share products with them.
    """
    after = [slice(None)] * (-1 - axis)
    cuts: dict[tuple[int, int, int], Array] = {}

    def cut(matrix: Array, span: slice) -> Array:
        return cuts.setdefault((id(matrix), span.start, span.stop), matrix[(..., span, *after)])

    return lambda matrices, region: [
        None if matrix is None else cut(matrix, span)
        for matrix, span in zip(matrices, region, strict=True)
    ]
