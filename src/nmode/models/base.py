"""What all models share: immutability, indexing, conversion and labels."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from functools import singledispatch
from typing import Any, ClassVar, NoReturn, Self

import numpy as np

from nmode import checks
from nmode.algebra.arguments import as_floats
from nmode.algebra.arrays import block_entries, blocks, inverse_order, is_complex, permute_modes
from nmode.algebra.mttkrp import dense_mttkrp
from nmode.algebra.norms import dot, norm
from nmode.models.destination import destination, type_name
from nmode.models.indexing import Pick, Selection, checked_coords, select
from nmode.models.labels import checked_labels, positions_of
from nmode_backends import (
    Array,
    Backend,
    Device,
    DType,
    asarray,
    backend_of,
    common_backend,
    native_dtype,
)


class Measurable:  # no ABC, for which `isinstance` is ten times slower
    """What `norm`, `inner` and `mttkrp` ask of a model, a sparse tensor or chunked data."""

    shape: tuple[int, ...]

    # Of two tensors, the one with the higher precedence takes their inner product. So a new kind
    # must know those below it, and none of them needs to change.
    _precedence: ClassVar[int]

    @abstractmethod
    def _norm(self) -> Array:
        """The Frobenius norm."""

    @abstractmethod
    def _inner(self, other: Any) -> Array:
        """The sum of conj(self) * other, for an array or a tensor of no higher precedence."""

    @abstractmethod
    def _mttkrp(self, factors: Sequence[Array | None], mode: int) -> Array:
        """The (I_mode, R) MTTKRP with checked factors of one type, which has None at `mode`."""


class Model(Measurable):
    """A tensor held as a few small arrays.

    A new kind lists its `_arrays`, calls `_freeze`, and writes `section`, `_dense` and `_entries`.
    Its constructor takes those arrays, its `_settings`, `info` and the labels by name.

    Attributes:
        shape: That of `to_dense()`, batch axes included.
        batch_dims: How many leading axes count independent tensors.
        info: What the fit reports; None for a model built by hand.
        mode_names: A name for each axis, or None.
        mode_labels: For each axis an array of labels or None, or None.
    """

    batch_dims: int = 0
    info: Any
    mode_names: tuple[str, ...] | None
    mode_labels: tuple[Any, ...] | None

    _precedence = 3
    # The attributes that each hold an array, or a tuple of arrays and Nones. The first has the
    # library, the type and the device of the model.
    _arrays: ClassVar[tuple[str, ...]]
    # What else the constructor takes, beside the info and the labels.
    _settings: ClassVar[tuple[str, ...]] = ()

    # Indexing would otherwise make `weights, factors = model` read slices.
    __iter__ = None

    def _freeze(self, shape: Sequence[int], notes: Sequence[Any], **fields: Any) -> None:
        """Set the attributes. `notes` are the info, the modes' names and their labels."""
        own, (info, names, labels) = self.__dict__, notes
        if names is not None or labels is not None:
            names, labels = checked_labels(names, labels, shape)
        own["shape"], own["info"] = tuple(shape), info
        own["mode_names"], own["mode_labels"] = names, labels
        for name in fields:  # torch 2.11 cannot compile `own.update`
            own[name] = fields[name]

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"a {type(self).__name__} is immutable; build a new one")

    def __delattr__(self, name: str) -> None:
        self.__setattr__(name, None)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        def copied(array: Array) -> Array:  # torch copies only the leaves of a graph
            is_leaf = getattr(array, "is_leaf", True)
            return deepcopy(array if is_leaf else self.backend.detach(array), memo)

        return self._map(copied)

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        # NumPy would otherwise wrap the model as an object, and np.sum would return it.
        raise TypeError(f"a {type(self).__name__} is not an array; call to_dense() to build one")

    def __repr__(self) -> str:
        parts = [f"shape={self.shape}", self._summary()]
        parts.append(f"batch_dims={self.batch_dims}" if self.batch_dims else "")
        parts.append(f"dtype={type_name(self.dtype)}, backend={self.backend.name}")
        parts.append("" if str(self.device) == "cpu" else f"device={self.device}")
        error = getattr(self.info, "error", None)
        if error is not None:
            parts.append(f"error{'<=' if np.ndim(error) else '='}{np.max(error):.4g}")
        return f"{type(self).__name__}({', '.join(filter(None, parts))})"

    def _summary(self) -> str:
        """What `repr` says after the shape."""
        return ""

    def _each_array(self) -> Iterator[Array]:
        for name in self._arrays:
            held = getattr(self, name)
            yield from (x for x in (held if isinstance(held, tuple) else [held]) if x is not None)

    @property
    def _first_array(self) -> Array:
        """An array with the library, type and device of the model."""
        return next(self._each_array())

    def _map(self, function: Callable[[Array], Array]) -> Self:
        """The same model, info and labels, with `function` applied to each array."""

        def mapped(held: Any) -> Any:
            if isinstance(held, tuple):
                return tuple(map(mapped, held))
            return None if held is None else function(held)

        kept = (*self._settings, "info", "mode_names", "mode_labels")
        arrays = {name: mapped(getattr(self, name)) for name in self._arrays}
        return type(self)(**arrays, **{name: getattr(self, name) for name in kept})

    def _divided(self, number: Array) -> Self:
        """The model of the tensor over `number`, for a model that is linear in its first array."""
        divisors = [number]
        return self._map(lambda array: array / divisors.pop() if divisors else array)

    @abstractmethod
    def section(self, ranges: Sequence[Pick]) -> "Model":
        """The model of the sub-tensor at a range or a vector of indices for each axis."""

    @abstractmethod
    def _dense(self) -> Array: ...

    @abstractmethod
    def _entries(self, coords: Sequence[Array]) -> Array:
        """The entries at one vector of checked, non-negative positions for each axis."""

    @property
    def _entry_cost(self) -> int:
        """The size of the temporaries that `_entries` needs for one entry."""
        return int(self._first_array.shape[-1])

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

    @property
    def nbytes(self) -> int:
        """The bytes of the model's arrays, which is about the size of its file.

        Example:
            >>> import nmode
            >>> nmode.CPTensor(None, [[1, 2], [3, 4]]).to("float32").nbytes
            20
        """
        backend = self.backend
        return sum(math.prod(x.shape) * backend.item_size(x) for x in self._each_array())

    def to_dense(self) -> Array:
        """Build the whole tensor."""
        checks.dense_size(self.shape, "the dense tensor")
        return self._dense()

    def detach(self) -> Self:
        """Return the model outside any autograd graph, with the same memory."""
        return self._map(self.backend.detach)

    def to(
        self,
        *targets: Any,
        backend: str | Backend | None = None,
        device: Device = None,
        dtype: DType = None,
    ) -> Self:
        """Return the model on another backend or device, or in another type.

        Each is given as to `nmode.asarray`, by keyword or without. An array stands for its own.

        Example:
            >>> import nmode
            >>> nmode.CPTensor(None, [[1, 2], [3, 4]]).to("numpy", "cpu", "float32")
            CPTensor(shape=(2, 2), rank=1, dtype=float32, backend=numpy)
        """
        if targets:
            backend, device, dtype = destination(targets, backend, device, dtype)
        model = self
        if backend is not None or device is not None:
            if dtype is not None and type_name(dtype) in ("float32", "complex64"):
                model = self.to(type_name(dtype))  # first, as the device may have no wider type
            model = model._map(lambda array: asarray(array, backend, device=device))
        return model if dtype is None else model._in_type(native_dtype(model.backend, dtype))

    def _in_type(self, dtype: DType) -> Self:
        """The model in a type of its own library that a user asked for."""
        xp = self.backend.xp
        kinds = ["complex floating", *([] if is_complex(xp, self.dtype) else ["real floating"])]
        if not xp.isdtype(dtype, tuple(kinds)):
            raise TypeError(f"dtype must be {' or '.join(kinds)} to hold this model, got {dtype}")
        return self._cast(dtype)

    def _cast(self, dtype: DType) -> Self:
        if self._first_array.dtype == dtype:
            return self
        xp = self.backend.xp
        return self._map(lambda array: xp.astype(array, dtype))

    def to_dask(self, chunks: Any = "auto") -> Any:
        """Return the tensor as a lazy Dask array, each block of which is built on its own.

        Blocks are CuPy arrays for a CuPy model, and NumPy arrays for any other.

        Args:
            chunks: The shape of the blocks, in any form that Dask takes.
        """
        import dask.array

        model = self if isinstance(self.dtype, np.dtype) else self.to("numpy")
        meta = model.backend.xp.empty((0,) * model.ndim, dtype=model.dtype)
        # The model is one task, so each worker gets it once.
        return dask.array.from_array(model, chunks, name=False, asarray=False, meta=meta)

    def __getitem__(self, key: Any) -> Array:
        """Build only the entries that `key` selects, by NumPy's rules."""
        selection = select(key, self.shape)
        if selection.arrays:
            checks.dense_size(selection.shape, "the dense tensor")
            return self._gathered(selection)
        return self._sliced(selection.picks, selection.shape)

    def _sliced(self, ranges: Sequence[Any], shape: tuple[int, ...]) -> Array:
        return self.backend.xp.reshape(self.section(ranges).to_dense(), shape)

    def _gathered(self, selection: Selection) -> Array:
        """The entries at index arrays. One such array selects whole slices, which are cheaper."""
        xp, (axis, *others) = self.backend.xp, selection.arrays
        if others:
            return self.entries(selection.coords())
        dense = self.section(selection.picks).to_dense()
        return xp.reshape(
            dense if selection.place else xp.moveaxis(dense, axis, 0), selection.shape
        )

    def entries(self, coords: Any) -> Array:
        """Return the entries at scattered positions, without building a large tensor.

        Args:
            coords: Integers of shape (ndim, n), one row for each axis, as `nonzero` gives them.
                Negative ones count from the end. A row of text or dates holds labels, and so does
                every row of a dict by mode name. One label stands for a whole row.

        Example:
            >>> import nmode
            >>> nmode.CPTensor(None, [[1, 2], [3, 4]]).entries([[0, -1], [1, 0]])
            array([4., 6.])
        """
        backend, coords = self.backend, positions_of(self, coords)
        if isinstance(coords, list | tuple) and backend.is_traced(self._first_array):
            coords = common_backend([self._first_array, *coords])[1][1:]  # NumPy is not traced
        xp, coords = backend.xp, checked_coords(coords, self.shape, backend, self.device)
        if coords.ndim == 2:
            return self._entries_in_blocks(coords)
        flat = xp.reshape(coords, (self.ndim, math.prod(coords.shape[1:])))
        return xp.reshape(self._entries_in_blocks(flat), coords.shape[1:])

    def _entries_in_blocks(self, coords: Array) -> Array:
        """The entries at checked (ndim, n) positions, with temporaries of a bounded size."""
        backend, count = self.backend, coords.shape[1]
        xp, step = backend.xp, max(1, block_entries(backend, coords) // max(1, self._entry_cost))
        # A graph would keep the temporaries anyway, and give each block a gradient of every table.
        if count <= step or any(map(backend.tracks_gradient, self._each_array())):
            return self._entries(xp.unstack(coords))
        model, cuts = self._map(backend.contiguous), blocks((count,), step)
        return xp.concat([model._entries(xp.unstack(coords[:, cut])) for (cut,) in cuts])

    def _part(self, block: Sequence[slice]) -> "Model":
        """The model of one block of the modes, for every item of the batch."""
        items = map(range, self.shape[: self.batch_dims])
        return self.section([*items, *[range(cut.start, cut.stop) for cut in block]])

    # Any model can be measured a block at a time. Most know a shorter way.

    def _builder(self, order: Sequence[int]) -> Callable[..., Array]:
        """A function that builds a block of the tensor with its modes in `order`."""
        xp, axes = self.backend.xp, inverse_order(order)
        return lambda block: permute_modes(xp, self._part([block[n] for n in axes])._dense(), order)

    def _blocks(self) -> Iterator[tuple[tuple[slice, ...], Array]]:
        checks.dense_size(self.shape, f"the entries of this {type(self).__name__}")
        for block in blocks(self.shape, block_entries(self.backend, self._first_array)):
            yield block, self[block]

    def _norm(self) -> Array:
        backend = self.backend
        norms = [norm(backend, as_floats((part,), "x")[1][0]) for _, part in self._blocks()]
        return norm(backend, backend.xp.stack(norms))

    def _inner(self, other: Any) -> Array:
        pairs = (as_floats((part, other[block]), "x and y")[1] for block, part in self._blocks())
        xp = self.backend.xp
        return xp.sum(xp.stack([dot(self.backend, *pair) for pair in pairs]))

    def _mttkrp(self, factors: Sequence[Array | None], mode: int) -> Array:
        sums: dict[int, Array] = {}
        for block, part in self._blocks():
            cut = [f[rows, :] for f, rows in zip(factors, block, strict=True) if f is not None]
            _, (part, *cut) = as_floats([part, *cut], "x and factors")
            result = dense_mttkrp(self.backend, part, [*cut[:mode], None, *cut[mode:]], mode)
            sums[block[mode].start] = sums.get(block[mode].start, 0) + result
        return self.backend.xp.concat(list(sums.values()))


@singledispatch
def fit_rows(model: Any, x_new: Any, mode: Any, mask: Any) -> Array:
    """The work of `transform`. It is a fit, so each algorithm registers it for its model."""
    raise TypeError(f"a {type(model).__name__} cannot transform new data")
