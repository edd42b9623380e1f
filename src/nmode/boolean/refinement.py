"""Improves a clustering by two local searches, neither of which can make it worse.

One chooses k of a pool of centroids, and needs only their table of gains. The other moves the
centroids, as k-means does, and its results join the pool.
"""

from operator import attrgetter

import numpy as np

from nmode.boolean.centroids import Centroids, Objective, SliceFits, joined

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
_CACHED_GAINS = 2**15

_total = attrgetter("total")


def first_pool(fits: SliceFits, draws: np.ndarray) -> np.ndarray:
    """The slices whose fits the search starts from."""
    ones, k = fits.objective.slices.ones, draws.shape[1]
    fullest = np.argsort(-ones, kind="stable")[: max(_FULLEST, 2 * k)]
    wanted = list(dict.fromkeys([*fullest.tolist(), *draws.ravel().tolist()]))
    return np.sort(wanted[: max(fits.capacity, k)])


def refined(
    fits: SliceFits, pool: Centroids, tried: np.ndarray, draws: np.ndarray, sampled: Centroids
) -> Centroids:
    """A clustering that is at least as good as `sampled`, and as the empty model.

    `pool` holds the fits of the `tried` slices, and `draws` are further starts.
    """
    objective, k = fits.objective, draws.shape[1]
    work = objective.slices.pass_cost + _SWAP_COST * objective.slices.shape[0]
    spare = min(_SPARE_WORK // work, fits.batch)
    if spare >= len(tried):
        own = tried[:, None] == np.arange(objective.slices.shape[0])
        pool = joined(pool, _moved(objective, _moved(objective, pool, own), own))
    pool = joined(pool, objective.empty())

    greedy = pool.take(swapped(pool.gains, chosen_greedily(pool.gains, k)))
    starts = [max(greedy, sampled, key=_total), *map(fits.of, draws[: spare // k])]
    results = alternated(objective, joined(*starts), k)
    clusterings = map(results.take, np.arange(len(starts) * k).reshape(-1, k))
    distinct = {clustering.total: clustering for clustering in clusterings}
    leaders = sorted(distinct.values(), key=_total, reverse=True)[:_LEADERS]
    best, pool = leaders[0], joined(pool, results)
    for _ in range(_MAX_ROUNDS):
        fits.progress.update(1)
        if len(fresh := _worst_served(objective, best, tried, k)):
            pool, tried = joined(pool, fits.of(fresh)), np.union1d(tried, fresh)
        pool = joined(*leaders, pool)
        choices = np.arange(len(leaders) * k).reshape(-1, k)
        rival = max((pool.take(swapped(pool.gains, choice)) for choice in choices), key=_total)
        if rival.total <= best.total:
            break
        best = alternated(objective, rival, k)
        leaders = [best]
    return best.in_order_of_use()


def _worst_served(objective: Objective, best: Centroids, tried: np.ndarray, k: int) -> np.ndarray:
    """Up to k slices that have not been fitted, and cost most."""
    costs = objective.weight * objective.slices.ones - best.gains.max(axis=0)
    costs[tried] = 0
    return np.argsort(-costs, kind="stable")[: min(k, int(np.count_nonzero(costs > 0)))]


def chosen_greedily(gains: np.ndarray, k: int) -> np.ndarray:
    """k rows of a table of gains, each of which adds most to those before it."""
    chosen, served = [], np.full(gains.shape[1], -np.inf)
    for _ in range(k):
        totals = [np.maximum(part, served).sum(axis=1) for part in _in_cache(gains)]
        chosen.append(np.concatenate(totals).argmax())
        served = np.maximum(served, gains[chosen[-1]])
    return np.array(chosen)


def swapped(gains: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """Exchange one of the chosen rows for another, the best exchange first, until none helps."""
    total, clusters = gains[chosen].max(axis=0).sum(), np.arange(len(chosen))
    while True:
        members = gains[chosen].argmax(axis=0) == clusters[:, None]
        served = gains[chosen].max(axis=0)
        second = np.where(members, -np.inf, gains[chosen]).max(axis=0)
        totals, by_cluster = [], members.T.astype(float)
        for part in _in_cache(gains):
            added = np.maximum(part, served)
            lost = (added - np.maximum(part, second)) @ by_cluster
            totals.append(added.sum(axis=1, keepdims=True) - lost)
        row, cluster = divmod(np.concatenate(totals).argmax(), len(chosen))
        rival = np.where(clusters == cluster, row, chosen)
        if (better := gains[rival].max(axis=0).sum()) <= total:
            return chosen
        chosen, total = rival, better


def _in_cache(table: np.ndarray) -> list[np.ndarray]:
    step = _CACHED_GAINS // table.shape[1] + 1
    return [table[start : start + step] for start in range(0, len(table), step)]


def alternated(objective: Objective, centroids: Centroids, k: int) -> Centroids:
    """Fit each factor to its cluster's slices and reassign them, until nothing improves.

    `centroids` may hold several clusterings, of k each, which then share the passes over the data.
    """
    xp = objective.slices.xp
    members, total = _members(centroids, k)
    for _ in range(_MAX_SWEEPS):
        before, old_members, old_total = centroids, members, total
        centroids = _moved(objective, centroids, members)
        members, total = _members(centroids, k)
        # The last factor was fitted first, so it is still the best if nothing else has changed.
        pairs = zip(before.factors[:-1], centroids.factors[:-1], strict=True)
        settled = np.array_equal(members, old_members) and all(xp.all(a == b) for a, b in pairs)
        if settled or total <= old_total:
            break
    return centroids


def _moved(objective: Objective, centroids: Centroids, members: np.ndarray) -> Centroids:
    """Replace each factor in turn by the best one for the centroid's `members`."""
    factors = [objective.slices.beside(members), *centroids.factors]
    return objective.scored(objective.swept(factors, range(len(factors) - 1, 0, -1))[1:])


def _members(centroids: Centroids, k: int) -> tuple[np.ndarray, float]:
    """The slices of each centroid within its own clustering, and what all clusterings gain."""
    gains = centroids.gains.reshape(-1, k, centroids.gains.shape[1])
    members = gains.argmax(axis=1)[:, None, :] == np.arange(k)[:, None]
    return members.reshape(centroids.gains.shape), float(gains.max(axis=1).sum())
