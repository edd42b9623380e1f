"""The sweeps of higher-order orthogonal iteration."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from nmode.driver import State
from nmode.operands.base import Operand
from nmode.tucker.bases import Bases, only, without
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

    def _to_beat(self, before: np.ndarray) -> np.ndarray:
        """The errors before a sweep less their rounding, which must not pass for improvement."""
        from_norms = before**2 > noise_level(self.operand, rough=True)
        return np.asarray(np.sqrt(before**2 - 3 * self.operand.eps * from_norms))

    def advance(self, sweeps: int) -> tuple[np.ndarray, np.ndarray]:
        before, self.errors = self.errors, self._sweep() if self.modes else self.errors
        # With the error before the sweep, a good start can stop after its first one.
        beaten, errors = np.reshape([self._to_beat(before), self.errors], (2, -1))
        return errors[None], (beaten - errors) / np.maximum(errors, self.operand.eps)

    def state(self) -> State:
        return [self.fit.core, *self.fit.bases]

    def keep(self, items: Array) -> None:
        self.operand, self.fit = self.operand.take(items), self.fit.take(self.operand.xp, items)
        self.errors = self.errors[self.operand.backend.to_numpy(items)]
