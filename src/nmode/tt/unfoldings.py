"""The unfoldings that a train cuts: a tensor with its first modes as one, without a copy."""

import math
from typing import Any, NamedTuple

import numpy as np
from array_api_compat import is_dask_array

from nmode.algebra.arrays import conj, inverse_order, permute_modes
from nmode.algebra.products import multiply_mode
from nmode.operands.base import Operand
from nmode.operands.dense import DenseOperand
from nmode.operands.intake import take_in
from nmode.progress import Progress
from nmode_backends import Array


class Merged(NamedTuple):
    """A tensor whose mode 0 stands for several, which it runs over in the order of memory.

    Attributes:
        rows: For each index of that mode, its place in C order; None if that is the same.
    """

    operand: Operand
    rows: np.ndarray | None = None

    def in_c_order(self, basis: Array) -> Array:
        """Vectors of mode 0, with their rows as a core has them."""
        return basis if self.rows is None else self._taken(basis, np.argsort(self.rows))

    def project(self, basis: Array) -> Array:
        """The tensor projected on vectors whose rows are in C order."""
        basis = basis if self.rows is None else self._taken(basis, self.rows)
        x, xp = self.operand, self.operand.xp
        if isinstance(x, DenseOperand) and is_reversed(x):  # which the result is to be as well
            matrix = conj(xp, basis) if x.gain is None else conj(xp, basis) * x.gain
            product = multiply_mode(xp, x.data, matrix.mT, len(x.shape) - 1)
            return permute_modes(xp, product, x.order)
        projection = x.project([basis, *[None] * (len(x.shape) - 1)])
        x.forget()
        return projection

    def _taken(self, basis: Array, rows: np.ndarray) -> Array:
        backend = self.operand.backend
        return backend.xp.take(basis, backend.from_numpy(rows, basis.device), axis=0)


def is_reversed(x: Operand) -> bool:
    """Whether `x` is in memory, in Fortran order."""
    return isinstance(x, DenseOperand) and x.order == tuple(reversed(range(len(x.shape))))


def is_matrix_view(x: Operand) -> bool:
    """Whether `x` is in memory, in an order in which the unfolding at each bond is a matrix."""
    return is_reversed(x) or (isinstance(x, DenseOperand) and list(x.order) == sorted(x.order))


def merged_in_memory(x: DenseOperand, count: int) -> Merged:
    """`x` with its first `count` modes as one. It is copied only if they lie apart in memory."""
    xp, data, order = x.xp, x.data, x.order
    lead = [mode for mode in order if mode < count]
    start = order.index(lead[0])
    if list(order[start : start + count]) != lead:
        data = x.backend.contiguous(permute_modes(xp, data, inverse_order(order)))
        order, lead, start = tuple(range(len(order))), sorted(lead), 0
    size = math.prod(x.shape[:count])
    data = xp.reshape(data, (*data.shape[:start], size, *data.shape[start + count :]))
    modes = [max(mode - count + 1, 0) for mode in (*order[: start + 1], *order[start + count :])]
    operand = DenseOperand(x.backend, data, modes, x.gain, x.scale, x.energy)
    if lead == sorted(lead):
        return Merged(operand)
    return Merged(operand, np.arange(size).reshape(x.shape[:count]).transpose(lead).ravel())


def merged_in_storage(x: Any, count: int, progress: Progress) -> Merged:
    """The same for an array on disk or on Dask."""
    shape = (math.prod(x.shape[:count]), *x.shape[count:])
    lazy = is_dask_array(x) or (isinstance(x, np.memmap) and x.flags.c_contiguous)
    return Merged(take_in(x.reshape(shape) if lazy else _Reshaped(x, shape), progress).operand)


class _Reshaped:
    """A stored array with its first modes as one."""

    def __init__(self, x: Any, shape: tuple[int, ...]) -> None:
        self.x, self.shape, self.dtype = x, shape, x.dtype
        self.step, self.inner = shape[0] // x.shape[0], len(x.shape) - len(shape)
        chunks = getattr(x, "chunks", None) or (x.shape[0], *[1] * (len(x.shape) - 1))
        self.chunks = (chunks[0] * self.step, *chunks[self.inner + 1 :])

    def __getitem__(self, region: tuple[slice, ...]) -> Array:
        rows, *rest = region
        first, last = rows.start // self.step, -(-rows.stop // self.step)
        block = np.asanyarray(self.x[(slice(first, last), *[slice(None)] * self.inner, *rest)])
        block = block.reshape(-1, *block.shape[self.inner + 1 :])
        return block[rows.start - first * self.step : rows.stop - first * self.step]
