"""Chooses, from shapes alone, which modes a pass over a dense tensor contracts."""

import math
from functools import lru_cache

# The cost of one entry of a temporary, in units of one entry of the tensor in a pass.
_TEMPORARY_COST = 3.0
# Temporaries may take this share of the tensor's size, or this many entries if that is more.
_TEMPORARY_SHARE = 0.22
_SMALL = 25 * 10**5


def temporary_budget(size: int) -> int:
    """How many entries the temporaries of a pass over `size` entries may take."""
    return max(int(_TEMPORARY_SHARE * size), _SMALL)


@lru_cache(maxsize=1024)
def plan_contraction(
    shape: tuple[int, ...], order: tuple[int, ...], mode: int, columns: int, room: float = math.inf
) -> tuple[range, int]:
    """Return the adjacent axes to contract first, and how many leading slices to take at once.

    A partial contraction serves `mode` and the modes after it, until one of its own is updated.
    The plan has the least cost for each mode served. That is a split in two halves, or two
    passes a sweep, at high orders. At order 3 it rotates, and needs 1.5 (Ma and Solomonik).
    Its temporaries take at most `room` entries.
    """
    size, ndim = math.prod(shape), len(shape)
    budget = min(temporary_budget(size), room)

    def temporaries(axes: range) -> int:
        contracted = math.prod(shape[axes.start : axes.stop])
        return columns * (size // contracted + (contracted if len(axes) > 1 else 0))

    def cost(axes: range) -> float:
        served = min((order[axis] - mode) % ndim for axis in axes)
        work = size + _TEMPORARY_COST * temporaries(axes)
        left, right = math.prod(shape[: axes.start]), math.prod(shape[axes.stop :])
        if left > 1 and right > 1:  # one matmul for each leading slice, each reading the factor
            work += 0.2 * size + columns * size / right
        return work / served

    candidates = [
        range(start, stop)
        for start in range(ndim)
        for stop in range(start + 1, ndim + 1)
        if mode not in order[start:stop]
    ]
    fitting = [axes for axes in candidates if temporaries(axes) <= budget]
    if fitting:
        return min(fitting, key=cost), shape[0]
    axes = min(
        (axes for axes in candidates if axes.start or axes.stop > 1),
        key=temporaries,
        default=candidates[0],
    )
    return axes, max(1, int(shape[0] * budget / (3 * temporaries(axes))))


def plan_single_pass(shape: tuple[int, ...], mode: int) -> tuple[range, int]:
    """Return the leading or trailing axes to contract first, and the entries a component takes.

    A Khatri-Rao product is made entry by entry, so it costs more than a matmul's result.
    """
    ndim, size = len(shape), math.prod(shape)
    best, least, entries = range(0), math.inf, 0
    for n in range(ndim):
        if n != mode:
            axes = range(n + 1) if n < mode else range(n, ndim)
            contracted = math.prod(shape[axes.start : axes.stop])
            if (cost := 2 * contracted + size // contracted) < least:
                best, least, entries = axes, cost, contracted + size // contracted
    return best, entries
