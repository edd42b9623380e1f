"""Choices among centroids that need only their table of gains, (centroids, slices), on the host."""

import numpy as np

_CACHED_GAINS = 2**15


def memberships(gains: np.ndarray, k: int) -> np.ndarray:
    """Whether each centroid is the nearest to each slice, within its run of k centroids."""
    nearest = gains.reshape(-1, k, gains.shape[1]).argmax(axis=1, keepdims=True)
    return np.equal(nearest, np.arange(k)[:, None]).reshape(gains.shape)


def totals(gains: np.ndarray, k: int) -> np.ndarray:
    """What each run of k centroids gains, if every slice joins the nearest of them."""
    return np.sum(gains.reshape(-1, k, gains.shape[1]).max(axis=1), axis=1)


def in_cache(rows: np.ndarray, gains_each: int) -> list[np.ndarray]:
    """Runs of `rows` whose gains stay in the cache."""
    step = _CACHED_GAINS // gains_each + 1
    return [rows[start : start + step] for start in range(0, len(rows), step)]


def chosen_greedily(gains: np.ndarray, k: int, floor: float = -np.inf) -> np.ndarray:
    """k rows of a table of gains, each of which adds most to `floor` and to those before it."""
    chosen, served = [], np.full(gains.shape[1], floor, gains.dtype)
    for _ in range(k):
        sums = [np.maximum(part, served).sum(axis=1) for part in in_cache(gains, len(served))]
        chosen.append(np.concatenate(sums).argmax())
        served = np.maximum(served, gains[chosen[-1]])
    return np.array(chosen)


def swapped(gains: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """Exchange one of the chosen centroids for another, the best exchange first, while it helps."""
    clusters = np.arange(len(chosen))
    while True:
        members, served = memberships(gains[chosen], len(chosen)), gains[chosen].max(axis=0)
        second = np.where(members, -np.inf, gains[chosen]).max(axis=0)
        sums, by_cluster = [], members.T.astype(gains.dtype)
        for part in in_cache(gains, len(served)):
            added = np.maximum(part, served)
            lost = (added - np.maximum(part, second)) @ by_cluster
            sums.append(added.sum(axis=1, keepdims=True) - lost)
        row, cluster = divmod(np.concatenate(sums).argmax(), len(chosen))
        rival = np.where(clusters == cluster, row, chosen)
        if gains[rival].max(axis=0).sum() <= served.sum():
            return chosen
        chosen = rival
