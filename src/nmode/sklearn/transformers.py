"""Transformers that turn tensor samples into the scores of a decomposition, or scale them."""

import math
from typing import Any, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils.validation import check_array, check_is_fitted

from nmode import checks
from nmode.analysis import Scaling
from nmode.analysis.refits import with_rows
from nmode.cp import cp_als
from nmode.models.tucker import TuckerTensor
from nmode.sklearn.base import TensorEstimator
from nmode.tucker import hooi


class _Decomposition(ClassNamePrefixFeaturesOutMixin, TransformerMixin, TensorEstimator):  # type: ignore[misc]
    """Gives each sample the row that it would get in the first factor of `_basis`."""

    def _hold(self, model: Any, basis: Any, sizes: np.ndarray) -> Self:
        """`sizes` are the norms of the components, so that scores are in the data's units."""
        self.model_, self.n_iter_, self._basis = model, model.info.iterations, basis
        self._sizes, self._n_features_out = sizes, len(sizes)
        return self

    def transform(self, X: Any) -> np.ndarray:
        """Return the scores of the samples, fitted to their observed entries."""
        x = self._new_data(X)
        rows = self._basis.transform(x) if not np.isnan(x).all() else np.zeros((len(x), 1))
        return np.asarray(rows * self._sizes, x.dtype)

    def inverse_transform(self, X: Any) -> np.ndarray:
        """Return the samples that these scores stand for, without holes."""
        check_is_fitted(self)
        scores = check_array(X, dtype=self._sizes.dtype)
        if scores.shape[1] != len(self._sizes):
            raise ValueError(f"X must have {len(self._sizes)} scores a row, got {scores.shape[1]}")
        rows = scores / np.where(self._sizes, self._sizes, 1)
        return self._as_given(with_rows(self._basis, rows, 0).to_dense())

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


class CP(_Decomposition):
    """Turns samples into their CP scores: the rows of the first factor, times the weights.

    Args:
        rank: The number of components.
        shape: That of one sample, if they come as the rows of a matrix.
        nonnegative, ridge, starts, seed, tol, max_iter: As in `cp_als`. Mode 0 is the samples.

    Attributes:
        model_: The fitted `CPTensor`.

    Example:
        >>> import numpy as np
        >>> from nmode.sklearn import CP
        >>> x = np.einsum("i,j,k->ijk", [1.0, 2.0, 3.0], [0.6, 0.8], [1.0, 0.0])
        >>> CP(1).fit(x).transform(2 * x[:2]).round(6)
        array([[2.],
               [4.]])
    """

    def __init__(
        self,
        rank: int = 2,
        *,
        shape: Any = None,
        nonnegative: Any = False,
        ridge: float | None = None,
        starts: int | None = None,
        seed: checks.Seed = 0,
        tol: float | None = None,
        max_iter: int = 1000,
    ) -> None:
        self.rank, self.shape, self.nonnegative, self.ridge = rank, shape, nonnegative, ridge
        self.starts, self.seed, self.tol, self.max_iter = starts, seed, tol, max_iter

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit the model. `y` is ignored."""
        options = {name: value for name, value in self.get_params().items() if name != "shape"}
        model = cp_als(self._labelled(self._training_data(X)), **options)
        return self._hold(model, model, model.weights)


class Tucker(_Decomposition):
    """Turns samples into their scores in a Tucker model.

    If the samples' mode has a rank, the scores are the rows of its factor, times the norms of the
    core's slices. If it is left whole, they are each sample's own core, flattened, as in
    multilinear PCA.

    Args:
        ranks: As in `hooi`, where mode 0 is the samples. With one rank fewer, that is left whole.
        shape: That of one sample, if they come as the rows of a matrix.
        shrinkage, seed, tol, max_iter: As in `hooi`.

    Attributes:
        model_: The fitted `TuckerTensor`.

    Example:
        >>> import numpy as np
        >>> from nmode.sklearn import Tucker
        >>> x = np.random.default_rng(0).random((10, 6, 5))
        >>> Tucker((4, 3, 2)).fit_transform(x).shape, Tucker((3, 2)).fit_transform(x).shape
        ((10, 4), (10, 6))
    """

    def __init__(
        self,
        ranks: Any = 2,
        *,
        shape: Any = None,
        shrinkage: float | None = None,
        seed: checks.Seed = 0,
        tol: float | None = None,
        max_iter: int = 200,
    ) -> None:
        self.ranks, self.shape, self.shrinkage = ranks, shape, shrinkage
        self.seed, self.tol, self.max_iter = seed, tol, max_iter

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit the model. `y` is ignored."""
        x, options = self._training_data(X), self.get_params()
        del options["shape"]
        if np.ndim(self.ranks) == 1 and len(self.ranks) == x.ndim - 1:
            options["ranks"] = (None, *self.ranks)
        model = hooi(self._labelled(x), **options)
        slices = model.core.reshape(len(model.core), -1)
        if model.factors[0] is not None:
            return self._hold(model, model, np.linalg.norm(slices, axis=1))
        count = math.prod(model.core.shape[1:])
        units = np.eye(count, dtype=x.dtype).reshape(count, *model.core.shape[1:])
        basis = TuckerTensor(units, [slices, *model.factors[1:]], info=model.info)
        return self._hold(model, basis, np.ones(count, x.dtype))


class TensorScaler(OneToOneFeatureMixin, TransformerMixin, TensorEstimator):  # type: ignore[misc]
    """`Scaling` as a step of a pipeline, so that each fold is scaled by its own training samples.

    Args:
        center: Whether to center across the samples.
        scale: The modes to scale within. Mode 0, the samples, is not among them.
        shape: That of one sample, if they come as the rows of a matrix.

    Attributes:
        scaling_: The fitted `Scaling`.

    Example:
        >>> from nmode.sklearn import TensorScaler
        >>> TensorScaler(scale=1).fit([[[0, 0]], [[4, 4]]]).transform([[[8, 2]]])
        array([[[3., 0.]]])
    """

    def __init__(self, center: bool = True, scale: Any = (), *, shape: Any = None) -> None:
        self.center, self.scale, self.shape = center, scale, shape

    def fit(self, X: Any, y: Any = None) -> Self:
        """Find the means and the scales. `y` is ignored."""
        if not isinstance(self.center, bool | np.bool):
            raise TypeError(f"center must be True or False, got {self.center!r}")
        x = self._training_data(X)
        scale = checks.modes(self.scale, x.ndim, "scale", self._labelled(x).labels.mode_names)
        if 0 in scale:
            raise ValueError("scale must not hold mode 0; scikit-learn's Normalizer scales samples")
        self.scaling_ = Scaling(x, [0] if self.center else [], scale)
        return self

    def transform(self, X: Any) -> np.ndarray:
        """Return the samples centered and scaled, in the shape in which they came."""
        x = self._new_data(X)
        return self._as_given(self.scaling_.apply(x))

    def inverse_transform(self, X: Any) -> np.ndarray:
        """Return the samples in their original units."""
        x = self._new_data(X)
        return self._as_given(self.scaling_.undo(x))
