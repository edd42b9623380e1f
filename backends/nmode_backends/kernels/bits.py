"""Exact counts of the ones that the rows and columns of a binary matrix share with patterns."""

import math
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property

import numpy as np

from nmode_backends.base import Array, Backend, Device, DType
from nmode_backends.kernels.postponed import Loops

# float32 holds every integer up to this, so products of zeros and ones count exactly in it.
_EXACT_IN_FLOAT32 = 2**24
# With fewer cells, bits save little.
_PACKED_FROM = 2**19
# The cells that are turned into floats at once.
_HOST_BLOCK, _DEVICE_BLOCK = 2**20, 2**26

LOOPS = Loops(compile_seconds=5.0)


def counting_type(backend: Backend, device: Device, most: float) -> DType:
    """The fastest type that counts up to `most` exactly."""
    return backend.xp.float32 if most <= _EXACT_IN_FLOAT32 else backend.widest_float(device)


def ones_in_rows(backend: Backend, x: Array) -> Array:
    """The ones in each row of a Boolean matrix, as integers."""
    if not backend.on_host(x):
        return backend.xp.count_nonzero(x, axis=1)
    counts = np.bitwise_count(np.packbits(backend.to_numpy(x), axis=1))
    return backend.from_numpy(counts.sum(axis=1, dtype=np.int64), x.device)


def suits_bits(backend: Backend, x: Array) -> bool:
    """Whether compiled loops could count the cells of `x`, and would gain much."""
    return backend.on_host(x) and math.prod(x.shape) >= _PACKED_FROM


class BinaryMatrix:
    """A Boolean array of any layout, as a matrix whose rows run over its first `row_axes` axes.

    Patterns are Boolean matrices, and counts are floats that hold them exactly. In this portable
    form, one block of bytes at a time is turned into floats and counted by matmul.
    """

    def __init__(self, backend: Backend, x: Array, row_axes: int) -> None:
        self.backend, self.device, self._xp = backend, x.device, backend.xp
        self.height, self.width = math.prod(x.shape[:row_axes]), math.prod(x.shape[row_axes:])
        self._block = _HOST_BLOCK if backend.on_host(x) else _DEVICE_BLOCK
        self._could_be_bits = type(self) is BinaryMatrix and suits_bits(backend, x)
        with self._timed():
            self._cells = self._stored(x, row_axes)

    def _timed(self) -> AbstractContextManager[None]:
        return LOOPS.done_without() if self._could_be_bits else nullcontext()

    def _stored(self, x: Array, row_axes: int) -> Array:
        xp, size = self._xp, self.height * self.width
        if size <= _HOST_BLOCK:  # a small matrix stays floats
            return xp.reshape(xp.astype(x, xp.float32), (self.height, self.width))
        # Cut along the axis that is slowest in memory, a transposition stays in cache.
        strides = self.backend.strides(x) or [0]
        axis = max(range(len(strides)), key=lambda n: abs(strides[n]) * (x.shape[n] > 1))
        cuts = self._cuts(x.shape[axis], size // x.shape[axis])
        parts = (xp.astype(x[(*[slice(None)] * axis, cut, ...)], xp.uint8) for cut in cuts)
        whole = xp.concat([self.backend.contiguous(part) for part in parts], axis=axis)
        return xp.reshape(whole, (self.height, self.width))

    @cached_property
    def sizes(self) -> Array:
        """The ones in each row, on the host."""
        everything = self._xp.ones((1, self.width), dtype=self._xp.bool, device=self.device)
        return self.backend.to_numpy(self.row_overlaps(everything))[0].astype(np.int64)

    def rows(self, index: np.ndarray) -> Array:
        """These rows, as Booleans."""
        return self._xp.take(self._cells, self.backend.from_numpy(index, self.device), axis=0) > 0

    def row_overlaps(self, patterns: Array) -> Array:
        """The ones that each of (R, width) patterns shares with each row, (R, height)."""
        floats, cuts = self._floats(patterns, self.width), self._cuts(self.height, self.width)
        with self._timed():
            parts = [floats @ self._floats(self._cells[cut, :], self.width).mT for cut in cuts]
        return self._xp.concat(parts, axis=1)

    def column_overlaps(self, patterns: Array) -> Array:
        """The ones that each of (R, height) patterns shares with each column, (R, width)."""
        floats, cuts = self._floats(patterns, self.height), self._cuts(self.height, self.width)
        with self._timed():
            return sum(floats[:, c] @ self._floats(self._cells[c, :], self.height) for c in cuts)

    def neighbours(self, index: np.ndarray, least: np.ndarray) -> np.ndarray:
        """Compare the rows within each of some groups, given as `index`, (groups, size).

        A row's neighbours share at least `least` ones with it. The result, (2, groups, size),
        holds the ones that it shares with all of them together, and their number.
        """
        backend, size = self.backend, index.shape[1]
        given = [backend.from_numpy(array, self.device) for array in (index, least)]
        cuts = self._cuts(len(index), 2 * size * max(size, self.width))
        with self._timed():
            parts = [self._neighbours(*(array[cut, :] for array in given)) for cut in cuts]
        return backend.to_numpy(self._xp.concat(parts, axis=1)).astype(float, copy=False)

    def _neighbours(self, index: Array, least: Array) -> Array:
        xp, size = self._xp, index.shape[1]
        rows = xp.take(self._cells, xp.reshape(index, (-1,)), axis=0)
        rows = xp.reshape(self._floats(rows, size * self.width), (*index.shape, self.width))
        dtype, least = rows.dtype, xp.astype(least, rows.dtype)
        totals = []
        for cut in self._cuts(size, size // 4):
            overlaps = rows[:, cut, :] @ rows.mT
            near = xp.astype(overlaps >= least[:, cut, None], dtype)
            totals.append(xp.stack([xp.sum(overlaps * near, axis=2), xp.sum(near, axis=2)]))
        return xp.concat(totals, axis=2)

    def _floats(self, x: Array, most: int) -> Array:
        return self._xp.astype(x, counting_type(self.backend, self.device, most), copy=False)

    def _cuts(self, count: int, entries_each: int) -> list[slice]:
        step = self._block // max(entries_each, 1) + 1
        return [slice(start, min(start + step, count)) for start in range(0, count, step)]
