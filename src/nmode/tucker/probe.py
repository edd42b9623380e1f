"""A first basis for a large tensor in memory, from a sketch instead of a full Gram matrix.

Contracting another mode with a few random vectors leaves a small tensor whose Gram matrix is, on
average, that of the whole. The energy that the sketch's best basis misses is therefore on average
no more than what the whole tensor's best basis misses, and that bound checks the result.
"""

import math
from typing import NamedTuple

import numpy as np

from nmode.algebra.norms import squared_norm
from nmode.operands.base import Operand
from nmode.operands.dense import DenseOperand
from nmode.tucker.bases import only, random_columns
from nmode.tucker.fit import Fit, relative_errors
from nmode.tucker.ranks import slice_energies
from nmode.tucker.singular import singular_vectors
from nmode_backends import Array

# How far the error may exceed the bound, which is itself random.
_SLACK = 0.3
_ACCURACY = 4e-3
_COLUMNS_PER_RANK = 48
# The factor by which a sketch can misjudge two components' energies against each other.
_DISTORTION = 4


class Probe(NamedTuple):
    """The mode to contract, and with how many random vectors."""

    mode: int
    width: int


def plan_probe(shape: tuple[int, ...], mode: int, rank: int) -> Probe | None:
    """The sketch for the basis of `mode`, if the tensor is large enough for one to save time."""
    entries, size = math.prod(shape), shape[mode]
    if entries < 2**21 or size < max(72, 7 * rank):
        return None
    other = max((n for n in range(len(shape)) if n != mode), key=shape.__getitem__)
    width = max(8, math.ceil(_COLUMNS_PER_RANK * rank * size * shape[other] / entries))
    return Probe(other, width) if 6 * width <= shape[other] and width <= 4 * (rank + 8) else None


def probed(operand: Operand, mode: int, rank: int) -> Fit | None:
    """The truncation of one mode, or None if there is no sketch for it or its check fails."""
    ndim, probe = len(operand.shape), plan_probe(operand.shape, mode, rank)
    if probe is None or operand.unfolding(mode) is None:
        return None
    size = operand.shape[probe.mode]
    vectors = random_columns(operand, np.random.default_rng(0), size, probe.width)
    sketch = DenseOperand.part_of(operand, operand.project(only(vectors, probe.mode, ndim)))
    operand.forget()
    sketch.energy = squared_norm(operand.backend, sketch.data, len(operand.batch))

    candidates = _candidates(sketch, mode, rank)
    if candidates is None:
        return None
    bases = only(candidates[..., :rank], mode, ndim)
    bound = relative_errors(sketch, Fit(sketch.project(bases), bases), rough=True)
    bound = bound * math.sqrt(size / probe.width)

    bases = only(candidates, mode, ndim)
    fit = Fit(operand.project(bases), bases)
    if candidates.shape[-1] > rank:  # the whole tensor chooses among them
        part = DenseOperand.part_of(operand, fit.core)
        operand.forget()
        best = singular_vectors(part, mode, rank)
        fit = Fit(part.project(only(best, mode, ndim)), only(candidates @ best, mode, ndim))
    errors = relative_errors(operand, fit, rough=True)
    return fit if np.all(errors <= (1 + _SLACK) * bound + 30 * operand.eps) else None


def _candidates(sketch: Operand, mode: int, rank: int) -> Array | None:
    """All the sketch's vectors that may belong to the leading `rank`, unless they are too many."""
    size, total = sketch.shape[mode], sketch.backend.to_numpy(sketch.energy).reshape(-1, 1)
    # White noise spreads its energies up to this multiple of their mean (Marchenko and Pastur).
    spread = (1 + size / math.sqrt(math.prod(sketch.shape))) ** 2
    for count in (rank + 1, max(rank + 2, min(2 * rank + 8, size // 6))):
        vectors = singular_vectors(sketch, mode, count, _ACCURACY)
        core = sketch.project(only(vectors, mode, len(sketch.shape)))
        energies = slice_energies(sketch.backend, core, mode, len(sketch.batch))
        rest = (total - energies.sum(axis=1, keepdims=True)) / (size - count)
        noise = 1.2 * spread * np.maximum(rest, 0) + (30 * sketch.eps) ** 2
        rivals = energies > np.maximum(energies[:, rank - 1, None] / _DISTORTION, noise)
        if not rivals[:, -1].any():
            return vectors[..., : max(rank, int(rivals.sum(axis=1).max()))]
    return None
