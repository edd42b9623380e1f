"""The amounts of new slices: the fit's own sweeps, with C and the cross product held."""

from dataclasses import replace
from typing import Any

import numpy as np

from nmode.algebra.arrays import nonzero_or_one
from nmode.constraints.combination import Combination, combinations
from nmode.cp import ridge
from nmode.cp.als import Start
from nmode.cp.composite import in_other_units
from nmode.fitting.driver import Observers, Record, Stopping, iterate
from nmode.models.base import fit_rows
from nmode.models.info import FitInfo
from nmode.models.labels import labels_of
from nmode.models.parafac2 import Parafac2Tensor
from nmode.progress import Progress
from nmode.shifted import signs
from nmode.shifted.direct import DirectProblem
from nmode.shifted.given import profile_root
from nmode.shifted.layout import Layout
from nmode.shifted.newton import NewtonALS
from nmode.shifted.profiles import ADMM, ProfileProblem
from nmode.shifted.slices import Stack, of_matrices, read_slices, stacked
from nmode_backends import Array

_MOST_SWEEPS = 500
# A model has amounts of both signs if one is below zero by this share of its component's largest.
_NEGATIVE = 0.1


@fit_rows.register
def _fit_rows(model: Parafac2Tensor, x_new: Any, mode: int, mask: Any) -> Array:
    info, unseen = model.info or FitInfo(None, True, 0), Progress("", None, show=False)
    of_profiles = combinations(info.constraints, info.nonnegative).get(1)
    columns = of_matrices(labels_of(model))
    slices = read_slices(x_new, mask, columns if any(columns) else None)
    if (width := slices.matrices[0].shape[1]) != model.shape[2]:
        raise ValueError(f"slices must have the model's {model.shape[2]} columns, got {width}")
    stack = stacked(slices, model.rank, unseen, of_profiles is None or of_profiles.is_plain)
    if stack.intake.tracked is not None:
        raise ValueError("a PARAFAC2 model's transform has no gradient; detach the slices")
    data = stack.intake.operand
    with data.backend.fitting(data.device), np.errstate(all="ignore"):
        return _amounts(model, info, stack, of_profiles, Observers(unseen))


def _amounts(
    model: Parafac2Tensor,
    info: FitInfo,
    stack: Stack,
    of_profiles: Combination | None,
    unseen: Observers,
) -> Array:
    data, layout, xp = stack.intake.operand, stack.layout, stack.intake.operand.xp
    model = data.adopted(model)
    known, b, c = (factor.mT for factor in model.stacked)
    if of_profiles and of_profiles.sums_columns:
        own = Layout(data.backend, data.device, model.lengths)
        b = own.picked(b, own.sources(model.lengths))
        b = own.scaled(1 / xp.sqrt(nonzero_or_one(xp, own.sums(b * b))), b)
    parts = (part._for_new_rows() for part in (info.constraints[0] if info.constraints else ()))
    hard = Combination(filter(None, parts), 0 in info.nonnegative)
    constraints = {} if hard.is_plain else {0: hard}
    problem = DirectProblem(
        data, [0], [0] * hard.nonnegative, constraints=constraints, layout=layout
    )
    # The unknowns are the amounts times `units`, in which the model's ridge is the same for all.
    sizes = xp.astype(model.weights / data.scale, data.dtype)[:, None]
    units = nonzero_or_one(xp, xp.abs(sizes) ** (1 / 3)) if hard.is_plain else xp.ones_like(sizes)
    if info.ridge and hard.is_plain:
        given = in_other_units(info.ridge, 1 / float(data.scale), 3, most=1e6)
        problem = replace(problem, ridge=ridge.beside(data, np.array(given)))
    h, c = profile_root(xp, b, model.shape[0]), c * (sizes / units)

    largest = xp.max(xp.abs(known), axis=-1, keepdims=True)
    mixed = bool(xp.any(known < -_NEGATIVE * largest))
    scores = signs.free_scores(problem, c)
    a = signs.amounts(xp, layout.cross(scores, scores), h, mixed)
    factors = [a, h, c, problem.procrustes([a, h], (c @ c.mT) @ scores)]
    stopping = Stopping(data.eps**0.75, _MOST_SWEEPS, 4 * data.eps)
    solver = NewtonALS(problem, factors, stopping.tol, Start.NEAR)
    a, _, _, p = iterate(solver, stopping, Record(1), unseen)
    if of_profiles is None:
        return (a / units * signs.of_slices(xp, a / units, known)).mT

    limits = {**constraints, 1: of_profiles}
    held = ProfileProblem(data, [0, 1], info.nonnegative, constraints=limits, layout=layout)
    stopping = replace(stopping, tol=data.eps**0.45)
    coupling = ADMM(held, held.started(a, h, c, p), stopping.tol, Start.NEAR)
    a, b, *_ = iterate(coupling, stopping, Record(1), unseen)
    return (a / units * (layout.sums(b) if of_profiles.sums_columns else 1)).mT
