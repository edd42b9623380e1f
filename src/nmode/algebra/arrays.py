"""Small operations that the Array API standard leaves to its users."""

import math
from collections.abc import Sequence
from typing import Any

from nmode_backends import Array, Backend, Device, DType, asarray, common_backend, find_backend

# One basis (*batch, I_n, R_n) for each mode, or None for a mode that stays whole.
Bases = list[Array | None]


def is_complex(xp: Any, dtype: DType) -> bool:
    """Whether a working type is complex."""
    return dtype in (xp.complex128, xp.complex64)


def is_double(xp: Any, dtype: DType) -> bool:
    """Whether a working type has double precision."""
    return dtype in (xp.float64, xp.complex128)


def conj(xp: Any, x: Array) -> Array:
    """The complex conjugate, without the copy that `xp.conj` makes of real arrays."""
    return xp.conj(x) if is_complex(xp, x.dtype) else x


def real(xp: Any, x: Array) -> Array:
    """The real part."""
    return xp.real(x) if is_complex(xp, x.dtype) else x


def adjoint(xp: Any, matrices: Array) -> Array:
    """The conjugate transpose of a stack of matrices."""
    return xp.conj(matrices).mT if is_complex(xp, matrices.dtype) else matrices.mT


def real_dot(xp: Any, x: Array, y: Array, axes: int = 1) -> Array:
    """The real part of the inner product over the last `axes` axes."""
    if axes > 1:
        x, y = xp.reshape(x, (*x.shape[:-axes], -1)), xp.reshape(y, (*y.shape[:-axes], -1))
    return real(xp, xp.vecdot(x, y))


def nonzero_or_one(xp: Any, x: Array) -> Array:
    """`x` with ones in place of its zeros: a safe divisor, whose gradient is safe too."""
    return xp.where(x == 0, 1, x)


def working_dtype(backend: Backend, dtype: DType, device: Device, name: str = "x") -> DType:
    """The type that data of `dtype` is decomposed in."""
    xp = backend.xp
    if dtype in (xp.float64, xp.float32, xp.complex128, xp.complex64):
        return dtype
    if xp.isdtype(dtype, ("bool", "integral")):
        return backend.default_float(device)
    if xp.isdtype(dtype, "real floating"):
        return xp.float32 if xp.finfo(dtype).bits < 32 else xp.float64
    if xp.isdtype(dtype, "complex floating"):
        return xp.complex64 if xp.finfo(dtype).bits < 32 else xp.complex128
    raise TypeError(f"{name} must hold numbers, got an array of type {dtype}")


def moved_to(x: Any, backend: Backend, device: Device) -> Array:
    """Return a start, mask or model's array beside the data. Only NumPy's are moved."""
    source = find_backend(x)
    if source is backend and x.device == device:
        return backend.adopt(x)
    if source is None or source.name == "numpy":
        return asarray(x, backend, device=device)
    with backend.computing(device):  # CuPy creates arrays only on the current card
        return common_backend([backend.xp.empty(0, device=device), x])[1][1]


def memory_order(backend: Backend, x: Array, batch_dims: int = 0) -> tuple[int, ...]:
    """The modes of `x` from slowest to fastest in memory.

    Permuted to this order, a Fortran-ordered or transposed array is C-ordered, with no copy.
    """
    modes = range(x.ndim - batch_dims)
    strides = None if backend.is_contiguous(x) else backend.strides(x)
    if strides is None:
        return tuple(modes)
    steps = [-abs(step) for step in strides[batch_dims:]]
    return tuple(sorted(modes, key=steps.__getitem__))


def permute_modes(xp: Any, x: Array, order: Sequence[int]) -> Array:
    """Permute the last `len(order)` axes."""
    if list(order) == sorted(order):
        return x
    batch_dims = x.ndim - len(order)
    return xp.permute_dims(x, (*range(batch_dims), *(batch_dims + mode for mode in order)))


def inverse_order(order: Sequence[int]) -> tuple[int, ...]:
    """The permutation that undoes `order`."""
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def blocks(shape: Sequence[int], entries: int) -> list[tuple[slice, ...]]:
    """Cover a C-ordered array with contiguous blocks of at most `entries` entries."""
    whole = tuple(slice(0, size) for size in shape)
    if math.prod(shape) <= max(entries, 1):
        return [whole]
    step = entries // math.prod(shape[1:])
    inner = [whole[1:]] if step else blocks(shape[1:], entries)
    step = max(step, 1)
    return [
        (slice(start, min(start + step, shape[0])), *rest)
        for start in range(0, shape[0], step)
        for rest in inner
    ]


def block_entries(backend: Backend, x: Array) -> int:
    """How large a temporary may be: one that stays in cache, or one that fills an accelerator."""
    return 2**18 if backend.on_host(x) else 2**26


def without(bases: Sequence[Array | None], mode: int) -> Bases:
    """`bases` with one mode left whole."""
    return [None if n == mode else basis for n, basis in enumerate(bases)]


def only(basis: Array | None, mode: int, ndim: int) -> Bases:
    """Bases that leave all modes whole but one."""
    return [basis if n == mode else None for n in range(ndim)]


def along(xp: Any, vectors: Array, mode: int, ndim: int) -> Array:
    """Vectors in the shape that multiplies the slices along one of the last `ndim` axes."""
    *batch, size = vectors.shape
    return xp.reshape(vectors, (*batch, *[1] * mode, size, *[1] * (ndim - mode - 1)))


def adjoints(xp: Any, bases: Sequence[Array | None]) -> Bases:
    """The matrices that project on `bases`."""
    return [None if basis is None else adjoint(xp, basis) for basis in bases]


def composed(outer: Sequence[Array | None], inner: Sequence[Array | None]) -> Bases:
    """The product of two matrices in each mode, where None is the identity."""
    pairs = zip(outer, inner, strict=True)
    return [b if a is None else a if b is None else a @ b for a, b in pairs]


def overlaps(xp: Any, bases: Sequence[Array | None], factors: Sequence[Array | None]) -> Bases:
    """The matrices that take a model's core to the model's projection on `bases`."""
    return [
        factor if basis is None else adjoint(xp, basis) @ factor
        for basis, factor in zip(bases, factors, strict=True)
    ]
