"""The stages of a CP fit: a small core, the data, and double precision where single stalls."""

import numpy as np

from nmode.cp.als import ALS, Start
from nmode.cp.core import Core, double_core
from nmode.cp.problem import Problem
from nmode.driver import Observers, Record, Stopping, iterate
from nmode_backends import Array

# The core is left once a sweep on it gains less than this.
_CORE_TOL = 1e-4
# Fits that take more sweeps than this, or end with an error below this, may have met a swamp.
_SLOW, _CLOSE = 20, 0.01


class Stages:
    """Sweeps that share one record. A callback always gets factors of the data."""

    def __init__(
        self,
        algorithm: type[ALS],
        problem: Problem,
        stopping: Stopping,
        record: Record,
        observers: Observers,
    ) -> None:
        self.algorithm, self.problem, self.stopping = algorithm, problem, stopping
        self.record, self.observers, self.data = record, observers, problem.operand

    def on_core(self, core: Core, factors: list[Array]) -> list[Array]:
        """Roughly fit factors of a core, and return them as factors of the data."""
        tol, floor = max(_CORE_TOL, self.stopping.tol), 10 * core.operand.eps**0.5
        return self._run(core, factors, Start.RAW, Stopping(tol, self.stopping.max_iter, floor))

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

    def _run(
        self,
        core: Core,
        factors: list[Array],
        start: Start,
        stopping: Stopping,
        chosen: np.ndarray | bool = True,
    ) -> list[Array]:
        progress, callback = self.observers
        observers = Observers(progress, callback and (lambda state: callback(core.left(state))))
        tol = stopping.tol if core.is_whole else None
        solver = self.algorithm(self.problem.on(core.operand), factors, tol, start)
        return core.left(iterate(solver, stopping, self.record, observers, chosen))
