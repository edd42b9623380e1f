"""The Gram matrix of all cores on one side of a train's bond, formed block by block.

A sum of k trains has k blocks on the diagonal of each core, and its Gram matrices then cost 1/k.
"""

import math
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from nmode.algebra.arrays import adjoint
from nmode.algebra.trains import in_units, wide
from nmode_backends import Array, Backend

# Below this rank, one QR decomposition of a core beats every shortcut.
HIGH_RANK = 48
# Smaller blocks cost more in calls than they save.
_BLOCK_ROWS = 8
# A weight this far below the largest may have underflowed.
_TINY = 1e-30

# The rows and the columns of a core's matrices that each block covers, and its entries.
Blocks = list[tuple[slice, slice, Array]]


class Gram(NamedTuple):
    """An upper bound on a Gram matrix, whatever the rounding, over 2^exponent."""

    matrix: Array
    exponent: float


def diagonal_blocks(backend: Backend, core: Array) -> Blocks:
    """The blocks that a sum of trains leaves on the diagonal."""
    rank, _, bond = core.shape
    cuts = [(0, 0)]
    if min(rank, bond) >= HIGH_RANK:
        filled = backend.to_numpy(backend.xp.any(core != 0, axis=1))
        columns = np.arange(bond)
        ends = np.maximum.accumulate(np.where(filled, columns + 1, 0).max(axis=1))
        starts = np.minimum.accumulate(np.where(filled, columns, bond).min(axis=1)[::-1])[::-1]
        for row in np.nonzero(ends[:-1] <= starts[1:])[0].tolist():
            if row + 1 - cuts[-1][0] >= _BLOCK_ROWS and cuts[-1][1] < ends[row] < bond:
                cuts.append((row + 1, int(ends[row])))
    spans = [(slice(a, b), slice(c, d)) for (a, c), (b, d) in pairwise([*cuts, (rank, bond)])]
    return [(rows, cols, backend.contiguous(core[rows, :, cols])) for rows, cols in spans]


def times_blocks(xp: Any, matrix: Array, blocks: Blocks) -> Array:
    """`matrix` times a core, with a row for each of its own rows and each index of the mode."""
    parts = [
        xp.reshape(xp.matmul(matrix[:, rows], wide(xp, block)), (-1, block.shape[2]))
        for rows, _, block in blocks
    ]
    return xp.concat(parts, axis=1)


def margins(xp: Any, gram: Array) -> Array:
    """What is added to the diagonal of a Gram matrix, to cover its rounding errors."""
    eps = float(xp.finfo(gram.dtype).eps)
    return gram.shape[0] * eps * xp.abs(xp.linalg.diagonal(gram)) + _TINY


@np.errstate(all="ignore")
def bounded(backend: Backend, gram: Array, exponent: float = 0.0) -> Gram | None:
    """The bound for a computed Gram matrix times 2^exponent; None if it left the type's range."""
    xp, (gram, step) = backend.xp, in_units(backend, gram)
    least = math.log2(float(xp.finfo(gram.dtype).smallest_normal) / _TINY)
    if float(step) < least or not bool(xp.all(xp.isfinite(gram))):
        return None
    eye = xp.eye(gram.shape[0], dtype=gram.dtype, device=gram.device)
    return Gram(gram + eye * margins(xp, gram), exponent + float(step))


@np.errstate(all="ignore")
def extended(backend: Backend, blocks: Blocks, gram: Gram) -> Gram | None:
    """The Gram matrix to the right of a bond, from the next core and the one beyond that."""
    xp = backend.xp
    table: list[list[Array]] = []
    adjoints = [(theirs, adjoint(xp, wide(xp, b))) for _, theirs, b in blocks]
    for n, (_, ours, a) in enumerate(blocks):
        tall, rows, shape = xp.reshape(a, (-1, a.shape[2])), gram.matrix[ours, :], (a.shape[0], -1)
        upper = [xp.reshape(tall @ rows[:, theirs], shape) @ b for theirs, b in adjoints[n:]]
        table.append([*(adjoint(xp, row[n]) for row in table), *upper])
    return bounded(backend, xp.concat([xp.concat(row, axis=1) for row in table]), gram.exponent)
