"""Boolean models: rank-one blocks of True, combined with OR."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce, singledispatch
from operator import and_
from typing import Any, Self

import numpy as np

from nmode import checks
from nmode.algebra.arrays import block_entries, blocks
from nmode.models.base import Model
from nmode.models.coverage import covered_weights, regions
from nmode.models.cp import CPTensor
from nmode.models.indexing import Pick, take_ranges
from nmode.models.labels import axis_positions, holds_labels
from nmode_backends import Array, Backend, DType, common_backend, find_backend

# Up to this many cells, and for a thin matrix, the sum of the components is the faster to build.
_FEW_CELLS = 2**16
_BITS = 2 ** np.arange(8, dtype=np.float32)


@dataclass(frozen=True)
class BooleanInfo:
    """How well a Boolean model fits the observed cells.

    Attributes:
        mismatches: The cells in which model and data differ. The empty model has `ones` of them.
        ones: The ones of the data.
        similarity: The share of cells that agree. On sparse data it is near 1 for any model.
        missed: The ones that the model lacks. The other mismatches are its false ones.
        weight: What a missed one cost in the fit, where a false one cost 1.
        missing: The number of cells that were not observed.
    """

    mismatches: int
    ones: int
    similarity: float
    missed: int
    weight: float
    missing: int = 0


class BooleanModel(Model):
    """A union of blocks of True, with a Boolean factor for each mode."""

    factors: tuple[Array, ...]
    info: BooleanInfo | None

    @abstractmethod
    def to_cp(self) -> "BooleanCP":
        """Return the same tensor as a list of blocks."""

    def _summary(self) -> str:
        return f", mismatches={self.info.mismatches}, ones={self.info.ones}" if self.info else ""

    def _in_type(self, dtype: DType) -> Self:
        if dtype != self.backend.xp.bool:
            raise ValueError(f"dtype must be bool, got {dtype}; for numbers, cast to_dense()")
        return self

    def count_ones(self) -> int:
        """The number of True cells, exact up to 2^53, without building the tensor.

        Example:
            >>> import nmode
            >>> nmode.BooleanCP([[[1, 0], [1, 1]], [[1, 0], [1, 1], [0, 1]]]).count_ones()
            5
        """
        return int(self._count())

    def _count(self) -> Array:
        xp, wide = self.backend.xp, self.backend.widest_float(self.device)
        if self.ndim == 1:
            return xp.sum(xp.astype(self.to_dense(), wide))
        ones = [xp.ones((size, 1), dtype=wide, device=self.device) for size in self.shape]
        longest = self.shape.index(max(self.shape))
        return xp.sum(self._mttkrp([*ones[:longest], None, *ones[longest + 1 :]], longest))

    def _norm(self) -> Array:
        return self.backend.xp.sqrt(self._count())


class BooleanCP(BooleanModel):
    """The tensor OR_r factors[0][:, r] AND ... AND factors[-1][:, r].

    Args:
        factors: For each mode a matrix (I_n, rank) of Booleans, or of zeros and ones.

    Example:
        >>> import nmode
        >>> model = nmode.BooleanCP([[[1, 0], [1, 1]], [[1, 0], [1, 1], [0, 1]]])
        >>> model.to_dense().astype(int)
        array([[1, 1, 0],
               [1, 1, 1]])
    """

    _arrays = ("factors",)

    def __init__(
        self,
        factors: Sequence[Array],
        *,
        info: BooleanInfo | None = None,
        mode_names: Sequence[str] | None = None,
        mode_labels: Sequence[Any] | None = None,
    ) -> None:
        backend, arrays = common_backend(checks.sequence(factors, "factors"))
        arrays = [factor[:, None] if factor.ndim == 1 else factor for factor in arrays]
        shapes = [tuple(factor.shape) for factor in arrays]
        if any(len(shape) != 2 or shape[1:] != shapes[0][1:] or not shape[1] for shape in shapes):
            raise ValueError(
                f"factors must be matrices with one column for each component, got shapes {shapes}"
            )
        factors = tuple(as_boolean(backend, factor, "factors") for factor in arrays)
        self._freeze(
            [shape[0] for shape in shapes], (info, mode_names, mode_labels), factors=factors
        )

    @property
    def rank(self) -> int:
        """The number of components."""
        return int(self.factors[0].shape[1])

    def _summary(self) -> str:
        parts = {"rank": self.rank, **{name: getattr(self, name) for name in self._settings}}
        return ", ".join(f"{name}={value}" for name, value in parts.items()) + super()._summary()

    def to_cp(self) -> "BooleanCP":
        return self

    def section(self, ranges: Sequence[Pick]) -> "BooleanCP":
        xp = self.backend.xp
        return BooleanCP(
            [take_ranges(xp, f, [s]) for f, s in zip(self.factors, ranges, strict=True)]
        )

    def _as_sum(self, dtype: DType) -> CPTensor:
        """The sum of the components: for each cell, how many cover it."""
        xp = self.backend.xp
        weights = xp.ones(self.rank, dtype=dtype, device=self.device)
        return CPTensor._of(weights, [xp.astype(factor, dtype) for factor in self.factors])

    def _dense(self) -> Array:
        xp, counts = self.backend.xp, self._as_sum(self.backend.xp.float32)
        if math.prod(self.shape) <= _FEW_CELLS + 32 * sum(self.shape):
            return counts.to_dense() > 0
        # Eight components share a byte, so a cell is one AND of a byte from each mode.
        bits, covered = self.backend.from_numpy(_BITS, self.device), None
        for (cut,) in blocks((self.rank,), 8):
            sums = (f[:, cut] @ bits[: cut.stop - cut.start] for f in reversed(counts.factors))
            cells, *slower = (xp.astype(octets, xp.uint8) for octets in sums)
            for octets in slower:
                cells = xp.reshape(octets[:, None] & cells, (-1,))
            covered = cells if covered is None else covered | cells
        return xp.reshape(xp.astype(covered, xp.bool), self.shape)

    def _entries(self, coords: Sequence[Array]) -> Array:
        xp = self.backend.xp
        members = (xp.take(f, index, axis=0) for f, index in zip(self.factors, coords, strict=True))
        ones = xp.ones(self.rank, dtype=xp.float32, device=self.device)
        return xp.astype(reduce(and_, members), xp.float32) @ ones > 0  # faster than `any`

    def _inner(self, other: Any) -> Array:
        xp = self.backend.xp
        if isinstance(other, BooleanModel):
            other = other.to_cp()
            pairs = (common_backend(p)[1] for p in zip(self.factors, other.factors, strict=True))
            union = BooleanCP([xp.concat(pair, axis=1) for pair in pairs])
            return self._count() + other._count() - union._count()
        if isinstance(other, CPTensor) and self.ndim > 1 and not other.batch_dims:
            first, *others = other.factors
            return xp.sum(other.weights * first * self._mttkrp([None, *others], 0))
        if find_backend(other) and other.dtype == xp.bool:
            cuts = blocks(self.shape, 8 * block_entries(self.backend, self._first_array))
            pairs = (common_backend([self[cut], other[cut]])[1] for cut in cuts)
            shared = xp.stack([xp.count_nonzero(a & b) for a, b in pairs])
            return xp.sum(xp.astype(shared, self.backend.widest_float(self.device)))
        return super()._inner(other)

    def _mttkrp(self, factors: Sequence[Array | None], mode: int) -> Array:
        weights = [factor for factor in factors if factor is not None]
        backend, _ = common_backend([self._first_array, *weights])
        others = regions(backend, [*self.factors[:mode], *self.factors[mode + 1 :]], weights)
        return covered_weights(backend, self.factors[mode], others)


class BooleanClustering(BooleanCP):
    """A `BooleanCP` in which each slice along `mode` belongs to exactly one component.

    Column c of the other factors is the centroid of cluster c: a rank-one block that stands for
    all of the cluster's slices.

    Example:
        >>> import nmode
        >>> model = nmode.BooleanClustering([[[1, 0], [1, 1]], [[0, 1], [1, 0], [0, 1]]], mode=1)
        >>> model.labels
        array([1, 0, 1])
        >>> model.predict([[True], [True]])
        array([0])
    """

    mode: int

    _settings = ("mode",)

    def __init__(
        self,
        factors: Sequence[Array],
        mode: int | str = -1,
        *,
        info: BooleanInfo | None = None,
        mode_names: Sequence[str] | None = None,
        mode_labels: Sequence[Any] | None = None,
    ) -> None:
        super().__init__(factors, info=info, mode_names=mode_names, mode_labels=mode_labels)
        vars(self)["mode"] = mode = checks.mode(mode, self.ndim, names=self.mode_names)
        xp = self.backend.xp
        if not bool(xp.all(xp.count_nonzero(self.factors[mode], axis=1) == 1)):
            raise ValueError(
                f"factors[{mode}] must have exactly one True in each row, as mode={mode} is the "
                "clustered mode; for overlapping components use BooleanCP"
            )

    def _mttkrp(self, factors: Sequence[Array | None], mode: int) -> Array:
        # No two components overlap, so their OR is their sum.
        dtype = next(factor.dtype for factor in factors if factor is not None)
        return self._as_sum(dtype)._mttkrp(factors, mode)

    @property
    def labels(self) -> Array:
        """The cluster of each slice."""
        xp = self.backend.xp
        return xp.argmax(xp.astype(self.factors[self.mode], xp.int8), axis=1)

    def predict(self, x_new: Any, *, mask: Any = None) -> Array:
        """Return the nearest cluster, the first among equals, of each slice of `x_new`.

        `x_new` is dense or sparse, and has the model's shape in all modes but the clustered one.
        It may have holes, as in a fit. On the training data the result is `labels`.
        The label of one of the model's own slices, or a list of them, gives their clusters.
        """
        if holds_labels(x_new) and np.ndim(x_new) < 2:
            places = axis_positions(self, self.mode, x_new)
            found = self.backend.xp.take(
                self.labels, self.backend.from_numpy(places.ravel(), self.device)
            )
            return self.backend.xp.reshape(found, places.shape)
        return nearest_clusters(self, x_new, mask)


@singledispatch
def nearest_clusters(model: Model, x_new: Any, mask: Any) -> Array:
    """The work of `predict`. It is a step of the fit, so the algorithm registers it."""
    raise TypeError(f"a {type(model).__name__} has no clusters")


def as_boolean(backend: Backend, x: Array, name: str) -> Array:
    """Return an array of zeros and ones as Booleans. Any other value is an error."""
    xp = backend.xp
    if x.dtype == xp.bool:
        return x
    if not xp.isdtype(x.dtype, "numeric"):
        raise TypeError(f"{name} must hold Booleans or numbers, got an array of type {x.dtype}")
    ones = x == 1
    valid = ones | (x == 0)
    if not bool(xp.all(valid)):
        value = backend.to_numpy(x[~valid][:1])[0]
        raise ValueError(
            f"{name} must hold only 0 and 1, got {value}; threshold it first, as in {name} > 0"
        )
    return ones
