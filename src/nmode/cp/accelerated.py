"""ALS that starts each sweep from a better guess, and keeps the result only if it is better.

The guess continues the last step (Nesterov's momentum with restarts) and, after a few sweeps,
adds a damped Gauss-Newton step. Each item decides for itself, on the device.
"""

from collections.abc import Sequence

from nmode.algebra.arrays import real
from nmode.cp.als import ALS
from nmode.cp.gauss_newton import GaussNewton, pays_off
from nmode.cp.problem import Problem
from nmode_backends import Array

# Plain sweeps make the most of a raw start, and are all that a warm one needs.
_SWEEPS_BEFORE_NEWTON = 3
_NEWTON_MOMENTUM = 0.3
_FIRST_DAMPING = 0.01


class AcceleratedALS(ALS):
    """ALS whose objective never rises, and that crosses swamps in a few steps."""

    patience = 2

    def __init__(self, problem: Problem, factors: Sequence[Array], tol: float | None) -> None:
        super().__init__(problem, factors, tol)
        self.sweeps = 0
        self.previous = self.factors
        self.newton = GaussNewton(problem, self.update.eye) if pays_off(problem, factors) else None
        # For each item: the steps since the last one that failed, and the damping.
        self.streak = self.xp.zeros_like(real(self.xp, factors[0][..., 0, 0]))
        self.damping = self.streak + _FIRST_DAMPING

    def step(self) -> Array:
        self.sweeps += 1
        if self.sweeps == 1:
            return super().step()
        xp, problem = self.xp, self.problem
        newton = self.newton if self.sweeps > _SWEEPS_BEFORE_NEWTON else None
        trial, trial_error = self.sweep(self._guess(newton))
        objective = problem.objective(self.squared_error, self.factors)
        trial_objective = problem.objective(trial_error, trial)
        better = trial_objective <= objective

        if newton:
            bold = self.damping < 1
            self.damping = self._where(better, self.damping / 4, self.damping * 10)
            self.damping = xp.minimum(xp.maximum(self.damping, newton.least), newton.most)
        else:
            bold = self.streak > 0
        self.streak = self._where(better, self.streak + 1, self.streak * 0)
        self.previous = self.factors
        self.factors = [self._where(better, *pair) for pair in zip(trial, self.factors, strict=True)]
        self.squared_error = self._where(better, trial_error, self.squared_error)
        # A bold step that overshot is no sign of convergence, and NaN tells the driver so.
        overshot = bold & ~(trial_objective <= objective * (1 + (self.tol or 0)))
        return self._where(overshot, objective * xp.nan, self._where(better, trial_objective, objective))

    def _guess(self, newton: GaussNewton | None) -> list[Array]:
        xp, problem, guess = self.xp, self.problem, list(self.factors)
        if newton:
            momentum = xp.sign(self.streak) * _NEWTON_MOMENTUM
            steps = newton.steps(problem, self.factors, self.damping)
        else:
            momentum = self.streak / (self.streak + 3)
        momentum = momentum[..., None, None]
        # Least squares would discard a guess of the first free factor.
        for n in problem.free[0 if problem.nonnegative else 1 :]:
            guess[n] = guess[n] + momentum * (guess[n] - self.previous[n])
            if newton:
                guess[n] = guess[n] + steps[n]
            if n in problem.nonnegative:
                guess[n] = xp.maximum(guess[n], xp.zeros_like(momentum))
        return guess

    def _where(self, condition: Array, chosen: Array, other: Array) -> Array:
        """For each item one or the other. Not copying lets the operand reuse its last pass."""
        if self.interval == 1 and condition.ndim == 0:
            return chosen if condition else other
        return self.xp.where(condition[(..., *[None] * (chosen.ndim - condition.ndim))], chosen, other)

    def keep(self, items: Array) -> None:
        super().keep(items)
        self.streak, self.damping, *self.previous = (
            self.xp.take(part, items, axis=0) for part in (self.streak, self.damping, *self.previous)
        )
