"""The k-rank of a matrix. Its search is combinatorial and its matrices small: it uses the host."""

import math
from itertools import chain, combinations, islice
from typing import Any, NamedTuple

import numpy as np

from nmode.algebra.arrays import adjoint
from nmode.analysis.arguments import complete_array, tolerance
from nmode_backends import Array, Backend

# The most work that one k-rank may take, in entries of the submatrices tested: a few seconds.
MAX_SEARCH = 10**8
_CHUNK_ENTRIES = 2**17
_LONG = 256
_EPS = 2.0**-52
# Rounding in a Gram matrix of unit columns cannot lift its determinant from zero to this.
_CLEAR_DETERMINANT = 1e-12


class KRank(NamedTuple):
    """The rank of a matrix, and bounds on its k-rank, which are equal if the search finished."""

    rank: int
    low: int
    high: int


def k_rank(matrix: Any, *, rtol: float | None = None) -> int:
    """Return the largest k such that every k columns of `matrix` are linearly independent.

    Independent columns cost one SVD. Otherwise subsets of columns are searched, which is NP-hard:
    any matrix of up to 20 columns is within the limit, and a search beyond it is refused.

    Args:
        matrix: The matrix. The lengths of its columns have no effect, unless they are zero.
        rtol: Unit columns are dependent if their smallest singular value is at most this share of
            the largest. By default, what rounding in the type of `matrix` can explain.

    Example:
        >>> import nmode
        >>> nmode.k_rank([[1, 0, 1], [0, 1, 1]])
        2
        >>> nmode.k_rank([[1, 0, 2], [0, 1, 0]])
        1
    """
    columns, rounding = unit_columns(matrix, "matrix")
    found = search_k_rank(columns, tolerance(rtol, rounding))
    if found.low < found.high:
        raise ValueError(
            f"the k-rank of matrix is between {found.low} and {found.high}, and searching the "
            f"subsets of its {columns.shape[1]} columns would pass the limit of {MAX_SEARCH:.0e} "
            "entries; pass fewer columns"
        )
    return found.low


def unit_columns(matrix: Any, name: str) -> tuple[np.ndarray, float]:
    """Unit or zero columns at the same angles as those given, and the size of their rounding."""
    backend, matrix, rounding = complete_array(matrix, name, scaled_axes=(0,))
    if matrix.ndim != 2:
        raise ValueError(f"{name} must have 2 modes, got shape {tuple(matrix.shape)}")
    columns = _shortened(backend, matrix)
    columns = columns.astype(np.promote_types(columns.dtype, np.float64), copy=False)
    lengths = np.sqrt(np.vecdot(columns.T, columns.T).real)
    # A column is zero, or at least as long as its largest entry, which is 1.
    return columns / np.maximum(lengths, 0.5), max(rounding, _EPS * max(matrix.shape))


def _shortened(backend: Backend, matrix: Array) -> np.ndarray:
    """On the host, a long matrix's Cholesky factor if that loses no digits that matter, else it."""
    if matrix.shape[0] > max(_LONG, matrix.shape[1]):
        gram = backend.to_numpy(backend.xp.matmul(adjoint(backend.xp, matrix), matrix))
        squares = np.linalg.eigvalsh(gram)
        if squares[0] > np.finfo(gram.dtype).eps ** 0.5 * squares[-1]:
            return np.linalg.cholesky(gram, upper=True)
    return backend.to_numpy(matrix)


def without_spare_rows(columns: np.ndarray) -> np.ndarray:
    """A matrix with the same Gram matrix, and no more rows than columns."""
    is_tall = len(columns) > columns.shape[1]
    return np.asarray(np.linalg.qr(columns, mode="r")) if is_tall else columns


def numerical_rank(columns: np.ndarray, rtol: float) -> int:
    """The number of singular values above `rtol` times the largest."""
    values = np.linalg.svd(columns, compute_uv=False)
    return int(np.count_nonzero(values > rtol * values[0]))


def search_k_rank(columns: np.ndarray, rtol: float, budget: int = MAX_SEARCH) -> KRank:
    """Narrow down the k-rank of unit columns for as long as the budget lasts."""
    count, rank = columns.shape[1], numerical_rank(columns, rtol)
    if rank == count:
        return KRank(rank, rank, rank)
    if not columns.any(axis=0).all():
        return KRank(rank, 0, 0)
    columns, low, high = without_spare_rows(columns), 1, rank
    while low < high:
        # In general position the k-rank is the rank, so that is tried first if it is affordable.
        size = next((k for k in (high, low + 1) if math.comb(count, k) * k**2 <= budget), None)
        if size is None:
            break
        independent, tested = _all_independent(columns, size, rtol)
        low, high = (size, high) if independent else (low, size - 1)
        budget -= tested * size**2
    return KRank(rank, low, high)


def _all_independent(columns: np.ndarray, size: int, rtol: float) -> tuple[bool, int]:
    """Whether every `size` columns are independent, and how many subsets it took to tell."""
    gram, tested = columns.conj().T @ columns, 0
    subsets = combinations(range(len(gram)), size)
    step = max(1, _CHUNK_ENTRIES // (size * len(columns)))
    while (flat := np.fromiter(chain.from_iterable(islice(subsets, step)), np.intp)).size:
        chosen = flat.reshape(-1, size)
        tested += len(chosen)
        # The determinant is below e times the least eigenvalue, and far cheaper than an SVD.
        determinants = np.linalg.det(gram[chosen[:, :, None], chosen[:, None, :]]).real
        doubtful = chosen[determinants <= math.e * size * rtol**2 + _CLEAR_DETERMINANT]
        values = np.linalg.svd(columns.T[doubtful], compute_uv=False)
        if np.any(values[:, -1] <= rtol * values[:, 0]):
            return False, tested
    return True, tested
