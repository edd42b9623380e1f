"""Compression in two or three passes, by projections alone, for data whose passes are the cost.

Bases start at random, with columns to spare, and are updated as in HOOI: in turn if there is
room to hold the data projected on one of them, and else all at once.
"""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from nmode.algebra.bases import Bases, only, overlaps, random_columns, without
from nmode.algebra.products import multiply_modes
from nmode.algebra.subspace import leading_subspace
from nmode.operands.base import Operand
from nmode.operands.dense import DenseOperand
from nmode.tucker.fit import Fit, lost_energy, noise_level, projected
from nmode.tucker.ranks import Ranks, core_shape, lowered
from nmode.tucker.textbook import hooi_sweep
from nmode_backends import Array

# A basis has (rank + 8) times one of these in spare columns.
_SPARE = (2.0, 1.0, 0.5, 0.25)
# The share of the squared error that is not worth another pass.
_SLACK = 3e-3
# A sketch of this many entries is cheap, however small the tensor is.
_SMALL = 2**22


def sketched(operand: Operand, ranks: Ranks) -> Fit | None:
    """A fit with columns to spare, if there is room for its sketches."""
    modest = min(operand.memory_budget // 3, max(operand.pass_cost // 8, _SMALL))
    choices = _choices(operand, ranks, modest)
    if not choices and (fit := _with_stand_ins(operand, ranks)):
        return fit
    choices = choices or _choices(operand, ranks, operand.memory_budget)[-1:]
    if not choices:
        return None
    # The second is found least well. If it is not the last mode, `sharpened` mends it.
    held = sorted(operand.holdable_modes(choices[-1])[:2], reverse=True)
    for widths in reversed(choices):
        holdable = len({*held} & {*operand.holdable_modes(widths)}) == 2
        if holdable and _blur(operand, ranks, widths, *held) < _SLACK:
            return _in_turn(operand, ranks, widths, *held)
    return _all_at_once(operand, _random_bases(operand, choices[0]))


def sharpened(operand: Operand, fit: Fit) -> Fit:
    """A sketched fit with all bases but the last updated, in a pass that the next sweep reuses."""
    modes = fit.modes
    if len(modes) < 2 or modes[-1] not in operand.holdable_modes(fit.ranks):
        return fit
    return _pass(operand, fit.bases, modes[-1], modes[:-1])


def _pass(operand: Operand, bases: Bases, held: int, modes: Sequence[int]) -> Fit:
    """Project the data on one basis, and update those of `modes` from the result."""
    operand.hold(held, bases[held])
    return hooi_sweep(partial(projected, operand), bases, modes, 0.0)


def _blur(operand: Operand, ranks: Ranks, widths: Ranks, first: int, second: int) -> float:
    """The share that noise adds to the squared error if the `second` basis comes from a sketch."""
    fibers = operand.pass_cost / (operand.shape[first] * operand.shape[second])
    return (ranks[second] or 0) / ((widths[first] or 0) * fibers)


def _in_turn(operand: Operand, ranks: Ranks, widths: Ranks, first: int, second: int) -> Fit:
    """Two passes, which are enough for a signal above flat noise, and else a third."""
    bases = _random_bases(operand, widths)
    others = [n for n, width in enumerate(widths) if width and n not in (first, second)]
    fit = _pass(operand, bases, first, [*others, second])
    fit = _pass(operand, fit.bases, second, [first, *others])
    lost = lost_energy(operand, fit.core)
    in_spare_columns = lost_energy(operand, fit.core[(..., *map(slice, ranks))]) - lost
    if in_spare_columns < _SLACK * lost or _is_nearly_exact(operand, fit.core):
        return fit
    return _pass(operand, fit.bases, first, [second, *others])


def _all_at_once(operand: Operand, bases: Bases) -> Fit:
    """Two passes that each update all bases from the old ones, and then one for the core."""
    widths = [None if basis is None else basis.shape[-1] for basis in bases]
    if not any(widths):
        return Fit(operand.project(bases), bases)
    earlier = _updated(operand, bases, widths)[0]
    bases, sketches = _updated(operand, earlier, widths)
    core = _tangent_core(operand, sketches, earlier, bases)
    return Fit(core if _is_nearly_exact(operand, core) else operand.project(bases), bases)


def _with_stand_ins(operand: Operand, ranks: Ranks) -> Fit | None:
    """Sketch even the modes that stay whole, if that makes room, and leaves enough columns."""
    largest = max(rank or 0 for rank in ranks)
    choices = _choices(
        operand, [rank or largest for rank in ranks], operand.memory_budget, _SPARE[:2]
    )
    if not choices or None not in ranks or len(ranks) < 3:
        return None
    bases = _updated(operand, _random_bases(operand, choices[0]), ranks)[0]
    return Fit(operand.project(bases), bases)


def _updated(operand: Operand, bases: Bases, ranks: Ranks) -> tuple[Bases, dict[int, DenseOperand]]:
    """In one pass, the data projected on all `bases` but one, and that one's best replacement."""
    modes = [mode for mode, rank in enumerate(ranks) if rank]
    parts = operand.project_each([without(bases, mode) for mode in modes])
    sketches = {n: DenseOperand.part_of(operand, y) for n, y in zip(modes, parts, strict=True)}
    return [r and leading_subspace(sketches[n], n, r) for n, r in enumerate(ranks)], sketches


def _choices(
    operand: Operand, ranks: Ranks, room: int, spares: Sequence[float] = _SPARE
) -> list[Ranks]:
    """Wider ranks, widest first, at which a projection on all bases but one has room."""
    shape, choices = operand.shape, list[Ranks]()
    for spare in spares:
        wider = [rank and rank + int(spare * (rank + 8)) for rank in ranks]
        widths = [w if w and w < size else None for w, size in zip(wider, shape, strict=True)]
        sizes = core_shape(widths := lowered(widths, shape), shape)
        stretch = max(size / width for size, width in zip(shape, sizes, strict=True))
        if math.prod(sizes) * stretch <= room:
            choices.append(widths)
    return choices


def _random_bases(operand: Operand, widths: Ranks) -> Bases:
    rng = np.random.default_rng(0)
    pairs = zip(operand.shape, widths, strict=True)
    return [width and random_columns(operand, rng, size, width) for size, width in pairs]


def _is_nearly_exact(operand: Operand, core: Array) -> bool:
    """Whether the third pass must be left for the error, which norms cannot tell."""
    return bool(lost_energy(operand, core) < 2 * noise_level(operand))


def _tangent_core(
    operand: Operand, sketches: dict[int, DenseOperand], earlier: Bases, bases: Bases
) -> Array:
    """The core on `bases` of all that lies outside the `earlier` bases in one mode at most."""
    backend, turns, ndim = operand.backend, overlaps(operand.xp, bases, earlier), len(bases)
    parts = []
    for mode, y in sketches.items():
        parts.append(
            multiply_modes(backend, y.project(only(bases[mode], mode, ndim)), without(turns, mode))
        )
    shared = multiply_modes(backend, y.project(only(earlier[mode], mode, ndim)), turns)
    return sum(parts) - (len(parts) - 1) * shared
