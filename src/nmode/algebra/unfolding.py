"""Rearrangements of a tensor's entries. They keep its type, and are views where they can be."""

import math
from collections.abc import Sequence

from nmode import checks
from nmode_backends import Array, adopt


def unfold(x: Array, mode: int | str, *, order: str = "F") -> Array:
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
    names, (backend, x) = getattr(x, "dims", None), adopt(x)
    xp, sizes = backend.xp, [*x.shape]
    mode = checks.mode(mode, len(sizes), "mode", names)
    rows, sizes = sizes[mode], sizes[:mode] + sizes[mode + 1 :]  # a compiler cannot trace `pop`
    columns = math.prod(sizes)
    if order == "C":
        return xp.reshape(xp.moveaxis(x, mode, 0), (rows, columns))
    _check_kolda(order)
    others = [axis for axis in range(len(sizes), -1, -1) if axis != mode]
    if mode == len(sizes) and backend.is_contiguous(x):
        # The transpose is made of whole rows of x, which are copied several times faster.
        return xp.reshape(xp.permute_dims(x, (*others, mode)), (columns, rows)).mT
    return xp.reshape(xp.permute_dims(x, (mode, *others)), (rows, columns))


def fold(matrix: Array, mode: int, shape: Sequence[int], *, order: str = "F") -> Array:
    """Return the tensor of `shape` whose unfolding along `mode`, in this `order`, is `matrix`.

    Example:
        >>> import nmode
        >>> nmode.fold([[1, 3, 5, 7], [2, 4, 6, 8]], 0, (2, 2, 2))[:, :, 1]
        array([[5, 7],
               [6, 8]])
    """
    backend, matrix = adopt(matrix)
    xp, sizes = backend.xp, [*checks.shape(shape)]
    mode = checks.mode(mode, len(sizes))
    rows, sizes = sizes[mode], sizes[:mode] + sizes[mode + 1 :]
    columns = math.prod(sizes)
    if matrix.shape != (rows, columns):
        raise ValueError(
            f"matrix must have shape {(rows, columns)} to fold along mode {mode} into shape "
            f"{checks.shape(shape)}, got {tuple(matrix.shape)}"
        )
    if order == "C":
        return xp.moveaxis(xp.reshape(matrix, (rows, *sizes)), 0, mode)
    _check_kolda(order)
    axes = list(range(len(sizes), 0, -1))
    axes = [*axes[:mode], 0, *axes[mode:]]
    return xp.permute_dims(xp.reshape(matrix, (rows, *sizes[::-1])), tuple(axes))


def _check_kolda(order: str) -> None:
    if order != "F":
        raise ValueError(f"order must be 'F' (Kolda and Bader) or 'C' (TensorLy), got {order!r}")


def fiber(x: Array, mode: int | str, index: Sequence[int] | int) -> Array:
    """Return the vector along `mode` at which `index` fixes the other modes, in their order.

    Example:
        >>> import numpy as np, nmode
        >>> nmode.fiber(np.arange(24).reshape(2, 3, 4), 1, (1, 0))  # x[1, :, 0]
        array([12, 16, 20])
    """
    names, (_, x) = getattr(x, "dims", None), adopt(x)
    shape, key = x.shape, checks.one_or_more(index)
    mode = checks.mode(mode, len(shape), "mode", names)
    if len(key) != len(shape) - 1:
        raise ValueError(f"index must fix the {len(shape) - 1} other modes, got {index!r}")
    key.insert(mode, slice(None))
    for axis, size in enumerate(shape):
        if axis != mode:
            key[axis] = checks.index(key[axis], size, axis)
    return x[tuple(key)]


def slices(x: Array, mode: int | str) -> list[Array]:
    """Return the sections of `x` with `mode` fixed, one for each of its indices.

    At order 3, modes 0, 1 and 2 give the horizontal, lateral and frontal slices.

    Example:
        >>> import numpy as np, nmode
        >>> [part.shape for part in nmode.slices(np.ones((3, 4, 2)), 2)]
        [(3, 4), (3, 4)]
    """
    names, (backend, x) = getattr(x, "dims", None), adopt(x)
    return list(backend.xp.unstack(x, axis=checks.mode(mode, x.ndim, "mode", names)))
