"""Alternating least squares, as in Kolda and Bader's Figure 3.3."""

from collections.abc import Sequence
from enum import Enum, auto

import numpy as np

from nmode.algebra.arrays import nonzero_or_one, real_dot
from nmode.cp.problem import Problem
from nmode.fitting.blocks import BlockSolver, Equations
from nmode.fitting.driver import State, read
from nmode_backends import Array

# On an accelerator, reading the errors drains its queue, so it is done once in this many sweeps.
INTERVAL = 10


class Start(Enum):
    """How near to a solution a solver's first factors are."""

    RAW = auto()
    NEAR = auto()  # they solve a core of the data, or are its singular vectors
    WARM = auto()  # the fit may well be over after two sweeps


class ALS:
    """The textbook algorithm, as a solver for the driver.

    Args:
        tol: The improvement that the errors must be precise enough to show, or None if the
            operand only approximates the data, so that no precise error can be had.
        ceiling: The norm of the weights past which an item that still grows has nothing to gain.
    """

    def __init__(
        self,
        problem: Problem,
        factors: Sequence[Array],
        tol: float | None,
        start: Start,
        ceiling: float = np.inf,
    ) -> None:
        operand = problem.operand
        self.whole_problem = self.problem = problem  # the second has the ridge of this sweep
        self.factors, self.tol, self.start, self.ceiling = list(factors), tol, start, ceiling
        self.xp, self.update = operand.xp, Updates(problem, factors[0].shape[-2])
        self.on_host = operand.backend.on_host(factors[0])
        self.sweeps, self.uses_residual = 0, False
        self.squared_error: Array = None
        self.objective: Array = None
        self.fall: Array = None  # how far the objective fell of late
        self.weights: Array = None  # squared and summed, at the last look
        if problem.strength is not None:
            (equations,) = problem.equations(self.factors, problem.free[:1])
            squared_error = problem.squared_error(equations, self.factors[problem.free[0]])
            self._set_ridge(self.xp.minimum(squared_error, operand.energy))

    def _set_ridge(self, squared_error: Array) -> None:
        self.problem = self.update.problem = self.whole_problem.at(squared_error)

    def sweep(self, factors: Sequence[Array]) -> tuple[list[Array], Array]:
        """Replace each free factor in turn by the best one; return them and the squared error.

        The scale of the columns does not change the iterates, so only the result is normalized.
        """
        problem, modes = self.problem, self.problem.free
        factors = self.update.balanced(factors)
        for mode, equations in zip(modes, problem.equations(factors, modes), strict=True):
            factors[mode] = self.update(mode, equations, factors, raw=self.sweeps == 0)
        self.sweeps += 1
        if self.uses_residual:
            return factors, problem.squared_residual(factors)
        return factors, problem.squared_error(equations, factors[mode])

    def step(self, watched: bool) -> None:
        """Improve the factors. If `watched`, set `fall`, which is inf where it is unknown."""
        before = self.objective
        self._move_to(*self.sweep(self.factors))
        if watched:
            self.fall = self.objective + np.inf if before is None else before - self.objective

    def _move_to(self, factors: list[Array], squared_error: Array) -> None:
        self.factors, self.squared_error = factors, squared_error
        self.objective = self.problem.objective(squared_error, factors)

    @property
    def interval(self) -> int:
        # With tol=0 nothing depends on a look, and on a small tensor it costs as much as a mode.
        if self.on_host and (self.tol != 0 or self.problem.operand.pass_cost > 10**6):
            return 1
        return 2 if self.start is not Start.RAW and self.sweeps == 0 else INTERVAL

    def advance(self, sweeps: int) -> tuple[np.ndarray, np.ndarray]:
        squares = []
        for left in reversed(range(sweeps)):
            if self.sweeps and self.whole_problem.strength is not None:
                self._set_ridge(self.squared_error)
                self._move_to(self.factors, self.squared_error)
            self.step(watched=left < 2)
            squares.append(self.squared_error)
        earlier, self.weights = self.weights, self.problem.squared_weights(self.factors)
        earlier = self.weights if earlier is None else earlier
        values = read([*squares, self.objective, self.fall, self.weights, earlier])
        errors, (objective, fall, weights, earlier) = values[:-4], values[-4:]
        noise = self.problem.operand.eps * (1 + weights)
        if self.tol is None:
            errors = np.maximum(errors, noise)
        elif not self.uses_residual and (lost := self._lost(errors[-1], fall, noise)).any():
            self._turn_to_residual(lost)
            exact = read([self.squared_error])
            errors, fall = np.vstack([np.maximum(errors[:-1], exact), exact]), fall + np.inf
        gains = fall / (2 * objective)  # a root gains half what its square does
        return np.sqrt(errors), np.where(weights > np.maximum(self.ceiling**2, earlier), 0, gains)

    def _turn_to_residual(self, lost: np.ndarray) -> None:
        self.uses_residual = True
        self._move_to(self.factors, self.problem.squared_residual(self.factors))

    def _lost(self, error: np.ndarray, fall: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """Where a squared error taken from norms, or its fall, is too near their noise."""
        lost: np.ndarray = error < 50 * noise
        if tol := self.tol:
            lost |= (tol * error < noise) & ((self.start is Start.WARM) | (fall < 4 * noise))
        return lost

    def state(self) -> State:
        return list(self.factors)

    def keep(self, items: Array) -> None:
        self.whole_problem = self.whole_problem.take(items)
        arrays = [self.squared_error, self.weights, *self.factors]
        squared_error, self.weights, *factors = (
            self.xp.take(array, items, axis=0) for array in arrays
        )
        self._set_ridge(squared_error)
        self._move_to(factors, squared_error)


class Updates(BlockSolver):
    """Solves the normal equations of a problem's modes, each under its own constraints."""

    def __init__(self, problem: Problem, rank: int) -> None:
        super().__init__(
            problem.operand.backend, problem.operand.dtype, problem.operand.device, rank
        )
        self.problem = problem
        self.solves_rows = False  # whether non-negative rows with holes get more than HALS

    def __call__(
        self, mode: int, equations: Equations, factors: Sequence[Array], raw: bool = False
    ) -> Array:
        """The new factor of `mode`, in place of one that may be a `raw` start."""
        problem, factor = self.problem, factors[mode]
        if problem.is_scale_free:
            ridges, sizes = problem.seen_from(mode, factors)
            equations = self.with_diagonal(equations, ridges)
            if mode in problem.constraints:
                return self.constrained(equations, factor, problem.constraints[mode], sizes)
        elif problem.ridge is not None:
            gram, mttkrp = self.with_diagonal(equations, problem.ridge[..., None])
            if mode in problem.centering:  # the present mean bounds the penalty from above
                mttkrp = mttkrp + problem.ridge[..., None, None] * (
                    factor - problem.centered(mode, factor)
                )
            equations = Equations(gram, mttkrp)
        if mode in problem.support:
            equations = self.on_support(equations, problem.support[mode])
        if mode not in problem.nonnegative:
            # A raw start is so far off that correcting it loses digits; once more wins them back.
            return self.least_squares(equations, factor, 1 + (raw and mode == problem.free[0]))
        if equations.by_row and self.solves_rows:
            return self.solved_on_support(equations, self.hals(equations, factor))
        # Passes over the components are worth repeating if the data costs far more than they do.
        rank, size = factor.shape[-2:]
        passes = min(1 + problem.operand.pass_cost // (4 * rank * size + 10**5), 4)
        return self.hals(equations, factor, passes)

    def balanced(self, factors: Sequence[Array]) -> list[Array]:
        """The same model with the least penalty: each weight spread evenly over the free modes."""
        xp, free, factors = self.xp, self.problem.free, list(factors)
        if self.problem.ridge is None or self.problem.is_scale_free:
            return factors
        squares = [real_dot(xp, factors[n], self.problem.centered(n, factors[n])) for n in free]
        norms = xp.sqrt(xp.stack(squares))
        gains = xp.prod(norms ** (1 / len(free)), axis=0) / nonzero_or_one(xp, norms)
        for index, n in enumerate(free):
            factors[n] = factors[n] * gains[index, ..., None]
        return factors
