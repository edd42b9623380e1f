"""Carries the errors on hidden entries over to the real holes.

Hidden entries lie in other slices than the holes, and their fits have less to go on. So each set
gets an expected squared error: the noise of its slices, plus the variance of the predictions there.
The folds show how many times that the real error is, and the same is assumed of the holes.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from nmode.algebra.unfolding import unfold
from nmode.analysis.hiding import empty_slices
from nmode.analysis.refits import with_rows
from nmode.models.multilinear import MultilinearModel
from nmode_backends import asarray

_EPS = float(np.finfo(float).eps)
# Neighboring residuals of real data are alike: so many tell about as much as one of white noise.
_ALIKE = 5
# A row's size is drawn towards that of the average row, as if by so many more of its elements.
_COMMON_SIZE = 0.1


def on_host(values: Any) -> np.ndarray:
    """An array as one of NumPy, in double precision."""
    host: np.ndarray = asarray(values, "numpy")
    return host.astype(np.result_type(host, np.float64), copy=False)


class Forecast(NamedTuple):
    """What to expect in the holes.

    Attributes:
        error: The root mean square of a fit's error.
        size: That of the data.
        scatter: The standard deviation of the first's logarithm, if the holes are one more fold.
    """

    error: float
    size: float
    scatter: float


def forecast(x: np.ndarray, model: Any, folds: Iterable[tuple[np.ndarray, Any]]) -> Forecast:
    """What to expect of a fit where `x` is NaN, in units of the largest entry.

    Each of `folds` is the coordinates of some hidden entries, and the fit without them.
    """
    observed, unit = ~np.isnan(x), np.nanmax(np.abs(x)) or 1
    holes, x = ~observed & ~empty_slices(observed), np.nan_to_num(x) / unit

    def squares(fit: Any) -> np.ndarray:
        """Those of the residual where `x` is observed, and of the fit in the holes."""
        return np.asarray(np.abs(x - on_host(fit.to_dense()) / unit) ** 2 + _EPS**2)

    def expected(fit: Any, level: float, seen: np.ndarray, unseen: np.ndarray) -> float:
        spread = _ALIKE * _leverage(fit, seen, unseen, unit * math.sqrt(_ALIKE * level))
        return float(level * (noise.mean(where=unseen) / noise.mean(where=seen) + spread))

    def means(fit: Any, *cells: np.ndarray) -> list[float]:
        each = squares(fit)
        return [float(each.mean(where=part)) for part in cells]

    noise, ratios, sizes = _noise(observed * squares(model), observed), [], []
    for coords, fit in folds:
        hidden = np.zeros(x.shape, bool)
        hidden[tuple(coords)] = True
        seen = observed & ~hidden
        level, error = means(fit, seen, hidden)
        ratios.append(error / expected(fit, level, seen, hidden))
        sizes.append(np.abs(x[hidden]) ** 2)
    level, filled = means(model, observed, holes)
    # The median, because a fold may run away where this fit did not.
    error = np.median(ratios) * expected(model, level, observed, holes)
    error = max(error, floor := noise.mean(where=holes))  # no fit predicts the noise
    # The fit knows best how large the missing values are, unless it errs by as much.
    typical, own = np.concatenate(sizes).mean() + _EPS**2, filled + floor
    doubt = error / (error + typical)
    size, scatter = typical**doubt * own ** (1 - doubt), np.log(ratios).std() / 2
    return Forecast(math.sqrt(error), math.sqrt(size), float(scatter))


def _noise(squares: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """The variance of each cell, as a product of one number for each of its slices."""
    noise = np.full(squares.shape, squares.sum() / seen.sum())
    for mode in 2 * [*range(squares.ndim)]:
        others = tuple(n for n in range(squares.ndim) if n != mode)
        totals, counts = (part.sum(others, keepdims=True) for part in (squares / noise, seen))
        noise *= (totals + _ALIKE) / (counts + _ALIKE)  # a slice with few entries is near average
    return noise


def _leverage(model: Any, seen: np.ndarray, unseen: np.ndarray, deviation: float) -> float:
    """The mean variance of a model's unseen values, over that of noise with this deviation.

    Each row of each factor is a Bayesian regression on the rest of the model. In directions that
    its slice does not determine, it may be as large as in the others.
    """
    total = 0.0
    for mode, factor in enumerate(model.factors if isinstance(model, MultilinearModel) else ()):
        if factor is None:
            continue
        rows, rank = on_host(factor), factor.shape[1]
        sizes = np.sqrt(np.mean(np.abs(rows) ** 2, axis=0))
        scaled = model.backend.from_numpy(np.diag(sizes), model.device, model.dtype)
        design = on_host(with_rows(model, scaled, mode).to_dense()) / deviation
        known, asked = (_grams(design, cells, mode) for cells in (seen, unseen))
        precisions, directions = np.linalg.eigh(known)
        precisions = np.where(precisions > rank * _EPS * precisions[:, -1:], precisions, 0)
        squares = np.sum(np.abs(rows / np.where(sizes, sizes, 1)) ** 2, axis=1, keepdims=True)
        determined = np.sum(precisions / (precisions + 1), axis=1, keepdims=True)
        prior = (determined + _COMMON_SIZE) / (squares + _COMMON_SIZE)
        gains = np.abs(np.sum(directions.conj() * (asked @ directions), axis=1))
        total += np.sum(gains / (precisions + prior))
    return total / np.count_nonzero(unseen)


def _grams(design: np.ndarray, cells: np.ndarray, mode: int) -> np.ndarray:
    """For each slice of `cells`, the Gram matrix of the design's slices in the True ones."""
    design, cells = unfold(design, mode, order="C"), unfold(cells, mode, order="C").astype(float)
    return np.stack([cells @ (design * row.conj()).T for row in design], axis=1)
