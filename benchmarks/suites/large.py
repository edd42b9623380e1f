"""Fits of an 8 GB file by a process that may not allocate 1 GB, against the same in memory.

It needs Linux, 8 GB of disk, and as much free memory to cache the file.
"""

import resource
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np

import nmode
from benchmarks.harness import Bench, Row, Timing
from benchmarks.stored import RANK, stored_tensor

BACKENDS = ("numpy",)

CAP = 10**9
FITS = (nmode.cp_als, nmode.hosvd, nmode.hooi)


def run(bench: Bench) -> Iterator[Row]:
    cases = {
        fit: case for fit in FITS if bench.wants(case := f"8 GB under a 1 GB cap: {fit.__name__}")
    }
    if not cases:
        return
    with stored_tensor(1000) as path:
        with ProcessPoolExecutor(1, get_context("spawn"), initializer=_cap_memory) as child:
            capped = {fit: child.submit(_measured, fit, path).result() for fit in cases}
        # An ordinary array over the cached file is fitted as any array in memory is.
        x = np.asarray(np.load(path, mmap_mode="r"))
        for fit, case in cases.items():
            seconds, model = bench.once(lambda fit=fit: fit(x, RANK))
            ours, peak = capped[fit]
            peers = {"in memory": Timing(seconds, model.info.error)}
            yield Row(case, ours, peers, target=1 / 1.3, note=f"{peak / 1e6:.0f} MB of its own")


def _cap_memory() -> None:
    """Limit all private writable memory. A file that is only read is not part of it."""
    resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))
    try:
        np.empty(CAP, dtype=np.uint8)
    except MemoryError:
        return
    raise RuntimeError("this system does not enforce RLIMIT_DATA")


def _measured(fit: Callable[..., Any], path: Path) -> tuple[Timing, int]:
    """The fit, and the most memory of its own that the process was seen to hold."""
    peak, start = 0, time.perf_counter()
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(fit, np.load(path, mmap_mode="r"), RANK)
        while wait([running], timeout=0.02).not_done:
            status = Path("/proc/self/status").read_text()
            peak = max(peak, 1024 * int(status.partition("RssAnon:")[2].split()[0]))
    return Timing(time.perf_counter() - start, running.result().info.error), peak
