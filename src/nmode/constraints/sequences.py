"""Weighted least-squares fits of one column that take linear time only entry after entry.

So they run on the host, on lists.
"""

import math
from collections.abc import Callable

import numpy as np

from nmode_backends import Array, backend_of

Numbers = list[float]

# A value whose weight is below this share of another's does not move it.
NEGLIGIBLE = 1e-13


def each_column(fit: Callable[[Numbers, Numbers], Numbers], factor: Array, weights: Array) -> Array:
    """Apply `fit` to the values and the weights of each column."""
    backend, size = backend_of(factor), factor.shape[-2]
    both = backend.to_numpy(backend.xp.stack([factor, factor * 0 + weights]))
    both = np.nan_to_num(np.swapaxes(both, -1, -2)) if not np.isfinite(both).all() else both.mT
    values, shares = both.reshape(2, -1, size).tolist()
    fitted = np.array(list(map(fit, values, shares))).reshape(both.shape[1:])
    return backend.from_numpy(fitted, factor.device, factor.dtype).mT


def rising(values: Numbers, weights: Numbers) -> Numbers:
    """The nearest sequence that never falls."""
    return _levels(_pools(values, weights, -math.inf)[0], len(values))


def unimodal(values: Numbers, weights: Numbers, floor: float) -> Numbers:
    """The sequence that rises and then falls, and is nearest once it is clipped at `floor`."""
    left, left_errors = _pools(values, weights, floor)
    right, right_errors = _pools(values[::-1], weights[::-1], floor)
    cut = int(np.add(left_errors, right_errors[::-1]).argmin())
    return _levels(left, cut) + _levels(right, len(values) - cut)[::-1]


_Pool = tuple[float, float, float, int]  # its mean, weight, squared error and first position


def _pools(values: Numbers, weights: Numbers, floor: float) -> tuple[list[_Pool], Numbers]:
    """Pool adjacent violators. For every prefix, give its last pool and its error (Stout, 2008)."""
    pools: list[_Pool] = []
    errors = [0.0]
    for start, (mean, weight) in enumerate(zip(values, weights, strict=True)):
        error = 0.0
        while start and pools[start - 1][0] > mean:
            other, other_weight, other_error, start = pools[start - 1]
            if other_weight > weight:
                mean, other, weight, other_weight = other, mean, other_weight, weight
            weight, gap = weight + other_weight, other - mean
            share = other_weight / weight if other_weight > NEGLIGIBLE * weight else 0.0
            error += other_error + other_weight * (1 - share) * gap * gap
            mean += share * gap
        pools.append((mean, weight, error, start))
        errors.append(errors[start] + error + (weight * mean * mean if mean < floor else 0.0))
    return pools, errors


def _levels(pools: list[_Pool], stop: int) -> Numbers:
    levels = [0.0] * stop
    while stop:
        mean, _, _, start = pools[stop - 1]
        levels[start:stop], stop = [mean] * (stop - start), start
    return levels


def smoothed(values: Numbers, weights: Numbers) -> Numbers:
    """Solve (W + DᵀD) z = W values, where D takes second differences, by the banded LDLᵀ."""
    bends = np.ones(len(values) - 2 if len(values) > 2 else 0)
    if not len(bends):
        return values
    diagonal = (np.convolve(bends, [1, 4, 1]) + np.maximum(weights, NEGLIGIBLE)).tolist()
    beside, beyond = [*np.convolve(bends, [-2, -2]).tolist(), 0.0], [*bends.tolist(), 0.0, 0.0]
    rows: list[tuple[float, float, float]] = []  # two multipliers, and the solution so far
    pivot_1 = pivot_2 = near_1 = far_1 = far_2 = right_1 = right_2 = 0.0
    for value, weight, d, e, f in zip(values, weights, diagonal, beside, beyond, strict=True):
        pivot = max(d - near_1 * near_1 * pivot_1 - far_2 * far_2 * pivot_2, NEGLIGIBLE)
        right = weight * value - near_1 * right_1 - far_2 * right_2
        near_1, far_1, far_2 = (e - near_1 * far_1 * pivot_1) / pivot, f / pivot, far_1
        pivot_1, pivot_2, right_1, right_2 = pivot, pivot_1, right, right_1
        rows.append((near_1, far_1, right / pivot))
    solution = [0.0, 0.0]
    for near, far, value in reversed(rows):
        solution.append(value - near * solution[-1] - far * solution[-2])
    return solution[:1:-1]
