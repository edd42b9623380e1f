"""The constraints that a returned model meets exactly."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from nmode.algebra.arrays import nonzero_or_one
from nmode.algebra.polar import polar
from nmode.constraints import sequences
from nmode.constraints.base import Constraint, Rescaling
from nmode_backends import Array, backend_of


class _OnColumns(Constraint):
    """A cone in which each column lies by itself."""

    rescaling: Rescaling = "positive"
    by_column, keeps_order = True, False


@dataclass(frozen=True)
class NonNegative(_OnColumns):
    """No entry is negative. This is `nonnegative=` for one mode.

    Example:
        >>> import numpy as np, nmode
        >>> nmode.constraints.NonNegative().prox(np.array([[-1.0], [2.0]]), 1).T
        array([[0., 2.]])
    """

    _stage = 3

    def prox(self, factor: Array, curvature: Array) -> Array:
        return backend_of(factor).xp.where(factor > 0, factor, 0.0)


@dataclass(frozen=True)
class Unimodal(_OnColumns):
    """Each column rises to one peak and then falls. The fit finds where (Bro and Sidiropoulos).

    Example:
        >>> import numpy as np, nmode
        >>> nmode.constraints.Unimodal().prox(np.array([[2.0], [1], [5], [3]]), 1).T
        array([[1.5, 1.5, 5. , 3. ]])
    """

    _floor = -np.inf

    def prox(self, factor: Array, curvature: Array) -> Array:
        fit = partial(sequences.unimodal, floor=self._floor)
        return sequences.each_column(fit, factor, curvature)

    def _nonnegative(self) -> Constraint:
        return _PositivePeak()


class _PositivePeak(Unimodal):
    _floor = 0.0


@dataclass(frozen=True)
class Monotone(_OnColumns):
    """No column falls or, if `decreasing`, none rises.

    Example:
        >>> import numpy as np, nmode
        >>> nmode.constraints.Monotone().prox(np.array([[1.0], [4], [2]]), 1).T
        array([[1., 3., 3.]])
    """

    decreasing: bool = False

    def __post_init__(self) -> None:
        _check_flag(self, "decreasing")

    def prox(self, factor: Array, curvature: Array) -> Array:
        sign = -1.0 if self.decreasing else 1.0
        return sign * sequences.each_column(sequences.rising, sign * factor, curvature)


@dataclass(frozen=True)
class Simplex(Constraint):
    """Entries are not negative, and each column sums to 1: it is a distribution.

    With `rows`, each row sums to 1 instead, as the shares of a mixture's components do.

    Example:
        >>> import numpy as np, nmode
        >>> nmode.constraints.Simplex(rows=True).prox(np.array([[0.7, 0.5, -1.0]]), 1)
        array([[0.6, 0.4, 0. ]])
    """

    rows: bool = False
    keeps_order = False

    def __post_init__(self) -> None:
        _check_flag(self, "rows")
        # A weight takes up a column's sum, so until the end that needs only its sign constrained.
        rescaling = "none" if self.rows else "positive"
        vars(self).update(rescaling=rescaling, by_column=not self.rows, _stage=3)

    def prox(self, factor: Array, curvature: Array) -> Array:
        xp = backend_of(factor).xp
        return (
            _on_simplex(factor, curvature, -1) if self.rows else xp.where(factor > 0, factor, 0.0)
        )


class Summed(Simplex):
    """`Simplex()` beside known values, where no weight can take up the sum of a column."""

    def __post_init__(self) -> None:
        vars(self).update(rescaling="none", by_column=True, _stage=3)

    def prox(self, factor: Array, curvature: Array) -> Array:
        return _on_simplex(factor, curvature, -2)


def _on_simplex(factor: Array, curvature: Array, axis: int) -> Array:
    """Entries move by a multiplier over their curvature, until they reach zero."""
    xp = backend_of(factor).xp
    give = 1 / (curvature * xp.ones_like(factor))
    order = xp.argsort(-factor / give, axis=axis)
    sums, gives = (
        xp.cumulative_sum(xp.take_along_axis(a, order, axis=axis), axis=axis)
        for a in (factor, give)
    )
    give = xp.where(give > sequences.NEGLIGIBLE * xp.max(give, axis=axis, keepdims=True), give, 0.0)
    factor = factor - give * xp.max((sums - 1) / gives, axis=axis, keepdims=True)
    factor = xp.where(factor > 0, factor, 0.0)
    # What rounding left over goes to the entries that may move, and only then to all.
    loose = factor * give
    loose = loose / nonzero_or_one(xp, xp.sum(loose, axis=axis, keepdims=True))
    factor = xp.clip(factor + loose * (1 - xp.sum(factor, axis=axis, keepdims=True)), min=0.0)
    return factor / nonzero_or_one(xp, xp.sum(factor, axis=axis, keepdims=True))


@dataclass(frozen=True)
class Orthogonal(Constraint):
    """The columns are orthonormal. Non-negative ones then have no row in common.

    Example:
        >>> import numpy as np, nmode
        >>> x = np.random.default_rng(0).random((6, 5, 4))
        >>> a = nmode.cp_als(x, 2, constraints={0: nmode.constraints.Orthogonal()}).factors[0]
        >>> np.allclose(a.T @ a, np.eye(2))
        True
    """

    rescaling = "any"
    keeps_order = False

    def prox(self, factor: Array, curvature: Array) -> Array:
        return self._step(self._step(factor, factor), factor)

    def _step(self, current: Array, target: Array) -> Array:
        """The best directions for the lengths of `current`, and then the best lengths."""
        backend, xp = backend_of(target), backend_of(target).xp
        lengths = xp.linalg.vector_norm(current, axis=-2, keepdims=True)
        rows = polar(backend, (target * lengths).mT)
        directions = (1.5 * rows - 0.5 * (rows @ rows.mT) @ rows).mT  # which removes rounding
        return directions * xp.sum(directions * target, axis=-2, keepdims=True)

    def _check(self, size: int, rank: int, labels: Any) -> None:
        if size < rank:
            raise ValueError(f"{rank} columns of {size} entries cannot be orthogonal")

    def _nonnegative(self) -> Constraint:
        return _Disjoint()

    def _for_new_rows(self) -> None:
        return None


class _Disjoint(Orthogonal):
    def prox(self, factor: Array, curvature: Array) -> Array:
        xp = backend_of(factor).xp
        columns = xp.arange(factor.shape[-1], device=factor.device)
        best = xp.argmax(factor * xp.sqrt(curvature + factor * 0), axis=-1, keepdims=True)
        return xp.where(columns == best, factor, 0.0)


@dataclass(frozen=True, eq=False, repr=False)
class Known(Constraint):
    """Some entries have given values, such as a pure spectrum or the zeros of an absent compound.

    Components keep their order. A column with a value other than zero is in the values' units.

    Args:
        values: An array of the factor's shape, with NaN where an entry is free.

    Example:
        >>> import numpy as np, nmode
        >>> nmode.constraints.Known([[np.nan, 0], [1, np.nan]]).prox(np.full((2, 2), 5.0), 1)
        array([[5., 0.],
               [1., 5.]])
    """

    values: Any
    by_column, _stage = True, 4

    def __post_init__(self) -> None:
        given = self.values
        labels = None
        if hasattr(given, "columns") and hasattr(given, "index"):
            labels, given = given.index, given.to_numpy(na_value=np.nan)
        elif getattr(given, "dims", None) and hasattr(given, "indexes"):
            labels = given.indexes.get(given.dims[0])
        values = given if np.ma.isMaskedArray(given) else backend_of(given).to_numpy(given)
        if np.iscomplexobj(values):
            raise TypeError("Known needs real values, got complex ones")
        values = np.ma.filled(np.ma.array(values, dtype=np.float64, copy=True), np.nan)
        if values.ndim != 2 or np.isinf(values).any():
            raise ValueError(
                "Known needs a matrix of finite numbers, with NaN where an entry is free, "
                f"got {'an infinite one' if values.ndim == 2 else f'shape {values.shape}'}"
            )
        values.flags.writeable = False
        rescaling = "none" if np.nan_to_num(values).any() else "any"
        vars(self).update(values=values, rescaling=rescaling, _labels=labels, _parts={})

    def __repr__(self) -> str:
        return f"Known({np.count_nonzero(~np.isnan(self.values))} of {self.values.size} entries)"

    def prox(self, factor: Array, curvature: Array) -> Array:
        xp, values = backend_of(factor).xp, self._beside(factor)
        return xp.where(xp.isnan(values), factor, values)

    def _pinned(self, factor: Array, curvature: Array) -> tuple[Array, Array]:
        """The arguments with which another constraint's `prox` leaves the known entries alone."""
        free = backend_of(factor).xp.isnan(self._beside(factor))
        return self.prox(factor, curvature), pinned(~free, curvature * (factor * 0 + 1))

    def _beside(self, factor: Array) -> Array:
        return backend_of(factor).from_numpy(self.values.copy(), factor.device, factor.dtype)

    def _check(self, size: int, rank: int, labels: Any) -> None:
        if self.values.shape != (size, rank):
            raise ValueError(f"Known needs values of shape {(size, rank)}, got {self.values.shape}")
        own = vars(self)["_labels"]
        if not (own is None or labels is None or np.array_equal(own, labels)):
            raise ValueError(
                "the index of Known's values must be the mode's labels, in their order"
            )

    def _column(self, index: int) -> Constraint:
        parts: dict[int, Known] = vars(self)["_parts"]
        return parts.get(index) or parts.setdefault(index, Known(self.values[:, index, None]))

    def _for_new_rows(self) -> None:
        return None


def _check_flag(constraint: Constraint, name: str) -> None:
    """Any text is true, so `Monotone("increasing")` would mean the opposite."""
    if not isinstance(value := getattr(constraint, name), bool | np.bool):
        raise TypeError(f"{name} of {type(constraint).__name__} must be a bool, got {value!r}")


def pinned(where: Array, curvature: Array) -> Array:
    """Curvatures so large at some entries that a `prox` does not move them."""
    xp = backend_of(curvature).xp
    total = nonzero_or_one(xp, xp.sum(curvature, axis=-2, keepdims=True))  # all may pull at once
    return xp.where(where, total * (10 / sequences.NEGLIGIBLE), curvature)
