"""Which entries a cross-validation hides: ones like the real holes, fibers, or single ones.

A mask here has size 1 along any mode in which it is constant, so that each of its cells is one
independent draw: an entry, a fiber or a slice.
"""

import math
from collections.abc import Iterator
from itertools import chain, islice

import numpy as np

MAX_FOLDS = 10
# A fold hides a tenth of what is observed, but no more cells than are needed to measure an error.
_MOST_CELLS = 10**5
# Holes are copied if there are enough of them to tell a pattern.
_FEW_HOLES = 0.005
# They are copied along a mode if this share of them is observed in some other slice of it.
_VARYING = 0.25
# Copies leave each slice this share of what the emptiest has, or they would be harder to fill.
# It is above two thirds, since two samples cannot tell apart the components that three can.
_SPARED = 0.7


def random_cells(observed: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Up to ten disjoint masks, each a random tenth of the True cells."""
    places = np.flatnonzero(observed)
    size = min(-(-len(places) // MAX_FOLDS), _MOST_CELLS)
    count = min(MAX_FOLDS, len(places) // size)
    for chosen in rng.choice(places, (count, size), replace=False):
        hidden = np.zeros(observed.size, bool)
        hidden[chosen] = True
        yield hidden.reshape(observed.shape)


def has_holes(observed: np.ndarray) -> bool:
    """Whether there are more than a few holes, outside the slices that are wholly missing."""
    return bool(np.mean(~observed[~empty_slices(observed)]) >= _FEW_HOLES)


def has_pattern(observed: np.ndarray) -> bool:
    """Whether holes are many, and spread over slices or fibers less evenly than by chance."""
    if not has_holes(observed):
        return False
    cells = ~empty_slices(observed)
    holes, modes = cells & ~observed, range(observed.ndim)
    share = holes.sum() / cells.sum()
    for axes in [*((n,) for n in modes), *(tuple(m for m in modes if m != n) for n in modes)]:
        sizes, counts = cells.sum(axes), holes.sum(axes)
        sizes, counts = sizes[sizes > 0], counts[sizes > 0]
        dispersion = np.mean((counts - share * sizes) ** 2 / (sizes * share * (1 - share)))
        if dispersion > 1 + 5 * math.sqrt(2 / len(sizes)):  # five standard errors of chi-square
            return True
    return False


def like_holes(observed: np.ndarray, mode: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Masks that give some samples, the slices of `mode`, the holes of others.

    Thus a missing fiber hides a fiber, and a subject who dropped out cuts another short. If all
    samples have much the same holes, as scatter leaves, those are copied along the longest mode.
    """
    holes = ~observed & ~empty_slices(observed)
    for n in range(observed.ndim):
        if not (holes.any(n) & observed.any(n)).any():
            observed, holes = (np.asarray(mask.any(n, keepdims=True)) for mask in (observed, holes))
    for n in sorted(range(observed.ndim), key=lambda n: (n != mode, -observed.shape[n])):
        if np.sum(holes & observed.any(n, keepdims=True)) > _VARYING * holes.sum():
            masks = filter(np.any, _copies(observed, holes, n, rng))
            if first := list(islice(masks, 1)):
                return chain(first, masks)
    return random_cells(observed, rng)


def _copies(
    observed: np.ndarray, holes: np.ndarray, mode: int, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """Ten masks, in which slices along `mode` get the holes of random others.

    The fullest slices take them, so that few end up emptier than any real one.
    """
    seen, gaps = np.moveaxis(observed, mode, 0), np.moveaxis(holes, mode, 0)
    others = tuple(range(1, seen.ndim))
    counts, wanted = seen.sum(others), min(seen.sum() / MAX_FOLDS, _MOST_CELLS)
    fullest = np.flatnonzero(counts >= np.median(counts))
    givers, turns = _shuffled(np.flatnonzero(gaps.any(others)), rng), _shuffled(fullest, rng)
    for _ in range(MAX_FOLDS):
        hidden, total = np.zeros(seen.shape, bool), 0
        for taker, giver in zip(islice(turns, len(fullest)), givers, strict=False):
            if not hidden[taker].any():
                hidden[taker] = gaps[giver] & seen[taker]
                total += int(np.count_nonzero(hidden[taker]))
            if total >= wanted:
                break
        hidden = _rationed(hidden, seen, rng)
        yield sparing_slices(np.moveaxis(hidden, 0, mode), observed, _SPARED)


def _rationed(hidden: np.ndarray, seen: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The copies along axis 0, which take in random order what each other slice can spare."""
    order = rng.permutation(len(seen))
    for n in (n for n in range(1, seen.ndim) if seen.shape[n] > 1):
        others = tuple(m for m in range(1, seen.ndim) if m != n)
        taken = hidden.sum(others, keepdims=True)
        taken[order] = taken[order].cumsum(0)
        counts = seen.sum((0, *others), keepdims=True)
        hidden = hidden & (counts - taken > _SPARED * counts[counts > 0].min())
    return hidden


def _shuffled(items: np.ndarray, rng: np.random.Generator) -> Iterator[int]:
    """Endless draws in which all items come equally often, since a few decide the error."""
    while True:
        yield from rng.permutation(items).tolist()


def empty_slices(observed: np.ndarray) -> np.ndarray:
    """True in every slice of which nothing is observed."""
    modes = range(observed.ndim)
    filled = (observed.any(tuple(m for m in modes if m != n), keepdims=True) for n in modes)
    return ~np.asarray(math.prod(filled), bool)


def sparing_slices(hidden: np.ndarray, observed: np.ndarray, share: float = 0) -> np.ndarray:
    """The mask, but for slices that would keep no more than a share of what the emptiest has."""
    for mode in np.flatnonzero(np.array(observed.shape) > 1).tolist():
        others = tuple(n for n in range(observed.ndim) if n != mode)
        counts = observed.sum(others, keepdims=True)
        left = counts - hidden.sum(others, keepdims=True)
        hidden = hidden & (left > share * counts[counts > 0].min())
    return hidden
