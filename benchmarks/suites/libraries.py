"""The default call of every fit, small and large, beside the same call on NumPy.

No constant was tuned on these shapes. The other suites have the peers.
"""

import itertools
from collections.abc import Iterator
from functools import partial

import numpy as np

import nmode
from benchmarks import measurements, problems
from benchmarks.harness import Bench, Row, Timing
from nmode.constraints import Smooth, Sparse, Unimodal

BACKENDS = ("torch", "torch-cuda", "cupy")

SIZES = [((17, 23, 19), 3), ((93, 127, 71), 6)]
# The kind of data that each call takes, and the call.
CALLS = {
    "cp_als": ("noisy", nmode.cp_als),
    "cp_als, non-negative": ("noisy", partial(nmode.cp_als, nonnegative=True)),
    "cp_als, holes": ("holes", nmode.cp_als),
    "cp_als, entry weights": ("noisy", lambda x, r: nmode.cp_als(x, r, entry_weights=1 + abs(x))),
    "cp_als, Unimodal": ("noisy", partial(nmode.cp_als, constraints={1: Unimodal()})),
    "cp_als, Sparse": ("noisy", partial(nmode.cp_als, constraints={1: Sparse(0.001)})),
    "cp_als, Smooth": ("noisy", partial(nmode.cp_als, constraints={1: Smooth(1)})),
    "gcp, Poisson": ("counts", partial(nmode.gcp, loss="poisson")),
    "gcp, Bernoulli": ("binary", partial(nmode.gcp, loss="bernoulli")),
    "gcp, Huber": ("noisy", partial(nmode.gcp, loss="huber")),
    "hooi": ("noisy", nmode.hooi),
    "hooi, holes": ("holes", nmode.hooi),
    "nonnegative_tucker": ("noisy", nmode.nonnegative_tucker),
    "parafac2": ("noisy", nmode.parafac2),
    "coupled_cp": ("noisy", lambda x, r: nmode.coupled_cp([x, x[:, 0]], r, modes=["ijk", "il"])[0]),
    "tt_svd": ("noisy", nmode.tt_svd),
    "tt_als, holes": ("holes", nmode.tt_als),
    "split_half": ("noisy", lambda x, r: nmode.split_half(x, r).models[0][0]),
    "select_rank": ("noisy", lambda x, r: nmode.select_rank(x, [r - 1, r, r + 1]).model),
}


def _data(shape, rank: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(2027)
    a, _, c = measurements.positive_model(shape, rank, rng).factors
    peaks = np.exp(
        -((8 * np.subtract.outer(*(np.linspace(0, 1, n) for n in (shape[1], rank)))) ** 2)
    )
    model = nmode.CPTensor(None, [a, peaks, c])
    noisy, rates = measurements.noisy(model, 0.1, rng), model.to_dense()
    return {
        "noisy": noisy,
        "holes": np.where(rng.random(shape) < 0.3, np.nan, noisy),
        "counts": rng.poisson(5 * rates).astype(float),
        "binary": (rng.logistic(size=shape) < 4 * rates).astype(float),
    }


def run(bench: Bench) -> Iterator[Row]:
    for (shape, rank), (name, (kind, call)) in itertools.product(SIZES, CALLS.items()):
        if bench.wants(case := f"{name}, {problems.name(shape)}, rank {rank}"):
            x = _data(shape, rank)[kind]
            runs = (bench.time(partial(call, data, rank)) for data in (bench.array(x), x))
            ours, numpy = (Timing(seconds, model.info.error) for seconds, model in runs)
            note = f"{ours.seconds / numpy.seconds:.1f}x the time on NumPy ({numpy.error:.4g})"
            yield Row(case, ours, note=note)
