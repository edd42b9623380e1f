"""What a Boolean algorithm may ask of its data."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from nmode_backends import Array, Backend, Device, DType


class Slices(ABC):
    """A binary tensor, whose slices lie along its first mode.

    Factors are Boolean and rank-first, (R, I_n). Counts are exact, in the widest float.
    """

    backend: Backend
    device: Device
    shape: tuple[int, ...]

    @property
    def xp(self) -> Any:
        """The namespace of the data."""
        return self.backend.xp

    @property
    def wide(self) -> DType:
        """The type of counts."""
        return self.backend.widest_float(self.device)

    @property
    @abstractmethod
    def ones(self) -> np.ndarray:
        """For each slice its number of ones, on the host."""

    @property
    @abstractmethod
    def pass_cost(self) -> int:
        """About the multiplications, at the speed of matmul, that counting one component takes."""

    @abstractmethod
    def counts(self, others: Sequence[Array], mode: int) -> Array:
        """For each component and each index of `mode`, the ones within the other modes' factors."""

    @abstractmethod
    def take(self, chosen: np.ndarray) -> "Slices":
        """The tensor of these distinct slices."""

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


def gain(hits: Any, cells: Any, weight: float) -> Any:
    """What covering `cells`, of which `hits` are ones, saves over leaving them empty."""
    saved = (1 + weight) * hits
    saved -= cells
    return saved


def least_overlap(sizes: np.ndarray, weight: float) -> np.ndarray:
    """The fewest ones that a row must share with a candidate of each size to gain from it."""
    overlap: np.ndarray = np.floor(sizes / (1 + weight)).astype(np.int64) + 1
    return overlap
