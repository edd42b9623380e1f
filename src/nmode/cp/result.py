"""Turns the runs of a fit into the model that a user gets."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nmode.algebra.arrays import real_dot
from nmode.cp.given import following, held_weights
from nmode.cp.knockout import SAME_ERROR
from nmode.cp.multistart import Multistart, Runs
from nmode.fitting.driver import read
from nmode.models.cp import CPTensor, normal_form
from nmode.models.info import FitInfo
from nmode.operands.base import Operand
from nmode.operands.intake import Intake
from nmode_backends import Array, Backend


def best_model(intake: Intake, fit: Multistart, runs: Runs) -> CPTensor:
    """For each tensor its best start, in normal form and in the user's units and batch shape."""
    return _model(intake, fit, runs, *_best(intake, fit, runs))


def current_model(intake: Intake, fit: Multistart, runs: Runs) -> CPTensor:
    """The same for a callback, which often reads only `info`: the rest is built on demand."""
    items, info = _best(intake, fit, runs)

    def build() -> CPTensor:
        with fit.operand.backend.fitting(fit.operand.device):
            return _model(intake, fit, runs, items, info)

    return CPTensor._deferred(info, build)


def best_items(runs: Runs, tensors: int) -> np.ndarray:
    """Which item is best for each tensor."""
    starts = runs.objectives.reshape(-1, tensors).argmin(axis=0)
    return np.asarray(starts * tensors + np.arange(tensors))


def _best(intake: Intake, fit: Multistart, runs: Runs) -> tuple[np.ndarray, FitInfo]:
    """Which item is best for each tensor, and the report on those."""
    operand, batch_shape, constraints = intake.operand, intake.batch_shape, fit.plan.constraints
    tensors = math.prod(batch_shape)
    objectives = runs.objectives.reshape(-1, tensors)
    items = best_items(runs, tensors)
    reached = objectives <= objectives.min(axis=0) * (1 + SAME_ERROR) + 1000 * operand.eps
    count, at_best = len(objectives), reached.sum(axis=0)
    if (race := fit.initialization.outcome) and fit.plan.starts == 1:
        count, at_best = race.starts, race.agreed
    at_best = np.reshape(at_best, batch_shape)
    if constraints.ridge is None:
        ridges = _in_users_units(fit, runs.ridges.sum(axis=0)[items], runs.errors[items])
        constraints = constraints._replace(
            ridge=ridges.reshape(batch_shape) if batch_shape else float(ridges[0])
        )
    info = runs.record.info(
        runs.errors,
        items.reshape(batch_shape),
        rounding=100 * operand.eps,
        missing=operand.missing,
        route=fit.initialization.route,
        starts=count,
        starts_at_best=at_best if batch_shape else int(at_best),
        **constraints._asdict(),
    )
    if runs.has_priors[items].any():
        centering = runs.centering[:, items].reshape(-1, *batch_shape)
        info = replace(info, centering=tuple(centering if batch_shape else centering.tolist()))
    if any(each.penalties for each in fit.problem.constraints.values()):
        norms = read([operand.scale])[0].reshape(batch_shape)
        info = replace(info, data_norm=norms if batch_shape else float(norms))
    if operand is not operand.unweighted:
        errors = _unweighted_errors(operand, runs.factors, items).reshape(batch_shape)
        info = replace(info, error=errors if batch_shape else float(errors))
    return items, info


def _unweighted_errors(operand: Operand, factors: list[Array], items: np.ndarray) -> np.ndarray:
    xp, plain, factors = operand.xp, operand.unweighted, _of_items(operand, factors, items)
    gains = xp.astype(operand.scale / plain.scale, operand.dtype)[..., None]
    model = CPTensor(gains * xp.ones_like(factors[0][..., 0]), [rows.mT for rows in factors])
    return np.asarray(np.sqrt(read([plain.squared_residual(model)])[0]))


def _of_items(operand: Operand, factors: list[Array], items: np.ndarray) -> list[Array]:
    if math.prod(factors[0].shape[:-2]) > len(items):
        chosen = operand.backend.from_numpy(items, operand.device)
        factors = [operand.xp.take(factor, chosen, axis=0) for factor in factors]
    return factors if operand.batch or factors[0].ndim == 2 else [f[0, ...] for f in factors]


def _in_users_units(fit: Multistart, ridges: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """The ridges that a fit chose. That of an exact fit is only rounding."""
    ridges = np.where(errors > fit.operand.eps**0.72, ridges, 0.0)
    if not ridges.any():
        return ridges
    whole, of_free = read([fit.operand.scale, fit.scale])
    with np.errstate(over="ignore"):
        ridges = (np.sqrt(ridges) * whole / of_free ** (1 / len(fit.problem.free))) ** 2
    return np.asarray(np.minimum(ridges, np.finfo(np.float64).max))


def _model(
    intake: Intake, fit: Multistart, runs: Runs, items: np.ndarray, info: FitInfo
) -> CPTensor:
    operand, batch_shape, xp = intake.operand, intake.batch_shape, fit.xp
    factors, init = _of_items(operand, runs.factors, items), fit.plan.init
    if isinstance(init, CPTensor) and info.iterations == 0 and not info.constraints:
        weights, factors = init.weights, list(init.factors)
    else:
        weights, factors = normalized(fit, factors)
        if isinstance(init, CPTensor):
            weights, factors = following(operand, fit.plan.constraints, weights, factors, init)
    if len(batch_shape) > 1:
        weights, *factors = (
            xp.reshape(a, (*batch_shape, *a.shape[1:])) for a in (weights, *factors)
        )
    return CPTensor(weights, intake.with_all_rows(factors), info=info, **intake.labels._asdict())


def normalized(fit: Multistart, rows: Sequence[Array]) -> tuple[Array, list[Array]]:
    """The weights and factors, in normal form, that rank-first factors of a fit stand for."""
    backend, xp, init = fit.operand.backend, fit.xp, fit.plan.init
    nonnegative, _, fixed_modes, constraints = fit.plan.constraints
    # A component that a ridge has shrunk to denormal numbers has no direction left.
    squares = math.prod(real_dot(xp, matrix, matrix) for matrix in rows)
    alive = xp.astype(squares > fit.operand.eps**4, fit.operand.dtype)[..., None]
    scalable = fit.problem.scalable
    factors = [(f * alive if n in scalable else f).mT for n, f in enumerate(rows)]
    if isinstance(init, CPTensor):
        factors = [init.factors[n] if n in fixed_modes else f for n, f in enumerate(factors)]
    if shares := fit.problem.shares:
        factors[scalable[0]] = shares.own_factor(rows[scalable[0]].mT)
        return held_weights(fit.problem, init, fit.plan.rank), factors
    weights = xp.ones_like(factors[0][..., 0, :])
    if len(factors) == 2 and not (nonnegative or fixed_modes or constraints):
        factors = _orthogonal(backend, *factors)
    weights, factors = normal_form(backend, weights, factors, fit.plan.constraints)
    return weights * xp.astype(fit.scale, weights.dtype)[..., None], factors


def _orthogonal(backend: Backend, left: Array, right: Array) -> list[Array]:
    """Of a matrix's many CP models the one that does not depend on the start: its SVD."""
    xp = backend.xp
    (left_basis, left_mix), (right_basis, right_mix) = xp.linalg.qr(left), xp.linalg.qr(right)
    u, values, vh = xp.linalg.svd(left_mix @ right_mix.mT, full_matrices=False)
    factors = [(left_basis @ u) * values[..., None, :], right_basis @ vh.mT]
    spare = left.shape[-1] - values.shape[-1]  # components that the shape has no room for
    if spare:
        return [
            xp.concat([new, old[..., :spare] * keep], axis=-1)
            for new, old, keep in zip(factors, (left, right), (0, 1), strict=True)
        ]
    return factors
