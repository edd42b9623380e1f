"""Default CP calls on real and made-up data, beside the default calls of the peers.

Each row is one fit. The rows that begin with "summary" hold the figures that have targets. No
constant was tuned on these seeds.
"""

import contextlib
import io
import itertools
import json
import math
import statistics
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import nmode
from benchmarks import measurements
from benchmarks.harness import Bench, Row, Timing, relative_error

BACKENDS = ("numpy",)

SEED = 16000
RANKS = range(2, 11)
SHARES = (0.1, 0.3, 0.5, 0.7, 0.95)
PLANTED = [
    *[("random", 0.95), ("fibers 0", 0.7), ("fibers 1", 0.5), ("fibers 2", 0.8)],
    *[("block", 0.5), ("dropout", 0.45), ("bands", 0.6)],
]
# The best of 30 starts takes minutes on the large sets, and does not depend on the defaults.
BEST = Path("benchmarks/results/best_of_30.json")


def tensorly_fit(x, rank: int, nonnegative: bool):
    from tensorly.decomposition import non_negative_parafac, parafac

    observed = ~np.isnan(x)
    mask = None if observed.all() else observed.astype(float)
    fit = non_negative_parafac if nonnegative else parafac
    return nmode.CPTensor(*fit(np.nan_to_num(x), rank, mask=mask, random_state=0))


def tensorlab_fit(x, rank: int):
    import pytensorlab

    observed = ~np.isnan(x)
    if not observed.all():
        x = pytensorlab.IncompleteTensor(x[observed], np.nonzero(observed), x.shape)
    np.random.seed(0)  # noqa: NPY002
    with contextlib.redirect_stdout(io.StringIO()):
        return nmode.CPTensor(None, list(pytensorlab.cpd(x, rank)[0].factors))


def compared(bench: Bench, case: str, x, rank: int, score, nonnegative=False, tensorlab=False):
    """The row of one default call of each library, judged by `score`, and our model."""
    seed = 2 * SEED + rank
    seconds, model = bench.time(
        lambda: nmode.cp_als(x, rank, nonnegative=nonnegative, seed=seed), 0
    )
    row = Row(case + ", non-negative" * nonnegative, Timing(seconds, score(model)))
    peers = {"TensorLy": lambda: tensorly_fit(x, rank, nonnegative)}
    if tensorlab and not nonnegative:
        peers["pyTensorlab"] = lambda: tensorlab_fit(x, rank)
    for name, fit in peers.items():
        try:
            seconds, theirs = bench.once(fit)
            row.peers[name] = Timing(seconds, score(theirs))
        except (np.linalg.LinAlgError, ValueError, NotImplementedError) as error:
            row.note += f"{name} raised {type(error).__name__}; "
    row.note += f"weight {model.weights[0] / math.sqrt(np.nansum(x**2)):.2g}x the norm"
    return row, model


def error_at(cells, x):
    return lambda model: relative_error(x, model.to_dense(), cells)


def summary(case: str, rows: list[Row], note: str, peer="TensorLy", target=1.0) -> Row:
    """Geometric means of the times and errors."""

    def mean(timings):
        return Timing(*map(statistics.geometric_mean, zip(*timings, strict=True)))

    rows = [row for row in rows if peer in row.peers]
    theirs = {peer: mean(row.peers[peer] for row in rows)}
    return Row(
        f"summary: {case}, {len(rows)} fits", mean(r.ours for r in rows), theirs, target, note
    )


def over_peer(rows: list[Row], peer="TensorLy") -> list[float]:
    return [row.ours.error / row.peers[peer].error for row in rows if peer in row.peers]


def best_of_30(name: str, x, rank: int) -> tuple[float, float]:
    """The least error of plain fits from random starts, and its largest weight over the norm."""
    known = json.loads(BEST.read_text()) if BEST.exists() else {}
    if (key := f"{name} {rank}") not in known:
        best = nmode.cp_als(x, rank, init="random", starts=30, ridge=0, max_iter=500)
        known[key] = best.info.error, float(best.weights[0] / np.linalg.norm(x))
        BEST.parent.mkdir(exist_ok=True)
        BEST.write_text(json.dumps(known))
    return known[key]


def as_they_come(bench: Bench, sets) -> Iterator[Row]:
    """The real sets with their own holes only. Errors are on the observed entries."""
    rows, gaps, weights = {False: [], True: []}, [], []
    for (name, x), rank in itertools.product(sets.items(), RANKS):
        usual, complete = measurements.SETS[name][0], not np.isnan(x).any()
        for nonnegative in (False, True):
            chosen = rank in (usual, usual + 2)
            if not (chosen or (complete and not nonnegative)) or (
                nonnegative and np.nanmean(x) < 0.2 * np.nanstd(x)
            ):
                continue
            if not bench.wants(case := f"real: {name}, rank {rank}"):
                continue
            score = error_at(~np.isnan(x), x)
            row, model = compared(bench, case, x, rank, score, nonnegative, tensorlab=chosen)
            if complete and not nonnegative:
                best, its_weight = best_of_30(name, x, rank)
                gaps.append((row.ours.error / best - 1, 3e-3 if its_weight > 10 else 1e-3))
                weights.append(model.weights[0] / np.linalg.norm(x))
                row.note += f"; {gaps[-1][0]:+.2%} from the best of 30"
            rows[nonnegative].append(row)
            yield row
    for nonnegative, peer, target in [
        (0, "TensorLy", 2),
        (0, "pyTensorlab", 10),
        (1, "TensorLy", 2),
    ]:
        if ratios := over_peer(rows[nonnegative], peer):
            note = f"error at most {max(ratios):.4f} of the peer's"
            note += f", over 1.001 in {sum(ratio > 1.001 for ratio in ratios)}"
            yield summary(
                "real sets" + ", non-negative" * nonnegative, rows[nonnegative], note, peer, target
            )
    if gaps:
        near, within = sum(gap < limit for gap, limit in gaps), sum(gap < 3e-3 for gap, _ in gaps)
        note = (
            f"{near} near the best of 30, {within} within 0.3%; weights up to {max(weights):.1f}x"
        )
        yield Row(f"summary: minima of complete real sets, {len(gaps)} fits", Timing(0), note=note)


def real_with_holes(bench: Bench, sets) -> Iterator[Row]:
    """Each set with each kind of hole, at two drawn shares. Errors are at those holes."""
    rows = {False: [], True: []}
    for n, (name, kind, spare) in enumerate(itertools.product(sets, measurements.HOLES, (0, 2))):
        rng, x, (rank, time) = np.random.default_rng(SEED + n), sets[name], measurements.SETS[name]
        share = float(rng.choice(SHARES if kind == "random" else SHARES[:-1]))
        nonnegative = bool(rng.random() < 0.3 and np.nanmean(x) > 0.2 * np.nanstd(x))
        if not bench.wants(case := f"holes: {name}, {share:.0%} {kind}, rank {rank + spare}"):
            continue
        with contextlib.suppress(measurements.EmptySliceError):
            hidden = measurements.holes(kind, x.shape, share, rng, time)
            if not (known := hidden & ~np.isnan(x)).any():  # a narrow band may miss every cell
                continue
            score, data = error_at(known, x), np.where(hidden, np.nan, x)
            rows[nonnegative].append(
                compared(bench, case, data, rank + spare, score, nonnegative)[0]
            )
            yield rows[nonnegative][-1]
    for nonnegative, group in rows.items():
        if ratios := over_peer(group):
            note = f"error {statistics.geometric_mean(ratios):.2f} of the peer's"
            note += f", at worst {max(ratios):.2f}"
            note += f", over 1.15 in {sum(ratio > 1.15 for ratio in ratios)}"
            yield summary("real sets with holes" + ", non-negative" * nonnegative, group, note)


def fluorescence(bench: Bench) -> Iterator[Row]:
    """Made-up mixtures with the scatter cut out. The error is one minus the factor match."""
    for nonnegative in (False, True):
        rows, fills = [], []
        for n in range(480):
            truth, x = measurements.fluorescence(dyes := 3 + n % 4, 3 * SEED + n)
            if bench.wants(case := f"fluorescence: {dyes} dyes, set {n}"):

                def score(model, truth=truth):
                    return 1 - nmode.factor_match(truth, model).score

                row, model = compared(bench, case, x, dyes, score, nonnegative, tensorlab=n < 4)
                rows.append(row)
                fills.append(np.abs(model.to_dense()).max() / np.nanmax(x))
                yield row
        if rows:
            found = sum(row.ours.error < 0.02 for row in rows)
            theirs = sum(row.peers["TensorLy"].error < 0.02 for row in rows if row.peers)
            note = (
                f"match 0.98 in {found} (TensorLy {theirs}); fills up to {max(fills):.2f}x the data"
            )
            yield summary("fluorescence" + ", non-negative" * nonnegative, rows, note)


def planted(bench: Bench) -> Iterator[Row]:
    """Rank 3 with 10% noise. Errors are at the holes, against the tensor without noise."""
    rows, cases = [], itertools.product(PLANTED, (3, 4), (False, False, True))
    for n, ((kind, share), rank, nonnegative) in enumerate(cases):
        if bench.wants(case := f"planted: {share:.0%} {kind}, rank {rank}, set {n}"):
            rng = np.random.default_rng(2 * SEED + n)
            truth = measurements.positive_model((50, 45, 40), 3, rng)
            hidden = measurements.holes(kind, truth.shape, share, rng)
            x = np.where(hidden, np.nan, measurements.noisy(truth, 0.1, rng))
            score = error_at(hidden, truth.to_dense())
            rows.append(compared(bench, case, x, rank, score, nonnegative, n % 6 == 0)[0])
            yield rows[-1]
    if rows:
        yield summary("planted", rows, f"error at most {max(row.ours.error for row in rows):.3f}")


def run(bench: Bench) -> Iterator[Row]:
    bench.tensorly()
    folder = bench.data("dense")
    sets = {name: measurements.real_set(folder, name) for name in measurements.SETS if folder}
    yield from as_they_come(bench, sets)
    yield from real_with_holes(bench, sets)
    yield from fluorescence(bench)
    yield from planted(bench)
