"""Turns whatever a user passes as data into an operand."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from nmode import checks
from nmode.algebra.arrays import is_complex
from nmode.models.base import Model
from nmode.models.labels import Labels
from nmode.notices import warn
from nmode.operands.base import Operand
from nmode.operands.chunked import chunked_operand, storage
from nmode.operands.coo.coordinates import spread_rows
from nmode.operands.coo.tensor import SparseTensor
from nmode.operands.data import Data, read_data, spread_over
from nmode.operands.dense import DenseOperand, dense_operand
from nmode.operands.in_memory import checked_mask, cleaned_operand
from nmode.operands.sparse import SparseOperand, sparse_operand
from nmode.operands.weighted import WeightedOperand, checked_weights
from nmode.progress import Progress
from nmode_backends import Array, adopt, backend_of, ready_backend

Fitter = TypeVar("Fitter", bound=Callable[..., Any])


def untraced(fit: Fitter) -> Fitter:
    """Make a fit run as plain Python, between the graphs of a compiled function."""

    @functools.wraps(fit)
    def call(x: Any, *arguments: Any, **options: Any) -> Any:
        return backend_of(x).eagerly(fit)(x, *arguments, **options)

    return cast(Fitter, call)


class Intake(NamedTuple):
    """The data of a fit.

    Attributes:
        batch_shape: The user's batch axes, which the operand holds as one.
        tracked: The user's array if the model must carry a gradient back to it, else None.
        kept: For each mode that was `compacted`: its number, the indices kept, and its size.
    """

    operand: Operand
    batch_shape: tuple[int, ...]
    labels: Labels
    tracked: Array | None = None
    kept: Sequence[tuple[int, Array, int]] = ()

    def compacted(self, least: Sequence[int | None]) -> "Intake":
        """The data without the empty slices of long sparse modes, whose factor rows are zero."""
        if not isinstance(self.operand, SparseOperand) or self.operand.missing:
            return self
        (operand, kept), shape = self.operand.compacted(least), self.operand.shape
        return self._replace(operand=operand, kept=[(n, kept[n], shape[n]) for n in kept])

    def with_all_rows(self, factors: Sequence[Array]) -> list[Array]:
        """The factors of `compacted` data as those of the user's."""
        factors = list(factors)
        for mode, rows, size in self.kept:
            factors[mode] = spread_rows(self.operand.backend, factors[mode], rows, size)
        return factors


def take_in(
    x: Any, progress: Progress, mask: Any = None, batch_dims: Any = 0, keep_graph: bool = False
) -> Intake:
    """Check `x`, and choose its operand, which is outside any graph unless `keep_graph`."""
    labels, masks = Labels(), []
    if mask is not None or not ready_backend((x,)):
        x, labels, mask = read_data(x, "x", mask)
        masks = [] if mask is None else [mask]
        if isinstance(x, SparseTensor):
            return Intake(sparse_operand(x, mask, batch_dims), (), labels)
        if storage.is_chunked(x):
            operand = chunked_operand(x, masks, batch_dims, progress)
            return Intake(operand, tuple(x.shape[:batch_dims]), labels)
        if isinstance(x, Model):
            raise TypeError(f"x must be an array, got a {type(x).__name__}; pass x.to_dense()")
        x, masks = storage.unmasked([x, *masks])
    backend, x = adopt(x)
    batch_dims = checks.tensor_shape(x.shape, batch_dims)
    tracked, x = x if backend.tracks_gradient(x) else None, x if keep_graph else backend.detach(x)
    with backend.computing(x.device):
        plain = None if masks else dense_operand(backend, x, batch_dims)
        operand = plain or cleaned_operand(backend, x, masks, batch_dims)
    return Intake(operand, tuple(x.shape[:batch_dims]), labels, tracked)


def take_weighted(x: Any, progress: Progress, mask: Any, weights: Any, batch_dims: Any) -> Intake:
    """`take_in` for a fit that has `entry_weights`, which may be None."""
    if weights is None:
        return take_in(x, progress, mask, batch_dims)
    values, labels, mask = read_data(x, "x", mask)
    if isinstance(values, Model) or storage.is_chunked(values):
        kind = type(values).__name__
        raise TypeError(f"entry_weights needs x as a dense array in memory, got a {kind}")
    backend, array = adopt(values.data if np.ma.isMaskedArray(values) else values)
    weights = [weights] if np.isscalar(weights) else weights
    with backend.computing(array.device):
        weights = spread_over(array, labels, weights, "x", "entry_weights")
        weights = checked_weights(backend, weights, array)
        if mask is not None:
            weights = weights * backend.xp.astype(checked_mask(backend, mask, array), weights.dtype)
        intake = take_in(Data(values, labels, weights > 0), progress, None, batch_dims)
        operand = WeightedOperand.of(cast(DenseOperand, intake.operand), weights)
    return intake._replace(operand=operand)


def warn_of_unobserved(slices: Any, modes: Any = None) -> None:
    """Name the slices, from `Operand.unobserved_slices`, about which the data says nothing."""
    for mode, unobserved in enumerate(slices):
        indices = np.unique(np.nonzero(unobserved)[-1]).tolist()
        if indices and (modes is None or mode in modes):
            more = f" and {len(indices) - 10} more" if len(indices) > 10 else ""
            warn(
                f"nothing is observed in slice {', '.join(map(str, indices[:10]))}{more} of mode "
                f"{mode}, so the factor's row for it is zero, unless constraints set it"
            )


def take_new_slices(model: Model, x_new: Any, mode: int, mask: Any) -> Operand:
    """The operand of data for `transform`, which keeps its graph."""
    axis = model.batch_dims + mode
    data = read_data(x_new, "x_new", mask, model, axis)
    values = data.values if hasattr(data.values, "shape") else adopt(data.values)[1]
    checks.new_slices(values.shape, model.shape, axis, "x_new")
    progress = Progress("transform", None, show=False)
    operand = take_in(data, progress, None, model.batch_dims, keep_graph=True).operand
    if is_complex(model.backend.xp, model.dtype) and not is_complex(operand.xp, operand.dtype):
        raise TypeError("the model is complex and x_new is real; convert x_new to complex")
    warn_of_unobserved(operand.unobserved_slices(), [mode])
    return operand
