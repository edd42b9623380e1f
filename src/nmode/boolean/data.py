"""Reads what a user hands over as two sets of cells: the ones, and what is not known."""

import math
from functools import reduce
from operator import and_
from typing import Any, NamedTuple

import numpy as np

from nmode import checks
from nmode.algebra.cells import rows_of
from nmode.boolean.sparse import densified
from nmode.models.base import Model
from nmode.models.boolean import as_boolean
from nmode.models.labels import Labels
from nmode.operands.chunked import is_chunked
from nmode.operands.chunked.storage import unmasked
from nmode.operands.coo.tensor import SparseTensor, as_sparse
from nmode.operands.data import in_memory, read_data
from nmode.operands.in_memory import checked_mask
from nmode_backends import Array, Backend, Device, backend_of, common_backend

MAX_MODE_SIZE = 10**9

# A Boolean array, or for each mode the indices of its True cells.
CellSet = Array | list[Array]


class Cells(NamedTuple):
    """A binary tensor with holes.

    Attributes:
        ones: The ones that are observed.
        missing: The number of holes.
        listed: The holes or the observed cells; None without holes.
        lists_observed: Which of the two.
    """

    backend: Backend
    device: Device
    shape: tuple[int, ...]
    ones: CellSet
    missing: int = 0
    listed: CellSet | None = None
    lists_observed: bool = False

    @property
    def ndim(self) -> int:
        """The number of modes."""
        return len(self.shape)

    def with_shorter_list(self) -> "Cells":
        """The same, with the holes or the observed cells listed, whichever are fewer."""
        if isinstance(self.listed, list | None) or not self.lists_observed:
            return self
        few_holes = 2 * self.missing <= math.prod(self.shape)
        return self._replace(listed=~self.listed, lists_observed=False) if few_holes else self


def checked_data(x: Any, name: str, mask: Any = None) -> tuple[Cells, Labels]:
    """The cells of any input, and its labels. NaN and what a mask hides are holes."""
    data = read_data(x, name)
    x, mask = data.values, data.mask if mask is None else mask
    if isinstance(x, SparseTensor):
        if mask is not None and (as_sparse(mask) is not None or np.shape(mask) != x.shape):
            raise ValueError(
                f"the mask of a sparse {name} must be a dense array of its shape; or store NaN in "
                "the holes, or store only the observed entries, with fill_value=nan"
            )
    elif isinstance(x, Model):
        raise TypeError(f"{name} must be an array, got a {type(x).__name__}; pass its to_dense()")
    elif is_chunked(x) and not isinstance(x, np.ndarray):
        raise TypeError(
            f"{name} must be in memory for a Boolean fit, got a chunked {type(x).__name__}; "
            f"pass numpy.asarray({name}) or a SparseTensor"
        )
    x, labels, mask = read_data(data, name, mask) if data.mask is None else data
    x, masks = unmasked([x] if mask is None else [x, in_memory(mask)])
    x = x if isinstance(x, SparseTensor) else common_backend([x])[1][0]
    checks.tensor_shape(x.shape, name=name)
    if max(x.shape) > MAX_MODE_SIZE:
        raise ValueError(
            f"{name} has shape {tuple(x.shape)}, but factors are dense, so the limit for a mode is "
            f"{MAX_MODE_SIZE:.0e}; number the indices that occur from 0"
        )
    backend = x.backend if isinstance(x, SparseTensor) else backend_of(x)
    with backend.fitting(x.device):
        observed = reduce(and_, (checked_mask(backend, m, x) for m in masks)) if masks else None
        read = _sparse_cells if isinstance(x, SparseTensor) else _dense_cells
        cells = read(backend, x, observed, name)
    if cells.missing == math.prod(x.shape):
        raise ValueError(
            f"{name} has no observed entry: all are NaN or masked (True marks observed)"
        )
    return cells, labels


def _ones_and_observed(
    backend: Backend, values: Array, observed: Array | None, name: str
) -> tuple[Array, Array | None]:
    """Where `values` are observed ones, and where they are observed; None stands for everywhere."""
    xp = backend.xp
    if not xp.isdtype(values.dtype, "numeric"):
        ones = as_boolean(backend, values, name)
    elif not bool(xp.all(valid := (ones := values == 1) | (values == 0))):
        observed = values == values if observed is None else observed & (values == values)
        if bool(xp.any(wrong := observed & ~valid)):  # a hole may hold anything
            as_boolean(backend, values[wrong], name)  # raises
    return ones if observed is None else ones & observed, observed


def _dense_cells(backend: Backend, x: Array, observed: Array | None, name: str) -> Cells:
    ones, observed = _ones_and_observed(backend, x, observed, name)
    missing = (
        0 if observed is None else math.prod(x.shape) - int(backend.xp.count_nonzero(observed))
    )
    cells = Cells(backend, x.device, tuple(x.shape), ones, missing)
    return cells._replace(listed=observed, lists_observed=True) if missing else cells


def _sparse_cells(backend: Backend, x: SparseTensor, observed: Array | None, name: str) -> Cells:
    xp, size, coords = backend.xp, math.prod(x.shape), rows_of(x._coords)

    def where(chosen: Array) -> list[Array]:
        return rows_of(xp.take(x._coords, xp.nonzero(chosen)[0], axis=1))

    inside = None if observed is None else observed[tuple(coords)]
    ones, known = _ones_and_observed(backend, x.values, inside, name)
    cells = Cells(backend, x.device, x.shape, where(ones))
    if known is None and not x.fill_value:
        return cells
    known = xp.ones_like(ones) if known is None else known
    listed = where(known if x.fill_value else ~known)
    if observed is None and 2 * (count := int(listed[0].shape[0])) < size:
        missing = size - count if x.fill_value else count
        cells = cells._replace(missing=missing, lists_observed=bool(x.fill_value))
        return cells._replace(listed=listed) if missing else cells
    # The mask, or what is stored, is as large as the tensor.
    marked = densified(backend, listed, x.shape)
    marked = marked if x.fill_value else ~marked
    observed = marked if observed is None else observed & marked
    return _dense_cells(backend, densified(backend, cells.ones, x.shape), observed, name)
