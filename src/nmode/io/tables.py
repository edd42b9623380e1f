"""A long-format data frame as a labelled sparse tensor."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from nmode import checks
from nmode.models.labels import label_array, label_positions
from nmode.operands.coo.tensor import SparseTensor

# From this many rows on, a frame's own hash table finds numbers sooner than a binary search.
_HASHED_FROM = 10**4


def from_table(
    table: Any,
    modes: Sequence[Any],
    value: Any = None,
    *,
    repeated: Literal["error", "sum", "mean"] | None = None,
    fill_value: float | None = None,
    labels: Mapping[Any, Sequence[Any]] | None = None,
) -> SparseTensor:
    """Turn a long-format data frame, with a row for each entry, into a labelled sparse tensor.

    With `value`, rows are measurements: a cell with no row or a null value is unobserved, and two
    rows for one cell are an error. Without it, rows are the facts of a relation: a cell is True if
    it has any row, and else False.

    Args:
        table: A pandas or Polars frame, or any other that narwhals reads.
        modes: The columns whose distinct values are the labels of each mode. Labels are sorted;
            those of an ordered type, such as `pandas.Categorical`, keep its order.
        value: The column of the entries.
        repeated: What several rows for one cell give: an "error", their "sum" or their "mean".
            Without `value`, "sum" counts the rows.
        fill_value: What cells with no row are: NaN for unobserved, or 0, as suits counts.
        labels: For some of `modes`, all their labels in order, in place of those in the table.

    Example:
        >>> import nmode, pandas as pd
        >>> table = pd.DataFrame({"site": ["b", "a", "a"], "day": [1, 1, 2], "mm": [3, 5, 7]})
        >>> x = nmode.from_table(table, ["site", "day"], "mm")
        >>> x.mode_labels[0].tolist(), x.to_dense().tolist()
        (['a', 'b'], [[5.0, 7.0], [3.0, nan]])
    """
    modes, labels = checks.sequence(modes, "modes"), dict(labels or {})
    frame = _checked_frame(table, modes, value, labels)
    coded = [_coded(frame.get_column(name), labels.get(name)) for name in modes]
    coords, mode_labels = np.stack([codes for codes, _ in coded]), [part for _, part in coded]
    shape = [len(part) for part in mode_labels]
    if value is None:
        values = np.ones(len(frame), dtype=bool)
        fill_value = 0 if fill_value is None else fill_value
    else:
        values, repeated = _numbers(frame.get_column(value)), repeated or "error"
        fill_value = math.nan if fill_value is None else fill_value
        coords, values = _without_nulls(coords, values, value, fill_value)
    if repeated in ("sum", "mean") and values.dtype.kind in "biu":
        values = values.astype(np.float64)  # sums of small integers would wrap around
    return SparseTensor(
        coords,
        values,
        shape,
        fill_value=fill_value,
        repeated=repeated or "sum",
        mode_names=modes,
        mode_labels=mode_labels,
    )


def _checked_frame(table: Any, modes: list[Any], value: Any, labels: Mapping[Any, Any]) -> Any:
    import narwhals as nw

    frame = nw.from_native(table, pass_through=True)
    if not isinstance(frame, nw.DataFrame | nw.LazyFrame):
        raise TypeError(
            f"table must be a data frame, such as pandas.read_csv gives, got {type(table).__name__}"
        )
    columns, wanted = frame.collect_schema().names(), modes + [value] * (value is not None)
    for name in wanted:
        if name not in columns:
            raise ValueError(
                f"table has no column {name!r}, only {columns}; if it is in a pandas index, pass "
                "table.reset_index()"
            )
    if len(set(wanted)) < len(wanted):
        raise ValueError(f"modes and value must name distinct columns, got {wanted}")
    if not set(labels) <= set(modes):
        raise ValueError(f"the keys of labels must be among the modes {modes}, got {list(labels)}")
    frame = frame.select(wanted).collect() if isinstance(frame, nw.LazyFrame) else frame
    if not len(frame):
        raise ValueError("table has no rows")
    return frame


def _coded(column: Any, given: Any) -> tuple[np.ndarray, np.ndarray]:
    """The index of each row in its mode, and the mode's labels."""
    is_pandas = column.implementation.is_pandas()
    codes, labels = _pandas_codes(column.to_native()) if is_pandas else _codes(column)
    if codes.min() < 0:
        raise ValueError(
            f"column {column.name!r} has no label in row {np.argmin(codes)}, counted from 0; drop "
            "such rows, or fill in a label"
        )
    if given is None:
        return codes, label_array(labels)
    given = label_array(given)
    return label_positions(label_array(labels), given, f"column {column.name!r}")[codes], given


def _pandas_codes(series: Any) -> tuple[np.ndarray, Any]:
    """As `_codes`, in half the time, and for the Python objects that only pandas can hold."""
    if getattr(series.dtype, "storage", None) == "python":  # such text is coded slowly as it is
        series = series.astype(object)
    try:
        codes, labels = series.factorize(sort=True)
    except TypeError:  # labels that cannot be compared keep the order of their first rows
        codes, labels = series.factorize()
    return codes, labels.to_numpy()


def _codes(column: Any) -> tuple[np.ndarray, Any]:
    """The position of each row among the sorted distinct values, or -1 for a null, and those."""
    import narwhals as nw

    distinct = column.unique().sort()
    kind, last = distinct.dtype, distinct[-1]
    if distinct.null_count() or last != last:  # NaN is sorted last
        return -_nulls(column).astype(np.int64), None
    # NumPy's dates would drop a time zone, and Python's the nanoseconds.
    is_time = kind.is_temporal() and not getattr(kind, "time_zone", None)
    if is_time or (kind.is_numeric() and len(column) < _HASHED_FROM):
        return np.searchsorted(distinct.to_numpy(), column.to_numpy()), distinct.to_numpy()
    keys = distinct.to_list()
    codes = column.replace_strict(keys, list(range(len(keys))), return_dtype=nw.Int64)
    return codes.to_numpy(), distinct.to_numpy() if kind.is_numeric() else keys


def _nulls(column: Any) -> np.ndarray:
    """Where a column is null, or NaN, which Polars tells apart."""
    nulls = column.is_null()
    nulls = nulls | column.is_nan() if column.dtype.is_float() else nulls
    return np.asarray(nulls.to_numpy(), bool)


def _numbers(column: Any) -> np.ndarray:
    """The values of a column, with NaN for its nulls."""
    import narwhals as nw

    if column.dtype.is_numeric() or column.dtype == nw.Boolean:
        if column.null_count() or column.dtype.is_decimal():
            column = column.cast(nw.Float32 if column.dtype == nw.Float32 else nw.Float64)
        return np.asarray(column.to_numpy())
    values, nulls = column.to_numpy(), _nulls(column)
    if values.dtype.kind == "c":
        return np.asarray(values)
    for row in np.flatnonzero(~nulls):
        try:
            float(values[row])
        except (TypeError, ValueError):
            raise TypeError(
                f"column {column.name!r} must hold numbers, got {str(values[row])!r} in row {row}, "
                "counted from 0; tell the CSV reader of decimal commas and marks for missing values"
            ) from None
    if column.dtype != nw.Object or any(isinstance(value, str) for value in values):
        raise TypeError(f"column {column.name!r} must hold numbers, got {column.dtype}; convert it")
    return np.where(nulls, np.nan, values).astype(np.float64)


def _without_nulls(
    coords: np.ndarray, values: np.ndarray, name: Any, fill_value: float
) -> tuple[np.ndarray, np.ndarray]:
    nulls = np.isnan(values)
    if not nulls.any():
        return coords, values
    if fill_value == 0:
        raise ValueError(
            f"column {name!r} is null in row {np.argmax(nulls)}, counted from 0, but with "
            "fill_value=0 no cell is unobserved; drop such rows, or fill in their values"
        )
    return coords[:, ~nulls], values[~nulls]
