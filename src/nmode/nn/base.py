"""What the factorized layers share: parameters, their start, and taking over a dense layer's."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from nmode_backends import Device, DType

# The factors by name, each shaped as the weight of the step that applies it, or None if absent.
Shapes = Mapping[str, Sequence[int] | None]


class FactorizedLayer(nn.Module, ABC):
    """A linear layer or a convolution whose weight is held as factors."""

    # The dense layers that a class stands in for.
    replaces: ClassVar[tuple[type[nn.Module], ...]]
    bias: nn.Parameter | None
    _fan_in: int  # how many inputs each output depends on

    def _create(self, shapes: Shapes, biases: int | None, device: Device, dtype: DType) -> None:
        self._factor_names = tuple(name for name, shape in shapes.items() if shape)
        for name, shape in {**shapes, "bias": (biases,) if biases else None}.items():
            values = None if shape is None else torch.empty(shape, device=device, dtype=dtype)
            self.register_parameter(name, None if values is None else nn.Parameter(values))
        self.reset_parameters()

    @property
    @abstractmethod
    def weight(self) -> torch.Tensor:
        """The dense weight, built anew for modules that read it. Writing to it has no effect."""

    @classmethod
    @abstractmethod
    def _build(cls, dense: Any, ranks: Any) -> Self:
        """A layer with the settings of `dense`, on the meta device so that nothing is drawn."""

    def reset_parameters(self) -> None:
        """Draw factors whose product has the variance of a fresh dense layer, 1 / (3 fan_in)."""
        gain = 3 ** (-1 / len(self._factor_names))
        for name in self._factor_names:
            factor = getattr(self, name)
            bound = math.sqrt(3 * gain / math.prod(factor.shape[1:]))
            nn.init.uniform_(factor, -bound, bound)
        if self.bias is not None:
            nn.init.uniform_(self.bias, -(self._fan_in**-0.5), self._fan_in**-0.5)

    @classmethod
    def stands_for(cls, module: object) -> bool:
        """Whether `module` computes just what one of the dense layers in `replaces` does."""
        methods = ("forward", "_conv_forward")
        return any(
            isinstance(module, kind)
            and "forward" not in vars(module)
            and all(getattr(type(module), m, None) is getattr(kind, m, None) for m in methods)
            for kind in cls.replaces
        )

    @classmethod
    def _checked_weight(cls, dense: Any, name: str) -> torch.Tensor:
        """The weight of `dense` as (groups, outputs, inputs, *kernel), counted within a group."""
        if not cls.stands_for(dense):
            kinds = " or ".join(f"torch.nn.{kind.__name__}" for kind in cls.replaces)
            raise TypeError(
                f"{name} must be a {kinds} with its usual forward, got a {type(dense).__name__}"
            )
        return grouped_weight(dense, name)

    @classmethod
    def blank(cls, dense: Any, ranks: Any) -> Self:
        """A layer with no values yet, which is set up, placed and frozen as `dense` is."""
        stored = next(p for name, p in dense.named_parameters() if "weight" in name)
        layer = cls._build(dense, ranks)
        for name, parameter in list(layer.named_parameters()):
            like = dense.bias if name == "bias" else stored
            setattr(layer, name, nn.Parameter(like.new_empty(parameter.shape), like.requires_grad))
        return layer.train(dense.training)

    @classmethod
    def holding(cls, dense: Any, ranks: Any, factors: Mapping[str, torch.Tensor]) -> Self:
        """The layer that replaces `dense`, with these factors and a copy of its bias."""
        layer, values = cls.blank(dense, ranks), {**factors, "bias": dense.bias}
        with torch.no_grad():
            for name, parameter in layer.named_parameters():
                parameter.copy_(values[name].reshape(parameter.shape))
        return layer


def grouped_weight(dense: Any, name: str) -> torch.Tensor:
    """The weight of a layer as (groups, outputs, inputs, *kernel), counted within a group."""
    # Reading a parametrized weight can change the layer: spectral_norm takes a step.
    weight: torch.Tensor = (copy.deepcopy(dense) if is_parametrized(dense) else dense).weight
    if nn.parameter.is_lazy(weight) or weight.is_meta or not weight.numel():
        raise ValueError(f"{name} has no weight values yet; run or load it first")
    if not torch.isfinite(weight).all():
        raise ValueError(f"{name} has NaN or infinite weights; repair or skip it")
    return torch.unflatten(weight.detach(), 0, (getattr(dense, "groups", 1), -1))
