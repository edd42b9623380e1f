"""Choices among centroids that need only their table of gains, (centroids, slices), on the host."""

import numpy as np

from nmode_backends import Array

_CACHED_GAINS = 2**15


def memberships(gains: np.ndarray, k: int) -> Array:
    """Whether each centroid is the nearest to each slice, within its run of k centroids."""
    nearest = gains.reshape(-1, k, gains.shape[1]).argmax(axis=1, keepdims=True)
    return np.equal(nearest, np.arange(k)[:, None]).reshape(gains.shape)


def totals(gains: np.ndarray, k: int) -> Array:
    """What each run of k centroids gains, if every slice joins the nearest of them."""
    return gains.reshape(-1, k, gains.shape[1]).max(axis=1).sum(axis=1)


def in_cache(rows: np.ndarray, gains_each: int, least: int = 1) -> list[np.ndarray]:
    """Runs of `rows` whose gains stay in the cache, if those are `least` rows or more."""
    step = _CACHED_GAINS // gains_each + least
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
    """Exchange chosen rows for others, the best exchanges first, until none helps."""
    clusters = np.arange(len(chosen))
    while True:
        members, served = memberships(gains[chosen], len(chosen)), gains[chosen].max(axis=0)
        second = np.where(members, -np.inf, gains[chosen]).max(axis=0)
        parts, by_cluster = [], members.T.astype(gains.dtype)
        for part in in_cache(gains, len(served), least=len(chosen) // 4 + 1):  # for the matmul
            added = np.maximum(part, served)
            lost = (added - np.maximum(part, second)) @ by_cluster
            parts.append(added.sum(axis=1, keepdims=True) - lost)
        sums, total, before = np.concatenate(parts), served.sum(), chosen
        promised = sums.max(axis=0)  # for each cluster, by the best row in its place
        for cluster in np.argsort(-promised, kind="stable")[: np.sum(promised > total)]:
            rival = np.where(clusters == cluster, row := sums[:, cluster].argmax(), chosen)
            if (better := gains[rival].max(axis=0).sum()) > total:
                chosen, total, sums[row] = rival, better, -np.inf
        if chosen is before:
            return chosen
