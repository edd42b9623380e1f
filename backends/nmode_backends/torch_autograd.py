"""Hooks a gradient written against the Array API into autograd."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch._C import _functorch
from torch.utils._pytree import tree_map

from nmode_backends.base import Pullback
from nmode_backends.torch_precision import full_precision


def eagerly(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, hidden from `torch.compile`: a fit branches on values, so it cannot be traced."""
    if torch._C._are_functorch_transforms_active():
        return partial(_outside_transforms, function)
    # Nothing is being compiled before dynamo is imported, and importing it takes a second.
    return torch.compiler.disable(function) if "torch._dynamo" in sys.modules else function


def _outside_transforms(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Run a fit of what `torch.func` holds constant as if no transform were active."""
    arguments, options = tree_map(_constant, (arguments, options))
    stack = []
    try:
        while torch._C._are_functorch_transforms_active():
            stack.append(_functorch.pop_dynamic_layer_stack())
        return eagerly(function)(*arguments, **options)
    finally:
        for layer in reversed(stack):
            _functorch.push_dynamic_layer_stack(layer)


def _constant(value: Any) -> Any:
    """An argument without the wrappers of transforms, none of which may follow its values."""
    if not isinstance(value, torch.Tensor):
        return value._map(_constant) if hasattr(value, "_arrays") else value  # a model as init
    varies = _functorch.is_batchedtensor(value) or value.requires_grad
    varies = varies or torch.autograd.forward_ad.unpack_dual(value).tangent is not None
    # Only the tangent of the innermost transform can be seen.
    outer = _functorch.get_interpreter_stack()[:-1]
    hidden = {layer.level() for layer in outer if layer.key() == _functorch.TransformType.Jvp}
    if varies or _functorch.maybe_get_level(value) in hidden:
        raise NotImplementedError(
            "under torch.func, nmode fits only constants such as x.detach(); use torch.autograd "
            "for the gradient of a fit, and batch_dims in place of vmap"
        )
    wrapped = _functorch.is_gradtrackingtensor(value)
    return _constant(_functorch.get_unwrapped(value)) if wrapped else value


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
