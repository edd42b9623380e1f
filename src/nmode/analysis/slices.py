"""Residuals and leverage by slice, with the control limits past which a slice is an outlier."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from nmode import checks
from nmode.algebra.arrays import adjoint, is_double, moved_to, nonzero_or_one, real_dot
from nmode.algebra.norms import in_range
from nmode.analysis.arguments import multilinear_model, refuse_log_odds
from nmode.analysis.consistency import truncated_svd
from nmode.analysis.observations import views
from nmode.analysis.quantiles import checked_level, chi_square_ratio, student
from nmode.analysis.refits import with_rows
from nmode.analysis.subsets import are_others, resized
from nmode.measures import norm
from nmode.models.multilinear import MultilinearModel
from nmode.operands.data import Data, read_data
from nmode_backends import Array, asarray

# Most slices of the fitted data cannot have this many times the residual that the fit reported.
_OTHER_DATA = 1.5
# Without the fitted data the spread of residuals is unknown, and the limit is twice their size.
_ROUGH_LIMIT = 2.0
# The median absolute deviation of a normal sample, and its efficiency, in standard deviations'.
_MAD, _MAD_EFFICIENCY = 0.6745, 0.37


@dataclass(frozen=True, eq=False)
class SliceDiagnostics:
    """One value for each slice along a mode, in arrays beside the data.

    Attributes:
        mode: The mode, counted from 0.
        residual: The root mean square of the slice's residual, in the units of the data, over its
            observed entries; NaN if it has none.
        leverage: a (AᴴA)⁺ aᴴ, for the slice's row a and the mode's factor A. For the fitted slices
            it is from 0 to 1, and tells how much each determines its own fit.
        observed: The number of observed entries.
        mode_name: The name of the mode, if the data or the model has one.
        labels: The labels of its slices, likewise.
        scores: The rows of the slices in the mode's factor.
        is_new: Whether the slices were taken as new, and so scored by `transform`.
        level: The share of ordinary slices that each limit is meant to pass.
    """

    mode: int
    residual: Array
    leverage: Array
    observed: Array
    mode_name: str | None
    labels: np.ndarray | None
    scores: Array
    is_new: bool
    level: float
    _model: MultilinearModel = field(repr=False)
    _reference: "SliceDiagnostics | None" = field(default=None, repr=False)

    @cached_property
    def leverage_limit(self) -> float:
        """Hotelling's limit, for rows that are drawn from a normal distribution."""
        if self.scores is None or (size := self._model.shape[self.mode]) <= self.scores.shape[1]:
            return math.inf
        rank = self.scores.shape[1]
        ratio = chi_square_ratio(self.level, rank, size - rank + self.is_new)
        return ratio if self.is_new else ratio / (1 + ratio)

    @cached_property
    def residual_limit(self) -> float:
        """The limit from the residuals of the fitted slices, which a few outliers do not move.

        The cube roots of their squares are about normal (Wilson and Hilferty 1931). Their center
        and spread come from medians, and the spread is at least that of white noise.
        """
        fitted = self._reference if self.is_new else self
        rounding = math.sqrt(self._model.backend.xp.finfo(self._model.dtype).eps)
        floor = rounding * _root_mean_square(self._model)
        if fitted is None:
            return max(_ROUGH_LIMIT * _reported_residual(self._model), floor)
        residual, observed = (asarray(a, "numpy") for a in (fitted.residual, fitted.observed))
        roots = residual[observed > 0].astype(float) ** (2 / 3)
        center = np.median(roots)
        of_noise = center * math.sqrt(2 / 9 / np.median(observed[observed > 0]))
        spread = max(np.median(np.abs(roots - center)) / _MAD, of_noise)
        quantile = student(self.level, max(_MAD_EFFICIENCY * len(roots), 1))
        limit = float(max(center + quantile * spread, 0) ** 1.5)
        if self.is_new:  # the other factors have absorbed some noise of the fitted slices only
            others = [f for n, f in enumerate(self._model.factors) if n != self.mode]
            share = sum(math.prod(f.shape) for f in others if f is not None) / observed.sum()
            limit /= 1 - min(share, 0.5)
        return max(limit, floor)

    @cached_property
    def outliers(self) -> np.ndarray:
        """On the host, the indices of the slices that are past either limit."""
        residual, leverage = (asarray(a, "numpy") for a in (self.residual, self.leverage))
        return np.flatnonzero((residual > self.residual_limit) | (leverage > self.leverage_limit))


def slice_diagnostics(
    x: Any,
    model: Any,
    mode: int | str = 0,
    *,
    mask: Any = None,
    reference: Any = None,
    level: float = 0.99,
) -> SliceDiagnostics:
    """Return the residual and the leverage of each slice along a mode, to find outliers.

    A slice with a large residual does not follow the model. One with a large leverage is extreme
    within it: if it was fitted it has bent the model, and may have a small residual for that.

    Args:
        x: The data of the model, or new slices along `mode`. Those are known by their number, by
            their labels, or by the model's rows being far from fitting most of them.
        model: A CP or Tucker model, or a `(weights, factors)` pair.
        mode: The mode, by number or by name.
        mask: True where `x` was observed.
        reference: The data that the model was fitted to, if `x` is new. It sets `residual_limit`,
            which is otherwise only twice the residual that the fit reported.
        level: The share of ordinary slices that each control limit is meant to pass.

    Example:
        >>> import numpy as np, nmode
        >>> model = nmode.CPTensor(None, [np.ones(4), np.ones(2), np.ones(2)])
        >>> x = model.to_dense()
        >>> x[2] += 3
        >>> found = nmode.slice_diagnostics(x, model)
        >>> found.residual.round(6), found.leverage.round(6), found.outliers
        (array([0., 0., 3., 0.]), array([0.25, 0.25, 0.25, 0.25]), array([2]))
    """
    model, level, data = multilinear_model(model), checked_level(level), read_data(x, "x", mask)
    refuse_log_odds(model, "slice_diagnostics")
    index = checks.mode(mode, model.ndim, names=model.mode_names or data.labels.mode_names)
    data = read_data(data, "x", None, model, index)
    if reference is None and not _has_other_slices(data, model, index):
        found = _diagnosed(read_data(data, "x", None, model), model, index, level)
        if _may_be_fitted_data(found, model):
            return found
    fitted = None if reference is None else slice_diagnostics(reference, model, index, level=level)
    if fitted is not None and fitted.is_new:
        raise ValueError("reference must be the data that the model was fitted to")
    return _diagnosed(data, model, index, level, model.transform(data, index), fitted)


def _has_other_slices(data: Data, model: MultilinearModel, mode: int) -> bool:
    shape = tuple(data.values.shape if hasattr(data.values, "shape") else np.shape(data.values))
    if shape != model.shape:
        return len(shape) == model.ndim and resized(shape, mode, model.shape[mode]) == model.shape
    own, known = (part and part[mode] for part in (data.labels.mode_labels, model.mode_labels))
    return are_others(own, known)


def _may_be_fitted_data(found: SliceDiagnostics, model: MultilinearModel) -> bool:
    if model.info is None or found.scores is None:
        return True
    observed, residual = (asarray(a, "numpy") for a in (found.observed, found.residual))
    # At worst, all of the model's norm is in the observed entries.
    reported = _reported_residual(model) * math.sqrt(math.prod(model.shape) / observed.sum())
    rounding = float(np.finfo(residual.dtype).eps) ** 0.4 * _root_mean_square(model)
    return not np.median(residual[observed > 0]) > _OTHER_DATA * reported + rounding


def _root_mean_square(model: MultilinearModel) -> float:
    return float(norm(model.detach())) / math.sqrt(math.prod(model.shape))


def _reported_residual(model: MultilinearModel) -> float:
    """The root mean square that `info.error` stands for in a least-squares fit, or NaN."""
    error = getattr(model.info, "error", None)
    if error is None or error >= 1:
        return math.nan
    return _root_mean_square(model) * float(error) / math.sqrt(1 - error**2)


def _diagnosed(
    data: Data,
    model: MultilinearModel,
    mode: int,
    level: float,
    new_rows: Array | None = None,
    reference: SliceDiagnostics | None = None,
) -> SliceDiagnostics:
    is_new, fitted = new_rows is not None, model
    if new_rows is not None:
        fitted = with_rows(model.to(new_rows), new_rows, mode)
    for view in views(data):
        operand, xp = view.operand, view.operand.xp
        with operand.backend.fitting(operand.device), np.errstate(all="ignore"):
            scaled = operand.scaled(fitted)
            squares, observed = operand.slice_squares(scaled, mode)
            residual = xp.sqrt(squares / xp.astype(observed, squares.dtype)) * operand.scale
            factor = rows = scaled.factors[mode]
            if is_new:
                known = moved_to(model.detach().factors[mode], operand.backend, operand.device)
                factor = xp.astype(known, rows.dtype)
            leverage = xp.ones_like(residual) if rows is None else _leverage(xp, factor, rows)
        if in_range(operand.backend, xp.sum(squares), is_double(xp, operand.dtype)):
            break
    real_type = xp.float64 if operand.is_double else xp.float32
    residual, leverage = xp.astype(residual, real_type), xp.astype(leverage, real_type)
    names = model.mode_names or data.labels.mode_names
    labels = (None if is_new else model.mode_labels) or data.labels.mode_labels
    known = names[mode] if names else None, labels[mode] if labels else None
    return SliceDiagnostics(
        mode, residual, leverage, observed, *known, rows, is_new, level, model, reference
    )


def _leverage(xp: Any, factor: Array, rows: Array) -> Array:
    peaks = nonzero_or_one(xp, xp.max(xp.abs(factor), axis=0))
    white, values, vh = truncated_svd(xp, factor / peaks)
    if rows is not factor:
        white = (rows / peaks) @ adjoint(xp, vh) / values
    return real_dot(xp, white, white)
