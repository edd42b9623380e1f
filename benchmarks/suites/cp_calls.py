"""Whole default calls of `cp_als` and `transform`, beside the peer's default call."""

from collections.abc import Iterator

import numpy as np

import nmode
from benchmarks import problems
from benchmarks.harness import Bench, Row, Timing, peak_bytes, relative_error

BACKENDS = ("numpy", "torch")

CASES = [
    ((15, 15, 15), 3, np.float64),
    ((60, 1, 70, 50), 6, np.float32),
    ((4, 90, 80), 10, np.float64),
    ((7, 8, 6, 9, 7, 8), 4, np.float64),
    ((250, 240, 230), 12, np.float64),
]


def _fit_row(bench: Bench, case: str, x, rank: int) -> Row:
    data, parafac = bench.array(x), bench.tensorly().decomposition.parafac
    seconds, model = bench.time(lambda: nmode.cp_als(data, rank))
    row = Row(case, Timing(seconds, relative_error(x, model.to_dense())), target=2)
    # Its default SVD start is slower on large tensors, and a random one ends higher more often.
    for init in ("random",) if x.size > 10**6 else ("svd", "random"):
        seconds, peer = bench.time(lambda i=init: parafac(data, rank, init=i, random_state=0))
        error = relative_error(x, nmode.CPTensor(*peer).to_dense())
        row.peers[f"TensorLy {init}"] = Timing(seconds, error)
    if bench.name == "numpy" and x.nbytes > 1e8:
        row.note = f"memory {peak_bytes(lambda: nmode.cp_als(x, rank)) / x.nbytes:.2f}x"
    return row


def _transform_row(bench: Bench, case: str, x, rank: int) -> Row:
    data, tensorly = bench.array(x), bench.tensorly()
    model = nmode.cp_als(data, rank, tol=0, max_iter=5)

    def least_squares():
        design = tensorly.tenalg.khatri_rao(model.factors, model.weights, skip_matrix=0)
        return tensorly.lstsq(design, tensorly.unfold(data, 0).T)[0].T

    peers = {"TensorLy lstsq": Timing(bench.time(least_squares)[0])}
    return Row(case, Timing(bench.time(lambda: model.transform(data))[0]), peers)


def run(bench: Bench) -> Iterator[Row]:
    for shape, rank, dtype in CASES:
        for name, measure in [("cp_als", _fit_row), ("CPTensor.transform", _transform_row)]:
            case = f"{name} {problems.name(shape)}, rank {rank}, {np.dtype(dtype)}"
            if bench.wants(case):
                yield measure(bench, case, problems.planted(shape, rank, 0.1, dtype, 0.5), rank)
