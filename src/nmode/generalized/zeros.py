"""A weighted sample that stands for all the zeros of a sparse tensor.

Their loss lies almost wholly in the few cells where the model is large. A cell of a dense block
costs a thousandth of one that is drawn and looked up, so the model is scanned for those cells, and
each is kept with a chance in proportion to its size. Cells that may become large are drawn beside
the stored entries. A cell's weight is one over its chance of being in the sample at all.
"""

import math
from collections.abc import Sequence

import numpy as np

from nmode.generalized.scan import Scan
from nmode.losses import Loss
from nmode.operands.coo.tensor import SparseTensor

# For each stored entry: the cells that are scanned, the most that are kept, and those drawn.
_SCANNED, _KEPT, _DRAWN = 2**13, 16, 8
# A sample is at least that of so many stored entries, and grows at most to that of so many.
_FEWEST, _MOST = 2**12, 2**17
# A scan's first level, over the least for a model like the data. Levels can only rise.
_FIRST_LEVEL = 1 / 8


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
    shape, stored, modes = x.shape, x.coords, range(x.ndim)
    count = max(x.nnz, min(growth * max(x.nnz, _FEWEST), _MOST))
    # One part is uniform, and for each mode one part moves stored entries along that mode.
    part, fibers = _DRAWN * count // (x.ndim + 1), []
    drawn = [np.stack([rng.integers(size, size=part) for size in shape])]
    for mode in modes:
        others, sizes = np.delete(stored, mode, axis=0), shape[:mode] + shape[mode + 1 :]
        fibers.append(SparseTensor(others, np.ones(x.nnz), sizes))
        drawn.append(stored[:, rng.integers(x.nnz, size=part)])
        drawn[-1][mode] = rng.integers(shape[mode], size=part)

    # If not all fibers can be scanned, those that hold entries have a scan of their own.
    scans, along = [], min(modes, key=lambda n: fibers[n].nnz / shape[n])
    if model is not None:
        scans.append(Scan(loss, model, along, _SCANNED * count))
        if scans[0].share < 1:
            scans.append(Scan(loss, model, along, _SCANNED * count, fibers[along].coords))
    for scan in scans:
        most = _KEPT * count // len(scans)
        level = _FIRST_LEVEL * scan.share * (float(np.abs(x.values).sum()) or 1) / most
        drawn.append(scan.large_cells(most, level, rng))

    cells = np.hstack(drawn)
    cells = SparseTensor(cells, np.ones(cells.shape[1], bool), shape).coords
    cells = cells[:, SparseTensor(stored, np.ones(x.nnz), shape).entries(cells) == 0]
    neighbours = [fibers[n].entries(np.delete(cells, n, axis=0)) for n in modes]
    hazards = np.sum([part / x.nnz / shape[n] * neighbours[n] for n in modes], axis=0)
    hazards += part / math.prod(shape)
    for scan in scans:
        is_inside = scan.among is None or neighbours[along] > 0
        hazards = hazards + np.where(is_inside, scan.hazards(cells), 0)
    return cells, -1 / np.expm1(-hazards)
