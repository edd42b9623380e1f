"""Scores new slices with a model of `gcp`: one mode's Newton steps, taken to the end."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from nmode.algebra.arrays import moved_to
from nmode.constraints.combination import Combination
from nmode.cp.arrangement import made_feasible
from nmode.cp.problem import Problem
from nmode.cp.transform import balanced_length
from nmode.generalized.descent import Descent, Point
from nmode.generalized.intake import is_sampled, term_of
from nmode.generalized.objective import Objective
from nmode.generalized.resampling import Resampling
from nmode.generalized.scoring import Scoring
from nmode.models.base import fit_rows
from nmode.models.cp import CPTensor
from nmode.operands.intake import take_new_slices
from nmode_backends import Array

_MAX_SWEEPS = 100
_by_least_squares = fit_rows.dispatch(CPTensor)


@dataclass(frozen=True)
class _NewRows(Objective):
    """The fit's objective for rows like the `known` ones, with its `ridges` on each component."""

    known: Array = None
    ridges: Array = None

    def prior(self, mode: int, rows: Array, usual: Array) -> tuple[Array, Array, Array]:
        ridge = self.ridges * rows**2, 2 * self.ridges * rows, 2 * self.ridges + 0 * rows
        if not self.pseudocount:
            return ridge
        value, slope, curvature = super().prior(mode, rows, self.known)
        return value + ridge[0], slope + ridge[1], curvature + ridge[2]


@fit_rows.register
def _fit_rows(model: CPTensor, x_new: Any, mode: int, mask: Any) -> Array:
    info = model.info
    if info is None or info.loss is None:
        return _by_least_squares(model, x_new, mode, mask)
    operand = take_new_slices(model, x_new, mode, mask)
    backend, xp, loss = operand.backend, operand.xp, info.loss
    with backend.computing(operand.device):
        draw = partial(term_of, operand, loss, np.random.default_rng(0), name="x_new")
        term = draw()
        arrays = (moved_to(a, backend, operand.device) for a in (model.weights, *model.factors))
        weights, *given = (operand.stacked(array, 0) for array in arrays)
        if any(map(backend.tracks_gradient, (term.x, weights, *given))):
            raise ValueError("transform has no gradient under a loss; detach x_new and the model")
        factors, known = [factor.mT for factor in given], given[mode].mT
        factors[mode - 1] = factors[mode - 1] * weights[:, None]
        factors[mode] = xp.mean(known, axis=-1, keepdims=True) * term.ones()[mode]

        own = info.constraints[mode] if info.constraints else ()
        parts = [part._for_new_rows() for part in own]
        nonnegative = [mode] if loss.nonnegative or mode in info.nonnegative else []
        hard = Combination(filter(None, parts), bool(nonnegative))
        constraints = {} if hard.is_plain else {mode: hard}
        problem = Problem(operand, [mode], nonnegative, constraints=constraints)
        ridges = info.ridge * balanced_length(backend, weights, given, info, mode) ** 2
        unit = abs(float(term.gradients(loss, factors)[0])) or 1.0
        ridges = ridges * float(mode not in info.fixed_modes) / unit
        objective = _NewRows(term, loss, loss, problem, unit=unit, known=known, ridges=ridges)
        objective = replace(objective, counted=[mode], pseudocount=info.pseudocount)
        point = Point.of(objective, made_feasible(problem, factors))
        solver: Descent = Scoring(point, lambda _: math.nan, 0.0)
        solver = Resampling(solver, draw) if is_sampled(term) else solver
        point = solver.point
        for _ in range(_MAX_SWEEPS):
            with np.errstate(all="ignore"):
                point, fall = solver.sweep(point.objective, point.factors)
            if not fall > 8 * operand.eps * abs(point.value):
                break
        rows = point.factors[mode]
        for unseen in operand.unobserved_slices()[mode : mode + 1] if hard.is_plain else ():
            rows = xp.where(backend.from_numpy(unseen, operand.device), 0, rows)
    return rows.mT
