"""Turns what a user puts in brackets, or passes as coordinates, into checked positions."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nmode import checks
from nmode.algebra.arrays import moved_to
from nmode.algebra.cells import flat_positions
from nmode_backends import Array, Backend, Device, adopt, asarray, backend_of, common_backend

# The indices that are selected on one axis. An array of them is on the host.
Pick: TypeAlias = range | np.ndarray


class Selection(NamedTuple):
    """What a key selects.

    Attributes:
        picks: For each axis, its indices.
        shape: That of the result.
        arrays: The axes whose picks are arrays, which are broadcast against each other.
        place: Where in the result their common axes begin.
        layouts: With arrays, for each axis the shape in which its pick broadcasts to the result.
    """

    picks: list[Pick]
    shape: tuple[int, ...]
    arrays: Sequence[int] = ()
    place: int = 0
    layouts: Sequence[tuple[int, ...]] = ()

    def coords(self) -> np.ndarray:
        """The position of each entry of the result, as `entries` takes them."""
        rows = (
            np.asarray(pick, np.int64).reshape(to)
            for pick, to in zip(self.picks, self.layouts, strict=True)
        )
        return np.stack([np.broadcast_to(row, self.shape) for row in rows])


def select(key: Any, shape: Sequence[int]) -> Selection:
    """Read a key as NumPy does."""
    parts = [*key] if isinstance(key, tuple) else [key]
    parts = [part if type(part) in (int, slice) else _part(part) for part in parts]
    picks: list[Pick] = []
    sizes = []
    for part in _with_all_axes(parts, shape):
        axis = len(picks)
        if part is None:
            sizes.append(1)
        elif isinstance(part, slice):
            picks.append(range(shape[axis])[part])
            sizes.append(len(picks[-1]))
        elif isinstance(part, int):
            index = checks.index(part, shape[axis], axis)
            picks.append(range(index, index + 1))
        else:
            return _with_arrays(parts, shape)
    return Selection(picks, tuple(sizes))


def _part(part: Any) -> Any:
    """One item of a key as None, ..., a slice, an int, or a host array with at least one axis."""
    if part is None or part is ...:
        return part
    if isinstance(part, list | tuple | range) or getattr(part, "ndim", 0) > 0:
        array = asarray(part, "numpy")
        array = array if array.size or array.dtype == bool else array.astype(np.int64)
        if array.dtype.kind in "biu":
            return array
        kind = f"an array of {array.dtype}"
    elif "int" in (kind := str(getattr(part, "dtype", type(part).__name__))):
        return operator.index(part)
    raise TypeError(
        "an index must be an integer, a slice, None, ... or an array of integers or Booleans, "
        f"got {kind}"
    )


def _with_all_axes(parts: list[Any], shape: Sequence[int]) -> list[Any]:
    """The parts, with whole slices in place of the ellipsis or at the end."""
    gap, spare = None, len(shape)
    for n, part in enumerate(parts):
        if part is ...:
            if gap is not None:
                raise IndexError("an index can have only one ellipsis (...)")
            gap = n
        elif part is not None:
            spare -= part.ndim if type(part) is np.ndarray and part.dtype == bool else 1
    if spare < 0:
        raise IndexError(f"too many indices for a tensor of shape {tuple(shape)}")
    gap = len(parts) if gap is None else gap
    return [*parts[:gap], *[slice(None)] * spare, *parts[gap + 1 :]]


def _with_arrays(parts: list[Any], shape: Sequence[int]) -> Selection:
    """Arrays give their common axes where they stand, or first if something comes between them."""
    picks: list[Any] = []
    sizes: list[int] = []  # of the result's axes that come from slices and None
    spots, place = {}, None  # for each sliced axis, which of those it has
    for part in _with_all_axes(parts, shape):
        if isinstance(part, slice):
            spots[len(picks)] = len(sizes)
            picks.append(range(shape[len(picks)])[part])
        if part is None or isinstance(part, slice):
            sizes.append(1 if part is None else len(picks[-1]))
        else:  # beside arrays, an integer counts as one
            place = len(sizes) if place is None else place
            picks += _positions(np.asarray(part), shape, len(picks))
    given = [n for n, part in enumerate(parts) if isinstance(part, int | np.ndarray)]
    place = place if place and given[-1] - given[0] < len(given) else 0
    shapes = [pick.shape for pick in picks if isinstance(pick, np.ndarray)]
    try:
        common = np.broadcast_shapes(*shapes)
    except ValueError:
        raise IndexError(f"index arrays must broadcast together, got shapes {shapes}") from None
    after, layouts = len(sizes) - place, []
    for axis, pick in enumerate(picks):
        if axis in spots:
            behind = len(sizes) - 1 - spots[axis] + (len(common) if spots[axis] < place else 0)
            layouts.append((len(pick), *[1] * behind))
        else:
            layouts.append((*pick.shape, *[1] * after))
    arrays = [axis for axis, pick in enumerate(picks) if axis not in spots and pick.ndim]
    flat = [pick if axis in spots else pick.ravel() for axis, pick in enumerate(picks)]
    return Selection(flat, (*sizes[:place], *common, *sizes[place:]), arrays, place, layouts)


def _positions(array: np.ndarray, shape: Sequence[int], axis: int) -> list[np.ndarray]:
    """The checked, non-negative indices for each of the axes that an index array covers."""
    if array.dtype == bool:
        if array.shape != (covered := tuple(shape[axis : axis + array.ndim])):
            raise IndexError(
                f"a Boolean index for mode {axis} must have shape {covered}, got {array.shape}"
            )
        return list(np.nonzero(array))
    for extreme in (array.min(), array.max()) if array.size else ():
        checks.index(int(extreme), shape[axis], axis)
    return [np.where(array < 0, array.astype(np.int64) + shape[axis], array.astype(np.int64))]


def take_ranges(xp: Any, x: Array, ranges: Sequence[Pick]) -> Array:
    """Select a range or a vector of indices on each leading axis of `x`."""
    for axis, (span, size) in enumerate(zip(ranges, x.shape, strict=False)):
        if not isinstance(span, range):
            x = xp.take(x, backend_of(x).from_numpy(span, x.device), axis=axis)
        elif span != range(size):
            rising = span if span.step > 0 else span[::-1]
            cut = slice(rising[0], rising[-1] + 1, rising.step) if span else slice(0, 0)
            x = x[(*[slice(None)] * axis, cut, ...)]
            x = x if rising is span else xp.flip(x, axis=axis)
    return x


def integer_coords(coords: Any, ndim: int) -> tuple[Backend, Array]:
    """Return the backend of `coords`, and them as one array of integers, (ndim, ...)."""
    if isinstance(coords, (list, tuple)) and coords:
        source, rows = common_backend(coords)
        if any(row.shape != rows[0].shape for row in rows):
            raise ValueError(f"coords must have rows of one length, got {[r.shape for r in rows]}")
        coords = source.xp.stack(rows)
    else:
        source, coords = adopt(coords)
    shape = tuple(coords.shape)
    if shape[:1] != (ndim,):
        raise ValueError(f"coords must have shape ({ndim}, n), one row for each axis, got {shape}")
    if 0 not in shape and not source.xp.isdtype(coords.dtype, "integral"):
        raise TypeError(f"coords must hold integers, got {coords.dtype}")
    return source, coords


def checked_coords(coords: Any, shape: Sequence[int], backend: Backend, device: Device) -> Array:
    """Return `coords` (ndim, ...) as non-negative int64 positions on the device."""
    source, coords = integer_coords(coords, len(shape))
    xp = source.xp
    unsigned = xp.isdtype(coords.dtype, "unsigned integer")
    coords = xp.astype(coords, xp.int64, copy=False)
    if source.is_traced(coords) or _has_negatives(source, coords, shape, unsigned):
        sizes = xp.asarray(shape, dtype=xp.int64, device=coords.device)
        coords = xp.where(coords < 0, coords + sizes[(..., *[None] * (coords.ndim - 1))], coords)
    return moved_to(coords, backend, device)


def _has_negatives(backend: Backend, coords: Array, shape: Sequence[int], unsigned: bool) -> bool:
    """Check the extremes of each row, which costs one read from the device."""
    if 0 in coords.shape:
        return False
    xp, rows = backend.xp, backend.xp.reshape(coords, (len(shape), -1))
    extremes = backend.to_numpy(xp.stack([xp.min(rows, axis=1), xp.max(rows, axis=1)]))
    lows, highs = (extremes.astype(np.uint64) if unsigned else extremes).tolist()
    for axis, size in enumerate(shape):
        checks.index(lows[axis], size, axis, "coords")
        checks.index(highs[axis], size, axis, "coords")
    return bool(min(lows) < 0)


def take_rows(xp: Any, x: Array, coords: Sequence[Array]) -> Array:
    """The (n, ...) array x[coords[0], coords[1], ..., :]."""
    lead = len(coords)
    if lead == 1:
        return xp.take(x, coords[0], axis=0)
    merged = xp.reshape(x, (-1, *x.shape[lead:]))
    return xp.take(merged, flat_positions(coords, x.shape[:lead]), axis=0)
