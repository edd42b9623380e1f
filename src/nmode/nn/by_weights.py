"""Compression without data, which keeps each weight close to what it was."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from nmode.nn.budget import budget_for, frontier, share
from nmode.nn.channels import Fit, checked_ranks, fit_channels
from nmode.nn.rank_table import RankTable

Weights = Mapping[str, torch.Tensor]
Fits = Iterator[tuple[str, Fit]]


def fit_ranks(weights: Weights, ranks: Mapping[str, Any]) -> Fits:
    """Fit each weight at its ranks."""
    for name, weight in weights.items():
        yield name, fit_channels(weight, checked_ranks(ranks[name], weight.shape[1:]))


def fit_error(weights: Weights, max_error: float) -> Fits:
    """Fit each weight within `max_error`, and a small one more closely.

    An error harms as much in a small layer as in a large one, and saves less. So below the size
    of the weight that holds the median parameter, the squared error shrinks with the size.
    """
    sizes = np.sort([weight.numel() for weight in weights.values()])
    typical = sizes[np.searchsorted(np.cumsum(sizes), sizes.sum() / 2)]
    for name, weight in weights.items():
        allowed = max_error * min(1.0, weight.numel() / typical) ** 0.5
        table = RankTable(weight, allowed)
        if any(ranks := table.smallest(allowed)):
            yield name, fit_channels(weight, ranks, table)


def fit_ratio(weights: Weights, ratio: float, total: int) -> Fits:
    """Fit the weights so that a network of `total` parameters shrinks by `ratio`.

    The aim is the largest product of the shares of their squared norms that the weights keep. It
    spares small layers, which cost little, and never gives up a layer for the sake of the others.
    """
    tables = {name: RankTable(weight) for name, weight in weights.items()}
    frontiers = {}
    for name, table in tables.items():
        line = frontier(table.parameters, table.errors)
        frontiers[name] = line._replace(losses=-np.log(np.maximum(1 - line.losses**2, 1e-12)))
    dense = sum(weight.numel() for weight in weights.values())
    budget = budget_for(frontiers, total, dense, "ratio", ratio)
    for name, ranks in share(frontiers, budget).items():
        yield name, fit_channels(weights[name], ranks, tables[name])
