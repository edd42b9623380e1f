"""What missing entries change around the sweeps: the start, the ranks, and unobserved slices."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from nmode.algebra.subspace import orthonormal
from nmode.fitting.driver import Stopping
from nmode.operands.base import Operand
from nmode.tucker.imputation import ImputingSweeps, all_orthogonal, observed_energy, per_item
from nmode.tucker.modes import principal_axes
from nmode.tucker.plan import (
    MARGIN,
    MISFIT,
    ROUGH,
    SCARCE,
    SPARES,
    STAGE,
    Ranks,
    capped,
    lowered,
)
from nmode.tucker.point import Measured, Point
from nmode.tucker.shrinkage import (
    Shrinkage,
    design_effects,
    observed_shares,
    share_of_unknowns,
    unknowns,
)
from nmode.tucker.sketch import rough_hosvd, sketched
from nmode.tucker.target import allowance
from nmode.tucker.textbook import hosvd_start, recompressed, swept
from nmode_backends import Array


def start_with_holes(operand: Operand, ranks: Ranks) -> Point:
    """Point the strongest components, and add the others in stages.

    The HOSVD with zeros in the holes also fits those zeros, and sweeps never undo that. So only
    its leading components are kept. The others lend their directions, and start at zero.
    """
    backend, xp = operand.backend, operand.xp
    hosvd = (sketched(operand, ranks, ROUGH) or hosvd_start(operand, ranks, ROUGH)).fit
    if not hosvd.modes:
        return hosvd
    plans = _plans(operand, hosvd)
    if len(set(plans)) == 1:
        return _staged(operand, hosvd, plans[0])
    # Items of a batch get the stages that they would alone.
    groups = {plan: np.flatnonzero([p == plan for p in plans]) for plan in dict.fromkeys(plans)}
    chosen = {plan: backend.from_numpy(items, operand.device) for plan, items in groups.items()}
    fits = [_staged(operand.take(i), hosvd.take(xp, i), plan) for plan, i in chosen.items()]
    joined = Point.zipped(lambda *arrays: xp.concat(arrays), *fits)
    order = np.argsort(np.concatenate(list(groups.values())))
    return joined.take(xp, backend.from_numpy(order, operand.device))


def _plans(operand: Operand, hosvd: Point) -> list[tuple[int, ...]]:
    """For each item, the bounds on the ranks stage by stage; none if the HOSVD serves as it is."""
    shares = observed_shares(operand)
    energies = principal_axes(operand, hosvd.core, hosvd.modes)[1].values()
    # Zeros change the data by the holes' share of its energy, so stronger components are its own.
    holes, most = np.maximum(1 - shares, operand.eps), max(rank or 0 for rank in hosvd.ranks)
    sure = np.full(operand.batch, most)
    for mode in energies:
        strong = mode > MARGIN * holes[..., None]
        sure = np.minimum(sure, np.where(strong.all(axis=-1), most, strong.sum(axis=-1)))
    if np.all(sure == most):
        return [()] * sure.size
    # Holes at random only add noise. A pattern of them shows in a model that keeps out of it.
    seen, whole = observed_energy(operand, hosvd, operand.misfit(hosvd.model()).energy)
    noise = holes * share_of_unknowns(operand, hosvd.ranks) / most
    doubt = np.maximum(np.abs(seen - shares * whole), noise)
    serves = (sure == most) | (np.min([e[..., -1] for e in energies], axis=0) > doubt)
    items = zip(serves.flat, sure.flat, holes.flat, strict=True)
    return [() if ok else _stages(max(int(rank), 1), most, share) for ok, rank, share in items]


def _stages(rank: int, most: int, holes: float) -> tuple[int, ...]:
    """Strides are long where fills can mislead little: once they are good, or if they are few."""
    if rank >= most:
        return (most,)
    later = max(rank + 1, rank + rank**2 / 4, rank / (MARGIN * holes))
    return rank, *_stages(int(later), most, holes)


def _staged(operand: Operand, hosvd: Point, stages: Sequence[int]) -> Point:
    shares = observed_shares(operand)
    if not stages:
        return Point(hosvd.core / per_item(operand, np.maximum(shares, operand.eps)), hosvd.bases)
    hosvd = all_orthogonal(operand, hosvd)[0]
    fit, errors = _grown(operand, hosvd, stages, design_effects)
    # Each way ends in a wrong minimum on a few such tensors, and seldom on the same.
    if len(stages) > 2 and (is_patterned := operand.hole_correlations.any(axis=-1)).any():
        other, other_errors = _grown(operand, hosvd, stages, _assumed_effects)
        white = Shrinkage.of(operand, fit.ranks, np.ones(len(fit.bases)))
        first, second = (
            white.objective(all_orthogonal(operand, point)[1], error**2)
            for point, error in ((fit, errors), (other, other_errors))
        )
        is_better = is_patterned & (second < first)
        fit = other.where(operand.backend, is_better, fit)
        errors = np.where(is_better, other_errors, errors)
    is_scarce = (shares < SCARCE) & (shares > 2 * share_of_unknowns(operand, fit.ranks))
    return _checked_from_above(operand, fit, errors, is_scarce) if is_scarce.any() else fit


def _grown(
    operand: Operand,
    hosvd: Point,
    stages: Sequence[int],
    effects: Callable[[Operand, Point], np.ndarray],
) -> Measured:
    """The fit after the stages, of which all but the last are shrunk by their `effects`."""
    fit = hosvd.cut(operand.xp, capped(hosvd.ranks, stages[0], operand.shape))
    for most in stages[1:]:
        fit = _swept(operand, fit, effects=effects(operand, fit))[0]
        fit = _widened(operand, fit, hosvd, capped(hosvd.ranks, most, operand.shape))
    # A component that has yet to grow would pass for correlated noise, and then never grow.
    return _swept(operand, fit)


def _assumed_effects(operand: Operand, fit: Point) -> np.ndarray:
    """Design effects for a residual that consists of the components still to come."""
    ranks = [rank or 1 for rank in fit.ranks]
    white = np.array([r * unknowns(operand.shape, fit.ranks, n) for n, r in enumerate(ranks)])
    return np.asarray(1 + MISFIT * observed_shares(operand)[..., None] / white)


def _with_spares(operand: Operand, ranks: Ranks, count: int) -> Ranks:
    return lowered([rank and rank + count for rank in ranks], operand.shape)


def _swept(
    operand: Operand,
    fit: Point,
    strength: float = 1.0,
    stopping: Stopping = STAGE,
    effects: np.ndarray | None = None,
) -> Measured:
    """Without design `effects`, the residual is taken for white noise."""
    effects = np.ones(len(fit.bases)) if effects is None else effects
    solver = ImputingSweeps(operand, fit, strength, effects)
    solver.sweep()  # components that start at zero gain too little at first to judge by
    return swept(operand, solver, stopping)


def _widened(operand: Operand, fit: Point, hosvd: Point, ranks: Ranks) -> Point:
    """The same model, in bases that go on with the columns of `hosvd`."""
    backend, bases = operand.backend, list(fit.bases)
    for mode in fit.modes:
        basis: Array = bases[mode]
        more: Array = hosvd.bases[mode]
        both = operand.xp.concat([basis, more[..., basis.shape[-1] : ranks[mode]]], axis=-1)
        bases[mode] = orthonormal(backend, both)
    return Point(fit.project(backend, bases), bases)


def _checked_from_above(
    operand: Operand, fit: Point, errors: np.ndarray, is_scarce: np.ndarray
) -> Point:
    """`fit`, but for the items of scarce data in which spare components find what it missed.

    The spares are dropped one at a time. With twice as many entries as unknowns, a fit that
    halves the error has found more than noise.
    """
    shrinkage = Shrinkage.of(operand, fit.ranks, np.ones(len(fit.bases)))
    weights = shrinkage.weights(all_orthogonal(operand, fit)[1], errors**2)
    # A component that was missed is still near zero, where its ridge outweighs the data.
    is_scarce = is_scarce & (sum(w[..., -1] for w in weights.values()) > shrinkage.share)
    if not is_scarce.any():
        return fit
    other = rough_hosvd(operand, _with_spares(operand, fit.ranks, SPARES))
    for spares in range(SPARES, -1, -1):
        other = recompressed(operand, other, _with_spares(operand, fit.ranks, spares))
        # The true components emerge only after a plateau.
        other, other_errors = _swept(operand, other, stopping=replace(STAGE, tol=0))
    return other.where(operand.backend, is_scarce & (other_errors < errors / 2), fit)


def pruned(operand: Operand, fit: Point, target: float) -> Point:
    """The fit without the components that it can spare once the rest is fitted again.

    Their energy in the core does not tell which those are, since much of it may lie in the holes.
    """
    modes = [mode for mode, rank in enumerate(fit.ranks) if rank]
    while modes:
        mode, ranks = modes.pop(0), fit.ranks
        ranks[mode] = (ranks[mode] or 0) - 1
        if ranks[mode]:
            smaller = recompressed(operand, fit, lowered(ranks, operand.shape))
            smaller, errors = _swept(operand, smaller, strength=0.0)
            if np.max(errors) ** 2 <= allowance(target, operand.eps):
                fit, modes = smaller, [*modes, mode]
    return fit


def with_zero_rows(operand: Operand, fit: Point, unobserved: Sequence[np.ndarray]) -> Point:
    """The same fit of the observed entries, with ranks that the remaining rows allow."""
    bases = [
        u if u is None else _basis_of_seen_rows(operand, u, hidden)
        for u, hidden in zip(fit.bases, unobserved, strict=True)
    ]
    within = Point(fit.project(operand.backend, bases), bases)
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
