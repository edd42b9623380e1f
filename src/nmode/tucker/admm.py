"""The sweeps of a non-negative Tucker fit, by AO-ADMM (Huang, Sidiropoulos and Liavas, 2016).

Non-negative columns overlap, so the equations of a factor and of the core are ill conditioned.
ADMM inverts them, where HALS and gradient steps would creep.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nmode.algebra.arrays import Bases, along, nonzero_or_one, overlaps, real_dot, without
from nmode.fitting.driver import State, read
from nmode.operands.base import Operand
from nmode.tucker.modes import Modes
from nmode.tucker.point import Point, noise_level
from nmode_backends import Array, Backend

# The steps of ADMM on a factor or the core, and the share of a full reflection in each.
_STEPS, _RELAXATION = 6, 0.8
# Momentum makes single gains uneven, so they are averaged over this many sweeps. Fewer do for a
# fit of complete data whose start has waited for its swamps to end.
_WINDOW, _SHORT_WINDOW = 10, 4
# A nearly exact fit creeps on without end, so gains are relative to at least this error.
_SMALL = 1e-3

Operator = Callable[[Array], Array]


class Goal(NamedTuple):
    """Minimize |data − model|² on the observed entries + pull · |guide − model|² on all.

    Attributes:
        data: None to fit the guide alone, which takes no pass over the data.
        guide: A Tucker model of the data with orthonormal factors, or None.
        floor: Without data, what is added to the squared error: that of the guide itself.
    """

    data: Operand | None
    guide: Any = None
    pull: float = 0.0
    floor: float = 0.0


class Admm:
    """Updates each factor and then the core, from a guess that continues the last step.

    A sweep is kept only if it is better. Without data, a leading axis may count several starts.

    Attributes:
        values: The objective of each start.
        caution: What multiplies ADMM's penalty. A large one makes it projected gradient descent.
        boldness: With holes, a sweep fits the guess plus this multiple of its residual. For 1,
            that is the data with the guess in its holes, whose fit cannot raise the objective.
    """

    interval = 1

    def __init__(self, operand: Operand, goal: Goal, start: Point, settled: bool = False) -> None:
        self.backend, self.xp, self.order = operand.backend, operand.xp, len(start.bases)
        self.goal, self.fit, self.previous = goal, start, start
        self.unfold = Modes(operand).unfold
        self.boldness = math.prod(operand.shape) / operand.count
        inner = self._target(start)(start.bases)
        lost = self._lost(start.core, overlaps(self.xp, start.bases, start.bases), inner)
        self.values, self.squared_errors = self._measured(start, lost)
        self.streak, self.caution = np.zeros_like(self.values), np.ones_like(self.values)
        self.window = _SHORT_WINDOW if settled and not operand.missing else _WINDOW
        self.recent = np.full((self.window + 1, len(self.values)), math.inf)

    def advance(self, sweeps: int) -> tuple[np.ndarray, np.ndarray]:
        guess = self._guess()
        trial, lost = self.sweep(guess, self._target(guess))
        values, squared_errors = self._measured(trial, lost)
        kept = values <= self.values
        self.previous, self.fit = self.fit, trial.where(self.backend, kept, self.fit)
        self.values = np.where(kept, values, self.values)
        self.squared_errors = np.where(kept, squared_errors, self.squared_errors)
        self._adapt(kept)
        self.recent = np.vstack([self.recent[1:], np.sqrt(self.values)])
        falls = (self.recent[0] - self.recent[-1]) / self.window
        return np.sqrt(self.squared_errors)[None], falls / np.maximum(self.recent[-1], _SMALL)

    def _adapt(self, kept: np.ndarray) -> None:
        """After a failure, first give up momentum, and then shorten the steps."""
        timid = self.streak < 2
        self.caution = np.clip(self.caution * np.where(kept, 0.7, 1 + 3 * timid), 1, 1e6)
        self.boldness = max(self.boldness * (1.02 if kept[0] else 0.5 if timid[0] else 0.8), 1)
        self.streak = (self.streak + 1) * kept

    def sweep(self, fit: Point, project: Callable[[Bases], Array]) -> tuple[Point, Array]:
        """A better model of the tensor z that `project` contracts, and |z − model|² − |z|²."""
        xp, core, factors = self.xp, fit.core, list(fit.bases)
        grams, caution = overlaps(xp, factors, factors), self._by_start(self.caution, core, 0)
        for n in fit.modes:
            slices, old = self.unfold(core, n).mT, factors[n]
            gram = self.unfold(_times(xp, core, without(grams, n)), n) @ slices
            right = self.unfold(project(without(factors, n)), n) @ slices
            right = right if self.goal.data else self.goal.guide.bases[n] @ right
            new = _better_factor(self.backend, old, gram, right, caution)
            # The core takes the lengths. A column that vanished keeps its direction, to return.
            lengths = xp.sqrt(real_dot(xp, new.mT, new.mT))[..., None, :]
            factors[n] = new = xp.where(lengths > 0, new / nonzero_or_one(xp, lengths), old)
            core = core * along(xp, lengths[..., 0, :], n, self.order)
            grams[n] = new.mT @ new
        inner = project(factors)
        core = _better_core(xp, core, grams, inner, caution)
        return Point(core, factors), self._lost(core, grams, inner)

    def _lost(self, core: Array, grams: Bases, inner: Array) -> Array:
        return real_dot(self.xp, core, _times(self.xp, core, grams) - 2 * inner, axes=self.order)

    def _by_start(self, values: np.ndarray, like: Array, axes: int | None = None) -> Array:
        """Host numbers as an array with `axes` more axes, or one that broadcasts against `like`."""
        lead = self.fit.core.shape[: -self.order]
        shape = (*lead, *[1] * (like.ndim - len(lead) if axes is None else axes))
        return self.backend.from_numpy(values.reshape(shape), like.device, like.dtype)

    def _guess(self) -> Point:
        xp, momentum = self.xp, np.maximum(self.streak - 1, 0) / (self.streak + 2)

        def continued(new: Array, old: Array) -> Array:
            return _positive(xp, new + self._by_start(momentum, new) * (new - old))

        return Point.zipped(continued, self.fit, self.previous) if momentum.any() else self.fit

    def _target(self, guess: Point) -> Callable[[Bases], Array]:
        """What contracts the complete tensor that the next sweep fits.

        Of the guide alone, a mode that is skipped stays in the coordinates of its core.
        """
        backend, xp, (data, guide, pull, _) = self.backend, self.xp, self.goal
        if data is None:
            return lambda factors: _times(
                xp,
                guide.core,
                [u if u is None else q.mT @ u for q, u in zip(guide.bases, factors, strict=True)],
            )
        if not data.missing:
            return data.project
        residual, step = data.residual(guess.model()), self.boldness / (1 + pull * self.boldness)
        terms = [(1 - step * pull, guess)] + [(step * pull, guide)] * bool(pull)
        return lambda factors: sum(
            (weight * term.project(backend, factors) for weight, term in terms),
            step * residual.project(factors),
        )

    def _measured(self, fit: Point, lost: Array) -> tuple[np.ndarray, np.ndarray]:
        """The objectives and the squared errors."""
        backend, (data, guide, pull, floor) = self.backend, self.goal
        if data is None:
            squares = np.abs(read([backend.dot(guide.core, guide.core) + lost])[0]) + floor
            return squares, squares
        squares = read([data.energy + lost])[0]
        if data.missing or squares[0] < noise_level(data):
            squares = read([data.squared_residual(fit.model())])[0]
        if not pull:
            return squares, squares
        inside = fit.project(backend, guide.bases)
        whole = backend.dot(fit.core, fit.project(backend, fit.bases))
        outside = whole - backend.dot(inside, inside)
        apart = backend.dot(inside - guide.core, inside - guide.core) + outside
        return squares + pull * max(float(apart), 0.0), squares

    def state(self) -> State:
        return self.fit.state()

    def keep(self, items: Array) -> None:
        self.fit, self.previous = self.fit.take(self.xp, items), self.previous.take(self.xp, items)
        kept = self.backend.to_numpy(items)
        self.values, self.squared_errors = self.values[kept], self.squared_errors[kept]
        self.streak, self.caution = self.streak[kept], self.caution[kept]
        self.recent = self.recent[:, kept]


def _better_factor(
    backend: Backend, factor: Array, gram: Array, right: Array, caution: Array
) -> Array:
    """Towards the least-squares solution of `factor @ gram = right` that is not negative."""
    xp, rank = backend.xp, gram.shape[-1]
    units = nonzero_or_one(xp, xp.sqrt(xp.abs(xp.linalg.diagonal(gram))))[..., None, :]
    eye, hessian = xp.eye(rank, dtype=gram.dtype, device=gram.device), gram / (units * units.mT)
    volume = xp.linalg.slogdet(hessian + _least(xp, gram) * eye).logabsdet
    penalty = (caution * xp.exp(volume / rank))[..., None, None]
    matrix = _RELAXATION * backend.solve(penalty * eye + hessian, penalty * eye - hessian)
    slope = (right - factor @ gram) / (units * penalty)
    return _admm(xp, factor * units, slope, lambda x: x @ matrix) / units


def _better_core(xp: Any, core: Array, grams: Bases, inner: Array, caution: Array) -> Array:
    """The same for the core, whose Hessian is the Kronecker product of the `grams`."""
    penalty, curvatures, forth = caution, 1, list(grams)
    for n, (values, forth[n]) in _eigenpairs(xp, grams).items():
        roots = (values + _least(xp, core)) ** (1 / values.shape[-1])
        penalty = penalty * xp.prod(roots, axis=-1)
        curvatures = curvatures * along(xp, values, n, len(grams))
    penalty, back = penalty[(..., *[None] * len(grams))], [v if v is None else v.mT for v in forth]
    gains = _RELAXATION * (penalty - curvatures) / (penalty + curvatures)
    slope = (inner - _times(xp, core, grams)) / penalty

    def reflected(x: Array) -> Array:
        return _times(xp, gains * _times(xp, x, forth), back)

    return _admm(xp, core, slope, reflected)


def _admm(xp: Any, start: Array, slope: Array, reflected: Operator) -> Array:
    """Minimize a quadratic with the Hessian H over the arrays that are not negative.

    One array holds the solution as its positive part, and the multipliers as its negative part.
    A step is then that of Douglas and Rachford, in which the bound reflects by `abs`.

    Args:
        slope: The direction of steepest descent at `start`, over the penalty ρ. That is the
            geometric mean of H's eigenvalues, times the caution.
        reflected: Multiplies by (ρ − H) / (ρ + H), and by the relaxation.
    """
    both = xp.where(start > 0, start, -_positive(xp, -slope))
    offset = reflected(slope - start) + _RELAXATION * (slope + start)
    for _ in range(_STEPS):
        mirrored = reflected(xp.abs(both))
        both *= 1 - _RELAXATION
        both += mirrored
        both += offset
    return _positive(xp, both)


def _eigenpairs(xp: Any, grams: Bases) -> dict[int, tuple[Array, Array]]:
    """Those of each mode. Each call of `eigh` waits for a device, so all are padded to one size."""
    given = {n: gram for n, gram in enumerate(grams) if gram is not None}
    if not given:
        return {}
    widest, padded = max(gram.shape[-1] for gram in given.values()), []
    for gram in given.values():
        eye = xp.eye(gram.shape[-1], widest, dtype=gram.dtype, device=gram.device)
        padded.append(eye.mT @ (gram @ eye + eye))  # the padding's eigenvalues are then the least
    values, vectors = xp.linalg.eigh(xp.stack(padded))
    ranks = enumerate((n, gram.shape[-1]) for n, gram in given.items())
    return {n: (xp.abs(values[k, ..., -r:] - 1), vectors[k, ..., :r, -r:]) for k, (n, r) in ranks}


def _least(xp: Any, like: Array) -> float:
    """What is added to eigenvalues that may be zero."""
    return math.sqrt(xp.finfo(like.dtype).eps)


def _positive(xp: Any, x: Array) -> Array:
    return (x + xp.abs(x)) / 2


def _times(xp: Any, core: Array, matrices: Sequence[Array | None]) -> Array:
    """core ×_n matrices[n]ᵀ. Each product moves its mode to the end, so nothing is copied."""
    sizes, shape = core.shape[-len(matrices) :], []
    result = xp.reshape(core, (*core.shape[: -len(matrices)], 1, -1))
    for size, matrix in zip(sizes, matrices, strict=True):
        result = xp.reshape(result, (*result.shape[:-2], size, -1)).mT
        result = result if matrix is None else result @ matrix
        shape.append(result.shape[-1])
    return xp.reshape(result, (*result.shape[:-2], *shape))
