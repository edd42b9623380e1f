"""The factor rows of new slices, for `TuckerTensor.transform`."""

from typing import Any

from nmode.algebra.arrays import adjoint, conj, moved_to
from nmode.algebra.products import multiply_modes
from nmode.models.base import fit_rows
from nmode.models.tucker import TuckerTensor
from nmode.operands.base import Operand
from nmode.operands.intake import take_in
from nmode.progress import Progress
from nmode_backends import Array


@fit_rows.register
def fit_tucker_rows(model: TuckerTensor, x_new: Any, mode: int, mask: Any) -> Array:
    raise NotImplementedError
