"""Direct fitting, as in Kiers, ten Berge and Bro (1999).

Slice i is P_i H diag(a_i) Cᵀ, where P_i has orthonormal columns. The best P_i is the polar factor
of X_i C diag(a_i) Hᵀ, and given those the rest is a CP problem on the small slices P_iᵀ X_i.

The operand is the stack of all slices, a matrix. Factors are rank-first: [A, H, C, P].
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from nmode.algebra.arrays import real_dot
from nmode.cp.problem import Problem
from nmode.fitting.blocks import Equations
from nmode.fitting.driver import read
from nmode.shifted.layout import Layout
from nmode_backends import Array


@dataclass(frozen=True)
class SliceProblem(Problem):
    """What does not depend on how the profiles B_i are held."""

    layout: Layout = field(kw_only=True)

    def profiles(self, factors: Sequence[Array]) -> Array:
        """All B_i, stacked."""
        return factors[1]

    @cached_property
    def matrix(self) -> Problem:
        """The stack as a product of two factors: the rows' scores, and C."""
        return Problem(self.operand, (0, 1), bases=self.bases)

    def scores(self, factors: Sequence[Array]) -> Array:
        """All B_i diag(a_i), stacked."""
        return self.layout.scaled(factors[0], self.profiles(factors))

    def of_scores(self, columns: Array) -> Equations:
        """The equations of the scores, if they were free."""
        xp, shape = self.operand.xp, (*columns.shape[:-1], self.layout.size)
        unread = xp.broadcast_to(columns[..., :1], shape)
        return next(self.matrix.equations([unread, columns], [0]))

    def of_columns(self, factors: Sequence[Array]) -> Equations:
        """The equations of C."""
        return next(self.matrix.equations([self.scores(factors), factors[2]], [1]))

    def of_amounts(self, free: Equations, profiles: Array) -> Equations:
        """The equations of A, one for each slice, from those of the scores."""
        xp, layout = self.operand.xp, self.layout
        if free.by_row:
            pairs = free.gram * (profiles.mT[..., :, None] * profiles.mT[..., None, :])
            sums = layout.sums(xp.reshape(pairs, (*pairs.shape[:-2], -1)).mT).mT
            gram = xp.reshape(sums, (*sums.shape[:-1], *pairs.shape[-2:]))
        else:
            gram = free.gram[..., None, :, :] * layout.cross(profiles, profiles)
        return Equations(gram, layout.sums(free.mttkrp * profiles))

    @property
    def guessed(self) -> Sequence[int]:
        return self.free

    def squared_residual(self, factors: Sequence[Array]) -> Array:
        return self.matrix.squared_residual([self.scores(factors), factors[2]])

    def error(self, factors: Sequence[Array]) -> float:
        """The relative error of one model, from norms if they give it ten digits."""
        squares = self.matrix.squared_error(self.of_scores(factors[2]), self.scores(factors))
        weights = self.squared_weights(factors) / self.layout.count
        squares, cancelled = read([squares, weights])[:, 0]
        if squares * 1e-10 < self.operand.eps * (1 + cancelled):
            squares = read([self.squared_residual(factors)])[0, 0]
        return math.sqrt(squares)

    def squared_weights(self, factors: Sequence[Array]) -> Array:
        xp, (a, b, c) = self.operand.xp, self._lengths(factors)
        return xp.sum((a * b * c) ** 2, axis=-1, dtype=self.operand.energy.dtype)

    def _lengths(self, factors: Sequence[Array]) -> list[Array]:
        return super()._lengths(factors[:3])


@dataclass(frozen=True)
class DirectProblem(SliceProblem):
    """PARAFAC2 with no constraint on the profiles."""

    def profiles(self, factors: Sequence[Array]) -> Array:
        return factors[1] @ factors[3]

    @property
    def guessed(self) -> Sequence[int]:
        return [*self.free, 3] if self.operand.missing else self.free

    def equations(self, factors: list[Array], modes: Sequence[int]) -> Iterator[Equations]:
        """Replace P in `factors` by the best one, and then yield the equations of the modes."""
        xp, layout = self.operand.xp, self.layout
        free = self.of_scores(factors[2])
        factors[3] = self.procrustes(factors, self.filled(free, factors))
        # Of complete data, the other two modes need only these: each Cᵀ X_iᵀ P_i.
        small = None if free.by_row else layout.cross(free.mttkrp, factors[3])
        for mode in modes:
            a, h, c = factors[:3]
            if mode == 2:
                yield self.of_columns(factors)
                free, small = None, None  # type: ignore[assignment]
            elif mode == 1:
                slices = (
                    layout.cross(self.filled(free, factors), factors[3]) if small is None else small
                )
                yield Equations((a @ a.mT) * (c @ c.mT), xp.sum(slices * a.mT[..., None], axis=-3))
            elif small is None:
                yield self.of_amounts(free or self.of_scores(c), self.profiles(factors))
            else:
                yield Equations((h @ h.mT) * free.gram, real_dot(xp, small, h[..., None, :, :]).mT)

    def procrustes(self, factors: Sequence[Array], products: Array) -> Array:
        """The best P, from the slices' `products` with C."""
        return self.layout.polar(factors[1].mT @ self.layout.scaled(factors[0], products))

    def filled(self, free: Equations, factors: Sequence[Array]) -> Array:
        """The products with C of slices whose holes hold the model, which majorizes the error."""
        if not free.by_row:
            return free.mttkrp
        scores = self.scores(factors)
        return free.residual(scores) + (factors[2] @ factors[2].mT) @ scores
