"""The published SaBoTeur on bit-packed rows with hardware popcount, compiled and parallel."""

import numba
import numpy as np
from numba.extending import intrinsic


@intrinsic
def _popcount(context, word):
    def generate(context, builder, signature, arguments):
        return builder.ctpop(arguments[0])

    return numba.int64(numba.uint64), generate


@numba.njit(parallel=True, cache=True)
def pack(x):
    """x[i, j, l] as bit j % 64 of bits[l, i, j // 64]."""
    rows, columns, slices = x.shape
    bits = np.zeros((slices, rows, (columns + 63) // 64), np.uint64)
    for i in numba.prange(rows):
        words = np.zeros((bits.shape[2], slices), np.uint64)
        for j in range(columns):
            for s in range(slices):
                words[j // 64, s] |= np.uint64(x[i, j, s]) << np.uint64(j % 64)
        bits[:, i, :] = words.T
    return bits


@numba.njit(inline="always")
def _distance(bits, s, i, b):
    total = 0
    for word in range(bits.shape[2]):
        total += _popcount(bits[s, i, word] ^ b[word])
    return total


@numba.njit(parallel=True, cache=True)
def _row_sizes(bits):
    sizes, zero = np.empty(bits.shape[:2], np.int64), np.zeros(bits.shape[2], np.uint64)
    for s in numba.prange(bits.shape[0]):
        for i in range(bits.shape[1]):
            sizes[s, i] = _distance(bits, s, i, zero)
    return sizes


@numba.njit(parallel=True, cache=True)
def _rank_one(bits, sizes, s):
    rows = bits.shape[1]
    costs = np.empty(rows, np.int64)
    for j in numba.prange(rows):
        b, cost = bits[s, j], 0
        for i in range(rows):
            cost += min(sizes[s, i], _distance(bits, s, i, b))
        costs[j] = cost
    b = bits[s, costs.argmin()]
    a = np.empty(rows, np.bool_)
    for i in range(rows):
        a[i] = _distance(bits, s, i, b) < sizes[s, i]
    return a, b


@numba.njit(parallel=True, cache=True)
def _distances(bits, sizes, a, b):
    costs = np.empty(bits.shape[0], np.int64)
    for s in numba.prange(bits.shape[0]):
        cost = 0
        for i in range(bits.shape[1]):
            cost += _distance(bits, s, i, b) if a[i] else sizes[s, i]
        costs[s] = cost
    return costs


def rank_one(matrix):
    """The best row as b, and the rows that are closer to it than to zero."""
    bits = pack(matrix[:, :, None])
    a, b = _rank_one(bits, _row_sizes(bits), 0)
    return a, np.unpackbits(b.view(np.uint8), count=matrix.shape[1], bitorder="little") > 0


def saboteur(x, k, samples=20, seed=0, remember=False):
    """The mismatches of the best sample. With `remember`, a slice drawn again is not refitted."""
    bits, rng = pack(x), np.random.default_rng(seed)
    sizes, known, best = _row_sizes(bits), {}, np.inf
    for _ in range(samples):
        drawn = rng.choice(len(bits), k, replace=False).tolist()
        for s in drawn:
            if not remember or s not in known:
                known[s] = _distances(bits, sizes, *_rank_one(bits, sizes, s))
        best = min(best, np.min([known[s] for s in drawn], axis=0).sum())
    return int(best)
