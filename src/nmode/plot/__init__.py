"""Pictures of models, drawn with matplotlib (the `plot` extra).

Each function draws on the `ax` or `axes` that it is given, or else on a new pyplot figure, and
returns them. Names and labels are drawn as plain text.
"""

from nmode.plot.boolean import clusters
from nmode.plot.boolean_tucker import groups
from nmode.plot.components import factors
from nmode.plot.diagnostics import convergence, rank_choice
from nmode.plot.samples import residuals, scores
from nmode.plot.singular_values import spectra

__all__ = [
    "clusters",
    "convergence",
    "factors",
    "groups",
    "rank_choice",
    "residuals",
    "scores",
    "spectra",
]
