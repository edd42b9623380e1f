"""One call of `parafac2`, from its options to its model."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from nmode import checks
from nmode.algebra.arrays import nonzero_or_one
from nmode.constraints import NonNegative, Simplex
from nmode.constraints.combination import (
    Combination,
    combinations,
)
from nmode.cp import ridge
from nmode.cp.als import Start
from nmode.cp.arrangement import arranged, made_feasible
from nmode.cp.composite import CompositeFit, in_other_units
from nmode.cp.degeneracy import warn_if_degenerate
from nmode.cp.given import following
from nmode.cp.knockout import Knockout
from nmode.cp.limits import Constraints
from nmode.cp.plan import default_tol
from nmode.fitting.driver import Observers, iterate
from nmode.fitting.life_cycle import Options
from nmode.models.cp import CPTensor, normal_form
from nmode.models.parafac2 import Parafac2Tensor
from nmode.progress import Progress
from nmode.shifted import signs, starts
from nmode.shifted.direct import DirectProblem, SliceProblem
from nmode.shifted.given import given_start
from nmode.shifted.newton import NewtonALS
from nmode.shifted.profiles import ADMM, ProfileProblem
from nmode.shifted.reduction import reduced
from nmode.shifted.slices import Stack
from nmode_backends import Array

# A slow default fit ends when its sweeps move the error by less than this share each.
_SETTLED, _SETTLED_WITH_HOLES, _SETTLED_WITH_MULTIPLIERS = 2e-6, 1e-5, 1e-6


class Parafac2Fit(CompositeFit[Parafac2Tensor]):
    """A PARAFAC2 fit of stacked slices under checked constraints."""

    problem: SliceProblem

    def __init__(
        self, stack: Stack, options: Options, progress: Progress, rank: int, limits: Constraints
    ) -> None:
        super().__init__(stack.intake, options, progress, given_start(options.init, stack, rank))
        self.stack, self.rank, self.limits, data = stack, rank, limits, stack.intake.operand
        self.combined = combinations(limits.constraints, limits.nonnegative)
        self._check_constraints()
        checks.dense_size((self.count, max(data.shape), rank), "the factors")
        settled = _SETTLED_WITH_HOLES if data.missing else _SETTLED
        self.stopping = self.stopping_rule(default_tol(data), 4 * data.eps, settled)
        self.stopping = replace(self.stopping, window=6)
        if 1 in self.combined and self.stopping.settled:  # there a resting error is not enough
            tol = max(self.stopping.tol, settled, _SETTLED_WITH_MULTIPLIERS)
            self.stopping = replace(self.stopping, tol=tol, settled=0.0)
        self.diverged = False
        if data.missing:
            self.unobserved = [np.zeros(1, bool), np.zeros(1, bool), stack.unobserved_columns()]

    def _check_constraints(self) -> None:
        data, layout = self.intake.operand, self.stack.layout
        sizes = layout.count, int(layout.lengths.min()), data.shape[1]
        self.limits.check_feasible(data, self.rank, sizes)
        if sum(each.rescaling == "none" for each in self.combined.values()) == 3:
            raise ValueError(
                "constraints fix the scale of every mode, so none can carry the weights"
            )
        if 1 in self.combined and self.combined[1].sums_columns and self.limits.constraints[0]:
            raise ValueError(
                "with Simplex() on mode 1, mode 0 takes up the profiles' sums, and so can have no "
                "constraints; nonnegative= works"
            )

    def _problems(self) -> tuple[DirectProblem, DirectProblem]:
        """The problem without constraints on the profiles: of the data, and of its stand-in."""
        data, layout = self.intake.operand, self.stack.layout
        others = {n: each for n, each in self.combined.items() if n != 1 and not each.is_plain}
        nonnegative = [n for n in self.limits.nonnegative if n != 1]
        whole = DirectProblem(data, range(3), nonnegative, constraints=others, layout=layout)
        whole = whole.ordered()
        if self.limits.ridge:
            given = in_other_units(self.limits.ridge, 1 / float(data.scale), 3, most=1e6)
            whole = replace(whole, ridge=ridge.beside(data, np.array(given)))
        elif self.limits.ridge is None and data.missing:
            # That of the stack as a matrix. Twice as much predicts better, but takes components.
            strength = ridge.noise_strength(whole.matrix, self.rank)
            whole = replace(whole, strength=ridge.beside(data, strength))
        operand, layout = reduced(self.stack, self.rank)
        return whole, replace(whole, operand=operand, layout=layout)

    def run(self) -> Parafac2Tensor:
        model = super().run()
        for mode, each in self.combined.items():
            if mode != 1:
                each.check_met(model.stacked[mode], mode)
        return model

    def _starts(self) -> list[Array]:
        self.whole, small = self._problems()
        self.problem, factors = small, self._direct_starts(small)
        return self._with_profiles(small, factors) if 1 in self.combined else factors

    def _swept(self, factors: list[Array], observers: Observers) -> list[Array]:
        """While components run away, a default fit goes on with a ridge."""
        record, stopping, data = self.record, self.stopping, self.intake.operand
        algorithm: Any = ADMM if 1 in self.combined else NewtonALS
        start = Start.NEAR if self.races or self.given else Start.RAW
        bounded = self.limits.ridge is None and algorithm is NewtonALS
        ceiling = [2 * ridge.LARGEST_WEIGHT] * bounded
        while True:
            solver = algorithm(self.problem, factors, stopping.tol, start, *ceiling)
            factors = iterate(solver, stopping, record, observers)
            if not (bounded and record.converged.all()) or record.interrupted:
                return factors
            best = int(record.errors.argmin())
            weight = ridge.component_weights(self.problem, factors[:3])[best].max()
            if weight <= ridge.LARGEST_WEIGHT or record.errors[best] < data.eps**0.4:
                return factors
            now = ridge.parts(self.problem, record.errors).sum(axis=0)
            stronger = ridge.beside(data, ridge.raised(3 * now, record.errors)[best])
            self.problem = replace(self.problem, ridge=stronger)
            start, self.diverged = Start.NEAR, True

    def _direct_starts(self, small: DirectProblem) -> list[Array]:
        """[A, H, C, P] for each start."""
        xp, found = small.operand.xp, list[Array]()
        self.matrix: list[Array] = []
        knockout = Knockout(starts.Entrants, self.options.max_iter, self.progress)
        if wanted := self.count - (self.given is not None):
            singular = self.given is None and self.options.init != "random"
            found, agreed, self.matrix = starts.find(
                small, self.rank, self.options.rng, knockout, wanted, self.races, singular
            )
            if self.races:
                self.raced = max(starts.STARTS, self.count), agreed
            if 1 not in self.combined:
                found = arranged(small, found)
            found = self._rotated(small, found)
        if self.given is None:
            return found
        given = [xp.astype(rows, small.operand.dtype)[None, ...] for rows in self.given]
        if small.operand is not self.whole.operand:
            given = self._rotated(small, given)
        if small.strength is not None and self.options.max_iter:
            given = starts.near_to_data(small, given, knockout)
        return [xp.concat(pair) for pair in zip(given, found, strict=True)] if found else given

    def _rotated(self, problem: DirectProblem, factors: list[Array]) -> list[Array]:
        """A, H and C with the P that suits them. Holes are filled by the low-rank fit."""
        xp, dtype = problem.operand.xp, problem.operand.dtype
        a, h, c = (xp.astype(rows, dtype, copy=False) for rows in factors[:3])
        if problem.operand.missing:
            products = (c @ self.matrix[1].mT) @ self.matrix[0]
        else:
            products = problem.of_scores(c).mttkrp
        return [a, h, c, problem.procrustes([a, h], products)]

    def _with_profiles(self, small: DirectProblem, factors: list[Array]) -> list[Array]:
        """Turn to the problem in which the profiles are constrained."""
        whole, xp = self.whole, self.whole.operand.xp
        if small.operand is not whole.operand:
            factors = self._rotated(whole, factors)
        self.problem = problem = ProfileProblem(
            whole.operand,
            range(3),
            self.limits.nonnegative,
            whole.ridge,
            whole.strength,
            constraints={**whole.constraints, 1: self.combined[1]},
            layout=whole.layout,
        ).ordered()
        each = [problem.entered(start) for start in zip(*map(xp.unstack, factors), strict=True)]
        return [xp.stack(parts) for parts in zip(*each, strict=True)]

    def _model(self, factors: list[Array], best: int, **fields: Any) -> Parafac2Tensor:
        problem, stack, data = self.problem, self.stack, self.intake.operand
        if not self.record.sweeps.all():
            factors = self._feasible(factors)
        if problem.operand is not data:
            problem, factors = self.whole, self._rotated(self.whole, factors)
        factors = [factors[0], problem.profiles(factors), factors[2]]
        error = SliceProblem(data, (), layout=stack.layout).error(factors) * float(data.energy)
        fields |= self.limits._asdict()
        if self.limits.ridge is None:
            chosen = ridge.parts(self.problem, np.array([error])).sum()
            fields["ridge"] = in_other_units(chosen, float(data.scale), 3)
        route = "race" if self.races else "model" if self.given else self.options.init
        route += ", roots" * (self.problem.operand is not data)
        info = self._info(error, best, missing=stack.missing, route=route, **fields)
        weights, (a, b, c) = self._normalized(factors)
        lengths = stack.slices.lengths
        b = stack.layout.picked(b.mT, stack.layout.places(lengths)).mT
        return Parafac2Tensor(
            weights * data.xp.astype(data.scale * data.energy, data.dtype),
            stacked=(a, b, c),
            lengths=lengths,
            row_labels=stack.slices.row_labels,
            info=info,
            **stack.slices.labels._asdict(),
        )

    def _feasible(self, factors: list[Array]) -> list[Array]:
        """The nearest factors that meet the constraints, for a model that got no sweep."""
        others = {n: each for n, each in self.combined.items() if n != 1}
        factors = made_feasible(replace(self.problem, constraints=others), factors)
        if each := self.combined.get(1):
            groups = self.stack.layout.split(factors[1])
            factors[1] = self.stack.layout.joined(
                [each.prox(b.mT, b[..., :1, :1] * 0 + 1).mT for b in groups]
            )
        return factors

    def _normalized(self, factors: list[Array]) -> tuple[Array, list[Array]]:
        """Unit columns in A, C and every B_i, and amounts that are positive where they can be."""
        backend, layout, (a, b, c) = self.intake.operand.backend, self.stack.layout, factors
        xp, of_b = backend.xp, self.combined.get(1, Combination(()))
        if all(n not in self.combined for n in (0, 1)):
            flips = signs.of_slices(xp, a, a)
            a, b = a * flips, layout.scaled(flips, b)
        if of_b.sums_columns:
            sums = layout.sums(b)
            a, b = a * sums, layout.scaled(1 / nonzero_or_one(xp, sums), b)
        # The profiles come first, so that they take the signs.
        by_mode = self.limits.constraints or ((),) * 3
        parts = [NonNegative() if of_b.sums_columns and p == Simplex() else p for p in by_mode[1]]
        limits = self.limits._replace(
            nonnegative=tuple((1, 0, 2)[n] for n in self.limits.nonnegative),
            constraints=(tuple(parts), by_mode[0], by_mode[2]),
        )
        weights, (b, a, c) = normal_form(backend, xp.ones_like(a[:, 0]), [b.mT, a.mT, c.mT], limits)
        if self.given:
            old_a, h, old_c, p = self.given
            init = CPTensor._of(weights, [(h @ p).mT, old_a.mT, old_c.mT])
            weights, (b, a, c) = following(self.intake.operand, limits, weights, [b, a, c], init)
        if of_b.rescaling != "none":
            gain: Any = math.sqrt(layout.count)
            if of_b.sums_columns:
                gain = 1 / nonzero_or_one(xp, xp.max(layout.sums(b.mT), axis=-1))
            weights, b = weights / gain, b * gain
        return weights, [a, b, c]

    def review(self, model: Parafac2Tensor) -> None:
        if not self.limits.ridge:
            cp = CPTensor(model.weights, model.stacked, info=model.info)
            warn_if_degenerate(cp, self.diverged or bool(self.record.slow.any()))
