"""Fits of an 8 GB file by a process that may not allocate 1 GB, against the same in memory.

It needs Linux, 8 GB of disk, and as much free memory to cache the file.
"""

import resource
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np

import nmode
from benchmarks.harness import Bench, Row, Timing, peak_bytes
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
            yield Row(case, ours, peers, target=1 / 1.3, note=f"peak {peak / 1e6:.0f} MB in arrays")


def _cap_memory() -> None:
    """Limit all private writable memory. A file that is only read is not part of it."""
    resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))
    try:
        np.empty(CAP, dtype=np.uint8)
    except MemoryError:
        return
    raise RuntimeError("this system does not enforce RLIMIT_DATA")


def _measured(fit, path: Path) -> tuple[Timing, int]:
    x, models = np.load(path, mmap_mode="r"), []
    start = time.perf_counter()
    peak = peak_bytes(lambda: models.append(fit(x, RANK)))
    return Timing(time.perf_counter() - start, models[0].info.error), peak
