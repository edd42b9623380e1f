"""Convolutions whose weight is a Tucker or a CP model."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from functools import reduce
from operator import mul
from typing import Any, Self

import torch
from torch import nn
from torch.nn import functional

from nmode import checks
from nmode.algebra.products import row_khatri_rao
from nmode.cp import cp_als
from nmode.models.tucker import TuckerTensor
from nmode.nn.base import FactorizedLayer, Shapes, filled
from nmode.nn.channels import checked_ranks, requested_fit
from nmode.nn.dense import CONVOLUTIONS
from nmode_backends import Device, DType

Sizes = int | Sequence[int]

_CONVOLVE = (functional.conv1d, functional.conv2d, functional.conv3d)
_OPTIONS = ("stride", "padding", "dilation", "groups", "padding_mode")


class _FactorizedConv(FactorizedLayer):
    """A pointwise convolution to few channels, a spatial one, and a pointwise one back.

    Padding commutes with the first step, so only the few channels are padded.
    """

    replaces = CONVOLUTIONS
    in_channels: int
    out_channels: int
    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: str | tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    padding_mode: str

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        ranks: Any,
        *,
        stride: Sizes = 1,
        padding: str | Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        super().__init__()
        sizes = kernel_size if isinstance(kernel_size, Sequence) else [kernel_size] * 2
        if not 1 <= len(sizes) <= 3:
            raise ValueError(f"kernel_size must be an int or 1 to 3 sizes, got {kernel_size}")
        # The dense layer checks the settings and spells them out. It holds no memory.
        kind: Any = CONVOLUTIONS[len(sizes) - 1]
        dense = kind(
            checks.integer(in_channels, "in_channels", 1),
            checks.integer(out_channels, "out_channels", 1),
            [checks.integer(size, "kernel_size", 1) for size in sizes],
            *(stride, padding, dilation, groups, bias, padding_mode),
            device="meta",
        )
        for name in ("in_channels", "out_channels", "kernel_size", *_OPTIONS):
            setattr(self, name, getattr(dense, name))
        self._create(self._shapes(ranks), out_channels if bias else None, device, dtype)

    @abstractmethod
    def _shapes(self, ranks: Any) -> Shapes:
        """Check and record the ranks, and return the shapes of the factors."""

    @classmethod
    def _build(cls, dense: Any, ranks: Any, bias: bool) -> Self:
        options = {name: getattr(dense, name) for name in _OPTIONS}
        options.update(bias=bias, device="meta")
        return cls(dense.in_channels, dense.out_channels, dense.kernel_size, ranks, **options)

    @property
    def _weight_shape(self) -> tuple[int, ...]:
        return self.out_channels, self.in_channels // self.groups, *self.kernel_size

    def _dense(self, weight: torch.Tensor, bias: torch.Tensor | None, **changes: Any) -> nn.Module:
        options = {name: getattr(self, name) for name in _OPTIONS} | changes
        outputs, inputs, *kernel = weight.shape
        kind: Any = CONVOLUTIONS[len(kernel) - 1]
        options.update(bias=bias is not None, device="meta")
        return filled(kind(inputs * options["groups"], outputs, kernel, **options), weight, bias)

    def _dense_pointwise(self, matrix: torch.Tensor, bias: torch.Tensor | None = None) -> nn.Module:
        kernel = matrix.view(matrix.shape + (1,) * len(self.kernel_size))
        return self._dense(kernel, bias, stride=1, padding=0, dilation=1, padding_mode="zeros")

    def _pointwise(self, x: torch.Tensor, matrix: torch.Tensor, bias: Any = None) -> torch.Tensor:
        order = len(self.kernel_size)
        kernel = matrix.view(matrix.shape + (1,) * order)
        return _CONVOLVE[order - 1](x, kernel, bias, groups=self.groups)

    def _spatial(
        self, x: torch.Tensor, kernel: torch.Tensor, groups: int, bias: Any = None
    ) -> torch.Tensor:
        padding: Any = self.padding
        if self.padding_mode != "zeros":
            x, padding = functional.pad(x, self._margins(), self.padding_mode), 0
        convolve = _CONVOLVE[len(self.kernel_size) - 1]
        return convolve(x, kernel, bias, self.stride, padding, self.dilation, groups)

    def _margins(self) -> list[int]:
        """The padding before and after each axis, from the last axis to the first."""
        if isinstance(self.padding, str):
            spans = [d * (k - 1) for d, k in zip(self.dilation, self.kernel_size, strict=True)]
            totals = [span if self.padding == "same" else 0 for span in spans]
        else:
            totals = [2 * size for size in self.padding]
        return [side for total in reversed(totals) for side in (total // 2, total - total // 2)]

    def extra_repr(self) -> str:
        options = ", ".join(f"{name}={getattr(self, name)!r}" for name in _OPTIONS)
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, "
            f"{self._summary()}, {options}, bias={self.bias is not None}"
        )


class TuckerConv(_FactorizedConv):
    """A convolution whose weight is `core` ×_0 `out_factor` ×_1 `in_factor`^T in each group.

    This is the Tucker-2 layer of Kim et al. (2016). The arguments are those of `torch.nn.Conv2d`.

    Args:
        kernel_size: One size for each of 1 to 3 spatial axes. An int is a square in 2-D.
        ranks: (output rank, input rank) within a group, or one int for both. None leaves that
            side whole, without a factor. A rank above what the shape allows is lowered.

    Attributes:
        in_factor: (groups * input rank, in_channels / groups), or None.
        core: (groups * output rank, input rank, *kernel_size).
        out_factor: (out_channels, output rank), or None.

    Example:
        >>> import torch, nmode.nn
        >>> layer = nmode.nn.TuckerConv(16, 32, 3, ranks=(8, 4), padding="same")
        >>> layer(torch.ones(1, 16, 10, 10)).shape
        torch.Size([1, 32, 10, 10])
    """

    in_factor: nn.Parameter | None
    core: nn.Parameter
    out_factor: nn.Parameter | None

    def _shapes(self, ranks: Any) -> Shapes:
        outputs, inputs = self.out_channels // self.groups, self.in_channels // self.groups
        self.ranks = out_rank, in_rank = checked_ranks(ranks, (outputs, inputs, *self.kernel_size))
        return {
            "in_factor": (self.groups * in_rank, inputs) if in_rank else None,
            "core": (self.groups * (out_rank or outputs), in_rank or inputs, *self.kernel_size),
            "out_factor": (self.out_channels, out_rank) if out_rank else None,
        }

    @classmethod
    def from_module(
        cls, conv: nn.Module, ranks: Any = None, *, max_error: float | None = None
    ) -> Self:
        """Approximate a trained `Conv1d`, `Conv2d` or `Conv3d` by `hooi`.

        Args:
            ranks: As for the class; with `max_error`, upper bounds.
            max_error: The largest relative error of the weight. The ranks are those at which the
                truncated HOSVD meets it with the fewest parameters.

        Example:
            >>> import torch, nmode.nn
            >>> layer = nmode.nn.TuckerConv.from_module(torch.nn.Conv1d(16, 32, 5), (8, 4))
            >>> layer.core.shape
            torch.Size([8, 4, 5])
        """
        weight = cls._checked_weight(conv, "conv")
        return cls.holding(conv, *requested_fit(weight, ranks, max_error))

    def _steps(self) -> list[nn.Module]:
        steps = [] if self.in_factor is None else [self._dense_pointwise(self.in_factor)]
        if self.out_factor is None:
            return [*steps, self._dense(self.core, self.bias)]
        last = self._dense_pointwise(self.out_factor, self.bias)
        return [*steps, self._dense(self.core, None), last]

    def _product(self) -> torch.Tensor:
        core, *matrices = (
            None if part is None else part.unflatten(0, (self.groups, -1))
            for part in (self.core, self.out_factor, self.in_factor)
        )
        factors = [matrices[0], None if matrices[1] is None else matrices[1].mT]
        model = TuckerTensor(core, [*factors, *[None] * len(self.kernel_size)])
        return torch.flatten(model.to_dense(), 0, 1)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        x = input if self.in_factor is None else self._pointwise(input, self.in_factor)
        if self.out_factor is None:
            return self._spatial(x, self.core, self.groups, self.bias)
        return self._pointwise(self._spatial(x, self.core, self.groups), self.out_factor, self.bias)


class CPConv(_FactorizedConv):
    """A convolution whose weight is a sum of `rank` rank-one tensors in each group.

    This is the layer of Lebedev et al. (2015), with its one-dimensional filters merged into one
    depthwise convolution. The arguments are those of `torch.nn.Conv2d`.

    Args:
        kernel_size: One size for each of 1 to 3 spatial axes. An int is a square in 2-D.
        rank: The number of components within a group.

    Attributes:
        in_factor: (groups * rank, in_channels / groups).
        filter0, filter1, filter2: (groups * rank, size), one for each spatial axis.
        out_factor: (out_channels, rank).

    Example:
        >>> import torch, nmode.nn
        >>> layer = nmode.nn.CPConv(16, 32, (3, 3, 3), rank=12, stride=2)
        >>> layer(torch.ones(1, 16, 9, 9, 9)).shape
        torch.Size([1, 32, 4, 4, 4])
    """

    in_factor: nn.Parameter
    out_factor: nn.Parameter

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: Sizes, rank: int, **options: Any
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, rank, **options)

    def _shapes(self, ranks: Any) -> Shapes:
        self.rank = checks.integer(ranks, "rank", 1)
        channels = self.groups * self.rank
        return {
            "in_factor": (channels, self.in_channels // self.groups),
            **{f"filter{axis}": (channels, size) for axis, size in enumerate(self.kernel_size)},
            "out_factor": (self.out_channels, self.rank),
        }

    @classmethod
    def from_module(cls, conv: nn.Module, rank: int, *, tol: float = 1e-3, **options: Any) -> Self:
        """Approximate a trained `Conv1d`, `Conv2d` or `Conv3d` by `cp_als`, which gets `options`.

        Each component's weight is spread evenly over its factors, which suits fine-tuning. So does
        the loose `tol`: later sweeps gain little, through large components that cancel each other.

        Example:
            >>> import torch, nmode.nn
            >>> conv = torch.nn.Conv2d(4, 6, 3)
            >>> _ = torch.nn.init.ones_(conv.weight)
            >>> torch.allclose(nmode.nn.CPConv.from_module(conv, 1).weight, conv.weight)
            True
        """
        weight = cls._checked_weight(conv, "conv")
        options = {"starts": 1, "tol": tol, **options}
        model = cp_als(weight.squeeze(0), rank, batch_dims=int(len(weight) > 1), **options)
        share = model.weights[..., None, :] ** (1 / len(model.factors))
        out_factor, *others = (factor * share for factor in model.factors)
        in_factor, *filters = (torch.where(share > 0, part, _seeds(part)) for part in others)
        factors = {f"filter{axis}": factor.mT for axis, factor in enumerate(filters)}
        return cls.holding(conv, rank, dict(factors, in_factor=in_factor.mT, out_factor=out_factor))

    def _filters(self) -> torch.Tensor:
        """Each component's spatial kernel, as (groups * rank, 1, *kernel_size)."""
        ones = (1,) * len(self.kernel_size)
        filters = (
            getattr(self, f"filter{axis}").view(-1, 1, *ones[:axis], size, *ones[axis + 1 :])
            for axis, size in enumerate(self.kernel_size)
        )
        kernels: torch.Tensor = reduce(mul, filters)
        return kernels

    def _steps(self) -> list[nn.Module]:
        return [
            self._dense_pointwise(self.in_factor),
            self._dense(self._filters(), None, groups=self.groups * self.rank),
            self._dense_pointwise(self.out_factor, self.bias),
        ]

    def _product(self) -> torch.Tensor:
        rows = row_khatri_rao(torch, [self.in_factor, self._filters().flatten(1)])
        left, right = (part.unflatten(0, (self.groups, -1)) for part in (self.out_factor, rows))
        product: torch.Tensor = left @ right
        return product.view(self.out_channels, -1, *self.kernel_size)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        x = self._pointwise(input, self.in_factor)
        x = self._spatial(x, self._filters(), self.groups * self.rank)
        return self._pointwise(x, self.out_factor, self.bias)


def _seeds(factor: torch.Tensor) -> torch.Tensor:
    """Columns for unused components, which would never get a gradient if all factors were zero."""
    draws = torch.randn(factor.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return draws.to(factor) / math.sqrt(factor.shape[-2])
