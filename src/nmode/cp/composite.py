"""What the fits of models that are built on CP's sweeps share: PARAFAC2 and coupled CP."""

import sys
from abc import abstractmethod
from typing import Any

import numpy as np

from nmode.algebra.columns import revived
from nmode.cp.knockout import SAME_ERROR, Field
from nmode.cp.problem import Problem
from nmode.fitting.driver import Observers, Record, State
from nmode.fitting.life_cycle import Fit, Options, Result
from nmode.models.info import FitInfo
from nmode.operands.intake import Intake
from nmode.progress import Progress
from nmode_backends import Array


class CompositeFit(Fit[Result]):
    """Fits `count` starts side by side, and returns the best.

    Attributes:
        given: The factors of the user's start, if there is one.
        races: Whether the starts are the leaders of a race.
        raced: How many took part in it, and how many of those agreed with the best.
    """

    problem: Problem
    raced = (1, 1)

    def __init__(
        self, intake: Intake, options: Options, progress: Progress, given: list[Array] | None
    ) -> None:
        super().__init__(intake, options, progress)
        if given and options.max_iter:
            given = [revived(rows, -2, options.rng) for rows in given]
        self.given, self.count = given, options.starts or 1
        self.races = given is None and options.init == "auto" and options.starts != 1
        self.races &= options.tol != 0 and options.max_iter > 0
        self.record = Record(self.count)

    @abstractmethod
    def _starts(self) -> list[Array]:
        """Set `problem`, and return its factors with the starts along a first axis."""

    @abstractmethod
    def _swept(self, factors: list[Array], observers: Observers) -> list[Array]:
        """Fit the factors to the end."""

    @abstractmethod
    def _model(self, factors: list[Array], best: int, **fields: Any) -> Result:
        """The factors of start `best` in normal form and in the user's units."""

    def run(self) -> Result:
        callback = self.options.callback
        observers = Observers(self.progress, callback and (lambda s: callback(self._best(s))))
        with np.errstate(all="ignore"):  # a step may overflow, and is then rejected
            factors = [rows[0, ...] if self.count == 1 else rows for rows in self._starts()]
            factors = self._swept(factors, observers)
        self.interrupted = self.record.interrupted
        return self._best(factors)

    def so_far(self) -> Result | None:
        return self._best(self.record.latest()) if self.record.latest else None

    def _best(self, state: State) -> Result:
        factors, best, (count, agreed) = list[Array](state), 0, self.raced
        if self.count > 1 and self.record.sweeps.all():
            field = Field.ranked(self.problem, factors, self.record.errors)
            best, count, agreed = int(field.order[0]), self.count, field.agreed(SAME_ERROR)
        factors = [rows[best, ...] if rows.ndim > 2 else rows for rows in factors]
        return self._model(factors, best, starts=count, starts_at_best=agreed)

    def _info(self, error: float, best: int, **fields: Any) -> FitInfo:
        rounding = 100 * self.intake.operand.eps
        return self.record.info(np.full(self.count, error), np.array(best), rounding, **fields)


def in_other_units(ridge: Any, gain: Any, order: int, most: float = sys.float_info.max) -> float:
    """The ridge that does to a tensor times `gain` what `ridge` does to the tensor itself."""
    with np.errstate(over="ignore"):
        return float(min((np.sqrt(ridge) * gain ** (1 - 1 / order)) ** 2, most))
