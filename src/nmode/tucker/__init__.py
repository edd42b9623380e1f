"""The Tucker decomposition, by HOSVD and by HOOI. Start with `textbook`, which has both.

textbook                HOSVD, sequential HOSVD, a sweep of HOOI, and its solver
truncation, iteration   `hosvd` and `hooi`, as a call runs them
plan                    ranks, the route of a fit, and every tuned number
sketch, starts          the quick start and core of large data, and the starts that a user asks for
target                  ranks that meet `max_error`
imputation, holes       the solver and the start for data with missing entries
shrinkage               the penalty that keeps their fills sane
gradient, tangents      gradients, and the Hessian that they need
masked_hessian          the same with missing entries
nonnegative             `nonnegative_tucker`, as a call runs it
admm, anchors           its sweeps, and its starts and their race
transform               the factor rows of new slices
point, modes            small operations that the others share
"""

from nmode.tucker import transform  # noqa: F401  (registers TuckerTensor.transform)
from nmode.tucker.iteration import hooi
from nmode.tucker.nonnegative import nonnegative_tucker
from nmode.tucker.truncation import hosvd

__all__ = ["hooi", "hosvd", "nonnegative_tucker"]
