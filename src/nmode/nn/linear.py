"""Factorized linear layers: what they share, and the one of low rank."""

from typing import Any, Self

import torch
from torch import nn
from torch.nn import functional

from nmode import checks
from nmode.nn.base import FactorizedLayer, filled
from nmode.nn.channels import requested_fit
from nmode.nn.dense import is_transposed_linear
from nmode_backends import Device, DType


class FactorizedLinear(FactorizedLayer):
    """A stand-in for `torch.nn.Linear`."""

    replaces = (nn.Linear,)

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.in_features = checks.integer(in_features, "in_features", 1)
        self.out_features = checks.integer(out_features, "out_features", 1)

    @classmethod
    def stands_for(cls, module: Any) -> bool:
        if not is_transposed_linear(module):
            return super().stands_for(module)
        # The class is known only by its name, so its forward is tried on one input.
        weight, bias = module.weight.detach(), getattr(module, "bias", None)
        x = torch.arange(len(weight), device=weight.device).cos().to(weight.dtype)[None]
        with torch.no_grad():
            y, expected = module.forward(x), functional.linear(x, weight.mT, bias)
        return weight.is_meta or not (y - expected).norm() > 0.02 * expected.norm()

    @staticmethod
    def _features(dense: Any) -> tuple[int, int]:
        is_transposed = is_transposed_linear(dense)
        return dense.weight.shape if is_transposed else (dense.in_features, dense.out_features)

    @property
    def _weight_shape(self) -> tuple[int, ...]:
        return self.out_features, self.in_features

    def _dense(self, weight: torch.Tensor, bias: torch.Tensor | None) -> nn.Module:
        return plain_linear(weight, bias)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, {self._summary()}, bias={self.bias is not None}"


class LowRankLinear(FactorizedLinear):
    """`torch.nn.Linear` with the weight `out_factor @ core`, applied one matrix at a time.

    Attributes:
        core: (rank, in_features).
        out_factor: (out_features, rank).

    Example:
        >>> import torch, nmode.nn
        >>> layer = nmode.nn.LowRankLinear(64, 32, rank=4)
        >>> layer(torch.ones(5, 64)).shape
        torch.Size([5, 32])
    """

    core: nn.Parameter
    out_factor: nn.Parameter

    def __init__(
        self,
        in_features: int,
        out_features: int,
        rank: int,
        bias: bool = True,
        *,
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        super().__init__(in_features, out_features)
        self.rank = min(checks.integer(rank, "rank", 1), self.in_features, self.out_features)
        self.ranks = self.rank, None
        shapes = {"core": (self.rank, in_features), "out_factor": (out_features, self.rank)}
        self._create(shapes, out_features if bias else None, device, dtype)

    @classmethod
    def from_module(
        cls, linear: nn.Module, rank: int | None = None, *, max_error: float | None = None
    ) -> Self:
        """Approximate a trained layer by the truncated singular value decomposition.

        Args:
            linear: A `torch.nn.Linear`, or the `Conv1D` of Hugging Face's GPT models.
            rank: The rank; with `max_error`, an upper bound on it.
            max_error: The largest relative error of the weight. The lowest such rank is taken.

        Example:
            >>> import torch, nmode.nn
            >>> linear = torch.nn.Linear(8, 6)
            >>> _ = torch.nn.init.ones_(linear.weight)
            >>> nmode.nn.LowRankLinear.from_module(linear, max_error=0.01).rank
            1
        """
        weight = cls._checked_weight(linear, "linear")
        rank = None if rank is None else checks.integer(rank, "rank", 1)
        return cls.holding(linear, *requested_fit(weight, rank, max_error))

    @classmethod
    def _build(cls, dense: Any, ranks: Any, bias: bool) -> Self:
        return cls(*cls._features(dense), ranks[0], bias, device="meta")

    def _product(self) -> torch.Tensor:
        return self.out_factor @ self.core

    def _steps(self) -> list[nn.Module]:
        return [plain_linear(self.core, None), plain_linear(self.out_factor, self.bias)]

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return functional.linear(functional.linear(input, self.core), self.out_factor, self.bias)


def plain_linear(weight: torch.Tensor, bias: torch.Tensor | None, copy: bool = True) -> nn.Module:
    """A `torch.nn.Linear` with these values."""
    outputs, inputs = weight.shape
    return filled(nn.Linear(inputs, outputs, bias is not None, device="meta"), weight, bias, copy)
