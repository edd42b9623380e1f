"""Contractions of sparse data on NumPy."""

from nmode_backends.sparse import SparseKernels


class NumpySparseKernels(SparseKernels):
    """NumPy's sparse routines."""
