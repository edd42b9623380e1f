"""The sweeps of a non-negative Tucker fit (Phan and Cichocki, 2011), and its start."""

import math
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nmode.algebra.arrays import Bases, nonzero_or_one, without
from nmode.algebra.products import multiply_modes
from nmode.fitting.blocks import BlockSolver, Equations
from nmode.fitting.driver import State
from nmode.operands.base import Operand
from nmode.tucker.modes import Modes
from nmode.tucker.point import Point, noise_level
from nmode_backends import Array, Backend

# In a sweep: the passes over each factor's columns, and the gradient steps on the core.
_PASSES, _CORE_STEPS = 4, 10
# Momentum makes single gains uneven, so they are averaged over this many sweeps.
_WINDOW = 10
# A nearly exact fit creeps on without end, so gains are relative to at least this error.
_SMALL = 1e-3


class Goal(NamedTuple):
    """Minimize |data − model|² on the observed entries + pull · |guide − model|² on all.

    Attributes:
        data: None to fit the guide alone, which takes no pass over the data.
        guide: A Tucker model of the data with orthonormal factors, or None.
        floor: Without data, what is added to the squared error: that of the guide itself.
    """

    data: Operand | None
    guide: Any = None
    pull: float = 0.0
    floor: float = 0.0


class Hals:
    """Updates each factor by HALS and then the core, from a guess that continues the last step.

    With holes, it fits the guess plus a multiple of its residual. For a multiple of 1 and no
    momentum that is the data with the guess in its holes, and the objective cannot rise.
    """

    interval = 1

    def __init__(self, operand: Operand, goal: Goal, start: Point) -> None:
        self.backend, self.xp, self.products = operand.backend, operand.xp, Modes(operand)
        self.goal, self.fit, self.previous = goal, start, start
        self.solvers = {
            n: BlockSolver(self.backend, start.core.dtype, operand.device, start.core.shape[n])
            for n in start.modes
        }
        self.streak, self.step = 0, math.prod(operand.shape) / operand.count
        inner = self._target(start)(start.bases)
        lost = self.backend.dot(start.core, start.project(self.backend, start.bases) - 2 * inner)
        self.value, self.squared_error = self._measured(start, float(lost))
        self.values = deque[float](maxlen=_WINDOW + 1)

    def advance(self, sweeps: int) -> tuple[np.ndarray, np.ndarray]:
        while not self._try_sweep() and (self.streak or self._is_bold):
            self.streak, self.step = 0, max(self.step * (0.8 if self.streak else 0.5), 1)
        self.values.append(math.sqrt(self.value))
        fall = (self.values[0] - self.values[-1]) / _WINDOW
        gain = fall / max(self.values[-1], _SMALL) if len(self.values) > _WINDOW else math.inf
        return np.array([[math.sqrt(self.squared_error)]]), np.array([gain])

    @property
    def _is_bold(self) -> bool:
        return bool(self.goal.data and self.goal.data.missing) and self.step > 1

    def _try_sweep(self) -> bool:
        guess = self._guess()
        trial, lost = self.sweep(guess, self._target(guess))
        value, squared_error = self._measured(trial, lost)
        if not value <= self.value:
            return False
        self.previous, self.fit, self.streak = self.fit, trial, self.streak + 1
        self.value, self.squared_error, self.step = value, squared_error, self.step * 1.02
        return True

    def sweep(self, fit: Point, project: Callable[[Bases], Array]) -> tuple[Point, float]:
        """A better model of the tensor z that `project` contracts, and |z − model|² − |z|²."""
        xp, products, core, factors = self.xp, self.products, fit.core, list(fit.bases)
        grams = [u if u is None else u.mT @ u for u in factors]
        for n in fit.modes:
            y, slices = project(without(factors, n)), products.unfold(core, n)
            weighted = _times_grams(xp, core, without(grams, n))
            equations = Equations(
                slices @ products.unfold(weighted, n).mT, slices @ products.unfold(y, n).mT
            )
            old: Array = factors[n]
            new = self.solvers[n].hals(equations, old.mT, _PASSES).mT
            # The core takes the lengths. A column that vanished keeps its direction, to return.
            lengths = xp.linalg.vector_norm(new, axis=0)
            factors[n] = new = xp.where(lengths > 0, new / nonzero_or_one(xp, lengths), old)
            core = core * lengths[(..., *[None] * (core.ndim - n - 1))]
            grams[n] = new.mT @ new
        inner = products.project(y, {n: new}) if fit.modes else project(factors)
        core = self._best_core(core, grams, inner)
        lost = self.backend.dot(core, _times_grams(xp, core, grams) - 2 * inner)
        return Point(core, factors), float(lost)

    def _best_core(self, core: Array, grams: Bases, inner: Array) -> Array:
        """Projected gradient steps with momentum (FISTA), with a step length for each entry.

        The Hessian H has no negative entry, so it is below diag(H v / v) for any positive v.
        """
        xp, zero = self.xp, self.xp.zeros((), dtype=core.dtype, device=core.device)
        lengths = 1 / nonzero_or_one(xp, _times_grams(xp, xp.ones_like(core), grams))
        guess = core
        for k in range(_CORE_STEPS):
            new = xp.maximum(guess + lengths * (inner - _times_grams(xp, guess, grams)), zero)
            guess, core = new + k / (k + 3) * (new - core), new
        return core

    def _guess(self) -> Point:
        if self.streak < 2:
            return self.fit
        momentum = (self.streak - 1) / (self.streak + 2)
        core, *factors = (
            new if new is None else self.xp.clip(new + momentum * (new - old), min=0.0)
            for new, old in zip(
                self.state(), [self.previous.core, *self.previous.bases], strict=True
            )
        )
        return Point(core, factors)

    def _target(self, guess: Point) -> Callable[[Bases], Array]:
        """What contracts the complete tensor that the next sweep fits."""
        backend, (data, guide, pull, _) = self.backend, self.goal
        if data is None:
            return lambda factors: guide.project(backend, factors)
        if not data.missing:
            return data.project
        residual, step = data.residual(guess.model()), self.step / (1 + pull * self.step)
        terms = [(1 - step * pull, guess)] + [(step * pull, guide)] * bool(pull)
        return lambda factors: sum(
            (weight * term.project(backend, factors) for weight, term in terms),
            step * residual.project(factors),
        )

    def _measured(self, fit: Point, lost: float) -> tuple[float, float]:
        """The objective and the squared error."""
        backend, (data, guide, pull, floor) = self.backend, self.goal
        if data is None:
            return (max(float(backend.dot(guide.core, guide.core)) + lost, 0.0) + floor,) * 2
        squares = float(data.energy) + lost
        if data.missing or squares < noise_level(data):
            squares = float(data.squared_residual(fit.model()))
        if not pull:
            return squares, squares
        inside = fit.project(backend, guide.bases)
        outside = backend.dot(fit.core, fit.project(backend, fit.bases)) - backend.dot(
            inside, inside
        )
        apart = backend.dot(inside - guide.core, inside - guide.core) + outside
        return squares + pull * max(float(apart), 0.0), squares

    def state(self) -> State:
        return [self.fit.core, *self.fit.bases]

    def keep(self, items: Array) -> None:
        """There is only one item."""


def _times_grams(xp: Any, core: Array, grams: Bases) -> Array:
    """core ×_n grams[n]. Each product moves its mode to the end, so nothing is copied."""
    result = core
    for size, gram in zip(core.shape, grams, strict=True):
        result = xp.reshape(result, (size, -1)).mT
        result = result if gram is None else result @ gram
    return xp.reshape(result, core.shape)


def anchored_start(backend: Backend, guide: Point, rng: np.random.Generator | None) -> Point:
    """The guide in bases that are the identity at a few rows, with its negative entries dropped.

    Its core is then the part of the tensor at those rows, and so hardly negative. The rows are
    chosen by successive projection (Gillis and Vavasis, 2014), at random if there is an `rng`.
    """
    xp, factors, anchors = backend.xp, list(guide.bases), list(guide.bases)
    for n in guide.modes:
        basis: Array = guide.bases[n]
        rows = left = backend.to_numpy(basis).astype(np.float64)
        picks = []
        for _ in range(rows.shape[1]):
            sizes = np.vecdot(left, left)
            picks.append(np.argmax(sizes if rng is None else sizes * rng.random(len(sizes)) ** 2))
            left = left - np.outer(
                left @ left[picks[-1]], left[picks[-1]] / (sizes[picks[-1]] or 1)
            )
        factor = np.maximum(rows @ np.linalg.pinv(rows[picks]), 0)
        lengths = np.linalg.norm(factor, axis=0)
        factors[n], anchors[n] = (
            backend.from_numpy(a, basis.device, basis.dtype)
            for a in (factor / np.where(lengths > 0, lengths, 1), rows[picks] * lengths[:, None])
        )
    return Point(xp.clip(multiply_modes(backend, guide.core, anchors), min=0.0), factors)
