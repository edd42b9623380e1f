"""Names of modes, labels of their indices, and matching one labelled input to another."""

from collections.abc import Iterable, Sequence
from datetime import date, datetime, time
from typing import Any, NamedTuple

import numpy as np

from nmode import checks
from nmode_backends import backend_of


class Labels(NamedTuple):
    """What a labelled input passes on to its model. Either part is None if there is none."""

    mode_names: tuple[str, ...] | None = None
    mode_labels: tuple[np.ndarray | None, ...] | None = None


def label_array(labels: Any) -> np.ndarray:
    """Return labels as a read-only host array, without turning 1 beside "a" into "1"."""
    if isinstance(labels, str) or not isinstance(labels, Iterable):
        raise TypeError(f"the labels of a mode must be a list or an array, got {labels!r}")
    if hasattr(labels, "dtype"):
        array = backend_of(labels).to_numpy(labels)
        if not array.flags.writeable and array.flags.owndata:
            return array
        array = array.copy()
    else:
        items = list(labels)
        array = np.fromiter(items, dtype=object, count=len(items))
        if len(set(map(type, items))) == 1 and isinstance(items[0], int | float | np.generic):
            typed = np.array(items)
            array = typed if np.issubdtype(typed.dtype, type(items[0])) else array
    array.flags.writeable = False
    return array


def checked_labels(mode_names: Any, mode_labels: Any, shape: Sequence[int]) -> Labels:
    """Return one name, and one array of labels or None, for each axis of `shape`."""
    if mode_names is not None:
        mode_names = (mode_names,) if isinstance(mode_names, str) else tuple(map(str, mode_names))
        if not len(mode_names) == len(set(mode_names)) == len(shape):
            raise ValueError(f"mode_names must be {len(shape)} distinct names, got {mode_names}")
    if mode_labels is not None:
        mode_labels = tuple(None if part is None else label_array(part) for part in mode_labels)
        sizes = [None if part is None else part.shape for part in mode_labels]
        if len(sizes) != len(shape) or any(
            given not in (None, (size,)) for given, size in zip(sizes, shape, strict=True)
        ):
            raise ValueError(f"mode_labels must have the lengths {tuple(shape)}, got {sizes}")
    return Labels(mode_names, mode_labels)


def split_labels(x: Any) -> tuple[Any, Labels]:
    """Return the data of an input, which may be an xarray `DataArray`, and its labels."""
    if not _is_xarray(x):
        return x, Labels(getattr(x, "mode_names", None), getattr(x, "mode_labels", None))
    if hasattr(x, "data_vars"):
        raise TypeError(
            f"got an xarray Dataset; pass one of its variables {list(x.data_vars)}, or all of "
            "them with dataset.to_dataarray()"
        )
    labels = [x.indexes[name].to_numpy() if name in x.indexes else None for name in x.dims]
    return x.data, checked_labels(x.dims, labels, x.shape)


def _is_xarray(x: Any) -> bool:
    return hasattr(x, "dims") and hasattr(x, "indexes")


def mode_index(model: Any, mode: Any) -> int:
    """Return a mode of a model, given by number or by name, counted after its batch axes."""
    return checks.mode(mode, model.ndim - model.batch_dims, names=model.mode_names)


def axis_labels(model: Any, axis: int) -> tuple[str, np.ndarray]:
    """Return the name and the labels of an axis. Where it has none, they are made of numbers."""
    mode = axis - model.batch_dims
    default = f"mode {mode}" if mode >= 0 else f"batch {axis}"
    labels = model.mode_labels and model.mode_labels[axis]
    return (
        model.mode_names[axis] if model.mode_names else default,
        np.arange(model.shape[axis]) if labels is None else labels,
    )


def aligned(x: Any, like: Any, name: str, free_axis: int | None = None) -> Any:
    """Return a labelled `x` with its axes, and the slices along each, in the order of `like`.

    Input without labels is returned as it is, to be matched by position.

    Args:
        x: A mask, or new data for a model.
        like: The data, the model, or their `Labels`.
        name: What errors call `x`.
        free_axis: An axis of `like` along which `x` has slices of its own.
    """
    if not any(own := split_labels(x)[1]) or not any(wanted := split_labels(like)[1]):
        return x
    ndim = len(wanted.mode_names or wanted.mode_labels or ())
    if x.ndim != ndim:
        modes = f"the modes {wanted.mode_names}" if wanted.mode_names else f"{ndim} modes"
        raise ValueError(f"{name} must have {modes}, got {own.mode_names or x.ndim}")
    order = _axis_order(own.mode_names or (), wanted.mode_names or (), ndim)
    places: list[np.ndarray | None] = []
    for axis, source in enumerate(order):
        given = own.mode_labels[source] if own.mode_labels else None
        known = wanted.mode_labels[axis] if wanted.mode_labels else None
        if axis == free_axis or given is None or known is None or _same(given, known):
            places.append(None)
            continue
        where = f"mode {wanted.mode_names[axis]!r}" if wanted.mode_names else f"mode {axis}"
        places.append(label_positions(given, known, f"{where} of {name}"))
        if _is_xarray(x):  # a sparse tensor may lack slices: they hold its fill value
            label_positions(known, given, f"{where}, but not {name},")
    if order == sorted(order) and all(place is None for place in places):
        return x
    if _is_xarray(x):
        return _rearranged_xarray(x, order, places)
    if not hasattr(x, "coords"):
        raise ValueError(
            f"{name}, a model with the modes {own.mode_names}, has its modes or labels in another "
            "order than the tensor it must match; transpose or sort the data to the model's order"
        )
    return _rearranged_sparse(x, order, places, wanted.mode_labels or ())


def aligned_with_mask(
    x: Any, mask: Any, like: Any, name: str, free_axis: int | None = None
) -> tuple[Any, Any]:
    """As `aligned`, for data and its mask, which refers to the data as it was given."""
    moved = aligned(x, like, name, free_axis)
    if moved is x or mask is None:
        return moved, mask
    mask = split_labels(aligned(mask, x, "mask"))[0]
    mask = backend_of(mask).to_numpy(mask)
    if not _is_xarray(x):
        raise ValueError(f"mask cannot be used with a sparse {name}; leave those entries out of it")
    if mask.shape != x.shape:
        raise ValueError(f"mask must have the shape of {name}, {x.shape}, got {mask.shape}")
    return moved, aligned(x.copy(data=mask), like, "mask", free_axis)


def _axis_order(given: Sequence[str], wanted: Sequence[str], ndim: int) -> list[int]:
    """For each wanted axis the given one of that name; the others keep their order."""
    spare = (axis for axis in range(ndim) if not given or given[axis] not in wanted)
    names: Sequence[str | None] = wanted or [None] * ndim
    return [given.index(name) if name in given else next(spare) for name in names]


def _keys(labels: np.ndarray) -> list[Any]:
    """Labels as Python values that are equal whichever unit or type of array held them."""
    if labels.dtype.kind in "mM":
        coarse = labels.astype(f"{labels.dtype.kind}8[us]")
        return list(labels) if np.any(coarse != labels) else coarse.tolist()
    return [datetime.combine(x, time()) if type(x) is date else x for x in labels.tolist()]


def _same(given: np.ndarray, known: np.ndarray) -> bool:
    """Whether the labels agree one by one, be they repeated or NaN."""
    if given.dtype == known.dtype and given.tolist() == known.tolist():
        return True
    return len(given) == len(known) and all(
        a is b or a == b or (a != a and b != b)
        for a, b in zip(_keys(given), _keys(known), strict=True)
    )


def label_positions(given: np.ndarray, known: np.ndarray, where: str) -> np.ndarray:
    """Return the position in `known` of each of the `given` labels."""
    positions = {key: position for position, key in enumerate(_keys(known))}
    if len(positions) < len(known):
        raise ValueError(f"{where} cannot be matched by label, since labels are repeated")
    try:
        return np.array([positions[key] for key in _keys(given)], dtype=np.int64)
    except KeyError as error:
        examples = ", ".join(map(repr, list(positions)[:3]))
        raise ValueError(
            f"{where} has the label {error.args[0]!r}, which is not among the {len(known)} "
            f"that it must match ({examples}{', ...' * (len(known) > 3)})"
        ) from None


def _rearranged_xarray(x: Any, order: list[int], places: list[np.ndarray | None]) -> Any:
    x = x.transpose(*(x.dims[axis] for axis in order))
    pairs = zip(x.dims, places, strict=True)
    return x.isel({dim: np.argsort(place) for dim, place in pairs if place is not None})


def _rearranged_sparse(
    x: Any, order: list[int], places: list[np.ndarray | None], wanted: Sequence[Any]
) -> Any:
    backend = backend_of(x.coords)
    coords, shape, labels = [], [], []
    for axis, (source, place) in enumerate(zip(order, places, strict=True)):
        row, size = x.coords[source, :], x.shape[source]
        part = x.mode_labels and x.mode_labels[source]
        if place is not None:
            row = backend.xp.take(backend.from_numpy(place, row.device, row.dtype), row)
            size, part = len(wanted[axis]), wanted[axis]
        coords.append(row)
        shape.append(size)
        labels.append(part)
    return type(x)(
        backend.xp.stack(coords),
        x.values,
        shape,
        fill_value=x.fill_value,
        mode_names=x.mode_names and [x.mode_names[axis] for axis in order],
        mode_labels=labels,
    )
