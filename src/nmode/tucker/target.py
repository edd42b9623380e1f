"""Two ways to find ranks that meet `max_error`: from singular values, or by trying."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nmode.operands.base import Operand
from nmode.tucker.fit import Measured
from nmode.tucker.ranks import Ranks, allowance, core_shape, lowered, tails
from nmode.tucker.singular import has_spectrum, spectrum
from nmode_backends import Array

# In a mode too long for a Gram matrix, the search for ranks gives up beyond this one.
MAX_SEARCHED_RANK = 512


class Budget:
    """Truncates each mode as far as its share of the allowed squared error goes.

    What a mode leaves unused passes to those after it. One share is held back for trimming the
    core, which compares all modes; the last mode would spend it on whatever it has, signal too.

    Args:
        thrifty: Whether a mode may take more than its share, in place of keeping a floor of noise
            that the sequential HOSVD would have to store, and later modes would not see again.
    """

    def __init__(self, bounds: Ranks, target: float, eps: float, thrifty: bool) -> None:
        self.bounds, self.eps, self.thrifty = bounds, eps, thrifty
        self.left: Any = allowance(target, eps)
        self.shares = 1 + sum(bound is not None for bound in bounds)

    def __call__(self, operand: Operand, mode: int) -> Array:
        share = np.maximum(self.left, 0) / self.shares

        def is_blurred(squares: np.ndarray) -> bool:
            return bool(np.any(share < 100 * self.eps * squares.shape[-1] ** 0.5))

        squares, vectors = spectrum(operand, mode, is_blurred)
        lost = tails(squares)
        rank = min(_rank_within(lost, share), self.bounds[mode] or 0)
        if self.thrifty:
            rank = min(rank, 3 * _rank_within(lost, self.left) + 8)
        self.left, self.shares = self.left - lost[..., rank - 1], self.shares - 1
        return vectors(rank)


def _rank_within(lost: np.ndarray, allowed: Any) -> int:
    return 1 + int(np.max(np.sum(lost > np.asarray(allowed)[..., None], axis=-1)))


def has_spectra(operand: Operand) -> bool:
    """Whether there is room for a `Budget`: for its Gram matrices and its generous ranks."""
    entries, in_memory = math.prod(operand.shape), operand.unfolding(0) is not None
    side = max(min(size, entries // size) if in_memory else size for size in operand.shape)
    fits = in_memory or (entries <= operand.room and not operand.streamed)
    return fits and 4 * side**2 <= operand.room  # an eigendecomposition holds four such matrices


def searched(
    operand: Operand,
    bounds: Ranks,
    target: float,
    fit_at: Callable[[Ranks], Measured],
    rank: int,
    growth: float,
) -> Measured:
    """Grow a common `rank` towards `bounds`, and return the first fit that meets `target`."""
    ranks = _capped(bounds, rank, operand.shape)
    while True:
        fit, errors = fit_at(ranks)
        if np.max(errors) ** 2 <= allowance(target, operand.eps) or ranks == list(bounds):
            return fit, errors
        rank = math.ceil(rank * growth)
        tried, ranks = ranks, _capped(bounds, rank, operand.shape)
        if _is_too_large(operand, ranks):
            raise ValueError(
                f"max_error={target:g} is out of reach: the error is {np.max(errors):.3g} at ranks "
                f"{tuple(tried)}, and the search stops at rank {MAX_SEARCHED_RANK} in long modes "
                f"or a core of {8 * operand.room:.0e} entries; raise max_error, or give only ranks"
            )


def _capped(bounds: Ranks, rank: int, shape: tuple[int, ...]) -> list[int | None]:
    return lowered([bound and min(bound, rank) for bound in bounds], shape)


def _is_too_large(operand: Operand, ranks: Ranks) -> bool:
    long = [rank or 0 for mode, rank in enumerate(ranks) if not has_spectrum(operand, mode)]
    entries = math.prod(core_shape(ranks, operand.shape))
    return max(long, default=0) > MAX_SEARCHED_RANK or entries > 8 * operand.room
