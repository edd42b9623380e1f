"""A binary matrix in the host's memory as 64-bit words, counted by compiled popcount loops.

Word w of all rows is contiguous, so each loop runs down the rows in vector registers.
"""

import math
from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic

from nmode_backends.base import Array, Backend
from nmode_backends.bits import BinaryMatrix, counting_type
from nmode_backends.jit import compiled

# The rows whose sums stay in the fastest cache.
_ROWS = 512
_LOWEST_BITS = np.uint64(0x0101010101010101)


class PackedMatrix(BinaryMatrix):
    """Column j of row i is bit j % 64 of words[j // 64, i]."""

    def __init__(self, backend: Backend, x: Array, row_axes: int) -> None:
        super().__init__(backend, x, row_axes)
        cells = backend.to_numpy(x).reshape(*x.shape[:row_axes], self.width)
        self._words = _packed(cells).reshape(-1, self.height)

    def rows(self, index: Array) -> Array:
        words = np.ascontiguousarray(self._words[:, self.backend.to_numpy(index)].T, "<u8")
        bits = np.unpackbits(words.view(np.uint8), axis=1, count=self.width, bitorder="little")
        return self.backend.from_numpy(bits.view(bool), self.device)

    def row_overlaps(self, patterns: Array) -> Array:
        bits = self.backend.xp.finfo(counting_type(self.backend, self.device, self.width)).bits
        counts = np.empty((patterns.shape[0], self.height), f"float{bits}")
        _row_overlaps(self._words, _packed(self.backend.to_numpy(patterns)), counts)
        return self.backend.from_numpy(counts, self.device)

    def column_overlaps(self, patterns: Array) -> Array:
        counts = np.zeros((patterns.shape[0], 64 * len(self._words)))
        _column_overlaps(self._words, self._plain(patterns), counts)
        return self.backend.from_numpy(counts[:, : self.width], self.device)

    def neighbours(self, index: Array, least: Array) -> Array:
        totals = np.empty((2, *index.shape))
        _neighbours(self._words, self._plain(index), self._plain(least), totals)
        return self.backend.from_numpy(totals, self.device)

    def _plain(self, x: Array) -> np.ndarray:
        return np.ascontiguousarray(self.backend.to_numpy(x))


def _packed(cells: np.ndarray) -> np.ndarray:
    """The last axis as words, which come first. The cells are read in the order of memory."""
    order = sorted(range(cells.ndim), key=lambda axis: -abs(cells.strides[axis]))
    axis, cells = order.index(cells.ndim - 1), cells.transpose(order)
    before, after = cells.shape[:axis], cells.shape[axis + 1 :]
    cells = np.ascontiguousarray(cells).reshape(math.prod(before), -1, math.prod(after))
    words = np.zeros((len(cells), -(-cells.shape[1] // 64), cells.shape[2]), "<u8")
    if cells.shape[2] == 1:
        octets = np.packbits(cells[..., 0], axis=1, bitorder="little")
        words[..., 0].view(np.uint8)[:, : octets.shape[1]] = octets
    else:
        cells.flags.writeable = False  # so that Numba sees one type
        _pack_middle_axis(cells, words)
    words = words.reshape(*before, -1, *after).transpose(np.argsort(order))
    return np.ascontiguousarray(np.moveaxis(words, -1, 0), np.uint64)


@intrinsic  # type: ignore[untyped-decorator]
def _popcount(typing: Any, word: Any) -> Any:
    return numba.int64(numba.uint64), lambda context, builder, signature, args: builder.ctpop(*args)


@compiled
def _pack_middle_axis(cells: Any, words: Any) -> None:
    whole = cells.shape[1] // 8 * 8
    for i in range(cells.shape[0]):
        for j in range(0, whole, 8):
            source, target = cells[i, j : j + 8], words[i, j // 64]
            for n in range(len(target)):
                octet = np.uint8(0)
                for bit in range(8):
                    octet = np.uint8(octet | source[bit, n] << bit)
                target[n] |= np.uint64(octet) << np.uint64(j % 64)
        for j in range(whole, cells.shape[1]):
            for n in range(cells.shape[2]):
                words[i, j // 64, n] |= np.uint64(cells[i, j, n]) << np.uint64(j % 64)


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
    taken = np.empty(255, np.uint64)
    for r in range(len(counts)):
        (rows,) = np.nonzero(patterns[r])
        for start in range(0, len(rows), 255):
            some = rows[start : start + 255]
            for w in range(len(words)):
                for i in range(len(some)):
                    taken[i] = words[w, some[i]]
                for bit in range(8):
                    lanes = np.uint64(0)
                    for i in range(len(some)):
                        lanes += taken[i] >> np.uint64(bit) & _LOWEST_BITS
                    for byte in range(8):
                        counts[r, 64 * w + 8 * byte + bit] += np.uint8(lanes >> np.uint64(8 * byte))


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
