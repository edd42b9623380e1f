"""The size and the error of a weight at all channel ranks, and the smallest that meet a target.

`hosvd` looks for one point that meets a target. A budget for a network needs the whole frontier of
each layer, and may leave a mode whole to save its factor.
"""

import numpy as np
import torch

from nmode.algebra.implicit import resolution
from nmode.algebra.subspace import spectrum, tails
from nmode.nn.budget import Ranks, cost_table, ranks_at
from nmode.operands.in_memory import in_memory_operand
from nmode_backends import backend_of


def inputs_last(weight: torch.Tensor) -> torch.Tensor:
    """The same weight with the kernel between the channels in memory, where it slows no matmul."""
    return weight.movedim(2, -1).contiguous().movedim(-1, 2)


class RankTable:
    """The size and the error of a weight at every pair of ranks, from one HOSVD.

    Truncating the HOSVD loses exactly the squares of the core's entries that are cut off.

    Args:
        max_error: The smallest error that will be asked for, which decides the digits needed.

    Attributes:
        bases: All singular vectors of the output mode and, for a convolution, of the input mode.
        parameters: At (i, j), for ranks (i + 1, j + 1). The last row and column stand for None.
        errors: Likewise. They include the rounding to the weight's type.
    """

    def __init__(self, weight: torch.Tensor, max_error: float = 1.0) -> None:
        backend, self.dtype, is_linear = backend_of(weight), weight.dtype, weight.ndim == 3
        with backend.fitting(weight.device):
            operand = in_memory_operand(backend, inputs_last(weight), batch_dims=1)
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
        if is_linear:
            self.errors = self.errors[:, -1:]
        self.parameters = cost_table(weight.shape, self.errors.shape)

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
        return ranks_at(np.argmin(np.where(allowed, self.parameters, np.inf)), allowed.shape)
