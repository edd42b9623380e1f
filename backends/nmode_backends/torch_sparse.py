"""Contractions of sparse data on PyTorch."""

import numpy as np
import torch

from nmode_backends.numpy_backend import BACKEND as NUMPY
from nmode_backends.sparse import Array, Arrays, WritableSparseKernels

# The most gathered numbers that are held at once.
_BLOCK = 2**27


class TorchSparseKernels(WritableSparseKernels):
    """NumPy's kernels on shared memory for plain CPU tensors, and `embedding_bag` for others."""

    def _shareable(self, *tensors: Array) -> bool:
        backend = self.backend
        return not any(
            backend.tracks_gradient(x) or not backend.on_host(x) or x.dtype is torch.bfloat16
            for x in tensors
            if x is not None
        )

    def longest_run(self, offsets: Array) -> int:
        return NUMPY.sparse.longest_run(offsets.numpy()) if self._shareable(offsets) else 64

    def take(self, vector: Array, order: Array) -> Array:
        return vector.index_select(0, order)

    def sort(self, keys: Array, bound: int) -> tuple[Array, Array]:
        if self._shareable(keys):
            ordered, order = NUMPY.sparse.sort(keys.numpy(), bound)
            return torch.from_numpy(ordered), torch.from_numpy(order)
        return torch.sort(keys, stable=True)

    def segment_sum(self, index: Array, terms: Array, size: int) -> Array:
        if self._shareable(terms):
            return torch.from_numpy(
                NUMPY.sparse.segment_sum(index.numpy(), self.backend.to_numpy(terms), size)
            )
        return super().segment_sum(index, terms, size)

    def zeros(self, size: int, like: Array) -> Array:
        if self._shareable(like):  # NumPy takes zeroed pages from the system, and writes none
            return torch.from_numpy(np.zeros(size, self.backend.to_numpy(like).dtype))
        return super().zeros(size, like)

    def scatter(self, index: Array, values: Array, background: Array) -> Array:
        if not self._shareable(values, background):
            return super().scatter(index, values, background)
        view = self.backend.to_numpy
        return torch.from_numpy(NUMPY.sparse.scatter(view(index), view(values), view(background)))

    def for_gathering(self, matrix: Array) -> Array:
        if self._shareable(matrix):
            return torch.from_numpy(NUMPY.sparse.for_gathering(self.backend.to_numpy(matrix)))
        return super().for_gathering(matrix)

    def sum_runs(
        self, offsets: Array, values: Array | None, columns: Arrays, matrices: Arrays
    ) -> Array:
        if not self._shareable(values, *matrices):
            return sum_bags(offsets, values, columns, matrices)
        view = self.backend.to_numpy
        sums = NUMPY.sparse.sum_runs(
            view(offsets),
            None if values is None else view(values),
            [view(column) for column in columns],
            [view(matrix) for matrix in matrices],
        )
        return torch.from_numpy(sums)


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
