"""Operands that are read block by block."""


def is_chunked(x):
    return False


def chunked_operand(x, masks, batch_dims, progress):
    raise NotImplementedError
