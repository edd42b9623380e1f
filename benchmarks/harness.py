"""What every suite uses: the backend under test, a clock, data sets and the row of results."""

import os
import statistics
import time
import tracemalloc
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import nmode
from nmode_backends import get_backend

BACKENDS = {
    "numpy": ("numpy", None),
    "torch": ("torch", None),
    "torch-cuda": ("torch", "cuda"),
    "cupy": ("cupy", None),
}


class Timing(NamedTuple):
    """A time, and the error that was reached in it."""

    seconds: float
    error: float | None = None


@dataclass
class Row:
    """One piece of work, timed for nmode and for each peer or baseline in the same run."""

    case: str
    ours: Timing
    peers: dict[str, Timing] = field(default_factory=dict)
    target: float = 1.0
    note: str = ""

    @property
    def ratio(self) -> float | None:
        """The fastest peer's time over ours."""
        if not self.peers:
            return None
        return min(peer.seconds for peer in self.peers.values()) / self.ours.seconds


class Bench:
    """The backend that a run measures, and which of the cases it wants."""

    def __init__(self, name: str, match: str = "") -> None:
        self.name, self.match = name, match
        self.library, self.device = BACKENDS[name]
        self.backend = get_backend(self.library)
        self.on_gpu = name in ("torch-cuda", "cupy")

    def wants(self, case: str) -> bool:
        """Whether `--match` selects this case. Ask before building its data."""
        return self.match in case

    def array(self, x: Any) -> Any:
        """Convert host data to the backend under test."""
        return nmode.asarray(x, self.library, device=self.device)

    def tensorly(self) -> Any:
        """TensorLy, switched to the backend under test."""
        import tensorly

        tensorly.set_backend("pytorch" if self.library == "torch" else self.library)
        return tensorly

    def once(self, work: Callable[[], Any]) -> tuple[float, Any]:
        """The time and the result of one call."""
        self.backend.synchronize()
        start = time.perf_counter()
        result = work()
        self.backend.synchronize()
        return time.perf_counter() - start, result

    def time(self, work: Callable[[], Any], budget: float = 0.3) -> tuple[float, Any]:
        """The median time of the calls that fit in `budget` seconds, and a result.

        The first call warms up, unless it takes so long that warming up cannot matter.
        """
        first, result = self.once(work)
        if first > 2 and not self.on_gpu:
            return first, result
        times: list[float] = []
        while not times or sum(times) < budget:
            times.append(self.once(work)[0])
        return statistics.median(times), result

    def times(self, works: dict[str, Callable[[], Any]], budget: float = 0.3) -> dict[str, float]:
        """The median time of each of `works`, with `budget` seconds for each.

        They take turns, in three rounds, so that none alone meets fresh memory or a noisy moment.
        """
        rounds = [{k: self.time(w, budget / 3)[0] for k, w in works.items()} for _ in range(3)]
        return {name: statistics.median(times[name] for times in rounds) for name in works}

    def data(self, relative_path: str) -> Path | None:
        """The path of a data set under NMODE_DATA. Without it, say so and return None."""
        if not os.environ.get("NMODE_DATA"):
            print(f"skipped {relative_path}: NMODE_DATA is not set")
            return None
        return Path(os.environ["NMODE_DATA"], relative_path)


def peak_bytes(work: Callable[[], Any]) -> int:
    """The most memory that NumPy and Python hold during a call, beyond what they held before."""
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def relative_error(x: Any, fitted: Any, observed: Any = True) -> float:
    """The error of a dense reconstruction, computed the same way for nmode and its peers."""
    x, fitted = nmode.asarray(x, "numpy"), nmode.asarray(fitted, "numpy")
    residual, data = np.where(observed, x - fitted, 0), np.where(observed, x, 0)
    squares = [np.sum(np.abs(part) ** 2, dtype=np.float64) for part in (residual, data)]
    return float(np.sqrt(squares[0] / squares[1]))
