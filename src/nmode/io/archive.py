"""Saves a model as one .npz file, and loads it. docs/files.md specifies the format."""

import json
import math
import os
import zipfile
from functools import partial
from typing import IO, Any, BinaryIO

import numpy as np
import numpy.lib.format as npy

from nmode.io.atomic import PathLike, checked_path, replacing
from nmode.io.serialization import decode, encode
from nmode.models.base import Model
from nmode.models.coupled import CoupledModels
from nmode.models.foreign import own_model
from nmode_backends import Device, backend_of

# Files of every earlier format must go on loading: tests/io/format1 holds some.
FORMAT = 2
_HEADER = "nmode"


def save(path: PathLike, model: Model | CoupledModels) -> None:
    """Save a model or a `SparseTensor`, with its info and labels, to exactly `path`.

    The file is a .npz archive with no pickle in it, and replaces any old one atomically.

    Example:
        >>> import pathlib, tempfile, nmode
        >>> model = nmode.CPTensor([2.0], [[[1.0], [0.0]], [[3.0]]], mode_names=["day", "site"])
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     nmode.save(pathlib.Path(folder, "model.npz"), model)
        ...     nmode.load(pathlib.Path(folder, "model.npz")).mode_names
        ('day', 'site')
    """
    path, model = checked_path(path), own_model(model)
    if not isinstance(model, Model | CoupledModels):
        raise TypeError(
            f"model must be an nmode model or a SparseTensor, got {type(model).__name__}; "
            "save an array with numpy.save or nmode.write_tensor"
        )
    arrays: dict[str, Any] = {}
    header = json.dumps({"format": FORMAT, "model": encode(model, "model", arrays)})
    arrays = {name: backend_of(array).to_numpy(array) for name, array in arrays.items()}
    arrays[_HEADER] = np.array(header.encode())
    with replacing(path) as file:
        np.savez(file, **arrays)


def load(path: PathLike, backend: str = "numpy", *, device: Device = None) -> Any:
    """Load what `save` wrote, on any backend and device. Nothing in the file is run as code.

    Example:
        >>> import pathlib, tempfile, nmode
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "x.npz")
        ...     nmode.save(path, nmode.SparseTensor([[0], [1]], [5.0], (1, 2)))
        ...     nmode.load(path).to_dense()
        array([[0., 5.]])
    """
    path = checked_path(path)
    with path.open("rb") as file:
        try:
            version, model = _contents(file)
        except (ImportError, MemoryError):  # labels of pandas' types need pandas
            raise
        except _CompressedError:
            raise ValueError(
                f"{path} has been compressed, which nmode.save never does and which lets a small "
                "file fill the memory; if you trust it, write it again with numpy.savez"
            ) from None
        except Exception as error:  # zipfile, NumPy, json and the models each have their own
            raise ValueError(f"{path} is truncated or damaged ({error!r:.200})") from error
    if version is None:
        raise ValueError(
            f"{path} is not a model that nmode.save wrote; read tensors in text with "
            "nmode.read_tensor, and arrays with numpy.load"
        )
    if version > FORMAT:
        raise ValueError(
            f"{path} has format {version}, from a newer nmode; this one reads up to format "
            f"{FORMAT}, so upgrade nmode"
        )
    return (
        model if backend == "numpy" and device is None else model.to(backend=backend, device=device)
    )


class _CompressedError(Exception):
    """A member is not stored as it is."""


def _array(archive: zipfile.ZipFile, file_size: int, name: str) -> np.ndarray:
    if archive.getinfo(f"{name}.npy").compress_type != zipfile.ZIP_STORED:
        raise _CompressedError
    with archive.open(f"{name}.npy") as member:
        try:
            values: np.ndarray = npy.read_array(member, allow_pickle=False)
        except MemoryError:
            if _claimed_size(member) > file_size:
                raise ValueError(f"{name} has a shape that is larger than the file") from None
            raise
        if member.read(1):  # the checksum is verified only at a member's end
            raise ValueError(f"{name} is longer than its shape")
    return values


def _claimed_size(member: IO[bytes]) -> int:
    member.seek(0)
    is_first = npy.read_magic(member) == (1, 0)
    shape, _, dtype = (npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0)(member)
    return int(math.prod(shape) * dtype.itemsize)


def _contents(file: BinaryIO) -> tuple[int | None, Any]:
    """The format of a file, if it is ours, and its model, if we know that format."""
    is_zip = b"PK".startswith(file.read(2))
    if not is_zip or f"{_HEADER}.npy" not in (archive := zipfile.ZipFile(file)).namelist():
        return None, None
    array = partial(_array, archive, os.fstat(file.fileno()).st_size)
    header = json.loads(array(_HEADER).item())
    if header["format"] > FORMAT:
        return header["format"], None
    model = decode(header["model"], array)
    if not isinstance(model, Model | CoupledModels):
        raise ValueError("it holds no model")
    return header["format"], model
