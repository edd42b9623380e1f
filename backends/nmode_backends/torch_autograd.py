"""Hooks a gradient written against the Array API into autograd."""

from collections.abc import Sequence
from typing import Any

import torch

from nmode_backends.base import Pullback


def full_precision(device: torch.device) -> torch.autocast:
    """A context that turns autocast off."""
    return torch.autocast(device.type, enabled=False)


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
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        (x,) = ctx.saved_tensors
        with full_precision(x.device):
            return ctx.pullback(gradients).to(x.dtype), None, None


def attach_gradient(
    x: torch.Tensor, outputs: Sequence[torch.Tensor], pullback: Pullback
) -> list[torch.Tensor]:
    """Return `outputs` as functions of `x`, whose gradients `pullback` maps to that of `x`."""
    return list(_Solution.apply(x, outputs, pullback))
