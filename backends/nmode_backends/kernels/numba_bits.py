"""A binary matrix in the host's memory as 64-bit words, counted by compiled popcount loops.

Word w of all rows is contiguous, so each loop runs down the rows in vector registers.
"""

import math
from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic

from nmode_backends.base import Array
from nmode_backends.kernels.bits import BinaryMatrix, counting_type
from nmode_backends.kernels.jit import compiled
from nmode_backends.numpy_backend import BACKEND as NUMPY

# The rows whose sums stay in the fastest cache.
_ROWS = 512
_BITS = 1 << np.arange(8, dtype=np.uint8)[:, None]
_LOWEST_BITS = np.uint64(0x0101010101010101)


class PackedMatrix(BinaryMatrix):
    """The cells as words, of which column i holds row i.

    If a row has n bytes, its cell j is bit j // n of byte j % n. In that order, cells are packed
    and counted along the direction of memory, however short the array's last axis is.
    """

    def _stored(self, x: Array, row_axes: int) -> Array:
        cells = self.backend.to_numpy(x).reshape(*x.shape[:row_axes], self.width)
        return _packed(cells).reshape(-1, self.height)

    def rows(self, index: np.ndarray) -> Array:
        octets = np.ascontiguousarray(self._cells[:, index].T).view(np.uint8)
        bits = (octets[:, None, :] & _BITS).reshape(len(index), -1)
        return self.backend.from_numpy(bits[:, : self.width] > 0, self.device)

    def row_overlaps(self, patterns: Array) -> Array:
        counts = np.empty((len(patterns), self.height), counting_type(NUMPY, None, self.width))
        _row_overlaps(self._cells, _packed(self.backend.to_numpy(patterns)), counts)
        return self.backend.from_numpy(counts, self.device)

    def column_overlaps(self, patterns: Array) -> Array:
        counts = np.zeros((len(patterns), self.width), counting_type(NUMPY, None, self.height))
        _column_overlaps(self._cells, np.ascontiguousarray(self.backend.to_numpy(patterns)), counts)
        return self.backend.from_numpy(counts, self.device)

    def neighbours(self, index: np.ndarray, least: np.ndarray) -> np.ndarray:
        totals = np.empty((2, *index.shape))
        _neighbours(self._cells, np.ascontiguousarray(index), np.ascontiguousarray(least), totals)
        return totals


def call_each_loop() -> None:
    """Count a tiny matrix in every way."""
    cells, index = np.ones((2, 2), dtype=bool), np.zeros((2, 2), dtype=np.int64)
    matrix = PackedMatrix(NUMPY, cells, 1)
    matrix.row_overlaps(cells)
    matrix.column_overlaps(cells)
    matrix.neighbours(index, index)


def _packed(cells: np.ndarray) -> np.ndarray:
    """The last axis as words, which come first. The cells are read in the order of memory."""
    order = sorted(range(cells.ndim), key=lambda axis: -abs(cells.strides[axis]))
    axis, cells = order.index(cells.ndim - 1), cells.transpose(order)
    before, size, after = cells.shape[:axis], -(-cells.shape[axis] // 64), cells.shape[axis + 1 :]
    cells = np.ascontiguousarray(cells).reshape(math.prod(before), -1)
    cells.flags.writeable = False  # so that Numba sees one type
    words = np.empty((*before, size, *after), np.uint64)
    _pack_middle_axis(cells, words.reshape(len(cells), size, -1))
    return np.ascontiguousarray(words.transpose(axis, *map(order.index, range(len(order) - 1))))


@intrinsic  # type: ignore[untyped-decorator]
def _popcount(typing: Any, word: Any) -> Any:
    return numba.int64(numba.uint64), lambda context, builder, signature, args: builder.ctpop(*args)


@compiled
def _pack_middle_axis(cells: Any, words: Any) -> None:
    octets = np.empty((words.shape[1], 8, words.shape[2]), np.uint8)
    flat = octets.reshape(-1)
    for i in range(len(cells)):
        flat[:] = 0
        for bit in range(8):
            source = cells[i, bit * len(flat) : (bit + 1) * len(flat)]
            for n in range(len(source)):
                flat[n] |= np.uint8(source[n] << bit)
        for w in range(words.shape[1]):
            for n in range(words.shape[2]):
                word = np.uint64(0)
                for byte in range(8):
                    word |= np.uint64(octets[w, byte, n]) << np.uint64(8 * byte)
                words[i, w, n] = word


@compiled
def _overlaps(words: Any, start: int, pattern: Any, sums: Any) -> None:
    """Set `sums` to the ones that the rows from `start` on share with `pattern`."""
    first, whole = np.uint64(start), len(words) // 4 * 4  # unsigned indices need no sign test
    for i in range(len(sums)):
        sums[i] = 0
    for w in range(0, whole, 4):
        a, b, c, d = pattern[w], pattern[w + 1], pattern[w + 2], pattern[w + 3]
        for i in range(np.uint64(len(sums) if a | b | c | d else 0)):
            sums[i] += (
                _popcount(words[w, first + i] & a)
                + _popcount(words[w + 1, first + i] & b)
                + _popcount(words[w + 2, first + i] & c)
                + _popcount(words[w + 3, first + i] & d)
            )
    for w in range(whole, len(words)):
        a = pattern[w]
        for i in range(np.uint64(len(sums))):
            sums[i] += _popcount(words[w, first + i] & a)


@compiled
def _row_overlaps(words: Any, patterns: Any, counts: Any) -> None:
    for start in range(0, words.shape[1], _ROWS):
        sums = np.empty(min(_ROWS, words.shape[1] - start), np.int64)
        for r in range(len(counts)):
            _overlaps(words, start, patterns[:, r], sums)
            target = counts[r, start:]
            for i in range(len(sums)):
                target[i] = sums[i]


@compiled
def _column_overlaps(words: Any, patterns: Any, counts: Any) -> None:
    """Each byte of `lanes` counts one column, for up to 255 rows at a time."""
    taken, lanes = np.empty(255, np.uint64), np.empty((8, len(words)), np.uint64)
    columns = lanes.reshape(-1).view(np.uint8)
    for r in range(len(counts)):
        (rows,) = np.nonzero(patterns[r])
        for start in range(0, len(rows), 255):
            some = rows[start : start + 255]
            for w in range(len(words)):
                for i in range(len(some)):
                    taken[i] = words[w, some[i]]
                for bit in range(8):
                    total = np.uint64(0)
                    for i in range(len(some)):
                        total += taken[i] >> np.uint64(bit) & _LOWEST_BITS
                    lanes[bit, w] = total
            for j in range(counts.shape[1]):
                counts[r, j] += columns[j]


@compiled
def _neighbours(words: Any, index: Any, least: Any, totals: Any) -> None:
    size = index.shape[1]
    taken, sums = np.empty((len(words), size), np.uint64), np.empty(size, np.int64)
    for group in range(len(index)):
        for w in range(len(words)):
            for i in range(size):
                taken[w, i] = words[w, index[group, i]]
        for j in range(size):
            _overlaps(taken, 0, taken[:, j], sums)
            shared, count, bar = 0, 0, least[group, j]
            for i in range(size):
                shared += sums[i] * (sums[i] >= bar)
                count += sums[i] >= bar
            totals[0, group, j], totals[1, group, j] = shared, count
