"""The PARAFAC2 model: a CP model in which every slice has its own profiles."""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from nmode import checks
from nmode.models.base import Model, fit_rows
from nmode.models.cp import CPTensor
from nmode.models.indexing import Pick, take_ranges
from nmode.models.info import FitInfo
from nmode.models.labels import label_array
from nmode.models.multilinear import model_arrays
from nmode_backends import Array, backend_of


class Parafac2Tensor(Model):
    """Slices B_i diag(weights * A[i]) Cᵀ, which may differ in their numbers of rows.

    `model[i]` is slice i. As one tensor, of shape (I, the most rows, K), shorter slices end in
    zeros.

    Args:
        weights: One for each of the R components, or None for ones.
        factors: A (I, R), a list of the profiles B_i (J_i, R), and C (K, R).
        stacked: Instead of `factors`: A, all B_i one below the other, and C.
        lengths: With `stacked`, the J_i.
        row_labels: The labels of all slices' rows, one after another.
        info: What a fit reports.
        mode_names: A name for each axis.
        mode_labels: For each axis, the labels of its indices or None.

    Example:
        >>> import nmode
        >>> model = nmode.Parafac2Tensor(None, ([1, 10], [[0.6, 0.8], [1.0]], [1, 2]))
        >>> model
        Parafac2Tensor(shape=(2, 2, 2), rank=1, dtype=float64, backend=numpy)
        >>> model[1]
        array([[10., 20.]])
    """

    weights: Array
    stacked: tuple[Array, Array, Array]
    lengths: np.ndarray
    row_labels: np.ndarray | None
    info: FitInfo | None

    _arrays = ("weights", "stacked")
    _settings = ("lengths", "row_labels")

    def __init__(
        self,
        weights: Array | None,
        factors: Sequence[Any] | None = None,
        *,
        stacked: Sequence[Array] = (),
        lengths: Any = (),
        row_labels: Any = None,
        info: FitInfo | None = None,
        mode_names: Sequence[str] | None = None,
        mode_labels: Sequence[Any] | None = None,
    ) -> None:
        if not stacked:
            stacked, lengths = _stacked(factors)
        whole, lengths = CPTensor(weights, stacked), label_array(lengths)
        if whole.ndim != 3 or lengths.shape != whole.shape[:1] or lengths.dtype.kind != "i":
            raise ValueError(
                "factors must be the matrix A, one matrix B_i for each of its rows, and the matrix "
                f"C, got {len(lengths)} B_i and A of shape {tuple(whole.factors[0].shape)}"
            )
        if lengths.min() < 1 or lengths.sum() != whole.shape[1]:
            raise ValueError(f"lengths must be positive and sum to {whole.shape[1]}, got {lengths}")
        row_labels = None if row_labels is None else label_array(row_labels)
        if row_labels is not None and row_labels.shape != whole.shape[1:2]:
            raise ValueError(f"row_labels must be {whole.shape[1]} labels, got {len(row_labels)}")
        self._freeze(
            (whole.shape[0], int(lengths.max()), whole.shape[2]),
            (info, mode_names, mode_labels),
            weights=whole.weights,
            stacked=whole.factors,
            lengths=lengths,
            row_labels=row_labels,
        )

    @property
    def rank(self) -> int:
        """The number of components."""
        return int(self.weights.shape[0])

    @property
    def factors(self) -> tuple[Array, list[Array], Array]:
        """A, the list of the profiles B_i, and C."""
        return self.stacked[0], list(self._profiles), self.stacked[2]

    @cached_property
    def _offsets(self) -> np.ndarray:
        return np.concatenate([[0], np.cumsum(self.lengths)])

    @cached_property
    def _profiles(self) -> tuple[Array, ...]:
        return tuple(self.stacked[1][i:j, :] for i, j in pairwise(self._offsets.tolist()))

    def transform(self, slices: Any, *, mask: Any = None) -> Array:
        """Return the rows of A for new slices, of any lengths.

        C and the cross product B_iᵀB_i are held, and each slice gets profiles of its own.

        Args:
            slices: As for `parafac2`, with the model's columns.
            mask: As for `parafac2`.
        """
        return fit_rows(self, slices, 0, mask)

    def _as_cp(self) -> CPTensor:
        """The components in a CP model, whose mode 1 runs through the rows of all slices."""
        first, _, last = self.mode_labels or (None,) * 3
        labels = first, self.row_labels, last
        return CPTensor(self.weights, self.stacked, mode_names=self.mode_names, mode_labels=labels)

    def _row_names(self) -> np.ndarray:
        """The labels of all rows, or else their numbers within their slices."""
        if self.row_labels is not None:
            return self.row_labels
        return np.asarray(
            np.arange(self._offsets[-1]) - np.repeat(self._offsets[:-1], self.lengths)
        )

    def _summary(self) -> str:
        return f"rank={self.rank}"

    def __getitem__(self, key: Any) -> Array:
        """Index as NumPy does. After an integer and slices alone, rows are that slice's own."""
        first, *rest = key if isinstance(key, tuple) and key else (key,)
        is_basic = all(isinstance(p, int | np.integer | slice | None) or p is ... for p in rest)
        if not (is_basic and (type(first) is int or isinstance(first, np.integer))):
            return super().__getitem__(key)
        i, (a, b, c) = checks.index(first, self.shape[0], 0), self.stacked
        own = b[int(self._offsets[i]) : int(self._offsets[i + 1]), :]
        return CPTensor._of(self.weights * a[i, :], [own, c])[tuple(rest)]

    def section(self, ranges: Sequence[Pick]) -> Model:
        backend, (a, _, c), (items, rows, columns) = self.backend, self.stacked, ranges
        xp, shape = backend.xp, tuple(map(len, ranges))
        if 0 in shape:
            return CPTensor._of(
                self.weights, [take_ranges(xp, a, [np.zeros(n, int)]) for n in shape]
            )
        cells = np.repeat(items, len(rows)), np.tile(rows, len(items))
        b = self._rows(*(backend.from_numpy(part, self.device, xp.int64) for part in cells))
        stacked = take_ranges(xp, a, [items]), b, take_ranges(xp, c, [columns])
        return Parafac2Tensor(self.weights, stacked=stacked, lengths=[len(rows)] * len(items))

    def _rows(self, items: Array, rows: Array) -> Array:
        """These rows of these slices' profiles, and zeros past their ends."""
        xp, offsets = self.backend.xp, self.backend.from_numpy(self._offsets, self.device)
        places = xp.take(offsets, items) + rows
        inside = places < xp.take(offsets, items + 1)
        found = xp.take(self.stacked[1], xp.where(inside, places, 0), axis=0)
        return xp.where(inside[:, None], found, 0)

    def _dense(self) -> Array:
        xp, (a, b, c), (count, length, _) = self.backend.xp, self.stacked, self.shape
        if b.shape[0] < count * length:
            cells = xp.arange(count * length, device=self.device)
            b = self._rows(cells // length, cells % length)
        return (xp.reshape(b, (count, length, self.rank)) * (a * self.weights)[:, None, :]) @ c.mT

    def _entries(self, coords: Sequence[Array]) -> Array:
        xp, (a, _, c), (i, j, k) = self.backend.xp, self.stacked, coords
        terms = xp.take(a, i, axis=0) * self._rows(i, j) * xp.take(c, k, axis=0)
        return xp.sum(terms * self.weights, axis=-1)

    def _norm(self) -> Array:
        xp, (a, b, c) = self.backend.xp, self.stacked
        owners = self.backend.from_numpy(
            np.repeat(range(len(self.lengths)), self.lengths), self.device
        )
        return CPTensor._of(self.weights, [xp.take(a, owners, axis=0) * b, c])._norm()


def _stacked(factors: Any) -> tuple[list[Array], list[int]]:
    if not (checks.is_sequence(factors) and len(factors) == 3):
        raise ValueError("factors must be three: A, the list of the profiles B_i, and C")
    a, c, *profiles = model_arrays(
        [factors[0], factors[2], *checks.sequence(factors[1], "factors[1]")], "factors"
    )
    shapes = {tuple(b.shape[1:]) if b.ndim else None for b in profiles}
    if len(shapes) > 1 or None in shapes:
        raise ValueError("the profiles B_i must be matrices with the same number of columns")
    return [a, backend_of(a).xp.concat(profiles), c], [b.shape[0] for b in profiles]
