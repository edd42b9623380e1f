"""How well a model suits its data: core consistency, and residuals and leverage by slice."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from nmode import checks
from nmode.algebra.arrays import is_double, nonzero_or_one, real_dot
from nmode.algebra.norms import in_range, squared_norm
from nmode.analysis.arguments import cp_model, refuse_batch
from nmode.analysis.observations import observe, unchecked
from nmode.models.cp import CPTensor
from nmode.models.foreign import own_model
from nmode.models.multilinear import MultilinearModel
from nmode.models.tucker import TuckerTensor
from nmode.operands.base import Operand
from nmode.operands.data import read_data
from nmode.operands.intake import Intake
from nmode_backends import Array, ready_backend


def _views(x: Any, mask: Any, model: Any) -> Iterator[Intake]:
    """The data unchecked, if it is a plain array, and then with its holes and its scale found.

    The second is needed only if a result from the first is NaN or out of range.
    """
    if mask is None and ready_backend([x]):
        checks.tensor_shape(x.shape)
        yield unchecked(x)
    yield observe(read_data(x, "x", mask, model), None)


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
    for operand, *_ in _views(x, mask, model):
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
    bases, values, directions = zip(*(_truncated_svd(backend.xp, f) for f in factors), strict=True)
    gains = math.prod(1 / part[(..., *[None] * n)] for n, part in enumerate(reversed(values)))
    diagonal = CPTensor(None, directions).to_dense()
    # With holes filled in from the model, G - I is the core of the residual.
    data = operand.residual(model) if operand.missing else operand
    difference = data.project(bases) * gains - (0 if operand.missing else diagonal)
    # |G - I|^2 is |difference|^2, plus the R - |diagonal|^2 of I that lies outside V.
    matched = squared_norm(backend, diagonal) - squared_norm(backend, difference)
    return min(100 * float(matched) / model.rank, 100.0)


def _truncated_svd(xp: Any, matrix: Array) -> tuple[Array, Array, Array]:
    """U, S and V^H, with zero vectors and the value 1 where a singular value is only rounding."""
    u, values, vh = xp.linalg.svd(matrix, full_matrices=False)
    rounding = values[0] * (float(xp.finfo(values.dtype).eps) * matrix.shape[1])
    if bool(values[-1] > rounding):
        return u, values, vh
    kept = values > rounding
    return xp.where(kept, u, 0), xp.where(kept, values, 1), xp.where(kept[:, None], vh, 0)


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
    model = own_model(model)
    model = model if isinstance(model, TuckerTensor) else cp_model(model)
    refuse_batch(model, "model")
    for data in _views(x, mask, model):
        operand, xp = data.operand, data.operand.xp
        names = model.mode_names or data.labels.mode_names
        with operand.backend.fitting(operand.device), np.errstate(all="ignore"):
            scaled, index = operand.scaled(model), checks.mode(mode, model.ndim, names=names)
            squares, observed = operand.slice_squares(scaled, index)
            leverage = _leverage(xp, scaled, index)
            residual = xp.sqrt(squares / xp.astype(observed, squares.dtype)) * operand.scale
        if in_range(operand.backend, xp.sum(squares), is_double(xp, operand.dtype)):
            break
    residual = xp.astype(residual, leverage.dtype)
    labels = model.mode_labels or data.labels.mode_labels
    name, slice_labels = names[index] if names else None, labels[index] if labels else None
    return SliceDiagnostics(index, residual, leverage, observed, name, slice_labels)


def _leverage(xp: Any, model: MultilinearModel, mode: int) -> Array:
    factor = model.factors[mode]
    if factor is None:
        return xp.abs(xp.ones(model.shape[mode], dtype=model.dtype, device=model.device))
    peaks = xp.max(xp.abs(factor), axis=0)
    u, _, _ = _truncated_svd(xp, factor / nonzero_or_one(xp, peaks))
    return real_dot(xp, u, u)
