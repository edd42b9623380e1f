"""Scores new slices with a CP model: one mode's update, solved to the end."""

import math
from typing import Any, cast

import numpy as np

from nmode.algebra.arrays import adjoint, conj, moved_to, nonzero_or_one, real, real_dot
from nmode.algebra.norms import peak
from nmode.constraints import Constraint, Sparse
from nmode.constraints.combination import Combination
from nmode.cp import ridge
from nmode.cp.als import Updates
from nmode.cp.faces import obstacle
from nmode.cp.priors import balance
from nmode.cp.problem import Problem
from nmode.cp.row_gradient import rows_with_gradient
from nmode.fitting.blocks import Equations
from nmode.models.base import fit_rows
from nmode.models.cp import CPTensor
from nmode.models.info import FitInfo
from nmode.operands.base import Operand
from nmode.operands.intake import take_new_slices
from nmode_backends import Array, Backend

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
        weights, *given = (operand.stacked(array, model.batch_dims) for array in arrays)
        # The unknowns are the rows times `sizes`, beside factors of ordinary size.
        factors, sizes = [factor.mT for factor in given], weights[..., None]
        is_normal = info.iterations and not (info.fixed_modes or info.constraints)
        for n in () if is_normal else set(range(len(factors))) - {mode}:
            largest = peak(backend, factors[n], (-1,))
            sizes, factors[n] = sizes * largest, factors[n] / largest
        factors[mode - 1] = xp.where(sizes == 0, 0, factors[mode - 1])
        sizes = nonzero_or_one(xp, sizes)

        problem = Problem(operand, [mode])
        update, (equations,) = Updates(problem, model.rank), problem.equations(factors, [mode])
        if np.any(info.ridge) and mode not in info.fixed_modes:
            equations = _with_ridge(update, equations, weights, given, sizes, info)
        norm, shares = operand.scale, None
        if info.data_norm is not None:
            norm = ridge.beside(operand, np.reshape(info.data_norm, operand.batch))
            pull, shares = _penalties_on(mode, operand, model, weights / norm[..., None], given)
            equations = update.with_diagonal(
                equations, pull * (norm[..., None] / sizes[..., 0]) ** 2
            )
        if equations.by_row and info.error is not None and not _was_fit_to_holes(model, info):
            factors[mode] = factors[mode] * (sizes / peak(backend, sizes, (-2,)))
            equations = _with_prior(update, equations, factors, mode, info.error)
        rows = update.solved(equations, mode in info.nonnegative)
        units = xp.astype(operand.scale, rows.dtype, copy=False)[..., None, None] / sizes
        rows = rows * units
        growth = rows.shape[-1] / given[mode].shape[-2]
        parts = [
            _imposed(part, growth) for part in (info.constraints[mode] if info.constraints else ())
        ]
        if not (own := Combination(filter(None, parts), mode in info.nonnegative)).is_plain:
            gains = xp.astype(operand.scale / norm, rows.dtype)[..., None, None]
            equations = Equations(equations.gram, equations.mttkrp * gains)
            rows = _constrained_rows(update, equations, rows, units / gains, own, shares)
    return xp.reshape(rows.mT, (*model.shape[: model.batch_dims], -1, model.rank))


def _with_ridge(
    update: Updates,
    equations: Equations,
    weights: Array,
    factors: list[Array],
    sizes: Array,
    info: FitInfo,
) -> Equations:
    """The equations under the ridge that the model's own rows were fitted with."""
    operand, xp, (mode,) = update.problem.operand, update.xp, update.problem.free
    root = ridge.beside(operand, np.sqrt(info.ridge).reshape(-1, *[1] * (sizes.ndim - 1)))
    spread = balanced_length(operand.backend, weights, factors, info, mode)
    centering, gains = balance(operand, info, [factor.mT for factor in factors])
    ridges = (root * spread / xp.abs(sizes)) ** 2 * gains[mode]
    gram, mttkrp = update.with_diagonal(equations, ridges[..., 0])
    if centering:
        mean = centering[mode] * xp.sum(factors[mode].mT, axis=-1, keepdims=True)
        scale = xp.astype(operand.scale, sizes.dtype)[..., None, None]
        seen = operand.backend.from_numpy(
            ~operand.unobserved_slices()[mode], operand.device, sizes.dtype
        )
        mttkrp = mttkrp + ridges * mean * sizes / scale * seen[..., None, :]
    return Equations(gram, mttkrp)


def balanced_length(
    backend: Backend, weights: Array, factors: list[Array], info: FitInfo, mode: int
) -> Array:
    """What the columns of `mode` are multiplied by where the ridge is least, as (..., R, 1)."""
    xp, free = backend.xp, [n for n in range(len(factors)) if n not in info.fixed_modes]
    lengths = {n: xp.linalg.vector_norm(factors[n], axis=-2) for n in free if info.constraints}
    norms = xp.abs(weights) * math.prod(lengths.values())
    own = nonzero_or_one(xp, lengths[mode]) if lengths else 1.0
    return (norms ** (1 / len(free)) / own)[..., None]


def _penalties_on(
    mode: int, operand: Operand, model: CPTensor, weights: Array, factors: list[Array]
) -> tuple[Array, Array]:
    """`Problem.seen_from` as it was in the model's fit. `weights` are relative to its data."""
    xp, info = operand.xp, cast(FitInfo, model.info)
    lengths = [nonzero_or_one(xp, xp.linalg.vector_norm(f, axis=-2)) for f in factors]
    observed = 1 - info.missing / math.prod(model.shape)
    norms = xp.abs(weights) * math.prod(lengths) * math.sqrt(observed)
    pull = norms * 0
    for n, parts in enumerate(info.constraints):
        for part in (part for part in parts if part.degree and n != mode):
            unit = factors[n] / lengths[n][..., None, :]
            pull = pull + part.degree / 2 * part.penalty(unit) * norms**part.degree
    return pull / lengths[mode] ** 2, norms / lengths[mode]


def _imposed(part: Constraint, growth: float) -> Constraint | None:
    """What binds new rows, of which there are `growth` times as many as the model has."""
    if isinstance(part, Sparse):  # a row's threshold must not depend on how many come with it
        return Sparse(part.strength * math.sqrt(growth))
    return part if part.degree else part._for_new_rows()


def _constrained_rows(
    update: Updates,
    equations: Equations,
    rows: Array,
    units: Array,
    constraints: Combination,
    sizes: Array,
) -> Array:
    """The best `rows` that meet the constraints. They are the equations' unknowns times `units`."""
    backend, xp, equations = update.backend, update.xp, equations.in_units(1 / units)
    is_tracked = backend.tracks_gradient(rows)
    if is_tracked and (reason := obstacle(constraints.parts)):
        raise ValueError(f"transform under {reason} has no gradient; detach x_new and the model")
    plain, rows = Equations(*map(backend.detach, equations)), backend.detach(rows)
    plain_sizes = None if sizes is None else backend.detach(sizes)
    for _ in range(_MAX_ROUNDS):
        before, rows = rows, update.constrained(plain, rows, constraints, plain_sizes)
        if bool(xp.max(xp.abs(rows - before)) <= update.eps**0.7 * xp.max(xp.abs(rows))):
            break
    return rows_with_gradient(equations, rows, constraints, sizes) if is_tracked else rows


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
