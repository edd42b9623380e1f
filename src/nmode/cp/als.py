"""Alternating least squares, as in Kolda and Bader's Figure 3.3."""

import math
from collections.abc import Sequence

import numpy as np

from nmode.algebra.arrays import real_dot
from nmode.cp.problem import Problem
from nmode.cp.updates import Updates
from nmode.driver import State, read
from nmode_backends import Array

# On an accelerator, reading the errors drains its queue, so it is done once in this many sweeps.
_INTERVAL = 10


class ALS:
    """The textbook algorithm, as a solver for the driver.

    Args:
        tol: The improvement that the errors must be precise enough to show, or None if the
            operand only approximates the data, so that no precise error can be had.
        warm: Whether the fit may well be over after two sweeps.
    """

    patience = 1

    def __init__(
        self, problem: Problem, factors: Sequence[Array], tol: float | None, warm: bool = False
    ) -> None:
        operand = problem.operand
        self.problem, self.factors, self.tol, self.xp = problem, list(factors), tol, operand.xp
        self.update = Updates(problem, factors[0].shape[-2])
        self.on_host = operand.backend.on_host(factors[0])
        # With tol=0 nothing depends on a look, and on a small tensor it costs as much as a mode.
        looks_often = self.on_host and (tol != 0 or operand.pass_cost > 10**6)
        self._usual_interval = 1 if looks_often else _INTERVAL
        self.interval = min(self._usual_interval, 2) if warm else self._usual_interval
        self.sweeps = 0
        self.squared_error: Array = None
        self._eps, self.warm = operand.eps, warm
        self.uses_residual = False
        self._last_errors = np.array(np.inf)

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
        """Improve the factors, and return the objective to stop on."""
        self.factors, self.squared_error = self.sweep(self.factors)
        return self.problem.objective(self.squared_error, self.factors)

    def advance(self, sweeps: int) -> tuple[np.ndarray, np.ndarray]:
        pairs = [value for _ in range(sweeps) for value in (self.step(), self.squared_error)]
        values = read([*pairs, squared_weights(self.problem, self.factors)])
        values, noise = values[:-1], self._eps * (1 + values[-1])
        if self.tol is None:
            values = np.maximum(values, noise)
        elif not self.uses_residual and self._lost_in(noise, values[1::2], self.tol):
            values = self._turn_to_residual(values)
        self.interval = self._usual_interval
        roots = np.sqrt(values)
        return roots[1::2], roots[::2]

    def _lost_in(self, noise: np.ndarray, errors: np.ndarray, tol: float) -> bool:
        """Whether squared errors taken from norms, or their gains, are too near their noise."""
        before, now = errors[-2] if len(errors) > 1 else self._last_errors, errors[-1]
        self._last_errors = now
        lost = now < 50 * noise
        if tol:
            lost |= (tol * now < noise) & (self.warm | (before - now < 4 * noise))
        return bool(lost.any())

    def _turn_to_residual(self, values: np.ndarray) -> np.ndarray:
        """Take errors from the residual from now on, beginning with the last of `values`."""
        self.uses_residual = True
        self.squared_error = self.problem.squared_residual(self.factors)
        exact = read([self.problem.objective(self.squared_error, self.factors), self.squared_error])
        values = np.vstack([np.maximum(values[:-2], exact[1]), exact])
        if self.sweeps > 1:  # the values before these cannot be compared with them
            values[-2] = np.nan
        return values

    def state(self) -> State:
        return list(self.factors)

    def keep(self, items: Array) -> None:
        self.problem = self.update.problem = self.problem.take(items)
        self.factors = [self.xp.take(factor, items, axis=0) for factor in self.factors]
        self.squared_error = self.xp.take(self.squared_error, items, axis=0)
        self._last_errors = np.array(np.inf)


def squared_weights(problem: Problem, factors: Sequence[Array]) -> Array:
    """The components' squared norms on observed entries, summed: what cancels in an error."""
    xp, wide = problem.operand.xp, problem.operand.energy.dtype
    squares = math.prod(real_dot(xp, factor, factor) for factor in factors)
    return xp.sum(squares, axis=-1, dtype=wide) * problem.observed_share
