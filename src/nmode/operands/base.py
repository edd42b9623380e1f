"""What an algorithm may ask of its data."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, reduce
from operator import mul
from typing import Any, Protocol, TypeVar

import numpy as np

from nmode.algebra.arrays import conj, is_complex, is_double, moved_to, real_dot
from nmode.algebra.products import Unfolding
from nmode.models.base import Model
from nmode.models.tucker import TuckerTensor
from nmode_backends import Array, Backend, Device, DType

ModelT = TypeVar("ModelT", bound=Model)


class Residual(Protocol):
    """What a Tucker fit needs of its residual, which need not be built for that."""

    @property
    def energy(self) -> Array:
        """The squared norm of each item."""

    def project(self, bases: Sequence[Array | None]) -> Array:
        """As `Operand.project`."""

    def energy_along(self, mode: int, vector: Array) -> Array:
        """As `Operand.energy_along`."""

    def take(self, items: Array) -> "Residual":
        """As `Operand.take`."""


class Operand(ABC):
    """A tensor, or a batch of them along one axis, divided by its norm.

    All methods answer for `x / scale`, so that no algorithm meets a huge or a tiny number.
    Missing entries count as zeros in contractions.

    Attributes:
        shape: The sizes of the modes.
        batch: () for one tensor, else (the number of tensors,).
        scale: For each tensor its norm, or 1 if that is 0, in the widest float.
        energy: For each tensor the squared norm of `x / scale`, 1 or 0, in the widest float.
        missing: The number of entries that were not observed.
        streamed: Whether each pass reads storage, so that passes cost more than arithmetic.
    """

    backend: Backend
    shape: tuple[int, ...]
    batch: tuple[int, ...] = ()
    dtype: DType
    device: Device
    scale: Array
    energy: Array
    missing: int = 0
    streamed: bool = False

    @cached_property
    def xp(self) -> Any:
        """The namespace of the results."""
        return self.backend.xp

    @cached_property
    def eps(self) -> float:
        """The machine epsilon of the working type."""
        return float(self.xp.finfo(self.dtype).eps)

    @property
    def is_double(self) -> bool:
        """Whether the working type has double precision."""
        return is_double(self.xp, self.dtype)

    @property
    def count(self) -> int:
        """The number of observed entries."""
        return math.prod(self.batch + self.shape) - self.missing

    @property
    def unweighted(self) -> "Operand":
        """The same data, with every observed entry counted once."""
        return self

    @property
    def is_uneven(self) -> bool:
        """Whether holes or weights give each row of a mode its own normal equations."""
        return bool(self.missing) or self is not self.unweighted

    def scaled(self, model: ModelT) -> ModelT:
        """A user's model of one tensor as that of `x / scale`, beside the data and in its type."""
        if model.shape != self.shape:
            raise ValueError(f"model must have the shape of x, {self.shape}, got {model.shape}")
        return self.adopted(model)._divided(self.xp.astype(self.scale, self.dtype))

    def as_start(self, model: ModelT, size: float | None = None) -> ModelT:
        """An adopted start in the operand's units. One far from the data's size is brought to it.

        Args:
            size: Its norm on the observed entries, if that is better known than from their share.
        """
        if size is None:
            size = float(model._norm()) * math.sqrt(self.count / math.prod(self.shape))
        scale = float(self.scale)
        return model._divided(scale if not size or scale / 4 < size < 4 * scale else size)

    def adopted(self, model: ModelT, name: str = "model") -> ModelT:
        """A user's model outside any graph, on the data's device and in its type."""
        backend, xp = self.backend, self.xp
        if is_complex(model.backend.xp, model.dtype) and not is_complex(xp, self.dtype):
            raise TypeError(f"{name} is complex and x is real; pass x as a complex array")
        model = model._map(lambda a: backend.detach(moved_to(a, backend, self.device)))
        model = model._cast(self.dtype)
        if not bool(xp.all(xp.isfinite(xp.concat(list(model._each_array()), axis=None)))):
            raise ValueError(f"{name} must hold finite numbers, got NaN or inf")
        return model

    def stacked(self, array: Array, batch_dims: int) -> Array:
        """A user's array in the working type, with its batch axes as one."""
        array = self.xp.astype(array, self.dtype, copy=False)
        if not self.batch:
            return array
        return self.xp.reshape(array, (*self.batch, *array.shape[batch_dims:]))

    @property
    @abstractmethod
    def pass_cost(self) -> int:
        """About the multiplications that one pass over one tensor needs for each component."""

    @property
    def memory_budget(self) -> int:
        """The most entries, for each tensor, of a dense array that is only an intermediate."""
        return 2**24

    @abstractmethod
    def mttkrps(self, factors: Sequence[Array], modes: Sequence[int]) -> Iterator[Array]:
        """Yield for each of `modes` the tensor contracted with the other factors' conjugates.

        Factors and results are rank-first, (..., R, I_n). The leading axis, if any, is the batch
        or, for one tensor, several starts. The caller may replace the factor of the mode just
        yielded, and the next result then uses it.
        """

    def _conjugated(
        self,
        mttkrp: Callable[[list[Array], int], Array],
        factors: Sequence[Array],
        modes: Sequence[int],
    ) -> Iterator[Array]:
        """`mttkrps` from a kernel that conjugates nothing. Each factor is conjugated once."""
        conjugates = [conj(self.xp, factor) for factor in factors]
        for mode in modes:
            yield mttkrp(conjugates, mode)
            conjugates[mode] = conj(self.xp, factors[mode])

    def normal_matrices(self, factors: Sequence[Array], modes: Sequence[int]) -> Iterator[Array]:
        """Yield, as `mttkrps` does, the matrices V of the normal equations V @ factor = mttkrp.

        They are (..., R, R), or (..., I_n, R, R) if each row has its own.
        """
        for mode in modes:
            yield reduce(mul, self.factor_grams(factors, but=mode))

    def factor_grams(self, factors: Sequence[Array], but: int | None = None) -> list[Array]:
        """conj(F) @ F^T for all factors but one. Each is kept until its factor is replaced."""
        xp, known, grams = self.xp, self._factor_grams, []
        for n, factor in enumerate(factors):
            if n != but:
                if n not in known or known[n][0] is not factor:
                    known[n] = factor, xp.matmul(conj(xp, factor), factor.mT)
                grams.append(known[n][1])
        return grams

    @cached_property
    def _factor_grams(self) -> dict[int, tuple[Array, Array]]:
        return {}

    @abstractmethod
    def project(self, bases: Sequence[Array | None]) -> Array:
        """The dense tensor x ×_n bases[n]^H, for bases (..., I_n, R_n); None skips a mode.

        A sweep skips modes 0, 1, ... in turn and replaces that basis after each call, so a partial
        product may be kept for as long as its bases are the same objects.
        """

    def implicit_projection(self, bases: Sequence[Array | None]) -> "Operand | None":
        """An operand for `project(bases)` that is never built, where that would be too large."""
        return None

    def forget(self) -> None:  # noqa: B027
        """Free any partial product that `project` has kept."""

    @abstractmethod
    def gram(self, mode: int, basis: Array | None = None) -> Array:
        """Z @ Z^H, where Z is the unfolding X_(mode), or basis^H @ X_(mode).

        Z is formed first: that keeps the small singular values that X @ X^H rounds away.
        The result may have a wider type than the data.
        """

    @abstractmethod
    def gram_product(self, mode: int, vectors: Array) -> Array:
        """X_(mode) @ (X_(mode)^H @ vectors), for a mode too long for its Gram matrix."""

    def energy_along(self, mode: int, vector: Array) -> Array:
        """The squared norm of the tensor contracted with a vector (*batch, I_mode, 1)."""
        return real_dot(self.xp, vector, self.gram_product(mode, vector), 2)

    def gram_reads(self, mode: int) -> float:
        """How often `gram` reads the data from storage."""
        return 0

    def unfolding(self, mode: int) -> Unfolding | None:
        """X_(mode) itself, if the tensor is in memory."""
        return None

    @abstractmethod
    def residual(self, model: Model) -> "Operand":
        """The tensor minus `model`, with zeros in its holes.

        It is not divided by its own norm: its `energy` is its squared norm.
        """

    def misfit(self, model: TuckerTensor) -> Residual:
        """`residual` for a model with orthonormal factors, or a cheaper stand-in for it."""
        return self.residual(model)

    @abstractmethod
    def squared_residual(self, model: Model) -> Array:
        """The squared distance to `model` on observed entries, right even when it is tiny.

        The model may have a leading axis, as the factors of `mttkrps` may. The result has one
        value for each item, in the widest float.
        """

    def entries(self, numbers: np.ndarray | None = None) -> tuple[Array, Array]:
        """The coordinates (ndim, n) and the values of one tensor's observed entries, in C order.

        Of a sparse tensor, those are the stored ones. `numbers` picks some, by their place.
        """
        raise NotImplementedError("only data in memory lists its entries")

    def slice_squares(self, model: Model, mode: int) -> tuple[Array, Array]:
        """For each slice of a mode, its squared residual and its number of observed entries."""
        raise NotImplementedError("only data in memory lists its entries")

    def unobserved_slices(self) -> Sequence[np.ndarray]:
        """For each mode, where a slice has no observed entry, as host arrays (*batch, I_n).

        The list is empty if nothing is missing.
        """
        return []

    @cached_property
    def hole_correlations(self) -> np.ndarray:
        """For each mode, how two entries of a fiber correlate in being missing, as (*batch, N).

        It is 1 if fibers are missing as wholes, and 0 if the others of a fiber say less than one
        entry would, as for holes at random.
        """
        entries, correlations = math.prod(self.shape), []
        for mode, size in enumerate(self.shape):
            count, squares = self._fiber_counts(mode)
            share, both = count / entries, (squares - count) / (entries * max(size - 1.0, 1))
            variance = share * (1 - share)
            correlation = (both - share**2) / np.where(variance > 0, variance, np.inf)
            correlations.append(np.where(correlation * size > 1, correlation, 0))
        return np.stack(correlations, axis=-1)

    def _fiber_counts(self, mode: int) -> tuple[Any, Any]:
        """The sum, and the sum of squares, of the fibers' numbers of holes or else of entries."""
        raise NotImplementedError("only data with holes counts them")

    def take(self, items: Array) -> "Operand":
        """The operand for some items of a fit. Several starts share their one tensor."""
        return self


def slice_shares(operand: Operand, modes: Sequence[int]) -> np.ndarray:
    """The observed share of the slices of these modes, one after another, on the host.

    With factors of ones, normal matrices count entries.
    """
    operand, xp, shape = operand.unweighted, operand.xp, operand.shape
    like = {"dtype": operand.dtype, "device": operand.device}
    ones = [xp.ones((*operand.batch, 1, size), **like) for size in shape]
    counts = xp.concat([v[..., 0, 0] for v in operand.normal_matrices(ones, modes)], axis=-1)
    cells = [np.full(shape[n], float(math.prod(shape) // shape[n])) for n in modes]
    shares = np.abs(operand.backend.to_numpy(counts)) / np.concatenate(cells)
    return np.asarray(np.minimum(shares, 1))
