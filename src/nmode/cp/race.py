"""The race that gives a default fit its start.

Many starts run a heat side by side on a small Tucker core, where they cost little more than one.
If the leaders disagree they run on in a final, and its winner starts the fit. Data with holes has
no core, and at a high order the core is larger than the data. Then fewer starts run, on the data.
"""

import math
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
from nmode.cp.core import Core, core_shape, filled_core, tucker_core
from nmode.cp.knockout import Field, Knockout, in_groups, objectives
from nmode.cp.overfactoring import SPARE, without_least_missed
from nmode.cp.problem import Problem
from nmode.cp.ridge import component_weights
from nmode.fitting.driver import read
from nmode.operands.base import Operand
from nmode.operands.few_holes import are_few
from nmode.operands.in_memory import in_memory_operand
from nmode.progress import Progress
from nmode_backends import Array, DType

# There are as many starts as make this many multiplications a pass, where Python's overhead ends.
_WORK = 10**7
# Fewer cannot show agreement. Those on the data are no more than the finalists on a core.
_FEWEST, _FINALISTS, _MOST = 3, 8, 32
_FOR_EACH_COMPONENT = 4  # more components have more local minima
_ROW_COST = 100  # of a row's own solve, in entries of the data
# The sweeps that mend a dropped component, and the most of a round and of a heat on a core.
_MENDING, _ROUND, _HEAT = 2, 15, 25
_TOL = 3e-5  # well below the differences that decide a race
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
    agreed: np.ndarray | int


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
        if not data.batch and holes < _STRAY and are_few(data.missing, math.prod(data.shape)):
            outcome = zero_filled._on_core(tucker_core(data, self.rank))
            if _most_in_holes(problem, outcome.factors) < 2 * _STRAY:  # the zeros made none
                return outcome
            return zero_filled._on_core(filled_core(data, self.rank))
        return self._on_data()

    def among(self, problem: Problem, entrants: list[list[Array]]) -> Outcome:
        """A heat of given starts, on another problem of the same data."""
        stacked = [problem.operand.xp.stack(parts) for parts in zip(*entrants, strict=True)]
        field = in_groups(partial(self._swept, sweeps=2 * _Entrants.interval), problem, stacked)
        return Outcome(field.winner, len(entrants), field.agreed())

    def _on_data(self) -> Outcome:
        problem, data, wide = self.problem, self.problem.operand, self.rank + SPARE
        columns = wide * (wide + 3) // 2 if data.is_uneven else wide
        work = columns * (data.pass_cost + _ROW_COST * sum(data.shape)) // 2
        count = min(max(_WORK // work, _FEWEST), _FINALISTS)

        def heat(part: Problem, factors: list[Array]) -> list[Array]:
            factors = overfactoring.fitted_and_pruned(part, factors, self.max_iter, self.watch)
            return self._swept(part, factors, _Entrants.interval, newton=True)

        entrants = overfactoring.first_factors(problem, self.rank, self.rng, count)
        field = in_groups(heat, problem, entrants)
        return Outcome(self._winner(problem, field), count, field.agreed())

    def _on_core(self, core: Core) -> Outcome:
        rank, small, xp, bases = self.rank, core.operand, core.operand.xp, []
        shape = self.problem.operand.shape if self.problem.nonnegative else small.shape
        if self.problem.nonnegative:  # signs are constrained outside the core
            bases = [b if b is None else xp.astype(b, small.dtype) for b in core.bases]
        problem = replace(self.problem, operand=small, bases=bases)
        work = (rank + SPARE) * (small.pass_cost + 10 * rank * sum(shape))
        count = min(max(_WORK // work, _FEWEST), _FOR_EACH_COMPONENT * rank, _MOST)

        entrants = starts.random_factors(small, rank + SPARE, self.rng, count, shape)
        # Where the rank is all that the data has, spare components only blur the others.
        widths = np.where(np.arange(count) % 5 == 2, rank, rank + SPARE)
        used = _for_each_tensor(small, np.arange(rank + SPARE) < widths[:, None], small.dtype)
        powers = np.linspace(*_WHITENING, count) / len(shape)
        powers = _for_each_tensor(small, powers, small.energy.dtype)
        field = in_groups(self._heat, problem, [*entrants, used, powers])
        agreed = field.agreed()
        if np.any(disputed := np.less(agreed, min(count, _FINALISTS))):
            leaders, earlier = field.leaders(_FINALISTS), field.errors[:_FINALISTS]
            final = in_groups(partial(self._swept, sweeps=_ROUND, newton=True), problem, leaders)
            # Those who agreed with the leader of the heat still count, if it is not overtaken.
            kept = np.argmin(final.order, axis=0) < final.agreed()
            agreed = np.where(disputed, np.maximum(final.agreed(), agreed * kept), agreed)
            factors = starts.either(small, disputed, final.factors, leaders)
            field = Field(factors, np.where(disputed, final.errors, earlier), final.order)
        winner = self._winner(problem, field)
        winner = [xp.astype(rows, core.dtype) for rows in winner] if bases else core.left(winner)
        return Outcome(winner, count, agreed)

    def _heat(self, problem: Problem, arrays: list[Array]) -> list[Array]:
        *factors, used, powers = arrays
        enough = _Entrants.interval * self.rank  # few components sort themselves out soon
        sweeps = min(enough - _Entrants.interval, _ROUND) or _MENDING
        factors, plain = [rows * used[..., None] for rows in factors], problem.unpenalized()
        if problem.nonnegative:
            factors = starts.with_best_signs(plain, starts.feasible(plain, factors, []))
            factors = self._swept(plain, factors, sweeps, Start.RAW)
        else:
            factors = self._whitened_fit(plain, factors, powers, sweeps)
        for _ in range(SPARE - 1):
            factors = self._swept(plain, without_least_missed(plain, factors), _MENDING)
        factors = without_least_missed(problem, factors)
        return self._swept(problem, factors, min(enough, _HEAT))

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
        knockout = Knockout(_Entrants, self.max_iter, self.progress)
        precise = precise and problem.operand is self.problem.operand
        return knockout.swept(problem, factors, sweeps, _TOL, start, precise, newton=newton)[0]

    def _winner(self, problem: Problem, field: Field) -> list[Array]:
        """The best start, unless it has missed a component.

        Its small error may be one too weak for a heat to notice, or the ridge may have taken one.
        """
        best, error = field.winner, np.ravel(field.errors[0])
        if problem.nonnegative:
            best = self.among(problem, [best, self._relaxed(problem, best)]).factors
        suspect = error < _UNNOTICED
        if problem.strength is not None:
            weights = component_weights(problem, best)
            suspect |= weights.min(axis=1) < _UNNOTICED * error
        if not suspect.any() or self.rank == 1:
            return best
        grown = self._grown(problem)
        if problem.operand is self.problem.operand:
            scores = [problem.objective(problem.squared_residual(f), f) for f in (grown, best)]
        else:
            scores = [objectives(problem, f) for f in (grown, best)]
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
        free = self._swept(replace(problem, nonnegative=()), factors, _ROUND, newton=True)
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
            factors = self._swept(problem.unpenalized(), factors, _MENDING + 1)
            factors = self._swept(problem, factors, _ROUND, newton=True, precise=True)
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
