"""The registry of array libraries, and one thin adapter for each."""

from nmode_backends.base import Array, Backend, Device, DType
from nmode_backends.registry import (
    adopt,
    asarray,
    available_backends,
    backend_of,
    common_backend,
    find_backend,
    get_backend,
    native_dtype,
    ready_backend,
    register_backend,
)

__all__ = [
    "Array",
    "Backend",
    "DType",
    "Device",
    "adopt",
    "asarray",
    "available_backends",
    "backend_of",
    "common_backend",
    "find_backend",
    "get_backend",
    "native_dtype",
    "ready_backend",
    "register_backend",
]
