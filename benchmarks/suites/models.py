"""The methods and measures of CP and Tucker models, beside TensorLy and pyttb."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

import nmode
from benchmarks.harness import Bench, Row
from benchmarks.suites.algebra import INPUTS, compare, draw

BACKENDS = ("numpy", "torch")


def _last_matmul(model: Any, x: Any) -> Any:
    """The one matmul that writes all entries, which any way of making a model dense ends with."""
    xp, last = model.backend.xp, model.factors[-1]
    rows = xp.ones((math.prod(model.shape[:-1]), last.shape[1]), dtype=x.dtype)
    return lambda: rows @ last.mT


def _shared(kind: str, model: Any, dense: Any, x: Any, factors: list[Any]) -> Iterator[Any]:
    """What both kinds do, beside TensorLy's way: make the tensor dense first."""
    import tensorly as tl

    rng = np.random.default_rng(0)
    count = math.prod(model.shape) // 300
    coords = tuple(nmode.asarray(rng.integers(0, n, count), model.backend) for n in model.shape)
    yield f"{kind}.to_dense", model.to_dense, {"tensorly": dense}, _last_matmul(model, x)
    yield f"{kind}[..., 1]", lambda: model[..., 1], {"tensorly": lambda: dense()[..., 1]}
    yield f"{kind}.entries", lambda: model.entries(coords), {"tensorly": lambda: dense()[coords]}
    yield (
        f"inner({kind}, dense)",
        lambda: nmode.inner(model, x),
        {"tensorly": lambda: tl.tenalg.inner(dense(), x)},
    )
    yield (
        f"inner({kind}, {kind})",
        lambda: nmode.inner(model, model),
        {"tensorly": lambda: tl.tenalg.inner(dense(), dense())},
    )
    yield (
        f"mttkrp({kind})",
        lambda: nmode.mttkrp(model, factors, 0),
        {"tensorly": lambda: tl.tenalg.unfolding_dot_khatri_rao(dense(), (None, factors), 0)},
    )
    order = tuple(reversed(range(model.ndim)))
    yield (
        f"{kind}.transpose",
        lambda: model.transpose(order),
        {"tensorly": lambda: tl.transpose(dense(), order)},
    )
    yield f"{kind}.to", lambda: model.to(dtype="complex128"), {}


def _cp(bench: Bench, x: Any, factors: list[Any]) -> Iterator[Any]:
    tl, pair = bench.tensorly(), (factors[0][0] + 1, factors)
    model = nmode.CPTensor(*pair)
    yield from _shared("cp", model, lambda: tl.cp_to_tensor(pair), x, factors)
    yield (
        "CPTensor",
        lambda: nmode.CPTensor(*pair),
        {"tensorly": lambda: tl.cp_tensor.CPTensor(pair)},
    )
    yield "norm(cp)", lambda: nmode.norm(model), {"tensorly": lambda: tl.cp_tensor.cp_norm(pair)}
    if x.dtype in (bench.backend.xp.float32, bench.backend.xp.float64):
        signed = {"tensorly": lambda: tl.cp_tensor.cp_flip_sign(tl.cp_normalize(pair))}
        yield "cp.normalize", model.normalize, signed
    yield "cp.to_tucker", model.to_tucker, {}


def _tucker(bench: Bench, x: Any, factors: list[Any]) -> Iterator[Any]:
    tl, xp = bench.tensorly(), bench.backend.xp
    bases = [factor[:, : (len(factor) + 1) // 2] for factor in factors]
    bases = [bench.backend.contiguous(basis) for basis in bases]
    core = bench.backend.contiguous(nmode.multi_mode_product(x, bases, adjoint=True))
    model, pair = nmode.TuckerTensor(core, bases), (core, bases)
    changes = [xp.eye(rank, dtype=x.dtype) + 1 for rank in model.ranks]
    yield from _shared("tucker", model, lambda: tl.tucker_to_tensor(pair), x, factors)
    yield (
        "TuckerTensor",
        lambda: nmode.TuckerTensor(*pair),
        {"tensorly": lambda: tl.tucker_tensor.TuckerTensor(pair)},
    )
    yield (
        "norm(tucker)",
        lambda: nmode.norm(model),
        {"tensorly": lambda: tl.norm(tl.tucker_to_tensor(pair))},
    )
    yield (
        "tucker.change_basis",
        lambda: model.change_basis(changes),
        {
            "tensorly": lambda: (
                tl.tenalg.multi_mode_dot(core, changes),
                [tl.solve(m.T, basis.T).T for m, basis in zip(changes, bases, strict=True)],
            )
        },
    )


def _with_pyttb(cases: Iterator[Any], x: Any, factors: list[Any]) -> Iterator[Any]:
    """Add pyttb, which like nmode measures a CP model without making it dense."""
    import pyttb

    model, tensor = pyttb.ktensor(factors, factors[0][0] + 1), pyttb.tensor(x)
    theirs = {
        "cp.to_dense": model.full,
        "norm(cp)": model.norm,
        "inner(cp, cp)": lambda: model.innerprod(model),
        "inner(cp, dense)": lambda: model.innerprod(tensor),
        "mttkrp(cp)": lambda: model.mttkrp(factors, 0),
    }
    for name, ours, peers, *floor in cases:
        yield name, ours, peers | ({"pyttb": theirs[name]} if name in theirs else {}), *floor


def run(bench: Bench) -> Iterator[Row]:
    for label, (shape, rank, dtype, order) in INPUTS.items():
        x, small = bench.array(draw(shape, dtype, order)), math.prod(shape) < 10**4
        factors = [bench.array(draw((size, rank), dtype)) for size in shape]
        cases = _cp(bench, x, factors)
        if bench.library == "numpy" and dtype is np.float64:
            cases = _with_pyttb(cases, x, factors)
        yield from compare(bench, label, cases, small)
        yield from compare(bench, label, _tucker(bench, x, factors), small)
