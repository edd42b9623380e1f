"""Reads the slices of a PARAFAC2 fit, and stacks them into one matrix."""

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from nmode.algebra.arguments import as_floats
from nmode.algebra.arrays import is_complex
from nmode.models.base import Model
from nmode.models.labels import Labels, label_array, same_labels
from nmode.notices import warn
from nmode.operands.chunked import storage
from nmode.operands.coo.tensor import SparseTensor
from nmode.operands.data import Data, read_data
from nmode.operands.in_memory import checked_mask
from nmode.operands.intake import Intake, take_in
from nmode.progress import Progress
from nmode.shifted.layout import Layout
from nmode_backends import Array, adopt, backend_of, ready_backend


class Slices(NamedTuple):
    """Matrices with the same columns: all arrays with NaN in their holes, or all sparse.

    Attributes:
        labels: Those of the three modes. Mode 1 has labels only if all slices have the same.
        row_labels: Those of all slices' rows, one after another.
    """

    matrices: list[Any]
    labels: Labels
    row_labels: np.ndarray | None

    @property
    def lengths(self) -> np.ndarray:
        return np.array([x.shape[0] for x in self.matrices], dtype=np.int64)

    def name(self, index: int) -> str:
        """What a message calls a slice."""
        keys = self.labels.along(0)
        return f"slices[{int(index) if keys is None else keys[index : index + 1].tolist()[0]!r}]"


class Stack(NamedTuple):
    """The slices one below the other, without the empty rows at their ends.

    Attributes:
        values: The array or sparse tensor from which `intake` was made.
        missing: The number of holes in the slices as they were given.
    """

    slices: Slices
    layout: Layout
    values: Any
    intake: Intake
    missing: int

    def unobserved_columns(self) -> np.ndarray:
        """Those of a stack with holes in which only padding is observed."""
        data, layout = self.intake.operand, self.layout
        is_real = layout.sources(layout.lengths) < layout.lengths.sum()
        rows, ones = (
            data.backend.from_numpy(x[None], data.device, data.dtype)
            for x in (is_real * 1.0, np.ones(data.shape[1]))
        )
        (counts,) = data.normal_matrices([rows, ones], [1])
        return np.asarray(data.backend.to_numpy(counts)[:, 0, 0] < 0.5)


def read_slices(given: Any, mask: Any = None, columns: Labels | None = None) -> Slices:
    """Take a list or a dict of matrices, or a tensor. Labelled columns get one order.

    Args:
        columns: The labels of a model's last two modes, if the slices must match them.
    """
    if isinstance(given, Slices):
        return given
    keys = label_array(list(given)) if isinstance(given, dict) else None
    if getattr(given, "dtype", None) == np.dtype(object) and given.size in given.shape:
        given = list(np.ravel(given))  # a cell array of MATLAB's
    if not isinstance(given, list | tuple | dict):
        if isinstance(given, Iterable) and not hasattr(given, "shape"):  # such as a groupby
            raise TypeError(
                "slices must be a list or a dict of matrices, or a tensor, got a "
                f"{type(given).__name__}"
            )
        return _of_tensor(given, mask, columns)
    names = [f"slices[{key!r}]" for key in (range(len(given)) if keys is None else given)]
    if not names:
        raise ValueError("slices must hold at least one matrix, got none")
    items, parts = list(given.values()) if isinstance(given, dict) else given, []
    if (
        mask is None
        and ready_backend(items)
        and all(x.ndim == 2 and 0 not in x.shape for x in items)
    ):
        labels = Labels(None, None if keys is None else (keys, None, None))
        return Slices(_alike(list(items), names), labels, None)
    for item, name, own in zip(items, names, _masks(mask, given), strict=True):
        like = None if columns is None else Data(None, columns)
        parts.append(_checked(read_data(item, name, own, like, 0), name, 2))
        columns = columns or (parts[-1].labels if any(parts[-1].labels) else None)
    matrices = _alike([part.values for part in parts], names)
    row_labels, shared = _row_labels([part.labels.along(0) for part in parts])
    mode_names, last = columns or Labels()
    if mode_names:  # numbers that stand in for names count from the matrices' first mode
        mode_names = tuple(
            f"mode {n + 1}" if m == f"mode {n}" else m for n, m in enumerate(mode_names)
        )
    shape = len(names), max(x.shape[0] for x in matrices), matrices[0].shape[1]
    labels = Labels.of(
        mode_names and ("mode 0", *mode_names), (keys, shared, last and last[1]), shape
    )
    return Slices(matrices, labels, row_labels)


def of_matrices(labels: Labels) -> Labels:
    """The labels of the last two of three modes."""
    names, known = labels
    return Labels(names and names[1:], known and known[1:])


def _masks(mask: Any, given: Any) -> list[Any]:
    """A mask for each slice, from one for each or one for all."""
    if isinstance(mask, dict) and isinstance(given, dict):
        if unknown := [key for key in mask if key not in given]:
            raise ValueError(f"mask has the key {unknown[0]!r}, which no slice has")
        return [mask.get(key) for key in given]
    is_list = isinstance(mask, list | tuple) and any(m is None or np.ndim(m) for m in mask)
    if not (is_list or getattr(mask, "ndim", 0) == 3):
        return [mask] * len(given)
    masks = list(mask if is_list else backend_of(mask).xp.unstack(mask))
    if len(masks) not in (1, len(given)):
        raise ValueError(f"mask must be one for each of the {len(given)} slices, got {len(masks)}")
    return masks * (len(given) // len(masks))


def _of_tensor(x: Any, mask: Any, columns: Labels | None) -> Slices:
    values, labels, _ = _checked(read_data(x, "slices", mask), "slices", 3)
    count, length, width = values.shape
    if isinstance(values, SparseTensor):
        coords, fill = values.coords, values.fill_value
        ends = values.backend.to_numpy(coords[0, :]).searchsorted(range(count + 1)).tolist()
        matrices = [
            SparseTensor(coords[1:, i:j], values.values[i:j], (length, width), fill_value=fill)
            for i, j in pairwise(ends)
        ]
    else:
        matrices = list(backend_of(values).xp.unstack(values))
    own = of_matrices(labels)
    if columns and any(own):
        like = Data(None, columns)
        matrices = [read_data(Data(m, own), "slices", None, like, 0).values for m in matrices]
    rows = None if (shared := own.along(0)) is None else np.tile(shared, count)
    return Slices(_alike(matrices, ["slices"] * count), labels, rows)


def _checked(data: Data, name: str, ndim: int) -> Data:
    """Data in memory with so many axes, whose mask has become NaN."""
    x, labels, mask = data
    if isinstance(x, SparseTensor):
        if mask is not None:
            raise ValueError(f"{name} is sparse and takes no mask; use fill_value=nan for holes")
    elif isinstance(x, Model) or (storage.is_chunked(x) and not isinstance(x, np.memmap)):
        raise TypeError(f"{name} must be an array in memory or sparse, got a {type(x).__name__}")
    else:
        x, masks = storage.unmasked([x] if mask is None else [x, mask])
        backend, x = adopt(x)
        for each in masks:
            observed = checked_mask(backend, each, x)
            x = backend.xp.where(observed, as_floats((x,), name)[1][0], math.nan)
    if len(x.shape) != ndim or 0 in x.shape:
        wanted = "a matrix" if ndim == 2 else "a list of matrices or a tensor of order 3"
        raise ValueError(f"{name} must be {wanted} with entries, got shape {tuple(x.shape)}")
    return Data(x, labels)


def _alike(matrices: list[Any], names: Sequence[str]) -> list[Any]:
    """Check that the matrices can be stacked, and give dense ones one working type."""
    first = matrices[0]
    for x, name in zip(matrices, names, strict=True):
        if x.shape[1] != first.shape[1]:
            raise ValueError(
                f"slices may differ in rows but not in columns: {names[0]} has shape "
                f"{tuple(first.shape)} and {name} has {tuple(x.shape)}; transpose them if need be"
            )
        if str(getattr(x, "fill_value", None)) != str(getattr(first, "fill_value", None)):
            raise TypeError(
                f"slices must be all dense, or all sparse with one fill_value, but {names[0]} and "
                f"{name} differ"
            )
    return matrices if isinstance(first, SparseTensor) else list(as_floats(matrices, "slices")[1])


def _row_labels(rows: Sequence[Any]) -> tuple[np.ndarray | None, np.ndarray | None]:
    """The labels of all rows, and those that all slices share."""
    if any(part is None for part in rows):
        return None, None
    one_type = len({part.dtype for part in rows}) == 1
    shared = all(len(part) == len(rows[0]) and same_labels(part, rows[0]) for part in rows[1:])
    return np.concatenate(rows, dtype=None if one_type else object), rows[0] if shared else None


def stacked(slices: Slices, rank: int, progress: Progress, padded: bool = True) -> Stack:
    """Stack slices that have rows enough for `rank`."""
    lengths = slices.lengths
    _check_rows(slices, lengths, rank, "rows")
    stack = _stack(slices, lengths, progress, padded)
    if not stack.missing:
        return stack
    places = stack.layout.places(lengths)
    seen = ~stack.intake.operand.unobserved_slices()[0][places]
    firsts = np.cumsum(lengths) - lengths
    counts = np.add.reduceat(seen.astype(np.int64), firsts)
    _check_rows(slices, counts, rank, "rows with an observed entry")
    ends = np.maximum.reduceat(seen * np.arange(1, len(seen) + 1), firsts) - firsts
    if len(gaps := np.flatnonzero(counts < ends)):
        warn(f"nothing is observed in some rows of {slices.name(gaps[0])}, so no fit can tell them")
    if np.array_equal(ends, lengths):
        return stack
    return _stack(slices, ends, progress, padded)._replace(missing=stack.missing)


def _check_rows(slices: Slices, counts: np.ndarray, rank: int, what: str) -> None:
    if len(short := np.flatnonzero(counts < rank)):
        more = f", as have {len(short) - 1} more" if len(short) > 1 else ""
        raise ValueError(
            f"{slices.name(short[0])} has {counts[short[0]]} {what}, fewer than the rank, {rank}"
            f"{more}; leave such slices out, or lower the rank"
        )


def _stack(slices: Slices, lengths: np.ndarray, progress: Progress, padded: bool) -> Stack:
    first = slices.matrices[0]
    is_sparse = isinstance(first, SparseTensor)
    backend = first.backend if is_sparse else backend_of(first)
    layout = Layout(backend, first.device, lengths, padded)
    values = (_sparse_stack if is_sparse else _dense_stack)(slices.matrices, layout)
    if is_complex(backend.xp, values.dtype):
        raise TypeError(f"slices must be real, got the type {values.dtype}")
    try:
        intake = take_in(values, progress)
    except ValueError:
        _name_bad_slice(slices, progress)
        raise
    missing = intake.operand.missing
    padding = (layout.size - int(lengths.sum())) * first.shape[1] if is_sparse and missing else 0
    return Stack(slices, layout, values, intake, missing - padding)


def _name_bad_slice(slices: Slices, progress: Progress) -> None:
    """Raise the error of the stack again, with a place that the user knows."""
    for index, x in enumerate(slices.matrices):
        try:
            take_in(x, progress)
        except ValueError as error:
            raise ValueError(f"in {slices.name(index)}, {error}") from None


def _dense_stack(matrices: Sequence[Array], layout: Layout) -> Array:
    xp, parts, width = layout.xp, [], matrices[0].shape[1]
    for members, length, _ in layout.groups:
        own = layout.lengths[members]
        shape = (length - int(own.min()), width)
        zeros = xp.zeros(shape, dtype=matrices[0].dtype, device=layout.device)
        for index, rows in zip(members.tolist(), own.tolist(), strict=True):
            x = matrices[index]
            parts.append(x if x.shape[0] == rows else x[:rows, :])
            if rows < length:
                parts.append(zeros[: length - rows, :])
    return xp.concat(parts)


def _sparse_stack(matrices: Sequence[SparseTensor], layout: Layout) -> SparseTensor:
    xp, order = layout.xp, np.argsort(layout.firsts).tolist()
    rows = xp.concat([matrices[i].coords[0, :] + int(layout.firsts[i]) for i in order])
    coords = xp.stack([rows, xp.concat([matrices[i].coords[1, :] for i in order])])
    values = xp.concat([matrices[i].values for i in order])
    shape = (layout.size, matrices[0].shape[1])
    return SparseTensor(coords, values, shape, fill_value=matrices[0].fill_value)
