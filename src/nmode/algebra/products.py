"""n-mode products and the special matrix products."""

import math
from collections.abc import Sequence
from typing import Any

from nmode import checks
from nmode.algebra.arrays import adjoint as conjugate_transpose
from nmode.algebra.arrays import inverse_order, memory_order, permute_modes
from nmode_backends import Array, Backend, common_backend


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
        product = xp.reshape(x, (*batch, left, size)) @ matrix.mT
    elif left == 1:
        product = matrix @ xp.reshape(x, (*batch, size, right))
    else:
        product = matrix[..., None, :, :] @ xp.reshape(x, (*batch, left, size, right))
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
    """The n-mode product."""
    return multi_mode_product(x, [u], [mode])


def multi_mode_product(
    x: Array,
    us: Sequence[Array | None],
    modes: Sequence[int] | None = None,
    *,
    adjoint: bool = False,
) -> Array:
    """Several n-mode products."""
    backend, (x,) = common_backend([x])
    matrices: list[Array | None] = [None] * x.ndim
    for mode, u in zip(checks.modes(modes or range(x.ndim), x.ndim), us, strict=True):
        matrices[mode] = conjugate_transpose(backend.xp, u) if adjoint and u is not None else u
    return multiply_modes(backend, x, matrices)


def khatri_rao(matrices: Sequence[Array]) -> Array:
    """The columnwise Kronecker product."""
    backend, arrays = common_backend(matrices)
    return row_khatri_rao(backend.xp, [matrix.mT for matrix in arrays]).mT
