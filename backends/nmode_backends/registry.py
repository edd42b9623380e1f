"""Finds the backend of an array, importing a library only when it is in use."""

import importlib.util
import reprlib
import sys
from collections.abc import Sequence
from typing import Any

import array_api_compat
import numpy as np

from nmode_backends.base import Array, Backend, Device, DType
from nmode_backends.numpy_backend import BACKEND as NUMPY


# Import statements, unlike importlib, also work in a first call under torch.compile.
def _load_torch() -> Backend:
    from nmode_backends.torch_backend import BACKEND

    return BACKEND


def _load_cupy() -> Backend:
    from nmode_backends.cupy_backend import BACKEND

    return BACKEND


# Library -> the name of its array class, and what imports its adapter.
_BUILT_IN = {"torch": ("Tensor", _load_torch), "cupy": ("ndarray", _load_cupy)}

_by_name: dict[str, Backend] = {"numpy": NUMPY}
_by_type: dict[type, Backend] = {np.ndarray: NUMPY}


def register_backend(backend: Backend) -> None:
    """Use `backend` for arrays of `backend.array_type`, and let `asarray` know its name.

    Any Array API library works without this. Register one to give it a name or native methods.

    Example:
        >>> import array_api_strict as xp, nmode
        >>> nmode.register_backend(nmode.Backend("strict", xp, type(xp.ones(1))))
        >>> nmode.asarray([1.0, 2.0], "strict").shape
        (2,)
    """
    if not isinstance(backend, Backend):
        raise TypeError(f"backend must be an nmode.Backend, got {type(backend).__name__}")
    _by_name[backend.name] = backend
    for known in list(_by_type):
        if issubclass(known, backend.array_type):
            _by_type[known] = backend


def available_backends() -> list[str]:
    """Return the names of the installed and the registered backends, importing none.

    Example:
        >>> import nmode
        >>> "numpy" in nmode.available_backends()
        True
    """
    installed = [name for name in _BUILT_IN if importlib.util.find_spec(name)]
    return list(dict.fromkeys(["numpy", *installed, *_by_name]))


def get_backend(name: str) -> Backend:
    """Return the backend of that name."""
    if name not in _by_name:
        if name not in available_backends():
            problem = "is not installed" if name in _BUILT_IN else "is unknown"
            raise ValueError(f"backend {name!r} {problem}; use one of {available_backends()}")
        _by_name[name] = _BUILT_IN[name][1]()
    return _by_name[name]


def find_backend(x: object) -> Backend | None:
    """Return the backend of an array, and None for anything else."""
    backend = _by_type.get(type(x))
    if backend is None and (backend := _discover(x)):
        _by_type[type(x)] = backend
    return backend


def _discover(x: object) -> Backend | None:
    if isinstance(x, list | tuple):
        return None
    for name, (class_name, load) in _BUILT_IN.items():
        # Another thread may be halfway through importing the library.
        if name not in _by_name and isinstance(x, getattr(sys.modules.get(name), class_name, ())):
            _by_name[name] = load()
    for backend in reversed(list(_by_name.values())):
        if isinstance(x, backend.array_type):
            return backend
    if isinstance(x, np.generic):
        return NUMPY
    if not array_api_compat.is_array_api_obj(x):
        return None
    xp = array_api_compat.array_namespace(x)
    return Backend(type(x).__module__.partition(".")[0], xp, type(x))


def backend_of(x: object) -> Backend:
    """Return the backend of an array. Lists and scalars count as NumPy's."""
    return _by_type.get(type(x)) or find_backend(x) or NUMPY


def ready_backend(values: Sequence[Any]) -> Backend | None:
    """Return the backend if all are its plain arrays of one working type: the usual case."""
    backend = _by_type.get(type(values[0]))
    return backend if backend is not None and backend.are_ready(values) else None


def adopt(x: Any) -> tuple[Backend, Array]:
    """Return the backend of one array or of nested lists, and `x` as its plain array."""
    backend = _by_type.get(type(x)) or find_backend(x)
    return (NUMPY, _read(x)) if backend is None else (backend, backend.adopt(x))


def common_backend(arrays: Sequence[Any]) -> tuple[Backend, list[Array]]:
    """Return the one backend of `arrays`, and them as its plain arrays.

    Nested lists join the arrays beside them. Two libraries or devices are an error.
    """
    backend, device, plain = None, None, True
    for x in arrays:
        found = _by_type.get(type(x)) or find_backend(x)
        if found is None:
            plain = False
        elif backend is None:
            backend, device = found, getattr(x, "device", None)
        elif found is not backend and found.name != backend.name:
            raise TypeError(
                f"got both {backend.name} and {found.name} arrays; convert one with nmode.asarray"
            )
        elif getattr(x, "device", None) != device:
            raise ValueError(
                f"got arrays on both {device} and {x.device}; move one with nmode.asarray"
            )
    backend = backend or NUMPY
    if not plain:
        arrays = [x if find_backend(x) else backend.from_numpy(_read(x), device) for x in arrays]
    return backend, [backend.adopt(x) for x in arrays]


def _read(x: Any) -> Array:
    """The values of nested lists, a number, or anything else that NumPy can read."""
    if isinstance(x, list | tuple):
        _refuse_losses(x)
        try:
            return np.asarray(x)
        except ValueError as error:
            raise ValueError(
                f"the items of a list must have one shape to make a tensor, got {_shapes(x)}; "
                "pad them with NaN, which marks a hole"
            ) from error
    if hasattr(x, "to_dense") or hasattr(x, "toarray"):
        raise TypeError(f"got a {type(x).__name__} where a dense array is needed; make it dense")
    values = np.asanyarray(x)  # which keeps a mask, for `adopt` to see
    if values.dtype == object:
        raise TypeError(f"expected an array or nested lists of numbers, got {reprlib.repr(x)}")
    return NUMPY.adopt(values)


def _refuse_losses(items: Sequence[Any]) -> None:
    """NumPy would drop the masks and the labels of the arrays in a list."""
    for item in items:
        if isinstance(item, list | tuple):
            _refuse_losses(item)
        elif not getattr(item, "shape", ()):
            return  # a row of numbers
        elif hasattr(type(item), "reindex") or hasattr(type(item), "columns"):
            raise TypeError(
                f"got a list of labelled items ({type(item).__name__}), which only fits, measures "
                "and diagnostics match by label; if all are in one order, use numpy.stack"
            )
        else:
            adopt(item)


def _shapes(items: Sequence[Any]) -> str:
    """The first few distinct shapes of the items of a ragged list."""
    shapes = (tuple(getattr(item, "shape", np.array(item, object).shape)) for item in items)
    return " and ".join(map(str, list(dict.fromkeys(shapes))[:3]))


def asarray(
    x: Any, backend: str | Backend | None = None, *, device: Device = None, dtype: DType = None
) -> Array:
    """Return `x` as an array of `backend`, sharing its memory where that is possible.

    Args:
        x: An array of any library, or nested lists.
        backend: "numpy", "torch", "cupy" or a registered name. By default, that of `x`.
        device: The device, as the backend spells it. By default that of `x`, or the backend's.
        dtype: A type of the backend or of NumPy, or its name.

    Example:
        >>> import nmode
        >>> nmode.asarray([[1, 2]], "numpy", dtype="float32")
        array([[1., 2.]], dtype=float32)
    """
    source, x = adopt(x)
    if not isinstance(backend, str | Backend | None):
        raise TypeError(f"backend must be one of {available_backends()}, got {backend!r}")
    target = get_backend(backend) if isinstance(backend, str) else backend or source
    if target.name != source.name:
        x = target.from_numpy(source.to_numpy(x), device)
    elif device is not None:
        x = target.to_device(x, device)
    return x if dtype is None else target.xp.astype(x, native_dtype(target, dtype), copy=False)


def native_dtype(backend: Backend, dtype: Any) -> DType:
    """Return the backend's type for one of its own, one of NumPy's, or a name."""
    if isinstance(dtype, np.dtype | type):
        dtype = np.dtype(dtype).name
    native = getattr(backend.xp, dtype, None) if isinstance(dtype, str) else dtype
    if not isinstance(native, np.dtype | type | type(backend.xp.float32)):
        raise TypeError(f"dtype {dtype!r} is not a type of {backend.name}; try 'float32'")
    return native
