"""The classic and the sequentially truncated HOSVD of an operand, at given ranks."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from nmode.algebra.arrays import conj
from nmode.operands.base import Operand
from nmode.operands.dense import DenseOperand
from nmode.progress import Progress
from nmode.tucker.bases import Bases, column_phases
from nmode.tucker.fit import Fit, lost_energy, projected, with_fixed_signs
from nmode.tucker.probe import plan_probe, probed
from nmode.tucker.ranks import Ranks, core_shape, lowered, slice_energies
from nmode.tucker.singular import singular_vectors
from nmode.tucker.sketch import sketched
from nmode.tucker.sweeps import sweep
from nmode_backends import Array

# The share by which an approximate step may add to the squared error.
ACCURACY = 2e-4
_MOST_MENDS = 2
# A gain of this share of the squared error is not worth more passes over the data.
_TRIFLE = 1e-3

# Finds the basis of a mode of what is left of the operand.
Truncation = Callable[[Operand, int], Array]


def is_small(operand: Operand) -> bool:
    """Whether a fit is so quick that no shortcut is worth any accuracy."""
    return math.prod(operand.shape) < 2**19


def at_ranks(ranks: Ranks, accuracy: float = 0.0) -> Truncation:
    """The truncation to given ranks."""
    return lambda operand, mode: singular_vectors(operand, mode, ranks[mode] or 0, accuracy)


def reported(truncate: Truncation, progress: Progress | None) -> Truncation:
    """`truncate`, with each mode as a step of the progress bar."""

    def step(operand: Operand, mode: int) -> Array:
        basis = truncate(operand, mode)
        if progress is not None:
            progress.update(1, f"mode {mode}")
        return basis

    return step


def classic_hosvd(operand: Operand, modes: list[int], truncate: Truncation) -> Fit:
    """Take the basis of each of `modes` from the whole tensor."""
    bases: Bases = [None] * len(operand.shape)
    for mode in modes:
        bases[mode] = truncate(operand, mode)
    return Fit(operand.project(bases), bases)


def sequential_hosvd(
    operand: Operand, modes: list[int], truncate: Truncation, room: float | None = None
) -> Fit:
    """Take each basis from the tensor projected on those before it.

    A projection that would not fit `room`, by default the operand's, waits for the next basis.
    """
    bases: Bases = [None] * len(operand.shape)
    waiting, room = list(bases), room or operand.room
    for mode in modes:
        bases[mode] = waiting[mode] = truncate(operand, mode)
        sizes = core_shape([None if u is None else u.shape[-1] for u in waiting], operand.shape)
        if mode != modes[-1] and math.prod(sizes) <= room:
            operand, waiting = projected(operand, waiting), [None] * len(bases)
    return Fit(operand.project(waiting), bases)


def truncation_order(ranks: Ranks, shape: tuple[int, ...]) -> list[int]:
    """The modes to truncate: first those that shrink the tensor most for their work."""
    entries = math.prod(core_shape(ranks, shape))

    def priority(mode: int) -> tuple[bool, float]:
        rank, size = ranks[mode] or 0, shape[mode]
        probe = plan_probe(shape, mode, rank)
        # Multiplications for each entry: a small Gram matrix is no quicker than one of size 64.
        basis = 48 + 2 * probe.width if probe else min(max(size, 64), 12 * (rank + 8))
        work = basis + 2 * rank + 16
        # A projection that keeps more than a fifth has no room, so the next mode gains little.
        shrink = (1.001 - rank / size) / (1 if 5 * rank <= size else 4)
        # A mode whose rank is the product of the others loses nothing if it comes last.
        return rank * rank >= entries, work / shrink

    return sorted((n for n in reversed(range(len(shape))) if ranks[n] is not None), key=priority)


def truncated(
    operand: Operand, ranks: Ranks, accuracy: float = ACCURACY, progress: Progress | None = None
) -> Fit:
    """The sequentially truncated HOSVD at lowered ranks, sketched where that is much cheaper."""
    order = truncation_order(ranks, operand.shape)
    if wider := sketched(operand, ranks):
        return _from_sketch(operand, wider, ranks, order)
    accuracy = min(accuracy, 1e-14) if is_small(operand) else accuracy
    truncate = reported(at_ranks(ranks, accuracy), progress)
    first = probed(operand, order[0], ranks[order[0]] or 0) if accuracy and order[1:] else None
    if first is None:
        return sequential_hosvd(operand, order, truncate)
    fit = sequential_hosvd(DenseOperand.part_of(operand, first.core), order[1:], truncate)
    fit.bases[order[0]] = first.bases[order[0]]
    del first  # its core is as large as the next pass's product
    return _mended(operand, fit, order, accuracy)


def _from_sketch(operand: Operand, wider: Fit, ranks: Ranks, order: list[int]) -> Fit:
    """Truncate a sketch's core by the steps that the tensor would get in memory.

    Where ranks cut between similar components, their order and the mending both move the error.
    """
    core = DenseOperand.part_of(operand, wider.core)
    fit = sequential_hosvd(core, order, at_ranks(ranks))
    if order[1:] and plan_probe(operand.shape, order[0], ranks[order[0]] or 0):
        fit = _mended(core, fit, order, 0.0)
    return _composed(wider, fit)


def _mended(operand: Operand, fit: Fit, order: list[int], accuracy: float) -> Fit:
    """Fit the first basis again, to the others, which removes what its sketch got wrong.

    If that finds much of a component, noise had hidden it from the others too, so they follow.
    """
    for modes in (order[:1], *[[*order[1:], order[0]]] * _MOST_MENDS):
        before = lost_energy(operand, fit.core)
        fit = sweep(partial(projected, operand), fit.bases, modes, accuracy)
        lost = lost_energy(operand, fit.core)
        weakest = slice_energies(operand.backend, fit.core, order[0], len(operand.batch))[:, -1]
        if np.all(before - lost < np.maximum(0.5 * weakest, _TRIFLE * lost + 30 * operand.eps)):
            break
    return fit


def recompressed(operand: Operand, fit: Fit, ranks: Ranks) -> Fit:
    """The HOSVD of a fit's model, from its core alone. At equal ranks it is all-orthogonal."""
    return _composed(fit, truncated(DenseOperand.part_of(operand, fit.core), ranks, 0.0))


def _composed(outer: Fit, inner: Fit) -> Fit:
    """`inner`, a fit of the core of `outer`, as a fit of the tensor."""
    pairs = zip(outer.bases, inner.bases, strict=True)
    return Fit(inner.core, [small if large is None else large @ small for large, small in pairs])


def leading_vectors(operand: Operand, mode: int, rank: int) -> Array:
    """The leading left singular vectors of an unfolding, as (*batch, I_mode, rank) or narrower."""
    size = operand.shape[mode]
    rank = min(rank, size, math.prod(operand.shape) // size)
    vectors = singular_vectors(operand, mode, rank, ACCURACY / 10)
    return vectors * conj(operand.xp, column_phases(operand.xp, vectors))


def compress(operand: Operand, ranks: Ranks) -> tuple[Array, Bases]:
    """A core and orthonormal bases that hold nearly the most of the operand, in few passes."""
    fit = truncated(operand, lowered(ranks, operand.shape), 10 * ACCURACY)
    operand.forget()
    return with_fixed_signs(operand, fit)
