"""Stand-ins for the slices that do not grow with their length.

A, H and C depend on a complete slice only through XᵀX, so any root of that serves as well.
"""

import math
from collections.abc import Callable

import numpy as np

from nmode.algebra.arrays import block_entries, blocks
from nmode.operands.base import Operand
from nmode.operands.coo.tensor import SparseTensor
from nmode.operands.dense import DenseOperand
from nmode.shifted.layout import Layout
from nmode.shifted.slices import Stack
from nmode_backends import Array

# Roots replace the slices if a pass over them is this many times as fast.
_SAVING = 3
# With more columns for each component, Gram matrices cost more than the sweeps that they shorten.
_WIDEST = 64


def reduced(stack: Stack, rank: int) -> tuple[Operand, Layout]:
    """Square roots of the slices, or the slices themselves if those would save too little."""
    operand, layout, width = stack.intake.operand, stack.layout, stack.values.shape[1]
    saves = _SAVING * layout.count * width**2 <= operand.pass_cost
    if operand.missing or not (saves and rank <= width <= _WIDEST * rank):
        return operand, layout
    return as_stack(operand, roots(layout, _reader(stack), width))


def _reader(stack: Stack) -> Callable[[int, int], Array]:
    """A function that gives a run of the stack's rows, dense and in the operand's units."""
    operand, x = stack.intake.operand, stack.values
    backend, xp, scale = operand.backend, operand.xp, operand.scale
    if not isinstance(x, SparseTensor):
        return lambda start, stop: xp.astype(x[start:stop, :], scale.dtype, copy=False) / scale
    (coords, values), width = operand.entries(), x.shape[1]
    rows = backend.to_numpy(coords[0, :])

    def read(start: int, stop: int) -> Array:
        run = slice(*rows.searchsorted(np.array([start, stop], rows.dtype)).tolist())
        cells = xp.astype(coords[0, run] - start, xp.int64) * width + coords[1, run]
        own = xp.astype(values[run], scale.dtype, copy=False)
        return backend.sparse.scattered(cells, own, (stop - start, width))

    return read


def roots(layout: Layout, read: Callable[[int, int], Array], width: int) -> Array:
    """For each slice X, a square matrix F with FᵀF = XᵀX. `read` gives runs of the stack."""
    xp, groups = layout.xp, []
    step = max(block_entries(layout.backend, read(0, 1)) // width, width)
    for members, length, rows in layout.groups:
        grams: list[Array] = []
        for items, run in blocks((len(members), length), step):
            shape = (items.stop - items.start, run.stop - run.start)
            start = rows.start + items.start * length + run.start
            block = xp.reshape(read(start, start + math.prod(shape)), (*shape, width))
            grams.append(block.mT @ block + (grams.pop() if run.start else 0))
        groups.append(xp.concat(grams))
    squares, vectors = xp.linalg.eigh(layout.by_slice(groups))
    return xp.sqrt(xp.clip(squares, min=0.0))[..., None] * vectors.mT


def as_stack(whole: Operand, slices: Array) -> tuple[Operand, Layout]:
    """The operand of equal slices (I, J, K) that stand for `whole`, whose energy they keep."""
    backend, (count, length, width) = whole.backend, slices.shape
    values = backend.contiguous(backend.xp.reshape(slices, (count * length, width)))
    layout = Layout(backend, whole.device, np.full(count, length))
    return DenseOperand(backend, values, (0, 1), None, whole.scale, whole.energy), layout
