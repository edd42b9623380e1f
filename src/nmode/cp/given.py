"""A start that the user gives: its checks, and its form inside a fit."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nmode.algebra.arrays import is_complex, moved_to, nonzero_or_one, real_dot
from nmode.algebra.columns import order_like, signs_like, take_columns
from nmode.algebra.norms import safe_norm
from nmode.checks import is_sequence
from nmode.cp.als import Updates
from nmode.cp.limits import Constraints
from nmode.cp.problem import Problem
from nmode.fitting.blocks import times
from nmode.fitting.driver import read
from nmode.models.cp import CPTensor
from nmode.models.labels import Labels
from nmode.operands.alignment import check_same_order
from nmode.operands.base import Operand
from nmode.operands.intake import Intake
from nmode_backends import Array

METHODS = ("auto", "svd", "random")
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
    check_same_order(init, Labels(names, labels), "init")
    if hasattr(init, "weights") and hasattr(init, "factors"):  # ours or TensorLy's
        init = init.weights, init.factors
    if not (isinstance(init, tuple | list) and len(init) == 2 and is_sequence(init[1])):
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
    if isinstance(array, np.ndarray) and array.dtype == np.float64 and not operand.is_double:
        array = array.astype(np.float32)  # the device may have no double precision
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


def unweighted(problem: Problem, start: CPTensor, gains: Array, random: list[Array]) -> list[Array]:
    """A given start as factors, whose first free one carries the weights in the operand's units.

    `gains` is what the fixed factors were divided by. A start whose size is far from the data's
    only gives directions, and is brought to that size. A zero column would stay
    zero, so it takes a `random` direction.
    """
    operand, first = problem.operand, problem.free[0]
    xp = operand.xp
    factors, weights = [factor.mT for factor in start.factors], start.weights
    for n, rows in enumerate(factors):
        if n in problem.scalable:
            peaks = xp.max(xp.abs(rows), axis=-1)
            weights, rows = weights * peaks, rows / nonzero_or_one(xp, peaks)[..., None]
            factors[n] = xp.where(peaks[..., None] == 0, random[n], rows)
        elif n not in problem.free:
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
        gain = xp.where((gain * size > 0.25) & (gain * size < 4), gain, 1 / size)
    factors[first] = factors[first] * gain[..., None, None]
    return factors


def held_weights(problem: Problem, init: Any, rank: int) -> Array:
    """Those of a fit of shares: the weights that go with the fixed factors, or else ones."""
    operand = problem.operand
    if len(problem.free) == len(operand.shape):
        return operand.xp.ones((*operand.batch, rank), dtype=operand.dtype, device=operand.device)
    if not operand.backend.to_numpy(operand.xp.all(init.weights > 0)):
        raise ValueError("Simplex(rows=True) holds the weights of init, so they must be positive")
    return init.weights


def following(
    operand: Operand, limits: Constraints, weights: Array, factors: list[Array], init: CPTensor
) -> tuple[Array, list[Array]]:
    """The same model in the order and with the signs of `init`, as far as constraints allow."""
    backend, xp, combined = operand.backend, operand.xp, limits.combinations()
    if not (limits.fixed_modes or any(each.keeps_order for each in combined.values())):
        order = order_like(backend, factors, init.factors)
        weights, *factors = (take_columns(xp, array, order) for array in (weights, *factors))
    free = limits.free_modes(len(factors))
    signed = [n for n in free if n not in combined or combined[n].rescaling == "any"]
    for mode in signed[1:]:
        signs = signs_like(xp, factors[mode], init.factors[mode])
        factors[mode], factors[signed[0]] = factors[mode] * signs, factors[signed[0]] * signs
    return weights, factors


def largest_norm(operand: Operand, rows: Array) -> Array:
    """What a fixed factor is divided by, so that its size is ordinary."""
    norms = safe_norm(operand.backend, rows, rows.ndim - 1)
    return nonzero_or_one(operand.xp, operand.xp.max(norms, axis=-1))


def is_warm(problem: Problem, factors: list[Array] | None) -> bool:
    """Whether there is a start, and it is so near a solution that an update hardly improves it."""
    if factors is None:
        return False
    first, update = problem.free[0], Updates(problem, factors[0].shape[-2])
    (equations,) = problem.equations(factors, [first])
    candidates = factors[first], update(first, equations, factors)
    before, after = 1 - read([problem.squared_error(equations, factor) for factor in candidates])
    return bool(np.all(before >= _WARM * after))
