"""Plots that tell whether a fit can be trusted."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from nmode.analysis import RankSelection
from nmode.plot import canvas

_MAX_LINEAR_SWEEPS = 50


def convergence(model: Any, *, excess: bool = False, ax: Axes | None = None) -> Axes:
    """Draw the relative error after each sweep of a fit, with a line for each tensor of a batch.

    An axis is logarithmic if its range is wide. With `excess`, the error above the fit's least is
    drawn, always logarithmically, which shows swamps and the rate of convergence.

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
    errors, is_short = history.reshape(len(sweeps), -1), len(sweeps) <= _MAX_LINEAR_SWEEPS
    if excess:
        errors = np.where(errors > errors.min(axis=0), errors - errors.min(axis=0), np.nan)
    ax.plot(sweeps, errors, marker="." if is_short else "")
    ax.set(xlabel="sweep", ylabel="relative error" + " above the least" * excess)
    ax.ticklabel_format(axis="y", useOffset=False)
    if is_short or excess:
        canvas.whole_ticks(ax.xaxis)
    else:  # most of the fall is in the first sweeps
        ax.set_xscale("log")
        canvas.round_log_ticks(ax.xaxis)
    canvas.log_if_wide(ax, errors, 1 if excess else 5)
    return ax


def rank_choice(selection: RankSelection, *, axes: Any = None) -> np.ndarray:
    """Draw what `select_rank` found: errors on the first of two axes, diagnostics on the second.

    The best rank is shaded, and a dotted line marks another that predicts best. A negative core
    consistency is drawn as 0. Models without such diagnostics get only the first panel.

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

    agreement, consistency = 100 * column("agreement"), np.maximum(column("core_consistency"), 0)
    has_one = axes is None and np.isnan([agreement, consistency]).all()
    errors, *others = axes = canvas.panels(axes, 1 if has_one else 2, (4.0, 3.2))
    ranks, colors = [row.rank for row in selection.rows], canvas.colors(4)
    are_numbers = all(isinstance(rank, int) for rank in ranks)
    places, held_out = ranks if are_numbers else [*range(len(ranks))], column("held_out_error")
    errors.plot(places, column("error"), "s--", color=colors[0], label="fitted entries")
    style: dict[str, Any] = {"fmt": "o-", "color": colors[1], "label": "held out"}
    errors.errorbar(places, held_out, column("standard_error"), **style)
    errors.set_ylabel("relative error")
    canvas.log_if_wide(errors, [column("error"), held_out], 10)
    for trust in others:
        trust.plot(places, agreement, "s--", color=colors[2], label="agreement of halves")
        trust.plot(places, consistency, "o-", color=colors[3], label="core consistency")
        trust.set(ylabel="percent", ylim=(-5, 105))
    for ax in axes:
        for rank, place in zip(ranks, places, strict=True):
            if rank == selection.best:
                ax.axvspan(place - 0.2, place + 0.2, color="0.92", zorder=0)
            elif rank == selection.predictive:
                ax.axvline(place, color="0.6", linestyle=":", zorder=0)
        ax.set(xlabel="rank", xlim=(places[0] - 0.5, places[-1] + 0.5))
        if are_numbers:
            canvas.whole_ticks(ax.xaxis)
        else:
            canvas.label_ticks(ax.xaxis, ranks)
        ax.legend(frameon=False, fontsize="small", loc="lower left", bbox_to_anchor=(0, 1), ncols=2)
    return np.asarray(axes)
