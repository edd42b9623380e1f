"""The one door for data. Fits, measures, diagnostics, plots and writers all call `read_data`."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from array_api_compat import is_dask_array

from nmode.models.base import Model
from nmode.models.foreign import own_model
from nmode.models.labels import Labels, labels_of
from nmode.operands.alignment import aligned, rearranged, rearranged_labels, rearrangement
from nmode.operands.chunked import storage
from nmode.operands.chunked.blocks import read
from nmode.operands.coo.tensor import as_sparse
from nmode.operands.frames import frame_values, is_frame, with_all_names
from nmode_backends import adopt, backend_of, common_backend, find_backend, ready_backend


class Data(NamedTuple):
    """What a user handed over, with nothing lost.

    Attributes:
        values: An array, which may be masked or chunked, or a `SparseTensor` or another model.
            Plain nested lists stay lists, so that they can join the arrays beside them.
        labels: Its names and labels.
        mask: None, or an array of the shape of `values` that is true where they are observed.
    """

    values: Any
    labels: Labels = Labels()
    mask: Any = None


def read_data(
    x: Any, name: str = "x", mask: Any = None, like: Any = None, free_axis: int | None = None
) -> Data:
    """Split any input into values and labels, and bring its mask to their shape.

    Args:
        x: What the user gave. It may already be `Data`.
        name: What errors call it.
        mask: The user's mask, which refers to `x` as it was given.
        like: A model or `Data`. If both have labels, the result has its axes and slices in
            that order.
        free_axis: An axis of `like` along which `x` has slices of its own.
    """
    if mask is None and ready_backend((x,)):
        return Data(x)
    values, labels, own_mask = x if isinstance(x, Data) else (*_unwrapped(x, name), None)
    if mask is not None:
        values = adopt(values)[1] if isinstance(values, list | tuple) else values
        own_mask = spread_over(values, labels, mask, name)
    wanted = like.labels if isinstance(like, Data) else labels_of(like)
    if moves := rearrangement(labels, wanted, name, free_axis, isinstance(values, Model)):
        if own_mask is not None and not isinstance(values, Model):
            own_mask = own_mask if is_dask_array(own_mask) else in_memory(own_mask)
            own_mask = rearranged(own_mask, moves, name)
        values, labels = rearranged(values, moves, name), rearranged_labels(labels, moves)
    return Data(values, with_all_names(labels), own_mask)


def in_memory(values: Any) -> Any:
    """Read values that are on disk or on Dask. Masked ones keep their mask."""
    return read(values, ()) if storage.is_chunked(values) else values


def _unwrapped(x: Any, name: str) -> tuple[Any, Labels]:
    """The values and labels of an input. A mode that has no name among named ones has None."""
    if isinstance(x, list | tuple):
        return (x, Labels()) if _is_plain(x) else _stacked(dict(enumerate(x)), name)
    x, labels = own_model(x), labels_of(x)
    if hasattr(x, "dims") and hasattr(type(x), "isel"):  # xarray's
        x = x.data
    elif is_frame(x):
        return frame_values(x, name)
    if (sparse := as_sparse(x)) is not None:
        return sparse, labels
    if isinstance(x, dict):
        return _stacked(x, name, keys=list(x))
    if isinstance(x, Mapping):  # an open file of NumPy's or of h5py's
        raise TypeError(f"{name} must be one of the {type(x).__name__}'s arrays, {list(x)[:8]}")
    if isinstance(x, str | os.PathLike):
        raise TypeError(f"{name} must hold numbers, got {x!r}; read a file with nmode.read_tensor")
    if _is_cell_array(x):
        return _stacked(dict(enumerate(x.flat)), name)
    if isinstance(x, Model) or storage.is_chunked(x) or find_backend(x):
        return x, labels
    array = np.asanyarray(x) if hasattr(x, "__array__") else x  # netCDF4 gives a masked one
    return array if isinstance(array, np.ma.MaskedArray) else adopt(array)[1], labels


def _is_cell_array(x: Any) -> bool:
    """Whether `x` is a row or a column of arrays, as SciPy reads MATLAB's cell arrays."""
    is_vector = isinstance(x, np.ndarray) and x.dtype == object and 0 < x.size in x.shape
    return is_vector and isinstance(x.flat[0], np.ndarray)


def _is_plain(items: Sequence[Any]) -> bool:
    """Whether lists hold only numbers and plain NumPy arrays, which NumPy stacks with no loss."""
    for item in items:
        if isinstance(item, list | tuple):
            if not _is_plain(item):
                return False
        elif not (isinstance(item, dict) or getattr(item, "ndim", hasattr(item, "shape"))):
            return True  # a row of numbers
        elif type(item) is not np.ndarray:
            return False
    return True


def _stacked(items: dict[Any, Any], name: str, keys: Any = None) -> tuple[Any, Labels]:
    """The items along a new first mode, each in the order of the first that has labels."""
    named = {f"{name}[{key!r}]": item for key, item in items.items()}
    parts = {where: _item(item, where) for where, item in named.items()}
    if not parts:
        raise ValueError(f"{name} must not be empty")
    leader = next((labels for _, labels in parts.values() if any(labels)), Labels())
    arrays = {where: aligned(*part, leader, where) for where, part in parts.items()}
    (first, shape), *others = ((where, tuple(array.shape)) for where, array in arrays.items())
    for where, other in others:
        if other != shape:
            raise ValueError(
                f"the items of {name} must have one shape, but {first} has {shape} and {where} "
                f"has {other}; pad them with NaN, which marks a hole"
            )
    if any(map(np.ma.is_masked, arrays.values())):
        values = np.ma.stack(list(arrays.values()))
    else:
        backend, plain = common_backend(list(arrays.values()))
        values = backend.xp.stack(plain)
    # A frame's corner cell often holds the name of its sample, which is not that of a mode.
    given = [labels.mode_names or () for _, labels in parts.values() if any(labels)]
    names = [n if all(n in own for own in given) else None for n in leader.mode_names or ()]
    labels = (keys, *(leader.mode_labels or [None] * len(shape)))
    return values, Labels.of([None, *names] if names else None, labels, values.shape)


def _item(item: Any, name: str) -> tuple[Any, Labels]:
    if isinstance(item, str | bytes | None):
        raise TypeError(
            f"{name} must be an array or a data frame, got {type(item).__name__}; of a dict "
            "from scipy.io.loadmat, pass the one variable that holds the tensor"
        )
    values, labels = _unwrapped(item, name)
    if isinstance(values, Model):
        raise TypeError(
            f"{name} must be dense to be stacked, got a {type(item).__name__}; make it dense, or "
            "put all entries in one SparseTensor"
        )
    return adopt(values)[1] if isinstance(values, list | tuple) else in_memory(values), labels


def spread_over(values: Any, labels: Labels, mask: Any, name: str, role: str = "mask") -> Any:
    """A mask or weights, matched by label and broadcast to the shape of `values`."""
    mask, own = _unwrapped(mask, role)
    mask = mask.to_dense() if isinstance(mask, Model) else mask
    mask = adopt(mask)[1] if isinstance(mask, list | tuple) else mask
    shape = storage.known_shape(values, name)
    if not storage.is_chunked(values) or math.prod(storage.known_shape(mask, role)) != math.prod(
        shape
    ):
        mask = in_memory(mask)
    mask = mask.map_blocks(_unhidden, meta=_unhidden(mask._meta)) if is_dask_array(mask) else mask
    mask = aligned(_unhidden(mask), own, labels, role, broadcast=True)
    given = tuple(mask.shape)
    if given == shape or isinstance(values, Model):  # a sparse tensor's operand refuses masks
        return mask
    pairs = zip(reversed(given), reversed(shape), strict=False)
    if len(given) > len(shape) or any(size not in (1, wanted) for size, wanted in pairs):
        raise ValueError(
            f"{role} must have the shape of {name}, {shape}, or one that broadcasts to it, "
            f"got {given}"
        )
    return backend_of(mask).xp.broadcast_to(mask, shape)


def _unhidden(mask: Any) -> Any:
    """What a masked array hides is not known to be observed."""
    return mask.filled(False) if isinstance(mask, np.ma.MaskedArray) else mask
