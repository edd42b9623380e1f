"""Plots of what a model holds."""

from collections.abc import Sequence
from datetime import date
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib import dates
from matplotlib.axes import Axes

from nmode.algebra import multi_mode_product, unfold
from nmode.models.boolean import BooleanModel
from nmode.models.cp import CPTensor
from nmode.models.labels import axis_labels, mode_index
from nmode.models.tucker import TuckerTensor
from nmode.plot import canvas
from nmode_backends import asarray

_MAX_BARS = 48
_MAX_LEGEND = 10
_MAX_LINEAR_RANK = 40


def factors(
    model: Any, modes: Sequence[int | str] | int | str | None = None, *, axes: Any = None
) -> np.ndarray:
    """Draw the factor of each mode against its labels, one component to a color.

    Numbers and dates get lines, and other labels bars, or dots where either would be a blur.
    Imaginary parts are dashed or crosses, and a Boolean factor is an image.
    The weights of a CP model are not multiplied in.

    Args:
        model: A CP, Tucker or Boolean model.
        modes: Numbers or names. By default all modes that have a factor.
        axes: One for each mode.

    Example:
        >>> import nmode
        >>> model = nmode.CPTensor(None, [[1.0, 2.0], [3.0, 4.0]], mode_names=["site", "day"])
        >>> [ax.get_xlabel() for ax in nmode.plot.factors(model)]
        ['site', 'day']
    """
    model = canvas.checked_model(model, CPTensor, TuckerTensor, BooleanModel)
    present = [mode for mode, factor in enumerate(model.factors) if factor is not None]
    given = present if modes is None else np.ravel(np.array(modes, dtype=object))
    chosen = [mode_index(model, mode) for mode in given]
    if not chosen or not set(chosen) <= set(present):
        raise ValueError(f"modes must be among those with a factor, {present}, got {chosen}")
    is_new, axes = axes is None, canvas.panels(axes, len(chosen))
    palette = canvas.colors(max(model.factors[mode].shape[1] for mode in chosen))
    drawn = []
    for ax, mode in zip(axes, chosen, strict=True):
        name, labels = axis_labels(model, mode)
        factor = asarray(model.factors[mode], "numpy")
        drawn.append(_draw_factor(ax, factor, labels, palette))
        ax.set_xlabel(name, **canvas.PLAIN)
    handles = max(drawn, key=len)
    if 0 < len(handles) <= _MAX_LEGEND:
        numbers = [str(r) for r in range(len(handles))]
        place = {"loc": "upper left", "bbox_to_anchor": (1, 1), "title_fontsize": "small"}
        canvas.legend(axes[-1], handles, numbers, title="component", **place)
    if is_new:
        canvas.make_room(axes)
    return np.asarray(axes)


def _draw_factor(ax: Axes, factor: np.ndarray, labels: np.ndarray, palette: list[Any]) -> list[Any]:
    """Draw one factor; return an artist for each component."""
    if factor.dtype == bool:
        ax.imshow(factor.T, cmap="Blues", vmin=0, vmax=1.2, aspect="auto")
        ax.set_ylabel("component")
        canvas.whole_ticks(ax.yaxis)
        canvas.label_ticks(ax.xaxis, labels)
        return []
    ax.axhline(0, color="0.85", linewidth=0.8, zorder=0)
    if labels.dtype.kind in "iufM" or all(isinstance(label, date) for label in labels):
        return _curves(ax, factor, labels, palette)
    canvas.label_ticks(ax.xaxis, labels)
    if factor.size > _MAX_BARS or np.iscomplexobj(factor):
        return _lines(ax, np.arange(len(factor)), factor, palette, joined=False)
    width = 0.8 / factor.shape[1]
    left = np.arange(len(factor)) - 0.4
    return [
        ax.bar(left + r * width, column, width, align="edge", color=palette[r])
        for r, column in enumerate(factor.T)
    ]


def _curves(ax: Axes, factor: np.ndarray, labels: np.ndarray, palette: list[Any]) -> list[Any]:
    order = np.argsort(labels)
    labels, factor = labels[order], factor[order]
    is_blur = len(factor) > _MAX_BARS and np.diff(factor, axis=0).std() > 0.7 * factor.std()
    lines = _lines(ax, labels, factor, palette, joined=not is_blur)
    if labels.dtype.kind in "MO":
        zone = getattr(labels[0], "tzinfo", None)
        locator = dates.AutoDateLocator(zone, minticks=3, maxticks=7)  # type: ignore[no-untyped-call]
        ax.xaxis.set_major_locator(locator)
        ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator, zone))  # type: ignore[no-untyped-call]
    elif labels.dtype.kind != "f":
        canvas.whole_ticks(ax.xaxis)
    return lines


def _lines(ax: Axes, x: Any, factor: np.ndarray, palette: list[Any], joined: bool) -> list[Any]:
    real, imaginary = ("o-" if len(x) <= 20 else "-", "--") if joined else ("o", "x")
    lines = []
    for column, color in zip(factor.T, palette, strict=False):
        lines += ax.plot(x, column.real, real, color=color, markersize=3 if len(x) < 100 else 1.5)
        if np.iscomplexobj(column):
            ax.plot(x, column.imag, imaginary, color=color, markersize=3, linewidth=1)
    return lines


def spectra(model: TuckerTensor, *, ax: Axes | None = None) -> Axes:
    """Draw the singular values of each unfolding of a Tucker model, to choose its ranks.

    Those of the data itself are the ones of `nmode.hosvd(x, x.shape)`.

    Example:
        >>> import numpy as np, nmode
        >>> model = nmode.TuckerTensor(np.diag([3.0, 2.0]), [np.eye(2), None])
        >>> nmode.plot.spectra(model).lines[0].get_ydata()
        array([3., 2.])
    """
    model = canvas.checked_model(model, TuckerTensor)
    ax, model = canvas.panel(ax), model.to("numpy")
    # Orthonormal factors change no singular value, so only the R of each factor's QR counts.
    triangles = [None if f is None else np.linalg.qr(f, mode="r") for f in model.factors]
    core, modes = multi_mode_product(model.core, triangles), range(model.ndim)
    values = [np.linalg.svdvals(unfold(core, mode)) for mode in modes]
    lines = [
        ax.plot(np.arange(len(v)) + 1, v, marker=marker, markersize=4, fillstyle="none", lw=1)[0]
        for v, marker in zip(values, cycle("os^D"))
    ]
    ax.set(xlabel="rank", ylabel="singular value")
    canvas.whole_ticks(ax.xaxis)
    if max(model.ranks) > _MAX_LINEAR_RANK:  # the first few values matter most
        ax.set_xscale("log")
        canvas.round_log_ticks(ax.xaxis)
    canvas.log_if_wide(ax, np.concatenate(values))
    canvas.legend(ax, lines, [axis_labels(model, mode)[0] for mode in modes], loc="upper right")
    return ax
