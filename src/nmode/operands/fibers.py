"""The Gram matrix of a sparse tensor's unfolding, through the fibers that hold entries."""

from itertools import pairwise

import numpy as np

from nmode.algebra.arrays import adjoint, conj, real
from nmode.algebra.cells import group_numbers
from nmode.operands.coo.products import Pattern, column_blocks
from nmode_backends import Array
from nmode_backends.kernels.sparse import SparseRows

# The most entries of a temporary with one row for each fiber.
_BUDGET = 2**22


class Fibers:
    """A sparse matrix F with F @ F^H = X_(n) @ X_(n)^H, and as few columns as is easy.

    Its columns are the fibers that hold entries. In very sparse data most hold just one, and all
    such fibers of a row are merged into one, which holds their norm.
    """

    def __init__(self, pattern: Pattern, values: Array, mode: int) -> None:
        backend, xp, size = pattern.backend, pattern.backend.xp, pattern.shape[mode]
        keys, order = backend.sparse.sort(*pattern.keys(pattern.others(mode)))
        rows, values = xp.take(pattern.coords[mode, :], order), xp.take(values, order)
        same, edge = keys[1:] == keys[:-1], keys[:1] != keys[:1]
        shared = xp.concat([edge, same]) | xp.concat([same, edge])
        squares = real(xp, values * conj(xp, values))
        lone = backend.sparse.segment_sum(rows[~shared], squares[~shared], size)
        (lone_rows,) = xp.nonzero(lone)
        fibers, starts = group_numbers(backend, keys[shared])
        merged = starts.shape[0] + xp.arange(lone_rows.shape[0], device=keys.device)

        self.backend, self.count = backend, starts.shape[0] + lone_rows.shape[0]
        self.rows, self.fibers = xp.concat([rows[shared], lone_rows]), xp.concat([fibers, merged])
        norms = xp.astype(xp.sqrt(xp.take(lone, lone_rows)), values.dtype)
        self.values = xp.concat([values[shared], norms])
        self._matrix = backend.sparse.by_row(self.rows, [self.fibers], self.values, size)
        self._adjoint = self._adjoint_rows(0, self.count, slice(None))

    def _adjoint_rows(self, start: int, stop: int, entries: slice) -> SparseRows:
        values = conj(self.backend.xp, self.values[entries])
        fibers = self.fibers[entries] - start
        return self.backend.sparse.by_row(fibers, [self.rows[entries]], values, stop - start)

    def gram_product(self, vectors: Array) -> Array:
        """F @ (F^H @ vectors)."""
        backend, parts = self.backend, []
        for block in column_blocks(backend, vectors, vectors.shape[1], self.count):
            weights = self._adjoint.multiply([backend.sparse.for_gathering(vectors[:, block])])
            parts.append(self._matrix.multiply([weights]))
        return backend.xp.concat(parts, axis=1)

    def gram(self, basis: Array) -> Array:
        """Z @ Z^H for Z = basis^H @ F, which is formed for some fibers at a time."""
        backend, xp, width = self.backend, self.backend.xp, basis.shape[1]
        cuts = np.append(np.arange(0, self.count, max(_BUDGET // width, 1)), self.count)
        entries = xp.searchsorted(self.fibers, backend.from_numpy(cuts, basis.device))
        spans = zip(
            pairwise(cuts.tolist()), pairwise(backend.to_numpy(entries).tolist()), strict=True
        )
        total = xp.zeros((width, width), dtype=basis.dtype, device=basis.device)
        for (start, stop), span in spans:
            part = self._adjoint_rows(start, stop, slice(*span)).multiply([basis])
            total = total + adjoint(xp, part) @ part
        return total
