"""Boolean CP: components that may overlap, found by local search from a clustering."""

from collections.abc import Sequence
from functools import reduce
from operator import and_
from typing import Any, NamedTuple

import numpy as np

from nmode import checks
from nmode.boolean.centroids import Objective, SliceFits
from nmode.boolean.clustering import cluster
from nmode.boolean.intake import (
    LEAST_WEIGHT,
    checked_data,
    checked_weight,
    from_coordinates,
    take_in,
)
from nmode.boolean.slices import gain
from nmode.models.boolean import BooleanCP
from nmode.models.coverage import Regions, covered_weights, regions
from nmode.progress import Progress
from nmode_backends import Array

_MAX_SWEEPS = 30
# The search ends after this many exchanges of a component in a row have not helped.
_PATIENCE = 3
# A new component is the best of those that grow from this many ones that are not covered.
_SEEDS = 32
MAX_RANK = 10**4


def boolean_cp(
    x: Any,
    rank: int,
    *,
    mode: int | str = -1,
    samples: int = 20,
    weight: float = 1.0,
    seed: checks.Seed = 0,
    progress: bool | None = None,
) -> BooleanCP:
    """Approximate a binary tensor by the OR of `rank` rank-one blocks, which may overlap.

    It starts from `saboteur` with the same arguments, and is never worse than that. Each factor
    of each component is then fitted to the cells that no other component covers, and the least
    useful component is exchanged for a new one, until neither helps.

    Args:
        x: Booleans, or zeros and ones, with two or more modes; dense or sparse.
        rank: The number of components. Any that the data does not need are empty.
        mode: The mode that the start clusters.
        samples: The samples of the start.
        weight: What a missed one costs, where a false one costs 1.
        seed: An integer or a `numpy.random.Generator`.
        progress: Whether to show a bar; by default after two seconds in a terminal or notebook.

    Example:
        >>> import numpy as np, nmode
        >>> x = np.zeros((5, 5, 3), dtype=bool)
        >>> x[:3, :3, :2] = x[2:, 2:, 1:] = True
        >>> nmode.saboteur(x, 2).info.mismatches, nmode.boolean_cp(x, 2).info.mismatches
        (8, 0)
    """
    x, labels = checked_data(x, "x")
    if (rank := checks.integer(rank, "rank", 1)) > MAX_RANK:
        raise ValueError(f"rank must be at most the limit of {MAX_RANK}, got {rank}")
    with Progress("boolean_cp", None, progress) as bar, take_in(x, labels, mode, "x") as data:
        objective, rng = Objective(data.slices, checked_weight(weight)), checks.generator(seed)
        k = min(rank, data.slices.shape[0])
        start = cluster(SliceFits(objective, bar), k, samples, True, rng)
        factors = [data.slices.beside(start.members), *start.factors]
        best = _Search(objective, rng, bar).run(factors, rank)
        if best.rank < rank and best.cells > best.hits:
            # No one is missed, so the spare components can only help by replacing false ones.
            strict = _Search(Objective(data.slices, LEAST_WEIGHT), rng, bar).run(best.factors, rank)
            best = strict if strict.beats(best, objective.weight) else best
        xp, spare = data.slices.xp, rank - best.rank
        padded = [xp.concat([f, *[xp.zeros_like(f[:1, :])] * spare]) for f in best.factors]
        return BooleanCP(
            data.model_factors(padded),
            info=data.info(best.hits, best.cells, objective.weight),
            **labels._asdict(),
        )


class _Fit(NamedTuple):
    """Rank-first factors, the ones and the cells that they cover, and their least useful part."""

    factors: list[Array]
    hits: int
    cells: int
    weakest: int

    @property
    def rank(self) -> int:
        return int(self.factors[0].shape[0])

    def beats(self, other: "_Fit", weight: float) -> bool:
        return bool(gain(self.hits - other.hits, self.cells - other.cells, weight) > 0)


class _Search:
    """Local search over the coordinates of the ones."""

    def __init__(self, objective: Objective, rng: np.random.Generator, progress: Progress) -> None:
        self._slices, self._weight = objective.slices, objective.weight
        self._xp, self._backend = self._slices.xp, self._slices.backend
        self._rng, self._progress = rng, progress
        self._coords = self._slices.coordinates()

    def run(self, factors: list[Array], rank: int) -> _Fit:
        """Add components to `factors` while ones are missed, up to `rank`, and improve them."""
        xp, best = self._xp, self._descended(factors)
        factors = best.factors
        while factors[0].shape[0] < rank and (grown := self._grown(factors)):
            factors = grown
        best = best if factors is best.factors else self._descended(factors)
        failures = 0
        while failures < _PATIENCE and (grown := self._grown(best.factors)):
            rival = self._descended(grown)
            if rival.rank > rank:
                kept = self._slices.beside(np.delete(np.arange(rival.rank), rival.weakest))
                rival = self._descended([xp.take(f, kept, axis=0) for f in rival.factors])
            best, failures = (rival, 0) if rival.beats(best, self._weight) else (best, failures + 1)
        return best

    def _along(self, factors: Sequence[Array]) -> list[Array]:
        """For each mode, whether each component's factor includes each one, (R, ones)."""
        pairs = zip(factors, self._coords, strict=True)
        return [self._xp.take(factor, index, axis=1) for factor, index in pairs]

    def _grown(self, factors: Sequence[Array]) -> list[Array] | None:
        """`factors` with a further component for ones that they miss, if there are any."""
        xp, slices = self._xp, self._slices
        (missed,) = xp.nonzero(~xp.any(reduce(and_, self._along(factors)), axis=0))
        if not missed.shape[0]:
            return None
        coords = [xp.take(index, missed) for index in self._coords]
        rest = Objective(from_coordinates(self._backend, coords, slices.shape), self._weight)
        seeds = slices.beside(self._rng.integers(missed.shape[0], size=_SEEDS))
        cells = [
            xp.take(index, seeds)[:, None] == xp.arange(size, device=slices.device)
            for index, size in zip(coords, slices.shape, strict=True)
        ]
        modes = self._rng.permutation(len(cells)).tolist()
        blocks = rest.scored(rest.swept(cells, 2 * modes)[1:])
        best = blocks.take(blocks.gains.clip(min=0).sum(axis=1).argmax(keepdims=True))
        component = [slices.beside(best.gains > 0), *best.factors]
        return [xp.concat(pair) for pair in zip(factors, component, strict=True)]

    def _descended(self, factors: Sequence[Array]) -> _Fit:
        """Update one mode after another, until each is the best for all the others."""
        xp, factors, along = self._xp, list(factors), self._along(factors)
        order, settled = len(factors), 0
        for step in range(_MAX_SWEEPS * order):
            mode = step % order
            inside = reduce(and_, along[:mode] + along[mode + 1 :])
            zones = self._regions(factors[:mode] + factors[mode + 1 :])
            factor, uses = self._updated(factors[mode], mode, inside, along[mode], zones)
            self._progress.update(1)
            settled += 1
            if not xp.all(factor == factors[mode]):
                factors[mode], settled = factor, 0
                along[mode] = xp.take(factor, self._coords[mode], axis=1)
            if settled == order:
                break
        hits = xp.count_nonzero(xp.any(inside & along[mode], axis=0))
        cells = xp.sum(covered_weights(self._backend, factor.mT, zones))
        return _Fit(factors, int(hits), int(cells), int(np.argmin(uses)))

    def _regions(self, factors: Sequence[Array]) -> Regions:
        xp, matrices = self._xp, [factor.mT for factor in factors]
        weights = [xp.ones_like(matrix[:, :1], dtype=self._slices.wide) for matrix in matrices]
        return regions(self._backend, matrices, weights)

    def _updated(
        self, factor: Array, mode: int, inside: Array, along: Array, zones: Regions
    ) -> tuple[Array, np.ndarray]:
        """Refit each component's `factor` in turn to the cells that no other component covers.

        `inside` tells which ones lie within its other factors, and `along` within this one.
        Also return what each component then gains from those cells.
        """
        xp, wide, kernels = self._xp, self._slices.wide, self._backend.sparse
        rows, uses, covers = list(xp.unstack(factor)), [], inside & along
        depth = xp.sum(xp.astype(covers, xp.int16), axis=0, dtype=xp.int16)
        for r in range(len(rows)):
            depth -= xp.astype(covers[r, :], xp.int16)
            (alone,) = xp.nonzero(inside[r, :] & (depth == 0))
            index = xp.take(self._coords[mode], alone)
            hits = kernels.segment_sum(index, xp.ones_like(index, dtype=wide), factor.shape[1])
            before, rows[r] = rows[r], xp.zeros_like(rows[r])
            cells = self._free_cells(xp.stack(rows), zones, r, hits > 0)
            rows[r] = gain(hits, cells, self._weight) > 0
            now = along[r, :] if xp.all(rows[r] == before) else xp.take(rows[r], self._coords[mode])
            depth += xp.astype(inside[r, :] & now, xp.int16)
            uses.append(xp.sum(xp.stack([hits, cells]) * xp.astype(rows[r], wide), axis=1))
        totals = self._backend.to_numpy(xp.stack(uses, axis=1))
        return xp.stack(rows), gain(totals[0], totals[1], self._weight)

    def _free_cells(self, factor: Array, zones: Regions, component: int, wanted: Array) -> Array:
        """For each `wanted` index, the cells of `component` that `factor` does not yet cover."""
        xp = self._xp
        (rows,), (own,) = xp.nonzero(wanted), xp.nonzero(zones.patterns[:, component])
        zones = Regions(*(xp.take(field, own, axis=0) for field in zones))
        taken = covered_weights(self._backend, xp.take(factor, rows, axis=1).mT, zones)[:, 0]
        zeros = xp.zeros_like(wanted, dtype=taken.dtype)
        return xp.sum(zones.weights) - self._backend.sparse.scatter(rows, taken, zeros)
