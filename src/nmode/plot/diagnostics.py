"""Plots that tell whether a fit can be trusted."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from nmode.analysis import RankSelection, slice_diagnostics
from nmode.models.cp import CPTensor
from nmode.models.labels import axis_labels, mode_index
from nmode.models.multilinear import MultilinearModel
from nmode.models.tucker import TuckerTensor
from nmode.plot import canvas
from nmode_backends import asarray

_NAMED_SLICES = 3


def convergence(model: MultilinearModel, *, ax: Axes | None = None) -> Axes:
    """Draw the relative error after each sweep of a fit, with a line for each tensor of a batch.

    Example:
        >>> import numpy as np, nmode
        >>> model = nmode.cp_als(np.arange(24).reshape(2, 3, 4), 1, tol=0, max_iter=3)
        >>> nmode.plot.convergence(model).lines[0].get_xdata()
        array([1, 2, 3])
    """
    history = np.array(getattr(getattr(model, "info", None), "history", ()))
    if not len(history):
        raise ValueError("model has no info.history; pass one that cp_als or hooi has fitted")
    ax, sweeps = canvas.panel(ax), np.arange(len(history)) + 1
    ax.plot(sweeps, history.reshape(len(sweeps), -1), marker="." if len(sweeps) <= 50 else "")
    ax.set(xlabel="sweep", ylabel="relative error")
    canvas.whole_ticks(ax.xaxis)
    canvas.log_if_wide(ax, history)
    return ax


def rank_choice(selection: RankSelection, *, axes: Any = None) -> np.ndarray:
    """Draw what `select_rank` found: errors on the first of two axes, diagnostics on the second.

    The chosen rank is shaded. A negative core consistency is drawn as 0.

    Example:
        >>> import numpy as np, nmode
        >>> selection = nmode.select_rank(np.ones((4, 4, 4)), [1])
        >>> nmode.plot.rank_choice(selection)[0].get_ylabel()
        'relative error'
    """
    if not isinstance(selection, RankSelection):
        raise TypeError(f"selection must come from select_rank, got {type(selection).__name__}")

    def column(field: str) -> np.ndarray:
        return np.array([getattr(row, field) for row in selection.rows])

    errors, trust = axes = canvas.panels(axes, 2, (4.0, 3.0))
    ranks, held_out, colors = column("rank"), column("held_out_error"), canvas.colors(4)
    errors.plot(ranks, column("error"), "s--", color=colors[0], label="fitted entries")
    errors.errorbar(
        ranks,
        held_out,
        column("standard_error"),
        fmt="o-",
        color=colors[1],
        label="held-out entries",
    )
    errors.set_ylabel("relative error")
    canvas.log_if_wide(errors, [column("error"), held_out])
    consistency = np.maximum(column("core_consistency"), 0)
    trust.plot(
        ranks, 100 * column("agreement"), "s--", color=colors[2], label="agreement of starts"
    )
    trust.plot(ranks, consistency, "o-", color=colors[3], label="core consistency")
    trust.set(ylabel="percent", ylim=(-5, 105))
    for ax in axes:
        ax.axvspan(selection.best - 0.2, selection.best + 0.2, color="0.92", zorder=0)
        ax.set_xlabel("rank")
        canvas.whole_ticks(ax.xaxis)
        ax.legend(frameon=False, fontsize="small")
    return np.asarray(axes)


def residuals(
    x: Any,
    model: MultilinearModel,
    mode: int | str = 0,
    *,
    mask: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw each slice's residual against its leverage, and name the most extreme slices.

    A slice high up is not explained by the model, and one far to the right has shaped it. See
    `slice_diagnostics`.

    Example:
        >>> import numpy as np, nmode
        >>> model = nmode.CPTensor(None, [np.ones(2), np.ones(3)])
        >>> nmode.plot.residuals(np.ones((2, 3)), model).get_xlabel()
        'leverage'
    """
    model = canvas.checked_model(model, CPTensor, TuckerTensor)
    mode = mode_index(model, mode)
    found = slice_diagnostics(x, model, mode, mask=mask)
    leverage, residual = asarray(found.leverage, "numpy"), asarray(found.residual, "numpy")
    ax, (name, labels) = canvas.panel(ax), axis_labels(model, mode)
    ax.scatter(leverage, residual, s=22, alpha=0.75, linewidths=0)
    ax.update_datalim([(0, 0)])
    ax.margins(0.1)
    ax.set(xlabel="leverage", ylabel="residual (root mean square)")
    ax.set_xlim(left=0)
    ax.set_ylim(bottom=0)
    ax.set_title(name, fontsize="medium", y=1, **canvas.PLAIN)
    points = np.column_stack([leverage, residual])
    place: dict[str, Any] = {"xytext": (0, 4), "textcoords": "offset points", "ha": "center"}
    for index in _extremes(points):
        text = canvas.short(labels[index])
        ax.annotate(text, tuple(points[index]), fontsize="small", **place, **canvas.PLAIN)
    return ax


def _extremes(points: np.ndarray) -> list[int]:
    """The points that are highest or farthest right, but for those whose names would overlap."""
    shown = np.flatnonzero(np.isfinite(points).all(axis=1))
    clearance = points[shown].max(axis=0, initial=0) * [0.15, 0.06]
    chosen: list[int] = []
    for index in shown[np.argsort(-points[shown, ::-1], axis=0)[:_NAMED_SLICES]].flat:
        if all(np.any(np.abs(points[index] - points[other]) > clearance) for other in chosen):
            chosen.append(int(index))
    return chosen
