"""Fits on a GPU, beside TensorLy on the same backend and card. Data is made on the card.

Named with `--backend torch`, the suite tries itself out on the CPU, with much shorter modes.
"""

import gc
import importlib
from collections.abc import Iterator

import numpy as np

import nmode
from benchmarks.harness import Bench, Row, Timing
from benchmarks.suites.cp_sweep import tensorly_fit

BACKENDS = ("torch-cuda", "cupy", "torch")


def sized(bench: Bench, *sizes: int) -> tuple[int, ...]:
    """The sizes for a card, or those of a trial without one."""
    return sizes if bench.on_gpu else tuple(min(n, max(int(n**0.55), 16)) for n in sizes)


def planted(bench: Bench, shape, rank: int, batch=()):
    """A float32 tensor whose `4 * rank` components fade, so that no fit of `rank` is exact."""
    rng = np.random.default_rng(0)
    weights = np.broadcast_to(0.1 ** np.linspace(0, 4, 4 * rank), (*batch, 4 * rank))
    factors = [rng.standard_normal((*batch, size, 4 * rank)) for size in sized(bench, *shape)]
    model = nmode.CPTensor(weights, factors)
    return model.to(bench.library, device=bench.device, dtype="float32").to_dense()


def start(bench: Bench, shape, rank: int):
    rng = np.random.default_rng(1)
    return [
        bench.array(rng.standard_normal((size, rank), np.float32)) for size in sized(bench, *shape)
    ]


def error(x, model, observed=None) -> float:
    residual = x - model.to_dense()
    if observed is not None:
        residual, x = residual * observed, x * observed
    return float(nmode.norm(residual) / nmode.norm(x))


def cp_sweep(bench: Bench, shape, rank: int) -> Row:
    x, factors, sweeps = planted(bench, shape, rank), start(bench, shape, rank), 30
    options = {"init": (None, factors), "accelerate": False, "tol": 0, "max_iter": sweeps}
    ours, model = bench.time(lambda: nmode.cp_als(x, rank, **options))
    theirs, peer = bench.time(lambda: tensorly_fit(bench, x, factors, sweeps))
    peers = {"TensorLy": Timing(theirs / sweeps, error(x, nmode.CPTensor(*peer)))}
    return Row("", Timing(ours / sweeps, error(x, model)), peers, 3)


def cp_answer(bench: Bench, shape, rank: int, missing: float = 0) -> Row:
    """The default fit, beside the sweeps that TensorLy needs to come within 0.3% of it."""
    x, factors = planted(bench, shape, rank), start(bench, shape, rank)
    seen = bench.array(np.random.default_rng(2).random(x.shape) > missing) if missing else None
    ours, model = bench.time(lambda: nmode.cp_als(x, rank, init=(None, factors), mask=seen))
    goal, weights = error(x, model, seen), nmode.asarray(x[0, 0, :1] * 0 + 1)
    mask = None if seen is None else nmode.asarray(seen, dtype="float32")
    init = (bench.backend.xp.concat([weights] * rank), factors)
    parafac = bench.tensorly().decomposition.parafac
    parafac(x, rank, init=init, n_iter_max=1, tol=0, mask=mask)
    total, reached, sweeps = 0.0, np.inf, 0
    while reached > 1.003 * goal and sweeps < 200:
        seconds, init = bench.once(
            lambda m=init: parafac(x, rank, init=m, n_iter_max=10, tol=0, mask=mask)
        )
        total, reached, sweeps = total + seconds, error(x, nmode.CPTensor(*init), seen), sweeps + 10
    note = f"{model.info.iterations} sweeps against {sweeps}"
    return Row("", Timing(ours, goal), {"TensorLy": Timing(total, reached)}, 1, note)


def cp_default(bench: Bench, shape, rank: int) -> Row:
    """The call with no option, whose error should be the same on each library."""
    x = planted(bench, shape, rank)
    seconds, model = bench.time(lambda: nmode.cp_als(x, rank))
    return Row("", Timing(seconds, error(x, model)), note=passes(bench, x, rank, seconds))


def passes(bench: Bench, x, rank: int, seconds: float) -> str:
    """A time in passes over the data, each one product with `rank` vectors."""
    matrix = x.reshape(x.shape[0], -1)
    rows = bench.array(np.ones((rank, x.shape[0]), np.float32))
    return f"{seconds / bench.time(lambda: rows @ matrix, 0.1)[0]:.1f} passes"


def train(bench: Bench, shape, rank: int) -> Row:
    x, peer_fit = planted(bench, shape, rank), bench.tensorly().decomposition.tensor_train
    ours, model = bench.time(lambda: nmode.tt_svd(x, rank))
    theirs, peer = bench.time(lambda: peer_fit(x, rank, svd="randomized_svd"))
    peers = {"TensorLy randomized": Timing(theirs, error(x, nmode.TTTensor(list(peer))))}
    return Row("", Timing(ours, error(x, model)), peers, 3, passes(bench, x, rank, ours))


def tucker(bench: Bench, shape, rank: int, fit=nmode.hooi) -> Row:
    x, tensorly = planted(bench, shape, rank), bench.tensorly()
    ours, model = bench.time(lambda: fit(x, rank))
    row = Row("", Timing(ours, error(x, model)), target=3 if fit is nmode.hooi else 1)
    row.note = passes(bench, x, rank, ours)
    sweeps = {} if fit is nmode.hooi else {"n_iter_max": 0}
    for name, options in [
        ("randomized", {"svd": "randomized_svd"}),
        ("random start", {"init": "random"}),
    ]:
        if fit is nmode.hooi or name == "randomized":
            seconds, peer = bench.time(
                lambda o=options: tensorly.decomposition.tucker(
                    x, rank, random_state=0, **o, **sweeps
                )
            )
            row.peers[f"TensorLy {name}"] = Timing(seconds, error(x, nmode.TuckerTensor(*peer)))
    return row


def batch(bench: Bench, count: int = 10_000, timed: int = 30) -> Row:
    (count,), shape, rank, sweeps = sized(bench, count), (16, 16, 16), 4, 30
    x, factors = planted(bench, shape, rank, (count,)), start(bench, shape, rank)
    options = {"init": (None, factors), "accelerate": False, "tol": 0, "max_iter": sweeps}
    ours, model = bench.time(lambda: nmode.cp_als(x, rank, batch_dims=1, **options))
    theirs, peers = bench.time(lambda: [tensorly_fit(bench, t, factors, sweeps) for t in x[:timed]])
    errors = [error(t, nmode.CPTensor(*peer)) for t, peer in zip(x[:timed], peers, strict=True)]
    return Row(
        "",
        Timing(ours, float(model.info.error[:timed].mean())),
        {"TensorLy loop": Timing(theirs * count / timed, float(np.mean(errors)))},
        100,
        f"the loop is timed on {timed} tensors and scaled",
    )


def sparse(bench: Bench) -> Row:
    rng, sweeps = np.random.default_rng(0), 20
    count, *shape = sized(bench, 10**7, 100_000, 30_000, 5_000)
    coords = np.stack([(size * rng.random(count) ** 3).astype(np.int64) for size in shape])
    values = rng.random(count, np.float32)
    x = nmode.SparseTensor(bench.array(coords), bench.array(values), shape)
    seconds, model = bench.time(
        lambda: nmode.cp_als(x, 16, accelerate=False, tol=0, max_iter=sweeps)
    )
    return Row("", Timing(seconds, model.info.error))


def saboteur(bench: Bench) -> Row:
    rng = np.random.default_rng(0)
    a, b = (rng.random((size, 7)) < 0.22 for size in sized(bench, 2000, 1500))
    labels = rng.integers(7, size=100)
    x = bench.array(a[:, None, labels] & b[None, :, labels])
    x = x ^ bench.array(rng.integers(100, size=x.shape, dtype=np.uint8) == 0)
    seconds, model = bench.time(lambda: nmode.saboteur(x, 7))
    return Row("", Timing(seconds, model.info.mismatches / model.info.ones))


def largest(bench: Bench, fit) -> Row:
    xp = importlib.import_module(bench.library)
    total = (xp.cuda.mem_get_info() if bench.library == "torch" else xp.cuda.Device().mem_info)[1]
    side = int((0.72 * total / 4) ** (1 / 3))
    x = planted(bench, (side + 100, side, side - 100), 32)
    seconds, model = bench.once(lambda: fit(x, 32))
    note = f"{x.nbytes / 1e9:.0f} GB, {x.nbytes / total:.0%} of the card, one cold call"
    return Row("", Timing(seconds, model.info.error), note=note)


CASES = {
    "CP sweep 1024^3, rank 32": lambda bench: cp_sweep(bench, (1024,) * 3, 32),
    "CP sweep 900x500x700, rank 16": lambda bench: cp_sweep(bench, (900, 500, 700), 16),
    "CP sweep 150x170x160x140, rank 32": lambda bench: cp_sweep(bench, (150, 170, 160, 140), 32),
    "default cp_als 800x700x600, rank 16": lambda bench: cp_default(bench, (800, 700, 600), 16),
    "cp_als 800x700x600, rank 16": lambda bench: cp_answer(bench, (800, 700, 600), 16),
    "cp_als 400x300x350, 40% missing, rank 8": lambda bench: cp_answer(
        bench, (400, 300, 350), 8, 0.4
    ),
    "hooi 900x700x800, ranks 32": lambda bench: tucker(bench, (900, 700, 800), 32),
    "hooi 150x130x140x120, ranks 16": lambda bench: tucker(bench, (150, 130, 140, 120), 16),
    "hosvd 900x700x800, ranks 32": lambda bench: tucker(bench, (900, 700, 800), 32, nmode.hosvd),
    "tt_svd 150x130x140x120, ranks 16": lambda bench: train(bench, (150, 130, 140, 120), 16),
    "CP of 10,000 tensors 16^3, rank 4, 30 sweeps": batch,
    "sparse CP, 10^7 entries, rank 16, 20 sweeps": sparse,
    "saboteur 2000x1500x100, k = 7": saboteur,
    "largest cp_als, rank 32": lambda bench: largest(bench, nmode.cp_als),
    "largest hooi, ranks 32": lambda bench: largest(bench, nmode.hooi),
}


def run(bench: Bench) -> Iterator[Row]:
    for case, measure in CASES.items():
        if bench.wants(case) and (bench.on_gpu or not case.startswith("largest")):
            row = measure(bench)
            row.case = case if bench.on_gpu else f"{case}, shrunk"
            yield row
            gc.collect()
            xp = importlib.import_module(bench.library)
            if bench.library == "torch":
                xp.cuda.empty_cache()
            else:
                xp.get_default_memory_pool().free_all_blocks()
