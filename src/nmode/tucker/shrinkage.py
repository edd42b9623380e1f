"""The penalty that keeps a Tucker fit of data with holes from making up values in them.

With S the squared error and Λ_n = G_n G_n^H the Gram matrix of the core's unfolding, a fit
minimizes

    log S + Σ_n c_n log det(Λ_n + δ_n S I).

The log det stands for the rank (Fazel, Hindi and Boyd, 2003). It shrinks a component that is
weak beside the residual, hardly touches a strong one, and has no effect at S = 0. Each c_n is a
component's unknowns over the number of independent observations, times the share of holes, so
complete data gets plain least squares.

The objective is concave in S and Λ_n, so it falls whenever its tangent does. That tangent is
S + Σ_n <G, G ×_n W_n>, a ridge whose weights W_n are diagonal for an all-orthogonal core.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nmode.algebra.arrays import along, real_dot
from nmode.operands.base import Operand, Residual, slice_shares
from nmode.tucker.modes import Modes, principal_axes
from nmode.tucker.plan import HEAVY_TAILS, KNEE, Ranks, core_shape
from nmode.tucker.point import Point


def observed_shares(operand: Operand) -> np.ndarray:
    """The observed share of each item, on the host."""
    if not operand.batch:
        return np.asarray(1 - operand.missing / math.prod(operand.shape))
    return np.asarray(slice_shares(operand, [0]).mean(axis=-1))


def design_effects(operand: Operand, fit: Point, residual: Residual | None = None) -> np.ndarray:
    """For each factor, how many observed entries are worth one independent one, as (*batch, N).

    Entries that go missing together and err together count as fewer (Kish, 1965). To a factor,
    a fiber of another mode errs together as far as its residual follows that mode's strongest
    component. What the core could fit is no such error.

    The effects are powers of two, so that a small change of the data leaves them.
    """
    xp, to_numpy, ndim = operand.xp, operand.backend.to_numpy, len(fit.bases)
    correlations, excess = operand.hole_correlations, np.zeros((*operand.batch, ndim))
    if not correlations.any():
        return excess + 1
    residual = residual or operand.misfit(fit.model())
    unfitted, axes = residual.project(fit.bases), principal_axes(operand, fit.core, fit.modes)[0]
    for mode in fit.modes:
        if correlations[..., mode].any():
            first = axes[mode][..., :1]
            inside = Modes(operand).project(unfitted, {mode: first})
            along = residual.energy_along(mode, fit.bases[mode] @ first)
            along = to_numpy(along - real_dot(xp, inside, inside, ndim))
            white = np.maximum(to_numpy(residual.energy), operand.eps**2) / operand.shape[mode]
            excess[..., mode] = np.maximum(along / white - 1, 0)
    # Even a few missing fibers can hide a component, so this part fades only as the holes' root.
    holes = np.maximum(1 - observed_shares(operand), operand.eps)[..., None]
    excess *= HEAVY_TAILS * correlations / np.sqrt(holes)
    return np.asarray(np.exp2(np.round(np.log2(1 + excess.sum(axis=-1, keepdims=True) - excess))))


def unknowns(shape: Sequence[int], ranks: Ranks, mode: int) -> float:
    """Those of one component of a mode, for each entry: a column and a slice of the core."""
    sizes = core_shape(ranks, shape)
    return (shape[mode] + math.prod(sizes) / sizes[mode]) / math.prod(shape)


def share_of_unknowns(operand: Operand, ranks: Ranks) -> float:
    """The model's degrees of freedom for each entry of the tensor."""
    sizes = core_shape(ranks, operand.shape)
    factors = sum(r * (size - r) for r, size in zip(sizes, operand.shape, strict=True))
    return (math.prod(sizes) + factors) / math.prod(operand.shape)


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
    def of(cls, operand: Operand, ranks: Ranks, strengths: np.ndarray) -> "Shrinkage":
        """The penalty at these ranks: that for white noise, times `strengths` (*batch, N)."""
        share = np.clip(observed_shares(operand), 1 / math.prod(operand.shape), 1)
        # The residual understates the noise by the observations that the model absorbs.
        spare = np.maximum(share - share_of_unknowns(operand, ranks), share / 2)
        coefficients = {
            n: strengths[..., n] * (1 - share) / spare * unknowns(operand.shape, ranks, n)
            for n, rank in enumerate(ranks)
            if rank
        }
        return cls(share, coefficients, rounding_floor(operand))

    def knee(self, mode: int) -> np.ndarray:
        """δ_n. Components with less energy than δ_n S are shrunk most, and all alike."""
        return np.asarray(KNEE * self.coefficients[mode] / self.share)

    def objective(
        self, energies: Mapping[int, np.ndarray], squared_error: np.ndarray
    ) -> np.ndarray:
        """What a fit minimizes, from the eigenvalues of Λ_n."""
        inverses, _ = self.inverses(energies, squared_error)
        logs = (c * np.log(inverses[n]).sum(axis=-1) for n, c in self.coefficients.items())
        return np.asarray(np.log(squared_error + self.floor**2) - sum(logs))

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


def rounding_floor(operand: Operand) -> float:
    """The `floor` of a `Shrinkage`."""
    return 64 * float(operand.xp.finfo(operand.backend.widest_float(operand.device)).eps)


def entry_weights(operand: Operand, weights: Mapping[int, np.ndarray]) -> np.ndarray:
    """The ridge of each entry of the core: the sum of those of its slices."""
    ndim = len(operand.shape)
    parts = (along(np, weight, mode, ndim) for mode, weight in weights.items())
    return sum(parts, np.zeros((*operand.batch, *[1] * ndim)))
