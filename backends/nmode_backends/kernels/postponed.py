"""Decides when Numba's loops are worth waiting for, where the result is the same without them.

No one knows how long a process will go on counting. So it does without the loops until that has
cost as much as getting them, and never takes more than twice the time of the better choice.
"""

import sys
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from nmode_backends.kernels.jit import has_numba

# Importing Numba, and loading code that it has kept on disk.
_LOAD_SECONDS = 0.5
_exact = ContextVar("exact", default=False)


@contextmanager
def exact_counts() -> Iterator[None]:
    """Promise that sums are of integers, so that a change of kernel cannot change a result."""
    token = _exact.set(True)
    try:
        yield
    finally:
        _exact.reset(token)


class Loops:
    """Some compiled loops. Outside `exact_counts` they are due at once, as rounding must not vary.

    Attributes:
        spent: The seconds that this process has spent in their portable forms.
    """

    def __init__(self, compile_seconds: float) -> None:
        self.spent, self._compile_seconds = 0.0, compile_seconds
        self._on_disk: dict[Hashable, bool] = {}

    @contextmanager
    def done_without(self) -> Iterator[None]:
        """Time a portable form."""
        start = time.thread_time()
        yield
        self.spent += time.thread_time() - start

    def may_load(self, expected: float = 0.0) -> bool:
        """Whether Numba is there and worth importing, if `expected` more seconds lie ahead."""
        repaid = "numba" in sys.modules or self.spent + expected >= _LOAD_SECONDS
        return (repaid or not _exact.get()) and has_numba()

    def are_due(
        self, trial: Callable[[], Any], types: Hashable = None, expected: float = 0.0
    ) -> bool:
        """Whether to call the loops, which `trial` does with next to no data of these `types`."""
        if not self.may_load(expected):
            return False
        if not _exact.get() or self.spent + expected >= self._compile_seconds:
            return True
        if types not in self._on_disk:
            self._on_disk[types] = _runs_without_compiling(trial)
        return self._on_disk[types]


class _WouldCompileError(Exception):
    pass


def _runs_without_compiling(trial: Callable[[], Any]) -> bool:
    """Numba announces a compilation only after it has found no code on disk."""
    from numba.core import event

    thread = threading.get_ident()

    class Veto(event.Listener):  # type: ignore[misc]
        def on_start(self, started: Any) -> None:
            if threading.get_ident() == thread:
                raise _WouldCompileError

        def on_end(self, ended: Any) -> None:
            pass

    try:
        with event.install_listener("numba:compile", Veto()):
            trial()
    except _WouldCompileError:
        return False
    return True
