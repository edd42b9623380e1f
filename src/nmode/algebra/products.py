"""n-mode products, and the kernels that contract a tensor without unfolding it."""

import math
from collections.abc import Sequence
from typing import Any

from nmode import checks
from nmode.algebra.arguments import as_floats
from nmode.algebra.arrays import conj, inverse_order, memory_order, permute_modes
from nmode_backends import Array, Backend


def row_khatri_rao(xp: Any, rows: Sequence[Array]) -> Array:
    """The Khatri-Rao product of rank-first matrices (..., R, I_n), the last index fastest."""
    product = rows[0]
    for matrix in rows[1:]:
        pairs = product[..., :, None] * matrix[..., None, :]
        product = xp.reshape(pairs, (*pairs.shape[:-2], pairs.shape[-2] * pairs.shape[-1]))
    return product


def multiply_mode(xp: Any, x: Array, matrix: Array, mode: int, batch_dims: int = 0) -> Array:
    """Multiply a mode of a C-ordered `x` by `matrix` (..., J, I), through views alone."""
    batch, shape = x.shape[:batch_dims], x.shape[batch_dims:]
    left, size, right = math.prod(shape[:mode]), shape[mode], math.prod(shape[mode + 1 :])
    if right == 1:
        product = xp.matmul(xp.reshape(x, (*batch, left, size)), matrix.mT)
    elif left == 1:
        product = xp.matmul(matrix, xp.reshape(x, (*batch, size, right)))
    else:
        stack = xp.reshape(x, (*batch, left, size, right))
        product = xp.matmul(matrix[..., None, :, :], stack)
    return xp.reshape(product, (*batch, *shape[:mode], matrix.shape[-2], *shape[mode + 1 :]))


def multiply_modes(backend: Backend, x: Array, matrices: Sequence[Array | None]) -> Array:
    """Multiply each of the last `len(matrices)` modes by its matrix (..., J_n, I_n), if any.

    The modes that shrink most go first, and no layout of `x` is copied.
    """
    xp = backend.xp
    batch_dims = x.ndim - len(matrices)
    order = memory_order(backend, x, batch_dims)
    product = permute_modes(xp, x, order)
    steps = [(axis, u) for axis, mode in enumerate(order) if (u := matrices[mode]) is not None]
    steps.sort(key=lambda step: 1 / max(step[1].shape[-1], 1) - 1 / max(step[1].shape[-2], 1))
    for axis, matrix in steps:
        product = multiply_mode(xp, product, matrix, axis, batch_dims)
    return permute_modes(xp, product, inverse_order(order))


def mode_product(x: Array, u: Array, mode: int) -> Array:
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
    backend, (x, u) = as_floats((x, u), "x and u")
    return _multiply(backend, x, {checks.mode(mode, x.ndim): u}, "u")


def multi_mode_product(
    x: Array,
    us: Sequence[Array | None],
    modes: Sequence[int] | None = None,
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
    if not isinstance(us, (list, tuple)):
        raise TypeError(f"us must be a list or tuple, got {type(us).__name__}")
    backend, (x, *given) = as_floats([x, *[u for u in us if u is not None]], "x and us")
    chosen = range(x.ndim) if modes is None else checks.modes(modes, x.ndim)
    if len(us) != len(chosen):
        raise ValueError(
            f"us must have one item for each of the modes {tuple(chosen)}, got {len(us)}; "
            "name the modes in `modes`, or skip one with None"
        )
    if adjoint:
        given = [conj(backend.xp, u.mT if u.ndim == 2 else u) for u in given]
    used = [mode for mode, u in zip(chosen, us, strict=True) if u is not None]
    name = "the adjoint of the item of us" if adjoint else "the item of us"
    return _multiply(backend, x, dict(zip(used, given, strict=True)), name)


def _multiply(backend: Backend, x: Array, by_mode: dict[int, Array], name: str) -> Array:
    """Check the matrix or vector of each mode, and multiply."""
    shape = list(x.shape)
    matrices: list[Array | None] = [None] * len(shape)
    dropped = []
    for mode, u in by_mode.items():
        if u.ndim not in (1, 2) or u.shape[-1] != shape[mode]:
            raise ValueError(
                f"{name} for mode {mode} must have shape (J, {shape[mode]}) or ({shape[mode]},), "
                f"as x has shape {tuple(x.shape)}; got {tuple(u.shape)}"
            )
        if u.ndim == 1:
            dropped.append(mode)
            u = u[None, :]
        matrices[mode], shape[mode] = u, u.shape[0]
    checks.dense_size(shape, "the product")
    product = multiply_modes(backend, x, matrices)
    return backend.xp.squeeze(product, axis=tuple(dropped)) if dropped else product
