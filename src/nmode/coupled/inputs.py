"""Names the modes of a coupled fit's inputs, and joins those that are shared by their labels."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nmode import checks
from nmode.algebra.arrays import is_complex
from nmode.models.labels import label_array, label_positions, same_labels, united_labels
from nmode.operands.coo.tensor import SparseTensor
from nmode.operands.data import Data, read_data
from nmode.operands.intake import Intake, take_in
from nmode.progress import Progress

# What frames and xarray call a mode that nobody named.
_UNNAMED = re.compile(r"mode \d+|dim_\d+")


class Input(NamedTuple):
    """One tensor of a coupled fit.

    Attributes:
        modes: For each of its modes, the number of the joint one.
        places: For each of its modes, where its slices are in the joint one; None if they are all.
    """

    intake: Intake
    modes: tuple[int, ...]
    places: tuple[np.ndarray | None, ...]


class Joined(NamedTuple):
    """The inputs, and the name, size and labels of each joint mode."""

    inputs: list[Input]
    names: tuple[str, ...]
    sizes: tuple[int, ...]
    labels: tuple[np.ndarray | None, ...]

    def present(self, mode: int) -> dict[int, np.ndarray]:
        """For each input that has the mode, the slices of which it has observed anything."""
        found = {}
        for t, (intake, modes, places) in enumerate(self.inputs):
            if mode in modes:
                k, empty = modes.index(mode), intake.operand.unobserved_slices()
                found[t] = np.zeros(self.sizes[mode], bool)
                rows = slice(None) if places[k] is None else places[k]
                found[t][rows] = ~empty[k] if empty else True
        return found


def for_each(values: Any, count: int, name: str, keys: Any = None) -> list[Any]:
    """An argument that has one item for each input, in a list or under the inputs' keys."""
    if values is None:
        return [None] * count
    if isinstance(values, dict) and keys is not None:
        if unknown := [key for key in values if key not in keys]:
            raise ValueError(
                f"{name} has the key {unknown[0]!r}, but tensors has only {list(keys)}"
            )
        return [values.get(key) for key in keys]
    values = list(values) if getattr(values, "ndim", 0) == 1 else values
    if not isinstance(values, list | tuple) or len(values) != count:
        got = len(values) if isinstance(values, list | tuple) else f"a {type(values).__name__}"
        raise ValueError(
            f"{name} must be a list with one item for each of {count} tensors, got {got}"
        )
    return list(values)


def listed(tensors: Any) -> tuple[dict[str, Any], Any]:
    """The tensors by what messages call them, and their keys if they have any."""
    if hasattr(tensors, "data_vars"):  # a Dataset of xarray's
        tensors = dict(tensors.data_vars)
    if not isinstance(tensors, list | tuple | dict):
        raise TypeError(
            f"tensors must be a list or a dict of tensors, got a {type(tensors).__name__}"
        )
    if not tensors:
        raise ValueError("tensors must hold at least one tensor, got none")
    keys = list(tensors) if isinstance(tensors, dict) else None
    return {f"tensors[{key!r}]": tensors[key] for key in keys or range(len(tensors))}, keys


def checked_shares(importance: Any, tensors: Any) -> np.ndarray:
    """Each tensor's share of the importance."""
    items, keys = listed(tensors)
    given = for_each(importance, len(items), "importance", keys)
    shares = np.array([1.0 if x is None else checks.non_negative(x, "importance") for x in given])
    if not shares.all():
        raise ValueError(f"importance must be positive, got {importance}; leave such a tensor out")
    return np.asarray(shares / shares.sum())


def read_inputs(tensors: Any, modes: Any, mask: Any, progress: Progress) -> Joined:
    """Take the arguments of `coupled_cp`."""
    items, keys = listed(tensors)
    masks = for_each(mask, len(items), "mask", keys)
    data = {name: read_data(x, name, m) for (name, x), m in zip(items.items(), masks, strict=True)}
    intakes = taken_in(data, progress)
    names = _mode_names(intakes, for_each(modes, len(items), "modes", keys))
    return joined(intakes, names)


def taken_in(data: dict[str, Data], progress: Progress) -> dict[str, Intake]:
    """Operands of one library, device and type."""
    intakes = {}
    for name, x in data.items():
        try:
            intakes[name] = take_in(x, progress)
        except (TypeError, ValueError) as error:
            raise type(error)(f"in {name}, {error}") from None
        if is_complex(intakes[name].operand.xp, intakes[name].operand.dtype):
            raise TypeError(f"{name} must be real, got the type {intakes[name].operand.dtype}")
    operands = [intake.operand for intake in intakes.values()]
    if len({(x.backend.name, str(x.device)) for x in operands}) > 1:
        found = ", ".join(f"{x.backend.name} on {x.device}" for x in operands)
        raise TypeError(
            f"tensors must be of one library and device, got {found}; use nmode.asarray"
        )
    xp = operands[0].xp
    if len({x.dtype for x in operands}) > 1:
        for name, x in data.items():
            if not intakes[name].operand.is_double:
                intakes[name] = take_in(x._replace(values=_in_double(xp, x.values)), progress)
    return intakes


def _in_double(xp: Any, x: Any) -> Any:
    if isinstance(x, SparseTensor):
        return x.to(xp.float64)
    return x.astype(np.float64) if hasattr(x, "astype") else xp.astype(x, xp.float64)


def _mode_names(intakes: dict[str, Intake], given: list[Any]) -> list[tuple[str, ...]]:
    """The user's names, or else the data's. Unnamed modes are not shared, but for the first."""
    named: list[list[str | None]] = []
    for (name, intake), own in zip(intakes.items(), given, strict=True):
        ndim = len(intake.operand.shape)
        if own is None:
            own = intake.labels.mode_names or [None] * ndim
            named.append([None if n is None or _UNNAMED.fullmatch(n) else n for n in own])
            continue
        own = list(map(str, own if isinstance(own, str) else checks.sequence(own, "each of modes")))
        if not len(own) == len(set(own)) == ndim:
            raise ValueError(f"modes must give {name} {ndim} distinct names, got {own}")
        named.append(own)
    first = next((own[0] for own in named if own[0]), "sample")
    for t, (name, own) in enumerate(zip(intakes, named, strict=True)):
        others = {n for u, theirs in enumerate(named) if u != t for n in theirs if n}
        if own[0] is None and not others.intersection(own) and first not in own:
            own[0] = first
        own[:] = [n or f"mode {k} of {name}" for k, n in enumerate(own)]
    for t, (name, own) in enumerate(zip(intakes, named, strict=True)):
        others = {n for u, theirs in enumerate(named) if u != t for n in theirs if n}
        if others and not others.intersection(own):
            raise ValueError(
                f"{name}, with the modes {own}, shares none with the other tensors; give shared "
                'modes one name, as in modes=["ijk", "il"]'
            )
    return [tuple(map(str, own)) for own in named]


def joined(intakes: dict[str, Intake], modes: Sequence[Sequence[str]]) -> Joined:
    """Give every joint mode the labels of all its inputs, in the order in which they appear."""
    names = tuple(dict.fromkeys(name for own in modes for name in own))
    places: list[list[np.ndarray | None]] = [[None] * len(own) for own in modes]
    sizes, labels = [], []
    for mode in names:
        users = {
            name: (t, own.index(mode), intake)
            for t, ((name, intake), own) in enumerate(zip(intakes.items(), modes, strict=True))
            if mode in own
        }
        known = {name: x.labels.along(k) for name, (_, k, x) in users.items()}
        whole = _union(mode, {name: own for name, own in known.items() if own is not None})
        size = 0 if whole is None else len(whole)
        for name, (t, k, intake) in users.items():
            own, length = known[name], intake.operand.shape[k]
            size = size or length
            if own is None and length != size:
                raise ValueError(
                    f"mode {mode!r} has {size} slices, but {length} in {name}; label them all, "
                    "or fill those that a tensor lacks with NaN"
                )
            if own is not None and whole is not None and not same_labels(own, whole):
                places[t][k] = label_positions(own, whole, f"mode {mode!r} of {name}")
        sizes.append(size)
        labels.append(whole)
    inputs = [
        Input(intake, tuple(map(names.index, own)), tuple(where))
        for intake, own, where in zip(intakes.values(), modes, places, strict=True)
    ]
    return Joined(inputs, names, tuple(sizes), tuple(labels))


def _union(mode: str, labels: dict[str, np.ndarray]) -> np.ndarray | None:
    if not labels:
        return None
    first, *others = labels.values()
    if all(same_labels(own, first) for own in others):
        return first
    for name, own in labels.items():
        if len(united_labels([own])) < len(own):
            raise ValueError(f"mode {mode!r} of {name} cannot be joined, since labels are repeated")
    return label_array(united_labels([first, *others]))


def check_overlap(data: Joined) -> None:
    """Refuse a mode that is shared in name only, as when one input's labels are text."""
    for mode, name in enumerate(data.names):
        present = data.present(mode)
        counts = np.sum(list(present.values()), axis=0)
        for t, own in present.items() if len(present) > 1 else ():
            if counts[own].max(initial=0) < 2:
                labels = data.labels[mode]
                such = "" if labels is None else f", such as {labels[own][:3].tolist()}"
                raise ValueError(
                    f"no other tensor has any of the slices of tensor {t} in mode {name!r}{such}, "
                    "so nothing couples them"
                )
