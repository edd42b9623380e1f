"""Tensors held as the coordinates and values of their stored entries."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np

from nmode import checks
from nmode.algebra import norms
from nmode.algebra.arguments import as_floats
from nmode.algebra.arrays import (
    conj,
    is_complex,
    memory_order,
    moved_to,
    permute_modes,
    working_dtype,
)
from nmode.algebra.cells import MAX_INDEX, cell_keys, flat_positions, rows_of
from nmode.models.base import Model
from nmode.models.cp import CPTensor
from nmode.models.indexing import Selection, integer_coords
from nmode.operands.coo.coordinates import Entries, checked_entries, places_in, within_ranges
from nmode.operands.coo.products import Pattern
from nmode_backends import Array, Backend, DType, adopt, asarray, backend_of, common_backend


class SparseTensor(Model):
    """A tensor of which only some entries are stored.

    Args:
        coords: Integers of shape (ndim, nnz), or one index vector for each mode, counted from 0.
        values: The entries, of shape (nnz,). They choose the backend and the device.
        shape: The size of each mode. The number of cells has no limit.
        fill_value: What all other entries are: 0, or NaN if they were not observed.
        repeated: What several values for one cell give: their "sum" (OR, for Booleans), their
            "mean", or an "error". By default the sum among zeros, and an error among unobserved
            entries, where NaN is no value.

    Attributes:
        values: The entries at `coords`. Stored zeros are kept.

    Example:
        >>> import nmode
        >>> x = nmode.SparseTensor([[1, 0, 1], [2, 0, 2]], [1.0, 2.0, 3.0], (2, 3))
        >>> x.nnz
        2
        >>> x.to_dense()
        array([[2., 0., 0.],
               [0., 0., 4.]])
    """

    values: Array
    fill_value: float
    _coords: Array
    _cells: Array

    _arrays = ("values", "_coords")
    _precedence = 4

    def __init__(
        self,
        coords: Any,
        values: Any,
        shape: Sequence[int],
        *,
        fill_value: float = 0,
        repeated: Literal["error", "sum", "mean"] | None = None,
        mode_names: Sequence[str] | None = None,
        mode_labels: Sequence[Any] | None = None,
    ) -> None:
        shape, fill_value = _checked_shape(shape), _checked_fill(fill_value)
        if repeated not in (None, "error", "sum", "mean"):
            raise ValueError(f"repeated must be 'error', 'sum' or 'mean', got {repeated!r}")
        source, coords = integer_coords(coords, len(shape))
        if source.name == "numpy":  # coordinates on the host follow the values
            backend, values = adopt(values)
            coords = moved_to(coords, backend, values.device)
        else:
            backend, (coords, values) = common_backend([coords, values])
        working_dtype(backend, values.dtype, values.device, "values")  # refuses all but numbers
        if repeated == "mean":
            values = as_floats((values,), "values")[1][0]
        entries = backend.sparse.cheaply(
            checked_entries, coords, values, shape=shape, skip_nan=bool(fill_value)
        )
        self._hold(entries, shape, fill_value, mode_names, mode_labels)
        repeated = repeated or ("error" if fill_value else "sum")
        if repeated != "sum" and self.nnz < values.shape[0]:
            self._settle_repeats(coords, values, repeated)

    def _settle_repeats(self, coords: Array, values: Array, repeated: str) -> None:
        """Turn the sums of the given values into means, or refuse them."""
        xp = self.backend.xp
        counted = values == values if self.fill_value else xp.ones_like(values, dtype=xp.bool)
        counts = SparseTensor(coords, xp.astype(counted, xp.int64), self.shape).values
        if repeated == "mean":
            vars(self)["values"] = self.values / xp.astype(xp.clip(counts, 1), self.dtype)
        elif (cells := xp.nonzero(counts > 1)[0]).shape[0]:
            index = self.backend.to_numpy(self._coords[:, int(cells[0])]).tolist()
            where = ", ".join(map(self._describe, range(self.ndim), index))
            raise ValueError(
                f"got several values for {where}, and such repeats in {cells.shape[0]} cell(s); "
                "pass repeated='mean' or 'sum', or add a mode that tells them apart"
            )

    def _describe(self, axis: int, index: int) -> str:
        labels = self.mode_labels and self.mode_labels[axis]
        name = self.mode_names[axis] if self.mode_names else f"mode {axis}"
        return f"{name}={index if labels is None else labels[index]}"

    def _hold(
        self, entries: Entries, shape: Sequence[int], fill: float, names: Any, labels: Any
    ) -> Self:
        coords, values, cells = entries
        if fill:
            floating = working_dtype(backend_of(values), values.dtype, values.device)
            values = asarray(values, dtype=floating)
        arrays = {"_coords": coords, "values": values, "_cells": cells}
        self._freeze(shape, (None, names, labels), **arrays, fill_value=fill)
        return self

    @property
    def coords(self) -> Array:
        """Distinct int64 coordinates (ndim, nnz), sorted with the last mode fastest.

        They cannot be changed: NumPy gives a read-only view, and other libraries a copy.
        """
        return self.backend.read_only(self._coords)

    @property
    def nnz(self) -> int:
        """The number of stored entries."""
        return int(self.values.shape[0])

    @property
    def _first_array(self) -> Array:
        return self.values

    @property
    def _stored(self) -> Entries:
        return self._coords, self.values, self._cells

    def _summary(self) -> str:
        return f"nnz={self.nnz}" + (", fill_value=nan" if self.fill_value else "")

    @cached_property
    def _patterns(self) -> list[Pattern]:
        """Kept for repeated MTTKRPs. A graph has its own: it cannot hold inference tensors."""
        return [Pattern(self.backend, self._coords, self.shape) for _ in ("plain", "graph")]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_patterns"}

    def _map(self, function: Callable[[Array], Array]) -> Self:
        values = function(self.values)
        backend, device = backend_of(values), values.device
        coords, cells = (asarray(a, backend, device=device) for a in (self._coords, self._cells))
        notes = self.shape, self.fill_value, self.mode_names, self.mode_labels
        return object.__new__(type(self))._hold((coords, values, cells), *notes)

    def _in_type(self, dtype: DType) -> Self:
        if is_complex(self.backend.xp, self.dtype):  # which would lose its imaginary part
            return super()._in_type(dtype)
        return self._cast(dtype)

    def section(self, ranges: Sequence[Any]) -> "SparseTensor":
        coords, values = within_ranges(self.backend, self._stored, self.shape, ranges)
        rows = [*map(places_in, ranges, rows_of(coords))]
        return SparseTensor(rows, values, [*map(len, ranges)], fill_value=self.fill_value)

    def _gathered(self, selection: Selection) -> Array:
        return self.entries(selection.coords())

    def _sliced(self, ranges: Sequence[Any], shape: tuple[int, ...]) -> Array:
        checks.dense_size(shape, "the dense tensor")
        modes = [n for n, span in enumerate(ranges) if len(span) > 1] or [0]

        def selected(backend: Backend, *stored: Array) -> Array:
            coords, values = within_ranges(backend, stored, self.shape, ranges)
            rows = [places_in(ranges[n], coords[n, :]) for n in modes]
            cells = flat_positions(rows, [len(ranges[n]) for n in modes])
            return backend.sparse.scattered(cells, values, shape, self.fill_value)

        return self.backend.sparse.cheaply(selected, *self._stored)

    def _dense(self) -> Array:
        return self.backend.sparse.scattered(self._cells, self.values, self.shape, self.fill_value)

    def _entries_in_blocks(self, coords: Array) -> Array:
        return self._entries(rows_of(coords))  # a search needs no large temporary

    def _entries(self, coords: Sequence[Array]) -> Array:
        backend, xp, stored = self.backend, self.backend.xp, self._cells
        if not self.nnz or not coords[0].shape[0]:
            nothing = stored[:0], self.values[:0]
            return backend.sparse.scattered(*nothing, coords[0].shape, self.fill_value)
        if math.prod(self.shape) <= MAX_INDEX:
            wanted = flat_positions(coords, self.shape)
        else:  # only keys from one call can be compared
            both = rows_of(xp.concat([self._coords, xp.stack(coords)], axis=1))
            keys, _ = cell_keys(backend, both, self.shape)
            stored, wanted = keys[: self.nnz], keys[self.nnz :]
        nearest = xp.searchsorted(stored[:-1], wanted)
        values = xp.take(self.values, nearest)
        absent = xp.full_like(values, self.fill_value) if self.fill_value else xp.zeros_like(values)
        return xp.where(xp.take(stored, nearest) == wanted, values, absent)

    def _floats(self, name: str, *others: Array) -> tuple[Backend, Sequence[Array]]:
        """`as_floats` of the values and `others`, for a sum over all entries."""
        if self.fill_value and self.nnz < math.prod(self.shape):
            raise ValueError(
                f"{name} needs every entry, but the sparse tensor has fill_value=nan; for its "
                "observed entries alone, use SparseTensor(x.coords, x.values, x.shape)"
            )
        return as_floats((self.values, *others), "the arguments of " + name)

    def _norm(self) -> Array:
        backend, (values,) = self._floats("norm")
        return norms.norm(backend, values)

    def _inner(self, other: Any) -> Array:
        backend, xp = self.backend, self.backend.xp
        if isinstance(other, CPTensor) and not other.batch_dims and self.ndim > 1:
            _, weights, *factors = self._floats("inner", other.weights, *other.factors)[1]
            sums = self._mttkrp([None, *[conj(xp, factor) for factor in factors[1:]]], 0)
            return norms.dot(backend, sums, factors[0] * weights)
        if isinstance(other, SparseTensor):
            other._floats("inner", self.values)
        if isinstance(other, Model):
            theirs = other.entries(self._coords)
        else:
            order = memory_order(backend, common_backend([self.values, other])[1][1])
            rows, sizes = [self._coords[n, :] for n in order], [self.shape[n] for n in order]
            cells = flat_positions(rows, sizes)
            theirs = xp.take(xp.reshape(permute_modes(xp, other, order), (-1,)), cells)
        return norms.dot(backend, *self._floats("inner", theirs)[1])

    def _mttkrp(self, factors: Sequence[Array | None], mode: int) -> Array:
        backend, (values, *others) = self._floats("mttkrp", *[f for f in factors if f is not None])
        checks.dense_size((self.shape[mode], others[0].shape[1]), "the result")
        tracked = any(backend.tracks_gradient(array) for array in (values, *others))
        rows = self._patterns[tracked].unfolding(mode).with_values(values)
        return rows.multiply([backend.sparse.for_gathering(factor) for factor in others])


def _checked_shape(shape: Any) -> tuple[int, ...]:
    sizes = checks.sequence(shape.tolist() if isinstance(shape, np.ndarray) else shape, "shape")
    if max(checked := checks.shape(tuple(sizes))) > MAX_INDEX:
        raise ValueError(f"each size in shape must be below the limit of 2**63, got {max(checked)}")
    return checked


def _checked_fill(fill_value: Any) -> float:
    if getattr(fill_value, "ndim", 0) or not (fill_value == 0 or fill_value != fill_value):
        raise ValueError(f"fill_value must be 0, or NaN for unobserved entries, got {fill_value!r}")
    return 0 if fill_value == 0 else math.nan


def as_sparse(x: Any) -> SparseTensor | None:
    """Return a sparse array of SciPy, CuPy, PyTorch or pydata/sparse as ours, and None if dense.

    They are known by their methods, so that none of these libraries is imported.
    """
    if isinstance(x, SparseTensor):
        return x
    if hasattr(type(x), "asformat"):
        x = x.asformat("coo")
        coords = x.coords if hasattr(x, "coords") else (x.row, x.col)
        return SparseTensor(coords, x.data, x.shape, fill_value=getattr(x, "fill_value", 0))
    if hasattr(type(x), "to_sparse_coo") and "sparse" in str(x.layout):
        x = x.to_sparse_coo().coalesce()
        return SparseTensor(*_spread(x.indices(), x.values()), tuple(x.shape))
    return None


def _spread(coords: Array, values: Array) -> tuple[Array, Array]:
    """Give each number its own coordinates, where each stored entry is a dense block."""
    if values.ndim == 1:
        return coords, values
    backend, block = backend_of(values), tuple(values.shape[1:])
    within = backend.from_numpy(np.indices(block).reshape(len(block), -1), values.device)
    xp, count = backend.xp, values.shape[0]
    parts = [xp.repeat(coords, math.prod(block), axis=1), xp.tile(within, (1, count))]
    return xp.concat(parts), xp.reshape(values, (-1,))
