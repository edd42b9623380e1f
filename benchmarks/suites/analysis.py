"""Rank choice, rank estimates and diagnostics, beside TensorLy, TLViz or the plain definition."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np

import nmode
from benchmarks.harness import Bench, Row, Timing, relative_error

BACKENDS = ("numpy", "torch")

Work = Callable[[], Any]

# Name, shape, rank, type and memory order.
SHAPES = [
    ("15^3", (15, 15, 15), 3, "float64", "C"),
    ("150^3", (150, 150, 150), 10, "float64", "C"),
    ("150^3 float32 Fortran", (150, 150, 150), 10, "float32", "F"),
    ("3000x1x20x20", (3000, 1, 20, 20), 5, "float64", "C"),
    ("8^6", (8,) * 6, 4, "float64", "C"),
    ("3x150x150 rank 20", (3, 150, 150), 20, "float64", "C"),
    ("40x30x20 float32", (40, 30, 20), 6, "float32", "C"),
]


def run(bench: Bench) -> Iterator[Row]:
    yield from rank_studies(bench)
    yield from rank_estimates(bench)
    yield from symmetric_fits(bench)
    yield from diagnostics(bench)
    yield from theory(bench)


def planted(shape: Any, rank: int, noise: float = 0.0, dtype: str = "float64") -> tuple[Any, Any]:
    rng = np.random.default_rng(0)
    model = nmode.CPTensor(None, [rng.standard_normal((n, rank)).astype(dtype) for n in shape])
    x = model.to_dense()
    return (x + noise * x.std() * rng.standard_normal(shape, dtype) if noise else x), model


def timed(bench: Bench, case: str, ours: Work, peer: str, theirs: Work) -> Row:
    times = bench.times({"nmode": ours, peer: theirs}, 0.06)
    return Row(case, Timing(times["nmode"]), {peer: Timing(times[peer])})


def parafac(bench: Bench, x: Any, rank: int, **options: Any) -> tuple[float, Any]:
    """TensorLy's fit and its error. A singular system is a failed start."""
    from tensorly.decomposition import parafac

    bench.tensorly()
    try:
        model, errors = parafac(x, rank, return_errors=True, **options)
    except (np.linalg.LinAlgError, RuntimeError):
        return math.inf, None
    return float(errors[-1]), model


def rank_studies(bench: Bench) -> Iterator[Row]:
    for name, rank in [("40^3", 5), ("amino", 3)]:
        case = f"select_rank {name}, 8 ranks"
        if not bench.wants(case):
            continue
        if name != "amino":
            x = bench.array(planted((40, 40, 40), rank, 0.1)[0])
        elif path := bench.data("dense/amino.npz"):
            x = bench.array(np.load(path)["X"])
        else:
            continue
        seconds, study = bench.time(lambda x=x: nmode.select_rank(x, range(1, 9)))
        peer_seconds, errors = bench.once(lambda x=x: tensorly_study(bench, x))
        peer = {"tensorly + tlviz": Timing(peer_seconds, errors[rank])}
        ours = Timing(seconds, study.rows[rank - 1].held_out_error)
        yield Row(case, ours, peer, 10, f"chose {study.best}; held-out errors at rank {rank}")


def tensorly_study(bench: Bench, x: Any) -> dict[int, float]:
    """The same study, with a tolerance far looser than TensorLy's default of 1e-8."""
    from tlviz.factor_tools import factor_match_score
    from tlviz.model_evaluation import core_consistency

    tl, host, errors = bench.tensorly(), nmode.asarray(x, "numpy"), {}
    held = np.random.default_rng(0).random(host.shape) < 0.1
    mask = bench.array(1.0 * ~held)
    for rank in range(1, 9):
        options = [{"init": "random", "random_state": start, "tol": 1e-6} for start in range(5)]
        fits = [parafac(bench, x * mask, rank, mask=mask, **each) for each in options]
        best, *others = (model for _, model in sorted(fits, key=lambda fit: fit[0]) if model)
        residual = host - nmode.asarray(tl.cp_to_tensor(best), "numpy")
        errors[rank] = float(np.linalg.norm(residual[held]) / np.linalg.norm(host[held]))
        for other in others:
            factor_match_score(best, other)
        core_consistency(parafac(bench, x, rank, init=best, tol=1e-6)[1], x)
    return errors


def tensorly_rank(bench: Bench, x: Any, lowest: int) -> int:
    """The first rank at which one of three starts is exact."""
    for rank in range(lowest, highest := nmode.max_rank_bound(tuple(x.shape))):
        options = {"init": "random", "n_iter_max": 300, "tol": 1e-9}
        if any(parafac(bench, x, rank, random_state=s, **options)[0] < 1e-5 for s in range(3)):
            return rank
    return highest


def rank_estimates(bench: Bench) -> Iterator[Row]:
    for shape, samples, tried in [((2, 2, 2), 1500, 15), ((3, 3, 3), 200, 2)]:
        if bench.wants(case := f"typical_ranks {shape}, {samples} samples"):
            seconds, shares = bench.time(
                lambda s=shape, n=samples: nmode.typical_ranks(s, samples=n, backend=bench.library)
            )
            tensors = bench.array(np.random.default_rng(0).standard_normal((tried, *shape)))
            loop, _ = bench.once(
                partial(list, map(partial(tensorly_rank, bench, lowest=min(shares)), tensors))
            )
            peer = {f"tensorly loop, scaled from {tried}": Timing(loop * samples / tried)}
            yield Row(
                case, Timing(seconds), peer, note=f"{ {r: round(p, 3) for r, p in shares.items()} }"
            )
    for shape, rank in [((8, 7, 6), 2), ((4, 4, 5), 6), ((60, 60, 60), 8)]:
        if bench.wants(case := f"estimate_rank {shape} of rank {rank}"):
            x = bench.array(planted(shape, rank)[0])
            yield timed(
                bench,
                case,
                lambda x=x: nmode.estimate_rank(x),
                "tensorly loop from the largest n-rank",
                lambda x=x: tensorly_rank(bench, x, max(unfolding_ranks(bench, x))),
            )


def symmetric_fits(bench: Bench) -> Iterator[Row]:
    from tensorly.decomposition import symmetric_parafac_power_iteration as power_iteration

    for size, ndim, rank in [(10, 3, 3), (80, 3, 8), (16, 4, 4)]:
        if bench.wants(case := f"symmetric_cp {size}^{ndim}, rank {rank}"):
            factor = np.random.default_rng(0).standard_normal((size, rank))
            x = bench.array(nmode.CPTensor(None, [factor] * ndim).to_dense())
            seconds, model = bench.time(lambda x=x, r=rank: nmode.symmetric_cp(x, r))
            bench.tensorly()
            peer_seconds, (weights, found) = bench.time(lambda x=x, r=rank: power_iteration(x, r))
            fitted = nmode.CPTensor(weights, [found] * ndim).to_dense()
            peer = Timing(peer_seconds, relative_error(x, fitted))
            yield Row(case, Timing(seconds, model.info.error), {"tensorly power iteration": peer})


def diagnostics(bench: Bench) -> Iterator[Row]:
    from tlviz import factor_tools, model_evaluation, outliers

    for name, shape, rank, dtype, order in SHAPES:
        functions = ("core_consistency", "slice_diagnostics", "factor_match")
        if not any(bench.wants(f"{function} {name}") for function in functions):
            continue
        x, model = planted(shape, rank, 0.1, dtype)
        x, model = bench.array(np.asarray(x, order=order)), model.to(bench.library)
        other = nmode.CPTensor(None, [f[:, [*range(1, rank), 0]] + 0.1 for f in model.factors])
        pair, other_pair = ((m.weights, list(m.factors)) for m in (model, other))
        bench.tensorly()
        calls = [
            (nmode.core_consistency, (x, model), model_evaluation.core_consistency, (pair, x)),
            (nmode.slice_diagnostics, (x, model), tlviz_slices, (outliers, pair, x)),
            (
                nmode.factor_match,
                (model, other),
                factor_tools.factor_match_score,
                (pair, other_pair),
            ),
        ]
        for ours, arguments, theirs, peer_arguments in calls:
            if bench.wants(case := f"{ours.__name__} {name}"):
                yield timed(
                    bench,
                    case,
                    partial(ours, *arguments),
                    "tlviz",
                    partial(theirs, *peer_arguments),
                )


def tlviz_slices(outliers: Any, pair: Any, x: Any) -> Any:
    """Without the table that `compute_outlier_info` builds."""
    import tensorly

    return outliers.compute_slabwise_sse(tensorly.cp_to_tensor(pair), x), outliers.compute_leverage(
        pair[1][0]
    )


def unfolding_ranks(bench: Bench, x: Any) -> list[int]:
    tl, linalg = bench.tensorly(), bench.backend.xp.linalg
    return [int(linalg.matrix_rank(tl.unfold(x, mode))) for mode in range(x.ndim)]


def k_rank_by_definition(bench: Bench, matrix: Any) -> int:
    rank_of, count = bench.backend.xp.linalg.matrix_rank, matrix.shape[1]
    return next(
        k
        for k in range(int(rank_of(matrix)), -1, -1)
        if all(rank_of(matrix[:, list(s)]) == k for s in combinations(range(count), k))
    )


def uniqueness_by_definition(bench: Bench, model: Any) -> tuple[int, int]:
    tl, factors, rank_of = (
        bench.tensorly(),
        list(model.factors),
        bench.backend.xp.linalg.matrix_rank,
    )
    products = (tl.tenalg.khatri_rao(factors, skip_matrix=n) for n in range(len(factors)))
    return sum(k_rank_by_definition(bench, f) for f in factors), min(map(rank_of, products))


def theory(bench: Bench) -> Iterator[Row]:
    for name, shape, rank, dtype, order in SHAPES:
        for noise, kind in [(0.0, "low"), (0.1, "full")]:
            if bench.wants(case := f"multilinear_rank {name}, {kind}"):
                x = bench.array(np.asarray(planted(shape, rank, noise, dtype)[0], order=order))
                ours, theirs = (
                    partial(nmode.multilinear_rank, x),
                    partial(unfolding_ranks, bench, x),
                )
                yield timed(bench, case, ours, "matrix_rank of unfoldings", theirs)
    for shape in [(15, 3), (6, 14), (20000, 20)]:
        if bench.wants(case := f"k_rank {shape}"):
            matrix = bench.array(np.random.default_rng(0).standard_normal(shape))
            ours, theirs = (
                partial(nmode.k_rank, matrix),
                partial(k_rank_by_definition, bench, matrix),
            )
            yield timed(bench, case, ours, "matrix_rank of subsets", theirs)
    for shape, rank in [((15, 15, 15), 3), ((6, 6, 6), 12), ((150, 150, 150), 10), ((8,) * 6, 4)]:
        if bench.wants(case := f"uniqueness {shape}, rank {rank}"):
            model = planted(shape, rank)[1].to(bench.library)
            ours, theirs = (
                partial(nmode.uniqueness, model),
                partial(uniqueness_by_definition, bench, model),
            )
            yield timed(bench, case, ours, "k-ranks and Khatri-Rao ranks", theirs)
    if bench.wants(case := "max_rank_bound"):
        yield Row(
            case,
            Timing(bench.time(partial(nmode.max_rank_bound, (3, 4, 5)), 0.01)[0]),
            note="no peer",
        )
