"""Finds the backend of an array, importing a library only when it is in use."""

import importlib
import importlib.util
import sys
from collections.abc import Sequence
from typing import Any

import array_api_compat
import numpy as np

from nmode_backends.base import Array, Backend, Device, DType
from nmode_backends.numpy_backend import BACKEND as NUMPY

# Library -> the name of its array class. Its adapter is nmode_backends.<library>_backend.
_BUILT_IN = {"numpy": "ndarray", "torch": "Tensor", "cupy": "ndarray"}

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
    return list(dict.fromkeys([*installed, *_by_name]))


def get_backend(name: str) -> Backend:
    """Return the backend of that name."""
    if name not in _by_name:
        if name not in available_backends():
            problem = "is not installed" if name in _BUILT_IN else "is unknown"
            raise ValueError(f"backend {name!r} {problem}; use one of {available_backends()}")
        _by_name[name] = importlib.import_module(f"nmode_backends.{name}_backend").BACKEND
    return _by_name[name]


def find_backend(x: object) -> Backend | None:
    """Return the backend of an array, and None for anything else."""
    backend = _by_type.get(type(x))
    if backend is None:
        backend = _discover(x)
        if backend is not None:
            _by_type[type(x)] = backend
    return backend


def _discover(x: object) -> Backend | None:
    for name, class_name in _BUILT_IN.items():
        library = sys.modules.get(name)
        if library is not None and isinstance(x, getattr(library, class_name)):
            get_backend(name)
    for backend in reversed(_by_name.values()):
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


def common_backend(arrays: Sequence[Any]) -> tuple[Backend, list[Array]]:
    """Return the one backend of `arrays`, and them as its plain arrays.

    Nested lists join the arrays beside them. Two libraries or devices are an error.
    """
    backend, device = None, None
    for x in arrays:
        found = find_backend(x)
        if found is None:
            continue
        if backend is None:
            backend, device = found, array_api_compat.device(x)
        elif found.name != backend.name:
            raise TypeError(
                f"got both {backend.name} and {found.name} arrays; convert one with nmode.asarray"
            )
        elif array_api_compat.device(x) != device:
            raise ValueError(
                f"got arrays on both {device} and {array_api_compat.device(x)}; "
                "move one with nmode.asarray"
            )
    backend = backend or NUMPY
    return backend, [
        backend.adopt(x) if find_backend(x) else backend.from_numpy(np.asarray(x), device)
        for x in arrays
    ]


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
    source, (x,) = common_backend([x])
    target = get_backend(backend) if isinstance(backend, str) else backend or source
    if target.name != source.name:
        x = target.from_numpy(source.to_numpy(x), device)
    elif device is not None:
        x = target.to_device(x, device)
    if dtype is None:
        return x
    if isinstance(dtype, np.dtype | type):
        dtype = np.dtype(dtype).name
    if isinstance(dtype, str):
        if not hasattr(target.xp, dtype):
            raise ValueError(f"dtype {dtype!r} is not a type of {target.name}; try 'float32'")
        dtype = getattr(target.xp, dtype)
    return target.xp.astype(x, dtype, copy=False)
