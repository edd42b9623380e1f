"""The dense layers that can be factorized, and their weights in one layout."""

import copy
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def is_transposed_linear(module: object) -> bool:
    """Whether this is the `Conv1D` of transformers: a linear layer with an (in, out) weight."""
    named = isinstance(module, nn.Module) and type(module).__name__ == "Conv1D"
    return named and getattr(getattr(module, "weight", None), "ndim", None) == 2


def is_dense(module: object) -> bool:
    """Whether this is a linear layer, a convolution or an embedding."""
    kinds = (nn.Linear, nn.Embedding, *CONVOLUTIONS)
    return isinstance(module, kinds) or is_transposed_linear(module)


def hook_tables(module: nn.Module) -> list[dict[Any, Any]]:
    """The dicts in which a module keeps the functions that run around its `forward`."""
    return [getattr(module, hooks) for hooks in _HOOKS]


def has_hooks(module: nn.Module) -> bool:
    """Whether a module does more than its `forward`, which a replacement would not."""
    return any(hook_tables(module))


def channels(dense: Any) -> tuple[int, int]:
    """The widths of a layer's outputs and inputs, within a group. Indices have none."""
    rows, columns = dense.weight.shape[:2]
    if isinstance(dense, nn.Embedding):
        return columns, 0
    groups = getattr(dense, "groups", 1)
    return (columns, rows) if is_transposed_linear(dense) else (rows // groups, columns)


def grouped_weight(dense: Any, name: str) -> torch.Tensor:
    """The weight of a layer as (groups, outputs, inputs, *kernel), counted within a group.

    An embedding's is (1, rows, width), as is that of an output layer tied to it.
    """
    # Reading a parametrized weight can change the layer: spectral_norm takes a step.
    weight: torch.Tensor = (copy.deepcopy(dense) if is_parametrized(dense) else dense).weight
    if nn.parameter.is_lazy(weight) or weight.is_meta or not weight.numel():
        raise ValueError(f"{name} has no weight values yet; run or load it first")
    if not torch.isfinite(weight).all():
        raise ValueError(f"{name} has NaN or infinite weights; repair or skip it")
    weight = weight.detach().mT if is_transposed_linear(dense) else weight.detach()
    return torch.unflatten(weight, 0, (getattr(dense, "groups", 1), -1))
