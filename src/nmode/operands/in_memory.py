"""Checks an array in memory, and makes it a dense or a masked operand."""

import math
from collections.abc import Sequence
from functools import reduce
from operator import and_, or_
from typing import Any

import numpy as np

from nmode.algebra.arrays import (
    block_entries,
    blocks,
    inverse_order,
    is_complex,
    memory_order,
    moved_to,
    nonzero_or_one,
    permute_modes,
    real,
    working_dtype,
)
from nmode.algebra.norms import squared_norm
from nmode.operands.base import Operand
from nmode.operands.dense import DenseOperand, dense_operand, normalized, stored
from nmode.operands.few_holes import FewHolesOperand, are_few
from nmode.operands.masked import MaskedOperand
from nmode.operands.weighted import WeightedOperand
from nmode_backends import Array, Backend


def in_memory_operand(
    backend: Backend,
    x: Array,
    masks: Sequence[Any] = (),
    batch_dims: int = 0,
    origin: Sequence[int] | None = None,
) -> DenseOperand:
    """The operand of `x`, of whose entries only those that are True in all `masks` count.

    If `x` is a block of a larger tensor, `origin` is the index of its first entry there.
    """
    plain = None if masks else dense_operand(backend, x, batch_dims)
    return plain or cleaned_operand(backend, x, masks, batch_dims, origin)


def cleaned_operand(
    backend: Backend, x: Array, masks: Sequence[Any], batch_dims: int, origin: Any = None
) -> DenseOperand:
    """`in_memory_operand` of data that may have holes, infinities or an extreme scale."""
    xp, order, size = backend.xp, memory_order(backend, x, batch_dims), math.prod(x.shape)
    dtype = working_dtype(backend, x.dtype, x.device)
    data = stored(backend, xp.astype(x, dtype, copy=False), order)
    masks = [stored(backend, checked_mask(backend, mask, x), order) for mask in masks]
    # Blocks of a larger tensor serve one pass, which does not repay sorting their holes.
    cells = None if batch_dims or origin is not None else _few_holes(backend, data, masks)
    if cells is None:
        observed = reduce(and_, masks, xp.equal(data, data))  # not NaN, in one pass
        missing = size - int(xp.count_nonzero(observed))
    else:
        missing = cells.shape[0]
    if missing == size and origin is None:
        raise ValueError("x has no observed entry: all are NaN or masked (True marks observed)")
    if missing:
        zero = xp.zeros((), dtype=dtype, device=data.device)
        if cells is None:
            data = xp.where(observed, data, zero)
        else:  # a copy takes half the time of `where`
            copy = xp.astype(xp.reshape(data, (-1,)), dtype)
            copy = backend.sparse.assigned(copy, cells, xp.broadcast_to(zero, cells.shape))
            data = xp.reshape(copy, data.shape)
    operand = normalized(backend, data, order)
    if operand is None:
        _refuse_infinity(backend, permute_modes(xp, data, inverse_order(order)), x.shape, origin)
        operand = _rescaled(backend, data, order)
    if not missing:
        return operand
    if cells is None:
        return MaskedOperand(operand, xp.astype(observed, dtype), missing)
    return FewHolesOperand(operand, backend.to_numpy(cells))


def _few_holes(backend: Backend, data: Array, masks: Sequence[Array]) -> Array | None:
    """Where the flattened data has holes, found without a whole mask; None unless they are few."""
    xp, size, parts, count = backend.xp, math.prod(data.shape), [], 0
    flat, *masks = (xp.reshape(array, (-1,)) for array in (data, *masks))
    for (cut,) in blocks([size], block_entries(backend, flat)):
        if not are_few(count, size):
            return None
        holes = reduce(or_, (~mask[cut] for mask in masks), xp.isnan(flat[cut]))
        parts.append(xp.nonzero(holes)[0] + cut.start)
        count += parts[-1].shape[0]
    return xp.concat(parts) if are_few(count, size) else None


def in_double(operand: Operand) -> DenseOperand | None:
    """A single-precision operand in memory as a copy in double, where the device has that."""
    backend, xp = operand.backend, operand.xp
    if not isinstance(operand, DenseOperand) or operand.is_double:
        return None
    if backend.widest_float(operand.device) != xp.float64:
        return None
    if isinstance(operand, WeightedOperand):
        plain = in_double(operand.plain)
        return plain and WeightedOperand(plain, operand.observed)
    dtype = xp.complex128 if is_complex(xp, operand.dtype) else xp.float64
    data = xp.astype(operand.data, dtype)
    energy = squared_norm(backend, data, len(operand.batch))  # it was known to single precision
    if operand.gain is None:  # a part of the data, with the energy of the whole
        energy = xp.maximum(energy, operand.energy)
    else:
        energy = energy * xp.astype(real(xp, operand.gain), xp.float64) ** 2
    wide = DenseOperand(backend, data, operand.order, operand.gain, operand.scale, energy)
    if isinstance(operand, FewHolesOperand):
        return FewHolesOperand(wide, operand.cells)
    if isinstance(operand, MaskedOperand):
        return MaskedOperand(wide, xp.astype(operand.observed, dtype), operand.missing)
    return wide


def _rescaled(backend: Backend, data: Array, order: Sequence[int]) -> DenseOperand:
    """The operand of a copy whose largest entry is near 1."""
    xp, modes = backend.xp, tuple(range(data.ndim - len(order), data.ndim))
    peak = nonzero_or_one(xp, xp.max(xp.abs(data), axis=modes, keepdims=True))
    data = data / peak
    squares = squared_norm(backend, data, modes[0])
    norm = xp.sqrt(nonzero_or_one(xp, squares))
    with np.errstate(over="ignore"):
        scale = norm * xp.astype(xp.reshape(peak, norm.shape), norm.dtype)
    largest = float(xp.finfo(data.dtype).max)
    if not np.all(backend.to_numpy(scale) < largest):
        raise ValueError(f"the norm of x is above {largest:.1e}, the limit of its type; rescale it")
    return DenseOperand(backend, data, order, 1 / norm, scale, xp.sign(squares))


def _refuse_infinity(backend: Backend, x: Array, shape: Sequence[int], origin: Any) -> None:
    xp = backend.xp
    (positions,) = xp.nonzero(xp.reshape(xp.isinf(x), (-1,)))
    if positions.shape[0]:
        index = tuple(
            np.add(np.unravel_index(int(positions[0]), tuple(shape)), origin or 0).tolist()
        )
        raise ValueError(f"x is infinite (inf) at {index}; correct it, or mark it missing with NaN")


def checked_mask(backend: Backend, mask: Any, x: Array) -> Array:
    """A user's mask as Booleans beside `x`."""
    xp, mask = backend.xp, moved_to(mask, backend, x.device)
    if mask.dtype != xp.bool and not bool(xp.all((mask == 0) | (mask == 1))):
        raise ValueError("mask must hold only True or 1 (observed) and False or 0, not weights")
    return xp.astype(mask, xp.bool, copy=False)
