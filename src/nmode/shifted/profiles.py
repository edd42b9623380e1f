"""Constraints on the profiles, by AO-ADMM (Roald et al., arXiv 2110.01278).

The profiles B meet their constraints, a copy Z = P H has one cross product in all slices, and
multipliers U draw the two together. Between two steps of U, accelerated sweeps lower

    the squared error + Σ ρ_ir ‖b_ir + u_ir − z_ir‖²   over slices i and components r.

Factors are rank-first: [A, B, C, H, Z, U, ρ].
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from nmode.algebra.arrays import nonzero_or_one, real_dot
from nmode.constraints.base import Constraint
from nmode.cp.accelerated import AcceleratedALS
from nmode.cp.als import Start
from nmode.cp.arrangement import arranged
from nmode.cp.ridge import beside
from nmode.cp.starts import unit_rows
from nmode.fitting.blocks import Equations
from nmode.fitting.driver import read
from nmode.shifted.direct import SliceProblem
from nmode.shifted.signs import sign
from nmode_backends import Array

_H, _Z, _U, _RHO = 3, 4, 5, 6
# ρ starts at the data's own curvature. It grows once the error rests while B and Z are still apart.
_GROWTH, _RESTING, _CLOSING = 1.5, 1e-5, 0.7
# The distance of B from Z, over the norm of B, at which a fit may end.
_GAP = 1e-5


@dataclass(frozen=True)
class ProfileProblem(SliceProblem):
    """PARAFAC2 with `constraints[1]` on each slice's profiles. A penalty is the slices' mean."""

    def objective(self, squared_error: Array, factors: Sequence[Array]) -> Array:
        apart = self.layout.sums((factors[1] + factors[_U] - factors[_Z]) ** 2)
        pull = real_dot(self.operand.xp, factors[_RHO], apart, axes=2)
        return super().objective(squared_error, factors) + pull

    def equations(self, factors: list[Array], modes: Sequence[int]) -> Iterator[Equations]:
        """Yield the equations of A and C, and for B the scores', which `ADMM` completes."""
        free = None
        for mode in modes:
            if mode == 2:
                free = None
                yield self.of_columns(factors)
            else:
                free = free or self.of_scores(factors[2])
                yield free if mode else self.of_amounts(free, factors[1])

    def curvature(self, factors: Sequence[Array]) -> Array:
        """About the curvature of the error in each profile, as a product ρ_i s_r."""
        xp, (a, _, c) = self.operand.xp, self._lengths(factors)
        shares = xp.mean(unit_rows(self.operand, factors[0]) ** 2, axis=-2, keepdims=True)
        sizes = (a * c)[..., None] ** 2
        sizes = sizes + self.operand.eps * nonzero_or_one(xp, xp.max(sizes, axis=-2, keepdims=True))
        return sizes * (shares + 1e-3 / self.layout.count) * self.observed_share

    def projected(self, factors: Sequence[Array]) -> tuple[Array, Array]:
        """Better H and Z for B + U."""
        xp, rho, target = self.operand.xp, factors[_RHO], factors[1] + factors[_U]
        p = self.layout.polar((factors[_H] * rho[..., :1]).mT @ target)
        if 2 not in self.free:  # new slices get the model's cross product
            return factors[_H], factors[_H] @ p
        shares = rho[..., 0, :] / xp.sum(rho[..., 0, :], axis=-1, keepdims=True)
        h = xp.sum(self.layout.cross(target, p) * shares[..., None, None], axis=-3)
        return h, h @ p

    def entered(self, direct: Sequence[Array]) -> list[Array]:
        """The factors [A, H, C, P] of one start, with the signs and scales that suit this."""
        xp, layout, (a, h, c, p) = self.operand.xp, self.layout, direct
        if self.constraints[1].nonnegative:
            signs = sign(xp, xp.sum(a * layout.sums(h @ p), axis=-1, keepdims=True))
            if 2 not in self.nonnegative:
                h, c = h * signs, c * signs
        # The slice that shows all components best stands for the others.
        shown = xp.abs(a) / nonzero_or_one(xp, xp.max(xp.abs(a), axis=-1, keepdims=True))
        index = int(xp.argmax(xp.min(shown, axis=0)))
        own = p[:, int(layout.firsts[index]) : int(layout.firsts[index] + layout.lengths[index])]
        a, b, c = arranged(self, [a, h @ own, c])
        return self.started(a, b @ own.mT, c, p)

    def started(self, a: Array, h: Array, c: Array, p: Array) -> list[Array]:
        """All factors, for a start whose profiles need not meet their constraints yet."""
        xp, layout, b = self.operand.xp, self.layout, h @ p
        if self.constraints[1].nonnegative and 0 not in self.nonnegative:
            signs = sign(xp, layout.sums(b))
            a, b = a * signs, layout.scaled(signs, b)
        factors = self.gauged([a, b, c, h, b, b * 0])
        return [*factors, self.curvature(factors)]

    def gauged(self, factors: Sequence[Array]) -> list[Array]:
        """The same model with unit columns in A and C, or B would shrink away from the pull."""
        xp, factors, lengths = self.operand.xp, list(factors), self._lengths(factors)
        is_free = 1 in self.scalable and 2 in self.free
        for n in {0, 2}.intersection(self.scalable) if is_free else ():
            length = nonzero_or_one(xp, lengths[n])[..., None]
            factors[n] = factors[n] / length
            factors[1], factors[_H], factors[_Z] = (factors[m] * length for m in (1, _H, _Z))
        return factors

    def gap(self, factors: Sequence[Array]) -> Array:
        """The largest distance of a component's B from its Z, over its norm."""
        xp, b = self.operand.xp, factors[1]
        apart, whole = (real_dot(xp, rows, rows) for rows in (b - factors[_Z], b))
        least = _GAP * nonzero_or_one(xp, xp.max(whole, axis=-1, keepdims=True))
        return xp.sqrt(xp.max(apart / (whole + least), axis=-1))

    def _lengths(self, factors: Sequence[Array]) -> list[Array]:
        a, b, c = super()._lengths(factors)
        return [a, b / math.sqrt(self.layout.count), c]

    def _penalty(self, mode: int, part: Constraint, rows: Array) -> Array:
        if mode != 1:
            return super()._penalty(mode, part, rows)
        xp, groups = self.operand.xp, self.layout.split(rows)
        return sum(xp.sum(part.penalty(b.mT), axis=-2) for b in groups) / self.layout.count


class ADMM(AcceleratedALS):
    """Sweeps of a `ProfileProblem`, with a step of the multipliers after every few."""

    interval = 5
    problem: ProfileProblem

    def __init__(
        self, problem: ProfileProblem, factors: Sequence[Array], tol: float | None, start: Start
    ) -> None:
        super().__init__(problem, factors, tol, start, newton=False)
        items = math.prod(self.streak.shape)
        self._last = np.full((3, items), np.inf)  # the objective without the pull, gap and gain
        self._growth = np.ones(items)

    def sweep(self, factors: Sequence[Array]) -> tuple[list[Array], Array]:
        problem, factors = self.problem, list(factors)
        factors[_H], factors[_Z] = problem.projected(factors)
        modes = [n for n in (1, 0, 2) if n in problem.free]
        for mode, equations in zip(modes, problem.equations(factors, modes), strict=True):
            step = self._profiles if mode == 1 else self.update
            factors[mode] = step(mode, equations, factors)
        self.sweeps += 1
        if self.uses_residual:
            return factors, problem.squared_residual(factors)
        return factors, problem.squared_error(equations, factors[mode])

    def _profiles(self, mode: int, free: Equations, factors: Sequence[Array]) -> Array:
        """Better profiles, which meet their constraints."""
        problem, xp, update = self.problem, self.xp, self.update
        layout, each, count = problem.layout, problem.constraints[1], problem.layout.count
        ridges, sizes = problem.seen_from(1, factors)
        amounts, rhos = (layout.by_group(f.mT[..., None]) for f in (factors[0], factors[_RHO]))
        stacks = map(layout.split, (factors[1], free.mttkrp, factors[_Z] - factors[_U]))
        parts = []
        for (_, length, rows), a, rho, b, sums, near in zip(
            layout.groups, amounts, rhos, *stacks, strict=True
        ):
            if free.by_row:
                shape = (*b.shape[:-2], length, *free.gram.shape[-2:])
                gram = xp.reshape(free.gram[..., rows, :, :], shape) * (a * a.mT)[..., None, :, :]
            else:
                gram = free.gram[..., None, :, :] * (a * a.mT)
            equations = Equations(count * gram, count * (a * sums + rho * near))
            equations = update.with_diagonal(equations, count * rho[..., 0] + ridges[..., None, :])
            if each.is_plain:
                parts.append(update.hals(equations, b, 2))
            else:
                parts.append(update.constrained(equations, b, each, sizes[..., None, :]))
        return layout.joined(parts)

    def advance(self, sweeps: int) -> tuple[np.ndarray, np.ndarray]:
        """Gains are infinite while B and Z are apart."""
        problem, xp = self.problem, self.xp
        if self.sweeps:
            self.factors, self.previous = map(problem.gauged, (self.factors, self.previous))
            factors, growth = self.factors, beside(problem.operand, self._growth)
            growth = xp.reshape(growth, (*self.streak.shape, 1, 1))
            factors[_U] = (factors[_U] + factors[1] - factors[_Z]) / growth
            factors[_RHO] = factors[_RHO] * growth
            self._move_to(factors, self.squared_error)
        errors, _ = super().advance(sweeps)
        own = SliceProblem.objective(self.problem, self.squared_error, self.factors)
        now, gap = read([own, xp.astype(problem.gap(self.factors), own.dtype)])
        gains = np.abs(self._last[0] - now) / (2 * sweeps * now + problem.operand.eps**2)
        is_apart = gap > max(_GAP, 100 * problem.operand.eps)
        # The error may rest for a moment as it turns, so two looks must agree.
        steady = np.maximum(gains, self._last[2] / 3)
        grows = is_apart & (gap > _CLOSING * self._last[1]) & (gains < _RESTING)
        self._growth, self._last = np.where(grows, _GROWTH, 1.0), np.stack([now, gap, gains])
        return errors, np.where(is_apart, np.inf, steady)

    def _rescaled(self, guess: list[Array]) -> list[Array]:
        return guess  # Z holds the scale of B

    def keep(self, items: Array) -> None:
        super().keep(items)
        kept = self.problem.operand.backend.to_numpy(items)
        self._last, self._growth = self._last[:, kept], self._growth[kept]
