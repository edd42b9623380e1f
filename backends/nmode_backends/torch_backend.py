"""The PyTorch adapter."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch
from torch.compiler import is_compiling

from nmode_backends.base import Array, Backend, Device, DType, Pullback, written_row
from nmode_backends.kernels.torch_sparse import TorchSparseKernels
from nmode_backends.torch_autograd import attach_gradient, eagerly
from nmode_backends.torch_namespace import XP
from nmode_backends.torch_precision import full_precision

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_DENSE = torch.strided
_NARROWED = {"float64": "float32", "complex128": "complex64"}
# Up to this many entries, a sum runs on one core and its temporary stays in cache.
_SERIAL = 2**16
_is_transformed = torch._C._are_functorch_transforms_active


class TorchBackend(Backend):
    """PyTorch tensors and parameters, on any device."""

    def __init__(self) -> None:
        super().__init__("torch", XP, torch.Tensor)
        self.sparse = TorchSparseKernels(self)

    def adopt(self, x: Array) -> Array:
        if x.layout is not _DENSE:
            raise TypeError("got a sparse torch tensor where a dense one is needed; use to_dense()")
        return x

    def to_numpy(self, x: Array) -> np.ndarray:
        values: np.ndarray = (x.float() if x.dtype is torch.bfloat16 else x).numpy(force=True)
        return values

    def to_float(self, x: Array) -> float:
        value: float = x.item()  # float(x) warns if x requires a gradient
        return value

    def from_numpy(self, x: np.ndarray, device: Device = None, dtype: DType = None) -> Array:
        # torch cannot share memory that is read-only, runs backwards or is a field of records.
        if (
            is_compiling()
            or not x.flags.writeable
            or any(step < 0 or step % x.itemsize for step in x.strides)
        ):
            x = x.copy()
        if dtype is None and device is not None and str(device).startswith("mps"):
            x = x.astype(_NARROWED.get(x.dtype.name, x.dtype), copy=False)  # MPS has no double
        return torch.as_tensor(x, device=device, dtype=dtype)

    def on_host(self, x: Array) -> bool:
        return x.is_cpu and not (is_compiling() or _is_transformed())

    def is_traced(self, x: Array) -> bool:
        return is_compiling() or _is_transformed() or x.is_meta is True

    def synchronize(self) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()

    def are_ready(self, values: Sequence[Any]) -> bool:
        first = values[0]
        dtype, on_cpu = first.dtype, first.is_cpu
        for x in values:
            if type(x) not in _PLAIN_TYPES or x.layout is not _DENSE or x.dtype is not dtype:
                return False
            if not (x.is_cpu if on_cpu else x.device == first.device):
                return False
        return dtype in self.working_types

    def default_float(self, device: Device) -> DType:
        return torch.promote_types(torch.get_default_dtype(), torch.float32)

    def widest_float(self, device: Device) -> DType:
        return torch.float32 if device.type == "mps" else torch.float64

    def strides(self, x: Array) -> Sequence[int] | None:
        return None if is_compiling() else x.stride()  # a compiler picks layouts

    def is_contiguous(self, x: Array) -> bool:
        return is_compiling() or x.is_contiguous() is True

    def contiguous(self, x: Array) -> Array:
        return x.resolve_conj().contiguous()

    def dot(self, x: Array, y: Array) -> Array:
        return torch.vdot(x.flatten(), y.flatten())

    def norm(self, x: Array) -> Array:
        if x.numel() > _SERIAL:
            return self.dot(x, x).real.sqrt()  # which uses all cores
        return torch.linalg.vector_norm(_as_real(x) if x.is_complex() else x)

    def sum_of_squares(self, x: Array) -> Array:
        if x.is_complex():
            x = _as_real(x).reshape(*x.shape[:-1], 2 * x.shape[-1])
        if x.is_cpu and x.numel() <= _SERIAL and not self.is_contiguous(x):
            return torch.sum(x * x, -1)
        return torch.linalg.vector_norm(x, dim=-1).square()

    def plus_product(self, x: Array, a: Array, b: Array) -> Array:
        return torch.addcmul(x, a, b)

    def plus_matmul(self, x: Array, a: Array, b: Array, sign: int = 1, copies: int = 1) -> Array:
        if x.dtype is a.dtype is b.dtype:
            if a.ndim == b.ndim == 2:
                return torch.addmm(x, a, b, beta=copies, alpha=sign)
            if a.ndim == b.ndim == 3 and a.shape[0] == b.shape[0]:
                return torch.baddbmm(x, a, b, beta=copies, alpha=sign)
        return super().plus_matmul(x, a, b, sign, copies)

    def between(self, start: Array, end: Array, share: Array) -> Array:
        if start.dtype is end.dtype is share.dtype:
            return torch.lerp(start, end, share)
        return super().between(start, end, share)

    def with_row(self, x: Array, index: int, row: Array, least: Array = None) -> Array:
        if row.requires_grad:
            return super().with_row(x, index, row, least)
        return written_row(torch.maximum, x, index, row, least)

    # The _ex forms skip the error check, which would wait for the device.

    def inverse(self, matrices: Array) -> Array:
        return torch.linalg.inv_ex(matrices).inverse

    def solve(self, matrices: Array, right_sides: Array) -> Array:
        return torch.linalg.solve_ex(matrices, right_sides).result

    def computing(self, device: Device) -> AbstractContextManager[Any]:
        return full_precision(device)

    @contextmanager
    def fitting(self, device: Device) -> Iterator[None]:
        with torch.set_grad_enabled(False), self.computing(device):
            yield

    def eagerly(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return eagerly(function)

    def tracks_gradient(self, x: Array) -> bool:
        if x.requires_grad and torch.is_grad_enabled():
            return True
        return torch.autograd.forward_ad.unpack_dual(x).tangent is not None

    def detach(self, x: Array) -> Array:
        return x.detach()

    def with_gradient(self, x: Array, outputs: Sequence[Array], pullback: Pullback) -> list[Array]:
        return attach_gradient(x, outputs, pullback)


def _as_real(x: Array) -> Array:
    """A real view of complex numbers with the same norm, which torch takes much faster."""
    if is_compiling():  # which cannot trace `is_conj`
        return torch.view_as_real(x.resolve_conj())
    return torch.view_as_real(x.conj() if x.is_conj() else x)


BACKEND = TorchBackend()
