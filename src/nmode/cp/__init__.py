"""The CP decomposition, by alternating least squares. Start with `als`, which has the algorithm.

api, fit, plan, limits      the public function, one call of it, and its checked options
multistart, result          the runs from every start, and the model of the best
als, problem                a sweep, the update of one factor, and its normal equations
accelerated, gauss_newton   a better guess before each sweep
stages, core                sweeps on a small core first, and in double precision last
initialization, race        which starts a fit gets, and the race of many that is the default
knockout                    the rounds of a race, which other models share
starts, overfactoring       the usual starts, and those that have had spare components
given, arrangement          a user's start, and a start turned to suit the constraints
ridge, degeneracy           the ridge that a fit chooses, and the warning about divergence
extrapolation               whether a fit's values in the holes call for a stronger ridge
priors                      what is assumed of a component in a slice whose holes hide it
gradient, faces             the gradient of a fit, and the directions that constraints leave it
row_gradient                the gradient of the constrained rows of new slices
transform                   the factor rows of new slices
composite                   what PARAFAC2 and coupled fits share, which are built on these sweeps
"""

from nmode.cp import transform as transform  # registers CPTensor.transform
from nmode.cp.api import cp_als

__all__ = ["cp_als"]
