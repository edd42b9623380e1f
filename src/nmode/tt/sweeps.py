"""Alternating least squares for a train or ring, with a ridge that it learns from the data.

The matrices of a core are taken to be draws from a matrix normal distribution, and the residual
to be white noise. Each update is the mean of the posterior, and a step of expectation
maximization then refits the two covariances of the prior (Dutilleul, 1999). A direction of a bond
that the data does not support gets a small variance and fades, in whatever gauge the cores are.
The ridge is proportional to the noise, so exact data is completed exactly.
"""

from typing import Any

import numpy as np

from nmode.algebra.arrays import conj, real
from nmode.fitting.driver import State
from nmode.tt.equations import ListedEntries, MaskedEntries
from nmode_backends import Array

# An update takes the other cores as known, which understates the noise that it faces. At a third
# of this, ranks that are too high fill the holes with noise.
_STRENGTH = 3.0
_MOST_MOMENTUM = 0.8
# A fit has converged only if this many sweeps in a row hardly moved its error.
_WINDOW = 3


class Sweeps:
    """The solver of one start, for entries whose mean square is 1.

    Args:
        noise: The variance of the residual, until a sweep has measured it.
        shrinkage: What the ridge is multiplied by.
    """

    interval = 1

    def __init__(
        self,
        entries: ListedEntries | MaskedEntries,
        cores: list[Array],
        noise: float,
        shrinkage: float,
    ) -> None:
        self.entries, self.cores, self.noise = entries, cores, noise
        self.backend, self.xp = entries.backend, entries.backend.xp
        self.strength = _STRENGTH * shrinkage
        self.eps = float(self.xp.finfo(cores[0].dtype).eps)
        self.priors = [self._flat_prior(core) for core in cores]
        self.previous, self.streak, self.errors = cores, 0, list[float]()

    @property
    def error(self) -> float:
        """That of the last sweep, or inf if there is none to go by."""
        return self.errors[-1] if self.errors and self.errors[-1] >= 0 else np.inf

    def advance(self, sweeps: int) -> tuple[np.ndarray, np.ndarray]:
        """One sweep, from a point beyond the last for as long as the error falls."""
        momentum = min(self.streak / (self.streak + 3), _MOST_MOMENTUM)
        cores = [a + momentum * (a - b) for a, b in zip(self.cores, self.previous, strict=True)]
        absorbed: Any = 0
        for mode, (matrices, sides) in enumerate(self.entries.equations(cores)):
            cores[mode], freedom = self._updated(mode, cores[mode], matrices, sides)
            absorbed = absorbed + freedom
        squares, count = self.entries.squared_residual(), self.entries.count
        self.noise = squares / max(count - float(absorbed), count / 4)
        self.previous, self.cores, error = self.cores, cores, (squares / count) ** 0.5
        self.streak = self.streak + 1 if not self.errors or error < self.errors[-1] else 0
        self.errors = [*self.errors[-_WINDOW:], error]
        change = np.abs(np.diff(self.errors)).max() if self.errors[_WINDOW:] else np.inf
        return np.array([[error]]), np.array([max(change - 64 * self.eps, 0) / (error or 1)])

    def move_to(self, entries: ListedEntries) -> None:
        """Go on with other entries of the same tensor."""
        self.entries, self.streak, self.errors = entries, 0, []

    def state(self) -> State:
        """The cores."""
        return list(self.cores)

    def keep(self, items: Array) -> None:
        """There is only one item."""

    def _updated(
        self, mode: int, core: Array, matrices: Array, sides: Array
    ) -> tuple[Array, Array]:
        """The new core, and the number of parameters that it has in effect."""
        xp, (rank, size, other), noise = self.xp, core.shape, self.strength * self.noise
        rows, columns = self.priors[mode]
        ridge = xp.reshape(rows[:, None, :, None] * columns[None, :, None, :], (rank * other, -1))
        system = matrices + noise * ridge
        inverses = self._inverse(system)
        old = xp.reshape(xp.permute_dims(core, (1, 0, 2)), (size, -1, 1))
        new = old + inverses @ (sides - system @ old)  # so the damping of the inverse adds no bias
        if noise:
            flat = new[..., 0]
            moments = (flat.mT @ conj(xp, flat) + noise * xp.sum(inverses, axis=0)) / size
            moments = xp.reshape(moments, (rank, other, rank, other))
            rows = self._inverse(xp.tensordot(moments, columns, axes=((1, 3), (1, 0))) / other)
            columns = self._inverse(xp.tensordot(moments, rows, axes=((0, 2), (1, 0))) / rank)
            self.priors[mode] = rows, columns
        freedom = real(xp, xp.sum(inverses * matrices.mT))
        return xp.permute_dims(xp.reshape(new, (size, rank, other)), (1, 0, 2)), freedom

    def _inverse(self, matrices: Array) -> Array:
        """That of positive semidefinite matrices, damped at the level of their rounding."""
        xp, diagonal = self.xp, self.xp.abs(self.xp.linalg.diagonal(matrices))
        mean = xp.mean(diagonal)
        damping = 256 * self.eps * diagonal + xp.where(mean == 0, 1, self.eps * mean)
        return self.backend.inverse(matrices + self._eye(matrices, -1) * damping[..., None])

    def _flat_prior(self, core: Array) -> tuple[Array, Array]:
        variance = float(self.xp.mean(self.xp.abs(core) ** 2)) or 1.0
        return self._eye(core, 0) / variance, self._eye(core, 2)

    def _eye(self, like: Array, axis: int) -> Array:
        return self.xp.eye(like.shape[axis], dtype=like.dtype, device=like.device)
