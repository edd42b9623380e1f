"""The Tucker decomposition, by HOSVD and by HOOI. Start with `textbook`, which has both.

api, run              the public functions, and the fits of one call of `hooi`
textbook              HOSVD, sequential HOSVD and a sweep of HOOI
plan                  the route of a fit, and the numbers that choose it
truncation, sketch    the HOSVD as a call runs it, and the quicker start of large data
sweeps, starts        HOOI as a solver for the driver, and the starts that a user asks for
imputation, holes     the same two for data with missing entries
shrinkage             the penalty that keeps their fills sane
ranks, target         ranks that are given, and ranks that meet `max_error`
gradient, tangents    gradients, and the Hessian that they need
masked_hessian        the same with missing entries
transform             the factor rows of new slices
fit, modes            small operations that the others share
"""

from nmode.tucker import transform  # noqa: F401  (registers TuckerTensor.transform)
from nmode.tucker.api import hooi, hosvd

__all__ = ["hooi", "hosvd"]
