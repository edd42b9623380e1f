"""The horizontal axis of a mode: whether it is ordered, and where each of its slices lies."""

import re
from datetime import date
from typing import Any, NamedTuple

import numpy as np
from matplotlib import dates
from matplotlib.axes import Axes

from nmode.models.labels import axis_labels
from nmode.plot import canvas

# Modes with such names count things, even if their labels are numbers.
_COUNTED = re.compile(r"(sample|subject|patient|participant|replicate|batch|\bid\b|_id$)", re.I)
# Without telling labels, an axis is ordered if it is this long and its neighbors this alike.
# The first mode usually holds samples, which are often sorted, and so needs more.
_CURVE, _FIRST_CURVE = (10, 0.6), (100, 0.95)


class Ruler(NamedTuple):
    """How to lay out one mode.

    Attributes:
        places: The position of each slice.
        is_ordered: Whether a line may join neighbors.
        is_numbered: Whether the positions speak for themselves. If not, the labels are ticks.
    """

    name: str
    labels: np.ndarray
    places: np.ndarray
    is_ordered: bool
    is_numbered: bool
    is_log: bool

    @classmethod
    def of(cls, model: Any, mode: int, factor: np.ndarray, ordered: Any, log: Any) -> "Ruler":
        """`ordered` and `log` are True, False, or None to judge by the labels and the factor."""
        name, labels = axis_labels(model, mode)
        if labels.dtype == object and all(type(label) in (int, float) for label in labels):
            labels = labels.astype(float)
        kind, counting = labels.dtype.kind, np.arange(len(labels))
        if factor.dtype == bool:  # an image, with a column for each slice
            return cls(name, labels, counting, False, False, False)
        is_dated = kind == "M" or all(isinstance(label, date) for label in labels)
        is_index = kind in "iu" and labels[0] in (0, 1) and np.all(labels - labels[0] == counting)
        if log and not (kind in "iuf" and labels.min() >= 0 and labels.max() > 0):
            raise ValueError(f"log needs labels that are numbers and not negative, unlike {name}'s")
        if ordered is None and not log and kind in "iuf" and _COUNTED.search(name):
            ordered = False
        elif ordered is None and is_index and not log:
            is_timed = re.search(r"time|hour|day|week|month|year|minute|second", name, re.I)
            ordered = bool(is_timed) or _is_curve(factor, *(_CURVE if mode else _FIRST_CURVE))
        elif ordered is None:
            ordered = is_dated or kind in "iufm"
        is_numbered = bool(is_index or log or (ordered and (is_dated or kind in "iuf")))
        if log is None:
            log = ordered and kind in "iuf" and not is_index and _is_dilution(labels)
        return cls(name, labels, labels if is_numbered else counting, ordered, is_numbered, log)

    def scale(self, ax: Axes) -> None:
        """Set the scale, before anything is drawn."""
        if self.is_log and self.places.min() > 0:
            ax.set_xscale("log")
        elif self.is_log:  # a blank beside the dilutions
            ax.set_xscale("symlog", linthresh=self.places[self.places > 0].min(), linscale=0.5)

    def mark(self, ax: Axes) -> None:
        """Add the ticks and the name."""
        ax.set_xlabel(self.name, **canvas.PLAIN)
        kind = self.places.dtype.kind
        if not self.is_numbered:
            canvas.label_ticks(ax.xaxis, self.labels)
        elif kind in "MO":
            zone = getattr(self.places[0], "tzinfo", None)
            locator = dates.AutoDateLocator(zone, minticks=3, maxticks=7)  # type: ignore[no-untyped-call]
            ax.xaxis.set_major_locator(locator)
            ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator, zone))  # type: ignore[no-untyped-call]
        elif kind != "f" and not self.is_log:
            canvas.whole_ticks(ax.xaxis)


def _is_curve(factor: np.ndarray, length: int, correlation: float) -> bool:
    """Whether most columns are about as smooth as this correlation of neighbors says."""
    if len(factor) < length:
        return False
    steps = np.mean(np.abs(np.diff(factor, axis=0)) ** 2, axis=0)
    return bool(np.mean(steps <= 2 * (1 - correlation) * factor.var(axis=0)) >= 0.5)


def _is_dilution(labels: np.ndarray) -> bool:
    """Whether numbers span a wide range, in steps that are more even as ratios."""
    positive = np.unique(labels[labels > 0]).astype(float)
    if labels.min() < 0 or len(positive) < 4 or positive[-1] < 30 * positive[0]:
        return False
    ratios, steps = np.diff(np.log(positive)), np.diff(positive)
    return bool(ratios.std() / ratios.mean() < steps.std() / steps.mean() / 2)
