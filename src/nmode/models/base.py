"""What all models share: immutability, indexing, conversion and labels."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import singledispatch
from typing import Any, Self

from nmode import checks
from nmode.models.labels import checked_labels
from nmode_backends import Array, Backend, Device, DType, asarray, backend_of


class Model(ABC):
    """A tensor held as a few small arrays.

    Attributes:
        shape: That of `to_dense()`, batch axes included.
        batch_dims: How many leading axes count independent tensors.
        info: What the fit reports; None for a model built by hand.
        mode_names: A name for each axis, or None.
        mode_labels: For each axis an array of labels or None, or None.
    """

    shape: tuple[int, ...]
    batch_dims: int
    info: Any
    mode_names: tuple[str, ...] | None
    mode_labels: tuple[Any, ...] | None

    # Indexing would otherwise make `weights, factors = model` read slices.
    __iter__ = None

    def _freeze(
        self, shape: Sequence[int], mode_names: Any, mode_labels: Any, **fields: Any
    ) -> None:
        labels = checked_labels(mode_names, mode_labels, shape)
        vars(self).update(fields, shape=tuple(shape), **labels._asdict())

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"a {type(self).__name__} is immutable; build a new one")

    def __delattr__(self, name: str) -> None:
        self.__setattr__(name, None)

    @property
    @abstractmethod
    def _first_array(self) -> Array:
        """An array with the library, type and device of the model."""

    @abstractmethod
    def _map(self, function: Callable[[Array], Array]) -> Self:
        """The same model, info and labels, with `function` applied to each array."""

    @abstractmethod
    def section(self, ranges: Sequence[range]) -> "Model":
        """The model of the sub-tensor at one range of indices for each axis."""

    @abstractmethod
    def _dense(self) -> Array: ...

    @abstractmethod
    def entries(self, coords: Any) -> Array:
        """The entries at `coords`, of shape (ndim, n), without building the tensor."""

    @property
    def backend(self) -> Backend:
        """The backend of the model's arrays."""
        return backend_of(self._first_array)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def dtype(self) -> DType:
        """The type of the entries."""
        return self._first_array.dtype

    @property
    def device(self) -> Device:
        """The device of the model's arrays."""
        return self._first_array.device

    def to_dense(self) -> Array:
        """Build the whole tensor."""
        checks.dense_size(self.shape, "the dense tensor")
        return self._dense()

    def to(self, backend: str | None = None, *, device: Device = None, dtype: DType = None) -> Self:
        """Return the model on another backend or device, or in another type."""
        return self._map(lambda array: asarray(array, backend, device=device, dtype=dtype))

    def __getitem__(self, key: Any) -> Array:
        """Build only the entries that integers, slices, None and ... select."""
        ranges, shape = _basic_index(key, self.shape)
        return self.backend.xp.reshape(self.section(ranges).to_dense(), shape)


def _basic_index(key: Any, shape: Sequence[int]) -> tuple[list[range], tuple[int, ...]]:
    """The range that `key` selects on each axis, and the shape of the result."""
    parts = list(key) if isinstance(key, tuple) else [key]
    spare = len(shape) - sum(part is not None and part is not ... for part in parts)
    if spare < 0:
        raise IndexError(f"too many indices for a tensor of shape {tuple(shape)}")
    gap = next((n for n, part in enumerate(parts) if part is ...), len(parts))
    parts[gap : gap + 1] = [slice(None)] * spare
    ranges: list[range] = []
    sizes = []
    for part in parts:
        if part is None:
            sizes.append(1)
        elif isinstance(part, slice):
            ranges.append(range(shape[len(ranges)])[part])
            sizes.append(len(ranges[-1]))
        else:
            index = range(shape[len(ranges)])[operator.index(part)]
            ranges.append(range(index, index + 1))
    return ranges, tuple(sizes)


def take_ranges(xp: Any, x: Array, ranges: Sequence[range]) -> Array:
    """Select one range on each leading axis of `x`."""
    for axis, span in enumerate(ranges):
        ascending = span if span.step > 0 else span[::-1]
        cut = slice(ascending[0], ascending[-1] + 1, ascending.step) if span else slice(0, 0)
        x = x[(*[slice(None)] * axis, cut, ...)]
        if span.step < 0:
            x = xp.flip(x, axis=axis)
    return x


@singledispatch
def fit_rows(model: Model, x_new: Any, mode: int, mask: Any) -> Array:
    """The work of `transform`. It is a fit, so each algorithm registers it for its model."""
    raise TypeError(f"a {type(model).__name__} cannot transform new data")
