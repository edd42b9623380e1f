"""Boolean Tucker with numbers from 0 to 1 in place of bits, on a dense part of the data.

Where groups overlap much, no flip of a few bits leads from unions of groups to the groups. Here a
cell is a one with probability 1 - exp(-depth), a noisy OR, where the depth is an ordinary Tucker
model. Gradient descent on its likelihood moves core and factors together, and with spare groups
it seldom stalls. A rising price then removes the spare groups, and drives the numbers to 0 or 1.
"""

import math
from collections.abc import Sequence

import numpy as np

from nmode.progress import Progress

MAX_RELAXED_CORE = 2**15
# The cells from which each step takes its gradient.
_BATCH_CELLS = 2**16
_SPARE_GROUPS = 6
# The steps before groups have a price, and those after the last spare one has gone.
_FREE_STEPS, _LAST_STEPS = 300, 100
_STEP_SIZE = 0.1
_FIRST_PRICE, _INFLATION = 0.1, 1.01
# While a mode has spare groups its members pay this, so that groups outlast their unions.
_MEMBER_PRICE = 0.5
# What a number between 0 and 1 pays, as a share of that price, and at most.
_BINARY_PENALTY, _MOST_BINARY_PENALTY = 0.15, 0.75
# The depth of a block whose numbers are all 1, and the share of cells that are taken to be flipped.
_DEPTH, _FLIPPED = 5.0, 0.05
# Zeros under a deep cover pass for flipped ones and have no gradient. So each also pays for its
# depth, at this rate at first and at a tenth of it later.
_DEPTH_PENALTY = 0.1
# A larger number becomes True. The search drops a doubtful member more easily than it finds one.
_CUT = 0.2


class _Adam:
    """An array of numbers from 0 to 1, with the running moments of its gradient (Kingma and Ba)."""

    def __init__(self, values: np.ndarray) -> None:
        self.values, self._mean, self._square = values, *np.zeros((2, *values.shape), np.float32)

    def step(self, gradient: np.ndarray, size: float) -> None:
        """Descend. Small numbers take small steps, since many of them add up in each cell."""
        self._mean += 0.1 * (gradient - self._mean)
        self._square += 0.02 * (gradient * gradient - self._square)
        direction = self._mean / (np.sqrt(self._square) + 1e-8)
        self.values = (self.values - size * (0.2 + 0.8 * self.values) * direction).clip(0, 1)

    def drop(self, group: int, axis: int) -> None:
        arrays = (self.values, self._mean, self._square)
        self.values, self._mean, self._square = (np.delete(a, group, axis) for a in arrays)


def relaxed(
    signs: np.ndarray,
    ranks: Sequence[int],
    weight: float,
    start: Sequence[np.ndarray],
    rng: np.random.Generator,
    progress: Progress,
) -> list[np.ndarray]:
    """A binary core and its rank-first factors, from such a list of at most these ranks, or [].

    `signs` is 1 for a one, -1 for a zero and 0 for a hole.
    """
    core, *factors = _first_guess(signs, ranks, start, rng)
    batch, price, left, step = shrunk(signs.shape, _BATCH_CELLS), 0.0, _LAST_STEPS, 0
    while left:
        step, cells, sides = step + 1, signs, []
        chosen = [rng.permutation(n)[:count] for n, count in zip(signs.shape, batch, strict=True)]
        for mode, index in enumerate(chosen):
            cells = cells.take(index, axis=mode)
            sides.append(factors[mode].values[:, index])
        penalty = _DEPTH_PENALTY * max(1 - step / _FREE_STEPS, 0.1) * left / _LAST_STEPS
        of_core, *of_sides = gradients(cells, core.values, sides, weight, penalty)
        size = _STEP_SIZE * min(step / 30, left / _LAST_STEPS) * math.sqrt(1 - 0.98**step)
        to_binary = min(_BINARY_PENALTY * price, _MOST_BINARY_PENALTY)
        core.step(of_core + to_binary * (1 - 2 * core.values), size)
        for mode, factor in enumerate(factors):
            values = factor.values
            gradient = to_binary * (1 - 2 * values)
            gradient[:, chosen[mode]] += of_sides[mode]
            if too_many := len(values) > ranks[mode]:
                gradient += _MEMBER_PRICE * min(1.5 * step / _FREE_STEPS, 1)
                # The price is on the log of a group's norm, which counts groups and not members.
                gradient += price * values / ((values * values).sum(axis=1, keepdims=True) + 1e-3)
            factor.step(gradient, size)
            if too_many and price and (tops := factor.values.max(axis=1)).min() < 0.02:
                factor.drop(tops.argmin(), 0)
                core.drop(tops.argmin(), mode)
        if step > _FREE_STEPS:
            price = _INFLATION * price or _FIRST_PRICE
            left -= core.values.shape == tuple(ranks)
        progress.update(1)
    return [part.values > _CUT for part in (core, *factors)]


def _first_guess(
    signs: np.ndarray, ranks: Sequence[int], start: Sequence[np.ndarray], rng: np.random.Generator
) -> list[_Adam]:
    """Half of `start`, and spare groups. Random numbers add about the data's mean depth."""
    spare = _SPARE_GROUPS
    while spare and math.prod(rank + spare for rank in ranks) > MAX_RELAXED_CORE:
        spare -= 1
    ranks = [rank + spare for rank in ranks]
    depth = -math.log1p(-np.count_nonzero(signs > 0) / (np.count_nonzero(signs) + 1))
    mean = min((depth / _DEPTH / math.prod(ranks)) ** (1 / (signs.ndim + 1)), 0.25)
    shapes = [ranks, *zip(ranks, signs.shape, strict=True)]
    parts = [mean * rng.uniform(0.3, 1.7, shape) for shape in shapes]
    for part, old in zip(parts, start, strict=False):
        part[tuple(map(slice, old.shape))] += old / 2
    return [_Adam(part.astype(np.float32)) for part in parts]


def gradients(
    signs: np.ndarray, core: np.ndarray, sides: Sequence[np.ndarray], weight: float, penalty: float
) -> list[np.ndarray]:
    """Those of core and factors, for the negative log-likelihood plus `penalty` times zeros' depth.

    A one counts `weight` times as much as a zero.
    """
    depth, inputs = _DEPTH * core, []
    for factor in sides:  # each product turns the first mode into the last
        inputs.append(depth.reshape(len(factor), -1))
        depth = inputs[-1].T @ factor
    signs = signs.reshape(depth.shape).astype(core.dtype)
    uncovered = np.exp(-np.minimum(depth, 20))
    # What was seen has the chance 1/2 + signs (1 - 2 flipped) (1/2 - uncovered).
    slope = signs * uncovered / (signs * (uncovered - 0.5) - 0.5 / (1 - 2 * _FLIPPED))
    slope -= penalty * np.minimum(signs, 0)
    if weight != 1:
        slope *= 1 + (weight - 1) / (weight + 1) * signs
    of_factors = []
    for factor, unfolded in zip(sides[::-1], inputs[::-1], strict=True):
        slope = slope.reshape(-1, factor.shape[1])
        of_factors.append(unfolded @ slope)
        slope = factor @ slope.T
    return [_DEPTH * slope.reshape(core.shape), *of_factors[::-1]]


def shrunk(shape: Sequence[int], cells: int) -> list[int]:
    """The shape with its longest modes cut, so that it has at most so many cells."""
    sizes = list(shape)
    for done, mode in enumerate(np.argsort(shape, kind="stable")):
        sizes[mode] = min(shape[mode], int(cells ** (1 / (len(shape) - done))))
        cells //= sizes[mode]
    return sizes
