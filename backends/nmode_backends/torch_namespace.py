"""The Array API namespace of PyTorch, with products that ignore autocast and copy no tensor."""

from collections.abc import Callable
from typing import Any

import array_api_compat.torch as compat
import torch

from nmode_backends.base import Array, DType, with_functions
from nmode_backends.torch_precision import without_autocast

# A temporary of this many entries stays in cache.
_CACHED = 2**18
# From this many multiplications for each matrix, `bmm` calls BLAS.
_BLAS_WORK = 400


def _matmul(a: Array, b: Array) -> Array:
    if a.dtype is not b.dtype:
        dtype = torch.promote_types(a.dtype, b.dtype)
        a, b = a.to(dtype), b.to(dtype)
    if torch._C._is_any_autocast_enabled() or a.is_mps:  # which that call does not ask about
        with without_autocast(a.device):
            return _product(a, b)
    return _product(a, b)


def _product(a: Array, b: Array) -> Array:
    if b.ndim == 3:
        left, right = a.shape, b.shape
        if len(left) == 3 and left[0] == right[0]:
            if right[2] == 1 and left[1] * left[2] >= _BLAS_WORK and a.is_cpu:
                return torch.bmm(b.mT, a.mT).mT  # four times as fast as the product with a column
            return torch.bmm(a, b)
        # torch copies the stack if the matrix requires a gradient. That pays only where a stack
        # of the matrix's gradients would be larger still.
        if len(left) == 2 and left[0] <= right[2]:
            return torch.bmm(a.expand(right[0], -1, -1), b)
    return torch.matmul(a, b)


def _vecdot(a: Array, b: Array, axis: int = -1) -> Array:
    if a.ndim == b.ndim == 1 and a.dtype is b.dtype:
        return torch.vdot(a, b)
    if a.is_cpu and a.shape == b.shape and (a.numel() <= _CACHED or a.stride(axis) != 1):
        return torch.sum(a.conj() * b, axis)
    if axis != -1:
        a, b = a.movedim(axis, -1), b.movedim(axis, -1)
    return _matmul(a.conj().unsqueeze(-2), b.unsqueeze(-1))[..., 0, 0]


def _astype(x: Array, dtype: DType, copy: bool = True) -> Array:
    return x.type(dtype) if x.dtype is not dtype else x.clone() if copy else x


def _take(x: Array, indices: Array, axis: int = 0) -> Array:
    if x.ndim > 1 and axis in (-1, x.ndim - 1):  # of columns, gather is several times faster
        return x.gather(-1, indices.long().expand(*x.shape[:-1], -1))
    return torch.index_select(x, axis, indices)


def _take_along_axis(x: Array, indices: Array, axis: int = -1) -> Array:
    ours, theirs = [*x.shape], [*indices.shape]
    ours[axis] = theirs[axis]
    return x.gather(axis, indices) if ours == theirs else torch.take_along_dim(x, indices, axis)


def _argmax(x: Array, axis: int | None = None, keepdims: bool = False) -> Array:
    if axis is None or not x.is_cpu:
        return torch.argmax(x, axis, keepdims)
    return torch.max(x, axis, keepdims)[1]  # up to twice as fast


def _off_mps(name: str) -> Callable[..., Any]:
    """A decomposition that Apple's MPS lacks. Its matrices are small, so the host takes them."""
    function = getattr(compat.linalg, name)

    def call(x: Array, **options: Any) -> Any:
        if not x.is_mps:
            return function(x, **options)
        result = function(x.cpu(), **options)
        if isinstance(result, torch.Tensor):
            return result.to(x.device)
        return type(result)([part.to(x.device) for part in result])

    return call


_SPECTRAL = {name: _off_mps(name) for name in ("eigh", "eigvalsh", "svd", "svdvals", "pinv")}

# Unlike the standard's, these two `take`s want indices that are not negative: wrapping them
# around would cost three more passes.
XP = with_functions(
    compat,
    argmax=_argmax,
    astype=_astype,
    broadcast_to=torch.broadcast_to,
    eye=torch.eye,
    linalg=with_functions(compat.linalg, **_SPECTRAL),
    matmul=_matmul,
    moveaxis=torch.movedim,  # which vmap knows
    permute_dims=torch.permute,
    reshape=torch.reshape,
    sign=lambda x: torch.where(x.isnan(), x, x.sgn()),  # without a mask, which would sync
    squeeze=lambda x, axis: torch.squeeze(x, axis),
    take=_take,
    take_along_axis=_take_along_axis,
    unstack=lambda x, axis=0: torch.unbind(x, axis),
    vecdot=_vecdot,
)
