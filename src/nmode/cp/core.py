"""Smaller stand-ins for the data, on which a stage of a fit runs.

Factors that lie within orthonormal bases have the same error on the data's Tucker core in those
bases as on the data, up to a constant. A core keeps the data's energy, and so counts that constant.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from nmode.algebra.arrays import conj
from nmode.algebra.norms import squared_norm
from nmode.models.cp import CPTensor
from nmode.models.tucker import TuckerTensor
from nmode.operands.base import Operand
from nmode.operands.dense import DenseOperand
from nmode.operands.in_memory import in_double
from nmode.tucker.holes import start_with_holes
from nmode.tucker.plan import lowered
from nmode.tucker.sketch import compress
from nmode_backends import Array, DType

# The most entries that are copied to double precision, unless a gradient needs them all.
_LARGEST_COPY = 2**24


class Core(NamedTuple):
    """An operand, and the bases (..., I_n, J_n) that lead to data of type `dtype`.

    A mode that is whole has None for a basis.
    """

    operand: Operand
    bases: Sequence[Array | None]
    dtype: DType

    @property
    def is_whole(self) -> bool:
        """Whether this is all of the data."""
        return all(basis is None for basis in self.bases)

    def entered(self, factors: Sequence[Array]) -> list[Array]:
        """Factors of the data as factors of the core."""
        xp, pairs = self.operand.xp, zip(factors, self.bases, strict=True)
        factors = [rows if basis is None else rows @ conj(xp, basis) for rows, basis in pairs]
        return [xp.astype(rows, self.operand.dtype, copy=False) for rows in factors]

    def left(self, factors: Sequence[Array]) -> list[Array]:
        """Factors of the core as factors of the data."""
        factors = [self.operand.xp.astype(rows, self.dtype, copy=False) for rows in factors]
        pairs = zip(factors, self.bases, strict=True)
        return [rows if basis is None else rows @ basis.mT for rows, basis in pairs]


def core_shape(shape: Sequence[int], rank: int) -> list[int]:
    """The shape of a core with room for `rank` components and some more."""
    modes = sum(size > 1 for size in shape)  # at a high order, spare columns multiply its size
    width = rank + math.ceil(max(rank // 2, 5) / max(modes - 2, 1))
    return [width if size > 1.25 * width else size for size in shape]


def leading_core(data: Operand, rank: int) -> Core | None:
    """The Tucker core, if sweeps on it save enough passes."""
    entries = math.prod(core_shape(data.shape, rank))
    pays = data.pass_cost >= max(8 * entries, 5 * 10**6 / rank)
    return tucker_core(data, rank) if pays else None


def tucker_core(data: Operand, rank: int) -> Core:
    """A core with columns to spare, unless the data clearly holds no more than `rank`."""
    values, bases = compress(data, _ranks(data, rank), rank)
    core = _operand(data, values, data.energy)
    return Core(in_double(core) or core, bases, data.dtype)  # small, so precision is free


def filled_core(data: Operand, rank: int) -> Core:
    """`tucker_core` of data whose holes hold the values of a Tucker fit, and not zeros."""
    fit = start_with_holes(data, lowered(_ranks(data, rank), data.shape))
    core = _filled(data, fit.model())
    return Core(in_double(core) or core, fit.bases, data.dtype)


def _ranks(data: Operand, rank: int) -> list[int | None]:
    sizes = zip(core_shape(data.shape, rank), data.shape, strict=True)
    return [kept if kept < size else None for kept, size in sizes]


def double_core(
    data: Operand, leading: Core | None, factors: Sequence[Array], whole: bool
) -> Core | None:
    """A core in double precision that holds `factors`, if there is room for one.

    It is the `leading` core, widened by the factors, unless the data is needed `whole`.
    """
    xp, bases = data.xp, [None] * len(factors)
    if leading and not whole:
        for n, basis in enumerate(leading.bases):
            rows = xp.reshape(factors[n], (*data.batch, -1, data.shape[n]))  # of all starts
            if basis is not None and basis.shape[-1] + rows.shape[-2] < data.shape[n]:
                bases[n] = xp.linalg.qr(xp.concat([basis, rows.mT], axis=-1))[0]
    sizes = [size if b is None else b.shape[-1] for size, b in zip(data.shape, bases, strict=True)]
    if math.prod((*data.batch, *sizes)) > _LARGEST_COPY and not whole:
        return None
    small = Core(data, bases, data.dtype)
    if small.is_whole:
        part = data
    elif data.missing:
        inner = CPTensor(None, [rows.mT for rows in small.entered(factors)]).to_dense()
        part = _filled(data, TuckerTensor._of(inner, bases))
    else:
        part = _operand(data, data.project(bases), data.energy)
    operand = in_double(part)
    return None if operand is None else Core(operand, bases, data.dtype)


def _filled(data: Operand, model: TuckerTensor) -> DenseOperand:
    """The data with the model in its holes, projected on the model's orthonormal factors."""
    misfit = data.misfit(model)
    inside = misfit.project(model.factors)
    values, outside = model.core + inside, misfit.energy - squared_norm(data.backend, inside)
    data.forget()
    return _operand(data, values, squared_norm(data.backend, values) + outside)


def _operand(data: Operand, values: Array, energy: Array) -> DenseOperand:
    values = data.backend.contiguous(values)
    return DenseOperand(data.backend, values, range(len(data.shape)), None, data.scale, energy)
