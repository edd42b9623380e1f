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
_DEVICE_INTERVAL = 10


class ALS:
    """The textbook algorithm, as a solver for the driver.

    Args:
        tol: The improvement that the errors must be precise enough to show, or None if the
            operand only approximates the data, so that no precise error can be had.
    """

    patience = 1

    def __init__(self, problem: Problem, factors: Sequence[Array], tol: float | None) -> None:
        operand = problem.operand
        self.problem, self.factors, self.tol, self.xp = problem, list(factors), tol, operand.xp
        self.update = Updates(problem, factors[0].shape[-2])
        self.interval = 1 if operand.backend.on_host(factors[0]) else _DEVICE_INTERVAL
        self.squared_error: Array = None
        self._eps = operand.eps
        self._uses_residual = False
        self._last = np.array(np.inf)

    def sweep(self, factors: Sequence[Array]) -> tuple[list[Array], Array]:
        """Replace each free factor in turn by the best one; return them and the squared error.

        The scale of the columns does not change the iterates, so only the result is normalized.
        """
        problem = self.problem
        factors = list(factors) if problem.ridge is None else self.update.balanced(list(factors))
        for mode, equations in zip(problem.free, problem.equations(factors, problem.free), strict=True):
            factors[mode] = self.update(mode, equations, factors[mode])
            if self.squared_error is None and mode == problem.free[0]:
                # A raw start is so far off that correcting it loses digits; this wins them back.
                factors[mode] = self.update(mode, equations, factors[mode])
        if self._uses_residual:
            return factors, problem.squared_residual(factors)
        return factors, problem.squared_error(equations, factors[mode])

    def step(self) -> Array:
        """Improve the factors, and return the objective to stop on."""
        self.factors, self.squared_error = self.sweep(self.factors)
        return self.problem.objective(self.squared_error, self.factors)

    def advance(self, sweeps: int) -> tuple[np.ndarray, np.ndarray]:
        values = read([value for _ in range(sweeps) for value in (self.step(), self.squared_error)])
        if not self._uses_residual:
            values = self._above_rounding(values)
        roots = np.sqrt(values)
        return roots[1::2], roots[::2]

    def _above_rounding(self, values: np.ndarray) -> np.ndarray:
        """Take errors from the residual from now on, if those from norms have become noise."""
        errors = values[-1]
        gains = np.abs(errors - (values[-3] if len(values) > 2 else self._last))
        self._last = errors
        if min(errors.min(), gains.min()) > math.sqrt(self._eps):
            return values
        noise = rounding_noise(self.problem, self.factors)
        if self.tol is None:
            return np.maximum(values, noise)
        hides_progress = (gains < 4 * noise) & (0 < self.tol * errors) & (self.tol * errors < noise)
        if np.any((errors < 50 * noise) | hides_progress):
            self._uses_residual = True
            self.squared_error = self.problem.squared_residual(self.factors)
            exact = read([self.squared_error])
            values = np.maximum(values, exact)
            values[-2:] = [np.full_like(errors, np.nan), exact[0]]
        return values

    def state(self) -> State:
        return list(self.factors)

    def keep(self, items: Array) -> None:
        self.problem = self.update.problem = self.problem.take(items)
        self.factors = [self.xp.take(factor, items, axis=0) for factor in self.factors]
        self.squared_error = self.xp.take(self.squared_error, items, axis=0)
        self._last = np.array(np.inf)


def rounding_noise(problem: Problem, factors: Sequence[Array]) -> np.ndarray:
    """For each item, about how far a squared error taken from norms is from the true one."""
    operand = problem.operand
    squared_weights = math.prod(real_dot(operand.xp, factor, factor) for factor in factors)
    observed = 1 - operand.missing / math.prod((*operand.batch, *operand.shape))
    size: np.ndarray = read([operand.xp.sum(squared_weights, axis=-1)])[0] * observed
    return operand.eps * (1 + size)
