"""Puts the results of blocks together: side by side along kept modes, added along the others."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from nmode.operands.chunked.blocks import Job, Region, Terms
from nmode_backends import Array

# For each of the last axes of a result, the mode that it runs along, or None.
Layout = Sequence[int | None]
Corner = tuple[int, ...]


def tiled(job: Job, layouts: Sequence[Layout]) -> Job:
    """Key the arrays that `job` returns, one for each layout, by their place in the whole."""

    def tiles_of(region: Region) -> Callable[[Any], Terms]:
        corners = [tuple(0 if n is None else region[n].start for n in axes) for axes in layouts]
        return partial(_keyed, list(enumerate(corners)), job(region))

    return tiles_of


def _keyed(keys: list[Any], function: Callable[[Any], list[Array]], block: Any) -> Terms:
    return dict(zip(keys, function(block), strict=True))


def assembled(xp: Any, terms: Terms) -> list[Array]:
    """The whole arrays, from the added terms of a `tiled` job."""
    results: dict[int, dict[Corner, Array]] = {}
    for (result, corner), tile in terms.items():
        results.setdefault(result, {})[corner] = tile
    return [_joined(xp, results[result]) for result in sorted(results)]


def _joined(xp: Any, tiles: dict[Corner, Array], axis: int = -1) -> Array:
    if len(tiles) == 1:
        return next(iter(tiles.values()))
    rows: dict[Corner, list[Array]] = {}
    for corner in sorted(tiles):
        rows.setdefault(corner[:-1], []).append(tiles[corner])
    joined = {at: xp.concat(row, axis=axis) if row[1:] else row[0] for at, row in rows.items()}
    return _joined(xp, joined, axis - 1)
