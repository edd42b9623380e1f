"""Chooses the starts of a CP fit, and whether they begin on a core of the data."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from nmode.algebra.arrays import real_dot
from nmode.cp import overfactoring, starts
from nmode.cp.als import Start
from nmode.cp.arrangement import arranged, is_feasible, made_feasible
from nmode.cp.core import leading_core
from nmode.cp.given import is_warm
from nmode.cp.plan import Plan
from nmode.cp.problem import Problem
from nmode.cp.race import Outcome, Race
from nmode.cp.ridge import component_weights
from nmode.fitting.driver import read
from nmode.progress import Progress
from nmode_backends import Array

# A given start that is not warm skips this many of the most heavily damped sweeps.
_GIVEN_IS_WORTH = 5
# Hard constraints make minima of their own, and penalties reorder close ones. These seek them.
_RIVALS = 5


class Initialization:
    """The starts of one fit. They are factors of `core`, if there is one.

    Args:
        given: The user's start, if any.
        unobserved: The slices of each mode that have no observed entry.
    """

    def __init__(
        self,
        problem: Problem,
        plan: Plan,
        given: list[Array] | None,
        unobserved: Sequence[np.ndarray],
        progress: Progress,
    ) -> None:
        data, order = problem.operand, len(problem.operand.shape)
        # Starts are found with no more than their signs constrained, and then arranged to suit.
        self.constrained, self.problem = problem, replace(problem, constraints={})
        self.plan, self.unobserved, self.progress = plan, unobserved, progress
        self.is_suited = given is not None and is_feasible(problem, given)
        self.warm = plan.accelerate and self.is_suited and is_warm(problem, given)
        constrained = problem.nonnegative or problem.constraints or len(problem.free) < order
        plain = problem.is_dense and not (data.is_uneven or constrained)
        cold = plan.accelerate and plan.stopping.max_iter > 0 and not self.warm
        self.core = leading_core(data, plan.rank) if plain and cold else None
        self.operand = self.core.operand if self.core else data
        self.given = self.core.entered(given) if self.core and given else given
        self.outcome: Outcome | None = None
        self._latest: list[Array] | None = None
        # Singular vectors nearly solve these problems, and no two components can merge or cancel.
        simple = plain and plan.rank <= (min(data.shape) if order == 2 else 1)
        self.is_near = (
            simple and plan.init == "auto" and not data.streamed and problem.ridge is None
        )
        has_minima = not (plain and order == 2)  # a matrix has no local ones
        self.races = plan.race and has_minima and not (self.is_near and self._near_dominates())
        self.is_near &= not self.races

    @cached_property
    def _near(self) -> list[Array]:
        """The first start of a problem that singular vectors nearly solve."""
        return self._start(0)

    def _near_dominates(self) -> bool:
        """Whether the one component of the near start explains two thirds of the squares.

        A stationary point λu with residual E is the best rank-one fit if λ ≥ √2 ‖E‖, since E has no
        part along the tangents at u. Sweeps only raise λ, so no other start can end lower.
        """
        (equations,) = self.problem.on(self.operand).equations(self._near, [0])
        explained = real_dot(self.operand.xp, equations.mttkrp, equations.mttkrp, axes=2)
        explained, size = read([explained, self.operand.xp.abs(equations.gram[..., 0, 0])])
        return bool(np.all(3 * explained >= 2 * size))

    @property
    def route(self) -> str:
        """Where the first start comes from, and whether it is swept on a core first."""
        init = self.plan.init
        start = "race" if self.races else init if isinstance(init, str) else "model"
        return start + ", core" * bool(self.core)

    def groups(self) -> Iterator[tuple[list[Array], Start]]:
        """The starts, stacked in groups that have room to run side by side."""
        problem, operand, plan = self.problem, self.operand, self.plan
        if self.races:
            race = Race(
                problem, plan.rank, plan.stopping.max_iter, plan.rng, self.progress, self._watch
            )
            with np.errstate(all="ignore"):  # a step may overflow, and is then rejected
                self.outcome = race.run(self.core)
                winner = self.outcome.factors
                if self.constrained.constraints:
                    winner = arranged(self.constrained, winner)
                clear = np.all(2 * self.outcome.agreed > self.outcome.starts)
                if not all(c.is_soft and clear for c in self.constrained.constraints.values()):
                    rivals = [self._placed(self._start(1)) for _ in range(_RIVALS)]
                    self.outcome = race.among(self.constrained, [winner, *rivals])
                    winner = self.outcome.factors
            # As raw, it gets a few sweeps however good it is, which callbacks and `history` show.
            yield self.core.entered(winner) if self.core else winner, Start.RAW
        size = 1 if operand.batch else starts.at_once(operand, plan.rank)
        start = Start.WARM if self.warm else Start.NEAR if self.is_near else Start.RAW
        for first in range(self.races, plan.starts, size):
            group = [
                self._near if self.is_near and index == 0 else self._start(index)
                for index in range(first, min(first + size, plan.starts))
            ]
            by_mode = zip(*group, strict=True)
            factors = [operand.xp.stack(parts) for parts in by_mode] if group[1:] else group[0]
            is_raw = len(group) + first > 1 or not self._is_placed()
            factors = self._placed(factors) if is_raw else factors
            yield (
                factors if plan.stopping.max_iter else made_feasible(self.constrained, factors),
                start,
            )

    def _placed(self, factors: list[Array]) -> list[Array]:
        """Let raw components find their parts, before a penalty removes those that have none."""
        problem, sweeps = self.constrained, range(overfactoring.SWEEPS)
        if problem.strength is not None:
            sweeps = sweeps[_GIVEN_IS_WORTH if self.given else 0 :]
        elif problem.constraints and not self.is_suited:
            sweeps = sweeps[-_GIVEN_IS_WORTH:]
        else:
            return factors
        sweeps = sweeps[: self.plan.stopping.max_iter]
        if self.is_suited:
            return overfactoring.damped(problem, factors, sweeps, self._watch)
        factors = overfactoring.damped(self.problem, factors, sweeps, self._watch)
        return arranged(problem, factors, given=bool(self.given))

    def _is_placed(self) -> bool:
        """Whether the start is warm, and has no component of weight zero."""
        if not (self.warm and self.given):
            return False
        return bool(component_weights(self.problem, self.given).min() > 0)

    def _watch(self, factors: list[Array]) -> None:
        self._latest = factors
        self.progress.update(0, "finding a start")

    def racing(self) -> list[Array] | None:
        """One of the starts that were last swept on the data, for a fit that was cut short."""
        factors, batch = self._latest, self.operand.batch
        if factors is None:
            return None
        if factors[0].ndim > 2:
            factors = [rows[: batch[0], ...] if batch else rows[0, ...] for rows in factors]
        while factors[0].shape[-2] > self.plan.rank:
            factors = overfactoring.without_least_missed(self.problem, factors)
        return made_feasible(self.constrained, arranged(self.constrained, factors))

    def _start(self, index: int) -> list[Array]:
        """The first start is the one asked for, and the others are random in the free modes."""
        init, problem, operand, given = self.plan.init, self.problem, self.operand, self.given
        if given and index == 0:
            return starts.feasible(problem, given, self.unobserved)
        factors = starts.random_factors(operand, self.plan.rank, self.plan.rng)
        if given:
            factors = [new if n in problem.free else given[n] for n, new in enumerate(factors)]
        elif index == 0 and init == "svd":
            factors = starts.singular_factors(operand, factors)
        elif index == 0 and init == "auto":
            factors = self._automatic(factors)
        if problem.ridge is not None:
            factors = starts.turned_to_data(problem.on(operand), factors)
        return starts.with_best_signs(problem, starts.feasible(problem, factors, self.unobserved))

    def _automatic(self, random: list[Array]) -> list[Array]:
        """The best start that can be had without a race."""
        problem, operand, completed = self.problem, self.operand, []
        scarce = problem.observed_shares < overfactoring.SCARCE
        if scarce.any():
            wide = overfactoring.first_factors(problem, self.plan.rank, self.plan.rng, 1)
            wide = [rows[0, ...] for rows in wide]
            completed = overfactoring.fitted_and_pruned(
                problem, wide, overfactoring.SWEEPS, self._watch
            )
        if scarce.all():
            return completed
        dense = problem.is_dense  # else singular vectors cost more than the fit
        factors = starts.singular_factors(operand, random, exact=False) if dense else random
        if self.is_near and len(factors) == 2:
            return factors
        sweeps = 0 if self.is_near else 3 if dense and not operand.streamed else 1
        factors = starts.separated_factors(operand, factors, sweeps)
        # More noise would drown weak components, and less would not show above `tol`.
        factors = starts.perturbed(factors, random, operand.eps**0.2 if dense else 0.1)
        return starts.either(operand, scarce, completed, factors) if completed else factors
