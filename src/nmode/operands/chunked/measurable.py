"""Norms, inner products and MTTKRPs of chunked data, each in one pass."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from nmode.algebra.arguments import as_floats
from nmode.algebra.arrays import moved_to
from nmode.algebra.mttkrp import dense_mttkrp
from nmode.algebra.norms import dot, norm
from nmode.models.base import Measurable, Model
from nmode.operands.chunked.blocks import Job, Layout, cutter, ranges
from nmode.operands.chunked.storage import blocks_of, known_shape
from nmode_backends import Array, backend_of


class ChunkedTensor(Measurable):
    """A memory map, or an array of Zarr, h5py or Dask."""

    _precedence = 5

    def __init__(self, x: Any) -> None:
        self.x, self.shape = x, known_shape(x)

    def _norm(self) -> Array:
        # Norms are not added, but listed: their squares could leave the type's range.
        norms = self._pass(lambda region: _norm, range(len(self.shape)))
        return norm(backend_of(norms), norms)

    def _inner(self, other: Any) -> Array:
        if isinstance(other, Model):
            return self._pass(lambda region: partial(_with_model, other.section(ranges(region))))
        other = other.x if isinstance(other, ChunkedTensor) else other
        return self._pass(lambda region: _dot, others=[other])

    def _mttkrp(self, factors: Sequence[Array | None], mode: int) -> Array:
        cut = cutter(-2)
        return self._pass(lambda at: partial(_mttkrp, cut(factors, at), mode), [mode, None])

    def _pass(self, job: Job, layout: Layout = (), others: Sequence[Any] = ()) -> Array:
        return blocks_of([self.x, *others]).add_up(job, [layout])[0]


def _norm(pieces: Sequence[Array]) -> list[Array]:
    backend, (x,) = as_floats(pieces, "x")
    return [backend.xp.reshape(norm(backend, x), (1,) * x.ndim)]


def _dot(pieces: Sequence[Array]) -> list[Array]:
    backend, pair = as_floats(pieces, "x and y")
    return [dot(backend, *pair)]


def _with_model(model: Model, pieces: Sequence[Array]) -> list[Array]:
    return _dot([*pieces, moved_to(model.to_dense(), backend_of(pieces[0]), pieces[0].device)])


def _mttkrp(factors: Sequence[Array | None], mode: int, pieces: Sequence[Array]) -> list[Array]:
    backend, (x, *rest) = as_floats(
        [*pieces, *factors[:mode], *factors[mode + 1 :]], "x and factors"
    )
    return [dense_mttkrp(backend, x, [*rest[:mode], None, *rest[mode:]], mode)]
