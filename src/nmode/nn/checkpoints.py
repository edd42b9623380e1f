"""Loads the checkpoint of a compressed network into the architecture that it came from."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from nmode.nn.attention import split_attention
from nmode.nn.base import FactorizedLayer
from nmode.nn.conv import CPConv
from nmode.nn.copying import Network, copy_with
from nmode.nn.selection import checked_network, dense_layers, kind_for, tie_factors, tied_groups

_PARTS = ("core", "out_factor", "in_factor")


def load_compressed(network: Network, state_dict: Mapping[str, Any]) -> Network:
    """Return a copy of the dense `network` that holds the checkpoint of a compressed one.

    The layers and their ranks are read from the checkpoint's shapes; nothing is decomposed. Tied
    tensors need to be there under one of their names only, as `save_pretrained` leaves them.

    Args:
        network: The original architecture, with any weights. If it is on the meta device, no dense
            weight is ever allocated, and the result is where the checkpoint's tensors are.

    Example:
        >>> import torch, nmode.nn
        >>> small, _ = nmode.nn.compress(torch.nn.Linear(20, 10), ratio=3)
        >>> nmode.nn.load_compressed(torch.nn.Linear(20, 10, device="meta"), small.state_dict())
        LowRankLinear(in_features=20, out_features=10, rank=2, bias=True)
    """
    named = list(checked_network(network).named_modules(remove_duplicate=False))
    if not isinstance(state_dict, Mapping):
        raise TypeError(
            f"state_dict must map names to tensors, got a {type(state_dict).__name__}; "
            "read a file with torch.load or safetensors.torch.load_file"
        )
    owners = {key.rpartition("q_proj.")[0].rstrip(".") for key in state_dict if "q_proj." in key}
    network = split_attention(network, {m for name, m in named if name in owners}.__contains__)
    dense, prefixes = dense_layers(network), defaultdict(list)
    for name, module in network.named_modules(remove_duplicate=False):
        prefixes[module].append(f"{name}." if name else "")

    def stored(layers: Iterable[nn.Module], part: str) -> Any:
        return _first(state_dict, (prefix + part for m in layers for prefix in prefixes[m]))

    new: dict[int, nn.Module] = {}
    for names in tied_groups(dense):
        group = [dense[name] for name in names]
        factors = [stored(group, part) for part in _PARTS]
        if any(factor is not None for factor in factors[:2]):
            blanks = [_blank(m, *factors, bias=stored([m], "bias") is not None) for m in group]
            tie_factors(blanks)
            new.update(zip(map(id, group), blanks, strict=True))
    small = copy_with(network, new)
    state = _with_aliases(small, state_dict)
    _leave_meta(small, state)
    small.load_state_dict(state)
    return small


def _first(state: Mapping[str, Any], keys: Iterable[str]) -> Any:
    return next((state[key] for key in keys if key in state), None)


def _blank(
    dense: Any, core: Any, out_factor: Any, in_factor: Any, *, bias: bool
) -> FactorizedLayer:
    bias = bias or getattr(dense, "bias", None) is not None
    out_rank = None if out_factor is None else out_factor.shape[1]
    if core is None and hasattr(dense, "kernel_size"):
        return CPConv.blank(dense, out_rank, bias)
    in_rank = None if in_factor is None else core.shape[1]
    return kind_for(dense).blank(dense, (out_rank, in_rank), bias)


def _with_aliases(network: nn.Module, state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """The checkpoint with each tied tensor under all of its names."""
    aliases = defaultdict(list)
    for name, tensor in network.state_dict(keep_vars=True).items():
        aliases[id(tensor)].append(name)
    state: Any = OrderedDict(state_dict)
    state._metadata = getattr(state_dict, "_metadata", None)  # the versions of the modules
    for names in aliases.values():
        if (tensor := _first(state_dict, names)) is not None:
            state.update({name: tensor for name in names if name not in state})
    return state  # type: ignore[no-any-return]


def _leave_meta(network: nn.Module, state: Mapping[str, Any]) -> None:
    """Give memory to the tensors on the meta device, on the device of those that they will hold."""
    tensors = (x for x in state.values() if isinstance(x, torch.Tensor))
    device = next((x.device for x in tensors), torch.device("cpu"))
    for name, module in network.named_modules():
        _compute_buffers(network, name, module, device)
    made: dict[int, Any] = {}
    for name, old in network.state_dict(keep_vars=True).items():
        if getattr(old, "is_meta", False):
            if id(old) not in made:
                new = torch.zeros_like(old, device=getattr(state.get(name), "device", device))
                is_parameter = isinstance(old, nn.Parameter)
                made[id(old)] = nn.Parameter(new, old.requires_grad) if is_parameter else new
            owner, _, attribute = name.rpartition(".")
            setattr(network.get_submodule(owner), attribute, made[id(old)])


def _compute_buffers(network: nn.Module, name: str, module: nn.Module, device: Any) -> None:
    """Fill the buffers that no checkpoint has, such as rotary frequencies, as transformers does."""
    unsaved = (key for key in module._non_persistent_buffers_set if key in module._buffers)
    keys = sorted(key for key in unsaved if getattr(module._buffers[key], "is_meta", False))
    if not keys:
        return
    with torch.inference_mode(False):  # in which writes are not counted
        blanks = {key: torch.empty_like(getattr(module, key), device=device) for key in keys}
    module._buffers.update(blanks)
    getattr(network, "_init_weights", lambda _: None)(module)
    for key, blank in blanks.items():
        if getattr(module, key) is blank and not blank._version:
            raise ValueError(
                f"the buffer {key!r} of {name or 'the network'!r} is on the meta device, and no "
                "checkpoint holds it; build that module on a real device"
            )
