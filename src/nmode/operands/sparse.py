"""Sparse operands."""

from nmode.models.sparse import as_sparse

__all__ = ["as_sparse", "sparse_operand"]


def sparse_operand(x, mask, batch_dims):
    raise NotImplementedError
