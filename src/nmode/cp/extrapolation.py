"""Judges what a finished fit puts in the holes, and whether that calls for a stronger ridge."""

import math
from dataclasses import replace
from functools import reduce
from operator import mul

import numpy as np

from nmode.algebra.arrays import conj, real, real_dot
from nmode.cp import ridge, starts
from nmode.cp.als import Updates
from nmode.cp.problem import Problem
from nmode.fitting.blocks import times
from nmode.fitting.driver import read
from nmode.fitting.fills import INFLATED, in_holes
from nmode_backends import Array

# Holes are far from the data if their mean leverage is this many times the observed entries'.
_LEVERAGE = 1.5
# Several times this ridge would remove components that the data shows clearly.
_STRONG = 2**-7
# A residual is no white noise if it holds a rank-one term this many times as large as noise would.
_PATTERN = 1.5


def wanted_ridge(
    problem: Problem, factors: list[Array], errors: np.ndarray, is_open: np.ndarray
) -> np.ndarray:
    """For each item that may go on, the ridge that its holes call for beyond what it has."""
    fixed, following = ridge.parts(problem, errors)
    is_open, wanted = is_open & (fixed == 0), np.zeros_like(errors)
    if is_open.any():
        assumed = ridge.for_assumed_noise(problem, factors[0].shape[-2], 1 - ridge.SPARE_ENTRIES)
        wanted = np.resize(assumed, len(errors))
    if (is_weak := is_open & (following < _STRONG)).any():
        doubled = 2 * following * (is_weak & _extrapolates(problem, factors, errors))
        wanted = np.maximum(wanted, doubled)
    return np.where(is_open, wanted, 0.0)


def _extrapolates(problem: Problem, factors: list[Array], errors: np.ndarray) -> np.ndarray:
    """For each item, whether its values in the holes rest on a model that the data does not follow.

    The strength of the ridge counts on white noise. What a model of real data leaves out is a
    pattern, and regression carries a pattern much farther into holes of high leverage.
    """
    operand, xp = problem.operand, problem.operand.xp
    update = Updates(problem, factors[0].shape[-2])
    ridges = ridge.beside(
        operand, ridge.parts(problem, errors).sum(axis=0).reshape(*factors[0].shape[:-2], 1)
    )
    grams, seen, whole = [conj(xp, rows) @ rows.mT for rows in factors], 0.0, 0.0
    for n, by_row in zip(problem.free, operand.normal_matrices(factors, problem.free), strict=True):
        ridged = by_row + ridges[..., None, None] * update.eye
        inverses = operand.backend.inverse(update.invertible(ridged))
        complete = reduce(mul, (gram for m, gram in enumerate(grams) if m != n))[..., None, :, :]
        counts = xp.astype(xp.any(by_row != 0, axis=(-2, -1), keepdims=True), operand.dtype)
        seen = seen + real_dot(xp, inverses, by_row, axes=3)
        whole = whole + real_dot(xp, inverses, complete * counts, axes=3)
    is_far = _in_holes(problem, seen, whole) > _LEVERAGE
    are_few = np.resize(problem.observed_shares, len(errors)) > 1 - ridge.FEW_HOLES
    if (is_far & are_few).any():
        is_far &= ~are_few | (inflation(problem, factors) > INFLATED)  # else the fit matters more
    if not is_far.any():
        return np.asarray(is_far)
    random = starts.random_factors(operand, 1, np.random.default_rng(0))
    random = [xp.broadcast_to(r, f[..., :1, :].shape) for r, f in zip(random, factors, strict=True)]
    pattern = read([starts.unexplained(replace(problem, nonnegative=()), factors, random)[1]])[0]
    return np.asarray(is_far & (pattern > _PATTERN * ridge.noise_term(operand.shape) * errors))


def inflation(problem: Problem, factors: list[Array]) -> np.ndarray:
    """For each item, the model's mean square in the holes over that on the observed entries."""
    operand, xp = problem.operand, problem.operand.xp
    (gram,) = operand.normal_matrices(factors, [0])
    grams = math.prod(conj(xp, rows) @ rows.mT for rows in factors)
    seen = real_dot(xp, factors[0], times(gram, factors[0]), axes=2)
    return _in_holes(problem, seen, xp.sum(real(xp, grams), axis=(-2, -1)))


def _in_holes(problem: Problem, seen: Array, whole: Array) -> np.ndarray:
    """The mean at the holes over that at the observed entries, from sums; 0 if that is rounding."""
    seen, whole = read([seen, whole])
    shares = np.resize(problem.observed_shares, len(seen))
    return in_holes(seen, whole, shares, problem.operand.eps)
