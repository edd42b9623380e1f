"""The damped Gauss-Newton step for CP, solved in R x R matrices whatever the sizes of the modes.

Let G_n be the Gram matrix of factor F_n, V_n the product of the other modes' G, and C_nm that of
all but modes n and m. With the residuals g_n of the normal equations, and D_n the damped V_n,
the step X solves

    D_n X_n + W_n(X) F_n = g_n,   where W_n(X) = sum over m != n of C_nm * (conj(F_m) X_m^T).

So X_n = D_n^-1 g_n + Y_n F_n for some R x R matrices Y_n, and only those are unknown (Phan,
Tichavský and Cichocki). Matrices of all free modes are stacked as (..., N, R, R).
"""

import math
from typing import NamedTuple

import numpy as np

from nmode.algebra.arrays import block_entries, conj, real, real_dot
from nmode.cp.problem import Problem
from nmode_backends import Array

# Up to this many unknowns, a direct solve is quicker than conjugate gradients.
_DIRECT_UNKNOWNS = 110
_CG_STEPS = 20


def sweeps_to_wait(problem: Problem, rank: int) -> float:
    """How long plain sweeps should be given to finish the fit; inf if steps never pay off.

    At high ranks a step costs many sweeps, and the wait costs about as much as five steps.
    """
    pass_cost = problem.operand.pass_cost
    affordable = 1 < rank**2 <= max(pass_cost / 8, 32**2)
    if not (affordable and problem.is_dense and len(problem.free) > 1) or problem.constraints:
        return math.inf
    if problem.nonnegative and not problem.operand.is_uneven:  # there HALS sweeps cost far less
        return math.inf
    return 700 * rank**3 // (rank * pass_cost + 10**6)


class _System(NamedTuple):
    """D_n Y_n + W_n(Y F) = right_n."""

    grams: Array
    couplings: Array
    blocks: Array
    inverses: Array
    right: Array


class GaussNewton:
    """Computes steps for the free modes of a problem."""

    def __init__(self, problem: Problem, eye: Array) -> None:
        operand, free = problem.operand, problem.free
        self.backend, self.xp, self.eye = operand.backend, operand.xp, eye
        one = real(self.xp, eye[0, 0])
        self.least, self.most = one * operand.eps**0.6, one * 100
        self._tiny = operand.eps**3
        self._padding = [eye * 0 + 1, eye * 0]

        # Rows of indices into [*grams, ones, zeros], whose products are C_nm, or 0 if n == m.
        ndim = len(operand.shape)
        ones, zeros = [ndim], [ndim + 1] * max(ndim - 2, 1)
        rest = [
            ([k for k in range(ndim) if k not in (n, m)] or ones) if n != m else zeros
            for n in free
            for m in free
        ]
        self._rest = self.backend.from_numpy(np.ravel(rest), operand.device)
        # The sweep that follows solves for the first mode exactly, so the step should count on it.
        shares = np.reshape([1e-3] + [1.0] * (len(free) - 1), (-1, 1, 1))
        self._shares = self.backend.from_numpy(shares, operand.device, one.dtype)

    def steps(
        self, problem: Problem, factors: list[Array], damping: Array, allowance: Array
    ) -> dict[int, Array]:
        """The step of each free mode but the first, from `factors` that a sweep has just left.

        The step also lowers a penalty on the squared weights, whose value now is `allowance`.
        """
        xp, free = self.xp, problem.free

        def movable(n: int, rows: Array) -> Array:  # entries at their bound stay there
            return (
                xp.where(factors[free[n]] > 0, rows, 0) if free[n] in problem.nonnegative else rows
            )

        conjugates = [conj(xp, factor) for factor in factors]
        grams = [left @ factor.mT for left, factor in zip(conjugates, factors, strict=True)]
        couplings = self._couplings(grams)
        own = xp.stack([grams[n] for n in free], axis=-3)
        normal = xp.stack(
            [couplings[..., n, n - 1, :, :] * grams[free[n - 1]] for n in range(len(free))], axis=-3
        )
        diagonal = normal * self.eye
        damping = xp.maximum(damping[..., None, None, None] * self._shares, self.least)
        blocks = normal + diagonal * damping + self._tiny * self.eye

        residuals, observed = self._residuals(problem, factors, diagonal[..., 0, :, :])
        weights = real_dot(xp, diagonal[..., 0, :, :], own[..., 0, :, :], axes=2) + self._tiny
        penalty = diagonal * (allowance / weights)[..., None, None, None]
        if problem.ridge is not None:
            ridge = problem.ridge[..., None, None, None] * self.eye
            penalty, blocks = penalty + ridge, blocks + ridge / observed[..., None]
        inverses = self.backend.inverse(blocks)
        plain = [
            inverses[..., n, :, :]
            @ (movable(n, g - penalty[..., n, :, :] @ factors[free[n]]) / observed)
            for n, g in enumerate(residuals)
        ]

        crossed = xp.stack([conjugates[free[n]] @ x.mT for n, x in enumerate(plain)], axis=-3)
        right = -xp.sum(couplings[..., :-1, :, :] * crossed[..., None, :, :, :], axis=-3)
        direct = math.prod(own.shape[-3:]) <= _DIRECT_UNKNOWNS
        solve = self._solve_directly if direct else self._conjugate_gradients
        mixes = solve(_System(own, couplings, blocks, inverses, right))
        return {
            free[n]: movable(n, x + mixes[..., n, :, :] @ factors[free[n]])
            for n, x in enumerate([*plain[1:], 0.0], start=1)
        }

    def _couplings(self, grams: list[Array]) -> Array:
        """The matrices C_nm of the free modes, as (..., N, N, R, R)."""
        xp, shape, count = self.xp, grams[0].shape, self._shares.shape[0]
        padding = [p if p.shape == shape else xp.broadcast_to(p, shape) for p in self._padding]
        chosen = xp.take(xp.stack([*grams, *padding], axis=-3), self._rest, axis=-3)
        return xp.prod(xp.reshape(chosen, (*shape[:-2], count, count, -1, *shape[-2:])), axis=-3)

    def _residuals(
        self, problem: Problem, factors: list[Array], first_diagonal: Array
    ) -> tuple[list[Array], Array]:
        """The residuals g_n but the last, which is zero, and the observed share (..., 1, 1).

        With holes, the Gauss-Newton matrix is taken as that share of the matrix without them.
        """
        xp, modes = self.xp, problem.free[:-1]
        equations = list(problem.equations(factors, modes))
        observed = self._shares[-1, ...]
        if equations[0].by_row:
            seen = xp.mean(real(xp, xp.linalg.trace(equations[0].gram)), axis=-1)
            whole = real(xp, xp.sum(first_diagonal, axis=(-2, -1)))
            observed = ((seen + self._tiny) / (whole + self._tiny))[..., None, None]
        return [
            each.residual(factors[n]) for n, each in zip(modes, equations, strict=True)
        ], observed

    def _solve_directly(self, system: _System) -> Array:
        """Solve U_n + sum_m C_nm * (G_m (D_m^-1 U_m)^T) = right_n, and return Y = D^-1 U."""
        xp, (grams, couplings, _, inverses, right) = self.xp, system
        size, items = math.prod(right.shape[-3:]), math.prod(right.shape[:-3])
        if items * size**2 > block_entries(self.backend, right):
            halves = slice(0, items // 2), slice(items // 2, items)
            parts = (_System(*(part[half, ...] for part in system)) for half in halves)
            return xp.concat([self._solve_directly(part) for part in parts])
        # Axes: n, a, b of an equation, then m, c, d of an unknown.
        columns = xp.moveaxis(inverses, -3, -2)[..., None, :, :, :, None]
        pairs = columns * xp.moveaxis(grams, -3, -2)[..., :, None, :, None, :]
        pairs = xp.reshape(pairs, (*pairs.shape[:-2], -1))
        matrix = xp.moveaxis(couplings, -3, -1)[..., None] * pairs[..., None, :, :, :, :]
        matrix = xp.reshape(matrix, (*right.shape[:-3], size, size))
        identity = xp.eye(size, dtype=matrix.dtype, device=matrix.device)
        solution = self.backend.solve(matrix + identity, xp.reshape(right, (*matrix.shape[:-1], 1)))
        return inverses @ xp.reshape(solution, right.shape)

    def _conjugate_gradients(self, system: _System) -> Array:
        """Solve in the inner product of the steps Y F, with the blocks as preconditioner."""
        xp, (grams, couplings, blocks, inverses, residual) = self.xp, system
        metric, flat = conj(xp, grams), (*residual.shape[:-3], -1)

        def dot(x: Array, y: Array) -> Array:
            if len(flat) == 1:
                return real(xp, self.backend.dot(x, y)) + self._tiny
            sums = real_dot(xp, xp.reshape(x, flat), xp.reshape(y, flat))
            return sums[..., None, None, None] + self._tiny

        solution, direction = 0.0, inverses @ residual
        size = dot(direction @ metric, residual)
        for _ in range(_CG_STEPS):
            weighted = direction @ metric
            image = blocks @ direction + xp.sum(
                couplings * weighted.mT[..., None, :, :, :], axis=-3
            )
            length = size / dot(weighted, image)
            solution, residual = solution + length * direction, residual - length * image
            improved = inverses @ residual
            size, last_size = dot(improved @ metric, residual), size
            direction = improved + size / last_size * direction
        return solution
