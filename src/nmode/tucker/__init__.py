"""The Tucker decomposition, by HOSVD and by HOOI."""

from nmode.tucker import transform  # noqa: F401  (registers TuckerTensor.transform)
from nmode.tucker.orthogonal_iteration import hooi
from nmode.tucker.truncation import hosvd

__all__ = ["hooi", "hosvd"]
