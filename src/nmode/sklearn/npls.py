"""N-PLS: partial least squares regression whose weights are rank-one tensors."""

import math
from functools import reduce
from typing import Any, Self

import numpy as np
from sklearn.base import (
    ClassNamePrefixFeaturesOutMixin,
    MultiOutputMixin,
    RegressorMixin,
    TransformerMixin,
)

from nmode import checks
from nmode.sklearn.base import TensorEstimator


class NPLS(
    ClassNamePrefixFeaturesOutMixin,  # type: ignore[misc]
    TransformerMixin,  # type: ignore[misc]
    MultiOutputMixin,  # type: ignore[misc]
    RegressorMixin,  # type: ignore[misc]
    TensorEstimator,
):
    """Multilinear partial least squares regression (Bro 1996).

    Each component has unit weights w = w_1 ∘ w_2 ∘ … and q that give the scores t = X w and
    u = Y q the greatest covariance. Then t ∘ w is taken from X, and the regression of u on all
    scores so far from Y. Both are centered. With holes, scores and covariances come from the
    observed entries, as in NIPALS.

    Args:
        n_components: The number of components.
        shape: That of one sample, if they come as the rows of a matrix.
        tol: The change of q at which a component is settled. For one target that is after two
            iterations, which find w exactly if the samples are matrices, and else nearly.
        max_iter: The most iterations for each component.

    Attributes:
        x_weights_: For each mode of a sample, a matrix with one column for each component.
        y_weights_: The same for the targets.
        x_scores_: The scores of the training samples.
        n_iter_: The most iterations that a component took.

    Example:
        >>> import numpy as np
        >>> from nmode.sklearn import NPLS
        >>> x = np.einsum("i,j,k->ijk", [1.0, 2.0, 3.0], [1.0, 2.0], [3.0, 4.0])
        >>> NPLS(1).fit(x, [10, 20, 30]).predict(2 * x).round(6)
        array([20., 40., 60.])
    """

    def __init__(
        self, n_components: int = 2, *, shape: Any = None, tol: float = 1e-9, max_iter: int = 100
    ) -> None:
        self.n_components, self.shape, self.tol, self.max_iter = n_components, shape, tol, max_iter

    def fit(self, X: Any, y: Any) -> Self:
        """Find the components. `y` has a number or a row of numbers for each sample."""
        count = checks.integer(self.n_components, "n_components", 1)
        stopping = (
            checks.non_negative(self.tol, "tol"),
            checks.integer(self.max_iter, "max_iter", 1),
        )
        x, y = self._training_data(X, y=y, multi_output=True, y_numeric=True)
        checks.dense_size((count, max(x[0].size, count)), "the weights")
        self._x_mean, self._y_mean = _observed_mean(x.reshape(len(x), -1)), y.mean(axis=0)
        left = (y - self._y_mean).reshape(len(y), -1).astype(x.dtype)
        rest = _Deflated(x, self._x_mean, count)
        vectors = [np.zeros((size, count), x.dtype) for size in (left.shape[1], *x.shape[1:])]
        self._coefficients, self.n_iter_ = np.zeros((count, left.shape[1]), x.dtype), 0
        rounding = 0.0
        for r in range(count):
            covariances = rest.covariances(left)
            rounding = rounding or 100 * np.finfo(x.dtype).eps * np.abs(covariances).max()
            if np.abs(covariances).max() <= rounding:  # nothing is left to explain
                break
            covariances = covariances.reshape(-1, *x.shape[1:]) / np.abs(covariances).max()
            (q, *weights), steps = _rank_one(covariances, *stopping)
            scores = rest.remove(reduce(np.multiply.outer, weights).ravel())
            slopes = np.outer(np.linalg.lstsq(scores, left @ q)[0], q)
            self._coefficients[: r + 1] += slopes
            left = left - scores @ slopes
            for matrix, vector in zip(vectors, (q, *weights), strict=True):
                matrix[:, r] = vector
            self.n_iter_ = max(self.n_iter_, steps)
        self.y_weights_, *self.x_weights_ = vectors
        self.x_scores_, self._weights, self._n_features_out = rest.scores, rest.weights, count
        return self

    def transform(self, X: Any) -> np.ndarray:
        """Return the scores of the samples."""
        return self._scores(X)

    def predict(self, X: Any) -> np.ndarray:
        """Return the targets of the samples."""
        centered = self._scores(X) @ self._coefficients
        return np.asarray(centered.reshape(-1, *np.shape(self._y_mean)) + self._y_mean)

    def _scores(self, X: Any) -> np.ndarray:
        rest = _Deflated(self._new_data(X), self._x_mean, len(self._weights))
        for weights in self._weights:
            rest.remove(weights)
        return rest.scores

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.regressor_tags.poor_score = True  # as for any PLS with few components
        return tags


def _observed_mean(x: np.ndarray) -> np.ndarray:
    """The mean of each column, or NaN if nothing of it is observed."""
    mean: np.ndarray = x.mean(axis=0, dtype=np.float64)
    if (holed := np.isnan(mean)).any():
        part = x[:, holed]
        with np.errstate(invalid="ignore"):
            mean[holed] = np.nansum(part, 0, np.float64) / np.sum(~np.isnan(part), axis=0)
    return mean.astype(x.dtype)


class _Deflated:
    """The centered, unfolded samples minus the components so far, which is never built."""

    def __init__(self, x: np.ndarray, mean: np.ndarray, count: int) -> None:
        self.x, self.seen = x.reshape(len(x), -1) - mean, None
        if (holes := np.isnan(self.x)).any():
            self.x[holes], self.seen = 0, (~holes).astype(self.x.dtype)
        self.scores = np.zeros((len(x), count), self.x.dtype)
        self.weights, self.done = np.zeros((count, len(mean)), self.x.dtype), 0

    def covariances(self, y: np.ndarray) -> np.ndarray:
        """Yᵀ X over the number of observed samples, for each entry."""
        scores, weights = self.scores[:, : self.done], self.weights[: self.done]
        if self.seen is None:
            return np.asarray((y.T @ self.x - (y.T @ scores) @ weights) / len(y))
        pairs = (y.T[:, None, :] * scores.T).reshape(-1, len(y))
        sums = (pairs @ self.seen).reshape(y.shape[1], *weights.shape)
        removed = np.einsum("mrp,rp->mp", sums, weights)
        return np.asarray((y.T @ self.x - removed) / np.maximum(self.seen.sum(axis=0), 1))

    def remove(self, w: np.ndarray) -> np.ndarray:
        """Take out the least-squares multiple of unit weights; return all scores so far."""
        self.weights[self.done], known = w, slice(self.done + 1)
        weights = self.weights[known]
        overlaps = (weights @ w)[None] if self.seen is None else self.seen @ (weights * w).T
        products = self.x @ w - np.sum(self.scores[:, known] * overlaps, axis=1)
        self.scores[:, self.done] = products / np.where(overlaps[:, -1], overlaps[:, -1], 1)
        self.done += 1
        return self.scores[:, known]


def _rank_one(z: np.ndarray, tol: float, max_iter: int) -> tuple[list[np.ndarray], int]:
    """The unit vectors of a rank-one fit by the power method, and its number of iterations.

    It starts from the singular vectors of the first target's slice, which for one target and
    matrix samples are the answer.
    """
    first = np.flatnonzero(z.reshape(len(z), -1).any(axis=1))[0]
    vectors = [(np.arange(len(z)) == first).astype(z.dtype), np.zeros(0)]
    vectors += [_leading_vector(z[first], mode) for mode in range(1, z.ndim - 1)]
    tol, steps, change = max(tol, 10 * float(np.finfo(z.dtype).eps)), 0, math.inf
    while change > tol and steps < max_iter:
        before, steps = vectors[0], steps + 1
        for mode in (*range(1, z.ndim), 0):
            vectors[mode] = _unit(_contracted(z, vectors, mode))
        change = np.abs(vectors[0] - before).max() if steps > 1 else math.inf
    return vectors, steps


def _leading_vector(z: np.ndarray, mode: int) -> np.ndarray:
    matrix = np.moveaxis(z, mode, 0).reshape(z.shape[mode], -1)
    if len(matrix) <= matrix.shape[1]:
        return np.asarray(np.linalg.eigh(matrix @ matrix.T)[1][:, -1])
    return _unit(matrix @ np.linalg.eigh(matrix.T @ matrix)[1][:, -1])


def _contracted(z: np.ndarray, vectors: list[np.ndarray], mode: int) -> np.ndarray:
    """The tensor times the vectors of all other modes."""
    for vector in vectors[:mode]:
        z = vector @ z.reshape(len(vector), -1)
    for vector in vectors[:mode:-1]:
        z = z.reshape(-1, len(vector)) @ vector
    return z


def _unit(vector: np.ndarray) -> np.ndarray:
    unit: np.ndarray = vector / (math.sqrt(vector @ vector) or 1)
    return unit
