"""Contractions of sparse data on PyTorch."""

from collections.abc import Callable
from typing import Any

import torch

from nmode_backends.kernels.sparse import Array, Arrays, WritableSparseKernels
from nmode_backends.numpy_backend import BACKEND as NUMPY

# The most gathered numbers that are held at once.
_BLOCK = 2**27
_NOT_IN_NUMPY = (torch.bfloat16, torch.complex32)


def _numpy_or(method: Callable[..., Any]) -> Any:
    """NumPy's kernel of the same name if it can share the tensors' memory, and else `method`."""
    kernel = getattr(NUMPY.sparse, method.__name__)

    def call(self: "TorchSparseKernels", *arguments: Any, **options: Any) -> Any:
        views = self._views(arguments)
        if views is None:
            return method(self, *arguments, **options)
        result = kernel(*views, **options)
        if isinstance(result, tuple):
            return tuple(map(torch.from_numpy, result))
        return torch.from_numpy(result)

    return call


class TorchSparseKernels(WritableSparseKernels):
    """NumPy's kernels on shared memory for plain CPU tensors, and `embedding_bag` for others."""

    def _views(self, arguments: Arrays) -> list[Any] | None:
        """`arguments` with NumPy's arrays in place of tensors, or None if one cannot be viewed."""
        backend, views = self.backend, []
        for x in arguments:
            if isinstance(x, torch.Tensor):
                if not backend.on_host(x) or backend.tracks_gradient(x) or x.dtype in _NOT_IN_NUMPY:
                    return None
                x = x.numpy(force=True)
            elif isinstance(x, (list, tuple)) and (x := self._views(x)) is None:
                return None
            views.append(x)
        return views

    cheaply = _numpy_or(WritableSparseKernels.cheaply)
    _levels = _numpy_or(WritableSparseKernels._levels)
    segment_sum = _numpy_or(WritableSparseKernels.segment_sum)
    sum_components = _numpy_or(WritableSparseKernels.sum_components)
    for_gathering = _numpy_or(WritableSparseKernels.for_gathering)
    scattered = _numpy_or(WritableSparseKernels.scattered)  # NumPy's zeros touch no memory

    def longest_run(self, entries: int) -> int:
        return 64

    @_numpy_or
    def sort(self, keys: Array, bound: int) -> tuple[Array, Array]:
        return torch.sort(keys, stable=True)

    @_numpy_or
    def sum_runs(
        self, offsets: Array, values: Array | None, columns: Arrays, matrices: Arrays
    ) -> Array:
        return sum_bags(offsets, values, columns, matrices)


def sum_bags(offsets: Array, values: Array | None, columns: Arrays, matrices: Arrays) -> Array:
    """`sum_runs` in torch's own operations: differentiable, and with no read from the device."""
    first, count = matrices[0], len(columns[0])
    if not count or not first.shape[1]:
        return first.new_zeros((len(offsets) - 1, first.shape[1]))
    if len(matrices) == 1 and first.is_floating_point():
        return _bags(offsets, values, columns[0], first)
    each, parts = torch.arange(count, device=first.device), []
    for blocks in zip(*[m.split(max(_BLOCK // count, 1), dim=1) for m in matrices], strict=True):
        terms = blocks[0].index_select(0, columns[0])
        for column, block in zip(columns[1:], blocks[1:], strict=True):
            terms = terms * block.index_select(0, column)
        parts.append(_bags(offsets, values, each, terms))
    return torch.cat(parts, dim=1)


def _bags(offsets: Array, values: Array | None, index: Array, rows: Array) -> Array:
    """Sums of values * rows[index] by run. Unless `rows` is real floating, `index` is a range."""
    if rows.is_floating_point():
        # On CUDA one thread adds up each column of a bag, so the order of the sum is fixed.
        return torch.nn.functional.embedding_bag(
            index, rows, offsets[:-1], mode="sum", per_sample_weights=values
        )
    terms = rows if values is None else rows * values[:, None]
    if terms.is_complex():
        parts = _bags(offsets, None, index, torch.view_as_real(terms.resolve_conj()).flatten(1))
        return torch.view_as_complex(parts.unflatten(1, (-1, 2)))
    runs = torch.searchsorted(offsets[1:], index, right=True)
    return terms.new_zeros((len(offsets) - 1, terms.shape[1])).index_add_(0, runs, terms)
