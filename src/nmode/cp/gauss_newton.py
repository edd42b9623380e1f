"""The damped Gauss-Newton step for CP, solved in R x R matrices whatever the sizes of the modes.

Let G_n be the Gram matrix of factor F_n, V_n the product of the other modes' G, and C_nm that of
all but modes n and m. With the residuals g_n of the normal equations, and D_n the damped V_n,
the step X solves

    D_n X_n + W_n(X) F_n = g_n,   where W_n(X) = sum over m != n of C_nm * (conj(F_m) X_m^T).

So X_n = D_n^-1 g_n + Y_n F_n for some R x R matrices Y_n, and only those are unknown (Phan,
Tichavský and Cichocki). Arrays of all modes are stacked as (..., N, R, R).
"""

import math
from collections.abc import Sequence

import numpy as np

from nmode.algebra.arrays import conj, real, real_dot
from nmode.cp.problem import Problem
from nmode_backends import Array

# Up to this many unknowns, a direct solve is quicker than conjugate gradients.
_DIRECT_UNKNOWNS = 150
_CG_STEPS = 25


def pays_off(problem: Problem, factors: Sequence[Array]) -> bool:
    """Whether the step applies, and costs no more than the sweeps that it saves."""
    operand, rank = problem.operand, factors[0].shape[-2]
    dense = operand.pass_cost >= math.prod(operand.shape)
    affordable = rank**2 <= max(operand.pass_cost / 8, 32**2)
    return dense and affordable and rank > 1 and len(problem.free) > 1 and not problem.nonnegative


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
        rest = [
            [k for k in range(ndim) if k not in (n, m)] + [ndim] if n != m else [ndim + 1] * (ndim - 1)
            for n in free
            for m in free
        ]
        self._rest = self.backend.from_numpy(np.ravel(rest), operand.device)
        # The sweep that follows solves for the first mode exactly, so the step should count on it.
        shares = np.reshape([1e-3] + [1.0] * (len(free) - 1), (-1, 1, 1))
        self._shares = self.backend.from_numpy(shares, operand.device, one.dtype)

    def steps(self, problem: Problem, factors: list[Array], damping: Array) -> dict[int, Array]:
        """The step of each free mode from `factors`, which a sweep has just left."""
        xp, free = self.xp, problem.free
        conjugates = [conj(xp, factor) for factor in factors]
        grams = [left @ factor.mT for left, factor in zip(conjugates, factors, strict=True)]
        couplings = self._couplings(grams)
        own = xp.stack([grams[n] for n in free], axis=-3)
        normal = xp.stack(
            [couplings[..., n, n - 1, :, :] * grams[free[n - 1]] for n in range(len(free))], axis=-3
        )
        residuals, observed = self._residuals(problem, factors, normal)
        damping = xp.maximum(damping[..., None, None, None] * self._shares, self.least)
        blocks = normal + (normal * damping + self._tiny) * self.eye
        if problem.ridge is not None:
            blocks = blocks + (problem.ridge / observed)[..., None, None, None] * self.eye
        inverses = self.backend.inverse(blocks)

        # The last mode has just been solved for, so its residual is zero.
        plain = [inverses[..., n, :, :] @ residual for n, residual in enumerate(residuals)]
        crossed = xp.stack([conjugates[n] @ x.mT for n, x in zip(free, plain, strict=False)], axis=-3)
        right = -xp.sum(couplings[..., :-1, :, :] * crossed[..., None, :, :, :], axis=-3)
        if math.prod(own.shape[-3:]) <= _DIRECT_UNKNOWNS:
            mixes = self._solve_directly(own, couplings, inverses, right)
        else:
            mixes = self._conjugate_gradients(own, couplings, blocks, inverses, right)
        steps = {n: mixes[..., index, :, :] @ factors[n] for index, n in enumerate(free) if index}
        for n, x in zip(free[1:], plain[1:], strict=False):
            steps[n] = steps[n] + x
        return steps

    def _couplings(self, grams: list[Array]) -> Array:
        """The matrices C_nm of the free modes, as (..., N, N, R, R)."""
        xp, shape, count = self.xp, grams[0].shape, self._shares.shape[0]
        padding = [xp.broadcast_to(part, shape) for part in self._padding] if len(shape) > 2 else self._padding
        chosen = xp.take(xp.stack([*grams, *padding], axis=-3), self._rest, axis=-3)
        return xp.prod(xp.reshape(chosen, (*shape[:-2], count, count, -1, *shape[-2:])), axis=-3)

    def _residuals(self, problem: Problem, factors: list[Array], normal: Array) -> tuple[list[Array], Array]:
        """The residuals of all free modes but the last, and the share of the model that is observed.

        With holes, the Gauss-Newton matrix is taken as that share of the matrix without them.
        """
        xp, modes, residuals, observed = self.xp, problem.free[:-1], [], 1.0
        for index, (n, equations) in enumerate(zip(modes, problem.equations(factors, modes), strict=True)):
            residual = equations.residual(factors[n])
            if problem.ridge is not None:
                residual = residual - problem.ridge[..., None, None] * factors[n]
            if equations.by_row:
                seen = xp.mean(real(xp, xp.linalg.trace(equations.gram)), axis=-1)
                whole = real(xp, xp.linalg.trace(normal[..., index, :, :]))
                observed = (seen + self._tiny) / (whole + self._tiny)
                residual = residual / observed[..., None, None]
            residuals.append(residual)
        return residuals, observed

    def _solve_directly(self, grams: Array, couplings: Array, inverses: Array, right: Array) -> Array:
        """Solve U_n + sum_m C_nm * (G_m (D_m^-1 U_m)^T) = right_n, and return Y = D^-1 U."""
        xp, size = self.xp, math.prod(right.shape[-3:])
        # Axes: n, a, b of an equation, then m, c, d of an unknown.
        left = xp.moveaxis(couplings, -3, -1)[..., None] * xp.moveaxis(inverses, -3, -2)[..., None, None, :, :, :]
        matrix = left[..., None] * xp.moveaxis(grams, -3, -2)[..., None, :, None, :, None, :]
        matrix = xp.reshape(matrix, (*right.shape[:-3], size, size))
        identity = xp.eye(size, dtype=matrix.dtype, device=matrix.device)
        solution = self.backend.solve(matrix + identity, xp.reshape(right, (*matrix.shape[:-1], 1)))
        return inverses @ xp.reshape(solution, right.shape)

    def _conjugate_gradients(
        self, grams: Array, couplings: Array, blocks: Array, inverses: Array, residual: Array
    ) -> Array:
        """Solve D_n Y_n + W_n(Y F) = residual_n, in the inner product of the steps Y F."""
        xp, metric = self.xp, conj(self.xp, grams)

        def dot(x: Array, y: Array) -> Array:
            return real_dot(xp, x, y, axes=3)[..., None, None, None] + self._tiny

        solution, direction = 0.0, inverses @ residual
        weighted = direction @ metric
        size = dot(weighted, residual)
        for _ in range(_CG_STEPS):
            coupled = xp.sum(couplings * weighted.mT[..., None, :, :, :], axis=-3)
            image = blocks @ direction + coupled
            length = size / dot(weighted, image)
            solution, residual = solution + length * direction, residual - length * image
            improved = inverses @ residual
            improved_weighted = improved @ metric
            size, last_size = dot(improved_weighted, residual), size
            turn = size / last_size
            direction, weighted = improved + turn * direction, improved_weighted + turn * weighted
        return solution
