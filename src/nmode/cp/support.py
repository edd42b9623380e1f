"""The entries of the factors that a default fit with holes holds at zero.

Where the scatter is cut out, a slice at the edge shows next to nothing of some spectra. Their
entries there are amplified noise, and a ridge that calms them also merges similar components.
"""

import math

import numpy as np

from nmode.algebra.arrays import real, real_dot
from nmode.cp import ridge
from nmode.cp.als import Updates
from nmode.cp.problem import Problem
from nmode.fitting.blocks import Equations
from nmode.fitting.driver import read
from nmode_backends import Array

# A slice hides a component if it shows less than this much of what the average slice does.
_HIDDEN = 0.01
# A column is localized if a quarter of it is below this share of its root mean square. Of normal
# or uniform numbers a sixth at most are, and for those zero would be a poor guess.
_NEGLIGIBLE = 0.2
# What is left of the ridge once it need not calm those entries.
RELIEF = 0.125


def support(
    problem: Problem, factors: list[Array], errors: np.ndarray, is_open: np.ndarray
) -> tuple[dict[int, Array], np.ndarray]:
    """For each free mode, 0 at the entries to hold and 1 elsewhere; and which items have any.

    Those are the hidden entries of localized columns that the data cannot tell from zero.
    """
    operand, xp = problem.operand, problem.operand.xp
    *items, rank, _ = factors[0].shape
    shares = np.resize(problem.observed_shares, len(errors))
    ridges, noise, seen = (
        ridge.beside(operand, part.reshape(*items, 1, 1))
        for part in (ridge.parts(problem, errors).sum(axis=0), errors**2, shares)
    )
    noise = noise / (seen * math.prod(operand.shape))
    update, held = Updates(problem, rank), {}
    lengths = [real_dot(xp, rows, rows)[..., None] for rows in factors]
    for n, grams in zip(problem.free, operand.normal_matrices(factors, problem.free), strict=True):
        whole = math.prod(length for m, length in enumerate(lengths) if m != n)
        shown = real(xp, xp.linalg.diagonal(grams)).mT
        is_observed = xp.any(shown > 0, axis=-2, keepdims=True)
        is_small = xp.abs(factors[n]) ** 2 < _NEGLIGIBLE**2 * lengths[n] / operand.shape[n]
        is_localized = 4 * xp.count_nonzero(is_small, axis=-1, keepdims=True) > operand.shape[n]
        held[n] = is_observed & (shown < _HIDDEN * seen * whole) & is_localized
        if bool(xp.any(held[n])):
            precisions = update.invertible(grams + ridges[..., None] * update.eye)
            held[n] = _insignificant(update, precisions, factors[n] / xp.sqrt(noise), held[n])
    counts = sum(xp.count_nonzero(part, axis=(-2, -1)) for part in held.values())
    chosen = is_open & (read([counts])[0] >= rank)  # fewer are not what the ridge is there for
    is_chosen = operand.backend.from_numpy(chosen.reshape(*items, 1, 1), operand.device)
    return {n: xp.astype(~(part & is_chosen), noise.dtype) for n, part in held.items()}, chosen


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
