"""Random models, each with the dense tensor that its definition gives."""

import numpy as np

import nmode
from tests.reference import normal

SHAPE = (2, 5, 4, 3)
MODELS = ["cp", "tucker", "tucker2", "cp batch", "tucker batch"]
KINDS = ["dense", *MODELS]


def sample(on, rng, kind, dtype=np.float64, scale=1.0):
    """A tensor of `SHAPE` on the target, and its entries on the host, in double precision."""
    batch = SHAPE[:1] if kind.endswith("batch") else ()
    sizes = SHAPE[len(batch) :]
    ranks = [3] * len(sizes) if kind.startswith("cp") else [3, 2, 4, 2][: len(sizes)]
    whole = {"dense": range(4), "tucker2": (0, 2)}.get(kind, ())
    ranks = [sizes[n] if n in whole else rank for n, rank in enumerate(ranks)]
    factors = [normal(rng, (*batch, *pair), dtype) for pair in zip(sizes, ranks, strict=True)]
    factors = [np.eye(len(f)) if n in whole else f for n, f in enumerate(factors)]
    given = [None if n in whole else on(f) for n, f in enumerate(factors)]
    modes = list(range(len(sizes)))
    if kind.startswith("cp"):
        small, inner = normal(rng, (*batch, 3), dtype) * scale, [10] * len(sizes)
        tensor = nmode.CPTensor(on(small), given)
    else:
        small, inner = normal(rng, (*batch, *ranks), dtype) * scale, [10 + n for n in modes]
        tensor = on(small) if kind == "dense" else nmode.TuckerTensor(on(small), given)
    wide = small.astype(np.result_type(dtype, np.float64))
    parts = [part for n in modes for part in (factors[n], [..., n, inner[n]])]
    return tensor, np.einsum(wide, [..., *sorted(set(inner))], *parts, [..., *modes])
