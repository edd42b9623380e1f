"""The directions in which a constrained solution can move when the data changes a little.

Up to its length, each column stays in a subspace: zeros stay zero, ties stay tied, and known
entries keep their ratios. So a gradient is taken for unit columns, which are then given their units
back. Orthogonality and row sums also bind the columns to each other, on a curved surface.

Steps are those of `gradient`: the change of a unit column, times its component's share of the data.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nmode.algebra.arrays import nonzero_or_one
from nmode.algebra.implicit import inverse_where
from nmode.constraints import Constraint, Monotone, Simplex, Sparse, Unimodal
from nmode.constraints.combination import Combination, combinations
from nmode.constraints.hard import Summed
from nmode.models.cp import CPTensor
from nmode_backends import Array, backend_of


def obstacle(parts: Sequence[Constraint]) -> str | None:
    """What keeps a fit from having a gradient under the constraints of one mode, and why."""
    each = Combination(parts)
    for part in parts:
        if not type(part).__module__.startswith("nmode."):
            return f"{type(part).__name__}, whose prox does not tell how a solution moves,"
    if each.sums_rows and each.known and each.known_values.any():
        return f"{each} on one mode, which both set the scale of its columns,"
    return None


class Face:
    """The subspaces of a factor's unit `rows`, (..., R, I).

    Args:
        movable: Zeros at the entries that stay as they are, and ones elsewhere.
        stretches: Whether known entries may grow with their column, since a weight makes up for it.
    """

    def __init__(
        self, rows: Array, movable: Array, each: Combination, stretches: bool = True
    ) -> None:
        backend, self.rows, self.movable = backend_of(rows), rows, movable
        self.xp = xp = backend.xp
        self.runs: list[Array] = []
        self.pinned = self.normal = None
        if any(isinstance(part, Monotone | Unimodal) for part in each.parts):
            ends = _runs(backend.to_numpy(rows))
            self.runs = [backend.from_numpy(end, rows.device) for end in ends]
        if known := [~np.isnan(part.values.T) for part in each.known]:
            held = rows * 0 + backend.from_numpy(np.any(known, axis=0), rows.device, rows.dtype)
            held = xp.sign(self._run_sums(held))
            self.movable = movable * (1 - held)
            self.pinned = _unit(xp, rows * held) if stretches else None
        if self.runs:  # an entry that was not observed follows those that it is tied to
            self.movable = xp.sign(self._run_sums(self.movable + rows * 0))
        if Summed() in each.parts:  # a column's sum keeps its ratio to the known entries
            sums, known_sizes = xp.sum(rows, axis=-1), xp.vecdot(self.pinned, rows)
            normal = known_sizes[..., None] - sums[..., None] * self.pinned
            self.normal = _unit(xp, self.along(normal))

    def lean(self, slope: Array) -> None:
        """Find the Lagrange multipliers that balance the objective's steepest descent."""

    def curvature(self, steps: Array) -> Array | float:
        """What they add to the Hessian's product with steps that are `along` the face."""
        return 0.0

    def along(self, steps: Array) -> Array:
        """The nearest steps that stay in the subspaces."""
        xp, free = self.xp, steps
        if self.runs:
            free = self._run_sums(steps) / xp.astype(self.runs[1] - self.runs[0], steps.dtype)
        free = self.movable * free
        if self.pinned is not None:
            free = free + self.pinned * xp.vecdot(self.pinned, steps)[..., None]
        if self.normal is not None:
            free = free - self.normal * xp.vecdot(self.normal, free)[..., None]
        return free

    def _run_sums(self, values: Array) -> Array:
        if not self.runs:
            return values
        sums = self.xp.cumulative_sum(values, axis=-1, include_initial=True)
        before, after = (self.xp.take_along_axis(sums, end, axis=-1) for end in self.runs)
        return after - before


class OrthogonalFace(Face):
    """Where the rows stay orthogonal. `inverse_shares`, (..., R, 1), are zero for dead ones."""

    def __init__(self, rows: Array, movable: Array, each: Combination, inverse_shares: Array):
        super().__init__(rows, movable, each)
        xp, self.scales = self.xp, inverse_shares
        eye = xp.eye(rows.shape[-2], dtype=rows.dtype, device=rows.device)
        pairs = (1 - eye) * xp.sign(self.scales * self.scales.mT)
        self.inverse_norms = pairs / nonzero_or_one(xp, self.scales**2 + self.scales.mT**2)

    def _multipliers(self, steps: Array) -> Array:
        turns = self.scales * (steps @ self.rows.mT)
        return (turns + turns.mT) * self.inverse_norms

    def along(self, steps: Array) -> Array:
        steps = super().along(steps)
        return steps - self.scales * (self._multipliers(steps) @ self.rows)

    def lean(self, slope: Array) -> None:
        self.multipliers = self._multipliers(slope)

    def curvature(self, steps: Array) -> Array:
        return self.scales * (self.multipliers @ (self.scales * steps))


class RowSumFace(Face):
    """Where some multiples v of the rows U still sum to 1 in every place: Uᵀ v = 1.

    So the sum of the steps times v must lie in the span of U, where a change of v makes up for it.
    If v is `held`, that sum is zero.
    """

    def __init__(
        self, rows: Array, movable: Array, each: Combination, inverse_shares: Array, held: Array
    ) -> None:
        super().__init__(rows, movable, each)
        xp, self.scales = self.xp, inverse_shares
        gains = _summing_gains(rows.mT).mT if held is None else held
        self.normals = self.movable * self.scales * gains
        squares = xp.sum(self.normals**2, axis=-2, keepdims=True)
        self.give = inverse_where(xp, squares > 0, squares)
        spanned = rows * self.give * (held is None)
        self.to_gains = xp.linalg.pinv(spanned @ rows.mT) @ spanned

    def _split(self, steps: Array) -> tuple[Array, Array]:
        """By how much v must fall, (..., R, 1), and the multipliers of what is left."""
        excess = self.xp.sum(self.normals * steps, axis=-2, keepdims=True)
        falls = self.to_gains @ excess.mT
        return falls, self.give * (excess - falls.mT @ self.rows)

    def along(self, steps: Array) -> Array:
        return super().along(steps) - self.normals * self._split(steps)[1]

    def lean(self, slope: Array) -> None:
        self.multipliers = self._split(slope)[1]

    def curvature(self, steps: Array) -> Array:
        pulls = self.scales * (steps @ self.multipliers.mT)
        through_gains = self.normals * (pulls.mT @ self.to_gains)
        return -self.scales * self._split(steps)[0] * self.multipliers - through_gains


def loose(rows: Array, each: Combination) -> Array:
    """Where a bound or an L1 penalty does not hold an entry at zero."""
    holds = each.nonnegative or any(isinstance(p, Sparse) and p.strength for p in each.penalties)
    return (rows != 0) | (not holds)


def face_of(
    rows: Array, movable: Array, each: Combination, inverse_shares: Array, held: Array
) -> Face:
    """The face of one mode. Orthogonal rows that are not negative only keep their zeros.

    If the weights are held, `held` has the lengths (..., R, 1) of the returned columns.
    """
    if each.sums_rows:
        return RowSumFace(rows, movable, each, inverse_shares, held)
    if each.orthogonal and not each.nonnegative:
        return OrthogonalFace(rows, movable, each, inverse_shares)
    return Face(rows, movable, each, held is None)


def _unit(xp: Any, rows: Array) -> Array:
    return rows / nonzero_or_one(xp, xp.linalg.vector_norm(rows, axis=-1, keepdims=True))


def _summing_gains(factor: Array) -> Array:
    """The multiples (..., 1, R) of the columns with which the rows sum to 1, differentiably."""
    xp = backend_of(factor).xp
    return xp.sum(xp.linalg.pinv(factor), axis=-1)[..., None, :]


def _runs(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each entry, where its run of equal entries starts and stops."""
    size = rows.shape[-1]
    edges = np.diff(rows, prepend=np.inf, append=np.inf) != 0
    starts = np.maximum.accumulate(np.where(edges[..., :-1], np.arange(size), 0), axis=-1)
    stops = np.where(edges[..., 1:], np.arange(1, size + 1), size)
    return starts, np.minimum.accumulate(stops[..., ::-1], axis=-1)[..., ::-1].copy()


def _in_units(model: CPTensor) -> dict[int, Combination]:
    """The modes whose columns do not have the length 1."""
    combined = combinations(model.info.constraints, ()) if model.info else {}
    return {n: c for n, c in combined.items() if c.sums_columns or c.rescaling == "none"}


def with_unit_columns(model: CPTensor) -> CPTensor:
    """The same fitted model, without the units that constraints gave its factors."""
    xp, weights, factors = model.backend.xp, model.weights, list(model.factors)
    for n in _in_units(model):
        lengths = xp.linalg.vector_norm(factors[n], axis=-2)
        lengths = nonzero_or_one(xp, xp.where(weights < 0, -lengths, lengths))
        weights, factors[n] = weights * lengths, factors[n] / lengths[..., None, :]
    return CPTensor._of(weights, factors)


def in_own_units(
    model: CPTensor, weights: Array, factors: list[Array]
) -> tuple[Array, list[Array]]:
    """The model's arrays bit for bit, as functions of those of `with_unit_columns`."""
    backend, xp, factors = model.backend, model.backend.xp, list(factors)
    for n, each in _in_units(model).items():
        own = model.factors[n]
        # What keeps its value: a column's sum, or its product with the known values.
        gauge = xp.ones_like(own)
        if not any(isinstance(part, Simplex) for part in each.parts):
            gauge = backend.from_numpy(np.sign(each.known_values), own.device, own.dtype)
        wanted, found = (xp.sum(gauge * f, axis=-2) for f in (own, factors[n]))
        gains = nonzero_or_one(xp, wanted) / nonzero_or_one(xp, found)
        if each.sums_rows:
            gains = nonzero_or_one(xp, _summing_gains(factors[n])[..., 0, :])
        weights, factor = weights / gains, factors[n] * gains[..., None, :]
        factors[n] = own + (factor - backend.detach(factor))
    return model.weights + (weights - backend.detach(weights)), factors
