"""The NumPy adapter."""

from collections.abc import Sequence

import array_api_compat.numpy
import numpy as np

from nmode_backends.base import Array, Backend, Device, DType
from nmode_backends.namespace import with_functions
from nmode_backends.numpy_sparse import NumpySparseKernels

# On small arrays, NumPy's functions spend most of their time finding these methods.
_XP = with_functions(
    array_api_compat.numpy,
    reshape=lambda x, shape, **options: x.reshape(shape, **options),
    permute_dims=lambda x, axes: x.transpose(axes),
    take=lambda x, indices, axis=None: x.take(indices, axis),
    matmul=np.matmul,
)
_FLOAT64 = np.dtype(np.float64)


class NumpyBackend(Backend):
    """NumPy arrays, memory maps and scalars."""

    def __init__(self) -> None:
        super().__init__("numpy", _XP, np.ndarray)
        self.working_types = frozenset(map(np.dtype, self.working_types))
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
        return _FLOAT64

    def widest_float(self, device: Device) -> DType:
        return _FLOAT64

    def strides(self, x: Array) -> Sequence[int]:
        return tuple(x.strides)

    def contiguous(self, x: Array) -> Array:
        return np.asarray(x, order="C")

    def sum_of_squares(self, x: Array) -> Array:
        return np.vecdot(x, x).real


BACKEND = NumpyBackend()
