"""The step that Boolean Tucker repeats: cover the cells of a matrix that are worth covering.

The model of the matrix is the OR over r of left[r] o right[r]. Its rows and columns may each stand
for many of the tensor's, so it is small, and lies on the host.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nmode.models.coverage import Regions, covered_weights, pattern_numbers
from nmode_backends import Array, get_backend

HOST = get_backend("numpy")
# Up to so many cells, the whole table of gains is quicker than its sparse part and patterns.
_FEW_CELLS = 2**18


class Gains(NamedTuple):
    """What covering each cell of a matrix gains: `base` * height * width, plus a sparse part.

    Attributes:
        rows, columns, values: The sparse part.
        heights, widths: For how many of the tensor's each row and each column stands.
    """

    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray
    base: float
    heights: np.ndarray
    widths: np.ndarray

    @property
    def transposed(self) -> "Gains":
        """The same, with rows for columns."""
        return Gains(self.columns, self.rows, self.values, self.base, self.widths, self.heights)

    def table(self) -> np.ndarray:
        """The gain of every cell."""
        table: np.ndarray = self.base * np.outer(self.heights, self.widths)
        table[self.rows, self.columns] += self.values
        return table


def free_gains(
    gains: Gains, left: np.ndarray, right: np.ndarray, losing: bool = True
) -> Iterator[np.ndarray]:
    """For each r in turn, what each row gains from right[r] where nothing else covers it.

    The caller may change left[r] before it asks for the next. Without `losing`, any number up to
    zero may stand for a loss.
    """
    if len(gains.heights) * len(gains.widths) <= _FEW_CELLS:
        return _from_table(gains.transposed.table(), left, right)
    return _from_sparse_part(gains, left, right, losing)


def _from_table(by_column: np.ndarray, left: np.ndarray, right: np.ndarray) -> Iterator[np.ndarray]:
    depth = right.T.astype(np.float32) @ left
    for members, columns in zip(left, right, strict=True):
        others = depth[columns] - members
        yield np.einsum("ji,ji->i", by_column[columns], others == 0)
        depth[columns] = others + members


def _from_sparse_part(
    gains: Gains, left: np.ndarray, right: np.ndarray, losing: bool
) -> Iterator[np.ndarray]:
    insides = [np.flatnonzero(columns.take(gains.columns)) for columns in right]
    depth = np.zeros(len(gains.values), np.int16)
    for members, inside in zip(left, insides, strict=True):
        depth[inside] += members.take(gains.rows.take(inside))
    for r, inside in enumerate(insides):
        rows, before = gains.rows.take(inside), left[r].copy()
        others = depth.take(inside) - before.take(rows)
        free = HOST.sparse.segment_sum(rows, gains.values.take(inside) * (others == 0), len(before))
        if gains.base:
            wanted = np.flatnonzero(losing | (free > 0))
            widths = _free_widths(left, wanted, right, r, gains.widths)
            free[wanted] += gains.base * gains.heights[wanted] * widths
        yield free
        if (left[r] != before).any():
            depth[inside] = others + left[r].take(rows)


def _free_widths(
    left: np.ndarray, rows: np.ndarray, right: np.ndarray, r: int, widths: np.ndarray
) -> Array:
    """For each of `rows`, the width of the columns of right[r] that no other component covers."""
    own, widths = right[:, right[r]], widths[right[r]]
    rivals = own.any(axis=1) & (np.arange(len(own)) != r)
    if not (rivals.any() and len(rows)):
        return widths.sum()
    numbers, patterns = pattern_numbers(HOST, left[rivals].take(rows, axis=1).T)
    return widths.sum() - covered_weights(HOST, patterns, Regions(own[rivals].T, widths))[numbers]


def refitted(gains: Gains, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """`left`, with each component in turn the best for the others."""
    left = left.copy()
    for members, free in zip(left, free_gains(gains, left, right, losing=False), strict=True):
        members[:] = free > 0
    return left


def losses(gains: Gains, left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What dropping each component loses if others step in, and `left` with all that is free.

    A component takes for free the rows, and the columns, that add nothing to the model.
    """
    table = gains.table()
    outside = np.abs(table) * (left.T.astype(np.float32) @ right == 0)
    left = (right @ outside.T == 0) & right.any(axis=1, keepdims=True)
    right = (left @ outside == 0) & left.any(axis=1, keepdims=True)
    depth, lost = left.T.astype(np.float32) @ right, []
    for r, (rows, columns) in enumerate(zip(left, right, strict=True)):
        down = table[:, columns] * (depth[:, columns] == rows[:, None])
        across = table[rows] * (depth[rows] == columns)
        stand_ins = (np.delete(left, r, 0) @ down, np.delete(right, r, 0) @ across.T)
        regained = max(each.max(axis=0, initial=0).sum() for each in stand_ins)
        lost.append(down[rows].sum() - regained)
    return np.array(lost), left
