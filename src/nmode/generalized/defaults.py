"""Sets up the objective of a fit: its units, and the penalties that it gets by default."""

import math
from dataclasses import replace

import numpy as np

from nmode.cp.problem import Problem
from nmode.cp.ridge import beside, for_assumed_noise, noise_strength
from nmode.generalized.objective import Objective
from nmode.generalized.starts import Starts
from nmode.generalized.terms import Term
from nmode.losses import LOSSES, Bernoulli, Gamma, Loss, NegativeBinomial, Poisson
from nmode_backends import Array

# The least ridge of a model with signs, over the noise. It keeps components from cancelling.
_LEAST_STRENGTH = 1e-4
# The ridge of log-odds, which are infinite without one wherever the data is separable. Held-out
# zeros and ones of real data are predicted best at 2 to 4.
_LINKED_RIDGE = 3.0
# With more parameters than this for each observed entry, the residuals understate the noise.
_CROWDED = 0.5


def chosen_objective(
    starts: Starts, loss: Loss, problem: Problem, ridge: float | None, fixed_norm: float
) -> Objective:
    """The objective for the user's `ridge`, if the fixed factors were divided by `fixed_norm`."""
    term, operand, constant = starts.term, problem.operand, starts.term.ones()
    constant[0] = loss.link(term.xp, constant[0] * starts.mean)
    unit, scale = abs(float(term.gradients(loss, constant)[0])) or 1.0, float(operand.scale)
    if type(loss) not in LOSSES.values():
        _check_derivative(term, loss, constant, unit)
    if not loss.nonnegative:
        scale *= math.sqrt(term.total(lambda x, m: (starts.targets(x) / scale) ** 2)) or 1
    objective = Objective(term, starts.loss, loss, problem, scale, unit, fixed_norm=fixed_norm)
    ridge = _linked_ridge(starts) if ridge is None and loss._has_link else ridge
    if ridge is not None:
        held = beside(operand, np.array(ridge / objective.ridge_unit)) if ridge else None
        return replace(objective, problem=replace(problem, ridge=held))
    strength = float(noise_strength(problem, starts.rank)) if operand.missing else 0.0
    strength = strength if loss.nonnegative else max(strength, _LEAST_STRENGTH)
    least = float(for_assumed_noise(problem, starts.rank, _CROWDED)) if operand.missing else 0.0
    is_counted = operand.missing and isinstance(loss, Poisson | NegativeBinomial | Gamma)
    counted = [n for n in problem.free if is_counted and n not in problem.constraints]
    return replace(objective, strength=strength or None, least_ridge=least, counted=counted)


def _linked_ridge(starts: Starts) -> float:
    """The ridge also pulls the base rate towards one half, which must not double the rarer value.

    It is halved until then, so that a small change of the data leaves it.
    """
    if not isinstance(starts.loss, Bernoulli):
        return _LINKED_RIDGE
    term, mean, order = starts.term, starts.mean, len(starts.term.shape)
    rarer = min(mean, 1 - mean) * term.total(lambda x, m: m)
    base = max(abs(math.log(mean / (1 - mean))), 1)
    added = _LINKED_RIDGE * base ** (2 / order - 1) * math.prod(term.shape) ** (1 / order)
    return math.ldexp(_LINKED_RIDGE, min(math.floor(math.log2(rarer / added)), 0))


def _check_derivative(term: Term, loss: Loss, factors: list[Array], deviance: float) -> None:
    """With a wrong one, a fit would find no step that helps, and so seem to have converged."""
    xp = term.xp

    def rise(x: Array, m: Array) -> Array:
        step = 1e-3 * xp.abs(m) * xp.sign(loss.evaluate(xp, x, m)[1])
        return loss.evaluate(xp, x, m + step)[0] - loss.evaluate(xp, x, m - step)[0]

    expected = term.total(lambda x, m: 2e-3 * xp.abs(m * loss.evaluate(xp, x, m)[1]), factors)
    is_clear = expected > 1e3 * xp.finfo(term.dtype).eps * max(deviance, 1)
    if is_clear and not 0.6 < (ratio := term.total(rise, factors) / expected) < 1.6:
        raise ValueError(
            f"{type(loss).__name__}.evaluate must return a deviance and its derivative "
            f"in m, but the deviance changes {ratio:.3g} times as fast as that derivative says"
        )
