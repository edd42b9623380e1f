"""Reads the text formats of FROSTT and of the Tensor Toolbox."""

import math
import re
from collections.abc import Sequence
from contextlib import closing
from typing import Any, Literal

import numpy as np

from nmode import checks
from nmode.io.atomic import PathLike, checked_path
from nmode.io.headings import OTHER_TABLES, skip_headings
from nmode.io.parsers import parse
from nmode.io.text import Text
from nmode.models.cp import CPTensor
from nmode.operands.coo.tensor import SparseTensor

STATED_BASE = "indices-start-at-one"
_KINDS = ("tensor", "sptensor", "ktensor", "matrix", "facmatrix")
_STATED_BASES = {"indices-start-at-zero": 0, STATED_BASE: 1}
# A line that ends with an empty cell. A tab shows one only where tabs also separate.
_OPEN_ROW = re.compile(r'[^#%/]*[,;][ \t"]*+([#%/].*)?|\s*+[^#%/\t]++\t[^#%/]*[\d."] *+\t[ \t"]*')
_FACTOR_HEADER = re.compile("(fac)?matrix", re.IGNORECASE)

IndexBase = int | Sequence[int] | None


def read_tensor(
    path: PathLike, *, index_base: IndexBase = None, order: Literal["C", "F"] | None = None
) -> Any:
    """Read a tensor from FROSTT or Tensor Toolbox text, which is gzipped if `path` ends in .gz.

    The contents tell the format. FROSTT's lines hold the indices of an entry and its value. The
    Toolbox's files begin with `tensor`, `sptensor`, `ktensor` or `matrix`, and the shape. Titles
    and column names above either are skipped.

    Other files need no reader of nmode's. Give a fit `scipy.io.loadmat(path)[name]`, or a list or
    dict of `pandas.read_csv(path, index_col=0)` for one matrix in each file.

    Args:
        path: The file.
        index_base: The first index of a sparse file, 0 or 1, for all modes or for each. By
            default 1, as both formats define, unless the indices show that it is 0.
        order: Whether a `matrix` with one number a line is listed by rows ("C"), as pyttb does,
            or by columns ("F"), as MATLAB does. Such a file is refused without it.

    Returns:
        A `SparseTensor`, an array or a `CPTensor`, in float64 on NumPy.

    Example:
        >>> import pathlib, tempfile, nmode
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "x.tns")
        ...     _ = path.write_text("1 1 0.5\\n2 3 4.0\\n")
        ...     nmode.read_tensor(path).to_dense()
        array([[0.5, 0. , 0. ],
               [0. , 0. , 4. ]])
    """
    if order not in (None, "C", "F"):
        raise ValueError(f"order must be 'C' (by rows) or 'F' (by columns), got {order!r}")
    with closing(Text(checked_path(path))) as text:
        skip_headings(text, _KINDS, list(_STATED_BASES))
        if any(fields[0].lower() not in _KINDS for fields in text.peek(1)):
            return _frostt(text, index_base)
        # nmode states this base in all that it writes, and ends every line.
        is_ours = any(fields[-1] == STATED_BASE for fields in text.peek(1))
        tensor = _toolbox(text, index_base, order)
        if is_ours and text.is_open:
            raise text.error(
                "the last line has no end, so the file is cut short and its last number may be; "
                "if the file is whole, add a line end"
            )
        return tensor


def _toolbox(text: Text, index_base: IndexBase, order: str | None) -> Any:
    fields, position = text.line("its first line")
    kind, *remarks = (field.lower() for field in fields)
    if remarks and (len(remarks) > 1 or remarks[0] not in _STATED_BASES):
        raise text.error(f"expected {kind!r} alone; begin a title or a remark with #", position)
    if kind == "sptensor":
        stated = _STATED_BASES[remarks[0]] if remarks else None
        shape, (count,) = _shape(text), text.integers(1, "the number of entries")
        return _sparse(text, len(shape), stated if index_base is None else index_base, shape, count)
    if kind == "ktensor":
        return _ktensor(text)
    shape = _shape(text)
    if kind == "tensor":
        return _dense(text, shape, "F")
    by_rows = kind == "facmatrix" or len(shape) != 2 or [len(f) for f in text.peek(1)] == shape[1:]
    matrix = _dense(text, shape, order or "C")
    if order or by_rows or np.array_equal(matrix, matrix.ravel().reshape(shape, order="F"), True):
        return matrix
    raise text.error(
        "this matrix does not show whether it is listed by rows or by columns; pass order='C' if "
        "pyttb wrote it, or order='F' if MATLAB did"
    )


def _shape(text: Text) -> list[int]:
    (ndim,) = text.integers(1, "the number of modes", checks.MAX_ORDER)
    if not ndim:
        raise text.error("a tensor must have at least 1 mode", text.position - 1)
    return text.integers(ndim, "the sizes of the modes")


def _dense(text: Text, shape: list[int], order: Any, until: Any = None) -> np.ndarray:
    checks.dense_size([size or 1 for size in shape], f"{text.path}: the array")
    values = text.entries(0, until).values
    _check_count(text, len(values), math.prod(shape), f"values for the shape {tuple(shape)}")
    return values.reshape(shape, order=order)


def _check_count(text: Text, found: int, promised: int | None, what: str) -> None:
    if promised not in (None, found):
        raise text.error(
            f"expected {promised} {what}, found {found}; the header is wrong, or the file is cut "
            "short or holds more than one tensor"
        )


def _ktensor(text: Text) -> CPTensor:
    shape, (rank,) = _shape(text), text.integers(1, "the rank")
    weights, factors = _dense(text, [rank], "C", _FACTOR_HEADER), []
    for mode, size in enumerate(shape):
        position = text.line(f"the factor of mode {mode}")[1]
        if _shape(text) != [size, rank]:
            raise text.error(f"the factor of mode {mode} must be {size} x {rank}", position)
        factors.append(_dense(text, [size, rank], "C", _FACTOR_HEADER))
    if text.peek(1):
        raise text.error(f"expected only {len(shape)} factors", text.position)
    try:
        return CPTensor(weights, factors)
    except ValueError as error:
        raise text.error(str(error)) from error


def _frostt(text: Text, index_base: IndexBase) -> SparseTensor:
    lines = text.peek(3)
    first, widths = lines[0], [len(fields) for fields in lines]
    # Some tools begin with the order, or the order and the number of entries, and then the shape.
    if len(lines) == 3 and len(first) <= 2 and first[0] == str(widths[1]) == str(widths[2] - 1):
        ndim, *count = text.integers(len(first), "the number of modes and of entries")
        return _sparse(text, ndim, index_base, text.integers(ndim, "the sizes"), *count)
    # If the first line alone has another width, then it is the bad one.
    ndim = max(sorted(widths)[1] if len(widths) == 3 else widths[0], 2) - 1
    is_plain = len(first) == ndim + 1 and all(map(str.isdigit, first[:-1]))
    if not (is_plain or parse(" ".join(first), ndim)):
        raise text.error(
            f"expected whole-number indices and a value, or one of {', '.join(_KINDS[:4])}; begin "
            f"a title or a remark with #. {OTHER_TABLES}",
            text.position,
        )
    if all(map(_ends_like_an_index, lines)) and _OPEN_ROW.fullmatch(text.written()):
        raise text.error(
            "the last cell is empty, so the number before it may be an index or the value; fill "
            "in the values, or remove the separators at the ends of the lines",
            text.position,
        )
    return _sparse(text, ndim, index_base)


def _ends_like_an_index(fields: list[str]) -> bool:
    """Whether the last number is written as the first is: as 2, or, like it, as 2.0 or 2.0e+00."""
    whole = r"\d+" if fields[0].isdigit() else r"\d+(\.0*)?|\d\.\d*[eE]\+?\d+"
    return bool(re.fullmatch(whole, fields[-1]))


def _sparse(
    text: Text, ndim: int, index_base: Any, shape: list[int] | None = None, count: int | None = None
) -> SparseTensor:
    if ndim > checks.MAX_ORDER:
        raise text.error(
            f"lines have {ndim} indices, above the limit of {checks.MAX_ORDER} modes. "
            f"{OTHER_TABLES}"
        )
    start = text.position
    coords, values = text.entries(ndim)
    _check_count(text, len(values), count, "entries")
    low, high = coords.min(axis=1, initial=1), coords.max(axis=1, initial=0)
    if index_base is None:
        index_base = _shown_base(text, start, coords, low, high, shape) if len(values) else 1
    bases = _checked_bases(index_base, ndim)
    sizes = shape or [min(int(h) - b + 1, 2**63 - 1) for h, b in zip(high, bases, strict=True)]
    for mode, (base, size) in enumerate(zip(bases, sizes, strict=True)):
        if len(values) and not base <= int(low[mode]) <= int(high[mode]) + 1 <= base + size:
            row = np.argmax((coords[mode] < base) | (coords[mode] - base >= size))
            span_of_mode = f"from {base}" + (f" to {base + size - 1}" if shape else "")
            raise text.error(
                f"index {coords[mode, row]} is out of range: mode {mode} runs {span_of_mode}",
                start,
                int(row),
            )
    ends_in_a_corner = shape is None and values[-1] == 0 and np.array_equal(coords[:, -1], high)
    if ends_in_a_corner and np.any(coords[:, :-1].max(axis=1, initial=-1) < high):
        coords, values = coords[:, :-1], values[:-1]  # it is there only to give the shape
    coords -= np.array(bases)[:, None]
    return SparseTensor(coords, values, sizes)


def _shown_base(
    text: Text, start: int, coords: np.ndarray, low: np.ndarray, high: np.ndarray, shape: Any
) -> int:
    """The first index, as far as an index of 0 or one equal to its mode's size shows it."""
    zero, full = low == 0, shape is not None and np.any(high >= shape)
    if full or low.min() != 0:
        return int(low.max() > 0)  # the check of ranges names any line that disagrees
    if shape is None and not zero.all():
        raise text.error(
            f"the index 0 occurs in the modes {np.flatnonzero(zero).tolist()} only; pass "
            "index_base=0 if all modes count from 0, or "
            f"index_base={tuple(low.tolist())} if only those do",
            start,
            int(np.argmax(np.any(coords == 0, axis=0))),
        )
    return 0


def _checked_bases(index_base: Any, ndim: int) -> list[int]:
    given = list(index_base) if np.ndim(index_base) else [index_base] * ndim
    bases = [checks.integer(base, "index_base") for base in given]
    if len(bases) != ndim or not set(bases) <= {0, 1}:
        raise ValueError(f"index_base must be 0, 1, or {ndim} of these, got {index_base!r}")
    return bases
