"""A start for a large tensor in memory, from two passes of narrow matmuls and no Gram matrix.

Contracting the longest mode with a few random vectors leaves a small tensor whose Gram matrices
are, on average, those of the whole. Between components of similar weight it would choose at
random, so its bases keep all of those, and the tensor projected on them decides. It is dropped if
they are too many, as in a floor of noise, where it hides weak components that the tensor shows.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nmode.algebra.bases import Bases, only, random_columns
from nmode.algebra.subspace import leading_subspace
from nmode.operands.base import Operand
from nmode.operands.dense import DenseOperand
from nmode.operands.in_memory import in_memory_operand
from nmode.tucker.fit import Fit, lost_energy, projected, slice_energies
from nmode.tucker.ranks import Ranks
from nmode.tucker.sweeps import Start, swept
from nmode.tucker.textbook import sequential_hosvd

# Gram matrices of fewer entries cost less than the sweep that a probe needs after it.
_LARGE = 2**21
_COLUMNS_PER_RANK = 48
_ACCURACY, _SWEEPS = 4e-3, 3
# The factors by which a probe can misjudge one energy against the next, and all that is missed.
_DISTORTION, _SLACK = 16, 1.7


class _Finding(NamedTuple):
    """The bases from a probe, the energy that they miss of it, and a `Start.contraction`."""

    bases: Bases
    missed: np.ndarray
    contraction: float


def probed(
    operand: Operand, ranks: Ranks, order: Sequence[int], accuracy: float, gap_only: bool = False
) -> Start | None:
    """The start, or None if a probe would not pay, cannot be trusted or lacks a required gap."""
    if operand.pass_cost < _LARGE or len(order) < 2 or operand.unfolding(0) is None:
        return None
    shape, long = operand.shape, max(order, key=operand.shape.__getitem__)
    others, rank = [mode for mode in order if mode != long], ranks[long] or 0
    unknowns = max(shape[mode] * (ranks[mode] or 0) for mode in others)
    width = max(8, rank // 2, _COLUMNS_PER_RANK * unknowns * shape[long] // operand.pass_cost)
    if 6 * width > shape[long] or width > 4 * (rank + 8):
        return None
    found = _clear_bases(_probe(operand, long, width), ranks, others, gap_only)
    if found is None:
        return None
    y = projected(operand, found.bases)
    # On average the probe's bases miss no more of it than the best ones miss of the tensor.
    allowed = _SLACK * found.missed * shape[long] / width + 30 * operand.eps
    if np.any(lost_energy(operand, y.project([None] * len(shape))) > allowed):
        return None
    wide = [mode for mode in order if mode == long or y.shape[mode] != ranks[mode]]
    fit = sequential_hosvd(
        y, wide, lambda x, n: leading_subspace(x, n, ranks[n] or 0, accuracy), math.inf
    )
    spare = len(wide) > 1
    if spare:  # these sweeps read no data, and gain so much that one on the data is enough
        fit = swept(y, Start(fit), accuracy, _SWEEPS)
    fit = fit.within(Fit(None, found.bases))
    return Start(fit, long, found.contraction, mending=1 if spare else _SWEEPS)


def _probe(operand: Operand, mode: int, width: int) -> Operand:
    vectors = random_columns(operand, np.random.default_rng(0), operand.shape[mode], width)
    small = operand.project(only(vectors, mode, len(operand.shape)))
    operand.forget()
    return in_memory_operand(operand.backend, small, (), len(operand.batch))


def _clear_bases(x: Operand, ranks: Ranks, modes: Sequence[int], gap_only: bool) -> _Finding | None:
    """A rough sequential HOSVD, with room for the rivals of each last component, or None.

    What an error in one basis does to the others goes through the components that were dropped,
    so each sweep shrinks it by the ratios of the squared singular values at the cuts.
    """
    bases: Bases = [None] * len(ranks)
    contraction = 0.0
    for mode in modes:
        rank, size = ranks[mode] or 0, x.shape[mode]
        wide = rank if gap_only else max(rank, min(2 * rank + 8, size // 4))
        for most in sorted({rank, wide}):
            if 2 * most > math.prod(x.shape) // size:
                return None
            vectors = leading_subspace(x, mode, min(most + 1, size), _ACCURACY)
            core = x.project(only(vectors, mode, len(bases)))
            squares = slice_energies(x.backend, core, mode, len(x.batch))
            kept, dropped = squares[:, rank - 1], squares[:, rank : rank + 1].sum(axis=1)
            rivals = squares[:, rank:] > np.maximum(kept / _DISTORTION, (30 * x.eps) ** 2)[:, None]
            if (width := rank + int(rivals.sum(axis=1).max())) <= most:
                break
        else:
            return None
        contraction += float(np.max(dropped / np.maximum(kept, np.finfo(np.float32).tiny)))
        bases[mode], energy = vectors[..., :width], squares[:, :width].sum(axis=1)
        later_modes = [slice(None)] * (len(bases) - mode - 1)
        x = DenseOperand.part_of(x, core[(..., slice(width), *later_modes)])
    missed = np.maximum(1 - energy, 0) * x.backend.to_numpy(x.scale) ** 2
    return _Finding(bases, missed, min(contraction, 1.0))
