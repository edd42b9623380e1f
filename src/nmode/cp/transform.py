"""Scores new slices with a CP model: one mode's update, solved to the end."""

from typing import Any

from nmode import checks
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
    mode = checks.mode(mode, len(model.factors))
    info = model.info or FitInfo(None, True, 0)
    operand = take_new_slices(model, x_new, mode, mask)
    backend, xp = operand.backend, operand.xp

    def beside_data(array: Array) -> Array:
        array = xp.astype(moved_to(array, backend, operand.device), operand.dtype, copy=False)
        return xp.reshape(array, (*operand.batch, *array.shape[model.batch_dims :]))

    with backend.computing(operand.device):
        # The unknowns are the rows times `sizes`, beside factors whose largest entries are 1.
        factors = [beside_data(factor).mT for factor in model.factors]
        weights = sizes = beside_data(model.weights)
        for n in set(range(len(factors))) - {mode}:
            largest = peak(backend, factors[n], (-1,))
            sizes, factors[n] = sizes * largest[..., 0], factors[n] / largest
        alive = xp.astype(sizes != 0, operand.dtype)[..., None]
        sizes = nonzero_or_one(xp, sizes)[..., None]
        factors[mode - 1] = factors[mode - 1] * alive

        problem = Problem(operand, [mode])
        update = Updates(problem, model.rank)
        ((gram, mttkrp),) = problem.equations(factors, [mode])
        if info.ridge and mode not in info.fixed_modes:
            spread = xp.abs(weights[..., None]) ** (1 / (len(factors) - len(info.fixed_modes)))
            penalty = (info.ridge**0.5 * spread / xp.abs(sizes)) ** 2 * update.eye
            gram = gram + (penalty[..., None, :, :] if gram.ndim > mttkrp.ndim else penalty)
        equations, rows = Equations(gram, mttkrp), xp.zeros_like(mttkrp)
        if mode in info.nonnegative:
            equations = _on_support(update, equations, _nonnegative_rows(update, equations))
        for _ in range(3):  # each pass removes the regularization's share of the last
            rows = update.least_squares(equations, rows)
        if mode in info.nonnegative:
            rows = xp.where(rows > 0, rows, xp.zeros_like(rows))
        rows = rows * (xp.astype(operand.scale, rows.dtype)[..., None, None] / sizes)
    return xp.reshape(rows.mT, (*model.shape[: model.batch_dims], -1, model.rank))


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
