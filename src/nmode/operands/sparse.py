"""Sparse operands."""


def as_sparse(x):
    return None


def sparse_operand(x, mask, batch_dims):
    raise NotImplementedError
