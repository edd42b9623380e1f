"""The damped Gauss-Newton step for CP, solved in R x R matrices whatever the sizes of the modes.

Let G_n be the Gram matrix of factor F_n, V_n the product of the other modes' G, and C_nm that of
all but modes n and m. With the residuals g_n of the normal equations, and D_n the damped V_n,
the step X solves

    D_n X_n + W_n(X) F_n = g_n,   where W_n(X) = sum over m != n of C_nm * (conj(F_m) X_m^T).

So X_n = D_n^-1 g_n - Y_n F_n for some R x R matrices Y_n, and only those are unknown (Phan,
Tichavský and Cichocki). Matrices of all free modes are stacked as (..., N, R, R).
"""

import math
from typing import NamedTuple

import numpy as np

from nmode.algebra.arrays import block_entries, conj, real, real_dot
from nmode.cp.problem import Problem
from nmode.fitting.blocks import Equations
from nmode_backends import Array

# Up to this many unknowns, a direct solve is quicker than conjugate gradients.
_DIRECT_UNKNOWNS = 110
# On an accelerator their 400 launches take about 10 ms, so matrices may have this many entries.
_DIRECT_ENTRIES = 5 * 10**6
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
        self._tiny = operand.eps**3
        self._floor = eye * self._tiny
        self._padding = [eye * 0 + 1, eye * 0]
        self._identity: Array = None

        # Indices into [*grams, ones, zeros], whose products are C_nm (0 if n == m), V_n and G_n.
        ndim = len(operand.shape)
        modes, ones, zeros = set(range(ndim)), ndim, ndim + 1
        rows = [modes - {n, m} if n != m else {zeros} for n in free for m in free]
        rows += [modes - {n} for n in free] + [{n} for n in free]
        table = [[*sorted(row), *[ones] * (ndim - 1 - len(row))] for row in rows]
        self._table = self.backend.from_numpy(np.ravel(table), operand.device)
        # The sweep that follows solves for the first mode exactly, so the step should count on it.
        first = self.backend.from_numpy(np.eye(len(free), 1)[..., None], operand.device, eye.dtype)
        self._shares = (1e-3 * first + (1 - first)) * eye
        self._boost = 1 + first * eye * operand.eps**0.6  # no less than the others' least damping

    def steps(
        self, problem: Problem, factors: list[Array], damping: Array, allowance: Array
    ) -> dict[int, Array]:
        """The step of each free mode but the first, from `factors` that a sweep has just left.

        The step also lowers a penalty on the squared weights, whose value now is `allowance`.
        """
        backend, xp, free = self.backend, self.xp, problem.free

        def movable(n: int, rows: Array) -> Array:  # entries at their bound stay there
            rows = rows * problem.support[n] if n in problem.support else rows
            return xp.where(factors[n] > 0, rows, 0) if n in problem.nonnegative else rows

        couplings, normal, grams = self._products(problem.operand.factor_grams(factors))
        boost = backend.plus_product(self._boost, damping[..., None, None, None], self._shares)
        blocks = backend.plus_product(self._floor, normal, boost)
        diagonal = normal * self.eye
        weights = real_dot(xp, diagonal[..., 0, :, :], grams[..., 0, :, :], axes=2) + self._tiny
        penalty = diagonal * (allowance / weights)[..., None, None, None]

        # The residual of the last mode is zero.
        equations = list(problem.equations(factors, free[:-1]))
        observed = self._observed(equations[0], diagonal) if equations[0].by_row else None
        if problem.ridge is not None:
            ridge = problem.ridge[..., None, None, None] * self.eye
            penalty = penalty + ridge
            blocks = blocks + (ridge if observed is None else ridge / observed[..., None])
        inverses, plain = backend.inverse(blocks), []
        for k, (n, each) in enumerate(zip(free, equations, strict=False)):
            slope = each.plus_product(
                each.residual(factors[n]), penalty[..., k, :, :], factors[n], -1
            )
            if n in problem.centering:
                slope += ridge[..., 0, :1, :1] * (factors[n] - problem.centered(n, factors[n]))
            slope = movable(n, slope if observed is None else slope / observed)
            plain.append(xp.matmul(inverses[..., k, :, :], slope))

        crossed = [xp.matmul(conj(xp, factors[n]), x.mT) for n, x in zip(free, plain, strict=False)]
        pulls = couplings[..., :-1, :, :] * xp.stack(crossed, axis=-3)[..., None, :, :, :]
        mixes = self._solve(_System(grams, couplings, blocks, inverses, xp.sum(pulls, axis=-3)))
        steps = {free[-1]: -xp.matmul(mixes[..., -1, :, :], factors[free[-1]])}
        for k, n in enumerate(free[1:-1], start=1):
            steps[n] = backend.plus_matmul(plain[k], mixes[..., k, :, :], factors[n], -1)
        return {n: movable(n, step) for n, step in steps.items()}

    def _products(self, grams: list[Array]) -> tuple[Array, Array, Array]:
        """Of the free modes, the matrices C_nm as (..., N, N, R, R), the V_n and the G_n."""
        xp, shape, count = self.xp, grams[0].shape, self._shares.shape[0]
        padding = [p if p.shape == shape else xp.broadcast_to(p, shape) for p in self._padding]
        chosen = xp.take(xp.stack([*grams, *padding], axis=-3), self._table, axis=-3)
        rows = xp.prod(
            xp.reshape(chosen, (*shape[:-2], count + 2, count, -1, *shape[-2:])), axis=-3
        )
        return rows[..., :-2, :, :, :], rows[..., -2, :, :, :], rows[..., -1, :, :, :]

    def _observed(self, first: Equations, diagonal: Array) -> Array:
        """The share (..., 1, 1) of the Gauss-Newton matrix that is taken to be left by holes."""
        xp = self.xp
        seen = xp.mean(real(xp, xp.linalg.trace(first.gram)), axis=-1)
        whole = real(xp, xp.sum(diagonal[..., 0, :, :], axis=(-2, -1)))
        return ((seen + self._tiny) / (whole + self._tiny))[..., None, None]

    def _solve(self, system: _System) -> Array:
        """Solve U_n + sum_m C_nm * (G_m (D_m^-1 U_m)^T) = right_n, and return Y = D^-1 U."""
        xp, (grams, couplings, _, inverses, right) = self.xp, system
        size, items = math.prod(right.shape[-3:]), math.prod(right.shape[:-3])
        is_large = self.backend.on_host(right) or items * size**2 > _DIRECT_ENTRIES
        if size > _DIRECT_UNKNOWNS and is_large:
            return self._conjugate_gradients(system)
        if items * size**2 > block_entries(self.backend, right):
            halves = slice(0, items // 2), slice(items // 2, items)
            parts = (_System(*(part[half, ...] for part in system)) for half in halves)
            return xp.concat([self._solve(part) for part in parts])
        if self._identity is None:
            self._identity = xp.eye(size, dtype=right.dtype, device=right.device)
        # Axes: n, a, b of an equation, then m, c, d of an unknown.
        columns = xp.moveaxis(inverses, -3, -2)[..., None, :, :, :, None]
        pairs = columns * xp.moveaxis(grams, -3, -2)[..., :, None, :, None, :]
        pairs = xp.reshape(pairs, (*pairs.shape[:-2], -1))[..., None, :, :, :, :]
        identity = xp.reshape(self._identity, (*right.shape[-3:], right.shape[-3], -1))
        matrix = self.backend.plus_product(
            identity, xp.moveaxis(couplings, -3, -1)[..., None], pairs
        )
        matrix = xp.reshape(matrix, (*right.shape[:-3], size, size))
        solution = self.backend.solve(matrix, xp.reshape(right, (*matrix.shape[:-1], 1)))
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
