"""Checks an array in memory, and makes it a dense or a masked operand."""

import math
from collections.abc import Sequence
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
from nmode.operands.dense import DenseOperand
from nmode.operands.few_holes import FewHolesOperand, are_few
from nmode.operands.masked import MaskedOperand
from nmode_backends import Array, Backend


def in_memory_operand(
    backend: Backend,
    x: Array,
    masks: Sequence[Any] = (),
    batch_dims: int = 0,
    origin: Sequence[int] | None = None,
) -> DenseOperand:
    """The operand of `x`, of whose entries only those that are True in all `masks` count.

    Complete data of ordinary size costs one pass and no copy. If `x` is a block of a larger
    tensor, `origin` is the index of its first entry there.
    """
    xp, order = backend.xp, memory_order(backend, x, batch_dims)
    batch = (math.prod(x.shape[:batch_dims]),) if batch_dims else ()

    def stored(array: Array) -> Array:
        array = backend.contiguous(permute_modes(xp, array, order))
        return xp.reshape(array, (*batch, *array.shape[batch_dims:]))

    data = stored(xp.astype(x, working_dtype(backend, x.dtype, x.device), copy=False))
    if not masks and (operand := _unscaled(backend, data, order)):
        return operand

    observed = xp.equal(data, data)  # not NaN, in one pass
    for mask in masks:
        observed = observed & stored(_checked_mask(backend, mask, x))
    missing = math.prod(x.shape) - int(xp.count_nonzero(observed))
    if missing == math.prod(x.shape) and origin is None:
        raise ValueError("x has no observed entry: all are NaN or masked (True marks observed)")
    if missing:
        data = xp.where(observed, data, xp.zeros((), dtype=data.dtype, device=data.device))
    operand = _unscaled(backend, data, order)
    if operand is None:
        _refuse_infinity(backend, permute_modes(xp, data, inverse_order(order)), x.shape, origin)
        operand = _rescaled(backend, data, order)
    if not missing:
        return operand
    # Blocks of a larger tensor serve one pass, which does not repay sorting their holes.
    if are_few(missing, math.prod(x.shape)) and not batch and origin is None:
        return FewHolesOperand(operand, _hole_cells(backend, observed))
    return MaskedOperand(operand, xp.astype(observed, data.dtype), missing)


def _hole_cells(backend: Backend, observed: Array) -> np.ndarray:
    """Where the flattened mask is False, on the host, and without a second mask."""
    xp, flat = backend.xp, backend.xp.reshape(observed, (-1,))
    cuts = blocks(flat.shape, block_entries(backend, flat))
    return backend.to_numpy(xp.concat([xp.nonzero(~flat[cut])[0] + cut.start for (cut,) in cuts]))


def in_double(operand: Operand) -> DenseOperand | None:
    """A single-precision operand in memory as a copy in double, where the device has that."""
    backend, xp = operand.backend, operand.xp
    if not isinstance(operand, DenseOperand) or operand.is_double:
        return None
    if backend.widest_float(operand.device) != xp.float64:
        return None
    dtype = xp.complex128 if is_complex(xp, operand.dtype) else xp.float64
    data = xp.astype(operand.data, dtype)
    energy = _squared_norms(backend, data, operand.order)  # it was known to single precision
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


def _squared_norms(backend: Backend, data: Array, order: Sequence[int]) -> Array:
    with np.errstate(all="ignore"):  # overflow and NaN are what the caller looks for
        return squared_norm(backend, data, data.ndim - len(order))


def _unscaled(backend: Backend, data: Array, order: Sequence[int]) -> DenseOperand | None:
    """The operand, if the data is finite and its squares are far from the type's limits."""
    xp, squares = backend.xp, _squared_norms(backend, data, order)
    limit = float(xp.finfo(data.dtype).max) ** 0.7
    values = backend.to_numpy(squares)
    if not np.all((1 / limit < values) & (values < limit)):
        return None
    norm = xp.sqrt(squares)
    return DenseOperand(backend, data, order, 1 / norm, norm, xp.ones_like(norm))


def _rescaled(backend: Backend, data: Array, order: Sequence[int]) -> DenseOperand:
    """The operand of a copy whose largest entry is near 1."""
    xp, modes = backend.xp, tuple(range(data.ndim - len(order), data.ndim))
    peak = nonzero_or_one(xp, xp.max(xp.abs(data), axis=modes, keepdims=True))
    data = data / peak
    squares = _squared_norms(backend, data, order)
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


def _checked_mask(backend: Backend, mask: Any, x: Array) -> Array:
    xp, mask = backend.xp, moved_to(mask, backend, x.device)
    if tuple(mask.shape) != tuple(x.shape):
        raise ValueError(
            f"mask must have the shape of x, {tuple(x.shape)}, got {tuple(mask.shape)}"
        )
    if mask.dtype != xp.bool and not bool(xp.all((mask == 0) | (mask == 1))):
        raise ValueError("mask must hold only True or 1 (observed) and False or 0, not weights")
    return xp.astype(mask, xp.bool, copy=False)
