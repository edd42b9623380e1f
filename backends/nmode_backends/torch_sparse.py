"""Contractions of sparse data on PyTorch."""

from nmode_backends.sparse import SparseKernels


class TorchSparseKernels(SparseKernels):
    """PyTorch's sparse routines."""
