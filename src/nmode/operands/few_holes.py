"""A large tensor in memory with few holes, which are kept as a list in place of a mask.

Every sum over the observed entries is then the sum over all entries, which is cheap, minus that
over the holes.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property, reduce
from operator import mul

import numpy as np

from nmode.algebra.arrays import adjoint, block_entries, blocks, conj, inverse_order, real_dot
from nmode.algebra.norms import squared_norm, wide_dtype
from nmode.algebra.products import multiply_modes
from nmode.models.tucker import TuckerTensor
from nmode.operands.base import Residual
from nmode.operands.coo.products import Pattern, SparseProducts
from nmode.operands.dense import DenseOperand
from nmode.operands.masked import MaskedOperand
from nmode.operands.pairs import ComponentPairs
from nmode_backends import Array


def are_few(holes: int, entries: int) -> bool:
    """Whether a list beats a mask. Without Numba, a hole costs as much as 64 entries of a mask.

    Below the least size, a pass over a mask takes no longer than the calls of a sum over a list.
    """
    return entries >= max(64 * holes, 2**18)


class FewHolesOperand(MaskedOperand):
    """One tensor, of which `observed` is built only if someone asks for it.

    Args:
        filled: The tensor with zeros in its holes.
        cells: Where the holes are in the flattened `filled.data`, ascending and on the host.
    """

    def __init__(self, filled: DenseOperand, cells: np.ndarray) -> None:
        backend, order = filled.backend, filled.order
        DenseOperand.__init__(
            self, backend, filled.data, order, filled.gain, filled.scale, filled.energy
        )
        self.cells, self.missing = cells, len(cells)
        stored = np.unravel_index(cells, tuple(filled.data.shape))
        coords = [stored[axis] for axis in inverse_order(order)]
        self.holes = Pattern(backend, backend.from_numpy(np.stack(coords), self.device), self.shape)
        self._unobserved = [
            np.bincount(indices, minlength=size) == math.prod(self.shape) // size
            for indices, size in zip(coords, self.shape, strict=True)
        ]
        self._sums, self._pairs = SparseProducts(self.holes, None), ComponentPairs(backend)
        self._wide_factors: dict[int, tuple[Array, Array]] = {}

    @cached_property
    def observed(self) -> Array:
        return self._mask(self.cells, tuple(self.data.shape))

    def _mask(self, cells: np.ndarray, shape: tuple[int, ...]) -> Array:
        zeros = self.xp.zeros(len(cells), dtype=self.dtype, device=self.device)
        places = self.backend.from_numpy(cells, self.device)
        return self.backend.sparse.scattered(places, zeros, shape, fill=1)

    def normal_matrices(self, factors: Sequence[Array], modes: Sequence[int]) -> Iterator[Array]:
        """In the widest type, since the holes may hold nearly all of a component or a slice."""
        xp, wide_type = self.xp, wide_dtype(self.backend, self.data)
        rank = factors[0].shape[-2]
        # What rounding may take from the diagonal is added, so that no matrix is indefinite.
        margin = 16 * float(xp.finfo(wide_type).eps)
        boost = 1 + margin * xp.eye(rank, dtype=wide_type, device=self.device)
        for mode in modes:
            wide = [self._widened(n, factor) for n, factor in enumerate(factors)]
            whole = reduce(mul, self.factor_grams(wide, but=mode)) * boost
            lost = self._pairs.matrices(self._sums.mttkrp(self._pairs.products(wide, mode), mode))
            matrices = xp.astype(whole[..., None, :, :] - lost, self.dtype, copy=False)
            if self._unobserved[mode].any():
                seen = ~self._unobserved[mode][:, None, None]
                matrices = matrices * self.backend.from_numpy(seen, self.device, self.dtype)
            yield matrices

    def _widened(self, mode: int, factor: Array) -> Array:
        """The same array for the same factor, so that products of it can be kept."""
        if self._wide_factors.get(mode, [None])[0] is not factor:
            wide = self.xp.astype(factor, wide_dtype(self.backend, factor), copy=False)
            self._wide_factors[mode] = factor, wide
        return self._wide_factors[mode][1]

    def _residual(self, block: tuple[slice, ...], fitted: Array) -> Array:
        """A block is one run of the flattened data."""
        residual = DenseOperand._residual(self, block, fitted)
        shape = tuple(residual.shape[-len(block) :])
        first = np.ravel_multi_index([cut.start for cut in block], tuple(self.data.shape))
        low, high = np.searchsorted(self.cells, [first, first + math.prod(shape)])
        if high > low:
            residual *= self._mask(self.cells[low:high] - first, shape)
        return residual

    def values_in_holes(self, model: TuckerTensor) -> Array:
        """If there is room for the model with one factor left, each value is one dot product."""
        xp, (*others, last) = self.xp, model.transpose(self.order).factors
        size = self.data.shape[-1]
        if last is None or self.pass_cost // size * last.shape[-1] > self.memory_budget // 2:
            return model._entries_in_blocks(self.holes.coords)
        fibers = multiply_modes(self.backend, model.transpose(self.order).core, [*others, None])
        fibers, parts = xp.reshape(self.backend.contiguous(fibers), (-1, last.shape[-1])), []
        last = self.backend.contiguous(conj(xp, last))
        rows, columns = self._fibers_and_places
        for (cut,) in blocks(rows.shape, block_entries(self.backend, last) // (4 * last.shape[-1])):
            pair = xp.take(last, columns[cut], axis=0), xp.take(fibers, rows[cut], axis=0)
            parts.append(xp.vecdot(*pair))
        return xp.concat(parts)

    @cached_property
    def _fibers_and_places(self) -> list[Array]:
        both = np.divmod(self.cells, self.data.shape[-1])
        return [self.backend.from_numpy(indices, self.device) for indices in both]

    def misfit(self, model: TuckerTensor) -> Residual:
        return _Misfit(self, model)

    def unobserved_slices(self) -> Sequence[np.ndarray]:
        return self._unobserved


class _Misfit:
    """The data, minus a model with orthonormal factors, plus the model's values in the holes."""

    def __init__(self, data: FewHolesOperand, model: TuckerTensor) -> None:
        backend, xp, self.data, self.model = data.backend, data.xp, data, model
        self.fills = SparseProducts(data.holes, data.values_in_holes(model))
        unexplained = data.project(model.factors) - model.core
        # |x - m|^2 = |x|^2 - |m|^2 - 2 <m, x - m>, whose last term is small near a solution.
        overlap = real_dot(xp, model.core, unexplained, model.ndim)
        squares = squared_norm(backend, model.core) + squared_norm(backend, self.fills.values)
        self.energy = data.energy - squares - 2 * xp.astype(overlap, squares.dtype)
        if float(self.energy) < 2 * math.sqrt(data.eps) * max(float(squares), 1):
            self.energy = data.squared_residual(model)  # norms have lost half their digits

    def project(self, bases: Sequence[Array | None]) -> Array:
        data, model = self.data, self.model
        adjoints = [None if u is None else adjoint(data.xp, u) for u in bases]
        overlaps = [
            factor if rows is None else rows @ factor
            for rows, factor in zip(adjoints, model.factors, strict=True)
        ]
        fitted = multiply_modes(data.backend, model.core, overlaps)
        return data.project(bases) - fitted + self.fills.multiply_modes(adjoints)

    def take(self, items: Array) -> Residual:
        return self
