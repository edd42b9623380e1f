"""Matrices with orthonormal columns: making them, and fixing what is arbitrary about them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nmode.algebra.arrays import adjoint, is_double, nonzero_or_one
from nmode.algebra.gram import Tensor
from nmode.algebra.norms import wide_dtype
from nmode_backends import Array, Backend

# One basis (*batch, I_n, R_n) for each mode, or None for a mode that stays whole.
Bases = list[Array | None]

# From this many operations on, Householder's QR takes several times as long as Cholesky's.
_LARGE = 10**6


def widened(backend: Backend, x: Array) -> Array:
    """`x` in the widest real or complex type of its device."""
    return x if is_double(backend.xp, x.dtype) else backend.xp.astype(x, wide_dtype(backend, x))


def eigenpairs(backend: Backend, hermitian: Array) -> tuple[Array, Array]:
    """Eigenvalues in descending order and their vectors, in the widest type."""
    xp = backend.xp
    values, vectors = xp.linalg.eigh(-widened(backend, hermitian))
    return -values, vectors


def orthonormal(backend: Backend, matrix: Array) -> Array:
    """Q of a QR decomposition. It has as many columns as `matrix`, even if they are dependent."""
    xp, q = backend.xp, widened(backend, matrix)
    rows, columns = matrix.shape[-2:]
    for _ in range(2 if rows * columns**2 >= _LARGE and rows >= 2 * columns else 0):
        gram = adjoint(xp, q) @ q
        lengths = nonzero_or_one(xp, xp.sqrt(xp.abs(xp.linalg.diagonal(gram))))[..., None, :]
        gram = gram / (lengths * lengths.mT)
        independence = float(xp.min(xp.linalg.eigvalsh(gram)))
        if independence < 1e5 * float(xp.finfo(q.dtype).eps):
            break
        q = q @ (adjoint(xp, xp.linalg.inv(xp.linalg.cholesky(gram))) / lengths.mT)
        if independence > 0.1:
            return xp.astype(q, matrix.dtype, copy=False)
    return xp.astype(xp.linalg.qr(q)[0], matrix.dtype, copy=False)


def random_columns(x: Tensor, rng: np.random.Generator, rows: int, count: int) -> Array:
    """Columns of about unit length, the same on every backend and for every item of a batch."""
    draws = (rng.random((rows, count), dtype=np.float32) - 0.5) * (12 / rows) ** 0.5
    columns = x.backend.xp.astype(x.backend.from_numpy(draws, x.device), x.dtype)
    return x.backend.xp.broadcast_to(columns, (*x.batch, rows, count))


def column_phases(xp: Any, basis: Array) -> Array:
    """The sign or phase of the largest entry of each unit column. Near ties go to the first."""
    sizes = xp.abs(basis)
    near = xp.max(sizes, axis=-2, keepdims=True) * (1 - float(xp.finfo(basis.dtype).eps) ** 0.7)
    ties = sizes >= near
    first = ties & (xp.cumulative_sum(xp.astype(ties, sizes.dtype), axis=-2) == 1)
    largest = xp.sum(xp.where(first, basis, 0), axis=-2, keepdims=True)
    return largest / xp.abs(largest)


def without(bases: Sequence[Array | None], mode: int) -> Bases:
    """`bases` with one mode left whole."""
    return [None if n == mode else basis for n, basis in enumerate(bases)]


def only(basis: Array | None, mode: int, ndim: int) -> Bases:
    """Bases that leave all modes whole but one."""
    return [basis if n == mode else None for n in range(ndim)]


def overlaps(xp: Any, bases: Sequence[Array | None], factors: Sequence[Array | None]) -> Bases:
    """The matrices that take a model's core to the model's projection on `bases`."""
    return [
        factor if basis is None else adjoint(xp, basis) @ factor
        for basis, factor in zip(bases, factors, strict=True)
    ]
