"""`hosvd`: by the planned route, at given ranks or within a target."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from nmode import checks
from nmode.algebra.arrays import conj
from nmode.algebra.subspace import column_phases, exact_spectrum, leading_subspace
from nmode.models.info import FitInfo
from nmode.models.tucker import TuckerTensor
from nmode.operands.base import Operand
from nmode.operands.intake import take_in, untraced
from nmode.progress import Progress
from nmode.tucker import plan
from nmode.tucker.gradient import with_hosvd_gradient
from nmode.tucker.plan import ACCURACY, Ranks, Route
from nmode.tucker.point import (
    Measured,
    arrays_of,
    labelled,
    noise_level,
    relative_errors,
    user_model,
)
from nmode.tucker.sketch import from_sketch, ranks_at_gaps
from nmode.tucker.target import (
    Trimmed,
    check_reached,
    searched,
    smallest,
    spectral_bounds,
    within_shares,
)
from nmode.tucker.textbook import (
    Leading,
    classic_hosvd,
    hosvd_start,
    sequential_hosvd,
    to_ranks,
)
from nmode_backends import Array


@untraced
def hosvd(
    x: Any,
    ranks: int | Sequence[int | None] | None = None,
    *,
    max_error: float | None = None,
    sequential: bool = True,
    batch_dims: int = 0,
    progress: bool | None = None,
) -> TuckerTensor:
    """Compute a Tucker model directly, by the truncated higher-order SVD.

    The factor U_n holds the leading left singular vectors of the unfolding X_(n), and the core is
    x ×_0 U_0^H ×_1 U_1^H ... The error is at most √N times that of the best model of these ranks
    (De Lathauwer, De Moor and Vandewalle, 2000). `hooi` improves on it.

    Args:
        x: A dense, sparse or out-of-core tensor without missing entries.
        ranks: One rank for all modes, or one for each, where None leaves a mode whole. Ranks that
            the shape does not allow are lowered. With `max_error` they are upper bounds.
        max_error: The relative error to reach with the smallest model that can be found.
            Without `ranks`, that may leave modes whole.
        sequential: Shrink the tensor after each mode, which is faster and has the same bound
            (Vannieuwenhoven, Vandebril and Meerbergen, 2012). False gives the textbook algorithm.
        batch_dims: How many leading axes count independent tensors.
        progress: Whether to show a progress bar; by default, once the call has run for a while.

    Example:
        >>> import numpy as np, nmode
        >>> x = 1 / (1 + np.indices((30, 30, 30)).sum(axis=0))
        >>> nmode.hosvd(x, (4, 3, None)).ranks
        (4, 3, 30)
        >>> nmode.hosvd(x, max_error=1e-10).info.error <= 1e-10
        True
    """
    with Progress("hosvd", None, progress) as bar:
        intake = take_in(x, bar, batch_dims=batch_dims)
        target = checks.max_error(max_error, intake.operand.eps)
        bounds: Ranks = plan.checked_ranks(ranks, intake.operand.shape, target)
        intake, bounds = plan.compacted(intake, bounds, target)
        operand, kept = intake.operand, bounds
        with operand.backend.fitting(operand.device):
            method = Hosvd(operand, bounds, sequential, intake.tracked is not None, bar)
            if target is None:
                fit, errors = method.at(bounds)
            else:
                fit, kept, errors = method.smallest(target, plan.optional_modes(intake, ranks))
            errors = errors.reshape(intake.batch_shape)
            error, converged = (errors, errors >= 0) if errors.ndim else (float(errors), True)
            model = user_model(intake, fit, FitInfo(error, converged, 0, route=method.route))
    if intake.tracked is not None:
        order = [mode for mode in method.order if mode in fit.modes]
        model = with_hosvd_gradient(intake, model, order if sequential else None)
    if kept != fit.ranks:  # after the gradient is attached, which knows only whole HOSVDs
        model = labelled(intake, arrays_of(model).cut(operand.xp, kept), model.info)
    check_reached(errors, target, model.ranks, operand.eps)
    return model


class Hosvd:
    """One variant of the HOSVD of an operand, at ranks up to `bounds`.

    Args:
        exact: Whether the fit is for a gradient, and so may take no shortcut.

    Attributes:
        route: That of the last fit.
    """

    def __init__(
        self,
        operand: Operand,
        bounds: Ranks,
        sequential: bool = True,
        exact: bool = False,
        progress: Progress | None = None,
    ) -> None:
        self.operand, self.bounds, self.progress = operand, bounds, progress
        self.sequential, self.exact = sequential, exact
        order = plan.truncation_order(bounds, operand.shape)
        self.order = order if sequential else sorted(order)
        self.route: Route = "hosvd"

    def at(self, ranks: Ranks) -> Measured:
        """The fit at these ranks."""
        operand = self.operand
        if self.exact:
            return self._truncated_by(partial(_exact_leading, ranks), ranks)
        if not self.sequential:
            return self._truncated_by(to_ranks(ranks), ranks)
        start = None
        if next(plan.routes(operand, ranks)) == "sketch":
            # Only at a gap does a swept sketch give the HOSVD's own model, and not just a good one.
            start = from_sketch(operand, ranks, ACCURACY, spare=False)
        _refuse_holes(operand)
        start = start or hosvd_start(operand, ranks, ACCURACY, self._shown)
        operand.forget()
        self.route, errors = start.route, start.errors
        if errors is None or np.any(errors**2 > noise_level(operand, rough=True)):
            errors = relative_errors(operand, start.fit)
        return start.fit, errors

    def smallest(self, max_error: float, optional: Sequence[int]) -> Trimmed:
        """The smallest fit found within `max_error`. It may leave the `optional` modes whole."""
        within = partial(self._within, max_error)
        return smallest(self.operand, self.bounds, max_error, within, optional)

    def _within(self, max_error: float, bounds: Ranks) -> Measured:
        """A fit that meets `max_error` if the bounds allow it, perhaps with ranks to spare."""
        operand = self.operand
        seeks_gaps = self.sequential and plan.seeks_gaps(operand)
        if seeks_gaps and (ranks := ranks_at_gaps(operand, bounds, max_error)):
            fit, errors = self.at(ranks)
            if np.max(errors) <= max_error:
                return fit, errors
        if caps := spectral_bounds(operand, bounds):
            in_order = [caps[mode] for mode in self.order]
            shares = within_shares(in_order, max_error, operand.eps, self.sequential)
            fit, errors = self._truncated_by(shares, caps)
            if np.max(errors) <= max_error:
                return self.at(fit.ranks) if self.exact and not operand.is_double else (fit, errors)
            if caps == list(bounds):  # a bound on a later mode needed more than its share
                return self.at(bounds)
        return searched(operand, bounds, max_error, self.at, rank=16, growth=2)

    def _truncated_by(self, leading: Leading, ranks: Ranks) -> Measured:
        operand, leading, self.route = self.operand, self._shown(leading), "hosvd"
        _refuse_holes(operand)
        order = [mode for mode in self.order if ranks[mode]]
        if self.sequential:
            budget = math.inf if self.exact else plan.largest_projection(operand)
            fit = sequential_hosvd(operand, order, leading, budget)
        else:
            fit = classic_hosvd(operand, order, leading)
        operand.forget()
        return fit, relative_errors(operand, fit)

    def _shown(self, leading: Leading) -> Leading:
        """`leading`, with each mode as a step of the progress bar."""

        def step(x: Operand, mode: int) -> Array:
            basis = leading(x, mode)
            if self.progress is not None:
                self.progress.update(1, f"mode {mode}")
            return basis

        return step


def _refuse_holes(operand: Operand) -> None:
    if operand.missing:
        raise ValueError(
            f"x has {operand.missing} missing (NaN or masked) entries, and hosvd needs them all; "
            "use hooi, which fits the observed ones"
        )


def _exact_leading(ranks: Ranks, x: Operand, mode: int) -> Array:
    rank = ranks[mode] or 0
    return exact_spectrum(x, mode, rank).vectors(rank)


def leading_vectors(operand: Operand, mode: int, rank: int) -> Array:
    """The leading left singular vectors of an unfolding, as (*batch, I_mode, rank) or narrower."""
    size = operand.shape[mode]
    rank = min(rank, size, math.prod(operand.shape) // size)
    vectors = leading_subspace(operand, mode, rank, ACCURACY / 10)
    return vectors * conj(operand.xp, column_phases(operand.xp, vectors))
