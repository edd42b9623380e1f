"""Products of a sparse tensor with dense matrices, all through the backend's one contraction."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from nmode import checks
from nmode.algebra.arrays import adjoint, conj, inverse_order, permute_modes, real
from nmode.algebra.products import multiply_modes
from nmode.models.coordinates import cell_keys, group_numbers, rows_of
from nmode_backends import Array, Backend
from nmode_backends.sparse import SparseRows

# The most entries of a temporary with one row for each fiber.
_ROOM = 2**24


def column_blocks(backend: Backend, like: Array, width: int, rows: int) -> list[slice]:
    """Cut `width` columns into blocks whose `rows` rows stay in cache, or fill an accelerator."""
    step = 16 * max((2**17 if backend.on_host(like) else 2**27) // (16 * max(rows, 1)), 1)
    return [slice(start, min(start + step, width)) for start in range(0, width, step)]


class Pattern:
    """Where a tensor's entries are, sorted for each unfolding when that is first asked for."""

    def __init__(self, backend: Backend, coords: Array, shape: Sequence[int]) -> None:
        self.backend, self.coords, self.shape = backend, coords, tuple(shape)
        self._unfoldings: dict[tuple[int, ...], SparseRows] = {}

    def others(self, *modes: int) -> list[int]:
        """All modes but these."""
        return [n for n in range(len(self.shape)) if n not in modes]

    def keys(self, modes: Sequence[int]) -> tuple[Array, int]:
        """For each entry a number for its indices in `modes`, and a bound on those numbers."""
        indices = rows_of(self.coords)
        return cell_keys(self.backend, [indices[n] for n in modes], [self.shape[n] for n in modes])

    def unfolding(self, *modes: int) -> SparseRows:
        """The unfolding with `modes` as its rows, and ones as its values."""
        if modes not in self._unfoldings:
            rows, size = self.keys(modes)
            columns = [self.coords[n, :] for n in self.others(*modes)]
            self._unfoldings[modes] = self.backend.sparse.by_row(rows, columns, None, size)
        return self._unfoldings[modes]


class SparseProducts:
    """A pattern with values, or with ones if `values` is None."""

    def __init__(self, pattern: Pattern, values: Array | None) -> None:
        self.pattern, self.values = pattern, values
        self.backend, self.xp, self.shape = pattern.backend, pattern.backend.xp, pattern.shape
        self._unfoldings: dict[tuple[int, ...], SparseRows] = {}
        self._gatherable: dict[int, tuple[Array, Array]] = {}

    def _unfolding(self, *modes: int) -> SparseRows:
        if modes not in self._unfoldings:
            self._unfoldings[modes] = self.pattern.unfolding(*modes).with_values(self.values)
        return self._unfoldings[modes]

    def mttkrp(self, factors: Sequence[Array], mode: int) -> Array:
        """Contract all modes but one with rank-first factors (..., R, I_n), giving the same."""
        others = self.pattern.others(mode)
        for n in others:
            if self._gatherable.get(n, [None])[0] is not factors[n]:
                columns = self.xp.reshape(factors[n], (-1, self.shape[n])).mT
                self._gatherable[n] = factors[n], self.backend.sparse.for_gathering(columns)
        sums = self._unfolding(mode).multiply([self._gatherable[n][1] for n in others])
        return self.xp.reshape(sums.mT, (*factors[others[0]].shape[:-1], self.shape[mode]))

    def multiply_modes(self, matrices: Sequence[Array | None]) -> Array:
        """The dense tensor with each mode multiplied by its matrix (J_n, I_n), if it has one."""
        xp, shape = self.xp, self.shape
        sizes = [i if u is None else u.shape[0] for i, u in zip(shape, matrices, strict=True)]
        checks.dense_size(sizes, "the product of the sparse tensor with its factors")
        given = {n: u for n, u in enumerate(matrices) if u is not None}
        if not given:
            cells, size = self.pattern.keys(range(len(shape)))
            zeros = xp.zeros(size, dtype=self.values.dtype, device=cells.device)
            return xp.reshape(self.backend.sparse.scatter(cells, self.values, zeros), shape)
        last: list[Array | None] = [None] * len(shape)
        if len(given) == len(shape):  # one mode makes the rows, and is multiplied when dense
            mode = min(given, key=lambda n: (self._nnz + shape[n]) / sizes[n])
            last[mode] = given.pop(mode)
        whole = self.pattern.others(*given)
        product = self._times_kronecker(self._unfolding(*whole), list(given.values()))
        product = xp.reshape(product, (*(shape[n] for n in whole), *(sizes[n] for n in given)))
        product = permute_modes(xp, product, inverse_order([*whole, *given]))
        return multiply_modes(self.backend, product, last)

    @property
    def _nnz(self) -> int:
        return int(self.pattern.coords.shape[1])

    def _times_kronecker(self, rows: SparseRows, matrices: Sequence[Array]) -> Array:
        """A Kronecker product is a Khatri-Rao product of matrices with repeated columns."""
        xp, first = self.xp, matrices[0]
        ranks, height = [u.shape[0] for u in matrices], sum(u.shape[1] for u in matrices)
        picks = self.backend.from_numpy(np.indices(ranks).reshape(len(ranks), -1), first.device)
        parts = []
        for block in column_blocks(self.backend, first, math.prod(ranks), height):
            picked = [xp.take(u, picks[n, block], axis=0).mT for n, u in enumerate(matrices)]
            parts.append(rows.multiply([self.backend.sparse.for_gathering(u) for u in picked]))
        return xp.concat(parts, axis=1) if len(parts) > 1 else parts[0]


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
        cuts = np.append(np.arange(0, self.count, max(_ROOM // width, 1)), self.count)
        entries = xp.searchsorted(self.fibers, backend.from_numpy(cuts, basis.device))
        spans = zip(pairwise(cuts.tolist()), pairwise(backend.to_numpy(entries).tolist()), strict=True)
        total = xp.zeros((width, width), dtype=basis.dtype, device=basis.device)
        for (start, stop), span in spans:
            part = self._adjoint_rows(start, stop, slice(*span)).multiply([basis])
            total = total + adjoint(xp, part) @ part
        return total
