"""The starts that a CP fit makes for itself."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nmode.algebra.arrays import adjoint, is_complex, nonzero_or_one, real_dot
from nmode.algebra.mttkrp import temporary_budget
from nmode.cp.als import Updates
from nmode.cp.problem import Problem
from nmode.operands.base import Operand
from nmode.tucker.sketch import compress
from nmode.tucker.truncation import leading_vectors
from nmode_backends import Array

_POWER_SWEEPS = 6


def unit_rows(operand: Operand, rows: Array) -> Array:
    """Rows of ordinary size, scaled to norm 1."""
    xp = operand.xp
    return rows / xp.sqrt(nonzero_or_one(xp, real_dot(xp, rows, rows)))[..., None]


def at_once(operand: Operand, rank: int) -> int:
    """How many starts have room to run side by side. Each needs its own copy of a batch."""
    columns, cost = rank * (rank if operand.is_uneven else 1), operand.pass_cost
    entries = columns * max(cost // max(operand.shape), sum(operand.shape))
    if operand.batch:
        entries = operand.batch[0] * (entries + cost) * 8
    return max(1, temporary_budget(cost) // entries)


def random_factors(
    operand: Operand,
    rank: int,
    rng: np.random.Generator,
    count: int | None = None,
    shape: Sequence[int] = (),
) -> list[Array]:
    """Gaussian directions for one start, or for `count` along a first axis.

    All tensors of a batch get the ones that each would get alone.
    """
    xp, factors, lead = operand.xp, [], () if count is None else (count,)
    for size in shape or operand.shape:
        draw = rng.standard_normal((*lead, *[1] * len(operand.batch), rank, size))
        if is_complex(xp, operand.dtype):
            draw = draw + 1j * rng.standard_normal(draw.shape)
        draw /= np.linalg.norm(draw, axis=-1, keepdims=True)
        rows = operand.backend.from_numpy(draw, operand.device, operand.dtype)
        factors.append(xp.broadcast_to(rows, (*lead, *operand.batch, rank, size)))
    return factors


def singular_factors(operand: Operand, random: list[Array], exact: bool = True) -> list[Array]:
    """The leading singular vectors of each unfolding, and random ones where those run out.

    The first mode stays random, since the first update replaces it.
    """
    factors, ranks = list(random), [min(rows.shape[-2:]) for rows in random]
    # Exact vectors would read stored data many times.
    sketched = compress(operand, ranks)[1] if operand.streamed and not exact else None
    for mode, rows in list(enumerate(random))[1:]:
        basis: Array = sketched[mode] if sketched else leading_vectors(operand, mode, ranks[mode])
        factors[mode] = operand.xp.concat([basis.mT, rows[..., basis.shape[-1] :, :]], axis=-2)
    return factors


def separated_factors(operand: Operand, factors: list[Array], sweeps: int) -> list[Array]:
    """Some sweeps of orthogonalized ALS (Sharan and Valiant).

    Without them two components often take the same part of the data, and miss another.
    """
    xp, factors, modes = operand.xp, list(factors), list(range(len(factors))) * sweeps
    rank = factors[0].shape[-2]
    boost = xp.eye(rank, dtype=operand.dtype, device=operand.device) * (rank * operand.eps**0.7)
    for mode, rows in zip(modes, operand.mttkrps(factors, modes), strict=True):
        rows = unit_rows(operand, rows)
        lower = xp.linalg.cholesky(rows @ adjoint(xp, rows) + boost)
        factors[mode] = operand.backend.inverse(lower) @ rows
    return factors


def unexplained(
    problem: Problem, factors: list[Array], random: list[Array]
) -> tuple[list[Array], Array]:
    """The leading rank-one term of the residual, by power iterations from a `random` component.

    Returns the factors with that term as one more component of weight zero, and the term's norm.
    Least squares from a random one may instead grow a spike that lies mostly in the holes.
    """
    operand, xp, new = problem.operand, problem.operand.xp, list(random)

    def joined(zero: int) -> list[Array]:
        pairs = enumerate(zip(factors, new, strict=True))
        return [xp.concat([rows, row * float(n != zero)], axis=-2) for n, (rows, row) in pairs]

    for mode in list(problem.free) * _POWER_SWEEPS:
        whole = joined(mode)
        (equations,) = problem.equations(whole, [mode])
        row = equations.residual(whole[mode])[..., -1:, :]
        row = xp.clip(row, min=0) if mode in problem.nonnegative else row
        new[mode] = unit_rows(operand, row) + random[mode] / 100  # for where nothing is left
    return joined(problem.free[0]), xp.sqrt(real_dot(xp, row, row, axes=2))


def perturbed(factors: list[Array], random: list[Array], noise: float | Array) -> list[Array]:
    """Factors moved off the saddle points that a symmetric tensor has."""
    return [rows + noise * draw for rows, draw in zip(factors, random, strict=True)]


def either(
    operand: Operand, takes_first: np.ndarray, first: list[Array], second: list[Array]
) -> list[Array]:
    """For each tensor, one of two sets of factors."""
    if takes_first.all():
        return first
    chosen = operand.backend.from_numpy(takes_first[:, None, None], operand.device)
    return [operand.xp.where(chosen, *pair) for pair in zip(first, second, strict=True)]


def feasible(
    problem: Problem, factors: list[Array], unobserved: Sequence[np.ndarray]
) -> list[Array]:
    """Make factors non-negative where they must be, and zero where the data says nothing."""
    operand, factors = problem.operand, list(factors)
    xp, first = operand.xp, problem.free[0]
    for n in problem.nonnegative:
        factors[n] = xp.abs(factors[n])
    for n in problem.free:
        if unobserved and unobserved[n].any():
            seen = operand.backend.from_numpy(~unobserved[n], operand.device, operand.dtype)
            factors[n] = factors[n] * seen[..., None, :]
    factors[first] = factors[first] * xp.astype(operand.energy, operand.dtype)[..., None, None]
    return factors


def turned_to_data(problem: Problem, factors: list[Array]) -> list[Array]:
    """One sweep that changes only directions.

    A raw start explains so little that a ridge would shrink it to zero, which is a local minimum.
    """
    factors = list(factors)
    update = Updates(replace(problem, nonnegative=()), factors[0].shape[-2])
    for mode, equations in zip(problem.free, problem.equations(factors, problem.free), strict=True):
        factors[mode] = unit_rows(problem.operand, update(mode, equations, factors))
    return factors


def with_best_signs(problem: Problem, factors: list[Array]) -> list[Array]:
    """Fit a factor of free sign first, or non-negative ones would find nothing to explain."""
    if not problem.nonnegative:
        return factors
    signed, factors = [n for n in problem.free if n not in problem.nonnegative][:1], list(factors)
    for n, equations in zip(signed, problem.equations(factors, signed), strict=True):
        factors[n] = unit_rows(
            problem.operand, Updates(problem, factors[n].shape[-2])(n, equations, factors)
        )
    return factors
