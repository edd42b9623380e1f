"""The life cycle of every iterative fit: intake, plan, sweeps, result, warnings and gradient."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from nmode import checks
from nmode.fitting.driver import Stopping
from nmode.models.info import FitInfo
from nmode.notices import ConvergenceWarning, warn
from nmode.operands.intake import Intake, warn_of_unobserved
from nmode.progress import Progress

Result = TypeVar("Result")


@dataclass(frozen=True)
class Options:
    """The options that mean the same in every fit. None leaves `starts` or `tol` to the fit."""

    name: str
    init: Any
    starts: int | None
    rng: np.random.Generator
    tol: float | None
    max_iter: int
    callback: Callable[[Any], Any] | None
    progress: bool | None

    @classmethod
    def checked(
        cls,
        name: str,
        init: Any,
        starts: Any,
        seed: Any,
        tol: Any,
        max_iter: Any,
        callback: Any,
        progress: Any,
    ) -> "Options":
        """The options for a user's arguments to the function `name`."""
        if not (callback is None or callable(callback)):
            raise TypeError(f"callback must be a function of the model, got {callback!r}")
        starts = None if starts is None else checks.integer(starts, "starts", 1)
        tol = None if tol is None else checks.non_negative(tol, "tol")
        max_iter = checks.integer(max_iter, "max_iter", 0)
        return cls(name, init, starts, checks.generator(seed), tol, max_iter, callback, progress)


class Fit(ABC, Generic[Result]):
    """One call of a decomposition. Its constructor checks arguments and plans, and `run` computes.

    Attributes:
        stopping: When its sweeps end.
        interrupted: Whether the callback ended them.
        unobserved: For each fitted mode, the slices about which the data says nothing.
    """

    stopping: Stopping
    interrupted = False
    unobserved: Sequence[np.ndarray] = ()

    def __init__(self, intake: Intake, options: Options, progress: Progress) -> None:
        self.intake, self.options, self.progress = intake, options, progress

    def stopping_rule(self, default_tol: float, floor: float, settled: float = 0.0) -> Stopping:
        """The rule for the user's `tol`. One that is spelled out at its default is the default."""
        options = self.options
        tol = default_tol if options.tol is None else options.tol
        stopping = Stopping(tol, options.max_iter, floor, settled=settled * (tol >= default_tol))
        if self.intake.tracked is None:
            return stopping
        if options.max_iter == 0:
            raise ValueError("a fit with max_iter=0 has no gradient; pass x.detach()")
        return stopping.for_gradient(options.init) if tol == default_tol else stopping

    @property
    def refreshes(self) -> bool:
        """Whether it is one sweep from the user's model, which nobody expects to converge."""
        stopping, given = self.stopping, not isinstance(self.options.init, str | None)
        return given and stopping.max_iter == 1 and stopping.tol > 0 and self.intake.tracked is None

    def gradient_obstacle(self) -> str | None:
        """What keeps the fit from carrying a gradient, or None if `with_gradient` works."""
        return self.options.name

    @abstractmethod
    def run(self) -> Result:
        """Sweep from every start, with `driver.iterate`, and return the best model."""

    @abstractmethod
    def so_far(self) -> Result | None:
        """The model of the last whole sweep of a run that was cut short, if there was one."""

    def info(self, model: Any) -> FitInfo:
        """The report of a result."""
        info: FitInfo = model.info
        return info

    def review(self, model: Result) -> None:
        """Give the warnings that are particular to this kind of fit."""

    def with_gradient(self, model: Result) -> Result:
        """The model as a function of `intake.tracked`."""
        raise NotImplementedError


def fitted(
    options: Options,
    take_in: Callable[[Progress], Intake],
    plan: Callable[[Intake, Options, Progress], Fit[Result]],
) -> Result:
    """Take a fit through its life. On Ctrl-C, the exception carries the model so far as `model`."""
    fit = None
    with Progress(options.name, _most_sweeps(options), options.progress) as progress:
        try:
            intake = take_in(progress)
            backend, device = intake.operand.backend, intake.operand.device
            with backend.computing(device):
                fit = plan(intake, options, progress)
            if intake.tracked is not None and (obstacle := fit.gradient_obstacle()):
                raise ValueError(f"{obstacle} has no gradient; pass x.detach()")
            with backend.fitting(device):
                model = fit.run()
                warn_of_unobserved(fit.unobserved)
                _warn_if_unfinished(fit, fit.info(model))
                fit.review(model)
        except KeyboardInterrupt as interrupt:
            _attach_progress(interrupt, fit)
            raise
    return model if intake.tracked is None else fit.with_gradient(model)


def _most_sweeps(options: Options) -> int | None:
    return options.max_iter if options.starts in (None, 1) else None


def _attach_progress(interrupt: KeyboardInterrupt, fit: Fit[Any] | None) -> None:
    model = None
    if fit:
        with fit.intake.operand.backend.fitting(fit.intake.operand.device):
            model = fit.so_far()
    vars(interrupt)["model"] = model
    if model is not None:
        interrupt.add_note(
            "The model so far is this exception's .model (sys.last_value.model at a prompt); "
            "pass it as init to go on."
        )


def _warn_if_unfinished(fit: Fit[Any], info: FitInfo) -> None:
    stopping, count = fit.stopping, np.size(info.converged)
    unfinished = count - np.count_nonzero(info.converged)
    expected = fit.interrupted or fit.refreshes
    if unfinished and stopping.tol > 0 and stopping.max_iter > 0 and not expected:
        which = f" for {unfinished} of {count} tensors" if np.ndim(info.error) else ""
        goal = (
            "the factors settled, so its gradient may be inexact; raise max_iter"
            if stopping.drift < np.inf
            else f"the improvement fell to tol={stopping.tol:g}; raise max_iter or tol"
        )
        warn(
            f"{fit.options.name} reached max_iter={stopping.max_iter}{which} before {goal}, "
            "or pass this model as init to go on",
            ConvergenceWarning,
        )
