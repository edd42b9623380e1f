"""Alternating least squares, as in Kolda and Bader's Figure 3.3."""

from collections.abc import Sequence
from enum import Enum, auto

import numpy as np

from nmode.cp.problem import Problem
from nmode.cp.updates import Updates
from nmode.driver import State, read
from nmode_backends import Array

# On an accelerator, reading the errors drains its queue, so it is done once in this many sweeps.
_INTERVAL = 10


class Start(Enum):
    """How near to a solution a solver's first factors are."""

    RAW = auto()
    NEAR = auto()  # they solve a core of the data, or are its singular vectors
    WARM = auto()  # the fit may well be over after two sweeps


class ALS:
    """The textbook algorithm, as a solver for the driver.

    Args:
        tol: The improvement that the errors must be precise enough to show, or None if the
            operand only approximates the data, so that no precise error can be had.
    """

    def __init__(
        self, problem: Problem, factors: Sequence[Array], tol: float | None, start: Start
    ) -> None:
        operand = problem.operand
        self.problem, self.factors, self.tol = problem, list(factors), tol
        self.start = start
        self.xp, self.update = operand.xp, Updates(problem, factors[0].shape[-2])
        self.on_host = operand.backend.on_host(factors[0])
        self.sweeps, self.uses_residual = 0, False
        self.squared_error: Array = None
        self.objective: Array = None

    def sweep(self, factors: Sequence[Array]) -> tuple[list[Array], Array]:
        """Replace each free factor in turn by the best one; return them and the squared error.

        The scale of the columns does not change the iterates, so only the result is normalized.
        """
        problem, modes = self.problem, self.problem.free
        factors = self.update.balanced(factors)
        for mode, equations in zip(modes, problem.equations(factors, modes), strict=True):
            factors[mode] = self.update(mode, equations, factors[mode], raw=self.sweeps == 0)
        self.sweeps += 1
        if self.uses_residual:
            return factors, problem.squared_residual(factors)
        return factors, problem.squared_error(equations, factors[mode])

    def step(self) -> Array:
        """Improve the factors, and return how far the objective fell; inf if that is unknown."""
        before = self.objective
        self._move_to(*self.sweep(self.factors))
        return self.objective + np.inf if before is None else before - self.objective

    def _move_to(self, factors: list[Array], squared_error: Array) -> None:
        self.factors, self.squared_error = factors, squared_error
        self.objective = self.problem.objective(squared_error, factors)

    @property
    def interval(self) -> int:
        # With tol=0 nothing depends on a look, and on a small tensor it costs as much as a mode.
        if self.on_host and (self.tol != 0 or self.problem.operand.pass_cost > 10**6):
            return 1
        return 2 if self.start is not Start.RAW and self.sweeps == 0 else _INTERVAL

    def advance(self, sweeps: int) -> tuple[np.ndarray, np.ndarray]:
        squares = []
        for _ in range(sweeps):
            fall = self.step()
            squares.append(self.squared_error)
        values = read([*squares, self.objective, fall, self.problem.squared_weights(self.factors)])
        errors, (objective, fall, weights) = values[:-3], values[-3:]
        noise = self.problem.operand.eps * (1 + weights)
        if self.tol is None:
            errors = np.maximum(errors, noise)
        elif not self.uses_residual and self._is_lost(errors[-1], fall, noise, self.tol):
            self.uses_residual = True
            self._move_to(self.factors, self.problem.squared_residual(self.factors))
            exact = read([self.squared_error])
            errors, fall = np.vstack([np.maximum(errors[:-1], exact), exact]), fall + np.inf
        return np.sqrt(errors), fall / (2 * objective)  # a root gains half what its square does

    def _is_lost(self, error: np.ndarray, fall: np.ndarray, noise: np.ndarray, tol: float) -> bool:
        """Whether a squared error taken from norms, or its fall, is too near their noise."""
        lost = error < 50 * noise
        if tol:
            lost |= (tol * error < noise) & ((self.start is Start.WARM) | (fall < 4 * noise))
        return bool(lost.any())

    def state(self) -> State:
        return list(self.factors)

    def keep(self, items: Array) -> None:
        self.problem = self.update.problem = self.problem.take(items)
        factors = [self.xp.take(factor, items, axis=0) for factor in self.factors]
        self._move_to(factors, self.xp.take(self.squared_error, items, axis=0))
