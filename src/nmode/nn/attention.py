"""Takes the fused projections of torch's attention apart, so that each can be factorized."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from nmode.nn.copying import Network, copy_with, shared_parameters
from nmode.nn.dense import has_hooks
from nmode.nn.linear import plain_linear

_SETTINGS = ("embed_dim", "num_heads", "dropout", "kdim", "vdim", "batch_first")


class SplitAttention(nn.Module):
    """`MultiheadAttention` that calls the layers `q_proj`, `k_proj`, `v_proj` and `out_proj`.

    They start on the memory of `attention`.
    """

    # These keep torch's transformer layers off their fused kernel.
    in_proj_weight = in_proj_bias = None
    _qkv_same_embed_dim = False
    num_heads: int
    dropout: float
    batch_first: bool

    def __init__(self, attention: nn.MultiheadAttention) -> None:
        super().__init__()
        for name in _SETTINGS:
            setattr(self, name, getattr(attention, name))
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (
            plain_linear(weight, bias, copy=False) for weight, bias in _projections(attention)
        )
        self.train(attention.training)

    def forward(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        key_padding_mask: torch.Tensor | None = None,
        need_weights: bool = True,
        attn_mask: torch.Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        if is_causal and attn_mask is None:
            raise ValueError("is_causal only describes attn_mask, which must be given too")
        sequence = -2 if self.batch_first else 0
        q, k, v = (  # as (batch, head, position, channel)
            x.movedim(sequence, -2).unflatten(-1, (self.num_heads, -1)).transpose(-2, -3)
            for x in (self.q_proj(query), self.k_proj(key), self.v_proj(value))
        )
        mask = None
        if attn_mask is not None:
            mask = _additive(attn_mask, q)
            mask = mask if mask.ndim == 2 else mask.reshape(*q.shape[:-1], -1)
        if key_padding_mask is not None:
            padding = _additive(key_padding_mask, q)[..., None, None, :]
            mask = padding if mask is None else mask + padding
        dropout, weights = self.dropout if self.training else 0.0, None
        if need_weights:
            scores = q * q.shape[-1] ** -0.5 @ k.mT + (0 if mask is None else mask)
            weights = functional.dropout(scores.softmax(-1), dropout)
            y, weights = weights @ v, weights.mean(-3) if average_attn_weights else weights
        else:
            y = functional.scaled_dot_product_attention(q, k, v, mask, dropout)
        return self.out_proj(y.transpose(-2, -3).flatten(-2).movedim(-2, sequence)), weights

    def fused(self) -> nn.MultiheadAttention:
        """The module of torch.nn that computes the same, with dense copies of the weights."""
        layers = self.q_proj, self.k_proj, self.v_proj, self.out_proj
        like: Any = next(self.parameters())
        settings = {name: getattr(self, name) for name in _SETTINGS}
        settings["bias"] = any(layer.bias is not None for layer in layers)
        new = nn.MultiheadAttention(**settings, device="meta", dtype=like.dtype)
        new.to_empty(device=like.device)
        for name, parameter in new.named_parameters():
            parameter.requires_grad_(self._learns(name))
        with torch.no_grad():
            for (weight, bias), layer in zip(_projections(new), layers, strict=True):
                weight.copy_(layer.weight)
                if bias is not None:
                    bias[:] = 0 if layer.bias is None else layer.bias
        return new.train(self.training)

    def _learns(self, name: str) -> bool:
        """Whether any part of a parameter of `MultiheadAttention` needs a gradient."""
        layers = ("q_", "k_", "v_") if name.startswith("in_") else name[:2]
        return any(
            p.requires_grad
            for own, p in self.named_parameters()
            if own.startswith(layers) and own.endswith("bias") == name.endswith("bias")
        )


def split_attention(network: Network, wanted: Callable[[nn.Module], bool]) -> Network:
    """The network with `SplitAttention` for the wanted modules, on the memory of the original."""
    shared = shared_parameters(network)
    new: dict[int, nn.Module] = {
        id(module): SplitAttention(module)
        for module in network.modules()
        if type(module) is nn.MultiheadAttention and _is_usual(module, shared) and wanted(module)
    }
    return copy_with(network, new, borrow=True) if new else network


def _is_usual(attention: nn.MultiheadAttention, shared: dict[int, int]) -> bool:
    """Whether four linear layers hold all that there is to it."""
    extras = attention.bias_k is not None or attention.add_zero_attn or "forward" in vars(attention)
    own = all(type(p) is nn.Parameter and id(p) not in shared for p in attention.parameters())
    dense = "weight" in attention.out_proj._parameters
    return own and dense and not extras and not any(map(has_hooks, attention.modules()))


def _projections(attention: nn.MultiheadAttention) -> list[tuple[Any, Any]]:
    """Views of the weight and the bias for queries, keys, values and outputs."""
    packed, bias, out = attention.in_proj_weight, attention.in_proj_bias, attention.out_proj
    apart = attention.q_proj_weight, attention.k_proj_weight, attention.v_proj_weight
    weights = apart if packed is None else packed.chunk(3)
    biases = [None] * 3 if bias is None else bias.chunk(3)
    return [*zip(weights, biases, strict=True), (out.weight, out.bias)]


def _additive(mask: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """A mask as terms of the scores. True rules a position out."""
    if mask.dtype != torch.bool:
        return mask.to(like.dtype)
    return torch.zeros_like(mask, dtype=like.dtype).masked_fill(mask, -torch.inf)
