"""Centering across modes and scaling within them, in the ways that keep a tensor multilinear."""

import math
from typing import Any

from nmode import checks
from nmode.algebra.arrays import nonzero_or_one
from nmode.analysis.subsets import Dataset, are_others
from nmode.models.base import Model
from nmode.models.foreign import own_model
from nmode.models.labels import Labels, labels_of, same_labels
from nmode.operands.coo.tensor import SparseTensor, as_sparse
from nmode.operands.data import Data, read_data
from nmode.operands.frames import is_frame
from nmode_backends import Array, asarray, backend_of

# With holes or several modes the steps disturb each other, and are repeated until none does.
_MAX_ROUNDS = 200


class Scaling:
    """The centering and scaling of a tensor, which can be applied to new samples and undone.

    Centering across a mode subtracts the mean of each fiber along it. Scaling within a mode
    divides each of its slices by its root mean square, after centering. Unlike scaling each entry,
    both keep a CP or Tucker structure (Bro and Smilde 2003). Holes are ignored, and stay holes.
    A mode that is named in both is scaled before it is centered across.

    Args:
        x: The data that the means and scales come from: dense, sparse or labelled.
        center: The modes to center across, by number or by name; usually that of the samples.
        scale: The modes to scale within; usually those whose slices have different units.
        mask: True where `x` is observed.

    Attributes:
        scales: For each mode in `scale`, the divisors, which broadcast against the data.
        offsets: For each mode in `center`, what is then subtracted; NaN if nothing was observed.

    Example:
        >>> import numpy as np, nmode
        >>> scaling = nmode.Scaling([[1, 100], [3, 300], [np.nan, 200]], center=0)
        >>> scaling.apply([[4, 400]])
        array([[  2., 200.]])
    """

    def __init__(self, x: Any, center: Any = (), scale: Any = (), *, mask: Any = None) -> None:
        data = Dataset.read(x, mask).dense()
        self._shape, self._labels = data.shape, data.labels
        self.center = checks.modes(center, len(data.shape), "center", data.labels.mode_names)
        self.scale = checks.modes(scale, len(data.shape), "scale", data.labels.mode_names)
        self.scales, self.offsets = _estimated(data.values, self.center, self.scale)

    def __repr__(self) -> str:
        return f"Scaling(shape={self._shape}, center={self.center}, scale={self.scale})"

    def apply(self, x: Any, *, mask: Any = None) -> Any:
        """Return the data centered and scaled, as the kind of array that it was.

        `x` may hold new slices along one mode. Means and scales that belong to single slices of
        that mode are then taken from `x` itself, and all others from the original data.
        """
        data, new = self._matched(x, mask)
        scales, offsets = self._beside(data.values)
        if new is None or not self._varies_along(new):
            return _like(x, _scaled(data.values, scales, offsets), data.labels, self.center)
        scales = {n: part for n, part in scales.items() if n != new}
        offsets = {n: part for n, part in offsets.items() if n == new}
        own_center, own_scale = set(self.center) - {new}, set(self.scale) & {new}
        found = _estimated(data.values, own_center, own_scale, scales, offsets)
        return _like(x, _scaled(data.values, *found), data.labels, self.center)

    def undo(self, y: Any) -> Any:
        """Return scaled data in the original units. A model gives an array, as `to_dense` does."""
        y = own_model(y)
        is_model = isinstance(y, Model) and not isinstance(y, SparseTensor)
        data, new = self._matched(Data(y.to_dense(), labels_of(y)) if is_model else y, None)
        if new is not None and self._varies_along(new):
            raise ValueError(
                f"this scaling has means or scales for each slice of mode {new}, and so cannot be "
                "undone for new ones; make a Scaling of those"
            )
        scales, offsets = self._beside(data.values)
        values = sum(offsets.values(), start=data.values) * math.prod(scales.values())
        return values if is_model else _like(y, values, data.labels, self.center)

    def _varies_along(self, mode: int) -> bool:
        return mode in self.scale or any(n != mode for n in self.center)

    def _beside(self, x: Array) -> list[dict[int, Array]]:
        backend = backend_of(x)
        return [
            {n: asarray(part, backend, device=x.device, dtype=x.dtype) for n, part in parts.items()}
            for parts in (self.scales, self.offsets)
        ]

    def _matched(self, x: Any, mask: Any) -> tuple[Dataset, int | None]:
        """The data in the order of the original, and the mode along which its slices are new."""
        data, names = read_data(x, "x", mask), self._labels.mode_names
        data = read_data(data, "x", None, Data(None, Labels(names)))
        shape = Dataset.read(data).shape
        own, known = (
            part.mode_labels or [None] * len(shape) for part in (data.labels, self._labels)
        )
        if len(shape) == len(self._shape):
            pairs = zip(shape, self._shape, own, known, strict=True)
            new = [n for n, (a, b, *labels) in enumerate(pairs) if a != b or are_others(*labels)]
        if len(shape) != len(self._shape) or len(new) > 1:
            raise ValueError(
                f"x must have the shape {self._shape} and the labels of the original data, but "
                f"for new slices along one mode, got shape {shape}"
            )
        mode = new[0] if new else None
        return Dataset.read(
            read_data(data, "x", None, Data(None, self._labels), mode)
        ).dense(), mode


def _scaled(x: Array, scales: dict[int, Array], offsets: dict[int, Array]) -> Array:
    return x / math.prod(scales.values()) - sum(offsets.values())


def _mean(x: Array, axes: tuple[int, ...]) -> Array:
    """The mean of the observed entries, or NaN."""
    backend = backend_of(x)
    xp, holes, wide = backend.xp, backend.xp.isnan(x), backend.widest_float(x.device)
    total = xp.sum(xp.where(holes, 0, x), axis=axes, keepdims=True, dtype=xp.result_type(x, wide))
    count = xp.astype(xp.count_nonzero(~holes, axis=axes, keepdims=True), wide)
    return xp.astype(total / xp.where(count == 0, math.nan, count), x.dtype)


def _estimated(
    x: Array, center: Any, scale: Any, known_scales: Any = None, known_offsets: Any = None
) -> tuple[dict[int, Array], dict[int, Array]]:
    """Scales and offsets for these modes, beside those that are known."""
    xp = backend_of(x).xp
    scales, offsets = dict(known_scales or {}), dict(known_offsets or {})
    eps = float(xp.finfo(x.dtype).eps)
    for _ in range(_MAX_ROUNDS):
        change = 0.0
        for mode in center:
            y = _scaled(x, scales, offsets)
            step = _mean(y, (mode,))
            offsets[mode] = offsets.get(mode, 0) + step
            change = max(change, _peak(step) / (_peak(y) or 1))
        for mode in scale:
            step = _slice_sizes(x, scales, offsets, mode, 16 * eps)
            scales[mode] = scales.get(mode, 1) * step
            offsets |= {n: offsets[n] / step for n in center if n != mode}
            change = max(change, _peak(step - 1))
        if change < eps**0.7:
            break
    return scales, offsets


def _slice_sizes(x: Array, scales: Any, offsets: Any, mode: int, rounding: float) -> Array:
    """The root mean square of each scaled slice; 1 if centering leaves only rounding of it."""
    xp, others = backend_of(x).xp, tuple(n for n in range(x.ndim) if n != mode)
    if mode in offsets:
        offsets = _estimated(x, set(offsets) - {mode}, (), scales)[1]
    whole = xp.abs(_scaled(x, scales, {}))
    peaks = nonzero_or_one(xp, xp.max(xp.where(xp.isnan(x), 0, whole), axis=others, keepdims=True))
    sizes = xp.sqrt(_mean((xp.abs(_scaled(x, scales, offsets)) / peaks) ** 2, others))
    return xp.where(sizes > rounding, sizes * peaks, 1)


def _peak(x: Array) -> float:
    xp = backend_of(x).xp
    return float(xp.max(xp.where(xp.isnan(x), 0, xp.abs(x))))


def _like(given: Any, values: Array, labels: Labels, center: Any) -> Any:
    """Values with their labels, in the kind of container that the user gave."""
    if hasattr(given, "dims") and hasattr(given, "isel"):  # xarray's, with its further coordinates
        given = given.transpose(*labels.mode_names or ())
        old = labels_of(given).mode_labels or ()
        parts: Any = zip(given.dims, labels.mode_labels or (), old, strict=False)
        moved = {n: new for n, new, own in parts if new is not None and not same_labels(new, own)}
        return given.reindex(moved).copy(data=values)
    if is_frame(given) and hasattr(given, "reindex") and labels.mode_labels:  # pandas'
        frame = given.reindex(index=labels.mode_labels[0], columns=labels.mode_labels[1])
        return type(given)(values, frame.index, frame.columns)
    sparse = as_sparse(given)
    if sparse is None and not any(labels):
        return values
    xp = backend_of(values).xp
    has_zeros = sparse is not None and not sparse.fill_value and not center
    stored = values != 0 if has_zeros else ~xp.isnan(values)
    fill = 0 if has_zeros else math.nan
    coords = xp.stack(xp.nonzero(stored))
    return SparseTensor(coords, values[stored], values.shape, fill_value=fill, **labels._asdict())
