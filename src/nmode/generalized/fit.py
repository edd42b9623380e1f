"""One call of `gcp`: its objective, its starts, and the model that it returns."""

import math
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from nmode import checks
from nmode.algebra.arrays import nonzero_or_one
from nmode.constraints.combination import checked_constraints
from nmode.cp.arrangement import arranged, made_feasible
from nmode.cp.given import following, given_start, held_weights, largest_norm
from nmode.cp.limits import Constraints
from nmode.cp.problem import Problem
from nmode.fitting.driver import Observers, Record, iterate
from nmode.fitting.life_cycle import Fit, Options
from nmode.generalized.defaults import chosen_objective
from nmode.generalized.descent import Descent, Point
from nmode.generalized.gradient import obstacle, pullback
from nmode.generalized.intake import is_sampled, term_of
from nmode.generalized.objective import Objective
from nmode.generalized.quasi_newton import QuasiNewton
from nmode.generalized.resampling import Resampling
from nmode.generalized.scoring import Scoring
from nmode.generalized.starts import Starts
from nmode.generalized.terms import Term
from nmode.losses import Loss, Poisson
from nmode.models.cp import CPTensor, normal_form
from nmode.models.info import FitInfo
from nmode.operands.intake import Intake
from nmode.progress import Progress
from nmode_backends import Array

# A gradient needs the factors, which settle later than the objective.
_TOL, _TOL_FOR_GRADIENT = 1e-5, 1e-9
# Starts whose objectives agree this closely have found the same minimum.
_SAME = 1e-4


class GeneralizedFit(Fit[CPTensor]):
    """A CP fit under a loss. `restrictions` are the arguments of `Constraints.checked`."""

    def __init__(
        self,
        intake: Intake,
        options: Options,
        progress: Progress,
        rank: int,
        loss: Loss,
        constraints: Any,
        **restrictions: Any,
    ) -> None:
        (names, labels), shape, init = intake.labels, intake.operand.shape, options.init
        checks.dense_size((max(shape), rank, 1 if loss.nonnegative else rank), "the factors")
        if isinstance(init, str) and init not in ("auto", "random"):
            raise ValueError(f"init must be 'auto', 'random' or a CP model, got {init!r}")
        by_mode = checked_constraints(constraints, shape, rank, names, labels)
        if type(loss) is Poisson and isinstance(init, str) and not by_mode:
            whole, intake = intake, intake.compacted([rank] * len(shape))
            if intake.kept:  # an entry outside the domain must be named by its own position
                term_of(whole.operand, loss, options.rng)
        super().__init__(intake, options, progress)
        operand = intake.operand
        if loss.nonnegative:
            restrictions["nonnegative"] = True
        self.limits = Constraints.checked(operand, names=names, constraints=by_mode, **restrictions)
        self.limits.check_feasible(operand, rank)
        self.given = given_start(init, intake, rank, self.limits.fixed_modes)
        self.rank, self.loss, self.xp = rank, loss, operand.xp
        tol = _TOL if intake.tracked is None else _TOL_FOR_GRADIENT
        self.stopping = self.stopping_rule(tol, 4 * operand.eps)

    def gradient_obstacle(self) -> str | None:
        if self.limits.combinations():
            return "gcp with constraints other than nonnegative"
        return obstacle(self.intake.operand, self.loss, self.limits.ridge)

    def with_gradient(self, model: CPTensor) -> CPTensor:
        objective, factors, *_ = self._best
        free, backend = objective.problem.free, model.backend
        x_bar = partial(pullback, objective, factors)
        tracked = backend.with_gradient(self.intake.tracked, [factors[n] for n in free], x_bar)
        by_mode = dict(enumerate(factors)) | dict(zip(free, tracked, strict=True))
        return self._tensor(objective, list(by_mode.values()), self.info(model))

    def run(self) -> CPTensor:
        options, operand, fixed = self.options, self.intake.operand, self.limits.fixed_modes
        self.term = term_of(operand, self.loss, options.rng)
        self.unobserved = [s & (n not in fixed) for n, s in enumerate(operand.unobserved_slices())]
        mean = self.term.mass / operand.count
        self._check_range(mean)
        if self.loss._has_link:  # whose value at a mean of 0 or 1 may be infinite
            mean += (0.5 - mean) / (operand.count + 1)
        starts = Starts(self.term, self.loss, self.rank, mean, self.limits.nonnegative, options.rng)
        self.starts = starts
        self.runs: list[tuple[Descent, Record]] = []
        for number in range((options.starts or 1) if options.max_iter else 1):
            if self.given:
                factors = self._given(self.given, starts.random(), keeps_free=number == 0)
                if options.max_iter and not (self.loss.nonnegative or self.loss._has_link):
                    factors = starts.warmed(factors, fixed)
            else:
                init = "random" if number else options.init
                factors = starts.draw(init, race=init == "auto" and options.starts != 1)
            self._descend(self._first_point(factors, starts))
            if self.interrupted:
                break
        model = self._best_model()
        for mode, each in self.limits.combinations().items():
            each.check_met(model.factors[mode], mode)
        return model

    def _check_range(self, mean: float) -> None:
        """A loss sees the data in its own units, and its curvature holds their squares."""
        operand = self.intake.operand
        size = mean if self.loss.nonnegative else float(operand.scale) / math.sqrt(operand.count)
        least = 1e4 * float(self.xp.finfo(operand.dtype).smallest_normal) ** 0.4
        if size and not least < size < 1e2 / least:
            raise ValueError(
                f"x has entries of about {size:.1e} on average, and gcp needs {least:.0e} to "
                f"{1e2 / least:.0e} in this precision; rescale x, or convert it to float64"
            )

    def _descend(self, point: Point) -> None:
        kind = Scoring if point.objective.problem.constraints else QuasiNewton
        solver: Descent = kind(point, self._error, self.stopping.tol)
        if is_sampled(self.term):
            draw = partial(term_of, self.intake.operand, self.loss, self.options.rng)
            solver = Resampling(solver, draw)
        record, callback = Record(1), self.options.callback
        self.runs.append((solver, record))
        report = callback and (lambda _: callback(self._model(solver.point, record)))
        iterate(solver, self.stopping, record, Observers(self.progress, report))
        self.interrupted = record.interrupted

    def so_far(self) -> CPTensor | None:
        return self._best_model() if getattr(self, "runs", None) else None

    def _given(self, start: CPTensor, random: list[Array], keeps_free: bool) -> list[Array]:
        """The user's start or its fixed factors. A zero column would stay so, and is drawn."""
        xp, factors = self.xp, [factor.mT for factor in start.factors]
        free = self._problem.free
        for n, rows in enumerate(factors):
            if self.loss.nonnegative and n not in free and bool(xp.any(rows < 0)):
                raise ValueError(f"the {self._name} loss needs fixed factors that are not negative")
        factors[free[0]] = factors[free[0]] * start.weights[:, None]
        for n in free:
            rows = xp.abs(factors[n]) if n in self.limits.nonnegative else factors[n]
            empty = xp.all(rows == 0, axis=-1, keepdims=True) & (self.stopping.max_iter > 0)
            factors[n] = xp.where(empty, random[n], rows) if keeps_free else random[n]
        if self.loss.nonnegative and self.stopping.max_iter and self._zero_rates(factors):
            for n in free:
                factors[n] = factors[n] + 1e-2 * xp.mean(factors[n], axis=-1, keepdims=True)
        return factors

    @property
    def _name(self) -> str:
        return type(self.loss).__name__

    def _zero_rates(self, factors: list[Array]) -> bool:
        def is_zero(x: Array, m: Array) -> Array:
            return self.xp.astype((x > 0) & (m <= 0), m.dtype)

        return self.term.total(is_zero, factors) > 0

    @cached_property
    def _problem(self) -> Problem:
        operand, limits = self.intake.operand, self.limits
        free = limits.free_modes(len(operand.shape))
        problem = Problem(operand, free, limits.nonnegative, constraints=limits.combinations())
        return problem.ordered()

    def _first_point(self, factors: list[Array], starts: Starts) -> Point:
        """A start in the units of the objective, and within the constraints."""
        xp, problem, term = self.xp, self._problem, self.term
        loss = term.estimated(self.loss, factors)
        if self.runs:
            objective = self.runs[0][0].point.objective
        else:
            fixed_norm = math.prod(self._fixed_norms.values())
            objective = chosen_objective(starts, loss, problem, self.limits.ridge, fixed_norm)
        if problem.shares:
            held = held_weights(problem, self.given, self.rank)[None, :] / objective.free_scale
            objective = replace(objective, problem=objective.problem.holding(held))
            problem = problem.holding(held)
        norms = {n: xp.linalg.vector_norm(factors[n], axis=-1)[:, None] for n in problem.scalable}
        even = (math.prod(norms.values()) / objective.free_scale) ** (1 / len(norms))
        for n, rows in enumerate(factors):
            if n in norms:
                factors[n] = rows / nonzero_or_one(xp, norms[n]) * even
            elif n not in problem.free:
                factors[n] = rows / self._fixed_norms[n]
        if problem.constraints:
            factors = made_feasible(problem, arranged(problem, factors))
        may_be_zero = loss.nonnegative and (self.given or problem.constraints)
        if may_be_zero and self.stopping.max_iter and self._zero_rates(factors):
            raise ValueError(
                f"the constraints or the fixed factors make the model zero where x is positive, "
                f"which the {self._name} loss does not allow"
            )
        objective = replace(objective, loss=loss)
        return Point.of(objective.rough, factors)._replace(objective=objective, is_rough=True)

    @cached_property
    def _fixed_norms(self) -> dict[int, float]:
        factors, operand = self.given.factors if self.given else (), self.intake.operand
        return {n: float(largest_norm(operand, factors[n].mT)) for n in self.limits.fixed_modes}

    @cached_property
    def _unweighted(self) -> Term | None:
        operand, plain = self.intake.operand, self.intake.operand.unweighted
        return None if operand is plain else term_of(plain, self.loss, self.options.rng)

    def _error(self, point: Point) -> float:
        operand, model = self.intake.operand.unweighted, point.objective.model(point.factors)
        xp, scale = self.xp, float(operand.scale)
        if self.loss._has_link:
            term = self._unweighted or point.objective.term
            squares = term.total(lambda x, m: (x - self.loss.mean(xp, m)) ** 2, model)
            return math.sqrt(squares) / scale
        factors = [(model[0] / scale).mT, *(rows.mT for rows in model[1:])]
        return math.sqrt(operand.squared_residual(CPTensor(None, factors)))

    def _best_model(self) -> CPTensor:
        """Starts are compared under one objective, since each has set its own."""
        first, *others = (solver.point for solver, _ in self.runs)
        first = Point.of(first.objective, first.factors) if others and first.is_rough else first
        others = [
            Point.of(replace(first.objective, term=p.objective.term), p.factors) for p in others
        ]
        values = np.array([point.value for point in (first, *others)])
        solver, record = self.runs[values.argmin()]
        self._best = solver.point
        reached = values <= values.min() + _SAME * abs(values.min()) + self.intake.operand.eps**0.75
        return self._model(solver.point, record, int(reached.sum()))

    def _model(self, point: Point, record: Record, at_best: int = 1) -> CPTensor:
        point = Point.of(point.objective, point.factors) if point.is_rough else point
        return self._tensor(point.objective, point.factors, self._info(point, record, at_best))

    def _tensor(self, objective: Objective, factors: list[Array], info: FitInfo) -> CPTensor:
        """The model in the user's units and in normal form, by steps that autograd can follow."""
        operand, xp, factors = self.intake.operand, self.xp, list(factors)
        for n, unseen in enumerate(self.unobserved):
            if unseen.any() and n not in objective.problem.constraints:
                unseen = operand.backend.from_numpy(unseen, operand.device)
                factors[n] = xp.where(unseen, 0, factors[n])
        for n in self._fixed_norms:
            factors[n] = self.given.factors[n].mT  # type: ignore[union-attr]
        weights = xp.full_like(factors[0][:, 0], objective.free_scale)
        if shares := objective.problem.shares:
            weights, first = (
                held_weights(self._problem, self.given, self.rank),
                self._problem.free[0],
            )
            factors[first] = shares.own_factor(factors[first].mT).mT
        weights, factors = normal_form(operand.backend, weights, [f.mT for f in factors], info)
        if self.given is not None:
            weights, factors = following(operand, self.limits, weights, factors, self.given)
        factors = self.intake.with_all_rows(factors)
        return CPTensor(weights, factors, info=info, **self.intake.labels._asdict())

    def _info(self, point: Point, record: Record, at_best: int) -> FitInfo:
        objective, deviance = point.objective, point.deviance
        count, at_best = (len(self.runs), at_best) if self.options.starts else self.starts.raced
        problem, limits = objective.problem, self.limits
        if limits.ridge is None:
            chosen = 0.0 if problem.ridge is None else float(problem.ridge) * objective.ridge_unit
            limits = limits._replace(ridge=chosen)
        return record.info(
            record.errors if record.sweeps[0] else np.array([self._error(point)]),
            np.array(0),
            missing=problem.operand.missing,
            starts=count,
            starts_at_best=at_best,
            route="model" if self.given else "em" if self.loss.nonnegative else "least squares",
            loss=objective.loss,
            deviance=deviance,
            pseudocount=objective.pseudocount,
            **limits._asdict(),
        )
