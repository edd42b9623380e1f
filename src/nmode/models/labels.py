"""Names of modes, and labels of their indices."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import date, datetime, time, timedelta
from typing import Any, NamedTuple

import numpy as np

from nmode import checks
from nmode_backends import asarray, backend_of


class Labels(NamedTuple):
    """What a labelled input passes on to its model. Either part is None if there is none."""

    mode_names: tuple[str, ...] | None = None
    mode_labels: tuple[np.ndarray | None, ...] | None = None

    @classmethod
    def of(cls, names: Any, labels: Sequence[Any], shape: Sequence[int]) -> "Labels":
        """From a name and labels for each mode, any of which may be None."""
        known = labels if any(part is not None for part in labels) else None
        named = tuple(names) if any(name is not None for name in names or ()) else None
        return cls(named, checked_labels(None, known, shape).mode_labels)

    def along(self, axis: int) -> np.ndarray | None:
        """The labels of one axis, if it has any."""
        return self.mode_labels[axis] if self.mode_labels else None

    @property
    def ndim(self) -> int:
        """The number of axes, or 0 if nothing is known of them."""
        return len(self.mode_names or self.mode_labels or ())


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


def labels_of(x: Any) -> Labels:
    """Return the labels of a model or of an xarray, and none for anything else."""
    if not (hasattr(x, "dims") and hasattr(type(x), "isel")):
        return Labels(getattr(x, "mode_names", None), getattr(x, "mode_labels", None))
    if hasattr(x, "data_vars"):
        raise TypeError(
            f"got an xarray Dataset; pass one of its variables {list(x.data_vars)}, or all of "
            "them with dataset.to_dataarray()"
        )
    indexes = getattr(x, "indexes", {})
    labels = [indexes[name].to_numpy() if name in indexes else None for name in x.dims]
    return checked_labels(x.dims, labels, x.shape)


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


def _keys(labels: np.ndarray) -> list[Any]:
    """Labels as Python values that are equal whichever unit or type of array held them."""
    if labels.dtype.kind in "mM":
        coarse = labels.astype(f"{labels.dtype.kind}8[us]")
        return list(labels) if np.any(coarse != labels) else coarse.tolist()
    return [datetime.combine(x, time()) if type(x) is date else x for x in labels.tolist()]


def same_labels(given: np.ndarray, known: np.ndarray) -> bool:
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


def holds_labels(values: Any) -> bool:
    """Whether a value, or a list or an array of them, is text, dates or the like, and no number."""
    if isinstance(values, list | tuple):
        return bool(values) and holds_labels(values[0])
    if hasattr(values, "dtype"):
        on_host = isinstance(values, np.ndarray | np.generic) or hasattr(values, "to_numpy")
        return on_host and np.asarray(values).dtype.kind in "OSUTMm"
    return isinstance(values, str | bytes | date | time | timedelta)


def axis_positions(model: Any, axis: int, given: Any) -> np.ndarray:
    """Return the position of one label of a model's axis, or those of a list of them."""
    name, known = axis_labels(model, axis)
    single = not (isinstance(given, list | tuple | range) or getattr(given, "ndim", 0) > 0)
    labels = label_array([given] if single else given)
    if known.dtype.kind == "M":  # so that "2024-01-31" names a day
        labels = labels.astype("M8") if labels.dtype.kind in "OU" else labels
    positions = label_positions(labels.ravel(), known, f"the request for {name!r}")
    return positions.reshape(() if single else labels.shape)


def positions_of(model: Any, coords: Any) -> Any:
    """Return the `coords` of `entries` with positions in place of any labels."""
    if isinstance(coords, Mapping):
        names = [axis_labels(model, axis)[0] for axis in range(model.ndim)]
        if set(coords) != set(names):
            raise ValueError(f"coords must have the keys {names}, got {list(coords)}")
        rows = [axis_positions(model, axis, coords[name]) for axis, name in enumerate(names)]
    elif (
        model.mode_labels
        and (isinstance(coords, list | tuple) or holds_labels(coords))
        and len(coords) == model.ndim
        and any(map(holds_labels, coords))
    ):
        rows = [
            axis_positions(model, axis, row) if holds_labels(row) else asarray(row, "numpy")
            for axis, row in enumerate(coords)
        ]
    else:
        return coords
    if len({row.shape for row in rows} - {()}) > 1:
        raise ValueError(f"coords must have rows of one length, got {[r.shape for r in rows]}")
    return np.stack(np.broadcast_arrays(*rows))


def united_labels(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Every label once, in the order in which they first appear."""
    firsts: dict[Any, int] = {}
    for position, key in enumerate(key for part in parts for key in _keys(part)):
        firsts.setdefault(key, position)
    alike = len({part.dtype.kind for part in parts}) == 1
    return np.concatenate(parts, dtype=None if alike else object)[list(firsts.values())]
