"""Starts that fit more components than are wanted, and then drop those that are missed least.

Spare components take up what would trap the others in a local minimum. With holes, least squares
from a raw start also puts weight on entries that nobody observed, and never recovers. Damping
that is as strong as the model is wrong prevents that.
"""

from collections.abc import Callable, Iterable
from functools import reduce
from operator import mul

import numpy as np

from nmode.algebra.arrays import nonzero_or_one, real, real_dot
from nmode.cp import starts
from nmode.cp.als import Updates
from nmode.cp.problem import Problem
from nmode.fitting.blocks import Equations, times
from nmode_backends import Array

# Gets the factors after each sweep.
Watch = Callable[[list[Array]], None]

SPARE = 3
SWEEPS = 11
# Below this observed share singular vectors are mostly noise, and twice as many sweeps are needed.
SCARCE = 0.25
# Damping falls by no more than this factor a sweep. If it falls at once, parts of the data that
# share few entries settle on components that do not fit together.
_COOLING = 0.7
# The noise that the first and the last of several starts add to the singular vectors.
_NOISE = (0.2, 1.5)


def first_factors(problem: Problem, rank: int, rng: np.random.Generator, count: int) -> list[Array]:
    """`count` starts with spare components: singular vectors, with more and more noise."""
    operand = problem.operand
    random = starts.random_factors(operand, rank + SPARE, rng, count)
    singular = starts.singular_factors(operand, [rows[0, ...] for rows in random], exact=False)
    noise = np.geomspace(*_NOISE, count).reshape(-1, *[1] * singular[0].ndim)
    noise = operand.backend.from_numpy(noise, operand.device, operand.dtype)
    factors = starts.perturbed(singular, random, noise)
    return starts.feasible(problem, factors, operand.unobserved_slices())


def fitted_and_pruned(
    problem: Problem, factors: list[Array], max_iter: int, watch: Watch
) -> list[Array]:
    """Fit all components, then drop a spare one before each further sweep."""
    first, second = range(SWEEPS)[:max_iter], range(SWEEPS, 2 * SWEEPS)[:max_iter]
    factors = damped(problem, starts.with_best_signs(problem, factors), first, watch)
    scarce = problem.observed_shares < SCARCE
    if scarce.any():
        longer = damped(problem, factors, second, watch)
        factors = starts.either(problem.operand, scarce, longer, factors)
    for sweep in range(SWEEPS, SWEEPS + SPARE):
        factors = damped(problem, without_least_missed(problem, factors), [sweep], watch)
    return factors


def damped(
    problem: Problem, factors: list[Array], sweeps: Iterable[int], watch: Watch
) -> list[Array]:
    """Sweeps with a penalty on the squared weights, which unlike a ridge removes no component.

    Its strength is the squared error times the observed share of each tensor.
    """
    operand, factors, modes = problem.operand, list(factors), problem.free
    xp, update = operand.xp, Updates(problem.unpenalized(), factors[0].shape[-2])
    shares = operand.backend.from_numpy(
        problem.observed_shares, operand.device, operand.energy.dtype
    )
    for sweep in sweeps:
        for mode, equations in zip(modes, problem.equations(factors, modes), strict=True):
            if mode == modes[0]:
                error = xp.clip(_at_best_scale(problem, equations, factors[mode]), _COOLING**sweep)
                strength = xp.astype(error * shares, operand.dtype)[..., None]
            squares = [real_dot(xp, rows, rows) for n, rows in enumerate(factors) if n != mode]
            penalized = update.with_diagonal(equations, reduce(mul, squares, strength))
            factors[mode] = update(mode, penalized, factors)
        watch(list(factors))
    return factors


def _at_best_scale(problem: Problem, equations: Equations, factor: Array) -> Array:
    """The squared error of the model's best multiple, which shrinkage does not change."""
    xp = problem.operand.xp
    overlap = real_dot(xp, factor, equations.mttkrp, axes=2)
    size = nonzero_or_one(xp, real_dot(xp, factor, times(equations.gram, factor), axes=2))
    return xp.abs(problem.operand.energy - overlap**2 / size)


def losses(problem: Problem, factors: list[Array]) -> Array:
    """What each component takes off the squared error, even if one factor is fitted without it.

    In mode n, with the normal matrix V, that is |column r|² / (V⁻¹)_rr.
    """
    operand, xp, by_mode = problem.operand, problem.operand.xp, []
    update = Updates(problem, factors[0].shape[-2])
    for rows, gram in zip(
        factors, operand.normal_matrices(factors, range(len(factors))), strict=True
    ):
        gram = xp.mean(gram, axis=-3) if gram.ndim > rows.ndim else gram
        inverse = operand.backend.inverse(update.invertible(gram))
        by_mode.append(real_dot(xp, rows, rows) / real(xp, xp.linalg.diagonal(inverse)))
    return xp.min(xp.stack(by_mode), axis=0)


def without_least_missed(problem: Problem, factors: list[Array]) -> list[Array]:
    """Drop the component with the smallest loss."""
    xp = problem.operand.xp
    kept = xp.argsort(-losses(problem, factors), axis=-1)[..., :-1, None]
    return [
        xp.take_along_axis(rows, xp.broadcast_to(kept, rows[..., 1:, :].shape), axis=-2)
        for rows in factors
    ]
