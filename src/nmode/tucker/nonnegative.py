"""`nonnegative_tucker`, as a call runs it. Its sweeps are in `hals`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from nmode import checks
from nmode.algebra.arrays import is_complex, nonzero_or_one
from nmode.algebra.norms import widened
from nmode.fitting.driver import Observers, Record, Stopping, iterate
from nmode.fitting.life_cycle import Fit, Options, fitted
from nmode.models.tucker import TuckerTensor
from nmode.operands.intake import Intake, take_in, untraced
from nmode.progress import Progress
from nmode.tucker import plan, starts
from nmode.tucker.hals import Goal, Hals, anchored_start
from nmode.tucker.iteration import HooiFit
from nmode.tucker.point import Point, core_scale, in_order_of, labelled, slice_energies, unit_fit

_TOL = 5e-5
_MOST_SWEEPS_ON_GUIDE = 1000
# The guide's weight over that of the observed entries, if nearly all are holes.
_PULL = 0.1
# Starts whose errors agree this closely have found the same minimum.
_SAME = 1e-3


@untraced
def nonnegative_tucker(
    x: Any,
    ranks: int | Sequence[int | None] | None = None,
    *,
    init: Any = "auto",
    starts: int | None = None,
    seed: checks.Seed = 0,
    tol: float | None = None,
    max_iter: int = 1000,
    mask: Any = None,
    shrinkage: float = 1.0,
    callback: Callable[[TuckerTensor], Any] | None = None,
    progress: bool | None = None,
) -> TuckerTensor:
    """Fit a Tucker model whose core and factors have no negative entry.

    It minimizes |x - core ×_0 U_0 ×_1 U_1 ...| over the observed entries. Most sweeps fit the model
    of `hooi` in place of x, which costs no pass over the data (Zhou, Cichocki and Xie, 2012), and
    the last ones fit x itself. Columns have the norm 1, and the core's slices descend in norm.

    Args:
        x: One real tensor: dense, sparse or out-of-core. NaN marks a hole.
        ranks: One rank for all modes, or one for each, where None leaves a mode whole. Ranks that
            the shape does not allow are lowered. By default, those of `init`.
        init: "auto" (from the most distinct slices of each mode), "random" (from other slices),
            a model, or a (core, factors) pair, of which the absolute values are taken. The result
            keeps the order of its columns.
        starts: How many starts to fit to the end; the best is returned. All but the first are
            random.
        seed: Fixes the random starts.
        tol: The relative improvement of the error in a sweep at which to stop; by default 5e-5.
            Errors below 1e-3 count as that.
        max_iter: The most sweeps on x itself. Up to ten times as many, or 1000, come before them.
        mask: True where x is observed.
        shrinkage: With holes, the fit is drawn weakly to that of `hooi` with this `shrinkage`,
            which decides what the observed entries leave open. 0 gives plain least squares.
        callback: Gets the model after each sweep on x, and stops the fit by returning True.
        progress: Whether to show a progress bar; by default, once the call has run for a while.

    Example:
        >>> import numpy as np, nmode
        >>> x = np.kron([[1.0, 2], [0, 3]], np.ones((2, 3)))
        >>> model = nmode.nonnegative_tucker(x, 2)
        >>> np.allclose(model.to_dense(), x), bool(model.core.min() >= 0)
        (True, True)
    """
    name = "nonnegative_tucker"
    options = Options.checked(name, init, starts, seed, tol, max_iter, callback, progress)
    fit = partial(
        _NonnegativeFit, ranks=ranks, shrinkage=checks.non_negative(shrinkage, "shrinkage")
    )
    return fitted(options, partial(take_in, x, mask=mask), fit)


class _NonnegativeFit(Fit[TuckerTensor]):
    """One call of `nonnegative_tucker`."""

    def __init__(
        self, intake: Intake, options: Options, progress: Progress, ranks: Any, shrinkage: float
    ) -> None:
        super().__init__(intake, options, progress)
        operand, init = intake.operand, options.init
        if is_complex(operand.xp, operand.dtype):
            raise TypeError(f"nonnegative_tucker needs real data, got x of type {operand.dtype}")
        if isinstance(init, str) and init not in ("auto", "random"):
            raise ValueError(f"init must be 'auto', 'random' or a Tucker model, got {init!r}")
        self.given = None if isinstance(init, str) else starts.checked_model(init, intake)
        if self.given:
            self.ranks = starts.checked_bounds(ranks, self.given, None)
        elif ranks is None:
            raise ValueError("give ranks, such as ranks=10, or a model as init")
        else:
            self.ranks = plan.checked_ranks(ranks, operand.shape, None)
        self.operand, self.shrinkage = operand, shrinkage
        self.stopping = self.stopping_rule(_TOL, 16 * operand.eps)
        self.runs: list[tuple[Hals, Record]] = []

    def run(self) -> TuckerTensor:
        operand, options = self.operand, self.options
        self.unobserved = operand.unobserved_slices()
        share = operand.count / math.prod(operand.shape)
        goal = Goal(operand)
        if operand.missing and self.shrinkage:
            goal = Goal(operand, self._guide[0], _PULL * share * (1 - share))
        for number in range((options.starts or 1) if options.max_iter else 1):
            solver, record = Hals(operand, goal, self._start(number)), Record(1)
            self.runs.append((solver, record))
            report = options.callback and partial(self._report, solver, record)
            iterate(solver, self.stopping, record, Observers(self.progress, report))
            if record.interrupted:
                self.interrupted = True
                break
        return self._best_model()

    def _report(self, solver: Hals, record: Record, state: Any) -> Any:
        return self.options.callback and self.options.callback(self._model(solver, record))

    def so_far(self) -> TuckerTensor | None:
        return self._best_model() if self.runs else None

    @cached_property
    def _guide(self) -> tuple[Point, float]:
        """The model of `hooi` in the operand's units, and its squared error over all entries."""
        operand = self.operand
        options = replace(self.options, init="auto", tol=None, max_iter=200, callback=None)
        fit = HooiFit(
            self.intake, options, Progress("", None, False), self.ranks, None, self.shrinkage
        )
        model = fit.run()
        squares = fit.info(model).error ** 2 * math.prod(operand.shape) / operand.count
        return unit_fit(operand, model), squares

    def _start(self, number: int) -> Point:
        """The user's model, or a fit of the guide in the widest type."""
        operand, options, xp = self.operand, self.options, self.operand.xp
        if self.given and not number:
            return unit_fit(operand, self.given).map(xp.abs)
        guide = self._guide[0].map(partial(widened, operand.backend))
        rng = None if options.init == "auto" and not number else options.rng
        start = anchored_start(operand.backend, guide, rng)
        solver = Hals(operand, Goal(None, guide, floor=self._guide[1]), start)
        sweeps = min(10 * options.max_iter, _MOST_SWEEPS_ON_GUIDE)
        stopping = Stopping(self.stopping.tol or _TOL, sweeps, self.stopping.floor)
        iterate(solver, stopping, Record(1), Observers(Progress("", None, show=False)))
        return solver.fit.map(lambda array: xp.astype(array, operand.dtype, copy=False))

    def _best_model(self) -> TuckerTensor:
        values = np.sqrt([solver.value for solver, _ in self.runs])
        at_best = np.sum(values <= values.min() * (1 + _SAME) + self.operand.eps**0.5)
        return self._model(*self.runs[values.argmin()], int(at_best))

    def _model(self, solver: Hals, record: Record, at_best: int = 1) -> TuckerTensor:
        operand, fit = self.operand, self._normal_form(solver.fit)
        info = record.info(
            np.array([math.sqrt(operand.squared_residual(fit.model()))]),
            np.array(0),
            missing=operand.missing,
            starts=len(self.runs),
            starts_at_best=at_best,
            nonnegative=tuple(fit.modes),
            route="model" if self.given else "anchors",
        )
        return labelled(self.intake, Point(fit.core * core_scale(operand), fit.bases), info)

    def _normal_form(self, fit: Point) -> Point:
        """Zero rows for unobserved slices, and unit columns, by weight or in the start's order."""
        backend, xp, device = self.operand.backend, self.operand.xp, self.operand.device
        core, factors = fit.core, list(fit.bases)
        for n in fit.modes:
            factor: Any = factors[n]
            if len(self.unobserved):
                factor = xp.where(
                    backend.from_numpy(self.unobserved[n][:, None], device), 0, factor
                )
            lengths = xp.linalg.vector_norm(factor, axis=0)
            factors[n] = factor / nonzero_or_one(xp, lengths)
            core = core * lengths[(..., *[None] * (core.ndim - n - 1))]
        if self.given:
            start = unit_fit(self.operand, self.given).map(xp.abs)
            return in_order_of(self.operand, Point(core, factors), start)
        for n in fit.modes:
            order = np.argsort(-slice_energies(backend, core, n, 0)[0], kind="stable")
            order = backend.from_numpy(order, device)
            core, factors[n] = xp.take(core, order, axis=n), xp.take(factors[n], order, axis=1)
        return Point(core, factors)
