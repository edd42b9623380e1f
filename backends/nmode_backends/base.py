"""The generic backend: what nmode needs beyond the Array API standard, in portable form."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any, TypeAlias

import array_api_compat
import numpy as np

from nmode_backends.kernels.sparse import SparseKernels

Array: TypeAlias = Any
DType: TypeAlias = Any
Device: TypeAlias = Any
Pullback: TypeAlias = Callable[[Sequence[Array]], Array]


def with_functions(xp: ModuleType, **functions: Any) -> ModuleType:
    """A copy of `xp`, with an adapter's own forms of functions that are slow or lose precision."""
    copy = ModuleType(xp.__name__)
    vars(copy).update(vars(xp), **functions)
    return copy


def written_row(maximum: Any, x: Array, index: int, row: Array, least: Array) -> Array:
    """`Backend.with_row` in place, for a library whose `maximum` takes `out`."""
    if least is None:
        x[..., index : index + 1, :] = row
    else:
        maximum(row, least, out=x[..., index : index + 1, :])
    return x


class Backend:
    """An array library. Subclass it to replace a portable method with a native one.

    Args:
        name: What `asarray` and error messages call the library.
        xp: Its Array API namespace.
        array_type: The class of its arrays.

    Example:
        >>> import numpy as np, nmode
        >>> nmode.Backend("plain", np, np.ndarray).on_host(np.ones(2))
        False
    """

    def __init__(self, name: str, xp: Any, array_type: type) -> None:
        self.name = name
        self.xp = xp
        self.array_type = array_type
        # Scalar classes, which some namespaces give as their types, do not hash as the types do.
        types = [xp.float32, xp.float64, xp.complex64, xp.complex128]
        self.working_types = frozenset(np.dtype(t) if isinstance(t, type) else t for t in types)
        self.sparse = SparseKernels(self)

    def __repr__(self) -> str:
        return f"<nmode backend {self.name!r}>"

    # Transfers

    def adopt(self, x: Array) -> Array:
        """Return one of this library's arrays as a plain dense array, or raise if it is none."""
        return x

    def to_numpy(self, x: Array) -> np.ndarray:
        """Return the values of `x` on the host."""
        return np.from_dlpack(x, device="cpu") if hasattr(x, "__dlpack__") else np.asarray(x)

    def to_float(self, x: Array) -> float:
        """Return the value of a real array without axes."""
        return float(x)

    def from_numpy(self, x: np.ndarray, device: Device = None, dtype: DType = None) -> Array:
        """Return a host array as one of this library's."""
        return self.xp.asarray(x, device=device, dtype=dtype)

    def to_device(self, x: Array, device: Device) -> Array:
        """Return `x` on another of this library's devices."""
        return array_api_compat.to_device(x, device)

    def on_host(self, x: Array) -> bool:
        """Whether reading `x` is free: it is not on an accelerator, lazy or being traced."""
        return False

    def is_traced(self, x: Array) -> bool:
        """Whether `x` stands for values that Python cannot read, as it does under a compiler."""
        return False

    def synchronize(self) -> None:
        """Wait for queued work, so that a clock can be read."""

    # Types and layout

    def are_ready(self, values: Sequence[Any]) -> bool:
        """Whether all are plain arrays of one working type and device. False is always safe."""
        return False

    def default_float(self, device: Device) -> DType:
        """The type that integers and Booleans are computed in."""
        info = self.xp.__array_namespace_info__()
        return info.default_dtypes(device=device)["real floating"]

    def widest_float(self, device: Device) -> DType:
        """The type that long sums are added up in: float64, where the device has it."""
        floats = self.xp.__array_namespace_info__().dtypes(device=device, kind="real floating")
        return floats.get("float64", self.xp.float32)

    def item_size(self, x: Array) -> int:
        """The bytes of one entry."""
        xp, dtype = self.xp, x.dtype
        if dtype == xp.bool:
            return 1
        info = xp.iinfo(dtype) if xp.isdtype(dtype, "integral") else xp.finfo(dtype)
        return int(info.bits) // (4 if xp.isdtype(dtype, "complex floating") else 8)

    def read_only(self, x: Array) -> Array:
        """The values of `x`, in an array through which `x` cannot be changed."""
        return self.xp.astype(x, x.dtype, copy=True)

    def strides(self, x: Array) -> Sequence[int] | None:
        """The steps in memory along each axis, in any unit, if the library tells."""
        return None

    def is_contiguous(self, x: Array) -> bool:
        """Whether `x` is in C order, or its layout is the library's own affair."""
        return bool(x.flags.c_contiguous) if hasattr(x, "flags") else True

    def contiguous(self, x: Array) -> Array:
        """Return `x` in C order, copied only if it is not."""
        return x

    # Sums. Callers keep them short enough for their precision, and see to the range.

    def dot(self, x: Array, y: Array) -> Array:
        """The sum of conj(x) * y over all entries."""
        return self.xp.vecdot(self.xp.reshape(x, (-1,)), self.xp.reshape(y, (-1,)))

    def norm(self, x: Array) -> Array:
        """The root of the sum of squared magnitudes over all entries."""
        return self.xp.linalg.vector_norm(x)

    def sum_of_squares(self, x: Array) -> Array:
        """The sum of squared magnitudes along the last axis, without a temporary if possible."""
        total = self.xp.vecdot(x, x)
        return self.xp.real(total) if self.xp.isdtype(x.dtype, "complex floating") else total

    # Arithmetic that some libraries do in one call. On small arrays, calls are all that costs.

    def plus_product(self, x: Array, a: Array, b: Array) -> Array:
        """`x + a * b`."""
        return x + a * b

    def plus_matmul(self, x: Array, a: Array, b: Array, sign: int = 1, copies: int = 1) -> Array:
        """`copies * x + a @ b`, or minus with a sign of -1. The product has the result's shape."""
        x, product = x if copies == 1 else copies * x, self.xp.matmul(a, b)
        if sign < 0:
            return x - product
        product += x  # in place: on a long mode, fresh memory costs most
        return product

    def between(self, start: Array, end: Array, share: Array) -> Array:
        """`start + share * (end - start)`, in the shape of `start`."""
        result = end - start
        result *= share
        result += start
        return result

    def with_row(self, x: Array, index: int, row: Array, least: Array = None) -> Array:
        """`x` (..., R, I) with a new row (..., 1, I), raised to `least`. It may overwrite `x`."""
        row = row if least is None else self.xp.maximum(row, least)
        after = [x[..., index + 1 :, :]] if index + 1 < x.shape[-2] else []
        return self.xp.concat([x[..., :index, :], row, *after], axis=-2)

    # Linear algebra. A singular item gives useless values, not an error, so there is no sync.

    def inverse(self, matrices: Array) -> Array:
        """Invert a stack of positive definite matrices."""
        return self._nan_if_singular(self.xp.linalg.inv, matrices)

    def solve(self, matrices: Array, right_sides: Array) -> Array:
        """Solve a stack of positive definite systems, whose right sides are matrices."""
        return self._nan_if_singular(self.xp.linalg.solve, matrices, right_sides)

    def _nan_if_singular(
        self, routine: Callable[..., Array], matrices: Array, *rest: Array
    ) -> Array:
        """NumPy, and libraries built on it, would let one singular item spoil the whole stack."""
        try:
            return routine(matrices, *rest)
        except np.linalg.LinAlgError:
            xp = self.xp
            with np.errstate(all="ignore"):
                singular = (xp.linalg.slogdet(matrices).sign == 0)[..., None, None]
            identity = xp.eye(matrices.shape[-1], dtype=matrices.dtype, device=matrices.device)
            return xp.where(
                singular, xp.nan, routine(xp.where(singular, identity, matrices), *rest)
            )

    # Differentiation and mixed precision

    def computing(self, device: Device) -> AbstractContextManager[Any]:
        """A context for work on `device`, in which no product runs in lower precision."""
        return nullcontext()

    def fitting(self, device: Device) -> AbstractContextManager[Any]:
        """A `computing` context in which no graph is recorded."""
        return self.computing(device)

    def eagerly(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, hidden from the library's compiler, which cannot trace a fit."""
        return function

    def tracks_gradient(self, x: Array) -> bool:
        """Whether results computed from `x` are expected to carry a gradient."""
        return False

    def detach(self, x: Array) -> Array:
        """Return the values of `x`, outside any graph."""
        return x

    def with_gradient(self, x: Array, outputs: Sequence[Array], pullback: Pullback) -> list[Array]:
        """Make `outputs` functions of `x`; `pullback` maps their gradients to that of `x`."""
        raise NotImplementedError(f"nmode cannot record gradients on the {self.name} backend")
