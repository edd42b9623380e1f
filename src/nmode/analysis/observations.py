"""The observed entries of a tensor, for analyses that need them one by one."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from typing import Any

import numpy as np

from nmode.algebra.arrays import (
    conj,
    inverse_order,
    is_complex,
    memory_order,
    moved_to,
    permute_modes,
    real,
)
from nmode.algebra.cells import cell_keys, rows_of
from nmode.algebra.norms import squared_norm
from nmode.algebra.products import multiply_modes
from nmode.algebra.structure import symmetrize
from nmode.analysis.arguments import loaded
from nmode.models.cp import CPTensor
from nmode.models.labels import Labels
from nmode.models.tucker import TuckerTensor
from nmode.operands.base import Operand
from nmode.operands.coo.tensor import SparseTensor
from nmode.operands.data import read_data
from nmode.operands.dense import DenseOperand
from nmode.operands.intake import take_in
from nmode.operands.masked import MaskedOperand
from nmode.operands.sparse import SparseOperand
from nmode.progress import Progress
from nmode_backends import Array, backend_of

# A sparse tensor is made dense up to so many cells: always, and to hold out its zeros.
SMALL_CELLS, MAX_DENSE_CELLS = 2**22, 2 * 10**8


def operand_of(x: Any, mask: Any = None, batch_dims: int = 0) -> Operand:
    """The operand of any data, taken in without a progress bar."""
    return take_in(x, Progress("", None, False), mask, batch_dims).operand


def observe(x: Any, mask: Any, study: bool = False) -> "Observations":
    """Check `x`, and find its observed entries. A `study` of ranks holds out zeros too."""
    x, labels, mask = read_data(x, "x", mask)
    x, mask = loaded(x, "x"), loaded(mask, "mask")
    if isinstance(x, SparseTensor):
        limit = MAX_DENSE_CELLS if study and not x.fill_value else SMALL_CELLS
        if math.prod(x.shape) > max(limit, 2 * x.nnz):
            return SparseObservations(operand_of(x, mask), labels)
        x = x.to_dense()
    return DenseObservations(operand_of(x, mask), labels)


def unchecked(x: Array) -> "Observations":
    """The entries of a plain array as they are, which saves the pass that finds holes and scale."""
    backend = backend_of(x)
    xp, order = backend.xp, memory_order(backend, x)
    one = xp.ones((), dtype=backend.widest_float(x.device), device=x.device)
    data = backend.contiguous(permute_modes(xp, backend.detach(x), order))
    return DenseObservations(DenseOperand(backend, data, order, None, one, one), Labels())


class Observations(ABC):
    """Like the operand's, all methods answer for `x / scale`, and take models of that.

    Attributes:
        count: The number of observed entries.
    """

    def __init__(self, operand: Operand, labels: Labels) -> None:
        self.operand, self.labels = operand, labels
        self.backend, self.xp = operand.backend, operand.xp
        self.count = math.prod(operand.shape) - operand.missing

    def scaled(self, model: Any) -> Any:
        """The model of `x / scale`, beside the operand and in its type."""
        operand, xp, source = self.operand, self.xp, model.backend
        if model.shape != operand.shape:
            raise ValueError(f"model must have the shape of x, {operand.shape}, got {model.shape}")
        if is_complex(source.xp, model.dtype) and not is_complex(xp, operand.dtype):
            raise TypeError("model is complex and x is real; pass x as a complex array")

        def beside(array: Array) -> Array:
            array = self.backend.detach(moved_to(array, self.backend, operand.device))
            return xp.astype(array, operand.dtype, copy=False)

        factors = [None if factor is None else beside(factor) for factor in model.factors]
        first = beside(model.weights if isinstance(model, CPTensor) else model.core)
        numbers = xp.concat([part for part in (first, *factors) if part is not None], axis=None)
        if not bool(xp.all(xp.isfinite(numbers))):
            raise ValueError("model must hold finite numbers, got NaN or inf")
        return model._of(first / xp.astype(operand.scale, operand.dtype), factors)

    @abstractmethod
    def asymmetry(self) -> Array:
        """How far observed entries whose indices are permutations of each other differ, squared."""

    @abstractmethod
    def slice_squares(self, model: CPTensor | TuckerTensor, mode: int) -> tuple[Array, Array]:
        """For each slice of a mode, its squared residual and its number of observed entries."""

    @abstractmethod
    def split(self, numbers: np.ndarray) -> tuple[Any, Array, Array]:
        """Hold out the observed entries with these numbers.

        Returns the tensor with holes in their place, their coordinates and their values, all in
        the units of `x`.
        """


class DenseObservations(Observations):
    """The entries of an array."""

    operand: DenseOperand

    def _entries(self) -> tuple[Array, Array]:
        """The values, with zeros in the holes, and where they are observed."""
        xp, operand = self.xp, self.operand
        values = operand.project([None] * len(operand.shape))
        if not isinstance(operand, MaskedOperand):
            return values, xp.ones_like(values, dtype=xp.bool)
        return values, permute_modes(xp, operand.observed != 0, inverse_order(operand.order))

    def asymmetry(self) -> Array:
        xp, (values, observed) = self.xp, self._entries()
        shares = symmetrize(xp.astype(observed, values.dtype))
        gaps = xp.where(observed, values - symmetrize(values) / xp.where(observed, shares, 1), 0)
        return squared_norm(self.backend, gaps)

    def slice_squares(self, model: CPTensor | TuckerTensor, mode: int) -> tuple[Array, Array]:
        xp, operand, axis = self.xp, self.operand, self.operand.order.index(mode)
        size, spans = operand.shape[mode], defaultdict[int, Array](float)
        for block, residual in operand.residual_blocks(model):
            shape = residual.shape
            runs = xp.reshape(residual, (math.prod(shape[:axis]), shape[axis], -1))
            is_last = runs.shape[2] == 1  # then sums of one term each would be slow
            sums = xp.abs(runs[..., 0]) ** 2 if is_last else squared_norm(self.backend, runs, 2)
            spans[block[axis].start] += xp.sum(sums, axis=0, dtype=operand.scale.dtype)
        squares = xp.concat(list(spans.values()))
        if not isinstance(operand, MaskedOperand):
            return squares, xp.full_like(squares, self.count // size, dtype=xp.int64)
        others = tuple(n for n in range(len(operand.shape)) if n != axis)
        return squares, xp.astype(xp.count_nonzero(operand.observed, axis=others), xp.int64)

    def split(self, numbers: np.ndarray) -> tuple[Array, Array, Array]:
        xp, backend, shape, device = self.xp, self.backend, self.operand.shape, self.operand.device
        values, observed = self._entries()
        values = xp.reshape(values, (-1,)) * xp.astype(self.operand.scale, values.dtype)
        kept = backend.to_numpy(observed).flatten()
        cells = np.flatnonzero(kept)[numbers] if self.operand.missing else numbers
        kept[cells] = False
        rest = xp.where(backend.from_numpy(kept, device), values, math.nan)
        coords = backend.from_numpy(np.stack(np.unravel_index(cells, shape)), device)
        return xp.reshape(rest, shape), coords, xp.take(values, backend.from_numpy(cells, device))


class SparseObservations(Observations):
    """The entries of a sparse tensor that is too large to be made dense."""

    operand: SparseOperand

    def asymmetry(self) -> Array:
        xp, backend, operand = self.xp, self.backend, self.operand
        ascending = rows_of(xp.sort(operand.pattern.coords, axis=0))
        keys, order = backend.sparse.sort(*cell_keys(backend, ascending, operand.shape))
        steps = xp.diff(xp.take(operand.values, order))
        return squared_norm(backend, xp.where(xp.diff(keys) == 0, steps, 0))

    def slice_squares(self, model: CPTensor | TuckerTensor, mode: int) -> tuple[Array, Array]:
        xp, coords = self.xp, self.operand.pattern.coords
        index, size = coords[mode, :], self.operand.shape[mode]
        model = model.to(dtype=xp.result_type(model.dtype, self.operand.scale.dtype))
        fitted, by_slice = model.entries(coords), self.backend.sparse.segment_sum
        squares = by_slice(index, xp.abs(self.operand.values - fitted) ** 2, size)
        if self.operand.missing:
            return squares, by_slice(index, xp.ones_like(index), size)
        at_zeros = _slice_energies(model, mode) - by_slice(index, xp.abs(fitted) ** 2, size)
        counts = xp.full_like(squares, float(self.count // size))  # int64 may be too short
        return squares + xp.clip(at_zeros, 0.0), counts

    def split(self, numbers: np.ndarray) -> tuple[SparseTensor, Array, Array]:
        xp, operand, coords = self.xp, self.operand, self.operand.pattern.coords
        values = operand.values * xp.astype(operand.scale, operand.dtype)
        parts = np.delete(np.arange(self.count), numbers), numbers
        kept, held = (self.backend.from_numpy(part, operand.device) for part in parts)
        rest = xp.take(coords, kept, axis=1), xp.take(values, kept), operand.shape
        held_out = xp.take(coords, held, axis=1), xp.take(values, held)
        return SparseTensor(*rest, fill_value=math.nan), *held_out


def _slice_energies(model: CPTensor | TuckerTensor, mode: int) -> Array:
    """The squared norm of each of a model's slices, from the Gram matrices of its factors."""
    xp, rows = model.backend.xp, model.factors[mode]
    grams = [f if f is None else conj(xp, f).mT @ f for f in model.factors]
    grams[mode] = None
    if isinstance(model, CPTensor):
        middle: Array = math.prod(gram for gram in grams if gram is not None)
        rows = rows * model.weights
    else:
        others = [n for n in range(model.ndim) if n != mode]
        weighted = multiply_modes(model.backend, model.core, grams)
        middle = xp.tensordot(conj(xp, model.core), weighted, axes=(others, others))
    squares = xp.linalg.diagonal(middle) if rows is None else xp.vecdot(rows, rows @ middle.mT)
    return real(xp, squares)
