"""How time and memory grow when the first mode, and so the job, is ten times as large.

The larger data no longer fits the cache. The bare operations show what that alone costs.
"""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import nmode
from benchmarks import problems
from benchmarks.harness import Bench, Row, Timing, peak_bytes

BACKENDS = ("numpy",)

SIZE, RANK = 200, 8
TEN_SWEEPS = {"tol": 0, "max_iter": 10}
Work = Callable[[], Any]


def _dense(size: int) -> dict[str, Work]:
    x = problems.planted((size, 100, 90), RANK)
    holed = np.where(np.random.default_rng(0).random(x.shape) < 0.3, np.nan, x)
    cp, tucker = nmode.cp_als(x, RANK), nmode.hosvd(x, RANK)
    return {
        "a bare copy": x.copy,
        "a bare matmul": partial(np.matmul, cp.factors[0].T, x.reshape(size, -1)),
        "unfold": partial(nmode.unfold, x, 1),
        "mode_product": partial(nmode.mode_product, x, cp.factors[1].T, 1),
        "mttkrp": partial(nmode.mttkrp, x, cp.factors, 1),
        "khatri_rao": partial(nmode.khatri_rao, cp.factors[:2]),
        "cp.to_dense": cp.to_dense,
        "tucker.to_dense": tucker.to_dense,
        "cp.transform": partial(cp.transform, x),
        "tucker.transform": partial(tucker.transform, x),
        "cp_als": partial(nmode.cp_als, x, RANK),
        "cp_als, textbook": partial(nmode.cp_als, x, RANK, accelerate=False, **TEN_SWEEPS),
        "cp_als, non-negative": partial(nmode.cp_als, x, RANK, nonnegative=True, **TEN_SWEEPS),
        "cp_als with holes": partial(nmode.cp_als, holed, RANK, **TEN_SWEEPS),
        "cp_als of a batch": partial(
            nmode.cp_als, x[:, :24].reshape(size, 12, 12, 15), 3, batch_dims=1, **TEN_SWEEPS
        ),
        "hosvd": partial(nmode.hosvd, x, RANK),
        "hosvd to an error": partial(nmode.hosvd, x, max_error=0.15),
        "hooi": partial(nmode.hooi, x, RANK),
        "hooi with holes": partial(nmode.hooi, holed, RANK, tol=0, max_iter=3),
        "multilinear_rank": partial(nmode.multilinear_rank, cp.to_dense()),
        "core_consistency": partial(nmode.core_consistency, x, cp),
        "slice_diagnostics": partial(nmode.slice_diagnostics, x, cp),
    }


def _sparse(size: int) -> dict[str, Work]:
    import pandas as pd

    rng, shape = np.random.default_rng(0), (20 * size, 3000, 500)
    coords = np.stack([rng.integers(0, n, 500 * size) for n in shape])
    x = nmode.SparseTensor(coords, values := rng.random(coords.shape[1]), shape)
    table = pd.DataFrame({"i": coords[0], "j": coords[1], "k": coords[2], "value": values})
    folder = tempfile.TemporaryDirectory()
    nmode.write_tensor(Path(folder.name, "x.tns"), x)
    return {
        "a bare sort": values.argsort,
        "SparseTensor": partial(nmode.SparseTensor, coords, values, shape),
        "sparse cp_als": partial(nmode.cp_als, x, RANK, **TEN_SWEEPS),
        "sparse hooi": partial(nmode.hooi, x, RANK, tol=0, max_iter=3),
        "from_table": partial(nmode.from_table, table, ["i", "j", "k"], "value", repeated="sum"),
        "read_tensor": lambda: nmode.read_tensor(Path(folder.name, "x.tns")),
        "write_tensor": lambda: nmode.write_tensor(Path(folder.name, "y.tns"), x),
    }


def _binary(size: int) -> dict[str, Work]:
    rng = np.random.default_rng(0)
    rows, columns = rng.random((2, 5, 200)) < 0.3
    clusters = rng.integers(0, 5, size)
    x = (rows[clusters, :, None] & columns[clusters, None, :]) ^ (
        rng.random((size, 200, 200)) < 0.1
    )
    return {
        "saboteur": partial(nmode.saboteur, x, 5, mode=0),
        "boolean_cp": partial(nmode.boolean_cp, x[:, :50, :50], 5),
        "hypercube_segmentation": partial(nmode.hypercube_segmentation, x.reshape(-1, 4000), 5),
    }


def run(bench: Bench) -> Iterator[Row]:
    if not bench.wants("ten times the size"):
        return
    for works in (_dense, _sparse, _binary):
        small, large = works(SIZE), works(10 * SIZE)
        for name in small:
            before, after = bench.times({"small": small[name], "large": large[name]}, 0.1).values()
            memory = peak_bytes(large[name]) / peak_bytes(small[name])
            note = f"{after / before:.1f}x the time, {memory:.1f}x the memory"
            yield Row(f"ten times the size: {name}", Timing(after), note=note)
