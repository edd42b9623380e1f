"""Split-half studies, bootstraps and N-PLS beside TensorLy and TLViz, and how true the errors of
`select_rank` are."""

from collections.abc import Iterator
from functools import partial
from itertools import product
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
    yield from coverage(bench)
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
    """TensorLy's fit and its error."""
    from tensorly import cp_to_tensor
    from tensorly.decomposition import parafac

    seen = ~np.isnan(x)
    options |= {"mask": None if seen.all() else 1.0 * seen, "n_iter_max": 1000}
    model = parafac(np.nan_to_num(x), rank, **options)
    return relative_error(np.nan_to_num(x), cp_to_tensor(model), seen), model


def peer_split_half(x: np.ndarray, rank: int, halves: Any, **options: Any) -> tuple[float, float]:
    """The mean error of the halves, each the best of several starts, and the mean score."""
    from tlviz.factor_tools import factor_match_score

    def best(part: np.ndarray) -> tuple[float, Any]:
        fits = (
            parafac(part, rank, init="random", random_state=n, **options) for n in range(_STARTS)
        )
        return min(fits, key=lambda fit: fit[0])

    fits = [[best(x[half]) for half in pair] for pair in halves]
    scores = [factor_match_score(a[1], b[1], consider_weights=False, skip_mode=0) for a, b in fits]
    return float(np.mean([error for pair in fits for error, _ in pair])), float(np.mean(scores))


def peer_bootstrap(x: np.ndarray, model: nmode.CPTensor, **options: Any) -> float:
    """The spread of the second factor over the first draws of `bootstrap`, from warm starts."""
    from tlviz.factor_tools import permute_cp_tensor

    rng, (first, *others), drawn = np.random.default_rng(0), model.factors, []
    for _ in range(_PEER_DRAWS):
        picks = rng.integers(len(x), size=len(x))
        start = (np.ones(model.rank), [(first * model.weights)[picks], *map(np.copy, others)])
        fitted = parafac(x[picks], model.rank, init=start, **options)[1]
        factor = permute_cp_tensor(fitted, reference_cp_tensor=start)[1][1]
        drawn.append(factor / np.linalg.norm(factor, axis=0) * np.sign(sum(factor * others[0])))
    return float(np.std(drawn, axis=0).mean())


def fastest(bench: Bench, study: Any, is_accurate: Any) -> tuple[float, Any, str]:
    """The time, result and setting of the peer at the loosest tolerance that is accurate.

    It is the faster of with and without line search. If none is accurate, the tightest counts.
    """
    for tol in (1e-4, 1e-5, 1e-6, 1e-7):
        runs = [bench.once(partial(study, tol=tol, linesearch=line)) for line in (False, True)]
        if accurate := [run for run in runs if is_accurate(run[1])]:
            return *min(accurate, key=lambda run: run[0]), f"tol {tol:.0e}"
    return *min(runs, key=lambda run: run[0]), "never as accurate"


def studies(bench: Bench) -> Iterator[Row]:
    bench.tensorly()
    for name in ("planted", "covid_serology", "hangzhou_metro", "dorrit_raw", "sugar"):
        rows = {
            f"split_half {name}, 3 splits": split_half_row,
            f"bootstrap {name}, {_DRAWS} draws": bootstrap_row,
        }
        for case in filter(bench.wants, rows):
            x, rank = problem(bench, name)
            if x is not None:
                yield rows[case](bench, case, x, rank)


def split_half_row(bench: Bench, case: str, x: np.ndarray, rank: int) -> Row:
    """The peer must come within 0.1% of our error, and 0.01 of our score."""
    seconds, found = bench.time(partial(nmode.split_half, x, rank))
    error = float(np.mean([model.info.error for pair in found.models for model in pair]))
    theirs, (other, score), setting = fastest(
        bench,
        partial(peer_split_half, x, rank, found.halves),
        lambda result: result[0] < 1.001 * error and abs(result[1] - found.score) < 0.01,
    )
    note = f"{setting}; scores {found.score:.3f} and {score:.3f}"
    return Row(case, Timing(seconds, error), {"tensorly + tlviz": Timing(theirs, other)}, 10, note)


def bootstrap_row(bench: Bench, case: str, x: np.ndarray, rank: int) -> Row:
    """The peer's draws must spread 95% as far as the same draws of ours."""
    model = nmode.cp_als(x, rank)
    seconds, bands = bench.time(partial(nmode.bootstrap, x, model, draws=_DRAWS))
    spread = bands.factors[1][:_PEER_DRAWS].std(axis=0).mean()
    theirs, other, setting = fastest(
        bench, partial(peer_bootstrap, x, model), lambda other: other > 0.95 * spread
    )
    peer = {f"tensorly + tlviz, from {_PEER_DRAWS}": Timing(theirs * _DRAWS / _PEER_DRAWS)}
    return Row(case, Timing(seconds), peer, 10, f"{setting}; spreads {spread:.2e} and {other:.2e}")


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


def coverage(bench: Bench) -> Iterator[Row]:
    """How many true entries lie in their 95% bands, over 12 planted problems of rank 3."""
    for samples, share in [(12, 0.0), (30, 0.0), (30, 0.2), (100, 0.0)]:
        if not bench.wants(case := f"coverage, {samples} samples, {share:.0%} holes"):
            continue
        rng, covered, total = np.random.default_rng(7), [], 0.0
        for _ in range(12):
            truth = measurements.positive_model((samples, 20, 15), 3, rng).normalize()
            x = measurements.noisy(truth, 0.1, rng)
            x[rng.random(x.shape) < share] = np.nan
            model = nmode.cp_als(x, 3)
            seconds, bands = bench.once(partial(nmode.bootstrap, x, model))
            order, total = nmode.factor_match(model, truth).permutation, total + seconds
            for low, high, true in [*zip(bands.low, bands.high, truth.factors, strict=True)][1:]:
                covered += [*((low <= true[:, order]) & (true[:, order] <= high)).flat]
        yield Row(case, Timing(total), note=f"{np.mean(covered):.1%}")


def held_out_errors(bench: Bench) -> Iterator[Row]:
    """With 30% of each kind of holes, the reported error over the true one at those holes."""
    names = "planted", *sorted(set(measurements.SETS) - {"indian_pines", "nyc_taxi"})
    for (seed, spare), name in product([(41, 0), (43, 1)], names):
        if not bench.wants(case := f"held-out error {name}, seed {seed}"):
            continue
        (x, rank), rng, ratios, total = problem(bench, name), np.random.default_rng(seed), {}, 0.0
        rank += spare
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
