"""Brings the axes of labelled values, and the slices along each, into the order of others."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from array_api_compat import is_dask_array

from nmode.models.base import Model
from nmode.models.labels import Labels, label_positions, labels_of, same_labels
from nmode.operands.coo.tensor import SparseTensor
from nmode_backends import backend_of


class Move(NamedTuple):
    """What one axis of the result is made of.

    Attributes:
        source: The axis of the values, or None if they are broadcast along this one.
        places: Where each of its slices goes, or None if they stay.
        labels: The labels after that move.
    """

    source: int | None
    places: np.ndarray | None = None
    labels: np.ndarray | None = None


def aligned(values: Any, own: Labels, wanted: Labels, name: str, broadcast: bool = False) -> Any:
    """Dense values in the wanted order. With `broadcast`, a mode that they lack gets size 1."""
    moves = rearrangement(own, wanted, name, broadcast=broadcast)
    return rearranged(values, moves, name) if moves else values


def check_same_order(model: Any, wanted: Labels, name: str) -> None:
    """Refuse a model whose modes or labels are not in the wanted order."""
    if moves := rearrangement(labels_of(model), wanted, name, may_lack=True):
        rearranged(model, moves, name)


def rearrangement(
    own: Labels,
    wanted: Labels,
    name: str,
    free_axis: int | None = None,
    may_lack: bool = False,
    broadcast: bool = False,
) -> list[Move]:
    """The move of each wanted axis, or none if all is in order or is matched by position.

    Args:
        name: What errors call the values.
        free_axis: A wanted axis along which the values have slices of their own.
        may_lack: Whether slices may be absent, as those of a sparse tensor hold its fill value.
        broadcast: Whether modes may be absent.
    """
    if not any(own) or not any(wanted):
        return []
    if own.ndim > wanted.ndim or (own.ndim < wanted.ndim and not broadcast):
        modes = f"the modes {wanted.mode_names}" if wanted.mode_names else f"{wanted.ndim} modes"
        raise ValueError(f"{name} must have {modes}, got {own.mode_names or own.ndim}")
    moves, names = [], wanted.mode_names or [None] * wanted.ndim
    for axis, source in enumerate(_sources(own.mode_names or [None] * own.ndim, names)):
        given = own.mode_labels[source] if own.mode_labels and source is not None else None
        known = wanted.mode_labels[axis] if wanted.mode_labels else None
        if axis == free_axis or given is None or known is None or same_labels(given, known):
            moves.append(Move(source, None, given))
            continue
        where = f"mode {axis if names[axis] is None else repr(names[axis])}"
        moves.append(Move(source, label_positions(given, known, f"{where} of {name}"), known))
        if not may_lack:
            label_positions(known, given, f"{where}, but not {name},")
    in_order = all(move.source == axis and move.places is None for axis, move in enumerate(moves))
    return [] if in_order else moves


def _sources(given: Sequence[str | None], wanted: Sequence[str | None]) -> list[int | None]:
    """For each wanted axis the given one of that name. The others pair up from the last."""
    spare = [axis for axis, name in enumerate(given) if name is None or name not in wanted]
    sources: list[int | None] = []
    for name in reversed(wanted):
        is_named = name is not None and name in given
        sources.insert(0, given.index(name) if is_named else spare.pop() if spare else None)
    return sources


def rearranged(values: Any, moves: Sequence[Move], name: str) -> Any:
    """Apply the moves to an array or a sparse tensor."""
    if isinstance(values, SparseTensor):
        return _rearranged_sparse(values, moves)
    if isinstance(values, Model):
        raise ValueError(
            f"{name}, a model with the modes {values.mode_names}, has its modes or labels in "
            "another order than the tensor it must match; transpose or sort the data to the "
            "model's order"
        )
    backend, order = backend_of(values), [move.source for move in moves if move.source is not None]
    values = backend.xp.permute_dims(values, tuple(order))
    values = values[tuple(None if move.source is None else slice(None) for move in moves)]
    for axis, move in enumerate(moves):
        if move.places is not None:
            index = np.argsort(move.places)
            index = index if is_dask_array(values) else backend.from_numpy(index, values.device)
            values = backend.xp.take(values, index, axis=axis)
    return values


def rearranged_labels(own: Labels, moves: Sequence[Move]) -> Labels:
    """The labels of values that have all their modes, after the moves."""
    names = own.mode_names and tuple(own.mode_names[move.source or 0] for move in moves)
    return Labels(names, tuple(move.labels for move in moves))


def _rearranged_sparse(x: SparseTensor, moves: Sequence[Move]) -> SparseTensor:
    backend, coords, rows, shape = backend_of(x.values), x.coords, [], []
    for source, places, labels in moves:
        row = coords[source, :]
        if places is not None:
            row = backend.xp.take(backend.from_numpy(places, row.device, row.dtype), row)
        rows.append(row)
        shape.append(x.shape[source or 0] if labels is None else len(labels))
    return SparseTensor(backend.xp.stack(rows), x.values, shape, fill_value=x.fill_value)
