"""HOOI as a solver for the driver."""

from functools import partial
from typing import NamedTuple

import numpy as np

from nmode.fitting.driver import State
from nmode.operands.base import Operand
from nmode.tucker.fit import Fit, lost_squares, noise_level, projected, relative_errors
from nmode.tucker.plan import Route
from nmode.tucker.textbook import hooi_sweep
from nmode_backends import Array


class Start(NamedTuple):
    """A fit to sweep from, and what its maker knows that saves work.

    Attributes:
        fresh: A mode whose basis is already the best for the others. Sweeps go on from there.
        contraction: A bound, from gaps in the spectra, on the gain of a sweep over that of the one
            before it. It spares the sweep that only confirms that nothing is left to gain.
        errors: The errors, if they have been taken from the residual because norms are too coarse.
    """

    fit: Fit
    route: Route = "hosvd"
    fresh: int | None = None
    contraction: float = 1.0
    errors: np.ndarray | None = None

    @property
    def modes(self) -> list[int]:
        """The order of a sweep."""
        return sorted(self.fit.narrow_modes, key=lambda mode: mode < (self.fresh or 0))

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
        known = start.errors
        self.errors = relative_errors(operand, self.fit, rough=True) if known is None else known

    def advance(self, sweeps: int) -> tuple[np.ndarray, np.ndarray]:
        operand, before = self.operand, self.errors
        if self.modes:
            project = partial(projected, operand)
            self.fit = hooi_sweep(project, self.fit.bases, self.due, self.accuracy)
            self.errors, self.due = relative_errors(operand, self.fit, rough=True), self.modes
        # Rounding in errors that come from norms must not pass for improvement.
        rounding = 3 * operand.eps * (before**2 > noise_level(operand, rough=True))
        drops = self.contraction * (np.sqrt(before**2 - rounding) - self.errors)
        return self.errors.reshape(1, -1), (drops / np.maximum(self.errors, operand.eps)).reshape(
            -1
        )

    def state(self) -> State:
        return [self.fit.core, *self.fit.bases]

    def keep(self, items: Array) -> None:
        self.operand, self.fit = self.operand.take(items), self.fit.take(self.operand.xp, items)
        self.errors = self.errors[self.operand.backend.to_numpy(items)]


def swept(operand: Operand, start: Start, accuracy: float, most: int = 200) -> Start:
    """The fit after `most` sweeps, or once the next would gain under `accuracy` of the error."""
    fit, modes, exact = start.fit, start.first_modes, start.errors is not None
    lost = lost_squares(operand, fit)[0] if start.errors is None else start.errors**2
    for _ in range(most if modes else 0):
        fit = hooi_sweep(partial(projected, operand), fit.bases, modes, accuracy)
        modes, before, (lost, rounding) = start.modes, lost, lost_squares(operand, fit, exact)
        if np.all(start.contraction * (before - lost - rounding) <= 2 * accuracy * lost):
            break
    return Start(fit, start.route, errors=np.sqrt(lost) if exact else None)
