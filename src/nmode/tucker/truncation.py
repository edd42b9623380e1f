"""The HOSVD as a call runs it: the order of the modes, and the shortcuts for large data."""

import math
from functools import partial

import numpy as np

from nmode.algebra.arrays import conj
from nmode.algebra.bases import Bases, column_phases
from nmode.algebra.subspace import exact_spectrum, leading_subspace
from nmode.operands.base import Operand
from nmode.operands.dense import DenseOperand
from nmode.progress import Progress
from nmode.tucker.fit import Fit, Measured, is_small, relative_errors, with_fixed_signs
from nmode.tucker.probe import probed
from nmode.tucker.ranks import Ranks, core_shape, lowered
from nmode.tucker.sketch import sketched
from nmode.tucker.sweeps import Start, swept
from nmode.tucker.target import Budget, has_spectra, searched
from nmode.tucker.textbook import Leading, classic_hosvd, sequential_hosvd
from nmode_backends import Array

# The share by which an approximate step may add to the squared error, and that of a rough one.
ACCURACY = 2e-4
ROUGH = 2e-3
_MOST_SWEEPS = 3


class Hosvd:
    """One variant of the HOSVD of an operand, at ranks up to `bounds`.

    Args:
        exact: Whether the fit is for a gradient, and so may take no shortcut.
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
        self.order = truncation_order(bounds, operand.shape)
        if not operand.streamed:  # streamed data shows its holes only in the first pass
            _refuse_holes(operand)

    def at(self, ranks: Ranks) -> Measured:
        """The fit at these ranks."""
        if self.exact:
            return self._truncated_by(partial(_exact_leading, ranks))
        if self.sequential:
            return self._measured(truncated(self.operand, ranks, ACCURACY, self.progress))
        return self._truncated_by(partial(_leading, ranks, 0.0))

    def within(self, target: float) -> Measured:
        """A fit that meets `target` if the bounds allow it, perhaps with ranks to spare."""
        operand, bounds = self.operand, self.bounds
        if not has_spectra(operand):
            return searched(operand, bounds, target, self.at, rank=16, growth=2)
        fit, errors = self._truncated_by(Budget(bounds, target, operand.eps, self.sequential))
        if np.max(errors) > target:  # a bound on a later mode needed more than its share
            return self.at(bounds)
        return self.at(fit.ranks) if self.exact and not operand.is_double else (fit, errors)

    def _truncated_by(self, leading: Leading) -> Measured:
        operand, leading = self.operand, _shown(leading, self.progress)
        if not self.sequential:
            return self._measured(classic_hosvd(operand, sorted(self.order), leading))
        room = math.inf if self.exact else operand.memory_budget
        return self._measured(sequential_hosvd(operand, self.order, leading, room))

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


def _leading(ranks: Ranks, accuracy: float, x: Operand, mode: int) -> Array:
    return leading_subspace(x, mode, ranks[mode] or 0, accuracy)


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


def truncation_order(ranks: Ranks, shape: tuple[int, ...]) -> list[int]:
    """The modes to truncate: first those that shrink the tensor most for their work."""
    entries = math.prod(core_shape(ranks, shape))

    def priority(mode: int) -> tuple[bool, float]:
        rank, size = ranks[mode] or 0, shape[mode]
        # Multiplications for each entry: a Gram matrix or Krylov steps, and the projection.
        work = min(max(size, 64), 12 * (rank + 8)) + 2 * rank + 16
        # A projection that keeps more than a fifth has no room, so the next mode gains little.
        shrink = (1.001 - rank / size) / (1 if 5 * rank <= size else 4)
        # A mode whose rank is the product of the others loses nothing if it comes last.
        return rank * rank >= entries, work / shrink

    return sorted((n for n in reversed(range(len(shape))) if ranks[n] is not None), key=priority)


def truncated(
    operand: Operand, ranks: Ranks, accuracy: float, progress: Progress | None = None
) -> Fit:
    """The sequential HOSVD at lowered ranks, or a model as good that is much cheaper to find."""
    return _mended(operand, first_truncation(operand, ranks, accuracy, progress), accuracy)


def _mended(operand: Operand, start: Start, accuracy: float) -> Fit:
    return swept(operand, start, accuracy, start.mending) if start.mending else start.fit


def first_truncation(
    operand: Operand, ranks: Ranks, accuracy: float, progress: Progress | None = None
) -> Start:
    """`truncated`, but for the sweeps that follow a probe, which HOOI makes anyway."""
    order = truncation_order(ranks, operand.shape)
    if operand.streamed and (wider := sketched(operand, ranks)):
        core = DenseOperand.part_of(operand, wider.core)
        fit = sequential_hosvd(core, order, partial(_leading, ranks, 0.0), math.inf)
        # These sweeps read no data, and win back what the sketch has missed.
        return Start(swept(core, Start(fit), accuracy, _MOST_SWEEPS).within(wider))
    if start := probed(operand, ranks, order, accuracy):
        return start
    small = is_small(operand) and not operand.streamed
    leading = _shown(partial(_leading, ranks, 1e-14 if small else accuracy), progress)
    fit = sequential_hosvd(operand, order, leading, operand.memory_budget)
    narrowed = [mode for mode in order if ranks[mode] != operand.shape[mode]]
    return Start(fit, narrowed[-1] if small and narrowed else None)


def recompressed(operand: Operand, fit: Fit, ranks: Ranks) -> Fit:
    """The HOSVD of a fit's model, from its core alone. At equal ranks it is all-orthogonal."""
    core = DenseOperand.part_of(operand, fit.core)
    return classic_hosvd(core, fit.modes, partial(_leading, ranks, 0.0)).within(fit)


def leading_vectors(operand: Operand, mode: int, rank: int) -> Array:
    """The leading left singular vectors of an unfolding, as (*batch, I_mode, rank) or narrower."""
    size = operand.shape[mode]
    rank = min(rank, size, math.prod(operand.shape) // size)
    vectors = leading_subspace(operand, mode, rank, ACCURACY / 10)
    return vectors * conj(operand.xp, column_phases(operand.xp, vectors))


def compress(operand: Operand, ranks: Ranks, enough: int | None = None) -> tuple[Array, Bases]:
    """A core and orthonormal bases that hold nearly the most of the operand, in few passes.

    The bases have only `enough` columns if a probe shows a gap after that many.
    """
    start, ranks = None, lowered(ranks, operand.shape)
    if enough:
        few = lowered([rank and min(rank, enough) for rank in ranks], operand.shape)
        start = probed(operand, few, truncation_order(few, operand.shape), ROUGH, gap_only=True)
    fit = _mended(operand, start, ROUGH) if start else truncated(operand, ranks, ROUGH)
    operand.forget()
    return with_fixed_signs(operand, fit)
