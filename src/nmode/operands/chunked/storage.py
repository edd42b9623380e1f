"""Recognizes arrays that are stored in pieces, and cuts them into blocks."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from array_api_compat import is_dask_array

from nmode.algebra.arrays import memory_order
from nmode.operands.chunked.blocks import Blocks, LocalBlocks, Region, checked, grid, read
from nmode_backends import Array, DType, backend_of

# A block that is copied as it is read holds about this many entries: 32 MB in float64.
BLOCK_ENTRIES = 2**22
# The most entries that a process holds beyond that.
HELD_ENTRIES = 2**25
# A block that is only a view of a memory map costs no memory, but its temporaries do.
VIEWED_ENTRIES = 2**27


def is_chunked(x: Any) -> bool:
    """Whether `x` is a memory map, or has `chunks`, as the arrays of Zarr, h5py and Dask do."""
    return isinstance(x, np.memmap) or (hasattr(x, "chunks") and hasattr(x, "dtype"))


def known_shape(x: Any, name: str = "x") -> tuple[int, ...]:
    """The shape of `x`, which Dask does not know after indexing by a condition."""
    if any(math.isnan(size) for size in x.shape):
        raise ValueError(
            f"{name} must have a known shape, got {x.shape}; call {name}.compute_chunk_sizes()"
        )
    return tuple(int(size) for size in x.shape)


def empty_block(x: Any) -> Array:
    """An array without entries that has the library, device and type of the blocks of `x`."""
    empty = x._meta if is_dask_array(x) else np.empty(0, x.dtype)
    return backend_of(empty).adopt(empty)


def is_viewable(x: Any, dtype: DType) -> bool:
    """Whether blocks of `x` can be used in `dtype` without a copy, however large they are."""
    return isinstance(x, np.memmap) and x.dtype == dtype and x.flags.forc and x.flags.aligned


def blocks_of(
    arrays: Sequence[Any], entries: int | None = None, whole: int | None = None
) -> Blocks:
    """Cut arrays of one shape alike, along the chunks of the first. A block is a list of pieces.

    Args:
        entries: How far chunks are merged. Those of a Dask array are not, but for `whole`.
        whole: An axis that every block must span. Dask then moves data between its workers.
    """
    x, entries = arrays[0], entries or BLOCK_ENTRIES
    if is_dask_array(x):
        from nmode.operands.chunked.dask_blocks import dask_blocks

        if hasattr(x._meta, "asformat"):
            raise TypeError("x must have dense blocks, got sparse ones; pass x.compute()")
        if whole is not None:  # each thread copies its new block, so none is larger than the old
            entries = min(entries, math.prod(_chunk_shape(x)))
            x = x.rechunk(tuple(_block_shape(x, entries, whole)))
        return dask_blocks(x, arrays[1:])
    return LocalBlocks(_regions(x, entries, whole), partial(read_all, arrays))


def spanning_blocks(arrays: Sequence[Any], whole: int, budget: int) -> Iterator[Blocks]:
    """Blocks that span the axis `whole`. Their regions may be those of a part of the arrays.

    Dask holds a whole row of chunks to cut it anew, so it gets a long row in parts.
    """
    x = arrays[0]
    if not is_dask_array(x) or row_entries(x, whole) <= budget:
        yield blocks_of(arrays, HELD_ENTRIES // 2, whole)
        return
    for part in _regions(x, budget, whole):
        yield blocks_of([array[part] for array in arrays], HELD_ENTRIES // 2, whole)


def row_entries(x: Any, axis: int) -> int:
    """The entries of the chunks that lie in one row along an axis."""
    return int(math.prod(_chunk_shape(x)) // _chunk_shape(x)[axis] * x.shape[axis])


def can_be_recut(x: Any) -> bool:
    """Dask rechunks only arrays with NumPy's types, which those of CuPy have too."""
    return isinstance(x.dtype, np.dtype)


def _regions(x: Any, entries: int, whole: int | None) -> list[Region]:
    sizes = [[size] for size in x.shape]
    if math.prod(x.shape):
        steps = zip(x.shape, _block_shape(x, entries, whole), strict=True)
        sizes = [[min(step, size - at) for at in range(0, size, step)] for size, step in steps]
    return grid(sizes)


def _chunk_shape(x: Any) -> list[int]:
    chunks: Any = getattr(x, "chunks", None) or [1] * len(x.shape)
    chunks = map(max, chunks) if is_dask_array(x) else chunks
    return [min(chunk, size) for chunk, size in zip(chunks, x.shape, strict=True)]


def read_all(arrays: Sequence[Any], region: Region) -> list[Array]:
    """The entries of each array in a region."""
    return checked(region, [read(array, region) for array in arrays])


def unmasked(pieces: Sequence[Array]) -> tuple[Array, list[Array]]:
    """A block's entries and its masks, which include its own if it is a masked array."""
    x, *masks = pieces
    if isinstance(x, np.ma.MaskedArray):
        return x.data, [*masks, ~np.ma.getmaskarray(x)]
    return x, masks


def _block_shape(x: Any, entries: int, whole: int | None) -> list[int]:
    """Whole chunks, merged along the fastest axes first, so that reads are long and in order."""
    order = memory_order(backend_of(x), x) if isinstance(x, np.memmap) else range(len(x.shape))
    steps = _chunk_shape(x)
    if whole is not None:
        steps[whole] = x.shape[whole]
        for axis in (axis for axis in order if axis != whole):  # such a block may split chunks
            steps[axis] = max(1, min(steps[axis], entries * steps[axis] // math.prod(steps)))
    for axis in reversed(order):
        units = math.ceil(x.shape[axis] / steps[axis])
        count = math.ceil(units / max(1, entries // math.prod(steps)))
        steps[axis] = min(steps[axis] * math.ceil(units / count), x.shape[axis])
    return steps
