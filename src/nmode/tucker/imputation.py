"""HOOI on data with holes, which are filled from the model before each sweep."""

import math
from typing import Any

import numpy as np

from nmode.algebra.arrays import Bases, real_dot, without
from nmode.algebra.norms import widened
from nmode.fitting.driver import State
from nmode.fitting.fills import in_holes
from nmode.operands.base import Operand
from nmode.operands.few_holes import are_few
from nmode.tucker.modes import Matrices, Modes, principal_axes
from nmode.tucker.plan import PATIENCE
from nmode.tucker.point import Point, noise_level
from nmode.tucker.shrinkage import Shrinkage, design_effects, entry_weights, observed_shares
from nmode_backends import Array


class ImputingSweeps:
    """HOOI with a ridge on the core, of model + step * residual + momentum * (model - previous).

    With step 1 and no momentum that is the data with the model in its holes, and the objective
    falls. But it does so at a rate of about the observed share, so longer steps are tried first.

    Args:
        strength: Multiplies the penalty of `shrinkage`; 0 gives least squares.
        effects: Its `design_effects`; by default, those at `start`.
    """

    interval = 1

    def __init__(
        self, operand: Operand, start: Point, strength: float, effects: np.ndarray | None = None
    ) -> None:
        self.operand, self.modes = operand, start.modes
        self.has_few_holes = are_few(operand.missing, math.prod(operand.shape))
        self.fit, self.previous, self.residual = start, start, operand.misfit(start.model())
        self.squared_error = self._host(self.residual.energy)
        if effects is None and not self.stands_clear():
            effects = design_effects(operand, start, self.residual)
        self.effects = np.ones(len(start.bases)) if effects is None else effects
        self.shrinkage = Shrinkage.of(operand, start.ranks, strength * self.effects)
        seen, whole = observed_energy(operand, start, self.residual.energy)
        clear = seen > 10 * operand.eps
        self.step = np.where(clear, whole / np.where(clear, seen, 1), 1 / self.shrinkage.share)
        self.momentum, self.was_slow = np.zeros(operand.batch), np.zeros(operand.batch, dtype=bool)
        self.drops = np.empty((0, *operand.batch))  # of the objective's root, in the last sweeps

    def stands_clear(self) -> bool:
        """Whether holes are few, and each component holds more than the whole residual.

        Then no pattern in the holes calls for shrinkage, and one power step finds a basis.
        """
        if not self.has_few_holes:
            return False
        energies = principal_axes(self.operand, self.fit.core, self.modes)[1]
        return all(np.all(mode[..., -1] > self.squared_error) for mode in energies.values())

    def advance(self, sweeps: int) -> tuple[np.ndarray, np.ndarray]:
        earlier = self.drops[-1] if len(self.drops) else np.inf
        drop = self.sweep()
        self.drops = np.concatenate([self.drops[1 - PATIENCE :], [drop]])
        # Momentum helps only where drops are slow to shrink. It grows as k / (k + 3).
        is_slow = (drop > 0.2 * earlier) | (self.momentum > 0)
        self.momentum = np.where(is_slow, (1 + 2 * self.momentum) / (4 - self.momentum), 0)
        self.was_slow = self.was_slow | (drop > 0.7 * earlier)
        drop = np.where(self.was_slow, self.drops.max(axis=0), drop)
        errors = np.sqrt(self.squared_error)
        return errors.reshape(1, -1), (drop / np.maximum(errors, self.operand.eps)).reshape(-1)

    def sweep(self) -> np.ndarray:
        """Take the longest step that lowers the objective, and return how far its root fell."""
        operand = self.operand
        if not self.modes:
            return np.zeros(operand.batch)
        rotations, energies = principal_axes(operand, self.fit.core, self.modes)
        old_bases, self.fit = self.fit.bases, _rotated(operand, self.fit, rotations)
        ridge = entry_weights(operand, self.shrinkage.weights(energies, self.squared_error))
        ridge = operand.backend.from_numpy(ridge, operand.device, operand.dtype)
        before = self.squared_error + self._penalty(self.fit, ridge)
        # Errors above the noise level may come from norms, whose rounding must not end a step.
        is_rough = (self.squared_error > noise_level(operand)) & (not operand.is_double)
        rounding = 3 * operand.eps * is_rough
        while True:
            trial = self._trial(ridge, old_bases, rotations)
            residual = operand.misfit(trial.model())
            squared_error = self._host(residual.energy)
            after = squared_error + self._penalty(trial, ridge)
            worse = (after > before + rounding) & ((self.step > 1) | (self.momentum > 0))
            if not worse.any():
                break
            shorter = np.maximum(self.step * np.where(self.momentum > 0, 0.7, 0.4), 1)
            self.step = np.where(worse, shorter, self.step)
            self.momentum = np.where(worse, 0, self.momentum)
        self.previous, self.fit, self.residual = self.fit, trial, residual
        self.squared_error, self.step = squared_error, np.minimum(self.step * 1.05, 1e12)
        return np.asarray(np.sqrt(before - rounding) - np.sqrt(after))

    def _trial(self, ridge: Array, old_bases: Bases, rotations: Matrices) -> Point:
        """Update each basis and the core in turn, for the imputed tensor.

        The residual is projected on the bases from before their `rotations`, since it may have
        kept a product with one of them.
        """
        operand, bases = self.operand, list(self.fit.bases)
        unrotated, pending = list(old_bases), dict(rotations)
        products, step = Modes(operand), per_item(operand, self.step)
        terms, shrink = [self.fit], 1 / (1 + step * ridge)
        if np.any(self.momentum):
            weights = [(self.fit, 1 + self.momentum), (self.previous, -self.momentum)]
            terms = [Point(fit.core * per_item(operand, w), fit.bases) for fit, w in weights]
        # With few holes the bases, not the fills, hold a fit back, and steps on them read no data.
        power_steps = 4 if self.has_few_holes and not self.stands_clear() else 1
        for mode in self.modes:
            others: Bases = without(bases, mode)
            del pending[mode]
            y = self.residual.project(without(unrotated, mode))  # the tensor itself is never built
            y = products.project(y, pending) * step
            y = sum((term.project(operand.backend, others) for term in terms), y)
            for _ in range(power_steps if mode in self.fit.narrow_modes else 0):
                core = shrink * products.project(y, {mode: bases[mode]})
                bases[mode] = _procrustes(operand, products.contract(y, core, mode))
            unrotated[mode] = bases[mode]
        return Point(shrink * products.project(y, {mode: bases[mode]}), bases)

    def _penalty(self, fit: Point, ridge: Array) -> np.ndarray:
        return self._host(real_dot(self.operand.xp, fit.core, ridge * fit.core, len(fit.bases)))

    def _host(self, values: Array) -> np.ndarray:
        return np.asarray(self.operand.backend.to_numpy(values), np.float64)

    def state(self) -> State:
        return self.fit.state()

    def keep(self, items: Array) -> None:
        xp, rows = self.operand.xp, self.operand.backend.to_numpy(items)
        self.operand, self.residual = self.operand.take(items), self.residual.take(items)
        self.fit, self.previous = self.fit.take(xp, items), self.previous.take(xp, items)
        self.squared_error, self.drops = self.squared_error[rows], self.drops[:, rows]
        self.step, self.momentum = self.step[rows], self.momentum[rows]
        self.was_slow, self.shrinkage = self.was_slow[rows], self.shrinkage.take(rows)


def observed_energy(
    operand: Operand, fit: Point, squared_error: Array
) -> tuple[np.ndarray, np.ndarray]:
    """The squared norm of the model on the observed entries and on all, from its error."""
    xp, to_numpy, (core, bases) = operand.xp, operand.backend.to_numpy, fit
    inner = to_numpy(real_dot(xp, operand.project(bases), core, len(bases)))
    seen = np.asarray(to_numpy(squared_error - operand.energy) + 2 * inner, np.float64)
    return seen, np.maximum(to_numpy(real_dot(xp, core, core, len(bases))), seen)


def inflation(operand: Operand, fit: Point, errors: np.ndarray) -> np.ndarray:
    """The model's mean square in the holes over that on the observed entries."""
    squares = errors.reshape(operand.batch) ** 2
    squares = operand.backend.from_numpy(np.asarray(squares), operand.device, operand.energy.dtype)
    return in_holes(*observed_energy(operand, fit, squares), observed_shares(operand), operand.eps)


def all_orthogonal(operand: Operand, fit: Point) -> tuple[Point, dict[int, np.ndarray]]:
    """The same model with orthogonal slices in its core, and their descending energies."""
    rotations, energies = principal_axes(operand, fit.core, fit.modes)
    return _rotated(operand, fit, rotations), energies


def _rotated(operand: Operand, fit: Point, rotations: Matrices) -> Point:
    products = Modes(operand)
    return Point(products.project(fit.core, rotations), products.listed(rotations)).within(fit)


def _procrustes(operand: Operand, columns: Array) -> Array:
    """The best orthonormal basis for the core as it is, so that each component keeps its ridge."""
    left, _, right = operand.xp.linalg.svd(widened(operand.backend, columns), full_matrices=False)
    return operand.xp.astype(left @ right, columns.dtype, copy=False)


def per_item(operand: Operand, numbers: Any) -> Array:
    """A host number for each item or for all, as an array that multiplies its tensor."""
    shaped = np.broadcast_to(numbers, operand.batch)[(..., *[None] * len(operand.shape))].copy()
    return operand.backend.from_numpy(shaped, operand.device, operand.dtype)
