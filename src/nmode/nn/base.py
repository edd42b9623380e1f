"""What the factorized layers share: parameters, their start, and taking over a dense layer's."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import nn

from nmode.nn.dense import grouped_weight
from nmode.nn.weight import READ_ONLY, LazyWeight
from nmode_backends import Device, DType

# The factors by name, each shaped as the weight of the step that applies it, or None if absent.
Shapes = Mapping[str, Sequence[int] | None]


class FactorizedLayer(nn.Module, ABC):
    """A linear layer, a convolution or an embedding whose weight is held as factors."""

    # The dense layers that a class stands in for.
    replaces: ClassVar[tuple[type[nn.Module], ...]]
    _conditions: ClassVar[str] = ""  # what else `stands_for` asks of them
    bias: nn.Parameter | None
    out_factor: nn.Parameter | None
    ranks: tuple[int | None, ...]

    def _create(self, shapes: Shapes, biases: int | None, device: Device, dtype: DType) -> None:
        self._factor_names = tuple(name for name, shape in shapes.items() if shape)
        for name, shape in {**shapes, "bias": (biases,) if biases else None}.items():
            values = None if shape is None else torch.empty(shape, device=device, dtype=dtype)
            self.register_parameter(name, None if values is None else nn.Parameter(values))
        self.reset_parameters()

    @property
    def weight(self) -> torch.Tensor:
        """The dense weight, which is read-only, and is built whenever its values are used.

        Its `shape`, `dtype` and `device` cost nothing. `weight.detach()` is an ordinary tensor.
        """
        factors = [getattr(self, name) for name in self._factor_names]
        traced = torch.compiler.is_compiling() or torch._C._get_tracing_state()
        if traced or any(type(factor) is not nn.Parameter for factor in factors):
            return self._product()  # compilers and torch.func follow plain tensors only
        learns = any(factor.requires_grad for factor in factors)
        weight: torch.Tensor = LazyWeight(self._product, self._weight_shape, factors[0], learns)
        return weight

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise AttributeError(READ_ONLY)
        super().__setattr__(name, value)

    @property
    @abstractmethod
    def _weight_shape(self) -> tuple[int, ...]: ...

    @abstractmethod
    def _product(self) -> torch.Tensor:
        """The dense weight."""

    @abstractmethod
    def _steps(self) -> list[nn.Module]:
        """Layers of torch.nn that compute `forward` one after the other."""

    @abstractmethod
    def _dense(self, weight: torch.Tensor, bias: torch.Tensor | None) -> nn.Module:
        """The layer of torch.nn that has this layer's settings, and holds these values."""

    @classmethod
    @abstractmethod
    def _build(cls, dense: Any, ranks: Any, bias: bool) -> Self:
        """A layer with the settings of `dense`, on the meta device so that nothing is drawn."""

    def _summary(self) -> str:
        """What `repr` says of the factorization."""
        return f"rank={self.rank}" if hasattr(self, "rank") else f"ranks={self.ranks}"

    def reset_parameters(self) -> None:
        """Draw factors whose product has the variance of a fresh dense layer's weight."""
        self._draw_factors()
        if self.bias is not None:
            bound = math.prod(self._weight_shape[1:]) ** -0.5
            nn.init.uniform_(self.bias, -bound, bound)

    def _draw_factors(self) -> None:
        """For a product of variance 1 / (3 fan_in)."""
        gain = 3 ** (-1 / len(self._factor_names))
        for name in self._factor_names:
            factor = getattr(self, name)
            bound = math.sqrt(3 * gain / math.prod(factor.shape[1:]))
            nn.init.uniform_(factor, -bound, bound)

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
                f"{name} must be a {kinds} with its usual forward{cls._conditions}, "
                f"got a {type(dense).__name__}"
            )
        return grouped_weight(dense, name)

    @classmethod
    def blank(cls, dense: Any, ranks: Any, bias: bool) -> Self:
        """A layer with no values yet, which is set up, placed and frozen as `dense` is."""
        stored = next(p for name, p in dense.named_parameters() if "weight" in name)
        layer = cls._build(dense, ranks, bias)
        for name, parameter in list(layer.named_parameters()):
            like = dense.bias if name == "bias" and dense.bias is not None else stored
            setattr(layer, name, nn.Parameter(like.new_empty(parameter.shape), like.requires_grad))
        return layer.train(dense.training)

    @classmethod
    def holding(cls, dense: Any, ranks: Any, factors: Mapping[str, torch.Tensor]) -> Self:
        """The layer that replaces `dense`, with these factors. They may include a new bias."""
        values: dict[str, Any] = {"bias": getattr(dense, "bias", None), **factors}
        layer = cls.blank(dense, ranks, values["bias"] is not None)
        with torch.no_grad():
            for name, parameter in layer.named_parameters():
                parameter.copy_(values[name].reshape(parameter.shape))
        return layer


def filled(
    layer: nn.Module, weight: torch.Tensor, bias: torch.Tensor | None = None, copy: bool = True
) -> nn.Module:
    """A layer of torch.nn from the meta device, with these values, frozen as they are."""
    for name, values in {"weight": weight, "bias": bias}.items():
        if values is not None:
            setattr(layer, name, as_parameter(values, values.requires_grad, copy))
    return layer


def as_parameter(values: torch.Tensor, learns: bool = True, copy: bool = True) -> nn.Parameter:
    """A parameter with a contiguous copy of the values, or on their memory."""
    data = values.detach()
    return nn.Parameter(data.clone(memory_format=torch.contiguous_format) if copy else data, learns)
