"""The stages of a CP fit: a small core, the data, double precision, and the ridge that suits."""

from dataclasses import replace

import numpy as np

from nmode.cp import overfactoring, ridge, starts
from nmode.cp.als import ALS, Start
from nmode.cp.core import Core, double_core, leading_core
from nmode.cp.extrapolation import inflation, wanted_ridge
from nmode.cp.priors import with_priors
from nmode.cp.problem import Problem
from nmode.fitting.driver import Observers, Record, Stopping, iterate
from nmode.fitting.fills import is_deflating
from nmode.operands.few_holes import FewHolesOperand
from nmode_backends import Array

# The core is left once a sweep on it gains less than this.
_CORE_TOL = 1e-4
# Once one stage has waited for swamps to end, this many sweeps show that a fit has settled.
_SHORT_WINDOW = 4
# Fits that take more sweeps than this, or end with an error below this, may have met a swamp.
_SLOW, _CLOSE = 20, 0.01
# A fit whose last sweep gained more than this has not shown that its optimum is finite.
_FINITE = 1e-7


class Stages:
    """Sweeps that share one record. A callback always gets factors of the data."""

    def __init__(
        self,
        algorithm: type[ALS],
        problem: Problem,
        stopping: Stopping,
        record: Record,
        observers: Observers,
        bounded: bool = False,
    ) -> None:
        self.algorithm, self.problem, self.stopping = algorithm, problem, stopping
        self.record, self.observers, self.data = record, observers, problem.operand
        self.ceiling = ridge.DIVERGED if bounded else np.inf

    def on_core(self, core: Core, factors: list[Array], start: Start) -> list[Array]:
        """Fit factors of a core, and return them as factors of the data.

        A fit that may settle crosses its swamps here, where sweeps are cheap. Others stay rough.
        """
        stopping, floor = self.stopping, 10 * core.operand.eps**0.5
        tol = max(stopping.settled / 10 or _CORE_TOL, stopping.tol)
        self.stopping = replace(stopping, window=_SHORT_WINDOW)
        return self._run(
            core, factors, start, replace(stopping, tol=tol, floor=floor, drift=np.inf)
        )

    def on_data(
        self, factors: list[Array], start: Start, chosen: np.ndarray | bool = True
    ) -> list[Array]:
        """Fit the `chosen` items to the end."""
        whole = Core(self.data, [None] * len(factors), self.data.dtype)
        return self._run(whole, factors, start, self.stopping, chosen)

    def in_double(self, leading: Core | None, factors: list[Array]) -> list[Array] | None:
        """Go on with the items that may be in a swamp, whose gains single precision cannot see.

        Returns None if there are none, or if there is no room.
        """
        record, stopping = self.record, self.stopping
        close = (record.errors < _CLOSE) & (record.errors > 100 * self.data.eps)
        stopped = record.converged & (record.sweeps < stopping.max_iter)
        # The shares of similar spectra hardly show in the error either.
        chosen = stopped & ((record.sweeps > _SLOW) | close | bool(self.problem.shares))
        has_gradient = stopping.drift < np.inf
        if not chosen.any():
            return None
        problem = self.problem
        held = problem.nonnegative or problem.constraints or len(problem.free) < len(factors)
        if isinstance(self.data, FewHolesOperand) and not (held or has_gradient or chosen.size > 1):
            leading = leading_core(self.data, factors[0].shape[-2])  # in place of a whole copy
        core = double_core(self.data, leading, factors, has_gradient)
        if core is None:
            return None
        factors = self._run(core, core.entered(factors), Start.WARM, stopping.in_double(), chosen)
        return factors if core.is_whole else self.on_data(factors, Start.WARM, chosen)

    def for_holes(self, factors: list[Array]) -> list[Array]:
        """Raise the ridge where the holes call for it, and again while that deflates the fills."""
        record = self.record
        wanted = wanted_ridge(self.problem, factors, record.errors, self._may_go_on())
        before = inflation(self.problem, factors) if wanted.any() else 0.0
        while wanted.any():
            self._set_ridge(factors, wanted > 0, ridge.raised(wanted, record.errors))
            factors = self.on_data(factors, Start.WARM, wanted > 0)
            after = inflation(self.problem, factors)
            again = (wanted > 0) & is_deflating(before, after)
            wanted, before = 2 * self._ridges().sum(axis=0) * (again & self._may_go_on()), after
        return factors

    def with_priors(self, factors: list[Array]) -> list[Array]:
        """Go on with what is assumed of the components that the holes hide in some slices."""
        problem, chosen = with_priors(self.problem, factors, self.record.errors, self._may_go_on())
        if not chosen.any():
            return factors
        self.problem, factors = problem, [f * problem.support[n] for n, f in enumerate(factors)]
        return self.on_data(factors, Start.WARM, chosen)

    def bounded(self, factors: list[Array]) -> tuple[list[Array], np.ndarray]:
        """Raise the ridge of the items that run away, until they no longer do.

        Also returns which of them diverged.
        """
        record, count, least = self.record, len(self.record.sweeps), self._ridges()[0]
        shares = np.resize(self.problem.observed_shares, count)
        diverged, released = np.zeros((2, count), dtype=bool)
        while (is_open := self._may_go_on()).any():
            weights = ridge.component_weights(self.problem, factors).max(axis=1) * np.sqrt(shares)
            arrived = ~record.slow & (weights < ridge.DIVERGED / 2) & (self.stopping.tol <= _FINITE)
            arrived &= record.errors < _CLOSE  # else the noise hides what such weights stand for
            heavy = is_open & (weights > ridge.LARGEST_WEIGHT) & (diverged | ~arrived)
            heavy &= record.sweeps + _SLOW <= self.stopping.max_iter  # a fit cut short is worse
            # A ridge can also lead out of a swamp, to an optimum that needs none.
            freed = is_open & diverged & ~released & (weights < ridge.UNCANCELLED)
            if not (heavy | freed).any():
                break
            raised = ridge.raised(3 * self._ridges().sum(axis=0), record.errors)
            self._set_ridge(factors, heavy | freed, np.where(heavy, raised, least))
            if (far := heavy & (weights > 3 * ridge.LARGEST_WEIGHT)).any():
                # The way back is a narrow valley, which a penalty on the weights cuts across.
                sweeps = range(overfactoring.SWEEPS)
                lighter = overfactoring.damped(
                    self.problem, factors, sweeps, lambda _: self.observers.progress.update()
                )
                factors = starts.either(self.data, far, lighter, factors)
            factors = self.on_data(factors, Start.WARM, heavy | freed)
            diverged, released = (diverged | heavy) & ~freed, released | freed
        return factors, diverged

    def _may_go_on(self) -> np.ndarray:
        """Which items have converged with sweeps to spare. An exact fit has reached its minimum."""
        record = self.record
        is_open = record.converged & (record.sweeps < self.stopping.max_iter)
        return np.asarray(is_open & (record.errors > self.data.eps**0.8) & (not record.interrupted))

    def _ridges(self) -> np.ndarray:
        return ridge.parts(self.problem, self.record.errors)

    def _set_ridge(self, factors: list[Array], chosen: np.ndarray, ridges: np.ndarray) -> None:
        fixed = np.where(chosen, ridges, self._ridges()[0]).reshape(factors[0].shape[:-2])
        self.problem = replace(self.problem, ridge=ridge.beside(self.data, fixed))
        self.stopping = replace(self.stopping, window=_SHORT_WINDOW)
        self.ceiling = 2 * ridge.LARGEST_WEIGHT  # past it, this ridge has proved too weak

    def _run(
        self,
        core: Core,
        factors: list[Array],
        start: Start,
        stopping: Stopping,
        chosen: np.ndarray | bool = True,
    ) -> list[Array]:
        observers = self.observers._replace(view=core.left)
        tol = stopping.tol if core.is_whole else None
        solver = self.algorithm(self.problem.on(core.operand), factors, tol, start, self.ceiling)
        return iterate(solver, stopping, self.record, observers, chosen)
