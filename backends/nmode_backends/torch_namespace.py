"""The Array API namespace of PyTorch, with products that ignore autocast and copy no tensor."""

from typing import Any

import array_api_compat.torch as compat
import torch

from nmode_backends.base import Array
from nmode_backends.namespace import with_functions
from nmode_backends.torch_autograd import full_precision


def _matmul(a: Array, b: Array) -> Array:
    if torch._C._is_any_autocast_enabled():
        with full_precision(a.device):
            return _product(a, b)
    return _product(a, b)


def _product(a: Array, b: Array) -> Array:
    if a.dtype is not b.dtype:
        dtype = torch.promote_types(a.dtype, b.dtype)
        a, b = a.to(dtype), b.to(dtype)
    # torch copies the stack if the matrix requires a gradient. That pays only where a stack of
    # the matrix's gradients would be larger still.
    if b.ndim == 3 and a.ndim == 2 and a.shape[0] <= b.shape[2]:
        return torch.bmm(a.expand(b.shape[0], -1, -1), b)
    return torch.matmul(a, b)


def _vecdot(a: Array, b: Array, axis: int = -1) -> Array:
    if a.ndim == b.ndim == 1 and a.dtype is b.dtype:
        return torch.vdot(a, b)
    if axis != -1:
        a, b = a.movedim(axis, -1), b.movedim(axis, -1)
    return _matmul(a.conj().unsqueeze(-2), b.unsqueeze(-1))[..., 0, 0]


def _reshape(x: Array, shape: Any, copy: bool | None = None) -> Array:
    return torch.reshape(x, shape) if copy is None else compat.reshape(x, shape, copy=copy)


def _take(x: Array, indices: Array, axis: int | None = None) -> Array:
    if x.ndim < 2 or axis != -1:
        return compat.take(x, indices, axis=axis)
    # Of columns, gather is many times faster than index_select.
    indices = torch.where(indices < 0, indices + x.shape[-1], indices)
    return x.gather(-1, indices.long().expand(*x.shape[:-1], -1))


XP = with_functions(
    compat,
    matmul=_matmul,
    moveaxis=lambda x, source, destination: torch.movedim(x, source, destination),  # for vmap
    reshape=_reshape,
    sign=lambda x: torch.where(x.isnan(), x, x.sgn()),  # without a mask, which would sync
    squeeze=lambda x, axis: torch.squeeze(x, axis),
    take=_take,
    unstack=lambda x, axis=0: torch.unbind(x, axis),
    vecdot=_vecdot,
)
