"""ALS that starts each sweep from a better guess, and keeps the result only if it is better.

The guess continues the last step (Nesterov's momentum with restarts) and, after a few sweeps,
adds a damped Gauss-Newton step. Each item decides for itself, on the device.
"""

from collections.abc import Sequence
from functools import cached_property

from nmode.algebra.arrays import nonzero_or_one, real, real_dot
from nmode.cp.als import ALS
from nmode.cp.gauss_newton import GaussNewton, pays_off
from nmode.cp.problem import Problem
from nmode_backends import Array

# Plain sweeps make the most of a raw start, and are all that a warm one needs.
_SWEEPS_BEFORE_NEWTON = 3
# Those sweeps are damped, or spare components settle into pairs that cancel.
_CAUTION = 1e-2
_FIRST_DAMPING = 1e-3
# The share of its last gain that a Gauss-Newton step may give up for smaller weights. Without
# it, steps chase tiny gains into degenerate minima.
_RESTRAINT = 0.3
# Momentum near 1 can creep on without ever failing, so it also restarts this often.
_LONGEST_STREAK = 40
_FAST = 0.25  # a gain below this share of the last one shows fast convergence


class AcceleratedALS(ALS):
    """ALS whose objective never rises, and that crosses swamps in a few steps."""

    patience = 2

    def __init__(
        self, problem: Problem, factors: Sequence[Array], tol: float | None, warm: bool = False
    ) -> None:
        super().__init__(problem, factors, tol, warm)
        self.previous = self.factors
        # For each item: the steps since one failed, what the last one gained, and the damping.
        self.streak = self.gain = self.xp.zeros_like(real(self.xp, factors[0][..., 0, 0]))
        self.damping = self.streak + _FIRST_DAMPING

    @cached_property
    def newton(self) -> GaussNewton | None:
        """What computes Gauss-Newton steps, if they are worth their cost."""
        rank = self.factors[0].shape[-2]
        return GaussNewton(self.problem, self.update.eye) if pays_off(self.problem, rank) else None

    def step(self) -> Array:
        if self.sweeps <= _SWEEPS_BEFORE_NEWTON and not self.warm:
            self.update.hold_back(_CAUTION if self.sweeps < _SWEEPS_BEFORE_NEWTON else 0.0)
        if self.sweeps == 0:
            return super().step()
        xp, problem, where = self.xp, self.problem, self._where
        newton = self.newton if self.sweeps >= _SWEEPS_BEFORE_NEWTON else None
        trial, trial_error = self.sweep(self._guess(newton))
        before = problem.objective(self.squared_error, self.factors)
        after = problem.objective(trial_error, trial)
        # With tol=0 a fit goes on below the rounding of its errors. There it keeps its sweeps but
        # stops guessing, and so converges to the last digit.
        tie = 4 * problem.operand.eps if self.tol == 0 and not self.uses_residual else 0.0
        kept, better = after <= before + tie, after <= before - tie

        bold = self.damping < 1 if newton else self.streak > 0
        self._adapt(newton, better, before - where(better, after, before))
        self.previous = self.factors
        self.factors = [where(kept, *pair) for pair in zip(trial, self.factors, strict=True)]
        self.squared_error = where(kept, trial_error, self.squared_error)
        objective = where(kept, after, before)
        # A bold step that overshot is no sign of convergence, and NaN tells the driver so.
        overshot = (bold | xp.isnan(after)) & ~(after <= before * (1 + (self.tol or 0)))
        return where(overshot, objective * xp.nan, objective)

    def _adapt(self, newton: GaussNewton | None, better: Array, gain: Array) -> None:
        """Grow bolder after a success, and more careful after a failure."""
        xp, gain = self.xp, self.xp.astype(gain, self.streak.dtype)
        if newton:
            damping = self._where(better, self.damping / 3, self.damping * 10)
            self.damping = xp.minimum(xp.maximum(damping, newton.least), newton.most)
            better = better & (gain >= _FAST * self.gain)  # momentum spoils fast convergence
        self.streak = self._where(better, (self.streak + 1) % _LONGEST_STREAK, self.streak * 0)
        self.gain = gain

    def _guess(self, newton: GaussNewton | None) -> list[Array]:
        xp, problem, guess = self.xp, self.problem, list(self.factors)
        momentum = (self.streak / (self.streak + (5 if newton else 1.5)))[..., None, None]
        steps = newton and newton.steps(problem, guess, self.damping, _RESTRAINT * self.gain)
        # Least squares would discard a guess of the first free factor.
        for n in problem.free[0 if problem.nonnegative else 1 :]:
            guess[n] = guess[n] + momentum * (guess[n] - self.previous[n])
            if steps:
                guess[n] = guess[n] + steps[n]
            if n in problem.nonnegative:
                guess[n] = xp.maximum(guess[n], self.update.zero)
        return self._rescaled(guess) if self.sweeps % 2 and problem.ridge is None else guess

    def _rescaled(self, guess: list[Array]) -> list[Array]:
        """Move the scale of the factors to their first free mode, and that of the guess alike.

        That changes no model. Without it, guesses compound a drift of scale until it overflows.
        """
        xp, factors, (first, *others) = self.xp, list(self.factors), self.problem.free
        for n in others:
            lengths = xp.sqrt(nonzero_or_one(xp, real_dot(xp, factors[n], factors[n])))[..., None]
            for rows in (guess, factors):
                rows[n], rows[first] = rows[n] / lengths, rows[first] * lengths
        self.factors = factors
        return guess

    def _where(self, condition: Array, chosen: Array, other: Array) -> Array:
        """For each item one or the other. Not copying lets the operand reuse its last pass."""
        if self.on_host and condition.ndim == 0:
            return chosen if condition else other
        spread = condition[(..., *[None] * (chosen.ndim - condition.ndim))]
        return self.xp.where(spread, chosen, other)

    def keep(self, items: Array) -> None:
        super().keep(items)
        parts = self.streak, self.gain, self.damping, *self.previous
        self.streak, self.gain, self.damping, *self.previous = (
            self.xp.take(part, items, axis=0) for part in parts
        )
