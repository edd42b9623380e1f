"""Gradients of Tucker fits, taken at their solutions.

A factor U moves by dU = Z + U Ω. The tangent Z, orthogonal to U, moves the subspace, and depends
only on gaps between kept and discarded singular values. The rotation Ω keeps the core's slices
orthogonal. It matters only to a loss that looks at single columns, and ties leave it out.

As usual in reverse mode, `a_bar` is the gradient of the loss with respect to `a`.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from nmode.algebra.arrays import adjoint, is_complex, real_dot
from nmode.algebra.implicit import over_gaps, phase_gradient
from nmode.models.tucker import TuckerTensor
from nmode.operands.base import Operand
from nmode.operands.in_memory import in_double
from nmode.operands.intake import Intake
from nmode.operands.masked import MaskedOperand
from nmode.tucker.masked_hessian import MaskedHessian
from nmode.tucker.modes import Matrices, Modes
from nmode.tucker.point import Point, labelled, projected, unit_fit
from nmode.tucker.tangents import Hessian
from nmode_backends import Array


def with_hooi_gradient(
    intake: Intake, model: TuckerTensor, widen: bool, strengths: np.ndarray
) -> TuckerTensor:
    """Return the result of `hooi` as a function of `intake.tracked`.

    A fit that needed double precision has a Hessian that needs it too, and is given `widen`.
    With holes, `strengths` are those of its `Shrinkage`.
    """
    if intake.operand.missing:
        return _attach(intake, model, partial(_pullback_with_holes, model, strengths), widen)
    return _attach(intake, model, _optimal_pullback, widen)


def with_hosvd_gradient(
    intake: Intake, model: TuckerTensor, order: Sequence[int] | None
) -> TuckerTensor:
    """Return the result of `hosvd`, which truncated the modes in `order` or else all at once."""
    if order is None:
        return _attach(intake, model, _classic_pullback)
    return _attach(intake, model, partial(_sequential_pullback, order=order))


def _attach(
    intake: Intake, model: TuckerTensor, pullback: Callable[..., Array], widen: bool = False
) -> TuckerTensor:
    xp = intake.operand.xp
    given = {n: factor for n, factor in enumerate(model.factors) if factor is not None}

    def x_bar(gradients: Sequence[Array]) -> Array:
        operand = (widen and in_double(intake.operand)) or intake.operand
        # Subspaces do not depend on the scale, so they are differentiated at x / scale.
        scale = xp.astype(operand.scale, operand.dtype)[..., None, None]
        core_bar, *bars = (operand.stacked(bar, model.batch_dims) for bar in gradients)
        factors = {n: operand.stacked(factor, model.batch_dims) for n, factor in given.items()}
        scaled = {n: bar / scale for n, bar in zip(given, bars, strict=True)}
        gradient = pullback(operand, factors, core_bar, scaled)
        operand.forget()
        return xp.reshape(gradient, model.shape)

    outputs = [model.core, *given.values()]
    core, *tracked = model.backend.with_gradient(intake.tracked, outputs, x_bar)
    factors = [None if factor is None else tracked.pop(0) for factor in model.factors]
    return labelled(intake, Point(core, factors), model.info)


def _sequential_pullback(
    x: Operand, factors: Matrices, core_bar: Array, bars: Matrices, order: Sequence[int]
) -> Array:
    """Each step is the best fit of one mode to what the steps before it have left."""
    if not order:
        return core_bar
    step = {order[0]: factors[order[0]]}
    rest = projected(x, Modes(x).listed(step))
    rest_bar = _sequential_pullback(rest, factors, core_bar, bars, order[1:])
    return _optimal_pullback(x, step, rest_bar, bars)


def _classic_pullback(x: Operand, factors: Matrices, core_bar: Array, bars: Matrices) -> Array:
    """Each factor is the best fit of one mode to x itself."""
    modes, xp = Modes(x), x.xp
    x_bar = modes.expand(core_bar, factors)
    for n, factor in factors.items():
        others = modes.listed({m: u for m, u in factors.items() if m != n})
        bar = bars[n] + modes.contract(x.project(others), core_bar, n)
        shape = (*x.batch, *x.shape[:n], factor.shape[-1], *x.shape[n + 1 :])
        unused = xp.zeros(shape, dtype=x.dtype, device=x.device)
        x_bar = x_bar + _optimal_pullback(x, {n: factor}, unused, {n: bar})
    return x_bar


def _optimal_pullback(x: Operand, factors: Matrices, core_bar: Array, bars: Matrices) -> Array:
    """The gradient with respect to x, for factors that maximize the norm of the core."""
    modes = Modes(x)
    # A square factor only rotates, so its mode is left in the coordinates of x.
    square = {n: u for n, u in factors.items() if u.shape[-1] == u.shape[-2]}
    hessian = Hessian(x, {n: u for n, u in factors.items() if n not in square})
    core = modes.project(hessian.core, square)
    core_bar, bars = _through_rotations(modes, core, factors, core_bar, bars)
    core_bar = modes.expand(core_bar, square)
    if not hessian.factors:
        return core_bar
    pulls = zip(hessian.factors, hessian.pulled_by(core_bar), strict=True)
    tangents_bar = [bars[n] + pull for n, pull in pulls]
    return hessian.model_change(core_bar, hessian.solve(tangents_bar))


def _pullback_with_holes(
    model: TuckerTensor,
    strengths: np.ndarray,
    x: MaskedOperand,
    factors: Matrices,
    core_bar: Array,
    bars: Matrices,
) -> Array:
    fit = unit_fit(x, model)
    core_bar, bars = _through_rotations(Modes(x), fit.core, factors, core_bar, bars)
    return MaskedHessian(x, fit, strengths).pullback(core_bar, bars)


def _through_rotations(
    modes: Modes, core: Array, factors: Matrices, core_bar: Array, bars: Matrices
) -> tuple[Array, Matrices]:
    """The gradients before the core is made all-orthogonal and the columns' phases are fixed."""
    xp, total_bar, bars = modes.xp, core_bar, dict(bars)
    for n, factor in factors.items():
        rows = modes.unfold(core, n)
        through_core = rows @ adjoint(xp, modes.unfold(core_bar, n))
        if is_complex(xp, core.dtype):
            phases_bar = xp.imag(xp.linalg.diagonal(adjoint(xp, factor) @ bars[n] + through_core))
            bars[n] = bars[n] - phase_gradient(xp, factor.mT).mT * phases_bar[..., None, :]
        rotation_bar = adjoint(xp, factor) @ bars[n] + through_core
        gram_bar = over_gaps(xp, rotation_bar - adjoint(xp, rotation_bar), real_dot(xp, rows, rows))
        total_bar = total_bar + modes.fold(gram_bar @ rows, n, core)
    return total_bar, bars
