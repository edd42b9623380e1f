"""`gcp` and `nonnegative_tucker` against their peers, each call with its own stopping rule.

The error column holds the deviance, or for Tucker the relative error. The note says when nmode
passed the best result of a peer.
"""

import logging
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import nmode
from benchmarks.genten_poisson import genten_poisson
from benchmarks.harness import Bench, Row, Timing, peak_bytes

BACKENDS = ("numpy",)

RANK = 10


def run(bench: Bench) -> Iterator[Row]:
    logging.disable(logging.WARNING)  # pyttb logs every copy
    # Left alone, the peers run for many minutes: pyttb gets so many seconds, and GenTen steps.
    for name, *limits in [("enron_daily", 20, 1000), ("uber_5way", 80, 300)]:
        case = f"sparse Poisson, {name}"
        if bench.wants(case) and (path := bench.data(f"sparse/{name}.tns.gz")):
            yield from _sparse(bench, case, nmode.read_tensor(path), *limits)
    for case, loss, rank, make in _dense_cases(bench):
        if bench.wants(case) and (x := make()) is not None:
            yield _dense(bench, case, x, rank, loss)
    for case, ranks, make in _tucker_cases(bench):
        if bench.wants(case) and (x := make()) is not None:
            yield _tucker(bench, case, x, ranks)
    for loss in ("poisson", "bernoulli"):
        if bench.wants(case := f"ten times the entries, {loss}"):
            yield _growth(bench, case, loss)


def _row(
    bench: Bench, case: str, fit: Callable[..., Any], score: str, peers: Any, target: float
) -> Row:
    seconds, model = bench.time(fit)
    best, start, passed = min(peer.error for peer in peers.values()), time.perf_counter(), []

    def watch(model: Any) -> bool:
        if getattr(model.info, score) <= best:
            passed.append(time.perf_counter() - start)
        return bool(passed)

    fit(callback=watch)
    note = f"passed after {passed[0]:.2f} s" if passed else "ends above a peer"
    return Row(case, Timing(seconds, getattr(model.info, score)), peers, target, note)


def _sparse(
    bench: Bench, case: str, x: nmode.SparseTensor, limit: float, steps: int
) -> Iterator[Row]:
    import pyttb

    def deviance(weights: Any, factors: Any) -> float:
        model = nmode.CPTensor(weights, list(factors))
        total = model.weights @ np.prod([factor.sum(axis=0) for factor in model.factors], axis=0)
        rates = model.entries(x.coords) + 1e-10  # as the peers' own losses have it
        return float(2 * (x.values @ np.log(x.values / rates) - x.values.sum() + total))

    fit, peers = partial(nmode.gcp, x, RANK, "poisson"), {}
    fit(max_iter=0)  # loads the compiled loops
    theirs = pyttb.sptensor(np.array(x.coords.T), x.values[:, None] * 1.0, x.shape)
    for method in ("mu", "pdnr", "pqnr"):
        np.random.seed(0)  # noqa: NPY002  (pyttb draws from the global state)
        quiet = {"printitn": 0, "printinneritn": 0}
        try:
            seconds, (model, *_) = bench.once(
                partial(pyttb.cp_apr, theirs, RANK, algorithm=method, stoptime=limit, **quiet)
            )
        except AssertionError as error:
            print(f"cp_apr {method} failed: {error}")
            continue
        peers[f"cp_apr {method}"] = Timing(seconds, deviance(model.weights, model.factor_matrices))
    yield _row(bench, f"{case}, pyttb", fit, "deviance", peers, 20)
    if found := genten_poisson(x, RANK, steps):
        peers = {"GenTen gcp_sgd": Timing(found[0], deviance(*found[1:]))}
        yield _row(bench, f"{case}, GenTen", fit, "deviance", peers, 3)


def _loaded(bench: Bench, name: str, cut: Any = ...) -> Any:
    path = bench.data(name)
    return path and np.load(path)["X"][cut] * 1.0


def _planted(loss: str) -> np.ndarray:
    rng = np.random.default_rng(1)
    draw = rng.standard_exponential if loss == "poisson" else rng.standard_normal
    m = nmode.CPTensor(None, [draw((size, RANK)) for size in (90, 80, 70)]).to_dense()
    return 1.0 * (rng.poisson(m) if loss == "poisson" else rng.logistic(m) > 0)


def _dense_cases(bench: Bench) -> Iterator[tuple[str, str, int, Callable[[], Any]]]:
    metro = partial(_loaded, bench, "dense/hangzhou_metro.npz")
    mail = partial(_loaded, bench, "binary/enron_monthly.npz", np.s_[:80, :80])
    yield "dense Poisson, planted", "poisson", RANK, partial(_planted, "poisson")
    yield "dense Poisson, Hangzhou", "poisson", RANK, metro
    yield "dense Bernoulli, planted", "bernoulli", RANK, partial(_planted, "bernoulli")
    yield "dense Bernoulli, Enron", "bernoulli", 5, mail


def _dense(bench: Bench, case: str, x: np.ndarray, rank: int, loss: str) -> Row:
    """pyttb has no penalty, so nmode is given none."""
    import pyttb
    from pyttb.gcp.handles import Objectives
    from pyttb.gcp.optimizers import LBFGSB

    objective = Objectives.POISSON if loss == "poisson" else Objectives.BERNOULLI_LOGIT
    np.random.seed(0)  # noqa: NPY002
    seconds, (model, *_) = bench.once(
        lambda: pyttb.gcp_opt(pyttb.tensor(x), rank, objective, LBFGSB(), printitn=0)
    )
    deviance = nmode.losses.LOSSES[loss]().evaluate(np, x, model.full().data)[0].sum()
    peers = {"pyttb gcp_opt": Timing(seconds, float(deviance))}
    return _row(bench, case, partial(nmode.gcp, x, rank, loss, ridge=0), "deviance", peers, 10)


def _tucker_cases(bench: Bench) -> Iterator[tuple[str, list[int], Callable[[], Any]]]:
    def planted() -> np.ndarray:
        rng = np.random.default_rng(1)
        factors = [rng.random((size, 8)) ** 2 for size in (100, 90, 80)]
        x = nmode.TuckerTensor(rng.random((8, 8, 8)) ** 2, factors).to_dense()
        return np.abs(x + 0.1 * x.std() * rng.standard_normal(x.shape))

    yield "non-negative Tucker, planted", [8, 8, 8], planted
    for name, ranks in [
        ("hangzhou_metro", [8, 8, 8]),
        ("nyc_taxi", [8, 8, 8]),
        ("indian_pines", [15, 15, 6]),
    ]:
        yield f"non-negative Tucker, {name}", ranks, partial(_loaded, bench, f"dense/{name}.npz")


def _tucker(bench: Bench, case: str, x: np.ndarray, ranks: list[int]) -> Row:
    bench.tensorly()
    from tensorly.decomposition import non_negative_tucker_hals

    seconds, model = bench.once(lambda: non_negative_tucker_hals(x, ranks))
    error = np.linalg.norm(x - nmode.TuckerTensor(*model).to_dense()) / np.linalg.norm(x)
    peers = {"TensorLy HALS": Timing(seconds, float(error))}
    return _row(bench, case, partial(nmode.nonnegative_tucker, x, ranks), "error", peers, 10)


def _growth(bench: Bench, case: str, loss: str) -> Row:
    """One sweep. The ratio is 1 if time is linear in the stored entries."""
    seconds, memory, rng = [], [], np.random.default_rng(0)
    for count in (50_000, 500_000) if loss == "poisson" else (5_000, 50_000):
        coords = (2000 * rng.random((3, count)) ** 2).astype(int)
        x = nmode.SparseTensor(coords, np.ones(count, bool), (2000,) * 3)
        fit = partial(nmode.gcp, x, RANK, loss, starts=1, tol=0, max_iter=1)
        memory.append(peak_bytes(fit) / count)
        seconds.append(bench.once(fit)[0])
    note = f"{memory[0]:.0f} and then {memory[1]:.0f} bytes for each entry"
    return Row(case, Timing(seconds[1]), {"10x the smaller": Timing(10 * seconds[0])}, 1, note)
