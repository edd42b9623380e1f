"""A stochastic solver, for sparse data whose zeros are sampled."""

import math
from collections.abc import Callable
from dataclasses import replace

from nmode.cp.arrangement import made_feasible
from nmode.generalized.descent import Descent, Point
from nmode.generalized.objective import Objective
from nmode.generalized.terms import Term
from nmode_backends import Array

# A gain below this share is within the error of a sample. The fit ends below the shortest step.
_NOISE, _SHORTEST = 1e-3, 1 / 40


class Resampling(Descent):
    """Each sweep fits a fresh sample, and moves a part of the way to that model.

    A model that was fitted to one sample throughout would be far too large at the zeros that the
    sample lacks. So the objective's own sample only judges: where it shows no gain, the step is
    halved, which averages over more samples.

    Args:
        inner: The solver that fits the samples.
        draw: Gives the term of a fresh sample.
    """

    def __init__(self, inner: Descent, draw: Callable[[], Term]) -> None:
        super().__init__(inner.point, inner.error, 0.0)
        self.inner, self.draw, self.length = inner, draw, 1.0

    def sweep(self, objective: Objective, factors: list[Array]) -> tuple[Point, float]:
        before = Point.of(objective, factors)
        fitted, _ = self.inner.sweep(replace(objective, term=self.draw()), factors)
        pairs = zip(factors, fitted.factors, strict=True)
        moved = [old + self.length * (new - old) for old, new in pairs]
        after = Point.of(objective, made_feasible(objective.problem, moved))
        if not before.value - after.value > _NOISE * self.length * abs(before.value):
            self.length /= 2
        self.is_at_rest = self.length < _SHORTEST
        best = after if after.value < before.value else before
        return best, 0.0 if self.is_at_rest else math.inf
