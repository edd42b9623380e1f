"""Compression in three passes, by projections alone, for data whose passes are the cost."""

import math
from collections.abc import Sequence

import numpy as np

from nmode.algebra.products import multiply_modes
from nmode.operands.base import Operand
from nmode.operands.dense import DenseOperand
from nmode.tucker.bases import Bases, only, overlaps, random_columns, without
from nmode.tucker.fit import Fit, lost_energy, noise_level
from nmode.tucker.ranks import Ranks, core_shape, lowered
from nmode.tucker.singular import singular_vectors
from nmode_backends import Array


def sketch_widths(operand: Operand, ranks: Ranks) -> list[int | None] | None:
    """Ranks with columns to spare, if the operand is streamed and has room for their sketches."""
    if not operand.streamed:
        return None
    shape = operand.shape
    for spare in (1.0, 0.5, 0.25):
        wider = [None if rank is None else rank + int(spare * (rank + 8)) for rank in ranks]
        widths = [w if w and w < size else None for w, size in zip(wider, shape, strict=True)]
        widths = lowered(widths, shape)
        sizes = core_shape(widths, shape)
        stretch = max(size / width for size, width in zip(shape, sizes, strict=True))
        if math.prod(sizes) * stretch <= operand.room:
            return widths
    return None


def sketched(operand: Operand, widths: Ranks) -> Fit:
    """Two sweeps from random bases that update all modes at once, and then the core."""
    modes = [mode for mode, width in enumerate(widths) if width is not None]
    rng = np.random.default_rng(0)
    bases: Bases = [
        None if width is None else random_columns(operand, rng, size, width)
        for size, width in zip(operand.shape, widths, strict=True)
    ]
    if not modes:
        return Fit(operand.project(bases), bases)
    for _ in range(2):
        choices = [without(bases, mode) for mode in modes]
        sketches = dict(zip(modes, operand.project_each(choices), strict=True))
        earlier, bases = bases, list(bases)
        for mode, sketch in sketches.items():
            part = DenseOperand.part_of(operand, sketch)
            bases[mode] = singular_vectors(part, mode, widths[mode] or 0)

    # A nearly exact fit needs the third pass for its error, and its core is known without.
    core = _tangent_core(operand, sketches, earlier, bases)
    nearly_exact = (lost_energy(operand, core) < 2 * noise_level(operand)).all()
    return Fit(core if nearly_exact else operand.project(bases), bases)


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
