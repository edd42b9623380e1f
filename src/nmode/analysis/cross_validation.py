"""Fits to a tensor with some entries held out, and their errors on those entries."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from nmode.analysis.matching import factor_match
from nmode.analysis.observations import operand_of
from nmode.cp.multistart import Multistart
from nmode.cp.plan import Plan
from nmode.cp.result import normalized
from nmode.fitting.driver import read
from nmode.models.cp import CPTensor
from nmode.operands.base import Operand
from nmode.operands.intake import Intake
from nmode.progress import Progress
from nmode_backends import Array

# A fold holds out a tenth of the observed entries, but no more than are needed to measure an error.
MAX_FOLDS = 10
_MOST_HELD_OUT = 10**5
# By default there are enough folds to hold out this many entries in all.
_ENOUGH_HELD_OUT = 2000
# Folds are fitted as one batch up to this many entries.
_BATCH_ENTRIES = 2**20
_RACE_SWEEPS = 10


class Trial(NamedTuple):
    """What cross-validation found at one rank.

    Attributes:
        squares: The squared error of each held-out entry, over their mean square.
        objectives: For each fold, the least value of what its fits minimized.
        models: The best start of each fold.
        model: The one of them that predicted best.
        agreement: The mean factor match with it of the other starts of its fold.
    """

    squares: np.ndarray
    objectives: np.ndarray
    models: list[CPTensor]
    model: CPTensor
    agreement: float

    def merged(self, other: "Trial", folds: np.ndarray) -> "Trial":
        """This trial with the chosen folds of another, whose models none of the starts found."""
        own, others = (trial.squares.reshape(len(folds), -1) for trial in (self, other))
        squares = np.where(folds[:, None], others, own)
        models = [(other if chosen else self).models[n] for n, chosen in enumerate(folds)]
        best = squares.sum(axis=1).argmin()
        # The starts agree with the new best model only as far as the old one does.
        agreement = self.agreement * factor_match(models[best], self.model).score
        objectives = np.where(folds, other.objectives, self.objectives)
        return Trial(squares.ravel(), objectives, models, models[best], agreement)


class Folds:
    """Disjoint random sets of held-out entries, which all ranks share."""

    def __init__(self, data: Intake, count: int | None, rng: np.random.Generator) -> None:
        size = min(-(-data.operand.count // MAX_FOLDS), _MOST_HELD_OUT)
        count = min(count or -(-_ENOUGH_HELD_OUT // size), MAX_FOLDS, data.operand.count // size)
        numbers = rng.choice(data.operand.count, (count, size), replace=False)
        rests, self.coords, self.values = zip(*map(data.operand.split, numbers), strict=True)
        self.xp, self.scale = data.operand.xp, float(data.operand.scale)
        self.batched = 1 < count <= _BATCH_ENTRIES // math.prod(data.operand.shape)
        self.operands = self._operands(rests)
        self.fillable = () if data.operand.missing else rests
        self.mean_square = float(np.mean([self._squares(values) for values in self.values])) or 1.0

    def _operands(self, tensors: Sequence[Any]) -> list[Operand]:
        if self.batched:
            return [operand_of(self.xp.stack(tensors), batch_dims=1)]
        return [operand_of(tensor) for tensor in tensors]

    def _squares(self, values: Array) -> np.ndarray:
        squares: np.ndarray = (read([self.xp.abs(values)])[0] / self.scale) ** 2
        return squares

    def trial(self, plan: Plan, progress: Progress) -> Trial:
        """Fit every fold from every start, and predict with the start that fitted it best."""
        return self._scored([Multistart(operand, plan, progress) for operand in self.operands])

    def race(self, below: Trial, plan: Plan, progress: Progress) -> Trial:
        """A trial in which only the start that leads after a few sweeps goes on.

        Sweeps are cheaper without holes. So if the held-out entries are the only ones, the models
        of the rank `below`, which have not seen them either, fill them in for that long.
        """
        pairs = zip(self.fillable, below.models, strict=False)
        filled = [self.xp.where(self.xp.isnan(x), model.to_dense(), x) for x, model in pairs]
        operands = self._operands(filled) if filled else self.operands
        brief = replace(plan, stopping=replace(plan.stopping, max_iter=_RACE_SWEEPS))
        heat = self._scored([Multistart(operand, brief, progress) for operand in operands])
        return self.resumed(heat, plan, progress)._replace(agreement=heat.agreement)

    def resumed(self, earlier: Trial, plan: Plan, progress: Progress) -> Trial:
        """Fit every fold from the heaviest components of its model in an earlier trial."""
        starts = [[a[..., : plan.rank] for a in (m.weights, *m.factors)] for m in earlier.models]
        if self.batched:
            starts = [[self.xp.stack(parts) for parts in zip(*starts, strict=True)]]
        plans = [replace(plan, init=CPTensor(first, rest), starts=1) for first, *rest in starts]
        pairs = zip(self.operands, plans, strict=True)
        return self._scored([Multistart(*pair, progress) for pair in pairs])

    def _scored(self, fits: list[Multistart]) -> Trial:
        objectives, folds = zip(*(fold for fit in fits for fold in _outcomes(fit)), strict=True)
        models = [starts[0] for starts in folds]
        held_out = zip(models, self.coords, self.values, strict=True)
        squares = np.stack([self._squares(x - model.entries(at)) for model, at, x in held_out])
        best, *others = folds[squares.sum(axis=1).argmin()]
        scores = [factor_match(best, other).score for other in others]
        agreement = float(np.mean(scores)) if scores else math.nan
        squares = squares.ravel() / self.mean_square
        return Trial(squares, np.array(objectives), models, best, agreement)


def _outcomes(fit: Multistart) -> Iterator[tuple[float, list[CPTensor]]]:
    """For each tensor of a fit the least objective, and the model of each start, the best first."""
    runs, layout = fit.run(), (fit.plan.starts, math.prod(fit.operand.batch))
    rows = [fit.xp.reshape(part, (*layout, *part.shape[-2:])) for part in runs.factors]
    weights, factors = normalized(fit, rows)
    for n, objectives in enumerate(runs.objectives.reshape(layout).T):
        order = objectives.argsort().tolist()
        models = [CPTensor._of(weights[s, n, ...], [f[s, n, ...] for f in factors]) for s in order]
        yield objectives.min(), models
