"""Coordinates of sparse entries: checking, ordering and merging them, for shapes of any size."""

import math
from collections.abc import Sequence
from functools import reduce
from operator import and_

from nmode.algebra.cells import MAX_INDEX, cell_keys, flat_positions, group_numbers, rows_of
from nmode_backends import Array, Backend

# Distinct coordinates (ndim, nnz) in C order, their values, and their `cell_keys`.
Entries = tuple[Array, Array, Array]


def checked_entries(
    backend: Backend, coords: Array, values: Array, shape: Sequence[int], skip_nan: bool
) -> Entries:
    """A user's entries, copied and made `canonical`. No index may count from the end."""
    xp = backend.xp
    if coords.ndim != 2:
        raise ValueError(f"coords must have shape ({len(shape)}, n), got {tuple(coords.shape)}")
    if tuple(values.shape) != (coords.shape[1],):
        raise ValueError(
            f"values must have shape ({coords.shape[1]},), one for each column of coords, "
            f"got {tuple(values.shape)}"
        )
    coords = backend.contiguous(xp.astype(coords, xp.int64, copy=True))
    if coords.shape[1]:
        extremes = backend.to_numpy(xp.stack([xp.min(coords, axis=1), xp.max(coords, axis=1)]))
        for mode, (low, high) in enumerate(extremes.T.tolist()):
            if low < 0 or high >= shape[mode]:
                raise ValueError(
                    f"coords has index {low if low < 0 else high} in mode {mode}, out of range "
                    f"for size {shape[mode]}; indices count from 0"
                )
    return canonical(backend, coords, xp.astype(values, values.dtype, copy=True), shape, skip_nan)


def canonical(
    backend: Backend, coords: Array, values: Array, shape: Sequence[int], skip_nan: bool
) -> Entries:
    """Sort entries into C order, and merge those of one cell, where NaN may give way to numbers."""
    xp = backend.xp
    keys, bound = cell_keys(backend, rows_of(coords), shape)
    if keys.shape[0] < 2 or bool(xp.all(keys[1:] > keys[:-1])):
        return coords, values, keys
    keys, order = backend.sparse.sort(keys, bound)
    values = xp.take(values, order)
    if bool(xp.any(keys[1:] == keys[:-1])):
        groups, firsts = group_numbers(backend, keys)
        merge = _merged_numbers if skip_nan else _merged
        values = merge(backend, groups, values, firsts.shape[0])
        keys, order = xp.take(keys, firsts), xp.take(order, firsts)
    return xp.take(coords, order, axis=1), values, keys


def _merged(backend: Backend, groups: Array, values: Array, count: int) -> Array:
    """Sums of `values` by group, in their own type unless that would wrap around."""
    xp = backend.xp
    if xp.isdtype(values.dtype, ("bool", "integral")):
        floats = xp.astype(values, backend.widest_float(values.device))
        if float(xp.max(xp.abs(floats))) * values.shape[0] >= 2**62:
            rough = backend.sparse.segment_sum(groups, floats, count)
            if float(xp.max(xp.abs(rough))) >= 2**63 - 2**40:  # too much even for int64
                return rough
        sums = backend.sparse.segment_sum(groups, xp.astype(values, xp.int64), count)
        narrow = xp.astype(sums, values.dtype)
        fits = values.dtype == xp.bool or bool(xp.all(xp.astype(narrow, xp.int64) == sums))
        return narrow if fits else sums
    if xp.finfo(values.dtype).bits < 32:
        values = xp.astype(values, xp.float32)
    return backend.sparse.segment_sum(groups, values, count)


def _merged_numbers(backend: Backend, groups: Array, values: Array, count: int) -> Array:
    """As `_merged`, but a sum is NaN only if all of its terms are."""
    xp = backend.xp
    if not xp.isdtype(values.dtype, ("real floating", "complex floating")):
        return _merged(backend, groups, values, count)
    known = ~xp.isnan(values)
    sums = _merged(backend, groups, xp.where(known, values, xp.zeros_like(values)), count)
    return xp.where(_merged(backend, groups, known, count), sums, xp.full_like(sums, xp.nan))


def spread_rows(backend: Backend, matrix: Array, rows: Array, size: int) -> Array:
    """`matrix` as these `rows` of a matrix with `size` rows, of which the others are zero."""
    xp, width = backend.xp, matrix.shape[1]
    row, column = xp.nonzero(matrix)
    values = xp.take(xp.reshape(matrix, (-1,)), row * width + column)
    return backend.sparse.scattered(xp.take(rows, row) * width + column, values, (size, width))


def within_ranges(
    backend: Backend, entries: Sequence[Array], shape: Sequence[int], ranges: Sequence[range]
) -> tuple[Array, Array]:
    """The coordinates and values of the entries that one range for each mode selects."""
    xp, (coords, values, cells) = backend.xp, entries
    if not all(ranges):
        return coords[:, :0], values[:0]
    rising = [span if span.step > 0 else span[::-1] for span in ranges]
    cut = [mode for mode, span in enumerate(ranges) if len(span) < shape[mode]]
    if 0 in cut:  # all lie between the first and the last cell, which a binary search finds
        known = len(shape) if math.prod(shape) <= MAX_INDEX else 1
        first, last = ([span[end] for span in rising[:known]] for end in (0, -1))
        ends = [flat_positions(first, shape[:known]), flat_positions(last, shape[:known]) + 1]
        keys = cells if known > 1 else coords[0, :]
        found = xp.searchsorted(keys, xp.asarray(ends, dtype=keys.dtype, device=keys.device))
        low, high = backend.to_numpy(found).tolist()
        part = slice(low, high) if low < high else slice(0)
        coords, values = coords[:, part], values[part]
        cut = [n for n in cut if n >= known or first[: n + 1] != last[: n + 1]]
    if cut:
        (kept,) = xp.nonzero(reduce(and_, [_is_in(coords[n, :], rising[n]) for n in cut]))
        coords, values = xp.take(coords, kept, axis=1), xp.take(values, kept)
    return coords, values


def _is_in(indices: Array, span: range) -> Array:
    if len(span) == 1:
        return indices == span.start
    between = (indices >= span[0]) & (indices <= span[-1])
    return between if span.step == 1 else between & ((indices - span[0]) % span.step == 0)


def places_in(span: range, indices: Array) -> Array:
    """The position in `span` of each of these of its members."""
    steps = indices - span.start if span.start else indices
    return steps // span.step if span.step != 1 and len(span) > 1 else steps
