"""Ranks, uniqueness, and the diagnostics by which a model is chosen and trusted."""

from nmode.analysis.diagnostics import SliceDiagnostics, core_consistency, slice_diagnostics
from nmode.analysis.halves import SplitHalf, split_half
from nmode.analysis.identifiability import Uniqueness, uniqueness
from nmode.analysis.kruskal import k_rank
from nmode.analysis.matching import FactorMatch, factor_match
from nmode.analysis.multilinear import max_rank_bound, multilinear_rank
from nmode.analysis.selection import RankRow, RankSelection, select_rank
from nmode.analysis.symmetric import symmetric_cp
from nmode.analysis.tensor_rank import RankEstimate, estimate_rank, typical_ranks

__all__ = [
    "FactorMatch",
    "RankEstimate",
    "RankRow",
    "RankSelection",
    "SliceDiagnostics",
    "SplitHalf",
    "Uniqueness",
    "core_consistency",
    "estimate_rank",
    "factor_match",
    "k_rank",
    "max_rank_bound",
    "multilinear_rank",
    "select_rank",
    "slice_diagnostics",
    "split_half",
    "symmetric_cp",
    "typical_ranks",
    "uniqueness",
]
