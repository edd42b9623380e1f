"""Turns a model into JSON and named arrays, and back.

Text, numbers, Booleans and None stand for themselves. All else is an object with one key, which
names its type, so that no label of a user can be taken for anything but what it is.
"""

import base64
import dataclasses
import datetime as dt
import importlib
import math
import sys
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np

from nmode.models.boolean import BooleanClustering, BooleanCP, BooleanInfo
from nmode.models.cp import CPTensor
from nmode.models.info import FitInfo
from nmode.models.sparse import SparseTensor
from nmode.models.tucker import TuckerTensor
from nmode_backends import find_backend

_LABELS = ("mode_names", "mode_labels")
# The tag in a file -> the class, and the attributes that its constructor takes by name.
# Here and in the next table, a subclass comes before its base.
_RECORDS: dict[str, tuple[type, tuple[str, ...]]] = {
    "cp": (CPTensor, ("weights", "factors", "info", *_LABELS)),
    "tucker": (TuckerTensor, ("core", "factors", "info", *_LABELS)),
    "boolean_clustering": (BooleanClustering, ("factors", "mode", "info", *_LABELS)),
    "boolean_cp": (BooleanCP, ("factors", "info", *_LABELS)),
    "sparse": (SparseTensor, ("coords", "values", "shape", "fill_value", *_LABELS)),
    "fit_info": (FitInfo, tuple(field.name for field in dataclasses.fields(FitInfo))),
    "boolean_info": (BooleanInfo, tuple(field.name for field in dataclasses.fields(BooleanInfo))),
}


class _Scalar(NamedTuple):
    """A type of label: where its class is, its parts, and how to build it from them."""

    module: str
    name: str
    parts: Callable[[Any], tuple[Any, ...]]
    build: Callable[..., Any]


def _moment(moment: dt.datetime) -> tuple[str, str | None]:
    return moment.isoformat(), getattr(moment.tzinfo, "key", None)


def _in_zone(moment: Any, zone: str | None) -> Any:
    return moment.astimezone(ZoneInfo(zone)) if zone else moment


def _pandas() -> Any:
    return importlib.import_module("pandas")


_SCALARS = {
    "float": _Scalar("builtins", "float", lambda x: (repr(x),), float),
    "complex": _Scalar("builtins", "complex", lambda x: (x.real, x.imag), complex),
    "bytes": _Scalar(
        "builtins", "bytes", lambda x: (base64.b64encode(x).decode(),), base64.b64decode
    ),
    "timestamp": _Scalar(
        "pandas", "Timestamp", _moment, lambda text, zone: _in_zone(_pandas().Timestamp(text), zone)
    ),
    "pandas_timedelta": _Scalar(
        "pandas", "Timedelta", lambda x: (x.to_timedelta64(),), lambda x: _pandas().Timedelta(x)
    ),
    "period": _Scalar(
        "pandas",
        "Period",
        lambda x: (x.ordinal, x.freqstr),
        lambda ordinal, freq: _pandas().Period(ordinal=ordinal, freq=freq),
    ),
    "interval": _Scalar(
        "pandas",
        "Interval",
        lambda x: (x.left, x.right, x.closed),
        lambda *x: _pandas().Interval(*x),
    ),
    "datetime": _Scalar(
        "datetime",
        "datetime",
        _moment,
        lambda text, zone: _in_zone(dt.datetime.fromisoformat(text), zone),
    ),
    "date": _Scalar("datetime", "date", lambda x: (x.isoformat(),), dt.date.fromisoformat),
    "time": _Scalar("datetime", "time", lambda x: (x.isoformat(),), dt.time.fromisoformat),
    "timedelta": _Scalar(
        "datetime", "timedelta", lambda x: (x.days, x.seconds, x.microseconds), dt.timedelta
    ),
    "decimal": _Scalar("decimal", "Decimal", lambda x: (str(x),), Decimal),
    "uuid": _Scalar("uuid", "UUID", lambda x: (str(x),), UUID),
    "path": _Scalar("pathlib", "PurePath", lambda x: (x.as_posix(),), Path),
}


def encode(value: Any, name: str, arrays: dict[str, np.ndarray]) -> Any:
    """Return `value` as JSON data, and put its arrays in `arrays` under names that begin `name`."""
    if isinstance(value, tuple | list):
        return _encode_tuple(value, name, arrays)
    for tag, (kind, fields) in _RECORDS.items():
        if isinstance(value, kind):
            return {tag: {f: encode(getattr(value, f), f"{name}.{f}", arrays) for f in fields}}
    backend = find_backend(value)
    if backend is None or isinstance(value, np.generic):
        return _encode_scalar(value, name)
    array = backend.to_numpy(value)
    if array.dtype.hasobject:
        return {"objects": [encode(item, f"{name}.{n}", arrays) for n, item in enumerate(array)]}
    arrays[name] = array
    return {"array": name}


def _encode_scalar(value: Any, name: str) -> Any:
    if isinstance(value, np.datetime64 | np.timedelta64):
        return {"numpy_time": [int(value.view(np.int64)), value.dtype.name]}
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, str | int | None) or (isinstance(value, float) and math.isfinite(value)):
        return value
    for tag, scalar in _SCALARS.items():
        if isinstance(value, getattr(sys.modules.get(scalar.module), scalar.name, ())):
            return {tag: [_encode_scalar(part, name) for part in scalar.parts(value)]}
    raise TypeError(
        f"cannot save {name}, the {type(value).__name__} {value!r}; build the model with labels "
        "that are text, numbers, dates, times or tuples of them"
    )


def _encode_tuple(items: Any, name: str, arrays: dict[str, np.ndarray]) -> Any:
    if name.endswith(".history") and items and np.ndim(items[0]):  # not a member for each sweep
        return {"rows": encode(np.stack(items), name, arrays)}
    return [encode(item, f"{name}.{n}", arrays) for n, item in enumerate(items)]


def decode(data: Any, array: Callable[[str], np.ndarray]) -> Any:
    """Undo `encode`; `array` reads the array of a name."""
    if isinstance(data, list):
        return tuple(decode(item, array) for item in data)
    if not isinstance(data, dict):
        return data
    ((tag, content),) = data.items()
    if tag in _RECORDS:
        return _RECORDS[tag][0](**{field: decode(part, array) for field, part in content.items()})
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
    return _SCALARS[tag].build(*content)
