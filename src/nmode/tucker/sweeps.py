"""HOOI as a solver for the driver."""

from functools import partial
from typing import NamedTuple

import numpy as np

from nmode.driver import State
from nmode.operands.base import Operand
from nmode.tucker.fit import Fit, lost_energy, noise_level, projected, relative_errors
from nmode.tucker.textbook import hooi_sweep
from nmode_backends import Array


class Start(NamedTuple):
    """A fit to sweep from, and what its maker knows that saves work.

    Attributes:
        fresh: A mode whose basis is already the best for the others. Sweeps go on from there.
        contraction: A bound on the gain of a sweep over that of the one before it. With it, a fit
            can stop without a sweep that only confirms that nothing is left to gain.
        mending: The most sweeps that it needs to be as good as the HOSVD.
    """

    fit: Fit
    fresh: int | None = None
    contraction: float = 1.0
    mending: int = 0

    @property
    def modes(self) -> list[int]:
        """The order of a sweep. A square basis spans everything, so it needs no update."""
        sizes = {n: u.shape[-2:] for n, u in enumerate(self.fit.bases) if u is not None}
        modes = [mode for mode, (size, rank) in sizes.items() if rank < size]
        return sorted(modes, key=lambda mode: mode < (self.fresh or 0))

    @property
    def first_modes(self) -> list[int]:
        """Those of the first sweep."""
        return [mode for mode in self.modes if mode != self.fresh] or self.modes


class Sweeps:
    """Sweeps over complete data, each to the `accuracy` of `hooi_sweep`."""

    interval = 1  # each eigendecomposition waits for the device anyway

    def __init__(self, operand: Operand, start: Start, accuracy: float) -> None:
        self.operand, self.accuracy = operand, accuracy
        self.fit, self.contraction = start.fit, start.contraction
        self.modes, self.due = start.modes, start.first_modes
        self.errors = relative_errors(operand, self.fit, rough=True)

    def advance(self, sweeps: int) -> tuple[np.ndarray, np.ndarray]:
        operand, before = self.operand, self.errors
        if self.modes:
            project = partial(projected, operand)
            self.fit = hooi_sweep(project, self.fit.bases, self.due, self.accuracy)
            self.errors, self.due = relative_errors(operand, self.fit, rough=True), self.modes
        # Rounding in errors that come from norms must not pass for improvement.
        rounding = 3 * operand.eps * (before**2 > noise_level(operand, rough=True))
        drops = self.contraction * (np.sqrt(before**2 - rounding) - self.errors)
        return reported(operand, self.errors, drops)

    def state(self) -> State:
        return [self.fit.core, *self.fit.bases]

    def keep(self, items: Array) -> None:
        self.operand, self.fit = self.operand.take(items), self.fit.take(self.operand.xp, items)
        self.errors = self.errors[self.operand.backend.to_numpy(items)]


def reported(
    operand: Operand, errors: np.ndarray, drops: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """What the driver is told of a sweep: the errors, and their relative improvements."""
    return errors.reshape(1, -1), (drops / np.maximum(errors, operand.eps)).reshape(-1)


def swept(operand: Operand, start: Start, accuracy: float, most: int) -> Fit:
    """The fit after `most` sweeps, or once they gain less than `accuracy` of the error."""
    fit, modes, lost = start.fit, start.first_modes, lost_energy(operand, start.fit.core)
    for _ in range(most if modes else 0):
        fit = hooi_sweep(partial(projected, operand), fit.bases, modes, accuracy)
        modes, before, lost = start.modes, lost, lost_energy(operand, fit.core)
        if np.all(start.contraction * (before - lost) < 2 * accuracy * lost + 30 * operand.eps):
            break
    return fit
