"""A Boolean Tucker model during its fit, and the counts that its updates need.

Indices with equal rows in a factor form a class, and the model is constant wherever classes meet.
So the data's device counts its points by class, and the host decides from those counts.
"""

import math
from collections.abc import Sequence
from functools import cached_property, partial, reduce
from operator import and_
from typing import NamedTuple

import numpy as np

from nmode.algebra.cells import flat_positions, numbered
from nmode.algebra.products import multiply_modes
from nmode.boolean.centroids import Objective
from nmode.boolean.covering import HOST, Gains
from nmode.models.coverage import pattern_numbers
from nmode_backends import Array

# The entries of a table by classes, which then takes a few gigabytes with its temporaries.
MAX_TABLE_SIZE = 2**27


class Factor:
    """A rank-first factor on the host, and the classes of its indices.

    Attributes:
        classes: The class of each index.
        patterns: The factor with one column for each class.
        sizes: The number of the user's indices in each class.
    """

    def __init__(self, members: np.ndarray, counter: "Counter", mode: int) -> None:
        self.members, self._counter, self._mode = members, counter, mode
        self.classes, patterns = pattern_numbers(HOST, members.T)
        self.patterns = np.ascontiguousarray(patterns.T)
        self.sizes = np.bincount(self.classes, counter.repeats[mode])

    @cached_property
    def of_points(self) -> Array:
        """The class of each point, beside the data."""
        return self._counter.at_points(self.classes, self._counter.coords[self._mode])


class Tucker(NamedTuple):
    """A core and its factors."""

    core: np.ndarray
    factors: tuple[Factor, ...]

    def others(self, mode: int) -> tuple[Factor, ...]:
        """The factors of all modes but one."""
        return self.factors[:mode] + self.factors[mode + 1 :]

    @property
    def finest_mode(self) -> int:
        """The mode with the most classes, without which the fewest combinations are left."""
        return int(np.argmax([factor.patterns.any(axis=0).sum() for factor in self.factors]))


class _Unfolded(NamedTuple):
    """The model's unfolding is factor^T @ `basis`, with a column for each combination of classes.

    Attributes:
        widths: The cells for which each column stands.
        of_points: The column of each point, beside the data.
    """

    basis: np.ndarray
    widths: np.ndarray
    of_points: Array


class Counter:
    """Counts the points of the data: its ones and, after them, what its `Holes` list."""

    def __init__(self, objective: Objective) -> None:
        self.objective, self._slices = objective, objective.slices
        self.coords, self.ones = objective.points
        self.repeats = [np.ones(size) for size in self._slices.shape]
        if objective.repeats is not None:
            self.repeats[0] = objective.repeats.astype(float)

    def model(self, core: np.ndarray, factors: Sequence[np.ndarray]) -> Tucker:
        """The model with these rank-first factors."""
        return Tucker(core, tuple(Factor(f, self, mode) for mode, f in enumerate(factors)))

    def with_factor(self, model: Tucker, mode: int, members: np.ndarray) -> Tucker:
        """The model with another factor in one mode, or the same object if that is no change."""
        if np.array_equal(members, model.factors[mode].members):
            return model
        new = Factor(members, self, mode)
        return Tucker(model.core, (*model.factors[:mode], new, *model.factors[mode + 1 :]))

    def at_points(self, table: np.ndarray, index: Array) -> Array:
        """Look up each point's `index` in a table of the host."""
        return self._slices.xp.take(self._slices.beside(table), index)

    def ones_by_index(self, mode: int) -> np.ndarray:
        """The number of ones in each slice of `mode`."""
        return self._counts(self.coords[mode][: self.ones], len(self.repeats[mode]))

    def signs(self, indices: Sequence[np.ndarray]) -> np.ndarray:
        """The data where these indices meet: 1 for a one, -1 for a zero and 0 for a hole."""
        holes, sizes, places = self.objective.holes, [len(index) for index in indices], []
        for index, repeats, coords in zip(indices, self.repeats, self.coords, strict=True):
            table = np.full(len(repeats), -1)
            table[index] = np.arange(len(index))
            places.append(self.at_points(table, coords))
        inside = reduce(and_, (place >= 0 for place in places))
        cells = self._slices.backend.to_numpy(flat_positions([p[inside] for p in places], sizes))
        ones = int(self._slices.xp.count_nonzero(inside[: self.ones]))
        unlisted, listed = (0, -1) if holes is not None and holes.lists_observed else (-1, 0)
        signs = np.full(math.prod(sizes), unlisted, np.int8)
        signs[cells[ones:]] = listed
        signs[cells[:ones]] = 1
        return signs.reshape(sizes)

    def covered(self, model: Tucker) -> tuple[Array, int, int]:
        """Whether each point is covered; the ones, and the observed cells, that are."""
        xp, holes, factor = self._slices.xp, self.objective.holes, model.factors[model.finest_mode]
        basis, widths, columns = self._unfolded(model, model.finest_mode, merge=True)
        table = factor.patterns.T.astype(np.float32) @ basis > 0
        covered = self.at_points(table.ravel(), factor.of_points * len(widths) + columns)
        hits = int(xp.count_nonzero(covered[: self.ones]))
        cells = int(factor.sizes @ table @ widths)
        if holes is None:
            return covered, hits, cells
        return covered, hits, holes.observed(int(xp.count_nonzero(covered)) - hits, lambda: cells)

    def by_index(self, model: Tucker, mode: int) -> tuple[Gains, np.ndarray]:
        """The gains of the unfolding, with a row for each index of `mode`; and its basis."""
        basis, widths, columns = self._unfolded(model, mode, merge=True)
        return self._gains(self.coords[mode], columns, self.repeats[mode], widths), basis

    def by_class(self, model: Tucker, mode: int, merge: bool) -> tuple[Gains, np.ndarray]:
        """The same with a row for each class."""
        (basis, widths, columns), factor = self._unfolded(model, mode, merge), model.factors[mode]
        return self._gains(factor.of_points, columns, factor.sizes, widths), basis

    def _unfolded(self, model: Tucker, mode: int, merge: bool) -> _Unfolded:
        """With `merge`, columns that lie in the same components count as one."""
        others, rank = model.others(mode), model.core.shape[mode]
        counts = [len(factor.sizes) for factor in others]
        _check_table(rank, *counts)
        core = np.moveaxis(model.core, mode, 0).astype(np.float32, order="C")
        sums = multiply_modes(HOST, core, [f.patterns.T.astype(np.float32) for f in others])
        basis = sums.reshape(rank, -1) > 0
        widths = reduce(np.multiply.outer, (factor.sizes for factor in others)).ravel()
        of_points = flat_positions([factor.of_points for factor in others], counts)
        if not merge:
            return _Unfolded(basis, widths, of_points)
        numbers, patterns = pattern_numbers(HOST, basis.T)
        _check_table(len(model.factors[mode].sizes), len(patterns))
        of_points = self.at_points(numbers, of_points)
        return _Unfolded(patterns.T.copy(), np.bincount(numbers, widths), of_points)

    def _gains(self, rows: Array, columns: Array, heights: np.ndarray, widths: np.ndarray) -> Gains:
        backend, holes = self._slices.backend, self.objective.holes
        keys, size, cells = rows * len(widths) + columns, len(heights) * len(widths), None
        if size > 4 * keys.shape[0] > 0:  # a sort then costs less than a table of all cells
            keys, cells = numbered(backend, keys, size)
            size = cells.shape[0]
        counts = partial(self._counts, size=size)
        # A covered one gains 1 + weight, and each covered cell that is observed loses 1.
        values, base = (1 + self.objective.weight) * counts(keys[: self.ones]), -1.0
        if holes is not None and holes.lists_observed:
            values, base = values - counts(keys[self.ones :]), 0.0
        elif holes is not None:
            values += counts(keys[self.ones :])
        used = np.flatnonzero(values != 0)
        places = used if cells is None else backend.to_numpy(cells)[used]
        row = places // len(widths)
        return Gains(row, places - row * len(widths), values[used], base, heights, widths)

    def _counts(self, keys: Array, size: int) -> np.ndarray:
        backend = self._slices.backend
        return backend.to_numpy(backend.sparse.segment_sum(keys, backend.xp.ones_like(keys), size))


def _check_table(*sizes: int) -> None:
    if math.prod(sizes) > MAX_TABLE_SIZE:
        raise ValueError(
            f"the groups overlap in {' x '.join(map(str, sizes))} ways, above the limit of "
            f"{MAX_TABLE_SIZE:.1e} up to which their cells are counted; use lower ranks"
        )
