"""Chooses how to hold binary data, and turns a fit's factors into the user's."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from nmode import checks
from nmode.algebra.arrays import inverse_order
from nmode.algebra.cells import numbered
from nmode.boolean.centroids import Objective
from nmode.boolean.data import Cells, CellSet
from nmode.boolean.dense import DenseSlices
from nmode.boolean.slices import Holes, Slices
from nmode.boolean.sparse import SparseSlices, densified
from nmode.models.boolean import BooleanInfo
from nmode.operands.coo.coordinates import spread_rows
from nmode_backends import Array, Backend
from nmode_backends.kernels.postponed import exact_counts

# Up to this many cells, dense products are the fastest however few the ones are.
_ALWAYS_DENSE = 2**20
# So they are with up to this many cells for each one.
_CELLS_PER_ONE = 256
# Comparing all pairs of more rows than this is slow, so a slice's columns may take their place.
_MANY_ROWS = 1024
LEAST_WEIGHT = 1e-6


class BooleanData(NamedTuple):
    """The data of a Boolean fit.

    Attributes:
        shape: The user's shape.
        order: The user's mode for each mode that is held.
        kept: For each of those modes, the user's indices that are held, or None for all.
        places: Where each of the user's slices is held, if one empty slice stands for all.
        missing: The number of holes.
    """

    objective: Objective
    shape: tuple[int, ...]
    order: tuple[int, ...]
    kept: Sequence[Array | None]
    places: np.ndarray | None
    missing: int

    @property
    def observed(self) -> int:
        """The number of observed cells."""
        return math.prod(self.shape) - self.missing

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
        """Report on a model that is True in `covered` observed cells, of which `hits` are ones."""
        ones = int(self.objective.slices.ones.sum())
        mismatches = ones + covered - 2 * hits
        similarity, weight = 1 - mismatches / self.observed, self.objective.weight
        return BooleanInfo(mismatches, ones, similarity, ones - hits, weight, self.missing)


@contextmanager
def held_as_slices(
    x: Cells, mode: int, weight: Any = 1.0, *, drop_indices: bool = True, merge_slices: bool = True
) -> Iterator[BooleanData]:
    """Hold checked data as its slices along `mode`, for the time of a fit.

    Density alone chooses the storage. Sparse data loses the indices that no slice uses, and all
    of its empty slices but the first.
    """
    if not LEAST_WEIGHT <= (weight := checks.non_negative(weight, "weight")) <= 1 / LEAST_WEIGHT:
        raise ValueError(f"weight must be from {LEAST_WEIGHT} to {1 / LEAST_WEIGHT}, got {weight}")
    backend, xp, order = x.backend, x.backend.xp, _mode_order(x.shape, mode)
    sizes, places, repeats = [x.shape[n] for n in order], None, None
    kept: list[Array | None] = [None] * x.ndim
    with backend.fitting(x.device), exact_counts():
        sets = [_in_order(xp, x.ones, order)]
        # Beside dense ones, even few holes are counted faster as the array that they came in.
        x = x.with_shorter_list() if (is_sparse := isinstance(sets[0], list)) else x
        if x.listed is not None:
            sets.append(_in_order(xp, x.listed, order, stays_dense=not is_sparse))
        if all(isinstance(cells, list) for cells in sets):  # both are renumbered alike
            coords = [xp.concat(index) for index in zip(*sets, strict=True)]
            for n in range(1, x.ndim) if drop_indices and coords[0].shape[0] else ():
                coords[n], kept[n] = _, used = numbered(backend, coords[n], sizes[n])
                sizes[n] = used.shape[0]
            if merge_slices and (places := _places(backend, coords[0], sizes[0])) is not None:
                coords[0] = xp.take(backend.from_numpy(places, x.device), coords[0])
                sizes[0] = len(repeats := np.bincount(places))
            ones = sets[0][0].shape[0]
            cuts = [slice(ones), slice(ones, None)][: len(sets)]
            sets = [[index[cut] for index in coords] for cut in cuts]
        slices, *listed = (
            from_coordinates(backend, s, sizes) if isinstance(s, list) else DenseSlices(backend, s)
            for s in sets
        )
        share = (math.prod(x.shape) - x.missing) / math.prod(x.shape)
        holes = Holes(listed[0], x.lists_observed, share) if listed else None
        objective = Objective(slices, weight, repeats, holes)
        yield BooleanData(objective, x.shape, order, kept, places, x.missing)


def _in_order(xp: Any, cells: CellSet, order: Sequence[int], stays_dense: bool = False) -> CellSet:
    """The set with its modes in `order`, and as coordinates unless it is an array of many."""
    if not isinstance(cells, list):
        parts = (cells[: cells.shape[0] // 8, ...], cells)  # the first often holds enough
        if stays_dense or any(
            _is_dense(cells.shape, int(xp.count_nonzero(part))) for part in parts
        ):
            return xp.permute_dims(cells, order)
        cells = list(xp.nonzero(cells))
    return [cells[n] for n in order]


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
