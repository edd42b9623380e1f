"""Copies a network with some modules replaced, and keeps the links that `deepcopy` would cut."""

import copy
from collections import Counter
from collections.abc import Mapping
from types import CellType, FunctionType
from typing import Any, TypeVar

import torch
from torch import nn

Network = TypeVar("Network", bound=nn.Module)


def shared_parameters(network: nn.Module) -> dict[int, nn.Parameter]:
    """By id, the parameters of several modules, and those tied as by `a.data = b.data.T`."""
    owned = [p for module in network.modules() for p in module.parameters(recurse=False)]
    plain = [type(p) is nn.Parameter and p.layout is torch.strided for p in owned]
    places = [(known and p.data_ptr()) or id(p) for p, known in zip(owned, plain, strict=True)]
    owners = Counter(places)
    return {id(p): p for p, place in zip(owned, places, strict=True) if owners[place] > 1}


def copy_with(network: Network, replacements: Mapping[int, nn.Module]) -> Network:
    """A deep copy in which every reference to some modules, given by id, is to another one."""
    copies: dict[int, Any] = dict(replacements)
    for key, p in shared_parameters(network).items():
        if type(p) is nn.Parameter:  # copied as plain tensors, they still share their memory
            copies[key] = nn.Parameter(copy.deepcopy(p.data, copies), p.requires_grad)
    for module in network.modules():
        for value in vars(module).values():
            # Pruning and weight_norm keep computed tensors on a module, which deepcopy refuses.
            if isinstance(value, torch.Tensor) and not value.is_leaf:
                copies[id(value)] = value.detach().clone()
    new = copy.deepcopy(network, copies)
    for module in new.modules():
        for name, value in vars(module).items():
            if isinstance(value, FunctionType) and value.__closure__:
                vars(module)[name] = _rebound(value, copies)
    return new


def _rebound(function: FunctionType, copies: Mapping[int, Any]) -> FunctionType:
    """An attribute like `lambda x: self.layer(x)`, which would still run the original network."""

    def moved(cell: CellType) -> CellType:
        old = cell != CellType() and cell.cell_contents
        return CellType(copies[id(old)]) if id(old) in copies else cell

    cells = tuple(map(moved, function.__closure__ or ()))
    new = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, cells)
    new.__kwdefaults__, new.__dict__ = function.__kwdefaults__, dict(function.__dict__)
    return new
