"""The starts of a generalized fit, as rank-first factors in the units of the data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np

from nmode.algebra.arrays import inverse_order, nonzero_or_one, permute_modes
from nmode.cp.fit import CPFit
from nmode.fitting.life_cycle import Options
from nmode.generalized.intake import is_sampled
from nmode.generalized.listed import ListedTerm, PoissonTerm
from nmode.generalized.terms import DenseTerm, Term
from nmode.losses import Loss, NegativeBinomial, Poisson
from nmode.models.cp import CPTensor
from nmode.operands.coo.tensor import SparseTensor
from nmode.operands.intake import take_in
from nmode.progress import Progress
from nmode_backends import Array

# A race of EM: the starts that are left in each stage, and the steps that each of them takes.
_RACE = ((4, 15), (2, 15))
# EM then goes on for at most so many steps, while they gain this share.
_EM_STEPS, _EM_TOL = 60, 1e-4
# Counts get that race too if their variance about a first fit is this many times their mean.
_DISPERSED = 1.2
# EM keeps entries above this share of their column's mean, from where they can grow again.
_EM_FLOOR = 1e-4
# The zeros of a least-squares start are raised further.
_LIFT = 1e-2
# Least squares is given values within so many median deviations, or data shrunk this much.
_OUTLYING, _SHRINKAGE = 6, 0.1
_ROUGH_TOL, _ROUGH_SWEEPS = 1e-4, 30


@dataclass
class Starts:
    """Draws starts for a term whose observed entries have this mean.

    Attributes:
        raced: How many took part in the race, and how many left it level with the winner.
    """

    term: Term
    loss: Loss
    rank: int
    mean: float
    nonnegative: Sequence[int]
    rng: np.random.Generator
    raced: tuple[int, int] = (1, 1)

    def draw(self, init: str, race: bool) -> list[Array]:
        """A start by the method "auto" or "random". With `race` it is the best of several."""
        if not self.loss.nonnegative:
            return self._from_least_squares(init, race)
        term, rivals = self.term, []
        if init == "auto" and isinstance(term, DenseTerm):  # least squares is far quicker
            # The best least-squares fit of counts leads no further than the first.
            is_count = isinstance(self.loss, Poisson | NegativeBinomial)
            xp, factors = term.xp, self._from_least_squares(init, race and not is_count)
            factors = [xp.maximum(f, _LIFT * xp.mean(f, axis=-1, keepdims=True)) for f in factors]
            rivals = [EM(term.rough, factors).advance(_EM_STEPS, 10 * _EM_TOL)]
            if not (race and is_count and self._is_overdispersed(rivals[0].factors)):
                return rivals[0].factors
        if is_sampled(term):  # EM needs no sample
            term = PoissonTerm(term.backend, term.shape, *self._stored(term.x))
        runs = [EM(term.rough, self.random()) for _ in range(_RACE[0][0] if race else 1)]
        entrants = [*runs, *rivals]
        for count, steps in _RACE if race else ():
            runs = sorted((run.advance(steps) for run in runs[:count]), key=lambda r: r.deviance)
        finalists = (run.advance(_EM_STEPS, _EM_TOL) for run in (runs[0], *rivals))
        winner = min(finalists, key=lambda run: run.deviance)
        if race:
            behind = [run.deviance > winner.deviance * (1 + _EM_TOL) for run in entrants]
            self.raced = len(entrants), max(behind.count(False), 1)
        return winner.factors

    def _is_overdispersed(self, factors: list[Array]) -> bool:
        """Whether Pearson's statistic shows more than Poisson noise, which no start lowers."""
        x, m, weights = self.term.sampled(factors)
        return bool(np.average((x - m) ** 2 / np.maximum(m, 1e-300), weights=weights) > _DISPERSED)

    def warmed(self, factors: list[Array], fixed: Sequence[int]) -> list[Array]:
        """A given start, after least squares if it misses most of the data.

        Its misfit would pass for noise, and call for a ridge that removes components.
        """
        x, m, _ = self.term.sampled(factors)
        if 2 * np.count_nonzero(np.abs(x - m)[x != 0] > np.abs(x[x != 0]) / 2) <= np.count_nonzero(
            x
        ):
            return factors
        fitted = self._from_least_squares(CPTensor(None, [f.mT for f in factors]), False, fixed)
        return [factors[n] if n in fixed else rows for n, rows in enumerate(fitted)]

    def random(self) -> list[Array]:
        """Positive factors of a model with about the data's mean."""
        term = self.term
        size = (abs(self.mean or 1) / self.rank) ** (1 / len(term.shape))
        draws = [size * self.rng.uniform(0.4, 1.6, (self.rank, n)) for n in term.shape]
        return [term.backend.from_numpy(rows, term.device, term.dtype) for rows in draws]

    def _from_least_squares(self, init: Any, race: bool, fixed: Sequence[int] = ()) -> list[Array]:
        """A rough least-squares fit of the values that the model should have."""
        term, xp, values = self.term, self.term.xp, self.targets(self.term.x)
        fit = partial(self._least_squares, init, race, fixed)
        if isinstance(term, DenseTerm):
            values = (
                values if term.weights is None else xp.where(term.weights > 0, values, math.nan)
            )
            return fit(permute_modes(xp, values, inverse_order(term.order)))
        assert isinstance(term, ListedTerm)
        if not is_sampled(term):
            return fit(SparseTensor(term.cells, values, term.shape, fill_value=math.nan))
        # One component gives the zeros their value, and what is left is sparse.
        offset = float(self.targets(xp.zeros_like(term.x[:1]))[0])
        factors = fit(SparseTensor(*self._stored(values - offset), term.shape))
        if offset:
            level = abs(offset) ** (1 / len(factors))
            signs = [math.copysign(level, offset)] + [level] * (len(factors) - 1)
            for n, (ones, sign) in enumerate(zip(term.ones(), signs, strict=True)):
                factors[n] = xp.concat([ones * sign, factors[n][: self.rank - 1, :]])
        return factors

    def _stored(self, values: Array) -> tuple[Array, Array]:
        """The cells of a list where the data is not zero, and the `values` there."""
        term, xp = cast(ListedTerm, self.term), self.term.xp
        (places,) = xp.nonzero(term.x)
        return xp.take(term.cells, places, axis=1), xp.astype(xp.take(values, places), term.dtype)

    def targets(self, x: Array) -> Array:
        """Data in the units of the model's entries, without infinities or gross outliers."""
        xp = self.term.xp
        if self.loss.nonnegative:
            return x
        if self.loss._has_link:
            return self.loss.link(xp, (1 - _SHRINKAGE) * x + _SHRINKAGE * self.mean)
        sample = self.term.sample[1]
        sample = sample[sample != 0] if sample.any() else sample
        middle = float(np.median(sample))
        reach = _OUTLYING * (float(np.median(np.abs(sample - middle))) or abs(middle))
        return xp.where(x == 0, x, xp.clip(x, middle - reach, middle + reach))

    def _least_squares(
        self, init: Any, race: bool, fixed: Sequence[int], data: Array
    ) -> list[Array]:
        starts, progress = None if race else 1, Progress("gcp", None, show=False)
        options = Options("gcp", init, starts, self.rng, _ROUGH_TOL, _ROUGH_SWEEPS, None, False)
        limits = {"nonnegative": list(self.nonnegative), "ridge": None, "fixed": fixed}
        fit = CPFit(take_in(data, progress), options, progress, self.rank, True, None, **limits)
        model, xp = fit.run(), self.term.xp
        if race and model.info:
            self.raced = model.info.starts, model.info.starts_at_best
        # A component that least squares had no use for would stay zero.
        alive = (model.weights > 1e-6 * model.weights[0])[:, None]
        sizes = model.weights[:, None] ** (1 / (model.ndim - len(fixed)))
        pairs = zip(model.factors, self.random(), strict=True)
        return [xp.where(alive, factor.mT * sizes, spare / 10) for factor, spare in pairs]


class EM:
    """Multiplicative updates for the Poisson loss, with momentum on the factors' logarithms.

    A step shares each count among the components, and gives all factors the margins of those
    shares at once. That leaves a random start much sooner than L-BFGS does, and it estimates the
    means of any positive data.
    """

    def __init__(self, term: Term, factors: list[Array]) -> None:
        self.term, self.factors, self.previous = term, factors, factors
        self.deviance, self.streak = math.inf, 0

    def advance(self, steps: int, tol: float = -math.inf) -> "EM":
        """Take steps until one gains less than `tol`."""
        term, xp, modes = self.term, self.term.xp, range(len(self.factors))
        for _ in range(steps):
            momentum = self.streak / (self.streak + 1)
            pairs = zip(self.factors, self.previous, strict=True)
            guess = [rows * xp.clip(rows / old, 0.2, 5.0) ** momentum for rows, old in pairs]
            deviance, slopes = term.gradients(Poisson(), guess, modes)
            deviance = float(deviance)
            if self.streak and not deviance <= self.deviance:
                self.streak = 0
                continue
            pairs = zip(slopes, term.exposures(guess, modes), strict=True)
            ratios = [1 - slope / nonzero_or_one(xp, 2 * exposure) for slope, exposure in pairs]
            self.previous, self.factors = self.factors, self._scaled(guess, ratios)
            gain, self.deviance = self.deviance - deviance, deviance
            self.streak += 1
            if self.streak > 3 and gain <= tol * deviance:
                break
        return self

    def _scaled(self, factors: list[Array], ratios: list[Array]) -> list[Array]:
        """Each mode's update alone would give a component its whole growth, so they share it."""
        xp, updated = self.term.xp, []
        for rows, ratio in zip(factors, ratios, strict=True):
            mean = xp.mean(rows, axis=-1, keepdims=True)
            rows = xp.maximum(rows * ratio, _EM_FLOOR**2 * mean)
            growth = xp.mean(rows, axis=-1, keepdims=True) / mean
            rows = xp.maximum(rows, _EM_FLOOR * growth * mean) * growth ** (1 / len(factors) - 1)
            updated.append(xp.clip(rows, xp.finfo(rows.dtype).smallest_normal ** 0.25))
        return updated
