"""Tensor decompositions, written once for NumPy, PyTorch and CuPy.

Start from `cp_als`, `hooi` and `saboteur`. `nmode.nn` has factorized layers for PyTorch,
`nmode.plot` draws models, and `nmode.sklearn` has estimators for scikit-learn.
"""

import importlib
from types import ModuleType

from nmode import constraints, losses
from nmode.algebra import (
    diagonal_tensor,
    fiber,
    fold,
    hadamard,
    is_diagonal,
    is_symmetric,
    khatri_rao,
    kronecker,
    mode_product,
    multi_mode_product,
    outer,
    slices,
    symmetrize,
    unfold,
)
from nmode.analysis import (
    Bands,
    ExplainedVariance,
    FactorMatch,
    RankEstimate,
    RankRow,
    RankSelection,
    Scaling,
    SliceDiagnostics,
    SplitHalf,
    Uniqueness,
    bootstrap,
    core_consistency,
    estimate_rank,
    explained_variance,
    factor_match,
    k_rank,
    max_rank_bound,
    multilinear_rank,
    select_rank,
    slice_diagnostics,
    split_half,
    symmetric_cp,
    typical_ranks,
    uniqueness,
)
from nmode.boolean import (
    BooleanClustering,
    BooleanCP,
    BooleanInfo,
    BooleanTucker,
    boolean_cp,
    boolean_rank_one,
    boolean_tucker,
    hypercube_segmentation,
    saboteur,
)
from nmode.coupled import coupled_cp
from nmode.cp import cp_als
from nmode.generalized import gcp
from nmode.io import factor_table, from_table, load, read_tensor, save, write_tensor
from nmode.losses import Loss
from nmode.measures import inner, mttkrp, norm
from nmode.models.coupled import CoupledModels
from nmode.models.cp import CPTensor
from nmode.models.info import FitInfo
from nmode.models.parafac2 import Parafac2Tensor
from nmode.models.train import TTTensor
from nmode.models.tucker import TuckerTensor
from nmode.notices import ConvergenceWarning, DegeneracyWarning
from nmode.operands.coo.tensor import SparseTensor
from nmode.shifted import parafac2
from nmode.tt import tt_als, tt_cross, tt_svd
from nmode.tucker import hooi, hosvd, nonnegative_tucker
from nmode_backends import Backend, asarray, available_backends, register_backend

__version__ = "0.1.0"

__all__ = [
    "Backend",
    "Bands",
    "BooleanCP",
    "BooleanClustering",
    "BooleanInfo",
    "BooleanTucker",
    "CPTensor",
    "ConvergenceWarning",
    "CoupledModels",
    "DegeneracyWarning",
    "ExplainedVariance",
    "FactorMatch",
    "FitInfo",
    "Loss",
    "Parafac2Tensor",
    "RankEstimate",
    "RankRow",
    "RankSelection",
    "Scaling",
    "SliceDiagnostics",
    "SparseTensor",
    "SplitHalf",
    "TTTensor",
    "TuckerTensor",
    "Uniqueness",
    "asarray",
    "available_backends",
    "boolean_cp",
    "boolean_rank_one",
    "boolean_tucker",
    "bootstrap",
    "constraints",
    "core_consistency",
    "coupled_cp",
    "cp_als",
    "diagonal_tensor",
    "estimate_rank",
    "explained_variance",
    "factor_match",
    "factor_table",
    "fiber",
    "fold",
    "from_table",
    "gcp",
    "hadamard",
    "hooi",
    "hosvd",
    "hypercube_segmentation",
    "inner",
    "is_diagonal",
    "is_symmetric",
    "k_rank",
    "khatri_rao",
    "kronecker",
    "load",
    "losses",
    "max_rank_bound",
    "mode_product",
    "mttkrp",
    "multi_mode_product",
    "multilinear_rank",
    "nonnegative_tucker",
    "norm",
    "outer",
    "parafac2",
    "read_tensor",
    "register_backend",
    "saboteur",
    "save",
    "select_rank",
    "slice_diagnostics",
    "slices",
    "split_half",
    "symmetric_cp",
    "symmetrize",
    "tt_als",
    "tt_cross",
    "tt_svd",
    "typical_ranks",
    "unfold",
    "uniqueness",
    "write_tensor",
]


def __getattr__(name: str) -> ModuleType:
    # These import torch, matplotlib and scikit-learn, so they load on first use.
    if name in ("nn", "plot", "sklearn"):
        return importlib.import_module(f"nmode.{name}")
    raise AttributeError(f"module 'nmode' has no attribute {name!r}")
