"""Projections of a dense tensor on bases, which share their pass over the data."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from nmode.algebra.arrays import adjoint
from nmode.algebra.products import multiply_mode, multiply_modes
from nmode_backends import Array, Backend

_LARGE = 2**18


class _Partial(NamedTuple):
    """The tensor projected on `basis` along one axis."""

    axis: int
    basis: Array
    values: Array


class Projector:
    """Computes x ×_n bases[n]^H, and keeps the first product while its basis is the same.

    Args:
        x: The tensor in C order, with the modes of `order` last. Any axes before them are a batch.
        order: The mode that each axis of `x` stands for.
        gain: A number for each item of the batch, which multiplies the results, or None.
        room: The most entries of the first product, for each item.
    """

    def __init__(
        self, backend: Backend, x: Array, order: Sequence[int], gain: Array | None, room: int
    ) -> None:
        self.backend, self.x, self.order, self.gain, self.room = backend, x, order, gain, room
        self.shape = tuple(x.shape[-len(order) :])
        self.partial: _Partial | None = None

    def forget(self) -> None:
        """Free the product that is kept."""
        self.partial = None

    def __call__(self, bases: Sequence[Array | None]) -> Array:
        """Project on at least one basis. The result's axes are in the order of those of x."""
        given = {axis: u for axis, mode in enumerate(self.order) if (u := bases[mode]) is not None}
        matrices = {axis: adjoint(self.backend.xp, basis) for axis, basis in given.items()}
        if self.partial is None or given.get(self.partial.axis) is not self.partial.basis:
            self.forget()
            axis = min(given, key=lambda n: self._cost(n, given)) if len(given) > 1 else min(given)
            if self.gain is not None:
                matrices[axis] = matrices[axis] * self.gain[..., None, None]
            if len(given) > 1 and (entries := self._entries(axis, given)) > self.room:
                return self._in_slabs(matrices, math.ceil(4 * entries / self.room))
            self.partial = _Partial(axis, given[axis], self._first_product(axis, matrices[axis]))
        del matrices[self.partial.axis]
        return self._multiply(self.partial.values, matrices)

    def _entries(self, axis: int, bases: dict[int, Array]) -> int:
        return int(math.prod(self.shape) // self.shape[axis] * bases[axis].shape[-1])

    def _cost(self, axis: int, bases: dict[int, Array]) -> tuple[bool, float]:
        """Whether starting at `axis` is too large, and its work for each entry and update."""
        rank, ndim = bases[axis].shape[-1], len(self.shape)
        skipped = [mode for other, mode in enumerate(self.order) if other not in bases]
        # In a sweep, the product serves every update until that of its own mode.
        uses = min(((self.order[axis] - mode) % ndim for mode in skipped), default=1)
        work = (rank + 16) / uses + 64 * rank / self.shape[axis]
        return self._entries(axis, bases) > self.room, work

    def _first_product(self, axis: int, matrix: Array) -> Array:
        xp, batch = self.backend.xp, self.x.shape[: -len(self.shape)]
        if axis < len(self.shape) - 1 or math.prod(self.shape) < _LARGE:
            return multiply_mode(xp, self.x, matrix, axis, len(batch))
        # A wide result is up to three times as fast to make as a tall one, so it is transposed.
        product = matrix @ xp.reshape(self.x, (*batch, -1, self.shape[-1])).mT
        return xp.moveaxis(xp.reshape(product, (*batch, -1, *self.shape[:-1])), len(batch), -1)

    def _multiply(self, x: Array, matrices: dict[int, Array]) -> Array:
        if not matrices:
            return x
        return multiply_modes(self.backend, x, [matrices.get(n) for n in range(len(self.shape))])

    def _in_slabs(self, matrices: dict[int, Array], count: int) -> Array:
        """The projection, from about `count` slabs along the slowest axis."""
        axis = next(n for n, size in enumerate(self.shape) if size > 1)
        size, after = self.shape[axis], [slice(None)] * (len(self.shape) - axis - 1)
        step = math.ceil(size / count)
        parts: list[Array] = []
        for start in range(0, size, step):
            rows = slice(start, min(start + step, size))
            cut = {n: matrix[..., rows] if n == axis else matrix for n, matrix in matrices.items()}
            part = self._multiply(self.x[(..., rows, *after)], cut)
            parts.append(parts.pop() + part if parts and axis in matrices else part)
        return self.backend.xp.concat(parts, axis=axis - len(self.shape))
