"""A tensor in memory whose squared residuals count with unequal weights."""

from typing import Any

import numpy as np

from nmode.algebra.arrays import moved_to, nonzero_or_one, permute_modes, real, real_dot
from nmode.operands.dense import DenseOperand
from nmode.operands.masked import MaskedOperand
from nmode_backends import Array, Backend


class WeightedOperand(MaskedOperand):
    """Holds weights · x as its data, and the weights in place of a mask of ones and zeros.

    So its MTTKRPs and normal matrices are those of weighted least squares. Its norm is weighted.

    Args:
        weights: In the layout of `plain.data`, with zeros at its holes.
    """

    def __init__(self, plain: DenseOperand, weights: Array) -> None:
        xp, order, wide = plain.xp, len(plain.shape), plain.energy.dtype
        modes = tuple(range(-order, 0))
        counts = xp.astype(xp.count_nonzero(weights, axis=modes, keepdims=True), wide)
        means = xp.sum(real(xp, weights), axis=modes, dtype=wide, keepdims=True) / xp.clip(
            counts, 1
        )
        weights = weights / xp.astype(nonzero_or_one(xp, means), weights.dtype)
        weights = xp.astype(weights, plain.dtype)  # only now, or a light tensor's would underflow
        values = plain._gained(plain.data)
        data = plain.backend.contiguous(values * weights)
        squares = xp.sum(real_dot(xp, values, data), axis=modes[1:], dtype=wide)
        norm = xp.sqrt(nonzero_or_one(xp, squares))
        whole = DenseOperand(
            plain.backend, data, plain.order, 1 / norm, plain.scale * norm, xp.sign(squares)
        )
        super().__init__(whole, plain.backend.contiguous(weights), plain.missing)
        self.plain = plain

    @staticmethod
    def of(plain: DenseOperand, weights: Array) -> "WeightedOperand":
        """The operand for checked weights in the shape of the user's data."""
        xp = plain.xp
        weights = xp.reshape(weights, (*plain.batch, *plain.shape))
        weights = xp.where(plain.seen(), weights, 0.0) if plain.missing else weights
        return WeightedOperand(plain, permute_modes(xp, weights, plain.order))

    @property
    def unweighted(self) -> DenseOperand:
        return self.plain

    def _residual(self, block: tuple[slice, ...], fitted: Array) -> Array:
        weights = self.observed[(..., *block)]
        weighted = self._gained(self.data[(..., *block)]) - weights * fitted
        return weighted / self.xp.sqrt(nonzero_or_one(self.xp, weights))

    def take(self, items: Array) -> "WeightedOperand":
        if not self.batch:
            return self
        return WeightedOperand(self.plain.take(items), self.xp.take(self.observed, items, axis=0))


def checked_weights(backend: Backend, weights: Any, x: Array) -> Array:
    """A user's weights beside `x`, with zeros for NaN and none above 1."""
    xp, weights = backend.xp, moved_to(weights, backend, x.device)
    if backend.tracks_gradient(weights):
        raise ValueError("fits have no gradient for entry_weights; detach them")
    if not xp.isdtype(weights.dtype, ("bool", "integral", "real floating")):
        raise TypeError(f"entry_weights must be real numbers, got the type {weights.dtype}")
    weights = xp.astype(weights, backend.widest_float(x.device))
    weights = xp.where(xp.isnan(weights), 0.0, weights)
    (wrong,) = xp.nonzero(xp.reshape((weights < 0) | xp.isinf(weights), (-1,)))
    if wrong.shape[0]:
        index = tuple(map(int, np.unravel_index(int(wrong[0]), tuple(weights.shape))))
        raise ValueError(
            f"entry_weights must be finite and at least 0, got {float(weights[index])} at {index}"
        )
    return weights / nonzero_or_one(xp, xp.max(weights))
