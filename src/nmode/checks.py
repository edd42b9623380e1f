"""Checks of arguments, with messages that name the argument and say what would work."""

import math
import numbers
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

# Above any array that fits a machine's memory today: 0.8 TB in float64.
MAX_DENSE_ENTRIES = 10**11
MAX_ORDER = 64

Seed = int | np.random.Generator


class OutOfRangeError(ValueError, IndexError):
    """An index lies outside its mode."""


def integer(value: Any, name: str, minimum: int | None = None) -> int:
    """Return an integer, or an array without axes that holds one, as an int."""
    if type(value) is not int:
        if getattr(value, "ndim", None) == 0 and hasattr(value, "item"):
            value = value.item()
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise TypeError(f"{name} must be an integer, got {value!r}")
    if minimum is not None and value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")
    return int(value)


def non_negative(value: Any, name: str) -> float:
    """Return `value` as a finite float that is not negative."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be finite and at least 0, got {value}")
    return float(value)


def max_error(value: Any, eps: float = 0.0) -> float | None:
    """Return a relative error to reach, in a type of precision `eps`, or None for none."""
    if value is None:
        return None
    target = non_negative(value, "max_error")
    if target >= 1:
        raise ValueError(f"max_error is a share of a norm, so below 1, got {value}")
    if target < 8 * eps:
        advice = "" if eps < 1e-10 else ", or use double precision"
        raise ValueError(
            f"max_error must be at least {8 * eps:.1e}, which is what the type of x can "
            f"reach, got {value}; raise it{advice}"
        )
    return target


def mode(value: Any, ndim: int, name: str = "mode", names: Sequence[str] | None = None) -> int:
    """Return a mode, given by number or as one of `names`, counted from 0.

    `names` may begin with those of batch axes, which are no modes.
    """
    number = value if type(value) is int else _mode_number(value, ndim, name, names)
    if not -ndim <= number < ndim:
        valid = f"; use {-ndim} to {ndim - 1}" if ndim else ""
        raise ValueError(f"{name} {number} is out of range for a tensor of order {ndim}{valid}")
    return number % ndim


def _mode_number(value: Any, ndim: int, name: str, names: Sequence[str] | None) -> int:
    if not isinstance(value, str):
        return integer(value, name)
    known = list(names or ())[-ndim:]
    if value not in known:
        choice = f" or one of the names {known}" if known else ", as the modes have no names"
        raise ValueError(f"{name} must be a number{choice}, got {value!r}")
    return known.index(value)


def one_or_more(values: Any) -> list[Any]:
    """Return the items of a sequence or array, or a single value, as a list."""
    if isinstance(values, tuple):
        return list(values)
    values = values.tolist() if hasattr(values, "tolist") else values
    return (
        list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    )


def modes(
    values: Any, ndim: int, name: str = "modes", names: Sequence[str] | None = None
) -> tuple[int, ...]:
    """Return one mode or several distinct ones, each read as by `mode`."""
    given = one_or_more(values)
    indices = tuple([mode(value, ndim, name, names) for value in given])
    if len(set(indices)) < len(indices):
        raise ValueError(f"{name} must not repeat a mode, got {given}")
    return indices


def ranks(values: Any, count: int, which: str = "modes", whole: bool = False) -> list[Any]:
    """Return `count` ranks from one for all or one for each. With `whole`, any may be None."""
    given = one_or_more(values) * (1 if np.iterable(values) else count)
    given = [None if rank is None and whole else integer(rank, "ranks", 1) for rank in given]
    if len(given) != count:
        raise ValueError(
            f"ranks must be one integer, or one for each of the {count} {which}; got {tuple(given)}"
        )
    return given


def new_slices(given: Sequence[int], known: Sequence[int], axis: int, name: str) -> None:
    """Check that data has the `known` shape of a model, but for any size along `axis`."""
    wanted = [*known[:axis], "n", *known[axis + 1 :]]
    if len(given) != len(known) or [*given[:axis], "n", *given[axis + 1 :]] != wanted:
        sizes = ", ".join(map(str, wanted))
        raise ValueError(f"{name} must have shape ({sizes}) for n slices, got {tuple(given)}")


def index(value: Any, size: int, axis: int, name: str = "index") -> int:
    """Return a position in a mode, counted from 0."""
    position = value if type(value) is int else integer(value, name)
    if not -size <= position < size:
        raise OutOfRangeError(
            f"{name} has {position} for mode {axis}, of size {size}; use {-size} to {size - 1}"
        )
    return position % size


def shape(values: Any, name: str = "shape") -> tuple[int, ...]:
    """Return the sizes of a tensor's modes."""
    sizes = values if type(values) is tuple else tuple(one_or_more(values))
    for size in sizes:
        if type(size) is not int or size < 0:
            return tuple(integer(size, f"each size in {name}", 0) for size in sizes)
    return sizes


def sizes(values: Any, name: str = "shape") -> tuple[int, ...]:
    """Return the `shape` of a tensor that has modes and entries."""
    if not (checked := shape(values, name)) or 0 in checked:
        raise ValueError(f"{name} must have one or more sizes of at least 1, got {values}")
    return checked


def is_sequence(values: Any) -> bool:
    """Whether this is a list, a tuple or the like, such as a `ParameterList`, and no array."""
    if isinstance(values, (list, tuple)):
        return True
    is_other = (
        isinstance(values, (str, bytes)) or hasattr(values, "shape") or hasattr(values, "keys")
    )
    return not is_other and hasattr(values, "__len__") and hasattr(values, "__getitem__")


def sequence(values: Any, name: str) -> list[Any]:
    """Return a sequence that is not empty as a list."""
    if not (isinstance(values, (list, tuple)) or is_sequence(values)):
        raise TypeError(f"{name} must be a list or tuple, got {type(values).__name__}")
    if not len(values):
        raise ValueError(f"{name} must not be empty")
    return list(values)


def generator(seed: Any) -> np.random.Generator:
    """Return the host generator of a seed, so that draws are the same on every backend."""
    if isinstance(seed, np.random.Generator):
        return seed
    if isinstance(seed, bool) or not isinstance(seed, numbers.Integral):
        raise TypeError(f"seed must be an integer or a numpy.random.Generator, got {seed!r}")
    return np.random.default_rng(integer(seed, "seed", 0))


def tensor_shape(shape: Sequence[int], batch_dims: Any = 0, name: str = "x") -> int:
    """Check that a decomposition can take this shape, and return `batch_dims` as an int."""
    count = integer(batch_dims, "batch_dims", 0)
    if len(shape) - count < 2:
        after = f" after batch_dims={count}" if count else ""
        raise ValueError(f"{name} must have at least 2 modes{after}, got shape {tuple(shape)}")
    if 0 in shape:
        raise ValueError(f"{name} must not have a mode of size 0, got shape {tuple(shape)}")
    return count


def order(ndim: int, what: str) -> None:
    """Refuse to build an array with more axes than array libraries allow."""
    if ndim > MAX_ORDER:
        raise ValueError(f"{what} would have ndim={ndim}, above the limit of {MAX_ORDER} axes")


def dense_size(shape: Sequence[int], what: str) -> None:
    """Refuse to build an array that no machine holds."""
    if math.prod(shape) > MAX_DENSE_ENTRIES:
        raise ValueError(
            f"{what} would have shape {tuple(shape)}, above the limit of "
            f"{MAX_DENSE_ENTRIES:.0e} entries for a dense array"
        )
