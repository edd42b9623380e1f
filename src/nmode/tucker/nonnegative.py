"""`nonnegative_tucker`, as a call runs it. Its sweeps are in `admm`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, cast

import numpy as np

from nmode import checks
from nmode.algebra.arrays import is_complex, nonzero_or_one
from nmode.algebra.columns import revived
from nmode.algebra.norms import safe_norm, widened
from nmode.fitting.driver import Observers, Record, Stopping, iterate
from nmode.fitting.life_cycle import Fit, Options, fitted
from nmode.models.tucker import TuckerTensor
from nmode.operands.intake import Intake, take_in, untraced
from nmode.progress import Progress
from nmode.tucker import anchors, plan, starts
from nmode.tucker.admm import Admm, Goal
from nmode.tucker.iteration import HooiFit
from nmode.tucker.point import (
    Point,
    arrays_of,
    core_scale,
    in_order_of,
    labelled,
    lost_energy,
    slice_energies,
    unit_fit,
)
from nmode.tucker.sketch import compress
from nmode_backends import Array

_TOL = 2e-5
# The core on which starts race has this many times the entries of the model's.
_SPARE_ENTRIES = 4
# The guide's weight over that of the observed entries, if nearly all are holes.
_PULL = 0.1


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

    It minimizes |x - core ×_0 U_0 ×_1 U_1 ...| over the observed entries. Starts race on an
    orthogonal Tucker model of x, which costs no pass over the data (Zhou, Cichocki and Xie, 2012),
    and the winner is fitted to x itself. Columns have the norm 1, and the core's slices descend
    in norm.

    Args:
        x: One real tensor: dense, sparse or out-of-core. NaN marks a hole.
        ranks: One rank for all modes, or one for each, where None leaves a mode whole. Ranks that
            the shape does not allow are lowered. By default, those of `init`.
        init: "auto" (the winner of a race of several starts), "random", a model, or a
            (core, factors) pair, of which the absolute values are taken. The result keeps the
            order of its columns.
        starts: How many starts to fit to the end; the best is returned. All but the first are
            random. With 1 there is no race.
        seed: Fixes the random starts.
        tol: The relative improvement of the error in a sweep at which to stop; by default 2e-5.
            Errors below 1e-3 count as that. With 0 there is no race.
        max_iter: The most sweeps on x itself. No round of the race has over ten times as many.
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
        self.runs: list[tuple[Admm, Record]] = []
        self.entrants = self.agreed = 1  # of the last race

    def run(self) -> TuckerTensor:
        operand, options = self.operand, self.options
        self.unobserved = operand.unobserved_slices()
        share = operand.count / math.prod(operand.shape)
        goal = Goal(operand)
        if operand.missing and self.shrinkage:
            goal = Goal(operand, self._guide.guide, _PULL * share * (1 - share))
        for number in range((options.starts or 1) if options.max_iter else 1):
            settled = bool(number) or not self.given
            solver, record = Admm(operand, goal, self._start(number), settled), Record(1)
            self.runs.append((solver, record))
            report = options.callback and partial(self._report, solver, record)
            iterate(solver, self.stopping, record, Observers(self.progress, report))
            if record.interrupted:
                self.interrupted = True
                break
        return self._best_model()

    def gradient_obstacle(self) -> str:
        return "nonnegative_tucker, whose core and factors are seldom unique,"

    def _report(self, solver: Admm, record: Record, state: Any) -> Any:
        return self.options.callback and self.options.callback(self._model(solver, record))

    def so_far(self) -> TuckerTensor | None:
        return self._best_model() if self.runs else None

    @cached_property
    def _guide(self) -> Goal:
        """An orthogonal model to fit in place of the data: a wider one, or with holes `hooi`'s."""
        operand, shape = self.operand, self.operand.shape
        if not operand.missing:
            growth = _SPARE_ENTRIES ** (1 / len(shape))
            guide = Point(*compress(operand, [r and math.ceil(r * growth) for r in self.ranks]))
            return Goal(None, guide, floor=abs(float(lost_energy(operand, guide.core))))
        options = replace(self.options, init="auto", tol=None, max_iter=200, callback=None)
        fit = HooiFit(
            self.intake, options, Progress("", None, False), self.ranks, None, self.shrinkage
        )
        model = fit.run()
        squares = fit.info(model).error ** 2 * math.prod(shape) / operand.count
        return Goal(None, unit_fit(operand, model), floor=squares)

    @cached_property
    def _given_start(self) -> Point:
        operand, rng, model = self.operand, self.options.rng, cast(TuckerTensor, self.given)
        if not self.options.max_iter:
            return unit_fit(operand, model).map(operand.xp.abs)
        model = model._map(lambda array: revived(operand.xp.abs(array), -1, rng))
        return self._with_unit_columns(arrays_of(operand.as_start(model)))

    def _with_unit_columns(self, fit: Point) -> Point:
        backend, core, factors = self.operand.backend, fit.core, list(fit.bases)
        for n in fit.modes:
            lengths = safe_norm(backend, cast(Array, factors[n]).mT, 1)
            factors[n] = factors[n] / nonzero_or_one(backend.xp, lengths)
            core = core * lengths[(..., *[None] * (core.ndim - n - 1))]
        return Point(core, factors)

    def _start(self, number: int) -> Point:
        """The user's model, or a fit of the guide in the widest type."""
        operand, options, xp = self.operand, self.options, self.operand.xp
        if self.given and not number:
            return self._given_start
        guide = self._guide.guide.map(partial(widened, operand.backend))
        narrow, numbers = guide.cut(xp, self.ranks), [number + (options.init != "auto")]
        if numbers == [0] and options.starts != 1 and options.max_iter and self.stopping.tol:
            numbers = list(range(anchors.field_size(narrow)))
        entrants = [anchors.start(narrow, n, options.rng) for n in numbers]
        sweeps = 10 * options.max_iter or 1
        stopping = Stopping(self.stopping.tol or _TOL, sweeps, self.stopping.floor)
        goal, self.entrants = self._guide._replace(guide=guide), len(entrants)
        winner, self.agreed = anchors.race(operand, goal, entrants, stopping, self.progress)
        return winner.map(lambda array: xp.astype(array, operand.dtype, copy=False))

    def _best_model(self) -> TuckerTensor:
        values = np.sqrt([solver.values[0] for solver, _ in self.runs])
        at_best = anchors.level_with_best(values, self.operand.eps).sum()
        return self._model(*self.runs[values.argmin()], int(at_best))

    def _model(self, solver: Admm, record: Record, at_best: int = 1) -> TuckerTensor:
        operand, fit = self.operand, self._normal_form(solver.fit)
        alone = len(self.runs) == 1  # else the starts that were fitted to the end are reported
        info = record.info(
            np.array([math.sqrt(operand.squared_residual(fit.model()))]),
            np.array(0),
            missing=operand.missing,
            starts=max(len(self.runs), self.entrants * alone),
            starts_at_best=self.agreed if alone else at_best,
            nonnegative=tuple(fit.modes),
            route="model" if self.given else "anchors",
        )
        return labelled(self.intake, Point(fit.core * core_scale(operand), fit.bases), info)

    def _normal_form(self, fit: Point) -> Point:
        """Zero rows for unobserved slices, and unit columns, by weight or in the start's order."""
        backend, xp, device = self.operand.backend, self.operand.xp, self.operand.device
        factors: list[Any] = list(fit.bases)
        for n in fit.modes if len(self.unobserved) else ():
            unseen = backend.from_numpy(self.unobserved[n][:, None], device)
            factors[n] = xp.where(unseen, 0, factors[n])
        core, factors[:] = self._with_unit_columns(Point(fit.core, factors))
        if self.given:
            return in_order_of(self.operand, Point(core, factors), self._given_start)
        for n in fit.modes:
            order = np.argsort(-slice_energies(backend, core, n, 0)[0], kind="stable")
            order = backend.from_numpy(order, device)
            core, factors[n] = xp.take(core, order, axis=n), xp.take(factors[n], order, axis=1)
        return Point(core, factors)
