"""What all models share: immutability, indexing, conversion and labels."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import singledispatch
from typing import Any, ClassVar, NoReturn, Self

import numpy as np

from nmode import checks
from nmode.algebra.arguments import as_floats
from nmode.algebra.arrays import block_entries, blocks
from nmode.algebra.mttkrp import dense_mttkrp
from nmode.algebra.norms import dot, norm
from nmode.models.indexing import basic_index, checked_coords
from nmode.models.labels import checked_labels
from nmode_backends import Array, Backend, Device, DType, asarray, backend_of, common_backend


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

    Attributes:
        shape: That of `to_dense()`, batch axes included.
        batch_dims: How many leading axes count independent tensors.
        info: What the fit reports; None for a model built by hand.
        mode_names: A name for each axis, or None.
        mode_labels: For each axis an array of labels or None, or None.
    """

    batch_dims: int
    info: Any
    mode_names: tuple[str, ...] | None
    mode_labels: tuple[Any, ...] | None

    _precedence = 3

    # Indexing would otherwise make `weights, factors = model` read slices.
    __iter__ = None

    def _freeze(
        self, shape: Sequence[int], mode_names: Any, mode_labels: Any, **fields: Any
    ) -> None:
        if mode_names is not None or mode_labels is not None:
            mode_names, mode_labels = checked_labels(mode_names, mode_labels, shape)
        own = self.__dict__
        own["shape"], own["mode_names"], own["mode_labels"] = tuple(shape), mode_names, mode_labels
        for name in fields:  # torch 2.11 cannot compile `own.update`
            own[name] = fields[name]

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"a {type(self).__name__} is immutable; build a new one")

    def __delattr__(self, name: str) -> None:
        self.__setattr__(name, None)

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        # NumPy would otherwise wrap the model as an object, and np.sum would return it.
        raise TypeError(f"a {type(self).__name__} is not an array; call to_dense() to build one")

    def __repr__(self) -> str:
        parts = [f"shape={self.shape}", self._summary()]
        parts.append(f"batch_dims={self.batch_dims}" if self.batch_dims else "")
        parts.append(f"dtype={str(self.dtype).rpartition('.')[2]}, backend={self.backend.name}")
        parts.append("" if str(self.device) == "cpu" else f"device={self.device}")
        error = getattr(self.info, "error", None)
        if error is not None:
            parts.append(f"error{'<=' if np.ndim(error) else '='}{np.max(error):.4g}")
        return f"{type(self).__name__}({', '.join(filter(None, parts))})"

    def _summary(self) -> str:
        """What `repr` says after the shape."""
        return ""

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

    def _entries(self, coords: Sequence[Array]) -> Array:
        """The entries at one vector of checked, non-negative positions for each axis."""
        raise NotImplementedError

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

    def to_dense(self) -> Array:
        """Build the whole tensor."""
        checks.dense_size(self.shape, "the dense tensor")
        return self._dense()

    def to(
        self, backend: str | Backend | None = None, *, device: Device = None, dtype: DType = None
    ) -> Self:
        """Return the model on another backend or device, or in another type.

        The arguments are those of `nmode.asarray`.
        """
        return self._map(lambda array: asarray(array, backend, device=device, dtype=dtype))

    def to_dask(self, chunks: Any = "auto") -> Any:
        """Return the tensor as a lazy Dask array, each block of which is built on its own.

        Blocks are CuPy arrays for a CuPy model, and NumPy arrays for any other.

        Args:
            chunks: The shape of the blocks, in any form that Dask takes.
        """
        import dask.array
        from dask.delayed import delayed

        model = self if isinstance(self.dtype, np.dtype) else self.to("numpy")
        return dask.array.map_blocks(
            _dask_block,
            delayed(model, traverse=False),  # one task, so each worker gets the model once
            chunks=dask.array.core.normalize_chunks(chunks, model.shape, dtype=model.dtype),
            meta=model.backend.xp.empty((0,) * model.ndim, dtype=model.dtype),
        )

    def __getitem__(self, key: Any) -> Array:
        """Build only the entries that integers, slices, None and ... select."""
        ranges, shape = basic_index(key, self.shape)
        return self.backend.xp.reshape(self.section(ranges).to_dense(), shape)

    def entries(self, coords: Any) -> Array:
        """Return the entries at scattered positions, without building a large tensor.

        Args:
            coords: Integers of shape (ndim, n), one row for each axis, as `nonzero` gives them.
                Negative ones count from the end.

        Example:
            >>> import nmode
            >>> nmode.CPTensor(None, [[1, 2], [3, 4]]).entries([[0, -1], [1, 0]])
            array([4., 6.])
        """
        backend = self.backend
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
        if count <= step:
            return self._entries(xp.unstack(coords))
        model, cuts = self._map(backend.contiguous), blocks((count,), step)
        return xp.concat([model._entries(xp.unstack(coords[:, cut])) for (cut,) in cuts])

    # Any model can be measured a block at a time. Most know a shorter way.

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


def _dask_block(model: Model, block_info: Any = None) -> Array:
    return model[tuple(slice(*span) for span in block_info[None]["array-location"])]


@singledispatch
def fit_rows(model: Model, x_new: Any, mode: int, mask: Any) -> Array:
    """The work of `transform`. It is a fit, so each algorithm registers it for its model."""
    raise TypeError(f"a {type(model).__name__} cannot transform new data")
