"""The search behind both approximation schemes, after Alon and Sudakov (1999).

The best centroid of a set of rows is their column majority. The majority of m of them, drawn at
random, loses at most a share 0.34 / sqrt(m) of its similarity in expectation, for odd m. So good
centroids are found among the majorities of few rows.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from nmode import checks
from nmode.boolean.centroids import Centroids, Objective

# A step takes about a nanosecond.
MAX_STEPS = 10**11
_CHUNK_ENTRIES = 2**19


class Search(NamedTuple):
    """The majorities of all sets of up to `size` of `rows`."""

    rows: np.ndarray
    size: int

    @property
    def sets(self) -> int:
        """The number of sets, or a number past any limit."""
        return sum(math.comb(len(self.rows), n) for n in range(1, min(self.size, 64) + 1))

    def centroids(self, objective: Objective) -> Iterator[Centroids]:
        """Yield the majorities, some at a time."""
        slices = objective.slices
        chunk = _CHUNK_ENTRIES // sum(slices.shape) + 16
        for size in range(1, self.size + 1):
            sets = itertools.combinations(self.rows.tolist(), size)
            while some := list(itertools.islice(sets, chunk)):
                members = np.zeros((len(some), slices.shape[0]), dtype=bool)
                np.put_along_axis(members, np.array(some), True, axis=1)
                yield objective.scored([objective.best_response([slices.beside(members)], 1)])


def checked_eps(eps: Any) -> float:
    """Return the share of the best similarity that may be lost."""
    if not 0 < checks.non_negative(eps, "eps") < 1:
        raise ValueError(f"eps must be between 0 and 1, got {eps}")
    return max(float(eps), 1e-100)


def voters(eps: float) -> int:
    """How many rows of a cluster must vote to lose at most `eps`: an odd number."""
    return 1 if eps >= 3 - 2 * math.sqrt(2) else max(math.ceil((0.34 / eps) ** 2) | 1, 3)


def sample_size(eps: float, k: int) -> int:
    """How many rows to draw so that the voters of k clusters lose at most `eps` in expectation."""
    return math.ceil(k * (1 + 1 / (6 * eps**2)))


def planned(objective: Objective, k: int, eps: float, seed: checks.Seed | None) -> Search:
    """The smaller of two searches: all subsets of one sample, or all small sets of rows."""
    slices, rows = objective.slices, objective.slices.shape[0]
    search = Search(np.arange(rows), min(voters(eps), rows))
    if seed is not None:
        size = min(sample_size(eps, k), rows)
        sample = np.sort(checks.generator(seed).choice(rows, size, replace=False))
        search = min(search, Search(sample, size), key=lambda option: option.sets)
    refuse_above_limit(search.sets * (500 + 10 * sum(slices.shape) + slices.pass_cost // 32), eps)
    return search


def refuse_above_limit(steps: int, eps: float) -> None:
    """Refuse a search that would not end within minutes."""
    if steps > MAX_STEPS:
        raise ValueError(
            f"eps={eps:g} needs a search of 1e+{math.log10(steps):.0f} steps or more, above the "
            f"limit of {MAX_STEPS:.0e}; raise eps, or leave it out"
        )
