"""What all plots share: their axes, their scales, and text that is never read as markup."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import LogLocator, MaxNLocator

from nmode.models.foreign import with_factors

PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
_COLUMNS = 4
_INTERVALS = 4  # between the ticks of a scale; drawing ticks is most of what a plot costs
_MAX_TICKS = 24
_MAX_LABEL = 24


def panels(given: Any, count: int, size: tuple[float, float] = (3.6, 2.9)) -> np.ndarray:
    """The user's `count` axes, or new ones of `size` inches each, as a flat array."""
    if given is not None:
        axes = np.ravel(np.array(given, dtype=object))
        if len(axes) != count or not all(isinstance(ax, Axes) for ax in axes):
            wanted = "ax must be 1" if count == 1 else f"axes must be {count}"
            raise ValueError(f"{wanted} matplotlib Axes, got {given!r}")
        return axes
    rows = math.ceil(count / max(_COLUMNS, math.ceil(math.sqrt(count))))
    columns = math.ceil(count / rows)
    figure = pyplot.figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    axes = np.array([figure.add_subplot(rows, columns, n + 1) for n in range(count)])
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
        ax.locator_params(nbins=_INTERVALS)
    return axes


def grid(widths: Sequence[float], rows: int, height: float) -> np.ndarray:
    """New small panels, in columns of these widths in inches."""
    size = (sum(widths) + 0.4 * len(widths) + 0.6, rows * height + 0.7)
    figure = pyplot.figure(figsize=size, layout="constrained")
    axes = figure.subplots(rows, len(widths), squeeze=False, width_ratios=widths)
    for ax in axes.flat:
        ax.spines[["top", "right"]].set_visible(False)
        ax.locator_params("x", nbins=_INTERVALS + 1)
        ax.locator_params("y", nbins=2)
        ax.tick_params("y", labelsize="x-small")
    return np.asarray(axes)


def make_room(axes: np.ndarray) -> None:
    """Make a new figure taller by its upright labels, which would else squeeze its panels."""
    ticks = [tick for ax in axes for tick in ax.get_xticklabels() if tick.get_rotation()]
    inches = max((0.55 * len(t.get_text()) * t.get_fontsize() / 72 for t in ticks), default=0)
    figure = axes[0].figure
    rows = len({ax.get_subplotspec().rowspan.start for ax in axes})
    figure.set_figheight(figure.get_figheight() + inches * rows)


def panel(given: Axes | None) -> Axes:
    """The user's axes, or new ones."""
    ax: Axes = panels(given, 1, (5.0, 3.5))[0]
    return ax


def colors(count: int, ordered: bool = True) -> list[Any]:
    """Distinct colors: the style's if it has enough, else a gradient or, unordered, up to 20."""
    cycle = pyplot.rcParams["axes.prop_cycle"].by_key().get("color", [])
    spread = pyplot.colormaps["viridis"](np.linspace(0, 0.9, count))
    spread = spread if ordered else pyplot.colormaps["tab20"](np.arange(count))
    return list(cycle[:count] if count <= len(cycle) else spread)


def short(label: Any, width: int = _MAX_LABEL) -> str:
    """A label as text that leaves room for the plot."""
    if isinstance(label, np.datetime64):
        label = np.datetime_as_string(label, unit="auto")
    if isinstance(label, np.timedelta64):
        label = label.astype("m8[us]").item()
    text = f"{label:.10g}" if isinstance(label, float) else str(label)
    half = width // 2
    return text if len(text) <= width else f"{text[: half - 1]}…{text[-half:]}"


def label_ticks(axis: Axis, labels: Any) -> None:
    """Put labels at 0, 1, 2, ..., or at as many of these as can be read."""
    ticks = range(0, len(labels), max(1, math.ceil(len(labels) / _MAX_TICKS)))
    texts = [short(labels[tick]) for tick in ticks]
    crowded = len(texts) * (max(map(len, texts), default=0) + 1) > 40
    axis.set_ticks(
        ticks,
        texts,
        rotation=90 if crowded and axis is axis.axes.xaxis else 0,
        fontsize="small" if len(texts) < 16 else "x-small",
        **PLAIN,
    )


def whole_ticks(axis: Axis) -> None:
    """Put ticks only at integers."""
    axis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))


def log_if_wide(ax: Axes, values: Any, factor: float = 20) -> None:
    """Make the vertical scale logarithmic if the positive values span more than a factor."""
    positive = np.asarray(values)[np.asarray(values) > 0]
    if not positive.size or positive.max() <= factor * positive.min():
        return
    ax.set_yscale("log")
    if positive.max() < 1000 * positive.min():
        round_log_ticks(ax.yaxis)


def round_log_ticks(axis: Axis) -> None:
    """Mark a logarithmic axis of few decades with 1, 2, 5, 10, ..."""
    axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axis.set_major_formatter("{x:g}")
    axis.set_ticks([], minor=True)


def legend(ax: Any, handles: Sequence[Any], labels: Sequence[str], **options: Any) -> None:
    """Add a legend to axes or a figure. Texts are set later, or any that begins "_" is hidden."""
    box = ax.legend(handles, ["-"] * len(labels), frameon=False, fontsize="small", **options)
    for text, label in zip(box.get_texts(), labels, strict=True):
        text.set(text=label, **PLAIN)


def side_legend(ax: Axes, handles: Sequence[Any], labels: Sequence[str], title: Any) -> None:
    """Add a legend to the right of a panel."""
    place = {"loc": "upper left", "bbox_to_anchor": (1, 1), "title_fontsize": "small"}
    legend(ax, handles, labels, title=title, **place)


def checked_model(model: Any, *kinds: type) -> Any:
    """Return one model of these kinds, and refuse anything else."""
    model = with_factors(model)
    if not isinstance(model, kinds):
        names = " or a ".join(kind.__name__ for kind in kinds)
        raise TypeError(f"model must be a {names}, got {type(model).__name__}")
    if getattr(model, "batch_dims", 0):
        raise ValueError("model has batch axes; plot a model built from one item of its arrays")
    return model
