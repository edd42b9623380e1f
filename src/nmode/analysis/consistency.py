"""Core consistency: whether a CP model's components need no interactions."""

import math
from typing import Any

import numpy as np

from nmode.algebra.arrays import conj, real_dot
from nmode.algebra.norms import squared_norm
from nmode.algebra.products import multiply_modes
from nmode.analysis.arguments import cp_model, refuse_log_odds
from nmode.analysis.observations import views
from nmode.models.cp import CPTensor
from nmode.models.tucker import TuckerTensor
from nmode.operands.base import Operand
from nmode.operands.data import read_data
from nmode.operands.dense import DenseOperand
from nmode_backends import Array

# With holes the core's entries are coupled. Up to this many are solved for directly.
LARGEST_DIRECT_CORE = 1500
_MAX_STEPS = 300


def core_consistency(x: Any, model: Any, *, mask: Any = None) -> float:
    """Return, in percent, how close the best Tucker core for a CP model's factors is to diagonal.

    This is Bro and Kiers's diagnostic, 100 (1 - |G - I|^2 / R), where G is the least-squares core
    with the weights in the first factor, and I is the superdiagonal of ones that CP assumes. It
    is near 100 for a suitable model, and falls, often below 0, once there are too many components.
    If a factor has dependent columns, as when the rank is above a mode's size, G is the least of
    many cores, and even an exact model scores below 100.

    Args:
        x: The data. G is fitted to its observed entries only.
        model: A `CPTensor` or a `(weights, factors)` pair.
        mask: True where `x` was observed.

    Example:
        >>> import numpy as np, nmode
        >>> model = nmode.CPTensor(None, [np.eye(2)] * 3)
        >>> x = model.to_dense()
        >>> x[0, 1, 1] = 0.5
        >>> round(nmode.core_consistency(x, model), 6)
        87.5
    """
    model = cp_model(model)
    refuse_log_odds(model, "core_consistency")
    for operand, *_ in views(read_data(x, "x", mask, model)):
        with operand.backend.fitting(operand.device), np.errstate(all="ignore"):
            if math.isfinite(percent := consistency(operand, operand.scaled(model))):
                break
    return percent


def consistency(operand: Operand, model: CPTensor) -> float:
    """The core consistency of a model of `x / scale`.

    With factors U S V^H, G is x multiplied by V S^-1 U^H in each mode. Leaving out V changes no
    norm, and keeps the core from being larger than the data.
    """
    backend, factors = operand.backend, [model.factors[0] * model.weights, *model.factors[1:]]
    bases, values, directions = zip(*(truncated_svd(backend.xp, f) for f in factors), strict=True)
    gains = math.prod(1 / part[(..., *[None] * n)] for n, part in enumerate(reversed(values)))
    diagonal = CPTensor(None, directions).to_dense()
    if operand.missing:
        gradient = operand.residual(model).project(bases)
        difference = _correction(operand, bases, gradient, diagonal / gains) * gains
    else:
        difference = operand.project(bases) * gains - diagonal
    # |G - I|^2 is |difference|^2, plus the R - |diagonal|^2 of I that lies outside V.
    matched = squared_norm(backend, diagonal) - squared_norm(backend, difference)
    return min(100 * float(matched) / model.rank, 100.0)


def truncated_svd(xp: Any, matrix: Array) -> tuple[Array, Array, Array]:
    """U, S and V^H, with zero vectors and the value 1 where a singular value is only rounding."""
    u, values, vh = xp.linalg.svd(matrix, full_matrices=False)
    rounding = values[0] * (float(xp.finfo(values.dtype).eps) * matrix.shape[1])
    if bool(values[-1] > rounding):
        return u, values, vh
    kept = values > rounding
    return xp.where(kept, u, 0), xp.where(kept, values, 1), xp.where(kept[:, None], vh, 0)


def _correction(operand: Operand, bases: Any, gradient: Array, core: Array) -> Array:
    """What least squares on the observed entries adds to a core, given the projected residual.

    A ridge of the size of rounding sets to zero what those entries do not determine.
    """
    xp, shape, size = operand.xp, core.shape, math.prod(core.shape)
    ridge = 100 * operand.eps * operand.count / math.prod(operand.shape)
    right_side = xp.reshape(gradient - ridge * core, (size,))
    if size > LARGEST_DIRECT_CORE or not isinstance(operand, DenseOperand):
        return xp.reshape(_conjugate_gradients(operand, bases, shape, right_side, ridge), shape)
    pairs = [
        xp.reshape(conj(xp, u)[:, :, None] * u[:, None, :], (u.shape[0], -1)).mT for u in bases
    ]
    sums = multiply_modes(operand.backend, xp.astype(operand.seen(), operand.dtype), pairs)
    sums = xp.reshape(sums, tuple(rank for rank in shape for _ in range(2)))
    rows_first = (*range(0, sums.ndim, 2), *range(1, sums.ndim, 2))
    matrix = xp.reshape(xp.permute_dims(sums, rows_first), (size, size))
    matrix = matrix + ridge * xp.eye(size, dtype=operand.dtype, device=operand.device)
    return xp.reshape(operand.backend.solve(matrix, right_side[:, None]), shape)


def _conjugate_gradients(
    operand: Operand, bases: Any, shape: Any, residual: Array, ridge: float
) -> Array:
    """Solve those normal equations by passes over the data."""
    xp, of_data = operand.xp, operand.project(bases)
    solution, direction = xp.zeros_like(residual), residual
    squares = first = float(real_dot(xp, residual, residual))
    for _ in range(_MAX_STEPS):
        if squares <= operand.eps * first:
            break
        unit = direction / float(xp.linalg.vector_norm(direction))
        left = operand.residual(TuckerTensor(xp.reshape(unit, shape), bases)).project(bases)
        image = xp.reshape(of_data - left, (-1,)) + ridge * unit
        step = float(real_dot(xp, unit, residual)) / max(float(real_dot(xp, unit, image)), ridge)
        solution, residual = solution + step * unit, residual - step * image
        before, squares = squares, float(real_dot(xp, residual, residual))
        direction = residual + squares / before * direction
    return solution
