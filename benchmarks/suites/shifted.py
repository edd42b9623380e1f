"""Whole default calls of `parafac2` and `coupled_cp` beside their peers', and how they grow."""

from collections.abc import Iterator
from functools import partial

import numpy as np

import nmode
from benchmarks import problems
from benchmarks.harness import Bench, Row, Timing, peak_bytes, relative_error
from benchmarks.slices import chromatograms, planted_slices, sparse_slices, tensor_and_matrix
from examples import bikes

BACKENDS = ("numpy",)

SEED = 11  # none of the seeds on which constants were chosen


def _planted(*arguments, **options):
    return lambda: planted_slices(*arguments, seed=SEED, **options)[0]


def _runs(*arguments, **options):
    return lambda: chromatograms(*arguments, seed=SEED, **options)[0]


def _bikes():
    return [frame.to_numpy(float) for frame in bikes.load().values()]


# The data and the rank.
FREE = {
    "10 slices of about 2000x50": (_planted(10, (1500, 2500), 50, 5), 5),
    "8 slices of about 10000x40, positive spectra": (
        _planted(8, (8000, 12000), 40, 4, positive=True),
        4,
    ),
    "500 slices of about 16x20": (_planted(500, (8, 25), 20, 4), 4),
    "2000 slices of about 10x15, positive spectra": (
        _planted(2000, (5, 15), 15, 3, positive=True),
        3,
    ),
    "bikes": (_bikes, 4),
    "20 chromatograms": (_runs(), 3),
}
NONNEGATIVE = {
    "20 chromatograms": (_runs(), 3),
    "6 chromatograms of about 1000x50": (_runs(6, 1000, 50), 3),
    "100 chromatograms of about 20x20": (_runs(100, 20, 20, jitter=0.3), 3),
    "bikes": (_bikes, 4),
}
# The tensor's shape, the matrix's columns, the rank, and the cosine between components.
COUPLED = [
    ((30, 30, 30), 20, 3, 0.5),
    ((100, 100, 100), 50, 5, 0.0),
    ((100, 100, 100), 50, 5, 0.5),
    ((300, 80, 40), 200, 8, 0.5),
    ((150, 200, 120), 400, 10, 0.5),
]
GROWTH = {
    "ten times the slices": lambda n: planted_slices(1000 * n, (8, 25), 20, 4)[0],
    "ten times the rows": lambda n: planted_slices(10, (1500 * n, 2500 * n), 50, 4)[0],
    "ten times the sparse rows": lambda n: sparse_slices(20, 5000 * n, 200, 4),
}


def _error(slices, fitted) -> float:
    return relative_error(np.concatenate(slices), np.concatenate(fitted))


def _parafac2_row(bench: Bench, case: str, slices, rank: int, nonnegative: bool) -> Row:
    from matcouply.decomposition import parafac2_aoadmm

    tensorly = bench.tensorly()
    seconds, model = bench.time(lambda: nmode.parafac2(slices, rank, nonnegative=nonnegative))
    ours = Timing(seconds, _error(slices, [model[i] for i in range(len(slices))]))
    if nonnegative:
        fit = partial(parafac2_aoadmm, slices, rank, non_negative=True, random_state=0)
        seconds, peer = bench.time(fit)
        return Row(
            case, ours, {"MatCoupLy": Timing(seconds, _error(slices, peer.to_matrices()))}, 10
        )
    seconds, peer = bench.time(
        lambda: tensorly.decomposition.parafac2(slices, rank, random_state=0)
    )
    fitted = tensorly.parafac2_tensor.parafac2_to_slices(peer)
    return Row(case, ours, {"TensorLy": Timing(seconds, _error(slices, fitted))}, 5)


def _coupled_row(bench: Bench, case: str, tensors, rank: int) -> Row:
    """The inputs have norm 1, so that both minimize the same sum."""
    from tensorly.decomposition._cmtf_als import coupled_matrix_tensor_3d_factorization

    def error(models) -> float:
        dense = [nmode.CPTensor(m.weights, m.factors).to_dense() for m in models[:2]]
        return _error(*([x.ravel() for x in parts] for parts in (tensors, dense)))

    bench.tensorly()
    seconds, models = bench.time(lambda: nmode.coupled_cp(tensors, rank))
    theirs, peer = bench.time(lambda: coupled_matrix_tensor_3d_factorization(*tensors, rank))
    return Row(case, Timing(seconds, error(models)), {"TensorLy": Timing(theirs, error(peer))}, 10)


def _growth_row(bench: Bench, case: str, data) -> Row:
    fits = [partial(nmode.parafac2, data(n), 4) for n in (1, 10)]
    (small, _), (large, model) = map(bench.time, fits)
    note = f"time {large / small:.1f}x, memory {peak_bytes(fits[1]) / peak_bytes(fits[0]):.1f}x"
    return Row(case, Timing(large, model.info.error), note=note)


def run(bench: Bench) -> Iterator[Row]:
    for kind, cases in (("free", FREE), ("non-negative", NONNEGATIVE)):
        for name, (data, rank) in cases.items():
            if bench.wants(case := f"parafac2, {kind}, {name}, rank {rank}"):
                yield _parafac2_row(bench, case, data(), rank, cases is NONNEGATIVE)
    for shape, columns, rank, cosine in COUPLED:
        case = (
            f"coupled_cp {problems.name(shape)} and {columns} columns, rank {rank}, cosine {cosine}"
        )
        if bench.wants(case):
            tensors, _ = tensor_and_matrix(shape, columns, rank, seed=SEED, cosine=cosine)
            yield _coupled_row(bench, case, tensors, rank)
    for name, data in GROWTH.items():
        if bench.wants(case := f"parafac2, {name}"):
            yield _growth_row(bench, case, data)
