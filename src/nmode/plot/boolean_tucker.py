"""The core of a Boolean Tucker model, with its groups by name."""

import textwrap
from typing import Any

import numpy as np

from nmode.models.boolean_tucker import BooleanTucker
from nmode.models.labels import axis_labels, mode_index
from nmode.plot import canvas

_NAMED = 6
_WIDTH = 30
_MAX_PANELS = 64


def groups(model: BooleanTucker, mode: int | str = -1, *, axes: Any = None) -> np.ndarray:
    """Draw which groups of a Boolean Tucker model go together: the slices of its core.

    Each group of `mode` has a panel, in which a mark joins a group of each other mode. The larger
    the mark, the more cells its block has. Groups are shown by their first members and their size.
    A matrix has one panel.

    Args:
        model: Of order 2 or 3. `factors` draws the members of all groups, at any order.
        mode: By number or by name.
        axes: One for each group of `mode`.

    Example:
        >>> import nmode
        >>> labels = [["cat", "fox"], ["hen"], ["eats", "hunts"]]
        >>> model = nmode.BooleanTucker([[[1]]], [[1, 1], [1], [1, 1]], mode_labels=labels)
        >>> nmode.plot.groups(model)[0].get_title()
        '0: eats, hunts (2)'
    """
    model = canvas.checked_model(model, BooleanTucker).to("numpy")
    if model.ndim not in (2, 3):
        raise ValueError(f"model must have 2 or 3 modes, got {model.ndim}; use nmode.plot.factors")
    mode, names = mode_index(model, mode), [_names(model, n) for n in range(model.ndim)]
    sizes = np.ix_(*(factor.sum(axis=0, dtype=float) for factor in model.factors))
    cells = model.core * np.prod(np.broadcast_arrays(*sizes), axis=0)
    down, across = (n for n in range(model.ndim) if n != mode or model.ndim == 2)
    slices = np.moveaxis(cells, mode, 0) if model.ndim == 3 else cells[None]
    if len(slices) > _MAX_PANELS:
        raise ValueError(f"mode must have at most {_MAX_PANELS} groups, got {len(slices)}")
    is_new, axes = axes is None, canvas.panels(axes, len(slices), (4.4, 2.4))
    for group, (ax, blocks) in enumerate(zip(axes, slices, strict=True)):
        # Only the groups that take part are shown, so that there is room for their names.
        rows, columns = np.flatnonzero(blocks.any(axis=1)), np.flatnonzero(blocks.any(axis=0))
        y, x = np.nonzero(shown := blocks[np.ix_(rows, columns)])
        ax.scatter(x, y, 15 + 135 * np.sqrt(shown[y, x] / (cells.max() or 1)), marker="s", zorder=2)
        ax.set(xlim=(-0.5, max(len(columns), 1) - 0.5), ylim=(max(len(rows), 1) - 0.5, -0.5))
        ax.grid(color="0.9")
        for axis, n, used in [(ax.yaxis, down, rows), (ax.xaxis, across, columns)]:
            style = {"rotation": 90 * (n == across), "fontsize": "x-small", **canvas.PLAIN}
            axis.set_ticks(range(len(used)), [names[n][g] for g in used], **style)
            axis.set_label_text(axis_labels(model, n)[0], **canvas.PLAIN)
        ax.set_title(names[mode][group] * (model.ndim == 3), fontsize="small", **canvas.PLAIN)
    if is_new:
        canvas.make_room(axes)
    return np.asarray(axes)


def _names(model: BooleanTucker, mode: int) -> list[str]:
    """For each group its number, its first members and its size."""
    labels, names = axis_labels(model, mode)[1], []
    for group, members in enumerate(model.factors[mode].T):
        first = ", ".join(map(canvas.short, labels[members][:_NAMED]))
        first = textwrap.shorten(
            first + " …" * int(members.sum() > _NAMED), _WIDTH, placeholder=" …"
        )
        names.append(f"{group}: {first} ({members.sum()})")
    return names
