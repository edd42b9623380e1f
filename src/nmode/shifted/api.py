"""`parafac2`, the public function."""

from collections.abc import Callable, Sequence
from typing import Any

from nmode import checks
from nmode.constraints.combination import ByMode, Combination, checked_constraints
from nmode.cp.limits import Constraints
from nmode.fitting.life_cycle import Options, fitted
from nmode.models.parafac2 import Parafac2Tensor
from nmode.progress import Progress
from nmode.shifted.fit import Parafac2Fit
from nmode.shifted.slices import Slices, read_slices, stacked


def parafac2(
    slices: Any,
    rank: int,
    *,
    nonnegative: bool | Sequence[int | str] = False,
    constraints: Any = None,
    init: Any = "auto",
    starts: int | None = None,
    seed: checks.Seed = 0,
    tol: float | None = None,
    max_iter: int = 2000,
    mask: Any = None,
    ridge: float | None = None,
    callback: Callable[[Parafac2Tensor], Any] | None = None,
    progress: bool | None = None,
) -> Parafac2Tensor:
    """Fit matrices that share their columns, and whose rows may shift or differ in number.

    Minimizes Σ_i ‖X_i − B_i diag(a_i) Cᵀ‖² over the observed entries, where B_iᵀB_i is the same
    for all slices. That keeps the components unique, as CP's are. See Kiers, ten Berge and Bro,
    "PARAFAC2 - Part I" (1999), and for constraints on the B_i Roald et al., arXiv 2110.01278.

    Args:
        slices: A list or a dict of (J_i, K) matrices, data frames or sparse matrices, or an
            (I, J, K) tensor. NaN marks a hole, and rows of NaN at a slice's end are padding.
        rank: The number of components, at most K and the least J_i.
        nonnegative: True, or the modes whose factors must not be negative: 0 for the amounts A,
            1 for the profiles B_i, and 2 for C.
        constraints: For each mode, one or several of `nmode.constraints`. Those of mode 1 hold
            exactly in every slice, and B_iᵀB_i is then the same to about five digits.
        init: "auto" (the winner of a race of several starts), "svd", "random", or a model,
            whose order and signs of components the result keeps.
        starts: How many starts to fit to the end; the best is returned. With 1 there is no race.
        seed: Fixes the random draws, which are the same on every backend.
        tol: The relative improvement of the error at which to stop, as in `cp_als`.
        max_iter: The most sweeps.
        mask: True where observed: one mask for each slice, or one that broadcasts against all.
        ridge: The weight of a penalty on the squared norms of A, C and one B_i. By default it
            follows the noise if there are holes, and is otherwise zero.
        callback: Gets the current model after each sweep, and stops the fit by returning True.
        progress: Show a bar; by default after two seconds, in a terminal or notebook.

    Returns:
        A model with unit columns in A, C and every B_i, and descending weights. Amounts are
        positive, unless mixed signs fit clearly better.

    Warns:
        ConvergenceWarning: If `max_iter` ended the fit.
        DegeneracyWarning: If components diverge and cancel.

    Example:
        >>> import numpy as np, nmode
        >>> rng = np.random.default_rng(0)
        >>> c = rng.random((5, 2))
        >>> profiles = [np.linalg.qr(rng.random((rows, 2)))[0] for rows in (6, 9, 7, 8)]
        >>> model = nmode.parafac2([b * rng.random(2) @ c.T for b in profiles], 2)
        >>> model.info.error < 1e-6, model[1].shape
        (True, (9, 5))
    """
    options = Options.checked("parafac2", init, starts, seed, tol, max_iter, callback, progress)
    rank, data = checks.integer(rank, "rank", 1), read_slices(slices, mask)
    by_mode = _checked_constraints(constraints, data, rank)
    # Padding would count as part of a profile, for any constraint but its sign.
    padded = not by_mode or Combination(by_mode[1]).is_plain
    stack = stacked(data, rank, Progress("", None, show=False), padded)
    operand, names = stack.intake.operand, data.labels.mode_names
    limits = Constraints.checked(operand, nonnegative, ridge, (), names, by_mode, ndim=3)
    return fitted(
        options,
        lambda _: stack.intake,
        lambda _, options, bar: Parafac2Fit(stack, options, bar, rank, limits),
    )


def _checked_constraints(given: Any, slices: Slices, rank: int) -> ByMode:
    """Those of mode 1 must suit the shortest slice and the longest."""
    lengths, width = slices.lengths, slices.matrices[0].shape[1]
    if rank > width:
        raise ValueError(f"rank must be at most the slices' number of columns, {width}, got {rank}")
    for length in {int(lengths.min()), int(lengths.max())}:
        by_mode = checked_constraints(given, (len(lengths), length, width), rank, *slices.labels)
    return by_mode
