"""The three algorithms, as De Lathauwer et al. (2000) and Vannieuwenhoven et al. (2012) give them.

`x.project(bases)` is x ×_0 U_0^H ×_1 U_1^H ..., without the modes whose basis is None, and
`projected` is the same tensor as an operand. `Sweeps` hands HOOI to the driver.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from nmode.algebra.arrays import Bases, adjoint, only, without
from nmode.algebra.subspace import leading_subspace, needs_qr, orthonormal
from nmode.fitting.driver import Solver, State, Stopping, iterate_unseen
from nmode.operands.base import Operand
from nmode.operands.dense import DenseOperand
from nmode.tucker.plan import Ranks, Route, is_small, largest_projection, truncation_order
from nmode.tucker.point import (
    Measured,
    Point,
    lost_squares,
    noise_level,
    projected,
    projected_entries,
)
from nmode_backends import Array

# Gives the leading left singular vectors of a tensor's unfolding, and decides how many.
Leading = Callable[[Operand, int], Array]


def to_ranks(ranks: Sequence[int | None], accuracy: float = 0.0) -> Leading:
    """The leading vectors at fixed ranks, to the `accuracy` of `leading_subspace`."""
    return lambda x, mode: leading_subspace(x, mode, ranks[mode] or 0, accuracy)


def classic_hosvd(x: Operand, modes: Sequence[int], leading: Leading) -> Point:
    """Take the basis of each of `modes` from the whole tensor."""
    bases: Bases = [None] * len(x.shape)
    for mode in modes:
        bases[mode] = leading(x, mode)
    return Point(x.project(bases), bases)


def sequential_hosvd(x: Operand, modes: Sequence[int], leading: Leading, budget: float) -> Point:
    """Take each basis from the tensor projected on those before it.

    A projection of more than `budget` entries waits, and is made together with the next.
    """
    bases: Bases = [None] * len(x.shape)
    waiting = list(bases)
    for mode in modes:
        bases[mode] = waiting[mode] = leading(x, mode)
        if mode != modes[-1] and projected_entries(x, waiting) <= budget:
            x, waiting = projected(x, waiting), [None] * len(bases)
    return Point(x.project(waiting), bases)


def hooi_sweep(
    project: Callable[[Bases], Operand], bases: Bases, modes: Sequence[int], accuracy: float
) -> Point:
    """Replace the basis of each of `modes` by the best one for the others, and find the core.

    Args:
        project: Gives the tensor projected on some bases, which is all that HOOI needs of it.
        accuracy: The share of the squared error that a basis may leave to later sweeps.
    """
    bases = list(bases)
    for mode in modes:
        old: Array = bases[mode]
        y = project(without(bases, mode))
        bases[mode] = leading_subspace(y, mode, old.shape[-1], accuracy, guess=old)
        if mode != modes[-1]:
            del y  # so that two of them are never held
    return Point(y.project(only(bases[mode], mode, len(bases))), bases)


def recompressed(operand: Operand, fit: Point, ranks: Ranks) -> Point:
    """The HOSVD of a fit's model, from its core alone. At equal ranks it is all-orthogonal."""
    core = DenseOperand.part_of(operand, fit.core)
    return classic_hosvd(core, fit.modes, to_ranks(ranks)).within(fit)


class Start(NamedTuple):
    """A fit to sweep from, and what its maker knows that saves work.

    Attributes:
        fresh: A mode whose basis is already the best for the others. Sweeps go on from there.
        contraction: A bound, from gaps in the spectra, on the gain of a sweep over that of the one
            before it. It spares the sweep that only confirms that nothing is left to gain.
        errors: The errors, if they have been taken from the residual because norms are too coarse.
        swept: Whether `fit` has had the first sweep already. `errors` are then those before it.
    """

    fit: Point
    route: Route = "hosvd"
    fresh: int | None = None
    contraction: float = 1.0
    errors: np.ndarray | None = None
    swept: bool = False

    @property
    def modes(self) -> list[int]:
        """The order of a sweep."""
        return sorted(self.fit.narrow_modes, key=lambda mode: mode < (self.fresh or 0))

    @property
    def first_modes(self) -> list[int]:
        """Those of the first sweep."""
        stale = [mode for mode in self.modes if mode != self.fresh]
        return [] if self.swept else stale or self.modes


def hosvd_start(
    operand: Operand,
    ranks: Ranks,
    accuracy: float,
    shown: Callable[[Leading], Leading] | None = None,
) -> Start:
    """The sequential HOSVD at lowered ranks, with zeros in any holes."""
    order, small = truncation_order(ranks, operand.shape), is_small(operand)
    leading = to_ranks(ranks, 1e-14 if small else accuracy)
    fit = sequential_hosvd(
        operand, order, shown(leading) if shown else leading, largest_projection(operand)
    )
    narrowed = [mode for mode in order if ranks[mode] != operand.shape[mode]]
    return Start(fit, "hosvd", narrowed[-1] if small and narrowed else None)


def power_step(x: Operand, bases: Bases, mode: int) -> Start | None:
    """Replace the only narrow basis U by that of X Xᴴ U; None if squares would lose its digits."""
    backend, bases = x.backend, list(bases)
    old: Array = bases[mode]
    image = x.gram_product(mode, old)
    squares = backend.to_numpy(x.xp.linalg.eigvalsh(adjoint(x.xp, old) @ image))[..., ::-1]
    lost = backend.to_numpy(x.energy) - squares.sum(axis=-1, dtype=np.float64)
    if np.any(lost < noise_level(x, rough=True)) or needs_qr(old.shape[-1], x.eps, squares):
        return None
    bases[mode] = orthonormal(backend, image)
    return Start(Point(x.project(bases), bases), "model", errors=np.sqrt(lost), swept=True)


class Sweeps:
    """Sweeps over complete data, each to the `accuracy` of `hooi_sweep`.

    Args:
        exact: Whether errors that are too small for norms to give may take a pass over the data.
    """

    interval = 1  # each eigendecomposition waits for the device anyway

    def __init__(self, operand: Operand, start: Start, accuracy: float, exact: bool = True) -> None:
        self.operand, self.accuracy, self.exact = operand, accuracy, exact
        self.fit, self.contraction = start.fit, start.contraction
        self.modes, self.due = start.modes, start.first_modes
        self.errors = self._errors() if start.errors is None else start.errors

    def _errors(self) -> np.ndarray:
        squares, _ = lost_squares(self.operand, self.fit, self.exact)
        return np.asarray(np.sqrt(squares), np.float64)

    def advance(self, sweeps: int) -> tuple[np.ndarray, np.ndarray]:
        operand, before = self.operand, self.errors
        if self.modes:
            project = partial(projected, operand)
            if self.due:
                self.fit = hooi_sweep(project, self.fit.bases, self.due, self.accuracy)
            self.errors, self.due = self._errors(), self.modes
        # Rounding in errors that come from norms must not pass for improvement.
        from_norms = (before**2 > noise_level(operand, rough=True)) | (not self.exact)
        least = np.maximum(before**2 - 3 * operand.eps * from_norms, 0)
        drops = self.contraction * (np.sqrt(least) - self.errors)
        gains = drops / np.maximum(self.errors, operand.eps)
        return self.errors.reshape(1, -1), gains.reshape(-1)

    def state(self) -> State:
        return self.fit.state()

    def keep(self, items: Array) -> None:
        self.operand, self.fit = self.operand.take(items), self.fit.take(self.operand.xp, items)
        self.errors = self.errors[self.operand.backend.to_numpy(items)]


def swept(operand: Operand, solver: Solver, stopping: Stopping) -> Measured:
    """The end of sweeps that belong to a start, and so are neither shown nor counted."""
    (core, *bases), errors = iterate_unseen(solver, stopping, math.prod(operand.batch))
    return Point(core, bases), errors.reshape(operand.batch)
