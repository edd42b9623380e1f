"""Takes in the data of analyses that need its entries one by one, and so in memory."""

import math
from collections.abc import Iterator
from typing import Any

from nmode import checks
from nmode.algebra.arrays import (
    memory_order,
    permute_modes,
)
from nmode.analysis.arguments import loaded
from nmode.models.labels import Labels
from nmode.operands.base import Operand
from nmode.operands.coo.tensor import SparseTensor
from nmode.operands.data import Data, read_data
from nmode.operands.dense import DenseOperand
from nmode.operands.intake import Intake, take_in
from nmode.progress import Progress
from nmode_backends import Array, backend_of, ready_backend

# A sparse tensor is made dense up to so many cells.
SMALL_CELLS = 2**22


def operand_of(x: Any, mask: Any = None, batch_dims: int = 0) -> Operand:
    """The operand of any data, taken in without a progress bar."""
    return take_in(x, Progress("", None, False), mask, batch_dims).operand


def observe(x: Any, mask: Any) -> Intake:
    """Check `x`, and find its observed entries."""
    x, labels, mask = read_data(x, "x", mask)
    x, mask = loaded(x, "x"), loaded(mask, "mask")
    if isinstance(x, SparseTensor):
        if math.prod(x.shape) > max(SMALL_CELLS, 2 * x.nnz):
            return Intake(operand_of(x, mask), (), labels)
        x = x.to_dense()
    return Intake(operand_of(x, mask), (), labels)


def unchecked(x: Array) -> Intake:
    """The entries of a plain array as they are, which saves the pass that finds holes and scale."""
    backend = backend_of(x)
    xp, order = backend.xp, memory_order(backend, x)
    one = xp.ones((), dtype=backend.widest_float(x.device), device=x.device)
    data = backend.contiguous(permute_modes(xp, backend.detach(x), order))
    return Intake(DenseOperand(backend, data, order, None, one, one), (), Labels())


def views(data: Data) -> Iterator[Intake]:
    """The data unchecked, if it is a plain array, and then with its holes and its scale found.

    The second is needed only if a result from the first is NaN or out of range.
    """
    if data.mask is None and ready_backend([data.values]):
        checks.tensor_shape(data.values.shape)
        yield unchecked(data.values)
    yield observe(data, None)
