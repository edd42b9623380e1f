"""Tensors on disk or on Dask, which the kernels for memory contract block by block."""

from nmode.operands.chunked.measurable import ChunkedTensor
from nmode.operands.chunked.operand import chunked_operand
from nmode.operands.chunked.storage import is_chunked

__all__ = ["ChunkedTensor", "chunked_operand", "is_chunked"]
