"""Compression with calibration data, which keeps the network's outputs close to what they were."""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from nmode.nn.balancing import BalancedWeight, modes_to_balance
from nmode.nn.budget import Frontier, Ranks, budget_for, cost_table, frontier, share
from nmode.nn.calibration import Batches, WriteGuard, WritesParametersError, change, survey
from nmode.nn.channels import Factorizations, checked_ranks
from nmode.nn.copying import copy_with
from nmode.nn.gramians import Gramians, SkippedPositions, collect, random_direction
from nmode.nn.selection import Selection, size
from nmode.progress import Progress
from nmode_backends import backend_of

# Gramians of up to this size are collected in one pass, however small the network is.
_SMALL_BYTES = 2**26
# The share of the network's memory for Gramians and bases. The rest is for a batch's graph.
_STATISTICS = 0.8
# Halvings in the search for `max_error`, which then finds the size to 0.4% of the weights'.
_BISECTIONS = 8
# So many fitted batches must meet `max_error` too, since a few held-out examples may be easy.
_SECOND_SAMPLE = 4
# For `flops`, larger ranks are multiples of this, which fill a processor's vectors.
_LANES = 16


class Calibrated:
    """A network with what calibration tells about it.

    Weights that turn out not to be factorizable are ruled out in `selection`.
    """

    def __init__(
        self, network: nn.Module, selection: Selection, batches: Batches, bar: Progress
    ) -> None:
        self.network, self.selection, self.batches, self.bar = network, selection, batches, bar
        self.weights = {name: selection.weight(name) for name in selection.groups}
        self.borrow = True
        self.replica = self._replica({})
        names = [member for group in selection.groups.values() for member in group]
        try:
            with WriteGuard(network):
                self.survey = survey(self.replica, names, batches, bar)
        except WritesParametersError:
            self.borrow = False
            self.replica = self._replica({})
            self.survey = survey(self.replica, names, batches, bar)
        for name, group in list(selection.groups.items()):
            if self.survey.borrowed.intersection(group):
                selection.leave(name, "its weight is used outside its forward")
            elif self.weights[name].is_complex():
                selection.leave(name, "is complex, which calibration does not take")
            elif self.weights[name].shape[1:3] == (1, 1):  # a depthwise convolution
                selection.leave(name, "would not shrink")
        self.balanced: dict[str, BalancedWeight] = {}

    def _replica(self, layers: Mapping[str, nn.Module]) -> nn.Module:
        """A network in evaluation mode, on the original's parameters if it only reads them."""
        new = {id(self.selection.layers[name]): layer for name, layer in layers.items()}
        replica = copy_with(self.network, new, borrow=True)
        replica = copy_with(replica, {}, borrow=self.borrow).eval()  # new layers keep their mode
        for parameter in replica.parameters():
            parameter.requires_grad = False
        return replica

    def balance(self, rng: np.random.Generator, softmax: bool, any_rank: bool) -> None:
        """Find the bases of all weights, in as many passes over the batches as memory needs."""
        direction = partial(random_direction, rng=rng, softmax=softmax)
        for names in self._passes():
            modes = {m: self._modes(name, m) for name in names for m in self.selection.groups[name]}
            with SkippedPositions(rng):
                gramians = collect(self.replica, modes, self.batches.fitted, direction, self.bar)
            for name in names:
                own = {member: gramians.pop(member) for member in self.selection.groups[name]}
                self._balance_one(name, own, any_rank)
                self.bar.update(1, "balancing")

    def _balance_one(self, name: str, gramians: Mapping[str, Gramians], any_rank: bool) -> None:
        weight, layers = self.weights[name], self.selection.layers
        reached = [(layers[m], own) for m, own in gramians.items() if own.gradients[0].count]
        sums = [moments.scatter for _, own in reached for moments in own.signals + own.gradients]
        if not all(torch.as_tensor(part).isfinite().all() for part in sums):
            raise ValueError(f"calibration gives NaN or infinite gradients at layer {name!r}")
        if not any(own.gradients[0].sums().any() for _, own in reached):
            self.selection.leave(name, "no gradient of the outputs reaches it in calibration")
            return
        _, outputs, inputs, *kernel = weight.shape
        breaks_even = outputs * inputs // (outputs + inputs)
        max_rank = max(outputs, inputs) if any_rank or math.prod(kernel) > 1 else breaks_even
        with backend_of(weight).fitting(weight.device):
            self.balanced[name] = BalancedWeight(weight, reached, self._is_table(name), max_rank)

    def _is_table(self, name: str) -> bool:
        layers = (self.selection.layers[member] for member in self.selection.groups[name])
        return any(isinstance(layer, nn.Embedding) for layer in layers)

    def _modes(self, name: str, member: str) -> tuple[int, ...]:
        if isinstance(self.selection.layers[member], nn.Embedding):
            return (0,)  # the table's width is the embedding's output
        return modes_to_balance(self.weights[name], self._is_table(name))

    def _passes(self) -> Iterator[list[str]]:
        """Runs of weights whose Gramians, with the bases so far, take less than the network."""
        memory = sum(p.nbytes for p in self.replica.parameters() if not nn.parameter.is_lazy(p))
        waiting = list(self.selection.groups)
        while waiting:
            held = sum(weight.nbytes for weight in self.balanced.values())
            allowed = max(_STATISTICS * memory - held, memory / 8, _SMALL_BYTES)
            needed = np.cumsum([self._gramian_bytes(name) for name in waiting])
            count = max(1, int(np.searchsorted(needed, allowed, "right")))
            yield waiting[:count]
            waiting = waiting[count:]

    def _gramian_bytes(self, name: str) -> int:
        weight = self.weights[name]
        modes = modes_to_balance(weight, self._is_table(name))
        entries = len(weight) * sum(weight.shape[1 + mode] ** 2 for mode in modes)
        return 2 * len(self.selection.groups[name]) * entries * max(4, weight.itemsize)

    def _work(self, name: str, cells: tuple[int, ...]) -> np.ndarray:
        """The multiply-adds of a weight's layers on all batches, as a table."""
        shape, total = self.weights[name].shape, np.zeros(cells, np.int64)
        for member in self.selection.groups[name]:
            positions = self.survey.positions.get(member, (0, 0))
            if isinstance(self.selection.layers[member], nn.Embedding):  # a lookup takes none
                total[:-1, 0] += positions[0] * shape[2] * np.arange(1, cells[0])
            else:
                total += cost_table(shape, cells, positions)
        return total

    def _frontier(self, name: str, by_work: bool) -> Frontier:
        balanced = self.balanced[name]
        shape, losses = balanced.weight.shape, balanced.losses()
        parameters = cost_table(shape, losses.shape)
        if balanced.adds_bias:
            parameters[:-1] += shape[0] * shape[1]
        allowed = parameters < parameters[-1, -1]
        if by_work:
            rows, columns = (np.r_[1:count, 0] for count in losses.shape)
            allowed &= np.outer(*((r < _LANES) | (r % _LANES == 0) for r in (rows, columns)))
        allowed[-1, -1] = True
        costs = self._work(name, losses.shape) if by_work else parameters
        return frontier(costs, np.where(allowed, losses, np.inf))

    def choose(self, goal: str, value: Any) -> dict[str, Ranks]:
        """The ranks of the weights to factorize, for one of the goals of `compress`."""
        if goal == "ranks":
            return {n: checked_ranks(value[n], self.weights[n].shape[1:]) for n in self.balanced}
        if not self.balanced:
            return {}
        return self._ranks_within(value) if goal == "max_error" else self._ranks_for(goal, value)

    def _ranks_for(self, goal: str, factor: float) -> dict[str, Ranks]:
        """The ranks at which parameters or multiply-adds fall by `factor`, with the least harm."""
        by_work = goal == "flops"
        frontiers = {name: self._frontier(name, by_work) for name in self.balanced}
        total = self.survey.multiply_adds if by_work else size(self.network)
        dense = sum(
            int(self._work(name, (1, 1))[0, 0]) if by_work else self.weights[name].numel()
            for name in frontiers
        )
        return share(frontiers, budget_for(frontiers, total, dense, goal, factor))

    def _ranks_within(self, max_error: float) -> dict[str, Ranks]:
        """The cheapest ranks that a bisection finds to meet `max_error`, with a margin."""
        frontiers = {name: self._frontier(name, False) for name in self.balanced}
        low, high = (float(sum(line.costs[end] for line in frontiers.values())) for end in (0, -1))
        best: dict[str, Ranks] = {}
        samples = self.batches.held_out, self.batches.fitted[:_SECOND_SAMPLE]
        for _ in range(_BISECTIONS):
            ranks = share(frontiers, middle := (low + high) / 2)
            layers = self.selection.replacements(self.fits(ranks, release=False))
            new = self._replica(layers)
            if all(change(self.replica, new, part).bound <= max_error for part in samples):
                best, high = ranks, middle
            else:
                low = middle
            del layers, new
            self.bar.update(1, "searching")
        return best

    def fits(self, ranks: Mapping[str, Ranks], release: bool = True) -> Factorizations:
        """The fits at these ranks. With `release`, they take the place of the bases in memory."""
        if release:
            self.balanced = {name: self.balanced[name] for name in ranks}
        for name in ranks:
            balanced = self.balanced.pop(name) if release else self.balanced[name]
            with backend_of(balanced.weight).fitting(balanced.weight.device):
                fit = balanced.fit(ranks[name])
            yield name, fit

    def measure(self, layers: Mapping[str, Any]) -> dict[str, Any]:
        """The fields of the report that need data, for these new layers."""
        batches = self.batches.held_out or self.batches.fitted
        error, divergence, _ = change(self.replica, self._replica(layers), batches)
        total = self.survey.multiply_adds
        for name in self.selection.groups.keys() & layers.keys():
            ranks, shape = layers[name].ranks, self.weights[name].shape
            work = self._work(name, (shape[1] + 1, shape[2] + 1 if ranks[1] else 1))
            total += int(work[(ranks[0] or 0) - 1, (ranks[1] or 0) - 1] - work[-1, -1])
        return {
            "multiply_adds_before": self.survey.multiply_adds,
            "multiply_adds": total,
            "output_error": error,
            "divergence": divergence,
            "held_out": len(self.batches.held_out),
        }
