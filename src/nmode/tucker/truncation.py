"""The HOSVD as a call runs it: by the planned route, at given ranks or within a target."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from nmode.algebra.arrays import Bases, conj
from nmode.algebra.subspace import column_phases, exact_spectrum, leading_subspace
from nmode.operands.base import Operand
from nmode.operands.dense import DenseOperand
from nmode.progress import Progress
from nmode.tucker import plan, target
from nmode.tucker.fit import Fit, Measured, noise_level, relative_errors, with_fixed_signs
from nmode.tucker.plan import ACCURACY, ROUGH, Route
from nmode.tucker.ranks import Ranks, lowered
from nmode.tucker.sketch import finished, sketched
from nmode.tucker.sweeps import Start
from nmode.tucker.textbook import Leading, classic_hosvd, sequential_hosvd, to_ranks
from nmode_backends import Array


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
        self.order = plan.truncation_order(bounds, operand.shape)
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
            start = _sketched_start(operand, ranks, ACCURACY, spare=False)
        _refuse_holes(operand)
        start = start or hosvd_start(operand, ranks, ACCURACY, self.progress)
        operand.forget()
        self.route, errors = start.route, start.errors
        if errors is None or np.any(errors**2 > noise_level(operand, rough=True)):
            errors = relative_errors(operand, start.fit)
        return start.fit, errors

    def smallest(self, max_error: float, optional: Sequence[int]) -> target.Trimmed:
        """The smallest fit found within `max_error`. It may leave the `optional` modes whole."""
        _refuse_holes(self.operand)
        within = partial(self._within, max_error)
        return target.smallest(self.operand, self.bounds, max_error, within, optional)

    def _within(self, max_error: float, bounds: Ranks) -> Measured:
        """A fit that meets `max_error` if the bounds allow it, perhaps with ranks to spare."""
        operand = self.operand
        if caps := target.spectral_bounds(operand, bounds):
            shares = target.ErrorShares(caps, max_error, operand.eps, self.sequential)
            fit, errors = self._truncated_by(shares, caps)
            if np.max(errors) <= max_error:
                return self.at(fit.ranks) if self.exact and not operand.is_double else (fit, errors)
            if caps == list(bounds):  # a bound on a later mode needed more than its share
                return self.at(bounds)
        return target.searched(operand, bounds, max_error, self.at, rank=16, growth=2)

    def _truncated_by(self, leading: Leading, ranks: Ranks) -> Measured:
        operand, leading = self.operand, _shown(leading, self.progress)
        _refuse_holes(operand)
        order = [mode for mode in self.order if ranks[mode]]
        if self.sequential:
            budget = math.inf if self.exact else plan.largest_projection(operand)
            fit = sequential_hosvd(operand, order, leading, budget)
        else:
            fit = classic_hosvd(operand, sorted(order), leading)
        operand.forget()
        return fit, relative_errors(operand, fit)


def _refuse_holes(operand: Operand) -> None:
    if operand.missing:
        raise ValueError(
            f"x has {operand.missing} missing (NaN or masked) entries, and hosvd needs them all; "
            "use hooi, which fits the observed ones"
        )


def _exact_leading(ranks: Ranks, x: Operand, mode: int) -> Array:
    rank = ranks[mode] or 0
    return exact_spectrum(x, mode, rank).vectors(rank)


def _shown(leading: Leading, progress: Progress | None) -> Leading:
    """`leading`, with each mode as a step of the progress bar."""

    def step(x: Operand, mode: int) -> Array:
        basis = leading(x, mode)
        if progress is not None:
            progress.update(1, f"mode {mode}")
        return basis

    return step


def hosvd_start(
    operand: Operand, ranks: Ranks, accuracy: float, progress: Progress | None = None
) -> Start:
    """The sequential HOSVD at lowered ranks, with zeros in any holes."""
    order, small = plan.truncation_order(ranks, operand.shape), plan.is_small(operand)
    leading = _shown(to_ranks(ranks, 1e-14 if small else accuracy), progress)
    fit = sequential_hosvd(operand, order, leading, plan.largest_projection(operand))
    narrowed = [mode for mode in order if ranks[mode] != operand.shape[mode]]
    return Start(fit, "hosvd", narrowed[-1] if small and narrowed else None)


def _sketched_start(operand: Operand, ranks: Ranks, accuracy: float, spare: bool) -> Start | None:
    start = sketched(operand, ranks, accuracy, spare)
    return start and finished(operand, start, accuracy)


def truncated(operand: Operand, ranks: Ranks, accuracy: float) -> Fit:
    """The sequential HOSVD at lowered ranks, or a model as good that is much cheaper to find."""
    start = _sketched_start(operand, ranks, accuracy, spare=True)
    return (start or hosvd_start(operand, ranks, accuracy)).fit


def recompressed(operand: Operand, fit: Fit, ranks: Ranks) -> Fit:
    """The HOSVD of a fit's model, from its core alone. At equal ranks it is all-orthogonal."""
    core = DenseOperand.part_of(operand, fit.core)
    return classic_hosvd(core, fit.modes, to_ranks(ranks)).within(fit)


def leading_vectors(operand: Operand, mode: int, rank: int) -> Array:
    """The leading left singular vectors of an unfolding, as (*batch, I_mode, rank) or narrower."""
    size = operand.shape[mode]
    rank = min(rank, size, math.prod(operand.shape) // size)
    vectors = leading_subspace(operand, mode, rank, ACCURACY / 10)
    return vectors * conj(operand.xp, column_phases(operand.xp, vectors))


def compress(operand: Operand, ranks: Ranks, enough: int | None = None) -> tuple[Array, Bases]:
    """A core and orthonormal bases that hold nearly the most of the operand, in few passes.

    The bases have only `enough` columns if a sketch shows a gap after that many.
    """
    start, ranks = None, lowered(ranks, operand.shape)
    if enough:
        few = lowered([rank and min(rank, enough) for rank in ranks], operand.shape)
        start = _sketched_start(operand, few, ROUGH, spare=False)
    fit = start.fit if start else truncated(operand, ranks, ROUGH)
    operand.forget()
    return with_fixed_signs(operand, fit)
