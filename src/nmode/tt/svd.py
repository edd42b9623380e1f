"""The TT-SVD: truncate the first unfolding, project the tensor on it, and go on with the rest.

A step that hardly shrinks the tensor would cost a pass and a copy. So the first modes are merged
until it does. The small factor U Σ of their unfolding has the same singular values and left
vectors at each of their bonds, and gives all their cores.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import numpy as np

from nmode import checks
from nmode.algebra import trains
from nmode.algebra.arrays import block_entries, blocks
from nmode.algebra.norms import squared_norm
from nmode.algebra.rounding import Budget
from nmode.algebra.subspace import Spectrum, has_spectrum, is_too_coarse, leading_subspace, spectrum
from nmode.models.info import FitInfo
from nmode.models.train import TTTensor, attainable, checked_ranks
from nmode.models.tucker import TuckerTensor
from nmode.notices import warn
from nmode.operands.base import Operand
from nmode.operands.data import read_data
from nmode.operands.dense import DenseOperand
from nmode.operands.intake import take_in, untraced
from nmode.progress import Progress
from nmode.tt.sketch import is_near_rounding, sketch_of
from nmode.tt.unfoldings import (
    Merged,
    is_matrix_view,
    is_reversed,
    merged_in_memory,
    merged_in_storage,
)
from nmode.tucker import hosvd
from nmode_backends import Array

Unfold = Callable[[int], Merged]

# Modes are merged until a step leaves at most the first share of what it reads, and the two
# together take at most the second share of the data.
_SHRINK, _MEMORY = 0.43, 0.48
# Up to this many entries, a pass costs less than the calls that merging adds.
_SMALL = 2**16
# With a target, the rank that is expected at first.
_FIRST_GUESS = 12
# Up to this many rows, in all and for each rank, all singular values cost less than some.
_FEW_ROWS, _ROWS_PER_RANK = 256, 12
# The share by which an iterated subspace may raise the squared error.
_ACCURACY = 1e-4


@untraced
def tt_svd(
    x: Any,
    ranks: int | Sequence[int] | None = None,
    *,
    max_error: float | None = None,
    progress: bool | None = None,
) -> TTTensor:
    """Compute a tensor train directly, by one truncated SVD for each bond.

    Rank k is that of the matrix whose rows run over the modes up to k. The error is at most
    √(N − 1) times that of the best train of these ranks (Oseledets, 2011). Every core but the
    last, as an (r I, r') matrix, has orthonormal columns.

    Args:
        x: A dense or out-of-core tensor without missing entries.
        ranks: One rank for all bonds, or one for each of the N − 1. Ranks that the shape does not
            allow are lowered. With `max_error` they are upper bounds.
        max_error: The relative error to reach. Each bond may take an equal share of what is left.
        progress: Whether to show a progress bar; by default, once the call has run for a while.

    Example:
        >>> import numpy as np, nmode
        >>> x = np.sin(np.linspace(0, 50, 2**12)).reshape((2,) * 12)
        >>> nmode.tt_svd(x, max_error=1e-10).ranks
        (2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2)
    """
    if ranks is None and max_error is None:
        raise ValueError("give ranks, such as ranks=10, or a target, such as max_error=0.01")
    with Progress("tt_svd", None, progress) as bar:
        data = read_data(x)
        if isinstance(data.values, TTTensor):
            raise TypeError("x is a TTTensor already; lower its ranks with x.round(...)")
        intake = take_in(data, bar)
        operand, shape = intake.operand, intake.operand.shape
        target = checks.max_error(max_error, operand.eps)
        given = checked_ranks(math.prod(shape) if ranks is None else ranks, len(shape))
        _check_complete(operand)
        stored = partial(merged_in_storage, data.values, progress=bar) if operand.streamed else None
        with operand.backend.fitting(operand.device):
            cores, error = _fit(operand, given, target, intake.tracked is None, stored)
            cores[-1] = cores[-1] * operand.xp.astype(operand.scale, operand.dtype)
    if intake.tracked is not None:
        cores = _with_gradient(intake.tracked, [core.shape[2] for core in cores])
    model = TTTensor(cores, info=FitInfo(error, True, 0), **intake.labels._asdict())
    if target is not None and error > target:
        advice = "raise it" if ranks is None else "raise or omit ranks"
        warn(f"max_error={target:g} was not met: the error is {error:.3g}; {advice}")
    return model


def _check_complete(x: Operand) -> None:
    if not (x.streamed or isinstance(x, DenseOperand)):
        raise TypeError(
            "tt_svd takes no sparse tensor; pass x.to_dense(), or use tt_als if the absent "
            "entries are unknown"
        )
    if x.missing:
        raise ValueError(
            f"x has {x.missing} missing (NaN or masked) entries, and tt_svd needs them all; "
            "use tt_als, which fits the observed ones"
        )


def _fit(
    x: Operand, ranks: list[int], target: float | None, merge: bool, stored: Unfold | None
) -> tuple[list[Array], float]:
    """The cores and their error, from a sketch if that passes its test."""
    allowed = target and (target * (1 - x.eps**0.5)) ** 2 - (3 * x.eps) ** 2
    budget = Budget(bounds := attainable(ranks, x.shape), allowed)
    if merge and (sketch := sketch_of(x, budget)):
        cores, basis = _cores_of_factor(x, sketch.factor, range(1, sketch.modes), budget)
        cores += _sweep(DenseOperand.part_of(x, sketch.project(basis)), budget, first=2)
        error = _error(x, cores, projected=not sketch.complete)
        if error <= target if target else sketch.is_faithful(basis.shape[1], error, budget.spent):
            return cores, error
    for _ in range(3):  # near the precision of the type, rounding takes a part of the target
        budget = Budget(bounds, allowed)
        cores = _sweep(x, budget, merge=merge, stored=stored)
        error = _error(x, cores)
        if not (target and allowed) or error <= target or budget.spent > allowed:
            break
        allowed = max(budget.spent - 2 * (error**2 - target**2), budget.spent / 8) * 0.9
    return cores, error


def _sweep(
    x: Operand,
    budget: Budget,
    *,
    first: int = 1,
    merge: bool = False,
    stored: Unfold | None = None,
    unseen: float = 0.0,
) -> list[Array]:
    """The cores of `x`, of which the last is what remains of it.

    Args:
        first: 2 if the first axis of `x` is a bond, and otherwise 1.
        stored: Merges the first modes of `x`, if that is not in memory.
        unseen: The energy that `x` lacks, which counts as discarded at its last bond.
    """
    xp, cores, memory = x.xp, list[Array](), _MEMORY * math.prod(x.shape)
    while len(x.shape) > first:
        unfold = stored or partial(merged_in_memory, cast(DenseOperand, x))
        if merge:
            cells = math.prod(x.shape)
            most = min(_SHRINK * cells, x.memory_budget if stored else memory - cells * bool(cores))
            most = most if most > 0 else _SHRINK * cells
            count, matrix, found = _shrinking_unfolding(x, unfold, first, budget, most)
        else:
            count, matrix = first, unfold(first)
            found = _leading(matrix.operand, budget.bounds[0], budget.share, math.inf)
        (squares, vectors), lacking = found
        lacking += unseen * (len(x.shape) == count + 1)
        if count == first:
            basis = matrix.in_c_order(vectors(budget.rank(squares, lacking)))
            cores.append(xp.reshape(basis, (-1, x.shape[first - 1], basis.shape[1])))
        else:
            values = x.backend.from_numpy(np.sqrt(np.maximum(squares, 0)), x.device)
            factor = matrix.in_c_order(vectors(len(squares))) * xp.astype(values, x.dtype)
            new, basis = _cores_of_factor(x, factor, range(first, count), budget, lacking)
            cores += new
        x, first, stored = DenseOperand.part_of(x, matrix.project(basis)), 2, None
    return [*cores, x.project([None, None])[..., None]]


def _cores_of_factor(
    x: Operand, factor: Array, later: range, budget: Budget, unseen: float = 0.0
) -> tuple[list[Array], Array]:
    """The cores of the next mode of `x` and of `later` ones, and the basis that they make."""
    xp = x.xp
    factor = xp.reshape(factor, (-1, *[x.shape[n] for n in later], factor.shape[1]))
    head, *others, _ = _sweep(DenseOperand.part_of(x, factor), budget, unseen=unseen)
    basis = trains.merged(xp, [head, *others])[0, ...]
    return [xp.reshape(head, (-1, x.shape[later.start - 1], head.shape[2])), *others], basis


def _shrinking_unfolding(
    x: Operand, unfold: Unfold, first: int, budget: Budget, most: float
) -> tuple[int, Merged, tuple[Spectrum, float]]:
    """The first unfolding that leaves at `most` so many entries, with its modes and spectrum."""
    cells, share = math.prod(x.shape), budget.share
    guess = x.shape[0] if first > 1 else _FIRST_GUESS
    for count in range(first, len(x.shape)):
        rows, bound = math.prod(x.shape[:count]), budget.bounds[count - first]
        columns = cells // rows
        last = cells <= _SMALL or count == len(x.shape) - 1 or rows * x.shape[count] >= columns * 2
        if last or (bound if share is None else min(bound, guess)) * columns <= most:
            matrix = unfold(count)
            found = _leading(matrix.operand, bound, share, guess)
            guess = Budget([bound], share).rank(found[0].squares, found[1])
            if last or guess * columns <= most:
                break
    return count, matrix, found


def _leading(x: Operand, bound: int, share: float | None, guess: float) -> tuple[Spectrum, float]:
    """Enough of the spectrum of X_(0) to choose a rank, and the energy beyond it."""
    side = min(x.shape[0], math.prod(x.shape[1:]))
    bound = min(bound, side)
    coarse = partial(is_too_coarse, bound, share, x.eps)
    rank = bound if share is None else min(bound, 1.5 * guess + 4)
    few = math.inf if is_near_rounding(share, x) else _FEW_ROWS
    while side > max(few, _ROWS_PER_RANK * rank) or not has_spectrum(x, 0):
        found, unseen = _part_of_spectrum(x, int(rank), coarse, measured=share is not None)
        if rank == bound or unseen + found.squares[-2:].sum() <= cast(float, share):
            return found, unseen
        rank = min(bound, 2 * rank)
    squares, vectors = spectrum(x, 0, coarse)
    if share is None:  # values that are only rounding would disturb the bonds before this one
        squares = squares[: max(bound, int(np.sum(squares > 16 * x.eps * squares[0])))]
    return Spectrum(squares[:side], vectors), 0.0


def _part_of_spectrum(
    x: Operand, rank: int, coarse: Callable[..., bool], measured: bool
) -> tuple[Spectrum, float]:
    """The leading part of the spectrum of X_(0), and if it is to be `measured`, what that lacks."""
    bases = [leading_subspace(x, 0, rank, _ACCURACY), *[None] * (len(x.shape) - 1)]
    core = x.project(bases)
    x.forget()
    squares, rotation = spectrum(DenseOperand.part_of(x, core), 0, coarse)
    vectors = bases[0] @ rotation(rank)
    unseen = float(x.squared_residual(TuckerTensor(core, bases))) if measured else 0.0
    return Spectrum(squares, lambda count: vectors[:, :count]), unseen


def _error(x: Operand, cores: list[Array], projected: bool = True) -> float:
    """The relative error. That of a projection follows from the norms, if they have the digits."""
    squared = float(x.energy - squared_norm(x.backend, cores[-1]))
    if projected and squared > max(3e4 * x.eps, 1e-9):
        return math.sqrt(squared)
    if not is_matrix_view(x):
        return math.sqrt(float(x.squared_residual(TTTensor(cores))))
    xp, data, gain = x.xp, cast(DenseOperand, x).data, cast(DenseOperand, x).gain
    left, right = trains.halves(xp, trains.mirrored(xp, cores) if is_reversed(x) else cores)
    left, data, total = left / gain, xp.reshape(data, (left.shape[0], -1)), 0.0
    for rows, columns in blocks(data.shape, block_entries(x.backend, data) // 4):
        residual = xp.matmul(left[rows, :], right[:, columns])
        residual -= data[rows, columns]
        total = total + squared_norm(x.backend, residual)
    return math.sqrt(float(total)) * float(xp.abs(gain))


def _with_gradient(x: Array, ranks: list[int]) -> list[Array]:
    """The cores as functions of `x`. Each step is a Tucker fit of one mode, which has one."""
    cores, rest, rank = [], x, 1
    for size, following in zip(x.shape[:-1], ranks, strict=False):
        step = hosvd(rest.reshape(rank * size, -1), (following, None), progress=False)
        cores.append(cast(Array, step.factors[0]).reshape(rank, size, following))
        rest, rank = step.core, following
    return [*cores, rest.reshape(rank, -1, 1)]
