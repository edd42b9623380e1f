"""Starts for a train that is fitted to some entries, whose mean square is 1."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from nmode.algebra import trains
from nmode.algebra.arrays import conj
from nmode.algebra.subspace import eigenpairs, lanczos
from nmode.models.train import TTTensor
from nmode_backends import Array, Backend

# Noise in a start, without which the ranks that it leaves empty would stay so.
_NOISE = 0.05
# The extra columns and the steps of the range finder. A start needs no more than a rough subspace.
_EXTRA, _STEPS = 4, 12


def starts(
    backend: Backend,
    coords: Array,
    values: Array,
    shape: tuple[int, ...],
    bonds: Sequence[int],
    rng: np.random.Generator,
    init: str,
) -> Iterator[tuple[str, list[Array]]]:
    """Yield names and cores, for the ranks `bonds` after each mode, without end."""
    xp = backend.xp

    def drawn(base: Sequence[Array] | None = None) -> list[Array]:
        cores = TTTensor.random(shape, bonds, ring=True, seed=rng).to(values).cores
        if base is None:
            return list(cores)
        return [_within(xp, part, _NOISE * core) for part, core in zip(base, cores, strict=True)]

    if init == "auto":
        yield "spectral", drawn(_spectral(backend, coords, values, shape, bonds[:-1], rng))
        # Where entries are so few that no two share a fiber, only the mean shows.
        ones = [xp.ones((1, n, 1), dtype=values.dtype, device=values.device) for n in shape]
        yield "constant", drawn([*ones[:-1], ones[-1] * xp.mean(values)])
        back = _spectral(backend, xp.flip(coords, axis=0), values, shape[::-1], bonds[-2::-1], rng)
        yield "spectral", drawn(trains.mirrored(xp, back))
    while True:
        yield "random", drawn()


def _within(xp: Any, part: Array, core: Array) -> Array:
    """`core` with `part` in its first rows and columns."""
    rows, _, columns = part.shape
    return xp.concat([xp.concat([part, core[:rows, :, columns:]], axis=2), core[rows:, ...]])


def _spectral(
    backend: Backend,
    coords: Array,
    values: Array,
    shape: Sequence[int],
    ranks: Sequence[int],
    rng: np.random.Generator,
) -> list[Array]:
    """The TT-SVD with zeros in the holes, and without the bias that they give a Gram matrix.

    An entry meets itself in that matrix far more often than its neighbours, so its own square is
    taken out (Cai et al., 2021).
    """
    xp, positions, cores = backend.xp, backend.to_numpy(coords), []
    columns = [np.zeros(values.shape[0], np.int64)]
    for size, row in zip(shape[:0:-1], positions[:0:-1], strict=True):
        columns.append(np.unique(columns[-1] * size + row, return_inverse=True)[1])
    holes, carried = 1 - values.shape[0] / math.prod(shape), values[:, None]
    for mode, (size, rank) in enumerate(zip(shape[:-1], ranks, strict=True)):
        gram = _Gram(backend, carried, positions[mode], size, columns.pop(), holes)
        basis = gram.leading(min(rank, gram.rows), rng) * math.sqrt(size)
        cores.append(xp.permute_dims(xp.reshape(basis, (size, carried.shape[1], -1)), (1, 0, 2)))
        core, row = conj(xp, cores[-1]), coords[mode, :]
        carried = trains.times_slices(backend, carried[:, None, :], core, row)[:, 0, :]
    last = backend.sparse.segment_sum(coords[-1, :], carried, shape[-1])
    return [*cores, last.mT[..., None] * (shape[-1] / values.shape[0])]


class _Gram:
    """That of the sparse matrix which has `carried[n]` in the rows of slice `positions[n]`."""

    def __init__(
        self,
        backend: Backend,
        carried: Array,
        positions: np.ndarray,
        size: int,
        columns: np.ndarray,
        holes: float,
    ) -> None:
        xp, sparse, (count, rank) = backend.xp, backend.sparse, carried.shape
        self.backend, self.rows, self.like = backend, size * rank, carried
        carried = carried / (float(xp.linalg.vector_norm(carried)) or 1)
        places = (positions[:, None] * rank + np.arange(rank)).ravel(), columns.repeat(rank)
        rows, across = (backend.from_numpy(indices, carried.device) for indices in places)
        flat = xp.reshape(carried, (-1,))
        self.matrix = sparse.by_row(rows, [across], flat, self.rows)
        self.adjoint = sparse.by_row(across, [rows], conj(xp, flat), int(columns.max()) + 1)
        each = backend.from_numpy(np.arange(count).repeat(rank), carried.device)
        own = sparse.by_row(rows, [each], flat, self.rows).multiply([conj(xp, carried)])
        self.own = holes * xp.reshape(own, (size, rank, rank))

    def product(self, vectors: Array) -> Array:
        xp, vectors = self.backend.xp, self.backend.contiguous(vectors)
        own = self.own @ xp.reshape(vectors, (*self.own.shape[:2], -1))
        whole = self.matrix.multiply([self.adjoint.multiply([vectors])])
        return whole - xp.reshape(own, vectors.shape)

    def leading(self, rank: int, rng: np.random.Generator) -> Array:
        backend, xp, like, width = self.backend, self.backend.xp, self.like, rank + _EXTRA
        if self.rows <= 4 * width:
            eye = xp.eye(self.rows, dtype=like.dtype, device=like.device)
            return eigenpairs(backend, self.product(eye))[1][:, :rank]
        start = backend.from_numpy(rng.standard_normal((self.rows, width)), like.device)
        found = lanczos(backend, self.product, xp.astype(start, like.dtype), rank, 1e-4, _STEPS)
        return found[1][:, :rank]
