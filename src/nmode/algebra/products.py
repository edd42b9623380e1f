"""n-mode products, and the kernels that contract a tensor without unfolding it."""

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from operator import add
from typing import Any

from nmode import checks
from nmode.algebra.arguments import as_floats
from nmode.algebra.arrays import (
    adjoint,
    block_entries,
    blocks,
    conj,
    inverse_order,
    is_double,
    memory_order,
    permute_modes,
)
from nmode.algebra.norms import wide_dtype
from nmode_backends import Array, Backend

# A side of a matmul is narrow at this many columns, or this many times fewer than it sums over.
_SLIVER = 4
# An array of fewer entries is copied faster than a way around that is planned.
_TINY = 2**13
# An array of fewer entries stays in cache, where any shape of matmul is fast.
_SMALL = 2**16
# A longer sum with few results is taken in runs of this many terms.
_RUN = 2**11
# Writing an entry to memory takes as long as about this many multiplications.
_WRITE_COST = 32
# Columns in a block, below which adding up the blocks' Gram matrices costs as much as making them.
_COLUMNS = 4096


def row_khatri_rao(xp: Any, rows: Sequence[Array]) -> Array:
    """The Khatri-Rao product of rank-first matrices (..., R, I_n), the last index fastest."""
    product = rows[0]
    for matrix in rows[1:]:
        pairs = product[..., None] * matrix[..., None, :]
        *lead, slow, fast = pairs.shape
        product = xp.reshape(pairs, (*lead, slow * fast))
    return product


def multiply_mode(xp: Any, x: Array, matrix: Array, mode: int, batch_dims: int = 0) -> Array:
    """Multiply a mode of a C-ordered `x` by `matrix` (..., J, I), through views alone.

    A vector in place of the matrix drops the mode.
    """
    shape, axis = tuple(x.shape), batch_dims + mode
    if len(shape) == 3 and mode and not batch_dims:  # already a stack of matrices
        if mode == 1 and min(shape[0], shape[2]) > 1:
            return xp.matmul(matrix, x)
        if mode == 2 and math.prod(shape) < _TINY:
            return xp.matmul(x, matrix if matrix.ndim == 1 else matrix.mT)
    batch, size, after = shape[:batch_dims], shape[axis], shape[axis + 1 :]
    left, right = math.prod(shape[batch_dims:axis]), math.prod(after)
    result = shape[:axis] + tuple(matrix.shape)[-2:-1] + after
    if right == 1:
        matrix = matrix if matrix.ndim == 1 else matrix.mT
        return xp.reshape(xp.matmul(xp.reshape(x, (*batch, left, size)), matrix), result)
    if left == 1:
        return xp.reshape(xp.matmul(matrix, xp.reshape(x, (*batch, size, right))), result)
    matrix = matrix if matrix.ndim < 3 else matrix[..., None, :, :]
    return xp.reshape(xp.matmul(matrix, xp.reshape(x, (*batch, left, size, right))), result)


def multiply_modes(backend: Backend, x: Array, matrices: Sequence[Array | None]) -> Array:
    """Multiply each of the last `len(matrices)` modes by its matrix (..., J_n, I_n), if any.

    The modes that shrink most go first, and no permuted layout of `x` is copied.
    """
    xp, batch_dims = backend.xp, x.ndim - len(matrices)
    for mode in _cheapest_first(matrices):
        if math.prod(x.shape) < _TINY:
            x = multiply_mode(xp, backend.contiguous(x), matrices[mode], mode, batch_dims)
        elif backend.is_contiguous(x):
            x = _multiply_stored(backend, x, matrices[mode], mode, batch_dims)
        else:
            order = memory_order(backend, x, batch_dims)
            stored, axis = permute_modes(xp, x, order), order.index(mode)
            product = _multiply_stored(backend, stored, matrices[mode], axis, batch_dims)
            x = permute_modes(xp, product, inverse_order(order))
    return x


def _multiply_stored(backend: Backend, x: Array, u: Array, mode: int, batch_dims: int) -> Array:
    """`multiply_mode`, but for the shapes of matmul that BLAS takes at half its speed or less."""
    xp, shape = backend.xp, tuple(x.shape)
    if batch_dims or math.prod(shape) < _SMALL or not backend.on_host(x):
        return multiply_mode(xp, x, u, mode, batch_dims)
    before, (rows, size), after = shape[:mode], u.shape, shape[mode + 1 :]
    left, right = math.prod(before), math.prod(after)
    narrow = 3 * _SLIVER if rows >= 32 else _SLIVER  # a 3 x 3 kernel is, beside a large matrix
    if right == 1 and _SLIVER * rows <= size and is_double(xp, x.dtype):
        # A tall, narrow result: form its transpose. In single precision it is faster as it is.
        product = xp.matmul(u, xp.reshape(x, (left, size)).mT).mT
    elif left == 1 and size > 16 * _RUN and rows * right < _RUN // 4:
        product = _matmul_in_runs(xp, u, xp.reshape(x, (size, right)))
    elif 1 < right <= narrow < size and left > 1 and not backend.tracks_gradient(x):
        # Many narrow results, as for the channels of an image: transpose blocks within the cache.
        stack, step = xp.reshape(x, (left, size, right)), _SMALL // (size * right)
        parts = [multiply_mode(xp, stack[cut, ...].mT, u, 2).mT for (cut,) in blocks([left], step)]
        product = xp.concat(parts)
    else:
        return multiply_mode(xp, x, u, mode)
    return xp.reshape(product, (*before, rows, *after))


def _matmul_in_runs(xp: Any, a: Array, b: Array) -> Array:
    """a @ b as a stack of shorter products, since BLAS does not share out one long sum."""
    count = b.shape[0] // _RUN
    whole = count * _RUN
    left = xp.moveaxis(xp.reshape(a[:, :whole], (a.shape[0], count, _RUN)), 1, 0)
    runs = xp.matmul(left, xp.reshape(b[:whole, :], (count, _RUN, b.shape[1])))
    return xp.sum(runs, axis=0) + xp.matmul(a[:, whole:], b[whole:, :])


def _cheapest_first(matrices: Sequence[Array | None]) -> list[int]:
    """The order of products that costs least, if each entry of a result costs I + `_WRITE_COST`.

    Of equal modes, those that grow go from the last and the others from the first, so that the
    largest product is a single matmul. It is sorted by comparisons, which a compiler can trace.
    """
    axes: list[int] = []
    keys: list[float] = []
    for axis, matrix in enumerate(matrices):
        if matrix is not None:
            *_, rows, size = matrix.shape
            key = (1 - size / (rows or 1)) / (size + _WRITE_COST)
            place = len(keys)
            while place and (keys[place - 1] > key or keys[place - 1] == key > 0):
                place -= 1
            axes.insert(place, axis)
            keys.insert(place, key)
    return axes


class Unfolding:
    """The matrix A = gain * X_(axis), or its transpose. Its columns are in no set order.

    Args:
        x: The tensor in C order, after `batch_dims` axes of a batch.
        gain: A number for each item of the batch, or None for 1.
    """

    def __init__(
        self,
        backend: Backend,
        x: Array,
        axis: int,
        batch_dims: int = 0,
        gain: Array | None = None,
        transposed: bool = False,
    ) -> None:
        self.backend, self.gain, self.transposed = backend, gain, transposed
        self.batch, shape = tuple(x.shape[:batch_dims]), x.shape[batch_dims:]
        left, size, right = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
        self.x = backend.xp.reshape(x, (*self.batch, left, size, right))
        self.rows: int = left * right if transposed else size
        self.columns: int = size if transposed else left * right

    def transpose(self) -> "Unfolding":
        """A^T, whose columns are the slices of the tensor in their order."""
        return Unfolding(self.backend, self.x, 1, len(self.batch), self.gain, not self.transposed)

    def gram(self, basis: Array | None = None) -> Array:
        """Z @ Z^H for Z = A or basis^H @ A, added up in the widest type."""
        xp, wide = self.backend.xp, wide_dtype(self.backend, self.x)
        parts = self._blocks(_COLUMNS) if basis is None else self._projected(basis)
        total = reduce(add, (xp.astype(z @ adjoint(xp, z), wide, copy=False) for z in parts))
        return self._gained(self._gained(total)) if basis is None else total

    def gram_product(self, vectors: Array) -> Array:
        """A @ (A^H @ vectors), with both products taken while a block is in cache."""
        xp = self.backend.xp
        rows = self._gained(adjoint(xp, vectors))
        # Each block adds a term of the result's size, so it has to be wider than that.
        parts = self._blocks(_COLUMNS // 16, 6 * vectors.shape[-1])
        terms = ((rows @ block) @ adjoint(xp, block) for block in parts)
        return adjoint(xp, self._gained(reduce(add, terms)))

    def project(self, basis: Array) -> Array:
        """basis^H @ A."""
        return self.backend.xp.concat(list(self._projected(basis)), axis=-1)

    def _projected(self, basis: Array) -> Iterator[Array]:
        rows = self._gained(adjoint(self.backend.xp, basis))
        return (rows @ block for block in self._blocks(_COLUMNS))

    def _gained(self, matrices: Array) -> Array:
        return matrices if self.gain is None else matrices * self.gain[..., None, None]

    def _blocks(self, columns: int, least: int = 0) -> Iterator[Array]:
        """Blocks that are views, or for an axis in the middle, small copies."""
        left, size, right = self.x.shape[-3:]
        fewest = max(least, block_entries(self.backend, self.x) // self.rows)
        if fewest >= self.columns:
            yield self._matrix(self.x)
            return
        step, every = max(fewest, min(columns, self.columns // 12), 1), slice(None)
        for cut in blocks((size,) if self.transposed else (left, right), step):
            lefts, middle, rights = (
                (every, *cut, every) if self.transposed else (cut[0], every, cut[1])
            )
            yield self._matrix(self.x[..., lefts, middle, rights])

    def _matrix(self, block: Array) -> Array:
        xp, (left, size, right) = self.backend.xp, block.shape[-3:]
        if left == 1 or right == 1:
            matrix = block[..., 0, :, :] if left == 1 else block[..., 0].mT
        else:
            matrix = xp.reshape(permute_modes(xp, block, (1, 0, 2)), (*self.batch, size, -1))
        return matrix.mT if self.transposed else matrix


def mode_product(x: Array, u: Array, mode: int | str) -> Array:
    """Return x ×_mode u: each fiber of `x` along `mode`, multiplied by `u`.

    Args:
        x: A tensor.
        u: A (J, I_mode) matrix, which gives the mode the size J, or a vector, which drops it.
        mode: The mode to multiply.

    Example:
        >>> import numpy as np, nmode
        >>> x = np.ones((3, 4, 2))
        >>> nmode.mode_product(x, np.ones((5, 4)), 1).shape
        (3, 5, 2)
        >>> nmode.mode_product(x, [1, 2, 3], 0)[0]
        array([6., 6.])
    """
    names, (backend, (x, u)) = getattr(x, "dims", None), as_floats((x, u), "x and u")
    shape = x.shape
    mode = checks.mode(mode, len(shape), "mode", names)
    _check_multiplier(u, shape, mode, "u")
    if math.prod(shape) + u.shape[0] < _TINY:
        return multiply_mode(backend.xp, backend.contiguous(x), u, mode)
    return _multiply(backend, x, {mode: u})


def multi_mode_product(
    x: Array,
    us: Sequence[Array | None],
    modes: Sequence[int | str] | None = None,
    *,
    adjoint: bool = False,
) -> Array:
    """Return `x` multiplied along several modes, in the order that costs least.

    Args:
        x: A tensor.
        us: Matrices and vectors, as in `mode_product`. None skips a mode.
        modes: The mode of `x` that each of `us` multiplies; by default all, in order.
        adjoint: Use the conjugate transposes of `us`, as a projection on Tucker factors does.

    Example:
        >>> import numpy as np, nmode
        >>> x = np.ones((3, 4, 2))
        >>> nmode.multi_mode_product(x, [np.ones(3), np.ones((5, 2))], [0, 2]).shape
        (4, 5)
    """
    if not checks.is_sequence(us):
        raise TypeError(f"us must be a list or tuple, got {type(us).__name__}")
    names = getattr(x, "dims", None)
    backend, (x, *given) = as_floats([x, *[u for u in us if u is not None]], "x and us")
    chosen = range(x.ndim) if modes is None else checks.modes(modes, x.ndim, "modes", names)
    if len(us) != len(chosen):
        raise ValueError(
            f"us must have one item for each of the modes {tuple(chosen)}, got {len(us)}; "
            "name the modes in `modes`, or skip one with None"
        )
    if adjoint:
        given = [conj(backend.xp, u.mT if u.ndim == 2 else u) for u in given]
    used = [mode for mode, u in zip(chosen, us, strict=True) if u is not None]
    by_mode = dict(zip(used, given, strict=True))
    for mode, u in by_mode.items():
        _check_multiplier(u, x.shape, mode, "the adjoint in us" if adjoint else "the item of us")
    return _multiply(backend, x, by_mode)


def _check_multiplier(u: Array, shape: Sequence[int], mode: int, name: str) -> None:
    given = u.shape
    if not 0 < len(given) < 3 or given[-1] != shape[mode]:
        raise ValueError(
            f"{name} for mode {mode} must have shape (J, {shape[mode]}) or ({shape[mode]},), "
            f"as x has shape {tuple(shape)}; got {tuple(given)}"
        )


def _multiply(backend: Backend, x: Array, by_mode: dict[int, Array]) -> Array:
    """Multiply some modes by their matrices or vectors."""
    shape, dropped = list(x.shape), []
    matrices: list[Array | None] = [None] * len(shape)
    for mode, u in by_mode.items():
        if u.ndim == 1:
            dropped.append(mode)
            u = u[None, :]
        matrices[mode], shape[mode] = u, u.shape[0]
    checks.dense_size(shape, "the product")
    product = multiply_modes(backend, x, matrices)
    return backend.xp.squeeze(product, axis=tuple(dropped)) if dropped else product
