"""Rearrangements of a tensor's entries. They keep its type, and are views where they can be."""

import math
from collections.abc import Sequence

from nmode import checks
from nmode.algebra.arrays import inverse_order
from nmode_backends import Array, adopt


def unfold(x: Array, mode: int, *, order: str = "F") -> Array:
    """Return the matrix whose columns are the fibers of `x` along `mode`.

    Args:
        x: A tensor of order 1 or more.
        mode: The mode that indexes the rows.
        order: Across the columns, "F" varies the first of the other modes fastest, as Kolda and
            Bader do. "C" varies the last fastest, as TensorLy does.

    Example:
        >>> import nmode
        >>> nmode.unfold([[[1, 5], [3, 7]], [[2, 6], [4, 8]]], 0)
        array([[1, 3, 5, 7],
               [2, 4, 6, 8]])
    """
    backend, x = adopt(x)
    xp, sizes = backend.xp, list(x.shape)
    mode = checks.mode(mode, len(sizes))
    axes = _unfolded_axes(len(sizes), mode, order)
    rows = sizes.pop(mode)
    if order == "F" and mode == len(sizes) and backend.is_contiguous(x):
        # The transpose is made of whole rows of x, which are copied several times faster.
        return xp.reshape(xp.permute_dims(x, (*axes[1:], mode)), (math.prod(sizes), rows)).mT
    return xp.reshape(xp.permute_dims(x, axes), (rows, math.prod(sizes)))


def fold(matrix: Array, mode: int, shape: Sequence[int], *, order: str = "F") -> Array:
    """Return the tensor of `shape` whose unfolding along `mode`, in this `order`, is `matrix`.

    Example:
        >>> import nmode
        >>> nmode.fold([[1, 3, 5, 7], [2, 4, 6, 8]], 0, (2, 2, 2))[:, :, 1]
        array([[5, 7],
               [6, 8]])
    """
    backend, matrix = adopt(matrix)
    sizes = checks.shape(shape)
    mode = checks.mode(mode, len(sizes))
    axes = _unfolded_axes(len(sizes), mode, order)
    permuted = tuple([sizes[axis] for axis in axes])
    expected = (permuted[0], math.prod(permuted[1:]))
    if matrix.shape != expected:
        raise ValueError(
            f"matrix must have shape {expected} to fold along mode {mode} into shape {sizes}, "
            f"got {tuple(matrix.shape)}"
        )
    return backend.xp.permute_dims(backend.xp.reshape(matrix, permuted), inverse_order(axes))


def _unfolded_axes(ndim: int, mode: int, order: str) -> tuple[int, ...]:
    """The mode of an unfolding's rows, and then those of its columns, slowest first."""
    if order not in ("F", "C"):
        raise ValueError(f"order must be 'F' (Kolda and Bader) or 'C' (TensorLy), got {order!r}")
    others = list(range(ndim) if order == "C" else range(ndim - 1, -1, -1))
    others.remove(mode)
    return (mode, *others)


def fiber(x: Array, mode: int, index: Sequence[int] | int) -> Array:
    """Return the vector along `mode` at which `index` fixes the other modes, in their order.

    Example:
        >>> import numpy as np, nmode
        >>> nmode.fiber(np.arange(24).reshape(2, 3, 4), 1, (1, 0))  # x[1, :, 0]
        array([12, 16, 20])
    """
    _, x = adopt(x)
    mode = checks.mode(mode, x.ndim)
    given = checks.one_or_more(index)
    if len(given) != x.ndim - 1:
        raise ValueError(f"index must fix the {x.ndim - 1} other modes, got {index!r}")
    given.insert(mode, slice(None))
    key = [i if n == mode else checks.index(i, x.shape[n], n) for n, i in enumerate(given)]
    return x[tuple(key)]


def slices(x: Array, mode: int) -> list[Array]:
    """Return the sections of `x` with `mode` fixed, one for each of its indices.

    At order 3, modes 0, 1 and 2 give the horizontal, lateral and frontal slices.

    Example:
        >>> import numpy as np, nmode
        >>> [part.shape for part in nmode.slices(np.ones((3, 4, 2)), 2)]
        [(3, 4), (3, 4)]
    """
    backend, x = adopt(x)
    return list(backend.xp.unstack(x, axis=checks.mode(mode, x.ndim)))
