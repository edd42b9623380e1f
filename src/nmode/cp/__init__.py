"""The CP decomposition, by alternating least squares. Start with `als`, which has the algorithm.

api, fit, result            the public function, the starts of one call, and the model of the best
als, updates, problem       a sweep, the update of one factor, and its normal equations
accelerated, gauss_newton   a better guess before each sweep
stages, core                sweeps on a small core first, and in double precision last
starts, completion, given   starts: the usual ones, that for scarce data, and a user's
degeneracy                  the warning about components that cancel
gradient                    the gradient of a fit
transform                   the factor rows of new slices
"""

from nmode.cp import transform as transform  # registers CPTensor.transform
from nmode.cp.api import cp_als

__all__ = ["cp_als"]
