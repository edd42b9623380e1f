"""Whether a model is larger in the holes than the observed entries give it reason to be."""

import numpy as np

# Fills whose mean square is this many times the data's are suspect.
INFLATED = 1.3


def in_holes(seen: np.ndarray, whole: np.ndarray, shares: np.ndarray, eps: float) -> np.ndarray:
    """The mean in the holes over that on the observed entries; 0 if that is rounding.

    Args:
        seen: The sum over the observed entries.
        whole: The sum over all.
        shares: The observed share.
    """
    with np.errstate(all="ignore"):
        return np.where(1 - shares > eps**0.5, (whole / seen - 1) * shares / (1 - shares), 0.0)


def is_deflating(before: np.ndarray | float, after: np.ndarray) -> np.ndarray:
    """Whether fills are still inflated after a stronger penalty, which cut them by as much."""
    with np.errstate(all="ignore"):
        return np.asarray(np.minimum(after, before / after) > INFLATED)
