"""Penalties. They depend on a component and not on how its norm is spread over the factors."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from nmode import checks
from nmode.constraints import sequences
from nmode.constraints.base import Constraint
from nmode_backends import Array, backend_of


@dataclass(frozen=True)
class _Penalty(Constraint):
    strength: float

    rescaling, by_column, keeps_order, _stage = "any", True, False, 1

    def __post_init__(self) -> None:
        vars(self)["strength"] = checks.non_negative(self.strength, "strength")


class Sparse(_Penalty):
    """Adds 2 · strength · ‖x‖ · Σ_r w_r ‖a_r‖₁ / √I to the squared error: an L1 penalty.

    Here a_r is a unit column of I entries, and w_r its component's norm. An entry becomes zero if
    what it explains of its slice is below `strength` times the norm of a typical slice.

    Example:
        >>> import numpy as np, nmode
        >>> x = nmode.outer([[5.0, 0.1, 4.0], [1, 2], [1, 1]])
        >>> nmode.cp_als(x, 1, constraints={0: nmode.constraints.Sparse(0.1)}).factors[0].T > 0
        array([[ True, False,  True]])
    """

    degree = 1

    def prox(self, factor: Array, curvature: Array) -> Array:
        xp, threshold = backend_of(factor).xp, self._slope(factor) / curvature
        return xp.where(xp.abs(factor) > threshold, factor - xp.sign(factor) * threshold, 0.0)

    def penalty(self, factor: Array) -> Array:
        xp = backend_of(factor).xp
        return 2 * self._slope(factor) * xp.sum(xp.abs(factor), axis=-2)

    def _half_gradient(self, factor: Array) -> Array:
        return self._slope(factor) * backend_of(factor).xp.sign(factor)

    def _slope(self, factor: Array) -> float:
        return self.strength / math.sqrt(factor.shape[-2])

    def _nonnegative(self) -> Constraint:
        return _Lowered(self.strength)


class _Lowered(Sparse):
    def prox(self, factor: Array, curvature: Array) -> Array:
        return factor - self._slope(factor) / curvature


class Smooth(_Penalty):
    """Adds strength · Σ_r w_r² ‖a_r[:-2] − 2 a_r[1:-1] + a_r[2:]‖² to the squared error.

    Here a_r is a unit column, and w_r its component's norm. Wiggles with a period of about
    6 · strength^(1/4) entries are halved, and faster ones vanish (Whittaker's smoother).

    Example:
        >>> import numpy as np, nmode
        >>> nmode.constraints.Smooth(1e9).prox(np.array([[0.0], [3], [0]]), 1).round(3).T
        array([[1., 1., 1.]])
    """

    degree = 2

    def prox(self, factor: Array, curvature: Array) -> Array:
        if not self.strength:
            return factor
        return sequences.each_column(sequences.smoothed, factor, curvature / self.strength)

    def penalty(self, factor: Array) -> Array:
        xp = backend_of(factor).xp
        return self.strength * xp.sum(_second_differences(factor) ** 2, axis=-2)

    def _half_gradient(self, factor: Array) -> Array:
        xp, bends = backend_of(factor).xp, _second_differences(factor)
        if not bends.shape[-2]:
            return factor * 0
        zeros = xp.zeros_like(factor[..., :2, :])
        return self.strength * _second_differences(xp.concat([zeros, bends, zeros], axis=-2))


@lru_cache(maxsize=4)
def wiggles(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Orthonormal columns in which `Smooth(1)` is a ridge, and that ridge for each."""
    bends = _second_differences(np.eye(size))
    ridges, basis = np.linalg.eigh(bends.T @ bends)
    return np.where(np.arange(size) < 2, 0.0, ridges), basis  # a straight line is free


def _second_differences(factor: Array) -> Array:
    inner = max(factor.shape[-2] - 2, 0)
    if not inner:
        return factor[..., :0, :]
    return factor[..., :inner, :] - 2 * factor[..., 1 : inner + 1, :] + factor[..., 2:, :]
