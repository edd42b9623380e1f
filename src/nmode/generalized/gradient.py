"""The gradient of a generalized fit with respect to its data, taken at its solution."""

from collections.abc import Sequence
from typing import Any

from nmode.algebra.arrays import inverse_order, permute_modes
from nmode.algebra.implicit import solve_hessian
from nmode.algebra.mttkrp import DimensionTree
from nmode.fitting.blocks import times
from nmode.generalized.intake import dense_term
from nmode.generalized.objective import Objective
from nmode.losses import Loss
from nmode.models.cp import CPTensor
from nmode.operands.base import Operand
from nmode_backends import Array

# Keeps the preconditioner bounded where components are dependent. It does not bias the solution.
_DAMPING = 1e-3


def obstacle(operand: Operand, loss: Loss, ridge: float | None) -> str | None:
    """What follows the data in a way that has no derivative, and how to fix it in place."""
    if loss._is_open:
        name, (parameter,) = type(loss).__name__, vars(loss)
        return f"gcp with an estimated {parameter} (set it with nmode.losses.{name}({parameter}))"
    if ridge is None and not loss._has_link and (operand.missing or not loss.nonnegative):
        return "gcp with penalties that follow the noise (set ridge to a number)"
    return None


def pullback(objective: Objective, factors: Sequence[Array], bars: Sequence[Array]) -> Array:
    """The gradient with respect to x, from those with respect to the free `factors`."""
    problem, term = objective.problem, dense_term(objective.problem.operand)
    xp, free, modes, wide = term.xp, problem.free, range(len(factors)), term.wide
    factors, bars = ([xp.astype(rows, wide) for rows in part] for part in (factors, bars))

    def in_users_order(stored: Array) -> Array:
        return xp.astype(permute_modes(xp, stored, inverse_order(term.order)), wide)

    def dense(rows: Sequence[Array]) -> Array:
        return CPTensor(None, [matrix.mT for matrix in rows]).to_dense()

    def replaced(mode: int, step: Array) -> list[Array]:
        return [step if n == mode else rows for n, rows in enumerate(factors)]

    def change(steps: Sequence[Array]) -> Array:
        """That of the model, to first order."""
        terms = zip(*map(replaced, free, steps), strict=True)
        return dense([xp.concat(parts) for parts in terms])

    weights = 1 if term.weights is None else in_users_order(term.weights)
    weights = weights * objective.scale / objective.unit
    x, m = in_users_order(term.x), objective.scale * dense(factors)
    slope, bend, mixed = (weights * part for part in _derivatives(xp, objective.loss, x, m))
    bend, residual = bend * objective.scale, DimensionTree(xp, slope, modes)

    ridge = 0.0 if problem.ridge is None else 2 * float(problem.ridge)
    gradients = [residual.mttkrp(factors, n) + ridge * factors[n] for n in free]
    # An entry that a slope holds at zero is infinitely stiff, and one without a slope is free.
    tiny = xp.finfo(wide).smallest_normal ** 0.4
    diagonals = [
        ridge + float(n in problem.nonnegative) * xp.abs(gradient) / (xp.abs(factors[n]) + tiny)
        for n, gradient in zip(free, gradients, strict=True)
    ]

    def hessian(steps: Sequence[Array]) -> list[Array]:
        tree, pairs = (
            DimensionTree(xp, bend * change(steps), modes),
            [*zip(free, steps, strict=True)],
        )
        return [
            tree.mttkrp(factors, n)
            + diagonal * step
            + sum(residual.mttkrp(replaced(k, other), n) for k, other in pairs if k != n)
            for (n, step), diagonal in zip(pairs, diagonals, strict=True)
        ]

    eye, inverses = xp.eye(factors[0].shape[0], dtype=wide, device=term.device), []
    for rows, diagonal in zip(objective.hessians(factors, free), diagonals, strict=True):
        rows = xp.astype(rows, wide) * (1 + _DAMPING * eye) + (diagonal.mT[:, :, None] + tiny) * eye
        inverses.append(term.backend.inverse(rows))
    steps = solve_hessian(
        term.backend, hessian, lambda v: [*map(times, inverses, v)], bars, gradients
    )
    return -mixed * change(steps)


def _derivatives(xp: Any, loss: Loss, x: Array, m: Array) -> tuple[Array, Array, Array]:
    """A loss's slope in m, and by central differences the slope's derivatives in m and in x."""

    def slope(x: Array, m: Array) -> Array:
        return loss.evaluate(xp, x, m)[1]

    share, tiny = xp.finfo(m.dtype).eps ** (1 / 3), xp.finfo(m.dtype).smallest_normal ** 0.4
    m = m + tiny  # a rate may be zero where x is
    in_m = share * (m if loss.nonnegative else xp.mean(xp.abs(m)))
    in_x = share * (x + m if loss.nonnegative else xp.mean(xp.abs(x))) + tiny
    return (
        slope(x, m),
        (slope(x, m + in_m) - slope(x, m - in_m)) / (2 * in_m),
        (slope(x + in_x, m) - slope(x - in_x, m)) / (2 * in_x),
    )
