"""The rounds of a race: starts run side by side, unseen, and are ranked by their objectives."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from nmode.cp import ridge, starts
from nmode.cp.als import Start
from nmode.cp.problem import Problem
from nmode.fitting.driver import Solver, Stopping, iterate_unseen, read
from nmode.operands.base import Operand
from nmode.progress import Progress
from nmode_backends import Array

# Starts are on their way to one minimum if their errors agree this closely, or are this small.
_AGREEMENT, _EXACT = 1e-3, 1e-6
# Finished starts whose errors agree this closely have found the same minimum.
SAME_ERROR = 1e-4


class Field(NamedTuple):
    """Factors (starts, *batch, R, I_n), with the best start of each tensor first.

    Attributes:
        errors: The roots of their objectives, (starts, *batch).
        order: Where each stood before they were ranked.
    """

    factors: list[Array]
    errors: np.ndarray
    order: np.ndarray

    @classmethod
    def sorted(cls, operand: Operand, factors: Sequence[Array], errors: np.ndarray) -> "Field":
        """From starts in any order, and the roots of their objectives."""
        xp, order = operand.xp, np.argsort(errors, axis=0, kind="stable")
        items = np.take_along_axis(np.arange(order.size).reshape(order.shape), order, axis=0)
        places = operand.backend.from_numpy(items.ravel(), operand.device)
        flat = (xp.reshape(rows, (order.size, *rows.shape[order.ndim :])) for rows in factors)
        pairs = zip(flat, factors, strict=True)
        factors = [xp.reshape(xp.take(rows, places, axis=0), old.shape) for rows, old in pairs]
        return cls(factors, errors.ravel()[items], order)

    @classmethod
    def ranked(cls, problem: Problem, factors: list[Array], errors: np.ndarray) -> "Field":
        """From starts in any order, and their errors without penalties."""
        if problem.is_penalized:
            objectives = problem.objective(ridge.beside(problem.operand, errors**2), factors)
            errors = np.sqrt(read([objectives])[0])
        return cls.sorted(problem.operand, factors, errors)

    @property
    def winner(self) -> list[Array]:
        """The factors of the first."""
        return [rows[0, ...] for rows in self.factors]

    def leaders(self, count: int) -> list[Array]:
        """The factors of the first few."""
        return [rows[: min(count, len(self.errors)), ...] for rows in self.factors]

    def agreed(self, within: float = _AGREEMENT) -> Any:
        """How many are level with the best: a number, or an array for a batch."""
        level = np.sum(self.errors <= np.maximum(self.errors[0] * (1 + within), _EXACT), axis=0)
        return level if level.ndim else int(level)


@dataclass(frozen=True)
class Knockout:
    """Sweeps that no callback sees. No round has more than `max_iter` of them."""

    algorithm: Callable[..., Solver]
    max_iter: int
    progress: Progress

    def swept(
        self,
        problem: Problem,
        factors: list[Array],
        sweeps: int,
        tol: float,
        start: Start = Start.NEAR,
        precise: bool = False,
        **options: Any,
    ) -> tuple[list[Array], np.ndarray]:
        """The factors after some sweeps, and their errors, which have half their digits or all."""
        self.progress.update(0, "finding a start")
        solver = self.algorithm(problem, factors, tol if precise else None, start, **options)
        sweeps, eps = max(min(sweeps, self.max_iter), 1), problem.operand.eps
        stopping = Stopping(tol, sweeps, 4 * eps if precise else 10 * math.sqrt(eps))
        return iterate_unseen(solver, stopping, math.prod(factors[0].shape[:-2]))

    def heat(
        self,
        problem: Problem,
        factors: list[Array],
        sweeps: int,
        tol: float,
        start: Start = Start.NEAR,
    ) -> Field:
        """Sweep all starts at once, and rank them."""
        return Field.ranked(problem, *self.swept(problem, factors, sweeps, tol, start))


def in_groups(
    run: Callable[[Problem, list[Array]], list[Array]], problem: Problem, arrays: Sequence[Array]
) -> Field:
    """Run as many starts at once as memory allows, with one axis for them and the batch."""
    operand, xp, count = problem.operand, problem.operand.xp, arrays[0].shape[0]
    size, tensors = starts.at_once(operand, arrays[0].shape[-2]), math.prod(operand.batch)
    results = []
    for first in range(0, count, size):
        group, part = min(size, count - first), problem
        if operand.batch and group > 1:
            copies = np.tile(np.arange(tensors), group)
            part = problem.take(operand.backend.from_numpy(copies, operand.device))
        own = [a[first : first + group, ...] for a in arrays]
        own = [xp.reshape(a, (group * tensors, *a.shape[1 + len(operand.batch) :])) for a in own]
        factors = run(part, own)
        results.append([*factors, objectives(part, factors)])
    *factors, squares = (xp.concat(parts) for parts in zip(*results, strict=True))
    factors = [xp.reshape(rows, (count, *operand.batch, *rows.shape[1:])) for rows in factors]
    return Field.sorted(operand, factors, np.sqrt(read([squares])).reshape(count, *operand.batch))


def objectives(problem: Problem, factors: list[Array]) -> Array:
    """What each item minimizes, from one mode's equations."""
    mode = problem.free[0]
    (equations,) = problem.equations(factors, [mode])
    return problem.objective(problem.squared_error(equations, factors[mode]), factors)
