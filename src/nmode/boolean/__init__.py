"""Boolean decompositions: clustering, rank-one fits and overlapping components."""

from nmode.boolean.clustering import saboteur
from nmode.boolean.matrices import boolean_rank_one, hypercube_segmentation
from nmode.boolean.overlapping import boolean_cp
from nmode.models.boolean import BooleanClustering, BooleanCP, BooleanInfo

__all__ = [
    "BooleanCP",
    "BooleanClustering",
    "BooleanInfo",
    "boolean_cp",
    "boolean_rank_one",
    "hypercube_segmentation",
    "saboteur",
]
