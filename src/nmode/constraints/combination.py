"""All the constraints of one mode, and the proximal step that they take together."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from nmode import checks
from nmode.algebra.polar import polar
from nmode.constraints.base import Constraint, Rescaling
from nmode.constraints.hard import (
    Known,
    Monotone,
    NonNegative,
    Orthogonal,
    Simplex,
    Summed,
    Unimodal,
    pinned,
)
from nmode.constraints.penalties import Smooth
from nmode_backends import Array, backend_of

ByMode = tuple[tuple[Constraint, ...], ...]


class Combination:
    """Constraints that a factor (..., I, R) meets at once.

    Attributes:
        penalties: Those that have a degree.
    """

    def __init__(self, parts: Iterable[Constraint], nonnegative: bool = False) -> None:
        self.parts = list(parts)
        if nonnegative and not any(isinstance(p, NonNegative | Simplex) for p in self.parts):
            self.parts.append(NonNegative())
        if any(isinstance(part, Known) and part.rescaling == "none" for part in self.parts):
            self.parts = [Summed() if part == Simplex() else part for part in self.parts]
        if any(isinstance(part, Monotone) for part in self.parts):  # which implies one peak
            self.parts = [part for part in self.parts if part != Unimodal()]
        self.parts.sort(key=lambda part: part._stage)
        self.orthogonal = Orthogonal() in self.parts
        self.nonnegative = any(isinstance(p, NonNegative | Simplex) for p in self.parts)
        self.sums_columns = Simplex() in self.parts
        self.sums_rows = Simplex(rows=True) in self.parts
        self.by_column = all(part.by_column for part in self.parts)
        self.keeps_order = any(part.keeps_order for part in self.parts)
        allowed: list[Rescaling] = ["any", *(part.rescaling for part in self.parts)]
        self.rescaling = max(allowed, key=["any", "positive", "none"].index)
        self.penalties = [part for part in self.parts if part.degree]
        self.known = [part for part in self.parts if isinstance(part, Known)]
        smooth = [part.strength for part in self.parts if isinstance(part, Smooth)]
        self._smooth = Smooth(sum(smooth)) if sum(smooth) else None
        chain = [part for part in self.parts if not isinstance(part, Smooth)]
        self._chain = [part._nonnegative() if self.nonnegative else part for part in chain]
        self.only_smoothness = 0.0 if chain else sum(smooth)
        self._columns: dict[int, Combination] = {}

    def __repr__(self) -> str:
        parts = (Simplex() if isinstance(part, Summed) else part for part in self.parts)
        return " and ".join(type(part).__name__ for part in parts)

    @property
    def is_plain(self) -> bool:
        """Whether no more than signs are constrained while a fit runs."""
        return all(part in (NonNegative(), Simplex()) for part in self.parts)

    @property
    def is_soft(self) -> bool:
        """Whether there are only penalties, and perhaps signs."""
        return Combination(part for part in self.parts if not part.degree).is_plain

    @property
    def scaled_columns(self) -> np.ndarray | None:
        """Which columns have a scale of their own, if only known values give any one."""
        held = [part for part in self.parts if part.rescaling == "none"]
        if not held or not all(isinstance(part, Known) for part in held):
            return None
        return np.asarray(self.known_values.any(axis=0))

    @cached_property
    def known_values(self) -> np.ndarray:
        """Those of all `known`, with zeros for the entries that are free."""
        return np.asarray(np.nan_to_num(np.fmax.reduce([part.values for part in self.known])))

    def column(self, index: int) -> "Combination":
        """The constraints of one column."""
        if self.known and index not in self._columns:
            self._columns[index] = Combination(part._column(index) for part in self.parts)
        return self._columns.get(index, self)

    def penalty(self, factor: Array, sizes: Array) -> Array:
        """The penalties (..., R) of columns that the rest of the model multiplies by `sizes`."""
        return sum(
            part.penalty(factor) * sizes[..., 0, :] ** part.degree for part in self.penalties
        )

    def step(self, current: Array, target: Array, curvature: Array, sizes: Array) -> Array:
        """Move from `current` to or towards the least Σ curvature · (F − target)² + penalty."""
        smooth, xp = self._smooth, backend_of(target).xp

        def projected(point: Array, curvature: Array) -> Array:
            if self._chain == [Orthogonal()]:  # whose `prox` is not exact, and would stall a fit
                return Orthogonal()._step(current, point)
            return self.prox(point, curvature, sizes)

        if smooth is None:
            return projected(target, curvature)
        if not self._chain:
            return smooth.prox(target, curvature / sizes**2)
        # A projected gradient step is safe but short. So also smooth whatever that step left free.
        bound = curvature + 16 * smooth.strength * sizes**2 + target * 0
        bound = bound if self.by_column else xp.max(bound, axis=(-2, -1), keepdims=True)
        slope = curvature * (target - current) - sizes**2 * smooth._half_gradient(current)
        moved = current + slope / bound
        safe = projected(moved, bound)
        held = safe != moved
        weights = pinned(held, (curvature + target * 0) / sizes**2)
        smoothed = smooth.prox(xp.where(held, safe, target), weights)
        bold = projected(xp.where(held, safe, smoothed), bound)  # zeros and ties stay exact
        costs = [
            xp.sum(curvature * (f - target) ** 2, axis=-2) + self.penalty(f, sizes)
            for f in (bold, safe)
        ]
        gain = xp.sum(costs[1] - costs[0], axis=-1)
        return xp.where(gain[..., None, None] > 0, bold, safe)

    def prox(self, factor: Array, curvature: Array, sizes: Array = None) -> Array:
        """Each constraint's own step in turn, but for `Smooth`; without `sizes`, the hard ones'."""
        for known in self.known if len(self._chain) > 1 else ():
            factor, curvature = known._pinned(factor, curvature)
        for part in self._chain:
            if not part.degree:
                factor = part.prox(factor, curvature)
            elif sizes is not None:
                factor = part.prox(factor, curvature / sizes**part.degree)
        return factor

    def filled(self, factor: Array) -> Array:
        """The factor with a stand-in for each zero column, where zero does not meet them.

        Only non-negative orthogonal columns may have none: if the others use every row.
        """
        backend, xp = backend_of(factor), backend_of(factor).xp
        empty = xp.all(factor == 0, axis=-2, keepdims=True)
        if not (self.sums_columns or self.orthogonal) or not backend.to_numpy(xp.any(empty)):
            return factor
        ones = xp.ones_like(factor)
        if not self.orthogonal:
            return xp.where(empty, self.prox(ones, ones), factor)
        if not self.nonnegative:  # the nearest orthonormal matrix keeps the other columns
            return xp.where(empty, polar(backend, backend.detach(factor).mT).mT, factor)
        unused = xp.all(factor == 0, axis=-1, keepdims=True)
        rows, columns = (
            xp.cumulative_sum(xp.astype(a, xp.int32), axis=axis)
            for a, axis in ((unused, -2), (empty, -1))
        )
        spare = xp.astype(unused & empty & (rows == columns), factor.dtype)
        return factor + self.prox(spare, ones)

    def check_met(self, factor: Array, mode: int) -> None:
        """Raise if a factor that took every step does not meet every hard constraint."""
        hard = [part for part in self._chain if not part.degree]
        backend, xp = backend_of(factor), backend_of(factor).xp
        one, size = xp.ones_like(factor[..., :1, :1]), xp.max(xp.abs(factor))
        for part in hard[:-1]:
            miss = xp.max(xp.abs(part.prox(factor, one) - factor))
            if backend.to_numpy(miss > 1000 * xp.finfo(factor.dtype).eps * size):
                raise self.refusal(mode)

    def refusal(self, mode: int) -> ValueError:
        """The error for constraints that no step of this class meets."""
        return ValueError(
            f"the constraints {self} of mode {mode} contradict each other, "
            "or are among those that cannot share a mode"
        )


def combinations(constraints: ByMode, nonnegative: Sequence[int]) -> dict[int, Combination]:
    """Those of the modes that have any, from the fields of a `FitInfo`."""
    given = {mode: parts for mode, parts in enumerate(constraints) if parts}
    modes = sorted({*given, *nonnegative})
    return {mode: Combination(given.get(mode, ()), mode in nonnegative) for mode in modes}


def checked_constraints(
    given: Any, shape: Sequence[int], rank: int, names: Sequence[str] | None, labels: Any = None
) -> ByMode:
    """A user's `constraints` as a tuple for each mode, or () if there are none."""
    if not (given is None or isinstance(given, Mapping)):
        raise TypeError(
            f"constraints must map modes to constraints, as in {{1: Unimodal()}}, got {given!r}"
        )
    by_mode: list[list[Constraint]] = [[] for _ in shape]
    for key, parts in (given or {}).items():
        mode = checks.mode(key, len(shape), "a mode in constraints", names)
        for part in parts if isinstance(parts, list | tuple) else [parts]:
            if not isinstance(part, Constraint):
                hint = f"; write {part.__name__}()" if isinstance(part, type) else ""
                raise TypeError(
                    f"constraints[{key!r}] must be from nmode.constraints, got {part!r}{hint}"
                )
            try:
                part._check(shape[mode], rank, labels[mode - len(shape)] if labels else None)
            except ValueError as error:
                raise ValueError(f"constraints[{key!r}]: {error}") from None
            by_mode[mode].append(part)
    return tuple(map(tuple, by_mode)) if any(by_mode) else ()


def check_compatible(combination: Combination, like: Array, mode: int) -> None:
    """Refuse constraints that cannot be met together, by trying them on a factor `like` this."""
    parts = combination.parts
    coupled = combination.orthogonal and not combination.nonnegative
    sparse = any(part.degree == 1 for part in parts)
    shaped = any(not (p.degree or isinstance(p, Known | NonNegative | Summed)) for p in parts)
    rescaled = combination.sums_columns and combination.rescaling == "none"
    if rescaled or (coupled and sparse) or (Summed() in parts and shaped):
        raise combination.refusal(mode)
    draw, known = np.random.default_rng(0).random(like.shape[-2:]), combination.known
    if combination.scaled_columns is not None:  # as large as a fit's, beside the known values
        sizes = np.abs(combination.known_values).max(axis=0)
        draw = draw * np.where(sizes > 0, sizes, sizes.max())
    backend = backend_of(like)
    trial = backend.from_numpy(draw, like.device, like.dtype)
    trial = combination.prox(trial, trial[:1, :1] * 0 + 1)
    combination.check_met(trial, mode)
    if combination.sums_columns and any((part.values == 0).all(axis=0).any() for part in known):
        raise combination.refusal(mode)
