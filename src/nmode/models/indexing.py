"""Turns what a user puts in brackets, or passes as coordinates, into checked positions."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from nmode import checks
from nmode.algebra.arrays import moved_to
from nmode_backends import Array, Backend, Device, adopt, common_backend


def basic_index(key: Any, shape: Sequence[int]) -> tuple[list[range], tuple[int, ...]]:
    """The range that `key` selects on each axis, and the shape of the result."""
    ranges: list[range] = []
    sizes = []
    for part in _without_ellipsis(key, shape):
        axis = len(ranges)
        if part is None:
            sizes.append(1)
        elif isinstance(part, slice):
            ranges.append(range(shape[axis])[part])
            sizes.append(len(ranges[-1]))
        else:
            index = checks.index(_position(part), shape[axis], axis)
            ranges.append(range(index, index + 1))
    return ranges, tuple(sizes)


def _without_ellipsis(key: Any, shape: Sequence[int]) -> list[Any]:
    parts = list(key) if isinstance(key, tuple) else [key]
    gaps = [n for n, part in enumerate(parts) if part is ...]
    spare = len(shape) - len([part for part in parts if part is not None]) + len(gaps)
    if len(gaps) > 1:
        raise IndexError("an index can have only one ellipsis (...)")
    if spare < 0:
        raise IndexError(f"too many indices for a tensor of shape {tuple(shape)}")
    gap = gaps[0] if gaps else len(parts)
    return [*parts[:gap], *[slice(None)] * spare, *parts[gap + 1 :]]


def _position(part: Any) -> int:
    kind = str(getattr(part, "dtype", type(part).__name__))
    if type(part) is int or ("int" in kind and getattr(part, "ndim", 0) == 0):
        return operator.index(part)
    raise TypeError(
        f"an index must be an integer, a slice, None or ..., got {type(part).__name__}; "
        "for scattered positions use entries(coords)"
    )


def take_ranges(xp: Any, x: Array, ranges: Sequence[range]) -> Array:
    """Select one range on each leading axis of `x`."""
    for axis, (span, size) in enumerate(zip(ranges, x.shape, strict=False)):
        if span != range(size):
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


def flat_positions(coords: Sequence[Array], shape: Sequence[int]) -> Array:
    """The positions of `coords` in a flattened C-ordered array of `shape`."""
    positions = coords[0]
    for row, size in zip(coords[1:], shape[1:], strict=True):
        positions = positions * size + row
    return positions


def take_rows(xp: Any, x: Array, coords: Sequence[Array]) -> Array:
    """The (n, ...) array x[coords[0], coords[1], ..., :]."""
    lead = len(coords)
    if lead == 1:
        return xp.take(x, coords[0], axis=0)
    merged = xp.reshape(x, (-1, *x.shape[lead:]))
    return xp.take(merged, flat_positions(coords, x.shape[:lead]), axis=0)
