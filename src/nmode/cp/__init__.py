"""The CP decomposition, by alternating least squares."""

from nmode.cp import transform as transform  # registers CPTensor.transform
from nmode.cp.api import cp_als

__all__ = ["cp_als"]
