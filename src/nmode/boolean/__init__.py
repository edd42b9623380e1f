"""Boolean decompositions. Start with `clustering`, which has SaBoTeur.

clustering, centroids     SaBoTeur, and the rank-one fits that it chooses among
refinement, tables        the local search after it, and its choices from tables of gains
description_length        the code lengths that "mdl" minimizes
matrices                  rank-one fits and hypercube segmentation of a matrix
overlapping               Boolean CP
tucker, tucker_search     Boolean Tucker, and its rounds of adding and dropping groups
tucker_steps, covering    its updates of the core and the factors, and the step that they share
tucker_counts             the counts that those need
tucker_relaxation         the real-valued fit that finds groups which overlap much
data, intake              the checks of data, and the choice of a storage
slices                    what an algorithm may ask of the data and of its holes
dense, sparse             the two storages that answer
"""

from nmode.boolean.clustering import saboteur
from nmode.boolean.matrices import boolean_rank_one, hypercube_segmentation
from nmode.boolean.overlapping import boolean_cp
from nmode.boolean.tucker import boolean_tucker
from nmode.models.boolean import BooleanClustering, BooleanCP, BooleanInfo
from nmode.models.boolean_tucker import BooleanTucker

__all__ = [
    "BooleanCP",
    "BooleanClustering",
    "BooleanInfo",
    "BooleanTucker",
    "boolean_cp",
    "boolean_rank_one",
    "boolean_tucker",
    "hypercube_segmentation",
    "saboteur",
]
