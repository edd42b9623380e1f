"""A start for a large tensor from two passes of narrow matmuls, with tests of its own.

Contracting the longest mode with a few random vectors gives a sketch whose Gram matrices are, on
average, those of the tensor. It cannot rank components of similar weight, so its bases keep all of
those, and the tensor projected on them decides. There is no start unless
- each spectrum of the sketch falls far below its last wanted value, which noise prevents, and
- the tensor holds no more outside the bases than the sketch did.
"""

import math
import sys
from typing import NamedTuple

import numpy as np

from nmode.algebra.arrays import Bases, only
from nmode.algebra.subspace import leading_subspace, random_columns, spectrum, tails
from nmode.fitting.driver import Stopping
from nmode.operands.base import Operand
from nmode.operands.dense import DenseOperand
from nmode.operands.in_memory import in_memory_operand
from nmode.tucker.plan import (
    DISTORTION,
    ROUGH,
    Ranks,
    capped,
    lowered,
    sketch_shape,
    truncation_order,
)
from nmode.tucker.point import (
    Point,
    lost_squares,
    noise_level,
    projected,
    projected_entries,
    slice_energies,
    with_fixed_signs,
)
from nmode.tucker.textbook import Start, Sweeps, hosvd_start, sequential_hosvd, swept, to_ranks
from nmode_backends import Array


class _Range(NamedTuple):
    """Bases from a sketch, the energy that they miss of it, and a `Start.contraction`."""

    bases: Bases
    missed: np.ndarray
    contraction: float


def sketched(operand: Operand, ranks: Ranks, accuracy: float, spare: bool = True) -> Start | None:
    """The start, or None if it fails a test or, unless `spare`, needs columns beyond `ranks`."""
    if not (shape := sketch_shape(operand, ranks)):
        return None
    order, (long, width) = truncation_order(ranks, operand.shape), shape
    modes, careful = [mode for mode in order if mode != long], accuracy < ROUGH
    if not (found := _range(operand, ranks, modes, long, width, spare, careful)):
        return None
    y = projected(operand, found.bases)
    wide = [mode for mode in order if mode == long or y.shape[mode] != ranks[mode]]
    inner = sequential_hosvd(y, wide, to_ranks(ranks, accuracy), math.inf)
    fit = inner.within(Point(None, found.bases))

    # A component that should have been kept would show as energy that the sketch did not see.
    whole = Point(y.project([None] * len(ranks)), found.bases)
    weakest = _last_kept(operand, whole if len(wide) > 1 else fit, ranks)
    exact = careful and bool(np.any(weakest < noise_level(operand)))
    lost, rounding = lost_squares(operand, fit, exact)
    if exact:
        outside = lost - operand.backend.to_numpy(y.squared_residual(inner.model()))
    else:
        outside = lost_squares(operand, whole)[0]
    if np.any(outside - found.missed > weakest / 2 + rounding):
        return None
    return Start(fit, "sketch", long, found.contraction, np.sqrt(lost) if exact else None)


def finished(operand: Operand, start: Start, accuracy: float) -> Start:
    """A sketched start, swept until the next sweep would gain under `accuracy` of the error."""
    # The sweeps only have to fetch what lay outside the spare columns, and so below their gap.
    start = start._replace(contraction=min(start.contraction, 1 / DISTORTION))
    exact = start.errors is not None
    solver = Sweeps(operand, start, accuracy, exact)
    fit, errors = swept(operand, solver, Stopping(accuracy, sys.maxsize, floor=30 * operand.eps))
    return Start(fit, start.route, errors=errors if exact else None)


def from_sketch(operand: Operand, ranks: Ranks, accuracy: float, spare: bool) -> Start | None:
    """The `finished` start, if there is a `sketched` one."""
    start = sketched(operand, ranks, accuracy, spare)
    return start and finished(operand, start, accuracy)


def rough_hosvd(operand: Operand, ranks: Ranks) -> Point:
    """The sequential HOSVD at lowered ranks, or a model as good that is much cheaper to find."""
    start = from_sketch(operand, ranks, ROUGH, spare=True)
    return (start or hosvd_start(operand, ranks, ROUGH)).fit


def compress(operand: Operand, ranks: Ranks, enough: int | None = None) -> tuple[Array, Bases]:
    """A core and orthonormal bases that hold nearly the most of the operand, in few passes.

    The bases have only `enough` columns if a sketch shows a gap after that many.
    """
    start, ranks = None, lowered(ranks, operand.shape)
    if enough:
        start = from_sketch(operand, capped(ranks, enough, operand.shape), ROUGH, spare=False)
    fit = start.fit if start else rough_hosvd(operand, ranks)
    operand.forget()
    return with_fixed_signs(operand, fit)


def ranks_at_gaps(operand: Operand, bounds: Ranks, target: float) -> Ranks | None:
    """Ranks at the last gap of each spectrum, if a sketch shows one with under `target` left."""
    if not (shape := sketch_shape(operand, capped(bounds, 1, operand.shape))):
        return None
    (long, width), ndim, rng = shape, len(bounds), np.random.default_rng(0)
    bases: Bases = [None] * ndim
    others = [mode for mode in truncation_order(bounds, operand.shape) if mode != long]
    embedding = only(_embedding(operand, rng, long, width), long, ndim)
    # The sketch gives the bases of the other modes, and the tensor on those gives the last.
    for used, modes in (embedding, others), (bases, [long]):
        if projected_entries(operand, used) > operand.memory_budget:
            return None
        x = projected(operand, used)
        for mode in modes:
            squares, vectors = spectrum(x, mode, lambda _: False)
            if not (rank := _last_gap(squares, bounds[mode] or 0, target, x.eps)):
                return None
            bases[mode] = vectors(rank)
    return lowered(Point(None, bases).ranks, operand.shape)


def _last_gap(squares: np.ndarray, bound: int, target: float, eps: float) -> int:
    """The highest rank in the spectra's first half with a gap and under `target` after it, or 0."""
    squares = squares.reshape(-1, squares.shape[-1])
    most = min(bound, squares.shape[1] // 2)
    after = np.maximum(squares[:, 1 : most + 1], DISTORTION * eps * squares[:, :1])
    is_cut = (DISTORTION * after < squares[:, :most]) & (tails(squares)[:, :most] < target**2)
    return int(np.max(1 + np.flatnonzero(is_cut.all(axis=0)), initial=0))


def _last_kept(operand: Operand, fit: Point, ranks: Ranks) -> np.ndarray:
    """For each item, the least energy of a slice of the core that is among its mode's `ranks`."""
    weakest = np.ones(math.prod(operand.batch))
    for mode in fit.narrow_modes:
        squares = np.sort(slice_energies(operand.backend, fit.core, mode, len(operand.batch)))
        weakest = np.minimum(weakest, squares[:, -(ranks[mode] or 0)])
    return weakest.reshape(operand.batch)


def _range(
    operand: Operand,
    ranks: Ranks,
    modes: list[int],
    long: int,
    width: int,
    spare: bool,
    exact: bool,
) -> _Range | None:
    """The sequential HOSVD of a sketch along `modes`, each cut at a gap.

    What an error in one basis does to the others goes through the components that were dropped,
    so each sweep shrinks it by the ratios of the squared singular values at the cuts.
    """
    backend, ndim, rng = operand.backend, len(ranks), np.random.default_rng(0)
    x, unit, missed, contraction = operand, np.ones(operand.batch), np.zeros(operand.batch), 0.0
    bases: Bases = [None] * ndim
    waiting = only(_embedding(operand, rng, long, width), long, ndim)
    for mode in modes:
        # A sketch that is over the budget contracts more modes, and then serves only this one.
        used = list(waiting)
        for n in sorted(range(ndim), key=x.shape.__getitem__, reverse=True):
            excess = projected_entries(x, used) / operand.memory_budget
            if excess > 1 and n != mode and used[n] is None and x.shape[n] > width:
                used[n] = _embedding(x, rng, n, max(width, int(x.shape[n] / excess)))
        values = x.project(used)
        x.forget()
        if exact and operand.missing:  # only a rough start may take the holes for zeros
            return None
        sketch = in_memory_operand(backend, values, (), len(operand.batch))
        if not (cut := _cut_at_gap(sketch, mode, ranks[mode] or 0, spare)):
            return None
        basis, core, ratio = cut
        energy = unit * backend.to_numpy(sketch.scale) ** 2
        missed = (
            missed + energy * lost_squares(sketch, Point(core, only(basis, mode, ndim)), exact)[0]
        )
        contraction += ratio
        reusable = all(a is b for a, b in zip(used, waiting, strict=True))
        bases[mode] = waiting[mode] = basis
        if reusable:
            x, unit, waiting = DenseOperand.part_of(sketch, core), energy, [None] * ndim
    return _Range(bases, missed, min(contraction, 1.0))


def _embedding(x: Operand, rng: np.random.Generator, mode: int, width: int) -> Array:
    """Random vectors, contracted with which a tensor keeps its norm on average."""
    return random_columns(x, rng, x.shape[mode], width) * math.sqrt(x.shape[mode] / width)


def _cut_at_gap(x: Operand, mode: int, rank: int, spare: bool) -> tuple[Array, Array, float] | None:
    """A basis for `rank` components and all that may be as strong as the last, if those are few.

    Returns:
        The basis, `x` projected on it, and the ratio of the energies after and before `rank`.
    """
    size, ndim = x.shape[mode], len(x.shape)
    for most in sorted({rank, max(rank, min(2 * rank + 8, size // 4) * spare)}):
        if 2 * most > math.prod(x.shape) // size:  # too few columns to show a gap
            return None
        vectors = leading_subspace(x, mode, min(most + 1, size), ROUGH)
        core = x.project(only(vectors, mode, ndim))
        squares = slice_energies(x.backend, core, mode, len(x.batch))
        last = np.maximum(squares[:, rank - 1 : rank], DISTORTION * (30 * x.eps) ** 2)
        ratios = squares[:, rank:] / last
        if (width := rank + int(np.sum(ratios > 1 / DISTORTION, axis=1).max())) <= most:
            kept = (..., slice(width), *[slice(None)] * (ndim - mode - 1))
            return vectors[..., :width], core[kept], float(ratios.max(initial=0))
    return None
