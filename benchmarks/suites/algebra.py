"""The algebra and the measures of dense arrays, beside TensorLy, pyttb and the bare operation."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial, reduce
from operator import mul
from typing import Any, NamedTuple

import numpy as np

import nmode
from benchmarks.harness import Bench, Row, Timing
from nmode.algebra.arrays import memory_order, permute_modes

BACKENDS = ("numpy", "torch")

Work = Callable[[], Any]


class Case(NamedTuple):
    """A call, the same work by each peer, and the bare matmul or copy that the work needs."""

    name: str
    ours: Work
    peers: dict[str, Work]
    floor: Work | None = None


# Name -> shape, rank, type and memory order.
INPUTS = {
    "15^3": ((15, 15, 15), 5, np.float64, "C"),
    "15^3 complex": ((15, 15, 15), 5, np.complex128, "C"),
    "9x20x12 F float32": ((9, 20, 12), 10, np.float32, "F"),
    "200x210x220": ((200, 210, 220), 16, np.float64, "C"),
    "200x210x220 F float32": ((200, 210, 220), 16, np.float32, "F"),
    "100x110x120 complex": ((100, 110, 120), 16, np.complex128, "C"),
    "200000x1x6x5": ((200_000, 1, 6, 5), 8, np.float64, "C"),
    "order 6": ((10, 11, 12, 13, 14, 15), 12, np.float64, "C"),
}


def draw(shape: tuple[int, ...], dtype: Any, order: str = "C") -> np.ndarray:
    values = np.random.default_rng(sum(shape)).random(math.prod(shape), np.finfo(dtype).dtype)
    values = values + 1j * values[::-1] if np.issubdtype(dtype, np.complexfloating) else values
    return values.reshape(shape, order=order)


def copy_of(bench: Bench, work: Work) -> Work:
    """Copying an array of the size that `work` returns. It is made in the call that warms up."""
    result = cache(lambda: bench.backend.contiguous(work()))
    return lambda: bench.backend.xp.asarray(result(), copy=True)


def matmul_of(bench: Bench, x: Any, factor: Any) -> Work:
    """One matmul of all entries of `x`, as they lie in memory, with a factor."""
    stored = permute_modes(bench.backend.xp, x, memory_order(bench.backend, x))
    return lambda: factor.mT @ stored.reshape(len(factor), -1)


def compare(bench: Bench, label: str, cases: Iterable[Any], small: bool) -> Iterator[Row]:
    """Time cases and their peers. Small calls are timed twenty at once, and must match a peer.

    Large ones must also be twice as fast as the peer, or within 1.2 times their floor.
    """
    calls, budget = (20, 0.012) if small else (1, 0.05)

    def repeated(work: Work) -> None:
        for _ in range(calls):
            work()

    for name, ours, peers, floor in (Case(*case) for case in cases):
        if not bench.wants(f"{name}, {label}"):
            continue
        works = {"ours": ours, **peers, **({"floor": floor} if floor and not small else {})}
        works = {key: partial(repeated, work) for key, work in works.items()}
        if small or floor:
            times = bench.times(works, budget)
        else:  # peers that make a model dense first are too slow to repeat so often
            times = {key: bench.time(work, budget)[0] for key, work in works.items()}
        timings = {key: Timing(seconds / calls) for key, seconds in times.items()}
        row = Row(f"{name}, {label}", timings["ours"], {peer: timings[peer] for peer in peers})
        if "floor" in times and row.ours.seconds > 1e-4:
            excess = times["ours"] / times["floor"]
            row.target = 1 if excess <= 1.2 else 2
            row.note = f"{excess:.2f}x the bare matmul or copy"
        yield row


def _by_mode(bench: Bench, x: Any, factors: list[Any], mode: int) -> Iterator[Any]:
    tl, u = bench.tensorly(), bench.backend.contiguous(factors[mode].mT)
    products = {"tensorly": lambda: tl.tenalg.mode_dot(x, u, mode)}
    mttkrps = {"tensorly": lambda: tl.tenalg.unfolding_dot_khatri_rao(x, (None, factors), mode)}
    if bench.library == "numpy" and x.dtype.kind == "f":
        import pyttb

        tensor = pyttb.tensor(x)
        products["pyttb"] = lambda: tensor.ttm(u, mode)
        mttkrps["pyttb"] = lambda: tensor.mttkrp(factors, mode)
    floor = matmul_of(bench, x, factors[mode])
    yield f"mode_product {mode}", lambda: nmode.mode_product(x, u, mode), products, floor
    yield f"mttkrp {mode}", lambda: nmode.mttkrp(x, factors, mode), mttkrps, floor


def _contractions(bench: Bench, x: Any, factors: list[Any]) -> Iterator[Any]:
    tl, vector, y = bench.tensorly(), factors[-2][:, 0], x + 1
    for mode in (0, x.ndim - 2, x.ndim - 1):
        yield from _by_mode(bench, x, factors, mode)
    yield (
        "mode_product with a vector",
        lambda: nmode.mode_product(x, vector, -2),
        {"tensorly": lambda: tl.tenalg.mode_dot(x, vector, x.ndim - 2)},
        matmul_of(bench, x, factors[-2][:, :1]),
    )
    yield (
        "multi_mode_product",
        lambda: nmode.multi_mode_product(x, factors, adjoint=True),
        {"tensorly": lambda: tl.tenalg.multi_mode_dot(x, factors, transpose=True)},
        matmul_of(bench, x, factors[0]),
    )
    yield "norm", lambda: nmode.norm(x), {"tensorly": lambda: tl.norm(x)}
    yield "inner", lambda: nmode.inner(x, y), {"tensorly": lambda: tl.tenalg.inner(x, y)}


def _rearrangements(bench: Bench, x: Any) -> Iterator[Any]:
    tl, shape, index = bench.tensorly(), tuple(x.shape), (0,) * (x.ndim - 1)
    matrix = tl.unfold(x, 1)
    copy, unfold = copy_of(bench, lambda: x), partial(nmode.unfold, x, 1, order="C")
    yield "unfold", unfold, {"tensorly": lambda: tl.unfold(x, 1)}, copy
    columns = [mode for mode in reversed(range(x.ndim)) if mode != x.ndim - 1]
    yield (
        "unfold, Kolda's order",
        lambda: nmode.unfold(x, -1),
        {"tensorly": lambda: tl.base.matricize(x, x.ndim - 1, columns)},
        copy,
    )
    yield (
        "fold",
        lambda: nmode.fold(matrix, 1, shape, order="C"),
        {"tensorly": lambda: tl.fold(matrix, 1, shape)},
    )
    yield "slices", lambda: nmode.slices(x, 1), {"tensorly": lambda: list(tl.moveaxis(x, 1, 0))}
    yield (
        "fiber",
        lambda: nmode.fiber(x, 0, index),
        {"tensorly": lambda: tl.moveaxis(x, 0, -1)[index]},
    )


def _products(bench: Bench, x: Any, factors: list[Any]) -> Iterator[Any]:
    tenalg, vectors = bench.tensorly().tenalg, [factor[:, 0] for factor in factors]
    pair = [bench.backend.contiguous(factor[:200]) for factor in factors[-2:]]
    for name, given in [("khatri_rao", factors[1:]), ("kronecker", pair), ("outer", vectors)]:
        ours, theirs = getattr(nmode, name), getattr(tenalg, name)
        work = partial(ours, given)
        yield name, work, {"tensorly": partial(theirs, given)}, copy_of(bench, work)
    bare = partial(reduce, mul, [x] * 3)
    yield "hadamard", partial(nmode.hadamard, [x] * 3), {"x * x * x": bare}, bare


def _structure(bench: Bench, size: int, ndim: int) -> Iterator[Any]:
    xp, x = bench.backend.xp, bench.array(draw((size,) * ndim, np.float64))
    orders = list(itertools.permutations(range(ndim)))
    values, symmetric = x[(0,) * (ndim - 1)], nmode.symmetrize(x)
    diagonal, positions = nmode.diagonal_tensor(values, ndim), (xp.arange(size),) * ndim

    def assigned() -> Any:
        zeros = xp.zeros(x.shape, dtype=x.dtype)
        zeros[positions] = values
        return zeros

    yield (
        "symmetrize",
        lambda: nmode.symmetrize(x),
        {"all permutations": lambda: sum(xp.permute_dims(x, o) for o in orders) / len(orders)},
    )
    yield (
        "is_symmetric",
        lambda: nmode.is_symmetric(symmetric),
        {
            "allclose for each swap": lambda: all(
                xp.allclose(symmetric, symmetric.swapaxes(n, n + 1)) for n in range(ndim - 1)
            )
        },
    )
    yield (
        "diagonal_tensor",
        lambda: nmode.diagonal_tensor(values, ndim),
        {"zeros and assignment": assigned},
    )
    yield (
        "is_diagonal",
        lambda: nmode.is_diagonal(diagonal),
        {"rebuild and compare": lambda: bool(xp.all(diagonal == assigned()))},
    )


def run(bench: Bench) -> Iterator[Row]:
    for label, (shape, rank, dtype, order) in INPUTS.items():
        x = bench.array(draw(shape, dtype, order))
        factors = [bench.array(draw((size, rank), dtype)) for size in shape]
        cases = _contractions(bench, x, factors), _rearrangements(bench, x)
        cases = itertools.chain(*cases, _products(bench, x, factors))
        yield from compare(bench, label, cases, small=math.prod(shape) < 10**4)
    for size, ndim in [(15, 3), (150, 3), (40, 4)]:
        yield from compare(bench, f"{size}^{ndim}", _structure(bench, size, ndim), size == 15)
