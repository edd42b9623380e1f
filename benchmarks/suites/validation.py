"""Split-half studies, bootstraps and N-PLS beside TensorLy and TLViz, and how true the errors of
`select_rank` are."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import nmode
from benchmarks import measurements
from benchmarks.harness import Bench, Row, Timing, relative_error

BACKENDS = ("numpy",)

_STARTS, _DRAWS, _PEER_DRAWS = 5, 200, 20


def run(bench: Bench) -> Iterator[Row]:
    yield from studies(bench)
    yield from regressions(bench)
    yield from held_out_errors(bench)


def problem(bench: Bench, name: str) -> tuple[Any, int]:
    """The data and its rank. The data is None if it is not at hand."""
    rng = np.random.default_rng(0)
    if name == "planted":
        return measurements.noisy(measurements.positive_model((40, 30, 20), 4, rng), 0.1, rng), 4
    if not (folder := bench.data("dense")):
        return None, 0
    x = measurements.real_set(folder, name)
    x = np.delete(x, [1, 2, 4, 9], axis=0) if name == "dorrit_raw" else x
    return x, {"covid_serology": 2, "hangzhou_metro": 3}.get(name, measurements.SETS[name][0])


def parafac(x: np.ndarray, rank: int, **options: Any) -> tuple[float, Any]:
    """TensorLy's fit, with the line search and the tolerance that it needs to converge."""
    from tensorly import cp_to_tensor
    from tensorly.decomposition import parafac

    seen = ~np.isnan(x)
    options |= {"mask": None if seen.all() else 1.0 * seen, "n_iter_max": 1000}
    model = parafac(np.nan_to_num(x), rank, linesearch=True, tol=1e-7, **options)
    return relative_error(np.nan_to_num(x), cp_to_tensor(model), seen), model


def peer_split_half(x: np.ndarray, rank: int, halves: Any) -> tuple[float, float]:
    """The mean error of the halves, each the best of several starts, and the mean score."""
    from tlviz.factor_tools import factor_match_score

    def best(part: np.ndarray) -> tuple[float, Any]:
        fits = (parafac(part, rank, init="random", random_state=seed) for seed in range(_STARTS))
        return min(fits, key=lambda fit: fit[0])

    fits = [[best(x[half]) for half in pair] for pair in halves]
    scores = [factor_match_score(a[1], b[1], consider_weights=False, skip_mode=0) for a, b in fits]
    return float(np.mean([error for pair in fits for error, _ in pair])), float(np.mean(scores))


def peer_bootstrap(x: np.ndarray, model: nmode.CPTensor) -> np.ndarray:
    """The second factor of the first draws that `bootstrap` takes, each from a warm start."""
    from tlviz.factor_tools import permute_cp_tensor

    rng, (first, *others), drawn = np.random.default_rng(0), model.factors, []
    for _ in range(_PEER_DRAWS):
        picks = rng.integers(len(x), size=len(x))
        start = (np.ones(model.rank), [(first * model.weights)[picks], *map(np.copy, others)])
        fitted = parafac(x[picks], model.rank, init=start)[1]
        factor = permute_cp_tensor(fitted, reference_cp_tensor=start)[1][1]
        drawn.append(factor / np.linalg.norm(factor, axis=0) * np.sign(sum(factor * others[0])))
    return np.array(drawn)


def studies(bench: Bench) -> Iterator[Row]:
    bench.tensorly()
    for name in ("planted", "covid_serology", "hangzhou_metro", "dorrit_raw", "sugar"):
        cases = f"split_half {name}, 3 splits", f"bootstrap {name}, {_DRAWS} draws"
        x, rank = problem(bench, name) if any(map(bench.wants, cases)) else (None, 0)
        if x is not None and bench.wants(cases[0]):
            seconds, found = bench.time(partial(nmode.split_half, x, rank))
            error = float(np.mean([model.info.error for pair in found.models for model in pair]))
            theirs, (other, score) = bench.once(partial(peer_split_half, x, rank, found.halves))
            peer = {"tensorly + tlviz": Timing(theirs, other)}
            note = f"scores {found.score:.3f} and {score:.3f}"
            yield Row(cases[0], Timing(seconds, error), peer, 10, note)
        if x is not None and bench.wants(cases[1]):
            model = nmode.cp_als(x, rank)
            seconds, bands = bench.time(partial(nmode.bootstrap, x, model, draws=_DRAWS))
            theirs, drawn = bench.once(partial(peer_bootstrap, x, model))
            peer = {f"tensorly + tlviz, from {_PEER_DRAWS}": Timing(theirs * _DRAWS / _PEER_DRAWS)}
            spreads = [each[:_PEER_DRAWS].std(axis=0).mean() for each in (bands.factors[1], drawn)]
            note = "spreads of the same draws {:.2e} and {:.2e}".format(*spreads)
            yield Row(cases[1], Timing(seconds), peer, 10, note)


def regressions(bench: Bench) -> Iterator[Row]:
    from tensorly.regression import CP_PLSR

    from nmode.sklearn import NPLS

    bench.tensorly()
    for shape, targets in [
        ((10, 11, 8), 1),
        ((268, 53, 7), 1),
        ((27, 127, 18), 4),
        ((500, 100, 60), 1),
        ((64, 12, 10, 60), 3),
    ]:
        if not bench.wants(case := f"NPLS {shape}, {targets} targets, 5 components"):
            continue
        rng = np.random.default_rng(0)
        truth = measurements.positive_model(shape, 5, rng)
        x, y = measurements.noisy(truth, 0.1, rng), truth.factors[0][:, :targets]
        works = {
            name: lambda kind=kind, x=x, y=y: kind(5).fit(x, y).predict(x)
            for name, kind in [("nmode", NPLS), ("tensorly", CP_PLSR)]
        }
        times, gap = bench.times(works), np.abs(works["nmode"]() - works["tensorly"]()).max()
        peer = {"tensorly": Timing(times["tensorly"])}
        yield Row(case, Timing(times["nmode"]), peer, 2, f"predictions differ by {gap:.0e}")


def held_out_errors(bench: Bench) -> Iterator[Row]:
    """With 30% of each kind of holes, the reported error over the true one at those holes."""
    for name in ("planted", *sorted(set(measurements.SETS) - {"indian_pines", "nyc_taxi"})):
        if not bench.wants(case := f"held-out error {name}"):
            continue
        (x, rank), rng, ratios, total = problem(bench, name), np.random.default_rng(7), {}, 0.0
        for kind in measurements.HOLES if x is not None else ():
            time = measurements.SETS.get(name, (0, 2))[1]
            try:
                hidden = measurements.holes(kind, x.shape, 0.3, rng, time)
            except measurements.EmptySliceError:
                continue
            seconds, study = bench.once(partial(nmode.select_rank, x, [rank], mask=~hidden))
            true = relative_error(np.nan_to_num(x), study.model.to_dense(), hidden & ~np.isnan(x))
            ratios[kind], total = study.rows[0].held_out_error / true, total + seconds
        if ratios:
            note = ", ".join(f"{kind} {ratio:.2f}" for kind, ratio in ratios.items())
            yield Row(case, Timing(total), note=note)
