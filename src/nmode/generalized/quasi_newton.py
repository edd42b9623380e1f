"""Preconditioned L-BFGS on all factors at once (Nocedal and Wright, "Numerical Optimization", 7.2).

A step takes one pass over the data, and one read from its device. A non-negative factor is the
square of its unknowns, so there are no bounds, and a rate cannot step to zero.
"""

import math
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

from nmode.algebra.arrays import nonzero_or_one, real_dot
from nmode.fitting.blocks import times
from nmode.fitting.driver import read
from nmode.generalized.descent import Descent, Point
from nmode.generalized.objective import Objective
from nmode_backends import Array

# The steps of a sweep, which share a preconditioner, and the steps that are remembered.
_STEPS, _MEMORY = 10, 8
_BACKTRACKS, _SUFFICIENT = 12, 1e-4
# A step is not worth its pass if it promises less than this share of the tolerance.
_NEGLIGIBLE = 1e-3
# The share that is added to the diagonal of a row's Hessian.
_DAMPING = 1e-2
# An entry that should grow is lifted to this share of its column's mean, or it would take long to.
_LIFT = 1e-4


class _Iterate(NamedTuple):
    """The free factors side by side as one matrix of unknowns, and the gradients at it."""

    point: Point
    unknowns: Array
    gradient: Array
    slopes: Array  # with respect to the factors
    promise: float = 0.0  # the gain that the gradient foresaw for the step to here
    curvature: float = 0.0  # that step times the change of the gradient


class QuasiNewton(Descent):
    """For fits in which nothing but signs is constrained."""

    def __init__(self, point: Point, error: Callable[[Point], float], tol: float) -> None:
        super().__init__(point, error, tol)
        xp, problem, factors = self.xp, point.objective.problem, point.factors
        self.free, self.dot = problem.free, problem.operand.backend.dot
        ends = accumulate((factors[n].shape[-1] for n in self.free), initial=0)
        self.cuts = {n: slice(*pair) for n, pair in zip(self.free, pairwise(ends), strict=True)}
        self.squared = self._joined(
            [xp.full_like(factors[n][:1, :], n in problem.nonnegative) for n in self.free]
        )
        self.squared, self.has_squares = self.squared > 0, bool(problem.nonnegative)
        self.is_rough = point.objective.rough is not point.objective
        self.memory = deque[tuple[Array, Array, float]](maxlen=_MEMORY)

    def sweep(self, objective: Objective, factors: list[Array]) -> tuple[Point, float]:
        """In single precision where that is quicker, until it gains too little to go on with."""
        if self.is_rough:
            point, fall = self._steps(objective.rough, factors)
            if not self.is_at_rest and fall > self.tol * abs(point.value):
                return point._replace(objective=objective, is_rough=True), fall
            self.is_rough, factors = False, point.factors
        return self._steps(objective, factors)

    def _steps(self, objective: Objective, factors: list[Array]) -> tuple[Point, float]:
        first = self._iterate(
            objective, factors, self._unknowns(self._balanced(objective, factors))
        )
        current = self._lifted(first)
        precondition = self._preconditioner(current)
        for _ in range(_STEPS):
            better = self._line_search(current, self._direction(current.gradient, precondition))
            if better is None and self.memory:
                self.memory.clear()
                better = self._line_search(current, precondition(current.gradient) / len(self.free))
            self.is_at_rest = better is None
            if better is None:
                break
            step, change = better.unknowns - current.unknowns, better.gradient - current.gradient
            if better.curvature > 0:
                self.memory.append((step, change, better.curvature))
            current = better
        return current.point, first.point.value - current.point.value

    def _direction(self, gradient: Array, precondition: Callable[[Array], Array]) -> Array:
        """The two-loop recursion: the gradient times an estimate of the inverse Hessian."""
        if not self.memory:  # every mode's step alone would correct the whole residual
            return precondition(gradient) / len(self.free)
        direction, shares = gradient, []
        for step, change, curvature in reversed(self.memory):
            shares.append(self.dot(step, direction) / curvature)
            direction = direction - shares[-1] * change
        _, change, curvature = self.memory[-1]
        direction = precondition(direction) * (curvature / self.dot(change, precondition(change)))
        for step, change, curvature in self.memory:
            direction = direction + (shares.pop() - self.dot(change, direction) / curvature) * step
        return direction

    def _line_search(self, start: _Iterate, direction: Array) -> _Iterate | None:
        """Backtrack to the minimum of a parabola, until the objective falls enough (Armijo)."""
        objective, factors, value, *_ = start.point
        least = max(objective.problem.operand.eps / 16, _NEGLIGIBLE * self.tol) * abs(value)
        is_free = objective.term.backend.on_host(direction)
        promise = float(self.dot(start.gradient, direction)) if is_free else math.inf
        for _ in range(_BACKTRACKS):
            if not promise > least:
                break
            trial = self._iterate(objective, factors, start.unknowns - direction, start)
            rise, promise = trial.point.value - value, trial.promise
            if not promise > least:
                break
            if rise <= -_SUFFICIENT * promise:
                return trial
            share = max(0.1, promise / (2 * (rise + promise)))
            direction, promise = share * direction, share * promise
        return None

    def _iterate(
        self,
        objective: Objective,
        fixed: list[Array],
        unknowns: Array,
        start: _Iterate | None = None,
    ) -> _Iterate:
        xp, ridge = self.xp, objective.problem.ridge
        entries = xp.where(self.squared, unknowns**2, unknowns) if self.has_squares else unknowns
        factors = [entries[:, self.cuts[n]] if n in self.cuts else f for n, f in enumerate(fixed)]
        *numbers, parts = objective.evaluate(factors, self.free)
        slopes = self._joined(parts) if ridge is None else self._joined(parts) + 2 * ridge * entries
        gradient = slopes * self._stretch(unknowns)
        if start is not None:
            step = unknowns - start.unknowns
            numbers += [-self.dot(step, start.gradient), self.dot(step, gradient - start.gradient)]
        value, deviance, *of_step = read(numbers)[:, 0].tolist()
        point = Point(objective, factors, value, deviance)
        return _Iterate(point, unknowns, gradient, slopes, *of_step)

    def _stretch(self, unknowns: Array) -> Array:
        """The derivatives of the factors' entries with respect to the unknowns."""
        return self.xp.where(self.squared, 2 * unknowns, 1.0) if self.has_squares else 1.0

    def _unknowns(self, factors: list[Array]) -> Array:
        xp, entries = self.xp, self._joined([factors[n] for n in self.free])
        return xp.where(self.squared, xp.sqrt(xp.abs(entries)), entries)

    def _joined(self, parts: list[Array]) -> Array:
        return self.xp.concat(parts, axis=-1)

    def _preconditioner(self, at: _Iterate) -> Callable[[Array], Array]:
        """The inverse of each row's Hessian with respect to the unknowns, or of a bound on it."""
        xp, (objective, factors, *_), stretch = self.xp, at.point, self._stretch(at.unknowns)
        term, rank = objective.term, at.unknowns.shape[0]
        diagonal = self._joined([objective.penalty_curvature(n, factors[n]) for n in self.free])
        diagonal = diagonal * stretch**2 + xp.where(self.squared, 2 * xp.abs(at.slopes), 0.0)
        diagonal = diagonal + objective.problem.operand.eps**3
        are_too_many = at.unknowns.shape[1] * rank**2 > math.prod(term.x.shape)
        if objective.loss.nonnegative and are_too_many:
            # H ≤ diag(H a / a), as in Lee and Seung's updates, and stretch² / a is 4.
            diagonal = diagonal + 4 * self._joined(objective.hessian_products(factors, self.free))
            return lambda gradient: gradient / diagonal
        parts = objective.rough.hessians(factors, self.free)
        if objective.loss._has_link:  # a row whose log-odds are all large has no curvature
            parts = [part + _DAMPING * xp.mean(part, axis=0) for part in parts]
        hessians = xp.concat(parts)
        if self.has_squares:
            hessians = hessians * (stretch.mT[:, :, None] * stretch.mT[:, None, :])
        eye = xp.eye(rank, dtype=term.dtype, device=term.device)
        hessians = hessians * (1 + _DAMPING * eye) + diagonal.mT[:, :, None] * eye
        return partial(times, term.backend.inverse(hessians))

    def _balanced(self, objective: Objective, factors: list[Array]) -> list[Array]:
        """The same model with the least ridge. The remembered steps are rescaled with it."""
        if objective.problem.ridge is None or len(self.free) == 1:
            return factors
        xp, factors, gains = self.xp, list(factors), []
        norms = xp.sqrt(xp.stack([real_dot(xp, factors[n], factors[n]) for n in self.free]))
        even = xp.prod(norms ** (1 / len(self.free)), axis=0)
        for index, n in enumerate(self.free):
            gain = nonzero_or_one(xp, even / nonzero_or_one(xp, norms[index, :]))[:, None]
            factors[n] = factors[n] * gain
            gains.append(xp.broadcast_to(gain, factors[n].shape))
        gain = xp.where(self.squared, xp.sqrt(self._joined(gains)), self._joined(gains))
        self.memory = deque(((s * gain, y / gain, c) for s, y, c in self.memory), _MEMORY)
        return factors

    def _lifted(self, start: _Iterate) -> _Iterate:
        """Free the entries that are stuck at zero, where a square has no gradient."""
        if not self.has_squares:
            return start
        xp, (objective, factors, value, *_) = self.xp, start.point
        means = [xp.mean(xp.abs(factors[n]), axis=-1, keepdims=True) for n in self.free]
        pairs = zip(means, self.free, strict=True)
        least = self._joined([xp.broadcast_to(mean, factors[n].shape) for mean, n in pairs])
        least = xp.sqrt(_LIFT * least)
        stuck = self.squared & (start.slopes < 0) & (xp.abs(start.unknowns) < least / 10)
        if not bool(xp.any(stuck)):
            return start
        trial = self._iterate(objective, factors, xp.where(stuck, least, start.unknowns))
        return trial if trial.point.value < value else start
