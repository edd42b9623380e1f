"""The starts of a generalized fit, as rank-first factors in the units of the data."""

import math
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np

from nmode.algebra.arrays import inverse_order, nonzero_or_one, permute_modes
from nmode.cp.fit import CPFit
from nmode.fitting.life_cycle import Options
from nmode.generalized.intake import is_sampled
from nmode.generalized.listed import ListedTerm, PoissonTerm
from nmode.generalized.terms import DenseTerm, Term
from nmode.losses import Loss, NegativeBinomial, Poisson
from nmode.operands.coo.tensor import SparseTensor
from nmode.operands.intake import take_in
from nmode.progress import Progress
from nmode_backends import Array

# A race of EM: the starts that are left in each stage, and the steps that each of them takes.
_RACE = ((4, 15), (2, 15))
# EM then goes on for at most so many steps, while they gain this share.
_EM_STEPS, _EM_TOL = 60, 1e-4
# EM keeps entries above this share of their column's mean, from where they can grow again.
_EM_FLOOR = 1e-4
# The zeros of a least-squares start are raised further.
_LIFT = 1e-2
# Least squares is given values within so many median deviations, or data shrunk this much.
_OUTLYING, _SHRINKAGE = 6, 0.1
_ROUGH_TOL, _ROUGH_SWEEPS = 1e-4, 30


class Starts(NamedTuple):
    """Draws starts for a term whose observed entries have this mean."""

    term: Term
    loss: Loss
    rank: int
    mean: float
    nonnegative: Sequence[int]
    rng: np.random.Generator

    def draw(self, init: str, race: bool) -> list[Array]:
        """A start by the method "auto" or "random". With `race` it is the best of several."""
        if not self.loss.nonnegative:
            return self._from_least_squares(init, race)
        if init == "auto" and isinstance(self.term, DenseTerm):  # least squares is far quicker
            # The best least-squares fit of counts leads no further than the first.
            race = race and not isinstance(self.loss, Poisson | NegativeBinomial)
            xp, factors = self.term.xp, self._from_least_squares(init, race)
            factors = [xp.maximum(f, _LIFT * xp.mean(f, axis=-1, keepdims=True)) for f in factors]
            return EM(self.term.rough, factors).advance(_EM_STEPS, 10 * _EM_TOL).factors
        term = self.term
        if is_sampled(term):  # EM needs no sample
            term = PoissonTerm(term.backend, term.shape, *self._stored(term.x))
        runs = [EM(term.rough, self.random()) for _ in range(_RACE[0][0] if race else 1)]
        for count, steps in _RACE if race else ():
            runs = sorted((run.advance(steps) for run in runs[:count]), key=lambda r: r.deviance)
        return runs[0].advance(_EM_STEPS, _EM_TOL).factors

    def random(self) -> list[Array]:
        """Positive factors of a model with about the data's mean."""
        term = self.term
        size = (abs(self.mean or 1) / self.rank) ** (1 / len(term.shape))
        draws = [size * self.rng.uniform(0.4, 1.6, (self.rank, n)) for n in term.shape]
        return [term.backend.from_numpy(rows, term.device, term.dtype) for rows in draws]

    def _from_least_squares(self, init: str, race: bool) -> list[Array]:
        """A rough least-squares fit of the values that the model should have."""
        term, xp, values = self.term, self.term.xp, self.targets(self.term.x)
        if isinstance(term, DenseTerm):
            values = (
                values if term.weights is None else xp.where(term.weights > 0, values, math.nan)
            )
            return self._least_squares(
                permute_modes(xp, values, inverse_order(term.order)), init, race
            )
        assert isinstance(term, ListedTerm)
        if not is_sampled(term):
            data = SparseTensor(term.cells, values, term.shape, fill_value=math.nan)
            return self._least_squares(data, init, race)
        # One component gives the zeros their value, and what is left is sparse.
        offset = float(self.targets(xp.zeros_like(term.x[:1]))[0])
        data = SparseTensor(*self._stored(values - offset), term.shape)
        factors = self._least_squares(data, init, race)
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

    def _least_squares(self, data: Array, init: str, race: bool) -> list[Array]:
        starts, progress = None if race else 1, Progress("gcp", None, show=False)
        intake = take_in(data, progress)
        # A fit with holes that converges may raise its ridge, and lose components for good.
        tol = 0.0 if intake.operand.missing else _ROUGH_TOL
        options = Options("gcp", init, starts, self.rng, tol, _ROUGH_SWEEPS, None, False)
        limits = {"nonnegative": list(self.nonnegative), "ridge": None, "fixed": ()}
        fit = CPFit(intake, options, progress, self.rank, True, None, **limits)
        model, xp = fit.run(), self.term.xp
        # A component that least squares had no use for would stay zero.
        alive = (model.weights > 1e-6 * model.weights[0])[:, None]
        sizes = model.weights[:, None] ** (1 / model.ndim)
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
