"""Turns factorized layers into layers of torch.nn."""

import dis
import inspect
from typing import Any

import torch
from torch import nn

from nmode.nn.attention import SplitAttention
from nmode.nn.base import FactorizedLayer
from nmode.nn.copying import Network, copy_with
from nmode.nn.dense import has_hooks
from nmode.nn.selection import checked_network

_TENSORS = frozenset({"weight", "bias"})


def to_plain(network: Network) -> Network:
    """Return a copy of `network` that computes the same from torch.nn's own layers.

    Each factorized layer becomes a `Sequential` of its steps, which PEFT, quantization, batch-norm
    fusion and TorchScript know. A `Sequential` has no `weight`, so a layer becomes one dense layer
    if a parent's `forward` reads that, as T5's does. `MultiheadAttention` and
    `TensorRegression` get dense weights too, since torch.nn has no other form for them.

    Example:
        >>> import nmode.nn
        >>> nmode.nn.to_plain(nmode.nn.LowRankLinear(64, 32, rank=4))
        Sequential(
          (0): Linear(in_features=64, out_features=4, bias=False)
          (1): Linear(in_features=4, out_features=32, bias=True)
        )
    """
    modules = list(checked_network(network).modules())
    for name, module in network.named_modules():
        if isinstance(module, FactorizedLayer | SplitAttention) and has_hooks(module):
            raise ValueError(
                f"{name or 'the network'!r} has hooks, which a plain layer would lose; remove them"
            )
    read = {child for parent in modules for child in _read_by(parent)}
    layers = [module for module in modules if isinstance(module, FactorizedLayer)]
    # Tied layers stay tied, so one that must be dense takes the others with it.
    dense = {id(layer.out_factor) for layer in layers if layer in read} - {id(None)}
    new: dict[int, nn.Module] = {}
    tied: dict[int, Any] = {}
    for layer in layers:
        with torch.inference_mode(False), torch.enable_grad():  # so that frozen means frozen
            if layer in read or id(layer.out_factor) in dense:
                plain = holder = layer._dense(layer._product(), layer.bias)
            else:
                plain = _sequence(layer)
                holder = plain[0 if isinstance(plain[0], nn.Embedding) else -1]
        if layer.out_factor is not None:
            holder.weight = tied.setdefault(id(layer.out_factor), holder.weight)
        new[id(layer)] = plain.train(layer.training)
    with torch.inference_mode(False):
        new.update({id(m): m.fused() for m in modules if isinstance(m, SplitAttention)})
    return copy_with(network, new)


def _sequence(layer: FactorizedLayer) -> nn.Sequential:
    """A layer's steps, with the settings that its parent may read, such as `stride`."""
    steps = nn.Sequential(*layer._steps())
    vars(steps).update({key: value for key, value in vars(layer).items() if key[0] != "_"})
    return steps


def _read_by(parent: nn.Module) -> list[nn.Module]:
    """The modules for which the code of `parent.forward` says `path.weight` or `path.bias`."""
    code = getattr(inspect.unwrap(type(parent).forward), "__code__", None)
    if code is None or not parent._modules or _TENSORS.isdisjoint(code.co_names):
        return []
    words = ".".join(
        str(i.argval) for i in dis.get_instructions(code) if i.opname != "EXTENDED_ARG"
    )
    named = parent.named_modules()
    return [m for name, m in named if name and any(f".{name}.{x}." in words for x in _TENSORS)]
