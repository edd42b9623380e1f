"""How well a model suits its data: core consistency, and residuals and leverage by slice."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from nmode.algebra.arrays import is_complex, moved_to, nonzero_or_one, real_dot
from nmode.algebra.norms import squared_norm
from nmode.analysis.arguments import cp_model, refuse_batch
from nmode.analysis.observations import Observations, observe, operand_of
from nmode.models.cp import CPTensor
from nmode.models.labels import aligned_with_mask, mode_index
from nmode.models.tucker import TuckerTensor
from nmode.operands.base import Operand
from nmode_backends import Array


def core_consistency(x: Any, model: Any, *, mask: Any = None) -> float:
    """Return, in percent, how close the best Tucker core for a CP model's factors is to diagonal.

    This is Bro and Kiers's diagnostic, 100 (1 - |G - I|^2 / R), where G is the least-squares core
    with the weights in the first factor, and I is the superdiagonal of ones that CP assumes. It
    is near 100 for a suitable model, and falls, often below 0, once there are too many components.
    If a factor has dependent columns, as when the rank is above a mode's size, G is the least of
    many cores, and even an exact model scores below 100.

    Args:
        x: The data. Its missing entries are filled in from the model.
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
    observations = observe(*aligned_with_mask(x, mask, model, "x"))
    with observations.backend.fitting(observations.operand.device):
        return consistency(observations, for_operand(model, observations.operand))


def consistency(observations: Observations, model: CPTensor) -> float:
    """The core consistency of a model of `x / scale`.

    With factors U S V^H, G is x multiplied by V S^-1 U^H in each mode. Leaving out V changes no
    norm, and keeps the core from being larger than the data.
    """
    operand, xp = observations.operand, observations.xp
    bases, directions = [], []
    for factor in (model.factors[0] * model.weights, *model.factors[1:]):
        u, values, vh, kept = _truncated_svd(xp, factor)
        bases.append(u * (kept / nonzero_or_one(xp, values)))
        directions.append(vh * kept[:, None])
    diagonal = CPTensor(None, directions).to_dense()
    if operand.missing:
        residual = operand_of(observations.residual(model))
        difference = residual.project(bases) * xp.astype(residual.scale, operand.dtype)
    else:
        difference = operand.project(bases) - diagonal
    # |G - I|^2 is |difference|^2, plus the R - |diagonal|^2 of I that lies outside V.
    matched = squared_norm(operand.backend, diagonal) - squared_norm(operand.backend, difference)
    return min(100.0, 100 * float(matched) / model.rank)


def _truncated_svd(xp: Any, matrix: Array) -> tuple[Array, Array, Array, Array]:
    """U, S and V^H, and ones for the singular values that are more than rounding."""
    u, values, vh = xp.linalg.svd(matrix, full_matrices=False)
    kept = values > values[0] * (float(xp.finfo(values.dtype).eps) * matrix.shape[1])
    return u, values, vh, xp.astype(kept, values.dtype)


@dataclass(frozen=True, eq=False)
class SliceDiagnostics:
    """One value for each slice along a mode, in arrays beside the data.

    Attributes:
        mode: The mode, counted from 0.
        residual: The root mean square of the slice's residual, in the units of the data, over its
            observed entries; NaN if it has none.
        leverage: From 0 to 1, how much the slice determines its own fit: the diagonal of the
            projector onto the mode's factor. The sum is the factor's rank.
        observed: The number of observed entries.
        mode_name: The name of the mode, if the data or the model has one.
        labels: The labels of its slices, likewise.
    """

    mode: int
    residual: Array
    leverage: Array
    observed: Array
    mode_name: str | None
    labels: np.ndarray | None


def slice_diagnostics(
    x: Any, model: Any, mode: int | str = 0, *, mask: Any = None
) -> SliceDiagnostics:
    """Return the residual and the leverage of each slice along a mode, to find outliers.

    A slice with a large residual does not follow the model. One with a leverage near 1 has bent
    the model to itself, and may have a small residual for that reason.

    Args:
        x: The data.
        model: A `CPTensor`, a `TuckerTensor` or a `(weights, factors)` pair.
        mode: The mode, by number or by name.
        mask: True where `x` was observed.

    Example:
        >>> import numpy as np, nmode
        >>> model = nmode.CPTensor(None, [np.ones(4), np.ones(2), np.ones(2)])
        >>> x = model.to_dense()
        >>> x[2] += 3
        >>> found = nmode.slice_diagnostics(x, model)
        >>> found.residual.round(6), found.leverage.round(6)
        (array([0., 0., 3., 0.]), array([0.25, 0.25, 0.25, 0.25]))
    """
    model = model if isinstance(model, TuckerTensor) else cp_model(model)
    refuse_batch(model, "model")
    observations = observe(*aligned_with_mask(x, mask, model, "x"))
    operand, xp = observations.operand, observations.xp
    names = model.mode_names or observations.labels.mode_names
    labels = model.mode_labels or observations.labels.mode_labels
    with operand.backend.fitting(operand.device):
        model = for_operand(model, operand, names)
        mode = mode_index(model, mode)
        squares, observed = observations.slice_squares(model, mode)
        means = squares / xp.where(observed == 0, math.nan, xp.astype(observed, squares.dtype))
        leverage = _leverage(xp, model, mode)
        residual = xp.astype(xp.sqrt(means) * operand.scale, leverage.dtype)
    name, slice_labels = names[mode] if names else None, labels[mode] if labels else None
    return SliceDiagnostics(mode, residual, leverage, observed, name, slice_labels)


def _leverage(xp: Any, model: CPTensor | TuckerTensor, mode: int) -> Array:
    factor = model.factors[mode]
    if factor is None:
        return xp.abs(xp.ones(model.shape[mode], dtype=model.dtype, device=model.device))
    peaks = xp.max(xp.abs(factor), axis=0)
    u, _, _, kept = _truncated_svd(xp, factor / nonzero_or_one(xp, peaks))
    return real_dot(xp, u, u * kept)


def for_operand(model: Any, operand: Operand, mode_names: Any = None) -> Any:
    """The model of `x / scale`, in the type and on the device of the data."""
    xp = operand.xp
    if model.shape != operand.shape:
        raise ValueError(f"model must have the shape of x, {operand.shape}, got {model.shape}")
    if is_complex(model.backend.xp, model.dtype) and not is_complex(xp, operand.dtype):
        raise TypeError("model is complex and x is real; pass x as a complex array")

    def beside(array: Array) -> Array:
        array = array if nearby else moved_to(array, operand.backend, operand.device)
        return xp.astype(operand.backend.detach(array), operand.dtype, copy=False)

    nearby = model.backend is operand.backend and model.device == operand.device
    factors = [None if factor is None else beside(factor) for factor in model.factors]
    first = beside(model.weights if isinstance(model, CPTensor) else model.core)
    numbers = xp.concat([part for part in (first, *factors) if part is not None], axis=None)
    if not bool(xp.all(xp.isfinite(numbers))):
        raise ValueError("model must hold finite numbers, got NaN or inf")
    scaled = first / xp.astype(operand.scale, operand.dtype)
    return model._of(scaled, factors, None, mode_names, None)
