"""Rank-one centroids, and what each saves on each slice.

A missed one costs `weight` and a false one costs 1. Against leaving a slice X empty, the centroid
a o b then gains (1 + weight) a^T X b - |a| |b|, so no centroid is ever built. With holes, only the
block's observed cells count in place of |a| |b|.
"""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property, reduce
from operator import mul
from typing import NamedTuple

import numpy as np

from nmode.algebra.arrays import blocks
from nmode.boolean.slices import Holes, Slices, gain
from nmode.boolean.tables import memberships
from nmode.progress import Progress
from nmode_backends import Array, backend_of
from nmode_backends.kernels.bits import counting_type, ones_in_rows

# The memory of the fits that are kept for a search to choose from, where a gain counts as 16 bytes.
_POOL_BYTES = 2**27
# The most numbers in the factors of the centroids that are fitted at once.
_BATCH_ENTRIES = 2**24
# At this weight a row already joins any block with which it shares a one.
_MAX_WEIGHT = 1e6
# With a smaller share observed, a best row lacks so many ones that the fit from it is refitted.
_THIN = 0.75


class Centroids(NamedTuple):
    """Some rank-one blocks. Those of a clustering give each slice the one that gains most.

    Attributes:
        factors: For each mode of a slice, (centroids, I_n), beside the data.
        gains: (centroids, slices), on the host.
    """

    factors: Sequence[Array]
    gains: np.ndarray

    @property
    def members(self) -> Array:
        """Whether each centroid is the nearest to each slice, (centroids, slices)."""
        return memberships(self.gains, len(self.gains))

    @property
    def total(self) -> float:
        """What the clustering gains."""
        return float(self.gains.max(axis=0).sum())

    def take(self, chosen: np.ndarray) -> "Centroids":
        """The centroids at these positions."""
        backend = backend_of(self.factors[0])
        index = backend.from_numpy(chosen, self.factors[0].device)
        factors = [backend.xp.take(factor, index, axis=0) for factor in self.factors]
        return Centroids(factors, self.gains[chosen])

    def best_block(self) -> "Centroids":
        """The one that gains most from all the slices that it suits."""
        return self.take(self.gains.clip(min=0).sum(axis=1).argmax(keepdims=True))

    def in_order_of_use(self) -> "Centroids":
        """The same centroids, numbered by their first slice. Those without any come last."""
        nearest = self.gains == self.gains.max(axis=0)
        served, order = np.zeros(nearest.shape[1], dtype=bool), []
        while not served[first := served.argmin()]:
            order.append(int(nearest[:, first].argmax()))
            served |= nearest[order[-1]]
        return self.take(np.array([*dict.fromkeys([*order, *range(len(nearest))])]))


def joined(*parts: Centroids) -> Centroids:
    """All centroids of `parts`, in order."""
    if len(parts) == 1:
        return parts[0]
    xp = backend_of(parts[0].factors[0]).xp
    factors, gains = zip(*parts, strict=True)
    return Centroids([xp.concat(f) for f in zip(*factors, strict=True)], np.concatenate(gains))


class Objective:
    """The data, and the cost of missing one of its ones.

    One empty slice may stand for all: `repeats` then tells how often each slice counts.
    """

    def __init__(
        self,
        slices: Slices,
        weight: float,
        repeats: np.ndarray | None = None,
        holes: Holes | None = None,
    ) -> None:
        self.slices, self.weight, self.repeats, self.holes = slices, weight, repeats, holes
        self._beside = None if repeats is None else slices.beside(repeats[:, None], slices.wide)
        whole = weight % 1 == 0 and repeats is None  # all sums of gains are then integers
        most = (1 + int(weight)) * math.prod(slices.shape) if whole else math.inf
        self._type = counting_type(slices.backend, slices.device, most)
        # As an array it widens the counts, and a GPU does not multiply by its reciprocal instead.
        self._weight = slices.xp.full((1, 1), weight, dtype=self._type, device=slices.device)

    @cached_property
    def points(self) -> tuple[list[Array], int]:
        """The coordinates of the ones and then of what `holes` lists, and the number of ones."""
        ones = self.slices.coordinates()
        if self.holes is None:
            return ones, int(ones[0].shape[0])
        pairs = zip(ones, self.holes.listed.coordinates(), strict=True)
        return [self.slices.xp.concat(pair) for pair in pairs], int(ones[0].shape[0])

    def scored(self, factors: Sequence[Array]) -> Centroids:
        """The centroids with these factors."""
        gains = gain(self.slices.counts(factors, 0), self._observed(factors, 0), self._weight)
        gains = np.ascontiguousarray(self.slices.backend.to_numpy(gains))
        return Centroids(factors, gains if self.repeats is None else gains * self.repeats)

    def empty(self) -> Centroids:
        """The centroid without ones, which is the best for a slice that has no block."""
        slices, xp = self.slices, self.slices.xp
        factors = [xp.zeros((1, n), dtype=xp.bool, device=slices.device) for n in slices.shape[1:]]
        return Centroids(factors, np.zeros((1, slices.shape[0]), np.float32))

    def best_response(self, others: Sequence[Array], mode: int) -> Array:
        """The best factor of `mode` given all others: True for each index that gains from it."""
        slices, xp = self.slices, self.slices.xp
        hits, cells = slices.counts(others, mode), self._observed(others, mode)
        return hits > xp.astype(xp.floor(cells / (1 + self._weight)), hits.dtype)

    def losing(self, others: Sequence[Array], mode: int) -> Array:
        """True for each index of `mode` that would lose from the block of the other factors."""
        hits = self.slices.counts(others, mode)
        return gain(hits, self._observed(others, mode), self._weight) < 0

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
        slices, holes, each = self.slices, self.holes, np.arange(len(chosen))
        if len(slices.shape) > 2 and 2 * len(chosen) < slices.shape[0]:
            few = holes and holes._replace(listed=holes.listed.take(chosen))
            return Objective(slices.take(chosen), self.weight, None, few).rank_one_fits(each)
        if len(slices.shape) == 2 and not holes:
            return [slices.vectors(chosen)]
        own = slices.beside(chosen[:, None] == np.arange(slices.shape[0]))
        # Holes that count as zeros shrink the hits by the observed share, which a weight undoes.
        weight = min((1 + self.weight) / holes.share - 1, _MAX_WEIGHT) if holes else self.weight
        if len(slices.shape) == 2 or (holes and holes.share < _THIN):
            start = Objective(slices, weight).rank_one_fits(chosen)
            return self.swept([own, *start], range(len(start), 0, -1))[1:]
        b = Objective(slices.best_rows(chosen, weight), weight).rank_one_fits(each)
        return [self.best_response([own, *b], 1), *b]

    def hits_and_cells(self, clustering: Centroids) -> tuple[int, int]:
        """The ones that a clustering covers, and all observed cells that it covers."""
        sizes = self.slices.backend.to_numpy(self._observed(clustering.factors, 0))
        nearest = clustering.gains.argmax(axis=0, keepdims=True)
        cells = np.take_along_axis(np.broadcast_to(sizes, clustering.gains.shape), nearest, 0)[0]
        cells = cells if self.repeats is None else cells * self.repeats
        hits = np.rint((clustering.gains.max(axis=0) + cells) / (1 + self.weight))
        return int(hits.sum()), int(cells.sum())

    def _observed(self, others: Sequence[Array], mode: int) -> Array:
        """For each block and index of `mode`, the observed cells within the other factors."""
        if self.holes is None:
            return self._cells(others, mode)
        listed = self.slices.xp.astype(self.holes.listed.counts(others, mode), self._type)
        return self.holes.observed(listed, lambda: self._cells(others, mode))

    def _cells(self, others: Sequence[Array], mode: int) -> Array:
        """The same for all cells, of which each index has as many: a column."""
        if not mode or self.repeats is None:
            return self._sizes(others)
        members = self.slices.xp.astype(others[0], self.slices.wide) @ self._beside
        return members * self._sizes(others[1:]) if len(others) > 1 else members

    def _sizes(self, factors: Sequence[Array]) -> Array:
        sizes = (ones_in_rows(self.slices.backend, factor) for factor in factors)
        return reduce(mul, (self.slices.xp.astype(size, self._type) for size in sizes))[:, None]


class SliceFits:
    """The rank-one fits of slices, of which a pool is kept.

    It holds up to `capacity` fits, and `batch` centroids may be worked on at once.
    """

    def __init__(self, objective: Objective, progress: Progress) -> None:
        self.objective, self.progress = objective, progress
        count, *sizes = objective.slices.shape
        self.capacity = _POOL_BYTES // (16 * count + sum(sizes)) + 1
        self.batch = min(self.capacity, _BATCH_ENTRIES // (count + sum(sizes)) + 1)
        self._places = np.full(count, -1)
        self._kept: list[Centroids] = []

    def kept(self, chosen: np.ndarray) -> Centroids:
        """The fits of these distinct slices, which join the pool, or replace it if it is full."""
        new, size = chosen[self._places[chosen] < 0], self._places.max() + 1
        if size + len(new) > self.capacity:
            new, size, self._places[:], self._kept = chosen, 0, -1, []
        if len(new):
            self._places[new] = size + np.arange(len(new))
            self._kept = [joined(*self._kept, self._fitted(new))]
        return self.of(chosen) if size else self._kept[0]

    def of(self, chosen: np.ndarray) -> Centroids:
        """The fits of these slices. Many at once take less time than a few at a time."""
        if (places := self._places[chosen]).min() >= 0:
            return self._kept[0].take(places)
        distinct, places = np.unique(chosen, return_inverse=True)
        return self._fitted(distinct).take(places)

    def _fitted(self, chosen: np.ndarray) -> Centroids:
        objective, parts = self.objective, []
        for (cut,) in blocks(chosen.shape, self.batch):
            parts.append(objective.scored(objective.rank_one_fits(chosen[cut])))
            self.progress.update(1)
        return joined(*parts)
