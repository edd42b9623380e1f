"""Higher-order orthogonal iteration."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from nmode import checks
from nmode.algebra.products import multiply_modes
from nmode.driver import Observers, Record, State, Stopping, iterate, warn_if_unfinished
from nmode.models.info import FitInfo
from nmode.models.tucker import TuckerTensor
from nmode.operands.intake import Intake, take_in, warn_of_unobserved
from nmode.progress import Progress
from nmode.tucker import starts
from nmode.tucker.bases import orthonormal, overlaps, random_columns
from nmode.tucker.fit import Fit, noise_level, relative_errors, user_model
from nmode.tucker.gradient import with_hooi_gradient
from nmode.tucker.ranks import (
    Ranks,
    checked_ranks,
    checked_target,
    lowered,
    trimmed_ranks,
    warn_if_missed,
)
from nmode.tucker.subspaces import recompressed
from nmode.tucker.sweeps import ImputingSweeps, Sweeps
from nmode.tucker.target import Measured, searched
from nmode.tucker.truncation import Hosvd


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
    callback: Callable[[TuckerTensor], Any] | None = None,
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
            sweeps. The default is 1e-4 in single precision and 5e-5 in double.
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
    if callback is not None and not callable(callback):
        raise TypeError(f"callback must be a function of the model, got {callback!r}")
    with Progress("hooi", max_iter, progress) as bar:
        intake = take_in(x, bar, mask, batch_dims)
        operand = intake.operand
        target = checked_target(max_error, operand.eps)
        default_tol = 1e-4 if operand.eps > 1e-10 else 5e-5
        stopping = Stopping.checked(tol, max_iter, default_tol, 4 * operand.eps)
        if intake.tracked is not None and max_iter == 0:
            raise ValueError("hooi has no gradient with max_iter=0; use hosvd, or pass x.detach()")
        with operand.backend.fitting(operand.device):
            run = _Run(intake, stopping, bar)
            given = starts.checked_model(init, intake)
            unit = given and starts.unit_model(operand, given)
            bounds = _bounds(ranks, unit, operand.shape, target)
            if given and unit and max_iter == 0 and target is None:
                return run.unchanged(given, unit)
            random = rng if given is None and init == "random" else None
            for start in run.starts(bounds, target, unit, random):
                model = run.model_from(start, callback)
                if run.record.interrupted or target is None or np.max(model.info.error) <= target:
                    break
    warn_of_unobserved(run.unobserved)
    warn_if_unfinished("hooi", model.info, stopping, run.record)
    if not run.record.interrupted:
        warn_if_missed(model.info.error, target, model.ranks)
    return model if intake.tracked is None else with_hooi_gradient(intake, model)


def _bounds(ranks: Any, given: Fit | None, shape: tuple[int, ...], target: float | None) -> Ranks:
    """The checked `ranks`, which a given start must have or, with a target, stay within."""
    if given is None:
        return checked_ranks(ranks, shape, target)
    own = lowered(given.ranks, shape)
    if ranks is None:
        ranks = own if target is None else [r and size for r, size in zip(own, shape, strict=True)]
    bounds = checked_ranks(ranks, shape, target)
    capped = [r and bound and min(r, bound) for r, bound in zip(own, bounds, strict=True)]
    if own != (capped if target and own.count(None) == bounds.count(None) else bounds):
        raise ValueError(f"init has the ranks {tuple(own)}, which do not fit ranks={ranks!r}")
    return bounds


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
        self,
        bounds: Ranks,
        target: float | None,
        given: Fit | None,
        rng: np.random.Generator | None,
    ) -> Iterator[Fit]:
        """The start that was asked for; then, should it miss the target, one that cannot."""
        operand = self.operand
        if given:
            start = starts.start_from(operand, given)
            yield self._trimmed(start, relative_errors(operand, start), target) if target else start
        if target is None:
            yield (
                starts.random_start(operand, bounds, rng)
                if rng
                else starts.hosvd_start(operand, bounds)
            )
            return
        if operand.missing:  # zeros in the holes would inflate the singular values
            found = searched(operand, bounds, target, self._fit_at, rank=1, growth=1.3)
        else:
            found = Hosvd(operand, bounds).within(target)
        start = self._trimmed(*found, target)
        if rng:
            yield starts.random_start(operand, start.ranks, rng)
        yield start

    def _fit_at(self, ranks: Ranks) -> Measured:
        return self._fit_from(starts.hosvd_start(self.operand, ranks))

    def _trimmed(self, fit: Fit, errors: np.ndarray, target: float) -> Fit:
        operand = self.operand
        fit = recompressed(operand, fit, lowered(fit.ranks, operand.shape))
        ranks, _ = trimmed_ranks(operand, fit.core, fit.ranks, errors, target)
        return starts.with_lowered_ranks(operand, fit.cut(operand.xp, ranks))

    def model_from(
        self, start: Fit, callback: Callable[[TuckerTensor], Any] | None
    ) -> TuckerTensor:
        """Sweep from `start` until the fit stops."""

        def report(state: State) -> Any:
            return callback and callback(self._model(_as_fit(state), self.record.errors))

        return self._model(*self._fit_from(start, report if callback else None))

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

    def _model(self, fit: Fit, errors: np.ndarray) -> TuckerTensor:
        if any(slices.any() for slices in self.unobserved):
            fit = self._without_unobserved(fit)
        else:
            fit = recompressed(self.operand, fit, fit.ranks)
        return user_model(self.intake, fit, self._info(errors))

    def _without_unobserved(self, fit: Fit) -> Fit:
        """The fit with zero rows for the slices that have no data, and ranks that allow those."""
        operand, backend, rng = self.operand, self.operand.backend, np.random.default_rng(0)
        seen = [
            backend.from_numpy(~u[..., None], operand.device, operand.dtype)
            for u in self.unobserved
        ]

        def zeroed(bases: Sequence[Any]) -> list[Any]:
            return [u if u is None else u * rows for u, rows in zip(bases, seen, strict=True)]

        # Noise keeps columns independent, so that QR has no need of the zero rows.
        noisy = [
            u if u is None else u + operand.eps * random_columns(operand, rng, *u.shape[-2:])
            for u in fit.bases
        ]
        bases = [u if u is None else orthonormal(backend, u) for u in zeroed(noisy)]
        core = multiply_modes(backend, fit.core, overlaps(operand.xp, bases, zeroed(fit.bases)))
        sizes = [int(np.max(np.sum(~slices, axis=-1))) for slices in self.unobserved]
        core, bases = recompressed(operand, Fit(core, bases), lowered(fit.ranks, sizes))
        return Fit(core, zeroed(bases))

    def unchanged(self, given: TuckerTensor, unit: Fit) -> TuckerTensor:
        """The given model, with its error on the data."""
        squares = self.operand.backend.to_numpy(self.operand.squared_residual(unit.model()))
        info = self._info(np.sqrt(squares))
        return TuckerTensor(given.core, given.factors, info=info, **self.intake.labels._asdict())


def _as_fit(state: State) -> Fit:
    return Fit(state[0], state[1:])
