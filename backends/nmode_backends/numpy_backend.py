"""The NumPy adapter."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import array_api_compat.numpy
import numpy as np

from nmode_backends.base import Array, Backend, Device, DType, with_functions, written_row
from nmode_backends.kernels.numpy_sparse import NumpySparseKernels


def _matmul(a: Array, b: Array) -> Array:
    # `dot` starts in half the time, but clears its result first and copies arrays with gaps.
    return a.dot(b) if a.ndim < 3 and b.ndim < 3 and a.size * b.size < 2**24 else a @ b


def _moveaxis(x: Array, source: Any, destination: Any) -> Array:
    if type(source) is not int:
        return np.moveaxis(x, source, destination)
    axes = list(range(x.ndim))
    axes.insert(axes[destination], axes.pop(source))
    return x.transpose(axes)


def _stack(arrays: Sequence[Array], axis: int = 0) -> Array:
    return np.stack(arrays, axis) if axis else np.array(arrays)


def _reduction(ufunc: Any) -> Callable[..., Array]:
    reduce = ufunc.reduce
    return lambda x, axis=None, dtype=None, keepdims=False: reduce(x, axis, dtype, None, keepdims)


# On small arrays, NumPy's functions spend most of their time on the way to these.
_CREATORS = ["arange", "empty", "eye", "full_like", "ones", "ones_like", "zeros", "zeros_like"]
_TYPES = ["bool", "int64", "float32", "float64", "complex64", "complex128"]
_XP = with_functions(
    array_api_compat.numpy,
    **{name: np.dtype(name) for name in _TYPES},
    **{name: getattr(np, name) for name in _CREATORS},
    all=_reduction(np.logical_and),
    any=_reduction(np.logical_or),
    argmax=lambda x, axis=None, keepdims=False: x.argmax(axis, keepdims=keepdims),
    astype=lambda x, dtype, copy=True: x.astype(dtype, copy=copy),
    clip=lambda x, min=None, max=None: x.clip(min, max).astype(x.dtype, copy=False),
    cumulative_sum=np.cumulative_sum,
    finfo=cache(np.finfo),
    isdtype=cache(np.isdtype),
    matmul=_matmul,
    max=_reduction(np.maximum),
    min=_reduction(np.minimum),
    moveaxis=_moveaxis,
    nonzero=lambda x: x.nonzero(),
    permute_dims=lambda x, axes: x.transpose(axes),
    prod=_reduction(np.multiply),
    reshape=lambda x, shape: x.reshape(shape),
    stack=_stack,
    sum=_reduction(np.add),
    take=lambda x, indices, axis=None: x.take(indices, axis),
    unstack=lambda x, axis=0: tuple(_moveaxis(x, axis, 0) if axis else x),
)


class NumpyBackend(Backend):
    """NumPy arrays, memory maps and scalars."""

    def __init__(self) -> None:
        super().__init__("numpy", _XP, np.ndarray)
        self.sparse = NumpySparseKernels(self)

    def adopt(self, x: Array) -> Array:
        if type(x) is not np.ndarray:
            if np.ma.is_masked(x):
                raise TypeError(
                    "got a masked array, whose hidden entries would be used as data; this call "
                    "takes no missing entries, so fill them first, with numpy.ma.filled"
                )
            x = np.asarray(x)
        return x if x.dtype.isnative else x.astype(x.dtype.newbyteorder("="))

    def to_numpy(self, x: Array) -> np.ndarray:
        return np.asarray(x)

    def to_device(self, x: Array, device: Device) -> Array:
        if str(device) != "cpu":
            raise ValueError(
                f"NumPy has no device {device!r}; name a backend too, such as 'torch' or 'cupy'"
            )
        return x

    def on_host(self, x: Array) -> bool:
        return True

    def are_ready(self, values: Sequence[Any]) -> bool:
        dtype = values[0].dtype
        for x in values:
            if type(x) is not np.ndarray or x.dtype is not dtype:
                return False
        return dtype in self.working_types

    def widest_float(self, device: Device) -> DType:
        return _XP.float64

    default_float = widest_float

    def item_size(self, x: Array) -> int:
        return int(x.itemsize)

    def read_only(self, x: Array) -> Array:
        view = x.view()
        view.flags.writeable = False
        return view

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

    def with_row(self, x: Array, index: int, row: Array, least: Array = None) -> Array:
        return written_row(np.maximum, x, index, row, least)

    def solve(self, matrices: Array, right_sides: Array) -> Array:
        return self._nan_if_singular(np.linalg.solve, matrices, right_sides)  # skips a slow wrapper


BACKEND = NumpyBackend()
