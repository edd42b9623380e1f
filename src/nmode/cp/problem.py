"""What a CP fit minimizes: the data, the constraints and the normal equations they give.

Throughout this package factors are rank-first, (..., R, I_n), and carry the weights.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from operator import mul
from typing import Any, NamedTuple

import numpy as np

from nmode import checks
from nmode.algebra.arrays import is_complex, real, real_dot
from nmode.models.cp import CPTensor
from nmode.operands.base import Operand
from nmode_backends import Array, backend_of

_LONG = 2048


class Constraints(NamedTuple):
    """A user's restrictions on the factors, named as `FitInfo` records them."""

    nonnegative: tuple[int, ...] = ()
    ridge: float = 0.0
    fixed_modes: tuple[int, ...] = ()

    @classmethod
    def checked(cls, operand: Operand, nonnegative: Any, ridge: Any, fixed: Any) -> "Constraints":
        """The constraints that these arguments of `cp_als` ask for."""
        ndim = len(operand.shape)
        fixed = checks.modes(fixed, ndim, "fixed_modes")
        if len(fixed) == ndim:
            raise ValueError(f"fixed_modes must leave a mode to fit, got all {ndim}")
        if isinstance(nonnegative, bool | np.bool):
            nonnegative = range(ndim if nonnegative else 0)
        elif not isinstance(nonnegative, Iterable):  # 1 could mean True, or mode 1
            raise TypeError(
                f"nonnegative must be True, False or a list of modes, got {nonnegative!r}"
            )
        nonnegative = checks.modes(nonnegative, ndim, "nonnegative")
        if nonnegative and is_complex(operand.xp, operand.dtype):
            raise ValueError(f"nonnegative needs real data, got x of type {operand.dtype}")
        free_nonnegative = tuple(sorted(set(nonnegative) - set(fixed)))
        return cls(free_nonnegative, checks.non_negative(ridge, "ridge"), tuple(sorted(fixed)))

    def free_modes(self, ndim: int) -> list[int]:
        """The modes that are fitted."""
        return [mode for mode in range(ndim) if mode not in self.fixed_modes]


class Equations(NamedTuple):
    """The normal equations `gram @ factor = mttkrp` of one mode.

    With missing entries each row of the mode has its own matrix, and `gram` is (..., I, R, R).
    """

    gram: Array
    mttkrp: Array

    @property
    def by_row(self) -> bool:
        """Whether each row has its own matrix."""
        return bool(self.gram.ndim > self.mttkrp.ndim)

    @property
    def is_long(self) -> bool:
        """Whether a pass over the factor costs far more than all work on the one matrix."""
        return bool(self.mttkrp.shape[-1] > _LONG) and not self.by_row

    def residual(self, factor: Array) -> Array:
        """`mttkrp - gram @ factor`, the direction of steepest descent."""
        return self.mttkrp - self.product(self.gram, factor)

    def product(self, matrix: Array, rows: Array) -> Array:
        """`times`, in the layout of a long `mttkrp`: a sum of two layouts takes thrice as long."""
        if self.is_long and not backend_of(rows).is_contiguous(self.mttkrp):
            return (rows.mT @ matrix.mT).mT
        return times(matrix, rows)


def times(gram: Array, factor: Array) -> Array:
    """`gram @ factor`, with one matrix or one for each row."""
    if gram.ndim > factor.ndim:
        return (gram @ factor.mT[..., None])[..., 0].mT
    return gram @ factor


@dataclass(frozen=True)
class Problem:
    """Minimize |operand - [[factors]]|^2 + ridge * (the free factors' squared norms).

    Attributes:
        free: The modes that are fitted.
        ridge: The penalty for each tensor, in the operand's units, or None.
    """

    operand: Operand
    free: Sequence[int]
    nonnegative: Sequence[int] = ()
    ridge: Array | None = None

    @property
    def is_dense(self) -> bool:
        """Whether a pass costs as much as the cells, so that Gram matrices are cheap beside it."""
        return self.operand.pass_cost >= math.prod(self.operand.shape)

    @cached_property
    def observed_share(self) -> float:
        """The share of the cells that were observed."""
        cells = math.prod((*self.operand.batch, *self.operand.shape))
        return max(cells - self.operand.missing, 1) / cells

    def equations(self, factors: list[Array], modes: Sequence[int]) -> Iterator[Equations]:
        """Yield the equations of each mode, from `factors` as they are by then."""
        grams, mttkrps = self.operand.normal_matrices, self.operand.mttkrps
        return map(Equations, grams(factors, modes), mttkrps(factors, modes))

    def squared_error(self, equations: Equations, factor: Array) -> Array:
        """|x|^2 - 2 <x, model> + |model|^2, which the last mode's equations give for free."""
        xp, energy = self.operand.xp, self.operand.energy
        terms = real_dot(xp, factor, equations.mttkrp + equations.residual(factor))
        # A wild step can cancel to a large negative number, which must not pass for a small error.
        return xp.abs(energy - xp.sum(terms, axis=-1, dtype=energy.dtype))

    def squared_residual(self, factors: Sequence[Array]) -> Array:
        """The same with all its digits, at the cost of a pass over the data."""
        return self.operand.squared_residual(CPTensor(None, [factor.mT for factor in factors]))

    def squared_weights(self, factors: Sequence[Array]) -> Array:
        """The components' squared norms on observed entries, summed: what cancels in an error."""
        xp, wide = self.operand.xp, self.operand.energy.dtype
        squares = xp.linalg.diagonal(real(xp, reduce(mul, self.operand.factor_grams(factors))))
        return xp.sum(squares, axis=-1, dtype=wide) * self.observed_share

    def objective(self, squared_error: Array, factors: Sequence[Array]) -> Array:
        """The squared error plus the penalty."""
        if self.ridge is None:
            return squared_error
        xp = self.operand.xp
        squares = sum(real_dot(xp, factors[n], factors[n], axes=2) for n in self.free)
        return squared_error + self.ridge * squares

    def on(self, operand: Operand) -> "Problem":
        """The same problem on a stand-in for the data."""
        return self if operand is self.operand else replace(self, operand=operand)

    def take(self, items: Array) -> "Problem":
        """The problem for some of the items."""
        ridge = self.ridge
        if ridge is not None and self.operand.batch:
            ridge = self.operand.xp.take(ridge, items, axis=0)
        return replace(self, operand=self.operand.take(items), ridge=ridge)
