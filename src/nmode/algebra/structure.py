"""Diagonal and symmetric tensors."""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import pairwise
from operator import and_
from typing import Any, cast

from nmode import checks
from nmode.algebra.arguments import as_floats
from nmode.algebra.arrays import memory_order, permute_modes, working_dtype
from nmode_backends import Array, Backend, adopt

# Entries that are equal but for the order of their sums differ by less than this many eps.
_ROUNDING = 32


def diagonal_tensor(values: Array, ndim: int) -> Array:
    """Return the cubical tensor of order `ndim` with `values` at (i, ..., i), and zero elsewhere.

    Example:
        >>> import nmode
        >>> nmode.diagonal_tensor([1, 2], 3)[1]
        array([[0, 0],
               [0, 2]])
    """
    backend, values = adopt(values)
    if values.ndim != 1:
        raise ValueError(f"values must be a vector, got shape {tuple(values.shape)}")
    return superdiagonal(backend, values, checks.integer(ndim, "ndim", 1))


def superdiagonal(backend: Backend, values: Array, ndim: int) -> Array:
    """A diagonal tensor for each vector in a stack."""
    xp, (*batch, size) = backend.xp, values.shape
    checks.order(ndim, "the diagonal tensor")
    cube = (size,) * ndim
    shape, step = (*batch, *cube), _diagonal_step(cube)
    checks.dense_size(shape, "the diagonal tensor")
    if backend.on_host(values):  # zeros that are never written cost nothing
        flat = xp.zeros((*batch, size**ndim), dtype=values.dtype, device=values.device)
        flat[..., ::step] = values
    else:
        gaps = xp.zeros((*batch, size, step - 1), dtype=values.dtype, device=values.device)
        padded = xp.concat([values[..., None], gaps], axis=-1)
        flat = xp.reshape(padded, (*batch, size * step))[..., : size**ndim]
    return xp.reshape(flat, shape)


def _diagonal_step(shape: Sequence[int]) -> int:
    """How far (i + 1, ..., i + 1) lies from (i, ..., i) in C order."""
    step = 1
    for size in shape[1:]:
        step = step * size + 1
    return step


def is_diagonal(x: Array) -> bool:
    """Return whether all entries of `x` off the positions (i, ..., i) are exactly zero.

    Example:
        >>> import nmode
        >>> nmode.is_diagonal([[1, 0, 0], [0, 2, 0]])
        True
    """
    backend, x = adopt(x)
    xp = backend.xp
    x = x if backend.is_contiguous(x) else permute_modes(xp, x, memory_order(backend, x))
    shape = tuple(x.shape) or (1,)
    if 0 in shape:
        return True
    nonzero, step = xp.reshape(x != 0, (-1,)), _diagonal_step(shape)
    diagonal = nonzero[: (min(shape) - 1) * step + 1 : step]
    return _truth(backend, xp.count_nonzero(nonzero) == xp.count_nonzero(diagonal))


def symmetrize(x: Array, modes: Sequence[int | str] | None = None) -> Array:
    """Return the mean of `x` over all permutations of `modes`: the nearest symmetric tensor.

    Args:
        x: A tensor. Complex entries are not conjugated.
        modes: Modes of equal size; by default all.

    Example:
        >>> import nmode
        >>> nmode.symmetrize([[1, 2], [4, 5]])
        array([[1., 3.],
               [3., 5.]])
    """
    names, (backend, (x,)) = getattr(x, "dims", None), as_floats((x,), "x")
    chosen = _chosen(x, modes, names)
    if not _same_size(x, chosen):
        raise ValueError(f"modes {chosen} of x must have the same size, got shape {tuple(x.shape)}")
    # A tensor symmetric in k modes needs only k swaps to become symmetric in one more.
    for count, mode in enumerate(chosen[1:], start=1):
        if count == 1:
            share = x / 2
        else:  # in place from here on, since fresh memory costs more than the sums
            share = x
            share /= count + 1
        x = share + _swapped(backend.xp, share, mode, chosen[0])
        for other in chosen[1:count]:
            x += _swapped(backend.xp, share, mode, other)
    return x


def is_symmetric(x: Array, modes: Sequence[int | str] | None = None) -> bool:
    """Return whether no permutation of `modes`, by default all, changes `x`.

    Floating entries may differ by rounding: 32 eps of the largest finite one. NaN matches NaN.

    Example:
        >>> import numpy as np, nmode
        >>> x = nmode.outer([[1, 2], [1, 2], [3, 4]])
        >>> nmode.is_symmetric(x), nmode.is_symmetric(x, (0, 1))
        (False, True)
    """
    names, (backend, x) = getattr(x, "dims", None), adopt(x)
    xp, chosen = backend.xp, _chosen(x, modes, names)
    if not _same_size(x, chosen):
        return False
    if len(chosen) < 2 or 0 in x.shape:
        return True
    swaps = list(pairwise(chosen))  # those of neighbours generate all permutations
    if xp.isdtype(x.dtype, ("bool", "integral")):
        return _truth(backend, _all(xp, [x == _swapped(xp, x, *swap) for swap in swaps]))
    verdicts, largest = [], xp.max(xp.abs(x))
    if backend.is_traced(x) or not math.isfinite(backend.to_float(largest)):
        for part in (xp.isnan(x), xp.where(xp.isinf(x), x, 0)):
            verdicts += [part == _swapped(xp, part, *swap) for swap in swaps]
        x = xp.where(xp.isfinite(x), x, 0)
        largest = xp.max(xp.abs(x))
    eps = float(xp.finfo(working_dtype(backend, x.dtype, x.device)).eps)
    for swap in swaps:
        verdicts.append(xp.max(xp.abs(x - _swapped(xp, x, *swap))) <= _ROUNDING * eps * largest)
    return _truth(backend, _all(xp, verdicts))


def _all(xp: Any, verdicts: Sequence[Array]) -> Array:
    return reduce(and_, [xp.all(verdict) for verdict in verdicts])


def _chosen(x: Array, modes: Any, names: Sequence[str] | None) -> tuple[int, ...]:
    return tuple(range(x.ndim)) if modes is None else checks.modes(modes, x.ndim, "modes", names)


def _same_size(x: Array, modes: Sequence[int]) -> bool:
    return all(x.shape[a] == x.shape[b] for a, b in pairwise(modes))


def _swapped(xp: Any, x: Array, a: int, b: int) -> Array:
    axes = list(range(x.ndim))
    axes[a], axes[b] = b, a
    return xp.permute_dims(x, tuple(axes))


def _truth(backend: Backend, flag: Array) -> bool:
    """A Python bool, unless a compiler or vmap hides the value."""
    return cast(bool, flag) if backend.is_traced(flag) else bool(flag)
