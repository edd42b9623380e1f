"""What a Boolean algorithm may ask of its data."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nmode_backends import Array, Backend, Device, DType


class Slices(ABC):
    """A binary tensor, whose slices lie along its first mode.

    Factors are Boolean and rank-first, (R, I_n). Counts are floats that hold them exactly.
    """

    # What counting one component takes, in multiplications at the speed of matmul.
    pass_cost: int

    def __init__(self, backend: Backend, device: Device, shape: Sequence[int]) -> None:
        self.backend, self.xp, self.device, self.shape = backend, backend.xp, device, tuple(shape)
        self.wide = backend.widest_float(device)  # for sums and products of counts

    @property
    @abstractmethod
    def ones(self) -> np.ndarray:
        """For each slice its number of ones, on the host."""

    @abstractmethod
    def counts(self, others: Sequence[Array], mode: int) -> Array:
        """For each component and each index of `mode`, the ones within the other modes' factors."""

    @abstractmethod
    def take(self, chosen: np.ndarray) -> "Slices":
        """The tensor of these distinct slices."""

    @abstractmethod
    def vectors(self, chosen: np.ndarray) -> Array:
        """These distinct slices of a matrix, as a factor."""

    @abstractmethod
    def best_rows(self, chosen: np.ndarray, weight: float) -> "Slices":
        """The best row of each chosen slice, as a tensor without this one's second mode.

        Row j, with s ones, gains the sum over all rows i of max(0, (1 + weight) <x_i, x_j> - s).
        The first of the rows that gain most is the best.
        """

    @abstractmethod
    def coordinates(self) -> list[Array]:
        """For each mode, the indices of the ones, in C order whatever the storage."""

    def beside(self, values: np.ndarray, dtype: DType = None) -> Array:
        """A host array on the device of the data."""
        return self.backend.from_numpy(values, self.device, dtype)


class Holes(NamedTuple):
    """The holes or the observed cells, held as the ones of a second tensor.

    Attributes:
        listed: That tensor.
        lists_observed: Whether it marks the observed cells.
        share: The share of the user's cells that are observed.
    """

    listed: Slices
    lists_observed: bool
    share: float

    def observed(self, listed: Any, cells: Callable[[], Any]) -> Any:
        """The observed cells of some regions, from their listed ones and, if needed, all."""
        return listed if self.lists_observed else cells() - listed


def gain(hits: Any, cells: Any, weight: float) -> Any:
    """What covering `cells`, of which `hits` are ones, saves over leaving them empty."""
    saved = (1 + weight) * hits
    saved -= cells
    return saved


def least_overlap(sizes: np.ndarray, weight: float) -> Array:
    """The fewest ones that a row must share with a candidate of each size to gain from it."""
    return np.floor(sizes / (1 + weight)).astype(np.int64) + 1


def first_best_rows(
    rows: np.ndarray,
    heights: np.ndarray,
    bounds: np.ndarray,
    gains_of: Callable[[np.ndarray], np.ndarray],
    quota: Any,
) -> np.ndarray:
    """The best row of each slice, by branch and bound.

    Args:
        rows: The numbers of the rows, slice after slice, with the most promising ones first.
        heights: How many of them each slice has.
        bounds: The most that each can gain.
        gains_of: What those gain that a mask selects.
        quota: How many rows of each slice are tried at first.
    """
    firsts = heights.cumsum() - heights
    gains, waiting = np.zeros(len(rows)), np.ones(len(rows), dtype=bool)
    while waiting.any():
        due = waiting & (np.arange(len(rows)) < (firsts + quota).repeat(heights))
        if due.any():
            gains[due] = gains_of(due)
        best = np.maximum.reduceat(gains, firsts).repeat(heights)
        leaders = np.minimum.reduceat(np.where(gains == best, rows, rows.max()), firsts)
        waiting &= ~due & np.where(rows < leaders.repeat(heights), bounds >= best, bounds > best)
        quota = 8 * quota
    return leaders
