"""A model's factor as a labelled data frame."""

import importlib.util
from typing import Any, Literal

import numpy as np

from nmode.models.base import Model
from nmode.models.foreign import with_factors
from nmode.models.labels import axis_labels, mode_index
from nmode.models.parafac2 import Parafac2Tensor
from nmode_backends import asarray


def factor_table(
    model: Any, mode: int | str, *, library: Literal["pandas", "polars"] | None = None
) -> Any:
    """Return one factor as a data frame, with a row for each label and a column per component.

    The labels are the index of a pandas frame, and the first column of a Polars frame. Batch axes
    add theirs in front, as do the slices of PARAFAC2's profiles.
    The weights of a CP model are not multiplied in.

    Args:
        model: A CP, Tucker, PARAFAC2 or Boolean model, or coupled ones, of any backend.
        mode: Its number or its name.
        library: "pandas" or "polars". By default the first of them that is installed.

    Example:
        >>> import nmode
        >>> labels = {"mode_names": ["site", "day"], "mode_labels": [["east", "west"], None]}
        >>> model = nmode.CPTensor(None, [[0.6, 0.8], [1.0]], **labels)
        >>> nmode.factor_table(model, "site").to_dict()
        {'component 0': {'east': 0.6, 'west': 0.8}}
    """
    given, model = model, with_factors(model)
    if not (isinstance(model, Model) and hasattr(model, "factors")):
        raise TypeError(f"model must be a CP, Tucker or Boolean model, got {type(model).__name__}")
    if library is None:
        library = "pandas" if importlib.util.find_spec("pandas") else "polars"
    if library not in ("pandas", "polars"):
        raise ValueError(f"library must be 'pandas' or 'polars', got {library!r}")
    index = mode_index(model, mode)
    if model.factors[index] is None:
        raise ValueError(f"mode {mode!r} was left whole, so it has no factor")
    factor = asarray(model.factors[index], "numpy")
    axes = dict(axis_labels(model, a) for a in (*range(model.batch_dims), model.batch_dims + index))
    if model.batch_dims:
        axes = dict(
            zip(axes, map(np.ravel, np.meshgrid(*axes.values(), indexing="ij")), strict=True)
        )
    if isinstance(given, Parafac2Tensor) and index == 1:
        name, labels = axis_labels(model, 0)
        axes = {
            name: np.repeat(labels, given.lengths),
            axis_labels(model, 1)[0]: given._row_names(),
        }
    rows = factor.reshape(-1, factor.shape[-1])
    columns = [f"component {r}" for r in range(rows.shape[1])]
    return (_in_pandas if library == "pandas" else _in_polars)(axes, rows, columns)


def _in_pandas(axes: dict[str, np.ndarray], rows: np.ndarray, columns: list[str]) -> Any:
    import pandas as pd

    levels = [pd.Index(labels, name=name, tupleize_cols=False) for name, labels in axes.items()]
    index = pd.MultiIndex.from_arrays(levels) if levels[1:] else levels[0]
    return pd.DataFrame(rows.copy("K"), index, columns, copy=False)  # its own copy would transpose


def _in_polars(axes: dict[str, np.ndarray], rows: np.ndarray, columns: list[str]) -> Any:
    import polars as pl

    if rows.dtype.kind == "c":
        raise TypeError("Polars has no complex numbers; pass library='pandas'")
    keys = {name: _polars_column(labels) for name, labels in axes.items()}
    return pl.DataFrame(keys | dict(zip(columns, rows.T.copy(), strict=True)))


def _polars_column(labels: np.ndarray) -> Any:
    """A Polars column has one type, and its dates have few units."""
    if labels.dtype.kind not in "OMm":
        return labels
    if labels.dtype.kind in "Mm":
        fine = np.datetime_data(labels.dtype)[0] == "ns" or labels.dtype == "M8[D]"
        return labels if fine else labels.astype(f"{labels.dtype.kind}8[us]")
    items = labels.tolist()
    return items if len(set(map(type, items))) == 1 else list(map(str, items))
