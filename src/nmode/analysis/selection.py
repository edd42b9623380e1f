"""`select_rank`: a study of several CP ranks, and the rule that chooses among them."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np

from nmode import checks
from nmode.algebra.arrays import real_dot
from nmode.analysis.cross_validation import MAX_FOLDS, Folds, Trial
from nmode.analysis.diagnostics import consistency
from nmode.analysis.observations import MAX_DENSE_CELLS, observe
from nmode.cp.degeneracy import warn_if_degenerate
from nmode.cp.multistart import Multistart
from nmode.cp.plan import Plan, default_tol
from nmode.cp.problem import Constraints
from nmode.cp.result import best_model
from nmode.cp.starts import random_factors, singular_factors, unit_rows
from nmode.fitting.driver import Stopping
from nmode.models.cp import CPTensor
from nmode.operands.intake import Intake, warn_of_unobserved
from nmode.operands.sparse import SparseOperand
from nmode.progress import Progress

_MAX_RANKS = 1000
# Fits that are only compared need the error less precisely than the held-out entries measure it.
_STUDY_TOL, _STUDY_SWEEPS = 3e-3, 60
# The models of the rows are fitted further, and the chosen one as far as `cp_als` would.
_ROW_TOL, _FINAL_SWEEPS = 3e-4, 1000
# A fit has found a better minimum, and not just converged further, below this share of the error.
_BETTER_MINIMUM = 1 - _STUDY_TOL
# A minor component explains under this share of the data's squares, and of those left before it.
_MINOR_OF_DATA, _MINOR_OF_REST = 1e-3, 0.5
# A residual has structure if one more component explains this many times what it would of noise.
_ABOVE_NOISE, _POWER_STARTS, _POWER_SWEEPS = 2.0, 5, 10


@dataclass(frozen=True)
class RankRow:
    """What `select_rank` found at one rank.

    Attributes:
        rank: The number of components.
        error: The relative error of `model`.
        held_out_error: The relative error in predicting entries that were hidden from the fit.
        standard_error: The uncertainty of `held_out_error`, from the choice of those entries.
        core_consistency: That of `model`, in percent.
        agreement: The mean factor match of the other starts with the best; NaN if there is one.
        model: The best start, fitted again to all observed entries.
    """

    rank: int
    error: float
    held_out_error: float
    standard_error: float
    core_consistency: float
    agreement: float
    model: CPTensor = field(repr=False, compare=False)


@dataclass(frozen=True, repr=False)
class RankSelection:
    """The chosen rank, `best`, and `rows` with the evidence on each rank. It prints as a table."""

    best: int
    rows: tuple[RankRow, ...]

    @property
    def model(self) -> CPTensor:
        """The model of the chosen rank."""
        return next(row.model for row in self.rows if row.rank == self.best)

    def __repr__(self) -> str:
        lines = ["rank     error   held-out error (s.e.)  core consistency  agreement"]
        for row in self.rows:
            core = f"{row.core_consistency:.1f}" if row.core_consistency >= 0 else "< 0"
            lines.append(
                f"{row.rank:4} {row.error:9.4g} {row.held_out_error:13.4g} "
                f"{f'({row.standard_error:.1g})':>9} {core:>17} {row.agreement:10.2f}"
                + ("  <- best" if row.rank == self.best else "")
            )
        return "\n".join(lines)


def select_rank(
    x: Any,
    ranks: Iterable[int],
    *,
    starts: int = 5,
    folds: int | None = None,
    seed: checks.Seed = 0,
    mask: Any = None,
    nonnegative: bool | Sequence[int | str] = False,
    ridge: float | None = None,
    progress: bool | None = None,
) -> RankSelection:
    """Choose the rank of a CP model by how well it predicts entries that it has not seen.

    The smallest rank whose held-out error is within a standard error of the least is chosen, if
    what it leaves looks like noise. If not, the data has structure that no CP model captures, and
    the error would creep down with every further component. Then the minor components are left
    out: those that explain under 0.1% of the data's squares and under half of those left before.

    Args:
        x: A dense, sparse or labelled tensor that fits in memory. NaN marks a hole.
        ranks: The ranks to compare, such as `range(1, 9)`.
        starts: The starts of each fit.
        folds: How many disjoint tenths of the entries are held out in turn, from 1 to 10. By
            default as many as make 2,000 entries.
        seed: Fixes the held-out entries and the starts.
        mask: True where `x` is observed.
        nonnegative: As in `cp_als`.
        ridge: As in `cp_als`.
        progress: Show a bar; by default after two seconds, in a terminal or notebook.

    Warns:
        DegeneracyWarning: If components of the chosen model diverge and cancel.

    Example:
        >>> import numpy as np, nmode
        >>> rng = np.random.default_rng(0)
        >>> x = np.einsum("ir,jr,kr->ijk", *rng.standard_normal((3, 20, 3)))
        >>> study = nmode.select_rank(x + 0.3 * rng.standard_normal(x.shape), range(1, 6))
        >>> study.best, study.model.rank, len(study.rows)
        (3, 3, 5)
    """
    ranks, rng = _checked_ranks(ranks), checks.generator(seed)
    starts = checks.integer(starts, "starts", 1)
    if folds is not None and (folds := checks.integer(folds, "folds", 1)) > MAX_FOLDS:
        raise ValueError(f"folds must be at most {MAX_FOLDS}, since each is a tenth, got {folds}")
    data = _checked_data(x, mask)
    operand, constraints = (
        data.operand,
        Constraints.checked(data.operand, nonnegative, ridge, (), data.labels.mode_names),
    )
    checks.dense_size((starts, max(operand.shape), ranks[-1], ranks[-1]), "the normal matrices")
    rough = Stopping(_STUDY_TOL, _STUDY_SWEEPS, _exact(operand.eps) / 10)
    plans = [Plan(rank, rough, rng, starts=starts, constraints=constraints) for rank in ranks]
    with Progress("select_rank", None, progress) as bar, operand.backend.fitting(operand.device):
        trials, best = _cross_validate(Folds(data, folds, rng), plans, operand.eps, bar)
        models = [
            _refit(data, plan, t.model, _ROW_TOL, bar)
            for plan, t in zip(plans, trials, strict=True)
        ]
        major = _last_major(trials[: best + 1])
        if major < best and _leaves_structure(data, models[best], rng):
            best = major
        final = replace(plans[best], stopping=Stopping(0, _FINAL_SWEEPS, 4 * operand.eps))
        models[best] = _refit(data, final, models[best], default_tol(operand), bar)
        warn_of_unobserved(operand.unobserved_slices())
        if not constraints.ridge:
            warn_if_degenerate(models[best])
        rows = tuple(_row(data, *pair) for pair in zip(trials, models, strict=True))
    return RankSelection(ranks[best], rows)


def _checked_ranks(ranks: Any) -> list[int]:
    if not isinstance(ranks, Iterable):
        raise TypeError(f"ranks must be several ranks, such as range(1, 9), got {ranks!r}")
    given = [checks.integer(rank, "each of ranks", 1) for rank in islice(ranks, _MAX_RANKS + 1)]
    if not 1 <= len(given) <= _MAX_RANKS:
        got = "more" if given else "none"
        raise ValueError(f"ranks must hold from 1 to the limit of {_MAX_RANKS} ranks, got {got}")
    return sorted(set(given))


def _checked_data(x: Any, mask: Any) -> Intake:
    data = observe(x, mask, study=True)
    if isinstance(data.operand, SparseOperand) and not data.operand.missing:
        raise ValueError(
            f"x has shape {data.operand.shape}, above the limit of {MAX_DENSE_CELLS:.0e} cells "
            "for sparse data whose zeros count; pass a part, or fill_value=nan if they do not"
        )
    if data.operand.count < 2:
        raise ValueError("x must have at least 2 observed entries, to hold one out")
    return data


def _exact(eps: float) -> float:
    """The error below which a fit is exact for all that a comparison can tell."""
    return float(eps**0.75)


def _cross_validate(
    folds: Folds, plans: Sequence[Plan], eps: float, progress: Progress
) -> tuple[list[Trial], int]:
    """The trial of each plan, and the index of the one that wins.

    Once components turn minor, fits are slow and seldom win, so their starts only race.

    Spare components help a fit out of local minima, so a rank may win only because all starts
    failed at the one before. That one therefore gets a further start, from the winner.
    """
    trials: list[Trial] = []
    for plan in plans:
        spare = len(trials) > 1 and _adds_minor(*trials[-2:])
        trials.append(
            folds.race(trials[-1], plan, progress) if spare else folds.trial(plan, progress)
        )
    while best := _least_within_error(trials, eps):
        pruned = folds.resumed(trials[best], plans[best - 1], progress)
        better = pruned.objectives < _BETTER_MINIMUM * trials[best - 1].objectives
        if not better.any():
            break
        trials[best - 1] = trials[best - 1].merged(pruned, better)
    return trials, best


def _refit(data: Intake, plan: Plan, start: CPTensor, tol: float, progress: Progress) -> CPTensor:
    plan = replace(plan, init=start, starts=1, stopping=replace(plan.stopping, tol=tol))
    fit = Multistart(data.operand, plan, progress)
    return best_model(data, fit, fit.run())


def _standard_error(values: np.ndarray) -> float:
    return float(values.std() / math.sqrt(max(len(values) - 1, 1)))


def _least_within_error(trials: Sequence[Trial], eps: float) -> int:
    """The first trial that is within a standard error of the best.

    That of the differences, entry by entry, is the sharper one, unless a few are wild.
    """
    least = min((trial.squares for trial in trials), key=np.mean)
    return next(
        index
        for index, excess in enumerate(trial.squares - least for trial in trials)
        if excess.mean() <= min(_standard_error(excess), _standard_error(least)) + _exact(eps) ** 2
    )


def _adds_minor(low: Trial, high: Trial) -> bool:
    """Whether the components that `high` has beyond those of `low` are, on average, minor."""
    added, before, after = high.model.rank - low.model.rank, low.squares.mean(), high.squares.mean()
    return bool(before - after < _MINOR_OF_DATA * added and after > before * _MINOR_OF_REST**added)


def _last_major(trials: Sequence[Trial]) -> int:
    """The first trial to which all later ones add only minor components."""
    return next(
        index
        for index, low in enumerate(trials)
        if all(_adds_minor(low, high) for high in trials[index + 1 :])
    )


def _leaves_structure(data: Intake, model: CPTensor, rng: np.random.Generator) -> bool:
    """Whether the power method finds a component of the residual that noise would not have.

    Of unit Gaussian noise, a rank-one tensor explains at most about (Σ √I_n)² in squares.
    """
    residual, modes = (
        data.operand.residual(data.operand.scaled(model)),
        [*range(model.ndim)] * _POWER_SWEEPS,
    )
    vectors = singular_factors(residual, random_factors(residual, _POWER_STARTS, rng), exact=False)
    for mode, rows in zip(modes, residual.mttkrps(vectors, modes), strict=True):
        vectors[mode] = unit_rows(residual, rows)
    of_noise = sum(map(math.sqrt, residual.shape)) ** 2 / math.prod(residual.shape)
    explained = data.operand.xp.max(real_dot(data.operand.xp, rows, rows))
    return float(explained) > _ABOVE_NOISE * of_noise * float(residual.energy)


def _row(data: Intake, trial: Trial, model: CPTensor) -> RankRow:
    error = math.sqrt(trial.squares.mean())
    spread = _standard_error(trial.squares) / (2 * error) if error else 0.0
    core = consistency(data.operand, data.operand.scaled(model))
    assert model.info is not None
    return RankRow(model.rank, model.info.error, error, spread, core, trial.agreement, model)
