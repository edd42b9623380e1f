"""Compression without data, which keeps each weight close to what it was."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from nmode.nn.budget import Frontier, budget_for, frontier, share, share_within
from nmode.nn.channels import Fit, checked_ranks, fit_channels
from nmode.nn.rank_table import RankTable

Weights = Mapping[str, torch.Tensor]
Fits = Iterator[tuple[str, Fit]]


def fit_ranks(weights: Weights, ranks: Mapping[str, Any]) -> Fits:
    """Fit each weight at its ranks."""
    for name, weight in weights.items():
        yield name, fit_channels(weight, checked_ranks(ranks[name], weight.shape[1:]))


def fit_error(weights: Weights, max_error: float) -> Fits:
    """Fit the weights as `fit_ratio` does, at the ratio where the first one reaches `max_error`.

    The same error in all would ruin those that save few parameters by it.
    """
    tables = {name: RankTable(weight, max_error) for name, weight in weights.items()}
    frontiers = {name: _frontier(table) for name, table in tables.items()}
    for name, ranks in share_within(frontiers, float(_loss(max_error))).items():
        yield name, fit_channels(weights[name], ranks, tables[name])


def fit_ratio(weights: Weights, ratio: float, total: int) -> Fits:
    """Fit the weights so that a network of `total` parameters shrinks by `ratio`.

    The aim is the largest product of the shares of their squared norms that the weights keep. It
    spares small layers, which cost little, and never gives up a layer for the sake of the others.
    """
    tables = {name: RankTable(weight) for name, weight in weights.items()}
    frontiers = {name: _frontier(table) for name, table in tables.items()}
    dense = sum(weight.numel() for weight in weights.values())
    budget = budget_for(frontiers, total, dense, "ratio", ratio)
    for name, ranks in share(frontiers, budget).items():
        yield name, fit_channels(weights[name], ranks, tables[name])


def _frontier(table: RankTable) -> Frontier:
    line = frontier(table.parameters, table.errors)
    return line._replace(losses=_loss(line.losses))


def _loss(error: Any) -> Any:
    """Minus the logarithm of the share of its squared norm that a weight keeps."""
    return -np.log1p(-np.minimum(error**2, 1 - 1e-12))
