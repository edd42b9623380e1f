"""HOOI on data with holes, which are filled from the model before each sweep."""

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from nmode.algebra.arrays import nonzero_or_one, real_dot
from nmode.algebra.products import multiply_modes
from nmode.operands.base import Operand
from nmode.operands.dense import DenseOperand
from nmode.tucker.bases import Bases, overlaps
from nmode.tucker.fit import Fit
from nmode.tucker.sweeps import Sweeps, sweep
from nmode_backends import Array

_SLOW_PATIENCE = 5


class ImputingSweeps(Sweeps):
    """HOOI on model + step * residual + momentum * (model - previous model).

    With step 1 and no momentum that is the data with the model in its holes, and the error cannot
    rise. But it then falls at a rate of about the observed share, so longer steps are tried first.
    """

    def _start(self) -> np.ndarray:
        self.previous, self.residual = self.fit, self.operand.residual(self.fit.model())
        self.step = 1 / observed_share(self.operand, self.fit)
        self.momentum, self.gain = np.zeros(self.operand.batch), np.full(self.operand.batch, np.inf)
        self.was_slow = np.zeros(self.operand.batch, dtype=bool)
        self.recent = deque([self._norms(self.residual)], maxlen=_SLOW_PATIENCE + 1)
        return self.recent[0]

    def _to_beat(self, before: np.ndarray) -> np.ndarray:
        # Progress pauses whenever momentum starts anew, so one sweep says little.
        best_gain = np.max(-np.diff(np.array(self.recent), axis=0), axis=0, initial=0)
        return np.where(self.was_slow, self.errors + best_gain, before)

    def _norms(self, residual: Operand) -> np.ndarray:
        return np.asarray(np.sqrt(self.operand.backend.to_numpy(residual.energy)), np.float64)

    def _sweep(self) -> np.ndarray:
        while True:
            trial = sweep(self.imputed(self.momentum), self.fit.bases, self.modes, self.accuracy)
            residual = self.operand.residual(trial.model())
            errors = self._norms(residual)
            worse = (errors > self.errors) & ((self.step > 1) | (self.momentum > 0))
            if not worse.any():
                break
            shorter = np.maximum(self.step * np.where(self.momentum > 0, 0.7, 0.4), 1)
            self.step = np.where(worse, shorter, self.step)
            self.momentum = np.where(worse, 0, self.momentum)
        self.previous, self.fit, self.residual = self.fit, trial, residual
        self.step = np.minimum(self.step * 1.05, 1e12)
        # Momentum helps only where gains are slow to shrink. It grows as k / (k + 3).
        gain, self.gain = self.gain, self.errors - errors
        is_slow = (self.gain > 0.2 * gain) | (self.momentum > 0)
        self.momentum = np.where(is_slow, (1 + 2 * self.momentum) / (4 - self.momentum), 0)
        self.was_slow = self.was_slow | (self.gain > 0.7 * gain)
        self.recent.append(errors)
        return errors

    def imputed(self, momentum: Any = 0.0) -> Callable[[Bases], Operand]:
        """The projections of the tensor that the next sweep fits, which is never built."""
        operand, step = self.operand, per_item(self.operand, self.step)
        terms = [self.fit]
        if np.any(momentum):
            weights = [(self.fit, 1 + momentum), (self.previous, -momentum)]
            terms = [Fit(fit.core * per_item(operand, w), fit.bases) for fit, w in weights]

        def project(bases: Bases) -> Operand:
            y = self.residual.project(bases) * step
            for core, factors in terms:
                y = y + multiply_modes(operand.backend, core, overlaps(operand.xp, bases, factors))
            return DenseOperand.part_of(operand, y)

        return project

    def keep(self, items: Array) -> None:
        super().keep(items)
        rows = self.operand.backend.to_numpy(items)
        self.step, self.momentum, self.gain = self.step[rows], self.momentum[rows], self.gain[rows]
        self.was_slow = self.was_slow[rows]
        self.recent = deque((errors[rows] for errors in self.recent), self.recent.maxlen)
        self.previous = self.previous.take(self.operand.xp, items)
        self.residual = self.residual.take(items)


def observed_share(operand: Operand, fit: Fit) -> np.ndarray:
    """For each item, the share of the model's energy that lies on observed entries."""
    backend, xp, ndim = operand.backend, operand.xp, len(fit.bases)
    norms = xp.sqrt(real_dot(xp, fit.core, fit.core, ndim))
    unit = Fit(fit.core / nonzero_or_one(xp, norms)[(..., *[None] * ndim)], fit.bases)
    distance = operand.squared_residual(unit.model())
    inner = real_dot(xp, operand.project(fit.bases), unit.core, ndim)
    share = backend.to_numpy(distance - operand.energy + 2 * xp.astype(inner, distance.dtype))
    return np.where(share > 10 * operand.eps, np.minimum(share, 1.0), 1.0)


def per_item(operand: Operand, numbers: Any) -> Array:
    """A host number for each item or for all, as an array that multiplies its tensor."""
    shaped = np.broadcast_to(numbers, operand.batch)[(..., *[None] * len(operand.shape))].copy()
    return operand.backend.from_numpy(shaped, operand.device, operand.dtype)
