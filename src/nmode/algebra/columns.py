"""Reorders and revives columns, and gives those of a fit the order and the signs of its start."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nmode.algebra.arrays import adjoint, is_complex, nonzero_or_one
from nmode.algebra.assignment import best_assignment
from nmode_backends import Array, Backend, backend_of


def revived(x: Array, axis: int, rng: np.random.Generator) -> Array:
    """Part of a start, with random values for the components along `axis` that are zero.

    No update would move those. The values are positive, and small beside the others.
    """
    backend, xp = backend_of(x), backend_of(x).xp
    others = tuple(n for n in range(x.ndim) if n != axis % x.ndim)
    peaks = xp.max(xp.abs(x), axis=others, keepdims=True)
    if backend.to_numpy(xp.all(peaks > 0)):
        return x
    draw = backend.from_numpy(rng.random(x.shape) / 3, x.device, x.dtype)
    return xp.where(peaks > 0, x, draw * nonzero_or_one(xp, xp.max(peaks)))


def take_columns(xp: Any, x: Array, order: Array) -> Array:
    """Reorder the last axis, for each item of a batch in its own `order`."""
    if order.ndim == 1:
        return xp.take(x, order, axis=-1)
    order = xp.reshape(order, (*order.shape[:-1], *[1] * (x.ndim - order.ndim), -1))
    return xp.take_along_axis(x, xp.broadcast_to(order, x.shape), axis=-1)


def order_like(backend: Backend, new: Sequence[Array], old: Sequence[Array]) -> Array:
    """The order in which the columns of the `new` matrices are most like those of the `old`."""
    scores: Any = 1.0
    for a, b in zip(new, old, strict=True):
        overlaps = np.abs(backend.to_numpy(adjoint(backend.xp, a) @ b))
        # The lengths of the old columns say nothing.
        peaks = overlaps.max(axis=-2, keepdims=True)
        scores = scores * overlaps / np.where(peaks > 0, peaks, 1)
    places = [best_assignment(item) for item in scores.reshape(-1, *scores.shape[-2:])]
    return backend.from_numpy(np.argsort(places).reshape(scores.shape[:-1]), new[0].device)


def signs_like(xp: Any, new: Array, old: Array) -> Array:
    """The signs, (..., 1, R), with which the columns of `new` point the way of those of `old`.

    Complex columns get 1, since their gradients rest on the phases of the normal form.
    """
    overlaps = xp.vecdot(new.mT, old.mT)[..., None, :]
    ones = xp.ones_like(overlaps)
    return ones if is_complex(xp, new.dtype) else xp.where(overlaps < 0, -ones, ones)
