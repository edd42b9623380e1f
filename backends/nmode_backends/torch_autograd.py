"""Hooks a gradient written against the Array API into autograd."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from nmode_backends.base import Pullback
from nmode_backends.torch_precision import full_precision


def eagerly(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, hidden from `torch.compile`: a fit branches on values, so it cannot be traced."""
    if torch._C._are_functorch_transforms_active():
        raise NotImplementedError(
            "nmode's fits do not run under torch.func; use torch.autograd for their gradients, "
            "and batch_dims in place of vmap"
        )
    # Nothing is being compiled before dynamo is imported, and importing it takes a second.
    return torch.compiler.disable(function) if "torch._dynamo" in sys.modules else function


class _Solution(torch.autograd.Function):
    """One graph node that stands for a whole fit."""

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, outputs: Sequence[torch.Tensor], pullback: Pullback
    ) -> tuple[torch.Tensor, ...]:
        ctx.save_for_backward(x)  # so that autograd notices if x is changed in place
        ctx.pullback = pullback
        return tuple(output.clone() for output in outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return _gradient(ctx.pullback, *ctx.saved_tensors, *gradients), None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        raise NotImplementedError("nmode's fits have no forward-mode derivative; use backward()")


class _Gradient(torch.autograd.Function):
    """The gradient of a fit.

    `once_differentiable` would let it pass for a constant in x if the loss is linear.
    """

    @staticmethod
    def forward(
        ctx: Any, pullback: Pullback, x: torch.Tensor, *gradients: torch.Tensor
    ) -> torch.Tensor:
        with full_precision(x.device):
            gradient: torch.Tensor = eagerly(pullback)(gradients).to(x.dtype)
        return gradient

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> NoReturn:
        raise NotImplementedError(
            "nmode's fits have no second derivative; fit x.detach() to hold the model constant"
        )


_solution: Callable[..., tuple[torch.Tensor, ...]] = _Solution.apply
_gradient: Callable[..., torch.Tensor] = _Gradient.apply


def attach_gradient(
    x: torch.Tensor, outputs: Sequence[torch.Tensor], pullback: Pullback
) -> list[torch.Tensor]:
    """Return `outputs` as functions of `x`, whose gradients `pullback` maps to that of `x`."""
    return list(_solution(x, outputs, pullback))
