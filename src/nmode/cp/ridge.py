"""The ridge that a default fit chooses: one that follows the noise, and one that ends a runaway.

All ridges here are in the operand's units, in which the observed entries have norm 1.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nmode.algebra.arrays import real_dot
from nmode.cp.problem import Problem
from nmode.fitting.driver import read
from nmode.operands.base import Operand, slice_shares
from nmode_backends import Array

# Real data is predicted best at up to twice this. Spectra that overlap come apart best at it.
_STRENGTH = 0.55
# On scarcely observed data, a stronger one would remove even a component that explains most of it.
_STRONGEST = 0.45
# A slice observed less than this share of the average weakens the ridge, down to the second share.
_SCARCE, _LEAST_SHARE, _ENTRIES_A_COMPONENT = 0.17, 0.2, 5
# If no slice has this share of holes, the ridge fades to that of complete data, which is none.
FEW_HOLES = 0.05
# With under this share of the entries left over by the parameters, the error says little of noise.
SPARE_ENTRIES = 0.25
# The squared error of typical measurements, for a fit that cannot measure its own.
_ASSUMED = 0.1
# Weights are brought below this many times the norm of the whole tensor.
LARGEST_WEIGHT = 9.0
# A fit is not waited for past this norm of its weights. Until then it may reach a finite optimum.
DIVERGED = 100.0
# Components this light hardly cancel each other.
UNCANCELLED = 1.5
# The first ridge against divergence, over the squared error. It costs under 0.1% of the error.
_LEAST = 1.5e-5


def noise_term(shape: Sequence[int]) -> float:
    """The norm of the largest rank-one term in white noise of norm 1."""
    return sum(map(math.sqrt, shape)) / math.sqrt(math.prod(shape))


def with_chosen(problem: Problem, rank: int, given: list[Array] | None) -> Problem:
    """A problem with holes, and the ridge that its fit begins with."""
    operand, xp = problem.operand, problem.operand.xp
    fixed = [n for n in range(len(operand.shape)) if n not in problem.free]
    strength = beside(operand, noise_strength(problem, rank))
    if given and fixed:  # a short fixed column needs a long free one: spare that
        squares = math.prod(real_dot(xp, given[n], given[n]) for n in fixed)
        gain = xp.min(squares, axis=-1) ** (1 / len(problem.free))
        return replace(problem, strength=strength * gain)
    if len(problem.nonnegative) == len(operand.shape):  # signs regularize, and a ridge merges dyes
        strength = strength / 2
    assumed = for_assumed_noise(problem, rank)
    least = beside(operand, assumed) if assumed.any() else None
    return replace(problem, ridge=least, strength=strength)


def noise_strength(problem: Problem, rank: int, fades: bool = True) -> np.ndarray:
    """For each tensor, the ridge over the squared error. It depends on the shape and the holes.

    White noise of norm e on n entries holds rank-one terms of norm up to about e Σ√I_n / √n. A
    ridge removes the components whose norm, to the power 2 − 2/N, is below about the ridge. So
    this one shrinks what noise can explain, and little more. If it `fades`, it is for holes only.
    """
    shape, shares = problem.operand.shape, problem.observed_shares
    # On small tensors that bound would shrink what a noisy fit predicts in a block of holes.
    chance = min(noise_term(shape), 0.17)
    power = 2 - 2 / max(len(problem.free), 2)
    strength = _STRENGTH * (chance / np.sqrt(shares)) ** power
    # The error understates the noise by the share of the entries that the parameters can absorb.
    parameters = rank * (sum(shape[n] - 1 for n in problem.free) + 1)
    unabsorbed = np.maximum(1 - parameters / (shares * math.prod(shape)), SPARE_ENTRIES)
    strength = np.minimum(strength / unabsorbed, _STRONGEST) * shares ** (1 - power / 2)
    if not fades:
        return np.asarray(strength)
    slices = slice_shares(problem.operand, problem.free)
    slices = np.where(slices > 0, slices, np.inf)  # an empty slice is not fitted
    scarcest = np.minimum(slices.min(axis=-1), 1)
    # All rows share the ridge, which would crush one that has few entries and yet enough.
    cells = np.concatenate([np.full(shape[n], math.prod(shape) / shape[n]) for n in problem.free])
    enough = np.min(slices * cells, axis=-1) >= _ENTRIES_A_COMPONENT * rank
    strength = strength * np.where(
        enough, np.clip(scarcest / (_SCARCE * shares), _LEAST_SHARE, 1), 1
    )
    holes = 1 - scarcest
    return np.asarray(strength * holes**2 / (holes**2 + FEW_HOLES**2))


def for_assumed_noise(problem: Problem, rank: int, crowded: float = 1.0) -> np.ndarray:
    """For each tensor with more than `crowded` parameters an entry, a ridge for typical noise.

    Such a fit comes close whatever the noise is, and is then wild in the holes.
    """
    shape, shares = problem.operand.shape, problem.observed_shares
    rows = np.count_nonzero(slice_shares(problem.operand, problem.free), axis=-1)
    redundant = rank if len(shape) == 2 else len(shape) - 1  # rotations, or scales
    parameters = rank * np.maximum(rows - redundant, rows / 2)
    is_crowded = parameters > crowded * np.rint(shares * math.prod(shape))
    if not is_crowded.any():
        return np.zeros_like(shares)
    return np.asarray(is_crowded * noise_strength(problem, rank) * _ASSUMED * (1 - shares) ** 2)


def beside(operand: Operand, values: np.ndarray) -> Array:
    """Host numbers as real ones of the operand's precision."""
    real_type = operand.xp.float64 if operand.is_double else operand.xp.float32
    return operand.backend.from_numpy(np.asarray(values), operand.device, real_type)


def parts(problem: Problem, errors: np.ndarray) -> np.ndarray:
    """For each item with these errors, the fixed part of its ridge and that which follows them."""
    fixed, strength = (
        np.zeros(len(errors)) if part is None else np.resize(read([part]), len(errors))
        for part in (problem.ridge, problem.strength)
    )
    return np.stack([fixed, strength * errors**2])


def component_weights(problem: Problem, factors: Sequence[Array]) -> np.ndarray:
    """The norms of the components on the host, as (items, R)."""
    xp = problem.operand.xp
    squares = math.prod(real_dot(xp, rows, rows) for rows in factors)
    return np.asarray(np.sqrt(read([squares]))).reshape(-1, factors[0].shape[-2])


def raised(wanted: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """A ridge above `wanted`: a power of two, so that a small change of the data leaves it."""
    powers: np.ndarray = np.ldexp(1.0, np.frexp(np.maximum(wanted, _LEAST * errors**2))[1])
    return powers
