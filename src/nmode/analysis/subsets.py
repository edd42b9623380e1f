"""Data from which a study takes parts: some slices, or all entries but some."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from nmode import checks
from nmode.algebra.arrays import working_dtype
from nmode.analysis.arguments import loaded
from nmode.models.base import Model
from nmode.models.labels import Labels, label_positions, same_labels
from nmode.operands.coo.tensor import SparseTensor
from nmode.operands.data import Data, read_data, spread_over
from nmode.operands.in_memory import checked_mask
from nmode.operands.weighted import checked_weights
from nmode_backends import Array, Backend, adopt, backend_of

# A sparse tensor is made dense up to so many cells, where its zeros or its holes are needed.
MAX_DENSE_CELLS = 2 * 10**8
# Halves of fewer samples often lack a real component.
ENOUGH_SAMPLES = 16


@dataclass(frozen=True, eq=False)
class Dataset:
    """A tensor in memory and outside any graph.

    Attributes:
        values: An array of a working type with NaN in its holes, or a `SparseTensor`.
        weights: None, or the `entry_weights` in the shape of the values.
    """

    values: Any
    labels: Labels
    weights: Any = None

    @classmethod
    def read(cls, x: Any, mask: Any = None, weights: Any = None) -> Self:
        """Take any data that a fit takes."""
        x, labels, mask = read_data(x, "x", mask)
        x, mask = loaded(x, "x"), loaded(mask, "mask")
        if isinstance(x, SparseTensor):
            if mask is not None or weights is not None:
                raise ValueError(
                    "a sparse x takes no mask or entry_weights; NaN can be its fill_value"
                )
            return cls(x.detach(), labels)
        if isinstance(x, Model):
            raise TypeError(f"x must be an array, got a {type(x).__name__}; use to_dense()")
        masks = [] if mask is None else [mask]
        if isinstance(x, np.ma.MaskedArray):
            x, masks = x.data, [*masks, ~np.ma.getmaskarray(x)]
        backend, x = adopt(x)
        checks.tensor_shape(x.shape)
        xp, dtype = backend.xp, working_dtype(backend, x.dtype, x.device)
        x = xp.astype(backend.detach(x), dtype, copy=False)
        if weights is not None:
            weights = [weights] if np.isscalar(weights) else weights
            weights = checked_weights(
                backend, spread_over(x, labels, weights, "x", "entry_weights"), x
            )
            masks.append(weights > 0)
        for observed in masks:
            x = xp.where(checked_mask(backend, observed, x), x, math.nan)
        if bool(xp.any(xp.isinf(x))):
            index = tuple(int(indices[0]) for indices in xp.nonzero(xp.isinf(x)))
            raise ValueError(f"x has an infinite value at {index}; NaN marks a hole")
        return cls(x, labels, weights)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape)

    @property
    def highest_rank(self) -> int | None:
        """That which a fit of this data can have, if there is one."""
        return None

    @property
    def is_sparse(self) -> bool:
        return isinstance(self.values, SparseTensor)

    @property
    def backend(self) -> Backend:
        return backend_of(self.values.values if self.is_sparse else self.values)

    @property
    def eps(self) -> float:
        """The machine epsilon of the type that fits work in."""
        dtype = working_dtype(self.backend, self.values.dtype, self.values.device)
        return float(self.backend.xp.finfo(dtype).eps)

    @property
    def argument(self) -> Any:
        """What a fit is given. Without labels that is a plain array, as any function takes."""
        return Data(self.values, self.labels) if any(self.labels) else self.values

    @cached_property
    def observed(self) -> np.ndarray:
        """On the host, where dense values are no holes."""
        return self.backend.to_numpy(~self.backend.xp.isnan(self.values))

    def mode(self, mode: Any) -> int:
        """A mode that is given by number or by name."""
        return checks.mode(mode, len(self.shape), names=self.labels.mode_names)

    def split_mode(self, mode: int) -> int | None:
        """The mode whose halves can each hold every component, if any. `mode` has the samples."""
        return mode if self.shape[mode] >= ENOUGH_SAMPLES else int(np.argmax(self.shape))

    def own_modes(self, mode: int) -> tuple[int, ...]:
        """The modes in which models of different slices of `mode` have nothing in common."""
        return (mode,)

    def beside(self, array: np.ndarray) -> Array:
        """A host array in the library and on the device of the values."""
        return self.backend.from_numpy(array, self.values.device)

    def dense(self) -> "Dataset":
        """The same data in an array."""
        if not self.is_sparse:
            return self
        if math.prod(self.shape) > MAX_DENSE_CELLS:
            raise ValueError(
                f"x has shape {self.shape}, above the limit of {MAX_DENSE_CELLS:.0e} cells up to "
                "which sparse data is made dense for this; pass a part"
            )
        return Dataset.read(Data(self.values.to_dense(), self.labels))

    def take(self, indices: np.ndarray, mode: int) -> Self:
        """These slices of a mode, which may be repeated."""
        labels = self.labels_of(indices, mode)
        if self.is_sparse:
            return type(self)(self._sparse_slices(indices, mode), labels)
        values, weights = (
            array if array is None else self.backend.xp.take(array, self.beside(indices), axis=mode)
            for array in (self.values, self.weights)
        )
        return type(self)(values, labels, weights)

    def labels_of(self, indices: np.ndarray, mode: int) -> Labels:
        """Those of these slices."""
        names, labels = self.labels
        labels = labels and tuple(
            part[indices] if n == mode and part is not None else part
            for n, part in enumerate(labels)
        )
        return Labels(names, labels)

    def _sparse_slices(self, indices: np.ndarray, mode: int) -> SparseTensor:
        coords = self.backend.to_numpy(self.values.coords)
        sizes = np.bincount(coords[mode], minlength=self.shape[mode])
        shifts = np.cumsum(sizes)[indices] - np.cumsum(sizes[indices])
        slices = np.repeat(np.arange(len(indices)), sizes[indices])
        stored = np.argsort(coords[mode], kind="stable")[np.arange(len(slices)) + shifts[slices]]
        coords = coords[:, stored]
        coords[mode] = slices
        return self._sparse(coords, stored, resized(self.shape, mode, len(indices)))

    def _sparse(self, coords: np.ndarray, stored: np.ndarray, shape: Any) -> SparseTensor:
        values = self.backend.xp.take(self.values.values, self.beside(stored))
        return SparseTensor(coords, values, shape, fill_value=self.values.fill_value)

    def hide(self, hidden: np.ndarray) -> tuple[Self, Array, Array]:
        """The data with further holes, their coordinates, and the values that they held.

        `hidden` is True for observed cells of an array, or for stored entries of a sparse tensor.
        """
        xp, places = self.backend.xp, np.flatnonzero(hidden)
        if self.is_sparse:
            coords, entries = self.backend.to_numpy(self.values.coords), self.values.values
            rest = self._sparse(coords[:, ~hidden], np.flatnonzero(~hidden), self.shape)
            coords = coords[:, places]
        else:
            rest = xp.where(self.beside(hidden), math.nan, self.values)
            coords = np.stack(np.unravel_index(places, self.shape))
            entries = xp.reshape(self.values, (-1,))
        values = xp.take(entries, self.beside(places))
        return replace(self, values=rest), self.beside(coords), values


def resized(shape: tuple[int, ...], mode: int, size: int) -> tuple[int, ...]:
    """A shape with another size in one mode."""
    return (*shape[:mode], size, *shape[mode + 1 :])


def are_others(labels: Any, known: Any) -> bool:
    """Whether some of a mode's labels are not among the known ones. Either may be None."""
    if labels is None or known is None or same_labels(labels, known):
        return False
    try:
        label_positions(labels, known, "x")
    except ValueError:
        return True
    return False
