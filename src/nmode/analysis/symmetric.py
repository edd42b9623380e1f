"""`symmetric_cp`: a CP model with the same factor in every mode."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from nmode import checks
from nmode.algebra.arrays import is_complex
from nmode.algebra.cells import cell_keys, rows_of
from nmode.algebra.norms import squared_norm
from nmode.analysis.exact_fits import gaussian
from nmode.analysis.observations import observe
from nmode.analysis.symmetric_steps import Point, SymmetricSteps
from nmode.cp.degeneracy import warn_if_degenerate
from nmode.cp.given import given_start
from nmode.cp.multistart import Multistart
from nmode.cp.plan import Plan, default_tol
from nmode.cp.result import normalized
from nmode.cp.starts import random_factors
from nmode.fitting.driver import Observers, Record, Stopping, iterate, read
from nmode.fitting.life_cycle import Fit, Options, fitted
from nmode.models.cp import CPTensor, normal_form
from nmode.operands.base import Operand
from nmode.operands.intake import Intake, take_in
from nmode.progress import Progress
from nmode_backends import Array

# The unconstrained fit is only a start.
_START_TOL, _START_SWEEPS = 1e-4, 500


def symmetric_cp(
    x: Any,
    rank: int,
    *,
    init: Any = "auto",
    starts: int = 5,
    seed: checks.Seed = 0,
    tol: float | None = None,
    max_iter: int = 1000,
    mask: Any = None,
    progress: bool | None = None,
) -> CPTensor:
    """Fit Σ_r w_r a_r ∘ a_r ∘ … ∘ a_r to a symmetric tensor.

    The least rank with an exact fit to a complex `x` is its symmetric rank. An ordinary CP fit
    gives the start, from which Gauss-Newton steps move the one factor. No gradient is recorded.

    Args:
        x: A dense, sparse or labelled tensor that no permutation of its modes changes. NaN marks
            a hole; the holes need not be symmetric, but the observed entries must agree.
        rank: The number of components.
        init: The first start, as in `cp_als`. Of a model, the first factor is used.
        starts: How many starts to run; the best is returned.
        seed: Fixes the starts.
        tol: The relative improvement at which to stop: about 1e-8, or 1e-5 in single precision.
        max_iter: The most steps.
        mask: True where `x` is observed.
        progress: Show a bar; by default after two seconds, in a terminal or notebook.

    Returns:
        A model whose factors are all equal, with unit columns and weights of descending size. They
        are non-negative unless `x` is real and of even order, where no column can take a sign.

    Warns:
        ConvergenceWarning: If `max_iter` ended the fit.
        DegeneracyWarning: If components diverge and cancel.

    Example:
        >>> import numpy as np, nmode
        >>> a, b = np.array([0.6, 0.8]), np.array([1.0, 0.0])
        >>> model = nmode.symmetric_cp(3 * nmode.outer([a] * 4) - nmode.outer([b] * 4), 2)
        >>> model.weights.round(6), model.factors[0][:, 0].round(6)
        (array([ 3., -1.]), array([0.6, 0.8]))
    """
    options = Options.checked("symmetric_cp", init, starts, seed, tol, max_iter, None, progress)
    plan = partial(_SymmetricFit, rank=checks.integer(rank, "rank", 1), x=x, mask=mask)
    return fitted(options, partial(take_in, x, mask=mask), plan)


class _SymmetricFit(Fit[CPTensor]):
    """Fits without the constraint, then with it. Each stage ends once any start is exact."""

    def __init__(
        self, intake: Intake, options: Options, progress: Progress, rank: int, x: Any, mask: Any
    ) -> None:
        super().__init__(intake, options, progress)
        operand, starts = intake.operand, checks.integer(options.starts, "starts")
        checks.dense_size((starts, max(*operand.shape, rank), rank), "the factors")
        init = given_start(options.init, intake, rank, ()) or options.init
        self.stopping = self.stopping_rule(default_tol(operand), 4 * operand.eps)
        rough = Stopping(_START_TOL, _START_SWEEPS, self.stopping.floor)
        self.plan, self.record = Plan(rank, rough, options.rng, init, starts), Record(starts)
        with operand.backend.fitting(operand.device), np.errstate(all="ignore"):
            _check_symmetric(x, mask, operand, options.rng)

    @np.errstate(all="ignore")
    def run(self) -> CPTensor:
        operand, plan = self.intake.operand, self.plan

        def has_exact(record: Record) -> bool:
            return bool(np.any(record.converged & (record.errors < 100 * operand.eps)))

        starts = Multistart(operand, plan, self.progress)
        free = starts.run(lambda runs: has_exact(runs.record))
        rows = _shared_rows(operand, normalized(starts, free.factors)[1], plan.rng)
        if isinstance(plan.init, CPTensor):
            given = plan.init.normalize().factors[0].mT
            rows = operand.xp.concat([given[None, ...], rows[1:, ...]])
        record = self.record = Record(rows.shape[0])
        observers = Observers(self.progress, lambda _: has_exact(record))
        state = iterate(SymmetricSteps(starts.problem, rows), self.stopping, record, observers)
        self.interrupted = record.interrupted
        return _best_model(self.intake, Point(*state), record)

    def so_far(self) -> CPTensor | None:
        latest = self.record.latest
        return latest and _best_model(self.intake, Point(*latest()), self.record)

    def review(self, model: CPTensor) -> None:
        warn_if_degenerate(model)


def _best_model(intake: Intake, point: Point, record: Record) -> CPTensor:
    operand, errors = intake.operand, np.sqrt(read([point.squared_error])[0])
    best = int(errors.argmin())
    info = record.info(errors, np.array(best), missing=operand.missing, starts=len(errors))
    weights, factor = _in_normal_form(operand, point.weights[best, :, 0], point.rows[best, ...])
    return CPTensor(weights, [factor] * len(operand.shape), info=info, **intake.labels._asdict())


def _check_symmetric(x: Any, mask: Any, operand: Operand, rng: np.random.Generator) -> None:
    if len(set(operand.shape)) > 1:
        raise ValueError(f"x must have one size in every mode, got shape {operand.shape}")
    if operand.missing:
        symmetric = _asymmetry(observe(x, mask).operand) <= operand.eps
        mean = "nmode.symmetrize(where(observed, x, 0)) / nmode.symmetrize(observed)"
    else:
        symmetric, mean = _ignores_order(operand, rng), "nmode.symmetrize(x)"
    if not symmetric:
        raise ValueError(
            f"x must be symmetric, but permuting its modes changes it; pass the mean over the "
            f"permutations, {mean}, or use cp_als"
        )


def _asymmetry(operand: Operand) -> float:
    """How far observed entries whose indices are permutations of each other differ, squared."""
    backend, xp, (coords, values) = operand.backend, operand.xp, operand.entries()
    ascending = rows_of(xp.sort(coords, axis=0))
    keys, order = backend.sparse.sort(*cell_keys(backend, ascending, operand.shape))
    steps = xp.diff(xp.take(values, order))
    return float(squared_norm(backend, xp.where(xp.diff(keys) == 0, steps, 0)))


def _ignores_order(operand: Operand, rng: np.random.Generator) -> bool:
    """Contract with random vectors: a symmetric tensor does not see which goes to which mode."""
    xp, (a, b, *rest) = operand.xp, random_factors(operand, 4, rng)
    # A swap and a rotation generate all permutations.
    value, *others = (
        xp.vecdot(vectors[0], next(operand.mttkrps(vectors, [0])))
        for vectors in ([a, b, *rest], [b, a, *rest], [b, *rest, a])
    )
    size, *changes = read([xp.abs(value), *(xp.abs(v - value) for v in others)]).sum(axis=1)
    return bool(max(changes) <= operand.eps**0.5 * size)


def _shared_rows(operand: Operand, factors: Sequence[Array], rng: np.random.Generator) -> Array:
    """The first factor's columns as rows (starts, R, I), shaken as far as the last one's differ."""
    xp = operand.xp
    first, last = (xp.reshape(factors[n].mT, (-1, *factors[n].mT.shape[-2:])) for n in (0, -1))
    gaps = xp.abs(1 - xp.abs(xp.vecdot(first, last)))[..., None] / first.shape[-1] ** 0.5
    return first + gaps * gaussian(operand.backend, rng, first.shape, first)


def _in_normal_form(operand: Operand, weights: Array, rows: Array) -> tuple[Array, Array]:
    """CP's normal form puts each phase in the first mode. Spread it, or give it to the weight."""
    xp, ndim = operand.xp, len(operand.shape)
    weights, (first, factor, *_) = normal_form(operand.backend, weights, [rows.mT] * ndim)
    weights = weights * xp.astype(operand.scale, weights.dtype)
    phases = xp.vecdot(factor.mT, first.mT)
    if is_complex(xp, rows.dtype):
        return weights, factor * phases ** (1 / ndim)
    return (weights, first) if ndim % 2 else (weights * xp.sign(phases), factor)
