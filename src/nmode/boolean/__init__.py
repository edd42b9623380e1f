"""Boolean decompositions. Start with `clustering`, which has SaBoTeur.

clustering, centroids     SaBoTeur, and the rank-one fits that it chooses among
refinement, tables        the local search after it, and its choices from tables of gains
description_length        the number of clusters for k="mdl"
matrices                  rank-one fits and hypercube segmentation of a matrix
overlapping               Boolean CP
intake, slices            the checks of data, and what an algorithm may ask of it
dense, sparse             the two storages that answer
"""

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
