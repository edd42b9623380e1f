"""HOOI on data with holes, which are filled from the model before each sweep."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nmode.algebra.arrays import nonzero_or_one, real_dot
from nmode.driver import State
from nmode.operands.base import Operand
from nmode.operands.dense import DenseOperand
from nmode.tucker.bases import Bases
from nmode.tucker.fit import Fit
from nmode.tucker.sweeps import reported
from nmode.tucker.textbook import hooi_sweep
from nmode_backends import Array

_PATIENCE = 5


class ImputingSweeps:
    """HOOI on model + step * residual + momentum * (model - previous model).

    With step 1 and no momentum that is the data with the model in its holes, and the error cannot
    rise. But it then falls at a rate of about the observed share, so longer steps are tried first.
    """

    interval = 1

    def __init__(self, operand: Operand, start: Fit, accuracy: float) -> None:
        self.operand, self.accuracy, self.modes = operand, accuracy, start.modes
        self.fit, self.previous, self.residual = start, start, operand.residual(start.model())
        self.errors = self._norms(self.residual)
        self.step = 1 / _observed_share(operand, start, self.residual.energy)
        self.momentum, self.was_slow = np.zeros(operand.batch), np.zeros(operand.batch, dtype=bool)
        self.drops = np.empty((0, *operand.batch))  # of the error, in the last few sweeps

    def advance(self, sweeps: int) -> tuple[np.ndarray, np.ndarray]:
        before, earlier = self.errors, self.drops[-1] if len(self.drops) else np.inf
        if self.modes:
            self._sweep()
        drop = before - self.errors
        self.drops = np.concatenate([self.drops[1 - _PATIENCE :], [drop]])
        # Momentum helps only where drops are slow to shrink. It grows as k / (k + 3).
        is_slow = (drop > 0.2 * earlier) | (self.momentum > 0)
        self.momentum = np.where(is_slow, (1 + 2 * self.momentum) / (4 - self.momentum), 0)
        # Progress pauses whenever momentum starts anew, so one sweep then says little.
        self.was_slow = self.was_slow | (drop > 0.7 * earlier)
        drop = np.where(self.was_slow, self.drops.max(axis=0), drop)
        return reported(self.operand, self.errors, drop)

    def _norms(self, residual: Operand) -> np.ndarray:
        return np.asarray(np.sqrt(self.operand.backend.to_numpy(residual.energy)), np.float64)

    def _sweep(self) -> None:
        while True:
            project = self.imputed(self.momentum)
            trial = hooi_sweep(project, self.fit.bases, self.modes, self.accuracy)
            residual = self.operand.residual(trial.model())
            errors = self._norms(residual)
            worse = (errors > self.errors) & ((self.step > 1) | (self.momentum > 0))
            if not worse.any():
                break
            shorter = np.maximum(self.step * np.where(self.momentum > 0, 0.7, 0.4), 1)
            self.step = np.where(worse, shorter, self.step)
            self.momentum = np.where(worse, 0, self.momentum)
        self.previous, self.fit, self.residual = self.fit, trial, residual
        self.errors, self.step = errors, np.minimum(self.step * 1.05, 1e12)

    def imputed(self, momentum: Any = 0.0) -> Callable[[Bases], Operand]:
        """The projections of the tensor that the next sweep fits, which is never built."""
        operand, step = self.operand, per_item(self.operand, self.step)
        terms = [self.fit]
        if np.any(momentum):
            weights = [(self.fit, 1 + momentum), (self.previous, -momentum)]
            terms = [Fit(fit.core * per_item(operand, w), fit.bases) for fit, w in weights]

        def project(bases: Bases) -> Operand:
            y = self.residual.project(bases) * step
            y = sum((term.project(operand.backend, bases) for term in terms), y)
            return DenseOperand.part_of(operand, y)

        return project

    def state(self) -> State:
        return [self.fit.core, *self.fit.bases]

    def keep(self, items: Array) -> None:
        xp, rows = self.operand.xp, self.operand.backend.to_numpy(items)
        self.operand, self.residual = self.operand.take(items), self.residual.take(items)
        self.fit, self.previous = self.fit.take(xp, items), self.previous.take(xp, items)
        self.errors, self.drops = self.errors[rows], self.drops[:, rows]
        self.step, self.momentum = self.step[rows], self.momentum[rows]
        self.was_slow = self.was_slow[rows]


def observed_share(operand: Operand, fit: Fit) -> np.ndarray:
    """For each item, the share of the model's energy that lies on observed entries."""
    xp, ndim = operand.xp, len(fit.bases)
    norms = xp.sqrt(real_dot(xp, fit.core, fit.core, ndim))
    unit = Fit(fit.core / nonzero_or_one(xp, norms)[(..., *[None] * ndim)], fit.bases)
    return _observed_share(operand, unit, operand.squared_residual(unit.model()))


def _observed_share(operand: Operand, fit: Fit, squared_residual: Array) -> np.ndarray:
    """The same, for a model that is not tiny beside the data and whose distance is known."""
    backend, xp, ndim = operand.backend, operand.xp, len(fit.bases)
    inner = backend.to_numpy(real_dot(xp, operand.project(fit.bases), fit.core, ndim))
    seen = backend.to_numpy(squared_residual - operand.energy) + 2 * inner
    whole = backend.to_numpy(real_dot(xp, fit.core, fit.core, ndim))
    return np.where(
        seen > 10 * operand.eps, seen / np.maximum(whole, np.maximum(seen, operand.eps)), 1.0
    )


def rescaled(operand: Operand, fit: Fit) -> Fit:
    """A fit of the data with zeros in its holes, scaled up to make up for them."""
    return Fit(fit.core / per_item(operand, observed_share(operand, fit)), fit.bases)


def per_item(operand: Operand, numbers: Any) -> Array:
    """A host number for each item or for all, as an array that multiplies its tensor."""
    shaped = np.broadcast_to(numbers, operand.batch)[(..., *[None] * len(operand.shape))].copy()
    return operand.backend.from_numpy(shaped, operand.device, operand.dtype)
