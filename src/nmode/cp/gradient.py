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
from typing import Any, cast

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
from nmode.constraints.combination import Combination, combinations
from nmode.cp.faces import face_of, in_own_units, loose, with_unit_columns
from nmode.cp.limits import Constraints
from nmode.cp.priors import balance
from nmode.cp.problem import Problem
from nmode.cp.ridge import beside
from nmode.models.cp import CPTensor
from nmode.models.info import FitInfo
from nmode.operands.base import Operand
from nmode.operands.in_memory import in_double
from nmode.operands.intake import Intake
from nmode.operands.masked import MaskedOperand
from nmode_backends import Array, backend_of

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
    holds = Constraints(fixed_modes=info.fixed_modes, constraints=info.constraints).holds_weights
    if holds:
        _check_no_shade(returned, info)

    def x_bar(gradients: Sequence[Array]) -> Array:
        operand = (widen and in_double(intake.operand)) or intake.operand
        bars = [operand.xp.astype(bar, operand.dtype, copy=False) for bar in gradients]
        held = returned.to(dtype=operand.dtype) if holds else None
        solution = _Solution(operand, model.to(dtype=operand.dtype), info, free, held)
        return solution.pullback(bars[0], [bar.mT for bar in bars[1:]], following)

    shown = returned if holds else model
    outputs = [shown.weights, *(shown.factors[n] for n in free)]
    weights, *tracked = model.backend.with_gradient(intake.tracked, outputs, x_bar)
    factors = [tracked.pop(0) if n in free else factor for n, factor in enumerate(model.factors)]
    if not holds:
        weights, factors = in_own_units(returned, weights, factors)
    return CPTensor(weights, factors, info=info, **intake.labels._asdict())


def _check_no_shade(model: CPTensor, info: FitInfo) -> None:
    """Steps are measured by how they change the model, which the shares of a zero one do not."""
    xp = model.backend.xp
    for factor, parts in zip(model.factors, info.constraints, strict=True):
        if not Combination(parts).sums_rows and bool(xp.any(xp.all(factor == 0, axis=-2))):
            raise ValueError("unmixing with a spectrum that is zero has no gradient; detach x")


class _Penalty:
    """Half a penalty to second order: φ(u) times its component's other sizes, to the same degree.

    Args:
        place: Which of the free modes' unit `rows` is u.
        seen: The root of the observed share.

    Attributes:
        pull: Its gradient with respect to the steps.
    """

    def __init__(self, part: Any, place: int, rows: list[Array], seen: Array, shares: Array):
        self.part, self.place, self.rows, self.degree = part, place, rows, part.degree
        self.xp = xp = backend_of(shares).xp
        self.gain = (seen * shares) ** self.degree * inverse_where(xp, shares > 0, shares) ** 2
        self.gradient = part._half_gradient(rows[place].mT).mT
        self.radial = xp.vecdot(self.gradient, rows[place])[..., None]  # degree · φ(u)
        pulls = [self.gradient if n == place else self.radial * u for n, u in enumerate(rows)]
        self.pull = [self.gain * shares * pull for pull in pulls]

    def hessian(self, steps: Sequence[Array]) -> list[Array]:
        """The product with its Hessian. φ is linear on its face, or quadratic."""
        xp, degree, own = self.xp, self.degree, steps[self.place]
        stretches = [
            xp.vecdot(u, step)[..., None] for u, step in zip(self.rows, steps, strict=True)
        ]
        others = sum(stretches) - stretches[self.place]
        growth = degree * (xp.vecdot(self.gradient, own)[..., None] + self.radial * others)
        products = [
            self.radial * (step - 2 * stretch * u) + growth * u
            for u, step, stretch in zip(self.rows, steps, stretches, strict=True)
        ]
        bend = (degree - 1) * self.part._half_gradient(own.mT).mT
        products[self.place] = bend + degree * others * self.gradient
        return [self.gain * product for product in products]


def _summed(*terms: Sequence[Array]) -> list[Array]:
    return [sum(parts[1:], parts[0]) for parts in zip(*terms, strict=True)]


def _times(numbers: Array, arrays: Array) -> Array:
    """Each item of a batch times its own number."""
    return numbers[(..., *[None] * (arrays.ndim - numbers.ndim))] * arrays


class _Solution:
    """The objective of a fit to x / scale, to second order around `model`.

    If the weights are `held`, that is the same model in its own units, which are those of the bars.
    """

    def __init__(
        self, operand: Operand, model: CPTensor, info: FitInfo, free: Sequence[int], held: Any
    ) -> None:
        backend, xp = operand.backend, operand.xp
        self.lengths = {
            n: xp.linalg.vector_norm(held.factors[n], axis=-2)[..., None] for n in free if held
        }
        self.backend, self.xp, self.model, self.free = backend, xp, model, free
        self.modes = range(len(model.factors))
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
        centering, self.gains = balance(operand, info, self.rows)
        self.problem = Problem(operand, free, centering=centering)
        # Scale passes between the modes until the ridge weighs as much in each, along these.
        self.radial = {n: self.problem.centered(n, self.rows[n]) for n in free}
        if centering:
            self.radial = {
                n: v / nonzero_or_one(xp, real_dot(xp, v, self.rows[n]))[..., None]
                for n, v in self.radial.items()
            }

        self.residual = self._dense(self.rows, -self.shares)
        self.observed = None
        if isinstance(operand, MaskedOperand):
            observed = permute_modes(xp, operand.observed, inverse_order(operand.order))
            self.observed = xp.reshape(observed, model.shape)
            self.residual *= self.observed
        self.residual += self._data()
        self.tree = DimensionTree(xp, self.residual, self.modes)
        combined = combinations(info.constraints, info.nonnegative)
        self.faces = [
            face_of(
                self.rows[n], self._movable(n, each), each, self.inverse_shares, self.lengths.get(n)
            )
            for n, each in ((n, combined.get(n) or Combination(())) for n in free)
        ]
        seen = beside(operand, np.sqrt(self.problem.observed_shares))
        seen = xp.reshape(seen, (*sizes.shape[:-1], 1, 1))
        self.penalties = [
            _Penalty(
                part, free.index(n), [self.rows[m] for m in free], seen, self.shares[..., None]
            )
            for n, each in combined.items()
            for part in each.penalties
        ]
        self.pairs = self._contract_pairs()

    def _data(self) -> Array:
        return self.xp.reshape(self.operand.project([None] * len(self.modes)), self.model.shape)

    def _inverse(self, values: Array) -> Array:
        return inverse_where(self.xp, self.alive, values)

    def _ridged(self, mode: int, step: Array) -> Array:
        """The ridge's Hessian times a step."""
        return self.ridge * self.gains[mode] * self.problem.centered(mode, step)

    def _dense(self, rows: Sequence[Array], weights: Array = None) -> Array:
        return CPTensor(weights, [matrix.mT for matrix in rows]).to_dense()

    def _movable(self, mode: int, each: Combination) -> Array:
        """Ones but for the entries that stay zero: dead, at their bound, held or unobserved."""
        movable = self.alive[..., None] & loose(self.rows[mode], each)
        if self.observed is not None and not (each.sums_rows or each.penalties):
            others = tuple(self.model.batch_dims + n for n in self.modes if n != mode)
            movable = movable & (self.xp.sum(self.observed, axis=others) != 0)[..., None, :]
            # At a minimum, only an entry that was held can be zero and have a slope.
            is_level = self.tree.mttkrp(self.conjugates, mode) == 0
            movable = movable & ((self.rows[mode] != 0) | is_level)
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

        pull = [self.shares[..., None] * self._ridged(n, self.rows[n]) for n in self.free]
        pulls = _summed(pull, *(each.pull for each in self.penalties))
        neighbours = ((n, (n + 1) % len(self.modes)) for n in self.free)
        slope = [
            self._curvature(n, m, self.conjugates[m]) - part
            for (n, m), part in zip(neighbours, pulls, strict=True)
        ]
        for face, part in zip(self.faces, slope, strict=True):
            face.lean(part)
        solve = partial(solve_hessian, self.backend, self._hessian, preconditioner, slope=slope)
        steps, through_ridge = solve(self._through_normal_form(weights_bar, rows_bar)), 0
        if following is not None:
            steps, through_ridge = self._with_chosen_ridge(steps, pull, solve(pulls), following)
        x_bar = self._change(steps) + through_ridge
        for each in self.penalties:  # its strength is relative to the data's norm
            x_bar -= _times((2 - each.degree) * self._dot(steps, each.pull), self._data())
        return x_bar

    def _dot(self, first: Sequence[Array], second: Sequence[Array]) -> Array:
        return sum(real_dot(self.xp, *pair, axes=2) for pair in zip(first, second, strict=True))

    def _with_chosen_ridge(
        self, steps: list[Array], pull: list[Array], shrinkage: list[Array], following: np.ndarray
    ) -> tuple[list[Array], Array]:
        """The steps, and what is added to their gradient, for a ridge that depends on the data.

        Its logarithm changes by `following` times that of the squared error, and by 2 − 2/N times
        that of the data's norm. The solution then moves against the ridge's `pull`, and that
        changes the error along `shrinkage`: the Hessian's inverse times all the penalties' pull.
        """
        xp, share = self.xp, beside(self.operand, following)
        weights = 1 if self.observed is None else nonzero_or_one(xp, self.observed)
        squares = real_dot(xp, self.residual, self.residual / weights, axes=len(self.modes))
        of_error = 2 * share / nonzero_or_one(xp, squares)
        log_bar = -self._dot(steps, pull) / (1 - of_error * self._dot(shrinkage, pull))
        steps = [a - _times(log_bar * of_error, b) for a, b in zip(steps, shrinkage, strict=True)]
        of_norm = _times(log_bar * (2 - 2 / len(self.free) - 2 * share), self._data())
        return steps, _times(log_bar * of_error, self.residual) + of_norm

    def _through_normal_form(self, weights_bar: Array, rows_bar: Sequence[Array]) -> list[Array]:
        """The gradient with respect to the steps, after which the model is normalized again."""
        xp, rows, bars = self.xp, [self.rows[n] for n in self.free], list(rows_bar)
        if self.lengths:
            gains = (self.lengths[n] * self._inverse(self.sizes)[..., None] for n in self.free)
            return [bar * gain for bar, gain in zip(bars, gains, strict=True)]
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
        """Gauss-Newton's matrix and the penalties', less the residual's, times the steps."""
        xp, steps = self.xp, dict(zip(self.free, matrices, strict=True))
        # Scale may pass between a component's factors for free. Penalizing that removes the
        # singularity, and changes nothing else, since no loss sees it. Where it cannot pass, the
        # ridge, which counts a component as if balanced, bends less along such steps.
        gauge = -2 * self.ridge if self.lengths else 1.0
        stretches = [xp.vecdot(self.radial[n], step) for n, step in steps.items()]
        mean = sum(stretches) / len(steps)
        bent = {n: conj(xp, step) * self.inverse_shares for n, step in steps.items()}
        products = []
        for (n, step), stretch, product in zip(
            steps.items(), stretches, self._gauss_newton(steps), strict=True
        ):
            product = product + self._ridged(n, step)
            product += gauge * (stretch - mean)[..., None] * self.radial[n]
            for m in steps.keys() - {n}:
                product -= self._curvature(n, m, bent[m])
            products.append(product)
        bends = [face.curvature(step) for face, step in zip(self.faces, matrices, strict=True)]
        return _summed(products, bends, *(each.hessian(matrices) for each in self.penalties))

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
