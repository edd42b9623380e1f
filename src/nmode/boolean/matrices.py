"""Fits of binary matrices with guaranteed ratios: rank one, and hypercube segmentation.

Both approximation schemes follow Alon and Sudakov (1999). The best centroid of a set of rows is
their column majority. That of m of them, drawn at random, loses at most a share 0.34 / sqrt(m) of
its similarity in expectation, for odd m. So good centroids are among the majorities of few rows.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from nmode import checks
from nmode.boolean.centroids import Centroids, Objective, SliceFits, joined
from nmode.boolean.clustering import as_model, cluster, drawn
from nmode.boolean.data import Cells, checked_data
from nmode.boolean.intake import held_as_slices
from nmode.boolean.refinement import alternated
from nmode.models.boolean import BooleanClustering
from nmode.models.labels import Labels
from nmode.progress import Progress
from nmode_backends import Array

# A step takes about a nanosecond.
MAX_STEPS = 10**11
# Holding one number of the candidates' table counts as this many steps, which bounds the memory.
_STEPS_TO_HOLD = 2000
_CHUNK_ENTRIES = 2**19


def boolean_rank_one(
    matrix: Any, *, eps: float | None = None, seed: checks.Seed | None = 0
) -> tuple[Array, Array]:
    """Return Boolean vectors a and b whose outer product agrees with `matrix` in many cells.

    By default each row is tried as b, with a[i] True where row i is closer to b than to zero.
    The best agrees in at least 2 (sqrt(2) - 1) = 0.828 times as many cells as the optimum.

    Args:
        matrix: Booleans, or zeros and ones; dense or sparse.
        eps: Selects the approximation scheme, which reaches 1 - eps of the optimum and is never
            worse than the default. Its time is exponential in 1 / eps^2; a search that would
            take more than minutes is refused.
        seed: Draws the scheme's sample, and its ratio then holds in expectation. With None all
            samples are tried, and it always holds.

    Example:
        >>> import nmode
        >>> a, b = nmode.boolean_rank_one([[1, 1, 0], [1, 1, 0], [0, 0, 1]])
        >>> a, b
        (array([ True,  True, False]), array([ True,  True, False]))
    """
    x, _, eps, rng = _checked(matrix, "matrix", eps, seed)
    with held_as_slices(_as_one_slice(x), 0) as data:
        fit = data.objective.scored(data.objective.rank_one_fits(np.array([0])))
        _, a, b = data.model_factors(fit.members, fit.factors)
    if eps is not None and voters(eps) > 1:
        shorter = int(x.shape[1] < x.shape[0])  # the guarantee holds for the transpose too
        with held_as_slices(x, shorter, merge_slices=False) as data:
            candidates = map(Centroids.best_block, _majorities(data.objective, 1, eps, rng))
            best = max(candidates, key=lambda block: block.gains.clip(min=0).sum())
            if best.gains.clip(min=0).sum() > fit.total:
                a, b = data.model_factors(best.gains > 0, best.factors)
    return a[:, 0], b[:, 0]


def _as_one_slice(x: Cells) -> Cells:
    ones = [0 * x.ones[0], *x.ones] if isinstance(x.ones, list) else x.ones[None, ...]
    return x._replace(shape=(1, *x.shape), ones=ones)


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
    x, labels, eps, rng = _checked(rows, "rows", eps, seed)
    k = checks.integer(k, "k", 1)
    intake = held_as_slices(x, 0, merge_slices=eps is None)  # in the scheme, empty rows vote too
    with Progress("hypercube", None, progress) as bar, intake as data:
        draws = drawn(data, k, 20, rng or checks.generator(0))
        best = cluster(SliceFits(data.objective, bar), draws, refine=True)
        if eps is not None:
            pool = joined(*_majorities(data.objective, k, eps, rng, _STEPS_TO_HOLD))
            scheme = alternated(data.objective, _best_of_all_choices(pool, k, eps), k)
            best = max(best, scheme.in_order_of_use(), key=lambda fit: fit.total)
        return as_model(data, labels, best)


def _best_of_all_choices(pool: Centroids, k: int, eps: float) -> Centroids:
    """The best k of the pool."""
    pool = pool.take(np.unique(pool.gains, axis=0, return_index=True)[1])
    count, rows = pool.gains.shape
    if count <= k:
        return pool.take(np.arange(k) % count)
    _refuse_above_limit(math.comb(count, k) * rows + math.comb(count, k - 1) * 10**4, eps)

    def completed(others: tuple[int, ...]) -> tuple[float, tuple[int, ...]]:
        first = max(others, default=-1) + 1
        served = pool.gains[list(others)].max(axis=0, initial=-np.inf)
        totals = np.maximum(pool.gains[first:], served).sum(axis=1)
        return totals.max(), (*others, first + int(totals.argmax()))

    _, chosen = max(map(completed, itertools.combinations(range(count - 1), k - 1)))
    return pool.take(np.array(chosen))


def _majorities(
    objective: Objective, k: int, eps: float, rng: np.random.Generator | None, holding: int = 10
) -> Iterator[Centroids]:
    """The majorities of all small sets of rows or, if they are fewer, of all subsets of a sample.

    They come some at a time. `holding` is the steps that each of their numbers costs the caller.
    """
    slices, count = objective.slices, objective.slices.shape[0]
    rows, most = list(range(count)), min(voters(eps), count)
    if rng is not None:
        size = min(sample_size(eps, k), count)
        sample = sorted(rng.choice(count, size, replace=False).tolist())
        rows, most = (sample, size) if _sets(size, size) < _sets(count, most) else (rows, most)
    steps_each = 500 + holding * sum(slices.shape) + slices.pass_cost // 32
    _refuse_above_limit(_sets(len(rows), most) * steps_each, eps)
    for size in range(1, most + 1):
        sets = itertools.combinations(rows, size)
        while some := list(itertools.islice(sets, _CHUNK_ENTRIES // sum(slices.shape) + 16)):
            members = np.zeros((len(some), count), dtype=bool)
            np.put_along_axis(members, np.array(some), True, axis=1)
            yield objective.scored([objective.best_response([slices.beside(members)], 1)])


def _sets(rows: int, most: int) -> int:
    """The number of sets of up to `most` rows, or a number past any limit."""
    return sum(math.comb(rows, n) for n in range(1, min(most, 64) + 1))


def voters(eps: float) -> int:
    """How many rows of a cluster must vote to lose at most `eps`: an odd number."""
    return 1 if eps >= 3 - 2 * math.sqrt(2) else max(math.ceil((0.34 / eps) ** 2) | 1, 3)


def sample_size(eps: float, k: int) -> int:
    """How many rows to draw so that the voters of k clusters lose at most `eps` in expectation."""
    return math.ceil(k * (1 + 1 / (6 * eps**2)))


def _checked(
    x: Any, name: str, eps: Any, seed: checks.Seed | None
) -> tuple[Cells, Labels, float | None, np.random.Generator | None]:
    x, labels = checked_data(x, name)
    if x.ndim != 2:
        raise ValueError(f"{name} must have 2 modes, got shape {tuple(x.shape)}; see saboteur")
    if x.missing:
        raise ValueError(
            f"{name} has {x.missing} missing (NaN) entries, with which no ratio holds; "
            "saboteur and boolean_cp take matrices with holes"
        )
    if eps is not None and not 0 < checks.non_negative(eps, "eps") < 1:
        raise ValueError(f"eps must be between 0 and 1, got {eps}")
    eps = None if eps is None else max(float(eps), 1e-100)  # whose square is still a float
    return x, labels, eps, None if seed is None else checks.generator(seed)


def _refuse_above_limit(steps: int, eps: float) -> None:
    """Refuse a search that would not end within minutes."""
    if steps > MAX_STEPS:
        raise ValueError(
            f"eps={eps:g} needs a search of 1e+{math.log10(steps):.0f} steps or more, above the "
            f"limit of {MAX_STEPS:.0e}; raise eps, or leave it out"
        )
