"""Turns an operand into the term that sums a loss over it, once the data is in its domain."""

import math
from typing import Any, cast

import numpy as np

from nmode.algebra.arrays import is_complex
from nmode.generalized.listed import ListedTerm, PoissonTerm
from nmode.generalized.terms import DenseTerm, Term
from nmode.generalized.zeros import sampled_zeros
from nmode.losses import Loss, Poisson
from nmode.operands.base import Operand
from nmode.operands.coo.tensor import SparseTensor
from nmode.operands.dense import DenseOperand
from nmode.operands.masked import MaskedOperand
from nmode.operands.sparse import SparseOperand
from nmode_backends import Array

# An entry of a list costs about as much as this many cells of an array.
_LISTED_COST = 8
# All zeros of a sparse tensor are used if it has at most so many cells, or so many for each entry.
_SMALL, _CELLS_PER_ENTRY = 2**22, 160


def term_of(
    operand: Operand,
    loss: Loss,
    rng: np.random.Generator,
    model: Any = None,
    growth: int = 1,
    name: str = "x",
) -> Term:
    """The term for one tensor in memory. A sample of zeros is made to suit the factors `model`."""
    if is_complex(operand.xp, operand.dtype):
        raise TypeError(f"gcp needs real data, got {name} of type {operand.dtype}")
    if isinstance(operand, SparseOperand):
        return _sparse_term(operand, loss, rng, model, growth, name)
    if not isinstance(operand.unweighted, DenseOperand):
        raise TypeError(f"gcp needs {name} in memory, and got it on disk or on Dask; read it first")
    term = dense_term(operand)
    backend, xp, x = term.backend, term.xp, term.x
    _check_domain(term, loss, name)
    is_poisson = type(loss) is Poisson and term.weights is None
    if is_poisson and 0 < _LISTED_COST * int(xp.count_nonzero(x)) <= operand.count:
        coords = term.coords(backend.to_numpy(xp.nonzero(xp.reshape(x, (-1,)))[0]))
        listed = SparseTensor(coords, xp.reshape(x, (-1,))[xp.reshape(x, (-1,)) != 0], term.shape)
        return PoissonTerm(backend, term.shape, listed.coords, listed.values)
    return term


def dense_term(operand: Operand) -> DenseTerm:
    """All cells of an array in memory, in the user's units."""
    plain = cast(DenseOperand, operand.unweighted)
    x, weights = plain.data, None
    if abs((gain := plain.backend.to_float(plain.gain * plain.scale)) - 1) > 4 * plain.eps:
        x = x * gain
    if isinstance(operand, MaskedOperand):
        weights = operand.observed
        x = plain.xp.where(weights > 0, x, 1.0)
    return DenseTerm(plain.backend, x, weights, plain.order)


def is_sampled(term: Term) -> bool:
    """Whether sums over the term are estimates."""
    return isinstance(term, ListedTerm) and term.weights is not None


def _sparse_term(
    operand: SparseOperand, loss: Loss, rng: Any, model: Any, growth: int, name: str
) -> Term:
    backend, xp, shape, (coords, _) = operand.backend, operand.xp, operand.shape, operand.entries()
    x = _in_users_units(operand)
    kind = PoissonTerm if type(loss) is Poisson and not operand.missing else ListedTerm
    stored = kind(backend, shape, coords, x)
    _check_domain(stored, loss, name)
    if kind is PoissonTerm or x.shape[0] == operand.count:
        return stored
    if not bool(xp.all(loss.accepts(xp, xp.zeros_like(x[:1])))):
        cell = _first_absent(backend.to_numpy(coords), shape)
        raise ValueError(
            f"the {type(loss).__name__} loss needs {loss.domain}, but {name} is 0 at {cell}; if "
            "absent entries were not observed, give the SparseTensor fill_value=nan"
        )
    if math.prod(shape) <= max(_CELLS_PER_ENTRY * x.shape[0], _SMALL):
        return DenseTerm(
            backend, SparseTensor(coords, x, shape).to_dense(), None, range(len(shape))
        )
    on_host = SparseTensor(backend.to_numpy(coords), backend.to_numpy(x), shape)
    cells, weights = sampled_zeros(
        on_host, loss, model and [*map(backend.to_numpy, model)], rng, growth
    )
    coords = xp.concat([coords, backend.from_numpy(cells, x.device)], axis=1)
    weights = backend.from_numpy(weights, x.device, x.dtype)
    x, weights = xp.concat([x, xp.zeros_like(weights)]), xp.concat([xp.ones_like(x), weights])
    term = ListedTerm(backend, shape, coords, x, weights)
    return term.held_in(term.wide)  # the losses of zeros may be tiny, and their weights huge


def _in_users_units(operand: SparseOperand) -> Array:
    """The stored values. Whole numbers are whole again after the division by their norm."""
    xp = operand.xp
    x = operand.values * xp.astype(operand.scale, operand.dtype)
    return xp.where(xp.abs(x - xp.round(x)) <= 4 * operand.eps * xp.abs(x), xp.round(x), x)


def _check_domain(term: Term, loss: Loss, name: str) -> None:
    xp = term.xp
    refused = ~loss.accepts(xp, term.x)
    refused = refused if term.weights is None else refused & (term.weights > 0)
    (places,) = xp.nonzero(xp.reshape(refused, (-1,)))
    if places.shape[0]:
        place = int(places[0])
        cell = tuple(term.backend.to_numpy(term.coords(np.array([place])))[:, 0].tolist())
        raise ValueError(
            f"the {type(loss).__name__} loss needs {loss.domain}, but {name} is "
            f"{float(xp.reshape(term.x, (-1,))[place]):g} at {cell}; correct that entry, or "
            "make it a hole"
        )


def _first_absent(coords: np.ndarray, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The first cell that sorted coordinates lack."""
    places, cells = np.arange(coords.shape[1] + 1), list[np.ndarray]()
    for size in reversed(shape):
        places, index = np.divmod(places, size)
        cells.insert(0, index)
    differs = np.append(np.any(np.stack(cells)[:, :-1] != coords, axis=0), True)
    return tuple(int(index[differs.argmax()]) for index in cells)
