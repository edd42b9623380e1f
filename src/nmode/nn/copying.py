"""Copies a network with some modules replaced, and keeps the links that `deepcopy` would cut."""

import copy
from collections import Counter
from collections.abc import Container, Iterator, Mapping
from types import CellType, FunctionType
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from nmode.nn.dense import hook_tables

Network = TypeVar("Network", bound=nn.Module)


def shared_parameters(network: nn.Module) -> dict[int, int]:
    """By id, how many modules share a parameter, or its memory as by `a.data = b.data.T`."""
    owned = [p for module in network.modules() for p in module.parameters(recurse=False)]
    plain = [type(p) is nn.Parameter and p.layout is torch.strided for p in owned]
    places = [(known and p.data_ptr()) or id(p) for p, known in zip(owned, plain, strict=True)]
    owners = Counter(places)
    return {id(p): owners[at] for p, at in zip(owned, places, strict=True) if owners[at] > 1}


def copy_with(
    network: Network, replacements: Mapping[int, nn.Module], *, borrow: bool = False
) -> Network:
    """A deep copy in which every reference to some modules, given by id, is to another one.

    With `borrow`, the other parameters use the memory of the original's.
    """
    shared = shared_parameters(network)
    copies: dict[int, Any] = dict(replacements)
    kept = (module for module in network.modules() if id(module) not in replacements)
    for key, p in {id(p): p for module in kept for p in module.parameters(recurse=False)}.items():
        if type(p) is nn.Parameter and borrow:
            copies[key] = nn.Parameter(p.data, p.requires_grad)
        elif type(p) is nn.Parameter and key in shared:  # as plain tensors, they still share memory
            copies[key] = nn.Parameter(copy.deepcopy(p.data, copies), p.requires_grad)
    copies.update(_tied_biases(network, replacements, shared))
    for module in network.modules():
        for value in tree_leaves(vars(module)):
            # Hooks and pruning keep computed tensors on a module, which deepcopy refuses.
            if isinstance(value, torch.Tensor) and not value.is_leaf:
                copies[id(value)] = value.detach().clone()
    new = copy.deepcopy(network, copies)
    inserted = set(replacements.values())
    for module in new.modules():
        _rebind_functions(module, copies)
        _declare_ties(module, inserted)
        _adapt(module, inserted)
    return new


def _tied_biases(
    network: nn.Module, replacements: Mapping[int, nn.Module], shared: Container[int]
) -> Iterator[tuple[int, Any]]:
    """The new biases by the ids of old ones that a parent holds too, as BERT's head does."""
    for old in network.modules():
        if id(old) in replacements and id(bias := old._parameters.get("bias")) in shared:
            *_, last_step = replacements[id(old)].modules()
            yield id(bias), last_step.bias


def _adapt(module: Any, new: set[nn.Module]) -> None:
    """Turn off what works for a parent's original layers only."""
    # Only the fused kernel takes nested tensors.
    if isinstance(module, nn.TransformerEncoder) and new.intersection(module.modules()):
        module.use_nested_tensor = False
    # Hugging Face would save under the names of an older layout, which only it can undo.
    if hasattr(type(module), "save_pretrained") and new.intersection(module.modules()):
        module._weight_conversions = []


def _declare_ties(module: nn.Module, new: set[nn.Module]) -> None:
    """Rename the tied weights that a Hugging Face model lists, as it will not save other ties."""
    for attribute in ("_tied_weights_keys", "all_tied_weights_keys"):
        if not isinstance(declared := getattr(module, attribute, None), dict | list):
            continue
        inside = tuple(f"{name}." for name, m in module.named_modules() if m in new)
        stale = [key for key in declared if key.startswith(inside)]
        if not stale:
            continue
        targets = tuple(prefix for prefix in inside if any(k.startswith(prefix) for k in stale))
        named = list(module.named_parameters(remove_duplicate=False))
        sources = {id(p): name for name, p in reversed(named) if not name.startswith(targets)}
        ties = {n: sources[id(p)] for n, p in named if n.startswith(targets) and id(p) in sources}
        if isinstance(declared, dict):
            setattr(module, attribute, {k: declared[k] for k in declared if k not in stale} | ties)
        else:
            setattr(module, attribute, [key for key in declared if key not in stale] + list(ties))


def _rebind_functions(module: nn.Module, copies: Mapping[int, Any]) -> None:
    for table in (vars(module), *hook_tables(module)):
        for key, value in list(table.items()):
            if isinstance(value, FunctionType) and value.__closure__:
                table[key] = _rebound(value, copies)


def _rebound(function: FunctionType, copies: Mapping[int, Any]) -> FunctionType:
    """A hook, or an attribute like `lambda x: self.layer(x)`, that refers to the new network."""

    def moved(cell: CellType) -> CellType:
        old = cell != CellType() and cell.cell_contents
        return CellType(copies[id(old)]) if id(old) in copies else cell

    cells = tuple(map(moved, function.__closure__ or ()))
    new = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, cells)
    new.__kwdefaults__, new.__dict__ = function.__kwdefaults__, dict(function.__dict__)
    return new
