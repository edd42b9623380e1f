"""Replaces the dense layers of a network by factorized ones."""

import copy
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from nmode import checks
from nmode.algebra.norms import safe_norm
from nmode.nn.base import FactorizedLayer, grouped_weight
from nmode.nn.channels import Fit, checked_error, checked_ranks, fit_channels
from nmode.nn.conv import CPConv, TuckerConv
from nmode.nn.copying import Network, copy_with, shared_parameters
from nmode.nn.linear import LowRankLinear
from nmode.nn.rank_table import RankTable, share_parameters
from nmode.nn.report import CompressionReport, LayerReport
from nmode_backends import backend_of

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def compress(
    network: Network,
    *,
    max_error: float | None = None,
    ratio: float | None = None,
    ranks: Mapping[str, Any] | None = None,
    skip: str | Iterable[str] = (),
) -> tuple[Network, CompressionReport]:
    """Return a copy of `network` with factorized layers, and a report by layer.

    Convolutions become `TuckerConv` and linear layers `LowRankLinear`. A layer stays as it is if
    it would not shrink, shares a parameter with another module, or has behaviour of its own.
    Give one of `max_error`, `ratio` and `ranks`.

    Args:
        max_error: The largest relative error of each layer's weight.
        ratio: How many times fewer parameters the whole network must have.
        ranks: The ranks of the layers to replace, by their names in `named_modules()`.
        skip: Names of modules to leave alone, with all inside them. Shell patterns work.

    Example:
        >>> import torch, nmode.nn
        >>> network = torch.nn.Sequential(torch.nn.Conv2d(32, 32, 3), torch.nn.Conv2d(32, 2, 1))
        >>> small, report = nmode.nn.compress(network, ratio=4, skip="1")
        >>> report.ratio >= 4, type(small[0]).__name__, report["1"].note
        (True, 'TuckerConv', 'skipped')
    """
    goals = {"max_error": max_error, "ratio": ratio, "ranks": ranks}
    given = [name for name, goal in goals.items() if goal is not None]
    if len(given) != 1:
        raise ValueError(f"give one of max_error, ratio and ranks, got {given or 'none'}")
    if not isinstance(ranks, Mapping | None):
        raise TypeError(f"ranks must map the names of layers to their ranks, got {ranks!r}")
    dense = _dense_layers(network)
    notes = _reasons_to_keep(network, dense, skip)
    weights = {
        name: grouped_weight(layer, f"layer {name!r}")
        for name, layer in dense.items()
        if name not in notes and (ranks is None or name in ranks)
    }
    if ranks is not None:
        fits = _fit_ranks(weights, ranks, notes)
        notes = {name: "not in ranks" for name in dense if name not in fits} | notes
    elif ratio is not None:
        fits = _fit_ratio(weights, ratio, _size(network))
        notes |= {name: "not needed for the ratio" for name in weights if name not in fits}
    else:
        fits = _fit_error(weights, checked_error(max_error))

    layers = {name: _kind(dense[name]).holding(dense[name], *fit) for name, fit in fits.items()}
    layers = {name: new for name, new in layers.items() if _size(new) < _size(dense[name])}
    rows = [
        LayerReport(name, fits[name][0], _size(old), _size(layers[name]), _error(old, layers[name]))
        if name in layers
        else LayerReport(name, None, _size(old), _size(old), 0, notes.get(name, "would not shrink"))
        for name, old in dense.items()
    ]
    small = copy_with(network, {id(dense[name]): layer for name, layer in layers.items()})
    return small, CompressionReport(tuple(rows), _size(network), _size(small))


def load_compressed(network: Network, state_dict: Mapping[str, Any]) -> Network:
    """Return a copy of the dense `network` that holds the checkpoint of a compressed one.

    The layers and their ranks are read from the checkpoint's shapes; nothing is decomposed.

    Example:
        >>> import torch, nmode.nn
        >>> small, _ = nmode.nn.compress(torch.nn.Linear(20, 10), ratio=3)
        >>> nmode.nn.load_compressed(torch.nn.Linear(20, 10), small.state_dict())
        LowRankLinear(in_features=20, out_features=10, rank=2, bias=True)
    """
    layers = {}
    for name, dense in _dense_layers(network).items():
        prefix = f"{name}." if name else ""
        core, out_factor, in_factor = (
            state_dict.get(prefix + part) for part in ("core", "out_factor", "in_factor")
        )
        if core is not None:
            ranks = (
                None if out_factor is None else out_factor.shape[1],
                None if in_factor is None else core.shape[1],
            )
            layers[id(dense)] = _kind(dense).blank(dense, ranks)
        elif out_factor is not None:
            layers[id(dense)] = CPConv.blank(dense, out_factor.shape[1])
    small = copy_with(network, layers)
    small.load_state_dict(state_dict)
    return small


def _size(module: nn.Module) -> int:
    return sum(p.numel() for p in module.parameters() if not nn.parameter.is_lazy(p))


def _kind(dense: nn.Module) -> type[FactorizedLayer]:
    return LowRankLinear if isinstance(dense, nn.Linear) else TuckerConv


def _dense_layers(network: object) -> dict[str, nn.Module]:
    if not isinstance(network, nn.Module):
        raise TypeError(f"network must be a torch.nn.Module, got a {type(network).__name__}")
    kinds = (*LowRankLinear.replaces, *TuckerConv.replaces)
    return {name: module for name, module in network.named_modules() if isinstance(module, kinds)}


def _reasons_to_keep(
    network: nn.Module, dense: Mapping[str, nn.Module], skip: str | Iterable[str]
) -> dict[str, str]:
    """For the layers that must stay as they are, why."""
    skipped: set[nn.Module] = set()
    named = list(network.named_modules(remove_duplicate=False))
    for pattern in [skip] if isinstance(skip, str) else checks.one_or_more(skip):
        if not isinstance(pattern, str):
            raise TypeError(f"skip must hold names of modules, got a {type(pattern).__name__}")
        matches = [module for name, module in named if fnmatchcase(name, pattern)]
        if not matches:
            raise ValueError(f"skip names {pattern!r}, which is not in network.named_modules()")
        skipped.update(inner for module in matches for inner in module.modules())
    shared = shared_parameters(network)

    def reason(layer: nn.Module) -> str | None:
        if layer in skipped:
            return "skipped"
        if any(id(p) in shared for p in layer.parameters()):
            return "tied to another module"
        plain = set(layer.state_dict()) <= {"weight", "bias"} and type(layer.weight) is nn.Parameter
        if not plain or any(getattr(layer, hooks) for hooks in _HOOKS):
            return "has hooks, a parametrization or state of its own"
        from_torch = type(layer).__module__.startswith("torch.nn.")
        if not (from_torch and _kind(layer).stands_for(layer)):
            return "is a subclass or has its own forward"
        return None

    return {name: note for name, layer in dense.items() if (note := reason(layer))}


def _fit_ranks(
    weights: Mapping[str, torch.Tensor], ranks: Mapping[str, Any], notes: Mapping[str, str]
) -> dict[str, Fit]:
    if unknown := [name for name in ranks if name not in weights and name not in notes]:
        raise ValueError(f"ranks names {unknown}, which are not linear layers or convolutions")
    return {
        name: fit_channels(weight, checked_ranks(ranks[name], weight.shape[1:]))
        for name, weight in weights.items()
    }


def _fit_error(weights: Mapping[str, torch.Tensor], max_error: float) -> dict[str, Fit]:
    fits = {}
    for name, weight in weights.items():
        table = RankTable(weight, max_error)
        if any(ranks := table.smallest(max_error)):
            fits[name] = fit_channels(weight, ranks, table)
    return fits


def _fit_ratio(weights: Mapping[str, torch.Tensor], ratio: float, total: int) -> dict[str, Fit]:
    if checks.non_negative(ratio, "ratio") < 1:
        raise ValueError(f"ratio is the size before over the size after: at least 1, got {ratio}")
    tables = {name: RankTable(weight) for name, weight in weights.items()}
    untouched = total - sum(weight.numel() for weight in weights.values())
    least = untouched + sum(table.parameters.min() for table in tables.values())
    if least > total / ratio:
        raise ValueError(
            f"ratio={ratio:g} is out of reach: it can be {total / least:.4g} at most, since "
            f"{untouched:,} of the {total:,} parameters are not in weights that can be factorized"
        )
    chosen = share_parameters(list(tables.values()), total / ratio - untouched)
    return {
        name: fit_channels(weights[name], ranks, table)
        for (name, table), ranks in zip(tables.items(), chosen, strict=True)
        if any(ranks)
    }


def _error(dense: Any, layer: FactorizedLayer) -> float:
    """The relative error of the factors as they are stored, multiplied in at least float32."""
    backend, wide = backend_of(dense.weight), torch.promote_types(dense.weight.dtype, torch.float32)
    with backend.fitting(dense.weight.device):
        weight, fitted = dense.weight.to(wide), copy.deepcopy(layer).to(wide).weight
        norm = float(safe_norm(backend, weight))
        return float(safe_norm(backend, weight - fitted)) / norm if norm else 0.0
