"""Fits of 2 GB from a memory map and on a local Dask cluster, against the same in memory."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import nmode
from benchmarks.harness import Bench, Row, Timing
from benchmarks.stored import RANK, stored_tensor

BACKENDS = ("numpy",)

SIZE = 630
FITS: dict[str, Callable[[Any], Any]] = {
    "cp_als": partial(nmode.cp_als, rank=RANK),
    "hosvd": partial(nmode.hosvd, ranks=RANK),
    "hooi": partial(nmode.hooi, ranks=RANK),
    "4 textbook ALS sweeps": partial(
        nmode.cp_als, rank=RANK, init="random", accelerate=False, tol=0, max_iter=4
    ),
}
FACTORS = list(np.random.default_rng(1).standard_normal((3, SIZE, RANK)))
MEASURES: dict[str, Callable[[Any], Any]] = {
    "norm": nmode.norm,
    "mttkrp": partial(nmode.mttkrp, factors=FACTORS, mode=1),
}
MAPPED, CLUSTER, SCALING = "2 GB memory map", "2 GB on 2 workers", "2 GB on 2 workers against 1"


def run(bench: Bench) -> Iterator[Row]:
    yield from _reconstruction(bench)
    mapped = {
        name: work for name, work in (FITS | MEASURES).items() if bench.wants(f"{MAPPED}: {name}")
    }
    spread = {
        name: work
        for name, work in FITS.items()
        if bench.wants(f"{CLUSTER}: {name}") or bench.wants(f"{SCALING}: {name}")
    }
    if not mapped | spread:
        return
    with stored_tensor(SIZE) as path:
        in_memory = _timed(bench, mapped | spread, np.load(path))
        for name, ours in _timed(bench, mapped, np.load(path, mmap_mode="r")).items():
            yield Row(f"{MAPPED}: {name}", ours, {"in memory": in_memory[name]}, target=1 / 1.3)
        if not spread:
            return
        one, two = (_on_cluster(bench, spread, path, workers) for workers in (1, 2))
        for name, ours in two.items():
            yield Row(f"{CLUSTER}: {name}", ours, {"in memory": in_memory[name]}, target=1 / 1.5)
            yield Row(f"{SCALING}: {name}", ours, {"1 worker": one[name]}, target=1.6)


def _timed(bench: Bench, works: dict[str, Callable[[Any], Any]], x: Any) -> dict[str, Timing]:
    timings = {}
    for name, work in works.items():
        seconds, result = bench.time(partial(work, x))
        timings[name] = Timing(seconds, result.info.error if name in FITS else None)
    return timings


def _on_cluster(
    bench: Bench, works: dict[str, Callable[[Any], Any]], path: Path, workers: int
) -> dict[str, Timing]:
    import dask.array
    import distributed

    with (
        distributed.LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
        ) as cluster,
        distributed.Client(cluster),
    ):
        chunks = dask.array.core.normalize_chunks((158, 315, 315), (SIZE,) * 3)
        x = dask.array.map_blocks(_load, path, chunks=chunks, meta=np.empty((0, 0, 0))).persist()
        distributed.wait(x)
        return _timed(bench, works, x)


def _load(path: Path, block_info: Any = None) -> np.ndarray:
    region = tuple(slice(*span) for span in block_info[None]["array-location"])
    return np.array(np.load(path, mmap_mode="r")[region])


def _reconstruction(bench: Bench) -> Iterator[Row]:
    import dask.array

    if bench.wants(case := "to_dask: sum of a CP model of 160^3"):
        factors = [factor[:160] for factor in FACTORS]
        lazy = [dask.array.from_array(factor, (80, RANK)) for factor in factors]
        ours = nmode.CPTensor(None, factors).to_dask(80)
        peer = dask.array.einsum("ir,jr,kr->ijk", *lazy, optimize=True)
        seconds = [bench.time(tensor.sum().compute)[0] for tensor in (ours, peer)]
        yield Row(case, Timing(seconds[0]), {"dask.array.einsum": Timing(seconds[1])})
