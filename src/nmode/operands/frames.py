"""A data frame as a labelled matrix. Frames are known by their members, so none is imported."""

from typing import Any

import numpy as np

from nmode.models.labels import Labels


def is_frame(x: Any) -> bool:
    """Whether `x` is a frame of pandas or Polars, or a series of pandas."""
    kind = type(x)
    return hasattr(kind, "to_numpy") and (hasattr(kind, "columns") or hasattr(kind, "reindex"))


def frame_values(frame: Any, name: str) -> tuple[np.ndarray, Labels]:
    """The numbers of a frame, with NaN for its nulls, and its index and columns as labels."""
    if hasattr(frame, "axes"):
        names = [None if axis.name is None else str(axis.name) for axis in frame.axes]
        labels = [axis.to_numpy() for axis in frame.axes]
    elif (kind := frame.dtypes[0]).is_numeric() or kind.to_python() is bool:
        names, labels = [None, None], [None, frame.columns]
    else:  # Polars has no index, so labels come first, as in `factor_table`
        first, *columns = frame.columns
        names, labels, frame = [first, None], [frame[first].to_numpy(), columns], frame[columns]
    values = frame.to_numpy()
    if values.dtype.kind not in "biufc":  # text, or numbers of several types or with nulls
        columns = [_numbers(series, name) for series in _columns(frame)]
        values = np.stack(columns, axis=-1).reshape(values.shape)
    return values, Labels.of(names if len(set(names)) == len(names) else None, labels, values.shape)


def _columns(frame: Any) -> list[Any]:
    if not hasattr(frame, "axes"):
        return list(frame)
    return [series for _, series in frame.items()] if frame.ndim == 2 else [frame]


def _numbers(series: Any, name: str) -> np.ndarray:
    nulls = np.asarray(series.isna() if hasattr(series, "axes") else series.is_null())
    items = [np.nan if null else item for item, null in zip(series, nulls, strict=True)]
    for row, item in enumerate(items):
        if not hasattr(item, "imag"):  # as every kind of number has
            raise TypeError(
                f"{name} must hold numbers, got {item!r} in row {row}, counted from 0, of column "
                f"{series.name!r}. If that column labels the rows, read it as the index, with "
                "index_col=0; if the table has a row for each entry, use nmode.from_table"
            )
    return np.array(items, dtype=complex if any(item.imag for item in items) else float)


def with_all_names(labels: Labels) -> Labels:
    """Where only some modes have a name, call the others by their numbers."""
    names: Any = labels.mode_names
    if names is None or None not in names:
        return labels
    filled = tuple(f"mode {n}" if name is None else name for n, name in enumerate(names))
    return labels._replace(mode_names=filled if len(set(filled)) == len(filled) else None)
