"""`cp_als`: checks its arguments, runs the fit and reports on it."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

from nmode import checks
from nmode.cp.degeneracy import warn_if_degenerate, warn_if_emptied
from nmode.cp.fit import Fit
from nmode.cp.given import given_start
from nmode.cp.gradient import with_gradient
from nmode.cp.plan import Plan, default_stopping, default_tol
from nmode.cp.problem import Constraints
from nmode.cp.result import best_items, best_model, current_model
from nmode.driver import keeping_progress, warn_if_unfinished
from nmode.models.cp import CPTensor
from nmode.models.info import FitInfo
from nmode.operands.intake import take_in, untraced, warn_of_unobserved
from nmode.progress import Progress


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
        ridge: The weight of the penalty, which leaves out fixed factors. Sweeps and starts are then
            judged by the penalized objective, so the error alone may rise. By default it follows
            the noise if there are holes, and is otherwise zero unless components diverge.
            `info.ridge` tells what was chosen.
        fixed_modes: Modes whose factors are taken from `init` and returned unchanged.
        batch_dims: How many leading axes of `x` count independent tensors.
        callback: Gets the current model after each sweep, and stops the fit by returning True.
        progress: Show a bar; by default after two seconds, in a terminal or notebook.

    Returns:
        A model with unit columns and non-negative weights in descending order, in the library,
        device and precision of `x`. With `fixed_modes`, components keep the order of `init`.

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
    rank, rng = checks.integer(rank, "rank", 1), checks.generator(seed)
    max_iter, accelerate = checks.integer(max_iter, "max_iter", 0), bool(accelerate)
    starts = None if starts is None else checks.integer(starts, "starts", 1)
    chooses_start = accelerate and isinstance(init, str) and init == "auto"
    race = chooses_start and starts != 1 and max_iter > 0 and tol != 0
    ridge = 0.0 if ridge is None and not accelerate else ridge
    settles = ridge is None or (race and starts is None)
    starts = starts if starts and max_iter else 1
    checks.callback(callback)

    def model_so_far() -> CPTensor | None:
        runs = fit and fit.so_far()
        return current_model(intake, fit, runs) if fit and runs else None

    fit: Fit | None = None
    bar = Progress("cp_als", max_iter if starts == 1 else None, progress)
    with bar, keeping_progress(model_so_far):
        intake = take_in(x, bar, mask, batch_dims)
        operand, names = intake.operand, intake.labels.mode_names
        checks.dense_size((*operand.batch, starts, max(*operand.shape, rank), rank), "the factors")
        if isinstance(init, str) and init != "random":  # that one is drawn as for dense data
            intake = intake.compacted([rank] * len(operand.shape))
            operand = intake.operand
        constraints = Constraints.checked(operand, nonnegative, ridge, fixed_modes, names)
        init = given_start(init, intake, rank, constraints.fixed_modes) or init
        stopping = default_stopping(operand, tol, max_iter, settles)
        tol = None if tol == default_tol(operand) else tol
        if intake.tracked is not None:
            stopping = stopping.for_gradient(tol, init)
        refine = tol is None and max_iter > 0 and not operand.is_double
        plan = Plan(rank, stopping, rng, init, starts, accelerate, constraints, refine, race)
        with operand.backend.fitting(operand.device):
            fit = Fit(operand, plan, bar)
            current = partial(current_model, intake, fit)
            runs = fit.run(None if callback is None else lambda now: callback(current(now)))
            model, items = best_model(intake, fit, runs), best_items(runs, math.prod(operand.batch))
            warn_of_unobserved(fit.unobserved, fit.problem.free)
            warn_if_unfinished("cp_als", cast(FitInfo, model.info), stopping, runs.record)
            if ridge is None and operand.missing:
                warn_if_emptied(cast(FitInfo, model.info))
            if not constraints.ridge:
                warn_if_degenerate(model, runs.stopped[items])
    if intake.tracked is None:
        return model
    chosen = None if ridge is not None else runs.ridges[:, items].reshape(2, *intake.batch_shape)
    return with_gradient(intake, model, fit.used_double, chosen)
