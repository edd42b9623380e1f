"""A sparse tensor projected on some bases, which stays sparse in the modes that are left."""

import math
from collections.abc import Sequence
from typing import Any, NoReturn

from nmode.algebra.arrays import adjoints, composed, conj, only
from nmode.operands.base import Operand
from nmode.operands.coo.products import SparseProducts
from nmode.operands.dense import DenseOperand
from nmode_backends import Array


class SparseProjection(Operand):
    """x ×_n bases[n]^H, for the subspaces of the modes without a basis. It is never built.

    Its largest array is the projection on one more basis: about the size of a Tucker core.
    """

    def __init__(self, x: Operand, products: SparseProducts, bases: Sequence[Array | None]) -> None:
        self.backend, self.dtype, self.device = x.backend, x.dtype, x.device
        self.scale, self.energy = x.scale, x.energy
        self._x, self._products, self._bases = x, products, bases
        pairs = zip(x.shape, bases, strict=True)
        self.shape = tuple(size if u is None else u.shape[-1] for size, u in pairs)

    @property
    def pass_cost(self) -> int:
        return self._x.pass_cost * math.prod(u.shape[-1] for u in self._bases if u is not None)

    def project(self, bases: Sequence[Array | None]) -> Array:
        return self._x.project(composed(self._bases, bases))

    def gram(self, mode: int, basis: Array | None = None) -> Array:
        if basis is None:
            identity = self.xp.eye(self.shape[mode], dtype=self.dtype, device=self.device)
            return self.gram_product(mode, identity)
        rows = self.project(only(basis, mode, len(self.shape)))
        return DenseOperand.part_of(self, rows).gram(mode)

    def gram_product(self, mode: int, vectors: Array) -> Array:
        core = conj(self.xp, self.project(only(vectors, mode, len(self.shape))))
        return self._products.contract(core, adjoints(self.xp, self._bases), mode)

    def _unsupported(self, *arguments: Any, **options: Any) -> NoReturn:
        raise NotImplementedError("a sparse projection gives only subspaces and projections")

    mttkrps = residual = squared_residual = _unsupported
