"""Rank-one centroids, and what each saves on each slice.

A missed one costs `weight` and a false one costs 1. Against leaving a slice X empty, the centroid
a o b then gains (1 + weight) a^T X b - |a| |b|, so no centroid is ever built.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import mul
from typing import NamedTuple

import numpy as np

from nmode.boolean.slices import Slices, gain
from nmode.progress import Progress
from nmode_backends import Array, backend_of

# The memory of the fits that are kept for a search to choose from, where a gain counts as 16 bytes.
_POOL_BYTES = 2**27
# The most numbers in the factors of the centroids that are fitted at once.
_BATCH_ENTRIES = 2**24


class Centroids(NamedTuple):
    """Some rank-one blocks. Those of a clustering give each slice the one that gains most.

    Attributes:
        factors: For each mode of a slice, (centroids, I_n), beside the data.
        cells: The size of each block, on the host.
        gains: (centroids, slices), on the host.
    """

    factors: Sequence[Array]
    cells: np.ndarray
    gains: np.ndarray

    @property
    def labels(self) -> np.ndarray:
        """The nearest centroid of each slice."""
        labels: np.ndarray = self.gains.argmax(axis=0)
        return labels

    @property
    def members(self) -> np.ndarray:
        """Whether each centroid is the nearest to each slice, (centroids, slices)."""
        members: np.ndarray = self.labels == np.arange(len(self.cells))[:, None]
        return members

    @property
    def total(self) -> float:
        """What the clustering gains."""
        return float(self.gains.max(axis=0).sum())

    def take(self, chosen: np.ndarray) -> "Centroids":
        """The centroids at these positions."""
        backend = backend_of(self.factors[0])
        index = backend.from_numpy(chosen, self.factors[0].device)
        factors = [backend.xp.take(factor, index, axis=0) for factor in self.factors]
        return Centroids(factors, self.cells[chosen], self.gains[chosen])

    def in_order_of_use(self) -> "Centroids":
        """The same centroids, numbered by their first slice. Those without any come last."""
        nearest = self.gains == self.gains.max(axis=0)
        waiting, order = np.ones(nearest.shape[1], dtype=bool), []
        while waiting.any():
            order.append(nearest[:, waiting.argmax()].argmax())
            waiting &= ~nearest[order[-1]]
        return self.take(np.array([*order, *np.setdiff1d(np.arange(len(nearest)), order)]))


def joined(*parts: Centroids) -> Centroids:
    """All centroids of `parts`, in order."""
    if len(parts) == 1:
        return parts[0]
    xp = backend_of(parts[0].factors[0]).xp
    factors, cells, gains = zip(*parts, strict=True)
    stacked = [xp.concat(same_mode) for same_mode in zip(*factors, strict=True)]
    return Centroids(stacked, np.concatenate(cells), np.concatenate(gains))


@dataclass(frozen=True)
class Objective:
    """The data, and the cost of missing one of its ones."""

    slices: Slices
    weight: float

    def scored(self, factors: Sequence[Array]) -> Centroids:
        """The centroids with these factors."""
        slices = self.slices
        counts = slices.xp.concat([self._cells(factors), slices.counts(factors, 0)], axis=1)
        counts = slices.backend.to_numpy(counts).astype(np.float64, copy=False)
        return Centroids(factors, counts[:, 0], gain(counts[:, 1:], counts[:, :1], self.weight))

    def empty(self) -> Centroids:
        """The centroid without ones, which is the best for a slice that has no block."""
        slices, xp = self.slices, self.slices.xp
        factors = [xp.zeros((1, n), dtype=xp.bool, device=slices.device) for n in slices.shape[1:]]
        return Centroids(factors, np.zeros(1), np.zeros((1, slices.shape[0])))

    def best_response(self, others: Sequence[Array], mode: int) -> Array:
        """The best factor of `mode` given all others: True for each index that gains from it."""
        return self.slices.counts(others, mode) * (1 + self.weight) > self._cells(others)

    def swept(self, factors: Sequence[Array], modes: Iterable[int]) -> list[Array]:
        """Replace the factor of each of `modes` in turn by its best response."""
        factors = list(factors)
        for mode in modes:
            factors[mode] = self.best_response([*factors[:mode], *factors[mode + 1 :]], mode)
        return factors

    def rank_one_fits(self, chosen: np.ndarray) -> list[Array]:
        """For each chosen slice, b is its best row and a the best response to b.

        At weight 1 this has 2 (sqrt(2) - 1) = 0.828 of the best similarity or more. In a tensor
        of higher order the best row is itself a tensor, and b is its rank-one fit.
        """
        slices, rest = self.slices, []
        if 2 * len(chosen) < slices.shape[0]:
            return Objective(slices.take(chosen), self.weight).rank_one_fits(np.arange(len(chosen)))
        if len(slices.shape) > 2:
            rows = Objective(slices.best_rows(chosen, self.weight), self.weight)
            rest = rows.rank_one_fits(np.arange(len(chosen)))
        own = slices.beside(chosen[:, None] == np.arange(slices.shape[0]))
        return [self.best_response([own, *rest], 1), *rest]

    def hits_and_cells(self, clustering: Centroids) -> tuple[int, int]:
        """The ones that a clustering covers, and all cells that it covers."""
        cells = clustering.cells[clustering.labels]
        hits = np.rint((clustering.gains.max(axis=0) + cells) / (1 + self.weight))
        return int(hits.sum()), int(cells.sum())

    def _cells(self, factors: Sequence[Array]) -> Array:
        xp, wide = self.slices.xp, self.slices.wide
        sizes = (xp.count_nonzero(factor, axis=1, keepdims=True) for factor in factors)
        return reduce(mul, (xp.astype(size, wide) for size in sizes))


class SliceFits:
    """The rank-one fits of slices, which are computed once if there is room to keep them.

    Attributes:
        capacity: How many fits are kept.
        batch: How many centroids may be worked on at once.
    """

    def __init__(self, objective: Objective, progress: Progress) -> None:
        self.objective, self.progress = objective, progress
        count, *sizes = objective.slices.shape
        self.capacity = _POOL_BYTES // (16 * count + sum(sizes))
        self.batch = min(self.capacity, _BATCH_ENTRIES // (count + sum(sizes))) + 1
        self._places: dict[int, int] = {}
        self._kept: list[Centroids] = []

    def of(self, chosen: np.ndarray) -> Centroids:
        """The fits of these distinct slices. Many at once take less time than a few at a time."""
        is_new = np.array([n not in self._places for n in chosen.tolist()])
        new, old = chosen[is_new], chosen[~is_new]
        parts = [self._kept[0].take(np.array([self._places[n] for n in old]))] if len(old) else []
        if not len(new):
            return parts[0]
        fits = joined(*self._fitted(new))
        if len(self._places) + len(new) <= self.capacity:
            self._kept = [joined(*self._kept, fits)]
            self._places |= {n: place for place, n in enumerate(new.tolist(), len(self._places))}
        if not len(old):
            return fits
        return joined(*parts, fits).take(np.argsort(np.argsort(is_new, kind="stable")))

    def _fitted(self, chosen: np.ndarray) -> Iterator[Centroids]:
        for some in np.array_split(chosen, -(-len(chosen) // self.batch)):
            yield self.objective.scored(self.objective.rank_one_fits(some))
            self.progress.update(1)
