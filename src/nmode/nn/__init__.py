"""Factorized PyTorch layers, and the compression of networks into them."""

from nmode.io.checkpoints import allow_in_checkpoints
from nmode.nn.checkpoints import load_compressed
from nmode.nn.compression import compress
from nmode.nn.conv import CPConv, TuckerConv
from nmode.nn.embedding import LowRankEmbedding
from nmode.nn.linear import LowRankLinear
from nmode.nn.plain import to_plain
from nmode.nn.regression import TensorRegression
from nmode.nn.report import CompressionReport, LayerReport
from nmode.nn.tensor_train import TTEmbedding, TTLinear
from nmode.nn.trainable import Trainable

__all__ = [
    "CPConv",
    "CompressionReport",
    "LayerReport",
    "LowRankEmbedding",
    "LowRankLinear",
    "TTEmbedding",
    "TTLinear",
    "TensorRegression",
    "Trainable",
    "TuckerConv",
    "compress",
    "load_compressed",
    "to_plain",
]

allow_in_checkpoints()
