"""The damped Gauss-Newton step for PARAFAC2, which ends in ten sweeps what takes ALS hundreds.

ALS is slow because a change of H or C needs every P_i to turn with it. With C = Q T and orthonormal
Q, the step minimizes over changes of H, T and each a_i, and over skew matrices Ω_i,

    Σ_i ‖P_iᵀ X_i Q − (I + Ω_i) H diag(a_i) Tᵀ‖²,   to first order.

Each slice's own unknowns are eliminated, which leaves 2 R² equations whatever the data's size.
"""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from nmode.cp.accelerated import AcceleratedALS
from nmode.cp.als import Start
from nmode.fitting.blocks import BlockSolver
from nmode.shifted.direct import DirectProblem
from nmode_backends import Array

# A step costs about R⁶ for each slice, and holds R⁴ numbers. Past these, sweeps alone are quicker.
_HIGHEST_RANK, _MOST_ENTRIES = 12, 2**23
_PLAIN_SWEEPS = 2
# A step leaves an amount this share of itself. Changed signs lead to local minima.
_KEPT = 0.2


class GaussNewton:
    """Computes steps for the free modes of a problem."""

    def __init__(self, solver: BlockSolver) -> None:
        self.solver, self.xp, eye = solver, solver.xp, solver.eye
        rank = eye.shape[0]
        units = [np.eye(rank)[indices] for indices in np.triu_indices(rank, 1)]
        corners = units[0][:, :, None] * units[1][:, None, :]
        skew = np.hstack(list(corners - corners.mT))  # a basis of the skew matrices, side by side
        self._skew = solver.backend.from_numpy(skew, eye.device, eye.dtype)

    def steps(
        self, problem: DirectProblem, factors: list[Array], damping: Array, allowance: Array
    ) -> dict[int, Array]:
        """The steps of A, H and C, from `factors` that a sweep has just left."""
        xp, backend, (a, h, c, p) = self.xp, self.solver.backend, factors
        rank, lead, ridge = a.shape[-2], a.shape[:-2], damping * 0
        basis, t = xp.linalg.qr(c.mT)
        t, products = t.mT, problem.filled(problem.of_scores(c), factors)
        inverse = backend.inverse(t + self.solver.eps**3 * self.solver.eye)
        own, links = self._of_slices(a, h, t, problem.layout.cross(inverse @ products, p))
        gram, right = self._shared_gram(a, h, t), xp.sum(links[..., -1, :], axis=-2)[..., None]
        own, own_right, links = own[..., :-1, :-1], own[..., :-1, -1:], links[..., :-1, :]
        if problem.ridge is not None:
            ridge = ridge + problem.ridge
            values = xp.concat([a.mT[..., None], own_right[..., rank:, :] * 0], axis=-2)
            own_right = own_right - ridge[..., None, None, None] * values
            values = xp.reshape(xp.concat([h, t], axis=-2), right.shape)
            right = right - ridge[..., None, None] * values

        own = backend.inverse(self._damped(own, damping[..., None], ridge[..., None], rank))
        solved = own @ xp.concat([links, own_right], axis=-1)
        links, stack = (xp.reshape(x, (*lead, -1, x.shape[-1])) for x in (links, solved))
        gram, taken = self._damped(gram, damping, ridge, 2 * rank**2), links.mT @ stack
        step = backend.solve(gram - taken[..., :-1], right - taken[..., -1:])
        amounts = solved[..., :rank, -1:] - solved[..., :rank, :-1] @ step[..., None, :, :]
        amounts = amounts[..., 0].mT
        amounts = xp.where((a + amounts) * a < _KEPT * a * a, (_KEPT - 1) * a, amounts)
        step = xp.reshape(step, (*lead, 2 * rank, rank))
        return {0: amounts, 1: step[..., :rank, :], 2: step[..., rank:, :] @ basis.mT}

    def _of_slices(self, a: Array, h: Array, t: Array, small: Array) -> tuple[Array, Array]:
        """Inner products of how each slice changes with its own unknowns, and then of its residual.

        They are taken with each other, and with the slice's changes for the entries of H and T.
        """
        xp, rank, lead = self.xp, a.shape[-2], small.shape[:-2]
        ta, ha = (f[..., None, :, :] * a.mT[..., None] for f in (t, h))
        model = ta.mT @ h[..., None, :, :]
        by_amount = (t[..., :, None] * h[..., None, :])[..., None, :, :, :]
        by_rotation = xp.reshape(model, (-1, rank)) @ self._skew
        by_rotation = xp.moveaxis(xp.reshape(by_rotation, (*lead, rank, -1, rank)), -2, -3)
        parts = (
            xp.broadcast_to(by_amount, (*lead, *[rank] * 3)),
            by_rotation,
            (small - model)[..., None, :, :],
        )
        changes = xp.concat(parts, axis=-3)
        flat = xp.reshape(changes, (*lead, -1, rank**2))
        links = [
            xp.reshape(xp.reshape(x, (*lead, -1, rank)) @ f.mT, changes.shape).mT
            for x, f in ((changes.mT, ta), (changes, ha))
        ]
        return flat @ flat.mT, xp.reshape(xp.concat(links, axis=-2), (*lead, -1, 2 * rank**2))

    def _shared_gram(self, a: Array, h: Array, t: Array) -> Array:
        """The normal matrix of the entries of H and T, which is that of a CP model."""
        xp, eye, pairs = self.xp, self.solver.eye, a @ a.mT
        of_h, of_t = ((pairs * (f @ f.mT))[..., :, None, :, None] * eye[:, None, :] for f in (t, h))
        mixed = (
            pairs[..., :, None, :, None] * h.mT[..., None, :, :, None] * t[..., :, None, None, :]
        )
        shape = (*pairs.shape[:-2], eye.shape[0] ** 2, eye.shape[0] ** 2)
        of_h, of_t, mixed = (xp.reshape(block, shape) for block in (of_h, of_t, mixed))
        rows = [xp.concat(row, axis=-1) for row in ((of_h, mixed), (mixed.mT, of_t))]
        return xp.concat(rows, axis=-2)

    def _damped(self, gram: Array, damping: Array, ridge: Array, penalized: int) -> Array:
        """Marquardt's damping, and the ridge on the first few unknowns."""
        xp, size = self.xp, gram.shape[-1]
        like = {"dtype": gram.dtype, "device": gram.device}
        eye, first = xp.eye(size, **like), xp.eye(size, penalized, **like)
        added = ridge[..., None, None] * (first @ first.mT) + self.solver.eps**2 * eye
        return gram * (1 + damping[..., None, None] * eye) + added


class NewtonALS(AcceleratedALS):
    """Accelerated sweeps of a `DirectProblem`, with its own Gauss-Newton steps."""

    def __init__(
        self,
        problem: DirectProblem,
        factors: Sequence[Array],
        tol: float | None,
        start: Start,
        ceiling: float = math.inf,
    ) -> None:
        super().__init__(problem, factors, tol, start, ceiling, newton=False)
        rank, slices = factors[0].shape[-2], math.prod(factors[0][..., 0, :].shape)
        affordable = 1 < rank <= _HIGHEST_RANK and slices * rank**4 <= _MOST_ENTRIES
        if (
            affordable
            and len(problem.free) == 3
            and not (problem.constraints or problem.nonnegative)
        ):
            self._first_newton = _PLAIN_SWEEPS if start is Start.RAW else 1

    def _rescaled(self, guess: list[Array]) -> list[Array]:
        return super()._rescaled(guess) if self.problem.scalable else guess

    @cached_property
    def newton(self) -> GaussNewton:  # type: ignore[override]
        return GaussNewton(self.update)
