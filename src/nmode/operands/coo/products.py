"""Products of a sparse tensor with dense matrices, all through the backend's one contraction."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from nmode import checks
from nmode.algebra.arrays import inverse_order, permute_modes
from nmode.algebra.cells import cell_keys, rows_of
from nmode.algebra.products import multiply_modes
from nmode_backends import Array, Backend
from nmode_backends.kernels.sparse import SparseRows


def column_blocks(backend: Backend, like: Array, width: int, rows: int) -> list[slice]:
    """Cut `width` columns into blocks whose `rows` rows stay in cache, or fill an accelerator."""
    step = 16 * max((2**17 if backend.on_host(like) else 2**27) // (16 * max(rows, 1)), 1)
    return [slice(start, min(start + step, width)) for start in range(0, width, step)]


class Pattern:
    """Where a tensor's entries are, sorted for each unfolding when that is first asked for."""

    def __init__(self, backend: Backend, coords: Array, shape: Sequence[int]) -> None:
        self.backend, self.coords, self.shape = backend, coords, tuple(shape)
        self._unfoldings: dict[tuple[int, ...], SparseRows] = {}

    @cached_property
    def indices(self) -> list[Array]:
        """The index vector of each mode, in the narrowest type that all backends gather with."""
        xp = self.backend.xp
        return rows_of(xp.astype(self.coords, xp.int32) if max(self.shape) < 2**31 else self.coords)

    def others(self, *modes: int) -> list[int]:
        """All modes but these."""
        return [n for n in range(len(self.shape)) if n not in modes]

    def keys(self, modes: Sequence[int]) -> tuple[Array, int]:
        """For each entry a number for its indices in `modes`, and a bound on those numbers."""
        indices = rows_of(self.coords)
        return cell_keys(self.backend, [indices[n] for n in modes], [self.shape[n] for n in modes])

    def fiber_counts(self, mode: int) -> tuple[float, float]:
        """The sum, and the sum of squares, of the numbers of entries in the fibers of a mode."""
        keys = self.backend.to_numpy(self.keys(self.others(mode))[0])
        counts = np.unique_counts(keys).counts.astype(np.float64)
        return float(len(keys)), float(counts @ counts)

    def unfolding(self, *modes: int) -> SparseRows:
        """The unfolding with `modes` as its rows, and ones as its values."""
        if modes not in self._unfoldings:
            rows, size = self.keys(modes)
            columns = [self.indices[n] for n in self.others(*modes)]
            self._unfoldings[modes] = self.backend.sparse.by_row(rows, columns, None, size)
        return self._unfoldings[modes]


class SparseProducts:
    """A pattern with values. For MTTKRPs alone, `values` may be None, which means ones."""

    def __init__(self, pattern: Pattern, values: Array) -> None:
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
            cells, _ = self.pattern.keys(range(len(shape)))
            return self.backend.sparse.scattered(cells, self.values, shape)
        last: list[Array | None] = [None] * len(shape)
        if len(given) == len(shape):  # one mode makes the rows, and is multiplied when dense
            mode = min(given, key=lambda n: (self.values.shape[0] + shape[n]) / sizes[n])
            last[mode] = given.pop(mode)
        whole = self.pattern.others(*given)
        product = self._times_kronecker(self._unfolding(*whole), list(given.values()))
        product = xp.reshape(product, (*(shape[n] for n in whole), *(sizes[n] for n in given)))
        product = permute_modes(xp, product, inverse_order([*whole, *given]))
        return multiply_modes(self.backend, product, last)

    def contract(self, core: Array, matrices: Sequence[Array | None], mode: int) -> Array:
        """Y_(mode) @ core_(mode)^T for Y = `multiply_modes(matrices)`, without building Y.

        `mode` has no matrix. Each entry meets the fibers of `core` at its own indices in the
        other modes that have none.
        """
        xp, pattern, width = self.xp, self.pattern, core.shape[mode]
        given = {n: u for n, u in enumerate(matrices) if u is not None}
        whole = pattern.others(mode, *given)
        cells = pattern.keys(whole)[0] if whole else 0 * pattern.indices[mode]
        columns = [xp.astype(cells, pattern.indices[0].dtype), *(pattern.indices[n] for n in given)]
        rows, size = pattern.keys([mode])
        unfolding = self.backend.sparse.by_row(rows, columns, self.values, size)
        core, total = permute_modes(xp, core, [*given, *whole, mode]), 0
        for picks in np.ndindex(*core.shape[: len(given)]):
            parts = [xp.reshape(core[(*picks, ...)], (-1, width))]
            for pick, u in zip(picks, given.values(), strict=True):
                parts.append(xp.broadcast_to(u[pick, :][:, None], (u.shape[1], width)))
            total = total + unfolding.multiply(
                [self.backend.sparse.for_gathering(p) for p in parts]
            )
        return total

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
