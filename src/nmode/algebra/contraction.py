"""One MTTKRP of a dense tensor in any layout."""

from collections.abc import Sequence

from nmode.algebra.arrays import memory_order, permute_modes
from nmode.algebra.mttkrp import DimensionTree
from nmode_backends import Array, Backend


def dense_mttkrp(backend: Backend, x: Array, factors: Sequence[Array | None], mode: int) -> Array:
    """Contract `x` with the columns of all factors (..., I_n, R) but one, giving (..., I_mode, R).

    All arrays have one type. Axes of `x` before its modes are a batch.
    """
    order = memory_order(backend, x, x.ndim - len(factors))
    tree = DimensionTree(backend.xp, permute_modes(backend.xp, x, order), order)
    return tree.mttkrp([None if factor is None else factor.mT for factor in factors], mode).mT
