"""`hooi`: one call, from its starts to the model."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import count
from typing import Any

import numpy as np

from nmode import checks
from nmode.fitting.driver import Observers, Record, State, iterate
from nmode.fitting.fills import is_deflating
from nmode.fitting.life_cycle import Fit, Options, fitted
from nmode.models.info import FitInfo
from nmode.models.tucker import TuckerTensor
from nmode.operands.base import Operand
from nmode.operands.in_memory import in_double
from nmode.operands.intake import Intake, take_in, untraced
from nmode.progress import Progress
from nmode.tucker import plan, starts
from nmode.tucker.gradient import with_hooi_gradient
from nmode.tucker.holes import pruned, start_with_holes, with_zero_rows
from nmode.tucker.imputation import ImputingSweeps, inflation
from nmode.tucker.plan import ACCURACY, Ranks, Route
from nmode.tucker.point import (
    Measured,
    Point,
    arrays_of,
    labelled,
    noise_level,
    relative_errors,
    slice_energies,
    unit_fit,
    user_model,
)
from nmode.tucker.shrinkage import design_effects
from nmode.tucker.sketch import finished, sketched
from nmode.tucker.target import check_reached, searched
from nmode.tucker.textbook import Start, Sweeps, hosvd_start, power_step, recompressed
from nmode.tucker.truncation import Hosvd


@untraced
def hooi(
    x: Any,
    ranks: int | Sequence[int | None] | None = None,
    *,
    max_error: float | None = None,
    init: Any = "auto",
    seed: checks.Seed = 0,
    tol: float | None = None,
    max_iter: int = 200,
    mask: Any = None,
    shrinkage: float | None = None,
    batch_dims: int = 0,
    callback: Callable[[TuckerTensor], Any] | None = None,
    progress: bool | None = None,
) -> TuckerTensor:
    """Fit a Tucker model by higher-order orthogonal iteration.

    It minimizes |x - core ×_0 U_0 ×_1 U_1 ...|, with a `shrinkage` if x has holes. A sweep replaces
    every U_n by the leading left singular vectors of x projected on the other factors, so the
    error never rises (De Lathauwer, De Moor and Vandewalle, 2000). The factors are orthonormal,
    and the core's slices along each mode are orthogonal and descend in norm.

    Args:
        x: A dense, sparse or out-of-core tensor. NaN marks a missing entry.
        ranks: One rank for all modes, or one for each, where None leaves a mode whole. Ranks that
            the shape does not allow are lowered. With `max_error` they are upper bounds.
        max_error: The relative error to reach with the smallest model that can be found.
            Without `ranks`, that may leave modes whole.
        init: "auto" or "hosvd", "random", a model, or a (core, factors) pair. A model's ranks
            are the default for `ranks`, and the result keeps the order and signs of its columns.
        seed: Draws the random start.
        tol: The relative improvement of the error at which to stop; 0 runs `max_iter` exact
            sweeps. The default is 1e-4 in single precision and at most 5e-5 in double, and a fit
            that carries a gradient then goes on until its factors have settled.
        max_iter: The most sweeps. 1 refreshes a model that is given as `init`.
        mask: True where x is observed.
        shrinkage: With missing entries, the strength of a penalty on components that are weak
            beside the residual, and would fill the holes wildly. It has no effect on an exact
            fit. The default is 1, or 0 with `max_error`; 0 gives plain least squares.
        batch_dims: How many leading axes count independent tensors.
        callback: Gets the model after each sweep, and stops the fit by returning True.
        progress: Whether to show a progress bar; by default, once the call has run for a while.

    Example:
        >>> import numpy as np, nmode
        >>> x = np.indices((6, 5, 4)).sum(axis=0) * 1.0
        >>> x[1, 2, 3] = np.nan
        >>> round(float(nmode.hooi(x, 2)[1, 2, 3]), 6)
        6.0
    """
    options = Options.checked("hooi", init, 1, seed, tol, max_iter, callback, progress)
    shrinkage = float(max_error is None) if shrinkage is None else shrinkage
    shrinkage = checks.non_negative(shrinkage, "shrinkage")
    planned = partial(HooiFit, ranks=ranks, max_error=max_error, shrinkage=shrinkage)
    return fitted(options, partial(take_in, x, mask=mask, batch_dims=batch_dims), planned)


class HooiFit(Fit[TuckerTensor]):
    """It tries each route of its plan until one reaches `max_error`, and keeps the last record."""

    route: Route = "model"
    used_double = False

    def __init__(
        self,
        intake: Intake,
        options: Options,
        progress: Progress,
        ranks: Any,
        max_error: Any,
        shrinkage: float,
    ) -> None:
        super().__init__(intake, options, progress)
        operand, init, self.shrinkage = intake.operand, options.init, shrinkage
        self.target = checks.max_error(max_error, operand.eps)
        self.stopping = self.stopping_rule(plan.default_tol(operand), 16 * operand.eps)
        self.asked: Route | None = None
        if not isinstance(init, str) or init not in ("auto", "hosvd", "random"):
            self.asked, self.init = "model", starts.checked_model(init, intake)
            self.bounds = starts.checked_bounds(ranks, self.init, self.target)
        else:
            self.bounds = plan.checked_ranks(ranks, operand.shape, self.target)
            if init == "random":
                self.asked = "random"
            else:
                self.intake, self.bounds = plan.compacted(intake, self.bounds, self.target)
        self.optional = [] if self.asked == "model" else plan.optional_modes(self.intake, ranks)
        self.operand = self.intake.operand
        self.items = np.arange(math.prod(intake.batch_shape)).reshape(intake.batch_shape)
        self.record = Record(self.items.size)
        self.effects = np.ones(len(operand.shape))  # of the shrinkage, in the last sweeps

    def run(self) -> TuckerTensor:
        operand, target, callback = self.operand, self.target, self.options.callback
        if self.asked == "model" and self.stopping.max_iter == 0 and target is None:
            squares = operand.squared_residual(unit_fit(operand, self.init).model())
            info = self._info(np.sqrt(operand.backend.to_numpy(squares)))
            return labelled(self.intake, arrays_of(self.init), info)

        def report(state: State) -> Any:
            return callback and callback(self._model(_point(operand, state), self.record.errors))

        for start in self._starts():
            self.route = start.route
            model = self._model(*self._swept(start, callback and report))
            self.interrupted = self.record.interrupted
            if self.interrupted or target is None or np.max(self.info(model).error) <= target:
                break
        self.unobserved = self._unobserved
        return model

    def so_far(self) -> TuckerTensor | None:
        record = self.record
        return record.latest and self._model(_point(self.operand, record.latest()), record.errors)

    def review(self, model: TuckerTensor) -> None:
        if self.target and not self.interrupted:
            check_reached(self.info(model).error, self.target, model.ranks, self.operand.eps)

    def gradient_obstacle(self) -> None:
        return None

    def with_gradient(self, model: TuckerTensor) -> TuckerTensor:
        strengths = self.shrinkage * self.effects
        return with_hooi_gradient(self.intake, model, self.used_double, strengths)

    def _starts(self) -> Iterator[Start]:
        """The start of each route of the plan."""
        operand, bounds, target = self.operand, self.bounds, self.target
        # A gradient needs a matrix's exact SVD, which sweeps approach only as the gaps allow.
        exact = self.intake.tracked is not None and len(operand.shape) == 2
        within = cache(self._within)
        for route in plan.routes(operand, bounds, self.asked, direct=exact or bool(target)):
            if route == "model":
                yield self._warm_start()
            elif route == "random":
                ranks = within(target).ranks if target else bounds
                yield Start(starts.random_start(operand, ranks, self.options.rng), route)
            elif target:
                yield Start(within(target), route)
            elif route == "staged":
                yield Start(start_with_holes(operand, bounds), route)
            elif exact:
                yield Start(Hosvd(operand, bounds, exact=True).at(bounds)[0], route)
            elif route == "hosvd":
                yield hosvd_start(operand, bounds, ACCURACY)
            elif start := sketched(operand, bounds, ACCURACY):
                # The sweeps that `hosvd` would add are HOOI's own, unless that may stop sooner.
                takes_over = self.stopping.tol <= ACCURACY and self.stopping.max_iter > 0
                yield start if takes_over else finished(operand, start, ACCURACY)

    def _warm_start(self) -> Start:
        operand, target, fit = self.operand, self.target, unit_fit(self.operand, self.init)
        one_basis = len(fit.narrow_modes) == 1 and fit.ranks == self.bounds and not target
        # An exact sweep would be the whole SVD.
        if self.refreshes and one_basis and not (operand.missing or plan.is_small(operand)):
            bases = starts.orthonormal_bases(operand, fit)
            if start := power_step(operand, bases, *fit.narrow_modes):
                return start
        fit = starts.start_from(operand, fit)
        if target:
            fit = self._canonical(fit)
            fit = starts.trimmed(operand, fit, relative_errors(operand, fit), target)
        return Start(fit, "model")

    def _within(self, target: float) -> Point:
        """The smallest fit found that meets the target."""
        operand, bounds = self.operand, self.bounds
        if not operand.missing:
            return starts.cut(operand, *Hosvd(operand, bounds).smallest(target, self.optional)[:2])

        # Zeros in the holes would inflate the singular values, so ranks are tried in turn.
        def fit_at(ranks: Ranks) -> Measured:
            fit, errors = self._swept(Start(start_with_holes(operand, ranks)))
            return self._canonical(fit), errors

        found = searched(operand, bounds, target, fit_at, rank=1, growth=1.3)
        return pruned(operand, starts.trimmed(operand, *found, target), target)

    def _swept(self, start: Start, report: Callable[[State], Any] | None = None) -> Measured:
        """Sweep from `start` until the fit stops."""
        operand, stopping, observers = self.operand, self.stopping, Observers(self.progress, report)
        record = self.record = Record(self.items.size)
        if stopping.max_iter == 0:
            return start.fit, relative_errors(operand, start.fit)
        if operand.missing:
            state = self._imputed(start.fit, observers)
        else:
            state = iterate(Sweeps(operand, start, stopping.tol), stopping, record, observers)
        operand.forget()
        if stopping.drift < np.inf:
            state = self._settled(state, observers)
        fit, errors = _point(operand, state), record.errors
        # Errors that were good enough to stop on may not be good enough to report.
        rough = (errors**2 < noise_level(operand)) & (errors**2 > noise_level(operand, rough=True))
        return fit, relative_errors(operand, fit) if rough.any() and not operand.missing else errors

    def _imputed(self, fit: Point, observers: Observers) -> State:
        """Sweep with the shrinkage that the start's residual calls for, and then the fit's.

        Where correlated errors still inflate the fills, it is raised for as long as that helps.
        """
        operand, record = self.operand, self.record
        solver = ImputingSweeps(operand, fit, self.shrinkage)
        state, self.effects = iterate(solver, self.stopping, record, observers), solver.effects
        is_final = solver.stands_clear() or not operand.hole_correlations.any()
        del solver
        if is_final or not (self.shrinkage and record.converged.any()):
            return state
        fit = _point(operand, state)
        effects, before = design_effects(operand, fit), np.asarray(np.inf)
        for raised in count():
            changed = (effects != self.effects).any(axis=-1).reshape(-1) & record.converged
            changed &= (record.sweeps < self.stopping.max_iter) & (not record.interrupted)
            if changed.any():
                self.effects = np.where(changed.reshape(*operand.batch, 1), effects, self.effects)
                solver = ImputingSweeps(operand, fit, self.shrinkage, self.effects)
                fit = _point(
                    operand, state := iterate(solver, self.stopping, record, observers, changed)
                )
            if (raised and not changed.any()) or self.effects.max() == 1:
                break
            after = inflation(operand, fit, record.errors)
            again = is_deflating(before, after) & (self.effects.max(-1) > 1)
            effects, before = self.effects * np.where(again, 4, 1)[..., None], after
        return state

    def _settled(self, state: State, observers: Observers) -> State:
        """Go on where the factors, which a gradient needs, may move more than the error has shown.

        A move of a weak component hardly changes the error, and single precision cannot see the
        last gains of a slow fit.
        """
        operand, stopping, record = self.operand, self.stopping, self.record
        fit, items = _point(operand, state), self.items.size
        parts = [
            slice_energies(operand.backend, fit.core, n, len(operand.batch))
            for n in fit.narrow_modes
        ]
        squares = np.hstack([np.ones((items, 1)), *parts])
        weakest = np.where(squares > (32 * operand.eps) ** 2, squares, 1).min(axis=1)
        is_slow = record.sweeps >= stopping.window
        unsure = (weakest < plan.WEAK) | (is_slow & (not operand.is_double))
        unsure &= record.converged & (record.sweeps > stopping.grace)
        unsure &= record.errors > stopping.floor
        if not unsure.any() or not (wide := operand if operand.is_double else in_double(operand)):
            return state
        self.used_double, stopping = True, stopping.in_double()
        # The tolerance now applies to the energy of the weakest component.
        drift = np.clip(stopping.tol * weakest[unsure].min(), 16 * wide.eps, stopping.drift)
        solver = self._solver(wide, Start(_point(wide, state)), stopping.tol)
        return iterate(solver, replace(stopping, drift=drift), record, observers, unsure)

    def _solver(self, operand: Operand, start: Start, accuracy: float) -> Sweeps | ImputingSweeps:
        if operand.missing:
            return ImputingSweeps(operand, start.fit, self.shrinkage, self.effects)
        return Sweeps(operand, start, accuracy)

    @cached_property
    def _unobserved(self) -> Sequence[np.ndarray]:
        return self.operand.unobserved_slices()

    def _canonical(self, fit: Point) -> Point:
        """The same model with an all-orthogonal core."""
        if any(slices.any() for slices in self._unobserved):
            return with_zero_rows(self.operand, fit, self._unobserved)
        return recompressed(self.operand, fit, fit.ranks)

    def _info(self, errors: np.ndarray) -> FitInfo:
        errors, missing = np.reshape(errors, -1), self.operand.missing
        return self.record.info(errors, self.items, missing=missing, route=self.route)

    def _model(self, fit: Point, errors: np.ndarray) -> TuckerTensor:
        start = unit_fit(self.operand, self.init) if self.route == "model" else None
        return user_model(self.intake, self._canonical(fit), self._info(errors), start)


def _point(operand: Operand, state: State) -> Point:
    return Point(state[0], state[1:]).map(lambda a: operand.xp.astype(a, operand.dtype, copy=False))
