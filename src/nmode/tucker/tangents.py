"""How the subspaces of a best Tucker fit answer a push: the Hessian of -|core|^2 / 2.

A tangent Z_n of factor U_n is orthogonal to it. With Y_n the unfolding of x projected on the other
factors, G_n that of the core and Λ_n = G_n G_n^H, the Hessian maps the tangents to the parts of
Z_n Λ_n - d(Y_n) G_n^H - Y_n d(G_n)^H that are orthogonal to U_n.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from nmode.algebra.arrays import adjoint, conj, real_dot
from nmode.algebra.implicit import inverse_where, resolution, significant, solve_hessian
from nmode.algebra.subspace import exact_spectrum
from nmode.operands.base import Operand
from nmode.operands.dense import DenseOperand
from nmode.tucker.modes import Matrices, Modes
from nmode_backends import Array


class _Subspace:
    """The span of `factor`, as the leading singular subspace of an unfolding of `y`."""

    def __init__(self, y: Operand, mode: int, factor: Array, core_rows: Array) -> None:
        xp, rank = y.xp, factor.shape[-1]
        self.factor, self.factor_adjoint, self.xp = factor, adjoint(xp, factor), xp
        self.kept = real_dot(xp, core_rows, core_rows)[..., None, :]
        tie = resolution(xp, y.dtype)

        squares, vectors = exact_spectrum(y, mode, rank)
        self.vectors = vectors(squares.shape[-1])
        # Tangents have no part along the kept vectors, so those may take the first discarded value.
        discarded = np.minimum(squares, squares[..., rank:].max(-1, initial=0, keepdims=True))
        gaps = self.kept - y.backend.from_numpy(discarded[..., None], y.device, self.kept.dtype)
        alive = significant(xp, self.kept)
        self.inverse_kept = inverse_where(xp, alive, self.kept)
        self.excess = inverse_where(xp, alive & (gaps > tie * self.kept), gaps) - self.inverse_kept

    def outside(self, matrix: Array) -> Array:
        """The part of `matrix` that is orthogonal to the span."""
        return matrix - self.factor @ (self.factor_adjoint @ matrix)

    def solve(self, matrix: Array) -> Array:
        """Solve Z Λ - Y Y^H Z = matrix outside the span. Beyond `vectors`, Y is zero."""
        matrix = self.outside(matrix)
        along = self.excess * (adjoint(self.xp, self.vectors) @ matrix)
        return self.outside(matrix * self.inverse_kept + self.vectors @ along)


class Hessian:
    """The Hessian at `factors`, none of which is square.

    Attributes:
        core: x projected on all of them.
        unfoldings: The matrices Y_n.
    """

    def __init__(self, x: Operand, factors: Matrices) -> None:
        self.x, self.factors, self.modes = x, factors, Modes(x)
        self._projections: dict[frozenset[int], Array] = {}
        self.core, modes = self._all_but(), self.modes
        self.unfoldings = {n: modes.unfold(self._all_but(n), n) for n in factors}
        self._spaces = {
            n: _Subspace(
                DenseOperand.part_of(x, self._all_but(n)), n, u, modes.unfold(self.core, n)
            )
            for n, u in factors.items()
        }
        self._pairs = {
            (n, m): modes.between(self._all_but(n, m), n, m)
            + modes.between(conj(x.xp, self.core), n, m)
            for n, m in itertools.combinations(factors, 2)
        }
        self._projections.clear()

    def _all_but(self, *spared: int) -> Array:
        """x projected on the other factors. Only pairs of modes take a pass over the data."""
        key = frozenset(spared)
        if key not in self._projections:
            used = {n: u for n, u in self.factors.items() if n not in key}
            if len(key) == 2 or not used:
                self._projections[key] = self.x.project(self.modes.listed(used))
            else:
                n = min(used)
                self._projections[key] = self.modes.project(self._all_but(*key, n), {n: used[n]})
        return self._projections[key]

    def pulled_by(self, core: Array) -> list[Array]:
        """For each factor, the gradient of the inner product of `core` with the fit's core."""
        xp, unfold = self.x.xp, self.modes.unfold
        return [y @ adjoint(xp, unfold(core, n)) for n, y in self.unfoldings.items()]

    def core_change(self, tangents: Matrices) -> Array:
        """The change of the core when the factors move."""
        first, *others = (
            self.modes.fold(adjoint(self.x.xp, tangent) @ self.unfoldings[n], n, self.core)
            for n, tangent in tangents.items()
        )
        return sum(others, first)

    def model_change(self, shift: Array, tangents: Matrices) -> Array:
        """The change of the model when the factors move, and the core follows and adds `shift`."""
        xp, modes, factors = self.x.xp, self.modes, self.factors
        change, core = shift + self.core_change(tangents), self.core
        # By the product rule, with the largest product last.
        order = sorted(factors, key=lambda n: factors[n].shape[-2] / factors[n].shape[-1])
        for n in order:
            both = xp.concat([change, core], axis=modes.first + n)
            change = modes.expand(both, {n: xp.concat([factors[n], tangents[n]], axis=-1)})
            core = None if n == order[-1] else modes.expand(core, {n: factors[n]})
        return change

    def solve(self, right_side: Sequence[Array]) -> dict[int, Array]:
        """The tangents that the Hessian maps to `right_side`. One mode takes no iteration."""
        if len(self.factors) == 1:
            tangents = self.each_alone(right_side)
        else:
            outside, slope = self.outside(right_side), self.pulled_by(self.core)
            tangents = solve_hessian(self.x.backend, self.times, self.each_alone, outside, slope)
        return dict(zip(self.factors, tangents, strict=True))

    def outside(self, matrices: Sequence[Array]) -> list[Array]:
        """The parts that are orthogonal to the factors."""
        return [s.outside(m) for s, m in zip(self._spaces.values(), matrices, strict=True)]

    def each_alone(self, matrices: Sequence[Array]) -> list[Array]:
        """`solve`, as if no tangent had an effect on another."""
        return [s.solve(matrix) for s, matrix in zip(self._spaces.values(), matrices, strict=True)]

    def times(self, matrices: Sequence[Array]) -> list[Array]:
        """The parts inside the spans are left in, since `each_alone` drops them."""
        xp, batch, tangents = (
            self.x.xp,
            self.x.batch,
            dict(zip(self.factors, matrices, strict=True)),
        )
        pulls = zip(tangents.items(), self.pulled_by(self.core_change(tangents)), strict=True)
        products = {n: tangent * self._spaces[n].kept - pull for (n, tangent), pull in pulls}
        for (n, m), (wide, tall, wide_core, tall_core) in self._pairs.items():
            d_wide = xp.reshape(tall @ conj(xp, tangents[m]), (*wide.shape[:-1], -1))
            d_tall = xp.reshape(adjoint(xp, tangents[n]) @ wide, (*batch, -1, tall.shape[-1]))
            products[n] = products[n] - d_wide @ wide_core.mT
            products[m] = products[m] - d_tall.mT @ tall_core
        return list(products.values())
