"""The truncated higher-order SVD."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from nmode.models.info import FitInfo
from nmode.models.tucker import TuckerTensor
from nmode.operands.base import Operand
from nmode.operands.intake import take_in, untraced
from nmode.progress import Progress
from nmode.tucker.fit import Fit, compacted, relative_errors, user_model
from nmode.tucker.gradient import with_hosvd_gradient
from nmode.tucker.ranks import Ranks, check_reached, checked_ranks, checked_target, trimmed_ranks
from nmode.tucker.subspaces import (
    Truncation,
    at_ranks,
    classic_hosvd,
    reported,
    sequential_hosvd,
    truncated,
    truncation_order,
)
from nmode.tucker.target import Budget, Measured, has_spectra, searched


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
        target = checked_target(max_error, intake.operand.eps)
        bounds: Ranks = checked_ranks(ranks, intake.operand.shape, target)
        intake, bounds = compacted(intake, bounds, target)
        operand, kept = intake.operand, bounds
        with operand.backend.fitting(operand.device):
            method = Hosvd(operand, bounds, sequential, intake.tracked is not None, bar)
            fit, errors = method.at(bounds) if target is None else method.within(target)
            if target is not None:
                kept, errors = trimmed_ranks(operand, fit.core, fit.ranks, errors, target)
            model = user_model(intake, fit, _info(np.reshape(errors, intake.batch_shape)))
    if intake.tracked is not None:
        model = with_hosvd_gradient(intake, model, method.order if sequential else None)
    if kept != fit.ranks:  # after the gradient is attached, which knows only whole HOSVDs
        core, factors = Fit(model.core, list(model.factors)).cut(operand.xp, kept)
        model = TuckerTensor(core, factors, info=model.info, **intake.labels._asdict())
    check_reached(errors, target, model.ranks, operand.eps)
    return model


class Hosvd:
    """One variant of the HOSVD of an operand, at ranks up to `bounds`.

    Args:
        exact: Whether each basis must be exact, where a good approximation would be faster.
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
        self.order = truncation_order(bounds, operand.shape)
        self.approximate = sequential and not exact
        self.algorithm: Callable[..., Fit] = sequential_hosvd if sequential else classic_hosvd
        if not sequential:
            self.order.sort()
        elif exact:
            self.algorithm = partial(sequential_hosvd, room=math.inf)
        if not operand.streamed:  # streamed data shows its holes only in the first pass
            _refuse_holes(operand)

    def at(self, ranks: Ranks) -> Measured:
        """The fit at these ranks."""
        if self.approximate:
            return self._measured(truncated(self.operand, ranks, progress=self.progress))
        return self._truncated_by(at_ranks(ranks))

    def within(self, target: float) -> Measured:
        """A fit that meets `target` if the bounds allow it, perhaps with ranks to spare."""
        operand, bounds = self.operand, self.bounds
        if not has_spectra(operand):
            return searched(operand, bounds, target, self.at, rank=16, growth=2)
        thrifty = self.algorithm is not classic_hosvd
        fit, errors = self._truncated_by(Budget(bounds, target, operand.eps, thrifty))
        # A bound on a later mode may have needed more than its share.
        return (fit, errors) if np.max(errors) <= target else self.at(bounds)

    def _truncated_by(self, truncate: Truncation) -> Measured:
        truncate = reported(truncate, self.progress)
        return self._measured(self.algorithm(self.operand, self.order, truncate))

    def _measured(self, fit: Fit) -> Measured:
        _refuse_holes(self.operand)
        self.operand.forget()
        return fit, relative_errors(self.operand, fit)


def _refuse_holes(operand: Operand) -> None:
    if operand.missing:
        raise ValueError(
            f"x has {operand.missing} missing (NaN or masked) entries, and hosvd needs them all; "
            "use hooi, which fits the observed ones"
        )


def _info(errors: np.ndarray) -> FitInfo:
    if errors.ndim:
        return FitInfo(errors, np.ones(errors.shape, dtype=bool), 0)
    return FitInfo(float(errors), True, 0)
