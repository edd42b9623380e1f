"""ALS that starts each sweep from a better guess, and keeps the result only if it is better.

The guess continues the last step (Nesterov's momentum with restarts) and, after a few sweeps,
adds a damped Gauss-Newton step. Each item decides for itself, on the device.
"""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from nmode.algebra.arrays import nonzero_or_one, real, real_dot
from nmode.cp.als import ALS, INTERVAL, Start
from nmode.cp.gauss_newton import GaussNewton, sweeps_to_wait
from nmode.cp.problem import Problem
from nmode_backends import Array

# Plain sweeps make the most of a raw start, and are all that a warm one needs.
_PLAIN_SWEEPS = 3
# After a raw start they are damped, or spare components settle into pairs that cancel.
_CAUTION = 1e-2
_FIRST_DAMPING = 1e-3
# The share of its last gain that a Gauss-Newton step may give up for smaller weights, or steps
# chase tiny gains into degenerate minima. A gain below it also shows fast convergence.
_RESTRAINT = 0.3


class AcceleratedALS(ALS):
    """ALS whose objective never rises, and that crosses swamps in a few steps."""

    def __init__(
        self,
        problem: Problem,
        factors: Sequence[Array],
        tol: float | None,
        start: Start,
        ceiling: float = math.inf,
        newton: bool = True,
    ) -> None:
        super().__init__(problem, factors, tol, start, ceiling)
        self.previous, self.update.solves_rows = self.factors, True
        plain = 2 if start is Start.NEAR else _PLAIN_SWEEPS  # two may be all that it needs
        self._first_newton = plain + (
            sweeps_to_wait(problem, factors[0].shape[-2]) if newton else math.inf
        )
        # For each item: the steps since one failed, the damping, what the next may give up, and
        # how far the last showed the objective to be from settled.
        self.streak = self.xp.zeros_like(real(self.xp, factors[0][..., 0, 0]))
        self.damping = self.streak + _FIRST_DAMPING
        self.allowance = self.shown = self.streak
        self._zero = real(self.xp, self.update.zero)
        self._bolder, self._warier = self._zero + 1 / 3, self._zero + 10

    @cached_property
    def newton(self) -> GaussNewton:
        return GaussNewton(self.problem, self.update.eye)

    def step(self, watched: bool) -> None:
        if self.start is Start.RAW and self.sweeps <= _PLAIN_SWEEPS:
            self.update.hold_back(_CAUTION if self.sweeps < _PLAIN_SWEEPS else 0.0)
        if self.sweeps == 0:
            super().step(watched)
            return
        newton = self.newton if self.sweeps >= self._first_newton else None
        trial, trial_error = self.sweep(self._guess(newton))
        before, after = self.objective, self.problem.objective(trial_error, trial)
        gain, where = before - after, self._where
        # With tol=0 a fit goes on below the rounding of its errors. There it keeps its sweeps but
        # stops guessing, and so converges to the last digit.
        tie = 4 * self.problem.operand.eps if self.tol == 0 and not self.uses_residual else 0.0
        kept = gain >= -tie

        self.previous, pairs = self.factors, zip(trial, self.factors, strict=True)
        self.factors = [where(kept, new, old) for new, old in pairs]
        self.squared_error = where(kept, trial_error, self.squared_error)
        self.objective = self.squared_error if after is trial_error else where(kept, after, before)
        if watched:
            self.fall = self._recent_fall(newton, gain, before)
        self._adapt(newton, gain >= tie if tie else kept, gain)

    def _recent_fall(self, newton: GaussNewton | None, gain: Array, objective: Array) -> Array:
        """The fall over two steps, since the one after a restart of momentum gains little.

        A bold step that overshot is no sign of convergence, and neither is one that overflowed.
        """
        timid = self.damping >= 1 if newton else self.streak == 0
        held = (gain >= objective * -(self.tol or 0)) | (timid & (gain <= 0))
        if self.start is Start.RAW and self.sweeps <= _PLAIN_SWEEPS:
            held = held & False  # nor is a sweep that was held back
        earlier, self.shown = self.shown, self._where(held, gain, math.inf)
        return self.shown + earlier

    def _turn_to_residual(self, lost: np.ndarray) -> None:
        """Steps that rounding rejected say nothing of the damping, or of convergence."""
        super()._turn_to_residual(lost)
        most = np.where(lost, _FIRST_DAMPING, np.inf).reshape(self.damping.shape)
        most = self.update.backend.from_numpy(most, self.damping.device, self.damping.dtype)
        self.damping = self.xp.minimum(self.damping, most)
        self.shown = self.xp.abs(self.shown)

    def _adapt(self, newton: GaussNewton | None, better: Array, gain: Array) -> None:
        """Grow bolder after a success, and more careful after a failure."""
        xp, where = self.xp, self._where
        if self.sweeps >= self._first_newton:
            gain = where(better, xp.astype(gain, self.streak.dtype, copy=False), self._zero)
            if newton:
                damping = self.damping * where(better, self._bolder, self._warier)
                self.damping = xp.clip(damping, self.update.eps**0.6, 100.0)
                better = gain > self.allowance  # momentum spoils fast convergence
            self.allowance = _RESTRAINT * gain
        self.streak = where(better, self.streak + 1, self._zero)

    def _guess(self, newton: GaussNewton | None) -> list[Array]:
        xp, problem, guess = self.xp, self.problem, list(self.factors)
        backwards = (self.streak / (-(5 if newton else 1.5) - self.streak))[..., None, None]
        steps = newton and newton.steps(problem, guess, self.damping, self.allowance)
        for n in problem.guessed:
            guess[n] = self.update.backend.between(guess[n], self.previous[n], backwards)
            if steps and n in steps:
                guess[n] += steps[n]
            if n in problem.nonnegative:
                guess[n] = xp.maximum(guess[n], self.update.zero)
        due = self.sweeps % INTERVAL == 1 and (problem.ridge is None or problem.is_scale_free)
        return self._rescaled(guess) if due else guess

    def _rescaled(self, guess: list[Array]) -> list[Array]:
        """Move the scale of the factors to their first free mode, and that of the guess alike.

        That changes no model. Without it, guesses compound a drift of scale until it overflows.
        """
        xp, factors, (first, *others) = self.xp, list(self.factors), self.problem.scalable
        scale: Array = 1
        for n in others:
            lengths = xp.sqrt(nonzero_or_one(xp, real_dot(xp, factors[n], factors[n])))[..., None]
            guess[n], factors[n], scale = guess[n] / lengths, factors[n] / lengths, scale * lengths
        factors[first] = factors[first] * scale
        guess[first] = guess[first] * scale if first in self.problem.guessed else factors[first]
        self.factors = factors
        return guess

    def _where(self, condition: Array, chosen: Array, other: Array | float) -> Array:
        """For each item one or the other. Not copying lets the operand reuse its last pass."""
        if self.on_host and condition.ndim == 0:
            if condition:
                return chosen
            return self.xp.full_like(chosen, other) if isinstance(other, float) else other
        spread = condition[..., None, None] if chosen.ndim > condition.ndim else condition
        return self.xp.where(spread, chosen, other)

    def keep(self, items: Array) -> None:
        super().keep(items)
        parts = self.streak, self.damping, self.allowance, self.shown, *self.previous
        self.streak, self.damping, self.allowance, self.shown, *self.previous = (
            self.xp.take(part, items, axis=0) for part in parts
        )
