"""What the solvers of a generalized fit share: a sweep, and what is known after it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nmode.fitting.driver import State, read
from nmode.generalized.objective import Objective
from nmode_backends import Array

# A fit goes on while the ridge or the loss's parameter moves by more than this share in a sweep.
_SETTLED = 1e-2


class Point(NamedTuple):
    """Factors, with the value that an objective has there and their deviance."""

    objective: Objective
    factors: list[Array]
    value: float
    deviance: float
    is_rough: bool = False  # whether those two may have been summed in single precision

    @classmethod
    def of(cls, objective: Objective, factors: list[Array]) -> "Point":
        """The point at these factors."""
        return cls(objective, factors, *read(objective.evaluate(factors)[:2])[:, 0].tolist())


class Descent(ABC):
    """A solver of one start, whose sweeps each lower the objective as it is set at their beginning.

    Args:
        error: Gives the relative error of a point.
    """

    interval = 1
    is_at_rest = False  # whether the last sweep ended where not even the gradient promised a gain

    def __init__(self, point: Point, error: Callable[[Point], float], tol: float) -> None:
        self.tol = tol
        self.point, self.error, self.xp = point, error, point.objective.term.xp
        self._next = point.objective.at(point.factors, point.deviance)

    @abstractmethod
    def sweep(self, objective: Objective, factors: list[Array]) -> tuple[Point, float]:
        """A better point, and how far the objective fell."""

    def advance(self, sweeps: int) -> tuple[np.ndarray, np.ndarray]:
        with np.errstate(all="ignore"):  # a step that overflows is refused
            point, fall = self.sweep(self._next, self.point.factors)
        self._next = point.objective.at(point.factors, point.deviance)
        gain = 0.0 if self.is_at_rest else fall / (abs(point.value) or 1)
        if fall and not np.allclose(self._next.settings, point.objective.settings, _SETTLED, 0):
            gain = math.inf
        self.point, error = point, self.error(point)
        return np.array([[error]]), np.array([gain if math.isfinite(point.value) else math.inf])

    def state(self) -> State:
        return list(self.point.factors)

    def keep(self, items: Array) -> None:  # noqa: B027
        """There is only one item."""
