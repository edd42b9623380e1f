"""Gives the components of a start the order, the signs and the scales that suit its constraints.

None of that changes the model, but a constraint would flatten a peak that points down.
"""

import math

import numpy as np

from nmode.algebra.arrays import nonzero_or_one, real_dot
from nmode.algebra.assignment import best_assignment
from nmode.constraints import Simplex
from nmode.constraints.carrier import Carrier
from nmode.constraints.combination import Combination
from nmode.constraints.hard import Summed
from nmode.cp.problem import Problem
from nmode.fitting.blocks import BlockSolver, Equations
from nmode_backends import Array

# A component that hardly shows at the known entries is not scaled up by more than this.
_LARGEST_GAIN = 100
_NEAR = 0.01


def arranged(problem: Problem, factors: list[Array], given: bool = False) -> list[Array]:
    """The same models, with factors as near to meeting the constraints as they can be brought.

    Components that the user has `given` change places only if known values call for it.
    """
    if not problem.constraints:
        return factors
    backend, xp, factors = problem.operand.backend, problem.operand.xp, list(factors)
    device, dtype = factors[0].device, factors[0].dtype
    weights: Array = 1.0
    for n in problem.free:
        lengths = xp.sqrt(real_dot(xp, factors[n], factors[n]))[..., None]
        factors[n], weights = factors[n] / nonzero_or_one(xp, lengths), weights * lengths
    first = problem.free[0]
    if len(problem.free) == len(factors) and any(c.known for c in problem.constraints.values()):
        order = backend.from_numpy(_order(problem, factors, weights, given)[..., None], device)
        weights, *factors = (
            xp.take_along_axis(a, xp.broadcast_to(order, a.shape), axis=-2)
            for a in (weights, *factors)
        )

    # Each mode takes its best multiples. If their signs multiply to −1, the least sure one yields.
    scales, margins = (np.stack(part) for part in zip(*_choices(problem, factors), strict=True))
    yields = np.equal.outer(np.arange(len(scales)), margins.argmin(axis=0))
    scales = np.where(yields & (np.sign(scales).prod(axis=0) < 0), -scales, scales)
    scales[0] /= np.abs(scales.prod(axis=0))
    for n, values in zip(problem.free, scales, strict=True):
        factors[n] = factors[n] * backend.from_numpy(values[..., None], device, dtype)
    factors[first] = factors[first] * weights
    carries = isinstance(problem.constraints.get(first), Carrier)
    return _with_carrier_refitted(problem, factors) if carries else factors


def _with_carrier_refitted(problem: Problem, factors: list[Array]) -> list[Array]:
    """The nearest model whose other factors meet their constraints, so that its weights suit."""
    first, met, like = problem.free[0], made_feasible(problem, factors), factors[0]
    gram, cross = (
        math.prod(rows @ other[n].mT for n, rows in enumerate(met) if n != first)
        for other in (met, factors)
    )
    solver = BlockSolver(problem.operand.backend, like.dtype, like.device, like.shape[-2])
    met[first] = solver.solved(
        Equations(gram, cross @ factors[first]), first in problem.nonnegative
    )
    return met


def made_feasible(problem: Problem, factors: list[Array]) -> list[Array]:
    """The nearest factors that meet the constraints, for a model that gets no sweep."""
    factors = list(factors)
    for n, each in problem.constraints.items():
        factors[n] = each.prox(factors[n].mT, factors[n][..., :1, :1] * 0 + 1).mT
    return factors


def is_feasible(problem: Problem, factors: list[Array]) -> bool:
    """Whether a start is so near to meeting the constraints that it was made for them."""
    xp, nearest = problem.operand.xp, made_feasible(problem, factors)
    return all(
        bool(xp.all(real_dot(xp, a - b, a - b) <= _NEAR**2 * real_dot(xp, a, a)))
        for a, b in ((factors[n], nearest[n]) for n in problem.constraints)
    )


def _order(problem: Problem, factors: list[Array], weights: Array, given: bool) -> np.ndarray:
    """For each place, the component that misses its known entries least."""
    to_numpy = problem.operand.backend.to_numpy
    misses = np.zeros((*weights.shape[:-2], weights.shape[-2], weights.shape[-2]))
    for n, each in problem.constraints.items():
        for known in each.known:
            rows, tiny = to_numpy(factors[n]).astype(float), np.finfo(float).tiny
            overlaps, squares, sizes = _on_known(known.values, rows)
            apart = 1 - overlaps**2 / (squares * sizes + tiny)
            if (scales := _summing(each, rows)) is not None:
                # Sums fix the scale, so even one known value tells the components apart.
                scales = scales[..., None, :]
                apart = 1 - 2 * scales * overlaps / (scales**2 * squares + sizes + tiny)
                apart = np.sqrt(np.abs(apart))
            misses += np.where(sizes > 0, apart, squares)
    # Of components that miss about as much, a known place should get the heavier one.
    places = np.sum(
        [(~np.isnan(k.values)).any(0) for c in problem.constraints.values() for k in c.known], 0
    )
    heavy = to_numpy(weights).astype(float).swapaxes(-1, -2)
    misses -= 1e-3 * places[:, None] * heavy / (heavy.max(axis=-1, keepdims=True) + 1e-300)
    misses -= given * _NEAR * np.eye(misses.shape[-1])
    flat = misses.reshape(-1, *misses.shape[-2:])
    return np.reshape([best_assignment(-item) for item in flat], misses.shape[:-1])


def _summing(each: Combination, rows: np.ndarray) -> np.ndarray | None:
    """The multiples (..., R) that best give the sums of a `Simplex`, if there is one."""
    if each.sums_rows:
        return np.asarray(np.linalg.pinv(rows.astype(float).swapaxes(-1, -2)).sum(axis=-1))
    if any(isinstance(part, Simplex) for part in each.parts):
        sums = rows.sum(axis=-1)
        return np.asarray(1 / np.where(sums, sums, 1))
    return None


def _on_known(values: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """As (..., places, components): v·u, u·u and v·v over the entries v that a place knows."""
    filled, columns = np.nan_to_num(values).T, rows.astype(float).swapaxes(-1, -2)
    return filled @ columns, ~np.isnan(values).T @ columns**2, np.sum(filled**2, 1, keepdims=True)


def _choices(problem: Problem, factors: list[Array]) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each free mode, the best multiples (..., R) of its columns, and how sure a sign is."""
    ones, choices = np.ones(factors[0].shape[:-1]), []
    for n in problem.free:
        each = problem.constraints.get(n) or Combination((), n in problem.nonnegative)
        scales, margins = ones, ones * (math.inf if each.nonnegative else 0.0)
        if each.rescaling != "any" and not each.nonnegative:
            gain = _distances(problem, each, -factors[n]) - _distances(problem, each, factors[n])
            scales, margins = np.where(gain < 0, -1.0, 1.0), np.abs(gain)
        if each.rescaling == "none":
            scales = _sized(each, problem.operand.backend.to_numpy(factors[n]), scales)
        choices.append((scales, margins))
    return choices


def _distances(problem: Problem, each: Combination, rows: Array) -> np.ndarray:
    xp = problem.operand.xp
    misses = each.prox(rows.mT, rows[..., :1, :1] * 0 + 1).mT - rows
    return problem.operand.backend.to_numpy(real_dot(xp, misses, misses)).astype(float)


def _sized(each: Combination, rows: np.ndarray, signs: np.ndarray) -> np.ndarray:
    """The multiples with which rows sum to about 1, and known entries are about right."""
    scales = signs
    if each.sums_rows and (summing := _summing(each, rows)) is not None:
        scales = np.maximum(summing, np.abs(summing).max(axis=-1, keepdims=True) / _LARGEST_GAIN)
        scales = np.where(scales > 0, scales, 1.0)
    if Summed() in each.parts:
        return np.asarray(1 / np.maximum(np.abs(rows).sum(axis=-1), 1))
    for known in each.known:
        overlaps, squares, sizes = _on_known(known.values, rows)
        overlaps, squares = (np.diagonal(a, axis1=-2, axis2=-1) for a in (overlaps, squares))
        best = np.sqrt(sizes[:, 0] / np.maximum(squares, _LARGEST_GAIN**-2))
        scales = np.where(best > 0, np.where(overlaps < 0, -best, best), scales)
    return scales
