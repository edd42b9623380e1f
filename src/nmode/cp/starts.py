"""Where a CP fit begins."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nmode.algebra.arrays import adjoint, is_complex, moved_to, nonzero_or_one, real_dot
from nmode.algebra.norms import safe_norm
from nmode.cp.problem import Problem, times
from nmode.cp.updates import Updates
from nmode.driver import read
from nmode.models.cp import CPTensor
from nmode.models.labels import Labels, aligned
from nmode.operands.base import Operand
from nmode.operands.intake import Intake
from nmode.tucker.subspaces import compress, leading_vectors
from nmode_backends import Array

METHODS = ("auto", "svd", "random")
_NOISE = 0.1
# A warm start explains this share of what it does after one update.
_WARM = 0.995


def given_start(
    init: Any, intake: Intake, rank: int, fixed_modes: Sequence[int]
) -> CPTensor | None:
    """The user's start, beside the data and with its batch axes as one; None for a method."""
    if isinstance(init, str) and init in METHODS:
        if fixed_modes:
            raise ValueError(f"fixed_modes needs their factors: pass a model as init, not {init!r}")
        return None
    # The other factors are only a start, so their labels may differ from the data's.
    names, labels = intake.labels
    fixed_axes = [len(intake.batch_shape) + mode for mode in fixed_modes]
    labels = labels and tuple(part if n in fixed_axes else None for n, part in enumerate(labels))
    aligned(init, Labels(names, labels), "init")
    if hasattr(init, "weights") and hasattr(init, "factors"):  # ours or TensorLy's
        init = init.weights, init.factors
    if not (
        isinstance(init, tuple | list) and len(init) == 2 and isinstance(init[1], tuple | list)
    ):
        got = repr(init) if isinstance(init, str) else f"a {type(init).__name__}"
        raise ValueError(
            f"init must be one of {METHODS}, a CPTensor or (weights, factors), got {got}"
        )

    operand, (weights, factors) = intake.operand, init
    if len(factors) != len(operand.shape):
        raise ValueError(f"init must have {len(operand.shape)} factors, got {len(factors)}")
    weights = np.ones(rank) if weights is None else weights
    start = CPTensor._of(
        _checked(weights, intake, (rank,), "weights", False),
        [
            _checked(factor, intake, (size, rank), f"factor {n}", n in fixed_modes)
            for n, (factor, size) in enumerate(zip(factors, operand.shape, strict=True))
        ],
    )
    xp = operand.xp
    values = xp.concat([xp.reshape(array, (-1,)) for array in (start.weights, *start.factors)])
    if not operand.backend.to_numpy(xp.all(xp.isfinite(values))):
        raise ValueError("init must be finite, but holds NaN or Inf")
    return start


def _checked(array: Any, intake: Intake, shape: tuple[int, ...], name: str, fixed: bool) -> Array:
    operand = intake.operand
    backend, xp = operand.backend, operand.xp
    array = moved_to(array, backend, operand.device)
    if fixed and backend.tracks_gradient(array):
        raise ValueError(f"cp_als has no gradient for the fixed {name} of init; detach it")
    if array.ndim == 1 and shape[1:] == (1,):
        array = array[:, None]
    if tuple(array.shape) not in (shape, (*intake.batch_shape, *shape)):
        wanted = (*intake.batch_shape, *shape)
        raise ValueError(f"the {name} of init must have shape {wanted}, got {tuple(array.shape)}")
    if is_complex(xp, array.dtype) and not is_complex(xp, operand.dtype):
        raise TypeError("init is complex but x is real; make x complex to fit a complex model")
    array = xp.astype(backend.detach(array), operand.dtype)
    if not operand.batch:
        return array
    return xp.reshape(
        xp.broadcast_to(array, (*intake.batch_shape, *shape)), (*operand.batch, *shape)
    )


def unit_rows(operand: Operand, rows: Array) -> Array:
    """Rows of ordinary size, scaled to norm 1."""
    xp = operand.xp
    return rows / xp.sqrt(nonzero_or_one(xp, real_dot(xp, rows, rows)))[..., None]


def random_factors(operand: Operand, rank: int, rng: np.random.Generator) -> list[Array]:
    """Gaussian directions. All tensors of a batch get the ones that each would get alone."""
    xp, factors = operand.xp, []
    for size in operand.shape:
        draw = rng.standard_normal((rank, size))
        if is_complex(xp, operand.dtype):
            draw = draw + 1j * rng.standard_normal((rank, size))
        draw /= np.linalg.norm(draw, axis=-1, keepdims=True)
        rows = operand.backend.from_numpy(draw, operand.device, operand.dtype)
        factors.append(xp.broadcast_to(rows, (*operand.batch, rank, size)))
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
    eye = xp.eye(factors[0].shape[-2], dtype=operand.dtype, device=operand.device)
    for mode, rows in zip(modes, operand.mttkrps(factors, modes), strict=True):
        gram = rows @ adjoint(xp, rows)
        boost = operand.eps**0.5 * xp.linalg.trace(gram) + operand.eps**4
        lower = xp.linalg.cholesky(gram + boost[..., None, None] * eye)
        factors[mode] = operand.backend.inverse(lower) @ rows
    return factors


def perturbed(factors: list[Array], random: list[Array]) -> list[Array]:
    """Factors moved off the saddle points that a symmetric tensor has."""
    return [rows + _NOISE * draw for rows, draw in zip(factors, random, strict=True)]


def unweighted(problem: Problem, start: CPTensor, gains: Array) -> list[Array]:
    """A given start as factors, whose first free one carries the weights in the operand's units.

    `gains` is what the fixed factors were divided by. A start whose size is far from the data's
    only gives directions, and is brought to that size.
    """
    operand, first = problem.operand, problem.free[0]
    xp = operand.xp
    factors, weights = [factor.mT for factor in start.factors], start.weights
    for n, rows in enumerate(factors):
        if n in problem.free:
            peaks = xp.max(xp.abs(rows), axis=-1)
            weights, factors[n] = weights * peaks, rows / nonzero_or_one(xp, peaks)[..., None]
        else:
            factors[n] = rows / largest_norm(operand, rows)[..., None, None]
    peak = nonzero_or_one(xp, xp.max(xp.abs(weights), axis=-1))
    factors[first] = factors[first] * (weights / peak[..., None])[..., None]
    (gram,) = operand.normal_matrices(factors, [first])
    size = xp.sqrt(
        nonzero_or_one(
            xp, xp.abs(real_dot(xp, factors[first], times(gram, factors[first]), axes=2))
        )
    )
    with np.errstate(all="ignore"):
        gain = xp.astype(peak * gains / operand.scale, size.dtype)
        gain = xp.where((0.25 < gain * size) & (gain * size < 4), gain, 1 / size)
    factors[first] = factors[first] * gain[..., None, None]
    return factors


def largest_norm(operand: Operand, rows: Array) -> Array:
    """What a fixed factor is divided by, so that its size is ordinary."""
    norms = safe_norm(operand.backend, rows, rows.ndim - 1)
    return nonzero_or_one(operand.xp, operand.xp.max(norms, axis=-1))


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


def is_warm(problem: Problem, factors: list[Array] | None) -> bool:
    """Whether there is a start, and it is so near a solution that an update hardly improves it."""
    if factors is None:
        return False
    first, update = problem.free[0], Updates(problem, factors[0].shape[-2])
    (equations,) = problem.equations(factors, [first])
    candidates = factors[first], update(first, equations, factors[first])
    before, after = 1 - read([problem.squared_error(equations, factor) for factor in candidates])
    return bool(np.all(before >= _WARM * after))


def turned_to_data(problem: Problem, factors: list[Array]) -> list[Array]:
    """One sweep that changes only directions.

    A raw start explains so little that a ridge would shrink it to zero, which is a local minimum.
    """
    factors = list(factors)
    update = Updates(replace(problem, nonnegative=()), factors[0].shape[-2])
    for mode, equations in zip(problem.free, problem.equations(factors, problem.free), strict=True):
        factors[mode] = unit_rows(problem.operand, update(mode, equations, factors[mode]))
    return factors
