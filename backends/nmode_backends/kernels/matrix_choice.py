"""Chooses the form of a binary matrix, and imports Numba only if that needs it."""

import math

from nmode_backends.base import Array, Backend
from nmode_backends.kernels.bits import LOOPS, BinaryMatrix, suits_bits

# The least that a fit takes in the portable form.
_SECONDS_PER_CELL = 4e-9


def matrix_type(backend: Backend, x: Array) -> type[BinaryMatrix]:
    """Bits if compiled loops can count the cells of `x` and are due; else the portable form."""
    expected = _SECONDS_PER_CELL * math.prod(x.shape)
    if suits_bits(backend, x) and LOOPS.are_due(_try_bits, expected=expected):
        from nmode_backends.kernels.numba_bits import PackedMatrix

        return PackedMatrix
    return BinaryMatrix


def _try_bits() -> None:
    from nmode_backends.kernels.numba_bits import call_each_loop

    call_each_loop()
