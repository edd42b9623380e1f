"""The colors of samples that belong to classes."""

from typing import Any, NamedTuple

import numpy as np
from matplotlib.lines import Line2D

from nmode.models.labels import label_array, label_positions, same_labels
from nmode.plot import canvas

_MAX_CLASSES = 20


class Classes(NamedTuple):
    """The names of the classes, a color for each, and the number of each slice's class."""

    names: list[str]
    palette: list[Any]
    members: np.ndarray

    @classmethod
    def of(cls, given: Any, model: Any, mode: int) -> "Classes":
        """One class for each slice, in order. A series of pandas is matched by label."""
        labels = model.mode_labels and model.mode_labels[mode]
        values = label_array(given.to_numpy() if hasattr(given, "to_numpy") else given)
        if labels is not None and hasattr(given, "reindex") and hasattr(given, "index"):
            index = given.index.to_numpy()
            if not (same_labels(index, labels) or type(given.index).__name__ == "RangeIndex"):
                values = values[label_positions(labels, index, "the model, but not classes,")]
        if values.shape != (model.shape[mode],):
            raise ValueError(
                f"classes must have one item for each of the {model.shape[mode]} slices of mode "
                f"{mode}, got shape {values.shape}"
            )
        values = values.astype(str) if values.dtype == object else values
        names, members = np.unique(values, return_inverse=True)
        if len(names) > _MAX_CLASSES:
            raise ValueError(f"classes must be at most {_MAX_CLASSES} kinds, got {len(names)}")
        return cls([*map(canvas.short, names)], canvas.colors(len(names), ordered=False), members)

    @property
    def colors(self) -> list[Any]:
        """That of each slice."""
        return [self.palette[n] for n in self.members]

    @property
    def handles(self) -> list[Line2D]:
        """A mark for each class, for a legend."""
        return [Line2D([], [], marker="o", linestyle="", color=color) for color in self.palette]
