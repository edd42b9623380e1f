"""SaBoTeur: Boolean tensor clustering by sampling (Metzler and Miettinen, 2015)."""

import copy
from typing import Any, Literal

import numpy as np

from nmode import checks
from nmode.algebra.arrays import moved_to
from nmode.boolean.centroids import Centroids, SliceFits
from nmode.boolean.data import checked_data
from nmode.boolean.description_length import clustering_bits, shortest
from nmode.boolean.intake import BooleanData, held_as_slices
from nmode.boolean.refinement import first_pool, refined
from nmode.boolean.tables import in_cache, totals
from nmode.models.boolean import BooleanClustering, nearest_clusters
from nmode.models.labels import Labels
from nmode.operands.data import read_data
from nmode.progress import Progress
from nmode_backends import Array

_MAX_SAMPLES = 10**5


def saboteur(
    x: Any,
    k: int | Literal["mdl"],
    *,
    mask: Any = None,
    mode: int | str = -1,
    samples: int = 20,
    refine: bool = True,
    weight: float = 1.0,
    seed: checks.Seed = 0,
    progress: bool | None = None,
) -> BooleanClustering:
    """Cluster the slices of a binary tensor, with one rank-one block as each cluster's centroid.

    For three modes, it seeks binary A and B and a cluster c(l) of each slice that minimize
    `weight` * (missed ones) + (false ones), where x[i, j, l] is predicted as
    A[i, c(l)] AND B[j, c(l)]. The result is the same on every backend, dense or sparse.

    Args:
        x: Booleans, or zeros and ones, with two or more modes; dense or sparse. NaN is a hole.
        k: The number of clusters, or "mdl" for the one with the shortest description of x.
        mask: True where x is observed. Holes cost nothing, whatever the model puts there.
        mode: The mode whose slices are clustered, by number or by name.
        samples: How often k slices are drawn, to take their rank-one fits as the centroids.
        refine: Whether to improve on the best sample by local search. False gives the algorithm
            of Metzler and Miettinen, "Clustering Boolean Tensors" (arXiv 1501.00696).
        weight: What a missed one costs, where a false one costs 1. A block is worth covering
            if more than 1 / (1 + weight) of its cells are ones.
        seed: An integer or a `numpy.random.Generator`.
        progress: Whether to show a bar; by default after two seconds in a terminal or notebook.

    Example:
        >>> import numpy as np, nmode
        >>> x = np.zeros((4, 4, 3), dtype=bool)
        >>> x[:2, :2, [0, 2]] = x[2:, 1:, 1] = True
        >>> model = nmode.saboteur(x, 2)
        >>> model.labels, model.info.mismatches
        (array([0, 1, 0]), 0)
    """
    x, labels = checked_data(x, "x", mask)
    mode = checks.mode(mode, x.ndim, names=labels.mode_names)
    if isinstance(k, str) and k != "mdl":
        raise ValueError(f"k must be an integer or 'mdl', got {k!r}")
    if not isinstance(refine, bool | np.bool):
        raise TypeError(f"refine must be True or False, got {refine!r}")
    with Progress("saboteur", None, progress) as bar, held_as_slices(x, mode, weight) as data:
        fits, rng = SliceFits(data.objective, bar), checks.generator(seed)

        def bits(k: int) -> float:
            draws = drawn(data, k, samples, copy.deepcopy(rng))
            return clustering_bits(data, cluster(fits, draws, refine))

        if isinstance(k, str):
            k = shortest(bits, x.shape[mode])
        return as_model(data, labels, cluster(fits, drawn(data, k, samples, rng), refine))


def cluster(fits: SliceFits, draws: np.ndarray, refine: bool) -> Centroids:
    """SaBoTeur. Each row of `draws` is a sample: k slices, drawn at random."""
    # A slice's rank-one fit, `Objective.rank_one_fits`, is the same in every sample: find it once.
    tried = first_pool(fits, draws, refine)
    pool, k, similarities = fits.kept(tried), draws.shape[1], list[float]()
    for samples in in_cache(draws, k * pool.gains.shape[1]):
        # The centroids of a sample are the fits of its slices.
        centroids = fits.of(samples.ravel())
        # Every slice joins the nearest centroid of the sample.
        similarities.extend(totals(centroids.gains, k))
    # The sample that is most similar to the data wins.
    best = fits.of(draws[np.argmax(similarities)])
    return refined(fits, pool, tried, draws, best) if refine else best


def drawn(data: BooleanData, k: Any, samples: Any, rng: np.random.Generator) -> np.ndarray:
    """Check the arguments, and draw k distinct slices for each sample."""
    count = data.shape[data.order[0]]
    k, samples = checks.integer(k, "k", 1), checks.integer(samples, "samples", 1)
    if k > count:
        raise ValueError(f"k must be at most the number of slices, {count}, got {k}")
    if samples > _MAX_SAMPLES:
        raise ValueError(f"samples must be at most the limit of {_MAX_SAMPLES}, got {samples}")
    draws = np.array([rng.choice(count, k, replace=False) for _ in range(samples)])
    return draws if data.places is None else data.places[draws]


def as_model(data: BooleanData, labels: Labels, centroids: Centroids) -> BooleanClustering:
    """The user's model of a clustering."""
    factors = data.model_factors(centroids.members, centroids.factors)
    info = data.info(*data.objective.hits_and_cells(centroids))
    return BooleanClustering(factors, data.order[0], info=info, **labels._asdict())


@nearest_clusters.register
def _predict(model: BooleanClustering, x_new: Any, mask: Any) -> Array:
    new = read_data(x_new, "x_new", mask, like=model, free_axis=model.mode)
    if isinstance(new.values, list | tuple):
        new = new._replace(values=moved_to(new.values, model.backend, model.device))
    x, _ = checked_data(new, "x_new")
    checks.new_slices(x.shape, model.shape, model.mode, "x_new")
    weight = model.info.weight if model.info else 1.0
    with held_as_slices(x, model.mode, weight, drop_indices=False, merge_slices=False) as data:
        slices = data.objective.slices
        factors = [moved_to(model.factors[n], slices.backend, x.device).mT for n in data.order[1:]]
        return slices.beside(data.objective.scored(factors).gains.argmax(axis=0))
