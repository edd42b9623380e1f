"""What 0.9% of holes cost `cp_als` and `hooi`, beside their own fit of the complete data."""

import itertools
from collections.abc import Iterator
from functools import partial

import numpy as np

import nmode
from benchmarks import measurements, problems
from benchmarks.harness import Bench, Row, Timing, peak_bytes

BACKENDS = ("numpy",)

SHARE = 0.009
PROBLEMS = [
    ((110, 100, 90), 4, np.float64),
    ((280, 210, 170), 6, np.float64),
    ((1500, 120, 60), 8, np.float32),
    ((45, 40, 50, 35), 5, np.float32),
]


def run(bench: Bench) -> Iterator[Row]:
    fits, kinds = (nmode.cp_als, nmode.hooi), ("random", "fibers 1", "block")
    for (shape, rank, dtype), fit, kind in itertools.product(PROBLEMS, fits, kinds):
        case = f"{fit.__name__} {problems.name(shape)} {dtype.__name__}, rank {rank}, {kind}"
        if not bench.wants(case):
            continue
        complete = problems.planted(shape, rank, dtype=dtype)
        x = np.where(
            measurements.holes(kind, shape, SHARE, np.random.default_rng(0)), np.nan, complete
        )
        works = {"holes": partial(fit, x, rank), "complete": partial(fit, complete, rank)}
        times = bench.times(works)
        note = f"extra memory {peak_bytes(works['holes']) / x.nbytes:.2f}x the data"
        yield Row(
            case, Timing(times["holes"]), {"complete": Timing(times["complete"])}, 1 / 3, note
        )
