"""What a fit asks of a constraint."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Literal

from nmode_backends import Array

Rescaling = Literal["any", "positive", "none"]


class Constraint(ABC):
    """A set in which a factor must lie, or a penalty on it. A subclass needs only `prox`.

    Attributes:
        rescaling: The numbers by which a column may be multiplied and stay in the set. With "none",
            the factor is fitted and returned in the constraint's own units.
        by_column: Whether `prox` treats each column alone and honours unequal curvatures, as any
            that acts entry by entry does. That allows exact updates, which converge sooner.
        keeps_order: Whether columns are told apart, so that components must not be sorted.
        degree: For a penalty, the power of a column's length that it grows with, at most 2.

    Example:
        >>> import numpy as np, nmode
        >>> class Fraction(nmode.constraints.Constraint):
        ...     by_column = True
        ...     def prox(self, factor, curvature):
        ...         return factor.clip(0, 1)
        >>> x = np.random.default_rng(0).random((6, 5, 4))
        >>> a = nmode.cp_als(x, 1, constraints={0: Fraction()}).factors[0]
        >>> bool(0 <= a.min() and a.max() <= 1)
        True
    """

    rescaling: Rescaling = "none"
    by_column = False
    keeps_order = True
    degree = 0

    # Constraints on one mode are applied in this order, in which each keeps those before it.
    _stage = 2

    @abstractmethod
    def prox(self, factor: Array, curvature: Array) -> Array:
        """The F of the set that minimizes Σ curvature · (F − factor)² + Σ penalty(F).

        `factor` is (..., I, R), or a single column (..., I, 1) if `by_column`. The positive
        `curvature` broadcasts against it, and unless `by_column` is the same for all its entries.
        """

    def penalty(self, factor: Array) -> Array:
        """The penalty of each column, (..., R), if `degree` is not 0.

        It is added to the squared relative error, for columns whose lengths are the norms of their
        components over that of the data.
        """
        raise NotImplementedError(f"{type(self).__name__} has a degree, and so needs a penalty")

    def _check(self, size: int, rank: int, labels: Any) -> None:  # noqa: B027
        """Raise if no factor of this shape, with these labels for its rows, can meet it."""

    def _column(self, index: int) -> "Constraint":
        """The constraint of one column."""
        return self

    def _nonnegative(self) -> "Constraint":
        """The form whose `prox`, once clipped at zero, is exact for both constraints together."""
        return self

    def _for_new_rows(self) -> "Constraint | None":
        """What `transform` imposes."""
        return None if self.degree else self


@dataclass(frozen=True)
class Unsaved(Constraint):
    """What a file keeps of a user's own constraint: enough for `normalize` to leave it met."""

    name: str
    rescaling: Rescaling = "none"
    keeps_order: bool = True
    degree: int = 0

    def prox(self, factor: Array, curvature: Array) -> Array:
        raise self._refusal()

    def penalty(self, factor: Array) -> Array:
        raise self._refusal()

    def _refusal(self) -> ValueError:
        return ValueError(
            f"files hold no code, so this loaded model cannot impose its constraint {self.name}; "
            "fit the new data with it, from this model and with the other modes fixed"
        )
