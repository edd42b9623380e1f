"""Boolean decompositions: clustering, rank-one fits and overlapping components."""

from nmode.boolean.saboteur import saboteur
from nmode.models.boolean import BooleanClustering, BooleanCP, BooleanInfo

__all__ = ["BooleanCP", "BooleanClustering", "BooleanInfo", "saboteur"]
