"""Multilinear algebra on dense arrays."""

from nmode.algebra.matrix_products import hadamard, khatri_rao, kronecker, outer
from nmode.algebra.products import mode_product, multi_mode_product
from nmode.algebra.structure import diagonal_tensor, is_diagonal, is_symmetric, symmetrize
from nmode.algebra.unfolding import fiber, fold, slices, unfold

__all__ = [
    "diagonal_tensor",
    "fiber",
    "fold",
    "hadamard",
    "is_diagonal",
    "is_symmetric",
    "khatri_rao",
    "kronecker",
    "mode_product",
    "multi_mode_product",
    "outer",
    "slices",
    "symmetrize",
    "unfold",
]
