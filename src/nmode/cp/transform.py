"""Scores new slices with a CP model: one mode's update, solved to the end."""

from typing import Any

from nmode.algebra.arrays import moved_to, nonzero_or_one, real_dot
from nmode.algebra.norms import peak
from nmode.cp.problem import Equations, Problem
from nmode.cp.updates import Updates
from nmode.models.base import fit_rows
from nmode.models.cp import CPTensor
from nmode.models.info import FitInfo
from nmode.operands.intake import take_new_slices
from nmode_backends import Array

_MAX_ROUNDS = 200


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
        if info.ridge and mode not in info.fixed_modes:
            spread = xp.abs(weights[..., None]) ** (1 / (len(factors) - len(info.fixed_modes)))
            penalty = (info.ridge**0.5 * spread / xp.abs(sizes)) ** 2 * update.eye
            penalty = penalty[..., None, :, :] if equations.by_row else penalty
            equations = Equations(equations.gram + penalty, equations.mttkrp)
        rows = _solved(update, equations, mode in info.nonnegative)
        rows = rows * (xp.astype(operand.scale, rows.dtype, copy=False)[..., None, None] / sizes)
    return xp.reshape(rows.mT, (*model.shape[: model.batch_dims], -1, model.rank))


def _solved(update: Updates, equations: Equations, nonnegative: bool) -> Array:
    xp, zeros = update.xp, update.xp.zeros_like(equations.mttkrp)
    if nonnegative:
        equations = _on_support(update, equations, _nonnegative_rows(update, equations))
    # Each pass removes the regularization's share of the last.
    rows = update.least_squares(equations, zeros, passes=3)
    return xp.where(rows > 0, rows, zeros) if nonnegative else rows


def _on_support(update: Updates, equations: Equations, rows: Array) -> Equations:
    """Equations for each row in which the entries that are zero in `rows` stay zero."""
    support = update.xp.astype(rows > 0, rows.dtype)
    gram = equations.gram if equations.by_row else equations.gram[..., None, :, :]
    pairs = support.mT[..., :, None] * support.mT[..., None, :]
    return Equations(gram * pairs, equations.mttkrp * support)


def _nonnegative_rows(update: Updates, equations: Equations) -> Array:
    """Non-negative least squares: HALS frees entries, and Newton steps settle the free ones."""
    backend, xp = update.backend, update.xp
    equations = Equations(*map(backend.detach, equations))
    rows = xp.zeros_like(equations.mttkrp)
    for _ in range(_MAX_ROUNDS):
        before, rows = rows, update.hals(equations, rows)
        step = update.least_squares(_on_support(update, equations, rows), rows) - rows
        # Go as far towards the Newton point as keeps every entry non-negative.
        room = xp.where(rows + step < 0, rows / nonzero_or_one(xp, -step), xp.ones_like(rows))
        length = xp.min(room, axis=-2, keepdims=True)
        rows = xp.where((room == length) & (length < 1), xp.zeros_like(rows), rows + length * step)
        change, size = (real_dot(xp, part.mT, part.mT) for part in (rows - before, rows))
        if bool(xp.all((change <= update.problem.operand.eps * size) & (length[..., 0, :] == 1))):
            break
    return rows
