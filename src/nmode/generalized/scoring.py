"""Newton's method on one factor at a time, which takes any constraint.

Around the current model, the deviance of each row is a weighted least-squares problem. So its step
is that of `cp_als`, for equations with the loss's curvatures as entry weights. A row whose deviance
exceeds that quadratic is solved again with a stiffer one.
"""

from collections.abc import Callable

from nmode.cp.als import Updates
from nmode.cp.arrangement import made_feasible
from nmode.fitting.blocks import Equations, times
from nmode.generalized.descent import Descent, Point
from nmode.generalized.objective import Objective
from nmode_backends import Array

# The rounds over all modes in a sweep, and the tries of one step.
_ROUNDS, _TRIES = 4, 24
# A step is kept if the deviance bends up to this many times as much as expected. At 2 it is level.
_SLACK = 1.8


class Scoring(Descent):
    """For fits with constraints, from factors that meet them."""

    def __init__(self, point: Point, error: Callable[[Point], float], tol: float) -> None:
        super().__init__(point, error, tol)
        self.stiffness = [self.xp.ones_like(rows[:1, :]) for rows in point.factors]
        self.previous, self.streak = point.factors, 0

    def sweep(self, objective: Objective, factors: list[Array]) -> tuple[Point, float]:
        first = current = Point.of(objective, factors)
        update = Updates(objective.problem, factors[0].shape[0])
        update.solves_rows = True
        for _ in range(_ROUNDS):
            factors, self.previous = list(self._extrapolated(current).factors), current.factors
            for mode in objective.problem.free:
                factors[mode] = self._step(objective, update, factors, mode)
            trial = Point.of(objective, factors)
            current = trial if trial.value <= current.value else current
        return current, first.value - current.value

    def _extrapolated(self, current: Point) -> Point:
        """The point further along the last step, if that is better."""
        objective, xp = current.objective, self.xp
        if self.streak and len(objective.problem.free) > 1:
            guess = list(current.factors)
            for n in objective.problem.free:
                rows = guess[n] + self.streak / (self.streak + 1) * (guess[n] - self.previous[n])
                guess[n] = (
                    xp.maximum(rows, guess[n] / 2) if n in objective.problem.nonnegative else rows
                )
            trial = Point.of(objective, made_feasible(objective.problem, guess))
            if not trial.value < current.value:
                self.streak = 1
                return current
            current = trial
        self.streak += 1
        return current

    def _step(
        self, objective: Objective, update: Updates, factors: list[Array], mode: int
    ) -> Array:
        xp, rows = self.xp, factors[mode]

        def by_row(trial: Array) -> Array:
            model = objective.model([trial if n == mode else f for n, f in enumerate(factors)])
            values = objective.term.slice_deviances(objective.loss, model, mode) / objective.unit
            if mode in objective.counted:
                values = values + xp.sum(objective.prior(mode, trial, rows)[0], axis=0)
            return values

        (slopes,), (hessians,) = (
            objective.evaluate(factors, [mode])[2],
            objective.hessians(factors, [mode]),
        )
        if mode in objective.counted:
            hessians = hessians + objective.prior(mode, rows, rows)[2].mT[:, :, None] * update.eye
        before, stiffness = by_row(rows), xp.clip(self.stiffness[mode] / 4, 1.0)
        rounding = 64 * update.eps * (xp.abs(before) + xp.sum(rows * times(hessians, rows), axis=0))
        for _ in range(_TRIES):
            gram = hessians * (stiffness.mT[:, :, None] / 2)
            trial = update(mode, Equations(gram, times(gram, rows) - slopes / 2), factors)
            step = trial - rows
            expected = xp.sum(step * (slopes + _SLACK * times(gram, step)), axis=0)
            fits = by_row(trial) - before <= expected + rounding
            if bool(xp.all(fits)):
                self.stiffness[mode] = stiffness
                return trial
            stiffness = xp.where(fits, stiffness, 4 * stiffness)
        return rows if mode in objective.problem.constraints else xp.where(fits, trial, rows)
