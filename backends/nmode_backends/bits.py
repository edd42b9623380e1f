"""Exact counts of the ones that the rows and columns of a binary matrix share with patterns."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator

from nmode_backends.base import Array, Backend, Device, DType
from nmode_backends.jit import has_numba

# float32 holds every integer up to this, so products of zeros and ones count exactly in it.
_EXACT_IN_FLOAT32 = 2**24
# With fewer cells than this, matrix products are done long before Numba is imported.
_PACKED_FROM = 2**21
# Matrix products run fastest on a multiple of this many patterns.
_LANES = 8
# The cells that are turned into floats at once.
_HOST_BLOCK, _DEVICE_BLOCK = 2**20, 2**26


def counting_type(backend: Backend, device: Device, most: int) -> DType:
    """The fastest type that counts up to `most` exactly."""
    return backend.xp.float32 if most <= _EXACT_IN_FLOAT32 else backend.widest_float(device)


class BinaryMatrix(ABC):
    """A Boolean array of any layout, as a matrix whose rows run over its first `row_axes` axes.

    Patterns are Boolean matrices, and counts are floats that hold them exactly.
    """

    def __init__(self, backend: Backend, x: Array, row_axes: int) -> None:
        self.backend, self.device = backend, x.device
        self.height, self.width = math.prod(x.shape[:row_axes]), math.prod(x.shape[row_axes:])

    @abstractmethod
    def rows(self, index: Array) -> Array:
        """These rows, as Booleans."""

    @abstractmethod
    def row_overlaps(self, patterns: Array) -> Array:
        """The ones that each of (R, width) patterns shares with each row, (R, height)."""

    @abstractmethod
    def column_overlaps(self, patterns: Array) -> Array:
        """The ones that each of (R, height) patterns shares with each column, (R, width)."""

    @abstractmethod
    def neighbours(self, index: Array, least: Array) -> Array:
        """Compare the rows within each of some groups, given as `index`, (groups, size).

        A row's neighbours share at least `least` ones with it. The result, (2, groups, size),
        holds the ones that it shares with all of them together, and their number.
        """


def binary_matrix(backend: Backend, x: Array, row_axes: int) -> BinaryMatrix:
    """Hold `x` as bits where a compiled loop can count them, and else as bytes."""
    if backend.on_host(x) and math.prod(x.shape) >= _PACKED_FROM and has_numba():
        from nmode_backends.numba_bits import PackedMatrix

        return PackedMatrix(backend, x, row_axes)
    return ByteMatrix(backend, x, row_axes)


class ByteMatrix(BinaryMatrix):
    """The portable form: one block at a time is turned into floats, and counted by matmul."""

    def __init__(self, backend: Backend, x: Array, row_axes: int) -> None:
        super().__init__(backend, x, row_axes)
        self._xp = xp = backend.xp
        self._block = _HOST_BLOCK if backend.on_host(x) else _DEVICE_BLOCK
        # Cut along the axis that is slowest in memory, a transposition stays in cache.
        strides = backend.strides(x) or [0]
        axis = max(range(len(strides)), key=lambda n: abs(strides[n]) * (x.shape[n] > 1))
        cuts = self._cuts(x.shape[axis], math.prod(x.shape) // x.shape[axis])
        parts = (xp.astype(x[(*[slice(None)] * axis, cut, ...)], xp.uint8) for cut in cuts)
        whole = xp.concat([backend.contiguous(part) for part in parts], axis=axis)
        self._bytes = xp.reshape(whole, (self.height, self.width))

    def rows(self, index: Array) -> Array:
        return self._xp.take(self._bytes, index, axis=0) > 0

    def row_overlaps(self, patterns: Array) -> Array:
        floats = self._padded(patterns)
        parts = [floats @ block.mT for _, block in self._float_blocks(floats.dtype)]
        return self._xp.concat(parts, axis=1)[: patterns.shape[0], :]

    def column_overlaps(self, patterns: Array) -> Array:
        floats = self._padded(patterns)
        parts = (floats[:, cut] @ block for cut, block in self._float_blocks(floats.dtype))
        total: Array = sum(parts)
        return total[: patterns.shape[0], :]

    def neighbours(self, index: Array, least: Array) -> Array:
        xp, size = self._xp, index.shape[1]
        cuts = self._cuts(index.shape[0], 2 * size * max(size, self.width))
        return xp.concat([self._neighbours(index[c, :], least[c, :]) for c in cuts], axis=1)

    def _neighbours(self, index: Array, least: Array) -> Array:
        xp, size = self._xp, index.shape[1]
        dtype = counting_type(self.backend, self.device, size * self.width)
        rows = xp.astype(xp.take(self._bytes, xp.reshape(index, (-1,)), axis=0), dtype)
        rows, least = xp.reshape(rows, (*index.shape, self.width)), xp.astype(least, dtype)
        totals = []
        for cut in self._cuts(size, size // 4):
            overlaps = rows[:, cut, :] @ rows.mT
            near = xp.astype(overlaps >= least[:, cut, None], dtype)
            totals.append(xp.stack([xp.sum(overlaps * near, axis=2), xp.sum(near, axis=2)]))
        return xp.concat(totals, axis=2)

    def _padded(self, patterns: Array) -> Array:
        xp, (count, length) = self._xp, patterns.shape
        spare = [patterns[:1, :]] * (-count % _LANES if count > 2 else 0)
        dtype = counting_type(self.backend, self.device, length)
        return xp.astype(xp.concat([patterns, *spare]), dtype)

    def _float_blocks(self, dtype: DType) -> Iterator[tuple[slice, Array]]:
        for cut in self._cuts(self.height, self.width):
            yield cut, self._xp.astype(self._bytes[cut, :], dtype)

    def _cuts(self, count: int, entries_each: int) -> list[slice]:
        step = self._block // max(entries_each, 1) + 1
        return [slice(start, min(start + step, count)) for start in range(0, count, step)]
