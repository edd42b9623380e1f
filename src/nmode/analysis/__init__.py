"""Ranks, uniqueness, and the diagnostics by which a model is chosen and trusted."""

from nmode.analysis.bands import Bands, bootstrap
from nmode.analysis.consistency import core_consistency
from nmode.analysis.halves import SplitHalf, split_half
from nmode.analysis.identifiability import Uniqueness, uniqueness
from nmode.analysis.kruskal import k_rank
from nmode.analysis.matching import FactorMatch, factor_match
from nmode.analysis.multilinear import max_rank_bound, multilinear_rank
from nmode.analysis.scaling import Scaling
from nmode.analysis.selection import RankRow, RankSelection, select_rank
from nmode.analysis.slices import SliceDiagnostics, slice_diagnostics
from nmode.analysis.symmetric import symmetric_cp
from nmode.analysis.tensor_rank import RankEstimate, estimate_rank, typical_ranks
from nmode.analysis.variance import ExplainedVariance, explained_variance

__all__ = [
    "Bands",
    "ExplainedVariance",
    "FactorMatch",
    "RankEstimate",
    "RankRow",
    "RankSelection",
    "Scaling",
    "SliceDiagnostics",
    "SplitHalf",
    "Uniqueness",
    "bootstrap",
    "core_consistency",
    "estimate_rank",
    "explained_variance",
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
