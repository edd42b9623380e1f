"""Tucker fits of a weight's two channel modes, and the choice of their ranks.

A weight is (groups, outputs, inputs, *kernel). The kernel stays whole, and a rank of None leaves
a channel mode whole too, which saves its factor. A linear layer's ranks are (rank, None).
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from nmode import checks
from nmode.models.tucker import TuckerTensor
from nmode.tucker import hooi, hosvd
from nmode.tucker.ranks import lowered, tails

Ranks = tuple[int | None, int | None]


def checked_ranks(ranks: Any, shape: tuple[int, ...]) -> Ranks:
    """The two channel ranks, lowered to what a group's weight of this shape allows."""
    given = list(ranks) if isinstance(ranks, list | tuple) else [ranks, ranks]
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


class Choice(NamedTuple):
    """Ranks, with the number of parameters and a bound on the relative error that they give."""

    ranks: Ranks
    parameters: int
    error: float


class RankTable:
    """The size and the error of a weight at every pair of ranks, from one HOSVD.

    Truncating the HOSVD loses exactly the squares of the core's entries that are cut off.

    Attributes:
        parameters: At (i, j), for ranks (i + 1, j + 1). The last row and column stand for None.
        errors: Likewise. They include the rounding to the weight's type.
    """

    def __init__(self, weight: torch.Tensor) -> None:
        groups, outputs, inputs, *kernel = weight.shape
        self.weight, self.is_linear = weight, not kernel
        ranks = (outputs, None if self.is_linear else inputs, *[None] * len(kernel))
        self.model = hosvd(weight, ranks, sequential=False, batch_dims=1, progress=False)
        core = self.model.core
        squares = (core.abs() / core.abs().max().clamp(min=torch.finfo(core.dtype).tiny)) ** 2
        cells = squares.sum((0, *range(3, core.ndim))).cpu().double().numpy()
        if self.is_linear:
            cells = cells.sum(axis=1, keepdims=True)
        lost = tails(cells.sum(axis=1))[:, None] + np.cumsum(tails(cells), axis=0)
        rounding = max(torch.finfo(weight.dtype).eps, 16 * torch.finfo(core.dtype).eps)
        self.errors = np.pad(np.sqrt(lost / (cells.sum() or 1)), (0, 1), "edge") + rounding
        self.errors[-1, -1] = 0

        rows, columns = (np.arange(1, size + 2) for size in cells.shape)
        out_factor, in_factor = rows * outputs, columns * inputs
        rows[-1], columns[-1], out_factor[-1], in_factor[-1] = outputs, inputs, 0, 0
        core_sizes = np.outer(rows, columns) * math.prod(kernel)
        self.parameters = groups * (core_sizes + out_factor[:, None] + in_factor)
        if self.is_linear:
            self.errors[:, :-1] = np.inf

    def _choice(self, position: Any) -> Choice:
        i, j = (int(n) for n in np.unravel_index(position, self.errors.shape))
        rows, columns = self.errors.shape
        ranks = (i + 1 if i + 1 < rows else None, j + 1 if j + 1 < columns else None)
        return Choice(ranks, int(self.parameters[i, j]), float(self.errors[i, j]))

    def frontier(self) -> list[Choice]:
        """The choices that no other beats in both size and error, from small to exact."""
        order = np.argsort(self.parameters, axis=None, kind="stable")
        errors = self.errors.ravel()[order]
        better = errors < np.minimum.accumulate(np.r_[np.inf, errors[:-1]])
        return [self._choice(position) for position in order[better]]

    def smallest(self, max_error: float, bounds: Ranks = (None, None)) -> Choice:
        """The fewest parameters that meet `max_error`, with ranks of at most `bounds`."""
        window = np.zeros(self.errors.shape, dtype=bool)
        window[: bounds[0], : bounds[1]] = True
        allowed = window & (self.errors <= max_error)
        if not allowed.any():
            raise ValueError(
                f"max_error={max_error:g} is out of reach: at these ranks and in "
                f"{self.weight.dtype}, it must be at least {self.errors[window].min():.3g}"
            )
        return self._choice(np.argmin(np.where(allowed, self.parameters, np.inf)))

    def truncated(self, ranks: Ranks) -> TuckerTensor:
        """The HOSVD at lower ranks."""
        bases = [
            None if rank is None or basis is None else basis[..., :rank]
            for rank, basis in zip(ranks, self.model.factors, strict=False)
        ]
        whole = [f if rank is None else None for rank, f in zip(ranks, self.model.factors[:2])]
        kernel = [None] * (self.weight.ndim - 3)
        core = TuckerTensor(self.model.core[:, : ranks[0], : ranks[1]], [*whole, *kernel])
        return TuckerTensor(core.to_dense(), [*bases, *kernel])


def requested_fit(
    weight: torch.Tensor, ranks: Any, max_error: Any
) -> tuple[Ranks, RankTable | None]:
    """The ranks for a user's arguments, and the table if one was needed to choose them."""
    if ranks is None and max_error is None:
        raise ValueError("give the ranks, or max_error to have them chosen; got neither")
    ranks = checked_ranks(ranks, weight.shape[1:])
    if max_error is None:
        return ranks, None
    max_error, table = checks.non_negative(max_error, "max_error"), RankTable(weight)
    return table.smallest(max_error, ranks).ranks, table


def fit_channels(
    weight: torch.Tensor, ranks: Ranks, table: RankTable | None = None
) -> tuple[Ranks, dict[str, torch.Tensor]]:
    """Return the ranks and the factors of a fit that is no worse than `table` promises."""
    if ranks == (None, None):
        return ranks, {"core": weight}
    all_ranks = (*ranks, *[None] * (weight.ndim - 3))
    if None not in ranks:
        init = table.truncated(ranks) if table else "auto"
        model = hooi(weight, all_ranks, init=init, batch_dims=1, progress=False)
    elif table:  # with one mode, truncation is the best fit
        model = table.truncated(ranks)
    else:
        model = hosvd(weight, all_ranks, batch_dims=1, progress=False)
    out_factor, in_factor = model.factors[:2]
    factors = {"core": model.core, "out_factor": out_factor}
    factors["in_factor"] = None if in_factor is None else in_factor.mT
    return ranks, factors
