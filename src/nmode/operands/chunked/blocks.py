"""The one thing that is done to a tensor in pieces: map over its blocks, and put results together.

Results go side by side along the modes that they keep, and are added along the others.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import accumulate, pairwise, product
from typing import Any

from array_api_compat import is_dask_array

from nmode_backends import Array, backend_of

Region = tuple[slice, ...]
Corner = tuple[int, ...]
# Given a block's region, makes the function to run on that block, which returns a list of results.
# Only the function travels, so it holds just the rows of the factors that the block needs.
Job = Callable[[Region], Callable[[Any], Any]]
# For each of the last axes of a result, the mode that it runs along, or None.
Layout = Sequence[int | None]
# Parts of results, by the number of the result and their corner in it.
Tiles = dict[tuple[int, Corner], Any]
# Is told the share of a pass that is done.
Report = Callable[[float], None]


class Blocks(ABC):
    """One value for each region of a grid that covers a tensor."""

    regions: list[Region]

    def add_up(
        self, job: Job, layouts: Sequence[Layout], report: Report = lambda share: None
    ) -> list[Array]:
        """Run `job` on every block, and return the whole result for each layout."""

        def tiles_of(region: Region) -> Callable[[Any], Tiles]:
            corners = [tuple(0 if n is None else region[n].start for n in axes) for axes in layouts]
            return partial(_keyed, corners, job(region))

        return assembled(self._added_tiles(tiles_of, report))

    @abstractmethod
    def _added_tiles(self, job: Job, report: Report) -> Tiles:
        """Add the tiles that `job` returns for every block, in a fixed order."""

    @abstractmethod
    def keep(self, job: Job, report: Report) -> "Blocks":
        """Run `job` on every block, and hold each result where its block lives."""

    def release(self) -> None:  # noqa: B027
        """Let go of what the last pass has left on a cluster."""

    @property
    def processes(self) -> int:
        """How many processes share what `keep` holds."""
        return 1


class LocalBlocks(Blocks):
    """Blocks that this process reads, one at a time, by calling `read` on their regions."""

    def __init__(self, regions: list[Region], read: Callable[[Region], Any]) -> None:
        self.regions, self._read = regions, read

    def _results(self, job: Job, report: Report) -> Iterable[Any]:
        for done, region in enumerate(self.regions):
            report(done / len(self.regions))
            yield job(region)(self._read(region))

    def _added_tiles(self, job: Job, report: Report) -> Tiles:
        return added(self._results(job, report))

    def keep(self, job: Job, report: Report) -> "LocalBlocks":
        held = dict(zip(map(corner, self.regions), self._results(job, report), strict=True))
        return LocalBlocks(self.regions, lambda region: held[corner(region)])


def _keyed(corners: list[Corner], function: Callable[[Any], list[Array]], block: Any) -> Tiles:
    return dict(zip(enumerate(corners), function(block), strict=True))


def added(parts: Iterable[Tiles]) -> Tiles:
    """The sum of the tiles in each place."""
    total: Tiles = {}
    for part in parts:
        for key, tile in part.items():
            total[key] = total[key] + tile if key in total else tile
    return total


def assembled(tiles: Tiles, axis: int = -1) -> list[Array]:
    """The whole results. Rows of tiles are joined along one axis after another, from the last."""
    rows: dict[tuple[int, Corner], list[Array]] = {}
    for result, at in sorted(tiles):
        rows.setdefault((result, at[:-1]), []).append(tiles[result, at])
    joined = {
        key: backend_of(row[0]).xp.concat(row, axis=axis) if row[1:] else row[0]
        for key, row in rows.items()
    }
    return assembled(joined, axis - 1) if any(at for _, at in joined) else list(joined.values())


def grid(sizes: Sequence[Sequence[int]]) -> list[Region]:
    """The regions, in C order, of blocks that have these sizes along each axis."""
    edges = [pairwise(accumulate(along, initial=0)) for along in sizes]
    return list(product(*([slice(*pair) for pair in pairs] for pairs in edges)))


def corner(region: Region) -> Corner:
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


def read(x: Any, region: Region) -> Array:
    """The entries of a region, in memory."""
    piece = x[region or ...]
    return piece.compute() if is_dask_array(piece) else piece


def checked(region: Region, pieces: list[Array]) -> list[Array]:
    """Refuse a read that returned anything but its region."""
    for piece in pieces:
        if tuple(piece.shape) != extent(region):
            spans = ", ".join(f"{span.start}:{span.stop}" for span in region)
            raise ValueError(
                f"reading [{spans}] gave shape {tuple(piece.shape)}, not {extent(region)}; "
                "the array changed, or its chunks are not as declared"
            )
    return pieces
