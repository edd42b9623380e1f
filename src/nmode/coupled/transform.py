"""The rows of samples that are new, or that some input lacks."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nmode import checks
from nmode.algebra.arrays import moved_to, nonzero_or_one, real_dot
from nmode.coupled.inputs import Joined, for_each, joined, listed, taken_in
from nmode.coupled.problem import CoupledProblem
from nmode.cp import ridge
from nmode.cp.als import Updates
from nmode.fitting.blocks import Equations, times
from nmode.fitting.driver import read
from nmode.models.base import fit_rows
from nmode.models.coupled import CoupledModels, Noise
from nmode.operands.data import read_data
from nmode.progress import Progress
from nmode_backends import Array

_UNCORRELATED = 1e-3  # for models with fewer rows than components


def noise(problem: CoupledProblem, factors: list[Array], data: Joined) -> Noise:
    """How much each term's equations miss the rows of each shared mode, on the complete samples.

    Residuals of real data are far from white, and a small input can draw the rows to itself. So
    this, and not the size of the residuals, tells what one input alone says of a row.
    """
    operand, xp = problem.operand, problem.operand.xp
    found: list[list[np.ndarray | None]] = [[None] * len(term.modes) for term in problem.terms]
    for mode in range(len(data.sizes)):
        present = data.present(mode)
        complete = np.all(list(present.values()), axis=0)
        shares = ridge.beside(operand, complete / max(complete.sum(), 1))
        for t in present if len(present) > 1 else ():
            term, k = problem.terms[t], problem.terms[t].modes.index(mode)
            (own,) = term.problem.equations(term.own(factors), [k])
            misses = term.in_joint_mode(k, own, factors[-1][:, t : t + 1]).residual(factors[mode])
            found[t][k] = operand.backend.to_numpy(xp.matmul(misses * shares, misses.mT))
    return tuple(map(tuple, found))


def expected_rows(
    problem: CoupledProblem,
    equations: Equations,
    usual: Array,
    present: np.ndarray,
    moments: Sequence[Any],
    variances: np.ndarray,
    nonnegative: bool,
) -> Array:
    """The best linear prediction of rows that have the second moments of `usual`.

    Args:
        present: (terms, samples): which terms the `equations` of each sample come from.
        moments: For each of those terms, its `noise`.
        variances: Those of their residuals, which are added as white noise.
    """
    operand, xp, backend = problem.operand, problem.operand.xp, problem.operand.backend
    update = Updates(problem, usual.shape[0])
    spread = xp.sqrt(nonzero_or_one(xp, real_dot(xp, usual, usual)))[:, None]
    second = (usual / spread) @ (usual / spread).mT + _UNCORRELATED * update.eye
    prior = backend.inverse(second) * usual.shape[1] / (spread * spread.mT)
    white = variances @ present / np.maximum(present.sum(axis=0), 1)
    white = ridge.beside(operand, white + operand.eps**0.75 / usual.shape[1])[:, None, None]
    gram, colored = equations.gram, np.tensordot(present.T * 1.0, np.array(moments), 1)
    spreads = ridge.beside(operand, colored) + white * gram
    least = xp.linalg.trace(spreads)[:, None, None] * operand.eps**0.6 + operand.eps**4
    trust = gram @ backend.inverse(spreads + least * update.eye)
    weighed = Equations(trust @ gram + prior, times(trust, equations.mttkrp))
    return update.solved(weighed, nonnegative)


def with_lacking_rows(
    problem: CoupledProblem, factors: list[Array], data: Joined, mode: int, variances: np.ndarray
) -> Array:
    """A fit's factor, in which the samples that an input lacks are like those that none lacks."""
    operand, xp, rows = problem.operand, problem.operand.xp, factors[mode]
    terms, present = list(data.present(mode)), np.array(list(data.present(mode).values()))
    complete = present.sum(axis=0) == len(terms)
    if complete.sum() <= rows.shape[0]:
        return rows
    usual = xp.take(
        rows, operand.backend.from_numpy(np.flatnonzero(complete), operand.device), axis=1
    )
    misses = noise(problem, factors, data)
    moments = [misses[t][problem.terms[t].modes.index(mode)] for t in terms]
    (equations,) = problem.equations(factors, [mode])
    expected = expected_rows(
        problem, equations, usual, present, moments, variances[terms], mode in problem.nonnegative
    )
    return xp.where(operand.backend.from_numpy(complete, operand.device), rows, expected)


@fit_rows.register
def _fit_rows(models: CoupledModels, x_new: Any, mode: Any, mask: Any) -> Array:
    joint = checks.mode(mode, len(models.mode_names), names=models.mode_names)
    name, (items, keys) = models.mode_names[joint], listed(x_new)
    tensors = for_each(list(items.values()), len(models), "tensors")
    data, used = {}, []
    for t, own in enumerate(for_each(mask, len(models), "mask", keys)):
        if tensors[t] is not None and name in models.modes[t]:
            where, axis = list(items)[t], models.modes[t].index(name)
            data[where] = read_data(tensors[t], where, own, models[t], axis)
            used.append((t, axis))
    if not used:
        raise ValueError(f"tensors must hold data for an input that has the mode {name!r}")
    intakes = taken_in(data, Progress("", None, show=False))
    for (where, intake), (t, axis) in zip(intakes.items(), used, strict=True):
        checks.new_slices(intake.operand.shape, models[t].shape, axis, where)
        if intake.tracked is not None:
            raise ValueError(f"the transform of coupled models has no gradient; detach {where}")
    new = joined(intakes, [models.modes[t] for t, _ in used])
    operand, mode = new.inputs[0].intake.operand, new.names.index(name)
    backend, xp, whole = operand.backend, operand.xp, models._as_cp()

    def beside(array: Array) -> Array:
        return xp.astype(backend.detach(moved_to(array, backend, operand.device)), operand.dtype)

    with backend.fitting(operand.device):
        scales = read([x.intake.operand.scale for x in new.inputs])[:, 0]
        own = [
            (models[t], models.gains[t], scale)
            for (t, _), scale in zip(used, scales.tolist(), strict=True)
        ]
        nonnegative = [mode] * (joint in models.info.nonnegative)
        problem = CoupledProblem.of(
            new, [(gain * scale) ** 2 for _, gain, scale in own], nonnegative
        )
        factors = [beside(whole.factors[models.mode_names.index(n)]).mT for n in new.names]
        usual = factors[mode]
        factors[mode] = xp.zeros(
            (models.rank, new.sizes[mode]), dtype=usual.dtype, device=usual.device
        )
        factors.append(xp.stack([beside(m.weights / scale) for m, _, scale in own], axis=-1))
        (equations,) = problem.equations(factors, [mode])
        update, present = Updates(problem, models.rank), new.present(mode)
        holders = [t for t, names in enumerate(models.modes) if name in names]
        ridges = sum(_row_ridge(models[t], models.gains[t], beside) for t in holders)
        rows = update.solved(update.with_diagonal(equations, ridges), bool(nonnegative))
        seen = np.array(list(present.values()))
        if len(holders) == 1 or not (lacking := seen.sum(axis=0) < len(holders)).any():
            return rows.mT
        moments = [models.noise[t][axis] for t, axis in used]
        variances = np.array([_variance(model, gain) for model, gain, _ in own])
        expected = expected_rows(
            problem, equations, usual, seen, moments, variances, bool(nonnegative)
        )
        return xp.where(backend.from_numpy(lacking, operand.device), expected, rows).mT


def _row_ridge(model: Any, gain: float, beside: Any) -> Array:
    """The ridge that a model's penalty puts on the rows of a unit factor."""
    root = float(np.sqrt(model.info.ridge)) * gain
    return beside((abs(model.weights) ** (1 / model.ndim) * root) ** 2)


def _variance(model: Any, gain: float) -> float:
    """The variance of a model's residuals, times the square of its gain."""
    squares = min(model.info.error**2, 0.99)
    noise = (float(model._norm()) * gain) ** 2 * squares / (1 - squares)
    return float(noise / math.prod(model.shape))
