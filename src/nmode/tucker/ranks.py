"""The ranks of a Tucker fit: what was asked for, and what a shape allows."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from nmode import checks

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


def core_shape(ranks: Ranks, shape: Sequence[int]) -> list[int]:
    """The sizes of the core's modes."""
    return [size if r is None else min(r, size) for r, size in zip(ranks, shape, strict=True)]


def lowered(ranks: Ranks, shape: Sequence[int]) -> list[int | None]:
    """No rank above its mode's size, or above the product of the core's other sizes."""
    sizes = core_shape(ranks, shape)
    entries = math.prod(sizes)
    return [None if r is None else min(n, entries // n) for r, n in zip(ranks, sizes, strict=True)]


def tails(squares: np.ndarray) -> np.ndarray:
    """For each rank from 1 up, the sum of the squares after it."""
    sums = np.cumsum(np.maximum(squares[..., :0:-1], 0), axis=-1)[..., ::-1]
    return np.concatenate([sums, np.zeros_like(squares[..., :1])], axis=-1)
