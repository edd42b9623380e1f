"""Counts the multiply-adds of the matrix products and convolutions that a network runs."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

Shape = Sequence[int]


def _attention(query: Shape, key: Shape, value: Shape, *_: Any, **__: Any) -> int:
    return 2 * prod(query[:-1]) * key[-2] * (key[-1] + value[-1])


def _recurrent(x: Shape, weights: Sequence[Shape], *_: Any, **__: Any) -> int:
    return 2 * prod(x[:-1]) * sum(prod(weight) for weight in weights if len(weight) == 2)


def _bilinear(x: Shape, weight: Shape, *_: Any, **__: Any) -> int:
    return 2 * x[0] * weight[0] * (weight[1] + 1) * weight[2]


# What torch's counter takes to be free. It passes shapes, and counts two for a multiply-add.
_UNCOUNTED = {
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _attention,
    torch.ops.aten._cudnn_rnn: _recurrent,
    torch.ops.aten.mkldnn_rnn_layer: lambda x, *weights, **_: _recurrent(x, weights[:2]),
    torch.ops.aten._trilinear: _bilinear,
    torch.ops.aten.dot: lambda x, *_, **__: 2 * prod(x),
    torch.ops.aten.mv: lambda matrix, *_, **__: 2 * prod(matrix),
    torch.ops.aten.addmv: lambda bias, matrix, *_, **__: 2 * prod(matrix),
}


def work_counter() -> FlopCounterMode:
    """A context whose `get_total_flops()` is twice the multiply-adds in it."""
    return FlopCounterMode(display=False, custom_mapping=_UNCOUNTED)
