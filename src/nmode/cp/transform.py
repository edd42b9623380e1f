"""Scores new slices with a CP model: one mode's update, solved to the end."""

import math
from typing import Any

import numpy as np

from nmode.algebra.arrays import adjoint, conj, moved_to, nonzero_or_one, real, real_dot
from nmode.algebra.norms import peak
from nmode.cp import ridge
from nmode.cp.problem import Equations, Problem
from nmode.cp.updates import Updates
from nmode.models.base import fit_rows
from nmode.models.cp import CPTensor
from nmode.models.info import FitInfo
from nmode.operands.intake import take_new_slices
from nmode_backends import Array

_MAX_ROUNDS = 200
# The residuals of real data are correlated, and mislead as this many times as much white noise.
_CORRELATED_NOISE = 12
# Rows that least squares knows better than this share of their variance are left to it, and so are
# those whose holes multiply its variance by less than this.
_DOUBTFUL, _INFLATION = 0.25, 4
_UNCORRELATED = 1e-3  # for models with fewer rows than components


@fit_rows.register
def _fit_rows(model: CPTensor, x_new: Any, mode: int, mask: Any) -> Array:
    info = model.info or FitInfo(None, True, 0)
    operand = take_new_slices(model, x_new, mode, mask)
    backend, xp = operand.backend, operand.xp
    with backend.computing(operand.device):
        arrays = (moved_to(a, backend, operand.device) for a in (model.weights, *model.factors))
        weights, *factors = (operand.stacked(array, model.batch_dims) for array in arrays)
        # The unknowns are the rows times `sizes`, beside factors of ordinary size.
        factors, sizes = [factor.mT for factor in factors], weights[..., None]
        is_normal = info.iterations and not info.fixed_modes
        for n in () if is_normal else set(range(len(factors))) - {mode}:
            largest = peak(backend, factors[n], (-1,))
            sizes, factors[n] = sizes * largest, factors[n] / largest
        factors[mode - 1] = xp.where(sizes == 0, 0, factors[mode - 1])
        sizes = nonzero_or_one(xp, sizes)

        problem = Problem(operand, [mode])
        update, (equations,) = Updates(problem, model.rank), problem.equations(factors, [mode])
        if np.any(info.ridge) and mode not in info.fixed_modes:
            root = ridge.beside(operand, np.sqrt(info.ridge).reshape(-1, *[1] * (sizes.ndim - 1)))
            spread = xp.abs(weights[..., None]) ** (1 / (len(factors) - len(info.fixed_modes)))
            penalty = (root * spread / xp.abs(sizes)) ** 2 * update.eye
            penalty = penalty[..., None, :, :] if equations.by_row else penalty
            equations = Equations(equations.gram + penalty, equations.mttkrp)
        if equations.by_row and info.error is not None and not _was_fit_to_holes(model, info):
            factors[mode] = factors[mode] * (sizes / peak(backend, sizes, (-2,)))
            equations = _with_prior(update, equations, factors, mode, info.error)
        rows = _solved(update, equations, mode in info.nonnegative)
        rows = rows * (xp.astype(operand.scale, rows.dtype, copy=False)[..., None, None] / sizes)
    return xp.reshape(rows.mT, (*model.shape[: model.batch_dims], -1, model.rank))


def _was_fit_to_holes(model: CPTensor, info: FitInfo) -> bool:
    """Whether the model's own ridge suits slices with holes."""
    return info.missing > ridge.FEW_HOLES * math.prod(model.shape)


def _with_prior(
    update: Updates, equations: Equations, factors: list[Array], mode: int, error: Any
) -> Equations:
    """Where holes leave a row ill determined, expect it to be like the rows of the model.

    That adds the noise's variance times the inverse of those rows' second moments.
    """
    operand, backend, xp, rows = update.problem.operand, update.backend, update.xp, factors[mode]
    whole: Array = math.prod(conj(xp, f) @ f.mT for n, f in enumerate(factors) if n != mode)
    moments = rows @ adjoint(xp, rows)
    spread = xp.sqrt(nonzero_or_one(xp, real_dot(xp, rows, rows)))
    spreads = xp.astype(spread[..., :, None] * spread[..., None, :], operand.dtype)
    precision = backend.inverse(moments / spreads + _UNCORRELATED * update.eye) / spreads
    squares = np.minimum(np.square(error), 0.9).reshape(*operand.batch, 1, 1)
    cells = math.prod(f.shape[-1] for n, f in enumerate(factors) if n != mode)
    noise = ridge.beside(operand, _CORRELATED_NOISE * squares / (1 - squares) / cells)
    prior = precision * (noise * real_dot(xp, whole, moments, axes=2)[..., None, None])

    def doubt(grams: Array) -> Array:  # the variance of least squares, over that of the rows
        inverses = backend.inverse(update.invertible(backend.detach(grams)))
        return real(xp, xp.sum(inverses * prior.mT[..., None, :, :], axis=(-2, -1)))

    ill = doubt(equations.gram) > xp.clip(_INFLATION * doubt(whole[..., None, :, :]), min=_DOUBTFUL)
    added = xp.where(ill[..., None, None], prior[..., None, :, :], xp.zeros_like(update.eye))
    return Equations(equations.gram + added, equations.mttkrp)


def _solved(update: Updates, equations: Equations, nonnegative: bool) -> Array:
    xp, zeros = update.xp, update.xp.zeros_like(equations.mttkrp)
    if nonnegative:
        equations = update.on_support(equations, _nonnegative_rows(update, equations))
    # Each pass removes the regularization's share of the last.
    rows = update.least_squares(equations, zeros, passes=3)
    return xp.where(rows > 0, rows, zeros) if nonnegative else rows


def _nonnegative_rows(update: Updates, equations: Equations) -> Array:
    """Non-negative least squares: HALS frees entries, and Newton steps settle the free ones."""
    backend, xp = update.backend, update.xp
    equations = Equations(*map(backend.detach, equations))
    rows = xp.zeros_like(equations.mttkrp)
    for _ in range(_MAX_ROUNDS):
        before, rows = rows, update.hals(equations, rows)
        step = update.least_squares(update.on_support(equations, rows), rows) - rows
        # Go as far towards the Newton point as keeps every entry non-negative.
        room = xp.where(rows + step < 0, rows / nonzero_or_one(xp, -step), xp.ones_like(rows))
        length = xp.min(room, axis=-2, keepdims=True)
        rows = xp.where((room == length) & (length < 1), xp.zeros_like(rows), rows + length * step)
        change, size = (real_dot(xp, part.mT, part.mT) for part in (rows - before, rows))
        if bool(xp.all((change <= update.problem.operand.eps * size) & (length[..., 0, :] == 1))):
            break
    return rows
