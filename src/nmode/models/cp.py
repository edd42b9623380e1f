"""The CP model: a weighted sum of rank-one tensors."""

import math
from collections.abc import Sequence
from functools import reduce
from operator import add, itemgetter, mul
from typing import Any, Self

from nmode import checks
from nmode.algebra import trains
from nmode.algebra.arrays import blocks, conj, is_complex, nonzero_or_one
from nmode.algebra.columns import take_columns
from nmode.algebra.matrix_products import column_khatri_rao
from nmode.algebra.mttkrp import dense_mttkrp
from nmode.algebra.norms import dot, peak, squared_norm
from nmode.algebra.structure import superdiagonal
from nmode.constraints.carrier import Carrier, Shares, with_carrier
from nmode.constraints.combination import combinations
from nmode.models.indexing import Pick, take_ranges, take_rows
from nmode.models.info import FitInfo
from nmode.models.multilinear import MultilinearModel, model_arrays
from nmode.models.train import TTTensor
from nmode.models.tucker import TuckerTensor
from nmode_backends import Array, Backend, backend_of

# A large tensor is built from this many components at a time, which bounds the temporaries.
_COMPONENTS = 256


class CPTensor(MultilinearModel):
    """The tensor Σ_r weights[r] factors[0][:, r] ∘ ... ∘ factors[-1][:, r].

    Args:
        weights: One for each of the R components, or None for ones.
        factors: An (I_n, R) matrix for each mode; a vector counts as one column. Leading axes,
            shared with `weights`, make a batch of models.
        info: What a fit reports.
        mode_names: A name for each axis.
        mode_labels: For each axis, the labels of its indices or None.

    Example:
        >>> import nmode
        >>> model = nmode.CPTensor([10], [[1, 2], [3, 4], [5, 6]])
        >>> model
        CPTensor(shape=(2, 2, 2), rank=1, dtype=float64, backend=numpy)
        >>> model[:, :, 0]
        array([[150., 200.],
               [300., 400.]])
    """

    weights: Array
    factors: tuple[Array, ...]

    _arrays = ("weights", "factors")
    _precedence = 1

    def __init__(
        self,
        weights: Array | None,
        factors: Sequence[Array],
        *,
        info: FitInfo | None = None,
        mode_names: Sequence[str] | None = None,
        mode_labels: Sequence[Any] | None = None,
    ) -> None:
        factors = checks.sequence(factors, "factors")
        if weights is None:
            factors = model_arrays(factors, "factors")
        else:
            *factors, weights = model_arrays([*factors, weights], "factors")
        factors, shape, expected = _as_matrices(factors)
        if weights is None:
            weights = backend_of(factors[0]).xp.ones_like(factors[0][..., 0, :])
        elif weights.ndim == 0:
            weights = weights[None]
        if weights.shape != expected:
            raise ValueError(
                f"weights must have shape {expected}, one for each column of the factors, "
                f"got {tuple(weights.shape)}"
            )
        self._hold(shape, weights, factors, (info, mode_names, mode_labels))

    @classmethod
    def random(
        cls, shape: Sequence[int], rank: int, *, std: float = 1.0, seed: checks.Seed = 0
    ) -> Self:
        """Draw a NumPy model whose entries have the mean 0 and the standard deviation `std`.

        The weights are 1, and all N factors are normal with the variance (std² / rank)^(1/N),
        a balance that suits gradient descent.

        Example:
            >>> import nmode
            >>> round(float(nmode.CPTensor.random((90, 80, 70), 50, std=0.2).to_dense().std()), 1)
            0.2
        """
        shape, rank = checks.sizes(shape), checks.integer(rank, "rank", 1)
        spread = (checks.non_negative(std, "std") / math.sqrt(rank)) ** (1 / len(shape))
        rng = checks.generator(seed)
        return cls(None, [rng.normal(0, spread, (size, rank)) for size in shape])

    @property
    def rank(self) -> int:
        """The number of components."""
        return int(self.weights.shape[-1])

    def normalize(self) -> Self:
        """Return the same tensor with unit columns, and weights non-negative and descending.

        In every mode but the first, the largest entry of each column becomes real and positive.
        A zero column stays zero, and gets the weight 0. A fit's constraints hold: the first mode
        that may be negative takes the signs, columns on a simplex keep their sums, and factors
        that are fixed or have known values stay as they are.

        Example:
            >>> import nmode
            >>> model = nmode.CPTensor([2], [[3, 4], [0, -1]]).normalize()
            >>> model.weights, model.factors[0][:, 0]
            (array([10.]), array([-0.6, -0.8]))
        """
        weights, factors = normal_form(self.backend, self.weights, self.factors, self.info)
        return self._of(self.backend.xp.astype(weights, self.dtype), factors, *self._notes)

    def to_tucker(self) -> TuckerTensor:
        """Return the same tensor as a Tucker model, whose core has the weights on its diagonal.

        Example:
            >>> import numpy as np, nmode
            >>> nmode.CPTensor(None, [np.ones((5, 2))] * 3).to_tucker().ranks
            (2, 2, 2)
        """
        core = superdiagonal(self.backend, self.weights, len(self.factors))
        return TuckerTensor._of(core, self.factors, *self._notes)

    def to_tt(self) -> TTTensor:
        """Return the same tensor as a train, whose ranks are all this model's rank.

        Example:
            >>> import nmode
            >>> nmode.CPTensor.random((5, 5, 5), 2).to_tt().ranks
            (2, 2)
        """
        factors = [*self.factors[:-1], self._weighted(self.factors[-1])]
        return TTTensor._converted(self, trains.of_cp, factors)

    def section(self, ranges: Sequence[Pick]) -> Self:
        xp, batch, spans = self.backend.xp, ranges[: self.batch_dims], ranges[self.batch_dims :]
        return self._of(
            take_ranges(xp, self.weights, batch),
            [take_ranges(xp, f, [*batch, s]) for f, s in zip(self.factors, spans, strict=True)],
        )

    def _summary(self) -> str:
        return f"rank={self.rank}"

    @property
    def _first_array(self) -> Array:
        return self.weights

    def _weighted(self, factor: Array) -> Array:
        return factor * (self.weights[..., None, :] if self.batch_dims else self.weights)

    def _dense(self) -> Array:
        """One matmul of two Khatri-Rao products, split so that they are as small as can be."""
        xp, sizes, factors = self.backend.xp, self.shape[self.batch_dims :], list(self.factors)
        if self.rank > _COMPONENTS and len(sizes) > 2 and math.prod(self.shape) > _COMPONENTS**2:
            cuts = [itemgetter((..., cut)) for (cut,) in blocks([self.rank], _COMPONENTS)]
            return reduce(add, (self._map(cut)._dense() for cut in cuts))
        half, shorter = _even_split(sizes), 0 if sizes[0] <= sizes[-1] else -1
        factors[shorter] = self._weighted(factors[shorter])
        if len(factors) == 1:
            return xp.sum(factors[0], axis=-1)
        left, right = column_khatri_rao(xp, factors[:half]), column_khatri_rao(xp, factors[half:])
        return xp.reshape(xp.matmul(left, right.mT), self.shape)

    def _entries(self, coords: Sequence[Array]) -> Array:
        xp, items = self.backend.xp, coords[: self.batch_dims]
        terms = take_rows(xp, self.weights, items) if items else self.weights
        for factor, positions in zip(self.factors, coords[self.batch_dims :], strict=True):
            terms = terms * take_rows(xp, factor, [*items, positions])
        return xp.sum(terms, axis=-1)

    def _balanced(self) -> tuple[Array, Self]:
        backend, weights, factors = self.backend, self.weights, []
        for factor in self.factors:
            largest = peak(backend, factor, (-2,))
            factors.append(factor / largest)
            weights = weights * largest[..., 0, :]
        scale = backend.xp.reshape(peak(backend, weights, tuple(range(weights.ndim))), ())
        return scale, self._of(weights / scale, factors)

    def _inner_with(self, other: Any) -> Array:
        backend, factors = backend_of(self.weights), self.factors
        xp = backend.xp
        if is_complex(xp, self.weights.dtype):
            factors = tuple(map(xp.conj, factors))
        if isinstance(other, CPTensor):
            cross = reduce(mul, map(xp.matmul, [factor.mT for factor in factors], other.factors))
            if self.batch_dims:
                return dot(backend, self.weights, xp.sum(other._weighted(cross), axis=-1))
            return backend.dot(self.weights, xp.matmul(cross, other.weights))
        if len(factors) == 1:
            return dot(backend, self._dense(), other)
        sums = dense_mttkrp(backend, other, factors, 0)
        return dot(backend, self._weighted(self.factors[0]), sums)

    def _contracted(self, grams: Sequence[Array | None], mode: int) -> Array:
        pairs = conj(self.backend.xp, self.weights)[:, None] * self.weights
        return reduce(mul, [gram for gram in grams if gram is not None], pairs)

    def _mttkrp_with(self, factors: Sequence[Array | None], mode: int) -> Array:
        xp, terms = self.backend.xp, self.weights[:, None]
        for n, ours in enumerate(self.factors):
            if n != mode:
                terms = terms * xp.matmul(ours.mT, factors[n])
        return xp.matmul(self.factors[mode], terms)


def _even_split(sizes: Sequence[int]) -> int:
    """How many leading modes have, of all splits, the least entries on both sides together."""
    half, left, total = 1, sizes[0], math.prod(sizes)
    while half < len(sizes) - 1 and left * left * sizes[half] < total:
        half, left = half + 1, left * sizes[half]
    return half


def _as_matrices(factors: Sequence[Array]) -> tuple[list[Array], list[int], tuple[int, ...]]:
    """The factors with vectors as columns, the tensor's shape, and the shape of the weights."""
    matrices, sizes, agreed = [], [], None
    for factor in factors:
        factor = factor[:, None] if factor.ndim == 1 else factor
        shape = [*factor.shape]
        sizes.append(shape.pop(-2) if shape else 0)
        agreed = agreed or shape
        if shape != agreed or 0 in shape or 0 in sizes:
            raise ValueError(
                "factors must be matrices that are not empty, with the same number of columns "
                f"and the same batch axes, got shapes {[tuple(f.shape) for f in factors]}"
            )
        matrices.append(factor)
    return matrices, shape[:-1] + sizes, tuple(shape)


def normal_form(
    backend: Backend, weights: Array, factors: Sequence[Array], limits: Any = None
) -> tuple[Array, list[Array]]:
    """The same tensor with unit columns, and non-negative weights in descending order.

    The largest entry of each column is made real and positive in every mode but one, which takes
    the signs. All that is done only as far as the constraints in `limits`, a `FitInfo`, allow.
    """
    xp, factors, fixed_modes = backend.xp, list(factors), limits.fixed_modes if limits else ()
    restricted = limits and (limits.constraints or limits.nonnegative)
    combined = combinations(limits.constraints, limits.nonnegative) if restricted else {}
    free = [n for n in range(len(factors)) if n not in fixed_modes and n not in combined]
    free += [n for n, each in combined.items() if each.rescaling == "any"]
    signed = len(free)
    free += [n for n, each in combined.items() if each.rescaling == "positive"]
    free = sorted(free[:signed]) + free[signed:]
    if free:
        weights, factors = _with_unit_columns(backend, weights, factors, free, signed)
    else:
        for mode, each in with_carrier(combined, fixed_modes, len(factors)).items():
            if isinstance(each, Shares):
                return weights, factors
            if isinstance(each, Carrier):
                weights = weights * each.weights(factors[mode])[..., 0, :]
                factors[mode] = each.own_factor(factors[mode])
    for mode, each in combined.items():
        factor = each.filled(factors[mode])
        if each.sums_columns:
            sizes = xp.sum(factor, axis=-2)
        elif (scaled := each.scaled_columns) is not None:
            lengths = xp.linalg.vector_norm(factor, axis=-2)
            sizes = xp.where(backend.from_numpy(scaled, factor.device), 1.0, lengths)
        else:
            sizes = xp.ones_like(weights)
        weights, factors[mode] = weights * sizes, factor / nonzero_or_one(xp, sizes)[..., None, :]
    if fixed_modes or any(each.keeps_order for each in combined.values()):
        return weights, factors
    order = xp.argsort(-weights, axis=-1)
    return take_columns(xp, weights, order), [take_columns(xp, f, order) for f in factors]


def _with_unit_columns(
    backend: Backend, weights: Array, factors: list[Array], free: list[int], signed: int
) -> tuple[Array, list[Array]]:
    """Normalize the `free` modes, of which the first `signed` may change their signs."""
    xp = backend.xp
    # Dividing by the largest entry fixes the sign, and keeps the squares in range. The numbers
    # of all modes are stacked, as (modes, ..., 1, R), so that they take few calls.
    peaks = [_largest_in_columns(xp, factors[mode]) for mode in free]
    largest = xp.stack([*peaks[:signed], *map(xp.abs, peaks[signed:])])
    for mode, divisor in zip(free, xp.unstack(nonzero_or_one(xp, largest)), strict=True):
        factors[mode] = factors[mode] / divisor
    squares = xp.stack([squared_norm(backend, factors[n].mT, largest.ndim - 2) for n in free])
    lengths = xp.sqrt(xp.clip(squares, 0.5))  # only a zero column is shorter than 1
    lengths = xp.reshape(xp.astype(lengths, largest.dtype, copy=False), largest.shape)
    weights = reduce(mul, xp.unstack(xp.reshape(largest * lengths, squares.shape)), weights)
    phase, divisors = nonzero_or_one(xp, weights), list(xp.unstack(lengths))
    divisors[0] = divisors[0] * conj(xp, phase / xp.abs(phase))[..., None, :]
    for mode, divisor in zip(free, divisors, strict=True):
        factors[mode] = factors[mode] / divisor
    return xp.abs(weights), factors


def _largest_in_columns(xp: Any, x: Array) -> Array:
    return xp.take_along_axis(x, xp.argmax(xp.abs(x), axis=-2, keepdims=True), axis=-2)
