"""A sparse tensor, whose absent entries are either zeros or unobserved."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from operator import itemgetter
from typing import Any

import numpy as np

from nmode import checks
from nmode.algebra.arrays import adjoints, conj, real, working_dtype
from nmode.algebra.cells import numbered, rows_of
from nmode.algebra.norms import dot, squared_norm, wide_dtype
from nmode.models.base import Model
from nmode.models.cp import CPTensor
from nmode.models.tucker import TuckerTensor
from nmode.operands.base import Operand
from nmode.operands.coo.products import Pattern, SparseProducts
from nmode.operands.coo.tensor import SparseTensor
from nmode.operands.fibers import Fibers
from nmode.operands.in_memory import in_memory_operand
from nmode.operands.pairs import ComponentPairs
from nmode.operands.sparse_projection import SparseProjection
from nmode_backends import Array

# A factor with more rows would take hundreds of gigabytes.
MAX_MODE_SIZE = 2**31 - 1
# Up to this size a mode costs little, however few of its slices hold entries.
_SHORT_MODE = 2**10
# Below this many eps, |x|^2 - 2<x, m> + |m|^2 has fewer than three digits.
_MARGIN = 5e3
# The residual of a tensor with at most this many cells may be formed.
_SMALL = 2**22
# The random vectors that measure a residual which is lost in that noise.
_SAMPLES = 128


class SparseOperand(Operand):
    """The stored entries of a tensor, and zeros elsewhere.

    Args:
        values: The entries of `x / scale` at the pattern's coordinates.
    """

    def __init__(self, pattern: Pattern, values: Array, scale: Array, energy: Array) -> None:
        self.backend, self.pattern, self.shape = pattern.backend, pattern, pattern.shape
        self.values, self.dtype, self.device = values, values.dtype, values.device
        self.scale, self.energy = scale, energy
        self._products = SparseProducts(pattern, values)
        self._fibers: dict[int, Fibers] = {}

    @property
    def pass_cost(self) -> int:
        # A gathered number costs several of a matmul's multiplications.
        return 4 * len(self.shape) * int(self.values.shape[0])

    def compacted(self, least: Sequence[int | None]) -> tuple["SparseOperand", dict[int, Array]]:
        """The tensor without the empty slices of its long modes, and the indices that those keep.

        Mode n keeps at least `least[n]` slices, or all of them for None.
        """
        xp, indices, shape, kept = self.xp, rows_of(self.pattern.coords), list(self.shape), {}
        count = self.values.shape[0]
        for mode, fewest in enumerate(least):
            if fewest is not None and shape[mode] > max(count // 2, 2 * fewest, _SHORT_MODE):
                spare = xp.arange(fewest, dtype=indices[mode].dtype, device=self.device)
                used = xp.concat([indices[mode], spare])
                places, distinct = numbered(self.backend, used, shape[mode])
                if distinct.shape[0] < 0.75 * shape[mode]:
                    indices[mode], shape[mode] = places[:count], distinct.shape[0]
                    kept[mode] = distinct
        if not kept:
            return self, kept
        pattern = Pattern(self.backend, xp.stack(indices), shape)
        return SparseOperand(pattern, self.values, self.scale, self.energy), kept

    def mttkrps(self, factors: Sequence[Array], modes: Sequence[int]) -> Iterator[Array]:
        return self._conjugated(self._products.mttkrp, factors, modes)

    def project(self, bases: Sequence[Array | None]) -> Array:
        return self._products.multiply_modes(adjoints(self.xp, bases))

    def implicit_projection(self, bases: Sequence[Array | None]) -> Operand | None:
        cells = math.prod(size for size, u in zip(self.shape, bases, strict=True) if u is None)
        entries = cells * math.prod(u.shape[-1] for u in bases if u is not None)
        if entries <= self.memory_budget or cells <= self.pass_cost:
            return None
        return SparseProjection(self, self._products, bases)

    def forget(self) -> None:
        self._fibers = {}

    def _fibers_of(self, mode: int) -> Fibers:
        if mode not in self._fibers:
            self._fibers = {mode: Fibers(self.pattern, self.values, mode)}
        return self._fibers[mode]

    def gram(self, mode: int, basis: Array | None = None) -> Array:
        if basis is not None:
            return self._fibers_of(mode).gram(basis)
        identity = self.xp.eye(self.shape[mode], dtype=self.dtype, device=self.device)
        return self.gram_product(mode, identity)

    def gram_product(self, mode: int, vectors: Array) -> Array:
        return self._fibers_of(mode).gram_product(vectors)

    def entries(self, numbers: np.ndarray | None = None) -> tuple[Array, Array]:
        if numbers is None:
            return self.pattern.coords, self.values
        chosen = self.backend.from_numpy(numbers, self.device)
        return self.xp.take(self.pattern.coords, chosen, axis=1), self.xp.take(self.values, chosen)

    def slice_squares(self, model: Any, mode: int) -> tuple[Array, Array]:
        xp, (coords, values), size = self.xp, self.entries(), self.shape[mode]
        model = model.to(dtype=xp.result_type(model.dtype, self.scale.dtype))
        index, fitted, by_slice = (
            coords[mode, :],
            model.entries(coords),
            self.backend.sparse.segment_sum,
        )
        squares = by_slice(index, xp.abs(values - fitted) ** 2, size)
        if self.missing:
            return squares, by_slice(index, xp.ones_like(index), size)
        at_zeros = model._slice_energies(mode) - by_slice(index, xp.abs(fitted) ** 2, size)
        counts = xp.full_like(squares, float(self.count // size))  # int64 may be too short
        return squares + xp.clip(at_zeros, 0.0), counts

    def _stored_residual(self, model: Model) -> Array:
        return self.values - model._entries_in_blocks(self.pattern.coords)

    def residual(self, model: Model) -> "SparseOperand":
        values = self._stored_residual(model)
        return SparseOperand(self.pattern, values, self.scale, squared_norm(self.backend, values))

    def squared_residual(self, model: Model) -> Array:
        if not model.batch_dims:
            return self._squared_distance(model)
        starts = [model._map(itemgetter((n, ...))) for n in range(model.shape[0])]
        return self.xp.stack([self._squared_distance(start) for start in starts])

    @cached_property
    def _wide(self) -> SparseProducts:
        dtype = wide_dtype(self.backend, self.values)
        if dtype == self.dtype:
            return self._products
        return SparseProducts(self.pattern, self.xp.astype(self.values, dtype))

    def _squared_distance(self, model: Model) -> Array:
        """From norms and an inner product, unless they cancel to the last digits."""
        backend, xp, data = self.backend, self.xp, self._wide
        model = model._cast(data.values.dtype)
        if isinstance(model, CPTensor):
            sums = data.mttkrp([conj(xp, factor).mT for factor in model.factors], 0)
            inner = dot(backend, model.factors[0] * model.weights, sums.mT)
        elif isinstance(model, TuckerTensor):
            inner = dot(backend, model.core, data.multiply_modes(adjoints(xp, model.factors)))
        else:
            inner = dot(backend, model._entries_in_blocks(self.pattern.coords), data.values)
        squares = squared_norm(backend, data.values) - 2 * real(xp, inner) + model._norm() ** 2
        if data is not self._products:  # double precision has digits to spare for single
            return xp.abs(squares)
        margin = float(squares) / self.eps
        if margin < 1e4 * _MARGIN and math.prod(self.shape) <= _SMALL:
            residual = data.multiply_modes([None] * len(self.shape)) - model.to_dense()
            return squared_norm(backend, residual)
        return squares if margin > _MARGIN else self._estimated_distance(model)

    def _estimated_distance(self, model: Model) -> Array:
        """An unbiased estimate, in which entries are subtracted before anything is squared.

        Contracted with vectors of random signs, the residual keeps its expected squared norm.
        """
        backend, data, rng = self.backend, self._wide, np.random.default_rng(0)
        mode, total = self.shape.index(max(self.shape)), 0
        for _ in range(_SAMPLES // 16):
            signs = [
                None if n == mode else rng.choice([-1.0, 1.0], (size, 16))
                for n, size in enumerate(self.shape)
            ]
            vectors = [
                s if s is None else backend.from_numpy(s, self.device, model.dtype) for s in signs
            ]
            sums = data.mttkrp([p if p is None else p.mT for p in vectors], mode).mT
            total = total + squared_norm(backend, sums - model._mttkrp(vectors, mode))
        return total / _SAMPLES


class ObservedOperand(SparseOperand):
    """The stored entries of a tensor, and no others: each row has its own normal equations."""

    def __init__(self, pattern: Pattern, values: Array, scale: Array, energy: Array) -> None:
        super().__init__(pattern, values, scale, energy)
        self.missing = math.prod(self.shape) - values.shape[0]
        self._ones, self._pairs = SparseProducts(pattern, None), ComponentPairs(self.backend)

    def normal_matrices(self, factors: Sequence[Array], modes: Sequence[int]) -> Iterator[Array]:
        for mode in modes:
            yield self._pairs.matrices(self._ones.mttkrp(self._pairs.products(factors, mode), mode))

    def _squared_distance(self, model: Model) -> Array:
        return squared_norm(self.backend, self._stored_residual(model))

    def _fiber_counts(self, mode: int) -> tuple[float, float]:
        return self.pattern.fiber_counts(mode)

    def unobserved_slices(self) -> Sequence[np.ndarray]:
        lasts = [self.pattern.unfolding(n).levels[-1] for n in range(len(self.shape))]
        return [self.backend.to_numpy(offsets[1:] == offsets[:-1]) for offsets in lasts]


def sparse_operand(x: SparseTensor, mask: Any, batch_dims: Any) -> SparseOperand:
    """Check a sparse tensor and the arguments beside it, and return its operand."""
    backend, xp = x.backend, x.backend.xp
    _check_arguments(x, mask, batch_dims)
    with backend.fitting(x.device):
        values = xp.astype(
            backend.detach(x.values), working_dtype(backend, x.dtype, x.device), copy=False
        )
        coords, values = _observed(x, values)
        vector = in_memory_operand(backend, values)
        complete = not x.fill_value or values.shape[0] == math.prod(x.shape)
        kind = SparseOperand if complete else ObservedOperand
        pattern = Pattern(backend, coords, x.shape)
        return kind(pattern, vector.project([None]), vector.scale, vector.energy)


def _check_arguments(x: SparseTensor, mask: Any, batch_dims: Any) -> None:
    if checks.tensor_shape(x.shape, batch_dims):
        raise ValueError(
            f"batch_dims must be 0 for a sparse x, got {batch_dims}; fit one tensor at a time"
        )
    if mask is not None:
        raise ValueError(
            "mask cannot be used with a sparse x; store only the observed entries, zeros "
            "included, in a SparseTensor with fill_value=nan"
        )
    if x.backend.tracks_gradient(x.values):
        raise TypeError(
            "x is sparse and requires a gradient, which only fits of dense data give; "
            "pass x.to_dense(), detach its values, or fit under torch.no_grad()"
        )
    if max(x.shape) > MAX_MODE_SIZE:
        raise ValueError(
            f"x has a mode of size {max(x.shape)}, above the limit of {MAX_MODE_SIZE} rows for a "
            "factor; number the indices that occur from 0, as from_table does"
        )


def _observed(x: SparseTensor, values: Array) -> tuple[Array, Array]:
    """The coordinates and values that a fit uses, of which there is at least one."""
    xp, coords = x.backend.xp, x._coords
    if not bool(xp.all(xp.isfinite(values))):
        (refused,) = xp.nonzero(xp.isinf(values) if x.fill_value else ~xp.isfinite(values))
        if refused.shape[0]:
            _refuse_entry(x, int(refused[0]))
        (kept,) = xp.nonzero(~xp.isnan(values))
        coords, values = xp.take(coords, kept, axis=1), xp.take(values, kept)
    if values.shape[0]:
        return coords, values
    if x.fill_value:
        raise ValueError("x has no observed entry: it has fill_value=nan and stores no number")
    corner = xp.zeros((x.ndim, 1), dtype=coords.dtype, device=x.device)
    return corner, xp.zeros(1, dtype=values.dtype, device=x.device)


def _refuse_entry(x: SparseTensor, position: int) -> None:
    index = tuple(x.backend.to_numpy(x.coords[:, position]).tolist())
    if bool(x.backend.xp.isinf(x.values[position])):
        raise ValueError(f"x is infinite (inf) at {index}; correct that entry, or remove it")
    raise ValueError(
        f"x stores NaN at {index}, but a sparse tensor of zeros cannot have missing entries; "
        "remove it, or store all that was observed in a SparseTensor with fill_value=nan"
    )
