"""The CuPy adapter."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import reduce
from operator import add
from typing import Any

import array_api_compat.cupy
import cupy
import numpy as np

from nmode_backends.base import Array, Backend, Device, DType, with_functions, written_row
from nmode_backends.kernels.cupy_sparse import CupySparseKernels

# The portable forms are batched matmuls of a conjugated copy, which is as large as the input.
_DOT = cupy.ReductionKernel("T x, T y", "T z", "x * y", "a + b", "z = a", "0", "nmode_dot")
_SQUARES = cupy.ReductionKernel("T x", "T z", "x * x", "a + b", "z = a", "0", "nmode_squares")


def _vecdot(x: Array, y: Array, axis: int = -1) -> Array:
    dtype = cupy.result_type(x, y)
    x = x.conj() if x.dtype.kind == "c" else x
    return _DOT(x.astype(dtype, copy=False), y.astype(dtype, copy=False), axis=axis)


def _astype(x: Array, dtype: DType, copy: bool = True) -> Array:
    with x.device:
        return x.astype(dtype, copy=copy)


_XP = with_functions(
    array_api_compat.cupy,
    # The portable form selects by a mask, which waits for the device.
    clip=lambda x, min=None, max=None: cupy.clip(x, min, max).astype(x.dtype, copy=False),
    # CuPy's batched matmul fails on a negative stride, even along an axis of size 1.
    flip=lambda x, axis=None: cupy.flip(x, axis).copy(),
    astype=_astype,
    vecdot=_vecdot,
)


class CupyBackend(Backend):
    """CuPy arrays."""

    def __init__(self) -> None:
        super().__init__("cupy", _XP, cupy.ndarray)
        self.sparse = CupySparseKernels(self)

    def adopt(self, x: Array) -> Array:
        if min((0, *x.strides)) == 0:
            return x
        with x.device:  # else the copy is on the current card
            return x.copy()

    def to_numpy(self, x: Array) -> np.ndarray:
        values: np.ndarray = cupy.asnumpy(x)
        return values

    def to_device(self, x: Array, device: Device) -> Array:
        # A card may be given by its number, as it may when an array is created.
        return super().to_device(x, cupy.cuda.Device(device) if isinstance(device, int) else device)

    def synchronize(self) -> None:
        cupy.cuda.get_current_stream().synchronize()

    def default_float(self, device: Device) -> DType:
        return np.dtype(np.float64)

    def widest_float(self, device: Device) -> DType:
        return np.dtype(np.float64)

    def strides(self, x: Array) -> Sequence[int]:
        return tuple(x.strides)

    def contiguous(self, x: Array) -> Array:
        with x.device:  # else the result is on the current card
            return cupy.asarray(x, order="C")

    def sum_of_squares(self, x: Array) -> Array:
        parts = (x.real, x.imag) if x.dtype.kind == "c" else (x,)
        return reduce(add, [_SQUARES(part, axis=-1) for part in parts])

    def with_row(self, x: Array, index: int, row: Array, least: Array = None) -> Array:
        return written_row(cupy.maximum, x, index, row, least)

    def computing(self, device: Device) -> AbstractContextManager[Any]:
        # CuPy launches kernels on the current card, whichever one holds the data.
        context: AbstractContextManager[Any] = cupy.cuda.Device(device.id)
        return context


BACKEND = CupyBackend()
