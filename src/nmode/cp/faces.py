"""The directions in which a constrained solution can move when the data changes a little.

Up to its length, each column stays in a subspace: ties stay tied, and known entries keep their
ratios. So a gradient is taken for unit columns, which are then given their units back.
"""

from collections.abc import Sequence

import numpy as np

from nmode.algebra.arrays import nonzero_or_one
from nmode.constraints import Constraint, Known, Monotone, NonNegative, Simplex, Unimodal
from nmode.constraints.combination import Combination, combinations
from nmode.models.cp import CPTensor
from nmode_backends import Array, backend_of


def obstacles(parts: Sequence[Constraint]) -> list[str]:
    """The names of those constraints of a mode that keep a fit from having a gradient."""
    each = Combination(parts)
    if each.rescaling == "none" and each.scaled_columns is None:
        return [repr(each)]
    kinds = Known, Monotone, NonNegative, Simplex, Unimodal
    return [type(part).__name__ for part in parts if type(part) not in kinds]


class Face:
    """The subspaces of a factor's unit `rows`, (..., R, I).

    Args:
        movable: Zeros at the entries that stay as they are, and ones elsewhere.
    """

    def __init__(self, rows: Array, movable: Array, parts: Sequence[Constraint]) -> None:
        backend, self.movable = backend_of(rows), movable
        self.xp = xp = backend.xp
        self.runs: list[Array] = []
        self.pinned: Array = None
        if any(isinstance(part, Monotone | Unimodal) for part in parts):
            ends = _runs(backend.to_numpy(rows))
            self.runs = [backend.from_numpy(end, rows.device) for end in ends]
        if known := [~np.isnan(part.values.T) for part in parts if isinstance(part, Known)]:
            held = rows * 0 + backend.from_numpy(np.any(known, axis=0), rows.device, rows.dtype)
            held = xp.sign(self._run_sums(held))
            self.movable, pinned = movable * (1 - held), rows * held
            lengths = xp.linalg.vector_norm(pinned, axis=-1, keepdims=True)
            self.pinned = pinned / nonzero_or_one(xp, lengths)
        if self.runs:  # an entry that was not observed follows those that it is tied to
            self.movable = xp.sign(self._run_sums(self.movable + rows * 0))

    def along(self, steps: Array) -> Array:
        """The nearest steps that stay in the subspaces."""
        xp, free = self.xp, steps
        if self.runs:
            free = self._run_sums(steps) / xp.astype(self.runs[1] - self.runs[0], steps.dtype)
        if self.pinned is None:
            return self.movable * free
        return self.movable * free + self.pinned * xp.vecdot(self.pinned, steps)[..., None]

    def _run_sums(self, values: Array) -> Array:
        if not self.runs:
            return values
        sums = self.xp.cumulative_sum(values, axis=-1, include_initial=True)
        before, after = (self.xp.take_along_axis(sums, end, axis=-1) for end in self.runs)
        return after - before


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
        lengths = nonzero_or_one(xp, xp.linalg.vector_norm(factors[n], axis=-2))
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
        if not each.sums_columns:
            gauge = backend.from_numpy(np.sign(each.known_values), own.device, own.dtype)
        wanted, found = (xp.sum(gauge * f, axis=-2) for f in (own, factors[n]))
        gains = nonzero_or_one(xp, wanted) / nonzero_or_one(xp, found)
        weights, factor = weights / gains, factors[n] * gains[..., None, :]
        weights = model.weights + (weights - backend.detach(weights))
        factors[n] = own + (factor - backend.detach(factor))
    return weights, factors
