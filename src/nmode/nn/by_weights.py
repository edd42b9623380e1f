"""Compression without data, which keeps each weight close to what it was.

The aim is the largest product of the shares of their squared norms that the weights keep. It spares
small layers, which cost little, and never gives up a layer for the sake of the others. `max_error`
stops at the ratio where the first weight reaches it: the same error in all would ruin those that
save few parameters by it.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from nmode.nn.budget import Frontier, budget_for, frontier, share, share_within
from nmode.nn.channels import Factorizations, checked_ranks, fit_channels
from nmode.nn.rank_table import RankTable
from nmode.progress import Progress


def factorized(
    weights: Mapping[str, torch.Tensor], goal: str, value: Any, total: int, bar: Progress
) -> Factorizations:
    """Fit the weights of a network of `total` parameters, for one of the goals of `compress`."""
    finest = value if goal == "max_error" else 1.0
    tables = {name: RankTable(w, finest) for name, w in weights.items() if goal != "ranks"}
    frontiers = {name: _frontier(table) for name, table in tables.items()}
    if goal == "ranks":
        chosen = {name: checked_ranks(value[name], w.shape[1:]) for name, w in weights.items()}
    elif goal == "max_error":
        chosen = share_within(frontiers, float(_loss(value)))
    else:
        dense = sum(weight.numel() for weight in weights.values())
        chosen = share(frontiers, budget_for(frontiers, total, dense, goal, value))
    for name, ranks in chosen.items():
        yield name, fit_channels(weights[name], ranks, tables.get(name))
        bar.update(1)


def _frontier(table: RankTable) -> Frontier:
    line = frontier(table.parameters, table.errors)
    return line._replace(losses=_loss(line.losses))


def _loss(error: Any) -> Any:
    """Minus the logarithm of the share of its squared norm that a weight keeps."""
    return -np.log1p(-np.minimum(error**2, 1 - 1e-12))
