"""Products without a sum: outer, Kronecker, Khatri-Rao and Hadamard."""

import math
from collections.abc import Sequence
from typing import Any

from nmode import checks
from nmode.algebra.arguments import as_numbers
from nmode_backends import Array


def outer(vectors: Sequence[Array]) -> Array:
    """Return the rank-one tensor a ∘ b ∘ ..., whose entry (i, j, ...) is a[i] b[j] ....

    Example:
        >>> import nmode
        >>> nmode.outer([[1, 2], [1, 10, 100]])
        array([[  1,  10, 100],
               [  2,  20, 200]])
    """
    backend, arrays = as_numbers(checks.sequence(vectors, "vectors"), "vectors")
    shape = sum([tuple(x.shape) for x in arrays], ())
    if any(x.ndim != 1 for x in arrays):
        raise ValueError(f"vectors must all have one axis, got shapes {_shapes(arrays)}")
    checks.dense_size(shape, "the outer product")
    xp, product = backend.xp, arrays[-1]
    for vector in arrays[-2::-1]:  # from the right, so that the innermost loop is long
        product = _times(xp, xp.reshape(vector, (vector.shape[0], *[1] * product.ndim)), product)
    return product


def kronecker(arrays: Sequence[Array]) -> Array:
    """Return A ⊗ B ⊗ ..., whose block (i, j) is A[i, j] (B ⊗ ...).

    The arrays may have any order. Those of lower order gain leading axes, so that a vector
    beside a matrix is a row.

    Example:
        >>> import nmode
        >>> nmode.kronecker([[1, 2], [[7], [8]]])
        array([[ 7, 14],
               [ 8, 16]])
    """
    backend, arrays = as_numbers(checks.sequence(arrays, "arrays"), "arrays")
    xp, ndim = backend.xp, max([x.ndim for x in arrays])
    shapes = [(1,) * (ndim - x.ndim) + tuple(x.shape) for x in arrays]
    checks.dense_size([math.prod(sizes) for sizes in zip(*shapes, strict=True)], "the product")
    product, inner = arrays[-1], shapes[-1]
    for x, shape in zip(arrays[-2::-1], shapes[-2::-1], strict=True):
        left = xp.reshape(backend.contiguous(x), sum([(size, 1) for size in shape], ()))
        right = xp.reshape(backend.contiguous(product), sum([(1, size) for size in inner], ()))
        inner = tuple([a * b for a, b in zip(shape, inner, strict=True)])
        product = xp.reshape(_times(xp, left, right), inner)
    return product


def khatri_rao(matrices: Sequence[Array]) -> Array:
    """Return A ⊙ B ⊙ ..., whose column r is the Kronecker product of the matrices' columns r.

    The rows of the last matrix vary fastest. Vectors count as single columns, and give a vector.

    Example:
        >>> import nmode
        >>> nmode.khatri_rao([[[1, 3], [2, 4]], [[5, 7], [6, 8]]])
        array([[ 5, 21],
               [ 6, 24],
               [10, 28],
               [12, 32]])
    """
    backend, arrays = as_numbers(checks.sequence(matrices, "matrices"), "matrices")
    xp, columns, rows = backend.xp, tuple(arrays[0].shape)[1:], 1
    for x in arrays:
        shape = tuple(x.shape)
        if len(shape) not in (1, 2) or shape[1:] != columns:
            raise ValueError(
                "matrices must have two axes and the same number of columns, "
                f"got shapes {_shapes(arrays)}"
            )
        rows *= shape[0]
    checks.dense_size((rows, *columns), "the Khatri-Rao product")
    product = arrays[-1]
    for x in arrays[-2::-1]:
        pairs = _times(xp, x[:, None, ...], product)
        product = xp.reshape(pairs, (x.shape[0] * product.shape[0], *columns))
    return product


def hadamard(arrays: Sequence[Array]) -> Array:
    """Return the elementwise product of arrays of one shape.

    Example:
        >>> import nmode
        >>> nmode.hadamard([[1, 2], [3, 4], [5, 6]])
        array([15, 48])
    """
    backend, arrays = as_numbers(checks.sequence(arrays, "arrays"), "arrays")
    product = arrays[0]
    for x in arrays[1:]:
        if x.shape != product.shape:
            raise ValueError(f"arrays must all have one shape, got {_shapes(arrays)}")
        product = _times(backend.xp, product, x)
    return product


def _times(xp: Any, a: Array, b: Array) -> Array:
    return a & b if a.dtype == xp.bool else a * b


def _shapes(arrays: Sequence[Array]) -> list[tuple[int, ...]]:
    return [tuple(x.shape) for x in arrays]
