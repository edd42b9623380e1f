"""Numerical estimates of the rank and border rank of a tensor, and of a shape's typical ranks."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nmode import checks
from nmode.analysis.arguments import checked_shape, complete_array
from nmode.analysis.exact_fits import ExactFits, gaussian
from nmode.analysis.multilinear import concise_core, max_rank_bound
from nmode.progress import Progress
from nmode_backends import Device, asarray, backend_of

# Limits on the entries of a tensor's core, and on those times the sum of the ranks that failed.
_MAX_CORE, _MAX_SEARCH = 10**6, 10**6
# Limits on the entries of a random tensor and on the number of them.
_MAX_ENTRIES, _MAX_SAMPLES = 256, 10**6
_BATCH_ENTRIES = 2**14


@dataclass(frozen=True)
class RankEstimate:
    """Numerical estimates, not proofs: finding a tensor's rank is NP-hard.

    Attributes:
        rank: The fewest components with which an exact model was found.
        border_rank: The fewest with which the error tended to zero, if need be with components
            that diverge. Where it is below `rank`, the tensor is degenerate.
        lower_bound: The largest n-rank, which neither can be below.
    """

    rank: int
    border_rank: int
    lower_bound: int


def estimate_rank(x: Any, *, seed: checks.Seed = 0, progress: bool | None = None) -> RankEstimate:
    """Estimate the CP rank and the border rank of an exactly known tensor.

    The tensor is reduced to its Tucker core, which is fitted from many starts at one rank after
    another. A model that all starts miss makes the estimate too high. For measured data, whose
    noise has a huge rank, use `select_rank`.

    Args:
        x: A tensor without missing entries. A real array gets its rank over the real numbers, and
            a complex one its rank over the complex numbers, which may be lower.
        seed: Fixes the starts.
        progress: Show a bar; by default after two seconds, in a terminal or notebook.

    Example:
        >>> import nmode
        >>> nmode.estimate_rank([[[0, 1], [1, 0]], [[1, 0], [0, 0]]])
        RankEstimate(rank=3, border_rank=2, lower_bound=2)
    """
    rng, (backend, x, rounding) = checks.generator(seed), complete_array(x, "x")
    with Progress("estimate_rank", None, progress) as bar, backend.fitting(x.device):
        core = concise_core(backend, x, rounding)
        shape, lowest = [size for size in core.shape if size != 1], max(core.shape)
        if not lowest or lowest == max_rank_bound(core.shape):
            return RankEstimate(lowest, lowest, lowest)
        _check_search(shape, lowest, math.prod(shape) <= _MAX_CORE)
        fits = ExactFits(backend, backend.xp.reshape(core, (1, *shape)), rounding, rng)
        border = max_rank_bound(shape)
        for rank, exact, approached in climb(fits, lowest, bar):
            border = min(border, rank) if len(approached) else border
            searched = math.prod(shape) * sum(range(lowest, rank + 1))
            _check_search(shape, rank + 1, len(exact) > 0 or searched <= _MAX_SEARCH)
    return RankEstimate(rank, border, lowest)


def _check_search(shape: Sequence[int], lowest: int, affordable: bool) -> None:
    if not affordable:
        raise ValueError(
            f"x has n-ranks {tuple(shape)} and a rank of at least about {lowest}, which is past "
            "the limit of a search for exact models; if x holds noise, use select_rank"
        )


def climb(
    fits: ExactFits, lowest: int, bar: Progress
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Yield each rank, the tensors that first have an exact model there, and those that tend to."""
    count, *shape = fits.tensors.shape
    pending, highest = np.arange(count), max_rank_bound(shape)
    for rank in range(lowest, highest):
        exact, approached = fits.search(pending, rank, bar)
        yield rank, pending[exact], pending[approached]
        pending = pending[~exact]
        if not len(pending):
            return
    yield highest, pending, pending


def typical_ranks(
    shape: Sequence[int],
    *,
    samples: int,
    seed: checks.Seed = 0,
    dtype: Any = "float64",
    backend: str | None = None,
    device: Device = None,
    progress: bool | None = None,
) -> dict[int, float]:
    """Estimate how often each CP rank occurs among tensors with Gaussian entries.

    All samples are searched at once, as `estimate_rank` searches one. A share p has a standard
    error of sqrt(p (1 - p) / samples), and a missed model moves a sample to the next rank.

    Args:
        shape: The sizes of the modes, with at most 256 entries unless the rank follows from them.
        samples: The number of tensors, up to a million.
        seed: Fixes the tensors, which are the same on every backend, and the starts.
        dtype: "float64", or "complex128" for complex tensors, which have one typical rank.
        backend: Where to compute, as in `asarray`; by default in NumPy.
        device: Likewise.
        progress: Show a bar; by default after two seconds, in a terminal or notebook.

    Returns:
        The share of each rank that occurred, by ascending rank.

    Example:
        >>> import nmode
        >>> shares = nmode.typical_ranks((2, 2, 2), samples=400)
        >>> {rank: round(share, 1) for rank, share in shares.items()}
        {2: 0.8, 3: 0.2}
    """
    sizes = [size for size in checked_shape(shape) if size > 1] or [1]
    samples, rng = checks.integer(samples, "samples", 1), checks.generator(seed)
    like = asarray([0.0], backend, device=device, dtype=dtype)
    library, entries = backend_of(like), math.prod(sizes)
    if like.dtype not in (library.xp.float64, library.xp.complex128):
        raise ValueError(f"dtype must be float64 or complex128, got {dtype!r}")
    if max(sizes) >= max_rank_bound(sizes):  # the fibers along the longest mode are independent
        return {max_rank_bound(sizes): 1.0}
    if entries > _MAX_ENTRIES or samples > _MAX_SAMPLES:
        raise ValueError(
            f"shape {tuple(shape)} with samples={samples} is past the limit of {_MAX_ENTRIES} "
            f"entries and {_MAX_SAMPLES} samples"
        )
    # Almost no tensor has a model with fewer free parameters than it has entries.
    lowest = max(*sizes, -(-entries // (sum(sizes) - len(sizes) + 1)))
    counts: Counter[int] = Counter()
    step, eps = _BATCH_ENTRIES // entries, float(np.finfo(np.float64).eps)
    with Progress("typical_ranks", None, progress) as bar, library.fitting(like.device):
        # The starts have their own generator, so the tensors do not depend on how fits went.
        starts = rng.spawn(1)[0]
        for done in range(0, samples, step):
            tensors = gaussian(library, rng, (min(step, samples - done), *sizes), like)
            fits = ExactFits(library, tensors, eps, starts)
            counts.update({rank: len(exact) for rank, exact, _ in climb(fits, lowest, bar)})
    return {rank: count / samples for rank, count in sorted(counts.items()) if count}
