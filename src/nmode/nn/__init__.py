"""Factorized PyTorch layers, and the compression of networks into them."""

from nmode.io.checkpoints import allow_in_checkpoints
from nmode.nn.compression import compress, load_compressed
from nmode.nn.conv import CPConv, TuckerConv
from nmode.nn.linear import LowRankLinear
from nmode.nn.report import CompressionReport, LayerReport

__all__ = [
    "CPConv",
    "CompressionReport",
    "LayerReport",
    "LowRankLinear",
    "TuckerConv",
    "compress",
    "load_compressed",
]

allow_in_checkpoints()
