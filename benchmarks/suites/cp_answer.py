"""The time to an answer: from one start to within 0.3% of the best error that TensorLy reaches.

The row is that of the median ratio of three starts. A run that ends above the error takes forever.
"""

import math
import time
from collections.abc import Iterator

import numpy as np

import nmode
from benchmarks import problems
from benchmarks.harness import Bench, Row, Timing, relative_error

BACKENDS = ("numpy",)

# A data set or (shape, cosine, noise), the rank, and the most sweeps that TensorLy gets.
PLAIN = [
    (((40, 30, 35), 0.9, 0.01), 5, 500),
    (((90, 70, 80), 0.9, 0.01), 10, 400),
    (((120, 100, 140), 0.8, 0.02), 20, 200),
    (((25, 30, 20, 22), 0.8, 0.02), 8, 200),
    ("amino", 5, 500),
    ("bread", 5, 500),
    ("covid_serology", 8, 500),
    ("hangzhou_metro", 15, 400),
    ("nyc_taxi", 10, 200),
    ("indian_pines", 20, 100),
]
HOLES = [(((60, 50, 70), 0.7, 0.02), 8, 400), ("hangzhou_metro", 10, 400), ("amino", 3, 400)]
REAL_HOLES = [("kinetic", 4, 200), ("sugar", 4, 400)]
NONNEGATIVE = [("amino", 3, 200), ("hangzhou_metro", 10, 150), ("indian_pines", 8, 50)]


def load(bench: Bench, source, rank: int):
    """A name for the table, and the data with NaN in its holes, or None."""
    if not isinstance(source, str):
        shape, cosine, noise = source
        x = problems.planted(shape, rank, noise, cosine=cosine)
        return f"collinear {problems.name(shape)}", x
    if (path := bench.data(f"dense/{source}.npz")) is None:
        return source, None
    data = np.load(path)
    return source, np.where(data.get("missing", False), np.nan, data["X"].astype(float))


def tensorly_traces(x, start, sweeps: int) -> dict[str, list[Timing]]:
    """The time and the error after each sweep, of the plain and the line-search setting."""
    from tensorly.decomposition import parafac

    observed, filled, traces = ~np.isnan(x), np.nan_to_num(x), {}
    mask, rank = None if observed.all() else observed.astype(float), start[0].shape[1]
    for name, linesearch in [("TensorLy", False), ("TensorLy line search", True)]:
        trace = traces[name] = []

        def record(model, error, trace=trace):
            nonlocal began
            now = time.perf_counter()
            if mask is not None:  # its own error counts the imputed entries
                error = relative_error(filled, nmode.CPTensor(*model).to_dense(), observed)
            trace.append(Timing(now - began, float(error)))
            began += time.perf_counter() - now

        options = {"n_iter_max": sweeps, "tol": 1e-9, "linesearch": linesearch, "mask": mask}
        began = time.perf_counter()
        parafac(filled, rank, init=(np.ones(rank), start), callback=record, **options)
    return traces


def nonnegative_traces(x, start, sweeps: int) -> dict[str, list[Timing]]:
    """The same for the non-negative solvers, which have no callback: sweeps share the time."""
    from tensorly.decomposition import non_negative_parafac, non_negative_parafac_hals

    traces, rank = {}, start[0].shape[1]
    for name, solver, count in [
        ("TensorLy MU", non_negative_parafac, 3 * sweeps),
        ("TensorLy HALS", non_negative_parafac_hals, sweeps),
    ]:
        init, began = (np.ones(rank), [factor.copy() for factor in start]), time.perf_counter()
        errors = solver(x, rank, init=init, n_iter_max=count, tol=1e-9, return_errors=True)[1]
        each = (time.perf_counter() - began) / len(errors)
        traces[name] = [Timing(each * (n + 1), error) for n, error in enumerate(errors)]
    return traces


def race(bench: Bench, case: str, x, rank: int, sweeps: int, seed: int, nonnegative: bool) -> Row:
    start = problems.uniform_start(x.shape, rank, seed)
    traces = (nonnegative_traces if nonnegative else tensorly_traces)(x, start, sweeps)
    goal = 1.003 * min(point.error for trace in traces.values() for point in trace)
    peers = {
        name: next((p for p in trace if p.error <= goal), Timing(math.inf, trace[-1].error))
        for name, trace in traces.items()
    }
    # The goal is an error on the observed entries, so both sides minimize that alone.
    options = {"init": (None, start), "nonnegative": nonnegative, "ridge": 0}
    seconds, model = bench.time(
        lambda: nmode.cp_als(x, rank, callback=lambda now: now.info.error <= goal, **options), 0.05
    )
    error = relative_error(x, model.to_dense(), ~np.isnan(x))
    return Row(case, Timing(seconds if error <= goal else math.inf, error), peers)


def _batch_row(bench: Bench, case: str) -> Row:
    from tensorly.decomposition import parafac

    x = np.stack([problems.planted((14, 16, 12), 4, cosine=0.5, seed=n) for n in range(300)])
    start = problems.uniform_start(x.shape[1:], 4)
    ours, model = bench.time(lambda: nmode.cp_als(x, 4, init=(None, start), batch_dims=1))
    row = Row(case, Timing(ours, float(np.median(model.info.error))), target=15)
    for name, linesearch in [("TensorLy loop", False), ("with line search", True)]:
        options = {"n_iter_max": 1000, "linesearch": linesearch, "return_errors": True}
        seconds, errors = bench.once(
            lambda o=options: [parafac(t, 4, init=(np.ones(4), start), **o)[1][-1] for t in x]
        )
        row.peers[name] = Timing(seconds, float(np.median(errors)))
    return row


def run(bench: Bench) -> Iterator[Row]:
    bench.tensorly()
    for label, cases, target in [
        ("CP", PLAIN, 3),
        ("CP, 40% missing,", HOLES, 20),
        ("CP, real holes,", REAL_HOLES, 1),
        ("CP, non-negative,", NONNEGATIVE, 10),
    ]:
        for source, rank, sweeps in cases:
            name, x = load(bench, source, rank)
            case = f"{label} {name}, rank {rank}"
            if x is None or not bench.wants(case):
                continue
            if cases is HOLES:
                x[np.random.default_rng(0).random(x.shape) < 0.4] = np.nan
            rows = [race(bench, case, x, rank, sweeps, n, cases is NONNEGATIVE) for n in range(3)]
            rows.sort(key=lambda row: row.ratio)
            rows[1].target = target
            rows[1].note = "starts: " + ", ".join(f"{row.ratio:.1f}" for row in rows)
            yield rows[1]
    if bench.wants(case := "CP of 300 tensors 14x16x12, rank 4, to convergence"):
        yield _batch_row(bench, case)
