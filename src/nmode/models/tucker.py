"""The Tucker model: a core multiplied by a matrix in each mode."""

import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from nmode import checks
from nmode.algebra import trains
from nmode.algebra.arguments import as_floats
from nmode.algebra.arrays import (
    adjoints,
    along,
    conj,
    moved_to,
    permute_modes,
)
from nmode.algebra.mttkrp import dense_mttkrp
from nmode.algebra.norms import dot, peak
from nmode.algebra.products import multiply_modes, row_khatri_rao
from nmode.models.indexing import Pick, take_ranges, take_rows
from nmode.models.info import FitInfo
from nmode.models.multilinear import MultilinearModel, model_arrays
from nmode.models.train import TTTensor
from nmode_backends import Array, Backend

# The most entries that are built to read only some of them.
_SMALL_TENSOR = 2**22


class TuckerTensor(MultilinearModel):
    """The tensor core ×_0 factors[0] ×_1 factors[1] ....

    Args:
        core: An (R_0, R_1, ...) tensor.
        factors: An (I_n, R_n) matrix for each mode; a vector counts as one column, and None as
            the identity. Leading axes, shared with `core`, make a batch of models.
        info: What a fit reports.
        mode_names: A name for each axis.
        mode_labels: For each axis, the labels of its indices or None.

    Example:
        >>> import numpy as np, nmode
        >>> nmode.TuckerTensor(np.ones((2, 3, 4)), [np.ones((9, 2)), np.ones((8, 3)), None])
        TuckerTensor(shape=(9, 8, 4), ranks=(2, 3, 4), dtype=float64, backend=numpy)
    """

    core: Array
    factors: tuple[Array | None, ...]

    _arrays = ("core", "factors")
    _precedence = 2

    def __init__(
        self,
        core: Array,
        factors: Sequence[Array | None],
        *,
        info: FitInfo | None = None,
        mode_names: Sequence[str] | None = None,
        mode_labels: Sequence[Any] | None = None,
    ) -> None:
        factors = checks.sequence(factors, "factors")
        core, *given = model_arrays([core, *_present(factors)], "core and factors")
        factors, shape = _as_matrices(core, _placed(given, factors))
        self._hold(shape, core, factors, (info, mode_names, mode_labels))

    @classmethod
    def random(
        cls,
        shape: Sequence[int],
        ranks: int | Sequence[int | None],
        *,
        std: float = 1.0,
        seed: checks.Seed = 0,
    ) -> Self:
        """Draw a NumPy model whose entries have the mean 0 and the standard deviation `std`.

        The core is normal with that deviation, and factor n with the variance 1 / ranks[n].

        Args:
            ranks: One rank for all modes, or one for each, where None leaves a mode whole.

        Example:
            >>> import nmode
            >>> nmode.TuckerTensor.random((9, 8, 7), (3, 2, None)).ranks
            (3, 2, 7)
        """
        shape, rng = checks.sizes(shape), checks.generator(seed)
        pairs = list(zip(shape, checks.ranks(ranks, len(shape), whole=True), strict=True))
        core = rng.normal(0, checks.non_negative(std, "std"), [r or size for size, r in pairs])
        return cls(core, [r and rng.normal(0, r**-0.5, (size, r)) for size, r in pairs])

    @property
    def ranks(self) -> tuple[int, ...]:
        """The sizes of the core's modes."""
        return tuple(self.core.shape)[self.batch_dims :]

    @property
    def compression_ratio(self) -> float:
        """The number of entries of the tensor over the number that the model stores.

        It counts numbers, and `nbytes` counts bytes: the model's type may be wider than the data's.
        """
        stored = sum(math.prod(array.shape) for array in self._each_array())
        return float(math.prod(self.shape) / stored)

    def change_basis(self, matrices: Sequence[Array | None]) -> Self:
        """Return the same tensor, with the core ×_n matrices[n] and the factors U_n matrices[n]⁻¹.

        Args:
            matrices: An invertible (R_n, R_n) matrix for each mode, or None to leave it.

        Example:
            >>> import nmode
            >>> model = nmode.TuckerTensor([[6]], [[1, 2], [3, 4]]).change_basis([[[2]], None])
            >>> model.core, model.factors[0][:, 0]
            (array([[12.]]), array([0.5, 1. ]))
        """
        backend, matrices = self.backend, checks.sequence(matrices, "matrices")
        if len(matrices) != len(self.factors):
            raise ValueError(
                f"matrices must have an item for each of the {len(self.factors)} modes, "
                f"got {len(matrices)}; skip a mode with None"
            )
        given = [
            matrix if isinstance(matrix, list) else moved_to(matrix, backend, self.device)
            for matrix in _present(matrices)
        ]
        core, *given = as_floats([self.core, *given], "matrices")[1]
        matrices, factors = _placed(given, matrices), list(self._cast(core.dtype).factors)
        for mode, (matrix, rank) in enumerate(zip(matrices, self.ranks, strict=True)):
            if matrix is not None:
                square = (*self.shape[: self.batch_dims], rank, rank)
                inverse = _checked_inverse(backend, matrix, square, f"matrices[{mode}]")
                if factors[mode] is None:
                    inverse = backend.xp.broadcast_to(inverse, square)
                factors[mode] = _product(backend.xp, factors[mode], inverse)
        return self._of(multiply_modes(backend, core, matrices), factors, *self._notes)

    def to_tt(self) -> TTTensor:
        """Return the same tensor as a train, with the ranks of a full core; `round` lowers them.

        Example:
            >>> import nmode
            >>> nmode.TuckerTensor.random((9, 9, 9, 9), (2, 3, 4, 5)).to_tt().ranks
            (2, 6, 5)
        """
        return TTTensor._converted(self, trains.of_tucker, self.core, self.factors)

    def _permuted(self, order: Sequence[int]) -> Array:
        return permute_modes(self.backend.xp, self.core, order)

    def section(self, ranges: Sequence[Pick]) -> Self:
        xp, batch, spans = self.backend.xp, ranges[: self.batch_dims], ranges[self.batch_dims :]
        triples = list(zip(self.factors, spans, self.ranks, strict=True))
        kept = [span if f is None else range(rank) for f, span, rank in triples]
        return self._of(
            take_ranges(xp, self.core, [*batch, *kept]),
            [None if f is None else take_ranges(xp, f, [*batch, span]) for f, span, _ in triples],
        )

    def _summary(self) -> str:
        return f"ranks={self.ranks}"

    @property
    def _first_array(self) -> Array:
        return self.core

    def _dense(self) -> Array:
        if not _present(self.factors):
            return self.core * 1  # a copy, so that writing to it leaves the model alone
        return multiply_modes(self.backend, self.core, self.factors)

    @property
    def _entry_cost(self) -> int:
        ranks = [factor.shape[-1] for factor in _present(self.factors)]
        half = len(ranks) // 2 if len(ranks) == self.ndim else 0
        return int(math.prod(ranks[:half]) + math.prod(ranks[half:]))

    def _entries_in_blocks(self, coords: Array) -> Array:
        """Read from the dense tensor if it is small, and costs less than a core for each entry."""
        xp, cells = self.backend.xp, math.prod(self.shape)
        ranks = [factor.shape[-1] for factor in _present(self.factors)]
        if cells > _SMALL_TENSOR or cells * (1 + sum(ranks)) > coords.shape[1] * math.prod(ranks):
            return super()._entries_in_blocks(coords)
        return take_rows(xp, self._dense(), xp.unstack(coords))

    def _entries(self, coords: Sequence[Array]) -> Array:
        """Contract the core with one row of each factor, for each entry."""
        xp, count, items = self.backend.xp, coords[0].shape[0], coords[: self.batch_dims]
        factors = dict(enumerate(self.factors, start=self.batch_dims))
        whole = [axis for axis in range(self.ndim) if factors.get(axis) is None]
        reduced = [axis for axis in range(self.ndim) if axis not in whole]
        rows = [take_rows(xp, factors[axis], [*items, coords[axis]]) for axis in reduced]
        if whole:  # each entry has its own part of the core
            core = permute_modes(xp, self.core, [*whole, *reduced])
            values = take_rows(xp, core, [coords[axis] for axis in whole])
        else:  # half of the modes take one matmul for all entries
            half = max(1, len(rows) // 2)
            left, rows = row_khatri_rao(xp, rows[:half]), rows[half:]
            values = xp.matmul(left, xp.reshape(self.core, (left.shape[1], -1)))
        for row in rows:
            matrices = (count, row.shape[1], math.prod(values.shape[1:]) // row.shape[1])
            values = xp.matmul(row[:, None, :], xp.reshape(values, matrices))
        return xp.reshape(values, (count,))

    def _balanced(self) -> tuple[Array, Self]:
        backend, xp, factors = self.backend, self.backend.xp, list(self.factors)
        core = self.core
        for mode, factor in enumerate(self.factors):
            if factor is not None:
                largest = peak(backend, factor, (-2,))
                factors[mode] = factor / largest
                core = core * along(xp, largest[..., 0, :], mode, len(factors))
        scale = xp.reshape(peak(backend, core, tuple(range(core.ndim))), ())
        return scale, self._of(core / scale, factors)

    def _inner_with(self, other: Any) -> Array:
        """The inner product of the core with `other`, projected on the factors."""
        backend, xp = self.backend, self.backend.xp
        matrices = adjoints(xp, self.factors)
        if isinstance(other, MultilinearModel):
            factors = [_product(xp, a, f) for a, f in zip(matrices, other.factors, strict=True)]
            return dot(backend, self.core, other._of(other._first_array, factors)._dense())
        return dot(backend, self.core, multiply_modes(backend, other, matrices))

    def _contracted(self, grams: Sequence[Array | None], mode: int) -> Array:
        xp, others = self.backend.xp, [n for n in range(self.ndim) if n != mode]
        weighted = multiply_modes(self.backend, self.core, grams)
        return xp.tensordot(conj(xp, self.core), weighted, axes=(others, others))

    def _mttkrp_with(self, factors: Sequence[Array | None], mode: int) -> Array:
        xp = self.backend.xp
        small = [
            theirs if ours is None or theirs is None else xp.matmul(ours.mT, theirs)
            for ours, theirs in zip(self.factors, factors, strict=True)
        ]
        return _product(xp, self.factors[mode], dense_mttkrp(self.backend, self.core, small, mode))


def _present(matrices: Sequence[Any]) -> list[Any]:
    return [matrix for matrix in matrices if matrix is not None]


def _placed(arrays: list[Array], pattern: Sequence[Any]) -> list[Array | None]:
    """`arrays`, with None wherever `pattern` has it."""
    if len(arrays) == len(pattern):
        return list(arrays)
    remaining = iter(arrays)
    return [None if item is None else next(remaining) for item in pattern]


def _product(xp: Any, a: Array | None, b: Array | None) -> Array:
    """The product of two matrices, where None is the identity."""
    if a is None or b is None:
        return b if a is None else a
    return xp.matmul(a, b)


def _as_matrices(core: Array, factors: list[Any]) -> tuple[list[Any], list[int]]:
    """The factors with vectors as columns, checked against the core, and the tensor's shape."""
    shape = [*core.shape]
    batch_dims = len(shape) - len(factors)
    if batch_dims < 0 or 0 in shape:
        raise ValueError(
            f"core must have a mode that is not empty for each of the {len(factors)} factors, "
            f"got shape {tuple(shape)}"
        )
    batch = tuple(shape[:batch_dims])
    for mode, factor in enumerate(factors):
        if factor is None:
            continue
        if factor.ndim == 1:
            factors[mode] = factor = factor[:, None]
        given, axis = tuple(factor.shape), batch_dims + mode
        if not given or given[:-2] != batch:
            raise ValueError(
                "factors must hold a matrix or None for each mode of the core, of shape "
                f"{tuple(core.shape)}; got {len(factors)}, and factors[{mode}] has shape {given}"
            )
        if given[-1] != shape[axis] or given[-2] == 0:
            raise ValueError(
                f"factors[{mode}] must have {shape[axis]} columns to match the core's shape "
                f"{tuple(core.shape)}, and at least one row; got shape {given}"
            )
        shape[axis] = given[-2]
    return factors, shape


def _checked_inverse(backend: Backend, matrix: Array, shape: tuple[int, ...], name: str) -> Array:
    """The inverse of one matrix, or of one for each model of a batch."""
    if tuple(matrix.shape) not in (shape, shape[-2:]):
        raise ValueError(f"{name} must have shape {shape}, got {tuple(matrix.shape)}")
    inverse = backend.inverse(matrix)
    if backend.is_traced(matrix):
        return inverse
    # A condition number that the scales of rows and columns do not change. The second test is
    # for libraries whose failed factorization gives finite values.
    terms = backend.to_numpy(matrix * inverse.mT)
    limit, rows = 0.01 / np.finfo(terms.dtype).eps, math.prod(terms.shape[:-1])
    if not (abs(terms).max() < limit and abs(terms.sum() - rows) < 0.5):
        raise ValueError(f"{name} must be finite and invertible, but is singular")
    return inverse
