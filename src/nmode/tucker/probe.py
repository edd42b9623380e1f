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
from nmode.tucker.singular import singular_vectors

# How far the error may exceed the bound. White noise makes it 1 / _COLUMNS_PER_RANK.
_SLACK = 0.04
_COLUMNS_PER_RANK = 48


class Probe(NamedTuple):
    """The mode to contract, and with how many random vectors."""

    mode: int
    width: int


def plan_probe(shape: tuple[int, ...], mode: int, rank: int) -> Probe | None:
    """The sketch for the basis of `mode`, if the tensor is large enough for one to save time."""
    entries, size = math.prod(shape), shape[mode]
    if entries < 2**21 or size < max(72, 5 * rank):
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

    bases = only(singular_vectors(sketch, mode, rank, _SLACK / 10), mode, ndim)
    bound = relative_errors(sketch, Fit(sketch.project(bases), bases), rough=True)
    bound = bound * math.sqrt(size / probe.width)
    fit = Fit(operand.project(bases), bases)
    errors = relative_errors(operand, fit, rough=True)
    return fit if np.all(errors <= (1 + _SLACK) * bound + 30 * operand.eps) else None
