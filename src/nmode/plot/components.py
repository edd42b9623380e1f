"""The figure of a model's factors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes

from nmode.analysis import Bands, explained_variance
from nmode.models.boolean import BooleanModel
from nmode.models.cp import CPTensor
from nmode.models.labels import mode_index
from nmode.models.parafac2 import Parafac2Tensor
from nmode.models.tucker import TuckerTensor
from nmode.plot import canvas
from nmode.plot.classes import Classes
from nmode.plot.rulers import Ruler
from nmode_backends import asarray

Modes = Sequence[int | str] | int | str

_MAX_BARS, _MAX_BARS_OF_ONE = 48, 100
_MAX_LEGEND, _MAX_ROWS = 10, 24
# Components hide each other if there are more than this, or too many for bars, or if their lines
# are longer than this in all, measured in the heights of their panel.
_MAX_OVERLAID, _MAX_INK = 6, 16


class _Factor(NamedTuple):
    """One mode on the host, with its bands (2, size, rank) and its classes if it has any."""

    values: np.ndarray
    ruler: Ruler
    bands: np.ndarray | None
    classes: Classes | None
    lengths: np.ndarray | None = None  # of the profiles that the values are made of

    @property
    def is_crowded(self) -> bool:
        rank = self.values.shape[1]
        if rank == 1 or self.values.dtype == bool:
            return False
        if rank > _MAX_OVERLAID or self.classes or self.lengths is not None:
            return True
        if not self.ruler.is_ordered:
            return self.values.size > _MAX_BARS
        lines = self.values[np.argsort(self.ruler.places)].real
        return bool(np.abs(np.diff(lines, axis=0)).sum() > _MAX_INK * np.ptp(lines))


def factors(
    model: Any,
    modes: Modes | None = None,
    *,
    x: Any = None,
    bands: Bands | None = None,
    classes: Any = None,
    ordered: Modes | None = None,
    log: Modes | None = None,
    separate: bool | None = None,
    axes: Any = None,
) -> np.ndarray:
    """Draw the factor of each mode against its labels.

    Ordered modes get lines, and samples and categories bars or dots. Imaginary parts are dashed
    or crosses, and a Boolean factor is an image. The weights of a CP model are not multiplied in.

    Args:
        model: A CP, Tucker, PARAFAC2 or Boolean model, or coupled ones.
        modes: Numbers or names. By default all modes that have a factor.
        x: The data, to label each component of a CP model with the variance that it explains.
        bands: What `bootstrap` found for the model.
        classes: The class of each slice of mode 0, which gets its color; or a dict with one mode
            and its classes.
        ordered: The modes that get lines. By default those labelled with dates or numbers, and
            those without labels whose factors are smooth.
        log: The modes with a logarithmic axis. By default those whose labels are like dilutions.
        separate: Whether each component gets a row. By default, if they would hide each other.
        axes: One for each mode, or a row of those for each component.

    Returns:
        The axes, row by row in a flat array.

    Example:
        >>> import nmode
        >>> model = nmode.CPTensor(None, [[1.0, 2.0], [3.0, 4.0]], mode_names=["site", "day"])
        >>> [ax.get_xlabel() for ax in nmode.plot.factors(model)]
        ['site', 'day']
    """
    whole, model = model, canvas.checked_model(model, CPTensor, TuckerTensor, BooleanModel)
    present = [mode for mode, factor in enumerate(model.factors) if factor is not None]
    chosen = present if modes is None else _modes(model, modes)
    if not chosen or not set(chosen) <= set(present):
        raise ValueError(f"modes must be among those with a factor, {present}, got {chosen}")
    columns = [_factor(model, mode, bands, classes, ordered, log) for mode in chosen]
    if isinstance(whole, Parafac2Tensor):
        columns = [
            _by_slice(c, whole) if n == 1 else c for n, c in zip(chosen, columns, strict=True)
        ]
    rank = max(column.values.shape[1] for column in columns)
    names, is_new = _names(model, x, rank), axes is None
    if separate is None and not is_new:
        separate = rank > 1 and np.size(np.array(axes, dtype=object)) == rank * len(columns)
    elif separate is None:
        separate = rank <= _MAX_ROWS and any(column.is_crowded for column in columns)
    if separate and not isinstance(model, BooleanModel):
        axes = _draw_rows(columns, names, axes)
    else:
        axes = _draw_overlaid(columns, names, axes)
    if is_new:
        canvas.make_room(axes[-len(columns) :])
    return np.asarray(axes)


def _modes(model: Any, given: Modes) -> list[int]:
    return [mode_index(model, mode) for mode in np.ravel(np.array(given, dtype=object))]


def _factor(model: Any, mode: int, bands: Any, classes: Any, *choices: Modes | None) -> _Factor:
    values, ends = asarray(model.factors[mode], "numpy"), None
    flags = [None if given is None else mode in _modes(model, given) for given in choices]
    if bands is not None:
        if not isinstance(bands, Bands):
            raise TypeError(f"bands must come from bootstrap, got {type(bands).__name__}")
        if mode < len(bands.low) and bands.low[mode] is not None:
            ends = np.stack([asarray(part[mode], "numpy") for part in (bands.low, bands.high)])
        if len(bands.low) != model.ndim or (ends is not None and ends.shape[1:] != values.shape):
            raise ValueError("bands must be those of this model, but have another shape")
    if isinstance(classes, dict) and len(classes) != 1:
        raise ValueError(f"classes must be those of one mode, got {list(classes)}")
    ((key, given),) = classes.items() if isinstance(classes, dict) else [(0, classes)]
    own = None
    if given is not None and mode_index(model, key) == mode:
        own, flags[0] = Classes.of(given, model, mode), False
    return _Factor(values, Ruler.of(model, mode, values, *flags), ends, own)


def _by_slice(factor: _Factor, model: Parafac2Tensor) -> _Factor:
    """Stacked profiles as curves that lie over each other, if their rows have an order."""
    if not (factor.ruler.is_ordered and factor.ruler.is_numbered):
        return factor
    return factor._replace(
        ruler=factor.ruler._replace(places=model._row_names()), lengths=model.lengths
    )


def _names(model: Any, x: Any, rank: int) -> list[str]:
    if x is None:
        return [str(r) for r in range(rank)]
    if not isinstance(model, CPTensor):
        raise TypeError("x labels the components of a CP model; those of others differ by mode")
    return [f"{r} ({share:.1%})" for r, share in enumerate(explained_variance(x, model).components)]


def _draw_overlaid(columns: list[_Factor], names: list[str], axes: Any) -> np.ndarray:
    axes, palette, drawn = canvas.panels(axes, len(columns)), canvas.colors(len(names)), []
    for ax, column in zip(axes, columns, strict=True):
        drawn.append(_draw(ax, column, range(column.values.shape[1]), palette))
        column.ruler.mark(ax)
    handles, colored = max(drawn, key=len), [c.classes for c in columns if c.classes]
    if colored and len(names) == 1:
        canvas.side_legend(axes[-1], colored[0].handles, colored[0].names, None)
    elif 0 < len(handles) <= _MAX_LEGEND:
        canvas.side_legend(axes[-1], handles, names, "component")
    return np.asarray(axes)


def _draw_rows(columns: list[_Factor], names: list[str], axes: Any) -> np.ndarray:
    rank, is_new = len(names), axes is None
    if is_new:  # a long mode needs a wide panel
        widths = [float(np.clip(0.55 * len(c.values) ** 0.35, 2, 7)) for c in columns]
        axes = canvas.grid(widths, rank, 1.0 if rank <= 8 else 0.7)
    grid = canvas.panels(axes, rank * len(columns)).reshape(rank, -1)
    colored = [column.classes for column in columns if column.classes]
    palette = ["0.5"] * rank if colored else canvas.colors(rank)
    for panels, column in zip(grid.T, columns, strict=True):
        count = column.values.shape[1]  # a Tucker model has a rank for each mode
        for r, ax in enumerate(panels):
            if r >= count:
                ax.set_axis_off()
                continue
            _draw(ax, column, [r], palette)
            column.ruler.mark(ax)
            if r < count - 1:
                ax.tick_params(labelbottom=False)
                ax.xaxis.label.set_visible(False)
                ax.xaxis.offsetText.set_visible(False)
    for row, name in zip(grid, names, strict=True):
        ax = next(ax for ax in row if ax.axison)
        ax.set_ylabel(name.replace(" (", "\n").rstrip(")"), **canvas.PLAIN)
    if is_new:
        grid[0, 0].figure.align_ylabels()
        grid[0, 0].figure.supylabel("component", fontsize="medium")
    if colored and is_new:
        place = {"loc": "outside upper center", "ncols": min(len(colored[0].names), 5)}
        canvas.legend(grid[0, 0].figure, colored[0].handles, colored[0].names, **place)
    elif colored:
        canvas.side_legend(grid[0, -1], colored[0].handles, colored[0].names, None)
    return grid.ravel()


def _draw(ax: Axes, factor: _Factor, components: Sequence[int], palette: list[Any]) -> list[Any]:
    """Draw some columns of a factor; return an artist for each."""
    if factor.values.dtype == bool:
        ax.imshow(factor.values.T, "Blues", vmin=0, vmax=1.2, aspect="auto")
        ax.set_ylabel("component")
        canvas.whole_ticks(ax.yaxis)
        return []
    factor.ruler.scale(ax)
    ax.axhline(0, color="0.85", linewidth=0.8, zorder=0)
    if factor.ruler.is_ordered:
        return [_line(ax, factor, r, palette[r]) for r in components]
    size, count = len(factor.values), len(components)
    has_room = size <= _MAX_BARS_OF_ONE if count == 1 else size * count <= _MAX_BARS
    as_bars = has_room and not (np.iscomplexobj(factor.values) or factor.ruler.is_log)
    shifts = 0.8 / count * (np.arange(count) - (count - 1) / 2) * as_bars
    return [
        _marks(ax, factor, r, palette[r], shift, 0.8 / count * as_bars)
        for r, shift in zip(components, shifts, strict=True)
    ]


def _line(ax: Axes, factor: _Factor, r: int, color: Any) -> Any:
    if factor.lengths is not None:
        cuts = np.cumsum(factor.lengths)[:-1]
        places = np.insert(factor.ruler.places, cuts, factor.ruler.places[cuts])
        values = np.insert(factor.values[:, r], cuts, np.nan)  # lifts the pen
        return ax.plot(places, values, color=color, linewidth=0.7, alpha=0.6)[0]
    order = np.argsort(factor.ruler.places)
    places, values = factor.ruler.places[order], factor.values[order, r]
    if factor.bands is not None:
        ax.fill_between(places, *factor.bands[:, order, r], color=color, alpha=0.3, linewidth=0)
    width = 0.6 if len(places) > 600 else 1.0 if factor.bands is not None else 1.4
    style = "o-" if len(places) <= 20 else "-"
    (line,) = ax.plot(places, values.real, style, color=color, markersize=3, linewidth=width)
    if np.iscomplexobj(values):
        ax.plot(places, values.imag, "--", color=color, linewidth=1)
    return line


def _marks(ax: Axes, factor: _Factor, r: int, color: Any, shift: float, width: float) -> Any:
    """Bars of this width, or dots if it is zero."""
    places, values = factor.ruler.places + shift, factor.values[:, r]
    colors, area = factor.classes.colors if factor.classes else color, 9 if len(values) < 200 else 4
    if width:
        artist: Any = ax.bar(places, values, width, color=colors, linewidth=0)
    else:
        artist = ax.scatter(places, values.real, area, color=colors, linewidths=0)
    if np.iscomplexobj(values):
        ax.scatter(places, values.imag, area, color=colors, marker="x", linewidths=0.7)
    if factor.bands is not None:
        ax.vlines(places, *factor.bands[:, :, r], color="0.1" if width else color, linewidth=0.8)
    return artist
