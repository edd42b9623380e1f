"""What missing entries change around the sweeps: the start, the ranks, and unobserved slices."""

import math
from collections.abc import Sequence

import numpy as np

from nmode.driver import Observers, Record, Stopping, iterate
from nmode.operands.base import Operand
from nmode.operands.masked import MaskedOperand
from nmode.progress import Progress
from nmode.tucker.bases import orthonormal, random_columns
from nmode.tucker.fit import Fit, Measured, is_small, slice_energies
from nmode.tucker.imputation import ImputingSweeps, observed_share, per_item, rescaled
from nmode.tucker.ranks import Ranks, lowered
from nmode.tucker.target import allowance
from nmode.tucker.textbook import hooi_sweep
from nmode.tucker.truncation import ROUGH, recompressed, truncated
from nmode_backends import Array

_SETTLED = Stopping(tol=0.05, max_iter=15, floor=0)
# The share of holes above which data is scarce.
_SCARCE = 0.92
# With this ratio of the last kept energy to the next, the zeros have hidden no component.
_GAP = 2.5


def start_with_holes(operand: Operand, ranks: Ranks) -> Fit:
    """A start from the HOSVD with zeros in the holes, which as it is often leads to poor minima."""
    missing, widths = _missing_shares(operand), _with_spares(operand, ranks, 3)
    wider = recompressed(operand, truncated(operand, widths, ROUGH), widths)
    start, scarce = wider.cut(operand.xp, ranks), missing > _SCARCE
    serves = _has_gaps(operand, wider, ranks) & ~scarce
    if serves.any():
        shares = observed_share(operand, start)
        serves &= 1 - shares > 0.8 * missing  # else it keeps out of the holes, to fit their zeros
        start = Fit(start.core / per_item(operand, shares), start.bases)
    for needed, improved in [(scarce, _from_above), (~scarce & ~serves, _from_below)]:
        if needed.any():
            start = _either(operand, needed, improved(operand, wider, ranks), start)
    return start


def _missing_shares(operand: Operand) -> np.ndarray:
    if not (operand.batch and isinstance(operand, MaskedOperand)):
        return np.asarray(operand.missing / math.prod(operand.shape))
    shares = operand.xp.mean(operand.observed, axis=tuple(range(1, operand.observed.ndim)))
    return operand.backend.to_numpy(1 - shares)


def _either(operand: Operand, takes_first: np.ndarray, first: Fit, second: Fit) -> Fit:
    """For each item of a batch, one of two fits."""
    if takes_first.all():
        return first
    xp, chosen = operand.xp, operand.backend.from_numpy(takes_first, operand.device)
    core, *bases = (
        a if a is None else xp.where(chosen[(..., *[None] * (a.ndim - 1))], a, b)
        for a, b in zip([first.core, *first.bases], [second.core, *second.bases], strict=True)
    )
    return Fit(core, bases)


def _with_spares(operand: Operand, ranks: Ranks, count: int) -> Ranks:
    return lowered([rank and rank + count for rank in ranks], operand.shape)


def _has_gaps(operand: Operand, wider: Fit, ranks: Ranks) -> np.ndarray:
    """For each item, whether the components up to `ranks` stand clear of those after them."""
    clear = np.ones(operand.batch, dtype=bool)
    for mode in wider.modes:
        squares = slice_energies(operand.backend, wider.core, mode, len(operand.batch))
        last, rest = squares[:, (ranks[mode] or 0) - 1], squares[:, ranks[mode] :]
        clear &= np.reshape(last > _GAP * rest.max(axis=1, initial=0), operand.batch)
    return clear


def _from_above(operand: Operand, hosvd: Fit, ranks: Ranks) -> Fit:
    """Fit spare components, which take up the spikes of scarce data, and drop them."""
    settled, _ = _swept(operand, rescaled(operand, hosvd), Stopping(0, 20, 0))
    return recompressed(operand, settled, ranks)


def _from_below(operand: Operand, hosvd: Fit, ranks: Ranks) -> Fit:
    """Fit the strongest components, and take more from the data with those in its holes.

    Components that come before the stronger ones have settled get stuck on what those left over.
    """
    divisors = (8, 4, 2.8, 2, 1.5, 1.2, 1) if is_small(operand) else (4, 2, 1)
    stages = [lowered([r and math.ceil(r / n) for r in ranks], operand.shape) for n in divisors]
    fit = rescaled(operand, hosvd.cut(operand.xp, stages[0]))
    for stage in stages[1:]:
        if stage != fit.ranks:
            settled, _ = _swept(operand, fit, _SETTLED)
            fit = recompressed(operand, _widened(operand, settled, stage), stage)
    return fit


def _swept(operand: Operand, fit: Fit, stopping: Stopping) -> Measured:
    solver, record = ImputingSweeps(operand, fit, ROUGH), Record(math.prod(operand.batch))
    core, *bases = iterate(solver, stopping, record, Observers(Progress("", None, show=False)))
    return Fit(core, bases), record.errors


def _widened(operand: Operand, fit: Fit, ranks: Ranks) -> Fit:
    """A fit of the imputed data, with some more columns than `ranks`."""
    solver, rng = ImputingSweeps(operand, fit, ROUGH), np.random.default_rng(0)
    bases, widths = list(fit.bases), _with_spares(operand, ranks, 4)
    for mode in solver.modes:
        basis: Array = bases[mode]
        size, rank = basis.shape[-2:]
        extra = random_columns(operand, rng, size, (widths[mode] or 0) - rank)
        bases[mode] = orthonormal(operand.backend, operand.xp.concat([basis, extra], axis=-1))
    return hooi_sweep(solver.imputed(), bases, solver.modes, ROUGH)


def pared(operand: Operand, fit: Fit, target: float) -> Fit:
    """The fit without the components that it can spare once the rest is fitted again.

    Their energy in the core does not tell which those are, since much of it may lie in the holes.
    """
    modes = [mode for mode, rank in enumerate(fit.ranks) if rank]
    while modes:
        mode, ranks = modes.pop(0), fit.ranks
        ranks[mode] = (ranks[mode] or 0) - 1
        if ranks[mode]:
            smaller = recompressed(operand, fit, lowered(ranks, operand.shape))
            smaller, errors = _swept(operand, smaller, _SETTLED)
            if np.max(errors) ** 2 <= allowance(target, operand.eps):
                fit, modes = smaller, [*modes, mode]
    return fit


def with_zero_rows(operand: Operand, fit: Fit, unobserved: Sequence[np.ndarray]) -> Fit:
    """The same fit of the observed entries, with ranks that the remaining rows allow."""
    bases = [
        u if u is None else _basis_of_seen_rows(operand, u, hidden)
        for u, hidden in zip(fit.bases, unobserved, strict=True)
    ]
    within = Fit(fit.project(operand.backend, bases), bases)
    return recompressed(operand, within, lowered(within.ranks, operand.shape))


def _basis_of_seen_rows(operand: Operand, basis: Array, hidden: np.ndarray) -> Array:
    """An orthonormal basis that spans `basis` without its `hidden` rows, and is zero in those."""
    backend, xp = operand.backend, operand.xp
    basis = basis[..., : min(basis.shape[-1], int(np.max(np.sum(~hidden, axis=-1))))]
    seen = backend.from_numpy(~hidden[..., None], operand.device, operand.dtype)

    def reordered(matrix: Array, order: np.ndarray) -> Array:
        rows = backend.from_numpy(order[..., None], operand.device)
        return xp.take_along_axis(matrix, xp.broadcast_to(rows, matrix.shape), axis=-2)

    # QR leaves zero rows alone if they come last, even where the columns are dependent.
    order = np.argsort(hidden, axis=-1, kind="stable")
    q = orthonormal(backend, reordered(basis * seen, order))
    return reordered(q, np.argsort(order, axis=-1)) * seen
