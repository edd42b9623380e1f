"""The update of one factor of a CP problem."""

from collections.abc import Sequence

from nmode.algebra.arrays import nonzero_or_one, real_dot
from nmode.cp.problem import Problem
from nmode.fitting.blocks import BlockSolver, Equations
from nmode_backends import Array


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
            equations = self.with_diagonal(equations, problem.ridge[..., None])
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
        norms = xp.sqrt(xp.stack([real_dot(xp, factors[n], factors[n]) for n in free]))
        gains = xp.prod(norms ** (1 / len(free)), axis=0) / nonzero_or_one(xp, norms)
        for index, n in enumerate(free):
            factors[n] = factors[n] * gains[index, ..., None]
        return factors
