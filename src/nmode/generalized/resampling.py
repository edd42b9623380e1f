"""A stochastic solver, for sparse data whose zeros are sampled."""

import math
from collections.abc import Callable
from dataclasses import replace

from nmode.cp.arrangement import made_feasible
from nmode.generalized.descent import Descent, Point
from nmode.generalized.objective import Objective
from nmode.generalized.terms import Term
from nmode_backends import Array

# The stages of a fit: how many times larger its samples are, and the share of a step that it takes.
_STAGES = ((1, 1.0), (2, 1.0), (4, 1.0), (4, 0.5), (4, 0.25), (4, 0.125))
# A sweep that gains less than this share ends its stage.
_SLOW = 2e-4


class Resampling(Descent):
    """Each sweep fits a sample that was drawn for the model.

    A model grows at the zeros that its sample lacks. So a fresh sample, drawn for the new model,
    judges the sweep. Once that shows little gain, the samples grow. In the end only a part of each
    step is taken, which averages over several samples.

    Args:
        inner: The solver that fits the samples.
        draw: Gives the term of a fresh sample, for a model's factors and a growth of its size.
    """

    def __init__(self, inner: Descent, draw: Callable[[list[Array], int], Term]) -> None:
        self.inner, self.draw, self.stage = inner, draw, 0
        super().__init__(self._judged(inner.point.objective, inner.point.factors), inner.error, 0.0)

    def sweep(self, objective: Objective, factors: list[Array]) -> tuple[Point, float]:
        (fitted, _), length = self.inner.sweep(objective, factors), _STAGES[self.stage][1]
        pairs = zip(factors, fitted.factors, strict=True)
        moved = [old + length * (new - old) for old, new in pairs]
        after = self._judged(objective, made_feasible(objective.problem, moved))
        before = Point.of(after.objective, factors)
        self.stage += not before.value - after.value > _SLOW * abs(before.value)
        self.is_at_rest = self.stage == len(_STAGES)
        best = after if after.value < before.value else before
        return best, 0.0 if self.is_at_rest else math.inf

    def _judged(self, objective: Objective, factors: list[Array]) -> Point:
        term = self.draw(objective.model(factors), _STAGES[self.stage][0])
        return Point.of(replace(objective, term=term), factors)
