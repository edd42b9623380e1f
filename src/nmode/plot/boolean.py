"""Boolean models drawn over their data."""

import textwrap
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from nmode.models.boolean import BooleanClustering, BooleanCP, as_boolean
from nmode.models.labels import axis_labels
from nmode.operands.coo.tensor import SparseTensor
from nmode.operands.data import in_memory, read_data
from nmode.plot import canvas
from nmode_backends import asarray, get_backend

_MAX_PIXELS = 200
_MAX_NAMED = 24


def clusters(x: Any, model: BooleanCP, *, axes: Any = None) -> np.ndarray:
    """Draw each cluster's slices on top of each other, reordered so that its block comes first.

    The darker a cell, the more of the slices have a one there. The model's block is outlined.
    Rows and columns that are empty and outside the block are left out; beyond 200, neighbors
    share a pixel. The slices of a `BooleanCP` are those along its last mode.

    Args:
        x: The data, dense or sparse, of order 3.
        model: Its Boolean model.
        axes: One for each cluster.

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
    is_new, axes = axes is None, canvas.panels(axes, model.rank, (3.2, 3.0))
    for c, ax in enumerate(axes):
        members = factors[mode][:, c]
        cells, count = ones[across][:, members[ones[mode]]], int(members.sum())
        blocks = [factors[n][:, c] for n in across]
        orders = _draw_cluster(ax, cells, blocks, count)
        for axis, n, order in zip((ax.yaxis, ax.xaxis), across, orders, strict=True):
            name, labels = axis_labels(model, n)
            axis.set_label_text(name, **canvas.PLAIN)
            if len(order) <= _MAX_NAMED:
                canvas.label_ticks(axis, labels[order])
            else:
                axis.set_ticks([])
                axis.set_label_text(f"{name} ({len(order)})")
        ax.set_title(_title(model, mode, c, members), fontsize="small", **canvas.PLAIN)
    if is_new:
        canvas.make_room(axes)
    return np.asarray(axes)


def _title(model: BooleanCP, mode: int, cluster: int, members: np.ndarray) -> str:
    kind = "cluster" if isinstance(model, BooleanClustering) else "component"
    title = f"{kind} {cluster}: {members.sum()} slice{'s' * int(members.sum() != 1)}"
    labels = model.mode_labels and model.mode_labels[mode]
    if labels is None:
        return title
    names = ", ".join(map(canvas.short, labels[members][:12]))
    return f"{title}\n{textwrap.shorten(names, 32, placeholder=' …')}"


def _ones(x: Any, model: BooleanCP) -> np.ndarray:
    """The coordinates of the ones of `x`, on the host."""
    x, numpy = in_memory(read_data(x, like=model).values), get_backend("numpy")
    x = x.to("numpy") if isinstance(x, SparseTensor) else asarray(x, "numpy")
    if x.shape != model.shape:
        raise ValueError(f"x must have the model's shape {model.shape}, got {x.shape}")
    if not isinstance(x, SparseTensor):
        return np.array(np.nonzero(as_boolean(numpy, x, "x")))
    return np.asarray(x.coords[:, as_boolean(numpy, x.values, "x")])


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
