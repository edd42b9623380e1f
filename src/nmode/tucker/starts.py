"""The starts of HOOI that a user asks for."""

from typing import Any

import numpy as np

from nmode.algebra.arrays import Bases, adjoint
from nmode.algebra.norms import peak
from nmode.algebra.subspace import orthonormal, random_columns
from nmode.checks import is_sequence
from nmode.models.cp import CPTensor
from nmode.models.tucker import TuckerTensor
from nmode.operands.base import Operand
from nmode.operands.intake import Intake
from nmode.tucker.imputation import observed_energy, per_item
from nmode.tucker.plan import Ranks, checked_ranks, lowered
from nmode.tucker.point import Point, arrays_of
from nmode.tucker.target import trimmed_ranks
from nmode.tucker.textbook import recompressed

_FORMS = '"auto", "hosvd", "random", a TuckerTensor or a (core, factors) pair'


def checked_model(init: Any, intake: Intake) -> TuckerTensor:
    """The model that `init` gives, beside the data and in its type."""
    if isinstance(init, str):
        raise ValueError(f"init must be {_FORMS}, got {init!r}")
    if isinstance(init, CPTensor):
        init = init.to_tucker()
    pair = (init.core, init.factors) if hasattr(init, "core") else init
    if not isinstance(pair, list | tuple) or len(pair) != 2:
        raise TypeError(f"init must be {_FORMS}, got a {type(init).__name__}")
    if not is_sequence(pair[1]):
        raise TypeError(f"the factors of init must be a list, got a {type(pair[1]).__name__}")
    try:
        model = TuckerTensor(*pair)
    except ValueError as error:
        raise ValueError(f"init is not a Tucker model: {error}") from None
    operand, factors = intake.operand, model.factors
    shape = (*intake.batch_shape, *operand.shape)
    if model.shape != shape or len(factors) != len(operand.shape):
        raise ValueError(
            f"init must have the shape of x, {shape}, and {len(operand.shape)} factors, got "
            f"{model.shape} and {len(factors)}"
        )
    return operand.adopted(model, "init")


def checked_bounds(ranks: Any, model: TuckerTensor, target: float | None) -> Ranks:
    """The checked `ranks`, which a given start must have or, with a target, stay within."""
    shape = model.shape[model.batch_dims :]
    own = lowered(arrays_of(model).ranks, shape)
    if ranks is None:
        ranks = own if target is None else [r and size for r, size in zip(own, shape, strict=True)]
    bounds = checked_ranks(ranks, shape, target)
    capped = [r and bound and min(r, bound) for r, bound in zip(own, bounds, strict=True)]
    if own != (capped if target and own.count(None) == bounds.count(None) else bounds):
        raise ValueError(f"init has the ranks {tuple(own)}, which do not fit ranks={ranks!r}")
    return bounds


def start_from(operand: Operand, model: Point) -> Point:
    """A given model, with orthonormal bases and ranks that the shape allows."""
    bases = orthonormal_bases(operand, model)
    core = model.project(operand.backend, bases) if operand.missing else operand.project(bases)
    fit = Point(core, bases)
    return _with_lowered_ranks(operand, _at_size_of_data(operand, fit) if operand.missing else fit)


def _at_size_of_data(operand: Operand, fit: Point) -> Point:
    """A model in other units would fill the holes with values that sweeps never work off."""
    peaks = peak(operand.backend, fit.core, tuple(range(-len(fit.bases), 0)))
    fit = Point(fit.core / operand.xp.where(peaks * operand.eps > 1, peaks, 1), fit.bases)
    seen, _ = observed_energy(operand, fit, operand.misfit(fit.model()).energy)
    sizes = np.where(seen > 4, np.sqrt(np.abs(seen)), 1)
    return Point(fit.core / per_item(operand, sizes), fit.bases)


def orthonormal_bases(operand: Operand, model: Point) -> Bases:
    """Those of a given model, which are most often a fit's, and so orthonormal already."""
    xp, bases = operand.xp, list(model.bases)
    for mode, u in enumerate(model.bases):
        if u is not None:
            identity = xp.eye(u.shape[-1], dtype=u.dtype, device=operand.device)
            if not xp.max(xp.abs(adjoint(xp, u) @ u - identity)) < 16 * operand.eps:
                bases[mode] = orthonormal(operand.backend, u)
    return bases


def trimmed(operand: Operand, fit: Point, errors: np.ndarray, target: float) -> Point:
    """The fit without the last columns that `target` can spare."""
    return cut(operand, fit, trimmed_ranks(operand, fit.core, fit.ranks, errors, target)[0])


def cut(operand: Operand, fit: Point, ranks: Ranks) -> Point:
    """The fit with its first columns."""
    return _with_lowered_ranks(operand, fit.cut(operand.xp, ranks))


def _with_lowered_ranks(operand: Operand, fit: Point) -> Point:
    """The same model, with no rank above the product of the others."""
    ranks = lowered(fit.ranks, operand.shape)
    return fit if ranks == fit.ranks else recompressed(operand, fit, ranks)


def random_start(operand: Operand, ranks: Ranks, rng: np.random.Generator) -> Point:
    """Random bases and their best core."""
    bases = [
        rank and orthonormal(operand.backend, random_columns(operand, rng, size, rank))
        for rank, size in zip(ranks, operand.shape, strict=True)
    ]
    return Point(operand.project(bases), bases)
