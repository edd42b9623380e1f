"""One call of `coupled_cp`: its stages, and the models that it returns."""

from collections.abc import Sequence
from dataclasses import replace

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
from nmode.cp.degeneracy import warn_if_degenerate
from nmode.cp.knockout import Field, Knockout
from nmode.cp.plan import default_tol, settled_share
from nmode.cp.starts import unit_rows
from nmode.fitting.driver import Observers, Record, State, iterate, read
from nmode.fitting.life_cycle import Fit, Options
from nmode.models.coupled import CoupledModels
from nmode.models.cp import CPTensor
from nmode.progress import Progress
from nmode_backends import Array

# The ridge of complete data, over its squared error. It keeps components finite, and costs nothing.
_LEAST = 2e-5
_SAME_ERROR, _CORE_SWEEPS, _CORE_TOL = 1e-4, 200, 3e-7


class CoupledFit(Fit[CoupledModels]):
    """A coupled CP fit by least squares."""

    def __init__(
        self,
        data: Joined,
        options: Options,
        progress: Progress,
        rank: int,
        shares: np.ndarray,
        nonnegative: Sequence[int],
        given_ridge: float | None,
    ) -> None:
        intakes = [x.intake for x in data.inputs]
        super().__init__(
            next((x for x in intakes if x.tracked is not None), intakes[0]), options, progress
        )
        self.data, self.rank, self.count = data, rank, options.starts or 1
        self.shares, self.nonnegative, self.given_ridge = shares, tuple(nonnegative), given_ridge
        checks.dense_size((self.count, max(*data.sizes, rank), rank), "the factors")
        check_overlap(data)
        self.given = starts.given_start(options.init, data, rank)
        self.races = self.given is None and options.init == "auto" and options.starts != 1
        self.races &= options.tol != 0 and options.max_iter > 0
        operands = [x.operand for x in intakes]
        settled = min(map(settled_share, operands))
        self.stopping = self.stopping_rule(default_tol(operands[0]), 4 * operands[0].eps, settled)
        present = [np.array(list(data.present(n).values())) for n in range(len(data.sizes))]
        self.unobserved = [seen.sum(axis=0) == 0 for seen in present]
        self.partial = [n for n, seen in enumerate(present) if (seen.any(0) > seen.all(0)).any()]
        self.record, self.agreed = Record(self.count), 1

    def run(self) -> CoupledModels:
        plain = CoupledProblem.of(self.data, self.shares.tolist(), self.nonnegative)
        with np.errstate(all="ignore"):  # a step may overflow, and is then rejected
            factors = self._starts(plain)
            self.problem = self._penalized(plain, factors)
            factors = [rows[0, ...] for rows in factors] if self.count == 1 else factors
            solver = CoupledALS(self.problem, factors, self.stopping.tol, Start.NEAR)
            callback = self.options.callback
            observers = Observers(self.progress, callback and (lambda s: callback(self._models(s))))
            factors = iterate(solver, self.stopping, self.record, observers)
        self.interrupted = self.record.interrupted
        return self._models(factors)

    def _penalized(self, problem: CoupledProblem, factors: list[Array]) -> CoupledProblem:
        """With the user's ridge, or with one that follows the noise where anything is missing."""
        if self.given_ridge is None:
            return starts.with_noise_ridge(problem, factors, self._chosen)
        powers = starts.orders(problem) ** -1.0
        pulls = np.full_like(powers, self.given_ridge)
        return problem.penalized(pulls, powers, follows=False) if self.given_ridge else problem

    def _starts(self, plain: CoupledProblem) -> list[Array]:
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
                factors, self.agreed = starts.race(small, field, strong, wanted, knockout)
                noisy = starts.with_noise_ridge(small, factors, strong)
                factors = starts.mended(noisy, self.data, factors, options.rng, knockout)
            if any(term.problem.bases for term in small.terms):
                small = self._penalized(small, factors)
                factors = knockout.heat(small, factors, _CORE_SWEEPS, _CORE_TOL).factors
        return [xp.concat(pair) for pair in zip(given, factors, strict=True)] if given else factors

    def so_far(self) -> CoupledModels | None:
        return self._models(self.record.latest()) if self.record.latest else None

    def _models(self, state: State) -> CoupledModels:
        """The best start, in normal form and in the user's units."""
        problem, record, data, factors = self.problem, self.record, self.data, list[Array](state)
        best, count, agreed = 0, max(starts.STARTS, self.count) if self.races else 1, self.agreed
        if self.count > 1 and record.sweeps.all():
            field = Field.ranked(problem, factors, record.errors)
            best, count, agreed = int(field.order[0]), self.count, field.agreed(_SAME_ERROR)
        factors = [rows[best, ...] if rows.ndim > 2 else rows for rows in factors]
        squares = self._squared_errors(factors)
        if self.partial and self.given_ridge is None and record.sweeps.all():
            counts = np.array([term.problem.operand.count for term in problem.terms], float)
            for mode in self.partial:
                variances = self.shares * squares / counts
                factors[mode] = with_lacking_rows(problem, factors, data, mode, variances)
            squares = self._squared_errors(factors)
        operands = [x.intake.operand for x in data.inputs]
        info = record.info(
            np.full(self.count, np.sqrt(squares @ self.shares)),
            np.array(best),
            100 * problem.operand.eps,
            missing=sum(x.missing for x in operands),
            starts=count,
            starts_at_best=agreed,
            nonnegative=self.nonnegative,
            ridge=self.given_ridge or 0.0,
            route="race" if self.races else "model" if self.given else "random",
        )
        scales, ridges = read([x.scale for x in operands])[:, 0], self._ridges(info.error)
        if self.given and best:  # only another start has an order of its own
            new = [unit_rows(problem.operand, rows).mT for rows in factors[:-1]]
            old = [rows[0, ...].mT for rows in self.given[:-1]]
            order = order_like(problem.operand.backend, new, old)
            factors = [take_columns(problem.operand.xp, rows.mT, order).mT for rows in factors]
        *factors, weights = self._normalized(factors)
        models = []
        for t, (intake, modes, _) in enumerate(data.inputs):
            with np.errstate(over="ignore"):
                own_ridge = (np.sqrt(ridges[t]) * scales[t] ** (1 - 1 / len(modes))) ** 2
            own = replace(
                info,
                error=float(np.sqrt(squares[t])),
                history=(),
                missing=intake.operand.missing,
                nonnegative=tuple(k for k, n in enumerate(modes) if n in self.nonnegative),
                ridge=float(min(own_ridge, np.finfo(float).max)),
            )
            labels = [data.labels[n] for n in modes]
            models.append(
                CPTensor(
                    weights[t, :] * float(scales[t]),
                    [factors[n] for n in modes],
                    info=own,
                    mode_names=[data.names[n] for n in modes],
                    mode_labels=labels if any(part is not None for part in labels) else None,
                )
            )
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
        if self.problem.pulls is None:
            return np.zeros_like(self.shares)
        pulls = read([self.problem.pulls])[0] / self.shares
        return np.asarray(pulls * (1 if self.problem.strength is None else error**2))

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
        # Each term turns a mode that no term before it has. Its own modes are shared least.
        for t, term in enumerate(problem.terms):
            free = [n for n in term.modes if n not in self.nonnegative]
            free = [n for n in free if uses[n].sum() == 1] or [
                n for n in free if not uses[n, :t].any()
            ]
            for n in free[:1]:
                turns = np.where(values[t] < 0, -1, 1)
                sizes[n], values[uses[n]] = sizes[n] * turns, values[uses[n]] * turns
        order = (
            np.arange(self.rank)
            if self.given
            else np.argsort(-(self.shares @ values**2), kind="stable")
        )
        columns = operand.backend.from_numpy(order, operand.device)
        divisors = xp.unstack(ridge.beside(operand, sizes))
        units = [xp.take(f.mT / d, columns, axis=1) for f, d in zip(factors, divisors, strict=True)]
        return [*units, ridge.beside(operand, values[:, order])]

    def review(self, model: CoupledModels) -> None:
        for each in () if self.given_ridge else model:
            warn_if_degenerate(each, bool(self.record.slow.any()))
