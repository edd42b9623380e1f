"""The bits that describe the data by a model, and the search for the k with the fewest."""

import math
from collections.abc import Callable, Sequence
from functools import cache

from nmode.boolean.centroids import Centroids
from nmode.boolean.intake import BooleanData
from nmode_backends import Array, backend_of
from nmode_backends.kernels.bits import ones_in_rows


def subset_bits(size: int, chosen: int) -> float:
    """The bits that tell how many of `size` things are chosen, and then which."""
    chosen = min(chosen, size - chosen)
    if chosen * 2**20 < size:  # there the two large log-gammas would cancel
        ordered = chosen * math.log(size - chosen // 2)
    else:
        ordered = math.lgamma(size + 1) - math.lgamma(size - chosen + 1)
    return math.log2(size + 1) + (ordered - math.lgamma(chosen + 1)) / math.log(2)


def factor_bits(data: BooleanData, factors: Sequence[Array]) -> float:
    """The bits of rank-first factors of the last modes, in which each component is a subset."""
    sizes = [data.shape[mode] for mode in data.order[-len(factors) :]]
    backend = backend_of(factors[0])
    counts = (backend.to_numpy(ones_in_rows(backend, factor)).tolist() for factor in factors)
    return sum(subset_bits(n, m) for n, row in zip(sizes, counts, strict=True) for m in row)


def error_bits(data: BooleanData, hits: int, covered: int) -> float:
    """The bits of the false ones among the covered cells, and of the missed ones among the rest."""
    missed = int(data.objective.slices.ones.sum()) - hits
    return subset_bits(covered, covered - hits) + subset_bits(data.observed - covered, missed)


def clustering_bits(data: BooleanData, clustering: Centroids) -> float:
    """The bits of the labels, the centroids, the false ones and the missed ones."""
    labels = data.shape[data.order[0]] * math.log2(len(clustering.gains))
    errors = error_bits(data, *data.objective.hits_and_cells(clustering))
    return labels + factor_bits(data, clustering.factors) + errors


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
