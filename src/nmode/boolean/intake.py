"""Checks binary data, chooses how to hold it, and turns a fit's factors into the user's."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from nmode import checks
from nmode.algebra.arrays import inverse_order
from nmode.boolean.dense import DenseSlices
from nmode.boolean.slices import Slices
from nmode.boolean.sparse import SparseSlices
from nmode.models.base import Model
from nmode.models.boolean import BooleanInfo, as_boolean
from nmode.models.coordinates import cell_keys, numbered, rows_of, spread_rows
from nmode.models.labels import Labels, named_mode, split_labels
from nmode.models.sparse import SparseTensor, as_sparse
from nmode.operands.chunked import is_chunked
from nmode_backends import Array, Backend, backend_of, common_backend

# Up to this many cells, dense products are the fastest however few the ones are.
_ALWAYS_DENSE = 2**20
# So they are with up to this many cells for each one.
_CELLS_PER_ONE = 256
# Comparing all pairs of more rows than this is slow, so a slice's columns may take their place.
_MANY_ROWS = 1024
LEAST_WEIGHT = 1e-6
MAX_MODE_SIZE = 10**9


@dataclass(frozen=True)
class Intake:
    """The data of a Boolean fit.

    Attributes:
        shape: The user's shape.
        order: The user's mode for each mode of `slices`.
        kept: For each mode of `slices`, the user's indices that it holds, or None for all.
    """

    slices: Slices
    shape: tuple[int, ...]
    order: tuple[int, ...]
    kept: Sequence[Array | None]
    labels: Labels

    def model_factors(self, factors: Sequence[Array]) -> list[Array]:
        """The rank-first factors of `slices` as a model's."""
        backend, matrices = self.slices.backend, []
        for factor, kept, mode in zip(factors, self.kept, self.order, strict=True):
            matrix = factor.mT
            if kept is not None:
                matrix = spread_rows(backend, matrix, kept, self.shape[mode])
            matrices.append(backend.contiguous(matrix))
        return [matrices[position] for position in inverse_order(self.order)]

    def info(self, hits: int, covered: int, weight: float) -> BooleanInfo:
        """Report on a model that is True in `covered` cells, of which `hits` are ones."""
        ones = int(self.slices.ones.sum())
        mismatches = ones + covered - 2 * hits
        similarity = 1 - mismatches / math.prod(self.shape)
        return BooleanInfo(mismatches, ones, similarity, ones - hits, weight)


def checked_weight(weight: Any) -> float:
    """Return the cost of a missed one."""
    value = checks.non_negative(weight, "weight")
    if not LEAST_WEIGHT <= value <= 1 / LEAST_WEIGHT:
        raise ValueError(
            f"weight must be from {LEAST_WEIGHT:g} to {1 / LEAST_WEIGHT:g}, got {weight}"
        )
    return value


def checked_data(x: Any, name: str) -> tuple[Array | SparseTensor, Labels]:
    """Return `x` as a plain array or a `SparseTensor`, and its labels."""
    x, labels = split_labels(x)
    if (sparse := as_sparse(x)) is not None:
        if sparse.fill_value:
            raise ValueError(f"{name} must have fill_value=0: a Boolean fit has no missing entries")
        x = sparse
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


def checked_matrix(x: Any, name: str) -> tuple[Array | SparseTensor, Labels]:
    """`checked_data`, for two modes."""
    x, labels = checked_data(x, name)
    if x.ndim != 2:
        raise ValueError(f"{name} must have 2 modes, got shape {tuple(x.shape)}; see saboteur")
    return x, labels


@contextmanager
def take_in(
    x: Array | SparseTensor, labels: Labels, mode: Any, name: str, *, compact: bool = True
) -> Iterator[Intake]:
    """Hold checked data as its slices along `mode`, for the time of a fit.

    Density alone chooses the storage. With `compact`, sparse data loses its empty indices.
    """
    shape = tuple(x.shape)
    order = _mode_order(shape, named_mode(mode, labels.mode_names, len(shape)))
    kept: list[Array | None] = [None] * len(shape)
    backend = x.backend if isinstance(x, SparseTensor) else backend_of(x)
    xp = backend.xp
    with backend.fitting(x.device):
        if isinstance(x, SparseTensor):
            (ones,) = xp.nonzero(as_boolean(backend, x.values, name))
            coords = rows_of(xp.take(x.coords, ones, axis=1))
        else:
            x = as_boolean(backend, x, name)
            parts = (x[: shape[0] // 8, ...], x)  # the first often holds enough ones
            if any(_is_dense(shape, int(xp.count_nonzero(part))) for part in parts):
                slices = DenseSlices(backend, xp.permute_dims(x, order))
                yield Intake(slices, shape, order, kept, labels)
                return
            coords = list(xp.nonzero(x))
        coords, sizes = [coords[n] for n in order], [shape[n] for n in order]
        for n in range(1, len(shape)) if compact and coords[0].shape[0] else ():
            coords[n], kept[n] = _, used = numbered(backend, coords[n], sizes[n])
            sizes[n] = used.shape[0]
        yield Intake(from_coordinates(backend, coords, sizes), shape, order, kept, labels)


def from_coordinates(backend: Backend, coords: Sequence[Array], shape: Sequence[int]) -> Slices:
    """The tensor with ones at `coords`, in the storage that is faster for it."""
    if not _is_dense(shape, coords[0].shape[0]):
        return SparseSlices(backend, coords, shape)
    xp, (cells, size) = backend.xp, cell_keys(backend, coords, shape)
    ones = xp.ones_like(cells, dtype=xp.bool)
    flat = backend.sparse.scatter(cells, ones, backend.sparse.zeros(size, ones))
    return DenseSlices(backend, xp.reshape(flat, tuple(shape)))


def _is_dense(shape: Sequence[int], ones: int) -> bool:
    return math.prod(shape) <= max(_ALWAYS_DENSE, _CELLS_PER_ONE * ones)


def _mode_order(shape: Sequence[int], mode: int) -> tuple[int, ...]:
    """The clustered mode, then the others, of which the first gives the rows of a slice."""
    rows, *columns = (n for n in range(len(shape)) if n != mode)
    if shape[rows] > max(_MANY_ROWS, 4 * math.prod(shape[n] for n in columns)):
        return (mode, *columns, rows)
    return (mode, rows, *columns)
