"""Numba as an option: whether its loops can run, and how they are compiled."""

from collections.abc import Callable
from functools import cache
from typing import Any


@cache
def has_numba() -> bool:
    """Whether Numba is installed, supports this NumPy, and is not switched off."""
    try:
        import numba
    except ImportError:
        return False
    return not numba.config.DISABLE_JIT


def compiled(function: Callable[..., Any]) -> Any:
    """`function` as a loop that releases the GIL, and whose code is kept on disk."""
    import numba

    try:
        return numba.njit(nogil=True, cache=True)(function)
    except RuntimeError:  # Numba may write nowhere, as in a read-only container
        return numba.njit(nogil=True)(function)
