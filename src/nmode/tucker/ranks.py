"""The ranks of a Tucker fit: what was asked for, what a shape allows, and what a target needs."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from nmode import checks
from nmode.algebra.arrays import real_dot
from nmode.notices import warn
from nmode.operands.base import Operand
from nmode_backends import Array, Backend

# One rank for each mode, or None for a mode that stays whole.
Ranks = Sequence[int | None]


def checked_ranks(ranks: Any, shape: Sequence[int], target: float | None) -> list[int | None]:
    """A user's `ranks` with one entry for each mode, lowered. With a target they are optional."""
    if ranks is None:
        if target is None:
            raise ValueError("give ranks, such as ranks=10, or a target, such as max_error=0.01")
        return lowered(shape, shape)
    if not isinstance(ranks, Iterable) or getattr(ranks, "ndim", 1) == 0:
        ranks = [ranks] * len(shape)
    given = [None if rank is None else checks.integer(rank, "ranks", 1) for rank in ranks]
    if len(given) != len(shape):
        raise ValueError(
            f"ranks must be one integer, or one integer or None for each of the {len(shape)} "
            f"modes, got {tuple(given)}"
        )
    return lowered(given, shape)


def checked_target(max_error: Any, operand: Operand) -> float | None:
    """A user's `max_error`."""
    if max_error is None:
        return None
    target = checks.non_negative(max_error, "max_error")
    if target >= 1:
        raise ValueError(f"max_error is a share of the norm of x, so below 1, got {max_error}")
    if target < 8 * operand.eps:
        advice = "" if operand.is_double else ", or use double precision"
        raise ValueError(
            f"max_error must be at least {8 * operand.eps:.1e}, which is what the type of x can "
            f"reach, got {max_error}; raise it{advice}"
        )
    return target


def core_shape(ranks: Ranks, shape: Sequence[int]) -> list[int]:
    """The sizes of the core's modes."""
    return [size if r is None else min(r, size) for r, size in zip(ranks, shape, strict=True)]


def lowered(ranks: Ranks, shape: Sequence[int]) -> list[int | None]:
    """No rank above its mode's size, or above the product of the core's other sizes."""
    sizes = core_shape(ranks, shape)
    entries = math.prod(sizes)
    return [None if r is None else min(n, entries // n) for r, n in zip(ranks, sizes, strict=True)]


def allowance(target: float, eps: float) -> float:
    """The squared error to aim at, so that rounding cannot take the true one past `target`."""
    return float((target * (1 - 3 * eps**0.5) - 6 * eps) ** 2)


def tails(squares: np.ndarray) -> np.ndarray:
    """For each rank from 1 up, the sum of the squares after it."""
    sums = np.cumsum(np.maximum(squares[..., :0:-1], 0), axis=-1)[..., ::-1]
    return np.concatenate([sums, np.zeros_like(squares[..., :1])], axis=-1)


def trimmed_ranks(
    operand: Operand, core: Array, ranks: Ranks, errors: np.ndarray, target: float
) -> tuple[list[int | None], np.ndarray]:
    """Drop last slices of `core` for as long as the errors stay within `target`.

    The slices that cost least for the numbers that they save go first. Slices of different modes
    overlap, so each round overestimates the loss, and the next spends what is left.

    Returns:
        The lower ranks, and their errors.
    """
    backend, shape, batch_dims = operand.backend, operand.shape, len(operand.batch)
    sizes, lost = core_shape(ranks, shape), np.reshape(errors, (-1, 1)) ** 2
    modes = [mode for mode, rank in enumerate(ranks) if rank is not None]
    while modes:
        slices = {mode: slice_energies(backend, core, mode, batch_dims) for mode in modes}
        savings = {mode: math.prod(sizes) // sizes[mode] + shape[mode] for mode in modes}
        drops = _cheapest_drops(slices, savings, allowance(target, operand.eps) - lost)
        if not drops:
            break
        for count, mode in enumerate(sorted(set(drops))):
            sizes[mode] -= drops.count(mode)
            energies = slice_energies(backend, core, mode, batch_dims) if count else slices[mode]
            lost = lost + energies[:, sizes[mode] :].sum(axis=1, keepdims=True)
            core = core[(*[slice(None)] * (batch_dims + mode), slice(sizes[mode]), ...)]
    kept = [None if rank is None else size for rank, size in zip(ranks, sizes, strict=True)]
    return kept, np.sqrt(lost).reshape(operand.batch)


def slice_energies(backend: Backend, core: Array, mode: int, batch_dims: int) -> np.ndarray:
    """The squared norms of the slices along a mode, as a host array (items, size)."""
    xp, axis = backend.xp, batch_dims + mode
    inner = core.ndim - (2 if axis == core.ndim - 1 else 1)
    fibers = xp.moveaxis(core, inner, -1)
    squares = xp.astype(real_dot(xp, fibers, fibers), backend.widest_float(core.device))
    squares = xp.moveaxis(squares, min(axis, core.ndim - 2), batch_dims)
    squares = xp.reshape(squares, (math.prod(core.shape[:batch_dims]), core.shape[axis], -1))
    return backend.to_numpy(xp.sum(squares, axis=-1))


def _cheapest_drops(
    slices: dict[int, np.ndarray], savings: dict[int, int], spare: np.ndarray
) -> list[int]:
    """The modes of the slices to drop in one round: no more than half of any mode."""
    modes, prices, energies = [], [], []
    for mode, energy in slices.items():
        last = energy[:, ::-1][:, : energy.shape[1] // 2]
        last = last[:, (np.cumsum(last, axis=1) <= spare).all(axis=0)]
        modes.append(np.full(last.shape[1], mode))
        prices.append(np.maximum.accumulate(last.max(axis=0)) / savings[mode])
        energies.append(last)
    order = np.argsort(np.concatenate(prices), kind="stable")
    fits = (np.cumsum(np.concatenate(energies, axis=1)[:, order], axis=1) <= spare).all(axis=0)
    drops: list[int] = np.concatenate(modes)[order][fits].tolist()
    return drops


def check_reached(errors: Any, target: float | None, ranks: Sequence[int], eps: float) -> None:
    """Raise if rounding kept a fit from its target, and warn if bounds on the ranks did."""
    if target is None or np.max(errors) <= target:
        return
    miss = f"the error is {np.max(errors):.3g} at ranks {tuple(ranks)}, above max_error={target:g}"
    if np.max(errors) < 100 * eps:
        raise ValueError(f"{miss}, and the type of x can reach no less; raise max_error")
    warn(f"{miss}; raise the bounds in ranks, or max_error")
