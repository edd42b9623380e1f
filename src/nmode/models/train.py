"""The tensor train, and the ring: each entry is a product of one matrix for each mode."""

import math
import numbers
from collections.abc import Sequence
from functools import reduce
from typing import Any, Self

import numpy as np

from nmode import checks
from nmode.algebra import gram_rounding, rounding, trains
from nmode.algebra.arguments import as_floats
from nmode.algebra.norms import widened
from nmode.models.base import Model
from nmode.models.indexing import Pick, Selection, take_ranges
from nmode.models.info import FitInfo
from nmode.models.labels import same_labels
from nmode.models.multilinear import model_arrays
from nmode.notices import warn
from nmode_backends import Array


class TTTensor(Model):
    """The tensor whose entry (i, j, ...) is the trace of cores[0][:, i, :] @ cores[1][:, j, :] ....

    It is a train (Oseledets, 2011) if the outer ranks are 1, and otherwise a ring (Zhao et al.,
    2016). `+`, `-` and `*` work on the entries, with another train or a number. A sum adds the
    ranks and a product multiplies them; `round` lowers them again.

    Args:
        cores: An (r, I_n, r') array for each mode. The r' of each is the r of the next, and that
            of the last is the r of the first.
        info: What a fit reports.
        mode_names: A name for each axis.
        mode_labels: For each axis, the labels of its indices or None.

    Example:
        >>> import numpy as np, nmode
        >>> ones = nmode.TTTensor([np.ones((1, 10, 1))] * 100)
        >>> print(f"{nmode.norm(2 * ones + ones * ones):.3g}", ones[(7,) * 100])
        3e+50 1.0
    """

    cores: tuple[Array, ...]
    info: FitInfo | None

    _arrays = ("cores",)
    __array_ufunc__ = None  # so that NumPy's numbers leave `number * train` to the train

    def __init__(
        self,
        cores: Sequence[Array],
        *,
        info: FitInfo | None = None,
        mode_names: Sequence[str] | None = None,
        mode_labels: Sequence[Any] | None = None,
    ) -> None:
        cores = tuple(model_arrays(checks.sequence(cores, "cores"), "cores"))
        shapes = [tuple(core.shape) for core in cores]
        for n, shape in enumerate(shapes):
            if len(shape) != 3 or 0 in shape:
                raise ValueError(f"cores[{n}] must have a shape (r, I, r'), no 0s, got {shape}")
        for n, shape in enumerate(shapes):
            if shape[0] != shapes[n - 1][2]:
                raise ValueError(
                    f"cores[{n}] must begin with the rank that cores[{(n - 1) % len(shapes)}] "
                    f"ends with, got shapes {shape} and {shapes[n - 1]}"
                )
        self._freeze([shape[1] for shape in shapes], (info, mode_names, mode_labels), cores=cores)

    @classmethod
    def random(
        cls,
        shape: Sequence[int],
        ranks: int | Sequence[int],
        *,
        ring: bool = False,
        std: float = 1.0,
        seed: checks.Seed = 0,
    ) -> Self:
        """Draw a NumPy model whose entries have the mean 0 and the standard deviation `std`.

        Args:
            ranks: One rank for all bonds, or one for each. A ring has a bond after its last mode.

        Example:
            >>> import nmode
            >>> nmode.TTTensor.random((9, 8, 7), (3, 2))
            TTTensor(shape=(9, 8, 7), ranks=(3, 2), dtype=float64, backend=numpy)
        """
        shape, rng = checks.sizes(shape), checks.generator(seed)
        bonds = checked_ranks(ranks, len(shape), ring) + [1] * (not ring)
        gain = checks.non_negative(std, "std") ** (1 / len(shape))
        sizes = [(bonds[n - 1], size, bonds[n]) for n, size in enumerate(shape)]
        return cls([rng.normal(0, gain / math.sqrt(size[0]), size) for size in sizes])

    @classmethod
    def _converted(cls, model: Model, convert: Any, *arrays: Any) -> Self:
        if model.batch_dims:
            raise ValueError(f"a TTTensor holds one tensor, got batch_dims={model.batch_dims}")
        labels: Any = {"mode_names": model.mode_names, "mode_labels": model.mode_labels}
        return cls(convert(model.backend.xp, *arrays), **labels)

    @property
    def ranks(self) -> tuple[int, ...]:
        """The ranks between one mode and the next."""
        return tuple(int(core.shape[0]) for core in self.cores[1:])

    @property
    def outer_rank(self) -> int:
        """The rank between the last mode and the first: 1 for a train, more for a ring."""
        return int(self.cores[0].shape[0])

    @property
    def compression_ratio(self) -> float:
        """The number of entries of the tensor over the number that the model stores."""
        cells, stored = math.prod(self.shape), sum(math.prod(core.shape) for core in self.cores)
        return float(cells / stored) if cells < stored * 10**308 else math.inf

    def round(
        self, ranks: int | Sequence[int] | None = None, *, max_error: float | None = None
    ) -> Self:
        """Return the train at lower ranks, as `tt_svd` would, but from the cores alone.

        Without arguments it drops only what rounding errors hide. A ring keeps its outer rank.

        Args:
            ranks: One rank for all bonds, or one for each. With `max_error` they are upper bounds.
            max_error: The largest distance from this train, as a share of its norm.

        Example:
            >>> import nmode
            >>> a = nmode.TTTensor.random((9, 8, 7), (3, 2))
            >>> (a + a).ranks, (a + a).round(max_error=1e-12).ranks
            ((6, 4), (3, 2))
        """
        backend, xp, outer = self.backend, self.backend.xp, self.outer_rank
        if any(map(backend.tracks_gradient, self.cores)):
            raise TypeError("round has no gradient, and the cores require one; call detach() first")
        bounds = self.ranks if ranks is None else checked_ranks(ranks, self.ndim)
        dtype = as_floats(self.cores[:1], "cores")[1][0].dtype
        eps = float(xp.finfo(dtype).eps)
        target = checks.max_error(max_error, eps)
        if self.ndim == 1:
            return self
        allowed = 32 * eps * self.ndim if target is None else target - 2 * eps
        with backend.fitting(self.device):
            first, *middle, last = cores = self._widened()
            # A ring is rounded as the train whose end modes also hold the outer bond.
            ends = (
                xp.reshape(first, (1, -1, first.shape[2])),
                xp.reshape(last, (last.shape[0], -1, 1)),
            )
            opened, gain = [ends[0], *middle, ends[1]], 1.0
            if outer > 1:  # the trace over that bond can magnify an error by its root
                (a, p), (b, q) = (trains.scaled_norm(backend, each) for each in (cores, opened))
                gain = float(a / b * 2 ** (p - q)) / math.sqrt(outer) if float(b) else 1.0
            by_ranks = target is None and ranks is not None
            goal = backend, opened, bounds, allowed * gain, by_ranks
            cores, log_norm, lost = gram_rounding.rounded(*goal) or rounding.rounded(*goal)
            cores = rounding.rescaled(xp, cores, log_norm, dtype)
        cores[0] = xp.reshape(cores[0], (outer, self.shape[0], -1))
        cores[-1] = xp.reshape(cores[-1], (-1, self.shape[-1], outer))
        if target is not None and math.sqrt(lost) > target * gain:
            warn(f"max_error={target:g} cannot be met within these ranks; raise or omit them")
        return self._like([xp.astype(core, self.dtype, copy=False) for core in cores])

    def __add__(self, other: Any) -> Self:
        if isinstance(other, int) and other == 0:  # with which `sum` starts
            return self
        if _is_number(other):
            xp = self.backend.xp
            other = self._like([xp.ones_like(core[:1, :, :1]) for core in self.cores]) * other
        return self._combined(trains.added, other)

    def __mul__(self, other: Any) -> Self:
        if not _is_number(other):
            return self._combined(trains.multiplied, other)
        number = other.item() if isinstance(other, np.generic | np.ndarray) else other
        return self._like([*self.cores[:-1], self.cores[-1] * number])

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Self:
        return self * -1

    def __sub__(self, other: Any) -> Self:
        return self.__add__(-other if isinstance(other, TTTensor) or _is_number(other) else other)

    def __rsub__(self, other: Any) -> Self:
        return (-self).__add__(other)

    def __truediv__(self, other: Any) -> Self:
        if not _is_number(other):
            raise TypeError(
                f"a TTTensor can be divided only by a number, got {type(other).__name__}"
            )
        return self.__mul__(1 / other)

    def _like(self, cores: Sequence[Array]) -> Self:
        return type(self)(cores, mode_names=self.mode_names, mode_labels=self.mode_labels)

    def _combined(self, operation: Any, other: Any) -> Self:
        if not isinstance(other, TTTensor):
            raise TypeError(
                f"a TTTensor combines with a number or another TTTensor, got "
                f"{type(other).__name__}; convert a model with to_tt(), and an array with tt_svd"
            )
        if other.shape != self.shape:
            raise ValueError(f"trains must have the same shape, got {self.shape} and {other.shape}")
        names, labels = self.mode_names or other.mode_names, self.mode_labels or other.mode_labels
        pairs = list(zip(labels or (), other.mode_labels or labels or (), strict=True))
        if names != (other.mode_names or names) or not all(
            a is None or b is None or same_labels(a, b) for a, b in pairs
        ):
            raise ValueError("trains must have the same mode names and labels, in the same order")
        labels = labels and tuple(b if a is None else a for a, b in pairs)
        both = model_arrays([*self.cores, *other.cores], "the two trains")
        cores = operation(self.backend.xp, both[: self.ndim], both[self.ndim :])
        return type(self)(cores, mode_names=names, mode_labels=labels)

    def section(self, ranges: Sequence[Pick]) -> Self:
        xp, part = self.backend.xp, object.__new__(type(self))  # which may be empty
        cores = tuple(
            take_ranges(xp, core, [range(core.shape[0]), span])
            for core, span in zip(self.cores, ranges, strict=True)
        )
        part._freeze(list(map(len, ranges)), (None, None, None), cores=cores)
        return part

    def _summary(self) -> str:
        return f"ranks={self.ranks}" + f", outer_rank={self.outer_rank}" * (self.outer_rank > 1)

    def __repr__(self) -> str:
        if self.ndim <= 10:
            return super().__repr__()
        text = super().__repr__().replace(f"shape={self.shape}", f"ndim={self.ndim}")
        return text.replace(f"ranks={self.ranks}", f"ranks<={max(self.ranks)}")

    def _dense(self, shape: tuple[int, ...] | None = None) -> Array:
        xp, shape = self.backend.xp, self.shape if shape is None else shape
        checks.order(len(shape), "the dense tensor")
        return xp.reshape(xp.matmul(*trains.halves(xp, self.cores)), shape)

    # An array has at most 64 axes, so the modes that an index drops are never made axes.

    def _sliced(self, ranges: Sequence[Any], shape: tuple[int, ...]) -> Array:
        checks.dense_size(shape, "the dense tensor")
        return self.section(ranges)._dense(shape)

    def _gathered(self, selection: Selection) -> Array:
        if self.ndim > checks.MAX_ORDER:
            return self.entries(selection.coords())
        return super()._gathered(selection)

    @property
    def _entry_cost(self) -> int:
        return int(max(core.shape[0] * core.shape[2] for core in self.cores))

    def _entries(self, coords: Sequence[Array]) -> Array:
        xp = self.backend.xp
        matrices = (trains.slices_at(xp, *pair) for pair in zip(self.cores, coords, strict=True))
        return xp.sum(xp.linalg.diagonal(reduce(xp.matmul, matrices)), axis=-1)

    def _widened(self) -> list[Array]:
        return [widened(self.backend, core) for core in self.cores]

    def _norm(self) -> Array:
        xp, (first,) = self.backend.xp, as_floats(self.cores[:1], "x")[1]
        return xp.astype(trains.norm(self.backend, self._widened()), xp.abs(first).dtype)

    def _inner(self, other: Any) -> Array:
        if hasattr(other, "to_tt") and not other.batch_dims:
            other = other.to_tt()
        if not isinstance(other, Model):
            backend, (other, *cores) = as_floats([other, *self.cores], "x and y")
            return trains.inner_with_array(backend.xp, cores, other)
        if not isinstance(other, TTTensor):
            return super()._inner(other)
        backend, (first, _) = as_floats([self.cores[0], other.cores[0]], "x and y")
        pair = (train._cast(first.dtype)._widened() for train in (self, other))
        return backend.xp.astype(trains.inner(backend, *pair), first.dtype)

    def _mttkrp(self, factors: Sequence[Array | None], mode: int) -> Array:
        around = [*range(mode + 1, self.ndim), *range(mode)]
        backend, arrays = as_floats([*self.cores, *[factors[n] for n in around]], "x and factors")
        xp, pairs = backend.xp, zip(around, arrays[self.ndim :], strict=True)
        matrices = (xp.tensordot(factor, arrays[n], axes=((0,), (1,))) for n, factor in pairs)
        return xp.tensordot(arrays[mode], reduce(xp.matmul, matrices), axes=((0, 2), (2, 1)))


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Number) or getattr(value, "ndim", None) == 0


def checked_ranks(ranks: Any, order: int, ring: bool = False) -> list[int]:
    """A user's `ranks`, with one for each bond."""
    which = "ranks after each mode" if ring else "ranks between the modes, without the outer 1s"
    return checks.ranks(ranks, order - (not ring), which)


def attainable(ranks: Sequence[int], shape: Sequence[int]) -> list[int]:
    """A train's ranks, lowered to what the rank before each and the modes after it allow."""
    bonds = [1]
    for n, rank in enumerate(ranks):
        bonds.append(min(rank, bonds[-1] * shape[n], math.prod(shape[n + 1 :])))
    return bonds[1:]
