"""Names of modes, and labels of their indices."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np


class Labels(NamedTuple):
    """What a labelled input passes on to its model. Either part is None if there is none."""

    mode_names: tuple[str, ...] | None = None
    mode_labels: tuple[np.ndarray | None, ...] | None = None


def checked_labels(mode_names: Any, mode_labels: Any, shape: Sequence[int]) -> Labels:
    """Return one name, and one array of labels or None, for each axis of `shape`."""
    if mode_names is not None:
        mode_names = tuple(str(name) for name in mode_names)
        if len(mode_names) != len(shape):
            raise ValueError(f"mode_names must name {len(shape)} modes, got {mode_names}")
    if mode_labels is not None:
        mode_labels = tuple(None if part is None else np.asarray(part) for part in mode_labels)
        sizes = [None if part is None else part.shape for part in mode_labels]
        if len(sizes) != len(shape) or any(
            given not in (None, (size,)) for given, size in zip(sizes, shape, strict=True)
        ):
            raise ValueError(f"mode_labels must have the lengths {tuple(shape)}, got {sizes}")
    return Labels(mode_names, mode_labels)


def split_labels(x: Any) -> tuple[Any, Labels]:
    """Return the data of an input, which may be an xarray `DataArray`, and its labels."""
    if hasattr(x, "dims") and hasattr(x, "indexes"):
        labels = [x[name].to_numpy() if name in x.indexes else None for name in x.dims]
        return x.data, checked_labels(x.dims, labels, x.shape)
    return x, Labels(getattr(x, "mode_names", None), getattr(x, "mode_labels", None))
