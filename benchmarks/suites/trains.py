"""Tensor trains: the TT-SVD, rounding, cross approximation and layers, beside their peers."""

import functools
import operator

import numpy as np

import nmode
from benchmarks.harness import Row, Timing, peak_bytes, relative_error

BACKENDS = ("numpy", "torch")

SHAPES = [(56,) * 4, (25,) * 5, (10,) * 7, (6,) * 9, (4,) * 12, (2,) * 24]


def run(bench):
    if bench.name == "numpy":
        yield from svd_rows(bench)
        yield from rounding_rows(bench)
        yield from cross_rows(bench)
    else:
        yield from layer_rows(bench)


def train_of(cores):
    """The model of cores whose outer axes of size 1 are left out."""
    first, *middle, last = cores
    return nmode.TTTensor([first[None], *middle, last[..., None]])


def svd_problems(shape):
    """Each is a name, a function that makes the data, and the ranks or else the error."""

    def planted(rank, noise):
        x = nmode.TTTensor.random(shape, rank, seed=1).to_dense()
        return x + noise * np.random.default_rng(2).standard_normal(shape) if noise else x

    def smooth():
        grids = np.ix_(*[np.linspace(0, 1, size) * (1 + n) ** -0.5 for n, size in enumerate(shape)])
        return 1 / (0.1 + sum(grids))

    yield "rank 16, 1% noise", lambda: planted(16, 0.01), 16, None
    yield "rank 8, exact", lambda: planted(8, 0), 8, None
    yield "smooth, to 1e-6", smooth, None, 1e-6


def svd_rows(bench):
    import pytensorlab

    for shape in SHAPES:
        for name, make, rank, target in svd_problems(shape):
            if not bench.wants(case := f"tt_svd {shape[0]}^{len(shape)}, {name}"):
                continue
            ours = functools.partial(nmode.tt_svd, x := make(), rank, max_error=target)
            model = ours()
            theirs = functools.partial(pytensorlab.tt_eig, x, rank and model.ranks, target)
            times, peer = bench.times({"ours": ours, "peer": theirs}), train_of(theirs().cores)
            errors = [relative_error(x, train.to_dense()) for train in (model, peer)]
            note = f"memory {peak_bytes(ours) / x.nbytes:.2f}x the data"
            note += f"; size {model.nbytes / peer.nbytes:.2f}x the peer's"
            timing = Timing(times["ours"], errors[0])
            yield Row(case, timing, {"tt_eig": Timing(times["peer"], errors[1])}, 2, note)
        if bench.wants(case := f"TensorLy's TT-SVD {shape[0]}^{len(shape)}"):
            x, tensorly = next(svd_problems(shape))[1](), bench.tensorly()
            seconds, model = bench.time(functools.partial(nmode.tt_svd, x, 16))
            theirs = functools.partial(tensorly.decomposition.tensor_train, x, [1, *model.ranks, 1])
            slow, peer = bench.once(theirs)
            peers = {"tensorly": Timing(slow, relative_error(x, peer.to_tensor()))}
            yield Row(case, Timing(seconds, model.info.error), peers, 30)


def sums_of_eight(shape, rank):
    """Each is a name, eight trains, and the error to round their sum to."""
    draws = [nmode.TTTensor.random(shape, rank, seed=seed) for seed in range(8)]
    near = [
        nmode.TTTensor([a + 1e-9 * b for a, b in zip(draws[0].cores, draw.cores, strict=True)])
        for draw in draws
    ]
    yield "multiples of one", [draws[0] * (1 + n) for n in range(8)], 1e-10
    yield "nearly equal", near, 1e-6
    yield "falling weights", [draw * 1e-3**n for n, draw in enumerate(draws)], 1e-5
    yield "unrelated, no rank falls", draws, 1e-6


def rounding_rows(bench):
    import teneva
    import tntorch
    import torch
    import torchtt

    for shape, rank in [((50,) * 10, 20), ((10,) * 30, 20), ((100,) * 6, 10)]:
        for name, terms, target in sums_of_eight(shape, rank):
            if not bench.wants(case := f"round {shape[0]}^{len(shape)}, 8 x {rank}, {name}"):
                continue
            x = functools.reduce(operator.add, terms)
            tensors = [torch.from_numpy(core) for core in x.cores]
            works = {
                "ours": lambda x=x, e=target: x.round(max_error=e).cores,
                "teneva": lambda x=x, e=target: teneva.truncate(list(x.cores), e),
                "tntorch": lambda t=tensors, e=target, way="eig" if target > 1e-7 else "svd": (
                    tntorch.round_tt(tntorch.Tensor(list(t)), eps=e, algorithm=way).cores
                ),
                "torchtt": lambda t=tensors, e=target: torchtt.TT(list(t)).round(e).cores,
            }
            timings, ranks = {}, {}
            for who, work in works.items():
                seconds, cores = bench.time(work)
                y = nmode.TTTensor([np.asarray(core) for core in cores])
                timings[who] = Timing(seconds, float(nmode.norm(x - y) / nmode.norm(x)))
                ranks[who] = max(y.ranks)
            yield Row(case, timings.pop("ours"), timings, 5, f"ranks {ranks}")


def functions(order):
    """Each is a name, a function of (order, n) points in the unit cube, and the error to reach."""
    weights = np.linspace(0.5, 1.5, order)
    yield "sine of a sum", lambda t: np.sin(weights @ t), 1e-10
    yield "1 / (1 + sum)", lambda t: 1 / (1 + weights @ t), 1e-6
    yield "distance", lambda t: np.sqrt(1 + weights @ t**2), 1e-8
    yield "Rosenbrock", lambda t: np.sum(100 * (t[1:] - t[:-1] ** 2) ** 2 + t[1:], axis=0), 1e-8
    yield (
        "Ackley",
        lambda t: (
            20 * np.exp(-4 * np.sqrt(np.mean((t - 0.4) ** 2, axis=0)))
            + np.exp(np.mean(np.cos(20 * t), axis=0))
        ),
        1e-6,
    )


def cross_rows(bench, size=16):
    """teneva grows ranks from 1 until 1,000 entries accept its train; they count as its calls."""
    import teneva

    for order in (20, 50, 100):
        for name, function, target in functions(order):
            if not bench.wants(case := f"tt_cross {size}^{order}, {name}"):
                continue
            shape, calls, rng = (size,) * order, [0], np.random.default_rng(7)
            seen, held = rng.integers(size, size=(2, order, 1000))

            def counted(coords, function=function, calls=calls):
                calls[0] += coords.shape[1]
                return function(coords / (size - 1))

            def ours(shape=shape, f=counted, target=target):
                return nmode.tt_cross(f, shape, max_error=target)

            def theirs(shape=shape, f=counted, target=target, seen=seen):
                start = teneva.rand(list(shape), 1, seed=0)
                check = {"I_vld": seen.T, "y_vld": f(seen), "e_vld": target}
                return nmode.TTTensor(teneva.cross(lambda c: f(c.T), start, nswp=15, **check))

            timings, counts = [], []
            for work in (ours, theirs):
                calls[0] = 0
                fitted = work().entries(held)
                counts.append(calls[0])
                timings.append(Timing(bench.time(work)[0], relative_error(counted(held), fitted)))
            note = f"{counts[0]:,} entries, {counts[0] / counts[1]:.2f}x the peer's"
            yield Row(case, timings[0], {"teneva": timings[1]}, 2, note)


def layer_rows(bench):
    """Forward and backward, in single precision, with the same reshaping and ranks."""
    import tltorch
    import torch

    def step(layer, x):
        y = layer(x)
        y.backward(torch.ones_like(y))

    def row(case, ours, peers, x):
        works = {k: functools.partial(step, v, x) for k, v in {"ours": ours, **peers}.items()}
        timings = {name: Timing(seconds) for name, seconds in bench.times(works).items()}
        return Row(case, timings.pop("ours"), timings, 1.5)

    bench.tensorly()
    for inputs, outputs, rank in [(1024, 1024, 8), (768, 3072, 16), (4096, 4096, 16)]:
        for batch in (32, 512):
            if bench.wants(case := f"TTLinear {inputs} to {outputs}, rank {rank}, batch {batch}"):
                ours = nmode.nn.TTLinear(inputs, outputs, rank)
                settings = ours.column_shape, ours.row_shape, True, "blocktt", [1, *ours.ranks, 1]
                peers = {
                    way: tltorch.FactorizedLinear(*settings, implementation=way)
                    for way in ("factorized", "reconstructed")
                }
                yield row(case, ours, peers, torch.randn(batch, inputs, requires_grad=True))
    for rows, width, rank in [(32000, 512, 16), (10**6, 64, 16), (50000, 768, 32)]:
        for count in (256, 4096):
            if bench.wants(case := f"TTEmbedding {rows} x {width}, rank {rank}, {count} indices"):
                ours = nmode.nn.TTEmbedding(rows, width, rank)
                peer = tltorch.FactorizedEmbedding(
                    rows, width, False, 3, ours.row_shape, ours.column_shape, "blocktt", rank
                )
                yield row(case, ours, {"tltorch": peer}, torch.randint(rows, (count,)))
