"""Tensors held as the coordinates and values of their stored entries."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nmode import checks
from nmode.algebra.arrays import moved_to, working_dtype
from nmode.models.base import Model
from nmode.models.coordinates import MAX_INDEX, canonical, cell_keys, checked_coords, rows_of
from nmode_backends import Array, asarray, backend_of, common_backend

__all__ = ["SparseTensor"]


class SparseTensor(Model):
    """A tensor of which only some entries are stored.

    Args:
        coords: Integers of shape (ndim, nnz), or one index vector for each mode, counted from 0.
        values: The entries, of shape (nnz,). They choose the backend and the device. Those of a
            repeated coordinate add up, or are combined with OR if they are Booleans.
        shape: The size of each mode. The number of cells has no limit.
        fill_value: What all other entries are: 0, or NaN if they were not observed.

    Attributes:
        coords: Distinct int64 coordinates, sorted with the last mode fastest.
        values: Their entries. Stored zeros are kept.

    Example:
        >>> import nmode
        >>> x = nmode.SparseTensor([[1, 0, 1], [2, 0, 2]], [1.0, 2.0, 3.0], (2, 3))
        >>> x.nnz
        2
        >>> x.to_dense()
        array([[2., 0., 0.],
               [0., 0., 4.]])
    """

    coords: Array
    values: Array
    fill_value: float

    def __init__(
        self,
        coords: Any,
        values: Any,
        shape: Sequence[int],
        *,
        fill_value: float = 0,
        mode_names: Sequence[str] | None = None,
        mode_labels: Sequence[Any] | None = None,
    ) -> None:
        shape, fill_value = _checked_shape(shape), _checked_fill(fill_value)
        coords, values = _beside_each_other(coords, values)
        backend = backend_of(values)
        coords = checked_coords(backend, coords, shape)
        if tuple(values.shape) != (coords.shape[1],):
            raise ValueError(
                f"values must have shape ({coords.shape[1]},), one for each column of coords, "
                f"got {tuple(values.shape)}"
            )
        floating = working_dtype(backend, values.dtype, values.device, "values")
        values = backend.xp.astype(values, floating if fill_value else values.dtype, copy=True)
        coords, values = canonical(backend, coords, values, shape)
        self._freeze(
            shape,
            mode_names,
            mode_labels,
            coords=coords,
            values=values,
            fill_value=fill_value,
            batch_dims=0,
            info=None,
        )

    @property
    def nnz(self) -> int:
        """The number of stored entries."""
        return int(self.values.shape[0])

    @property
    def _first_array(self) -> Array:
        return self.values

    def __repr__(self) -> str:
        fill = ", fill_value=nan" if self.fill_value else ""
        names = f", mode_names={self.mode_names}" if self.mode_names else ""
        return f"SparseTensor(shape={self.shape}, nnz={self.nnz}, dtype={self.dtype}{fill}{names})"

    def _map(self, function: Callable[[Array], Array]) -> "SparseTensor":
        values = function(self.values)
        return SparseTensor(
            asarray(self.coords, backend_of(values), device=values.device),
            values,
            self.shape,
            fill_value=self.fill_value,
            mode_names=self.mode_names,
            mode_labels=self.mode_labels,
        )

    def section(self, ranges: Sequence[range]) -> "SparseTensor":
        xp, coords, values = self.backend.xp, self.coords, self.values
        for mode, span in enumerate(ranges):
            if span != range(self.shape[mode]):
                distance = coords[mode, :] - span.start
                inside = (distance // span.step >= 0) & (distance // span.step < len(span))
                (kept,) = xp.nonzero(inside & (distance % span.step == 0))
                coords, values = xp.take(coords, kept, axis=1), xp.take(values, kept)
        rows = [(row - s.start) // s.step for row, s in zip(rows_of(coords), ranges, strict=True)]
        return SparseTensor(rows, values, [len(s) for s in ranges], fill_value=self.fill_value)

    def _filled(self, size: int) -> Array:
        xp, fill = self.backend.xp, self.fill_value
        zeros = xp.zeros(size, dtype=self.dtype, device=self.device)
        return xp.full_like(zeros, fill) if fill else zeros

    def _dense(self) -> Array:
        cells, size = cell_keys(self.backend, rows_of(self.coords), self.shape)
        flat = self.backend.sparse.scatter(cells, self.values, self._filled(size))
        return self.backend.xp.reshape(flat, self.shape)

    def entries(self, coords: Any) -> Array:
        """The entries at `coords`, of shape (ndim, n); `fill_value` where none is stored."""
        backend, xp = self.backend, self.backend.xp
        coords = checked_coords(backend, moved_to(coords, backend, self.device), self.shape)
        absent = self._filled(coords.shape[1])
        if not self.nnz or not coords.shape[1]:
            return absent
        keys, _ = cell_keys(backend, rows_of(xp.concat([self.coords, coords], axis=1)), self.shape)
        stored, wanted = keys[: self.nnz], keys[self.nnz :]
        nearest = xp.searchsorted(stored[:-1], wanted)
        return xp.where(xp.take(stored, nearest) == wanted, xp.take(self.values, nearest), absent)


def _checked_shape(shape: Any) -> tuple[int, ...]:
    sizes = checks.sequence(shape.tolist() if isinstance(shape, np.ndarray) else shape, "shape")
    shape = tuple(checks.integer(size, "each size in shape", 0) for size in sizes)
    if max(shape) > MAX_INDEX:
        raise ValueError(f"each size in shape must be below the limit of 2**63, got {max(shape)}")
    return tuple(shape)


def _checked_fill(fill_value: Any) -> float:
    if np.ndim(fill_value) or not (fill_value == 0 or fill_value != fill_value):
        raise ValueError(f"fill_value must be 0, or NaN for unobserved entries, got {fill_value!r}")
    return 0 if fill_value == 0 else math.nan


def _beside_each_other(coords: Any, values: Any) -> tuple[Array, Array]:
    """Both as arrays of one backend. Coordinates on the host follow the values."""
    if isinstance(coords, list | tuple) and coords:
        backend, rows = common_backend(coords)
        if len({tuple(row.shape) for row in rows}) > 1:
            raise ValueError(f"coords must have rows of one length, got {[r.shape for r in rows]}")
        coords = backend.xp.stack(rows)
    if backend_of(coords).name == "numpy":
        backend, (values,) = common_backend([values])
        return moved_to(coords, backend, values.device), values
    coords, values = common_backend([coords, values])[1]
    return coords, values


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
