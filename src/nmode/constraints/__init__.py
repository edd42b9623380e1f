"""Restrictions and penalties for the factors of a fit, as in `cp_als(x, 3, constraints={1: ...})`.

Hard constraints are met exactly. `Sparse` and `Smooth` are penalties, whose strengths are relative
to the data. `Constraint` is the base class for your own.

Example:
    >>> import numpy as np, nmode
    >>> x = np.random.default_rng(0).random((6, 5, 4))
    >>> model = nmode.cp_als(x, 1, constraints={1: nmode.constraints.Monotone()})
    >>> bool(np.diff(model.factors[1], axis=0).min() >= 0)
    True
"""

from nmode.constraints.base import Constraint
from nmode.constraints.hard import Known, Monotone, NonNegative, Orthogonal, Simplex, Unimodal
from nmode.constraints.penalties import Smooth, Sparse

__all__ = [
    "Constraint",
    "Known",
    "Monotone",
    "NonNegative",
    "Orthogonal",
    "Simplex",
    "Smooth",
    "Sparse",
    "Unimodal",
]
