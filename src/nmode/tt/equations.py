"""The normal equations of each core of a train or ring, from its observed entries.

An entry is linear in one matrix of a core, and its coefficients are the product of the other
cores' matrices. So each matrix of a core has its own least-squares problem.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from nmode.algebra.arrays import adjoint, block_entries, blocks, conj
from nmode.algebra.norms import squared_norm
from nmode.algebra.trains import merged, times_slices
from nmode_backends import Array, Backend

# The most entries of a slice in one matmul.
_RUN = 512


class ListedEntries:
    """Entries with their coordinates, for which a sweep costs r⁴ each.

    Args:
        coords: (ndim, n).
    """

    def __init__(
        self, backend: Backend, coords: Array, values: Array, shape: tuple[int, ...]
    ) -> None:
        self.count = values.shape[0]
        self.backend, self.values, self.coords = backend, values, backend.xp.unstack(coords)
        self._runs = [self._runs_of(row, n) for row, n in zip(self.coords, shape, strict=True)]
        self._fitted: Array = None

    def _runs_of(self, row: Array, size: int) -> tuple[Array, Array, Array]:
        """The entries in runs of one length within a slice: their numbers, a mask, the slices."""
        positions = self.backend.to_numpy(row)
        counts = np.bincount(positions, minlength=size)
        length = min(_RUN, max(4, math.ceil(len(positions) / np.count_nonzero(counts) / 3)))
        runs = -(-counts // length)
        owners, ends = np.repeat(np.arange(size), runs), np.cumsum(counts)
        within = np.arange(len(owners)) - (np.cumsum(runs) - runs)[owners]
        places = ((ends - counts)[owners] + length * within)[:, None] + np.arange(length)
        real = places < ends[owners, None]
        numbers = np.argsort(positions, kind="stable")[places * real]
        numbers, real, owners = (
            self.backend.from_numpy(a, row.device) for a in (numbers, real, owners)
        )
        return numbers, self.backend.xp.astype(real, self.values.dtype), owners

    def equations(self, cores: list[Array]) -> Iterator[tuple[Array, Array]]:
        """Yield for each core its (I, r r', r r') matrices and (I, r r', 1) right sides.

        The caller may replace the core just yielded.
        """
        xp, outer, like = self.backend.xp, cores[0].shape[0], self.values
        eye = xp.eye(outer, dtype=like.dtype, device=like.device)
        left = xp.broadcast_to(eye, (like.shape[0], outer, outer))
        rights = [left]  # transposed, so that they grow as the left ones do
        for core, positions in zip(cores[:0:-1], self.coords[:0:-1], strict=True):
            rights.append(
                times_slices(self.backend, rights[-1], xp.permute_dims(core, (2, 1, 0)), positions)
            )
        for mode, positions in enumerate(self.coords):
            yield self._of_core(left, rights.pop(), mode, cores[mode].shape[1])
            left = times_slices(self.backend, left, cores[mode], positions)
        self._fitted = xp.sum(xp.linalg.diagonal(left), axis=-1)

    def squared_residual(self) -> float:
        """That of the cores after the last whole sweep."""
        return float(squared_norm(self.backend, self.values - self._fitted))

    def _of_core(self, left: Array, right: Array, mode: int, size: int) -> tuple[Array, Array]:
        backend, xp, (numbers, real, owners) = self.backend, self.backend.xp, self._runs[mode]
        unknowns, length = left.shape[2] * right.shape[2], numbers.shape[1]
        step = block_entries(backend, left) // (max(length, unknowns) * unknowns)
        sums = []
        for (cut,) in blocks(owners.shape, step):
            chosen, weights = xp.reshape(numbers[cut, :], (-1,)), real[cut, :, None]
            a, b = xp.take(left, chosen, axis=0).mT, xp.take(right, chosen, axis=0)
            rows = xp.reshape(a * b if a.shape[2] == 1 else a @ b, (-1, length, unknowns))
            values = xp.reshape(xp.take(self.values, chosen), (-1, length, 1))
            rows = xp.concat([rows, values], axis=2) * weights
            sums.append(xp.reshape(adjoint(xp, rows) @ rows, (rows.shape[0], -1)))
        total = backend.sparse.segment_sum(owners, xp.concat(sums), size)
        total = xp.reshape(total, (size, unknowns + 1, unknowns + 1))
        return total[:, :unknowns, :unknowns], total[:, :unknowns, unknowns:]


class MaskedEntries:
    """A dense tensor and its mask, for which a sweep of a train costs r² for each cell.

    Args:
        values: With zeros in the holes.
        mask: Ones and zeros of the same type.
    """

    def __init__(self, backend: Backend, values: Array, mask: Array, count: int) -> None:
        self.backend, self.values, self.mask, self.count = backend, values, mask, count
        self._fitted: Array = None

    def equations(self, cores: list[Array]) -> Iterator[tuple[Array, Array]]:
        """As `ListedEntries.equations`."""
        xp = self.backend.xp
        left = xp.ones((1, 1, 1), dtype=self.values.dtype, device=self.values.device)
        rights = [left]
        for core in cores[:0:-1]:
            rights.append(merged(xp, [core, rights[-1]]))
        for mode in range(len(cores)):
            (r, size, q), before, after = cores[mode].shape, left[0, ...], rights.pop()[..., 0].mT
            pairs = self._contracted(self.mask, before, after, _pairs)
            pairs = xp.permute_dims(xp.reshape(pairs, (r, r, size, q, q)), (2, 0, 3, 1, 4))
            sides = xp.permute_dims(self._contracted(self.values, before, after, conj), (1, 0, 2))
            yield xp.reshape(pairs, (size, r * q, r * q)), xp.reshape(sides, (size, r * q, 1))
            left = merged(xp, [left, cores[mode]])
        self._fitted = xp.reshape(left, self.values.shape)

    def squared_residual(self) -> float:
        """That of the cores after the last whole sweep."""
        residual, self._fitted = self._fitted, None
        residual -= self.values
        residual *= self.mask
        return float(squared_norm(self.backend, residual))

    def _contracted(
        self, x: Array, before: Array, after: Array, form: Callable[..., Array]
    ) -> Array:
        """The sum of form(before)[a, :] x[a, :, b] form(after)[b, :], from the longer side."""
        xp, (rows, rank), (columns, other) = self.backend.xp, before.shape, after.shape
        step = 4 * block_entries(self.backend, x) // max(rank, other) ** 2
        if rows >= columns:
            x = xp.reshape(x, (rows, -1))
            half = sum(form(xp, before[c, :]).mT @ x[c, :] for (c,) in blocks([rows], step))
            whole = xp.reshape(half, (-1, columns)) @ form(xp, after)
            return xp.reshape(whole, (-1, x.shape[1] // columns, whole.shape[1]))
        x = xp.reshape(x, (-1, columns))
        half = sum(x[:, c] @ form(xp, after[c, :]) for (c,) in blocks([columns], step))
        whole = form(xp, before).mT @ xp.reshape(half, (rows, -1))
        return xp.reshape(whole, (whole.shape[0], x.shape[0] // rows, -1))


def _pairs(xp: Any, rows: Array) -> Array:
    """The outer product of each row's conjugate with itself."""
    return xp.reshape(conj(xp, rows)[:, :, None] * rows[:, None, :], (rows.shape[0], -1))
