"""A weighted sample that stands for all the zeros of a sparse tensor.

Their loss lies almost wholly in the few cells where the model is large. A cell of a dense block
costs a thousandth of one that is drawn and looked up, so the model is scanned for those cells, and
each is kept with a chance in proportion to its size. Cells that may become large are found
beside the stored entries. A cell's weight is one over its chance of being in the sample at all.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np

from nmode.losses import Bernoulli, Loss
from nmode.operands.coo.tensor import SparseTensor
from nmode_backends import get_backend

# For each stored entry: the cells that are scanned, about those kept, and those drawn beside it.
_SCANNED, _KEPT, _BESIDE = 2**14, 8, 8
# A sample is at least that of so many stored entries, and grows at most to that of so many.
_FEWEST, _MOST = 2**12, 2**17
# The first level, over that for a model like the data. It may be sparser, and levels only rise.
_FIRST_LEVEL = 1 / 16
# The rows and the cells of a block of the scan.
_ROWS, _BLOCK = 2**8, 2**18


def sampled_zeros(
    x: SparseTensor,
    loss: Loss,
    model: Sequence[np.ndarray] | None,
    rng: np.random.Generator,
    growth: int = 1,
) -> tuple[np.ndarray, np.ndarray]:
    """Cells that `x` does not store, and weights with which a sum over them is unbiased.

    Args:
        x: On the host.
        model: The rank-first factors for which the sum should be most exact, if there are any yet.
        growth: How many times larger than usual the sample should be.
    """
    shape, stored, order, count = (
        x.shape,
        x.coords,
        x.ndim,
        max(x.nnz, min(growth * max(x.nnz, _FEWEST), _MOST)),
    )
    # One part is uniform, and for each mode one part moves stored entries along that mode.
    part = _BESIDE * count // (order + 1)
    cells = np.stack([rng.integers(size, size=(order + 1, part)) for size in shape])
    for mode in range(order):
        others = np.arange(order) != mode
        cells[others, mode] = stored[others][:, rng.integers(x.nnz, size=part)]
    cells = cells.reshape(order, -1)
    if model is not None:
        scan = _Scan(loss, model, count, float(np.abs(x.values).sum()), rng)
        cells = np.hstack([cells, scan.large_cells()])
    cells = SparseTensor(cells, np.ones(cells.shape[1], bool), shape).coords

    def occurrences(modes: list[int]) -> np.ndarray:  # of the drawn cells' indices in these modes
        tally = SparseTensor(stored[modes], np.ones(x.nnz), [shape[n] for n in modes])
        return np.asarray(tally.entries(cells[modes]))

    modes = list(range(order))
    cells = cells[:, occurrences(modes) == 0]
    hazards = part / math.prod(shape) + sum(
        part * occurrences(modes[:n] + modes[n + 1 :]) / (x.nnz * shape[n]) for n in modes
    )
    hazards = hazards if model is None else hazards + scan.hazards(cells)
    return cells, -1 / np.expm1(-hazards)


class _Scan:
    """Looks at all fibers along the longest mode, or at random ones if there are too many.

    It keeps a cell whose predicted size is above `level` times a uniform random number.
    """

    def __init__(
        self,
        loss: Loss,
        model: Sequence[np.ndarray],
        count: int,
        mass: float,
        rng: np.random.Generator,
    ) -> None:
        self.loss, self.rng, self.most = loss, rng, 2 * _KEPT * count
        self.model, self.shape = list(model), [rows.shape[1] for rows in model]
        self.mode = int(np.argmax(self.shape))
        self.others = [n for n in range(len(model)) if n != self.mode]
        fibers = math.prod(self.shape[n] for n in self.others)
        self.fibers = min(math.ceil(_SCANNED * count / self.shape[self.mode]), fibers)
        self.share = self.fibers / fibers
        self.level = self.share * (mass or 1) / (_KEPT * count) * _FIRST_LEVEL

    def large_cells(self) -> np.ndarray:
        """The cells that are kept. Whenever they grow too many, the level is doubled."""
        # Blocks take windows of one pool of evenly spread numbers, which costs nothing.
        pool = (self.rng.permutation(4 * _BLOCK) + self.rng.uniform(1e-9, 1)) / (4 * _BLOCK)
        pool = np.concatenate([pool, pool[:_BLOCK]]).astype(np.float32)
        is_odds, bars = type(self.loss) is Bernoulli, None
        cells, priorities, held = [], [], 0
        for first, fibers, block in self._blocks():
            if bars is None:  # log-odds are compared as they are, which spares their exponentials
                bars = self.loss.link(np, self.level * pool) if is_odds else self.level * pool
            start, m = self.rng.integers(4 * _BLOCK), block.ravel()
            (hits,) = np.nonzero((m if is_odds else self._size(m)) > bars[start : start + m.size])
            rows, columns = np.divmod(hits, block.shape[1])
            found = [index[columns] for index in fibers]
            cells.append(np.stack([*found[: self.mode], first + rows, *found[self.mode :]]))
            priorities.append(self._size(m[hits]) / pool[start + hits])
            held += len(hits)
            while held > self.most:
                self.level, bars, sizes = 2 * self.level, None, np.concatenate(priorities)
                kept = sizes > self.level
                cells, priorities, held = [np.hstack(cells)[:, kept]], [sizes[kept]], kept.sum()
        return np.hstack(cells)[:, np.concatenate(priorities) > self.level]

    def hazards(self, cells: np.ndarray) -> np.ndarray:
        """For each cell, −log of the chance that `large_cells` missed it."""
        m = get_backend("numpy").sparse.sum_components(list(cells), [f.T for f in self.model])
        chances = np.minimum(self._size(m) / self.level, 1)
        with np.errstate(divide="ignore"):
            return np.asarray(-np.log1p(-chances) if self.share == 1 else self.share * chances)

    def _size(self, m: np.ndarray) -> np.ndarray:
        return np.asarray(np.abs(self.loss.mean(np, m)))

    def _blocks(self) -> Iterator[tuple[int, Sequence[np.ndarray], np.ndarray]]:
        """The first row of each block, the indices of its fibers, and the model's entries."""
        sizes, length = [self.shape[n] for n in self.others], self.shape[self.mode]
        model = [np.ascontiguousarray(rows.T, np.float32) for rows in self.model]
        height = min(max(_ROWS, _BLOCK // self.fibers), length)
        width = _BLOCK // height
        for first, start in product(range(0, length, height), range(0, self.fibers, width)):
            places = np.arange(start, min(start + width, self.fibers))
            if self.share == 1:
                fibers = np.unravel_index(places, sizes)
            else:
                fibers = tuple(self.rng.integers(size, size=len(places)) for size in sizes)
            columns: Any = math.prod(
                model[n].take(i, 0) for n, i in zip(self.others, fibers, strict=True)
            )
            yield first, fibers, model[self.mode][first : first + height] @ columns.T
