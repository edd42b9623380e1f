"""A progress bar that costs nothing until it is due."""

import sys
import time
from typing import Any, Self

_DELAY_SECONDS = 2.0


class Progress:
    """Counts the steps of a fit.

    Args:
        name: The bar's title.
        total: The most steps there can be.
        show: True or False, or None to appear after two seconds in a terminal or notebook.
    """

    def __init__(self, name: str, total: int | None, show: bool | None) -> None:
        if show not in (None, True, False):
            raise TypeError(f"progress must be True, False or None, got {show!r}")
        watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        self._wanted = watched if show is None else show
        self._due = time.monotonic() + (0.0 if show else _DELAY_SECONDS)
        self._name, self._total, self._steps = name, total, 0
        self._bar: Any = None

    def update(self, steps: int = 0, note: str = "") -> None:
        """Add finished steps, and show `note` beside them."""
        self._steps += steps
        if self._bar is None:
            if not self._wanted or time.monotonic() < self._due:
                return
            from tqdm import tqdm

            self._bar = tqdm(desc=self._name, total=self._total, initial=self._steps, miniters=0)
        self._bar.set_postfix_str(note, refresh=False)
        self._bar.update(self._steps - self._bar.n)

    def __enter__(self) -> Self:
        self.update()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.close()
