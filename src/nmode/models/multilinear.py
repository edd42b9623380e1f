"""What CP and Tucker models share: both are a small array with a factor matrix for each mode."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from nmode import checks
from nmode.algebra.arguments import as_floats
from nmode.algebra.arrays import adjoint, is_double, real
from nmode.algebra.norms import in_range, safe_root, wide_dtype
from nmode.models.base import Model, fit_rows
from nmode.models.info import FitInfo
from nmode.models.labels import mode_index
from nmode_backends import (
    Array,
    backend_of,
    common_backend,
    ready_backend,
)

# In double precision, arrays whose norms multiply to less cannot magnify an underflow into view.
_MODERATE = 1e20


class MultilinearModel(Model):
    """A tensor that is linear in its coefficients, the weights or the core, and in each factor."""

    factors: tuple[Any, ...]
    info: FitInfo | None

    @abstractmethod
    def _balanced(self) -> tuple[Array, Self]:
        """A number, and the model divided by it, whose arrays have no huge or tiny scale."""

    @abstractmethod
    def _inner_with(self, other: Any) -> Array:
        """`_inner`, given the same working type and, for a model, the same batch axes."""

    @abstractmethod
    def _mttkrp_with(self, factors: Sequence[Array | None], mode: int) -> Array:
        """`_mttkrp` of one tensor, given the same working type."""

    @abstractmethod
    def _contracted(self, grams: Sequence[Array | None], mode: int) -> Array:
        """The inner products of what multiplies each column of one factor, from the others'."""

    def _hold(self, shape: list[int], array: Array, factors: Sequence[Any], notes: Any) -> None:
        """Set the fields from coefficients and factors that fit together, and `_notes`."""
        self._freeze(shape, notes, factors=tuple(factors), batch_dims=len(shape) - len(factors))
        self.__dict__[self._arrays[0]] = array

    def _permuted(self, order: Sequence[int]) -> Array:
        """The coefficients that go with the factors in this order."""
        return self._first_array

    @property
    def _notes(self) -> tuple[Any, ...]:
        return self.info, self.mode_names, self.mode_labels

    @classmethod
    def _of(cls, coefficients: Array, factors: Sequence[Any], *notes: Any) -> Self:
        """A model of arrays that need no check."""
        model, sizes, batch = object.__new__(cls), [], coefficients.shape[: -len(factors)]
        for axis, factor in enumerate(factors, -len(factors)):
            if factor is None:
                sizes.append(coefficients.shape[axis])
            else:
                *batch, size, _ = factor.shape
                sizes.append(size)
        model._hold([*batch, *sizes], coefficients, factors, notes or (None,) * 3)
        return model

    @classmethod
    def _deferred(cls, info: FitInfo, build: Callable[[], Self]) -> Self:
        """A model that is built only if more than its `info` is read, as few callbacks do."""
        model = object.__new__(cls)
        vars(model).update(info=info, _build=build)
        return model

    def __getstate__(self) -> dict[str, Any]:
        fields = vars(self)
        if (build := fields.get("_build")) is not None:
            fields.update(vars(build()), info=fields["info"])
            fields.pop("_build", None)
        return fields

    if not TYPE_CHECKING:  # which would then accept any attribute

        def __getattr__(self, name: str) -> Any:
            fields = self.__getstate__()
            if name not in fields:
                raise AttributeError(f"a {type(self).__name__} has no attribute {name!r}")
            return fields[name]

    def _map(self, function: Callable[[Array], Array]) -> Self:
        first = function(self._first_array)
        factors = [None if factor is None else function(factor) for factor in self.factors]
        return self._of(first, factors, *self._notes)

    def transpose(self, order: Sequence[int | str]) -> Self:
        """Return the model with its modes, given by number or by name, in another order.

        Labels and the constraints in `info` follow their modes.

        Example:
            >>> import nmode
            >>> model = nmode.CPTensor(None, [[1, 2], [3, 4, 5]], mode_names=["site", "day"])
            >>> model.transpose(["day", "site"]).shape
            (3, 2)
        """
        modes = checks.modes(order, len(self.factors), "order", self.mode_names)
        if len(modes) != len(self.factors):
            raise ValueError(f"order must list all {len(self.factors)} modes, got {order}")
        axes = [*range(self.batch_dims), *[self.batch_dims + mode for mode in modes]]
        labels = [part and [part[axis] for axis in axes] for part in self._notes[1:]]
        info = self.info and replace(
            self.info,
            nonnegative=tuple(n for n, old in enumerate(modes) if old in self.info.nonnegative),
            fixed_modes=tuple(n for n, old in enumerate(modes) if old in self.info.fixed_modes),
            constraints=self.info.constraints and tuple(self.info.constraints[n] for n in modes),
            centering=self.info.centering and tuple(self.info.centering[n] for n in modes),
        )
        return self._of(self._permuted(modes), [self.factors[n] for n in modes], info, *labels)

    def transform(self, x_new: Any, mode: int | str = 0, *, mask: Any = None) -> Array:
        """Return the rows that new slices along `mode` get in that mode's factor.

        They are fitted by least squares with the rest of the model fixed, so the training data
        of a converged `cp_als` or `hooi` gives back `factors[mode]`.

        Args:
            x_new: A tensor of the model's shape, but for any size in `mode`.
            mode: The mode along which the slices are new, by number or name.
            mask: True where `x_new` is observed. It broadcasts against `x_new`.
        """
        return fit_rows(self, x_new, mode_index(self, mode), mask)

    def _builder(self, order: Sequence[int]) -> Callable[..., Array]:
        model = self._of(self._permuted(order), [self.factors[n] for n in order])
        return lambda block: model._part(block)._dense()

    def _slice_energies(self, mode: int) -> Array:
        """The squared norm of each slice along a mode, from the Gram matrices of the factors."""
        xp, rows = self.backend.xp, self.factors[mode]
        grams = [u if u is None else adjoint(xp, u) @ u for u in self.factors]
        middle = self._contracted([*grams[:mode], None, *grams[mode + 1 :]], mode)
        squares = xp.linalg.diagonal(middle) if rows is None else xp.vecdot(rows, rows @ middle.mT)
        return real(xp, squares)

    @cached_property
    def _is_moderate(self) -> bool:
        """Whether no column is so long that a Gram matrix may have lost a short one."""
        backend = self.backend
        with np.errstate(all="ignore"):
            norms = [backend.to_float(backend.norm(array)) for array in self._each_array()]
        return math.prod(1 + norm for norm in norms) < _MODERATE

    def _norm(self, widened: bool = False) -> Array:
        # Gram matrices lose half the digits where components cancel, so they get the widest type.
        first = self._first_array
        backend = backend_of(first)
        xp = backend.xp
        if not is_double(xp, first.dtype) and (wide := wide_dtype(backend, first)) != first.dtype:
            return xp.astype(self._cast(wide)._norm(widened=True), xp.float32)
        if backend.on_host(first) and (widened or self._is_moderate):
            with np.errstate(all="ignore"):
                squares = real(xp, self._inner_with(self))
            if in_range(backend, squares, is_double(xp, first.dtype)):
                return xp.sqrt(squares)
        scale, model = self._balanced()
        return scale * safe_root(xp, real(xp, model._inner_with(model)))

    def _inner(self, other: Any) -> Array:
        if not isinstance(other, MultilinearModel):
            _, (_, other) = as_floats((self._first_array, other), "x and y")
            return self._cast(other.dtype)._inner_with(other)
        if other.batch_dims != self.batch_dims:
            return super()._inner(other)
        backend, (first, _) = as_floats((self._first_array, other._first_array), "x and y")
        wide = wide_dtype(backend, first)  # as for the norm
        x, y = self._cast(wide), other._cast(wide)
        if wide != first.dtype or (backend.on_host(first) and x._is_moderate and y._is_moderate):
            product = x._inner_with(y)  # double precision has room for all that single can hold
        else:
            (x_scale, x), (y_scale, y) = x._balanced(), y._balanced()
            product = x._inner_with(y) * x_scale * y_scale
        return product if wide == first.dtype else backend.xp.astype(product, first.dtype)

    def _mttkrp(self, factors: Sequence[Array | None], mode: int) -> Array:
        if self.batch_dims:
            return super()._mttkrp(factors, mode)
        arrays = [self._first_array, *factors[:mode], *factors[mode + 1 :]]
        first, *others = as_floats(arrays, "x and factors")[1]
        return self._cast(first.dtype)._mttkrp_with([*others[:mode], None, *others[mode:]], mode)


def model_arrays(values: Sequence[Any], name: str) -> Sequence[Array]:
    """The arrays of a model in one floating type. Half precision is kept if all have it."""
    if ready_backend(values):
        return values
    backend, arrays = common_backend(values)
    xp, dtype = backend.xp, arrays[0].dtype
    half = xp.isdtype(dtype, "real floating") and xp.finfo(dtype).bits < 32
    return arrays if half and all(x.dtype == dtype for x in arrays) else as_floats(values, name)[1]
