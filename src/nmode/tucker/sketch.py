"""Compression in two or three passes, by projections alone, for data whose passes are the cost.

Bases start at random, with columns to spare, and are updated as in HOOI. Narrow ones are enough
for a signal above a flat floor of noise. A spectrum that goes on falling needs wide ones.
"""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from nmode.algebra.products import multiply_modes
from nmode.operands.base import Operand
from nmode.operands.dense import DenseOperand
from nmode.tucker.bases import Bases, only, orthonormal, overlaps, random_columns, without
from nmode.tucker.fit import Fit, lost_energy, noise_level, projected
from nmode.tucker.ranks import Ranks, core_shape, lowered
from nmode.tucker.singular import singular_vectors, spectrum
from nmode.tucker.textbook import hooi_sweep
from nmode_backends import Array

# A basis has (rank + 8) times one of these in spare columns.
_SPARE = (2.0, 1.0, 0.5, 0.25)
# The share of the squared error that is not worth another pass.
_SLACK = 6e-3
# A sketch of this many entries is cheap, however small the tensor is.
_SMALL = 2**22


def sketched(operand: Operand, ranks: Ranks) -> Fit | None:
    """A fit with columns to spare, if there is room for its sketches."""
    modest = min(operand.room // 3, max(operand.pass_cost // 8, _SMALL))
    choices = _choices(operand, ranks, modest)
    if not choices and (fit := _with_stand_ins(operand, ranks)):
        return fit
    choices = choices or _choices(operand, ranks, operand.room)[-1:]
    if not choices:
        return None
    # The second is found least well. If it is not the last mode, `sharpened` mends it.
    held = sorted(operand.holdable_modes(choices[-1])[:2], reverse=True)
    sharp = [
        widths
        for widths in choices
        if len({*held} & {*operand.holdable_modes(widths)}) == 2
        and _blur(operand, ranks, widths, *held) < _SLACK / 2
    ]
    if sharp:
        return _in_turn(operand, ranks, sharp, *held)
    return _all_at_once(operand, _random_bases(operand, choices[0]))


def sharpened(operand: Operand, fit: Fit) -> Fit:
    """A sketched fit with all bases but the last updated, in a pass that the next sweep reuses."""
    modes = fit.modes
    if len(modes) < 2 or modes[-1] not in operand.holdable_modes(fit.ranks):
        return fit
    operand.hold(modes[-1], fit.bases[modes[-1]])
    return hooi_sweep(partial(projected, operand), fit.bases, modes[:-1], 0.0)


def _blur(operand: Operand, ranks: Ranks, widths: Ranks, first: int, second: int) -> float:
    """The share that noise adds to the squared error if the `second` basis comes from a sketch."""
    fibers = operand.pass_cost / (operand.shape[first] * operand.shape[second])
    return (ranks[second] or 0) / ((widths[first] or 0) * fibers)


def _in_turn(
    operand: Operand, ranks: Ranks, choices: Sequence[Ranks], first: int, second: int
) -> Fit:
    """Each pass projects on one basis alone, and all others are then updated from its result."""
    bases, is_flat = _first_pass(operand, _random_bases(operand, choices[-1]), first, second)
    if not is_flat:
        pairs = zip(bases, _random_bases(operand, choices[0]), strict=True)
        bases = [wide if wide is None else _padded(operand, basis, wide) for basis, wide in pairs]
    for held, stale in [(second, first), (first, second)]:
        operand.hold(held, bases[held])
        modes = [stale, *_others(bases, first, second)]
        fit = hooi_sweep(partial(projected, operand), bases, modes, 0.0)
        bases, lost = fit.bases, lost_energy(operand, fit.core)
        in_spare_columns = lost_energy(operand, fit.core[(..., *map(slice, ranks))]) - lost
        if in_spare_columns < _SLACK / 2 * lost or _is_nearly_exact(operand, fit.core):
            break
    return fit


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


def _padded(operand: Operand, basis: Array, wide: Array) -> Array:
    columns = operand.xp.concat([basis, wide[:, basis.shape[1] :]], axis=1)
    return orthonormal(operand.backend, columns)


def _others(bases: Bases, *held: int) -> list[int]:
    return [mode for mode, basis in enumerate(bases) if basis is not None and mode not in held]


def _first_pass(operand: Operand, bases: Bases, first: int, second: int) -> tuple[Bases, bool]:
    """Update all bases but the `first`, and tell whether the spectrum is flat where they end."""
    operand.hold(first, bases[first])
    if others := _others(bases, first, second):
        bases = hooi_sweep(partial(projected, operand), bases, others, 0.0).bases
    old: Array = bases[second]
    width, sketch = old.shape[-1], projected(operand, without(bases, second))
    squares, vectors = spectrum(sketch, second, lambda squares: False)
    bases[second] = vectors(width)
    return bases, bool(width * squares[width - 1] < squares[width:].sum())


def _all_at_once(operand: Operand, bases: Bases) -> Fit:
    """Two passes that each update all bases from the old ones, and then one for the core."""
    widths = {mode: basis.shape[-1] for mode, basis in enumerate(bases) if basis is not None}
    if not widths:
        return Fit(operand.project(bases), bases)
    for _ in range(2):
        choices = [without(bases, mode) for mode in widths]
        sketches = dict(zip(widths, operand.project_each(choices), strict=True))
        earlier, bases = bases, list(bases)
        for mode, sketch in sketches.items():
            part = DenseOperand.part_of(operand, sketch)
            bases[mode] = singular_vectors(part, mode, widths[mode])
    core = _tangent_core(operand, sketches, earlier, bases)
    return Fit(core if _is_nearly_exact(operand, core) else operand.project(bases), bases)


def _with_stand_ins(operand: Operand, ranks: Ranks) -> Fit | None:
    """Sketch even the modes that stay whole, if that makes room, and leaves enough columns."""
    largest = max(rank or 0 for rank in ranks)
    choices = _choices(operand, [rank or largest for rank in ranks], operand.room, _SPARE[:2])
    if not choices or None not in ranks or len(ranks) < 3:
        return None
    probes = _random_bases(operand, choices[0])
    modes = [mode for mode, rank in enumerate(ranks) if rank]
    sketches = operand.project_each([without(probes, mode) for mode in modes])
    bases: Bases = [None] * len(ranks)
    for mode, sketch in zip(modes, sketches, strict=True):
        part = DenseOperand.part_of(operand, sketch)
        bases[mode] = singular_vectors(part, mode, ranks[mode] or 0)
    return Fit(operand.project(bases), bases)


def _is_nearly_exact(operand: Operand, core: Array) -> bool:
    """Whether the third pass must be left for the error, which norms cannot tell."""
    return bool(lost_energy(operand, core) < 2 * noise_level(operand))


def _tangent_core(
    operand: Operand, sketches: dict[int, Array], earlier: Bases, bases: Sequence[Array | None]
) -> Array:
    """The core on `bases` of all that lies outside the `earlier` bases in one mode at most."""
    backend, xp = operand.backend, operand.xp
    turns = overlaps(xp, bases, earlier)
    parts = []
    for mode, sketch in sketches.items():
        part = DenseOperand.part_of(operand, sketch)
        on_new = part.project(only(bases[mode], mode, len(turns)))
        parts.append(multiply_modes(backend, on_new, without(turns, mode)))
    shared = multiply_modes(backend, part.project(only(earlier[mode], mode, len(turns))), turns)
    return sum(parts) - (len(parts) - 1) * shared
