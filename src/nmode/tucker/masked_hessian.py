"""The gradient of a Tucker fit of data with holes, by the implicit function theorem.

Let R be the residual with zeros in its holes, R_n its unfolding projected on the other factors,
and W G the core times the ridge of `shrinkage`. The fit solves

    W G = R projected on all factors,    R_n G_n^H = 0 outside the span of U_n.

The Hessian is the derivative of those equations, for a shift of the core and a tangent Z_n of
each factor, orthogonal to it.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from nmode.algebra.arrays import adjoint, inverse_order, permute_modes, real, real_dot
from nmode.algebra.implicit import inverse_where, significant, solve_hessian
from nmode.operands.masked import MaskedOperand
from nmode.tucker.modes import Matrices, Modes
from nmode.tucker.point import Point, slice_energies
from nmode.tucker.shrinkage import Shrinkage, entry_weights
from nmode_backends import Array


class _Ridge:
    """W G for an all-orthogonal core G, and its derivative in G and in the squared error S."""

    def __init__(
        self, x: MaskedOperand, fit: Point, squared_error: Array, strengths: np.ndarray
    ) -> None:
        self.x, self.core, self.modes = x, fit.core, Modes(x)
        self.shrinkage = Shrinkage.of(x, fit.ranks, strengths)
        self.squared_error = np.asarray(x.backend.to_numpy(squared_error), np.float64)
        energies = {
            n: slice_energies(x.backend, fit.core, n, len(x.batch)).reshape(*x.batch, -1)
            for n in fit.modes
        }
        inverses, slope = self.shrinkage.inverses(energies, self.squared_error)
        self.weights = self._moved(
            entry_weights(x, self.shrinkage.weights(energies, self.squared_error))
        )
        # With K = (Λ + δ S)^-1 and κ the slope, W = c S K / κ and κ = 1 + Σ c δ S tr K. So all
        # follows from d(S K) = (Λ dS - S dΛ) K K, taken entry by entry and times c / κ.
        self._rates = {}
        for n, k in inverses.items():
            kk = (self.shrinkage.coefficients[n] / slope)[..., None, None] * (
                k[..., :, None] * k[..., None, :]
            )
            by_error = kk * np.eye(k.shape[-1]) * (energies[n][..., None] + self.shrinkage.floor)
            by_gram = -kk * self.squared_error[..., None, None]
            self._rates[n] = [self._moved(a) for a in (by_error, by_gram, self.shrinkage.knee(n))]

    def _moved(self, values: np.ndarray) -> Array:
        return self.x.backend.from_numpy(values, self.x.device, self.x.dtype)

    def change(self, shift: Array, error_change: Array) -> Array:
        xp, modes = self.x.xp, self.modes
        total, error_change = self.weights * shift, xp.astype(error_change, self.x.dtype)
        for n, (by_error, by_gram, knee) in self._rates.items():
            half = modes.contract(shift, self.core, n)
            matrix = by_error * error_change[..., None, None] + by_gram * (half + adjoint(xp, half))
            slope_change = (knee * xp.linalg.trace(matrix))[(..., *[None] * modes.ndim)]
            total = total + modes.expand(self.core, {n: matrix})
            total = total - slope_change * self.weights * self.core
        return total


class MaskedHessian:
    """The Hessian at `fit`, whose core is all-orthogonal. Its vectors are lists of matrices."""

    def __init__(self, x: MaskedOperand, fit: Point, strengths: np.ndarray) -> None:
        xp, self.x, self.core, self.modes = x.xp, x, fit.core, Modes(x)
        self.factors = {n: u for n, u in enumerate(fit.bases) if u is not None}
        # A square factor only rotates, which a shift of the core does as well.
        self.free = [n for n, u in self.factors.items() if u.shape[-1] < u.shape[-2]]
        self.mask = permute_modes(xp, x.observed, inverse_order(x.order))
        residual = x.residual(fit.model())
        self.residual = residual.project([None] * len(x.shape))
        self.ridge = _Ridge(x, fit, residual.energy, strengths)
        self.singles = {n: self._projected(self.residual, n) for n in self.free}
        self.pairs = {
            frozenset(pair): self._projected(self.residual, *pair)
            for pair in itertools.combinations(self.free, 2)
        }
        self.pulls = {n: self.modes.contract(y, self.core, n) for n, y in self.singles.items()}
        # What the Hessian's diagonal would be, if the holes were spread evenly.
        share = self.ridge.shrinkage.share[(..., *[None] * len(x.shape))].copy()
        self.diagonal = self.ridge.weights + x.backend.from_numpy(share, x.device, x.dtype)
        self.scales = {}
        for n in self.free:
            gram = self.modes.contract(self.diagonal * self.core, self.core, n)
            energies = real(xp, xp.linalg.diagonal(gram))[..., None, :]
            self.scales[n] = inverse_where(xp, significant(xp, energies), energies)

    def pullback(self, core_bar: Array, bars: Matrices) -> Array:
        """The gradient with respect to x, from those for the core and the factors."""
        x, modes, bars = self.x, self.modes, dict(bars)
        # A slice with nothing observed stays zero, however a loss pulls at it.
        for n, hidden in enumerate(x.unobserved_slices()):
            seen = x.backend.from_numpy(~hidden[..., None], x.device, x.dtype)
            if n in bars:
                bars[n] = bars[n] * seen
            else:
                core_bar = modes.fold(modes.unfold(core_bar, n) * seen, n, self.core)
        slope = self._projected(self.residual) - self.ridge.weights * self.core
        right_side, slopes = self._joined(core_bar, bars), self._joined(slope, self.pulls)
        solution = solve_hessian(x.backend, self._times, self._roughly_solved, right_side, slopes)
        shift, tangents = self._split(solution)
        # x also acts on the ridge, through the squared error.
        by_error = self.ridge.change(0 * shift, x.xp.ones_like(x.energy))
        weight = real_dot(x.xp, shift, by_error, modes.ndim)[(..., *[None] * modes.ndim)]
        return self.mask * self._model_change(shift, tangents) - 2 * weight * self.residual

    def _times(self, parts: Sequence[Array]) -> list[Array]:
        xp, modes, (shift, tangents) = self.x.xp, self.modes, self._split(parts)
        change = self.mask * self._model_change(shift, tangents)
        error_change = -2 * real_dot(xp, self.residual, change, modes.ndim)
        core_part = self._projected(change) + self.ridge.change(shift, error_change)
        factor_parts = {}
        for n, tangent in tangents.items():
            core_part = core_part - modes.project(self.singles[n], {n: tangent})
            y = self._projected(change, n)
            for m in tangents.keys() - {n}:
                y = y - modes.project(self.pairs[frozenset((n, m))], {m: tangents[m]})
            factor_parts[n] = (
                modes.contract(y, self.core, n)
                - modes.contract(self.singles[n], shift, n)
                + tangent @ (adjoint(xp, self.factors[n]) @ self.pulls[n])
            )
        return self._joined(core_part, factor_parts)

    def _roughly_solved(self, parts: Sequence[Array]) -> list[Array]:
        shift, tangents = self._split(parts)
        scaled = {n: tangent * self.scales[n] for n, tangent in tangents.items()}
        return self._joined(shift / self.diagonal, scaled)

    def _model_change(self, shift: Array, tangents: Matrices) -> Array:
        terms = (self.modes.expand(self.core, self.factors | {n: z}) for n, z in tangents.items())
        return sum(terms, self.modes.expand(shift, self.factors))

    def _projected(self, tensor: Array, *spared: int) -> Array:
        bases = {n: u for n, u in self.factors.items() if n not in spared}
        return self.modes.project(tensor, bases)

    def _joined(self, shift: Array, matrices: Matrices) -> list[Array]:
        """A vector, of which the parts within the factors' spans are dropped."""
        pairs = [(self.factors[n], matrices[n]) for n in self.free]
        outside = [z - u @ (adjoint(self.x.xp, u) @ z) for u, z in pairs]
        return [self.modes.unfold(shift, 0), *outside]

    def _split(self, parts: Sequence[Array]) -> tuple[Array, Matrices]:
        return self.modes.fold(parts[0], 0, self.core), dict(zip(self.free, parts[1:], strict=True))
