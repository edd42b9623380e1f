"""Chooses the number of clusters that describes the data in the fewest bits."""

import math
from collections.abc import Callable
from functools import cache

from nmode.boolean.centroids import Centroids
from nmode.boolean.intake import Intake
from nmode_backends.kernels.bits import ones_in_rows


def subset_bits(size: int, chosen: int) -> float:
    """The bits that tell how many of `size` things are chosen, and then which."""
    chosen = min(chosen, size - chosen)
    if chosen * 2**20 < size:  # there the two large log-gammas would cancel
        ordered = chosen * math.log(size - chosen // 2)
    else:
        ordered = math.lgamma(size + 1) - math.lgamma(size - chosen + 1)
    return math.log2(size + 1) + (ordered - math.lgamma(chosen + 1)) / math.log(2)


def description_length(data: Intake, clustering: Centroids) -> float:
    """The bits of the labels, the centroids, the false ones and the missed ones."""
    slices, shape = data.objective.slices, [data.shape[mode] for mode in data.order]
    hits, covered = data.objective.hits_and_cells(clustering)
    counts = slices.xp.stack([ones_in_rows(slices.backend, f) for f in clustering.factors])
    members = slices.backend.to_numpy(counts).tolist()
    return (
        shape[0] * math.log2(len(clustering.gains))
        + sum(subset_bits(n, m) for n, row in zip(shape[1:], members, strict=True) for m in row)
        + subset_bits(covered, covered - hits)
        + subset_bits(math.prod(shape) - covered, int(slices.ones.sum()) - hits)
    )


def shortest(bits: Callable[[int], float], most: int) -> int:
    """The k from 1 to `most` with the fewest bits, if they fall and then rise.

    k doubles until that has failed twice, and then moves from the best in ever smaller steps.
    """
    bits = cache(bits)
    best = k = 1
    while k < min(4 * best, most):
        k = min(2 * k, most)
        best = min(best, k, key=bits)
    step = max(best // 2, 1)
    while step:
        nearby = [k for k in (best, best - step, best + step) if 1 <= k <= most]
        best, before = min(nearby, key=bits), best
        step = step // 2 if best == before else step
    return best
