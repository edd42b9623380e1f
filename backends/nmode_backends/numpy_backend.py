"""The NumPy adapter."""

from collections.abc import Sequence

import array_api_compat.numpy
import numpy as np

from nmode_backends.base import Array, Backend, Device, DType
from nmode_backends.numpy_sparse import NumpySparseKernels


class NumpyBackend(Backend):
    """NumPy arrays, memory maps and scalars."""

    def __init__(self) -> None:
        super().__init__("numpy", array_api_compat.numpy, np.ndarray)
        self.sparse = NumpySparseKernels(self)

    def adopt(self, x: Array) -> Array:
        if type(x) is not np.ndarray:
            if np.ma.is_masked(x):
                raise TypeError(
                    "got a masked array, whose hidden entries would be used as data; only cp_als "
                    "and hooi take missing entries, so pass x.filled(value) here"
                )
            x = np.asarray(x)
        return x if x.dtype.isnative else x.astype(x.dtype.newbyteorder("="))

    def to_numpy(self, x: Array) -> np.ndarray:
        return np.asarray(x)

    def on_host(self, x: Array) -> bool:
        return True

    def default_float(self, device: Device) -> DType:
        return np.dtype(np.float64)

    def widest_float(self, device: Device) -> DType:
        return np.dtype(np.float64)

    def strides(self, x: Array) -> Sequence[int]:
        return tuple(x.strides)

    def contiguous(self, x: Array) -> Array:
        return np.asarray(x, order="C")


BACKEND = NumpyBackend()
