"""The CuPy adapter."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import array_api_compat.cupy
import cupy
import numpy as np

from nmode_backends.base import Array, Backend, Device, DType
from nmode_backends.cupy_sparse import CupySparseKernels


class CupyBackend(Backend):
    """CuPy arrays."""

    def __init__(self) -> None:
        super().__init__("cupy", array_api_compat.cupy, cupy.ndarray)
        self.sparse = CupySparseKernels(self)

    def to_numpy(self, x: Array) -> np.ndarray:
        values: np.ndarray = cupy.asnumpy(x)
        return values

    def synchronize(self) -> None:
        cupy.cuda.get_current_stream().synchronize()

    def default_float(self, device: Device) -> DType:
        return np.dtype(np.float64)

    def widest_float(self, device: Device) -> DType:
        return np.dtype(np.float64)

    def strides(self, x: Array) -> Sequence[int]:
        return tuple(x.strides)

    def contiguous(self, x: Array) -> Array:
        return cupy.asarray(x, order="C")

    def computing(self, device: Device) -> AbstractContextManager[Any]:
        # CuPy launches kernels on the current card, whichever one holds the data.
        context: AbstractContextManager[Any] = cupy.cuda.Device(device.id)
        return context


BACKEND = CupyBackend()
