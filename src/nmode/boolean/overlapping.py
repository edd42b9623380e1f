"""Boolean CP: components that may overlap, found by local search from a clustering."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial, reduce
from operator import add, and_, is_, itemgetter, or_
from typing import Any, Literal, NamedTuple

import numpy as np

from nmode import checks
from nmode.boolean.centroids import Centroids, Objective, SliceFits
from nmode.boolean.clustering import cluster, drawn
from nmode.boolean.data import checked_data
from nmode.boolean.description_length import error_bits, factor_bits
from nmode.boolean.intake import LEAST_WEIGHT, BooleanData, from_coordinates, held_as_slices
from nmode.boolean.slices import gain
from nmode.models.boolean import BooleanCP
from nmode.models.coverage import Regions, covered_weights, regions
from nmode.progress import Progress
from nmode_backends import Array

_MAX_SWEEPS = 30
# The search ends after this many exchanges of a component in a row have not helped.
_PATIENCE = 3
# A new component is the best of those that grow from this many ones that are not covered.
SEEDS = 32
# For "mdl", so many of the weakest components are dropped on trial, as others may take them over.
_DROPS = 6
MAX_RANK = 10**4


def boolean_cp(
    x: Any,
    rank: int | Literal["mdl"],
    *,
    mask: Any = None,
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
        x: Booleans, or zeros and ones, with two or more modes; dense or sparse. NaN is a hole.
        rank: The number of components. Any that the data does not need are empty. "mdl"
            chooses the number with the shortest description of x.
        mask: True where x is observed. Holes cost nothing, whatever the model puts there.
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
    x, labels = checked_data(x, "x", mask)
    x = x.with_shorter_list()  # the search visits each listed cell
    if isinstance(rank, str):
        if rank != "mdl":
            raise ValueError(f"rank must be an integer or 'mdl', got {rank!r}")
    elif (rank := checks.integer(rank, "rank", 1)) > MAX_RANK:
        raise ValueError(f"rank must be at most the limit of {MAX_RANK}, got {rank}")
    mode = checks.mode(mode, x.ndim, names=labels.mode_names)
    with Progress("boolean_cp", None, progress) as bar, held_as_slices(x, mode, weight) as data:
        fits, rng = SliceFits(data.objective, bar), checks.generator(seed)
        if isinstance(rank, str):
            best = _shortest_blocks(data, fits, samples, rng)
        else:
            best = fit_blocks(data, fits, rank, samples, rng)
        factors = data.model_factors(best.factors[0], best.factors[1:])
        return BooleanCP(factors, info=data.info(best.hits, best.cells), **labels._asdict())


class Blocks(NamedTuple):
    """Rank-first factors, with the ones and the observed cells that their blocks cover."""

    factors: list[Array]
    hits: int
    cells: int


def fit_blocks(
    data: BooleanData, fits: SliceFits, rank: int, samples: Any, rng: np.random.Generator
) -> Blocks:
    """The Boolean CP of one rank."""
    objective, slices, xp = data.objective, data.objective.slices, data.objective.slices.xp
    draws = drawn(data, min(rank, data.shape[data.order[0]]), samples, rng)
    start = cluster(fits, draws, refine=True)
    search = _Search(objective, objective.weight, rng, fits.progress)
    best = search.run(search.components([slices.beside(start.members), *start.factors]), rank)
    if len(best.components) < rank and best.cells > best.hits:
        # No one is missed, so the spare components can only help by replacing false ones.
        strict = _Search(objective, LEAST_WEIGHT, rng, fits.progress).run(best.components, rank)
        best = strict if strict.beats(best, objective.weight) else best
    blocks, spare = search.blocks(best), rank - len(best.components)
    factors = [xp.concat([f, *[xp.zeros_like(f[:1, :])] * spare]) for f in blocks.factors]
    return blocks._replace(factors=factors)


def _shortest_blocks(
    data: BooleanData, fits: SliceFits, samples: Any, rng: np.random.Generator
) -> Blocks:
    """Double the rank, and drop components while that saves bits, until many of them go."""
    search, results = _Search(data.objective, data.objective.weight, rng, fits.progress), []

    def bits(fit: _Cover) -> float:
        return factor_bits(data, search.blocks(fit).factors) + error_bits(data, fit.hits, fit.cells)

    def smaller(fit: _Cover) -> Iterator[_Cover]:
        """Without all that cost more bits than they save; then without each of the weakest."""
        own = [factor_bits(data, [s.indices[None, :] for s in c.sides]) for c in fit.components]
        without = [error_bits(data, fit.hits - h, fit.cells - c) for h, c in fit.alone.T.tolist()]
        saved = np.subtract(without, own) - error_bits(data, fit.hits, fit.cells)
        for dropped in [np.flatnonzero(saved <= 0), *saved.argsort(kind="stable")[:_DROPS, None]]:
            if 0 < len(dropped) < len(saved):
                yield search.descended(
                    [c for r, c in enumerate(fit.components) if r not in dropped]
                )

    for rank in (2**power for power in range(1, MAX_RANK.bit_length())):
        start = fit_blocks(data, fits, rank, samples, rng)
        rivals = iter([search.descended(search.components(start.factors))])
        least = math.inf
        while (rival := next(rivals, None)) is not None:
            if (length := bits(rival)) < least:
                best, least, rivals = rival, length, smaller(rival)
        results.append((least, search.blocks(best)))
        if rank - len(best.components) >= max(rank // 4, _DROPS):
            break
    return min(results, key=itemgetter(0))[1]


def missed_blocks(
    objective: Objective, covered: Array, weight: float, rng: np.random.Generator
) -> Centroids | None:
    """Blocks that grow from ones that are not `covered`, a mask of the points, if there are any."""
    slices, xp, (points, ones) = objective.slices, objective.slices.xp, objective.points
    (missed,) = xp.nonzero(~covered[:ones])
    if not missed.shape[0]:
        return None
    coords = [xp.take(index, missed) for index in points]
    left = from_coordinates(slices.backend, coords, slices.shape)
    rest = Objective(left, weight, holes=objective.holes)
    seeds = slices.beside(rng.integers(missed.shape[0], size=SEEDS))
    cells = [
        xp.take(index, seeds)[:, None] == xp.arange(size, device=slices.device)
        for index, size in zip(coords, slices.shape, strict=True)
    ]
    return rest.scored(rest.swept(cells, 2 * rng.permutation(len(cells)).tolist())[1:])


class _Side(NamedTuple):
    """A component's indices in one mode, and whether each point has one of them."""

    indices: Array
    points: Array


class _Component(NamedTuple):
    """A side for each mode and, once asked for, the points within all sides but that one."""

    sides: tuple[_Side, ...]
    reach: dict[int, Array]

    def points(self, without: int | None = None) -> Array:
        return reduce(and_, (side.points for n, side in enumerate(self.sides) if n != without))


class _Cover(NamedTuple):
    """Components, the ones and the cells that they cover, and those that each covers alone."""

    components: list[_Component]
    hits: int
    cells: int
    alone: np.ndarray

    def weakest(self, weight: float) -> int:
        return int(gain(self.alone[0], self.alone[1], weight).argmin())

    def beats(self, other: "_Cover", weight: float) -> bool:
        return bool(gain(self.hits - other.hits, self.cells - other.cells, weight) > 0)


class _Search:
    """Local search over points: the ones of the data and, after them, what its `Holes` list."""

    def __init__(
        self, objective: Objective, weight: float, rng: np.random.Generator, progress: Progress
    ) -> None:
        self._slices, self._holes, self._weight = objective.slices, objective.holes, weight
        self._xp, self._backend = self._slices.xp, self._slices.backend
        self._coords, self._ones = objective.points
        self._objective, self._rng, self._progress = objective, rng, progress

    def components(self, factors: Sequence[Array]) -> list[_Component]:
        """The components of rank-first factors."""
        sides = ([self._side(row, n) for row in self._xp.unstack(f)] for n, f in enumerate(factors))
        return [_Component(each, {}) for each in zip(*sides, strict=True)]

    def factor(self, components: Sequence[_Component], mode: int) -> Array:
        """The rank-first factor of components."""
        return self._xp.stack([component.sides[mode].indices for component in components])

    def blocks(self, fit: _Cover) -> Blocks:
        """A fit with its components as factors."""
        factors = [self.factor(fit.components, n) for n in range(len(self._coords))]
        return Blocks(factors, fit.hits, fit.cells)

    def _side(self, indices: Array, mode: int) -> _Side:
        return _Side(indices, self._xp.take(indices, self._coords[mode]))

    def run(self, components: list[_Component], rank: int) -> _Cover:
        """Add components while ones are missed, up to `rank`, and improve them."""
        best, added = self.descended(components), list[_Component]()
        while len(components) + len(added) < rank and (new := self._new(best.components + added)):
            added += new
        best, failures = self.descended(best.components + added) if added else best, 0
        while failures < _PATIENCE and (new := self._new(best.components)):
            rival = self.descended(best.components + new)
            if len(kept := rival.components) > rank:
                weakest = rival.weakest(self._weight)
                kept = kept[:weakest] + kept[weakest + 1 :]
                rival = best if all(map(is_, kept, best.components)) else self.descended(kept)
            best, failures = (rival, 0) if rival.beats(best, self._weight) else (best, failures + 1)
        return best

    def _new(self, components: Sequence[_Component]) -> list[_Component]:
        """A further component for ones that these miss, if there are any."""
        covered = reduce(or_, map(_Component.points, components))
        if not (found := missed_blocks(self._objective, covered, self._weight, self._rng)):
            return []
        best = found.best_block()
        return self.components([self._slices.beside(best.gains > 0), *best.factors])

    def descended(self, components: Sequence[_Component]) -> _Cover:
        """Refit one mode after another, until each is the best for all the others."""
        xp, order, settled, components = self._xp, len(self._coords), 0, list(components)
        depth = reduce(add, (xp.astype(each.points(), xp.int16) for each in components))
        for step in range(_MAX_SWEEPS * order):
            mode, uses, settled = step % order, [], settled + 1
            others = [self.factor(components, n).mT for n in range(order) if n != mode]
            other_regions = cache(partial(regions, self._backend, others))
            factor = self.factor(components, mode)
            for r, old in enumerate(components):
                hits, listed = self._free_points(old, mode, depth)
                cells = self._observed(
                    listed, partial(self._free_cells, factor, other_regions, r, hits)
                )
                indices = gain(hits, cells, self._weight) > 0
                uses.append(xp.stack([hits, cells]) @ xp.astype(indices, hits.dtype))
                if xp.any(indices != old.sides[mode].indices):
                    sides = (*old.sides[:mode], self._side(indices, mode), *old.sides[mode + 1 :])
                    components[r] = new = _Component(sides, {mode: old.reach[mode]})
                    depth += xp.astype(new.points(), xp.int16) - xp.astype(old.points(), xp.int16)
                    factor, settled = self.factor(components, mode), 0
            self._progress.update(1)
            if settled == order:
                break
        hits = int(xp.count_nonzero(depth[: self._ones]))
        cells = self._observed(
            int(xp.count_nonzero(depth)) - hits,
            lambda: int(xp.sum(covered_weights(self._backend, factor.mT, other_regions()))),
        )
        alone = self._backend.to_numpy(xp.stack(uses, axis=1)).astype(np.int64)
        return _Cover(components, hits, cells, alone)

    def _observed(self, listed: Any, cells: Callable[[], Any]) -> Any:
        return cells() if self._holes is None else self._holes.observed(listed, cells)

    def _free_points(self, component: _Component, mode: int, depth: Array) -> tuple[Array, Array]:
        """For each index of `mode`, the ones and the listed cells that only `component` can cover.

        `depth` tells how many components cover each point.
        """
        xp, own = self._xp, component.sides[mode]
        if mode not in component.reach:
            (component.reach[mode],) = xp.nonzero(component.points(without=mode))
        inside = component.reach[mode]
        alone = xp.take(depth, inside) == xp.astype(xp.take(own.points, inside), xp.int16)
        index, terms = xp.take(self._coords[mode], inside), xp.astype(alone, self._slices.wide)
        size = own.indices.shape[0]
        if self._holes is not None:
            index = index + size * xp.astype(inside >= self._ones, index.dtype)
        sums = self._backend.sparse.segment_sum(index, terms, 2 * size)
        return sums[:size], sums[size:]

    def _free_cells(
        self, factor: Array, regions_of: Callable[[], Regions], component: int, hits: Array
    ) -> Array:
        """For each index with `hits`, the cells of `component` that no other of `factor` covers."""
        xp, other_regions = self._xp, regions_of()
        (rows,), (own,) = xp.nonzero(hits), xp.nonzero(other_regions.patterns[:, component])
        patterns, weights = other_regions.taken(xp, own)
        others = patterns & (xp.arange(factor.shape[0], device=factor.device) != component)
        chosen = xp.take(factor, rows, axis=1).mT
        taken = covered_weights(self._backend, chosen, Regions(others, weights))
        return xp.sum(weights) - self._backend.sparse.scattered(rows, taken, hits.shape)
