"""The arguments of a fit that restrict its factors, and their checks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nmode import checks
from nmode.algebra.arrays import is_complex
from nmode.constraints.carrier import with_carrier
from nmode.constraints.combination import ByMode, Combination, check_compatible, combinations
from nmode.operands.base import Operand


class Constraints(NamedTuple):
    """A user's restrictions on the factors, named as `FitInfo` records them."""

    nonnegative: tuple[int, ...] = ()
    ridge: Any = 0.0  # None lets the fit choose
    fixed_modes: tuple[int, ...] = ()
    constraints: ByMode = ()

    @classmethod
    def checked(
        cls,
        operand: Operand,
        nonnegative: Any,
        ridge: Any,
        fixed: Any,
        names: Any = None,
        constraints: ByMode = (),
        ndim: int = 0,
    ) -> "Constraints":
        """The constraints that these arguments of `cp_als` ask for, of modes with these names."""
        ndim = ndim or len(operand.shape)  # a model may have more modes than its operand
        fixed = checks.modes(fixed, ndim, "fixed_modes", names)
        if len(fixed) == ndim:
            raise ValueError(f"fixed_modes must leave a mode to fit, got all {ndim}")
        if isinstance(nonnegative, bool | np.bool):
            nonnegative = range(ndim if nonnegative else 0)
        nonnegative = set(checks.modes(nonnegative, ndim, "nonnegative", names))
        nonnegative |= {n for n, parts in enumerate(constraints) if Combination(parts).nonnegative}
        if (nonnegative or constraints) and is_complex(operand.xp, operand.dtype):
            what = "constraints need" if constraints else "nonnegative needs"
            raise ValueError(f"{what} real data, got x of type {operand.dtype}")
        if both := [n for n in fixed if constraints and constraints[n]]:
            raise ValueError(f"mode {both[0]} is in fixed_modes, and so can have no constraints")
        ridge = None if ridge is None else checks.non_negative(ridge, "ridge")
        free_nonnegative = tuple(sorted(nonnegative - set(fixed)))
        return cls(free_nonnegative, ridge, tuple(sorted(fixed)), constraints)

    def combinations(self) -> dict[int, Combination]:
        """The constraints of the modes that have more than signs constrained."""
        if not self.constraints:
            return {}
        combined = combinations(self.constraints, self.nonnegative)
        combined = {mode: each for mode, each in combined.items() if not each.is_plain}
        return with_carrier(combined, self.free_modes(len(self.constraints)))

    def check_feasible(self, operand: Operand, rank: int, shape: Sequence[int] = ()) -> None:
        """Raise unless a model of this rank, and of `shape` or the operand's, can meet them all."""
        for mode, parts in enumerate(self.constraints):
            size = (shape or operand.shape)[mode]
            like = operand.xp.empty((size, rank), dtype=operand.dtype, device=operand.device)
            check_compatible(Combination(parts, mode in self.nonnegative), like, mode)

    def free_modes(self, ndim: int) -> list[int]:
        """The modes that are fitted."""
        return [mode for mode in range(ndim) if mode not in self.fixed_modes]
