"""Contractions of sparse data on NumPy."""

import numpy as np

from nmode_backends.sparse import Array, SparseKernels


class NumpySparseKernels(SparseKernels):
    """NumPy's sparse routines."""

    def sort(self, keys: Array, bound: int) -> tuple[Array, Array]:
        bits = len(keys).bit_length()
        if bound.bit_length() + bits > 63:
            return super().sort(keys, bound)
        # NumPy sorts values several times faster than it finds their order.
        packed = keys << bits
        packed |= np.arange(len(keys))
        packed.sort()
        return packed >> bits, packed & (2**bits - 1)

    def scatter(self, index: Array, values: Array, background: Array) -> Array:
        background[index] = values
        return background
