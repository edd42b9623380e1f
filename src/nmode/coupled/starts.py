"""The starts of a coupled fit, and their race.

Raw components first find their parts under a damping that removes none. Then a ridge takes each
out of the inputs that do not hold it, which least squares alone leaves open in a matrix.
"""

import math
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np

from nmode.coupled.inputs import Joined
from nmode.coupled.problem import CoupledALS, CoupledProblem, Term
from nmode.cp import ridge, starts
from nmode.cp.als import Start
from nmode.cp.core import core_shape
from nmode.cp.knockout import Field, Knockout
from nmode.cp.problem import Problem
from nmode.fitting.driver import read
from nmode.models.cp import CPTensor
from nmode.operands.dense import DenseOperand
from nmode.tucker.sketch import compress
from nmode_backends import Array

METHODS, STARTS = ("auto", "random"), 6
# The most sweeps under damping, in the heat, and in the final of the best few.
_DAMPED, _HEAT, _FINAL, _FINALISTS, _TOL = 10, 20, 60, 3, 1e-5
# Leaders whose components' norms differ by more than this, in data of norm 1, disagree.
_SAME_WEIGHT, _STRONG, _EXACT = 0.01, 0.01, 1e-5
# A residual holds a component that explains this many times what one of noise would. An exchange
# that lowers the error by less than this share is the last.
_ABOVE_CHANCE, _GAINED, _EXCHANGES = 2.0, 1e-3, 5
# A core stands in for a tensor that has this many times its entries, and at least this many.
_SAVING, _SMALL = 8, 2**14


class Entrants(CoupledALS):
    """Starts that are looked at as seldom on the host as on a device, so that the same one wins."""

    interval = 5


def on_cores(problem: CoupledProblem, rank: int) -> CoupledProblem:
    """The problem with each large, complete tensor replaced by its Tucker core."""

    def small(term: Term) -> Term:
        data = term.problem.operand
        shape = core_shape(data.shape, rank)
        if data.missing or data.pass_cost < max(_SAVING * math.prod(shape), _SMALL):
            return term
        ranks = [
            kept if kept < size else None for kept, size in zip(shape, data.shape, strict=True)
        ]
        values, bases = compress(data, ranks, rank)
        term = copy(term)
        term.problem = Problem(DenseOperand.part_of(data, values), term.problem.free, bases=bases)
        return term

    return replace(problem, terms=[small(term) for term in problem.terms])


def random_starts(
    problem: CoupledProblem, data: Joined, rank: int, rng: np.random.Generator, count: int
) -> list[Array]:
    """Random directions (count, R, I_n), with zero rows where nothing is observed."""
    operand, xp = problem.operand, problem.operand.xp
    factors = starts.random_factors(operand, rank, rng, count, data.sizes)
    for n, rows in enumerate(factors):
        seen = ridge.beside(operand, np.any(list(data.present(n).values()), axis=0) * 1.0)
        factors[n] = (xp.abs(rows) if n in problem.nonnegative else rows) * seen
    shape = (count, rank, len(problem.terms))
    return [*factors, ridge.beside(operand, np.full(shape, rank**-0.5))]


def damped(problem: CoupledProblem, factors: list[Array], knockout: Knockout) -> Field:
    """Some sweeps with a penalty on the squared weights that is as strong as the model is wrong."""
    shares = np.array([term.problem.observed_share for term in problem.terms])
    problem = problem.penalized(shares, np.ones_like(shares))
    return knockout.heat(problem, factors, _DAMPED, _TOL, Start.RAW)


def with_noise_ridge(
    problem: CoupledProblem, factors: list[Array], strengths: np.ndarray
) -> CoupledProblem:
    """The problem in which each term's ridge follows its own error at the first start."""
    squares = read([problem.squared_errors([rows[0, ...] for rows in factors])])[0]
    squares = np.clip(squares, problem.operand.eps, 1)
    whole = squares @ [term.share for term in problem.terms]
    return problem.penalized(strengths * squares / whole, orders(problem) ** -1.0)


def orders(problem: CoupledProblem) -> np.ndarray:
    """The number of modes of each term."""
    return np.array([len(term.modes) for term in problem.terms])


def race(
    problem: CoupledProblem, field: Field, strengths: np.ndarray, count: int, knockout: Knockout
) -> tuple[list[Array], int]:
    """The `count` best of damped starts, and how many agreed with the first."""
    xp, noisy = problem.operand.xp, with_noise_ridge(problem, field.factors, strengths)
    field = knockout.heat(noisy, field.factors, _HEAT, _TOL)
    agreed, shape = field.agreed(), (-1, *field.factors[-1].shape[1:])
    norms = np.sqrt(read([problem.squared_norms(field.leaders(_FINALISTS))])).reshape(shape)
    if np.ptp(np.sort(norms, axis=1), axis=0).max() <= _SAME_WEIGHT:
        return field.leaders(count), agreed
    # Many models may fit alike. The one with the fewest weights shows sooner under a strong ridge.
    strong = problem.penalized(strengths * 0 + _STRONG, orders(problem) ** -1.0, follows=False)
    rivals = knockout.heat(strong, field.factors, 2 * _HEAT, _TOL)
    both = zip(field.leaders(max(count, _FINALISTS)), rivals.leaders(_FINALISTS), strict=True)
    noisy = with_noise_ridge(problem, field.factors, strengths)
    field = knockout.heat(noisy, [xp.concat(pair) for pair in both], _FINAL, _TOL)
    agreed = min(max(agreed, field.agreed()), max(STARTS, count))
    if field.errors[0] < _EXACT:  # no noise, and so no ridge, has told the exact ones apart
        field = Field.ranked(strong, field.factors, (field.errors > _EXACT) + field.errors)
    return field.leaders(count), agreed


def with_exchanges(
    problem: CoupledProblem,
    data: Joined,
    factors: list[Array],
    rng: np.random.Generator,
    knockout: Knockout,
) -> list[Array]:
    """While the first start's residual holds a component, add that and drop the least missed.

    Beside strong components a weak one is easily overlooked, and two then share a strong one.
    """
    operand, xp, rank = problem.operand, problem.operand.xp, factors[0].shape[-2]
    best, plain = [rows[:1, ...] for rows in factors], problem.unpenalized()
    # Noise holds a rank-one term with about this share of its squares.
    shapes = [(x.intake.operand.shape, x.intake.operand.count) for x in data.inputs]
    chance = np.array([sum(map(math.sqrt, shape)) ** 2 / count for shape, count in shapes])
    for _ in range(_EXCHANGES if rank > 1 else 0):
        squares = read([plain.squared_errors(best)])[0]
        wider, gains = _with_one_more(plain, best, random_starts(problem, data, 1, rng, 1))
        if np.all(gains < _ABOVE_CHANCE * chance * squares + operand.eps**0.75):
            break
        wider = knockout.heat(problem, wider, _DAMPED, _TOL).factors
        norms = read([xp.sum(problem.squared_norms(wider), axis=-1)])[0]
        kept = [np.delete(np.arange(rank + 1), r) for r in np.argsort(norms)[:STARTS]]
        rows = operand.backend.from_numpy(np.ravel([*kept]), operand.device)
        rivals = [
            xp.reshape(xp.take(f[0, ...], rows, axis=0), (len(kept), rank, -1)) for f in wider
        ]
        field = knockout.heat(
            problem, [xp.concat(pair) for pair in zip(best, rivals, strict=True)], _HEAT, _TOL
        )
        best = field.leaders(1)
        if field.errors[0] > field.errors[field.order == 0] * (1 - _GAINED):
            break
    return [
        xp.concat([new, old[1:, ...]]) if old.shape[0] > 1 else new
        for new, old in zip(best, factors, strict=True)
    ]


def _with_one_more(
    problem: CoupledProblem, factors: list[Array], new: list[Array]
) -> tuple[list[Array], np.ndarray]:
    """Add a component, turned towards the residual, and say what it gains in each term."""
    xp, last = problem.operand.xp, len(factors) - 1
    weights_first = replace(problem, free=[last, *problem.free[:-1]])
    wider, _ = starts.unexplained(weights_first, factors, new)
    (equations,) = problem.equations(wider, [last])
    row = equations.residual(wider[last])[..., -1:, :]
    row = xp.clip(row, min=0.0) if problem.nonnegative else row
    weights = row / (equations.gram[..., None, :, -1, -1] + problem.operand.eps**2)
    wider[last] = xp.concat([factors[last], weights], axis=-2)
    return wider, read([weights * row])[0] / [term.share for term in problem.terms]


def given_start(init: Any, data: Joined, rank: int) -> list[Array] | None:
    """The factors (1, R, I_n) and weights of a user's models; None for the name of a method."""
    if isinstance(init, str) and init in METHODS:
        return None
    shapes = [tuple(data.sizes[n] for n in x.modes) for x in data.inputs]
    is_models = isinstance(init, list | tuple) and all(isinstance(m, CPTensor) for m in init)
    if not is_models or [(m.shape, m.rank) for m in init] != [(shape, rank) for shape in shapes]:
        raise ValueError(
            f"init must be one of {METHODS}, or CP models of rank {rank} and the shapes {shapes}, "
            f"got {init!r:.200}"
        )
    operand = data.inputs[0].intake.operand
    xp, factors, weights = operand.xp, dict[int, Array](), []
    for model, (intake, modes, _) in zip(init, data.inputs, strict=True):
        own, *columns = intake.operand.as_start(operand.adopted(model, "init"))._each_array()
        for n, factor in zip(modes, columns, strict=True):
            unit = factors.setdefault(n, starts.unit_rows(operand, factor.mT))
            own = own * xp.vecdot(unit, factor.mT)
        weights.append(own)
    return [rows[None, ...] for rows in (*factors.values(), xp.stack(weights, axis=-1))]
