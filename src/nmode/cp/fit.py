"""One call of `cp_als`: the plan that its options come to, and the model that it returns."""

import math
from typing import Any

import numpy as np

from nmode import checks
from nmode.constraints.combination import ByMode, checked_constraints
from nmode.cp.degeneracy import warn_if_degenerate, warn_if_emptied, warn_if_other_units
from nmode.cp.faces import obstacle
from nmode.cp.given import given_start
from nmode.cp.gradient import with_gradient
from nmode.cp.limits import Constraints
from nmode.cp.multistart import Multistart, Runs
from nmode.cp.plan import Plan, default_tol, settled_share
from nmode.cp.result import best_items, best_model, current_model
from nmode.fitting.life_cycle import Fit, Options
from nmode.models.cp import CPTensor
from nmode.operands.intake import Intake
from nmode.progress import Progress


class CPFit(Fit[CPTensor]):
    """A CP fit by least squares. `restrictions` are the arguments of `Constraints.checked`."""

    def __init__(
        self,
        intake: Intake,
        options: Options,
        progress: Progress,
        rank: int,
        accelerate: bool,
        constraints: Any,
        **restrictions: Any,
    ) -> None:
        init, sweeps, shape = options.init, options.max_iter, intake.operand.shape
        starts = options.starts if options.starts and sweeps else 1
        checks.dense_size((*intake.operand.batch, starts, max(*shape, rank), rank), "the factors")
        names, labels = intake.labels
        by_mode: ByMode = ()
        if constraints is not None:
            by_mode = checked_constraints(constraints, shape, rank, names, labels)
        # A random start is drawn as for dense data, and constraints may count on every row.
        if isinstance(init, str) and init != "random" and not by_mode:
            intake = intake.compacted([rank] * len(shape))
        super().__init__(intake, options, progress)

        operand = intake.operand
        constraints = Constraints.checked(operand, names=names, constraints=by_mode, **restrictions)
        constraints.check_feasible(operand, rank)
        needs_none = constraints.holds_weights or not accelerate  # shares cannot run away
        if constraints.ridge is None and needs_none:
            constraints = constraints._replace(ridge=0.0)
        init = given_start(init, intake, rank, constraints.fixed_modes) or init
        race = accelerate and init == "auto" and options.starts != 1 and options.tol != 0
        race = race and sweeps > 0 and not constraints.leaves_only_shares
        settles = constraints.ridge is None or (race and options.starts is None)
        tol = default_tol(operand)
        self.stopping = self.stopping_rule(tol, 4 * operand.eps, settles * settled_share(operand))
        refine = self.stopping.tol == tol and sweeps > 0 and not operand.is_double
        self.plan = Plan(
            rank, self.stopping, options.rng, init, starts, accelerate, constraints, refine, race
        )

    def run(self) -> CPTensor:
        callback, fixed_modes = self.options.callback, self.plan.constraints.fixed_modes
        self.starts = Multistart(self.intake.operand, self.plan, self.progress)
        self.unobserved = [s & (n not in fixed_modes) for n, s in enumerate(self.starts.unobserved)]

        def report(runs: Runs) -> Any:
            return callback and callback(current_model(self.intake, self.starts, runs))

        self.runs = self.starts.run(report if callback else None)
        self.interrupted = self.runs.record.interrupted
        self.best = best_items(self.runs, math.prod(self.intake.batch_shape))
        model = best_model(self.intake, self.starts, self.runs)
        for mode, each in self.starts.problem.constraints.items():
            each.check_met(model.factors[mode], mode)
        return model

    def so_far(self) -> CPTensor | None:
        runs = self.starts.so_far() if hasattr(self, "starts") else None
        return runs and best_model(self.intake, self.starts, runs)

    def review(self, model: CPTensor) -> None:
        if self.plan.constraints.ridge is None and self.intake.operand.missing:
            warn_if_emptied(self.info(model))
        if self.starts.problem.shares:
            warn_if_other_units(self.info(model))
        elif not self.plan.constraints.ridge:
            warn_if_degenerate(model, self.runs.stopped[self.best])

    def gradient_obstacle(self) -> str | None:
        found = next(filter(None, map(obstacle, self.plan.constraints.constraints)), None)
        return found and f"cp_als with {found}"

    def with_gradient(self, model: CPTensor) -> CPTensor:
        chosen: np.ndarray | None = None
        if self.plan.constraints.ridge is None:
            chosen = self.runs.ridges[:, self.best].reshape(2, *self.intake.batch_shape)
        return with_gradient(self.intake, model, self.starts.used_double, chosen)
