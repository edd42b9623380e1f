"""A weighted sample that stands for all the zeros of a sparse tensor."""

import math

import numpy as np

from nmode.operands.coo.tensor import SparseTensor
from nmode_backends import Array, Backend

# The zeros that are drawn for each stored entry, and at least.
_PER_ENTRY, _FEWEST = 20, 2**16


def sample_size(stored: int) -> int:
    """How many zeros are drawn beside that many stored entries."""
    return max(_PER_ENTRY * stored, _FEWEST)


def sampled_zeros(
    backend: Backend, coords: Array, shape: tuple[int, ...], rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Cells that are not at `coords`, and weights with which a sum over them is unbiased.

    A model is large mostly near the stored entries, which a uniform sample would seldom meet. So
    one part of the sample is uniform, and for each mode one part moves stored entries along that
    mode. A cell's weight is one over the number of times that all parts together expect it.
    """
    stored = backend.to_numpy(coords)
    order, count = stored.shape
    part = sample_size(count) // (order + 1)
    cells = np.stack([rng.integers(size, size=(order + 1, part)) for size in shape])
    for mode in range(order):
        others = np.arange(order) != mode
        cells[others, mode] = stored[others][:, rng.integers(count, size=part)]
    drawn = SparseTensor(cells.reshape(order, -1), np.ones((order + 1) * part), shape)

    def occurrences(modes: list[int]) -> np.ndarray:  # of the drawn cells' indices in these modes
        tally = SparseTensor(stored[modes], np.ones(count), [shape[n] for n in modes])
        return np.asarray(tally.entries(drawn.coords[modes]))

    modes = list(range(order))
    chances = 1 / math.prod(shape) + sum(
        occurrences(modes[:n] + modes[n + 1 :]) / (count * shape[n]) for n in modes
    )
    is_zero = occurrences(modes) == 0
    return drawn.coords[:, is_zero], (drawn.values / (part * chances))[is_zero]
