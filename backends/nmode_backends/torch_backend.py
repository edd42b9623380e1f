"""The PyTorch adapter."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import array_api_compat.torch
import numpy as np
import torch

from nmode_backends.base import Array, Backend, Device, DType, Pullback
from nmode_backends.torch_autograd import attach_gradient, full_precision
from nmode_backends.torch_sparse import TorchSparseKernels


class TorchBackend(Backend):
    """PyTorch tensors and parameters, on any device."""

    def __init__(self) -> None:
        super().__init__("torch", array_api_compat.torch, torch.Tensor)
        self.sparse = TorchSparseKernels(self)

    def adopt(self, x: Array) -> Array:
        if x.layout is not torch.strided:
            raise TypeError("got a sparse torch tensor where a dense one is needed; use to_dense()")
        return x

    def to_numpy(self, x: Array) -> np.ndarray:
        values: np.ndarray = (x.float() if x.dtype is torch.bfloat16 else x).numpy(force=True)
        return values

    def from_numpy(self, x: np.ndarray, device: Device = None, dtype: DType = None) -> Array:
        # torch cannot share memory that is read-only or has negative strides.
        if not x.flags.writeable or any(step < 0 for step in x.strides):
            x = x.copy()
        return torch.as_tensor(x, device=device, dtype=dtype)

    def on_host(self, x: Array) -> bool:
        traced = torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()
        return x.is_cpu and not traced

    def synchronize(self) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()

    def default_float(self, device: Device) -> DType:
        return torch.promote_types(torch.get_default_dtype(), torch.float32)

    def widest_float(self, device: Device) -> DType:
        return torch.float32 if device.type == "mps" else torch.float64

    def strides(self, x: Array) -> Sequence[int]:
        return tuple(x.stride())

    def contiguous(self, x: Array) -> Array:
        return x.resolve_conj().contiguous()

    # The _ex forms skip the error check, which would wait for the device.

    def inverse(self, matrices: Array) -> Array:
        return torch.linalg.inv_ex(matrices).inverse

    def solve(self, matrices: Array, right_sides: Array) -> Array:
        return torch.linalg.solve_ex(matrices, right_sides).result

    @contextmanager
    def fitting(self, device: Device) -> Iterator[None]:
        with torch.no_grad(), full_precision(device):
            yield

    def tracks_gradient(self, x: Array) -> bool:
        return x.requires_grad and torch.is_grad_enabled()

    def detach(self, x: Array) -> Array:
        return x.detach()

    def with_gradient(self, x: Array, outputs: Sequence[Array], pullback: Pullback) -> list[Array]:
        return attach_gradient(x, outputs, pullback)


BACKEND = TorchBackend()
