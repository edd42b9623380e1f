"""What default calls of `hooi` and of TensorLy's masked `tucker` predict in the holes.

Each row is one fit, and the rows that begin with "summary" hold the figures that have targets. No
constant was tuned on these seeds, nor on the sets kinetic and sugar.
"""

import contextlib
import itertools
import statistics
from collections.abc import Iterator

import numpy as np

import nmode
from benchmarks import measurements
from benchmarks.harness import Bench, Row, Timing
from benchmarks.suites.scoreboard import PLANTED, SHARES, error_at, over_peer, summary

BACKENDS = ("numpy",)

SEED = 7000


def compared(bench: Bench, case: str, x, rank: int, score) -> Row:
    """The row of one default call of each library, judged by `score`."""
    from tensorly.decomposition import tucker

    seconds, model = bench.time(lambda: nmode.hooi(x, rank), 0)
    filled, mask = np.nan_to_num(x), (~np.isnan(x)).astype(float)
    its_seconds, theirs = bench.once(lambda: tucker(filled, model.ranks, mask=mask, random_state=0))
    peers = {"TensorLy": Timing(its_seconds, score(nmode.TuckerTensor(*theirs)))}
    return Row(case, Timing(seconds, score(model)), peers)


def real(bench: Bench) -> Iterator[Row]:
    """Each set with each kind of hole, at its usual rank and two more, and at drawn shares."""
    folder = bench.data("dense")
    cases = itertools.product(measurements.SETS if folder else (), measurements.HOLES, (0, 2))
    for n, (name, kind, spare) in enumerate(cases):
        rng, (rank, time) = np.random.default_rng(SEED + n), measurements.SETS[name]
        share = float(rng.choice(SHARES if kind == "random" else SHARES[:-1]))
        if bench.wants(case := f"real: {name}, {share:.0%} {kind}, rank {rank + spare}"):
            with contextlib.suppress(measurements.EmptySliceError):
                x = measurements.real_set(folder, name)
                hidden = measurements.holes(kind, x.shape, share, rng, time)
                score = error_at(hidden & ~np.isnan(x), x)
                yield compared(bench, case, np.where(hidden, np.nan, x), rank + spare, score)


def planted(bench: Bench) -> Iterator[Row]:
    """Ranks 3 with a Gaussian core. Errors are against the tensor without noise."""
    cases = itertools.product(PLANTED, (3, 5), ("uniform", "normal"), (0.1, 0.5))
    for n, ((kind, share), rank, draw, noise) in enumerate(cases):
        case = f"planted: {share:.0%} {kind}, rank {rank}, {draw} factors, {noise:.0%} noise"
        if bench.wants(case):
            rng = np.random.default_rng(5 * SEED + n)
            factors = [getattr(rng, draw)(size=(size, 3)) for size in (50, 45, 40)]
            truth = nmode.TuckerTensor(rng.normal(size=(3, 3, 3)), factors)
            hidden = measurements.holes(kind, truth.shape, share, rng)
            x = np.where(hidden, np.nan, measurements.noisy(truth, noise, rng))
            yield compared(bench, case, x, rank, error_at(hidden, truth.to_dense()))


def run(bench: Bench) -> Iterator[Row]:
    bench.tensorly()
    for cases in (real, planted):
        rows = []
        for row in cases(bench):
            rows.append(row)
            yield row
        if ratios := over_peer(rows):
            note = f"error {statistics.geometric_mean(ratios):.2f} of the peer's"
            note += f", at worst {max(ratios):.2f}, over 1.15 in {sum(r > 1.15 for r in ratios)}"
            note += f", at most {max(row.ours.error for row in rows):.2f} of that of zeros"
            yield summary(f"hooi of {cases.__name__} data with holes", rows, note)
