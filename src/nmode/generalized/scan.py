"""Finds the cells where a model is large, by computing it in dense blocks, on the host."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np

from nmode.losses import Bernoulli, Loss
from nmode_backends import get_backend

# The rows and the cells of a block.
_ROWS, _BLOCK = 2**8, 2**18


class Scan:
    """Looks at fibers along one mode: at all of them, or at random ones for each block of rows.

    It keeps a cell whose predicted size is above `level` times a uniform random number.

    Args:
        model: The rank-first factors.
        cells: About the most cells to look at.
        among: The indices of the fibers to choose from, in the other modes, or None for all.
    """

    def __init__(
        self, loss: Loss, model: Sequence[np.ndarray], mode: int, cells: int, among: Any = None
    ) -> None:
        self.loss, self.mode, self.among, self.level = loss, mode, among, 0.0
        self.model = [np.ascontiguousarray(rows.T) for rows in model]
        sizes = [len(factor) for n, factor in enumerate(self.model) if n != mode]
        self.sizes = sizes if among is None else [among.shape[1]]
        self.fibers = min(math.ceil(cells / len(self.model[mode])), math.prod(self.sizes))
        self.share = self.fibers / math.prod(self.sizes)

    def large_cells(self, most: int, level: float, rng: np.random.Generator) -> np.ndarray:
        """The cells that are kept. Whenever they exceed `most`, the level is doubled."""
        # Blocks take windows of one pool of evenly spread numbers, which costs nothing.
        pool = (rng.permutation(4 * _BLOCK) + rng.uniform(1e-9, 1)) / (4 * _BLOCK)
        pool = np.concatenate([pool, pool[:_BLOCK]]).astype(np.float32)
        is_odds, bars, self.level = type(self.loss) is Bernoulli, None, level
        cells, priorities, held = [], [], 0
        for first, fibers, block in self._blocks(rng):
            if bars is None:  # log-odds are compared as they are, which spares their exponentials
                bars = self.loss.link(np, self.level * pool) if is_odds else self.level * pool
            start, m = rng.integers(4 * _BLOCK), block.ravel()
            (hits,) = np.nonzero((m if is_odds else self._size(m)) > bars[start : start + m.size])
            rows, columns = np.divmod(hits, block.shape[1])
            cells.append(np.insert(fibers[:, columns], self.mode, first + rows, axis=0))
            priorities.append(self._size(m[hits]) / pool[start + hits])
            held += len(hits)
            while held > most:
                self.level, bars, sizes = 2 * self.level, None, np.concatenate(priorities)
                kept = sizes > self.level
                cells, priorities, held = [np.hstack(cells)[:, kept]], [sizes[kept]], kept.sum()
        return np.hstack(cells)[:, np.concatenate(priorities) > self.level]

    def hazards(self, cells: np.ndarray) -> np.ndarray:
        """For each cell of those fibers, −log of the chance that `large_cells` missed it."""
        m = get_backend("numpy").sparse.sum_components(list(cells), self.model)
        chances = np.minimum(self._size(m) / self.level, 1)
        with np.errstate(divide="ignore"):
            return np.asarray(-np.log1p(-chances) if self.share == 1 else self.share * chances)

    def _size(self, m: np.ndarray) -> np.ndarray:
        return np.asarray(np.abs(self.loss.mean(np, m)))

    def _blocks(self, rng: np.random.Generator) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """The first row of each block, the indices of its fibers, and the model's entries."""
        others = [factor.astype(np.float32) for factor in self.model]
        own = others.pop(self.mode)
        height = min(max(_ROWS, _BLOCK // self.fibers), len(own))
        width = _BLOCK // height
        for first, start in product(range(0, len(own), height), range(0, self.fibers, width)):
            places = np.arange(start, min(start + width, self.fibers))
            if self.share == 1:
                fibers = np.stack(np.unravel_index(places, self.sizes))
            else:
                fibers = np.stack([rng.integers(size, size=len(places)) for size in self.sizes])
            fibers = fibers if self.among is None else self.among[:, fibers[0]]
            columns: Any = math.prod(f.take(i, 0) for f, i in zip(others, fibers, strict=True))
            yield first, fibers, own[first : first + height] @ columns.T
