"""What a fit reports about itself."""

from dataclasses import dataclass, field
from typing import Any

from nmode.constraints import Constraint
from nmode.losses import Loss


@dataclass(frozen=True, eq=False)
class FitInfo:
    """How a CP or Tucker model was fitted, and how well.

    Attributes:
        error: The norm of the residual over the norm of the data, on observed entries. With
            `batch_dims`, a NumPy array with one for each tensor.
        converged: Whether the fit stopped because it no longer improved; an array for batches.
        iterations: The number of sweeps; for batches, the largest.
        history: The error after each sweep.
        missing: The number of entries that were not observed.
        starts: The number of starts that were run.
        starts_at_best: How many of them reached the error of this model; an array for batches.
        nonnegative: The modes whose factors were kept non-negative.
        ridge: The weight of the penalty on the factors' squared norms, as given or as the fit
            chose it; a chosen one is an array for batches.
        centering: () unless the holes hid components in some slices, so that a chosen ridge came
            with priors. Then for each mode c: the ridge weighs ‖a‖² − c |Σ a_i|² of a column a.
        fixed_modes: The modes whose factors were not fitted.
        constraints: For each mode, those that were given; () if none were.
        data_norm: If there are penalties, the norm of the data, to which strengths are relative.
        loss: The loss of a `gcp` fit, with the parameter that it estimated; None for least squares.
            If the model's entries are log-odds, `error` is that of their probabilities.
        deviance: The sum of that loss over the observed entries.
        pseudocount: The strength of the prior that keeps a model of counts positive at its holes.
        route: How the fit found its start, in the words of docs/architecture.md.
    """

    error: Any
    converged: Any
    iterations: int
    history: tuple[Any, ...] = field(default=(), repr=False)
    missing: int = 0
    starts: int = 1
    starts_at_best: Any = 1
    nonnegative: tuple[int, ...] = field(default=(), repr=False)
    ridge: Any = field(default=0.0, repr=False)
    fixed_modes: tuple[int, ...] = field(default=(), repr=False)
    constraints: tuple[tuple[Constraint, ...], ...] = field(default=(), repr=False)
    route: str = field(default="", repr=False)
    loss: Loss | None = field(default=None, repr=False)
    deviance: float | None = field(default=None, repr=False)
    pseudocount: float = field(default=0.0, repr=False)
    data_norm: Any = field(default=None, repr=False)
    centering: tuple[Any, ...] = field(default=(), repr=False)
