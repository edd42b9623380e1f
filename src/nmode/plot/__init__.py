"""Pictures of models, drawn with matplotlib (the `plot` extra).

Each function draws on the `ax` or `axes` that it is given, or else on a new pyplot figure, and
returns them. Names and labels are drawn as plain text.
"""

from nmode.plot.boolean import clusters
from nmode.plot.boolean_tucker import groups
from nmode.plot.diagnostics import convergence, rank_choice, residuals
from nmode.plot.models import factors, spectra

__all__ = ["clusters", "convergence", "factors", "groups", "rank_choice", "residuals", "spectra"]
