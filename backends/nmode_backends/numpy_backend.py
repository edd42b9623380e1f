"""The NumPy adapter."""

from collections.abc import Sequence
from typing import Any

import array_api_compat.numpy
import numpy as np

from nmode_backends.base import Array, Backend, Device, DType
from nmode_backends.namespace import with_functions
from nmode_backends.numpy_sparse import NumpySparseKernels


def _moveaxis(x: Array, source: Any, destination: Any) -> Array:
    if type(source) is not int:
        return np.moveaxis(x, source, destination)
    axes = list(range(x.ndim))
    axes.insert(axes[destination], axes.pop(source))
    return x.transpose(axes)


def _stack(arrays: Sequence[Array], axis: int = 0) -> Array:
    return np.stack(arrays, axis) if axis else np.array(arrays)


# On small arrays, NumPy's functions spend most of their time on the way to these.
_XP = with_functions(
    array_api_compat.numpy,
    astype=lambda x, dtype, copy=True, device=None: x.astype(dtype, copy=copy),
    matmul=np.matmul,
    moveaxis=_moveaxis,
    permute_dims=lambda x, axes: x.transpose(axes),
    prod=lambda x, axis=None, **options: np.multiply.reduce(x, axis, **options),
    reshape=lambda x, shape, **options: x.reshape(shape, **options),
    stack=_stack,
    sum=lambda x, axis=None, **options: np.add.reduce(x, axis, **options),
    take=lambda x, indices, axis=None: x.take(indices, axis),
    unstack=lambda x, axis=0: tuple(_moveaxis(x, axis, 0)),
)
_FLOAT64 = np.dtype(np.float64)


class NumpyBackend(Backend):
    """NumPy arrays, memory maps and scalars."""

    def __init__(self) -> None:
        super().__init__("numpy", _XP, np.ndarray)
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

    def are_ready(self, values: Sequence[Any]) -> bool:
        dtype = values[0].dtype
        for x in values:
            if type(x) is not np.ndarray or x.dtype is not dtype:
                return False
        return dtype in self.working_types

    def default_float(self, device: Device) -> DType:
        return _FLOAT64

    def widest_float(self, device: Device) -> DType:
        return _FLOAT64

    def strides(self, x: Array) -> Sequence[int]:
        return tuple(x.strides)

    def contiguous(self, x: Array) -> Array:
        return np.asarray(x, order="C")

    def dot(self, x: Array, y: Array) -> Array:
        return np.vdot(x, y)

    def norm(self, x: Array) -> Array:
        flat = x.ravel("K")
        return np.sqrt(np.vdot(flat, flat).real)

    def sum_of_squares(self, x: Array) -> Array:
        return np.vecdot(x, x).real

    def solve(self, matrices: Array, right_sides: Array) -> Array:
        return self._nan_if_singular(np.linalg.solve, matrices, right_sides)  # skips a slow wrapper


BACKEND = NumpyBackend()
