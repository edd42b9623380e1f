"""The time of one textbook CP sweep from a given start, as a whole call divided by its sweeps."""

import math
from collections.abc import Iterator

import numpy as np

import nmode
from benchmarks import problems
from benchmarks.harness import Bench, Row, Timing, peak_bytes, relative_error

BACKENDS = ("numpy", "torch")

# Shape, rank, type, memory order, sweeps, and the target on NumPy.
CASES = [
    ((260, 210, 190), 16, np.float64, "C", 20, 3),
    ((150, 400, 170), 32, np.float32, "C", 20, 3),
    ((700, 60, 300), 24, np.float64, "F", 20, 3),
    ((60, 45, 70, 50), 16, np.float64, "C", 10, 5),
    ((20, 30, 18, 25, 32), 16, np.float32, "C", 10, 5),
    ((12, 14, 10, 13, 11, 12), 8, np.float64, "C", 10, 5),
    ((40000, 20, 16), 16, np.float64, "C", 10, 2),
    ((20, 30000, 1, 22), 16, np.float64, "C", 10, 2),
    ((3, 150, 150), 20, np.float64, "C", 100, 2),
    ((5, 201, 61), 3, np.float64, "C", 200, 2),
    ((9, 130, 47), 5, np.float64, "C", 200, 2.5),
    ((40, 50, 30), 10, np.complex128, "C", 100, 2),
]


def tensorly_fit(bench: Bench, x, start, sweeps):
    """TensorLy's plain ALS, which skips its error when tol is 0."""
    tensorly, ones = bench.tensorly(), bench.array(np.ones(start[0].shape[1]))
    init = (nmode.asarray(ones, dtype=x.dtype), list(start))
    return tensorly.decomposition.parafac(x, len(ones), init=init, n_iter_max=sweeps, tol=0)


def _peers(bench: Bench, x, start, sweeps):
    """Yield each peer's name, a call, and how to read its result."""
    data, factors = bench.array(x), [bench.array(factor) for factor in start]
    yield "TensorLy", lambda: tensorly_fit(bench, data, factors, sweeps), lambda m: (m[0], m[1])
    if bench.name == "numpy" and not np.iscomplexobj(x):
        import pyttb

        tensor, init = pyttb.tensor(x), pyttb.ktensor([factor.astype(float) for factor in start])
        options = {"init": init, "maxiters": sweeps, "stoptol": 0, "printitn": 0}
        yield (
            "pyttb",
            lambda: pyttb.cp_als(tensor, init.ncomponents, **options)[0],
            lambda model: (model.weights, model.factor_matrices),
        )


def _row(bench: Bench, case: str, x, rank: int, sweeps: int, target: float) -> Row:
    start = problems.uniform_start(x.shape, rank, dtype=x.dtype)
    data, init = bench.array(x), (None, [bench.array(factor) for factor in start])

    def fit():
        return nmode.cp_als(data, rank, init=init, accelerate=False, tol=0, max_iter=sweeps)

    seconds, model = bench.time(fit)
    row = Row(case, Timing(seconds / sweeps, relative_error(x, model.to_dense())), target=target)
    for name, work, parts in _peers(bench, x, start, sweeps):
        seconds, result = bench.time(work)
        error = relative_error(x, nmode.CPTensor(*parts(result)).to_dense())
        row.peers[name] = Timing(seconds / sweeps, error)
    if x.ndim == 3 and min(x.shape) > 50:
        matrix = bench.array(x.reshape(x.shape[0], -1))
        rows = bench.array(np.ascontiguousarray(start[0].T))
        row.note = f"{row.ours.seconds / bench.time(lambda: rows @ matrix, 0.1)[0]:.1f} matmuls"
    if bench.name == "numpy" and x.nbytes > 9e7:
        row.note += f"; memory {peak_bytes(fit) / x.nbytes:.2f}x"
    row.note = row.note.removeprefix("; ")
    return row


def run(bench: Bench) -> Iterator[Row]:
    for shape, rank, dtype, order, sweeps, target in CASES:
        case = f"CP sweep {problems.name(shape)}, rank {rank}, {np.dtype(dtype)}, {order} order"
        if bench.wants(case):
            x = problems.planted(shape, rank, dtype=np.finfo(dtype).dtype).astype(dtype, order)
            large = math.prod(shape) > 10**6 and target > 2
            yield _row(
                bench, case, x, rank, sweeps, 4 if large and bench.name == "torch" else target
            )
