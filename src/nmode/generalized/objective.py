"""What a generalized fit minimizes: the deviance, a ridge, a prior and the constraints' penalties.

It is put in the units of a least-squares `Problem`, whose ridge and constraints it shares: the
model is divided by about its norm, and the deviance by that of a constant.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from nmode.cp.problem import Problem
from nmode.cp.ridge import beside
from nmode.generalized.terms import Term
from nmode.losses import LOSSES, Huber, Loss
from nmode_backends import Array

# The prior's pseudocount, where the data is as noisy as Poisson counts.
_PSEUDOCOUNT = 0.5
# Huber's loss pulls towards an outlier as hard as towards any residual at its threshold. A ridge
# that pulls back this many times as hard as typical noise keeps spare components from following.
_AGAINST_OUTLIERS = 1.0


@dataclass(frozen=True)
class Objective:
    """A function of rank-first factors, which is deviance / unit + penalties.

    Attributes:
        given: The user's loss, whose parameter may be open.
        loss: The same with the latest estimate of it.
        scale: What the first free factor is multiplied by to give the model.
        strength: If not None, the ridge is this times the noise's share of the deviance.
        least_ridge: What that ridge stays above.
        pseudocount: The α of a Dirichlet prior on each column a of the `counted` modes, which adds
            −2α Σ log(a / mean(a)) to the deviance, and so keeps every rate above zero.
        fixed_norm: What the fixed factors were divided by, in all.
    """

    term: Term
    given: Loss
    loss: Loss
    problem: Problem
    scale: float = 1.0
    unit: float = 1.0
    strength: float | None = None
    least_ridge: float = 0.0
    counted: Sequence[int] = ()
    pseudocount: float = 0.0
    fixed_norm: float = 1.0

    @property
    def free_scale(self) -> float:
        """The `scale` that goes with the user's own fixed factors."""
        return self.scale / self.fixed_norm

    @property
    def ridge_unit(self) -> float:
        """The user's `ridge` that is 1 in these units."""
        return float(self.unit / self.free_scale ** (2 / len(self.problem.free)))

    @cached_property
    def rough(self) -> "Objective":
        """The same in single precision if that is quicker. A user's loss may need all digits."""
        is_exact = type(self.loss) not in LOSSES.values() or self.term.rough is self.term
        return self if is_exact else replace(self, term=self.term.rough)

    def model(self, factors: Sequence[Array]) -> list[Array]:
        """The factors of the model itself."""
        first = self.problem.free[0]
        return [rows * self.scale if n == first else rows for n, rows in enumerate(factors)]

    def rescaled(self, derivative: Array, mode: int, order: int = 1) -> Array:
        """A derivative of the deviance with respect to the model's factor, in these units."""
        return derivative * (self.scale ** (order * (mode == self.problem.free[0])) / self.unit)

    def at(self, factors: Sequence[Array], deviance: float) -> Self:
        """The objective with all that follows the noise set for this model."""
        if not (self.given._is_open or self.strength or self.counted):
            return self
        loss, problem = self.term.estimated(self.given, self.model(factors)), self.problem
        if loss != self.loss:
            deviance = float(self.term.gradients(loss, self.model(factors))[0])
        noise, pseudocount = loss._noise(abs(deviance), problem.operand.count), 0.0
        if self.strength is not None:
            ridge = max(self.strength * min(noise / self.unit, 1), self.least_ridge)
            if isinstance(loss, Huber):
                deviation = math.sqrt(noise / problem.operand.count)
                ridge = max(ridge, _AGAINST_OUTLIERS * deviation * self.scale / self.unit)
            problem = replace(problem, ridge=beside(problem.operand, np.array(ridge)))
        if self.counted:
            pseudocount = _PSEUDOCOUNT * min(noise / max(self.term.nonzeros, 1), 1)
        return replace(self, loss=loss, problem=problem, pseudocount=pseudocount)

    @cached_property
    def settings(self) -> list[float]:
        """The numbers that `at` sets."""
        ridge = 0.0 if self.problem.ridge is None else float(self.problem.ridge)
        return [ridge, self.pseudocount, *(vars(self.loss).values() if self.given._is_open else ())]

    def evaluate(
        self, factors: Sequence[Array], modes: Sequence[int] = ()
    ) -> tuple[Array, Array, list[Array]]:
        """The value, the deviance, and the gradients of deviance and prior for `modes`."""
        xp = self.term.xp
        deviance, slopes = self.term.gradients(self.loss, self.model(factors), modes)
        slopes = [self.rescaled(slope, n) for n, slope in zip(modes, slopes, strict=True)]
        penalty = self.problem.objective(0.0, factors)
        for mode in self.counted:
            values, slope, _ = self.prior(mode, factors[mode], factors[mode])
            penalty = penalty + xp.sum(values)
            slopes = [s + slope if n == mode else s for n, s in zip(modes, slopes, strict=True)]
        return deviance / self.unit + penalty, deviance, slopes

    def prior(self, mode: int, rows: Array, usual: Array) -> tuple[Array, Array, Array]:
        """For each entry of a counted factor: the prior's value, slope and curvature.

        Columns are compared with the means of the `usual` ones, which leaves the rows independent.
        """
        xp, strength = self.term.xp, 2 * self.pseudocount / self.unit
        tiny = xp.finfo(rows.dtype).smallest_normal ** 0.4
        rows, means = rows + tiny, xp.mean(usual, axis=-1, keepdims=True) + tiny
        values = rows / means - 1 - xp.log(rows / means)
        return strength * values, strength * (1 / means - 1 / rows), strength / rows**2

    def hessians(self, factors: Sequence[Array], modes: Sequence[int]) -> list[Any]:
        """About the Hessian of the deviance in each row of `modes`."""
        parts = self.term.curvatures(self.loss, self.model(factors), modes)
        return [self.rescaled(part, n, 2) for n, part in zip(modes, parts, strict=True)]

    def hessian_products(self, factors: Sequence[Array], modes: Sequence[int]) -> list[Array]:
        """Those Hessians times their own rows, which costs no more than a gradient."""

        def product(x: Array, m: Array) -> tuple[None, Array]:
            return None, self.loss.curvature(self.term.xp, x, m) * m

        model = self.model(factors)
        parts = self.term.sums(product, model, model, modes)[1]
        return [self.rescaled(part, n) for n, part in zip(modes, parts, strict=True)]

    def penalty_curvature(self, mode: int, rows: Array) -> Array:
        """That of the ridge and the prior, for each entry of a factor."""
        prior = self.prior(mode, rows, rows)[2] if mode in self.counted else 0 * rows
        return prior if self.problem.ridge is None else prior + 2 * self.problem.ridge
