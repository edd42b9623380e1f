"""`tt_als`: its arguments, the race of its starts, and the model that comes back."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from nmode import checks
from nmode.algebra.columns import revived
from nmode.algebra.norms import norm, widened
from nmode.algebra.rounding import rescaled
from nmode.fitting.driver import Observers, Record, State, Stopping, iterate
from nmode.fitting.life_cycle import Fit, Options, fitted
from nmode.models.info import FitInfo
from nmode.models.train import TTTensor, attainable, checked_ranks
from nmode.operands.base import slice_shares
from nmode.operands.dense import DenseOperand
from nmode.operands.intake import Intake, take_in, untraced
from nmode.progress import Progress
from nmode.tt.equations import ListedEntries, MaskedEntries
from nmode.tt.starts import starts as starting_points
from nmode.tt.sweeps import Sweeps
from nmode_backends import Array

_TOL = 1e-4
# Starts race until they slow down to this, or for this many sweeps.
_RACE_TOL, _RACE_SWEEPS = 3e-3, 30
# Starts whose errors differ by less than this share count as having found the same train.
_AGREEMENT = 0.01
# Starts see a sample of this many entries for each parameter, and of at least the second number.
_SAMPLE, _LEAST_SAMPLE = 20, 50_000
# The variance of the noise that a start assumes, beside the data's 1.
_FIRST_NOISE = 0.1
# If no slice has this share of holes, the ridge fades to that of complete data, which is none.
_FEW_HOLES = 0.04
# Above this share of observed entries, dense products are faster than listing them.
_DENSE_SHARE = 0.03
# The most entries in the normal matrices of one core: 2 GB.
_MOST_ENTRIES = 2**28


@untraced
def tt_als(
    x: Any,
    ranks: int | Sequence[int] | None = None,
    *,
    ring: bool = False,
    init: Any = "auto",
    starts: int | None = None,
    seed: checks.Seed = 0,
    tol: float | None = None,
    max_iter: int = 500,
    mask: Any = None,
    shrinkage: float = 1.0,
    callback: Callable[[TTTensor], Any] | None = None,
    progress: bool | None = None,
) -> TTTensor:
    """Fit a tensor train or ring to the observed entries, by alternating least squares.

    A sweep replaces each core by the best one for the others (Holtz, Rohwedder and Schneider,
    2012). With holes, a ridge that follows the noise keeps the train sane in them.

    Args:
        x: A dense tensor, in which NaN marks a missing entry, or a `SparseTensor` with
            `fill_value=nan`, which may have any order.
        ranks: One rank for all bonds, or one for each: N − 1 for a train, and N for a ring, whose
            last joins its ends. A train's are lowered to what the shape allows.
        ring: Whether to fit a ring.
        init: "auto", "random", or a `TTTensor`, which then gives the ranks.
        starts: How many starts race. By default 3 for a train and 5 for a ring, or fewer once
            one is exact or two agree.
        seed: Draws the starts.
        tol: The relative change of the error, in each of three sweeps, at which to stop. The
            default is 1e-4, and 0 runs `max_iter` sweeps.
        max_iter: The most sweeps of one start.
        mask: True where x is observed.
        shrinkage: The strength of the ridge, which has no effect on complete data or on an exact
            fit. 0 gives plain least squares.
        callback: Gets the model after each sweep, and stops the fit by returning True.
        progress: Whether to show a progress bar; by default, once the call has run for a while.

    Example:
        >>> import numpy as np, nmode
        >>> x = np.indices((6, 5, 4, 3)).sum(axis=0) * 1.0
        >>> x[1, 2, 3] = np.nan
        >>> nmode.tt_als(x, 2)[1, 2, 3].round(6)
        array([6., 7., 8.])
    """
    options = Options.checked("tt_als", init, starts, seed, tol, max_iter, callback, progress)
    plan = partial(_TrainFit, ranks, ring, checks.non_negative(shrinkage, "shrinkage"))
    return fitted(options, partial(take_in, x, mask=mask), plan)


class _Run(NamedTuple):
    route: str
    solver: Sweeps
    record: Record


class _TrainFit(Fit[TTTensor]):
    """Starts race one after the other, and the best goes on until it has converged."""

    def __init__(
        self,
        ranks: Any,
        ring: bool,
        shrinkage: float,
        intake: Intake,
        options: Options,
        progress: Progress,
    ) -> None:
        super().__init__(intake, options, progress)
        self.x = x = intake.operand
        if x.streamed:
            raise TypeError(
                "tt_als takes no data on disk or on Dask; read it with numpy.asarray, pass its "
                "observed entries as a SparseTensor, or use tt_svd if it is complete"
            )
        if not (isinstance(x, DenseOperand) or x.missing or _is_full(x)):
            raise TypeError(
                "tt_als takes a sparse tensor only as observations, with fill_value=nan; "
                "if its absent entries are zeros, pass x.to_dense()"
            )
        self.bonds = _checked_bonds(ranks, ring, options, x.shape)
        self.given = x.adopted(options.init, "init") if isinstance(options.init, TTTensor) else None
        self.stopping, self.shrinkage = self.stopping_rule(_TOL, 4 * x.eps), shrinkage
        self.unobserved = x.unobserved_slices()
        self.runs: list[_Run] = []

    def run(self) -> TTTensor:
        x, bonds, stopping = self.x, self.bonds, self.stopping
        parameters = sum(bonds[n - 1] * size * bonds[n] for n, size in enumerate(x.shape))
        enough, drawn = max(_SAMPLE * parameters, _LEAST_SAMPLE), None
        if x.count > enough and not self.given:
            drawn = np.sort(self.options.rng.choice(x.count, enough, replace=False))
        sample = self._listed(drawn)
        entries = self._masked() or ListedEntries(x.backend, *sample, x.shape)
        is_part = entries.count < x.count
        self._race(entries, sample, min(_RACE_SWEEPS, stopping.max_iter - is_part))
        best, agreeing = self._best(), self._agreeing()
        if is_part:
            best.solver.move_to(ListedEntries(x.backend, *self._listed(), x.shape))
        if not self.interrupted and (is_part or not self._is_exact(best)):
            self._sweep(best, stopping)
        best.record.converged &= not self.interrupted
        return self._model(best, best.solver.state(), agreeing)

    def _race(self, entries: Any, sample: tuple[Array, Array], sweeps: int) -> None:
        tol, shrinkage = self.stopping.tol, self.shrinkage * self._hole_factor()
        rough = replace(self.stopping, tol=tol and max(tol, _RACE_TOL), max_iter=sweeps)
        for route, cores, noise in self._starts(*sample):
            run = _Run(route, Sweeps(entries, cores, noise, shrinkage), Record(1))
            self.runs.append(run)
            self._sweep(run, rough)
            is_settled = self._is_exact(run) or self._agreeing() > 1
            if self.interrupted or (is_settled and self.options.starts is None):
                break

    def _is_exact(self, run: _Run) -> bool:
        return run.solver.error <= self.stopping.floor and self.stopping.tol > 0

    def so_far(self) -> TTTensor | None:
        return self._model(self._best(), self._best().solver.state()) if self.runs else None

    def _sweep(self, run: _Run, stopping: Stopping) -> None:
        callback = self.options.callback
        shown = callback and (lambda state: callback(self._model(run, state)))
        iterate(run.solver, stopping, run.record, Observers(self.progress, shown))
        self.interrupted = run.record.interrupted

    def _best(self) -> _Run:
        return min(self.runs, key=lambda run: run.solver.error)

    def _agreeing(self) -> int:
        near = self._best().solver.error * (1 + _AGREEMENT) + 1e3 * self.x.eps
        return sum(run.solver.error <= near < math.inf for run in self.runs) or 1

    def _starts(self, coords: Array, values: Array) -> Iterator[tuple[str, list[Array], float]]:
        """The name, the cores and the variance of the noise of each start."""
        x, options = self.x, self.options
        if self.given:
            given, rng = self.given, options.rng
            if options.max_iter:
                given = given._map(lambda core: revived(revived(core, 0, rng), 2, rng))
            rms = float(norm(x.backend, given.entries(coords))) / math.sqrt(values.shape[0])
            start = x.as_start(given, rms * math.sqrt(x.count))
            noise = float(x.squared_residual(start))  # which tells nothing if zero is as good
            cores = (start * math.sqrt(x.count))._widened()
            yield "model", cores, noise if noise < 1 else _FIRST_NOISE
            return
        count = options.starts or (3 if self.bonds[-1] == 1 else 5)
        problem = x.backend, coords, values, x.shape, self.bonds
        for route, cores in islice(starting_points(*problem, options.rng, options.init), count):
            yield route, cores, _FIRST_NOISE

    def _listed(self, numbers: np.ndarray | None = None) -> tuple[Array, Array]:
        coords, values = self.x.entries(numbers)
        coords = self.x.xp.astype(coords, self.x.xp.int64, copy=False)
        return coords, widened(self.x.backend, values) * math.sqrt(self.x.count)

    def _masked(self) -> MaskedEntries | None:
        x, backend = self.x, self.x.backend
        if self.bonds[-1] > 1 or not isinstance(x, DenseOperand):
            return None
        if x.count < _DENSE_SHARE * math.prod(x.shape):
            return None
        values = widened(backend, x.project([None] * len(x.shape))) * math.sqrt(x.count)
        mask = backend.contiguous(x.xp.astype(x.seen(), values.dtype))
        return MaskedEntries(backend, backend.contiguous(values) * mask, mask, x.count)

    def _hole_factor(self) -> float:
        """Near 1, unless every slice is nearly complete."""
        x = self.x
        holes = x.missing / math.prod(x.shape)
        if 0 < holes < 4 * _FEW_HOLES:
            shares = slice_shares(x, range(len(x.shape)))
            holes = 1 - float(shares[shares > 0].min())
        return float(holes**2 / (holes**2 + _FEW_HOLES**2))

    def _model(self, run: _Run, state: State, agreeing: int = 1) -> TTTensor:
        x, (route, _, record) = self.x, run
        unit = TTTensor(state) / math.sqrt(x.count)
        unit = (unit.round(unit.ranks) if unit.outer_rank == 1 else unit)._cast(x.dtype)
        error = np.array([math.sqrt(float(x.squared_residual(unit)))])
        fields: Any = {"missing": x.missing, "starts": len(self.runs), "starts_at_best": agreeing}
        info: FitInfo = record.info(error, np.array(0), route=route, **fields)
        cores = rescaled(x.xp, unit.cores, math.log2(float(x.scale)), x.dtype)
        return TTTensor(cores, info=info, **self.intake.labels._asdict())


def _is_full(x: Any) -> bool:
    return bool(x.entries()[1].shape[0] == math.prod(x.shape))


def _checked_bonds(ranks: Any, ring: bool, options: Options, shape: tuple[int, ...]) -> list[int]:
    """The rank after each mode."""
    init, order = options.init, len(shape)
    if isinstance(init, TTTensor):
        bonds = [*init.ranks, init.outer_rank]
        ring = ring or init.outer_rank > 1
        if ranks is None:
            ranks = bonds[: order - (not ring)]
        as_given = [*checked_ranks(ranks, order, ring), 1][:order]
        if init.shape != shape:
            raise ValueError(f"init must have the shape of x, {shape}, got {init.shape}")
        if bonds not in (as_given, _bonds(ranks, ring, shape)):
            raise ValueError(f"init has the ranks {tuple(bonds)}, not ranks={ranks}; omit ranks")
        if options.starts not in (None, 1):
            raise ValueError(f"a model as init is one start, got starts={options.starts}")
    elif not (isinstance(init, str) and init in ("auto", "random")):
        raise ValueError(f'init must be "auto", "random" or a TTTensor, got {init!r:.60}')
    elif ranks is None:
        raise ValueError("give ranks, such as ranks=5, or a TTTensor as init")
    else:
        bonds = _bonds(ranks, ring, shape)
    most = max(size * (bonds[n - 1] * bonds[n]) ** 2 for n, size in enumerate(shape))
    if most > _MOST_ENTRIES:
        raise ValueError(
            f"a core of size I between the ranks r and r' needs I (r r')² = {most:.1e} numbers, "
            f"above the limit of {_MOST_ENTRIES:.1e}; lower the ranks, or put the longest modes at "
            "the ends of a train"
        )
    return bonds


def _bonds(ranks: Any, ring: bool, shape: tuple[int, ...]) -> list[int]:
    bonds = checked_ranks(ranks, len(shape), ring)
    return bonds if ring else [*attainable(attainable(bonds, shape)[::-1], shape[::-1])[::-1], 1]
