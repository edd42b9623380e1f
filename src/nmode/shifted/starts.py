"""The race that gives a PARAFAC2 fit its start.

Starts run on a core: the slices within the leading subspace of their columns, each replaced by a
small root. With holes, that core comes from a low-rank fit of the stacked slices.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nmode.algebra.arrays import real_dot
from nmode.algebra.subspace import column_phases, leading_subspace
from nmode.cp.als import Start
from nmode.cp.knockout import Field, Knockout
from nmode.cp.limits import Constraints
from nmode.cp.multistart import Multistart
from nmode.cp.plan import Plan
from nmode.fitting.driver import Stopping, read
from nmode.operands.base import Operand
from nmode.progress import Progress
from nmode.shifted import signs
from nmode.shifted.direct import DirectProblem
from nmode.shifted.newton import NewtonALS
from nmode.shifted.reduction import as_stack, roots
from nmode_backends import Array

STARTS = 4
# The columns that the core has beyond the rank, and the slices for each component that race.
_OVERSAMPLING, _SAMPLE, _FEWEST = 2, 6, 20
# The most sweeps of a heat, and of the final that follows if no two starts agree.
_HEAT, _FINAL, _TOL = 9, 30, 1e-5
# Amounts of mixed signs are sought if the profiles' constraint costs this share of the squared
# error. Where the model is only roughly true they can gain by chance, so they must save most of it.
_SUSPECT, _SAVED = 0.1, 0.75
_SIGN_STARTS, _SIGN_ROUNDS = 12, 4
_MATRIX_STOP = Stopping(1e-4, 50, 1e-6)
_ROUGH_BASIS = 1e-2


class Entrants(NewtonALS):
    """Starts that are looked at as seldom on the host as on a device, so that the same one wins."""

    interval = 3


class Outcome(NamedTuple):
    """Starts (count, R, ...) as A, H and C, and how many of those that ran agreed with the best.

    Attributes:
        matrix: With holes, the two factors of the low-rank fit of the stack.
    """

    factors: list[Array]
    agreed: int
    matrix: list[Array]


def find(
    problem: DirectProblem,
    rank: int,
    rng: np.random.Generator,
    knockout: Knockout,
    count: int,
    race: bool,
    singular: bool,
) -> Outcome:
    """`count` starts, which are the leaders of a race if there is one.

    Args:
        singular: Whether the first start is made of singular vectors. The others are random.
    """
    data, xp = problem.operand, problem.operand.xp
    basis, rows, matrix, explained = _leading(problem, rank, rng, knockout.progress)
    small = roots(problem.layout, lambda i, j: rows[:, i:j].mT, rows.shape[0])
    core, gain = _core(data, small, explained)
    sample, size = core, max(_SAMPLE * rank, _FEWEST)
    if race and core.layout.count > 1.5 * size:
        sample, _ = _core(data, _drawn(data, small, size, rng), explained)
    factors = _entrants(sample, rank, rng, max(STARTS, count) if race else count, singular)
    agreed, mixed = 1, False
    if race:
        field = knockout.heat(sample, factors, _HEAT, _TOL, Start.RAW)
        if field.agreed() < 2:
            field = knockout.heat(sample, field.factors, _FINAL, _TOL)
        field = _with_uniform_signs(sample, field, knockout)
        if 0 not in problem.nonnegative and (rivals := _mixed(sample, field, rng, knockout)):
            field, mixed = rivals, True
        factors, agreed = field.factors, field.agreed()
    elif data.missing:  # raw starts explain so little that the ridge would remove components
        factors = knockout.heat(sample, factors, _HEAT, _TOL, Start.RAW).factors
    factors, is_whole = [*factors[:2], factors[2] @ basis.mT, factors[3]], sample is core
    if problem.nonnegative:  # signs are constrained outside the core
        sample = replace(sample, nonnegative=problem.nonnegative, bases=[None, basis])
        factors = _nonnegative(sample, factors)
        factors = knockout.heat(sample, factors, _HEAT, _TOL).factors if race else factors
    a, h, c = (rows[:count, ...] for rows in factors[:3])
    if not is_whole:
        scores = signs.free_scores(core, c @ basis)
        a = signs.amounts(xp, core.layout.cross(scores, scores), h, mixed)
    return Outcome([xp.astype(rows, data.dtype) for rows in (a * gain, h, c)], agreed, matrix)


def near_to_data(problem: DirectProblem, given: list[Array], knockout: Knockout) -> list[Array]:
    """A user's start, after some sweeps without a ridge if they halve its error.

    A ridge that follows the error would take a poor start's for noise, and remove components.
    """
    field = knockout.heat(problem.unpenalized(), given, _HEAT, _TOL, Start.RAW)
    return field.factors if field.errors[0] < problem.error(given) / 2 else given


def _leading(
    problem: DirectProblem, rank: int, rng: np.random.Generator, progress: Progress
) -> tuple[Array, Array, list[Array], float]:
    """An orthonormal basis (K, L), the stack in it, any low-rank fit, and the share explained."""
    data, xp, wide = problem.operand, problem.operand.xp, problem.operand.scale.dtype
    if not data.missing:
        basis = leading_subspace(data, 1, min(rank + _OVERSAMPLING, *data.shape), _ROUGH_BASIS)
        basis = basis * column_phases(xp, basis)
        rows = xp.astype(problem.of_scores(basis.mT).mttkrp, wide)
        return xp.astype(basis, wide), rows, [], min(float(real_dot(xp, rows, rows, axes=2)), 1)
    progress.update(0, "finding a start")
    plan = Plan(rank, _MATRIX_STOP, rng, constraints=Constraints(ridge=None))
    fit = Multistart(data, plan, Progress("", None, show=False)).run()
    scores, columns = (xp.astype(rows, wide) for rows in fit.factors)
    basis, mix = xp.linalg.qr(columns.mT)
    rows = mix @ scores
    rotation = xp.linalg.svd(rows @ rows.mT)[0]
    rotation = rotation * column_phases(xp, basis @ rotation)
    return basis @ rotation, rotation.mT @ rows, fit.factors, max(1 - float(fit.errors[0]) ** 2, 0)


def _core(data: Operand, small: Array, explained: float) -> tuple[DirectProblem, float]:
    """The problem of small slices that are as well fitted as the data, and their divisor."""
    squares = float(real_dot(data.xp, small, small, axes=3))
    gain = math.sqrt(squares / explained) if squares and explained else 1.0
    operand, layout = as_stack(data, small / gain)
    return DirectProblem(operand, (0, 1, 2), layout=layout), gain


def _drawn(data: Operand, small: Array, size: int, rng: np.random.Generator) -> Array:
    """A few of the slices, drawn by their squared norms."""
    energies = read([real_dot(data.xp, small, small, axes=2)])[0]
    chosen = np.argsort(-energies / rng.exponential(size=len(energies)), kind="stable")[:size]
    return data.xp.take(small, data.backend.from_numpy(chosen, data.device), axis=0)


def _entrants(
    core: DirectProblem, rank: int, rng: np.random.Generator, count: int, singular: bool
) -> list[Array]:
    """Equal amounts of orthogonal profiles, with spectra that mix the leading singular vectors."""
    operand, width = core.operand, core.operand.shape[1]
    mixes = np.linalg.qr(rng.standard_normal((count, rank, rank)))[0]
    mixes[: int(singular)] = np.eye(rank)
    a = np.ones((count, rank, core.layout.count))
    h = np.tile(np.eye(rank), (count, 1, 1))
    a, h, c = (
        operand.backend.from_numpy(part, operand.device, operand.dtype)
        for part in (a, h, mixes @ np.eye(rank, width))
    )
    return [a, h, c, core.of_scores(c).mttkrp]


def _nonnegative(problem: DirectProblem, factors: Sequence[Array]) -> list[Array]:
    """The nearest start with no negative number where there may be none."""
    xp, (a, h, c, p) = problem.operand.xp, factors
    if 2 in problem.nonnegative:
        flips = signs.sign(xp, xp.sum(c * xp.abs(c), axis=-1, keepdims=True))
        h, c = h * flips, xp.clip(c * flips, min=0.0)
    if 0 in problem.nonnegative:
        h, a = h * signs.sign(xp, xp.sum(a, axis=-1, keepdims=True)), xp.abs(a)
    return [a, h, c, p]


def _with_uniform_signs(core: DirectProblem, field: Field, knockout: Knockout) -> Field:
    """Flip amounts that strayed below zero, if that fits better. Each sign is a local minimum."""
    xp, (a, *others) = core.operand.xp, field.factors
    flipped = xp.abs(a) * signs.sign(xp, xp.sum(a, axis=-1, keepdims=True))
    if bool(xp.all(flipped[0, ...] == a[0, ...])):
        return field
    rivals = knockout.heat(core, [flipped, *others], _HEAT, _TOL)
    return rivals if rivals.errors[0] < field.errors[0] else field


def _mixed(
    core: DirectProblem, positive: Field, rng: np.random.Generator, knockout: Knockout
) -> Field | None:
    """Starts whose amounts have mixed signs, if those fit far better than the `positive` ones."""
    xp, (count, rank, _) = core.operand.xp, positive.factors[0].shape
    squares = read([xp.linalg.eigvalsh(core.operand.gram(1))])[0]
    # No model beats the SVD of the stack. What it has beyond that is the price of its constraint.
    best = positive.errors[0] ** 2
    price = best - (1 - squares[-rank:].sum())
    if rank == 1 or price < max(_SUSPECT * best, core.operand.eps**0.5):
        return None
    factors = _entrants(core, rank, rng, max(_SIGN_STARTS, count), False)
    for _ in range(_SIGN_ROUNDS):
        field = knockout.heat(
            core, signs.with_suggested_signs(core, factors), Entrants.interval, _TOL
        )
        factors = field.factors
    if field.errors[0] ** 2 > best:
        return None
    for _ in range(2):
        field = knockout.heat(
            core, signs.with_suggested_signs(core, field.leaders(count)), _HEAT, _TOL
        )
    return field if field.errors[0] ** 2 < best - _SAVED * price else None
