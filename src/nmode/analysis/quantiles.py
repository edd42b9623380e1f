"""Quantiles of the distributions that control limits and confidence bands need."""

import math
import numbers
from functools import lru_cache
from typing import Any

import numpy as np

_STEPS = 4096


def checked_level(level: Any) -> float:
    """Return a probability strictly between 0 and 1."""
    if not isinstance(level, numbers.Real) or not 0 < float(level) < 1:
        raise ValueError(f"level must be between 0 and 1, such as 0.95, got {level!r}")
    return float(level)


@lru_cache
def chi_square_ratio(p: float, m: float, n: float) -> float:
    """The p-quantile of χ²_m / χ²_n, which is m / n times that of Fisher's F.

    That ratio is tan² of an angle whose density, sin^(m − 1) cos^(n − 1), is smooth.
    """
    widest = min(math.pi / 2, math.atan(math.sqrt(m / n)) + 8 / math.sqrt(m + n))
    edges = np.linspace(0, widest, _STEPS + 1)
    angles = (edges[1:] + edges[:-1]) / 2
    logs = (m - 1) * np.log(np.sin(angles)) + (n - 1) * np.log(np.cos(angles))
    mass = np.cumsum([0, *np.exp(logs - logs.max())])
    return math.tan(np.interp(p * mass[-1], mass, edges)) ** 2


def student(p: float, freedom: float) -> float:
    """The p-quantile of Student's t."""
    return math.copysign(math.sqrt(freedom * chi_square_ratio(abs(2 * p - 1), 1, freedom)), p - 0.5)
