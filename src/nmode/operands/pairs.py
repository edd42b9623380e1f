"""Normal matrices of data with holes, as MTTKRPs of the pattern of observed entries.

Entry (r, s) of a row's matrix sums, over the row's observed entries, the product of
conj(factor[r]) * factor[s] over the other modes. That is an MTTKRP of the pattern with one
column for each pair of components, and by symmetry only pairs with r <= s are needed.
"""

from collections.abc import Sequence

import numpy as np

from nmode.algebra.arrays import conj, is_complex
from nmode_backends import Array, Backend, Device


class ComponentPairs:
    """Turns factors into their products by pairs, and sums of those into normal matrices."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._rank = 0
        self._products: dict[int, tuple[Array, Array]] = {}

    def _index(self, rank: int, device: Device) -> None:
        first, second = np.triu_indices(rank)
        position = np.empty((rank, rank), dtype=np.int64)
        position[first, second] = position[second, first] = np.arange(len(first))
        tables = (first, second, position.ravel(), np.tri(rank, k=-1, dtype=bool))
        self._first, self._second, self._position, self._below = (
            self.backend.from_numpy(table, device) for table in tables
        )
        self._rank = rank

    def products(self, factors: Sequence[Array], mode: int) -> list[Array]:
        """For all modes but one, the rank-first products (..., pairs, I_n), kept until outdated."""
        xp = self.backend.xp
        if factors[0].shape[-2] != self._rank:
            self._index(factors[0].shape[-2], factors[0].device)
        for n, factor in enumerate(factors):
            if n != mode and self._products.get(n, [None])[0] is not factor:
                left = xp.take(conj(xp, factor), self._first, axis=-2)
                self._products[n] = factor, left * xp.take(factor, self._second, axis=-2)
        return [None if n == mode else self._products[n][1] for n in range(len(factors))]

    def matrices(self, sums: Array) -> Array:
        """The Hermitian matrices (..., I, R, R) with the upper triangles (..., pairs, I)."""
        xp = self.backend.xp
        entries = xp.take(sums.mT, self._position, axis=-1)
        upper = xp.reshape(entries, (*entries.shape[:-1], self._rank, self._rank))
        return xp.where(self._below, xp.conj(upper), upper) if is_complex(xp, sums.dtype) else upper
