"""Boolean models drawn over their data."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from nmode import checks
from nmode.models.boolean import BooleanClustering, BooleanCP, as_boolean
from nmode.models.labels import axis_labels
from nmode.operands.coo.tensor import SparseTensor
from nmode.operands.data import in_memory, read_data
from nmode.plot import canvas
from nmode_backends import asarray, get_backend

_MAX_PIXELS = 200
_MAX_NAMED = 24
_MAX_DETAILED, _MAX_PANELS = 12, 144


def clusters(x: Any, model: BooleanCP, which: Any = None, *, axes: Any = None) -> np.ndarray:
    """Draw each cluster's slices on top of each other, reordered so that its block comes first.

    The darker a cell, the more of the slices have a one there. The model's block is outlined.
    Rows and columns that are empty and outside the block are left out; beyond 200, neighbors
    share a pixel. The slices of a `BooleanCP` are those along its last mode.

    Args:
        x: The data, dense or sparse, of order 3.
        model: Its Boolean model.
        which: The clusters to draw; by default all. More than 12 get small panels, on which rows
            and columns are counted but not named.
        axes: One for each of them.

    Example:
        >>> import nmode
        >>> model = nmode.BooleanClustering([[0, 1], [1, 1], [1, 1, 1]])
        >>> nmode.plot.clusters(model.to_dense(), model)[0].get_title()
        'cluster 0: 3 slices'
    """
    model = canvas.checked_model(model, BooleanCP)
    if model.ndim != 3:
        raise ValueError(f"model must have 3 modes, got {model.ndim}; use nmode.plot.factors")
    ones, factors = _ones(x, model), model.to("numpy").factors
    mode = getattr(model, "mode", 2)
    across = [n for n in range(3) if n != mode]
    which = range(model.rank) if which is None else checks.one_or_more(which)
    chosen = [checks.index(c, model.rank, mode, "which") for c in which]
    if not 1 <= len(chosen) <= _MAX_PANELS:
        raise ValueError(f"which must name 1 to {_MAX_PANELS} clusters, got {len(chosen)}")
    is_new, is_small = axes is None, len(chosen) > _MAX_DETAILED
    axes = canvas.panels(axes, len(chosen), (1.7, 1.75) if is_small else (3.6, 3.4))
    for c, ax in zip(chosen, axes, strict=True):
        members = factors[mode][:, c]
        cells, count = ones[across][:, members[ones[mode]]], int(members.sum())
        blocks = [factors[n][:, c] for n in across]
        orders = _draw_cluster(ax, cells, blocks, count)
        if is_small:
            ax.set(xticks=[], yticks=[])
            ax.spines[:].set(visible=True, color="0.8")
            sizes = [" × ".join(map(str, s)) for s in (map(np.sum, blocks), map(len, orders))]
            ax.set_xlabel(" of ".join(sizes), fontsize="small", color="0.3", labelpad=3)
        else:
            _name_axes(ax, model, across, orders)
        title = _title(model, mode, c, members, 22 if is_small else 32)
        ax.set_title(title, fontsize="small", y=1, pad=4, **canvas.PLAIN)
    if is_new and is_small:
        rows, columns = (axis_labels(model, n)[0] for n in across)
        axes[0].figure.supylabel(rows, **canvas.PLAIN)
        axes[0].figure.supxlabel(columns, **canvas.PLAIN)
    elif is_new:
        canvas.make_room(axes)
    return np.asarray(axes)


def _name_axes(ax: Axes, model: BooleanCP, modes: list[int], orders: list[np.ndarray]) -> None:
    for axis, n, order in zip((ax.yaxis, ax.xaxis), modes, orders, strict=True):
        name, labels = axis_labels(model, n)
        axis.set_label_text(name, **canvas.PLAIN)
        if len(order) <= _MAX_NAMED:
            canvas.label_ticks(axis, labels[order])
        else:
            axis.set_ticks([])
            axis.set_label_text(f"{name} ({len(order)})")


def _title(model: BooleanCP, mode: int, cluster: int, members: np.ndarray, width: int) -> str:
    kind = "cluster" if isinstance(model, BooleanClustering) else "component"
    title = f"{kind} {cluster}: {members.sum()} slice{'s' * int(members.sum() != 1)}"
    labels = model.mode_labels and model.mode_labels[mode]
    if labels is None:
        return title
    names = ", ".join(map(str, labels[members][:12]))
    if members.sum() == 1:
        return f"{title}\n{canvas.short(names, width)}"
    return f"{title}\n{names if len(names) <= width else names[: width - 1] + '…'}"


def _ones(x: Any, model: BooleanCP) -> np.ndarray:
    """The coordinates of the ones of `x`, on the host. A hole is none."""
    x, numpy = in_memory(read_data(x, like=model).values), get_backend("numpy")
    x = x.filled(0) if isinstance(x, np.ma.MaskedArray) else x
    x = x.to("numpy") if isinstance(x, SparseTensor) else asarray(x, "numpy")
    if x.shape != model.shape:
        raise ValueError(f"x must have the model's shape {model.shape}, got {x.shape}")
    values = x.values if isinstance(x, SparseTensor) else x
    ones = as_boolean(numpy, np.where(values == values, values, False), "x")
    return np.asarray(x.coords[:, ones] if isinstance(x, SparseTensor) else np.nonzero(ones))


def _draw_cluster(
    ax: Axes, cells: np.ndarray, blocks: list[np.ndarray], slices: int
) -> list[np.ndarray]:
    """Draw the share of `slices` with a one in each cell; return the rows and columns shown."""
    orders, places, edges = [], [], []
    for indices, inside in zip(cells, blocks, strict=True):
        counts = np.bincount(indices, minlength=len(inside))
        order = np.lexsort((-counts, ~inside))
        places.append(np.argsort(order)[indices])
        orders.append(order[: max(1, np.count_nonzero(inside | (counts > 0)))])
        shown = len(orders[-1])
        edges.append(np.linspace(0, shown, min(shown, _MAX_PIXELS) + 1).round())
    area = np.outer(np.diff(edges[0]), np.diff(edges[1]))
    share = np.histogram2d(places[0], places[1], edges)[0] / (area * max(slices, 1))
    # Large data is so thin that only its own scale shows anything.
    darkest = 1 if area.max() == 1 else share.max() or 1
    extent = (-0.5, len(orders[1]) - 0.5, len(orders[0]) - 0.5, -0.5)
    ax.imshow(
        share, "Blues", vmin=0, vmax=darkest, extent=extent, aspect="auto", interpolation="nearest"
    )
    height, width = (int(inside.sum()) for inside in blocks)
    style: dict[str, Any] = {"fill": False, "color": "C1", "linewidth": 1.5, "clip_on": False}
    ax.add_patch(Rectangle((-0.5, -0.5), width, height, zorder=3, **style))
    return orders
