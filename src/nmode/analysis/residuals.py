"""What any model leaves of its data."""

import math
import warnings
from typing import Any

from nmode.analysis.subsets import Dataset
from nmode.cp import cp_als
from nmode.measures import norm
from nmode.operands.coo.tensor import SparseTensor

# A residual has structure if one more component explains this many times what it would of noise.
_ABOVE_NOISE = 2.0


def _zero_filled(data: Dataset, model: Any = None) -> Any:
    """The data minus a model, with zeros in its holes."""
    x = data.values
    if data.is_sparse and x.fill_value:
        values = x.values if model is None else x.values - model.entries(x.coords)
        return SparseTensor(x.coords, values, x.shape)
    x, xp = data.dense().values, data.backend.xp
    return xp.where(
        xp.isnan(x), 0, x if model is None else x - xp.astype(model.to_dense(), x.dtype)
    )


def relative_error(data: Dataset, model: Any) -> float:
    """The error on the observed entries, as the fit reported it if it did."""
    if isinstance(error := getattr(model.info, "error", None), float):
        return error
    return float(norm(_zero_filled(data, model))) / (float(norm(_zero_filled(data))) or 1)


def leaves_structure(data: Dataset, model: Any) -> bool:
    """Whether the residual has a component that noise would not have.

    Of unit Gaussian noise, a rank-one tensor explains at most about (Σ √I_n)² in squares.
    """
    residual = _zero_filled(data, model)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        explained = 1 - relative_error(data, cp_als(residual, 1, tol=1e-4, progress=False)) ** 2
    return explained > _ABOVE_NOISE * sum(map(math.sqrt, data.shape)) ** 2 / math.prod(data.shape)
