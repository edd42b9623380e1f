"""CP of several tensors that share modes.

api        `coupled_cp`, the public function
inputs     names the inputs' modes, and joins them by label
problem    the algorithm: a shared mode's equations are the sum of those of its tensors
starts     the race, and the search for components that it has missed
fit        one call: its stages and its models
transform  the rows of samples that are new, or that an input lacks
"""

from nmode.coupled.api import coupled_cp

__all__ = ["coupled_cp"]
