"""A decomposition as the parameters of a module."""

from typing import Any

import torch
from torch import nn

from nmode.models.base import Model
from nmode.nn.base import as_parameter


class Trainable(nn.Module):
    """A module whose parameters are copies of a model's arrays. Calling it gives the model.

    The parameters have the model's names for them, such as `weights` and `factors[0]`, and its
    precision. The model that a call gives has the labels but no `info`, and carries a gradient.

    Example:
        >>> import nmode, nmode.nn
        >>> table = nmode.nn.Trainable(nmode.CPTensor.random((50, 40, 30), 4, std=0.1)).float()
        >>> table().entries([[1], [2], [3]]).sum().backward()
        >>> table.factors[0].grad.shape
        torch.Size([50, 4])
    """

    def __init__(self, model: Model) -> None:
        super().__init__()
        if not isinstance(model, Model):
            raise TypeError(f"model must be a model such as a CPTensor, got {type(model).__name__}")
        if not model.backend.xp.isdtype(model.dtype, ("real floating", "complex floating")):
            raise TypeError(f"a {type(model).__name__} has no real parameters to train")
        self._kind, self._names = type(model), model._arrays
        kept = (*model._settings, "mode_names", "mode_labels")
        self._settings = {name: getattr(model, name) for name in kept}
        model = model.to("torch")
        for name in self._names:
            held = getattr(model, name)
            if isinstance(held, tuple):
                held = nn.ParameterList(None if x is None else as_parameter(x) for x in held)
            setattr(self, name, as_parameter(held) if torch.is_tensor(held) else held)

    def forward(self) -> Any:
        arrays = {name: getattr(self, name) for name in self._names}
        lists = {name: list(x) for name, x in arrays.items() if isinstance(x, nn.ParameterList)}
        kind: Any = self._kind
        return kind(**(arrays | lists), **self._settings)
