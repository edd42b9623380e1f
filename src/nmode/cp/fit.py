"""Runs the starts of a CP fit, side by side as far as memory allows."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from nmode.algebra.tree_plan import temporary_budget
from nmode.cp import starts
from nmode.cp.accelerated import AcceleratedALS
from nmode.cp.als import ALS, Start
from nmode.cp.completion import completion_start, scarcely_observed
from nmode.cp.core import leading_core
from nmode.cp.given import is_warm, largest_norm, unweighted
from nmode.cp.problem import Constraints, Problem
from nmode.cp.stages import Stages
from nmode.driver import Observers, Record, State, Stopping, read
from nmode.models.cp import CPTensor
from nmode.operands.base import Operand
from nmode.progress import Progress
from nmode_backends import Array


def default_tol(operand: Operand) -> float:
    """The relative improvement at which a CP fit in this precision stops."""
    return 1e-8 if operand.is_double else 1e-5


@dataclass(frozen=True)
class Plan:
    """The checked options of a fit. `init` is a method's name or a start beside the data."""

    rank: int
    stopping: Stopping
    rng: np.random.Generator
    init: str | CPTensor = "auto"
    starts: int = 1
    accelerate: bool = True
    constraints: Constraints = field(default_factory=Constraints)
    finish_in_double: bool = False


class Runs(NamedTuple):
    """The results of some starts.

    Attributes:
        factors: Rank-first, in the units of `scale`. Unless there is only one item, their leading
            axis counts the starts and, within each, the tensors of a batch.
        errors: The relative error of each item.
        objectives: The root of what each item minimized.
    """

    factors: list[Array]
    errors: np.ndarray
    objectives: np.ndarray
    record: Record


class Fit:
    """A CP fit of one operand, which gives no warning and returns every start."""

    def __init__(self, operand: Operand, plan: Plan, progress: Progress) -> None:
        self.operand, self.plan, self.progress, self.xp = operand, plan, progress, operand.xp
        self.unobserved = operand.unobserved_slices()
        xp, (nonnegative, ridge, fixed_modes) = self.xp, plan.constraints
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
        if ridge:
            root = math.sqrt(ridge) * self.scale ** (1 / len(free)) / operand.scale
            # Any ridge above 1 in these units makes zero the best model.
            real_type = xp.float64 if operand.is_double else xp.float32
            penalty = xp.astype(xp.clip(root, max=1e3) ** 2, real_type)
        self.problem = Problem(operand, free, nonnegative, penalty)
        self.given = None
        if isinstance(plan.init, CPTensor):
            random = starts.random_factors(operand, plan.rank, plan.rng)
            self.given = unweighted(self.problem, plan.init, self.gains, random)
        self.warm = plan.accelerate and is_warm(self.problem, self.given)
        plain = self.problem.is_dense and not (operand.missing or nonnegative or fixed_modes)
        cold = plan.accelerate and plan.stopping.max_iter > 0 and not self.warm
        self.core = leading_core(operand, plan.rank) if plain and cold else None
        # Singular vectors nearly solve these problems, and no two components can merge or cancel.
        simple = plan.rank <= (min(operand.shape) if len(operand.shape) == 2 else 1)
        self._is_near = simple and plain and plan.init == "auto" and not (ridge or operand.streamed)
        self.used_double = False
        self._first_operand = self.core.operand if self.core else operand

    def run(self, callback: Callable[[Runs], Any] | None = None) -> Runs:
        """Fit from every start. `callback` sees those that are running."""
        groups: list[Runs] = []
        for factors in self._groups_of_starts():
            groups.append(self._run_group(factors, callback))
            if groups[-1].record.interrupted:
                break
        if len(groups) == 1:
            return groups[0]
        factors, errors, objectives, records = zip(*groups, strict=True)
        stacks = [
            self.xp.concat([self.xp.reshape(part, (-1, *part.shape[-2:])) for part in parts])
            for parts in zip(*factors, strict=True)
        ]
        return Runs(
            stacks, np.concatenate(errors), np.concatenate(objectives), Record.joined(records)
        )

    def _groups_of_starts(self) -> Iterator[list[Array]]:
        operand, plan = self._first_operand, self.plan
        columns = plan.rank * (plan.rank if operand.missing else 1)
        per_start = columns * max(operand.pass_cost // max(operand.shape), sum(operand.shape))
        size = 1 if operand.batch else max(1, temporary_budget(operand.pass_cost) // per_start)
        for first in range(0, plan.starts, size):
            group = [self._start(index) for index in range(first, min(first + size, plan.starts))]
            by_mode = zip(*group, strict=True)
            yield [self.xp.stack(parts) for parts in by_mode] if group[1:] else group[0]

    def _start(self, index: int) -> list[Array]:
        """The first start is the one asked for, and the others are random in the free modes."""
        init, problem, operand = self.plan.init, self.problem, self._first_operand
        given = self.core.entered(self.given) if self.core and self.given else self.given
        if given and index == 0:
            return starts.feasible(problem, given, self.unobserved)
        factors = starts.random_factors(operand, self.plan.rank, self.plan.rng)
        if given:
            factors = [new if n in problem.free else given[n] for n, new in enumerate(factors)]
        elif index == 0 and init == "svd":
            factors = starts.singular_factors(operand, factors)
        elif index == 0 and init == "auto":
            factors = self._automatic(operand, factors)
        if problem.ridge is not None:
            factors = starts.turned_to_data(problem.on(operand), factors)
        factors = starts.feasible(problem, factors, self.unobserved)
        return starts.with_best_signs(problem, factors) if problem.nonnegative else factors

    def _automatic(self, operand: Operand, random: list[Array]) -> list[Array]:
        scarce = scarcely_observed(self.problem)
        completed = completion_start(operand, self.plan.rank, self.plan.rng) if scarce.any() else []
        if scarce.all():
            return completed
        dense = self.problem.is_dense  # else singular vectors cost more than the fit
        factors = starts.singular_factors(operand, random, exact=False) if dense else random
        if self._is_near and len(factors) == 2:
            return factors
        sweeps = 0 if self._is_near else 3 if dense and not operand.streamed else 1
        factors = starts.separated_factors(operand, factors, sweeps)
        # More noise would drown weak components, and less would not show above `tol`.
        factors = starts.perturbed(factors, random, operand.eps**0.2 if dense else 0.1)
        if not completed:
            return factors
        chosen = operand.backend.from_numpy(scarce[:, None, None], operand.device)
        return [self.xp.where(chosen, *pair) for pair in zip(completed, factors, strict=True)]

    def _run_group(self, factors: list[Array], callback: Callable[[Runs], Any] | None) -> Runs:
        plan, problem, record = self.plan, self.problem, Record(math.prod(factors[0].shape[:-2]))

        def report(state: State) -> Any:
            return callback and callback(Runs(state, record.errors, record.errors, record))

        observers = Observers(self.progress, report if callback else None)
        algorithm = AcceleratedALS if plan.accelerate else ALS
        stages = Stages(algorithm, problem, plan.stopping, record, observers)
        with np.errstate(all="ignore"):  # a step may overflow, and is then rejected
            if self.core:
                factors = stages.on_data(stages.on_core(self.core, factors), Start.NEAR)
            else:
                start = Start.WARM if self.warm else Start.NEAR if self._is_near else Start.RAW
                factors = stages.on_data(factors, start)
            if plan.finish_in_double and (finer := stages.in_double(self.core, factors)):
                factors, self.used_double = finer, True
        errors = self._true_errors(factors, record)
        if problem.ridge is None:
            return Runs(factors, errors, errors, record)
        penalty = read([problem.objective(0.0, factors)])[0]
        return Runs(factors, errors, np.sqrt(errors**2 + penalty), record)

    def _true_errors(self, factors: list[Array], record: Record) -> np.ndarray:
        """The last errors, taken from the residual if norms cannot give them four digits."""
        operand, init = self.operand, self.plan.init
        if record.sweeps.all():
            cancelled = read([self.problem.squared_weights(factors)])[0]
            if np.all(record.errors**2 > operand.eps**0.4 * (1 + cancelled)):
                return record.errors
        if isinstance(init, CPTensor) and self.plan.stopping.max_iter == 0:
            scale = self.xp.astype(operand.scale, operand.dtype)[..., None]
            squares = operand.squared_residual(CPTensor(init.weights / scale, init.factors))
        else:
            squares = self.problem.squared_residual(factors)
        errors: np.ndarray = np.sqrt(read([squares])[0])
        return errors
