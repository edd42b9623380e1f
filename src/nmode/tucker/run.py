"""The fits of one call of `hooi`, from their starts to the model."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import Any, cast

import numpy as np

from nmode.fitting.driver import Observers, Record, State, Stopping, iterate
from nmode.models.info import FitInfo
from nmode.models.tucker import TuckerTensor
from nmode.operands.base import Operand
from nmode.operands.in_memory import in_double
from nmode.operands.intake import Intake
from nmode.progress import Progress
from nmode.tucker import starts
from nmode.tucker.fit import (
    Fit,
    Measured,
    arrays_of,
    labelled,
    noise_level,
    relative_errors,
    slice_energies,
    user_model,
)
from nmode.tucker.holes import pruned, start_with_holes, with_zero_rows
from nmode.tucker.imputation import ImputingSweeps
from nmode.tucker.plan import ACCURACY, Route, routes
from nmode.tucker.ranks import Ranks
from nmode.tucker.sketch import finished, sketched
from nmode.tucker.sweeps import Start, Sweeps
from nmode.tucker.target import searched
from nmode.tucker.truncation import Hosvd, hosvd_start, recompressed

Callback = Callable[[TuckerTensor], Any]

# A fit is slow if it takes more sweeps than this, and a component is weak below this energy.
_SLOW, _WEAK = 8, 1e-3
# How much a settled fit's squared error may move, beside the energy of its weakest component.
_DRIFT = 1e-7


class Run:
    """The fits of one call, and the route and the record of the last."""

    def __init__(
        self, intake: Intake, stopping: Stopping, progress: Progress, shrinkage: float
    ) -> None:
        self.intake, self.operand = intake, intake.operand
        self.stopping, self.progress, self.shrinkage = stopping, progress, shrinkage
        self.route: Route = "model"
        self.items = np.arange(math.prod(intake.batch_shape)).reshape(intake.batch_shape)
        self.record = Record(self.items.size)
        self.used_double = False

    @cached_property
    def unobserved(self) -> Sequence[np.ndarray]:
        return self.operand.unobserved_slices()

    def starts(
        self,
        bounds: Ranks,
        target: float | None,
        init: Fit | np.random.Generator | None,
        optional: Sequence[int],
    ) -> Iterator[Start]:
        """The start of each route of the plan. With a target, `optional` modes may stay whole."""
        operand, stopping = self.operand, self.stopping
        asked: Route | None = "model" if isinstance(init, Fit) else "random" if init else None
        # A gradient needs a matrix's exact SVD, which sweeps approach only as the gaps allow.
        exact = self.intake.tracked is not None and len(operand.shape) == 2
        within = cache(lambda: self._within(bounds, target or 0, optional))
        for route in routes(operand, bounds, asked, direct=exact or bool(target)):
            if route == "model":
                yield Start(self._warm(cast(Fit, init), target), route)
            elif route == "random":
                ranks, rng = within().ranks if target else bounds, cast(np.random.Generator, init)
                yield Start(starts.random_start(operand, ranks, rng), route)
            elif target:
                yield Start(within(), route)
            elif route == "staged":
                yield Start(start_with_holes(operand, bounds), route)
            elif exact:
                yield Start(Hosvd(operand, bounds, exact=True).at(bounds)[0], route)
            elif route == "hosvd":
                yield hosvd_start(operand, bounds, ACCURACY)
            elif start := sketched(operand, bounds, ACCURACY):
                # The sweeps that `hosvd` would add are HOOI's own, unless that may stop sooner.
                takes_over = stopping.tol <= ACCURACY and stopping.max_iter > 0
                yield start if takes_over else finished(operand, start, ACCURACY)

    def _warm(self, model: Fit, target: float | None) -> Fit:
        operand, fit = self.operand, starts.start_from(self.operand, model)
        if not target:
            return fit
        fit = self._canonical(fit)
        return starts.trimmed(operand, fit, relative_errors(operand, fit), target)

    def _within(self, bounds: Ranks, target: float, optional: Sequence[int]) -> Fit:
        operand = self.operand
        if not operand.missing:
            return starts.cut(operand, *Hosvd(operand, bounds).smallest(target, optional)[:2])

        # Zeros in the holes would inflate the singular values, so ranks are tried in turn.
        def fit_at(ranks: Ranks) -> Measured:
            fit, errors = self._fit_from(Start(start_with_holes(operand, ranks)))
            return self._canonical(fit), errors

        found = searched(operand, bounds, target, fit_at, rank=1, growth=1.3)
        return pruned(operand, starts.trimmed(operand, *found, target), target)

    def model_from(self, start: Start, callback: Callback | None) -> TuckerTensor:
        """Sweep from `start` until the fit stops."""
        self.route = start.route

        def report(state: State) -> Any:
            fit = _as_fit(self.operand, state)
            return callback and callback(self._model(fit, self.record.errors))

        return self._model(*self._fit_from(start, callback and report))

    def model_so_far(self) -> TuckerTensor | None:
        """The model of the last whole sweep of a fit that was cut short."""
        operand, record = self.operand, self.record
        return record.latest and self._model(_as_fit(operand, record.latest()), record.errors)

    def _fit_from(self, start: Start, report: Callable[[State], Any] | None = None) -> Measured:
        operand, stopping, observers = self.operand, self.stopping, Observers(self.progress, report)
        record = self.record = Record(self.items.size)
        if stopping.max_iter == 0:
            return start.fit, relative_errors(operand, start.fit)
        state = iterate(self._solver(operand, start, stopping.tol), stopping, record, observers)
        operand.forget()
        if stopping.drift < np.inf:
            state = self._settled(state, observers)
        fit, errors = _as_fit(operand, state), record.errors
        # Errors that were good enough to stop on may not be good enough to report.
        rough = (errors**2 < noise_level(operand)) & (errors**2 > noise_level(operand, rough=True))
        return fit, relative_errors(operand, fit) if rough.any() and not operand.missing else errors

    def _settled(self, state: State, observers: Observers) -> State:
        """Go on where the factors, which a gradient needs, may move more than the error has shown.

        A move of a weak component hardly changes the error, and single precision cannot see the
        last gains of a slow fit.
        """
        operand, stopping, record = self.operand, self.stopping, self.record
        weakest = _weakest_energies(operand, _as_fit(operand, state))
        unsure = (weakest < _WEAK) | ((record.sweeps > _SLOW) & (not operand.is_double))
        unsure &= record.converged & (record.sweeps > stopping.grace)
        unsure &= record.errors > stopping.floor
        if not unsure.any() or not (wide := operand if operand.is_double else in_double(operand)):
            return state
        self.used_double, stopping = True, stopping.in_double()
        drift = np.clip(_DRIFT * weakest[unsure].min(), 16 * wide.eps, stopping.drift)
        solver = self._solver(wide, Start(_as_fit(wide, state)), stopping.tol)
        return iterate(solver, replace(stopping, drift=drift), record, observers, unsure)

    def _solver(self, operand: Operand, start: Start, accuracy: float) -> Sweeps | ImputingSweeps:
        if operand.missing:
            return ImputingSweeps(operand, start.fit, self.shrinkage)
        return Sweeps(operand, start, accuracy)

    def _info(self, errors: np.ndarray) -> FitInfo:
        errors, missing = np.reshape(errors, -1), self.operand.missing
        return self.record.info(errors, self.items, missing=missing, route=self.route)

    def _canonical(self, fit: Fit) -> Fit:
        """The same model with an all-orthogonal core."""
        if any(slices.any() for slices in self.unobserved):
            return with_zero_rows(self.operand, fit, self.unobserved)
        return recompressed(self.operand, fit, fit.ranks)

    def _model(self, fit: Fit, errors: np.ndarray) -> TuckerTensor:
        return user_model(self.intake, self._canonical(fit), self._info(errors))

    def unchanged(self, model: TuckerTensor, unit: Fit) -> TuckerTensor:
        """The user's model, with its error on the data."""
        squares = self.operand.backend.to_numpy(self.operand.squared_residual(unit.model()))
        info = self._info(np.sqrt(squares))
        return labelled(self.intake, arrays_of(model), info)


def _weakest_energies(operand: Operand, fit: Fit) -> np.ndarray:
    """For each item, the least energy of a component that is more than rounding."""
    backend, batch = operand.backend, operand.batch
    parts = [slice_energies(backend, fit.core, mode, len(batch)) for mode in fit.narrow_modes]
    squares = np.hstack([np.ones((math.prod(batch), 1)), *parts])
    return np.asarray(np.where(squares > (32 * operand.eps) ** 2, squares, 1).min(axis=1))


def _as_fit(operand: Operand, state: State) -> Fit:
    return Fit(state[0], state[1:]).map(lambda a: operand.xp.astype(a, operand.dtype, copy=False))
