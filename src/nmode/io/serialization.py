"""Turns a model into JSON and named arrays, and back.

Text, numbers, Booleans and None stand for themselves. All else is an object with one key, which
names its type, so that no label of a user can be taken for anything but what it is.
"""

import base64
import dataclasses
import datetime as dt
import math
import pkgutil
import re
import sys
from collections.abc import Callable
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np

from nmode import constraints, models
from nmode.constraints.base import Unsaved
from nmode.losses import LOSSES, Loss, UnsavedLoss
from nmode.models.base import Model
from nmode.models.boolean import BooleanInfo
from nmode.models.coupled import CoupledModels
from nmode.models.info import FitInfo
from nmode.operands.coo.tensor import SparseTensor
from nmode_backends import Array, find_backend


def _model_classes() -> dict[str, type[Model]]:
    """Each class in `nmode.models` by its tag in a file, as "boolean_cp" is that of `BooleanCP`."""
    names = [module.name for module in pkgutil.iter_modules(models.__path__, "nmode.models.")]
    members = [member for name in names for member in vars(import_module(name)).values()]
    kinds = [kind for kind in members if isinstance(kind, type) and hasattr(kind, "_arrays")]
    return {
        re.sub("(?<=[a-z])(?=[A-Z])", "_", kind.__name__.removesuffix("Tensor")).lower(): kind
        for kind in sorted(kinds, key=lambda kind: -len(kind.__mro__))
    }


_LABELS = ("mode_names", "mode_labels")
_CONSTRAINTS: dict[str, Any] = {
    "non_negative": constraints.NonNegative,
    "unimodal": constraints.Unimodal,
    "monotone": constraints.Monotone,
    "simplex": constraints.Simplex,
    "orthogonal": constraints.Orthogonal,
    "known": constraints.Known,
    "sparse_penalty": constraints.Sparse,
    "smooth_penalty": constraints.Smooth,
    "own_constraint": Unsaved,
}
_LOSSES: dict[str, Any] = {**LOSSES, "own_loss": UnsavedLoss}
# The tag in a file -> the class, and the attributes that its constructor takes by name. Here and in
# the next table, a subclass comes before its base.
RECORDS: dict[str, tuple[type, tuple[str, ...]]] = {
    **{
        tag: (kind, (*kind._arrays, *kind._settings, "info", *_LABELS))
        for tag, kind in _model_classes().items()
    },
    "coupled": (CoupledModels, ("models", "modes", "gains", "noise", "info")),
    "sparse": (SparseTensor, ("coords", "values", "shape", "fill_value", *_LABELS)),
    **{
        name: (kind, tuple(field.name for field in dataclasses.fields(kind)))
        for name, kind in (_CONSTRAINTS | _LOSSES).items()
    },
    "fit_info": (FitInfo, tuple(field.name for field in dataclasses.fields(FitInfo))),
    "boolean_info": (BooleanInfo, tuple(field.name for field in dataclasses.fields(BooleanInfo))),
}


def _text(label: Any) -> tuple[str]:
    return (str(label),)


def _moment(moment: dt.datetime) -> tuple[str, str | None]:
    return moment.isoformat(), getattr(moment.tzinfo, "key", None)


# The tag of a label -> its class, by name so that pandas is not imported, and its parts.
_SCALARS: dict[str, tuple[str, str, Callable[[Any], tuple[Any, ...]]]] = {
    "float": ("builtins", "float", _text),
    "complex": ("builtins", "complex", attrgetter("real", "imag")),
    "bytes": ("builtins", "bytes", lambda x: (base64.b64encode(x).decode(),)),
    "timestamp": ("pandas", "Timestamp", _moment),
    "pandas_timedelta": ("pandas", "Timedelta", lambda x: (x.to_timedelta64(),)),
    "period": ("pandas", "Period", attrgetter("ordinal", "freqstr")),
    "interval": ("pandas", "Interval", attrgetter("left", "right", "closed")),
    "datetime": ("datetime", "datetime", _moment),
    "date": ("datetime", "date", _text),
    "time": ("datetime", "time", _text),
    "timedelta": ("datetime", "timedelta", attrgetter("days", "seconds", "microseconds")),
    "decimal": ("decimal", "Decimal", _text),
    "uuid": ("uuid", "UUID", _text),
    "path": ("pathlib", "PurePath", lambda x: (x.as_posix(),)),
}


def encode(value: Any, name: str, arrays: dict[str, Array]) -> Any:
    """Return `value` as JSON data, and put its arrays in `arrays` under names that begin `name`."""
    if isinstance(value, tuple | list) and not isinstance(value, CoupledModels):
        if name.endswith(".history") and value and np.ndim(value[0]):  # one member for all sweeps
            return {"rows": encode(np.stack(value), name, arrays)}
        return [encode(item, f"{name}.{n}", arrays) for n, item in enumerate(value)]
    if isinstance(value, constraints.Constraint) and type(value) not in _CONSTRAINTS.values():
        value = Unsaved(type(value).__name__, value.rescaling, value.keeps_order, value.degree)
    if isinstance(value, Loss) and type(value) not in _LOSSES.values():
        value = UnsavedLoss(type(value).__name__)
    for tag, (kind, fields) in RECORDS.items():
        if isinstance(value, kind):
            return {tag: {f: encode(getattr(value, f), f"{name}.{f}", arrays) for f in fields}}
    if find_backend(value) is None or isinstance(value, np.generic):
        return _encode_scalar(value, name)
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        return {"objects": [encode(item, f"{name}.{n}", arrays) for n, item in enumerate(value)]}
    arrays[name] = value
    return {"array": name}


def _encode_scalar(value: Any, name: str) -> Any:
    if isinstance(value, np.datetime64 | np.timedelta64):
        return {"numpy_time": [int(value.view(np.int64)), value.dtype.name]}
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, str | int | None) or (isinstance(value, float) and math.isfinite(value)):
        return value
    for tag, (module, kind, parts) in _SCALARS.items():
        if isinstance(value, getattr(sys.modules.get(module), kind, ())):
            return {tag: [_encode_scalar(part, name) for part in parts(value)]}
    raise TypeError(
        f"cannot save {name}, the {type(value).__name__} {value!r}; build the model with labels "
        "that are text, numbers, dates, times or tuples of them"
    )


def decode(data: Any, array: Callable[[str], Array]) -> Any:
    """Undo `encode`; `array` reads the array of a name."""
    if isinstance(data, list):
        return tuple(decode(item, array) for item in data)
    if not isinstance(data, dict):
        return data
    ((tag, content),) = data.items()
    if tag in RECORDS:
        return RECORDS[tag][0](**{field: decode(part, array) for field, part in content.items()})
    content = decode(content, array)
    match tag:
        case "array":
            return array(content)
        case "rows":
            return tuple(content)
        case "objects":
            return np.fromiter(content, dtype=object, count=len(content))
        case "numpy_time":
            return np.int64(content[0]).view(content[1])
    return _decode_scalar(tag, *content)


def _decode_scalar(tag: str, first: Any, *rest: Any) -> Any:
    kind = pkgutil.resolve_name(":".join(_SCALARS[tag][:2]))
    match tag:
        case "bytes":
            return base64.b64decode(first)
        case "path":
            return Path(first)
        case "period":
            return kind(ordinal=first, freq=rest[0])
        case "date" | "time" | "datetime" | "timestamp":
            moment = kind(first) if tag == "timestamp" else kind.fromisoformat(first)
            return moment.astimezone(ZoneInfo(*rest)) if any(rest) else moment
    return kind(first, *rest)
