"""Where HOOI starts."""

import math
from typing import Any

import numpy as np

from nmode.algebra.arrays import is_complex, moved_to
from nmode.algebra.products import multiply_modes
from nmode.driver import Observers, Record, Stopping, iterate
from nmode.models.cp import CPTensor
from nmode.models.tucker import TuckerTensor
from nmode.operands.base import Operand
from nmode.operands.intake import Intake
from nmode.progress import Progress
from nmode.tucker.bases import orthonormal, overlaps, random_columns
from nmode.tucker.fit import Fit, core_scale, relative_errors, stacked
from nmode.tucker.imputation import ImputingSweeps, observed_share, per_item
from nmode.tucker.ranks import Ranks, allowance, checked_ranks, lowered, trimmed_ranks
from nmode.tucker.sketch import sharpened
from nmode.tucker.subspaces import ACCURACY, is_small, recompressed, truncated
from nmode.tucker.sweeps import sweep
from nmode_backends import Array

_ACCURACY = 10 * ACCURACY
_SETTLED = Stopping(tol=0.05, max_iter=15, floor=0)
_FORMS = '"auto", "hosvd", "random", a TuckerTensor or a (core, factors) pair'


def checked_model(init: Any, intake: Intake) -> TuckerTensor | None:
    """The model that `init` gives, beside the data and in its type, or None if `init` is a name."""
    if isinstance(init, str):
        if init not in ("auto", "hosvd", "random"):
            raise ValueError(f"init must be {_FORMS}, got {init!r}")
        return None
    if isinstance(init, CPTensor):
        init = init.to_tucker()
    pair = (init.core, init.factors) if hasattr(init, "core") else init
    if not isinstance(pair, list | tuple) or len(pair) != 2:
        raise TypeError(f"init must be {_FORMS}, got a {type(init).__name__}")
    if not isinstance(pair[1], list | tuple):
        raise TypeError(f"the factors of init must be a list, got a {type(pair[1]).__name__}")
    operand = intake.operand
    core, *factors = (None if a is None else _beside(operand, a) for a in (pair[0], *pair[1]))
    try:
        model = TuckerTensor(core, factors)
    except ValueError as error:
        raise ValueError(f"init is not a Tucker model: {error}") from None
    shape = (*intake.batch_shape, *operand.shape)
    if model.shape != shape or len(factors) != len(operand.shape):
        raise ValueError(
            f"init must have the shape of x, {shape}, and {len(operand.shape)} factors, got "
            f"{model.shape} and {len(factors)}"
        )
    return model


def _beside(operand: Operand, array: Any) -> Array:
    backend, xp = operand.backend, operand.xp
    array = backend.detach(moved_to(array, backend, operand.device))
    if is_complex(xp, array.dtype) and not is_complex(xp, operand.dtype):
        raise ValueError("init is complex and x is real; make x complex, or give a real start")
    array = xp.astype(array, operand.dtype, copy=False)
    if not xp.all(xp.isfinite(array)):
        raise ValueError("init must be finite, but it holds NaN or inf")
    return array


def unit_model(operand: Operand, model: TuckerTensor) -> Fit:
    """A user's model at the operand's scale and with its batch axis. Its factors are as given."""
    core, *factors = (stacked(operand, a, model.batch_dims) for a in (model.core, *model.factors))
    return Fit(core / core_scale(operand), factors)


def checked_bounds(
    ranks: Any, given: Fit | None, shape: tuple[int, ...], target: float | None
) -> Ranks:
    """The checked `ranks`, which a given start must have or, with a target, stay within."""
    if given is None:
        return checked_ranks(ranks, shape, target)
    own = lowered(given.ranks, shape)
    if ranks is None:
        ranks = own if target is None else [r and size for r, size in zip(own, shape, strict=True)]
    bounds = checked_ranks(ranks, shape, target)
    capped = [r and bound and min(r, bound) for r, bound in zip(own, bounds, strict=True)]
    if own != (capped if target and own.count(None) == bounds.count(None) else bounds):
        raise ValueError(f"init has the ranks {tuple(own)}, which do not fit ranks={ranks!r}")
    return bounds


def start_from(operand: Operand, given: Fit) -> Fit:
    """A given model, with orthonormal bases and ranks that the shape allows."""
    backend = operand.backend
    bases = [None if factor is None else orthonormal(backend, factor) for factor in given.bases]
    if operand.missing:
        core = multiply_modes(backend, given.core, overlaps(operand.xp, bases, given.bases))
    else:
        core = operand.project(bases)
    return _with_lowered_ranks(operand, Fit(core, bases))


def trimmed(operand: Operand, fit: Fit, errors: np.ndarray, target: float) -> Fit:
    """The fit without the last columns that `target` can spare."""
    ranks, _ = trimmed_ranks(operand, fit.core, fit.ranks, errors, target)
    return _with_lowered_ranks(operand, fit.cut(operand.xp, ranks))


def pared(operand: Operand, fit: Fit, target: float) -> Fit:
    """With holes, the fit without the components that it can spare once the rest is fitted again.

    Their energy in the core does not tell which those are, since much of it may lie in the holes.
    """
    modes = [mode for mode, rank in enumerate(fit.ranks) if rank]
    while modes:
        mode, ranks = modes.pop(0), fit.ranks
        ranks[mode] = (ranks[mode] or 0) - 1
        if ranks[mode]:
            smaller = recompressed(operand, fit, lowered(ranks, operand.shape))
            smaller = _swept(operand, smaller, _SETTLED)
            if np.max(relative_errors(operand, smaller)) ** 2 <= allowance(target, operand.eps):
                fit, modes = smaller, [*modes, mode]
    return fit


def _with_lowered_ranks(operand: Operand, fit: Fit) -> Fit:
    """The same model, with no rank above the product of the others."""
    ranks = lowered(fit.ranks, operand.shape)
    return fit if ranks == fit.ranks else recompressed(operand, fit, ranks)


def hosvd_start(operand: Operand, ranks: Ranks) -> Fit:
    """What `hosvd` gives, so that HOOI can only improve on it; rougher for sparse or stored data.

    With holes, that of the zero-filled data leads to poor local minima, so it is built in stages.
    """
    if operand.streamed or not operand.missing:  # streamed data shows its holes in the first pass
        fit = truncated(operand, ranks, ACCURACY if operand.unfolding(0) else _ACCURACY)
        if not operand.missing:
            return sharpened(operand, fit)
    scarce = operand.missing > 0.92 * math.prod((*operand.batch, *operand.shape))
    return _from_above(operand, ranks) if scarce else _from_below(operand, ranks)


def _from_below(operand: Operand, ranks: Ranks) -> Fit:
    """Fit the strongest components, and take more from the data with those in its holes.

    Components that come before the stronger ones have settled get stuck on what those left over.
    """
    divisors = (8, 4, 2.8, 2, 1.5, 1.2, 1) if is_small(operand) else (4, 2, 1)
    stages = [lowered([r and math.ceil(r / n) for r in ranks], operand.shape) for n in divisors]
    fit = _rescaled(operand, truncated(operand, stages[0], _ACCURACY))
    for stage in stages[1:]:
        if stage != fit.ranks:
            wider = _widened(operand, _swept(operand, fit, _SETTLED), stage)
            fit = recompressed(operand, wider, stage)
    return fit


def _from_above(operand: Operand, ranks: Ranks) -> Fit:
    """Fit spare components, which take up the spikes of scarce data, and drop them."""
    wider = lowered([rank and rank + 3 for rank in ranks], operand.shape)
    fit = _rescaled(operand, truncated(operand, wider, _ACCURACY))
    return recompressed(operand, _swept(operand, fit, Stopping(0, 20, 0)), ranks)


def _swept(operand: Operand, fit: Fit, stopping: Stopping) -> Fit:
    solver, record = ImputingSweeps(operand, fit, _ACCURACY), Record(math.prod(operand.batch))
    core, *bases = iterate(solver, stopping, record, Observers(Progress("", None, show=False)))
    return Fit(core, bases)


def _widened(operand: Operand, fit: Fit, ranks: Ranks) -> Fit:
    """A fit of the imputed data, with some more columns than `ranks`."""
    solver, rng = ImputingSweeps(operand, fit, _ACCURACY), np.random.default_rng(0)
    bases, widths = list(fit.bases), lowered([rank and rank + 4 for rank in ranks], operand.shape)
    for mode in solver.modes:
        basis: Array = bases[mode]
        size, rank = basis.shape[-2:]
        extra = random_columns(operand, rng, size, (widths[mode] or 0) - rank)
        bases[mode] = orthonormal(operand.backend, operand.xp.concat([basis, extra], axis=-1))
    return sweep(solver.imputed(), bases, solver.modes, _ACCURACY)


def random_start(operand: Operand, ranks: Ranks, rng: np.random.Generator) -> Fit:
    """Random bases and their best core."""
    bases = [
        rank and orthonormal(operand.backend, random_columns(operand, rng, size, rank))
        for rank, size in zip(ranks, operand.shape, strict=True)
    ]
    return _rescaled(operand, Fit(operand.project(bases), bases))


def _rescaled(operand: Operand, fit: Fit) -> Fit:
    """Make up for the zeros that stood in for missing entries."""
    if not operand.missing:
        return fit
    return Fit(fit.core / per_item(operand, observed_share(operand, fit)), fit.bases)
