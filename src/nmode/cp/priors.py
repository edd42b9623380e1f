"""What a default fit assumes of a component in a slice whose holes hide it.

A ridge draws such an entry towards zero, and leaves amplified noise in it. In a mode of localized
profiles, such as spectra, zero is right: the entry is held there, and a weaker ridge then keeps
similar components apart. In any other mode the mean row is the better guess.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nmode.algebra.arrays import nonzero_or_one, real, real_dot
from nmode.cp import ridge
from nmode.cp.als import Updates
from nmode.cp.problem import Problem
from nmode.fitting.blocks import Equations
from nmode.fitting.driver import read
from nmode.models.info import FitInfo
from nmode.operands.base import Operand, slice_shares
from nmode_backends import Array

# A slice hides a component in part, or nearly all of it, if it shows less than these shares of what
# the average slice does.
_FAINT, _HIDDEN = 0.1, 0.01
# A factor is localized if a quarter of it is below this share of its columns' root mean squares.
# Of normal or uniform numbers a sixth at most are.
_NEGLIGIBLE = 0.2
# What is left of the ridge once it need not calm hidden entries.
_RELIEF = 0.125
# The share of the mean row that is spared. With all of it, constant columns would cost nothing.
_CENTERING = 0.8


def with_priors(
    problem: Problem, factors: list[Array], errors: np.ndarray, is_open: np.ndarray
) -> tuple[Problem, np.ndarray]:
    """The problem with the support and centering that a fit calls for, and which items have any."""
    operand, xp = problem.operand, problem.operand.xp
    *items, rank, _ = factors[0].shape
    slices = slice_shares(operand, problem.free)
    is_open = is_open & np.resize(slices.min(axis=-1) < 1 - ridge.FEW_HOLES, len(errors))
    if problem.constraints or problem.strength is None or not is_open.any():
        return problem, np.zeros_like(is_open)

    def beside(values: np.ndarray) -> Array:
        return ridge.beside(operand, np.resize(values, len(errors)).reshape(*items, 1, 1))

    ridges, seen = beside(ridge.parts(problem, errors).sum(axis=0)), beside(problem.observed_shares)
    deviation = beside(errors) / xp.sqrt(seen * math.prod(operand.shape))
    update, may_change = Updates(problem, rank), beside(is_open) > 0
    lengths = [real_dot(xp, rows, rows)[..., None] for rows in factors]
    held, observed, centering = {}, {}, {}
    for n, grams in zip(problem.free, operand.normal_matrices(factors, problem.free), strict=True):
        shown = real(xp, xp.linalg.diagonal(grams)).mT
        usual = seen * math.prod(length for m, length in enumerate(lengths) if m != n)
        observed[n] = xp.any(shown > 0, axis=-2, keepdims=True)
        rows, is_fitted = _count(xp, observed[n]), may_change & observed[n] & (lengths[n] > 0)
        is_small = is_fitted & (rows * xp.abs(factors[n]) ** 2 < _NEGLIGIBLE**2 * lengths[n])
        is_localized = 4 * _count(xp, is_small) > _count(xp, is_fitted)
        is_centered = ~is_localized & (_count(xp, is_fitted & (shown < _FAINT * usual)) > 0)
        centering[n] = xp.astype(is_centered, seen.dtype) * _CENTERING
        centering[n] /= nonzero_or_one(xp, xp.astype(rows, seen.dtype))
        held[n] = is_localized & is_fitted & (shown < _HIDDEN * usual)
        if bool(xp.any(held[n])):
            precisions = update.invertible(grams + ridges[..., None] * update.eye)
            held[n] = _insignificant(update, precisions, factors[n] / deviation, held[n])
    # Fewer zeros than components are not what the ridge is there for.
    has_zeros = sum(_count(xp, part) for part in held.values()) >= rank
    chosen: Any = read([xp.astype(has_zeros, seen.dtype), *centering.values()]).any(axis=0)
    support = {n: xp.astype(observed[n] & ~(held[n] & has_zeros), seen.dtype) for n in held}
    strength = xp.where(has_zeros[..., 0, 0], problem.strength * _RELIEF, problem.strength)
    return replace(problem, strength=strength, support=support, centering=centering), chosen


def balance(
    operand: Operand, info: FitInfo, rows: Sequence[Array]
) -> tuple[dict[int, Array], list[Any]]:
    """A fitted model's `Problem.centering`, and what that multiplies each mode's ridge by.

    The ridge is least where it weighs as much of a component in each mode. `rows` are the unit
    columns, and the gains are (..., R, 1).
    """
    if not info.centering:
        return {}, [1.0] * len(rows)
    xp, shape = operand.xp, (*rows[0].shape[:-2], 1, 1)
    centering = [ridge.beside(operand, np.reshape(c, shape)) for c in info.centering]
    pairs = zip(centering, rows, strict=True)
    weighed = [1 - c * xp.abs(xp.sum(u, axis=-1, keepdims=True)) ** 2 for c, u in pairs]
    mean = math.prod(weighed) ** (1 / len(rows))
    return dict(enumerate(centering)), [mean / part for part in weighed]


def _count(xp: Any, mask: Array) -> Array:
    return xp.astype(xp.count_nonzero(mask, axis=(-2, -1), keepdims=True), xp.float32)


def _insignificant(update: Updates, precisions: Array, rows: Array, among: Array) -> Array:
    """Which of those entries lie within three standard errors of zero, alone and together (Wald).

    `rows` are in units of the noise, and `precisions` has a matrix for each slice.
    """
    xp, covariances = update.xp, update.backend.inverse(precisions)
    among = among & (xp.abs(rows) ** 2 < 3**2 * real(xp, xp.linalg.diagonal(covariances)).mT)
    ones = xp.astype(among, real(xp, rows).dtype)
    solved = update.least_squares(update.on_support(Equations(covariances, rows), ones), 0 * rows)
    together = real_dot(xp, rows.mT, solved.mT) < 3**2 * xp.sum(ones, axis=-2)
    return among & together[..., None, :]
