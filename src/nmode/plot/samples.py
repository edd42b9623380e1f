"""Plots with a point for each sample: scores, and residuals against leverage."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from nmode import checks
from nmode.analysis import explained_variance, slice_diagnostics
from nmode.analysis.quantiles import checked_level, chi_square_ratio
from nmode.models.cp import CPTensor
from nmode.models.labels import axis_labels, mode_index
from nmode.models.tucker import TuckerTensor
from nmode.plot import canvas
from nmode.plot.classes import Classes
from nmode_backends import asarray

_NAMED_EXTREMES, _NAMED_OUTLIERS = 3, 8
_LIMIT: dict[str, Any] = {"color": "0.5", "linestyle": "--", "linewidth": 0.9, "zorder": 0}


def scores(
    model: Any,
    components: tuple[int, int] = (0, 1),
    mode: int | str = 0,
    *,
    x: Any = None,
    classes: Any = None,
    level: float = 0.99,
    ax: Axes | None = None,
) -> Axes:
    """Draw the samples in the plane of two components, and name those outside Hotelling's ellipse.

    Args:
        model: A real CP or Tucker model.
        components: The two columns of the factor.
        mode: The mode of the samples.
        x: The data, to label the axes with the variance that they explain.
        classes: The class of each sample, which gets its color.
        level: The share of normally distributed scores that the ellipse holds.

    Example:
        >>> import numpy as np, nmode
        >>> nmode.plot.scores(nmode.CPTensor(None, [np.eye(2)] * 3)).get_ylabel()
        'component 1'
    """
    model, level = canvas.checked_model(model, CPTensor, TuckerTensor), checked_level(level)
    mode, pair = mode_index(model, mode), checks.one_or_more(components)
    factor = None if model.factors[mode] is None else asarray(model.factors[mode], "numpy")
    if factor is None or np.iscomplexobj(factor) or len(pair) != 2:
        raise ValueError(f"scores needs two components of a real factor, got {pair} of mode {mode}")
    pair = [checks.index(r, factor.shape[1], mode, "components") for r in pair]
    shares = None if x is None else explained_variance(x, model, mode).components
    groups = None if classes is None else Classes.of(classes, model, mode)
    ax, points, (name, labels) = canvas.panel(ax), factor[:, pair], axis_labels(model, mode)
    _scatter(ax, points, groups, name)
    for axis, r in zip((ax.xaxis, ax.yaxis), pair, strict=True):
        axis.set_label_text(f"component {r}" + (f" ({shares[r]:.1%})" if shares else ""))
    if (size := len(points)) > 3:
        ratio, centered = chi_square_ratio(level, 2, size - 3), points - points.mean(axis=0)
        radius = math.sqrt(ratio / (1 + ratio) * (size - 1) / size)
        white, lengths, directions = np.linalg.svd(centered, full_matrices=False)
        circle = np.exp(2j * np.pi * np.linspace(0, 1, 200)).view(float).reshape(-1, 2)
        ax.plot(*(points.mean(axis=0) + radius * circle * lengths @ directions).T, **_LIMIT)
        distances = np.linalg.norm(white, axis=1)
        _name(ax, points, np.argsort(-distances)[: np.sum(distances > radius)], labels)
    return ax


def residuals(
    x: Any,
    model: Any,
    mode: int | str = 0,
    *,
    mask: Any = None,
    reference: Any = None,
    level: float = 0.99,
    classes: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw each slice's residual against its leverage, with control limits, and name the extremes.

    A slice high up is not explained by the model, and one far to the right is extreme within it.
    `x` may be new slices; see `slice_diagnostics`. Its `reference` is drawn in gray.

    Example:
        >>> import numpy as np, nmode
        >>> model = nmode.CPTensor(None, [np.ones(2), np.ones(3)])
        >>> nmode.plot.residuals(np.ones((2, 3)), model).get_xlabel()
        'leverage'
    """
    model = canvas.checked_model(model, CPTensor, TuckerTensor)
    found = slice_diagnostics(x, model, mode, mask=mask, reference=reference, level=level)
    points, name = _points(found), found.mode_name or f"mode {found.mode}"
    labels = np.arange(len(points)) if found.labels is None else found.labels
    of_slices = CPTensor(None, [np.ones(len(points))], mode_labels=[found.labels])
    groups = None if classes is None else Classes.of(classes, of_slices, 0)
    ax, limits = canvas.panel(ax), np.array([found.leverage_limit, found.residual_limit])
    _scatter(ax, points, groups, name)
    if found._reference is not None:
        fitted = _points(found._reference)
        ax.scatter(fitted[:, 0], fitted[:, 1], 12, color="0.8", linewidths=0, zorder=0)
    for draw, limit in zip((ax.axvline, ax.axhline), limits, strict=True):
        if math.isfinite(limit):
            draw(limit, **_LIMIT)
    ax.update_datalim([(0, 0), np.nan_to_num(limits, posinf=0)])
    ax.autoscale_view()
    ax.set(xlabel="leverage", ylabel="residual (root mean square)")
    ax.set_xlim(left=0)
    ax.set_ylim(bottom=0)
    shown = np.flatnonzero(np.isfinite(points).all(axis=1))
    extremes = shown[np.argsort(-points[shown, ::-1], axis=0)[:_NAMED_EXTREMES]].ravel()
    excess = np.fmax.reduce(points[found.outliers] / np.where(limits, limits, 1), axis=1)
    outliers = found.outliers[np.argsort(-excess)]
    _name(ax, points, outliers if len(outliers) else extremes, labels)
    return ax


def _points(found: Any) -> np.ndarray:
    return np.column_stack([asarray(part, "numpy") for part in (found.leverage, found.residual)])


def _scatter(ax: Axes, points: np.ndarray, classes: Classes | None, title: str) -> None:
    area, colors = 22 if len(points) < 200 else 12, classes.colors if classes else None
    ax.scatter(points[:, 0], points[:, 1], area, color=colors, alpha=0.8, linewidths=0)
    ax.margins(0.08)
    ax.set_title(title, fontsize="medium", y=1, **canvas.PLAIN)
    if classes:
        canvas.side_legend(ax, classes.handles, classes.names, None)


def _name(ax: Axes, points: np.ndarray, indices: np.ndarray, labels: np.ndarray) -> None:
    """Name the first few of these points, but for those whose names would overlap."""
    spans, named = np.ptp([ax.get_xlim(), ax.get_ylim()], axis=1), list[int]()
    place: dict[str, Any] = {"xytext": (0, 4), "textcoords": "offset points", "ha": "center"}
    for index in indices[:_NAMED_OUTLIERS]:
        text = canvas.short(labels[index])
        clearance = spans * [0.02 * (len(text) + 1), 0.05]
        if all(np.any(np.abs(points[index] - points[other]) > clearance) for other in named):
            named.append(index)
            ax.annotate(text, tuple(points[index]), fontsize="small", **place, **canvas.PLAIN)
