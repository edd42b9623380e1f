"""Runs the starts of a CP fit, in the operand's units."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nmode.cp import ridge, starts
from nmode.cp.accelerated import AcceleratedALS
from nmode.cp.als import ALS, Start
from nmode.cp.given import held_weights, largest_norm, unweighted
from nmode.cp.initialization import Initialization
from nmode.cp.plan import Plan
from nmode.cp.problem import Problem
from nmode.cp.stages import Stages
from nmode.fitting.driver import Observers, Record, State, read
from nmode.models.cp import CPTensor
from nmode.operands.base import Operand
from nmode.progress import Progress
from nmode_backends import Array


class Runs(NamedTuple):
    """The results of some starts.

    Attributes:
        factors: Rank-first, in the units of `scale`. Unless there is only one item, their leading
            axis counts the starts and, within each, the tensors of a batch.
        errors: The relative error of each item.
        objectives: The root of what each item minimized.
        ridges: For each item, the fixed part of its ridge and that which follows the error.
        has_priors: Which items ended with those of `priors`.
        centering: For each mode and item, that of its ridge.
        stopped: Which items a ridge or slow progress ended before they had converged to `tol`.
    """

    factors: list[Array]
    errors: np.ndarray
    objectives: np.ndarray
    ridges: np.ndarray
    has_priors: np.ndarray
    centering: np.ndarray
    stopped: np.ndarray
    record: Record

    @classmethod
    def of(
        cls, problem: Problem, factors: State, record: Record, errors: np.ndarray | None = None
    ) -> "Runs":
        """Starts as they stand, judged by these errors or by their last."""
        errors = record.errors if errors is None else errors
        centering = np.zeros((len(factors), len(errors)))
        if problem.centering:
            centering[list(problem.centering)] = read(list(problem.centering.values()))
        ridges, priors = ridge.parts(problem, errors), np.full(len(errors), bool(problem.support))
        return cls(factors, errors, errors, ridges, priors, centering, record.slow, record)


class Multistart:
    """A CP fit of one operand, which gives no warning and returns every start."""

    def __init__(self, operand: Operand, plan: Plan, progress: Progress) -> None:
        self.operand, self.plan, self.progress, self.xp = operand, plan, progress, operand.xp
        self.unobserved = operand.unobserved_slices()
        xp, (nonnegative, given_ridge, fixed_modes, _) = self.xp, plan.constraints
        free = plan.constraints.free_modes(len(operand.shape))
        if plan.accelerate and plan.init == "auto" and operand.pass_cost < math.prod(operand.shape):
            # On sparse data the factors cost most, and the first one needs no guess.
            free.sort(key=lambda n: -operand.shape[n])

        self.gains = xp.ones_like(operand.scale)
        if isinstance(plan.init, CPTensor):
            for n in fixed_modes:
                self.gains = self.gains * largest_norm(operand, plan.init.factors[n].mT)
        # What the free factors' product is multiplied by, to be in the user's units.
        self.scale = operand.scale / self.gains
        penalty = None
        if given_ridge:
            root = math.sqrt(given_ridge) * self.scale ** (1 / len(free)) / operand.scale
            # Any ridge above 1 in these units makes zero the best model.
            real_type = xp.float64 if operand.is_double else xp.float32
            penalty = xp.astype(xp.clip(root, max=1e3) ** 2, real_type)
        problem = Problem(
            operand, free, nonnegative, penalty, None, (), plan.constraints.combinations()
        )
        self.problem = problem.ordered()
        if self.problem.shares:
            weights = held_weights(problem, plan.init, plan.rank) / self.scale[..., None]
            self.problem = self.problem.holding(xp.astype(weights, operand.dtype)[..., None, :])
        given = None
        if isinstance(plan.init, CPTensor):
            random = starts.random_factors(operand, plan.rank, plan.rng)
            given = unweighted(self.problem, plan.init, self.gains, random)
        if given_ridge is None and operand.missing:
            self.problem = ridge.with_chosen(self.problem, plan.rank, given)
        self.initialization = Initialization(self.problem, plan, given, self.unobserved, progress)
        self.used_double = False
        self._finished: list[Runs] = []
        self._running: Stages | None = None

    def run(self, callback: Callable[[Runs], Any] | None = None) -> Runs:
        """Fit from every start. `callback` sees those that are running."""
        for factors, start in self.initialization.groups():
            self._finished.append(self._run_group(factors, start, callback))
            if self._finished[-1].record.interrupted:
                break
        return self._joined(self._finished)

    def so_far(self) -> Runs | None:
        """The starts of a fit that was cut short, as their last whole sweep left them."""
        groups, stages = list(self._finished), self._running
        if stages and stages.record.latest:
            groups.append(Runs.of(stages.problem, stages.record.latest(), stages.record))
        if not groups and (factors := self.initialization.racing()):
            errors = np.sqrt(read([self.problem.squared_residual(factors)])[0])
            return Runs.of(self.problem, factors, Record(len(errors)), errors)
        return self._joined(groups) if groups else None

    def _joined(self, groups: list[Runs]) -> Runs:
        if len(groups) == 1:
            return groups[0]
        factors, *numbers, records = zip(*groups, strict=True)
        stacks = [
            self.xp.concat([self.xp.reshape(part, (-1, *part.shape[-2:])) for part in parts])
            for parts in zip(*factors, strict=True)
        ]
        joined = (np.concatenate(parts, -1) for parts in numbers)
        return Runs._make([stacks, *joined, Record.joined(records)])

    def _run_group(
        self, factors: list[Array], start: Start, callback: Callable[[Runs], Any] | None
    ) -> Runs:
        plan, record = self.plan, Record(math.prod(factors[0].shape[:-2]))
        core = self.initialization.core
        # One ridge cannot suit components whose fixed columns may have any lengths.
        bounded = plan.constraints.ridge is None and not plan.constraints.fixed_modes

        def report(state: State) -> Any:
            return callback and callback(Runs.of(stages.problem, state, record))

        observers = Observers(self.progress, report if callback else None)
        algorithm = AcceleratedALS if plan.accelerate else ALS
        stages = Stages(algorithm, self.problem, plan.stopping, record, observers, bounded)
        self._running, diverged = stages, np.zeros_like(record.slow)
        with np.errstate(all="ignore"):  # a step may overflow, and is then rejected
            if core:
                factors, start = stages.on_core(core, factors, start), Start.NEAR
            factors = stages.on_data(factors, start)
            if plan.finish_in_double and (finer := stages.in_double(core, factors)):
                factors, self.used_double = finer, True
            if bounded and record.converged.any():
                if self.operand.missing:
                    factors = stages.with_priors(stages.for_holes(factors))
                factors, diverged = stages.bounded(factors)
        errors = objectives = self._true_errors(factors, record)
        if self.problem.is_penalized:
            squares = ridge.beside(self.operand, errors.reshape(factors[0].shape[:-2]) ** 2)
            objectives = np.sqrt(read([self.problem.objective(squares, factors)])[0])
        self._running, runs = None, Runs.of(stages.problem, factors, record, errors)
        return runs._replace(objectives=objectives, stopped=diverged | record.slow)

    def _true_errors(self, factors: list[Array], record: Record) -> np.ndarray:
        """The last errors, taken from the residual if norms cannot give them four digits."""
        operand, init = self.operand, self.plan.init
        if record.sweeps.all():
            cancelled = read([self.problem.squared_weights(factors)])[0]
            if np.all(record.errors**2 > operand.eps**0.4 * (1 + cancelled)):
                return record.errors
        unchanged = self.plan.stopping.max_iter == 0 and not self.plan.constraints.constraints
        if isinstance(init, CPTensor) and unchanged:
            scale = self.xp.astype(operand.scale, operand.dtype)[..., None]
            squares = operand.squared_residual(CPTensor(init.weights / scale, init.factors))
        else:
            squares = self.problem.squared_residual(factors)
        errors: np.ndarray = np.sqrt(read([squares])[0])
        return errors
