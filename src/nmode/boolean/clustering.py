"""SaBoTeur: Boolean tensor clustering by sampling (Metzler and Miettinen, 2015)."""

import copy
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from nmode import checks
from nmode.algebra.arrays import moved_to
from nmode.boolean.centroids import Centroids, Objective, SliceFits
from nmode.boolean.description_length import description_length, shortest
from nmode.boolean.intake import Intake, checked_data, checked_weight, take_in
from nmode.boolean.refinement import first_pool, refined
from nmode.models.boolean import BooleanClustering, nearest_clusters
from nmode.progress import Progress
from nmode_backends import Array

_MAX_SAMPLES = 10**5


def saboteur(
    x: Any,
    k: int | Literal["mdl"],
    *,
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
        x: Booleans, or zeros and ones, with two or more modes; dense or sparse.
        k: The number of clusters, or "mdl" for the one with the shortest description of x.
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
    x, labels = checked_data(x, "x")
    with Progress("saboteur", None, progress) as bar, take_in(x, labels, mode, "x") as data:
        fits = SliceFits(Objective(data.slices, checked_weight(weight)), bar)
        rng = checks.generator(seed)
        if isinstance(k, str) and k == "mdl":
            k = _described_best(data, fits, samples, refine, rng)
        return as_model(data, fits.objective, cluster(fits, k, samples, refine, rng))


def sample(fits: SliceFits, draws: np.ndarray) -> Centroids:
    """The published algorithm. Each row of `draws` holds k slices, drawn at random."""

    def clusterings() -> Iterator[Centroids]:
        for drawn in draws:
            # The centroids are the rank-one fits of the drawn slices: `Objective.rank_one_fits`.
            yield fits.of(drawn)
            fits.progress.update(1)

    # Each slice joins its nearest centroid, and the sample most similar to the data wins.
    return max(clusterings(), key=lambda centroids: centroids.gains.max(axis=0).sum())


def cluster(
    fits: SliceFits, k: Any, samples: Any, refine: Any, rng: np.random.Generator
) -> Centroids:
    """Check the arguments that shape a clustering, and return its centroids."""
    count = fits.objective.slices.shape[0]
    if isinstance(k, str):
        raise ValueError(f"k must be an integer or 'mdl', got {k!r}")
    k, samples = checks.integer(k, "k", 1), checks.integer(samples, "samples", 1)
    if k > count:
        raise ValueError(f"k must be at most the number of slices, {count}, got {k}")
    if not isinstance(refine, bool | np.bool):
        raise TypeError(f"refine must be True or False, got {refine!r}")
    if samples > _MAX_SAMPLES:
        raise ValueError(f"samples must be at most the limit of {_MAX_SAMPLES}, got {samples}")
    draws = np.stack([rng.choice(count, k, replace=False) for _ in range(samples)])
    tried = first_pool(fits, draws) if refine else np.unique(draws)[: max(fits.capacity, 1)]
    pool = fits.of(tried)
    best = sample(fits, draws)
    return refined(fits, pool, tried, draws, best) if refine else best


def _described_best(
    data: Intake, fits: SliceFits, samples: int, refine: bool, rng: np.random.Generator
) -> int:
    shape = [data.shape[mode] for mode in data.order]

    def bits(k: int) -> float:
        centroids = cluster(fits, k, samples, refine, copy.deepcopy(rng))
        return description_length(fits.objective, centroids, shape)

    return shortest(bits, shape[0])


def as_model(data: Intake, objective: Objective, centroids: Centroids) -> BooleanClustering:
    """The user's model of a clustering."""
    return BooleanClustering(
        data.model_factors([data.slices.beside(centroids.members), *centroids.factors]),
        data.order[0],
        info=data.info(*objective.hits_and_cells(centroids), objective.weight),
        **data.labels._asdict(),
    )


@nearest_clusters.register
def _predict(model: BooleanClustering, x_new: Any) -> Array:
    if isinstance(x_new, list | tuple):
        x_new = moved_to(x_new, model.backend, model.device)
    x, labels = checked_data(x_new, "x_new")
    wanted = ["any" if mode == model.mode else size for mode, size in enumerate(model.shape)]
    if x.ndim != model.ndim or any(
        w not in ("any", n) for w, n in zip(wanted, x.shape, strict=True)
    ):
        shape = ", ".join(map(str, wanted))
        raise ValueError(f"x_new must have shape ({shape}), got {tuple(x.shape)}")
    with take_in(x, labels, model.mode, "x_new", compact=False) as data:
        slices = data.slices
        factors = [
            moved_to(model.factors[n], slices.backend, slices.device) for n in data.order[1:]
        ]
        objective = Objective(slices, model.info.weight if model.info else 1.0)
        return slices.beside(objective.scored([factor.mT for factor in factors]).labels)
