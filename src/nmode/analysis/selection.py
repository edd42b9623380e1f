"""`select_rank`: a study of several ranks, and the rules that choose among them."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np

from nmode import checks
from nmode.analysis.arguments import misfit
from nmode.analysis.consistency import LARGEST_DIRECT_CORE, core_consistency
from nmode.analysis.cross_validation import HOLD_OUTS, Folds, Trial
from nmode.analysis.halves import checked_splits, compare_halves
from nmode.analysis.hiding import MAX_FOLDS
from nmode.analysis.matching import least_cosine
from nmode.analysis.refits import Fitter
from nmode.analysis.residuals import leaves_structure, relative_error
from nmode.analysis.several import data_and_folds
from nmode.analysis.subsets import Dataset
from nmode.cp import cp_als
from nmode.models.coupled import CoupledModels
from nmode.models.cp import CPTensor
from nmode.models.parafac2 import Parafac2Tensor
from nmode.notices import warn
from nmode.progress import Progress

_MAX_RANKS = 1000
# Fits that decide are short, but must not stop on the plateau before a weak component appears.
_SHORT: dict[str, Any] = {"tol": 1e-5, "max_iter": 60}
# Those that go on from such a fit, or only fill the table, can be rough.
_ROUGH: dict[str, Any] = {"tol": 1e-3, "max_iter": 30}
# A minor component explains under this share of the data's squares, and of those left before it.
_MINOR_OF_DATA, _MINOR_OF_REST = 1e-3, 0.5
# A component is reproducible if its columns in two halves have this cosine, in geometric mean:
# the least that is called fair similarity (Lorenzo-Seva and ten Berge 2006).
_REPRODUCIBLE = 0.85
# Two components that are this opposite are diverging, and mean nothing apart.
_CANCELLING = -0.8
_SPLITS = 4


@dataclass(frozen=True)
class RankRow:
    """What `select_rank` found at one rank.

    Attributes:
        rank: The number of components.
        error: The relative error of `model`.
        held_out_error: The relative error to expect at the holes, or else that on entries which
            were hidden from the fit. For `gcp`, the root of their deviance over a constant's.
        standard_error: The uncertainty of `held_out_error`, from where those entries lie.
        core_consistency: That of `model`, in percent; NaN unless it is a least-squares CP model.
        agreement: The `split_half` score of the weakest component; NaN if the model has no
            unique components.
        model: The fit to all observed entries.
    """

    rank: Any
    error: float
    held_out_error: float
    standard_error: float
    core_consistency: float
    agreement: float
    model: Any = field(repr=False, compare=False)


@dataclass(frozen=True, repr=False)
class RankSelection:
    """The ranks that `select_rank` chose, and its evidence. It prints as a table.

    Attributes:
        best: The rank to use: `interpretable`, if the model has components. None if there is no
            such rank, or if it is the last one tried and the next would be better.
        rows: The evidence on each rank.
        predictive: The rank that predicts best: the smallest within a standard error of the least.
        interpretable: The highest rank that hidden entries call for and whose components are all
            reproducible, and neither minor nor cancelling each other; or None.
    """

    best: Any
    rows: tuple[RankRow, ...]
    predictive: Any = None
    interpretable: Any = None

    @property
    def model(self) -> Any:
        """The model of the best rank or, if there is none, of the one that predicts best."""
        return next(row.model for row in self.rows if row.rank == (self.best or self.predictive))

    def __repr__(self) -> str:
        width = max(4, *(len(str(row.rank)) for row in self.rows))
        lines = [
            f"{'rank':>{width}}     error   held-out error (s.e.)  core consistency  agreement"
        ]
        roles = {"best": self.best, "predicts best": self.predictive}
        if self.best is None:
            roles["highest interpretable"] = self.interpretable
        for row in self.rows:
            core = "< 0" if row.core_consistency < 0 else f"{row.core_consistency:.1f}"
            marks = [role for role, rank in roles.items() if rank == row.rank]
            lines.append(
                f"{row.rank!s:>{width}} {row.error:9.4g} {row.held_out_error:13.4g} "
                f"{f'({row.standard_error:.1g})':>9} {core:>17} {row.agreement:10.2f}"
                + (f"  <- {'best' if 'best' in marks else ', '.join(marks)}" if marks else "")
            )
        return "\n".join(lines).replace("nan", "  -")


def select_rank(
    x: Any,
    ranks: Iterable[Any],
    *,
    fit: Callable[..., Any] = cp_als,
    hold_out: str = "holes",
    mode: int | str = 0,
    folds: int | None = None,
    seed: checks.Seed = 0,
    mask: Any = None,
    progress: bool | None = None,
    **options: Any,
) -> RankSelection:
    """Find the rank that predicts hidden entries best, and the highest that can be interpreted.

    The first is the smallest rank whose held-out error is within a standard error of the least.
    The components of the second help to predict hidden entries and appear in both halves of the
    samples. None only chases structure that the model cannot capture: such a minor one explains
    under 0.1% of the data's squares and under half of those left, and the residual is no noise.

    Args:
        x: A dense, sparse or labelled tensor that fits in memory. NaN marks a hole.
        ranks: The ranks to compare, such as `range(1, 9)`, or tuples for `hooi`.
        fit: Any function `fit(x, rank, **options)` that takes holes and returns a model.
            With `parafac2` or `coupled_cp`, `x` is what those take, and entries are held out.
        hold_out: What to hide. "holes" copies the pattern of the real holes to observed entries,
            and is "entries" if there are none. "fibers" hides whole fibers along `mode`, and
            "samples" whole slices, each of which is then predicted from half of its entries.
        mode: The mode of the samples, by number or by name.
        folds: How often a tenth of the data is held out, from 1 to 10. By default as often as it
            takes to test 2,000 entries, and five times for patterns unless `x` is large.
        seed: Fixes the held-out entries and the starts.
        mask: True where `x` is observed.
        progress: Show a bar; by default after two seconds, in a terminal or notebook.
        **options: For `fit`, such as `nonnegative=True`.

    Warns:
        UserWarning: If no rank is best. The fit of the chosen model gives its own warnings.

    Example:
        >>> import numpy as np, nmode
        >>> rng = np.random.default_rng(0)
        >>> x = np.einsum("ir,jr,kr->ijk", *rng.standard_normal((3, 20, 3)))
        >>> study = nmode.select_rank(x + 0.3 * rng.standard_normal(x.shape), range(1, 6))
        >>> study.best, study.predictive, study.model.rank, len(study.rows)
        (3, 3, 3, 5)
    """
    ranks, rng = _checked_ranks(ranks), checks.generator(seed)
    if folds is not None and (folds := checks.integer(folds, "folds", 1)) > MAX_FOLDS:
        raise ValueError(f"folds must be at most {MAX_FOLDS}, since each is a tenth, got {folds}")
    if not (isinstance(hold_out, str) and hold_out in HOLD_OUTS):
        raise ValueError(f"hold_out must be one of {HOLD_OUTS}, got {hold_out!r}")
    data, hidden = data_and_folds(fit, x, mask, options, hold_out, mode, folds, rng)
    ranks.sort(key=lambda rank: _core_size(rank, data.shape))
    largest = max(_sizes(ranks[-1]))
    checks.dense_size((max(data.shape), largest, largest), "the normal matrices")
    with Progress("select_rank", None, progress) as bar:
        study = _Study(data, Fitter(fit, options, seed, bar), hidden, rng)
        for rank in ranks:
            study.add(rank)
        return study.conclusion()


def _checked_ranks(ranks: Any) -> list[Any]:
    def checked(rank: Any) -> Any:
        if checks.is_sequence(rank):
            return tuple(size if size is None else checked(size) for size in rank)
        return checks.integer(rank, "each of ranks", 1)

    if not isinstance(ranks, Iterable):
        raise TypeError(f"ranks must be several ranks, such as range(1, 9), got {ranks!r}")
    given = [checked(rank) for rank in islice(ranks, _MAX_RANKS + 1)]
    if not 1 <= len(given) <= _MAX_RANKS:
        got = "more" if given else "none"
        raise ValueError(f"ranks must hold from 1 to the limit of {_MAX_RANKS} ranks, got {got}")
    return [*dict.fromkeys(given)]


def _core_size(rank: Any, shape: tuple[int, ...]) -> int:
    """What orders the ranks. None keeps a mode whole."""
    pairs = zip(checks.one_or_more(rank), shape, strict=False)
    return math.prod(size or whole for size, whole in pairs)


def _sizes(rank: Any) -> list[int]:
    return [size or 1 for size in checks.one_or_more(rank)]


def _next_rank(rank: Any) -> Any:
    return tuple(size and size + 1 for size in rank) if isinstance(rank, tuple) else rank + 1


def _adds_minor(low: RankRow, high: RankRow) -> bool:
    """Whether the components that `high` has beyond those of `low` are, on average, minor."""
    added = max(max(_sizes(high.rank)) - max(_sizes(low.rank)), 1)
    before, after = low.error**2, high.error**2
    return before - after < _MINOR_OF_DATA * added and after > before * _MINOR_OF_REST**added


class _Study:
    """The trials of ascending ranks, and what follows from them."""

    def __init__(
        self, data: Dataset, fitter: Fitter, folds: Folds, rng: np.random.Generator
    ) -> None:
        self.data, self.fitter, self.folds = data, fitter, folds
        self.trials, self.rows, self.settled = list[Trial](), list[RankRow](), set[int]()
        self.split_mode: Any = data.split_mode(folds.mode)
        self.splits = []
        if self.split_mode is not None:
            self.splits = checked_splits(_SPLITS, data, self.split_mode, rng)

    def _has_components(self, model: Any) -> bool:
        """Whether halves can show that a model's components mean something. A matrix's do not."""
        return isinstance(model, CPTensor | Parafac2Tensor) and model.ndim > 2 and bool(self.splits)

    def add(self, rank: Any, evidence: bool = True) -> None:
        """Try a higher rank. Once components turn minor, it seldom wins, and gets one start."""
        spare = len(self.rows) > 1 and _adds_minor(*self.rows[-2:])
        wishes = _SHORT | ({"starts": 1} if spare or rank == 1 else {})
        trial = self.folds.trial(self.fitter, rank, **wishes)
        starts = trial.models[:1] if self._is_start(trial.models[0]) else []
        (model,) = self.fitter.each([self.data], rank, starts, **_ROUGH)
        is_split = evidence and self._has_components(model)
        agreement = self._agreement(rank, 1, **_ROUGH, starts=1) if is_split else math.nan
        fitted = relative_error(self.data, model)
        self.trials.append(trial)
        self.rows.append(RankRow(rank, fitted, math.nan, math.nan, math.nan, agreement, model))

    def _is_start(self, model: Any) -> bool:
        takes_start = "init" in self.fitter.open
        return takes_start and isinstance(model, CPTensor) and model.shape == self.data.shape

    def _agreement(self, rank: int, splits: int, whole: Any = None, **wishes: Any) -> float:
        arguments = self.fitter, rank, self.split_mode, self.splits[:splits], whole
        found = compare_halves(self.data, *arguments, **wishes)
        return min(found.scores)

    def conclusion(self) -> RankSelection:
        """Choose, and fit the chosen rank to the end."""
        count = len(self.rows)
        best: int | None = self._without_minor(self._sufficient(range(count)))
        interpretable = None
        if self._has_components(self.rows[0].model):
            best = interpretable = self._reproducible(best)
            if best is None and count > 1:
                warn("no rank is best: none has components that both halves of the data share")
        if 0 < count - 1 == best and self.rows[-1].rank != self.data.highest_rank:
            self.add(_next_rank(self.rows[-1].rank), evidence=False)
            if self._without_minor(self._sufficient(range(count + 1))) == count:
                best = None
                warn("no rank is best: the held-out error is still falling; try higher ranks")
            del self.rows[count:], self.trials[count:]
        if best is not None:
            self._finish(best)
        errors = self.folds.errors(self.trials, [row.model for row in self.rows])
        limit = sum(min(errors)) + self.data.eps**0.75
        predictive = self._sufficient([n for n in range(count) if errors[n][0] <= limit])
        if best is None:
            self._finish(predictive)
        rows = tuple(map(self._completed, self.rows, errors))
        chosen = [None if n is None else rows[n].rank for n in (best, predictive, interpretable)]
        return RankSelection(chosen[0], rows, *chosen[1:])

    def _sufficient(self, rows: Iterable[int]) -> int:
        """The first of these whose hidden entries are within a standard error of the best.

        That of the differences, entry by entry, is the sharper one, unless a few are wild.
        """
        losses, error = {n: self.trials[n].losses for n in rows}, self.folds.standard_error
        least, rounding = min(losses.values(), key=np.mean), self.data.eps**1.5
        return next(
            n
            for n, own in losses.items()
            if np.mean(own - least) <= min(error(own - least), error(least)) + rounding
        )

    def _without_minor(self, last: int) -> int:
        """The first row to which the others add only minor components, if those chase structure."""
        if self.folds.loss:  # squares do not tell which components matter to another loss
            return last
        if isinstance(self.rows[0].model, CoupledModels):  # minor in all may be major in one
            return last
        rows = self.rows[: last + 1]
        major = next(
            n for n, low in enumerate(rows) if all(_adds_minor(low, high) for high in rows[n + 1 :])
        )
        return major if major < last and leaves_structure(self.data, rows[-1].model) else last

    def _reproducible(self, last: Any) -> int | None:
        """The last row up to that one that is sound, and whose halves agree in a closer study."""
        for n in range(last, -1, -1):
            self._settle(n)
            row = self.rows[n]
            if isinstance(row.model, CPTensor) and least_cosine(row.model) < _CANCELLING:
                continue
            whole = row.model if self._is_start(row.model) and row.model.info else None
            agreement = self._agreement(row.rank, _SPLITS, whole, **_SHORT)
            self.rows[n] = replace(row, agreement=agreement)
            if agreement >= _REPRODUCIBLE ** (row.model.ndim - len(self.data.own_modes(0))):
                return n
        return None

    def _settle(self, n: int) -> None:
        """Give a row the fit that the user would get, unless its short one did better."""
        row = self.rows[n]
        if n not in self.settled and self._is_start(row.model):
            (model,) = self.fitter.each([self.data], row.rank)
            if model.info and misfit(model) < misfit(row.model):
                self.rows[n] = replace(row, model=model, error=model.info.error)
        self.settled.add(n)

    def _finish(self, n: int) -> None:
        """Fit a row to the end, with the fit's warnings."""
        self._settle(n)
        row = self.rows[n]
        start = {"init": row.model} if self._is_start(row.model) else {}
        model = self.fitter(self.data, row.rank, **start)
        self.rows[n] = replace(row, model=model, error=relative_error(self.data, model))

    def _completed(self, row: RankRow, errors: tuple[float, float]) -> RankRow:
        """A row with the figures that depend on its final model."""
        model, row = row.model, replace(row, held_out_error=errors[0], standard_error=errors[1])
        if not isinstance(model, CPTensor) or self.folds.loss:
            return row
        if getattr(model.info, "missing", 0) and model.rank**model.ndim > LARGEST_DIRECT_CORE:
            return row  # it would take longer than the fits
        return replace(row, core_consistency=core_consistency(self.data.argument, model))
