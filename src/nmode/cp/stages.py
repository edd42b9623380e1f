"""The stages of a CP fit: a small core, the data, double precision, and a stronger ridge."""

from dataclasses import replace

import numpy as np

from nmode.cp import overfactoring, ridge, starts
from nmode.cp.als import ALS, Start
from nmode.cp.core import Core, double_core
from nmode.cp.problem import Problem
from nmode.fitting.driver import Observers, Record, Stopping, iterate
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
        chosen = stopped & ((record.sweeps > _SLOW) | close)
        has_gradient = stopping.drift < np.inf
        core = double_core(self.data, leading, factors, has_gradient) if chosen.any() else None
        if core is None:
            return None
        factors = self._run(core, core.entered(factors), Start.WARM, stopping.in_double(), chosen)
        return factors if core.is_whole else self.on_data(factors, Start.WARM, chosen)

    def bounded(self, factors: list[Array]) -> tuple[list[Array], np.ndarray]:
        """Raise the ridge of the items that run away, until they no longer do.

        Also returns which of them diverged.
        """
        record, data, count = self.record, self.data, len(self.record.sweeps)
        shares = np.resize(self.problem.observed_shares, count)
        fixed = least = ridge.parts(self.problem, record.errors)[0]
        wanted = ridge.for_holes(self.problem, factors, record.errors) if data.missing else 0.0
        diverged, released = np.zeros((2, count), dtype=bool)
        while not record.interrupted:
            weights = ridge.component_weights(self.problem, factors).max(axis=1) * np.sqrt(shares)
            is_open = record.converged & (record.sweeps < self.stopping.max_iter)
            arrived = ~record.slow & (weights < ridge.DIVERGED / 2) & (self.stopping.tol <= _FINITE)
            arrived &= record.errors < _CLOSE  # else the noise hides what such weights stand for
            is_open &= record.errors > data.eps**0.8  # an exact fit has reached its minimum
            heavy = is_open & (weights > ridge.LARGEST_WEIGHT) & (diverged | ~arrived)
            heavy &= record.sweeps + _SLOW <= self.stopping.max_iter  # a fit cut short is worse
            # A ridge can also lead out of a swamp, to an optimum that needs none.
            freed = is_open & diverged & ~released & (weights < ridge.UNCANCELLED)
            now = ridge.parts(self.problem, record.errors).sum(axis=0)
            raised = heavy | (is_open & (wanted > 0))
            if not (raised | freed).any():
                break
            fixed = np.where(freed, least, fixed)
            wanted = np.maximum(wanted, 3 * now * heavy)
            fixed = np.where(raised, ridge.raised(wanted, record.errors), fixed)
            values = ridge.beside(data, fixed.reshape(factors[0].shape[:-2]))
            self.problem = replace(self.problem, ridge=values)
            self.stopping = replace(self.stopping, window=_SHORT_WINDOW)
            self.ceiling = 2 * ridge.LARGEST_WEIGHT  # past it, this ridge has proved too weak
            if (far := heavy & (weights > 3 * ridge.LARGEST_WEIGHT)).any():
                # The way back is a narrow valley, which a penalty on the weights cuts across.
                sweeps = range(overfactoring.SWEEPS)
                lighter = overfactoring.damped(
                    self.problem, factors, sweeps, lambda _: self.observers.progress.update()
                )
                factors = starts.either(data, far, lighter, factors)
            factors = self.on_data(factors, Start.WARM, raised | freed)
            diverged, released, wanted = (diverged | heavy) & ~freed, released | freed, 0.0
        return factors, diverged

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
