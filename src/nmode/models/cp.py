"""The CP model: a weighted sum of rank-one tensors."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from nmode import checks
from nmode.algebra.arrays import nonzero_or_one
from nmode.algebra.norms import safe_norm
from nmode.algebra.products import row_khatri_rao
from nmode.models.base import Model, fit_rows, take_ranges
from nmode.models.info import FitInfo
from nmode_backends import Array, Backend, common_backend


class CPTensor(Model):
    """The tensor sum_r weights[r] * factors[0][:, r] o ... o factors[-1][:, r]."""

    weights: Array
    factors: tuple[Array, ...]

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
        backend, arrays = common_backend(factors if weights is None else [*factors, weights])
        factors = [f[:, None] if f.ndim == 1 else f for f in arrays[: len(factors)]]
        first = factors[0]
        weights = backend.xp.ones_like(first[..., 0, :]) if weights is None else arrays[-1]
        batch = tuple(first.shape[:-2])
        self._freeze(
            (*batch, *(factor.shape[-2] for factor in factors)),
            mode_names,
            mode_labels,
            weights=weights,
            factors=tuple(factors),
            batch_dims=len(batch),
            info=info,
        )

    @property
    def rank(self) -> int:
        """The number of components."""
        return int(self.weights.shape[-1])

    @property
    def _first_array(self) -> Array:
        return self.factors[0]

    def _map(self, function: Callable[[Array], Array]) -> "CPTensor":
        return CPTensor(
            function(self.weights),
            [function(factor) for factor in self.factors],
            info=self.info,
            mode_names=self.mode_names,
            mode_labels=self.mode_labels,
        )

    def section(self, ranges: Sequence[range]) -> "CPTensor":
        xp, batch, spans = self.backend.xp, ranges[: self.batch_dims], ranges[self.batch_dims :]
        return CPTensor(
            take_ranges(xp, self.weights, batch),
            [take_ranges(xp, f, [*batch, s]) for f, s in zip(self.factors, spans, strict=True)],
        )

    def transpose(self, order: Sequence[int]) -> "CPTensor":
        """The model with its modes in another order."""
        return CPTensor(self.weights, [self.factors[mode] for mode in order])

    def _dense(self) -> Array:
        xp, sizes = self.backend.xp, self.shape[self.batch_dims :]
        rows = [factor.mT for factor in self.factors]
        half = min(range(len(sizes)), key=lambda n: math.prod(sizes[:n]) + math.prod(sizes[n:]))
        left = row_khatri_rao(xp, [self.weights[..., None], *rows[:half]])
        return xp.reshape(xp.matmul(left.mT, row_khatri_rao(xp, rows[half:])), self.shape)

    def entries(self, coords: Any) -> Array:
        xp, terms = self.backend.xp, self.weights[..., None, :]
        for mode, factor in enumerate(self.factors):
            terms = terms * xp.take(factor, coords[mode, :], axis=-2)
        return xp.sum(terms, axis=-1)

    def transform(self, x_new: Any, mode: int = 0, *, mask: Any = None) -> Array:
        """Return the rows that new slices along `mode` get in that mode's factor."""
        return fit_rows(self, x_new, mode, mask)


def normal_form(
    backend: Backend, weights: Array, factors: Sequence[Array], fixed_modes: Sequence[int] = ()
) -> tuple[Array, list[Array]]:
    """The same tensor with unit columns, and non-negative weights in descending order.

    In every mode but the first, the largest entry of each column is made real and positive.
    The factors of `fixed_modes` are returned as they are, so then components keep their order.
    """
    xp, factors = backend.xp, list(factors)
    first, *others = [mode for mode in range(len(factors)) if mode not in fixed_modes]
    weights = xp.astype(weights, factors[0].dtype)
    for mode in (first, *others):
        rows = factors[mode].mT
        divisor = safe_norm(backend, rows, rows.ndim - 1)
        if mode != first:
            largest = xp.argmax(xp.abs(rows), axis=-1, keepdims=True)
            peak = nonzero_or_one(xp, xp.take_along_axis(rows, largest, axis=-1)[..., 0])
            divisor = divisor * (peak / xp.abs(peak))
        weights = weights * divisor
        factors[mode] = factors[mode] / nonzero_or_one(xp, divisor)[..., None, :]
    phase = nonzero_or_one(xp, weights)
    factors[first] = factors[first] * (phase / xp.abs(phase))[..., None, :]
    weights = xp.abs(weights)
    if fixed_modes:
        return weights, factors
    order = xp.argsort(-weights, axis=-1)
    return xp.take_along_axis(weights, order, axis=-1), [
        xp.take_along_axis(factor, xp.broadcast_to(order[..., None, :], factor.shape), axis=-1)
        for factor in factors
    ]
