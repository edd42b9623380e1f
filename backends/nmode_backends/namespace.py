"""Lets an adapter replace the functions of a namespace that are slow or lose precision."""

from collections.abc import Callable
from types import ModuleType
from typing import Any


def with_functions(xp: ModuleType, **functions: Callable[..., Any]) -> ModuleType:
    """A copy of `xp` with other implementations of some functions of the standard."""
    copy = ModuleType(xp.__name__)
    vars(copy).update(vars(xp), **functions)
    return copy
