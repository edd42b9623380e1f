"""The sweeps of higher-order orthogonal iteration, on complete data and on data with holes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from nmode.algebra.arrays import nonzero_or_one, real_dot
from nmode.algebra.products import multiply_modes
from nmode.driver import State
from nmode.operands.base import Operand
from nmode.operands.dense import DenseOperand
from nmode.tucker.bases import Bases, only, overlaps, without
from nmode.tucker.fit import Fit, noise_level, projected, relative_errors
from nmode.tucker.singular import singular_vectors
from nmode_backends import Array


def sweep(
    project: Callable[[Bases], Operand], bases: Bases, modes: Sequence[int], accuracy: float
) -> Fit:
    """Replace the basis of each of `modes` by the best one for the others, and find the core."""
    bases = list(bases)
    for mode in modes:
        old: Array = bases[mode]
        y = project(without(bases, mode))
        bases[mode] = singular_vectors(y, mode, old.shape[-1], accuracy, guess=old)
        if mode != modes[-1]:
            del y  # so that two of them are never held
    return Fit(y.project(only(bases[mode], mode, len(bases))), bases)


class Sweeps:
    """HOOI as the driver sees it.

    Args:
        accuracy: The share of the squared error that a basis may leave to later sweeps.
    """

    interval = 1  # each eigendecomposition waits for the device anyway
    patience = 1

    def __init__(self, operand: Operand, start: Fit, accuracy: float) -> None:
        self.operand, self.fit, self.accuracy = operand, start, accuracy
        self.modes = [mode for mode, basis in enumerate(start.bases) if basis is not None]
        self.errors = self._start()

    def _start(self) -> np.ndarray:
        return relative_errors(self.operand, self.fit, rough=True)

    def _sweep(self) -> np.ndarray:
        project = partial(projected, self.operand)
        self.fit = sweep(project, self.fit.bases, self.modes, self.accuracy)
        return relative_errors(self.operand, self.fit, rough=True)

    def _least(self, errors: np.ndarray) -> np.ndarray:
        """The errors less their rounding, so that noise does not pass for improvement."""
        squares, operand = errors**2, self.operand
        from_norms = (squares > noise_level(operand, rough=True)) & (not operand.missing)
        return np.asarray(np.sqrt(squares - 3 * operand.eps * from_norms))

    def advance(self, sweeps: int) -> tuple[np.ndarray, np.ndarray]:
        before, self.errors = self.errors, self._sweep() if self.modes else self.errors
        # With the error before the sweep, a good start can stop after its first one.
        values = np.reshape([self._least(before), self.errors], (2, -1))
        return values[1:], values

    def state(self) -> State:
        return [self.fit.core, *self.fit.bases]

    def keep(self, items: Array) -> None:
        self.operand, self.fit = self.operand.take(items), _taken(self.operand.xp, self.fit, items)
        self.errors = self.errors[self.operand.backend.to_numpy(items)]


class ImputingSweeps(Sweeps):
    """HOOI on model + step * residual + momentum * (model - previous model).

    With step 1 and no momentum that is the data with the model in its holes, and the error cannot
    rise. But it then falls at a rate of about the observed share, so longer steps are tried first.
    """

    patience = 3

    def _start(self) -> np.ndarray:
        self.previous, self.residual = self.fit, self.operand.residual(self.fit.model())
        self.step = 1 / observed_share(self.operand, self.fit)
        self.streak = np.zeros(self.operand.batch)
        return self._norms(self.residual)

    def _norms(self, residual: Operand) -> np.ndarray:
        return np.asarray(np.sqrt(self.operand.backend.to_numpy(residual.energy)), np.float64)

    def _sweep(self) -> np.ndarray:
        while True:
            project = partial(self.imputed, momentum=self.streak / (self.streak + 3))
            trial = sweep(project, self.fit.bases, self.modes, self.accuracy)
            residual = self.operand.residual(trial.model())
            errors = self._norms(residual)
            worse = (errors > self.errors) & ((self.step > 1) | (self.streak > 0))
            if not worse.any():
                break
            shorter = np.maximum(self.step * np.where(self.streak > 0, 0.7, 0.4), 1)
            self.step = np.where(worse, shorter, self.step)
            self.streak = np.where(worse, 0, self.streak)
        self.previous, self.fit, self.residual = self.fit, trial, residual
        self.step, self.streak = np.minimum(self.step * 1.05, 1e12), self.streak + 1
        return errors

    def imputed(self, bases: Bases, momentum: Any = 0.0) -> Operand:
        """The projection of the tensor that the next sweep fits, which is never built."""
        operand = self.operand
        y = self.residual.project(bases) * per_item(operand, self.step)
        for (core, factors), weight in [(self.fit, 1 + momentum), (self.previous, -momentum)]:
            matrices = overlaps(operand.xp, bases, factors)
            y = y + multiply_modes(operand.backend, core * per_item(operand, weight), matrices)
        return DenseOperand.part_of(operand, y)

    def keep(self, items: Array) -> None:
        super().keep(items)
        rows = self.operand.backend.to_numpy(items)
        self.step, self.streak = self.step[rows], self.streak[rows]
        self.previous = _taken(self.operand.xp, self.previous, items)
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


def _taken(xp: Any, fit: Fit, items: Array) -> Fit:
    bases = [None if basis is None else xp.take(basis, items, axis=0) for basis in fit.bases]
    return Fit(xp.take(fit.core, items, axis=0), bases)
