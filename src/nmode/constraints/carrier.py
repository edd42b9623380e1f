"""Where the weights go if constraints fix the scale of every fitted factor.

A fit's factors carry the weights. So one of them stands for a factor that meets its constraints,
times a weight for each column. Its known values or its row sums tell those weights again.
In unmixing they are not fitted but held.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from nmode.algebra.arrays import nonzero_or_one
from nmode.constraints.combination import Combination
from nmode.constraints.hard import Known, NonNegative, Simplex, Summed
from nmode_backends import Array, backend_of

# A Newton step leaves at least this share of a number that must stay positive.
_LEAST_SHARE, _MOST_STEPS = 0.5, 20


class Carrier(Combination):
    """The factors whose columns are multiples of those of one that meets `own`."""

    def __init__(self, own: Combination, signed: bool) -> None:
        super().__init__(own.parts)
        self.own, self.rescaling = own, "any" if signed else "positive"

    def weights(self, factor: Array) -> Array:
        """The multiples (..., 1, R), none of which is zero."""
        backend = backend_of(factor)
        xp, like = backend.xp, (factor.device, factor.dtype)
        if self.sums_rows:
            return backend.from_numpy(1 / row_sum_gains(backend.to_numpy(factor)), *like)
        if Summed() in self.parts:
            return nonzero_or_one(xp, xp.sum(xp.abs(factor), axis=-2, keepdims=True))
        values = self.known_values
        signs = backend.from_numpy(np.sign(values), *like)
        sizes = backend.from_numpy(np.abs(values).sum(axis=0), *like)
        found = xp.sum(signs * factor, axis=-2, keepdims=True) / nonzero_or_one(xp, sizes)
        return nonzero_or_one(xp, found if self.rescaling == "any" else xp.abs(found))

    def scaled_part(self, factor: Array) -> Array:
        """What must change with the weights: the known entries, if nothing ties others to them."""
        if not all(isinstance(part, Known | NonNegative) for part in self.parts):
            return factor
        return factor * backend_of(factor).from_numpy(
            self.known_values != 0, factor.device, factor.dtype
        )

    def prox(self, factor: Array, curvature: Array, sizes: Array = None) -> Array:
        weights = self.weights(factor)
        return weights * self.own.prox(factor / weights, curvature)

    def own_factor(self, factor: Array) -> Array:
        """The factor without its weights."""
        xp = backend_of(factor).xp
        return self.own.prox(factor / self.weights(factor), xp.ones_like(factor[..., :1, :1]))


class Shares(Carrier):
    """Rows that sum to 1, times weights (..., 1, R) that are `held`, in the units of the fit."""

    def __init__(self, own: Combination, held: Array = 1.0) -> None:
        super().__init__(own, signed=False)
        self.held = held

    def weights(self, factor: Array) -> Array:
        return self.held


def row_sum_gains(factor: np.ndarray) -> np.ndarray:
    """Positive multiples (..., 1, R) of the columns, with which the rows sum most nearly to 1.

    They stay as nearly equal as the rows allow: the worse the sums can be met, the more so.
    """
    factor, eps = np.abs(np.nan_to_num(factor.astype(float))), np.finfo(factor.dtype).eps
    sums = factor.sum(axis=-1, keepdims=True).mean(axis=-2, keepdims=True)
    gains = np.ones_like(factor[..., :1, :]) / np.where(sums > 0, sums, 1)
    for _ in range(_MOST_STEPS):
        left, values, right = np.linalg.svd(factor * gains, full_matrices=False)
        misses = 1 - gains @ factor.mT
        explained, values = misses @ left, values[..., None, :]
        doubt = np.sum((misses - explained @ left.mT) ** 2 + (10 * eps) ** 2, -1, keepdims=True)
        ratios = 1 + (explained * values / (values**2 + doubt)) @ right
        gains = gains * np.maximum(ratios, _LEAST_SHARE)
        if np.all(np.abs(ratios - 1) < 1 - _LEAST_SHARE):
            break
    return np.asarray(gains)


def with_carrier(
    combined: Mapping[int, Combination], fixed: Sequence[int], ndim: int
) -> dict[int, Combination]:
    """The constraints of the fitted modes, of which one is a `Carrier` if none may be rescaled."""
    free = [n for n in range(ndim) if n not in fixed]
    shares = [n for n, each in combined.items() if each.sums_rows]
    known = [n for n, each in combined.items() if each.scaled_columns is not None]
    if 0 < len(shares) < ndim == len({*shares, *known, *fixed}):  # the user has given the units
        return {**combined, shares[0]: Shares(combined[shares[0]])}
    if not all(n in combined and combined[n].rescaling == "none" for n in free):
        return dict(combined)
    summing = [n for n in free if any(isinstance(p, Simplex) for p in combined[n].parts)]
    if not (known or summing):
        raise ValueError(
            "constraints of your own fix the scale of every fitted mode, so none can carry the "
            "weights; leave one mode without them, or give one a rescaling of 'positive'"
        )
    parts = (part for n in free for part in combined[n].parts if part not in combined[n].known)
    signed, mode = all(part.rescaling == "any" for part in parts), (summing or known)[0]
    return {**combined, mode: Carrier(combined[mode], signed)}
