"""Norms, inner products and MTTKRPs of any kind of tensor, which is never made dense."""

from collections.abc import Sequence
from typing import Any

from nmode import checks
from nmode.algebra import norms
from nmode.algebra.arguments import as_floats
from nmode.algebra.arrays import conj
from nmode.algebra.mttkrp import dense_mttkrp
from nmode.models.base import Measurable, Model
from nmode.operands.chunked import ChunkedTensor, is_chunked
from nmode.operands.data import read_data
from nmode_backends import Array, adopt, backend_of, find_backend, ready_backend

__all__ = ["inner", "mttkrp", "norm"]


def norm(x: Any) -> Array:
    """Return the Frobenius norm: the root of the sum of the entries' squared magnitudes.

    It is right for tiny, huge and long data, and its gradient at zero is zero.

    Args:
        x: An array, a model, a sparse tensor or chunked data. A batch counts as one tensor.

    Example:
        >>> import nmode
        >>> float(nmode.norm([[3e200, 0], [0, 4e200]]) / 1e200)
        5.0
    """
    backend = ready_backend((x,))
    if backend is None:
        x = _tensor(x)
        if isinstance(x, Measurable):
            return x._norm()
        backend, (x,) = as_floats((x,), "x")
    return norms.norm(backend, x)


def inner(x: Any, y: Any) -> Array:
    """Return the sum of conj(x) * y over all entries.

    Args:
        x: An array, a model, a sparse tensor or chunked data.
        y: A tensor of the same shape, of any of those kinds.

    Example:
        >>> import nmode
        >>> float(nmode.inner([[1, 0], [0, 1]], nmode.CPTensor(None, [[1, 2], [3, 4]])))
        11.0
    """
    backend = ready_backend((x, y))
    if backend is None:
        x, y = _in_one_order(x, y)
        if isinstance(x, Measurable) or isinstance(y, Measurable):
            return _mixed_inner(x, y)
        backend, (x, y) = as_floats((x, y), "x and y")
    _check_same_shape(x, y)
    return norms.dot(backend, x, y)


def _in_one_order(x: Any, y: Any) -> tuple[Any, Any]:
    """Labelled data is brought to the order of the other tensor; a model cannot be."""
    if not (x.mode_names or x.mode_labels) if isinstance(x, Model) else ready_backend((x,)):
        return x, _tensor(y)
    if hasattr(y, "factors") or hasattr(y, "cores"):
        return _tensor(read_data(x, like=y)), _tensor(y)
    first = read_data(x)
    return _tensor(first), _tensor(read_data(y, "y", like=first))


def _mixed_inner(x: Any, y: Any) -> Array:
    """Let the tensor of higher precedence do the work."""
    x, y = _beside(x, y), _beside(y, x)
    _check_same_shape(x, y)
    if getattr(x, "_precedence", 0) >= getattr(y, "_precedence", 0):
        return x._inner(y)
    product = y._inner(x)
    return conj(backend_of(product).xp, product)


def mttkrp(x: Any, factors: Sequence[Array | None], mode: int | str) -> Array:
    """Return the matricized tensor times the Khatri-Rao product of the other modes' factors.

    Entry (i, r) is the sum, over the slice i of `mode`, of x times the factors' columns r.
    Nothing is conjugated, and no large unfolding or Khatri-Rao product is formed.

    Args:
        x: An array, a model, a sparse tensor or chunked data.
        factors: An (I_n, R) matrix for each mode. That of `mode` is not used, and may be None.
        mode: The mode that is kept. The result has shape (I_mode, R).

    Example:
        >>> import numpy as np, nmode
        >>> nmode.mttkrp(np.ones((2, 3, 4)), [None, np.ones((3, 1)), np.ones((4, 1))], 0)
        array([[12.],
               [12.]])
    """
    names = (x := read_data(x)).labels.mode_names if isinstance(mode, str) else None
    x, given = _tensor(x), checks.sequence(factors, "factors")
    shape = tuple(x.shape if hasattr(x, "shape") else adopt(x)[1].shape)
    if len(shape) < 2 or 0 in shape:
        checks.tensor_shape(shape)
    mode = checks.mode(mode, len(shape), "mode", names)
    if len(given) != len(shape):
        raise ValueError(
            f"factors must have an item for each of the {len(shape)} modes of x, got {len(given)}"
        )
    del given[mode]
    if not isinstance(x, Measurable):
        backend, (x, *others) = as_floats([x, *given], "x and factors")
        return dense_mttkrp(backend, x, _checked_factors(others, shape, mode), mode)
    if ready_backend([x._first_array, *given] if isinstance(x, Model) else given) is None:
        given = list(as_floats([_beside(factor, x) for factor in given], "factors")[1])
        x = _beside(x, given[0])
    return x._mttkrp(_checked_factors(given, shape, mode), mode)


def _tensor(x: Any) -> Any:
    """A `Measurable`, or what must be a dense array."""
    if isinstance(x, Measurable) or ready_backend((x,)):
        return x
    x = read_data(x).values
    return ChunkedTensor(x) if is_chunked(x) else x


def _beside(x: Any, other: Any) -> Any:
    """`x` as an array or a `Measurable`. Lists and NumPy models move to the library of `other`."""
    if isinstance(x, Measurable) and not (isinstance(x, Model) and x.backend.name == "numpy"):
        return x
    anchor = other._first_array if isinstance(other, Model) else other
    target = None if isinstance(anchor, Measurable) else find_backend(anchor)
    if isinstance(x, Model):
        return x.to(target, device=anchor.device) if target and target.name != "numpy" else x
    if target and not find_backend(x):
        return as_floats((x, anchor), "x")[1][0]
    return adopt(x)[1]


def _check_same_shape(x: Any, y: Any) -> None:
    if x.shape != y.shape:
        raise ValueError(
            f"x and y must have the same shape, got {tuple(x.shape)} and {tuple(y.shape)}"
        )


def _checked_factors(others: list[Array], shape: Sequence[int], mode: int) -> list[Array | None]:
    """The factors of all modes but one, with None in its place."""
    factors = [*others[:mode], None, *others[mode:]]
    rank = others[0].shape[-1] if others[0].ndim == 2 else "R"
    for n, factor in enumerate(factors):
        if factor is not None and (factor.shape != (shape[n], rank) or rank == 0):
            raise ValueError(
                f"factors[{n}] must have shape ({shape[n]}, {rank or 'R > 0'}), as x has shape "
                f"{shape}; got {tuple(factor.shape)}"
            )
    return factors
