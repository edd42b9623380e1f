"""`hosvd` and `hooi`: their arguments, and the model that comes back."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from nmode import checks
from nmode.fitting.life_cycle import Fit, Options, fitted
from nmode.models.info import FitInfo
from nmode.models.tucker import TuckerTensor
from nmode.operands.base import Operand
from nmode.operands.intake import Intake, take_in, untraced
from nmode.progress import Progress
from nmode.tucker import starts
from nmode.tucker.fit import arrays_of, labelled, unit_fit, user_model
from nmode.tucker.gradient import with_hooi_gradient, with_hosvd_gradient
from nmode.tucker.plan import is_small
from nmode.tucker.ranks import Ranks, checked_ranks, lowered
from nmode.tucker.run import Callback, Run
from nmode.tucker.target import check_reached, checked_target
from nmode.tucker.truncation import Hosvd


@untraced
def hosvd(
    x: Any,
    ranks: int | Sequence[int | None] | None = None,
    *,
    max_error: float | None = None,
    sequential: bool = True,
    batch_dims: int = 0,
    progress: bool | None = None,
) -> TuckerTensor:
    """Compute a Tucker model directly, by the truncated higher-order SVD.

    The factor U_n holds the leading left singular vectors of the unfolding X_(n), and the core is
    x ×_0 U_0^H ×_1 U_1^H ... The error is at most √N times that of the best model of these ranks
    (De Lathauwer, De Moor and Vandewalle, 2000). `hooi` improves on it.

    Args:
        x: A dense, sparse or out-of-core tensor without missing entries.
        ranks: One rank for all modes, or one for each, where None leaves a mode whole. Ranks that
            the shape does not allow are lowered. With `max_error` they are upper bounds.
        max_error: The relative error to reach with the smallest model that can be found.
            Without `ranks`, that may leave modes whole.
        sequential: Shrink the tensor after each mode, which is faster and has the same bound
            (Vannieuwenhoven, Vandebril and Meerbergen, 2012). False gives the textbook algorithm.
        batch_dims: How many leading axes count independent tensors.
        progress: Whether to show a progress bar; by default, once the call has run for a while.

    Example:
        >>> import numpy as np, nmode
        >>> x = 1 / (1 + np.indices((30, 30, 30)).sum(axis=0))
        >>> nmode.hosvd(x, (4, 3, None)).ranks
        (4, 3, 30)
        >>> nmode.hosvd(x, max_error=1e-10).info.error <= 1e-10
        True
    """
    with Progress("hosvd", None, progress) as bar:
        intake = take_in(x, bar, batch_dims=batch_dims)
        target = checked_target(max_error, intake.operand)
        bounds: Ranks = checked_ranks(ranks, intake.operand.shape, target)
        intake, bounds = _compacted(intake, bounds, target)
        operand, kept = intake.operand, bounds
        with operand.backend.fitting(operand.device):
            method = Hosvd(operand, bounds, sequential, intake.tracked is not None, bar)
            if target is None:
                fit, errors = method.at(bounds)
            else:
                fit, kept, errors = method.smallest(target, _optional(intake, ranks))
            model = user_model(
                intake, fit, _direct_info(errors.reshape(intake.batch_shape), method.route)
            )
    if intake.tracked is not None:
        order = [mode for mode in method.order if mode in fit.modes]
        model = with_hosvd_gradient(intake, model, order if sequential else None)
    if kept != fit.ranks:  # after the gradient is attached, which knows only whole HOSVDs
        model = labelled(intake, arrays_of(model).cut(operand.xp, kept), model.info)
    check_reached(errors, target, model.ranks, operand.eps)
    return model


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
    callback: Callback | None = None,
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
            are the default for `ranks`.
        seed: Draws the random start.
        tol: The relative improvement of the error at which to stop; 0 runs `max_iter` exact
            sweeps. The default is 1e-4 in single precision and at most 5e-5 in double, and a fit
            that carries a gradient then goes on until its factors have settled.
        max_iter: The most sweeps.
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
    plan = partial(_HooiFit, ranks=ranks, max_error=max_error, shrinkage=shrinkage)
    return fitted(options, partial(take_in, x, mask=mask, batch_dims=batch_dims), plan)


class _HooiFit(Fit[TuckerTensor]):
    """One call of `hooi`, which tries each route of its plan until one reaches `max_error`."""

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
        operand = intake.operand
        self.target = checked_target(max_error, operand)
        self.stopping = self.stopping_rule(_default_tol(operand), 16 * operand.eps)
        self.warm = starts.checked_model(options.init, intake)
        self.unit = None if self.warm is None else unit_fit(operand, self.warm)
        self.bounds = starts.checked_bounds(ranks, self.unit, operand.shape, self.target)
        self.random = options.rng if self.warm is None and options.init == "random" else None
        if self.warm is None and self.random is None:
            self.intake, self.bounds = _compacted(intake, self.bounds, self.target)
        self.optional = [] if self.warm else _optional(self.intake, ranks)
        self.sweeps = Run(self.intake, self.stopping, progress, shrinkage)

    def run(self) -> TuckerTensor:
        sweeps, target = self.sweeps, self.target
        if self.warm and self.unit and self.stopping.max_iter == 0 and target is None:
            return sweeps.unchanged(self.warm, self.unit)
        for start in sweeps.starts(self.bounds, target, self.unit or self.random, self.optional):
            model = sweeps.model_from(start, self.options.callback)
            self.interrupted = sweeps.record.interrupted
            if self.interrupted or target is None or np.max(self.info(model).error) <= target:
                break
        self.unobserved = sweeps.unobserved
        return model

    def so_far(self) -> TuckerTensor | None:
        return self.sweeps.model_so_far()

    def review(self, model: TuckerTensor) -> None:
        if not self.interrupted:
            check_reached(self.info(model).error, self.target, model.ranks, self.intake.operand.eps)

    def gradient_obstacle(self) -> None:
        return None

    def with_gradient(self, model: TuckerTensor) -> TuckerTensor:
        sweeps = self.sweeps
        return with_hooi_gradient(self.intake, model, sweeps.used_double, sweeps.shrinkage)


def _default_tol(operand: Operand) -> float:
    if not operand.is_double:
        return 1e-4
    # Cheap sweeps go on through plateaus. With holes, progress is too slow for that.
    return 1e-5 if is_small(operand) and not operand.missing else 5e-5


def _compacted(intake: Intake, bounds: Ranks, target: float | None) -> tuple[Intake, Ranks]:
    """The data without the empty slices that these ranks can spare, and the ranks for it."""
    intake = intake.compacted(bounds if target is None else [bound and 1 for bound in bounds])
    return intake, lowered(bounds, intake.operand.shape) if intake.kept else bounds


def _optional(intake: Intake, ranks: Any) -> list[int]:
    """The modes that a search for ranks may leave whole."""
    compacted = [mode for mode, *_ in intake.kept]
    return [n for n in range(len(intake.operand.shape)) if ranks is None and n not in compacted]


def _direct_info(errors: np.ndarray, route: str) -> FitInfo:
    if errors.ndim:
        return FitInfo(errors, np.ones(errors.shape, dtype=bool), 0, route=route)
    return FitInfo(float(errors), True, 0, route=route)
