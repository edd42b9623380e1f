"""Terms whose entries are a list, so that a fit costs time and memory in proportion to it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nmode.algebra.cells import cell_keys, numbered, rows_of
from nmode.generalized.terms import Entrywise, Term
from nmode.losses import Loss
from nmode.operands.coo.products import Pattern, SparseProducts
from nmode_backends import Array, Backend

# Adjacent modes are merged if each of their combinations of indices serves this many entries.
_REUSE = 16


class _Group:
    """Adjacent modes as one, whose rows are the combinations of their indices that occur."""

    def __init__(self, backend: Backend, coords: Array, shape: Sequence[int], first: int) -> None:
        xp, indices, count = backend.xp, rows_of(coords), coords.shape[1]
        self.backend, self.modes = backend, [first]
        self.index, self.size = indices[first], shape[first]
        self.rows: list[Array] = []  # of each mode's factor
        for mode in range(first + 1, len(shape) - (first == 0)):
            keys, bound = cell_keys(backend, [self.index, indices[mode]], [self.size, shape[mode]])
            index, distinct = numbered(backend, keys, bound)
            if _REUSE * distinct.shape[0] > count:
                break
            earlier = distinct // shape[mode]
            self.rows = [xp.take(rows, earlier) for rows in self.rows] or [earlier]
            self.rows.append(distinct % shape[mode])
            self.modes, self.index, self.size = [*self.modes, mode], index, distinct.shape[0]
        if self.rows:
            each = xp.arange(self.size, dtype=coords.dtype, device=coords.device)
            sizes = [*(shape[n] for n in self.modes), self.size]
            self.pattern = Pattern(backend, xp.stack([*self.rows, each]), sizes)

    def merged(self, factors: Sequence[Array]) -> Array:
        """The rows (size, R) of the Khatri-Rao product of the modes' factors."""
        parts = [self.backend.sparse.for_gathering(factors[n].mT) for n in self.modes]
        if self.rows:
            parts = [
                self.backend.xp.take(*pair, axis=0) for pair in zip(parts, self.rows, strict=True)
            ]
        return math.prod(parts[1:], start=parts[0])

    def split(self, sums: Array, factors: Sequence[Array], mode: int) -> Array:
        """The MTTKRP of one of the modes, from that of the group."""
        if not self.rows:
            return sums.mT
        parts = [*(factors[n] for n in self.modes), sums.mT]
        return SparseProducts(self.pattern, None).mttkrp(parts, self.modes.index(mode))


class ListedTerm(Term):
    """The entries at `coords`, and no others."""

    def __init__(
        self, backend: Backend, shape: Sequence[int], coords: Array, x: Array, weights: Any = None
    ) -> None:
        super().__init__(backend, shape, x, weights)
        self.cells, self.groups = coords, [_Group(backend, coords, shape, 0)]
        while (first := self.groups[-1].modes[-1] + 1) < len(shape):
            self.groups.append(_Group(backend, coords, shape, first))
        indices = self.xp.stack([group.index for group in self.groups])
        self.pattern = Pattern(backend, indices, [group.size for group in self.groups])

    def _sums(
        self, function: Entrywise, factors: list[Array], vectors: list[Array], modes: Sequence[int]
    ) -> tuple[Array, list[Array]]:
        tables, totals = [group.merged(factors) for group in self.groups], 0.0
        parts, results = list[Array](), dict[int, Array]()
        for block in self.blocks:
            indices = [index[block] for index in self.pattern.indices]
            model = self.backend.sparse.sum_components(indices, tables)
            terms, part = self._applied(function, model, block)
            totals, parts = totals + terms, [*parts, part]
        coefficients = self.xp.concat(parts) if modes else None
        for number, group in enumerate(self.groups):
            if wanted := [mode for mode in modes if mode in group.modes]:
                others = [
                    tables[n] if vectors is factors else self.groups[n].merged(vectors)
                    for n in self.pattern.others(number)
                ]
                sums = self.pattern.unfolding(number).with_values(coefficients).multiply(others)
                results |= {mode: group.split(sums, vectors, mode) for mode in wanted}
        return totals, [results[mode] for mode in modes]

    def coords(self, places: np.ndarray) -> Array:
        return self.xp.take(self.cells, self.backend.from_numpy(places, self.device), axis=1)


class PoissonTerm(ListedTerm):
    """Counts at `coords`, and zeros elsewhere, whose Poisson deviance 2m has a known sum."""

    is_complete = True

    def slice_deviances(self, loss: Loss, factors: Sequence[Array], mode: int) -> Array:
        def beyond_zero(x: Array, m: Array) -> tuple[None, Array]:
            return None, loss.evaluate(self.xp, x, m)[0] - 2 * m

        rates = self.xp.sum(factors[mode] * self.exposures(factors, [mode])[0], axis=0)
        return self.sums(beyond_zero, factors, self.ones(), [mode])[1][0] + 2 * rates
