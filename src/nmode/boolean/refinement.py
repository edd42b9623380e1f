"""Improves a clustering by two local searches, neither of which can make it worse.

One chooses k of a pool of centroids, and needs only their table of gains. The other moves the
centroids, as k-means does, and its results join the pool.
"""

import numpy as np

from nmode.boolean.centroids import Centroids, Objective, SliceFits, joined

_MAX_SWEEPS = 50
_MAX_ROUNDS = 10
# Further starts are taken while one pass over the data for all of them costs less than this.
_SPARE_WORK = 2**27
# The pool starts with the fits of this many of the fullest slices, beside those that were drawn.
_FULLEST = 64


def first_pool(fits: SliceFits, draws: np.ndarray) -> np.ndarray:
    """The slices whose fits the search starts from."""
    ones, k = fits.objective.slices.ones, draws.shape[1]
    fullest = np.argsort(-ones, kind="stable")[: max(_FULLEST, 2 * k)]
    wanted = list(dict.fromkeys([*fullest.tolist(), *draws.ravel().tolist()]))
    return np.sort(wanted[: max(fits.capacity, k)])


def refined(fits: SliceFits, tried: np.ndarray, draws: np.ndarray, sampled: Centroids) -> Centroids:
    """A clustering that is at least as good as `sampled`, and as the empty model."""
    objective, k = fits.objective, draws.shape[1]
    pool = joined(fits.of(tried), objective.empty())
    greedy = pool.take(swapped(pool.gains, chosen_greedily(pool.gains, k)))
    best = alternated(objective, max(greedy, sampled, key=lambda start: start.total), k)

    spare = min(_SPARE_WORK // objective.slices.pass_cost, fits.capacity)
    if spare >= len(tried):
        pool = joined(pool, polished(objective, pool, tried))
    if starts := min(spare // k, len(draws)):
        pool = joined(pool, alternated(objective, fits.of(draws[:starts].ravel()), k))
    for _ in range(_MAX_ROUNDS):
        fits.progress.update()
        if len(fresh := _worst_served(objective, best, tried, k)):
            pool, tried = joined(pool, fits.of(fresh)), np.union1d(tried, fresh)
        pool = joined(best, pool)
        rivals = [swapped(pool.gains, np.arange(k))]
        if starts:
            rivals.append(swapped(pool.gains, chosen_greedily(pool.gains, k)))
        rival = max(map(pool.take, rivals), key=lambda start: start.total)
        if rival.total <= best.total:
            break
        best = alternated(objective, rival, k)
    return best


def polished(objective, pool, tried):
    own = objective.slices.beside(tried[:, None] == np.arange(objective.slices.shape[0]))
    factors = [own, *pool.take(np.arange(len(tried))).factors]
    for _ in range(2):
        for mode in range(len(factors) - 1, 0, -1):
            factors[mode] = objective.best_response([*factors[:mode], *factors[mode + 1 :]], mode)
    return objective.scored(factors[1:])


def _worst_served(objective: Objective, best: Centroids, tried: np.ndarray, k: int) -> np.ndarray:
    """Up to k slices that have not been fitted, and cost most."""
    costs = objective.weight * objective.slices.ones - best.gains.max(axis=0)
    costs[tried] = 0
    worst = np.argsort(-costs, kind="stable")[:k]
    return worst[costs[worst] > 0]


def chosen_greedily(gains: np.ndarray, k: int) -> np.ndarray:
    """k rows of a table of gains, each of which adds most to those before it."""
    chosen, served = [], np.full(gains.shape[1], -np.inf)
    for _ in range(k):
        chosen.append(np.maximum(gains, served).sum(axis=1).argmax())
        served = np.maximum(served, gains[chosen[-1]])
    return np.array(chosen)


def swapped(gains: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """Exchange one of the chosen rows for another, the best exchange first, until none helps."""
    total, clusters = gains[chosen].max(axis=0).sum(), np.arange(len(chosen))
    while True:
        members = gains[chosen].argmax(axis=0)[:, None] == clusters
        served = gains[chosen].max(axis=0)
        second = np.where(members.T, -np.inf, gains[chosen]).max(axis=0)
        added = np.maximum(gains, served)
        totals = added.sum(axis=1)[:, None] + (np.maximum(gains, second) - added) @ members
        row, cluster = np.unravel_index(totals.argmax(), totals.shape)
        rival = np.where(clusters == cluster, row, chosen)
        if not (better := gains[rival].max(axis=0).sum()) > total:
            return chosen
        chosen, total = rival, better


def alternated(objective: Objective, centroids: Centroids, k: int) -> Centroids:
    """Fit each factor to its cluster's slices and reassign them, until nothing improves.

    `centroids` may hold several clusterings, of k each, which then share the passes over the data.
    """
    slices, xp = objective.slices, objective.slices.xp
    members, total = _members(centroids, k)
    for _ in range(_MAX_SWEEPS):
        factors = [slices.beside(members), *centroids.factors]
        for mode in range(len(factors) - 1, 0, -1):
            factors[mode] = objective.best_response([*factors[:mode], *factors[mode + 1 :]], mode)
        before, centroids = centroids, objective.scored(factors[1:])
        (old_members, old_total), (members, total) = (members, total), _members(centroids, k)
        # The last factor was fitted first, so it is still the best if nothing else has changed.
        kept = (xp.all(a == b) for a, b in zip(before.factors, factors[1:-1], strict=False))
        if total <= old_total or (np.array_equal(members, old_members) and all(kept)):
            break
    return centroids


def _members(centroids: Centroids, k: int) -> tuple[np.ndarray, float]:
    """The slices of each centroid within its own clustering, and what all clusterings gain."""
    gains = centroids.gains.reshape(-1, k, centroids.gains.shape[1])
    members = gains.argmax(axis=1)[:, None, :] == np.arange(k)[:, None]
    return members.reshape(centroids.gains.shape), float(gains.max(axis=1).sum())
