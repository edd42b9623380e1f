"""Sparse tensors against GenTen, pyttb, SciPy and pydata/sparse.

Fits are timed as whole calls: their set-up and their default start count.
"""

from collections.abc import Iterator
from functools import partial
from unittest import mock

import numpy as np

import nmode
from benchmarks.genten import time_genten
from benchmarks.harness import Row, Timing
from nmode_backends.kernels import postponed

BACKENDS = ("numpy", "torch")
RANK, SWEEPS = 16, 20

# Shapes and numbers of draws, or the path of a data set.
CP_CASES = {
    "order 3, 1e5": ((3000, 2000, 1000), 10**5),
    "order 4, 1e5": ((2000, 1000, 500, 100), 10**5),
    "order 5, 1e5": ((1000, 800, 500, 100, 20), 10**5),
    "long modes, 1e5": "formats/splatt/med.tns.gz",
    "a size-1 mode and one below the rank, 1e5": ((3000, 1, 2000, 5), 10**5),
    "order 6, 1e5": ((60,) * 6, 10**5),
    "a mostly empty mode, 1e5": ((150_000, 100, 100), 10**5),
    "Uber, 3e5": "sparse/uber_5way.tns.gz",
    "order 3, 1e6": ((30_000, 20_000, 10_000), 10**6),
    "order 5, 1e6": ((5000, 4000, 3000, 200, 50), 10**6),
    "order 3, 1e7": ((100_000, 50_000, 20_000), 10**7),
}
TUCKER_CASES = {
    "order 3, 1e5": ((500, 400, 300), 10**5),
    "order 4, 1e5": ((80, 70, 60, 50), 10**5),
    "Enron, 3e4": "sparse/enron_daily.tns.gz",
}


def skewed_entries(shape, count):
    """Unsorted entries with repeats; a tenth of each mode's indices gets nearly half of them."""
    rng = np.random.default_rng(0)
    coords = [rng.permutation(size)[(size * rng.random(count) ** 3).astype(int)] for size in shape]
    return np.stack(coords), rng.random(count)


def tensors(bench, title, cases):
    """The wanted cases: their names, and their tensors on the host and on the backend."""
    for name, source in cases.items():
        if not bench.wants(case := f"{title}, {name}"):
            continue
        if not isinstance(source, str):
            x = nmode.SparseTensor(*skewed_entries(*source), source[0])
        elif path := bench.data(source):
            x = nmode.read_tensor(path).to(dtype="float64")
        else:
            continue
        yield case, x, x.to(bench.library, device=bench.device)


def to_pyttb(x):
    import pyttb

    return pyttb.sptensor(x.coords.T, x.values[:, None], x.shape)


def timed_fit(bench, fit):
    seconds, model = bench.time(fit)
    return Timing(seconds, model.info.error)


def cp_rows(bench):
    for case, x, ours in tensors(bench, "sparse cp_als", CP_CASES):
        genten = time_genten(x.coords, x.values, x.shape, RANK, SWEEPS)
        timing = timed_fit(bench, partial(nmode.cp_als, ours, RANK, tol=0, max_iter=SWEEPS))
        yield Row(case, timing, {"GenTen": Timing(*genten)} if genten else {}, target=2)


def cp_rows_without_numba(bench):
    import pyttb

    cases = {name: CP_CASES[name] for name in ("order 3, 1e5", "order 5, 1e5")}
    for case, x, ours in tensors(bench, "sparse cp_als without Numba", cases):
        with mock.patch.object(postponed, "has_numba", return_value=False):
            timing = timed_fit(bench, partial(nmode.cp_als, ours, RANK, tol=0, max_iter=SWEEPS))
        peer = partial(pyttb.cp_als, to_pyttb(x), RANK, stoptol=0, maxiters=SWEEPS, printitn=0)
        seconds, (_, _, output) = bench.once(peer)
        yield Row(case, timing, {"pyttb": Timing(seconds, 1 - output["fit"])}, target=3)


def tucker_rows(bench):
    import pyttb

    for case, x, ours in tensors(bench, "sparse hooi, rank 8, 5 sweeps", TUCKER_CASES):
        peer = partial(pyttb.tucker_als, to_pyttb(x), 8, stoptol=0, maxiters=5, printitn=0)
        seconds, (_, _, output) = bench.once(peer)
        timing = timed_fit(bench, partial(nmode.hooi, ours, 8, tol=0, max_iter=5))
        yield Row(case, timing, {"pyttb": Timing(seconds, 1 - output["fit"])}, target=3)
    for case, x, ours in tensors(bench, "sparse hosvd, rank 8", TUCKER_CASES):
        peer = to_pyttb(x)
        seconds, _ = bench.once(lambda peer=peer: [peer.nvecs(n, 8) for n in range(peer.ndims)])
        timing = timed_fit(bench, partial(nmode.hosvd, ours, 8))
        yield Row(case, timing, {"pyttb nvecs": Timing(seconds)}, note="the peer forms no core")


def completion_rows(bench):
    if bench.wants(case := "sparse completion, 150^3, 1% observed, rank 4, 20 sweeps"):
        rng, shape = np.random.default_rng(0), (150,) * 3
        dense = nmode.CPTensor(None, [rng.standard_normal((n, 4)) for n in shape]).to_dense()
        mask = rng.random(shape) < 0.01
        x = nmode.SparseTensor(np.nonzero(mask), bench.array(dense[mask]), shape, fill_value=np.nan)
        fit = partial(nmode.cp_als, rank=4, tol=0, max_iter=SWEEPS)
        baseline = timed_fit(bench, partial(fit, bench.array(dense), mask=mask))
        yield Row(case, timed_fit(bench, partial(fit, x)), {"cp_als with a mask": baseline})


def operations(bench, shape, count):
    """For each operation, our call and those of the peers."""
    import pyttb
    import scipy.sparse
    import sparse

    coords, values = skewed_entries(shape, count)
    host, given = nmode.SparseTensor(coords, values, shape), [*map(bench.array, (coords, values))]
    x, ttb = host.to(bench.library), to_pyttb(host)
    pydata = sparse.COO(coords, values, shape)
    rng = np.random.default_rng(1)
    factors = [rng.random((size, RANK)) for size in shape]
    model, ktensor = nmode.CPTensor(None, factors).to(bench.library), pyttb.ktensor(factors)
    wanted, cell = coords[:, : count // 100], tuple(coords[:, 0].tolist())
    core = rng.random((4, 4, 4))
    thin = [factor[:, :4].copy() for factor in factors]
    tucker = nmode.TuckerTensor(core, thin).to(bench.library)
    ttensor = pyttb.ttensor(pyttb.tensor(core), thin)
    return {
        "SparseTensor": (
            lambda: nmode.SparseTensor(*given, shape),
            {
                "pydata": lambda: sparse.COO(coords, values, shape),
                "SciPy": lambda: scipy.sparse.coo_array((values, coords), shape).sum_duplicates(),
            },
        ),
        "to_dense": (x.to_dense, {"pydata": pydata.todense, "pyttb": ttb.full}),
        "slice": (lambda: x[:, 5], {"pydata": lambda: pydata[:, 5].todense()}),
        "first-mode slice": (lambda: x[5], {"pydata": lambda: pydata[5].todense()}),
        "one entry": (lambda: x[cell], {"pydata": lambda: pydata[cell]}),
        "entries": (lambda: x.entries(wanted), {"pydata": lambda: pydata[tuple(wanted)].todense()}),
        "to": (lambda: x.to(dtype="float32"), {"pydata": lambda: pydata.astype("float32")}),
        "norm": (lambda: nmode.norm(x), {"pyttb": ttb.norm}),
        "inner, sparse": (lambda: nmode.inner(x, x), {"pydata": lambda: (pydata * pydata).sum()}),
        "inner, CP": (lambda: nmode.inner(x, model), {"pyttb": lambda: ttb.innerprod(ktensor)}),
        "inner, Tucker": (
            lambda: nmode.inner(x, tucker),
            {"pyttb": lambda: ttensor.innerprod(ttb)},
        ),
        "mttkrp": (
            lambda: nmode.mttkrp(x, model.factors, 1),
            {"pyttb": lambda: ttb.mttkrp(factors, 1)},
        ),
    }


def operation_rows(bench):
    for size, shape, count in [("1e3", (15, 15, 15), 1000), ("3e5", (400, 300, 200), 3 * 10**5)]:
        for name, (ours, peers) in operations(bench, shape, count).items():
            if bench.wants(case := f"sparse operation: {name}, {size}"):
                for call in peers.values():
                    call()  # pydata/sparse compiles on first use
                times = bench.times({"nmode": ours, **peers}, 0.05)
                timings = {who: Timing(seconds) for who, seconds in times.items()}
                yield Row(case, timings.pop("nmode"), timings)


def run(bench) -> Iterator[Row]:
    for rows in (cp_rows, cp_rows_without_numba, tucker_rows, completion_rows, operation_rows):
        yield from rows(bench)
