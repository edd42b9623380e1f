"""Turns lines of indices and a value into arrays.

NumPy's parser defines what is right. Polars, if it is installed, only gets there sooner on the
plain text that programs write.
"""

import importlib.util
from contextlib import suppress
from typing import NamedTuple

import numpy as np

HAS_POLARS = importlib.util.find_spec("polars") is not None
# Less text than this is not worth importing Polars for.
_POLARS_FROM = 2**20


class Rows(NamedTuple):
    """Indices of shape (ndim, n), and n values."""

    coords: np.ndarray
    values: np.ndarray


def block_size() -> int:
    """How much text to parse at once: enough for Polars' threads, or what stays in cache."""
    return 2**22 if HAS_POLARS else 2**17


def parse(text: str, ndim: int) -> Rows | None:
    """Parse lines of `ndim` indices and a value, or with no indices of many values; None if bad."""
    text = text if ndim else text.replace(" ", "\n")
    if HAS_POLARS and len(text) >= _POLARS_FROM and (rows := _with_polars(text, ndim)):
        return rows
    lines = text.split("\n")
    with suppress(ValueError):
        return _with_numpy(lines, ndim, np.int64)
    with suppress(ValueError):  # `numpy.savetxt` and MATLAB write the index 2 as 2.0e+00
        coords, values = _with_numpy(lines, ndim, np.float64)
        if np.all((coords == np.rint(coords)) & (np.abs(coords) < 2**53)):
            return Rows(coords.astype(np.int64), values)
    return None


def _with_numpy(lines: list[str], ndim: int, index_type: type) -> Rows:
    row = np.dtype([("coords", index_type, (ndim,)), ("value", np.float64)])
    table = np.loadtxt(lines, dtype=row, comments=None, ndmin=1)
    return Rows(table["coords"].T, table["value"])


def _with_polars(text: str, ndim: int) -> Rows | None:
    import polars as pl

    schema = {f"column_{n}": pl.Int64 if n < ndim else pl.Float64 for n in range(ndim + 1)}
    try:
        table = pl.read_csv(
            text.encode(), has_header=False, separator=" ", quote_char=None, schema=schema
        )
    except pl.exceptions.PolarsError:
        return None
    if any(column.has_nulls() for column in table):
        return None
    *coords, values = (column.to_numpy() for column in table)
    return Rows(np.array(coords, dtype=np.int64).reshape(ndim, len(values)), values)
