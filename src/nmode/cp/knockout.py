"""A race in rounds, for the models that are built on CP's sweeps."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nmode.cp import ridge
from nmode.cp.als import Start
from nmode.cp.problem import Problem
from nmode.fitting.driver import Observers, Record, Solver, Stopping, iterate, read
from nmode.progress import Progress
from nmode_backends import Array

# Starts are on their way to one minimum if their errors agree this closely, or are this small.
_AGREEMENT, _EXACT = 1e-3, 1e-6


def level_with_best(errors: np.ndarray, within: float = _AGREEMENT) -> np.ndarray:
    """Which starts, along the first axis, agree with the best of them."""
    return np.asarray(errors <= np.maximum(np.fmin.reduce(errors) * (1 + within), _EXACT))


class Field(NamedTuple):
    """Starts along the first axis of every factor, best first.

    Attributes:
        errors: The roots of their objectives.
        order: Where each stood before they were ranked.
    """

    factors: list[Array]
    errors: np.ndarray
    order: np.ndarray

    @classmethod
    def ranked(cls, problem: Problem, factors: list[Array], errors: np.ndarray) -> "Field":
        """From starts in any order, and their errors."""
        operand = problem.operand
        if problem.is_penalized:
            objectives = problem.objective(ridge.beside(operand, errors**2), factors)
            errors = np.sqrt(read([objectives])[0])
        order = np.argsort(errors, kind="stable")
        places = operand.backend.from_numpy(order, operand.device)
        return cls(
            [operand.xp.take(rows, places, axis=0) for rows in factors], errors[order], order
        )

    def leaders(self, count: int) -> list[Array]:
        """The factors of the first few."""
        return [rows[: min(count, len(self.errors)), ...] for rows in self.factors]

    def agreed(self, within: float = _AGREEMENT) -> int:
        """How many are level with the best."""
        return int(level_with_best(self.errors, within).sum())


@dataclass(frozen=True)
class Knockout:
    """Sweeps that no callback sees. No round has more than `max_iter` of them."""

    algorithm: Callable[..., Solver]
    max_iter: int
    progress: Progress

    def heat(
        self,
        problem: Problem,
        factors: list[Array],
        sweeps: int,
        tol: float,
        start: Start = Start.NEAR,
    ) -> Field:
        """Run starts side by side."""
        self.progress.update(0, "finding a start")
        solver = self.algorithm(problem, factors, None, start)
        sweeps = max(min(sweeps, self.max_iter), 1)
        stopping = Stopping(tol, sweeps, 10 * math.sqrt(problem.operand.eps))
        record, unseen = Record(factors[0].shape[0]), Observers(Progress("", None, show=False))
        factors = iterate(solver, stopping, record, unseen)
        return Field.ranked(problem, factors, record.errors)
