"""Replaces a file all at once, or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

PathLike: TypeAlias = str | os.PathLike[str]


def checked_path(path: Any) -> Path:
    """Return the argument `path` as a `Path`."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(
            f"path, the first argument, must be a str or a Path, got {type(path).__name__}"
        )
    return Path(path)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Open a new file that takes the place of `path` once it is whole and on disk.

    As with `open`, a link is followed, permissions are kept and a read-only file is refused.
    """
    target = path.resolve()
    if not (exists := target.is_file()):
        if target.exists():
            raise ValueError(f"path must name a file, got the folder or device {path}")
        if not target.parent.is_dir():
            raise FileNotFoundError(f"cannot write {path}: there is no folder {target.parent}")
    elif not os.access(target, os.W_OK):
        raise PermissionError(f"cannot write {path}: it is read-only")
    temporary = target.with_name(f".nmode-{secrets.token_hex(8)}.tmp")
    try:
        with temporary.open("xb") as file:
            if exists:
                shutil.copymode(target, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
