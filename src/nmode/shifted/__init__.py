"""PARAFAC2, for slices that shift or differ in length.

api        `parafac2`, the public function
slices     reads the slices, and stacks them into one matrix
layout     where each slice lies in that stack, so that all are handled in a few batches
direct     the algorithm: a Procrustes step for every slice, then a sweep of CP-ALS
newton     the Gauss-Newton step that speeds it up
profiles   constraints on the varying mode, by alternating optimization with multipliers
reduction  stand-ins for the slices that do not grow with their length
starts     the race
signs      the signs of the amounts
given      a start that the user gives
fit        one call, from its options to its model
transform  the amounts of new slices
"""

from nmode.shifted import transform as _transform  # noqa: F401 (registers itself)
from nmode.shifted.api import parafac2

__all__ = ["parafac2"]
