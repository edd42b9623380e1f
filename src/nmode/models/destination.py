"""Sorts the arguments of `to`, which come in any order, as they do for PyTorch's tensors."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from nmode_backends import Backend, Device, DType, find_backend

_TYPE = re.compile(r"bool|(u?int|b?float|complex)\d+")
_DEVICE = re.compile(r"cpu|cuda|mps|xpu|meta|\w+:\d+")


def type_name(dtype: DType) -> str:
    """The name of any library's type, such as "float32"."""
    return np.dtype(dtype).name if isinstance(dtype, type) else str(dtype).rpartition(".")[2]


def destination(
    targets: Sequence[Any], backend: Any, device: Device, dtype: DType
) -> tuple[Any, Device, DType]:
    """The backend, the device and the type that `targets` and the keywords name, or None."""
    found = {"backend": backend, "device": device, "dtype": dtype}
    for target in targets:
        for kind, value in _meaning(target).items():
            if found[kind] is not None:
                raise TypeError(f"to() got {kind} twice: {found[kind]!r} and {value!r}")
            found[kind] = value
    return found["backend"], found["device"], found["dtype"]


def _meaning(target: Any) -> dict[str, Any]:
    if target is None:
        return {}
    if isinstance(target, str):
        is_type, is_device = _TYPE.fullmatch(target), _DEVICE.fullmatch(target)
        return {"dtype" if is_type else "device" if is_device else "backend": target}
    if not isinstance(target, type) and (backend := find_backend(target)):
        return {"backend": backend, "device": target.device, "dtype": target.dtype}
    if _TYPE.fullmatch(type_name(target)):
        return {"dtype": target}
    return {"backend" if isinstance(target, Backend) else "device": target}
