"""Hypercube segmentation (Kleinberg, Papadimitriou and Raghavan, 2004): clustering binary rows."""

import itertools
import math
from typing import Any

import numpy as np

from nmode import checks
from nmode.boolean.centroids import Centroids, Objective, SliceFits, joined
from nmode.boolean.clustering import as_model, cluster, drawn
from nmode.boolean.intake import checked_matrix, take_in
from nmode.boolean.majorities import checked_eps, planned, refuse_above_limit
from nmode.boolean.refinement import alternated
from nmode.models.boolean import BooleanClustering
from nmode.progress import Progress

# Holding one number of the candidates' table counts as this many steps, which bounds the memory.
_STEPS_TO_HOLD = 2000


def hypercube_segmentation(
    rows: Any,
    k: int,
    *,
    eps: float | None = None,
    seed: checks.Seed | None = 0,
    progress: bool | None = None,
) -> BooleanClustering:
    """Find k binary centroids, so that the rows agree with their nearest ones in many cells.

    This is `saboteur` for a matrix: any binary vector may be a centroid.

    Args:
        rows: A matrix of Booleans, or of zeros and ones; dense or sparse.
        k: The number of clusters.
        eps: Selects the approximation scheme, which reaches 1 - eps of the best similarity and is
            never worse than the default, a local search. Its time is exponential in k and in
            1 / eps^2; a search that would take more than minutes is refused.
        seed: Draws the samples. The scheme's ratio then holds in expectation; with None, always.
        progress: Whether to show a bar; by default after two seconds in a terminal or notebook.

    Returns:
        A model whose `labels` are the rows' clusters, with the centroids as `factors[1].T`.

    Example:
        >>> import nmode
        >>> model = nmode.hypercube_segmentation([[1, 1, 0], [0, 0, 1], [1, 1, 0]], 2)
        >>> model.labels, model.factors[1].T.astype(int).tolist()
        (array([0, 1, 0]), [[1, 1, 0], [0, 0, 1]])
    """
    x, labels = checked_matrix(rows, "rows")
    k, eps = checks.integer(k, "k", 1), None if eps is None else checked_eps(eps)
    rng = checks.generator(0 if seed is None else seed)
    with (
        Progress("hypercube", None, progress) as bar,
        take_in(x, "rows", 0, merge_slices=eps is None) as data,  # every row has a vote
    ):
        objective = data.objective
        best = cluster(SliceFits(objective, bar), drawn(data, k, 20, rng), refine=True)
        if eps is not None:
            scheme = _best_majorities(objective, k, eps, None if seed is None else rng)
            best = max(best, alternated(objective, scheme, k), key=lambda fit: fit.total)
            best = best.in_order_of_use()
        return as_model(data, labels, best)


def _best_majorities(
    objective: Objective, k: int, eps: float, seed: checks.Seed | None
) -> Centroids:
    """The best k of the scheme's candidates, by trying all choices."""
    search, shape = planned(objective, k, eps, seed), objective.slices.shape
    refuse_above_limit(search.sets * sum(shape) * _STEPS_TO_HOLD, eps)
    pool = joined(*search.centroids(objective))
    pool = pool.take(np.unique(pool.gains, axis=0, return_index=True)[1])
    count = len(pool.gains)
    if count <= k:
        return pool.take(np.arange(k) % count)
    refuse_above_limit(math.comb(count, k) * shape[0] + math.comb(count, k - 1) * 10**4, eps)

    def completed(others: tuple[int, ...]) -> tuple[float, tuple[int, ...]]:
        first = max(others, default=-1) + 1
        served = pool.gains[list(others)].max(axis=0, initial=-np.inf)
        totals = np.maximum(pool.gains[first:], served).sum(axis=1)
        return totals.max(), (*others, first + int(totals.argmax()))

    _, chosen = max(map(completed, itertools.combinations(range(count - 1), k - 1)))
    return pool.take(np.array(chosen))
