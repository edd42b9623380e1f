"""Products without a sum: outer, Kronecker, Khatri-Rao and Hadamard."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from operator import and_, imul, mul
from typing import Any

from nmode import checks
from nmode.algebra.arguments import as_numbers
from nmode.algebra.products import row_khatri_rao
from nmode_backends import Array

Product = Callable[[Array, Array], Array]

# From this size on, the length of the innermost loop matters more than the number of calls.
_LARGE = 2**13


def outer(vectors: Sequence[Array]) -> Array:
    """Return the rank-one tensor a ∘ b ∘ ..., whose entry (i, j, ...) is a[i] b[j] ....

    Example:
        >>> import nmode
        >>> nmode.outer([[1, 2], [1, 10, 100]])
        array([[  1,  10, 100],
               [  2,  20, 200]])
    """
    backend, arrays = as_numbers(checks.sequence(vectors, "vectors"), "vectors")
    shape = [x.shape[0] for x in arrays if x.ndim == 1]
    if len(shape) != len(arrays):
        raise ValueError(f"vectors must all have one axis, got shapes {_shapes(arrays)}")
    checks.dense_size(shape, "the outer product")
    xp, product, times = backend.xp, arrays[-1], _times(backend.xp, arrays)
    for vector in arrays[-2::-1]:  # from the right, so that the innermost loop is long
        product = times(xp.reshape(vector, (vector.shape[0], *[1] * product.ndim)), product)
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
    shapes = _shapes(arrays)
    checks.dense_size(list(map(math.prod, shapes)), "the product of the arrays' entries")
    xp, times = backend.xp, _times(backend.xp, arrays)
    product, b = arrays[-1], shapes[-1]
    for n in range(len(arrays) - 2, -1, -1):
        a = shapes[n]
        if len(a) != len(b):
            a, b = (1,) * (len(b) - len(a)) + a, (1,) * (len(a) - len(b)) + b
        # Axes of the two alternate, so that each pair merges into one axis of the result.
        slow, fast = [1, 1] * len(a), [1, 1] * len(a)
        slow[::2], fast[1::2], merged = a, b, tuple(map(mul, a, b))
        left, right = xp.reshape(arrays[n], tuple(slow)), xp.reshape(product, tuple(fast))
        if math.prod(merged) > _LARGE:
            if min(math.prod(a[:-1]), math.prod(b[:-1])) > 8:
                # Spelling out the last pair of axes gives the innermost loop whole rows.
                left = xp.broadcast_to(left, (*slow[:-2], a[-1], b[-1]))
                right = xp.broadcast_to(right, (*fast[:-2], a[-1], b[-1]))
            left, right = backend.contiguous(left), backend.contiguous(right)
        product, b = xp.reshape(times(left, right), merged), merged
    return product


def khatri_rao(matrices: Sequence[Array]) -> Array:
    """Return A ⊙ B ⊙ ..., whose column r is the Kronecker product of the matrices' columns r.

    The rows of the last matrix vary fastest. Of vectors, it is the Kronecker product.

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
    if not columns:
        return kronecker(arrays)
    checks.dense_size((rows, *columns), "the Khatri-Rao product")
    times = _times(xp, arrays)
    if times is mul and rows > _LARGE and len(arrays) > 1 and 2 * columns[0] < shape[0]:
        # Rank-first, the innermost loop runs down the long columns.
        return row_khatri_rao(xp, [backend.contiguous(x.mT) for x in arrays]).mT
    return column_khatri_rao(xp, arrays, times)


def column_khatri_rao(xp: Any, matrices: Sequence[Array], times: Product = mul) -> Array:
    """The Khatri-Rao product of checked matrices (..., I_n, R), the last index fastest."""
    product = matrices[-1]
    for x in matrices[-2::-1]:
        (*batch, slow, rank), fast = x.shape, product.shape[-2]
        product = product[..., None, :, :] if batch else product
        pairs = times(xp.reshape(x, (*batch, slow, 1, rank)), product)
        product = xp.reshape(pairs, (*batch, slow * fast, rank))
    return product


def hadamard(arrays: Sequence[Array]) -> Array:
    """Return the elementwise product of arrays of one shape.

    Example:
        >>> import nmode
        >>> nmode.hadamard([[1, 2], [3, 4], [5, 6]])
        array([15, 48])
    """
    backend, arrays = as_numbers(checks.sequence(arrays, "arrays"), "arrays")
    shape = arrays[0].shape
    for x in arrays:
        if x.shape != shape:
            raise ValueError(f"arrays must all have one shape, got {_shapes(arrays)}")
    times = _times(backend.xp, arrays)
    if len(arrays) < 3 or times is not mul or backend.is_traced(x):
        return reduce(times, arrays)
    return reduce(imul, arrays[2:], arrays[0] * arrays[1])  # in place, as fresh memory is slow


def _times(xp: Any, arrays: Sequence[Array]) -> Product:
    """The product of two entries, which for Booleans the standard spells as AND."""
    return and_ if arrays[0].dtype == xp.bool else mul


def _shapes(arrays: Sequence[Array]) -> list[tuple[int, ...]]:
    return [tuple(x.shape) for x in arrays]
