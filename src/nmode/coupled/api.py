"""`coupled_cp`, the public function."""

from collections.abc import Callable, Sequence
from typing import Any

from nmode import checks
from nmode.coupled.fit import CoupledFit
from nmode.coupled.inputs import checked_shares, read_inputs
from nmode.cp.limits import Constraints
from nmode.fitting.life_cycle import Options, fitted
from nmode.models.coupled import CoupledModels
from nmode.progress import Progress


def coupled_cp(
    tensors: Any,
    rank: int,
    *,
    modes: Any = None,
    importance: Any = None,
    nonnegative: bool | Sequence[int | str] = False,
    init: Any = "auto",
    starts: int | None = None,
    seed: checks.Seed = 0,
    tol: float | None = None,
    max_iter: int = 1000,
    mask: Any = None,
    ridge: float | None = None,
    callback: Callable[[CoupledModels], Any] | None = None,
    progress: bool | None = None,
) -> CoupledModels:
    """Fit CP models to several matrices and tensors, with one factor for each mode they share.

    Minimizes Σ_t importance_t · ‖x_t − [[w_t; its factors]]‖² / ‖x_t‖² over the observed entries,
    so the units of the inputs do not matter. Each has its own weights w_t, in which a component
    may be absent. See Acar et al., "Structure-revealing data fusion" (2014).

    Args:
        tensors: A list or a dict of dense, sparse or labelled tensors of order 2 or more. NaN
            marks a hole. Labelled modes are joined by label.
        rank: The number of components.
        modes: For each tensor the names of its modes, as in `["ijk", "il"]`; those with one name
            are shared. By default the data's own names, and unnamed data shares its first mode.
        importance: A positive number for each tensor; by default all are equal.
        nonnegative: True, or the modes whose factors must not be negative.
        init: "auto" (the winner of a race of several starts), "random", or earlier models,
            whose order and signs of components the result keeps.
        starts: How many starts to fit to the end; the best is returned. With 1 there is no race.
        seed: Fixes the random draws, which are the same on every backend.
        tol: The relative improvement of the error at which to stop, as in `cp_als`.
        max_iter: The most sweeps.
        mask: For each tensor, None or True where it is observed.
        ridge: The ridge of `cp_als`, for each tensor divided by its norm. By default it follows
            each tensor's noise if anything is missing, and is otherwise negligible.
        callback: Gets the current models after each sweep, and stops the fit by returning True.
        progress: Show a bar; by default after two seconds, in a terminal or notebook.

    Returns:
        A tuple with a `CPTensor` for each input. Each covers all the labels of its modes, and so
        predicts the samples that its input lacks. Columns have norm 1, and the component that
        explains most of all inputs together comes first.

    Warns:
        ConvergenceWarning: If `max_iter` ended the fit.
        DegeneracyWarning: If components diverge and cancel.

    Example:
        >>> import numpy as np, nmode
        >>> a, b, c, d = np.random.default_rng(0).standard_normal((4, 8, 2))
        >>> x, y = np.einsum("ir,jr,kr->ijk", a, b, c), 1000 * a @ d.T
        >>> of_x, of_y = nmode.coupled_cp([x, y], 2, modes=["ijk", "il"])
        >>> of_y.info.error < 1e-9, of_x.factors[0] is of_y.factors[0]
        (True, True)
    """
    options = Options.checked("coupled_cp", init, starts, seed, tol, max_iter, callback, progress)
    rank = checks.integer(rank, "rank", 1)
    data = read_inputs(tensors, modes, mask, Progress("", None, show=False))
    shares = checked_shares(importance, tensors)
    operand, ndim = data.inputs[0].intake.operand, len(data.names)
    limits = Constraints.checked(operand, nonnegative, ridge, (), data.names, ndim=ndim)
    return fitted(
        options,
        lambda _: data.inputs[0].intake,
        lambda _, options, bar: CoupledFit(data, options, bar, rank, shares, limits),
    )
