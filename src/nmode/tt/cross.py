"""Cross approximation: a train from a few fibers of a function (Oseledets and Tyrtyshnikov, 2010).

At each bond, a sweep evaluates the unfolding at some columns, and at the rows that extend those
chosen at the bond before. It chooses the rows of maximal volume, which are the columns of the
sweep back. More columns come from the entries where the last train was worst, and let ranks grow.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nmode import checks
from nmode.algebra import trains
from nmode.algebra.arguments import as_floats
from nmode.algebra.arrays import blocks
from nmode.fitting.driver import is_true
from nmode.fitting.life_cycle import Options
from nmode.models.info import FitInfo
from nmode.models.train import TTTensor, checked_ranks
from nmode.notices import ConvergenceWarning, warn
from nmode.progress import Progress
from nmode_backends import Array, backend_of

# The new columns of a bond whose rank has settled. One whose rank has not doubles its columns.
_NEW_COLUMNS = 3
# The random entries that can reject a train, and those that must then accept it.
_FEW, _MANY = 50, 1000
# The measured error is an estimate, so sweeps go on to this share of the target.
_MARGIN = 0.5
# The sweeps that may pass without a gain of a third, once no rank can grow.
_PATIENCE = 3
# The most coordinates in one call of the function.
_BATCH = 2**22
# In a tensor of more entries, a random one has as good as never been used.
_FEW_ENTRIES = 2**40


def tt_cross(
    function: Callable[[np.ndarray], Any],
    shape: Sequence[int],
    *,
    max_error: float = 1e-6,
    ranks: int | Sequence[int] = 100,
    seed: checks.Seed = 0,
    max_iter: int = 30,
    callback: Callable[[TTTensor], Any] | None = None,
    progress: bool | None = None,
) -> TTTensor:
    """Build a tensor train from a function, of which it evaluates about N I r² entries a sweep.

    `info.error` is the relative error on 1,000 random entries that the train was not built from.
    No method that samples can see a feature which almost all entries miss, such as a lone spike.

    Args:
        function: Maps coordinates, NumPy integers of shape (ndim, n), to the n entries. The train
            has the library, device and type of what it returns.
        shape: The sizes of the modes.
        max_error: The relative error to reach.
        ranks: An upper bound for all ranks, or one for each bond.
        seed: Draws the first fibers, and the entries that measure the error.
        max_iter: The most sweeps.
        callback: Gets the train after each sweep, and stops the fit by returning True.
        progress: Whether to show a progress bar; by default, once the call has run for a while.

    Example:
        >>> import numpy as np, nmode
        >>> train = nmode.tt_cross(lambda coords: np.sin(coords.sum(axis=0) / 10), (10,) * 50)
        >>> max(train.ranks), train.info.error < 1e-12
        (2, True)
    """
    if not callable(function):
        raise TypeError(f"function must map coordinates to entries, got {type(function).__name__}")
    options = Options.checked("tt_cross", None, None, seed, None, max_iter, callback, progress)
    checks.integer(max_iter, "max_iter", 1)
    shape = checks.sizes(shape)
    target = checks.max_error(checks.non_negative(max_error, "max_error"), 2.0**-52) or 0.0
    tensor = _Sampled(function, shape, options.rng)
    cross = _Cross(tensor, checked_ranks(ranks, len(shape)), 0.1 * target / len(shape) ** 0.5)
    history: list[float] = []
    best, stalled, stopped = (math.inf, list[np.ndarray]()), 0, False
    with Progress("tt_cross", None, progress) as bar:
        while len(history) < max_iter and stalled < _PATIENCE and not stopped:
            cores = cross.sweep()
            error, cross.worst = tensor.error_of(cores, _FEW)
            if error <= _MARGIN * target:
                error, cross.worst = tensor.error_of(cores, _MANY)
            checks.max_error(max_error, tensor.eps)
            stalled = 0 if cross.is_growing or error < best[0] / 1.5 else stalled + 1
            best = min(best, (error, cores), key=lambda pair: pair[0])
            history.append(error)
            bar.update(1, f"error {error:.3e}, {tensor.count:,} entries")
            if callback is not None:
                stopped = is_true(callback(tensor.model(cores, error, False, history)))
            if error <= _MARGIN * target:
                break
    error, cores = best
    if error > _MARGIN * target:
        error = tensor.error_of(cores, _MANY)[0]
    model = tensor.model(cores, error, error <= target, history)
    if error > target and not stopped:
        advice = "the function may be noisy, or have no low rank in this order of its modes"
        warn(
            f"tt_cross reached an error of {error:.3g}, not max_error={target:g}, at ranks up to "
            f"{max(model.ranks, default=1)}; raise max_error, ranks or max_iter, though {advice}",
            ConvergenceWarning,
        )
    return model


class _Sampled:
    """The tensor of a user's function. Its entries are checked, and brought to the host."""

    like: Array

    def __init__(
        self, function: Callable[..., Any], shape: tuple[int, ...], rng: np.random.Generator
    ) -> None:
        self.function, self.shape, self.rng, self.count = function, shape, rng, 0
        self.used: list[np.ndarray] | None = [] if math.prod(shape) < _FEW_ENTRIES else None

    @property
    def eps(self) -> float:
        return float(backend_of(self.like).xp.finfo(self.like.dtype).eps)

    def draw(self, count: int) -> np.ndarray:
        """Random coordinates."""
        return self.rng.integers(np.array(self.shape)[:, None], size=(len(self.shape), count))

    def fibers(self, rows: np.ndarray, size: int, columns: np.ndarray, back: bool) -> np.ndarray:
        """The (rows * size, columns) entries around one mode, which runs `back` from the last."""
        mode, ndim, parts = len(rows), len(self.shape), []
        for (cut,) in blocks(rows.shape[1:], _BATCH // (ndim * size * columns.shape[1])):
            coords = np.empty((ndim, cut.stop - cut.start, size, columns.shape[1]), np.int64)
            view = coords[::-1] if back else coords
            view[:mode], view[mode + 1 :] = rows[:, cut, None, None], columns[:, None, None, :]
            view[mode] = np.arange(size)[:, None]
            if self.used is not None:
                self.used.append(np.ravel_multi_index(tuple(coords), self.shape).ravel())
            parts.append(self.at(coords.reshape(ndim, -1)))
        return np.concatenate(parts).reshape(-1, columns.shape[1])

    def at(self, coords: np.ndarray) -> np.ndarray:
        """The entries at (ndim, n) coordinates, in double precision."""
        coords.flags.writeable = False
        result, count = self.function(coords), coords.shape[1]
        if result is None:
            raise TypeError("function must return the entries, got None")
        backend, (values,) = as_floats([result], "what function returns")
        if tuple(values.shape) != (count,):
            raise ValueError(
                f"function must return shape ({count},), one entry for each column of coordinates "
                f"of shape {coords.shape}, the first of which is {tuple(coords[:, 0].tolist())}; "
                f"got shape {tuple(values.shape)}"
            )
        if backend.tracks_gradient(values):
            raise ValueError("tt_cross has no gradient; let function return values.detach()")
        entries = backend.to_numpy(values)
        if not (finite := np.isfinite(entries)).all():
            bad = int(np.argmin(finite))
            raise ValueError(
                f"function returned {entries[bad]} at {tuple(coords[:, bad].tolist())}; "
                "every entry must be finite"
            )
        if not self.count or np.iscomplexobj(entries):
            self.like = values
        self.count += count
        return entries.astype(np.result_type(entries, np.float64))

    def error_of(self, cores: list[np.ndarray], count: int) -> tuple[float, np.ndarray]:
        """The relative error on new random entries, and their coordinates from the worst on."""
        coords = self.draw(count if self.used is None else 8 * count)
        if self.used is not None:
            unused = ~np.isin(np.ravel_multi_index(tuple(coords), self.shape), np.hstack(self.used))
            coords = (coords[:, unused] if unused.any() else coords)[:, :count]
        values = self.at(np.ascontiguousarray(coords))
        misses = np.abs(values - TTTensor(cores).entries(coords))
        miss, size = float(np.hypot.reduce(misses)), float(np.hypot.reduce(np.abs(values)))
        return miss / size if size else float(miss > 0), coords[:, np.argsort(-misses)]

    def model(self, cores: list[np.ndarray], error: float, met: bool, history: Any) -> TTTensor:
        """The train, beside the function's results."""
        info = FitInfo(error, met, len(history), (*history[:-1], error))
        return TTTensor(cores, info=info).to(self.like)


class _Cross:
    """Sweeps, forth and back in turn.

    Attributes:
        worst: Coordinates that new columns are taken from, in this order.
        is_growing: Whether in the last sweep some rank was held down by its columns alone.
    """

    def __init__(self, tensor: _Sampled, bounds: list[int], tolerance: float) -> None:
        self.tensor, self.bounds, self.tolerance = tensor, bounds, tolerance
        self.back, self.is_growing, self.worst = False, True, tensor.draw(0)
        ndim = len(tensor.shape)
        # For each bond in the order of the sweep, its columns and how many it is to have.
        self.columns = [(np.empty((ndim - n, 0), np.int64), _NEW_COLUMNS) for n in range(1, ndim)]

    def sweep(self) -> list[np.ndarray]:
        """The cores of a train that interpolates the tensor at the rows that it chooses."""
        tensor, way = self.tensor, slice(None, None, -1 if self.back else 1)
        widest = max([wanted for _, wanted in self.columns], default=0)
        pool = np.hstack([self.worst[:, :widest], tensor.draw(4 * widest + 32)])[way]
        self.tolerance /= 1 if self.is_growing else 8
        self.is_growing = False
        rows, shape, cores, chosen = np.empty((0, 1), np.int64), tensor.shape[way], [], []
        bonds = zip(shape[:-1], self.bounds[way], self.columns, strict=True)
        for size, bound, (known, wanted) in bonds:
            columns = _distinct(np.hstack([known, pool[len(rows) + 1 :]]), wanted)
            basis = self._basis(tensor.fibers(rows, size, columns, self.back), bound)
            pivots, core = _maximal_volume(basis)
            cores.append(core.reshape(-1, size, rank := len(pivots)))
            rows = np.vstack([rows[:, pivots // size], pivots % size])
            grows = rank == wanted < bound
            chosen.append((rows[::-1], rank + max(_NEW_COLUMNS, min(grows * rank, bound - rank))))
            self.is_growing |= grows
        last = tensor.fibers(rows, shape[-1], np.empty((0, 1), np.int64), self.back)
        cores.append(last.reshape(-1, shape[-1], 1))
        self.columns, self.back = chosen[::-1], not self.back
        return cores if self.back else trains.mirrored(np, cores)

    def _basis(self, matrix: np.ndarray, bound: int) -> np.ndarray:
        """A basis of the columns, each of which counts alike, since they may differ by far."""
        peaks = np.abs(matrix).max(axis=0)
        vectors, values, _ = np.linalg.svd(matrix / np.where(peaks, peaks, 1), full_matrices=False)
        tolerance = max(self.tolerance, 4 * self.tensor.eps) * values[0]
        return vectors[:, : max(1, min(bound, np.count_nonzero(values > tolerance)))]


def _distinct(columns: np.ndarray, count: int) -> np.ndarray:
    """The first `count` columns that differ, if there are so many."""
    firsts: dict[bytes, int] = {}
    for n, column in enumerate(columns.T):
        firsts.setdefault(column.tobytes(), n)
        if len(firsts) == count:
            break
    return columns[:, list(firsts.values())]


def _maximal_volume(basis: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rows of nearly maximal volume, and the coefficients, all small, that give the rest from them.

    Elimination with pivoting finds a start, and rows are then swapped (Goreinov et al., 2010).
    """
    rank, coefficients = basis.shape[1], basis.T.copy()
    pivots = np.empty(rank, np.int64)
    for step in range(4 * rank):
        if step < rank:
            column, row = step, int(np.abs(coefficients[step]).argmax())
        else:
            column, row = divmod(int(np.abs(coefficients).argmax()), len(basis))
            if abs(coefficients[column, row]) < 1.1:
                break
        unit = coefficients[column] / coefficients[column, row]
        coefficients -= coefficients[:, row, None] * unit
        coefficients[column], pivots[column] = unit, row
    return pivots, coefficients.T
