"""The route of a Tucker fit, and the numbers that choose it. Only shapes and ranks do that.

So a tensor takes the same route, with the same random draws, in memory, on disk and on Dask.
"""

import math
from collections.abc import Iterator
from typing import Literal

from nmode.operands.base import Operand
from nmode.tucker.ranks import Ranks, core_shape

# Where a fit starts: the user's model, random factors, a sketch, the HOSVD, or stages of rank.
Route = Literal["model", "random", "sketch", "hosvd", "staged"]

# The share by which an iterative step may add to the squared error: in a model that a user gets,
# and in one that is only a step on the way.
ACCURACY, ROUGH = 2e-4, 2e-3
# Below this many entries, the Gram matrices cost less than a sketch and the sweep after it.
_LARGE = 2**21
# A sketch with k entries for each unknown of a factor adds 1/k to the squared error.
_OVERSAMPLING = 48


def routes(
    operand: Operand, ranks: Ranks, asked: Route | None = None, direct: bool = False
) -> Iterator[Route]:
    """The routes to try in turn. The last cannot fail.

    The start that was `asked` for may miss `max_error`, and a sketch may fail its tests.

    Args:
        direct: Whether the fit needs whole spectra, for a gradient or to choose its ranks.
    """
    if asked:
        yield asked
    # Stored data shows its holes only in the first pass, which may as well be the sketch.
    if not direct and sketch_shape(operand, ranks) and (operand.streamed or not operand.missing):
        yield "sketch"
    yield "staged" if operand.missing else "hosvd"


def sketch_shape(operand: Operand, ranks: Ranks) -> tuple[int, int] | None:
    """The mode to contract with random vectors, and their number; None if that would not pay."""
    shape, entries = operand.shape, math.prod(operand.shape)
    # A sketch is dense, and so costs more than the Gram matrices of a very sparse tensor.
    if entries < _LARGE or operand.pass_cost < entries or ranks.count(None) > len(shape) - 2:
        return None
    order = truncation_order(ranks, shape)
    long = max(order, key=shape.__getitem__)
    rank = ranks[long] or 0
    unknowns = max(shape[mode] * (ranks[mode] or 0) for mode in order if mode != long)
    width = max(8, rank // 2, _OVERSAMPLING * unknowns * shape[long] // entries)
    return (long, width) if width <= min(shape[long] // 6, 4 * (rank + 8)) else None


def truncation_order(ranks: Ranks, shape: tuple[int, ...]) -> list[int]:
    """The modes to truncate: first those that shrink the tensor most for their work."""
    entries = math.prod(core_shape(ranks, shape))

    def priority(mode: int) -> tuple[bool, float]:
        rank, size = ranks[mode] or 0, shape[mode]
        # Multiplications for each entry: a Gram matrix or Lanczos steps, and the projection.
        work = min(max(size, 64), 12 * (rank + 8)) + 2 * rank + 16
        # A projection that keeps more than a fifth has to wait, so the next mode gains little.
        shrink = (1.001 - rank / size) / (1 if 5 * rank <= size else 4)
        # A mode whose rank is the product of the others loses nothing if it comes last.
        return rank * rank >= entries, work / shrink

    return sorted((n for n in reversed(range(len(shape))) if ranks[n] is not None), key=priority)


def largest_projection(operand: Operand) -> int:
    """The entries up to which the sequential HOSVD shrinks the tensor, whatever its storage."""
    return min(operand.memory_budget, max(math.prod(operand.shape) // 5, _LARGE))


def is_small(operand: Operand) -> bool:
    """Whether a fit is so quick that no time is worth any accuracy."""
    return math.prod(operand.shape) < _LARGE // 4
