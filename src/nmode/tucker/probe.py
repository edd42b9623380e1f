"""A start for a large tensor in memory, from two passes of narrow matmuls and no Gram matrix.

Contracting the longest mode with a few random vectors leaves a small tensor whose Gram matrices
are, on average, those of the whole. Its bases serve if the ranks cut its spectra at a gap.
Between components of similar weight it would choose at random, and is dropped. So it is in a floor
of noise, unless a rough fit will do: there it hides weak components that the whole tensor shows.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nmode.operands.base import Operand
from nmode.operands.dense import DenseOperand
from nmode.operands.in_memory import in_memory_operand
from nmode.tucker.bases import Bases, only, random_columns
from nmode.tucker.fit import Fit, lost_energy, projected, slice_energies
from nmode.tucker.ranks import Ranks
from nmode.tucker.singular import singular_vectors
from nmode.tucker.sweeps import Start

# Gram matrices of fewer entries cost less than the sweep that a probe needs after it.
_LARGE = 2**21
_COLUMNS_PER_RANK = 48
_ACCURACY = 4e-3
# About the share of the squared error that a component can have, and still hide in a probe's noise.
_HIDDEN = 1e-3
# The factors by which a probe can misjudge one energy against the next, and all that is missed.
_DISTORTION, _SLACK = 16, 1.7


class _Finding(NamedTuple):
    """The bases from a probe, the energy that they miss of it, and a `Start.contraction`."""

    bases: Bases
    missed: np.ndarray
    contraction: float


def probed(operand: Operand, ranks: Ranks, order: Sequence[int], accuracy: float) -> Start | None:
    """The start, or None if a probe would not pay or cannot be trusted."""
    if operand.pass_cost < _LARGE or len(order) < 2 or operand.unfolding(0) is None:
        return None
    shape, long = operand.shape, max(order, key=operand.shape.__getitem__)
    others, rank = [mode for mode in order if mode != long], ranks[long] or 0
    unknowns = max(shape[mode] * (ranks[mode] or 0) for mode in others)
    width = max(8, rank // 2, _COLUMNS_PER_RANK * unknowns * shape[long] // operand.pass_cost)
    if 6 * width > shape[long] or width > 4 * (rank + 8):
        return None
    found = _clear_bases(_probe(operand, long, width), ranks, others, rough=accuracy > _HIDDEN)
    if found is None:
        return None
    y = projected(operand, found.bases)
    # On average the probe's bases miss no more of it than the best ones miss of the tensor.
    allowed = _SLACK * found.missed * shape[long] / width + 30 * operand.eps
    if np.any(lost_energy(operand, y.project([None] * len(shape))) > allowed):
        return None
    bases = list(found.bases)
    bases[long] = singular_vectors(y, long, rank, accuracy)
    fit = Fit(y.project(only(bases[long], long, len(shape))), bases)
    return Start(fit, long, found.contraction, rough=True)


def _probe(operand: Operand, mode: int, width: int) -> Operand:
    vectors = random_columns(operand, np.random.default_rng(0), operand.shape[mode], width)
    small = operand.project(only(vectors, mode, len(operand.shape)))
    operand.forget()
    return in_memory_operand(operand.backend, small, (), len(operand.batch))


def _clear_bases(x: Operand, ranks: Ranks, modes: Sequence[int], rough: bool) -> _Finding | None:
    """A rough sequential HOSVD, or None as soon as a rank cuts between similar components.

    What an error in one basis does to the others goes through the components that were dropped,
    so each sweep shrinks it by the ratios of the squared singular values at the cuts.
    """
    bases: Bases = [None] * len(ranks)
    energy, contraction = np.ones(math.prod(x.batch)), 0.0
    for mode in modes:
        rank, size = ranks[mode] or 0, x.shape[mode]
        columns = math.prod(x.shape) // size
        if 2 * rank > columns:
            return None
        vectors = singular_vectors(x, mode, min(rank + 1, size), _ACCURACY)
        core = x.project(only(vectors, mode, len(bases)))
        squares = slice_energies(x.backend, core, mode, len(x.batch))
        kept, dropped = squares[:, rank - 1], squares[:, rank:].sum(axis=1)
        # The largest singular value of white noise follows from its variance and its shape.
        cells = max((size - rank - 1) * (columns - rank - 1), 1)
        variance = np.maximum(energy - squares.sum(axis=1), 0) / cells if rough else 0
        noise = 1.2 * variance * (size**0.5 + columns**0.5) ** 2 + (30 * x.eps) ** 2
        if np.any(dropped > np.maximum(kept / _DISTORTION, noise)):
            return None
        contraction += float(np.max(dropped / np.maximum(kept, np.finfo(np.float32).tiny)))
        bases[mode], energy = vectors[..., :rank], squares[:, :rank].sum(axis=1)
        later_modes = [slice(None)] * (len(bases) - mode - 1)
        x = DenseOperand.part_of(x, core[(..., slice(rank), *later_modes)])
    missed = np.maximum(1 - energy, 0) * x.backend.to_numpy(x.scale) ** 2
    return _Finding(bases, missed, min(contraction, 1.0))
