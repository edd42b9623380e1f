"""Runs an iterative fit: stopping, history, callbacks and progress.

A solver may hold several independent items, such as the tensors of a batch or the starts of one
tensor, along one leading axis. Each stops on its own, as it would if it were fitted alone.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from nmode.models.info import FitInfo
from nmode.progress import Progress
from nmode_backends import Array, backend_of

State = list[Array | None]

# The `Stopping.drift` of a fit with a gradient, where rounding allows it.
_DRIFT = 1e-8
# Near a saddle point, gains fall to a few times this before they grow again.
_TOL_IN_DOUBLE = 1e-7
# Far below `_DRIFT`, since a late stage has had few sweeps over which to watch the error.
_DRIFT_IN_DOUBLE = 1e-11


class Solver(Protocol):
    """One algorithm's sweeps."""

    @property
    def interval(self) -> int:
        """The sweeps before the next look at the errors, which waits for the device."""

    def advance(self, sweeps: int) -> tuple[np.ndarray, np.ndarray]:
        """Run sweeps; return the relative errors, (sweeps, items), and each item's gain.

        A gain is the latest relative improvement, or inf if the sweeps give no measure of it.
        """

    def state(self) -> State:
        """The arrays of the current model."""

    def keep(self, items: Array) -> None:
        """Drop all but these of the items that the solver holds."""


@dataclass(frozen=True)
class Stopping:
    """When a fit ends.

    Attributes:
        tol: The relative improvement at which it has converged, or 0 for never.
        max_iter: The most sweeps.
        floor: An error that rounding keeps a fit from improving on.
        drift: How much the squared error may have moved during the last third of the sweeps.
        grace: A fit that converges within this many sweeps is not held to `drift`.
        settled: A slow fit also ends once its sweeps move the error by less than this share each.
        window: The sweeps over which that is judged, an even number.
    """

    tol: float
    max_iter: int
    floor: float
    drift: float = np.inf
    grace: int = 0
    settled: float = 0.0
    window: int = 10

    def is_met(self, errors: np.ndarray, gains: np.ndarray) -> np.ndarray:
        """Which items have converged, but for their drift."""
        met: np.ndarray = ((gains <= self.tol) | (errors <= self.floor)) & (self.tol > 0)
        return met

    def for_gradient(self, init: Any) -> "Stopping":
        """The rule for a fit from `init` that carries a gradient.

        A gradient needs the factors, which go on moving where the error improves slowly. The
        slower a fit is, the more sweeps it has had, and so the longer its error is watched.
        """
        grace = 0 if isinstance(init, str) else 2
        return replace(self, drift=max(self.floor, _DRIFT), grace=grace, settled=0.0)

    def in_double(self) -> "Stopping":
        """The rule for a stage in double precision, after this one stopped a fit in single."""
        drift = _DRIFT_IN_DOUBLE if self.drift < np.inf else np.inf
        return replace(self, tol=min(self.tol, _TOL_IN_DOUBLE), drift=drift, grace=0)


class Record:
    """The errors of each item after each of its sweeps, and whether it has converged."""

    def __init__(self, items: int) -> None:
        self.sweeps = np.zeros(items, dtype=np.intp)
        self.converged = np.zeros(items, dtype=bool)
        self.slow = np.zeros(items, dtype=bool)  # it has settled without meeting `tol`
        self.interrupted = False
        self.latest: Callable[[], State] | None = None  # builds the state that has the last errors
        self._errors = np.empty((64, items))

    @classmethod
    def joined(cls, records: Sequence["Record"]) -> "Record":
        """One record of the items of several."""
        whole = cls(0)
        whole.sweeps = np.concatenate([record.sweeps for record in records])
        whole.converged = np.concatenate([record.converged for record in records])
        whole.interrupted = records[-1].interrupted
        rows = max(len(record._errors) for record in records)
        whole._errors = np.hstack([np.resize(r._errors, (rows, len(r.sweeps))) for r in records])
        return whole

    def add(self, items: np.ndarray, errors: np.ndarray) -> None:
        """Append rows of errors, whose columns belong to `items`."""
        for row in errors:
            sweeps = self.sweeps[items]
            if sweeps.max() == len(self._errors):
                self._errors = np.concatenate([self._errors, self._errors])
            self._errors[sweeps, items] = row
            self.sweeps[items] = sweeps + 1

    @property
    def errors(self) -> np.ndarray:
        """The last error of each item, which must have had a sweep."""
        return self._errors[self.sweeps - 1, np.arange(len(self.sweeps))]

    def drift(self, items: np.ndarray, sweeps: np.ndarray) -> np.ndarray:
        """How far the squared errors moved in the final third of the last `sweeps` sweeps."""
        last = self.sweeps[items] - 1
        now, then = self._errors[last, items], self._errors[last - (sweeps + 1) // 3, items]
        return np.where(sweeps > 1, np.abs(then**2 - now**2), np.inf)

    def has_settled(self, items: np.ndarray, share: float, window: int) -> np.ndarray:
        """Whether the errors have hardly moved of late. On leaving a saddle they move ever more."""
        rows = self.sweeps[items] - 1 - np.arange(window + 1)[:, None]
        moves = np.abs(np.diff(self._errors[rows, items], axis=0))
        late, early = moves.reshape(2, window // 2, -1).sum(axis=1)
        return np.asarray((late + early <= window * share * self.errors[items]) & (late <= early))

    def info(
        self, errors: np.ndarray, items: np.ndarray, rounding: float = 0.0, **fields: Any
    ) -> FitInfo:
        """Report on `items`, an array of the batch's shape, with `errors` as the final errors.

        A squared error that is below a later one by less than `rounding` was an underestimate.
        """
        sweeps, errors = self.sweeps[items], errors[items]
        longest = int(sweeps.max())
        steps = np.arange(1, longest + 1).reshape(-1, *[1] * items.ndim)
        history = np.where(steps < sweeps, self._errors[:longest, items], errors)
        later = np.maximum.accumulate(history[::-1])[::-1]
        history = np.where(later**2 - history**2 < rounding, later, history)
        converged = self.converged[items]
        if items.ndim:
            return FitInfo(errors, converged, longest, tuple(history), **fields)
        return FitInfo(float(errors), bool(converged), longest, tuple(history.tolist()), **fields)


class Observers(NamedTuple):
    """Who watches a fit. `callback` gets the state after each sweep, and may stop the fit.

    `view` turns the solver's state into the one that is shown and returned.
    """

    progress: Progress
    callback: Callable[[State], Any] | None = None
    view: Callable[[State], State] = list


def iterate(
    solver: Solver,
    stopping: Stopping,
    record: Record,
    observers: Observers,
    chosen: np.ndarray | bool = True,
) -> State:
    """Sweep until every item has converged or used `max_iter` sweeps, and return their state.

    A fit in several stages calls this once for each, with the same record. A stage may be
    only for the `chosen` items.
    """
    held = np.arange(len(record.sweeps))  # the items in the solver, chosen or not
    running = chosen & (record.sweeps < (0 if record.interrupted else stopping.max_iter))
    record.converged &= np.logical_not(chosen)
    record.slow &= np.logical_not(chosen)
    result, first = solver.state(), record.sweeps.copy()
    while running.any():
        items = held[running]
        left = stopping.max_iter - record.sweeps[items]
        sweeps = 1 if observers.callback else min(solver.interval, int(left.min()))
        errors, gains = solver.advance(sweeps)
        merged = partial(_merged, result, solver.state(), items, running.copy(), len(first))
        record.add(items, errors[:, running])
        record.latest = partial(_viewed, observers.view, merged)
        converged = stopping.is_met(errors[-1], gains)[running]
        done = record.sweeps[items] - first[items]
        if stopping.settled and done.min() > stopping.window:
            settled = record.has_settled(items, stopping.settled, stopping.window)
            record.slow[items] = settled & ~converged
            converged |= record.slow[items]
        if stopping.drift < np.inf:
            converged &= (done <= stopping.grace) | (record.drift(items, done) <= stopping.drift)
        record.converged[items] = converged
        finished = converged | (left == sweeps)
        observers.progress.update(sweeps, f"error {errors[-1].min():.3e}")
        if observers.callback or finished.any():
            result = merged()
            if observers.callback and is_true(observers.callback(observers.view(result))):
                record.interrupted = True
                break
            running[running] = ~finished
        if running.any() and not running.all():
            solver.keep(_beside(np.flatnonzero(running), result))
            held, running = held[running], running[running]
    return observers.view(result)


def iterate_unseen(solver: Solver, stopping: Stopping, items: int) -> tuple[State, np.ndarray]:
    """The state and errors after sweeps that belong to a start, and are not shown or counted."""
    record = Record(items)
    state = iterate(solver, stopping, record, Observers(Progress("", None, show=False)))
    return state, record.errors


def _viewed(view: Callable[[State], State], state: Callable[[], State]) -> State:
    return view(state())


def is_true(answer: Any) -> bool:
    """Whether a callback's answer stops the fit."""
    # A callback such as `lambda model: file.write(...)` returns a value by accident.
    return (
        answer is True or answer is np.True_ or (getattr(answer, "ndim", 1) == 0 and bool(answer))
    )


def _beside(indices: np.ndarray, state: State) -> Array:
    array = next(part for part in state if part is not None)
    return backend_of(array).from_numpy(indices, array.device)


def _merged(old: State, new: State, items: np.ndarray, rows: np.ndarray, count: int) -> State:
    """`old`, with the state of `items` taken from the `rows` of `new`."""
    if len(items) == count:
        return new
    source = np.arange(count)
    source[items] = count + np.flatnonzero(rows)
    indices = _beside(source, new)
    xp = backend_of(indices).xp
    return [
        None if part is None else xp.take(xp.concat([kept, part]), indices, axis=0)
        for kept, part in zip(old, new, strict=True)
    ]


def read(arrays: Sequence[Array]) -> np.ndarray:
    """Copy one value for each item from every array to the host at once, as (arrays, items)."""
    backend = backend_of(arrays[0])
    values = backend.to_numpy(backend.xp.stack(list(arrays)))
    return values.astype(np.float64).reshape(len(arrays), -1)
