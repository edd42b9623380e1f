"""Contractions of sparse data on CuPy."""

from nmode_backends.sparse import SparseKernels


class CupySparseKernels(SparseKernels):
    """CuPy's sparse routines."""
