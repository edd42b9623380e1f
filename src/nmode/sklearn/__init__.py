"""Estimators for scikit-learn (the `sklearn` extra).

They take NumPy arrays with the samples along the first axis, and NaN for holes. A matrix with
one row for each sample works too, if `shape` says how to fold a row.
"""

from nmode.sklearn.npls import NPLS
from nmode.sklearn.transformers import CP, TensorScaler, Tucker

__all__ = ["CP", "NPLS", "TensorScaler", "Tucker"]
