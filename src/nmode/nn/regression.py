"""A linear map between tensors whose weight is a Tucker model."""

import math
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import nn
from torch.nn import functional

from nmode import checks
from nmode.models.tucker import TuckerTensor
from nmode.nn.base import FactorizedLayer
from nmode.nn.linear import plain_linear
from nmode.tucker import hooi
from nmode.tucker.plan import checked_ranks
from nmode_backends import Device, DType

Sizes = int | Sequence[int]


class TensorRegression(FactorizedLayer):
    """y[j...] = Σ_i W[i..., j...] x[i...] + bias[j...], where W is a Tucker model.

    This is the tensor regression layer of Kossaifi et al. (2020). It replaces `Flatten` and
    `Linear`, and keeps the modes of the input apart. Leading axes of the input are a batch.

    Args:
        ranks: One for each mode of `input_shape` and then of `output_shape`, or one int for all.
            None leaves a mode whole. A rank above what the shape allows is lowered.

    Attributes:
        factor0, factor1, ...: (rank, size) for a mode of the input, (size, rank) for one of the
            output, and None for a whole mode.
        core: (product of the output ranks, product of the input ranks).
        weight: That of the `Linear` layer for flattened inputs and outputs.

    Example:
        >>> import torch, nmode.nn
        >>> layer = nmode.nn.TensorRegression((64, 7, 7), 10, ranks=(8, 3, 3, None))
        >>> layer(torch.ones(5, 64, 7, 7)).shape
        torch.Size([5, 10])
    """

    replaces = (nn.Linear,)
    core: nn.Parameter
    out_factor = None

    def __init__(
        self,
        input_shape: Sizes,
        output_shape: Sizes,
        ranks: int | Sequence[int | None],
        bias: bool = True,
        *,
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        super().__init__()
        self.input_shape = checks.sizes(input_shape, "input_shape")
        self.output_shape = checks.sizes(output_shape, "output_shape")
        sizes, inputs = self.input_shape + self.output_shape, len(self.input_shape)
        self.ranks = tuple(checked_ranks(ranks, sizes, None))
        self._core_shape = tuple(rank or size for rank, size in zip(self.ranks, sizes, strict=True))
        shapes = {
            f"factor{mode}": None if not rank else (rank, size) if mode < inputs else (size, rank)
            for mode, (rank, size) in enumerate(zip(self.ranks, sizes, strict=True))
        }
        shapes["core"] = math.prod(self._core_shape[inputs:]), math.prod(self._core_shape[:inputs])
        self._create(shapes, math.prod(self.output_shape) if bias else None, device, dtype)

    @classmethod
    def from_module(
        cls, linear: nn.Linear, input_shape: Sizes, ranks: int | Sequence[int | None]
    ) -> Self:
        """Approximate by `hooi` a trained layer whose inputs are flattened from `input_shape`.

        Example:
            >>> import torch, nmode.nn
            >>> nmode.nn.TensorRegression.from_module(torch.nn.Linear(60, 9), (3, 4, 5), 2).ranks
            (2, 2, 2, 2)
        """
        weight = cls._checked_weight(linear, "linear")[0]
        shape = checks.sizes(input_shape, "input_shape")
        if math.prod(shape) != linear.in_features:
            raise ValueError(
                f"input_shape must have the layer's {linear.in_features} entries, got {shape}"
            )
        model = hooi(weight.mT.reshape(*shape, -1), ranks, progress=False)
        factors = {
            f"factor{mode}": factor.mT if mode < len(shape) else factor
            for mode, factor in enumerate(model.factors)
            if factor is not None
        }
        return cls.holding(linear, (shape, ranks), {**factors, "core": model.core.movedim(-1, 0)})

    @classmethod
    def _build(cls, dense: Any, ranks: Any, bias: bool) -> Self:
        input_shape, ranks = ranks
        return cls(input_shape, dense.out_features, ranks, bias, device="meta")

    def _factors(self) -> tuple[list[Any], list[Any]]:
        """Those of the input's modes, and of the output's."""
        factors = [getattr(self, f"factor{mode}") for mode in range(len(self.ranks))]
        return factors[: len(self.input_shape)], factors[len(self.input_shape) :]

    @property
    def _weight_shape(self) -> tuple[int, ...]:
        return math.prod(self.output_shape), math.prod(self.input_shape)

    def _product(self) -> torch.Tensor:
        inputs, outputs = self._factors()
        factors = [None if factor is None else factor.mT for factor in inputs] + outputs
        dense = TuckerTensor(self.core.mT.reshape(self._core_shape), factors).to_dense()
        return torch.reshape(dense, self._weight_shape[::-1]).mT

    def _steps(self) -> list[nn.Module]:
        return [self._dense(self._product(), self.bias)]  # torch.nn has no product along a mode

    def _dense(self, weight: torch.Tensor, bias: torch.Tensor | None) -> nn.Module:
        flatten = nn.Flatten(-len(self.input_shape))
        return nn.Sequential(
            flatten, plain_linear(weight, bias), nn.Unflatten(-1, self.output_shape)
        )

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        inputs, outputs = self._factors()
        if input.shape[-len(inputs) :] != self.input_shape:
            raise ValueError(
                f"input must end with the shape {self.input_shape}, got {tuple(input.shape)}"
            )
        y = functional.linear(_along_modes(input, inputs).flatten(-len(inputs)), self.core)
        y = _along_modes(torch.unflatten(y, -1, self._core_shape[len(inputs) :]), outputs)
        return y if self.bias is None else y + self.bias.view(self.output_shape).to(y.dtype)

    def extra_repr(self) -> str:
        shapes = f"{self.input_shape}, {self.output_shape}"
        return f"{shapes}, ranks={self.ranks}, bias={self.bias is not None}"


def _along_modes(x: torch.Tensor, matrices: Sequence[torch.Tensor | None]) -> torch.Tensor:
    """Multiply the last axes by a matrix each. Each comes to the end in turn."""
    for matrix in matrices:
        x = x.movedim(-len(matrices), -1)
        x = x if matrix is None else functional.linear(x, matrix)
    return x
