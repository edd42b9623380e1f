"""Boolean CP: components that may overlap, found by local search from a clustering."""

from collections.abc import Sequence
from functools import reduce
from operator import add, and_, is_, or_
from typing import Any, NamedTuple

import numpy as np

from nmode import checks
from nmode.boolean.centroids import Objective, SliceFits
from nmode.boolean.clustering import cluster, drawn
from nmode.boolean.intake import LEAST_WEIGHT, checked_data, from_coordinates, take_in
from nmode.boolean.slices import Slices, gain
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
    mode = checks.mode(mode, x.ndim, names=labels.mode_names)
    with Progress("boolean_cp", None, progress) as bar, take_in(x, "x", mode, weight) as data:
        slices, weight, rng = data.objective.slices, data.objective.weight, checks.generator(seed)
        draws = drawn(data, min(rank, x.shape[mode]), samples, rng)
        start = cluster(SliceFits(data.objective, bar), draws, refine=True)
        search = _Search(slices, weight, rng, bar)
        best = search.run(search.components([slices.beside(start.members), *start.factors]), rank)
        if len(best.components) < rank and best.cells > best.hits:
            # No one is missed, so the spare components can only help by replacing false ones.
            strict = _Search(slices, LEAST_WEIGHT, rng, bar).run(best.components, rank)
            best = strict if strict.beats(best, weight) else best
        factors = [search.factor(best.components, n) for n in range(x.ndim)]
        xp, spare = slices.xp, rank - len(best.components)
        first, *others = [xp.concat([f, *[xp.zeros_like(f[:1, :])] * spare]) for f in factors]
        info = data.info(best.hits, best.cells)
        return BooleanCP(data.model_factors(first, others), info=info, **labels._asdict())


class _Side(NamedTuple):
    """A component's indices in one mode, and whether each one of the data has one of them."""

    indices: Array
    ones: Array


class _Component(NamedTuple):
    """A side for each mode and, once asked for, the ones that lie within all sides but that one."""

    sides: tuple[_Side, ...]
    reach: dict[int, Array]

    def ones(self, without: int | None = None) -> Array:
        return reduce(and_, (side.ones for n, side in enumerate(self.sides) if n != without))


class _Fit(NamedTuple):
    """Components, the ones and the cells that they cover, and the least useful of them."""

    components: list[_Component]
    hits: int
    cells: int
    weakest: int

    def beats(self, other: "_Fit", weight: float) -> bool:
        return bool(gain(self.hits - other.hits, self.cells - other.cells, weight) > 0)


class _Search:
    """Local search over the coordinates of the ones."""

    def __init__(
        self, slices: Slices, weight: float, rng: np.random.Generator, progress: Progress
    ) -> None:
        self._slices, self._weight, self._rng, self._progress = slices, weight, rng, progress
        self._xp, self._backend, self._coords = slices.xp, slices.backend, slices.coordinates()

    def components(self, factors: Sequence[Array]) -> list[_Component]:
        """The components of rank-first factors."""
        sides = ([self._side(row, n) for row in self._xp.unstack(f)] for n, f in enumerate(factors))
        return [_Component(each, {}) for each in zip(*sides, strict=True)]

    def factor(self, components: Sequence[_Component], mode: int) -> Array:
        """The rank-first factor of components."""
        return self._xp.stack([component.sides[mode].indices for component in components])

    def _side(self, indices: Array, mode: int) -> _Side:
        return _Side(indices, self._xp.take(indices, self._coords[mode]))

    def run(self, components: list[_Component], rank: int) -> _Fit:
        """Add components while ones are missed, up to `rank`, and improve them."""
        best, added = self._descended(components), list[_Component]()
        while len(components) + len(added) < rank and (new := self._new(best.components + added)):
            added += new
        best, failures = self._descended(best.components + added) if added else best, 0
        while failures < _PATIENCE and (new := self._new(best.components)):
            rival = self._descended(best.components + new)
            if len(kept := rival.components) > rank:
                kept = kept[: rival.weakest] + kept[rival.weakest + 1 :]
                rival = best if all(map(is_, kept, best.components)) else self._descended(kept)
            best, failures = (rival, 0) if rival.beats(best, self._weight) else (best, failures + 1)
        return best

    def _new(self, components: Sequence[_Component]) -> list[_Component]:
        """A further component for ones that these miss, if there are any."""
        xp, slices = self._xp, self._slices
        (missed,) = xp.nonzero(~reduce(or_, map(_Component.ones, components)))
        if not missed.shape[0]:
            return []
        coords = [xp.take(index, missed) for index in self._coords]
        rest = Objective(from_coordinates(self._backend, coords, slices.shape), self._weight)
        seeds = slices.beside(self._rng.integers(missed.shape[0], size=_SEEDS))
        cells = [
            xp.take(index, seeds)[:, None] == xp.arange(size, device=slices.device)
            for index, size in zip(coords, slices.shape, strict=True)
        ]
        modes = self._rng.permutation(len(cells)).tolist()
        best = rest.scored(rest.swept(cells, 2 * modes)[1:]).best_block()
        return self.components([slices.beside(best.gains > 0), *best.factors])

    def _descended(self, components: Sequence[_Component]) -> _Fit:
        """Refit one mode after another, until each is the best for all the others."""
        xp, order, settled, components = self._xp, len(self._coords), 0, list(components)
        depth = reduce(add, (xp.astype(each.ones(), xp.int16) for each in components))
        for step in range(_MAX_SWEEPS * order):
            mode, uses, settled = step % order, [], settled + 1
            others = [self.factor(components, n).mT for n in range(order) if n != mode]
            zones, factor = regions(self._backend, others), self.factor(components, mode)
            for r, old in enumerate(components):
                hits = self._free_ones(old, mode, depth)
                cells = self._free_cells(factor, zones, r, hits > 0)
                indices = gain(hits, cells, self._weight) > 0
                uses.append(xp.stack([hits, cells]) @ xp.astype(indices, hits.dtype))
                if xp.any(indices != old.sides[mode].indices):
                    sides = (*old.sides[:mode], self._side(indices, mode), *old.sides[mode + 1 :])
                    components[r] = new = _Component(sides, {mode: old.reach[mode]})
                    depth += xp.astype(new.ones(), xp.int16) - xp.astype(old.ones(), xp.int16)
                    factor, settled = self.factor(components, mode), 0
            self._progress.update(1)
            if settled == order:
                break
        cells = xp.sum(covered_weights(self._backend, factor.mT, zones))
        own_hits, own_cells = self._backend.to_numpy(xp.stack(uses, axis=1))
        weakest = gain(own_hits, own_cells, self._weight).argmin()
        return _Fit(components, int(xp.count_nonzero(depth)), int(cells), int(weakest))

    def _free_ones(self, component: _Component, mode: int, depth: Array) -> Array:
        """For each index of `mode`, the ones within the other sides that no other component covers.

        `depth` tells how many components cover each one.
        """
        xp, own = self._xp, component.sides[mode]
        if mode not in component.reach:
            (component.reach[mode],) = xp.nonzero(component.ones(without=mode))
        inside = component.reach[mode]
        alone = xp.take(depth, inside) == xp.astype(xp.take(own.ones, inside), xp.int16)
        index, terms = xp.take(self._coords[mode], inside), xp.astype(alone, self._slices.wide)
        return self._backend.sparse.segment_sum(index, terms, own.indices.shape[0])

    def _free_cells(self, factor: Array, zones: Regions, component: int, wanted: Array) -> Array:
        """For each `wanted` index, the cells of `component` that no other of `factor` covers."""
        xp = self._xp
        (rows,), (own,) = xp.nonzero(wanted), xp.nonzero(zones.patterns[:, component])
        patterns, weights = zones.taken(xp, own)
        others = patterns & (xp.arange(factor.shape[0], device=factor.device) != component)
        chosen = xp.take(factor, rows, axis=1).mT
        taken = covered_weights(self._backend, chosen, Regions(others, weights))
        return xp.sum(weights) - self._backend.sparse.scattered(rows, taken, wanted.shape)
