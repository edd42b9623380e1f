"""`gcp`, the public function."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from nmode import checks
from nmode.constraints import Constraint
from nmode.fitting.life_cycle import Options, fitted
from nmode.generalized.fit import GeneralizedFit
from nmode.losses import Loss, checked_loss
from nmode.models.cp import CPTensor
from nmode.operands.intake import take_weighted, untraced


@untraced
def gcp(
    x: Any,
    rank: int,
    loss: str | Loss,
    *,
    init: Any = "auto",
    starts: int | None = None,
    seed: checks.Seed = 0,
    tol: float | None = None,
    max_iter: int = 1000,
    mask: Any = None,
    nonnegative: bool | Sequence[int | str] = False,
    constraints: Mapping[int | str, Constraint | Sequence[Constraint]] | None = None,
    entry_weights: Any = None,
    ridge: float | None = None,
    fixed_modes: Sequence[int | str] = (),
    callback: Callable[[CPTensor], Any] | None = None,
    progress: bool | None = None,
) -> CPTensor:
    """Fit a CP model m to counts, zeros and ones, or other data that least squares does not suit.

    Minimizes Σ deviance(x, m) + ridge · (‖A‖² + ‖B‖² + ‖C‖² + …) over the observed entries. See
    Hong, Kolda and Duersch, "Generalized Canonical Polyadic Tensor Decomposition" (2020).

    Args:
        x: One real tensor in memory: dense, sparse or labelled. NaN marks a hole.
        rank: The number of components.
        loss: What the model's entries are: rates for "poisson", log-odds for "bernoulli", means
            for "gamma" and "negative_binomial", and values for "huber". Or a `Loss`, such as
            `nmode.losses.Huber(threshold=2)`. Rates and means have non-negative factors.
        init: "auto" (from least squares or a race of EM), "random", a model, or a
            `(weights, factors)` pair.
        starts: How many starts to fit to the end; the best is returned. With 1 there is no race.
        seed: Fixes the starts, and the sample of a large sparse tensor's zeros.
        tol: The relative improvement of the objective in a sweep at which to stop; by default 1e-5,
            and 1e-9 if `x` requires a gradient.
        max_iter: The most sweeps. A sweep is ten quasi-Newton steps or, with `constraints`, four
            Newton steps for each mode.
        mask: True where `x` is observed.
        nonnegative: True, or the modes whose factors must not be negative.
        constraints: For some modes, one or several of `nmode.constraints`.
        entry_weights: What each entry's deviance is multiplied by. They broadcast against `x` and
            are scaled to a mean of 1, and a 0 is a hole.
        ridge: The weight of the penalty; 0 gives the plain maximum of the likelihood. By default
            it is up to 3 for log-odds, and otherwise follows the noise if there are holes. Rates
            and means with holes then also get a prior that keeps them positive.
        fixed_modes: Modes whose factors are taken from `init` and returned unchanged.
        callback: Gets the current model after each sweep, and stops the fit by returning True.
        progress: Show a bar; by default after two seconds, in a terminal or notebook.

    Returns:
        A model in the normal form of `cp_als`. `info.deviance` is its deviance, and `info.error`
        the relative error of what it predicts: for log-odds, of their probabilities.

    Raises:
        ValueError: If an entry is outside the loss's domain, or if `x` requires a gradient and
            the fit has `constraints`, or estimates its penalties or a parameter of the loss.

    Example:
        >>> import numpy as np, nmode
        >>> counts = np.array([[4, 0], [2, 2]])
        >>> nmode.gcp(counts, 1, "poisson").to_dense().round(3)
        array([[3., 1.],
               [3., 1.]])
    """
    options = Options.checked("gcp", init, starts, seed, tol, max_iter, callback, progress)
    plan = partial(
        GeneralizedFit,
        rank=checks.integer(rank, "rank", 1),
        loss=checked_loss(loss),
        nonnegative=nonnegative,
        constraints=constraints,
        ridge=ridge,
        fixed=fixed_modes,
    )
    data = partial(take_weighted, x, mask=mask, weights=entry_weights, batch_dims=0)
    return fitted(options, data, plan)
