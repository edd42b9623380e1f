"""Damped Gauss-Newton steps for the model sum_r w_r a_r ∘ … ∘ a_r.

Alternating least squares cannot keep one factor in all modes, so all of it moves at once. The
unit vectors a_r are the rows of A, (starts, R, I), whose Gram matrix is G. In powers taken entry
by entry, a change D of the rows N w_r a_r solves

    G^(N-1) D + (N - 1) (G^(N-2) * (conj(A) D^T)) A = the sum of the modes' residuals.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nmode.algebra.arrays import conj, real
from nmode.algebra.implicit import solve_hessian
from nmode.cp.als import Updates
from nmode.cp.problem import Problem
from nmode.cp.starts import unit_rows
from nmode.fitting.blocks import Equations
from nmode.fitting.driver import State, read
from nmode_backends import Array

_FIRST_DAMPING, _MOST_DAMPING = 1e-3, 1e4


class Point(NamedTuple):
    """Unit rows, their best weights (starts, R, 1), the residual there, and the squared error."""

    rows: Array
    weights: Array
    residual: Array
    squared_error: Array


class SymmetricSteps:
    """A solver for the driver, which keeps a step only if it lowers the error."""

    interval = 1

    def __init__(self, problem: Problem, rows: Array) -> None:
        self.problem, self.operand, self.xp = problem, problem.operand, problem.operand.xp
        self.ndim = len(self.operand.shape)
        self.update = Updates(problem, rows.shape[-2])
        self.point = self._point(rows, self.xp.zeros_like(rows[..., :1]))
        self.damping = real(self.xp, self.xp.zeros_like(rows[..., :1, :1])) + _FIRST_DAMPING

    def _point(self, rows: Array, weights: Array) -> Point:
        """Solve for the weights, starting from those given."""
        xp, rows = self.xp, unit_rows(self.operand, rows)
        equations = list(self.problem.equations([rows] * self.ndim, range(self.ndim)))
        first, conjugates = equations[0], conj(xp, rows)
        if first.by_row:
            gram = xp.sum(conjugates.mT[..., None] * first.gram * rows.mT[..., None, :], axis=-3)
        else:
            gram = first.gram * (conjugates @ rows.mT)
        overlaps = xp.vecdot(rows, first.mttkrp)[..., None]
        for _ in range(2):  # the second solve removes what regularization left of the first
            weights = self.update.least_squares(Equations(gram, overlaps), weights)
        residual = sum(mode.residual(weights * rows) for mode in equations)
        error = self.problem.squared_residual([weights * rows, *[rows] * (self.ndim - 1)])
        return Point(rows, weights, residual, error)

    def _direction(self) -> Array:
        xp, backend, (rows, _, residual, _) = self.xp, self.operand.backend, self.point
        gram = conj(xp, rows) @ rows.mT
        coupling = math.prod([gram] * (self.ndim - 2), start=xp.ones_like(gram))
        normal = coupling * gram + self.damping * self.update.eye
        inverse = backend.inverse(normal)

        def gauss_newton(steps: Sequence[Array]) -> list[Array]:
            mixing = coupling * (conj(xp, rows) @ steps[0].mT)
            return [normal @ steps[0] + (self.ndim - 1) * mixing @ rows]

        # With holes, the matrix is taken as the observed share of that without them.
        right = [residual / self.problem.observed_share]
        slope = [self.damping * residual]  # the bolder the step, the more digits it needs
        return solve_hessian(backend, gauss_newton, lambda v: [inverse @ v[0]], right, slope)[0]

    def advance(self, sweeps: int) -> tuple[np.ndarray, np.ndarray]:
        xp, old = self.xp, self.point
        # Each weight's phase is divided out, so that the old weights suit the new rows.
        sizes = xp.abs(old.weights) + self.operand.eps**2
        new = self._point(
            self.ndim * sizes * old.rows + self._direction() * conj(xp, old.weights) / sizes,
            old.weights,
        )
        better = new.squared_error <= old.squared_error
        chosen = [better[:, None, None]] * 3 + [better]
        self.point = Point(*map(xp.where, chosen, new, old))
        damping = xp.where(chosen[0], self.damping / 5, self.damping * 10)
        self.damping = xp.clip(damping, self.operand.eps**0.6, _MOST_DAMPING)
        (used,) = read([self.damping])
        before, tried = np.sqrt(read([old.squared_error, new.squared_error]))
        errors = np.fmin(before, tried)
        # A step that overshot is no sign of convergence.
        overshot = ~(tried <= errors + 100 * self.operand.eps) & (used < _MOST_DAMPING / 2)
        gains = (before - errors) / (errors + self.operand.eps)
        return errors[None], np.where(overshot, np.inf, gains)

    def state(self) -> State:
        return list(self.point)

    def keep(self, items: Array) -> None:
        self.damping, *point = (self.xp.take(a, items, axis=0) for a in (self.damping, *self.point))
        self.point = Point(*point)
