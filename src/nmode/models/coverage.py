"""Sums over the cells that overlapping Boolean components cover, without visiting the cells.

Cells that lie in the same components form a region, and sparse or few components have few regions.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nmode.algebra.arrays import block_entries, blocks
from nmode.algebra.cells import cell_keys, group_numbers
from nmode_backends import Array, Backend

# Counting a union of blocks is hard in general. This many pairs take minutes.
MAX_REGION_PAIRS = 10**9
_KEY_BITS = 62


class Regions(NamedTuple):
    """For each region the components that it lies in, (n, R), and its cells' weights, (n, ...)."""

    patterns: Array
    weights: Array

    def taken(self, xp: Any, index: Array) -> "Regions":
        """The regions at these positions."""
        return Regions(*(xp.take(field, index, axis=0) for field in self))


def regions(backend: Backend, factors: Sequence[Array], weights: Sequence[Array] = ()) -> Regions:
    """The regions of some modes. A cell's weight is the product of its indices' `weights`, or 1."""
    wide = backend.widest_float(factors[0].device)
    weights = weights or [backend.xp.ones_like(factor[:, 0], dtype=wide) for factor in factors]
    each = [_merged(backend, Regions(*pair)) for pair in zip(factors, weights, strict=True)]
    result, *others = sorted(each, key=lambda part: part.patterns.shape[0])
    for other in others:
        result = _intersected(backend, result, other)
    return result


def covered_weights(backend: Backend, factor: Array, others: Regions) -> Array:
    """For each row of `factor`, the weight of the regions that share a component with it."""
    xp, count = backend.xp, others.patterns.shape[0]
    patterns = xp.astype(others.patterns, xp.float32).mT
    sums = []
    for (cut,) in blocks(factor.shape[:1], 4 * block_entries(backend, factor) // (count + 1) + 1):
        shared = xp.matmul(xp.astype(factor[cut, :], xp.float32), patterns) > 0
        sums.append(xp.matmul(xp.astype(shared, others.weights.dtype), others.weights))
    return xp.concat(sums)


def _intersected(backend: Backend, left: Regions, right: Regions) -> Regions:
    xp, sizes = backend.xp, (left.patterns.shape[0], right.patterns.shape[0])
    if sizes[0] * sizes[1] > MAX_REGION_PAIRS:
        raise ValueError(
            f"the components overlap in {sizes[0]} x {sizes[1]} ways, above the limit of "
            f"{MAX_REGION_PAIRS:.0e} up to which their cells are counted; use a lower rank"
        )
    patterns, parts = xp.astype(right.patterns, xp.float32).mT, []
    for (cut,) in blocks(sizes[:1], 4 * block_entries(backend, patterns) // (sizes[1] + 1) + 1):
        i, j = xp.nonzero(xp.matmul(xp.astype(left.patterns[cut, :], xp.float32), patterns))
        a, b = left.taken(xp, i + cut.start), right.taken(xp, j)
        parts.append(_merged(backend, Regions(a.patterns & b.patterns, a.weights * b.weights)))
    if len(parts) == 1:
        return parts[0]
    return _merged(backend, Regions(*(xp.concat(field) for field in zip(*parts, strict=True))))


def _merged(backend: Backend, source: Regions) -> Regions:
    """One region for each distinct pattern."""
    if source.patterns.shape[0] < 2:
        return source
    numbers, patterns = pattern_numbers(backend, source.patterns)
    return Regions(patterns, backend.sparse.segment_sum(numbers, source.weights, patterns.shape[0]))


def pattern_numbers(backend: Backend, patterns: Array) -> tuple[Array, Array]:
    """For each row of a Boolean matrix its number among the distinct rows, and those rows."""
    xp, rank = backend.xp, patterns.shape[1]
    bits = backend.from_numpy(1 << np.arange(rank) % _KEY_BITS, patterns.device)
    cuts = [cut for (cut,) in blocks((rank,), _KEY_BITS)]
    words = [xp.sum(xp.astype(patterns[:, c], xp.int64) * bits[c], axis=1) for c in cuts]
    keys, bound = cell_keys(backend, words, [2 ** (cut.stop - cut.start) for cut in cuts])
    keys, order = backend.sparse.sort(keys, bound)
    groups, firsts = group_numbers(backend, keys)
    numbers = backend.sparse.scattered(order, groups, groups.shape)
    return numbers, xp.take(patterns, xp.take(order, firsts), axis=0)
