"""What a CP fit minimizes: the data, the constraints and the normal equations they give.

Throughout this package factors are rank-first, (..., R, I_n), and carry the weights.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from operator import mul
from typing import Self, cast

import numpy as np

from nmode.algebra.arrays import conj, nonzero_or_one, real, real_dot
from nmode.constraints.base import Constraint
from nmode.constraints.carrier import Shares
from nmode.constraints.combination import Combination
from nmode.fitting.blocks import Equations
from nmode.models.cp import CPTensor
from nmode.operands.base import Operand, slice_shares
from nmode_backends import Array


@dataclass(frozen=True)
class Problem:
    """Minimize |operand - [[factors]]|^2 + ridge * (the free factors' squared norms).

    Attributes:
        free: The modes that are fitted.
        ridge: The penalty for each item, in the operand's units, or None.
        strength: What the squared error is multiplied by and added to the ridge, or None. Sweeps
            that each hold that ridge fixed lower log(squared error) + strength * squared norms.
        bases: If the operand is a Tucker core and the factors are those of the data, its bases.
        constraints: Those of the modes that have more than `nonnegative`. Since they may fix a
            factor's scale, the ridge then counts each component as if it were balanced.
        support: For some modes, 0 at the entries that are held at zero and 1 elsewhere.
        centering: For some modes c, (..., 1, 1), such that the ridge weighs |a|^2 - c |sum(a)|^2
            of each column a. It then draws the rows towards their mean.
    """

    operand: Operand
    free: Sequence[int]
    nonnegative: Sequence[int] = ()
    ridge: Array | None = None
    strength: Array | None = None
    bases: Sequence[Array | None] = ()
    constraints: Mapping[int, Combination] = field(default_factory=dict)
    support: Mapping[int, Array] = field(default_factory=dict)
    centering: Mapping[int, Array] = field(default_factory=dict)

    @property
    def scalable(self) -> list[int]:
        """The free modes whose columns may be rescaled."""
        held = [mode for mode, each in self.constraints.items() if each.rescaling == "none"]
        return [mode for mode in self.free if mode not in held]

    def ordered(self) -> Self:
        """The same problem, with the `scalable` modes first in `free`."""
        return replace(self, free=list(dict.fromkeys([*self.scalable, *self.free])))

    @property
    def shares(self) -> Shares | None:
        """The constraints of the first free mode, if they hold the weights."""
        first = self.constraints.get(self.free[0])
        return first if isinstance(first, Shares) else None

    def holding(self, weights: Array) -> Self:
        """The problem whose `shares` have these weights, (..., 1, R)."""
        first = Shares(cast(Shares, self.shares).own, weights)
        return replace(self, constraints={**self.constraints, self.free[0]: first})

    @property
    def guessed(self) -> Sequence[int]:
        """The factors that a sweep starts from. Least squares discards the first free one."""
        return self.free[0 if self.nonnegative or self.constraints else 1 :]

    @property
    def is_scale_free(self) -> bool:
        """Whether penalties count whole components, so that `seen_from` gives each mode's ridge."""
        return bool(self.constraints)

    @property
    def is_dense(self) -> bool:
        """Whether a pass costs as much as the cells, so that Gram matrices are cheap beside it."""
        return self.operand.pass_cost >= math.prod(self.operand.shape)

    @cached_property
    def observed_share(self) -> float:
        """The share of the cells that were observed."""
        cells = math.prod((*self.operand.batch, *self.operand.shape))
        return max(cells - self.operand.missing, 1) / cells

    @cached_property
    def observed_shares(self) -> np.ndarray:
        """The same for each tensor."""
        operand = self.operand
        if not (operand.batch and operand.missing):
            return np.full(operand.batch, self.observed_share)
        shares = slice_shares(operand, [0]).mean(axis=-1)
        return np.asarray(np.maximum(shares, 1 / math.prod(operand.shape)))

    def equations(self, factors: list[Array], modes: Sequence[int]) -> Iterator[Equations]:
        """Yield the equations of each mode, from `factors` as they are by then."""
        grams, mttkrps = self.operand.normal_matrices, self.operand.mttkrps
        mttkrps = self._through_bases if self.bases else mttkrps
        return map(Equations, grams(factors, modes), mttkrps(factors, modes))

    def _through_bases(self, factors: Sequence[Array], modes: Sequence[int]) -> Iterator[Array]:
        xp = self.operand.xp

        def inside(n: int) -> Array:
            return factors[n] if self.bases[n] is None else factors[n] @ conj(xp, self.bases[n])

        small = [inside(n) for n in range(len(factors))]
        for n, mttkrp in zip(modes, self.operand.mttkrps(small, modes), strict=True):
            yield mttkrp if (basis := self.bases[n]) is None else mttkrp @ basis.mT
            small[n] = inside(n)

    def squared_error(self, equations: Equations, factor: Array) -> Array:
        """|x|^2 - 2 <x, model> + |model|^2, which the last mode's equations give for free."""
        xp, energy = self.operand.xp, self.operand.energy
        doubled = equations.plus_product(equations.mttkrp, equations.gram, factor, -1, copies=2)
        terms = real(xp, conj(xp, factor) * doubled)
        # A wild step can cancel to a large negative number, which must not pass for a small error.
        return xp.abs(energy - xp.sum(terms, axis=(-2, -1), dtype=energy.dtype))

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
        if not self.is_penalized:
            return squared_error
        xp, penalties = self.operand.xp, []
        squares = self._ridged_squares(factors) if self._has_ridge else None
        if self.constraints:
            parts = self._penalties(factors, self._lengths(factors))
            penalties = [xp.sum(values, axis=-1) for _, values in parts]
        if self.strength is not None:
            squared_error = squared_error * xp.exp(xp.clip(self.strength * squares, max=50.0))
        if self.ridge is not None:
            squared_error = squared_error + self.ridge * squares
        return sum(penalties, squared_error)

    def _ridged_squares(self, factors: Sequence[Array]) -> Array:
        """What the ridge multiplies."""
        xp = self.operand.xp
        if self.is_scale_free:
            return len(self.free) * xp.sum(self._balanced_squares(self._lengths(factors)), axis=-1)
        return sum(real_dot(xp, factors[n], self.centered(n, factors[n]), 2) for n in self.free)

    def centered(self, mode: int, rows: Array) -> Array:
        """The rows less what the ridge draws them towards: half the gradient of what it weighs."""
        if mode not in self.centering:
            return rows
        return rows - self.centering[mode] * self.operand.xp.sum(rows, axis=-1, keepdims=True)

    @property
    def is_penalized(self) -> bool:
        """Whether the objective is more than the squared error."""
        return self._has_ridge or any(each.penalties for each in self.constraints.values())

    @property
    def _has_ridge(self) -> bool:
        return self.ridge is not None or self.strength is not None

    def seen_from(self, mode: int, factors: Sequence[Array]) -> tuple[Array, Array]:
        """For each component: the ridge that the penalties put on this mode, and its other size.

        A penalty that grows as a column's length to a power up to 2 lies below such a ridge.
        """
        xp, lengths = self.operand.xp, self._lengths(factors)
        pull = sum(
            (degree / 2 * p for degree, p in self._penalties(factors, lengths, but=mode)),
            lengths[mode] * 0,
        )
        if self.ridge is not None:
            pull = pull + self.ridge[..., None] * self._balanced_squares(lengths)
        return pull / nonzero_or_one(xp, lengths[mode] ** 2), self._sizes(lengths, mode)

    def _lengths(self, factors: Sequence[Array]) -> list[Array]:
        xp = self.operand.xp
        return [xp.sqrt(real_dot(xp, rows, rows)) for rows in factors]

    def _balanced_squares(self, lengths: list[Array]) -> Array:
        return math.prod(lengths[n] for n in self.free) ** (2 / len(self.free))

    def _sizes(self, lengths: list[Array], mode: int) -> Array:
        """The norm of each component on the observed entries, over that of its column."""
        sizes: Array = math.prod(part for n, part in enumerate(lengths) if n != mode)
        if not self.operand.missing:
            return sizes
        shares = np.sqrt(self.observed_shares)[..., None]
        return sizes * self.operand.backend.from_numpy(shares, sizes.device, sizes.dtype)

    def _penalties(
        self, factors: Sequence[Array], lengths: list[Array], but: int | None = None
    ) -> Iterator[tuple[int, Array]]:
        """The degree and the value for each component of every penalty, `but` for one mode's."""
        for n, each in self.constraints.items():
            for part in each.penalties if n != but else ():
                sizes = self._sizes(lengths, n) ** part.degree
                yield part.degree, self._penalty(n, part, factors[n]) * sizes

    def _penalty(self, mode: int, part: Constraint, rows: Array) -> Array:
        return part.penalty(rows.mT)

    def at(self, squared_error: Array) -> Self:
        """The problem whose ridge is fixed at its value for this error."""
        if self.strength is None:
            return self
        ridge = self.strength * self.operand.xp.astype(squared_error, self.strength.dtype)
        ridge = ridge if self.ridge is None else ridge + self.ridge
        return replace(self, ridge=ridge, strength=None)

    def unpenalized(self) -> Self:
        """The problem without any ridge."""
        return replace(self, ridge=None, strength=None)

    def on(self, operand: Operand) -> "Problem":
        """The same problem on a stand-in for the data."""
        return self if operand is self.operand else replace(self, operand=operand)

    def take(self, items: Array) -> "Problem":
        """The problem for some of the items."""

        def taken(values: Array, own_axes: int = 0) -> Array:
            shared = values is None or values.ndim == own_axes
            return values if shared else self.operand.xp.take(values, items, axis=0)

        ridge, strength = taken(self.ridge), taken(self.strength)
        bases = [taken(basis, 2) for basis in self.bases]
        operand = self.operand.take(items)
        part = replace(self, operand=operand, ridge=ridge, strength=strength, bases=bases)
        support, centering = (
            {n: taken(values, 2) for n, values in by_mode.items()}
            for by_mode in (self.support, self.centering)
        )
        part = replace(part, support=support, centering=centering)
        return part.holding(taken(self.shares.held, 2)) if self.shares else part
