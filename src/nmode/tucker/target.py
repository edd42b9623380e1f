"""Ranks that meet `max_error`: found from singular values or by trying, and then trimmed."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from nmode.algebra.arrays import without
from nmode.algebra.rounding import Budget
from nmode.algebra.subspace import has_spectrum, is_too_coarse, spectrum, tails
from nmode.notices import warn
from nmode.operands.base import Operand
from nmode.tucker.plan import WORTH_A_FACTOR, Ranks, capped, core_shape, lowered
from nmode.tucker.point import Measured, Point, slice_energies
from nmode.tucker.textbook import Leading
from nmode_backends import Array

# In a mode too long for a Gram matrix, the search for ranks gives up beyond this one.
MAX_SEARCHED_RANK = 512


def allowance(target: float, eps: float) -> float:
    """The squared error to aim at, so that rounding cannot take the true one past `target`."""
    return float((target * (1 - 3 * eps**0.5) - 2 * eps) ** 2)


def within_shares(bounds: Ranks, target: float, eps: float, sequential: bool) -> Leading:
    """Truncates each mode as far as its share of the allowed squared error goes.

    One share is held back for trimming the core, which compares all modes; the last mode would
    spend it on whatever it has, signal too. A batch spends what its worst item does.

    Args:
        bounds: Those of the modes, in the order of their truncation.
        sequential: Whether a mode may take more than its share, in place of keeping a floor of
            noise that the sequential HOSVD would store, and later modes would not see again.
    """
    # Singular values do not show the rounding of the model, which adds to the error in squares.
    budget = Budget([*filter(None, bounds), 0], allowance(target, eps) - (4 * eps) ** 2)

    def leading(operand: Operand, mode: int) -> Array:
        squares, vectors = spectrum(operand, mode, partial(is_too_coarse, 0, budget.share, eps))
        lost = tails(squares).reshape(-1, squares.shape[-1]).max(axis=0)
        if sequential:
            least = 1 + int(np.sum(lost > budget.left))
            budget.bounds[0] = min(budget.bounds[0], 3 * least + 8)
        return vectors(budget.rank(-np.diff(lost, prepend=lost[0])))

    return leading


def spectral_bounds(operand: Operand, bounds: Ranks) -> list[int | None] | None:
    """Bounds that keep the generous ranks of `within_shares` in memory, if Gram matrices fit."""
    shape, entries, budget = operand.shape, math.prod(operand.shape), operand.memory_budget
    in_memory = operand.unfolding(0) is not None
    sides = [min(size, entries // size) if in_memory else size for size in shape]
    # An eigendecomposition holds four such matrices. Large sparse data is quicker to search.
    if 4 * max(sides) ** 2 > budget or not (in_memory or operand.streamed or entries <= budget):
        return None
    caps, rank = list(bounds), max(shape)
    while not in_memory and math.prod(core_shape(caps, shape)) > budget and rank > 1:
        rank = 3 * rank // 4
        caps = capped(bounds, rank, shape)
    return caps


class Trimmed(NamedTuple):
    """A fit, the ranks that it may be cut to, and its errors then."""

    fit: Point
    ranks: list[int | None]
    errors: np.ndarray


def smallest(
    operand: Operand,
    bounds: Ranks,
    target: float,
    within: Callable[[Ranks], Measured],
    optional: Sequence[int],
) -> Trimmed:
    """The trimmed fit from `within`, with those `optional` modes whole that are cheaper so.

    A mode that keeps most of its size pays for a factor, and with error that others use better.
    """
    shape = operand.shape

    def trimmed(bounds: Ranks) -> Trimmed:
        fit, errors = within(bounds)
        return Trimmed(fit, *trimmed_ranks(operand, fit.core, fit.ranks, errors, target))

    def numbers(ranks: Ranks) -> int:
        factors = sum(size * (rank or 0) for size, rank in zip(shape, ranks, strict=True))
        return math.prod(core_shape(ranks, shape)) + factors

    best = trimmed(bounds)
    kept = {mode: (best.ranks[mode] or 0) / shape[mode] for mode in optional}
    for mode in sorted(kept, key=kept.__getitem__, reverse=True)[: len(shape) - 1]:
        whole, most = without(best.ranks, mode), (1 - WORTH_A_FACTOR) * numbers(best.ranks)
        may_gain = 0.5 < kept[mode] < 1 or numbers(whole) < most
        if kept[mode] > 0.5 and may_gain and not _is_too_large(operand, whole):
            other = trimmed(wider := lowered(without(bounds, mode), shape))
            if numbers(other.ranks) < most and np.max(other.errors) <= target:
                best, bounds = other, wider
    return best


def searched(
    operand: Operand,
    bounds: Ranks,
    target: float,
    fit_at: Callable[[Ranks], Measured],
    rank: int,
    growth: float,
) -> Measured:
    """Grow a common `rank` towards `bounds`, and return the first fit that meets `target`."""
    ranks = capped(bounds, rank, operand.shape)
    while True:
        fit, errors = fit_at(ranks)
        if np.max(errors) ** 2 <= allowance(target, operand.eps) or ranks == list(bounds):
            return fit, errors
        rank = math.ceil(rank * growth)
        tried, ranks = ranks, capped(bounds, rank, operand.shape)
        if _is_too_large(operand, ranks):
            raise ValueError(
                f"max_error={target:g} is out of reach: the error is {np.max(errors):.3g} at ranks "
                f"{tuple(tried)}, and the search stops at rank {MAX_SEARCHED_RANK} in long modes "
                f"or a core of {8 * operand.memory_budget:.0e} entries; raise max_error, or "
                "give only ranks"
            )


def _is_too_large(operand: Operand, ranks: Ranks) -> bool:
    long = [rank or 0 for mode, rank in enumerate(ranks) if not has_spectrum(operand, mode)]
    entries = math.prod(core_shape(ranks, operand.shape))
    return max(long, default=0) > MAX_SEARCHED_RANK or entries > 8 * operand.memory_budget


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
