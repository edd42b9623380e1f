"""Fits to a tensor with some entries held out, and their errors on those entries."""

import math
from typing import NamedTuple

import numpy as np

from nmode.analysis.matching import factor_match
from nmode.analysis.observations import Observations, operand_of
from nmode.cp.fit import Fit, Plan
from nmode.cp.result import normalized
from nmode.driver import read
from nmode.models.cp import CPTensor
from nmode.operands.base import Operand
from nmode.progress import Progress
from nmode_backends import Array

# A fold holds out a tenth of the observed entries, but no more than are needed to measure an error.
MAX_FOLDS = 10
_MOST_HELD_OUT = 10**5
# By default there are enough folds to hold out this many entries in all.
_ENOUGH_HELD_OUT = 2000
# Folds are fitted as one batch up to this many entries.
_BATCH_ENTRIES = 2**20


class Trial(NamedTuple):
    """What cross-validation found at one rank.

    Attributes:
        squares: The squared error of each held-out entry, over their mean square.
        agreement: The mean factor match of the other starts with the best, in the fold of `model`.
        model: The best start of the fold that predicted best.
    """

    squares: np.ndarray
    agreement: float
    model: CPTensor


class Folds:
    """Disjoint random sets of held-out entries, which all ranks share."""

    def __init__(self, data: Observations, count: int | None, rng: np.random.Generator) -> None:
        size = min(-(-data.count // MAX_FOLDS), _MOST_HELD_OUT)
        count = min(count or -(-_ENOUGH_HELD_OUT // size), MAX_FOLDS, data.count // size)
        numbers = rng.choice(data.count, (count, size), replace=False)
        rests, self.coords, self.values = zip(*map(data.split, numbers), strict=True)
        self.xp, self.scale = data.xp, float(data.operand.scale)
        self.operands: list[Operand] = (
            [operand_of(data.xp.stack(rests), batch_dims=1)]
            if 1 < count <= _BATCH_ENTRIES // math.prod(data.operand.shape)
            else [operand_of(rest) for rest in rests]
        )
        self.mean_square = float(np.mean([self._squares(values) for values in self.values])) or 1.0

    def _squares(self, values: Array) -> np.ndarray:
        magnitudes: np.ndarray = read([self.xp.abs(values)])[0] / self.scale
        return magnitudes**2

    def trial(self, plan: Plan, progress: Progress) -> Trial:
        """Fit every fold from every start, and predict with the start that fitted it best."""
        folds = [fold for operand in self.operands for fold in _starts(operand, plan, progress)]
        squares = np.stack(
            [
                self._squares(values - best.entries(coords))
                for (best, *_), coords, values in zip(folds, self.coords, self.values, strict=True)
            ]
        )
        best, *others = folds[squares.sum(axis=1).argmin()]
        scores = [factor_match(best, other).score for other in others]
        agreement = float(np.mean(scores)) if scores else math.nan
        return Trial(squares.ravel() / self.mean_square, agreement, best)


def _starts(operand: Operand, plan: Plan, progress: Progress) -> list[list[CPTensor]]:
    """For each tensor of an operand the model of each start, the best first."""
    fit, xp = Fit(operand, plan, progress), operand.xp
    runs, tensors = fit.run(), math.prod(operand.batch)
    rows = [xp.reshape(f, (plan.starts, tensors, *f.shape[-2:])) for f in runs.factors]
    weights, factors = normalized(fit, rows)
    return [
        [CPTensor._of(weights[s, t, ...], [f[s, t, ...] for f in factors]) for s in order.tolist()]
        for t, order in enumerate(runs.objectives.reshape(-1, tensors).T.argsort(axis=1))
    ]
