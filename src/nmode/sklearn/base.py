"""What the estimators share: how samples are read, and what scikit-learn is told of them."""

import math
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, validate_data

from nmode import checks
from nmode.models.labels import Labels, labels_of
from nmode.operands.data import Data, read_data

_ARRAY: dict[str, Any] = {
    "allow_nd": True,
    "ensure_all_finite": "allow-nan",
    "dtype": [np.float64, np.float32],
}


class TensorEstimator(BaseEstimator):  # type: ignore[misc]
    """An estimator whose samples are tensors.

    Attributes:
        sample_shape_: The shape of one sample.
    """

    shape: Any

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.three_d_array = True
        return tags

    def _training_data(self, x: Any, **y: Any) -> Any:
        """The samples as a tensor, with the targets if there are any. Their layout is kept."""
        self._labels = labels_of(x)
        checked = validate_data(self, _unmasked(x), **y, **_ARRAY)
        x = checked[0] if y else checked
        self._given_shape = x.shape[1:]
        self.sample_shape_ = x.shape[1:] if self.shape is None else checks.shape(self.shape)
        if math.prod(self.sample_shape_) != math.prod(x.shape[1:]):
            raise ValueError(f"shape must fold samples of shape {x.shape[1:]}, got {self.shape}")
        x = x.reshape(len(x), *self.sample_shape_)
        return (x, checked[1]) if y else x

    def _new_data(self, x: Any) -> np.ndarray:
        """Further samples as a tensor. Labelled ones are matched to the training data."""
        check_is_fitted(self)
        if any(labels_of(x)):
            x = read_data(x, "X", None, Data(None, self._labels), 0).values
        x = validate_data(self, _unmasked(x), reset=False, **_ARRAY)
        if x.shape[1:] != self._given_shape:
            raise ValueError(f"X must have samples of shape {self._given_shape}, got {x.shape[1:]}")
        return np.asarray(x.reshape(len(x), *self.sample_shape_))

    def _labelled(self, x: np.ndarray) -> Data:
        """Training data with its labels, unless its rows were folded."""
        return Data(x, self._labels if x.shape[1:] == self._given_shape else Labels())

    def _as_given(self, x: np.ndarray) -> np.ndarray:
        return x.reshape(len(x), *self._given_shape)


def _unmasked(x: Any) -> Any:
    """scikit-learn would drop a mask."""
    return np.ma.filled(x.astype(float), np.nan) if isinstance(x, np.ma.MaskedArray) else x
