"""Improves a clustering by two local searches, neither of which can make it worse.

One chooses k of a pool of centroids. The other moves them, as k-means does, and adds to the pool.
"""

import numpy as np

from nmode.boolean.centroids import Centroids, Objective, SliceFits, joined
from nmode.boolean.tables import chosen_greedily, memberships, swapped, totals

_MAX_SWEEPS = 50
_MAX_ROUNDS = 10
# Further starts are taken while one pass over the data for all of them costs less than this.
_SPARE_WORK = 2**27
# What a start's exchanges cost for each slice, in the same unit.
_SWAP_COST = 2**13
# The pool starts with the fits of this many of the fullest slices, beside those that were drawn.
_FULLEST = 64
# So many of the starts' results take centroids from each other.
_LEADERS = 5
# Clusters are clear if each centroid is worth this many times what the whole pool could add.
_MARGIN = 3


def first_pool(fits: SliceFits, draws: np.ndarray, refine: bool) -> np.ndarray:
    """The slices to fit at once: those that were drawn and, for a search, the fullest."""
    ones, k = fits.objective.slices.ones, draws.shape[1]
    fullest = np.argsort(-ones, kind="stable")[: max(_FULLEST, 2 * k)].tolist() if refine else []
    wanted = list(dict.fromkeys([*fullest, *draws.ravel().tolist()]))
    return np.sort(wanted[: max(fits.capacity, k)])


def refined(
    fits: SliceFits, pool: Centroids, tried: np.ndarray, draws: np.ndarray, sampled: Centroids
) -> Centroids:
    """A clustering that is at least as good as `sampled`, and as the empty model.

    `pool` holds the fits of the `tried` slices. One start is enough where the clusters are clear.
    Where they are not, `draws` are further starts, and the best results exchange centroids.
    """
    objective, k = fits.objective, draws.shape[1]
    # This choice takes the empty centroid for granted, so the last one may have to give way to it.
    greedy = pool.take(chosen_greedily(pool.gains[:, tried], k, floor=0.0))
    with_empty = joined(greedy, objective.empty()).take(np.array([*range(k - 1), k]))
    best = alternated(objective, max(greedy, with_empty, sampled, key=lambda c: c.total), k)
    untried = np.bincount(tried, minlength=objective.slices.shape[0]) == 0
    rivals = [pool, *_worst_served(fits, best, untried)]
    # Only at weight 1, and for up to three modes, do the fits have a guarantee to judge by.
    if objective.weight != 1 or len(best.factors) > 2 or not _is_clear(best, rivals):
        found, results = _restarted(fits, pool, tried, draws)
        best = _exchanged(fits, joined(best, *results), [*rivals, *found], untried, k)
    return best.in_order_of_use()


def _worst_served(fits: SliceFits, best: Centroids, untried: np.ndarray) -> list[Centroids]:
    """The fits of the `untried` slices that cost most, if any. They then count as tried."""
    costs = (fits.objective.weight * fits.objective.slices.ones - best.gains.max(axis=0)) * untried
    fresh = (-costs).argsort(kind="stable")[: min(len(best.gains), np.count_nonzero(costs > 0))]
    untried[fresh] = False
    return [fits.of(fresh)] if len(fresh) else []


def _is_clear(best: Centroids, rivals: list[Centroids]) -> bool:
    """Whether each centroid is worth far more than all `rivals` together could add.

    That tells nothing if the centroids are much alike, or if the rivals are poor fits.
    """
    members, served = best.members, best.gains.max(axis=0)
    worth = members @ (served - np.where(members, 0, best.gains).max(axis=0))
    offered = np.max([part.gains.max(axis=0) for part in rivals], axis=0)
    telling = min(worth.sum(), offered.sum()) > served.sum() * 2 / 3
    return bool(telling and worth.min() > _MARGIN * np.maximum(offered - served, 0).sum())


def _restarted(
    fits: SliceFits, pool: Centroids, tried: np.ndarray, draws: np.ndarray
) -> tuple[list[Centroids], list[Centroids]]:
    """More centroids for the pool, and the results of more starts, as far as they cost little."""
    objective, k, count = fits.objective, draws.shape[1], pool.gains.shape[1]
    spare = min(_SPARE_WORK // (objective.slices.pass_cost + _SWAP_COST * count), fits.batch)
    found = [objective.empty()]
    if spare < k:
        return found, []
    if spare >= len(tried):
        own = tried[:, None] == np.arange(count)
        found.insert(0, _moved(objective, _moved(objective, pool, own), own))
    pool = joined(pool, *found)
    greedy = pool.take(swapped(pool.gains, chosen_greedily(pool.gains, k)))
    starts = joined(greedy, fits.of(draws[: spare // k].ravel()))
    return found, [alternated(objective, starts, k)]


def _exchanged(
    fits: SliceFits, results: Centroids, rest: list[Centroids], untried: np.ndarray, k: int
) -> Centroids:
    """Let the best of some clusterings take centroids from the others and from the `rest`."""
    for _ in range(_MAX_ROUNDS):
        fits.progress.update(1)
        leaders = np.unique(-totals(results.gains, k), return_index=True)[1][:_LEADERS]
        choices, pool = leaders[:, None] * k + np.arange(k), joined(results, *rest)
        rivals = np.array([swapped(pool.gains, choice) for choice in choices])
        best, rivals = pool.take(choices[0]), rivals[(rivals != choices).any(axis=1)]
        if not len(rivals):
            break
        results = joined(best, alternated(fits.objective, pool.take(rivals.ravel()), k))
        best = results.take(totals(results.gains, k).argmax() * k + np.arange(k))
        rest = [pool, *_worst_served(fits, best, untried)]
    return best


def alternated(objective: Objective, centroids: Centroids, k: int) -> Centroids:
    """Fit each factor to its cluster's slices and reassign them, until nothing improves.

    `centroids` may hold several clusterings, of k each, which then share the passes over the data.
    """
    members, total = memberships(centroids.gains, k), totals(centroids.gains, k).sum()
    for _ in range(_MAX_SWEEPS):
        before, old_members, old_total = centroids, members, total
        centroids = _moved(objective, centroids, members)
        members, total = memberships(centroids.gains, k), totals(centroids.gains, k).sum()
        # The last factor was fitted first, so it is still the best if nothing else has changed.
        pairs = zip(before.factors[:-1], centroids.factors[:-1], strict=True)
        same = (objective.slices.xp.all(a == b) for a, b in pairs)
        if total <= old_total or (np.array_equal(members, old_members) and all(same)):
            break
    return centroids


def _moved(objective: Objective, centroids: Centroids, members: np.ndarray) -> Centroids:
    """Replace each factor in turn by the best one for the centroid's `members`."""
    factors = [objective.slices.beside(members), *centroids.factors]
    return objective.scored(objective.swept(factors, range(len(factors) - 1, 0, -1))[1:])
