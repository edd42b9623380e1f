"""Checks binary data, chooses how to hold it, and turns a fit's factors into the user's."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from nmode import checks
from nmode.algebra.arrays import inverse_order
from nmode.algebra.cells import numbered, rows_of
from nmode.boolean.centroids import Objective
from nmode.boolean.dense import DenseSlices
from nmode.boolean.slices import Slices
from nmode.boolean.sparse import SparseSlices, densified
from nmode.models.base import Model
from nmode.models.boolean import BooleanInfo, as_boolean
from nmode.models.labels import Labels
from nmode.operands.chunked import is_chunked
from nmode.operands.coo.coordinates import spread_rows
from nmode.operands.coo.tensor import SparseTensor
from nmode.operands.data import read_data
from nmode_backends import Array, Backend, backend_of, common_backend

# Up to this many cells, dense products are the fastest however few the ones are.
_ALWAYS_DENSE = 2**20
# So they are with up to this many cells for each one.
_CELLS_PER_ONE = 256
# Comparing all pairs of more rows than this is slow, so a slice's columns may take their place.
_MANY_ROWS = 1024
LEAST_WEIGHT = 1e-6
MAX_MODE_SIZE = 10**9


class Intake(NamedTuple):
    """The data of a Boolean fit.

    Attributes:
        shape: The user's shape.
        order: The user's mode for each mode that is held.
        kept: For each of those modes, the user's indices that are held, or None for all.
        places: Where each of the user's slices is held, if one empty slice stands for all.
    """

    objective: Objective
    shape: tuple[int, ...]
    order: tuple[int, ...]
    kept: Sequence[Array | None]
    places: np.ndarray | None

    def model_factors(self, first: np.ndarray | Array, others: Sequence[Array]) -> list[Array]:
        """The rank-first factors of a fit as a model's. That of the slices may be on the host."""
        slices, backend = self.objective.slices, self.objective.slices.backend
        first = slices.beside(first) if isinstance(first, np.ndarray) else first
        matrices = [factor.mT for factor in (first, *others)]
        if self.places is not None:
            matrices[0] = slices.xp.take(matrices[0], slices.beside(self.places), axis=0)
        for n, kept in enumerate(self.kept):
            if kept is not None:
                matrices[n] = spread_rows(backend, matrices[n], kept, self.shape[self.order[n]])
        return [backend.contiguous(matrices[n]) for n in inverse_order(self.order)]

    def info(self, hits: int, covered: int) -> BooleanInfo:
        """Report on a model that is True in `covered` cells, of which `hits` are ones."""
        ones = int(self.objective.slices.ones.sum())
        mismatches = ones + covered - 2 * hits
        similarity = 1 - mismatches / math.prod(self.shape)
        return BooleanInfo(mismatches, ones, similarity, ones - hits, self.objective.weight)


def checked_data(x: Any, name: str) -> tuple[Array | SparseTensor, Labels]:
    """Return `x` as a plain array or a `SparseTensor`, and its labels."""
    x, labels, _ = read_data(x, name)
    if isinstance(x, SparseTensor):
        if x.fill_value:
            raise ValueError(f"{name} must have fill_value=0: a Boolean fit has no missing entries")
    elif isinstance(x, Model):
        raise TypeError(f"{name} must be an array, got a {type(x).__name__}; pass its to_dense()")
    elif is_chunked(x) and not isinstance(x, np.ndarray):
        raise TypeError(
            f"{name} must be in memory for a Boolean fit, got a chunked {type(x).__name__}; "
            f"pass numpy.asarray({name}) or a SparseTensor"
        )
    else:
        _, (x,) = common_backend([x])
    checks.tensor_shape(x.shape, name=name)
    if max(x.shape) > MAX_MODE_SIZE:
        raise ValueError(
            f"{name} has shape {tuple(x.shape)}, but factors are dense, so the limit for a mode is "
            f"{MAX_MODE_SIZE:.0e}; number the indices that occur from 0"
        )
    return x, labels


@contextmanager
def take_in(
    x: Array | SparseTensor,
    name: str,
    mode: int,
    weight: Any = 1.0,
    *,
    drop_indices: bool = True,
    merge_slices: bool = True,
) -> Iterator[Intake]:
    """Hold checked data as its slices along `mode`, for the time of a fit.

    Density alone chooses the storage. Sparse data loses the indices that no slice uses, and all
    of its empty slices but the first.
    """
    if not LEAST_WEIGHT <= (weight := checks.non_negative(weight, "weight")) <= 1 / LEAST_WEIGHT:
        raise ValueError(f"weight must be from {LEAST_WEIGHT} to {1 / LEAST_WEIGHT}, got {weight}")
    shape, order = tuple(x.shape), _mode_order(x.shape, mode)
    backend = x.backend if isinstance(x, SparseTensor) else backend_of(x)
    xp, places, repeats = backend.xp, None, None
    kept: list[Array | None] = [None] * len(shape)
    with backend.fitting(x.device):
        values = as_boolean(backend, x.values if isinstance(x, SparseTensor) else x, name)
        if not (coords := _coordinates(xp, x, values)):
            slices: Slices = DenseSlices(backend, xp.permute_dims(values, order))
        else:
            coords, sizes = [coords[n] for n in order], [shape[n] for n in order]
            for n in range(1, len(shape)) if drop_indices and coords[0].shape[0] else ():
                coords[n], kept[n] = _, used = numbered(backend, coords[n], sizes[n])
                sizes[n] = used.shape[0]
            if merge_slices and (places := _places(backend, coords[0], sizes[0])) is not None:
                coords[0] = xp.take(backend.from_numpy(places, x.device), coords[0])
                sizes[0] = len(repeats := np.bincount(places))
            slices = from_coordinates(backend, coords, sizes)
        yield Intake(Objective(slices, weight, repeats), shape, order, kept, places)


def _coordinates(xp: Any, x: Array | SparseTensor, values: Array) -> list[Array]:
    """Where the Boolean `values` of `x` are ones, or nothing for an array that has many."""
    if isinstance(x, SparseTensor):
        return rows_of(xp.take(x._coords, xp.nonzero(values)[0], axis=1))
    parts = (values[: x.shape[0] // 8, ...], values)  # the first often holds enough ones
    many = any(_is_dense(x.shape, int(xp.count_nonzero(part))) for part in parts)
    return [] if many else list(xp.nonzero(values))


def _places(backend: Backend, index: Array, count: int) -> np.ndarray | None:
    """Where each slice goes if all empty ones become the first of them, unless that saves none."""
    ones = backend.sparse.segment_sum(index, backend.xp.ones_like(index), count)
    if np.count_nonzero(empty := backend.to_numpy(ones == 0)) < 2:
        return None
    first = empty.argmax()
    return np.where(empty, first, np.cumsum(~empty) - (np.arange(count) < first))


def from_coordinates(backend: Backend, coords: Sequence[Array], shape: Sequence[int]) -> Slices:
    """The tensor with ones at `coords`, in the storage that is faster for it."""
    if _is_dense(shape, coords[0].shape[0]):
        return DenseSlices(backend, densified(backend, coords, shape))
    return SparseSlices(backend, coords, shape)


def _is_dense(shape: Sequence[int], ones: int) -> bool:
    return math.prod(shape) <= max(_ALWAYS_DENSE, _CELLS_PER_ONE * ones)


def _mode_order(shape: Sequence[int], mode: int) -> tuple[int, ...]:
    """The clustered mode, then the others, of which the first gives the rows of a slice."""
    rows, *columns = (n for n in range(len(shape)) if n != mode)
    if shape[rows] > max(_MANY_ROWS, 4 * math.prod(shape[n] for n in columns)):
        return (mode, *columns, rows)
    return (mode, rows, *columns)
