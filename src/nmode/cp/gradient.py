"""The gradient of a CP fit, taken at its solution.

The unknowns are a step T_n for each free mode, in units in which the model changes by the sum
over n of [[U_0, ..., T_n, ..., U_last]], where the U are the factors with unit columns. So the
Hessian is as well scaled for a light component as for a heavy one.

Matrices are rank-first, (..., R, I_n). As usual in reverse mode, `a_bar` is the gradient of the
loss with respect to `a`.
"""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import cast

import numpy as np

from nmode.algebra.arrays import (
    adjoint,
    conj,
    inverse_order,
    is_complex,
    nonzero_or_one,
    permute_modes,
    real,
    real_dot,
)
from nmode.algebra.implicit import (
    inverse_where,
    over_gaps,
    phase_gradient,
    significant,
    solve_hessian,
)
from nmode.algebra.mttkrp import DimensionTree
from nmode.algebra.norms import safe_norm
from nmode.cp.faces import Face, in_own_units, with_unit_columns
from nmode.cp.ridge import beside
from nmode.models.cp import CPTensor
from nmode.models.info import FitInfo
from nmode.operands.base import Operand
from nmode.operands.in_memory import in_double
from nmode.operands.intake import Intake
from nmode.operands.masked import MaskedOperand
from nmode_backends import Array

# Keeps the preconditioner bounded where components are dependent. It does not bias the solution.
_DAMPING = 1e-3
# A pair of modes is contracted once and for all if the result is at most this many tensors.
_PAIR_SHARE = 2


def with_gradient(
    intake: Intake, model: CPTensor, widen: bool, chosen: np.ndarray | None
) -> CPTensor:
    """Return the result of `cp_als`, which is in normal form, as a function of `intake.tracked`.

    A fit that needed double precision has a Hessian that needs it too, and is given `widen`.
    If it chose its ridge, `chosen` has the fixed part of that and the part that follows the error.
    """
    info, following = cast(FitInfo, model.info), None
    returned, model = model, with_unit_columns(model)
    if chosen is not None and np.any(info.ridge):
        following = chosen[1] / np.maximum(chosen.sum(axis=0), np.finfo(float).tiny)
    free = [n for n in range(len(model.factors)) if n not in info.fixed_modes]

    def x_bar(gradients: Sequence[Array]) -> Array:
        operand = (widen and in_double(intake.operand)) or intake.operand
        bars = [operand.xp.astype(bar, operand.dtype, copy=False) for bar in gradients]
        solution = _Solution(operand, model.to(dtype=operand.dtype), info, free)
        return solution.pullback(bars[0], [bar.mT for bar in bars[1:]], following)

    outputs = [model.weights, *(model.factors[n] for n in free)]
    weights, *tracked = model.backend.with_gradient(intake.tracked, outputs, x_bar)
    factors = [tracked.pop(0) if n in free else factor for n, factor in enumerate(model.factors)]
    weights, factors = in_own_units(returned, weights, factors)
    return CPTensor(weights, factors, info=info, **intake.labels._asdict())


class _Solution:
    """The objective of a fit to x / scale, to second order around `model`."""

    def __init__(
        self, operand: Operand, model: CPTensor, info: FitInfo, free: Sequence[int]
    ) -> None:
        backend, xp = operand.backend, operand.xp
        self.backend, self.xp, self.model, self.free = backend, xp, model, free
        self.modes, self.nonnegative = range(len(model.factors)), info.nonnegative
        self.is_constrained = bool(info.nonnegative or info.constraints)
        self.rows = [backend.contiguous(factor.mT) for factor in model.factors]
        sizes = model.weights
        for n in info.fixed_modes:
            norms = safe_norm(backend, self.rows[n], model.batch_dims + 1)
            self.rows[n] = self.rows[n] / nonzero_or_one(xp, norms)[..., None]
            sizes = sizes * norms
        self.conjugates = [conj(xp, rows) for rows in self.rows]
        grams = [c @ rows.mT for c, rows in zip(self.conjugates, self.rows, strict=True)]
        ones = xp.ones_like(grams[0])
        self.grams_but = {
            pair: math.prod((grams[k] for k in self.modes if k not in pair), start=ones)
            for pair in itertools.product(free, free)
        }

        # Each component's norm, in the user's scale and as a share of the data's.
        self.sizes = xp.abs(sizes)
        scale = xp.astype(operand.scale, self.sizes.dtype)
        self.shares = self.sizes / xp.reshape(scale, (*sizes.shape[:-1], 1))
        self.alive = significant(xp, self.shares**2)
        self.inverse_shares = self._inverse(self.shares)[..., None]
        spread = xp.abs(model.weights) ** (1 / len(free)) * self._inverse(self.sizes)
        root = beside(operand, np.sqrt(info.ridge)[..., None, None])
        self.ridge, self.operand = (root * spread[..., None]) ** 2, operand

        self.residual = self._dense(self.rows, -self.shares)
        self.observed = None
        if isinstance(operand, MaskedOperand):
            observed = permute_modes(xp, operand.observed, inverse_order(operand.order))
            self.observed = xp.reshape(observed, model.shape)
            self.residual *= self.observed
        self.residual += self._data()
        self.faces = [
            Face(self.rows[n], self._movable(n), info.constraints[n] if info.constraints else ())
            for n in free
        ]
        self.tree = DimensionTree(xp, self.residual, self.modes)
        self.pairs = self._contract_pairs()

    def _data(self) -> Array:
        return self.xp.reshape(self.operand.project([None] * len(self.modes)), self.model.shape)

    def _inverse(self, values: Array) -> Array:
        return inverse_where(self.xp, self.alive, values)

    def _dense(self, rows: Sequence[Array], weights: Array = None) -> Array:
        return CPTensor(weights, [matrix.mT for matrix in rows]).to_dense()

    def _movable(self, mode: int) -> Array:
        """Ones but for the entries that stay zero: dead, at their bound, or never observed."""
        movable = self.alive[..., None]
        if mode in self.nonnegative:
            movable = movable & (self.rows[mode] > 0)
        if self.observed is not None:
            others = tuple(self.model.batch_dims + n for n in self.modes if n != mode)
            movable = movable & (self.xp.sum(self.observed, axis=others) != 0)[..., None, :]
        return self.xp.astype(movable, self.rows[mode].dtype)

    def pullback(
        self, weights_bar: Array, rows_bar: Sequence[Array], following: np.ndarray | None
    ) -> Array:
        """The gradient with respect to x, from those of the weights and the free factors."""
        xp, rank = self.xp, self.model.rank
        ridge = xp.eye(rank, dtype=self.ridge.dtype, device=self.ridge.device)
        ridge = ridge * (self.ridge + _DAMPING)
        inverses = [self.backend.inverse(self.grams_but[n, n] + ridge) for n in self.free]

        def preconditioner(steps: Sequence[Array]) -> list[Array]:
            parts = zip(inverses, steps, self.faces, strict=True)
            return [face.along(inverse @ face.along(step)) for inverse, step, face in parts]

        pull = [self.ridge * self.shares[..., None] * self.rows[n] for n in self.free]
        neighbours = ((n, (n + 1) % len(self.modes)) for n in self.free)
        slope = [
            self._curvature(n, m, self.conjugates[m]) - part
            for (n, m), part in zip(neighbours, pull, strict=True)
        ]
        solve = partial(solve_hessian, self.backend, self._hessian, preconditioner, slope=slope)
        steps = solve(self._through_normal_form(weights_bar, rows_bar))
        if following is None:
            return self._change(steps)
        return self._with_chosen_ridge(steps, pull, solve(pull), following)

    def _with_chosen_ridge(
        self, steps: list[Array], pull: list[Array], shrinkage: list[Array], following: np.ndarray
    ) -> Array:
        """The gradient for a ridge that is itself a function of the data.

        Its logarithm changes by `following` times that of the squared error, and by 2 − 2/N times
        that of the data's norm. The solution then moves by −`shrinkage`, the Hessian's inverse
        times the ridge's `pull`, and that changes the error in turn.
        """
        xp, order = self.xp, len(self.modes)

        def along_pull(matrices: list[Array]) -> Array:
            return sum(real_dot(xp, *pair, axes=2) for pair in zip(matrices, pull, strict=True))

        def times(numbers: Array, arrays: Array, axes: int) -> Array:
            return numbers[(..., *[None] * axes)] * arrays

        share = beside(self.operand, following)
        weights = 1 if self.observed is None else nonzero_or_one(xp, self.observed)
        squares = real_dot(xp, self.residual, self.residual / weights, axes=order)
        of_error = 2 * share / nonzero_or_one(xp, squares)
        log_bar = -along_pull(steps) / (1 - of_error * along_pull(shrinkage))
        pairs = zip(steps, shrinkage, strict=True)
        x_bar = self._change([a - times(log_bar * of_error, b, 2) for a, b in pairs])
        x_bar += times(log_bar * of_error, self.residual, order)
        return x_bar + times(log_bar * (2 - 2 / len(self.free) - 2 * share), self._data(), order)

    def _through_normal_form(self, weights_bar: Array, rows_bar: Sequence[Array]) -> list[Array]:
        """The gradient with respect to the steps, after which the model is normalized again."""
        xp, rows, bars = self.xp, [self.rows[n] for n in self.free], list(rows_bar)
        along = real(xp, weights_bar * self.model.weights)
        if is_complex(xp, rows[0].dtype):  # the first factor takes the phases of the others
            phases_bar = [xp.imag(xp.vecdot(u, bar)) for u, bar in zip(rows, bars, strict=True)]
            along = along + 1j * phases_bar[0]
            for n in range(1, len(rows)):
                excess = (phases_bar[0] - phases_bar[n])[..., None]
                bars[n] = bars[n] + excess * phase_gradient(xp, rows[n])
        bars = [
            bar + (along - xp.vecdot(u, bar))[..., None] * u
            for u, bar in zip(rows, bars, strict=True)
        ]
        if len(self.modes) == len(self.free) == 2 and not self.is_constrained:
            bars = self._through_svd(bars)
        return [bar * self._inverse(self.sizes)[..., None] for bar in bars]

    def _through_svd(self, bars: Sequence[Array]) -> list[Array]:
        """Add the Lagrange multipliers that keep both factors of a matrix orthogonal."""
        xp, (u, v) = self.xp, self.rows
        s_i, s_j = self.shares[..., :, None], self.shares[..., None, :]
        excess = s_i * (conj(xp, u) @ bars[0].mT) - s_j * (bars[1] @ adjoint(xp, v))
        left = over_gaps(xp, s_i * excess - s_j * adjoint(xp, excess), self.shares**2)
        right = over_gaps(xp, s_j * excess - s_i * adjoint(xp, excess), self.shares**2)
        return [bars[0] + left.mT @ u, bars[1] + right @ v]

    def _change(self, steps: Sequence[Array]) -> Array:
        """The change of the model's observed entries, to first order."""
        rows = [
            [step if n == m else self.rows[n] for m, step in zip(self.free, steps, strict=True)]
            for n in self.modes
        ]
        change = self._dense([self.xp.concat(parts, axis=-2) for parts in rows])
        return change if self.observed is None else change * self.observed

    def _hessian(self, matrices: Sequence[Array]) -> list[Array]:
        """Gauss-Newton's matrix and the ridge, less the residual's curvature, times the steps."""
        xp, steps = self.xp, dict(zip(self.free, matrices, strict=True))
        # Scale may pass between a component's factors for free. Penalizing that removes the
        # singularity, and changes nothing else, since no loss sees it.
        stretches = [xp.vecdot(self.rows[n], step) for n, step in steps.items()]
        mean = sum(stretches) / len(steps)
        bent = {n: conj(xp, step) * self.inverse_shares for n, step in steps.items()}
        products = []
        for (n, step), stretch, product in zip(
            steps.items(), stretches, self._gauss_newton(steps), strict=True
        ):
            product = product + self.ridge * step + (stretch - mean)[..., None] * self.rows[n]
            for m in steps.keys() - {n}:
                product -= self._curvature(n, m, bent[m])
            products.append(product)
        return products

    def _gauss_newton(self, steps: dict[int, Array]) -> list[Array]:
        """The MTTKRPs of the model's change. Without holes they need only Gram matrices."""
        if self.observed is not None:
            tree = DimensionTree(self.xp, self._change(list(steps.values())), self.modes)
            return [tree.mttkrp(self.conjugates, n) for n in steps]
        crossed = {n: self.conjugates[n] @ step.mT for n, step in steps.items()}
        products = []
        for n, step in steps.items():
            mixing = [self.grams_but[n, m] * crossed[m] for m in steps if m != n]
            own = self.grams_but[n, n] @ step
            products.append(own + sum(mixing[1:], mixing[0]) @ self.rows[n] if mixing else own)
        return products

    def _contract_pairs(self) -> dict[tuple[int, int], Array]:
        """The residual contracted with all but two factors, (..., R, I_m, I_n), where small."""
        xp, batch = self.xp, self.model.shape[: self.model.batch_dims]
        pairs = {}
        for m, n in itertools.combinations(self.free, 2):
            others = [k for k in self.modes if k not in (m, n)]
            moved = permute_modes(xp, self.residual, [*others, m, n])
            if others and self.model.rank <= _PAIR_SHARE * math.prod(moved.shape[len(batch) : -2]):
                merged = xp.reshape(moved, (*moved.shape[:-2], -1))
                tree = DimensionTree(xp, merged, range(len(others) + 1))
                pair = tree.mttkrp([*(self.conjugates[k] for k in others), None], len(others))
                pairs[m, n] = xp.reshape(pair, (*pair.shape[:-1], *moved.shape[-2:]))
                pairs[n, m] = pairs[m, n].mT
        return pairs

    def _curvature(self, n: int, m: int, rows: Array) -> Array:
        """The residual's MTTKRP for mode n, with `rows` in place of factor m."""
        if (m, n) in self.pairs:
            return (rows[..., None, :] @ self.pairs[m, n])[..., 0, :]
        return self.tree.mttkrp([*self.conjugates[:m], rows, *self.conjugates[m + 1 :]], n)
