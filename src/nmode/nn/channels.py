"""Tucker fits of a weight's two channel modes.

A weight is (groups, outputs, inputs, *kernel). The kernel stays whole, and a rank of None leaves
a channel mode whole too, which saves its factor. A linear layer's ranks are (rank, None).
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from nmode import checks
from nmode.algebra.products import multiply_modes
from nmode.models.tucker import TuckerTensor
from nmode.nn.budget import Ranks
from nmode.nn.rank_table import RankTable, inputs_last
from nmode.tucker import hooi, hosvd
from nmode.tucker.plan import lowered
from nmode_backends import backend_of

# The ranks, and the factors by the names that the layers give them.
Factorization = tuple[Ranks, dict[str, torch.Tensor]]
Factorizations = Iterator[tuple[str, Factorization]]

# Further sweeps would lower the error by a thousandth of itself, which fine-tuning never notices.
_TOL = 1e-3


def checked_ranks(ranks: Any, shape: tuple[int, ...]) -> Ranks:
    """The two channel ranks, lowered to what a group's weight of this shape allows."""
    given = checks.one_or_more(ranks) * (1 if np.iterable(ranks) else 2)
    values = [None if rank is None else checks.integer(rank, "ranks", 1) for rank in given]
    whole = (rank is None or rank >= size for rank, size in zip(values[2:], shape[2:], strict=True))
    if len(values) != 2 and not (len(values) == len(shape) and all(whole)):
        raise ValueError(
            f"ranks must be one int, or (output rank, input rank), got {ranks}; "
            "the kernel's modes stay whole"
        )
    if len(shape) == 2:
        return min(rank for rank in (*values, *shape) if rank), None
    out_rank, in_rank, _ = lowered([*values[:2], None], [*shape[:2], math.prod(shape[2:])])
    return out_rank, in_rank


def requested_fit(weight: torch.Tensor, ranks: Any, max_error: Any) -> Factorization:
    """The fit for the arguments of `from_module`."""
    if ranks is None and max_error is None:
        raise ValueError("give the ranks, or max_error to have them chosen; got neither")
    ranks = checked_ranks(ranks, weight.shape[1:])
    if (target := checks.max_error(max_error)) is None:
        return fit_channels(weight, ranks)
    table = RankTable(weight, target)
    return fit_channels(weight, table.smallest(max_error, ranks), table)


def fit_channels(
    weight: torch.Tensor, ranks: Ranks, table: RankTable | None = None
) -> Factorization:
    """A fit that is no worse than `table` promises."""
    if ranks == (None, None):
        return ranks, {"core": weight}
    weight, all_ranks = inputs_last(weight), (*ranks, *[None] * (weight.ndim - 3))
    start = table and _truncated(weight, table.bases, all_ranks)
    if None in ranks:  # with one mode, truncation is the best fit
        model = start or hosvd(weight, all_ranks, sequential=False, batch_dims=1, progress=False)
    else:
        init = start or "auto"
        model = hooi(weight, all_ranks, init=init, tol=_TOL, batch_dims=1, progress=False)
    out_factor, in_factor = model.factors[:2]
    in_factor = None if in_factor is None else in_factor.mT
    return ranks, {"core": model.core, "out_factor": out_factor, "in_factor": in_factor}


def _truncated(weight: torch.Tensor, bases: list[Any], ranks: tuple[Any, ...]) -> TuckerTensor:
    factors = [rank and bases[mode][..., :rank] for mode, rank in enumerate(ranks)]
    adjoints = [None if factor is None else factor.mH for factor in factors]
    return TuckerTensor(multiply_modes(backend_of(weight), weight, adjoints), factors)
