"""The race that gives a default fit its start.

Many starts run a heat side by side on a small Tucker core, where they cost little more than one.
If the leaders disagree they run on in a final, and its winner starts the fit. Data with holes has
no core, and at a high order the core is larger than the data. Then fewer starts run, on the data.
"""

import math
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from nmode.algebra.arrays import adjoint, real_dot
from nmode.algebra.products import multiply_modes
from nmode.cp import overfactoring, starts
from nmode.cp.accelerated import AcceleratedALS
from nmode.cp.als import Start
from nmode.cp.core import Core, core_shape, filled_core, leading_core, tucker_core
from nmode.cp.knockout import level_with_best
from nmode.cp.overfactoring import SPARE, without_least_missed
from nmode.cp.problem import Problem
from nmode.cp.ridge import component_weights
from nmode.fitting.driver import Observers, Record, Stopping, iterate, read
from nmode.operands.base import Operand
from nmode.operands.in_memory import in_memory_operand
from nmode.progress import Progress
from nmode_backends import Array, DType

# There are as many starts as make this many multiplications a pass, where Python's overhead ends.
_WORK = 10**7
_FEWEST, _MOST_ON_DATA, _MOST_ON_CORE, _FINALISTS = 3, 8, 32, 8
_FOR_EACH_COMPONENT = 4  # more components have more local minima
_ROW_COST = 100  # of a row's own solve, in entries of the data
# The most sweeps with spare components, after dropping each, in the heat and in the final.
_SPARE_SWEEPS, _MENDING_SWEEPS, _HEAT_SWEEPS, _FINAL_SWEEPS, _SWEEPS_ON_DATA = 15, 2, 25, 15, 5
_TOL, _PLAIN_SWEEPS = 3e-5, 3
# Beside components of about the data's norm, a heat may overlook those lighter than this.
_UNNOTICED = 3e-3
# With under this share of holes, starts first race on a core of the data with zeros in them.
_STRAY = 0.01
# Each start sees the singular values to its own power, from these over the order. At -1,
# orthogonal components would all weigh the same. Weak ones are found best a little beyond that.
_WHITENING = (-1.35, -0.9)


class Outcome(NamedTuple):
    """The winner's factors, how many starts ran, and for each tensor how many agreed with it."""

    factors: list[Array]
    starts: int
    agreed: np.ndarray


class Standing(NamedTuple):
    """Factors (starts, *batch, R, I_n), and the roots of their objectives (starts, tensors)."""

    factors: list[Array]
    errors: np.ndarray

    @property
    def at_best(self) -> np.ndarray:
        """Which starts agree with the best of their tensor."""
        return level_with_best(self.errors)


@dataclass(frozen=True)
class Race:
    """The race of one problem. No part of it has more than `max_iter` sweeps."""

    problem: Problem
    rank: int
    max_iter: int
    rng: np.random.Generator
    progress: Progress
    watch: overfactoring.Watch

    def run(self, core: Core | None) -> Outcome:
        """Run the race. `core` is the data's, if the fit has one anyway."""
        problem, data = self.problem, self.problem.operand
        if math.prod(core_shape(data.shape, self.rank)) > max(data.pass_cost, 2**16):
            return self._on_data()
        if not data.is_uneven:
            return self._on_core(core or tucker_core(data, self.rank))
        if data is not data.unweighted:
            return self._on_data()
        zero_filled = replace(self, problem=replace(problem, strength=None), rng=deepcopy(self.rng))
        holes = 1 - problem.observed_shares
        if (complete := holes == 0).any():  # these get the race that they would get alone
            theirs, others = zero_filled._on_core(tucker_core(data, self.rank)), self._on_data()
            factors = starts.either(data, complete, theirs.factors, others.factors)
            agreed = np.where(complete, theirs.agreed, others.agreed)
            return Outcome(factors, max(theirs.starts, others.starts), agreed)
        if not data.batch and holes < _STRAY and (core := leading_core(data, self.rank)):
            outcome = zero_filled._on_core(core)
            if _most_in_holes(problem, outcome.factors) < 2 * _STRAY:  # the zeros made none
                return outcome
            return zero_filled._on_core(filled_core(data, self.rank))
        return self._on_data()

    def among(self, problem: Problem, entrants: list[list[Array]]) -> Outcome:
        """A heat of given starts, on another problem of the same data."""
        stacked = [problem.operand.xp.stack(parts) for parts in zip(*entrants, strict=True)]
        standing = _side_by_side(
            partial(self._scored, 2 * _SWEEPS_ON_DATA, False), problem, stacked
        )
        winner = [rows[0, ...] for rows in self._leaders(standing, 1)]
        return Outcome(winner, len(entrants), standing.at_best.sum(axis=0))

    def _on_data(self) -> Outcome:
        problem, data, wide = self.problem, self.problem.operand, self.rank + SPARE
        columns = wide * (wide + 3) // 2 if data.is_uneven else wide
        work = columns * (data.pass_cost + _ROW_COST * sum(data.shape)) // 2
        count = min(max(_WORK // work, _FEWEST), _MOST_ON_DATA)

        def heat(part: Problem, factors: list[Array]) -> list[Array]:
            factors = overfactoring.fitted_and_pruned(part, factors, self.max_iter, self.watch)
            return self._scored(_SWEEPS_ON_DATA, True, part, factors)

        entrants = overfactoring.first_factors(problem, self.rank, self.rng, count)
        standing = _side_by_side(heat, problem, entrants)
        return Outcome(self._winner(problem, standing), count, standing.at_best.sum(axis=0))

    def _on_core(self, core: Core) -> Outcome:
        rank, small, xp, bases = self.rank, core.operand, core.operand.xp, []
        shape = self.problem.operand.shape if self.problem.nonnegative else small.shape
        if self.problem.nonnegative:  # signs are constrained outside the core
            bases = [b if b is None else xp.astype(b, small.dtype) for b in core.bases]
        problem = replace(self.problem, operand=small, bases=bases)
        work = (rank + SPARE) * (small.pass_cost + 10 * rank * sum(shape))
        count = min(max(_WORK // work, _FEWEST), _FOR_EACH_COMPONENT * rank, _MOST_ON_CORE)

        entrants = starts.random_factors(small, rank + SPARE, self.rng, count, shape)
        # Where the rank is all that the data has, spare components only blur the others.
        widths = np.where(np.arange(count) % 5 == 2, rank, rank + SPARE)
        used = _for_each_tensor(small, np.arange(rank + SPARE) < widths[:, None], small.dtype)
        powers = np.linspace(*_WHITENING, count) / len(shape)
        powers = _for_each_tensor(small, powers, small.energy.dtype)
        standing = _side_by_side(self._heat, problem, [*entrants, used, powers])
        agreed = standing.at_best.sum(axis=0)
        if (disputed := agreed < min(count, _FINALISTS)).any():
            leaders = self._leaders(standing, _FINALISTS)
            final = _side_by_side(partial(self._scored, _FINAL_SWEEPS, True), problem, leaders)
            errors = np.where(disputed, final.errors, np.sort(standing.errors, 0)[:_FINALISTS])
            standing = Standing(starts.either(small, disputed, final.factors, leaders), errors)
            agreed = np.maximum(standing.at_best.sum(axis=0), agreed * standing.at_best[0])
        winner = self._winner(problem, standing)
        winner = [xp.astype(rows, core.dtype) for rows in winner] if bases else core.left(winner)
        return Outcome(winner, count, agreed)

    def _heat(self, problem: Problem, arrays: list[Array]) -> list[Array]:
        *factors, used, powers = arrays
        enough = _Entrants.interval * self.rank  # few components sort themselves out soon
        sweeps = min(enough - _Entrants.interval, _SPARE_SWEEPS) or _MENDING_SWEEPS
        factors, plain = [rows * used[..., None] for rows in factors], problem.unpenalized()
        if problem.nonnegative:
            factors = starts.with_best_signs(plain, starts.feasible(plain, factors, []))
            factors = self._swept(plain, factors, sweeps, Start.RAW)
        else:
            factors = self._whitened_fit(plain, factors, powers, sweeps)
        for _ in range(SPARE - 1):
            factors = self._swept(plain, without_least_missed(plain, factors), _MENDING_SWEEPS)
        factors = without_least_missed(problem, factors)
        return self._scored(min(enough, _HEAT_SWEEPS), False, problem, factors)

    def _whitened_fit(
        self, problem: Problem, factors: list[Array], powers: Array, sweeps: int
    ) -> list[Array]:
        """Fit the core with its singular values raised to each start's power, and undo that.

        A change of basis keeps a CP structure. This one brings out weak components, and pulls
        collinear ones apart.
        """
        core, xp, forth, back = problem.operand, problem.operand.xp, [], []
        for mode in range(len(factors)):
            squares, vectors = xp.linalg.eigh(core.gram(mode))
            values = xp.sqrt(xp.abs(squares) + 100 * core.eps)  # smaller ones are rounding
            gains = xp.astype(values ** powers[:, None], core.dtype)[:, None, :]
            forth.append((vectors * gains) @ adjoint(xp, vectors))
            back.append((vectors / gains) @ adjoint(xp, vectors))
        copies = xp.broadcast_to(core.project([None] * len(forth)), (powers.shape[0], *core.shape))
        white = in_memory_operand(core.backend, multiply_modes(core.backend, copies, forth), (), 1)
        factors = self._swept(problem.on(white), factors, sweeps, Start.RAW)
        factors[0] = factors[0] * xp.astype(white.scale, core.dtype)[:, None, None]
        return [rows @ matrix.mT for rows, matrix in zip(factors, back, strict=True)]

    def _swept(
        self,
        problem: Problem,
        factors: list[Array],
        sweeps: int,
        start: Start = Start.NEAR,
        newton: bool = False,
        precise: bool = False,
    ) -> list[Array]:
        self.progress.update(0, "finding a start")
        eps, precise = problem.operand.eps, precise and problem.operand is self.problem.operand
        solver = _Entrants(problem, factors, _TOL if precise else None, start, newton=newton)
        stopping = Stopping(_TOL, min(sweeps, self.max_iter), 4 * eps if precise else 10 * eps**0.5)
        unseen = Observers(Progress("", None, show=False))
        return iterate(solver, stopping, Record(math.prod(factors[0].shape[:-2])), unseen)

    def _scored(
        self, sweeps: int, newton: bool, problem: Problem, factors: list[Array]
    ) -> list[Array]:
        """The factors after some sweeps, and then their objectives."""
        factors, mode = self._swept(problem, factors, sweeps, newton=newton), problem.free[0]
        (equations,) = problem.equations(factors, [mode])
        squared_error = problem.squared_error(equations, factors[mode])
        return [*factors, problem.objective(squared_error, factors)]

    def _leaders(self, standing: Standing, count: int) -> list[Array]:
        """The best starts of each tensor, in order."""
        data, xp = self.problem.operand, self.problem.operand.xp
        order = np.argsort(standing.errors, axis=0, kind="stable")[:count]
        items = (order * order.shape[1] + np.arange(order.shape[1])).ravel()
        chosen = data.backend.from_numpy(items, data.device)
        flat = (
            xp.take(xp.reshape(f, (-1, *f.shape[-2:])), chosen, axis=0) for f in standing.factors
        )
        return [xp.reshape(f, (len(order), *data.batch, *f.shape[-2:])) for f in flat]

    def _winner(self, problem: Problem, standing: Standing) -> list[Array]:
        """The best start, unless it has missed a component.

        Its small error may be one too weak for a heat to notice, or the ridge may have taken one.
        """
        best = [rows[0, ...] for rows in self._leaders(standing, 1)]
        if problem.nonnegative:
            best = self.among(problem, [best, self._relaxed(problem, best)]).factors
        suspect = standing.errors.min(axis=0) < _UNNOTICED
        if problem.strength is not None:
            weights = component_weights(problem, best)
            suspect |= weights.min(axis=1) < _UNNOTICED * standing.errors.min(axis=0)
        if not suspect.any() or self.rank == 1:
            return best
        grown = self._grown(problem)
        if problem.operand is self.problem.operand:
            scores = [problem.objective(problem.squared_residual(f), f) for f in (grown, best)]
        else:
            scores = [self._scored(0, False, problem, f)[-1] for f in (grown, best)]
        # Of two exact fits, the grown one has no spare components that cancel.
        rounding = problem.operand.eps ** (2 if problem.operand is self.problem.operand else 1)
        better = np.subtract(*read(scores)) < 100 * rounding
        return (
            starts.either(problem.operand, suspect & better, grown, best) if better.any() else best
        )

    def _relaxed(self, problem: Problem, factors: list[Array]) -> list[Array]:
        """The fit with free signs, clipped.

        Where components overlap, non-negative sweeps creep along a valley so flat that they seem
        to have settled. Gauss-Newton steps cross it, but only without bounds.
        """
        free = self._swept(replace(problem, nonnegative=()), factors, _FINAL_SWEEPS, newton=True)
        xp, signed = problem.operand.xp, enumerate(free)
        return [xp.clip(rows, min=0) if n in problem.nonnegative else rows for n, rows in signed]

    def _grown(self, problem: Problem) -> list[Array]:
        """Add one component at a time, once the stronger ones are fitted to their last digits."""
        operand = problem.operand
        shape = self.problem.operand.shape if problem.bases else operand.shape
        random = starts.random_factors(operand, self.rank, self.rng, shape=shape)
        random = starts.feasible(problem, random, operand.unobserved_slices())
        factors = [rows[..., :0, :] for rows in random]
        for r in range(self.rank):
            new = [rows[..., r : r + 1, :] for rows in random]
            factors = starts.unexplained(problem, factors, new)[0]
            factors = self._swept(problem.unpenalized(), factors, _PLAIN_SWEEPS)
            factors = self._swept(problem, factors, _FINAL_SWEEPS, newton=True, precise=True)
        return factors


class _Entrants(AcceleratedALS):
    """Starts that are looked at as seldom on the host as on a device, so that the same one wins."""

    interval = 5


def _most_in_holes(problem: Problem, factors: list[Array]) -> float:
    """The largest share that a component has of its squared norm in the holes."""
    xp, units = problem.operand.xp, [starts.unit_rows(problem.operand, rows) for rows in factors]
    (grams,) = problem.operand.normal_matrices(units, [0])
    seen = real_dot(xp, units[0], xp.linalg.diagonal(grams).mT * units[0])
    return float(1 - read([seen]).min())


def _for_each_tensor(operand: Operand, values: np.ndarray, dtype: DType) -> Array:
    """Host values of the starts, as (starts, *batch, ...)."""
    xp, array = operand.xp, operand.backend.from_numpy(values, operand.device, dtype)
    shape = (len(values), *operand.batch, *values.shape[1:])
    return xp.broadcast_to(array[:, None, ...], shape) if operand.batch else array


def _side_by_side(
    run: Callable[[Problem, list[Array]], list[Array]], problem: Problem, arrays: Sequence[Array]
) -> Standing:
    """Run as many starts at once as memory allows, with one axis for them and the batch."""
    operand, xp, count = problem.operand, problem.operand.xp, arrays[0].shape[0]
    size, tensors = starts.at_once(operand, arrays[0].shape[-2]), math.prod(operand.batch)
    results = []
    for first in range(0, count, size):
        group, part = min(size, count - first), problem
        if operand.batch and group > 1:
            copies = np.tile(np.arange(tensors), group)
            part = problem.take(operand.backend.from_numpy(copies, operand.device))
        own = [a[first : first + group, ...] for a in arrays]
        own = [xp.reshape(a, (group * tensors, *a.shape[1 + len(operand.batch) :])) for a in own]
        results.append(run(part, own))
    *factors, objectives = (xp.concat(parts) for parts in zip(*results, strict=True))
    factors = [xp.reshape(rows, (count, *operand.batch, *rows.shape[1:])) for rows in factors]
    return Standing(factors, np.sqrt(read([objectives]).reshape(count, tensors)))
