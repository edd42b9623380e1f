"""The plan of a Tucker fit: its ranks, its route, and every tuned number, each with its reason.

Only shapes and ranks choose the route. So a tensor takes the same one, with the same random draws,
in memory, on disk and on Dask.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from nmode import checks
from nmode.fitting.driver import Stopping
from nmode.operands.base import Operand
from nmode.operands.intake import Intake

# One rank for each mode, or None for a mode that stays whole.
Ranks = Sequence[int | None]
# Where a fit starts: the user's model, random factors, a sketch, the HOSVD, or stages of rank.
Route = Literal["model", "random", "sketch", "hosvd", "staged"]

# The share by which an iterative step may add to the squared error: in a model that a user gets,
# and in one that is only a step on the way.
ACCURACY, ROUGH = 2e-4, 2e-3
# Below this many entries, the Gram matrices cost less than a sketch and the sweep after it.
_LARGE = 2**21
# A sketch with k entries for each unknown of a factor adds 1/k to the squared error.
_OVERSAMPLING = 48
# Eight random vectors underrate a component's energy by this factor once in 10,000 draws.
DISTORTION = 16
# With `max_error`, a mode keeps its factor unless the model is smaller by this share without it.
WORTH_A_FACTOR = 0.02
# Below this energy, a component can move too far for a gradient without showing in the error.
WEAK = 1e-3

# With holes, a stage of the start only has to leave less undone than the next will explain.
STAGE = Stopping(tol=0.02, max_iter=30, floor=0)
# A component of the HOSVD is the data's own if it has this many times the energy of the holes.
MARGIN = 10
# Below this observed share single entries outweigh components, and so many spares take them up.
SCARCE, SPARES = 0.08, 3
# Progress pauses whenever momentum starts anew, so a slow fit is judged by this many sweeps.
PATIENCE = 5
# Real residuals have heavy tails, so missing fibers call for this many times the shrinkage that
# their correlation says. At half of this, a few strong fibers may fill the holes worse than zeros.
HEAVY_TAILS = 5
# Where the residual cannot be measured, in a start or one new slice, a mode's components share
# this much of c_n. Half of it lets the fills of real data grow, and twice as much biases them.
MISFIT = 0.12
# The shrinkage's δ_n over c_n. Above 3/8 the penalty would be convex at order 3; well
# below it, true components that start at zero stay there.
KNEE = 0.3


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


def seeks_gaps(operand: Operand) -> bool:
    """Whether whole spectra cost so much that a sketch for `max_error` may be made in vain."""
    return math.prod(operand.shape) >= 8 * _LARGE


def default_tol(operand: Operand) -> float:
    """Cheap sweeps go on through plateaus, on which fills may still move."""
    if not operand.is_double:
        return 1e-4
    return 1e-5 if is_small(operand) else 5e-5


def checked_ranks(ranks: Any, shape: Sequence[int], target: float | None) -> list[int | None]:
    """A user's `ranks` with one entry for each mode, lowered. With a target they are optional."""
    if ranks is None:
        if target is None:
            raise ValueError("give ranks, such as ranks=10, or a target, such as max_error=0.01")
        return lowered(shape, shape)
    return lowered(checks.ranks(ranks, len(shape), whole=True), shape)


def core_shape(ranks: Ranks, shape: Sequence[int]) -> list[int]:
    """The sizes of the core's modes."""
    return [size if r is None else min(r, size) for r, size in zip(ranks, shape, strict=True)]


def lowered(ranks: Ranks, shape: Sequence[int]) -> list[int | None]:
    """No rank above its mode's size, or above the product of the core's other sizes."""
    sizes = core_shape(ranks, shape)
    entries = math.prod(sizes)
    return [None if r is None else min(n, entries // n) for r, n in zip(ranks, sizes, strict=True)]


def capped(ranks: Ranks, most: int, shape: Sequence[int]) -> list[int | None]:
    """The `lowered` ranks with none above `most`."""
    return lowered([rank and min(rank, most) for rank in ranks], shape)


def compacted(intake: Intake, bounds: Ranks, target: float | None) -> tuple[Intake, Ranks]:
    """The data without the empty slices that these ranks can spare, and the ranks for it."""
    intake = intake.compacted(bounds if target is None else [bound and 1 for bound in bounds])
    return intake, lowered(bounds, intake.operand.shape) if intake.kept else bounds


def optional_modes(intake: Intake, ranks: Any) -> list[int]:
    """The modes that a search for ranks may leave whole."""
    shortened = [mode for mode, *_ in intake.kept]
    return [n for n in range(len(intake.operand.shape)) if ranks is None and n not in shortened]
