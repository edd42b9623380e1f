"""A start for data of which few entries are observed.

There, least squares from a raw start puts a component's weight on entries that nobody observed,
and never recovers. Three things prevent it: singular vectors, a few spare components, and a
ridge that is as strong as the model is wrong.
"""

import math
from functools import reduce
from operator import mul

import numpy as np

from nmode.algebra.arrays import nonzero_or_one, real_dot
from nmode.cp.problem import Equations, Problem, times
from nmode.cp.starts import perturbed, random_factors, singular_factors
from nmode.cp.updates import Updates
from nmode.operands.base import Operand
from nmode_backends import Array

_SCARCE = 0.25
_SPARE = 4
_SWEEPS = 16  # before the first spare component is dropped


def scarcely_observed(problem: Problem) -> np.ndarray:
    """For each tensor, whether less than a quarter of its entries are observed."""
    operand = problem.operand
    if operand.batch and operand.missing:
        return operand.backend.to_numpy(_observed_shares(problem)) < _SCARCE
    return np.full(operand.batch, problem.observed_share < _SCARCE)


def _observed_shares(problem: Problem) -> Array:
    """The observed share of each tensor: with factors of ones, normal matrices count entries."""
    operand, xp = problem.operand, problem.operand.xp
    if not operand.batch:
        return problem.observed_share
    like = {"dtype": operand.dtype, "device": operand.device}
    ones = [xp.ones((*operand.batch, 1, size), **like) for size in operand.shape]
    (counts,) = operand.normal_matrices(ones, [0])
    return xp.mean(xp.abs(counts), axis=(1, 2, 3)) / math.prod(operand.shape[1:])


def completion_start(operand: Operand, rank: int, rng: np.random.Generator) -> list[Array]:
    """Fit more components than `rank`, then drop the weakest after each further sweep."""
    xp, problem = operand.xp, Problem(operand, range(len(operand.shape)))
    random = random_factors(operand, rank + _SPARE, rng)
    factors = perturbed(singular_factors(operand, random, exact=False), random, 0.1)
    squared_error, share = operand.energy, _observed_shares(problem)
    for sweep in range(_SWEEPS + _SPARE):
        factors, squared_error = _damped_sweep(problem, factors, squared_error * share)
        if sweep >= _SWEEPS:
            weights = reduce(mul, [real_dot(xp, rows, rows) for rows in factors])
            kept = xp.argsort(-weights, axis=-1)[..., :-1, None]
            factors = [
                xp.take_along_axis(f, xp.broadcast_to(kept, f[..., 1:, :].shape), axis=-2)
                for f in factors
            ]
    return factors


def _damped_sweep(
    problem: Problem, factors: list[Array], strength: Array
) -> tuple[list[Array], Array]:
    """A sweep whose ridge is `strength` times the diagonal of a fully observed row's matrix."""
    operand, factors = problem.operand, list(factors)
    xp, update = operand.xp, Updates(problem, factors[0].shape[-2])
    strength = xp.astype(strength, operand.dtype)[..., None]
    for mode, (gram, mttkrp) in enumerate(problem.equations(factors, problem.free)):
        squares = [real_dot(xp, rows, rows) for n, rows in enumerate(factors) if n != mode]
        ridge = reduce(mul, squares, strength)[..., None, None, :] * update.eye
        factors[mode] = update.least_squares(Equations(gram + ridge, mttkrp), factors[mode])
    # The error at the model's best scale, which the ridge's shrinkage does not change.
    overlap = real_dot(xp, factors[-1], mttkrp, axes=2)
    size = nonzero_or_one(xp, real_dot(xp, factors[-1], times(gram, factors[-1]), axes=2))
    return factors, xp.abs(operand.energy - overlap**2 / size)
