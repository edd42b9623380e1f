"""Default calls of constrained CP, beside TensorLy's `constrained_parafac`.

Errors are the roots of nmode's objective. TensorLy scales its penalties in another way, so it runs
at several strengths, and the one that does best by that objective counts.
"""

import itertools
from collections.abc import Iterator

import numpy as np

import nmode
from benchmarks import measurements
from benchmarks.harness import Bench, Row, Timing, relative_error
from nmode.constraints import Smooth, Sparse, Unimodal

BACKENDS = ("numpy",)

KINDS = {
    "unimodal": (Unimodal(), "unimodality", [True]),
    "sparse": (Sparse(0.02), "l1_reg", [1e-4, 1e-3, 1e-2, 0.1]),
    "smooth": (Smooth(10), "smoothness", [0.001, 0.01, 0.1, 1.0]),
}


def objective(x, model, constraint) -> float:
    a, b, c = (np.asarray(factor) for factor in model.factors)
    sizes = model.weights * np.linalg.norm(a, axis=0) * np.linalg.norm(c, axis=0)
    penalty = constraint.penalty(b * sizes / np.linalg.norm(x)).sum() if constraint.degree else 0
    return float(np.sqrt(relative_error(x, model.to_dense()) ** 2 + penalty))


def tensors(bench: Bench) -> Iterator[tuple[str, np.ndarray, int]]:
    rng = np.random.default_rng(7)
    for shape, rank in ((30, 100, 20), 4), ((100, 400, 60), 8):
        centres = np.linspace(0.15, 0.85, rank)
        peaks = np.exp(-(((np.linspace(0, 1, shape[1])[:, None] - centres) * 12) ** 2))
        factors = [rng.random((shape[0], rank)), peaks, rng.random((shape[2], rank))]
        x = measurements.noisy(nmode.CPTensor(None, factors), 0.1, rng)
        yield f"peaks {'x'.join(map(str, shape))}", x, rank
    if folder := bench.data("dense"):
        for name in "amino", "hangzhou_metro":
            yield name, measurements.real_set(folder, name), measurements.SETS[name][0]


def run(bench: Bench) -> Iterator[Row]:
    bench.tensorly()
    for (name, x, rank), kind in itertools.product(tensors(bench), KINDS):
        if kind == "unimodal" and x.shape[1] > 250:  # TensorLy takes minutes
            continue
        if bench.wants(case := f"CP, {kind}, {name}, rank {rank}"):
            yield compared(bench, case, x / x.std(), rank, *KINDS[kind])


def compared(bench: Bench, case: str, x, rank: int, constraint, option: str, strengths) -> Row:
    from tensorly.decomposition import constrained_parafac

    def theirs(strength) -> Timing:
        options = {option: {1: strength}, "random_state": 0}
        try:
            seconds, model = bench.once(lambda: constrained_parafac(x, rank, **options))
        except np.linalg.LinAlgError:  # the penalty has emptied a component
            return Timing(np.inf, np.inf)
        return Timing(seconds, objective(x, nmode.CPTensor(*model), constraint))

    seconds, model = bench.time(lambda: nmode.cp_als(x, rank, constraints={1: constraint}))
    peer = min(map(theirs, strengths), key=lambda timing: timing.error)
    return Row(case, Timing(seconds, objective(x, model, constraint)), {"TensorLy": peer}, 10)
