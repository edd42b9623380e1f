"""A large tensor in memory with few holes, which are kept as a list in place of a mask.

Every sum over the observed entries is then the sum over all entries, which is cheap, minus that
over the holes.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property, reduce
from operator import mul

import numpy as np

from nmode.algebra.arrays import (
    adjoints,
    block_entries,
    blocks,
    conj,
    only,
    overlaps,
    real_dot,
)
from nmode.algebra.norms import squared_norm, wide_dtype
from nmode.algebra.products import multiply_modes
from nmode.models.indexing import take_rows
from nmode.models.tucker import TuckerTensor
from nmode.operands.base import Residual
from nmode.operands.coo.products import Pattern, SparseProducts
from nmode.operands.dense import DenseOperand, stored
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
        indices = np.unravel_index(cells, tuple(filled.data.shape))
        coords = [indices[axis] for axis in self._axes]
        self.holes = Pattern(backend, backend.from_numpy(np.stack(coords), self.device), self.shape)
        self._unobserved = [
            np.bincount(row, minlength=size) == math.prod(self.shape) // size
            for row, size in zip(coords, self.shape, strict=True)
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
        """Within the memory budget, all factors but one are applied, so each is one dot product."""
        backend, xp, coords = self.backend, self.xp, self.holes.coords
        *others, mode = order = sorted(self.order, key=lambda n: self.shape[n] / model.ranks[n])
        last, entries = model.factors[mode], self.pass_cost // self.shape[mode] * model.ranks[mode]
        if last is None or entries > self.memory_budget // 2:
            return model._entries_in_blocks(coords)
        factors = [*(model.factors[n] for n in others), None]
        fibers = multiply_modes(backend, stored(backend, model.core, order), factors)
        fibers, last = backend.contiguous(fibers), backend.contiguous(conj(xp, last))
        parts = []
        for (cut,) in blocks([self.missing], block_entries(backend, last) // (4 * last.shape[1])):
            rows = take_rows(xp, fibers, [coords[n, cut] for n in others])
            parts.append(xp.vecdot(xp.take(last, coords[mode, cut], axis=0), rows))
        return xp.concat(parts)

    def misfit(self, model: TuckerTensor) -> Residual:
        return _Misfit(self, model)

    def _fiber_counts(self, mode: int) -> tuple[float, float]:
        return self.holes.fiber_counts(mode)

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
        fitted = multiply_modes(data.backend, model.core, overlaps(data.xp, bases, model.factors))
        return data.project(bases) - fitted + self.fills.multiply_modes(adjoints(data.xp, bases))

    def energy_along(self, mode: int, vector: Array) -> Array:
        return squared_norm(self.data.backend, self.project(only(vector, mode, self.model.ndim)))

    def take(self, items: Array) -> Residual:
        return self
