"""Whole default calls of `cp_als` and `transform`, beside the peer's default call."""

from collections.abc import Iterator

import numpy as np

import nmode
from benchmarks import problems
from benchmarks.harness import Bench, Row, Timing, peak_bytes, relative_error

BACKENDS = ("numpy", "torch")

# Shape, rank, type, memory order, and the cosine between the planted components in each mode.
CASES = [
    ((15, 15, 15), 3, np.float64, "C", 0.5),
    ((60, 1, 70, 50), 6, np.float32, "C", 0.5),
    ((4, 90, 80), 10, np.float64, "C", 0.5),
    ((7, 8, 6, 9, 7, 8), 4, np.float64, "C", 0.5),
    ((250, 240, 230), 12, np.float64, "C", 0.5),
    ((20000, 6, 5), 4, np.float64, "C", 0.0),
    ((50, 60, 70), 7, np.float64, "F", 0.5),
    ((40, 30, 50), 5, np.complex128, "C", 0.5),
    ((30, 32, 34), 50, np.float64, "C", 0.0),
    ((60, 50, 40), 1, np.float64, "C", 0.0),
    ((300, 200), 6, np.float64, "C", 0.0),
]


def _data(shape, rank: int, dtype, order: str, cosine: float) -> np.ndarray:
    x = problems.planted(shape, rank, 0.1, np.finfo(dtype).dtype.type, cosine)
    if np.issubdtype(dtype, np.complexfloating):  # a phase for each slice keeps the rank
        x = x * np.exp(1j * np.arange(shape[-1]))
    return np.asarray(x, order=order)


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

    times = bench.times({"ours": lambda: model.transform(data), "peer": least_squares}, 0.15)
    return Row(case, Timing(times["ours"]), {"TensorLy lstsq": Timing(times["peer"])})


def run(bench: Bench) -> Iterator[Row]:
    for shape, rank, dtype, order, cosine in CASES:
        for name, measure in [("cp_als", _fit_row), ("CPTensor.transform", _transform_row)]:
            case = f"{name} {problems.name(shape)}, rank {rank}, {np.dtype(dtype)}"
            case += ", Fortran order" if order == "F" else ""
            if bench.wants(case):
                yield measure(bench, case, _data(shape, rank, dtype, order, cosine), rank)
