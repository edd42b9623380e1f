"""Generalized CP: a CP model under a loss other than least squares. Start with `quasi_newton`.

api, fit           the public function, and one call of it
terms, listed      sums of a loss over dense data, and over a list of entries
intake             the term that suits the data
zeros, scan        the sample of a sparse tensor's zeros, and the search for a model's large cells
objective          the deviance plus the penalties, which a fit minimizes
defaults           the penalties that it gets unless the user sets a ridge
starts             starts from least squares, and from EM for the Poisson loss
descent            what the solvers share
quasi_newton       L-BFGS on all factors at once
scoring            Newton steps on one factor at a time, for constraints
resampling         either of them on ever new samples of zeros
gradient           the derivative of a fit with respect to its data
transform          the factor rows of new slices
"""

from nmode.generalized import transform  # noqa: F401  (extends CPTensor.transform)
from nmode.generalized.api import gcp

__all__ = ["gcp"]
