"""`cp_als`, the public function."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from nmode import checks
from nmode.constraints import Constraint
from nmode.cp.fit import CPFit
from nmode.fitting.life_cycle import Options, fitted
from nmode.models.cp import CPTensor
from nmode.operands.intake import take_weighted, untraced


@untraced
def cp_als(
    x: Any,
    rank: int,
    *,
    init: Any = "auto",
    starts: int | None = None,
    seed: checks.Seed = 0,
    tol: float | None = None,
    max_iter: int = 1000,
    accelerate: bool = True,
    mask: Any = None,
    nonnegative: bool | Sequence[int | str] = False,
    constraints: Mapping[int | str, Constraint | Sequence[Constraint]] | None = None,
    entry_weights: Any = None,
    ridge: float | None = None,
    fixed_modes: Sequence[int | str] = (),
    batch_dims: int = 0,
    callback: Callable[[CPTensor], Any] | None = None,
    progress: bool | None = None,
) -> CPTensor:
    """Fit a sum of `rank` rank-one tensors to `x` by alternating least squares.

    Minimizes ‖x − Σ_r a_r ∘ b_r ∘ c_r ∘ …‖² + ridge · (‖A‖² + ‖B‖² + ‖C‖² + …) over the observed
    entries. A sweep solves for each factor in turn: A ← X_(0) (C ⊙ B) (CᵀC ∗ BᵀB)⁺. See Kolda and
    Bader, "Tensor Decompositions and Applications" (2009), section 3.4.

    Args:
        x: A dense, sparse, labelled or on-disk tensor of order 2 or more. NaN marks a hole.
        rank: The number of components.
        init: "auto" (the winner of a race of several starts), "svd" (leading singular vectors),
            "random", a model, or a `(weights, factors)` pair.
        starts: How many starts to fit to the end; the best is returned. All but the first are
            random. With 1 there is no race.
        seed: Fixes the random draws, which are the same on every backend.
        tol: The relative improvement of the error at which to stop: by default 1e-8, or 1e-5 in
            single precision. With 0, exactly `max_iter` sweeps are run, and no race. By default a
            slow fit also ends once its error has settled, one that single precision may have
            stalled is finished in double, and one with a gradient goes on until its factors rest.
        max_iter: The most sweeps.
        accelerate: Use momentum, Gauss-Newton steps and a compressed core where they help.
            False gives the textbook iterates, with no race and by default no ridge.
        mask: True where `x` is observed.
        nonnegative: True, or the modes whose factors must not be negative.
        constraints: For some modes, one or several of `nmode.constraints`.
        entry_weights: What each squared residual is multiplied by, such as one over its variance.
            They broadcast against `x` and are scaled to a mean of 1, and a 0 is a hole.
        ridge: The weight of the penalty, which leaves out fixed factors. Sweeps and starts are then
            judged by the penalized objective, so the error alone may rise. By default it follows
            the noise if there are holes, and is otherwise zero unless components diverge.
            `info.ridge` tells what was chosen. Where holes hide a component in a slice, the default
            also holds it at zero if the factor is like spectra, and else draws it to the mean row.
        fixed_modes: Modes whose factors are taken from `init` and returned unchanged.
        batch_dims: How many leading axes of `x` count independent tensors.
        callback: Gets the current model after each sweep, and stops the fit by returning True.
        progress: Show a bar; by default after two seconds, in a terminal or notebook.

    Returns:
        A model with unit columns and non-negative weights in descending order, in the library,
        device and precision of `x`. Components keep the order and signs of a model as `init`.
        `Simplex(rows=True)` beside fixed or known factors holds the weights, as in `init` or at 1.

    Warns:
        ConvergenceWarning: If `max_iter` ended the fit.
        DegeneracyWarning: If components diverge and cancel.

    Raises:
        KeyboardInterrupt: On Ctrl-C, with the model so far as its attribute `model`.

    Example:
        >>> import numpy as np, nmode
        >>> x = np.einsum("ir,jr,kr->ijk", *np.random.default_rng(0).random((3, 6, 2)))
        >>> model = nmode.cp_als(x, 2)
        >>> model.info.error < 1e-12, model.factors[0].shape
        (True, (6, 2))
    """
    options = Options.checked("cp_als", init, starts, seed, tol, max_iter, callback, progress)
    plan = partial(
        CPFit,
        rank=checks.integer(rank, "rank", 1),
        accelerate=bool(accelerate),
        nonnegative=nonnegative,
        constraints=constraints,
        ridge=ridge,
        fixed=fixed_modes,
    )
    data = partial(take_weighted, x, mask=mask, weights=entry_weights, batch_dims=batch_dims)
    return fitted(options, data, plan)
