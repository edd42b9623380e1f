"""The penalty that keeps a Tucker fit of data with holes from making up values in them.

With S the squared error and Λ_n = G_n G_n^H the Gram matrix of the core's unfolding, a fit
minimizes

    log S + Σ_n c_n log det(Λ_n + δ_n S I).

The log det stands for the rank (Fazel, Hindi and Boyd, 2003). It shrinks a component that is
weak beside the residual, hardly touches a strong one, and has no effect at S = 0. Each c_n is
proportional to the share of holes, so complete data gets plain least squares.

The objective is concave in S and Λ_n, so it falls whenever its tangent does. That tangent is
S + Σ_n <G, G ×_n W_n>, a ridge whose weights W_n are diagonal for an all-orthogonal core.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nmode.operands.base import Operand, slice_shares
from nmode.tucker.plan import KNEE, MISFIT, Ranks, core_shape


def observed_shares(operand: Operand) -> np.ndarray:
    """The observed share of each item, on the host."""
    if not operand.batch:
        return np.asarray(1 - operand.missing / math.prod(operand.shape))
    return np.asarray(slice_shares(operand, [0]).mean(axis=-1))


class Shrinkage(NamedTuple):
    """The constants of the penalty, as host arrays with one value for each item.

    Attributes:
        share: The observed share of the entries.
        coefficients: c_n, for each mode that has a factor.
        floor: The energy below which a Gram matrix shows only rounding.
    """

    share: np.ndarray
    coefficients: dict[int, np.ndarray]
    floor: float

    @classmethod
    def of(cls, operand: Operand, ranks: Ranks, strength: float) -> "Shrinkage":
        """The penalty at these ranks, times `strength`."""
        return cls.at(operand, operand.shape, ranks, observed_shares(operand), strength)

    @classmethod
    def at(
        cls,
        operand: Operand,
        shape: Sequence[int],
        ranks: Ranks,
        share: np.ndarray,
        strength: float = 1.0,
    ) -> "Shrinkage":
        """The penalty for tensors of `shape`, like `operand` but for their observed `share`."""
        cells = math.prod(shape)
        share = np.clip(share, 1 / cells, 1)
        core, coefficients = math.prod(core_shape(ranks, shape)), {}
        for n, rank in enumerate(ranks):
            if rank:
                # White noise calls for a component's unknowns over the number of observations.
                white = (shape[n] + core / rank) / (share * cells)
                coefficients[n] = strength * (1 - share) * (MISFIT / rank + white)
        widest = operand.backend.widest_float(operand.device)
        return cls(share, coefficients, 64 * float(operand.xp.finfo(widest).eps))

    def knee(self, mode: int) -> np.ndarray:
        """δ_n. Components with less energy than δ_n S are shrunk most, and all alike."""
        return np.asarray(KNEE * self.coefficients[mode] / self.share)

    def inverses(
        self, energies: Mapping[int, np.ndarray], squared_error: np.ndarray
    ) -> tuple[dict[int, np.ndarray], np.ndarray]:
        """The diagonals of (Λ_n + δ_n S I)^-1, and the objective's slope in log S."""
        inverses, slope = {}, np.ones_like(squared_error)
        for n, c in self.coefficients.items():
            knee = self.knee(n) * squared_error
            inverses[n] = 1 / (np.maximum(energies[n], 0) + knee[..., None] + self.floor)
            slope = slope + c * knee * inverses[n].sum(axis=-1)
        return inverses, slope

    def weights(
        self, energies: Mapping[int, np.ndarray], squared_error: np.ndarray
    ) -> dict[int, np.ndarray]:
        """The diagonals of W_n, (*batch, R_n), from those of Λ_n."""
        inverses, slope = self.inverses(energies, squared_error)
        return {
            n: (c * squared_error / slope)[..., None] * inverses[n]
            for n, c in self.coefficients.items()
        }

    def take(self, rows: np.ndarray) -> "Shrinkage":
        """The penalty for some items of a batch."""
        coefficients = {n: c[rows] for n, c in self.coefficients.items()}
        return Shrinkage(self.share[rows], coefficients, self.floor)


def entry_weights(operand: Operand, weights: Mapping[int, np.ndarray]) -> np.ndarray:
    """The ridge of each entry of the core: the sum of those of its slices."""
    ndim = len(operand.shape)
    total = np.zeros((*operand.batch, *[1] * ndim))
    for mode, weight in weights.items():
        total = total + weight.reshape(*operand.batch, *[1] * mode, -1, *[1] * (ndim - mode - 1))
    return total
