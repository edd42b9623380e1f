"""Writes the text formats of FROSTT and of the Tensor Toolbox."""

import gzip
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any, Literal

import numpy as np

from nmode.io.atomic import PathLike, checked_path, replacing
from nmode.io.read import STATED_BASE
from nmode.io.text import is_gzipped
from nmode.models.base import Model
from nmode.models.cp import CPTensor
from nmode.notices import warn
from nmode.operands.coo.tensor import SparseTensor
from nmode.operands.data import in_memory, read_data
from nmode_backends import asarray

_LINES_AT_ONCE = 2**14


def write_tensor(
    path: PathLike, x: Any, *, format: Literal["toolbox", "frostt"] = "toolbox"
) -> None:
    """Write a real tensor as text for other tools, gzipped if `path` ends in .gz.

    `read_tensor` gives back its shape and every digit. The file is replaced atomically.

    Args:
        path: The file.
        x: An array, a sparse tensor or a `CPTensor`, of any backend.
        format: "toolbox" writes a `tensor`, `sptensor` or `ktensor` for the Tensor Toolbox, pyttb
            and GenTen. "frostt" lists the non-zero entries, with no header.

    Example:
        >>> import pathlib, tempfile, nmode
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "x.tns")
        ...     nmode.write_tensor(path, [[0.5, 0.0], [0.0, 4.0]], format="frostt")
        ...     path.read_text().splitlines()
        ['1 1 0.5', '2 2 4.0']
    """
    path = checked_path(path)
    if format not in ("toolbox", "frostt"):
        raise ValueError(f"format must be 'toolbox' or 'frostt', got {format!r}")
    x, labels, _ = read_data(x)
    x = _on_host(in_memory(x))
    if any(labels):
        warn(f"text has no place for the names and labels of modes, so {path} will lack them")
    with (
        replacing(path) as file,
        gzip.GzipFile("", "wb", 6, file, mtime=0) if is_gzipped(path) else nullcontext(file) as out,
    ):
        out.writelines(part.encode() for part in (_frostt if format == "frostt" else _toolbox)(x))


def _on_host(x: Any) -> np.ndarray | SparseTensor | CPTensor:
    if isinstance(x, SparseTensor) and x.fill_value:
        raise ValueError(
            "text cannot say that the absent entries of x are unobserved; use nmode.save, or "
            "write x.to_dense() or SparseTensor(x.coords, x.values, x.shape)"
        )
    if isinstance(x, SparseTensor | CPTensor) and not x.batch_dims:
        return x.to("numpy")
    if isinstance(x, Model):
        raise TypeError(
            f"text has no form for a {type(x).__name__}{' with batch axes' * (x.batch_dims > 0)}; "
            "use nmode.save, or write x.to_dense()"
        )
    if isinstance(x, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(x), np.nan, _exact(x.filled(0)))
    array: np.ndarray = asarray(x, "numpy")
    if array.ndim == 0:
        raise ValueError(f"x must be a tensor with at least 1 mode, got {x!r}")
    return array


def _exact(values: np.ndarray) -> np.ndarray:
    """`values` in a type whose text every reader, all of which use float64, gets back exactly."""
    if values.dtype.kind not in "biuf":
        raise TypeError(
            f"text holds only real numbers, got x of type {values.dtype}; use nmode.save for a "
            "complex model, or write the real and the imaginary part"
        )
    floats = values.astype(np.float64, copy=False)
    if values.dtype.itemsize >= 8 and values.dtype != np.float64:
        with np.errstate(invalid="ignore"):
            if not np.array_equal(floats.astype(values.dtype), values, equal_nan=True):
                raise ValueError(
                    f"x has {values.dtype} entries that float64, in which text is read, would "
                    "round; convert x to float64 first"
                )
    whole = np.promote_types(values.dtype, "u1")  # Booleans are written as 0 and 1
    return floats if values.dtype.kind == "f" else values.astype(whole)


def _toolbox(x: np.ndarray | SparseTensor | CPTensor) -> Iterator[str]:
    # GenTen counts from 0 unless the header says otherwise, and the other tools ignore the remark.
    # It also tells `read_tensor` that the last line must have its end.
    if isinstance(x, SparseTensor):
        yield _header(f"sptensor {STATED_BASE}", x.shape) + f"{x.nnz}\n"
        yield from _lines([*(x.coords + 1), _exact(x.values)])
    elif isinstance(x, CPTensor):
        yield _header(f"ktensor {STATED_BASE}", x.shape) + f"{x.rank}\n"
        yield from _lines(_exact(x.weights)[:, None])
        for factor in x.factors:
            yield _header("matrix", factor.shape)
            yield from _lines(_exact(factor).T)
    else:
        yield _header(f"tensor {STATED_BASE}", x.shape)
        yield from _lines([_exact(x).ravel(order="F")])


def _frostt(x: np.ndarray | SparseTensor | CPTensor) -> Iterator[str]:
    if isinstance(x, CPTensor) or 0 in x.shape:
        raise ValueError("format='frostt' cannot hold a model or an empty mode; use 'toolbox'")
    if isinstance(x, SparseTensor):
        coords, values = x.coords + 1, _exact(x.values)
    else:
        coords, values = np.array(np.nonzero(x)) + 1, _exact(x)[np.nonzero(x)]
    yield from _lines([*coords, values])
    if not np.array_equal(coords.max(axis=1, initial=0), x.shape):
        yield f"{' '.join(map(str, x.shape))} 0\n"  # readers take the largest indices for the shape


def _header(kind: str, shape: Sequence[int]) -> str:
    return f"{kind}\n{len(shape)}\n{' '.join(map(str, shape))}\n"


def _lines(columns: Sequence[np.ndarray] | np.ndarray) -> Iterator[str]:
    """Rows of numbers, each in the fewest digits that give it back."""
    line = " ".join(["%r"] * len(columns)) + "\n"
    for start in range(0, len(columns[0]), _LINES_AT_ONCE):
        block = np.array([column[start : start + _LINES_AT_ONCE] for column in columns], object)
        yield line * block.shape[1] % tuple(block.T.flat)
