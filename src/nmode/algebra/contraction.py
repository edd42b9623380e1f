"""One MTTKRP of a dense tensor in any layout."""

import math
from collections.abc import Sequence
from typing import Any

from nmode.algebra.arrays import memory_order, permute_modes
from nmode.algebra.matrix_products import column_khatri_rao
from nmode.algebra.mttkrp import DimensionTree, contract
from nmode.algebra.tree_plan import temporary_budget
from nmode_backends import Array, Backend

# An array of this many entries is made faster than a way around it is planned.
_SMALL = 2**14


def dense_mttkrp(backend: Backend, x: Array, factors: Sequence[Any], mode: int) -> Array:
    """Contract `x` with the columns of all factors (..., I_n, R) but one, giving (..., I_mode, R).

    All arrays have one type. Axes of `x` before its modes are a batch.
    """
    xp, ndim = backend.xp, len(factors)
    if not backend.is_contiguous(x):
        order = memory_order(backend, x, x.ndim - ndim)
        x, mode = permute_modes(xp, x, order), order.index(mode)
        factors = [factors[n] for n in order]
    shape, rank = tuple(x.shape), factors[mode - 1].shape[-1]
    size = math.prod(shape)
    cheap_to_unfold = len(shape) == ndim and (mode in (0, ndim - 1) or size <= _SMALL)
    if cheap_to_unfold and size * rank <= _SMALL * shape[mode]:  # the definition is fastest
        others = column_khatri_rao(xp, [*factors[:mode], *factors[mode + 1 :]])
        return xp.matmul(_unfolded(xp, x, mode, others.shape[0]), others)
    rows = [None if n == mode else factor.mT for n, factor in enumerate(factors)]
    axes, temporaries = _first_pass(shape[-ndim:], mode)
    if rank * temporaries > temporary_budget(math.prod(shape[-ndim:])) and not backend.is_traced(x):
        return DimensionTree(xp, x, range(ndim)).mttkrp(rows, mode).mT  # it works in blocks
    return contract(xp, x, rows, axes).finish(xp, rows, mode).mT


def _unfolded(xp: Any, x: Array, mode: int, columns: int) -> Array:
    """The unfolding in C order, which is a view for the first and the last mode."""
    if mode == x.ndim - 1:
        return xp.reshape(x, (columns, -1)).mT
    return xp.reshape(xp.moveaxis(x, mode, 0) if mode else x, (-1, columns))


def _first_pass(shape: Sequence[int], mode: int) -> tuple[range, int]:
    """The leading or trailing modes whose contraction leaves the fewest entries a component."""
    ndim, size = len(shape), math.prod(shape)
    best, least = range(0), 2 * size + 1
    for n in range(ndim):
        if n != mode:
            axes = range(n + 1) if n < mode else range(n, ndim)
            contracted = math.prod(shape[axes.start : axes.stop])
            entries = contracted + size // contracted
            if entries < least:
                best, least = axes, entries
    return best, least
