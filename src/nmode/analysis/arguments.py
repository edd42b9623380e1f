"""The checks of models, shapes and complete arrays that the analyses share."""

import math
from typing import Any

import numpy as np

from nmode import checks
from nmode.algebra.arrays import is_complex, is_double, nonzero_or_one, working_dtype
from nmode.algebra.norms import in_range, squared_norm
from nmode.losses import Loss
from nmode.models.base import Model
from nmode.models.cp import CPTensor
from nmode.models.foreign import own_model
from nmode.models.multilinear import MultilinearModel
from nmode.operands.chunked import storage
from nmode.operands.data import read_data
from nmode_backends import Array, Backend, adopt, ready_backend

# What a few operations in a type leave of an exact zero, in units of its machine epsilon.
_ROUNDING = 16


def cp_model(model: Any, name: str = "model") -> CPTensor:
    """Return one CP model, given as such or as a `(weights, factors)` pair."""
    if isinstance(model, list | tuple) and len(model) == 2:
        model = CPTensor(*model)
    model = own_model(model)
    if not isinstance(model, CPTensor):
        raise TypeError(
            f"{name} must be a CPTensor or a (weights, factors) pair, got {type(model).__name__}"
        )
    refuse_batch(model, name)
    return model


def multilinear_model(model: Any) -> MultilinearModel:
    """Return one Tucker model, or one CP model as `cp_model` does."""
    model = own_model(model)
    if isinstance(model, list | tuple) and len(model) == 2:
        return cp_model(model)
    if not isinstance(model, MultilinearModel):
        raise TypeError(
            "model must be a CPTensor, a TuckerTensor or a (weights, factors) pair, "
            f"got {type(model).__name__}"
        )
    refuse_batch(model, "model")
    return model


def refuse_batch(model: Model, name: str) -> None:
    """Check that a model stands for one tensor."""
    if model.batch_dims:
        raise ValueError(
            f"{name} must be one model, got a batch of shape {model.shape[: model.batch_dims]}; "
            "build a model from the arrays of one item"
        )


def loss_of(model: Any) -> Loss | None:
    """The loss that a model was fitted under, or None for least squares."""
    return getattr(getattr(model, "info", None), "loss", None)


def misfit(model: Any) -> float:
    """What tells the better of two fits of one kind to the same data."""
    return float(model.info.deviance if loss_of(model) else model.info.error)


def refuse_log_odds(model: Model, name: str) -> None:
    """Check that a model's entries are in the units of its data."""
    if (loss := loss_of(model)) and loss._has_link:
        raise ValueError(
            f"{name} subtracts the model from the data, but under the {type(loss).__name__} loss "
            "its entries are not in the data's units; judge it by info.deviance or select_rank"
        )


def checked_shape(shape: Any) -> tuple[int, ...]:
    """Return the sizes of a tensor's modes."""
    sizes = checks.sequence(shape, "shape")
    return tuple(checks.integer(size, "each size in shape", 1) for size in sizes)


def loaded(x: Any, name: str) -> Any:
    """Return data in memory, after reading it if it is on disk or on Dask, and small enough."""
    if isinstance(x, np.memmap):
        return np.asarray(x)
    if not storage.is_chunked(x):
        return x
    shape = storage.known_shape(x, name)
    if math.prod(shape) > storage.HELD_ENTRIES:
        raise ValueError(
            f"this analysis reads {name} into memory, up to the limit of {storage.HELD_ENTRIES:,} "
            f"entries, got shape {shape}; pass a part, or numpy.asarray({name}) if that fits"
        )
    return storage.read_all([x], tuple(slice(0, size) for size in shape))[0]


def complete_array(
    x: Any, name: str, scaled_axes: tuple[int, ...] | None = None
) -> tuple[Backend, Array, float]:
    """Return a finite array in the widest type, scaled so that its squares are in range.

    Along `scaled_axes`, its largest magnitude is 1. The last result is the relative size of the
    rounding errors that its entries may hold.
    """
    if not ready_backend([x]):
        x = loaded(read_data(x, name).values, name)
    backend, x = adopt(x.to_dense() if isinstance(x, Model) else x)
    checks.tensor_shape(x.shape, 0, name)
    xp, wide = backend.xp, backend.widest_float(x.device)
    dtype = working_dtype(backend, x.dtype, x.device, name)
    rounding = _ROUNDING * float(xp.finfo(dtype).eps)
    if x.dtype != dtype:  # integers are exact; half precision is only stored, and so rounded once
        exact = xp.isdtype(x.dtype, ("bool", "integral"))
        rounding = _ROUNDING * xp.finfo(wide).eps if exact else max(rounding, xp.finfo(x.dtype).eps)
    wide = xp.result_type(wide, xp.complex64) if is_complex(xp, dtype) else wide
    x = xp.astype(backend.detach(x), wide, copy=False)
    if not scaled_axes:
        with np.errstate(all="ignore"):
            if in_range(backend, squared_norm(backend, x), is_double(xp, wide)):
                return backend, x, float(rounding)
    peak = xp.max(xp.abs(x), axis=scaled_axes, keepdims=True)
    if not bool(xp.all(xp.isfinite(peak))):
        index = tuple(int(indices[0]) for indices in xp.nonzero(~xp.isfinite(x)))
        raise ValueError(
            f"{name} must be complete and finite, got NaN or inf at {index}; a rank is not "
            "defined with missing entries, but select_rank can choose one"
        )
    return backend, x / nonzero_or_one(xp, peak), float(rounding)


def tolerance(rtol: Any, default: float) -> float:
    """Return the relative size up to which a singular value counts as zero."""
    return default if rtol is None else checks.non_negative(rtol, "rtol")
