"""Which weights of a network can be factorized, and why the others cannot."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from nmode import checks
from nmode.nn.base import FactorizedLayer
from nmode.nn.channels import Factorizations
from nmode.nn.conv import TuckerConv
from nmode.nn.copying import shared_parameters
from nmode.nn.dense import CONVOLUTIONS, grouped_weight, has_hooks, is_dense, is_transposed_linear
from nmode.nn.embedding import LowRankEmbedding
from nmode.nn.linear import LowRankLinear


def checked_network(network: object) -> nn.Module:
    """A user's `network`."""
    if not isinstance(network, nn.Module):
        raise TypeError(f"network must be a torch.nn.Module, got a {type(network).__name__}")
    return network


def dense_layers(network: object) -> dict[str, Any]:
    """The linear layers, convolutions and embeddings, by name."""
    return {name: m for name, m in checked_network(network).named_modules() if is_dense(m)}


def kind_for(dense: nn.Module) -> type[FactorizedLayer]:
    """The layer that `compress` puts in the place of `dense`."""
    if isinstance(dense, CONVOLUTIONS):
        return TuckerConv
    return LowRankEmbedding if isinstance(dense, nn.Embedding) else LowRankLinear


def tied_groups(layers: Mapping[str, Any]) -> list[list[str]]:
    """The layers that have one weight: each alone, or an embedding with all that are tied to it."""
    tables = {id(layer.weight) for layer in layers.values() if _is_table(layer)}
    groups = defaultdict(list)
    for name, layer in layers.items():
        key = id(layer._parameters.get("weight"))
        groups[key if key in tables and not is_transposed_linear(layer) else name].append(name)
    return list(groups.values())


def _is_table(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Embedding) and "weight" in layer._parameters


class Selection:
    """The weights that `compress` may factorize, each named after its first layer.

    Args:
        embeddings: The layers whose weight counts even if it is an embedding's; None for all.

    Attributes:
        layers: All dense layers, by name.
        groups: For each weight, the names of the layers that have it.
        notes: For the other layers, why they stay as they are.
    """

    def __init__(
        self, network: nn.Module, skip: Collection[str], embeddings: Collection[str] | None
    ) -> None:
        self.layers = dense_layers(network)
        self.groups = {names[0]: names for names in tied_groups(self.layers)}
        self.notes: dict[str, str] = {}
        if unknown := [pattern for pattern in skip if not matching(network, [pattern])]:
            raise ValueError(f"skip names {unknown[0]!r}, which is not in network.named_modules()")
        skipped, owners = matching(network, skip), shared_parameters(network)
        for first, names in list(self.groups.items()):
            layers = [self.layers[name] for name in names]
            own = Counter(id(p) for layer in layers for p in layer.parameters())
            if len(layers) == 2:  # a table's fit keeps the bias of its head, and its ties
                own = Counter(id(layer.weight) for layer in layers)
            wanted = embeddings is None or any(name in embeddings for name in names)
            if skipped.intersection(layers):
                self.leave(first, "skipped")
            elif any(owners.get(key, 0) > count for key, count in own.items()):
                self.leave(first, "tied to another module")
            elif note := next(filter(None, map(_own_behaviour, layers)), None):
                self.leave(first, note)
            elif not wanted and any(map(_is_table, layers)):
                self.leave(first, "an embedding needs calibration, or its name in ranks")
                heads = (name for name in names if not _is_table(self.layers[name]))
                self.notes.update(dict.fromkeys(heads, "tied to another module"))

    def leave(self, name: str, note: str) -> None:
        """Rule a weight out."""
        self.notes.update(dict.fromkeys(self.groups.pop(name), note))

    def weight(self, name: str) -> torch.Tensor:
        """A weight as (groups, outputs, inputs, *kernel)."""
        return grouped_weight(self.layers[name], f"layer {name!r}")

    def keep_only(self, ranks: Mapping[str, Any]) -> dict[str, Any]:
        """Rule out the weights that `ranks` does not name, and return the ranks of the others."""
        if unknown := [name for name in ranks if name not in self.layers]:
            raise ValueError(
                f"ranks names {unknown}, which are not linear layers, convolutions or embeddings"
            )
        kept = {}
        for name, group in list(self.groups.items()):
            given = [checks.one_or_more(ranks[member]) for member in group if member in ranks]
            if not given:
                self.leave(name, "not in ranks")
            elif given.count(given[0]) < len(given):
                raise ValueError(f"ranks differ for {group}, which have one weight")
            else:
                kept[name] = next(ranks[member] for member in group if member in ranks)
        return kept

    def replacements(self, fits: Factorizations) -> dict[str, FactorizedLayer]:
        """The new layers, for the fits that are smaller than their weights. Ties are kept."""
        layers = {}
        for name, fit in fits:
            old = {member: self.layers[member] for member in self.groups[name]}
            new = {member: kind_for(layer).holding(layer, *fit) for member, layer in old.items()}
            tie_factors(list(new.values()))
            if size(new[name]) < size(old[name]):
                layers.update(new)
        return layers


def tie_factors(layers: list[FactorizedLayer]) -> None:
    """Give all these layers the factors of the first."""
    for layer in layers[1:]:
        layer.core, layer.out_factor = layers[0].core, layers[0].out_factor


def size(module: nn.Module) -> int:
    """The number of parameters."""
    return sum(p.numel() for p in module.parameters() if not nn.parameter.is_lazy(p))


def checked_patterns(skip: str | Iterable[str]) -> list[str]:
    """A user's `skip`."""
    patterns = [skip] if isinstance(skip, str) else list(checks.one_or_more(skip))
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"skip must hold names of modules, got a {type(pattern).__name__}")
    return patterns


def matching(network: nn.Module, patterns: Collection[str]) -> set[nn.Module]:
    """The modules whose names match a pattern, and all inside them."""
    named = network.named_modules(remove_duplicate=False)
    found = (module for name, module in named if any(fnmatchcase(name, p) for p in patterns))
    return {inner for module in found for inner in module.modules()}


def _own_behaviour(layer: nn.Module) -> str | None:
    """What a factorized layer would lose."""
    plain = set(layer.state_dict()) <= {"weight", "bias"} and type(layer.weight) is nn.Parameter
    if not plain or has_hooks(layer):
        return "has hooks, a parametrization or state of its own"
    known = type(layer).__module__.startswith("torch.nn.") or is_transposed_linear(layer)
    if known and kind_for(layer).stands_for(layer):
        return None
    if type(layer) is nn.Embedding and "forward" not in vars(layer):
        return "has max_norm, sparse or scale_grad_by_freq"
    return "is a subclass or has its own forward"
