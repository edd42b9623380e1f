"""Tucker fits of a weight's two channel modes, and the choice of their ranks.

A weight is (groups, outputs, inputs, *kernel). The kernel stays whole, and a rank of None leaves
a channel mode whole too, which saves its factor. A linear layer's ranks are (rank, None).
"""

import math
from typing import Any

import numpy as np
import torch

from nmode import checks
from nmode.algebra.implicit import resolution
from nmode.algebra.products import multiply_modes
from nmode.models.tucker import TuckerTensor
from nmode.operands.in_memory import in_memory_operand
from nmode.tucker import hooi, hosvd
from nmode.tucker.ranks import lowered, tails
from nmode.tucker.singular import spectrum
from nmode_backends import backend_of

Ranks = tuple[int | None, int | None]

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


class RankTable:
    """The size and the error of a weight at every pair of ranks, from one HOSVD.

    Truncating the HOSVD loses exactly the squares of the core's entries that are cut off.

    Args:
        max_error: The smallest error that will be asked for, which decides the digits needed.

    Attributes:
        parameters: At (i, j), for ranks (i + 1, j + 1). The last row and column stand for None.
        errors: Likewise. They include the rounding to the weight's type.
    """

    def __init__(self, weight: torch.Tensor, max_error: float = 1.0) -> None:
        groups, outputs, inputs, *kernel = weight.shape
        backend, self.dtype, is_linear = backend_of(weight), weight.dtype, not kernel
        with backend.fitting(weight.device):
            operand = in_memory_operand(backend, _inputs_last(weight), batch_dims=1)
            tight = max_error**2 < resolution(operand.xp, operand.dtype)
            spectra = [spectrum(operand, mode, lambda _: tight) for mode in range(2 - is_linear)]
            self.bases = [vectors(squares.shape[-1]) for squares, vectors in spectra]
            core = operand.project([*self.bases, *[None] * (weight.ndim - 1 - len(self.bases))])
            shares = (operand.scale * operand.energy / operand.scale.max()) ** 2
            squares = (core.abs() ** 2).reshape(*core.shape[:3], -1).sum(-1)
            cells = backend.to_numpy((shares[:, None, None] * squares).sum(0)).astype(np.float64)
        if is_linear:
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
        if is_linear:
            self.errors, self.parameters = self.errors[:, -1:], self.parameters[:, -1:]

    def ranks_at(self, cell: Any) -> Ranks:
        """The ranks of a cell, counted row by row."""
        rows, columns = self.errors.shape
        i, j = divmod(int(cell), columns)
        return i + 1 if i + 1 < rows else None, j + 1 if j + 1 < columns else None

    def frontier(self) -> np.ndarray:
        """The cells that no other matches in both size and error, from smallest to exact."""
        cells = np.argsort(self.parameters, axis=None, kind="stable")
        errors = self.errors.flat[cells]
        cells = cells[errors < np.minimum.accumulate(np.r_[np.inf, errors[:-1]])]
        return np.extract(np.diff(self.parameters.flat[cells], append=np.inf) > 0, cells)

    def smallest(self, max_error: float, bounds: Ranks = (None, None)) -> Ranks:
        """The fewest parameters that meet `max_error`, with ranks of at most `bounds`."""
        window = np.zeros(self.errors.shape, dtype=bool)
        window[: bounds[0], : bounds[1]] = True
        allowed = window & (self.errors <= max_error)
        if not allowed.any():
            raise ValueError(
                f"max_error={max_error:g} is out of reach: at these ranks and in "
                f"{self.dtype}, it must be at least {self.errors[window].min():.3g}"
            )
        return self.ranks_at(np.argmin(np.where(allowed, self.parameters, np.inf)))

    def truncated(self, weight: torch.Tensor, ranks: Ranks) -> TuckerTensor:
        """The HOSVD of the table's weight at lower ranks."""
        pairs = zip(ranks, self.bases, strict=False)
        bases = [None if rank is None else basis[..., :rank] for rank, basis in pairs]
        bases += [None] * (weight.ndim - 1 - len(bases))
        adjoints = [None if basis is None else basis.mH for basis in bases]
        core = multiply_modes(backend_of(weight), weight, adjoints)
        return TuckerTensor(core, bases)


def _inputs_last(weight: torch.Tensor) -> torch.Tensor:
    """The same weight with the kernel between the channels in memory, where it slows no matmul."""
    return weight.movedim(2, -1).contiguous().movedim(-1, 2)


def requested_fit(
    weight: torch.Tensor, ranks: Any, max_error: Any
) -> tuple[Ranks, RankTable | None]:
    """The ranks for a user's arguments, and the table if one was needed to choose them."""
    if ranks is None and max_error is None:
        raise ValueError("give the ranks, or max_error to have them chosen; got neither")
    ranks = checked_ranks(ranks, weight.shape[1:])
    if max_error is None:
        return ranks, None
    table = RankTable(weight, checks.non_negative(max_error, "max_error"))
    return table.smallest(max_error, ranks), table


def fit_channels(
    weight: torch.Tensor, ranks: Ranks, table: RankTable | None = None
) -> tuple[Ranks, dict[str, torch.Tensor]]:
    """Return the ranks and the factors of a fit that is no worse than `table` promises."""
    if ranks == (None, None):
        return ranks, {"core": weight}
    weight, all_ranks = _inputs_last(weight), (*ranks, *[None] * (weight.ndim - 3))
    if None not in ranks:
        init = table.truncated(weight, ranks) if table else "auto"
        model = hooi(weight, all_ranks, init=init, tol=_TOL, batch_dims=1, progress=False)
    elif table:  # with one mode, truncation is the best fit
        model = table.truncated(weight, ranks)
    else:
        model = hosvd(weight, all_ranks, sequential=False, batch_dims=1, progress=False)
    out_factor, in_factor = model.factors[:2]
    factors = {"core": model.core, "out_factor": out_factor}
    factors["in_factor"] = None if in_factor is None else in_factor.mT
    return ranks, factors
