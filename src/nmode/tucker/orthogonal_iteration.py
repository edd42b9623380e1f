"""Higher-order orthogonal iteration."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, cast

import numpy as np

from nmode import checks
from nmode.driver import Observers, Record, State, Stopping, iterate, warn_if_unfinished
from nmode.models.info import FitInfo
from nmode.models.tucker import TuckerTensor
from nmode.operands.base import Operand
from nmode.operands.intake import Intake, take_in, untraced, warn_of_unobserved
from nmode.progress import Progress
from nmode.tucker import starts
from nmode.tucker.fit import Fit, compacted, noise_level, relative_errors, user_model
from nmode.tucker.gradient import with_hooi_gradient
from nmode.tucker.imputation import ImputingSweeps
from nmode.tucker.ranks import Ranks, check_reached, checked_target
from nmode.tucker.subspaces import is_small, recompressed
from nmode.tucker.sweeps import Sweeps
from nmode.tucker.target import Measured, searched
from nmode.tucker.truncation import Hosvd
from nmode.tucker.unobserved import with_zero_rows

Callback = Callable[[TuckerTensor], Any]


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
    batch_dims: int = 0,
    callback: Callback | None = None,
    progress: bool | None = None,
) -> TuckerTensor:
    """Fit a Tucker model by higher-order orthogonal iteration.

    It minimizes |x - core ×_0 U_0 ×_1 U_1 ...| over the observed entries. Each sweep replaces
    every U_n by the leading left singular vectors of x projected on the other factors, so the
    error never rises (De Lathauwer, De Moor and Vandewalle, 2000). The factors are orthonormal,
    and the core's slices along each mode are orthogonal and descend in norm.

    Args:
        x: A dense, sparse or out-of-core tensor. NaN marks a missing entry.
        ranks: One rank for all modes, or one for each, where None leaves a mode whole. Ranks that
            the shape does not allow are lowered. With `max_error` they are upper bounds.
        max_error: The relative error to reach with the smallest model that can be found.
        init: "auto" or "hosvd", "random", a model, or a (core, factors) pair. A model's ranks
            are the default for `ranks`.
        seed: Draws the random start.
        tol: The relative improvement of the error at which to stop; 0 runs `max_iter` exact
            sweeps. The default is 1e-4 in single precision and at most 5e-5 in double, and a fit
            that carries a gradient then goes on until its factors have settled.
        max_iter: The most sweeps.
        mask: True where x is observed.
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
    max_iter, rng = checks.integer(max_iter, "max_iter", 0), checks.generator(seed)
    checks.callback(callback)
    with Progress("hooi", max_iter, progress) as bar:
        intake = take_in(x, bar, mask, batch_dims)
        operand = intake.operand
        target = checked_target(max_error, operand.eps)
        stopping = Stopping.checked(tol, max_iter, _default_tol(operand), 4 * operand.eps)
        if intake.tracked is not None:
            stopping = stopping.for_gradient(tol, init)
        with operand.backend.fitting(operand.device):
            given = starts.checked_model(init, intake)
            unit = None if given is None else starts.unit_model(operand, given)
            bounds = starts.checked_bounds(ranks, unit, operand.shape, target)
            random = rng if given is None and init == "random" else None
            if given is None and random is None:
                intake, bounds = compacted(intake, bounds, target)
            run = _Run(intake, stopping, bar)
            if given and unit and max_iter == 0 and target is None:
                return run.unchanged(given, unit)
            for start in run.starts(bounds, target, unit or random):
                model = run.model_from(start, callback)
                info = cast(FitInfo, model.info)
                if run.record.interrupted or target is None or np.max(info.error) <= target:
                    break
    warn_of_unobserved(run.unobserved)
    warn_if_unfinished("hooi", info, stopping, run.record)
    if not run.record.interrupted:
        check_reached(info.error, target, model.ranks, operand.eps)
    return model if intake.tracked is None else with_hooi_gradient(intake, model)


def _default_tol(operand: Operand) -> float:
    if operand.eps > 1e-10:
        return 1e-4
    # Cheap sweeps go on through plateaus. With holes, progress is too slow for that.
    return 1e-5 if is_small(operand) and not operand.missing else 5e-5


class _Run:
    """The fits of one call, and the record of the last."""

    def __init__(self, intake: Intake, stopping: Stopping, progress: Progress) -> None:
        self.intake, self.operand = intake, intake.operand
        self.stopping, self.progress = stopping, progress
        self.items = np.arange(np.prod(intake.batch_shape, dtype=int)).reshape(intake.batch_shape)
        self.record = Record(self.items.size)

    @cached_property
    def unobserved(self) -> Sequence[np.ndarray]:
        return self.operand.unobserved_slices()

    def starts(
        self, bounds: Ranks, target: float | None, init: Fit | np.random.Generator | None
    ) -> Iterator[Fit]:
        """The start that was asked for; then, should it miss the target, one that cannot."""
        operand, found = self.operand, None
        if isinstance(init, Fit):
            start = starts.start_from(operand, init)
            if target:
                start = self._canonical(start)
                start = starts.trimmed(operand, start, relative_errors(operand, start), target)
            yield start
        if target:
            found = starts.trimmed(operand, *self._within(bounds, target), target)
            if operand.missing:
                found = starts.pared(operand, found, target)
        if isinstance(init, np.random.Generator):
            yield starts.random_start(operand, found.ranks if found else bounds, init)
        if self.intake.tracked is not None and len(operand.shape) == 2 and not operand.missing:
            # A gradient needs the exact SVD, which sweeps approach only as fast as the gaps allow.
            found = found or Hosvd(operand, bounds, exact=True).at(bounds)[0]
        yield found or starts.hosvd_start(operand, bounds)

    def _within(self, bounds: Ranks, target: float) -> Measured:
        operand = self.operand
        if not operand.missing:
            return Hosvd(operand, bounds).within(target)

        # Zeros in the holes would inflate the singular values, so ranks are tried in turn.
        def fit_at(ranks: Ranks) -> Measured:
            fit, errors = self._fit_from(starts.hosvd_start(operand, ranks))
            return self._canonical(fit), errors

        return searched(operand, bounds, target, fit_at, rank=1, growth=1.3)

    def model_from(self, start: Fit, callback: Callback | None) -> TuckerTensor:
        """Sweep from `start` until the fit stops."""
        if callback is None:
            return self._model(*self._fit_from(start))

        def report(state: State) -> Any:
            return callback(self._model(_as_fit(state), self.record.errors))

        return self._model(*self._fit_from(start, report))

    def _fit_from(self, start: Fit, report: Callable[[State], Any] | None = None) -> Measured:
        operand, self.record = self.operand, Record(self.items.size)
        solver = (ImputingSweeps if operand.missing else Sweeps)(operand, start, self.stopping.tol)
        fit = _as_fit(iterate(solver, self.stopping, self.record, Observers(self.progress, report)))
        operand.forget()
        errors = self.record.errors if self.stopping.max_iter else np.reshape(solver.errors, -1)
        # Errors that were good enough to stop on may not be good enough to report.
        rough = (errors**2 < noise_level(operand)) & (errors**2 > noise_level(operand, rough=True))
        return fit, relative_errors(operand, fit) if rough.any() and not operand.missing else errors

    def _info(self, errors: np.ndarray) -> FitInfo:
        return self.record.info(np.reshape(errors, -1), self.items, missing=self.operand.missing)

    def _canonical(self, fit: Fit) -> Fit:
        """The same model with an all-orthogonal core."""
        if any(slices.any() for slices in self.unobserved):
            return with_zero_rows(self.operand, fit, self.unobserved)
        return recompressed(self.operand, fit, fit.ranks)

    def _model(self, fit: Fit, errors: np.ndarray) -> TuckerTensor:
        return user_model(self.intake, self._canonical(fit), self._info(errors))

    def unchanged(self, given: TuckerTensor, unit: Fit) -> TuckerTensor:
        """The given model, with its error on the data."""
        squares = self.operand.backend.to_numpy(self.operand.squared_residual(unit.model()))
        info = self._info(np.sqrt(squares))
        return TuckerTensor(given.core, given.factors, info=info, **self.intake.labels._asdict())


def _as_fit(state: State) -> Fit:
    return Fit(state[0], state[1:])
