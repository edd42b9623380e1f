"""The local search of Boolean Tucker.

Alternating updates stall at groups that are unions of better ones. So each round cuts groups along
a block of false ones, adds groups for a block of missed ones, and then drops the least useful.
Where that is not enough, in data with many ones, a real-valued fit finds the groups.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from nmode.boolean import tucker_steps as steps
from nmode.boolean.centroids import SliceFits
from nmode.boolean.description_length import error_bits, factor_bits, subset_bits
from nmode.boolean.intake import BooleanData
from nmode.boolean.overlapping import SEEDS, fit_blocks, missed_blocks
from nmode.boolean.tucker_counts import Counter, Tucker
from nmode.boolean.tucker_relaxation import MAX_RELAXED_CORE, relaxed, shrunk
from nmode.progress import Progress
from nmode_backends import Array

_MAX_SWEEPS = 30
# Spare groups need only find their places before they are judged.
_SPARE_SWEEPS = 2
# A round fails if it saves less than this share of the cost.
_LEAST_GAIN = 0.005
# After failures, a round grows the model up to so many times before it drops groups.
_MAX_GROWTHS = 3
# The search ends once so many growths in a row have failed: the more, the less work each is.
_LEAST_PATIENCE, _MOST_PATIENCE, _SPARE_WORK = 6, 24, 2**27
# Choices go by their worth times a random number of this spread, so that no round repeats the last.
_SPREAD = 0.3
# The groups that a round adds to a mode that is full.
SPARE_GROUPS = 2
MAX_CORE_SIZE = 2**22
# Real-valued fits see at most so many cells, and end once so many in a row have failed.
_RELAXED_CELLS, _RELAXED_PATIENCE = 2**21, 8
# With fewer cells, or more of them for each one, the rounds do as well alone.
_FEW_CELLS, _CELLS_PER_ONE = 2**12, 64


class Candidate(NamedTuple):
    """A model, whether it covers each point, and the ones and the observed cells that it covers."""

    model: Tucker
    covered: Array
    hits: int
    cells: int


class Search:
    """Fits Boolean Tucker models to one tensor."""

    def __init__(
        self, data: BooleanData, samples: Any, rng: np.random.Generator, progress: Progress
    ) -> None:
        self._data, self._samples, self._rng, self._progress = data, samples, rng, progress
        self._objective, self._counter = data.objective, Counter(data.objective)

    def at_ranks(self, ranks: Sequence[int]) -> Candidate:
        """A model of at most these ranks, which costs no more than Boolean CP at the least."""

        def lacking(shape: Sequence[int]) -> int:  # not all at once, since every mode gets as many
            return min(int(np.subtract(ranks, shape).max()), max(ranks) // 4 + min(ranks))

        def reduced(fit: Candidate) -> Candidate:
            model = fit.model
            while modes := np.flatnonzero(np.greater(model.core.shape, ranks)).tolist():
                for mode in modes:
                    model = self._without_weakest(model, mode)
            return self._measured(self._descended(model))

        start = self._relaxed(self._from_cp(min(ranks), self._cost), ranks, self._cost, reduced)
        return self._best(start, self._cost, lacking, reduced)

    def shortest(self) -> Candidate:
        """A model, of any ranks, with a short description of the data."""

        def tidied(model: Tucker) -> Candidate:
            return self._measured(steps.without_unused(self._counter, model))

        def reduced(fit: Candidate) -> Candidate:
            fit = tidied(fit.model)
            for mode in self._rng.permutation(fit.model.core.ndim).tolist():
                while fit.model.core.shape[mode] > 1:
                    model = self._without_weakest(fit.model, mode)
                    rival = tidied(steps.with_best_factor(self._counter, model, mode))
                    if self._bits(rival) > self._bits(fit):
                        break
                    fit = rival
            return min(tidied(self._descended(fit.model)), fit, key=self._bits)

        rounds = partial(
            self._best, cost=self._bits, lacking=lambda s: max(s) // 4, reduced=reduced
        )
        best = rounds(self._from_cp(1, self._bits))
        rival = self._relaxed(best, best.model.core.shape, self._bits, reduced)
        return best if rival is best else rounds(rival)

    def _relaxed(
        self,
        best: Candidate,
        ranks: Sequence[int],
        cost: Callable[[Candidate], float],
        reduced: Callable[[Candidate], Candidate],
    ) -> Candidate:
        """The best of a model and of real-valued fits, each from the last one while that helps."""
        indices = self._sample()
        signs = self._counter.signs(indices)
        ranks = np.minimum(ranks, signs.shape).tolist()
        is_thin = _CELLS_PER_ONE * np.count_nonzero(signs > 0) <= np.count_nonzero(signs)
        if is_thin or signs.size < _FEW_CELLS or math.prod(ranks) > MAX_RELAXED_CORE:
            return best
        start: list[np.ndarray] = []
        last, failures = math.inf, 0
        while cost(best) and failures < _RELAXED_PATIENCE:
            weight = self._objective.weight
            core, *sides = relaxed(signs, ranks, weight, start, self._rng, self._progress)
            factors = []
            for side, index, repeats in zip(sides, indices, self._counter.repeats, strict=True):
                factors.append(np.zeros((len(side), len(repeats)), dtype=bool))
                factors[-1][:, index] = side
            rival = reduced(self._measured(self._descended(self._counter.model(core, factors))))
            if not start and cost(rival) == cost(best):  # found twice, from unrelated starts
                break
            failures = 0 if cost(rival) < cost(best) else failures + 1
            best = min(best, rival, key=cost)
            if cost(rival) < last:
                sides = [f.members[:, i] for f, i in zip(rival.model.factors, indices, strict=True)]
                start, last = [rival.model.core, *sides], cost(rival)
            else:
                start, last = [], math.inf
        return best

    def _sample(self) -> list[np.ndarray]:
        """For each mode, the indices with ones; if those are too many, some drawn by their ones."""
        ones = [self._counter.ones_by_index(n) for n in range(len(self._counter.coords))]
        used = [np.flatnonzero(counts) for counts in ones]
        if not self._counter.ones:
            return used
        sizes = shrunk([len(index) for index in used], _RELAXED_CELLS)
        return [
            self._rng.choice(index, size, replace=False, p=counts[index] / counts.sum())
            for index, size, counts in zip(used, sizes, ones, strict=True)
        ]

    def _best(
        self,
        best: Candidate,
        cost: Callable[[Candidate], float],
        lacking: Callable[[Sequence[int]], int],
        reduced: Callable[[Candidate], Candidate],
    ) -> Candidate:
        """Grow and reduce the model, and keep what costs no more, until that fails too often."""
        failures: list[int] = []
        while cost(best) and sum(failures) < self._patience(best.model):
            rival, growths = best, 1 + len(failures) % _MAX_GROWTHS
            for more in [lacking(best.model.core.shape), *[0] * (growths - 1)]:
                rival = self._measured(self._grown(rival, more))
            rival = reduced(rival)
            failures = [] if cost(rival) < (1 - _LEAST_GAIN) * cost(best) else [*failures, growths]
            best = min(rival, best, key=cost)
        return best

    def _patience(self, model: Tucker) -> int:
        work = (int(self._counter.coords[0].shape[0]) + 1) * sum(model.core.shape)
        return min(max(_SPARE_WORK // work, _LEAST_PATIENCE), _MOST_PATIENCE)

    def _cost(self, fit: Candidate) -> float:
        return self._objective.weight * (self._counter.ones - fit.hits) + (fit.cells - fit.hits)

    def _bits(self, fit: Candidate) -> float:
        core, factors = fit.model.core, [factor.members for factor in fit.model.factors]
        model_bits = subset_bits(core.size, int(core.sum())) + factor_bits(self._data, factors)
        return model_bits + error_bits(self._data, fit.hits, fit.cells)

    def _measured(self, model: Tucker) -> Candidate:
        return Candidate(model, *self._counter.covered(model))

    def _from_cp(self, rank: int, cost: Callable[[Candidate], float]) -> Candidate:
        fits = SliceFits(self._objective, self._progress)
        factors = fit_blocks(self._data, fits, rank, self._samples, self._rng).factors
        core = np.zeros((rank,) * len(factors), dtype=bool)
        np.fill_diagonal(core, True)
        start = self._counter.model(core, [*map(self._objective.slices.backend.to_numpy, factors)])
        return min(map(self._measured, (self._descended(start), start)), key=cost)

    def _descended(self, model: Tucker, sweeps: int = _MAX_SWEEPS) -> Tucker:
        """Refit the core and each factor in turn, until each is the best for the rest."""
        parts, settled = 1 + model.core.ndim, 0
        for step in range(sweeps * parts):
            before = model
            if step % parts:
                model = steps.with_best_factor(self._counter, model, step % parts - 1)
            else:
                model = steps.with_best_core(self._counter, model)
            self._progress.update(1)
            if (settled := settled + 1 if model is before else 0) == parts:
                break
        return model

    def _without_weakest(self, model: Tucker, mode: int) -> Tucker:
        scales = np.exp(_SPREAD * self._rng.standard_normal(model.core.shape[mode]))
        return steps.without_weakest(self._counter, model, mode, scales)

    def _grown(self, fit: Candidate, more: int) -> Tucker:
        """The model with spare groups, and up to `more` further ones if its core allows."""
        model = self._split(fit.model)
        count = more + SPARE_GROUPS - (model is not fit.model)
        while count and np.prod(np.add(model.core.shape, count), dtype=float) > MAX_CORE_SIZE:
            count -= 1
        found = missed_blocks(self._objective, fit.covered, self._objective.weight, self._rng)
        if count and found:
            worth, distinct = np.unique(found.gains.clip(min=0).sum(axis=1), return_index=True)
            order = np.argsort(-worth * self._rng.lognormal(0, _SPREAD, len(worth)))
            found = found.take(distinct[order[:count]])
            others = map(self._objective.slices.backend.to_numpy, found.factors)
            model = steps.with_blocks(self._counter, model, [found.gains > 0, *others])
        return self._descended(model, _SPARE_SWEEPS)

    def _split(self, model: Tucker) -> Tucker:
        """Grow blocks of false ones within the model's blocks, and cut along the worst."""
        objective, slices, rng = self._objective, self._objective.slices, self._rng
        if not len(entries := np.argwhere(model.core)) or model.core.size * 2 > MAX_CORE_SIZE:
            return model
        entries = entries[rng.integers(len(entries), size=SEEDS)]
        boxes = [f.members[groups] for f, groups in zip(model.factors, entries.T, strict=True)]
        parts = [slices.beside(_one_of_each(box, rng)) for box in boxes]
        for mode in 2 * rng.permutation(len(boxes)).tolist():
            losing = objective.losing([*parts[:mode], *parts[mode + 1 :]], mode)
            parts[mode] = losing & slices.beside(boxes[mode])
        gains = objective.scored(parts[1:]).gains.clip(max=0) * boxes[0]
        worst = int((gains.sum(axis=1) * rng.lognormal(0, _SPREAD, SEEDS)).argmin())
        if not gains[worst].any():
            return model
        part = [gains[worst] < 0, *(slices.backend.to_numpy(p[worst, :]) for p in parts[1:])]
        return steps.with_split(self._counter, model, entries[worst], part)


def _one_of_each(members: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Keep one True of each row, drawn at random."""
    kept = np.zeros_like(members)
    for row, index in zip(kept, map(np.flatnonzero, members), strict=True):
        row[rng.choice(index, min(len(index), 1))] = True
    return kept
