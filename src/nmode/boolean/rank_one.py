"""The binary rank-one matrix that is most similar to a given one, within a guaranteed ratio."""

from typing import Any

import numpy as np

from nmode import checks
from nmode.boolean.intake import checked_matrix, take_in
from nmode.boolean.majorities import checked_eps, planned, voters
from nmode.models.coordinates import rows_of
from nmode.models.sparse import SparseTensor
from nmode_backends import Array, backend_of


def boolean_rank_one(
    matrix: Any, *, eps: float | None = None, seed: checks.Seed | None = 0
) -> tuple[Array, Array]:
    """Return Boolean vectors a and b whose outer product agrees with `matrix` in many cells.

    By default each row is tried as b, with a[i] True where row i is closer to b than to zero.
    The best agrees in at least 2 (sqrt(2) - 1) = 0.828 times as many cells as the optimum.

    Args:
        matrix: Booleans, or zeros and ones; dense or sparse.
        eps: Selects the approximation scheme, which reaches 1 - eps of the optimum and is never
            worse than the default. Its time is exponential in 1 / eps^2; a search that would
            take more than minutes is refused.
        seed: Draws the scheme's sample, and its ratio then holds in expectation. With None all
            samples are tried, and it always holds.

    Example:
        >>> import nmode
        >>> a, b = nmode.boolean_rank_one([[1, 1, 0], [1, 1, 0], [0, 0, 1]])
        >>> a, b
        (array([ True,  True, False]), array([ True,  True, False]))
    """
    x, _ = checked_matrix(matrix, "matrix")
    eps = None if eps is None else checked_eps(eps)
    seed = None if seed is None else checks.generator(seed)
    if eps is None or voters(eps) == 1:
        return _from_best_row(x)[1]
    fits = [_from_majorities(x, eps, seed), _from_best_row(x)]
    return max(fits, key=lambda fit: fit[0])[1]


def _from_best_row(x: Any) -> tuple[float, tuple[Array, Array]]:
    """What the fit gains over the zero matrix, and its vectors."""
    with take_in(_as_one_slice(x), "matrix", 0) as data:
        objective = data.objective
        fit = objective.scored(objective.rank_one_fits(np.array([0])))
        _, a, b = data.model_factors([objective.slices.beside(np.array([[True]])), *fit.factors])
        return fit.total, (a[:, 0], b[:, 0])


def _from_majorities(
    x: Any, eps: float, seed: checks.Seed | None
) -> tuple[float, tuple[Array, Array]]:
    shorter = int(x.shape[1] < x.shape[0])  # the guarantee holds for the transpose too
    with take_in(x, "matrix", shorter, merge_slices=False) as data:
        objective = data.objective
        best = objective.empty()
        for candidates in planned(objective, 1, eps, seed).centroids(objective):
            totals = candidates.gains.clip(min=0).sum(axis=1)
            if totals.max() > best.gains.clip(min=0).sum():
                best = candidates.take(totals.argmax(keepdims=True))
        a, b = data.model_factors([objective.slices.beside(best.gains > 0), *best.factors])
        return float(best.gains.clip(min=0).sum()), (a[:, 0], b[:, 0])


def _as_one_slice(x: Any) -> Any:
    if not isinstance(x, SparseTensor):
        return backend_of(x).xp.expand_dims(x, axis=0)
    rows, columns = rows_of(x.coords)
    return SparseTensor([0 * rows, rows, columns], x.values, (1, *x.shape))
