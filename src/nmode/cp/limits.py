"""The arguments of a fit that restrict its factors, and their checks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nmode import checks
from nmode.algebra.arrays import is_complex
from nmode.constraints.carrier import Shares, with_carrier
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
        return with_carrier(combined, self.fixed_modes, len(self.constraints))

    @property
    def holds_weights(self) -> bool:
        """Whether the fit unmixes spectra in their given units."""
        return any(isinstance(each, Shares) for each in self.combinations().values())

    @property
    def leaves_only_shares(self) -> bool:
        """Whether those spectra are given in full, so that there are no local minima."""
        combined = self.combinations().values()
        unknown = [c for c in combined if all(np.isnan(k.values).any() for k in c.known)]
        return self.holds_weights and len(unknown) == 1

    def check_feasible(self, operand: Operand, rank: int, shape: Sequence[int] = ()) -> None:
        """Raise unless a model of this rank, and of `shape` or the operand's, can meet them all."""
        if self.constraints:
            self._check_range(operand)
        for mode, parts in enumerate(self.constraints):
            size = (shape or operand.shape)[mode]
            like = operand.xp.empty((size, rank), dtype=operand.dtype, device=operand.device)
            check_compatible(Combination(parts, mode in self.nonnegative), like, mode)

    def _check_range(self, operand: Operand) -> None:
        """Known values stay in their own units, and the equations hold their squares."""
        known = [each.known_values for each in map(Combination, self.constraints) if each.known]
        peaks = [np.abs(values).max(axis=0) for values in known]
        digits = np.max(sum(np.abs(np.log10(np.where(p > 0, p, 1))) for p in peaks))
        if digits > (most := 0.4 * np.log10(float(operand.xp.finfo(operand.dtype).max))):
            raise ValueError(
                f"Known values must lie within {most:.0f} powers of ten of 1 in this precision, "
                f"all modes together, got {digits:.0f}; rescale them, or convert x to float64"
            )

    def free_modes(self, ndim: int) -> list[int]:
        """The modes that are fitted."""
        return [mode for mode in range(ndim) if mode not in self.fixed_modes]
