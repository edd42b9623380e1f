"""One call of `coupled_cp`: its stages, and the models that it returns."""

from dataclasses import replace
from typing import Any

import numpy as np

from nmode import checks
from nmode.algebra.arrays import real_dot
from nmode.algebra.columns import order_like, signs_like, take_columns
from nmode.coupled import starts
from nmode.coupled.inputs import Joined, check_overlap
from nmode.coupled.problem import CoupledALS, CoupledProblem
from nmode.coupled.transform import noise, with_lacking_rows
from nmode.cp import ridge
from nmode.cp.als import Start
from nmode.cp.composite import CompositeFit, in_other_units
from nmode.cp.degeneracy import warn_if_degenerate
from nmode.cp.knockout import Knockout
from nmode.cp.limits import Constraints
from nmode.cp.plan import default_tol, settled_share
from nmode.cp.starts import unit_rows
from nmode.fitting.driver import Observers, iterate, read
from nmode.fitting.life_cycle import Options
from nmode.models.coupled import CoupledModels
from nmode.models.cp import CPTensor
from nmode.models.labels import Labels
from nmode.progress import Progress
from nmode_backends import Array

# The ridge of complete data, over its squared error. It keeps components finite, and costs nothing.
_LEAST = 2e-5
_CORE_SWEEPS, _CORE_TOL = 200, 3e-7


class CoupledFit(CompositeFit[CoupledModels]):
    """A coupled CP fit by least squares."""

    problem: CoupledProblem

    def __init__(
        self,
        data: Joined,
        options: Options,
        progress: Progress,
        rank: int,
        shares: np.ndarray,
        limits: Constraints,
    ) -> None:
        intakes = [x.intake for x in data.inputs]
        tracked = next((x for x in intakes if x.tracked is not None), intakes[0])
        super().__init__(tracked, options, progress, starts.given_start(options.init, data, rank))
        self.data, self.rank, self.shares = data, rank, shares
        self.nonnegative, self.given_ridge = limits.nonnegative, limits.ridge
        checks.dense_size((self.count, max(*data.sizes, rank), rank), "the factors")
        check_overlap(data)
        operands = [x.operand for x in intakes]
        settled = min(map(settled_share, operands))
        self.stopping = self.stopping_rule(default_tol(operands[0]), 4 * operands[0].eps, settled)
        present = [np.array(list(data.present(n).values())) for n in range(len(data.sizes))]
        self.unobserved = [seen.sum(axis=0) == 0 for seen in present]
        self.partial = [n for n, seen in enumerate(present) if (seen.any(0) > seen.all(0)).any()]

    def _starts(self) -> list[Array]:
        plain = CoupledProblem.of(self.data, self.shares.tolist(), self.nonnegative)
        factors = self._factors(plain)
        self.problem = self._penalized(plain, factors)
        return factors

    def _swept(self, factors: list[Array], observers: Observers) -> list[Array]:
        solver = CoupledALS(self.problem, factors, self.stopping.tol, Start.NEAR)
        return iterate(solver, self.stopping, self.record, observers)

    def _penalized(self, problem: CoupledProblem, factors: list[Array]) -> CoupledProblem:
        """With the user's ridge, or with one that follows the noise where anything is missing."""
        if self.given_ridge is None:
            return starts.with_noise_ridge(problem, factors, self._chosen)
        powers = starts.orders(problem) ** -1.0
        ridges = np.full_like(powers, self.given_ridge)
        return problem.penalized(ridges, powers, follows=False) if self.given_ridge else problem

    def _factors(self, plain: CoupledProblem) -> list[Array]:
        """The factors of each start that is fitted to the end."""
        options, xp, given = self.options, plain.operand.xp, self.given
        strong, faded = np.zeros((2, len(plain.terms)))
        for t, term in enumerate(plain.terms):
            strong[t] = ridge.noise_strength(term.problem, self.rank, fades=False)
            if term.problem.operand.missing:
                faded[t] = ridge.noise_strength(term.problem, self.rank)
        self._chosen = strong if self.partial else faded + _LEAST
        if given:
            given = [xp.abs(f) if n in plain.nonnegative else f for n, f in enumerate(given)]
            if self.count == 1:
                return given
        wanted = self.count - bool(given)
        count = max(starts.STARTS, wanted) if self.races else wanted
        factors = starts.random_starts(plain, self.data, self.rank, options.rng, count)
        if options.max_iter:
            small = starts.on_cores(plain, self.rank)
            knockout = Knockout(starts.Entrants, options.max_iter, self.progress)
            field = starts.damped(small, factors, knockout)
            factors = field.factors
            if self.races:
                factors, agreed = starts.race(small, field, strong, wanted, knockout)
                self.raced = count, agreed
                noisy = starts.with_noise_ridge(small, factors, strong)
                factors = starts.with_exchanges(noisy, self.data, factors, options.rng, knockout)
            if any(term.problem.bases for term in small.terms):
                small = self._penalized(small, factors)
                factors = knockout.heat(small, factors, _CORE_SWEEPS, _CORE_TOL).factors
        return [xp.concat(pair) for pair in zip(given, factors, strict=True)] if given else factors

    def _model(self, factors: list[Array], best: int, **fields: Any) -> CoupledModels:
        problem, data = self.problem, self.data
        squares = self._squared_errors(factors)
        if self.partial and self.given_ridge is None and self.record.sweeps.all():
            counts = np.array([term.problem.operand.count for term in problem.terms], float)
            for mode in self.partial:
                variances = self.shares * squares / counts
                factors[mode] = with_lacking_rows(problem, factors, data, mode, variances)
            squares = self._squared_errors(factors)
        operands = [x.intake.operand for x in data.inputs]
        fields |= {"nonnegative": self.nonnegative, "ridge": self.given_ridge or 0.0}
        route = "race" if self.races else "model" if self.given else "random"
        error, missing = np.sqrt(squares @ self.shares), sum(x.missing for x in operands)
        info = self._info(error, best, missing=missing, route=route, **fields)
        scales, ridges = read([x.scale for x in operands])[:, 0], self._ridges(info.error)
        if self.given and best:  # only another start has an order of its own
            new = [unit_rows(problem.operand, rows).mT for rows in factors[:-1]]
            old = [rows[0, ...].mT for rows in self.given[:-1]]
            order = order_like(problem.operand.backend, new, old)
            factors = [take_columns(problem.operand.xp, rows.mT, order).mT for rows in factors]
        *factors, weights = self._normalized(factors)
        models = []
        for t, (intake, modes, _) in enumerate(data.inputs):
            own = replace(
                info,
                error=float(np.sqrt(squares[t])),
                history=(),
                missing=intake.operand.missing,
                nonnegative=tuple(k for k, n in enumerate(modes) if n in self.nonnegative),
                ridge=in_other_units(ridges[t], scales[t], len(modes)),
            )
            names, labels = [data.names[n] for n in modes], [data.labels[n] for n in modes]
            known = Labels.of(names, labels, [data.sizes[n] for n in modes])._asdict()
            columns = [factors[n] for n in modes]
            models.append(CPTensor(weights[t, :] * float(scales[t]), columns, info=own, **known))
        gains = (np.sqrt(self.shares) / scales).tolist()
        misses = noise(problem, [*(factor.mT for factor in factors), weights.mT], data)
        return CoupledModels(models, [m.mode_names for m in models], gains, misses, info)

    def _squared_errors(self, factors: list[Array]) -> np.ndarray:
        """Those of the terms, taken from the residual if norms cannot give them ten digits."""
        problem = self.problem
        squares = read([problem.squared_errors(factors)])[0]
        noise = problem.operand.eps * (1 + read([problem.squared_weights(factors)])[0, 0])
        for t in np.flatnonzero(squares * 1e-10 < noise).tolist():
            exact = problem.terms[t].squared_residual(factors, factors[-1][:, t : t + 1])
            squares[t] = read([exact])[0, 0]
        return np.asarray(squares)

    def _ridges(self, error: float) -> np.ndarray:
        """Each term's own, for data of norm 1."""
        if self.problem.ridges is None:
            return np.zeros_like(self.shares)
        ridges = read([self.problem.ridges])[0] / self.shares
        return np.asarray(ridges * (1 if self.problem.strength is None else error**2))

    def _normalized(self, factors: list[Array]) -> list[Array]:
        """Unit columns (I_n, R) and weights (T, R), with the heaviest component first.

        The largest entry of a column is positive, unless its sign keeps a weight positive. A given
        start sets the order and the signs instead.
        """
        problem, operand, xp = self.problem, self.problem.operand, self.problem.operand.xp
        *factors, weights = factors
        lengths = [xp.sqrt(real_dot(xp, rows, rows))[:, None] for rows in factors]
        peaks = [
            xp.take_along_axis(f, xp.argmax(xp.abs(f), axis=-1, keepdims=True), axis=-1)
            for f in factors
        ]
        for n, old in enumerate(self.given[:-1] if self.given else ()):
            if n not in self.nonnegative:
                peaks[n] = signs_like(xp, factors[n].mT, old[0, ...].mT).mT
        sizes = read([(x * xp.sign(p))[:, 0] for x, p in zip(lengths, peaks, strict=True)])
        values, uses = read(xp.unstack(weights.mT)), read(xp.unstack(problem.uses)) > 0
        values = values * [np.prod(sizes[own], axis=0) for own in uses.T]
        sizes[sizes == 0] = 1
        # Each term flips a mode that no term before it has, and if it can, one that is its own.
        for t, term in enumerate(problem.terms):
            free = [n for n in term.modes if n not in self.nonnegative and not uses[n, :t].any()]
            for n in sorted(free, key=lambda n: uses[n].sum() > 1)[:1]:
                signs = np.where(values[t] < 0, -1, 1)
                sizes[n], values[uses[n]] = sizes[n] * signs, values[uses[n]] * signs
        heaviest_first = np.argsort(-(self.shares @ values**2), kind="stable")
        order = np.arange(self.rank) if self.given else heaviest_first
        columns = operand.backend.from_numpy(order, operand.device)
        divisors = xp.unstack(ridge.beside(operand, sizes))
        units = [xp.take(f.mT / d, columns, axis=1) for f, d in zip(factors, divisors, strict=True)]
        return [*units, ridge.beside(operand, values[:, order])]

    def review(self, model: CoupledModels) -> None:
        for each in () if self.given_ridge else model:
            warn_if_degenerate(each, bool(self.record.slow.any()))
