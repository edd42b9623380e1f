"""The best factor of one mode while the others are held, with and without a sign constraint."""

from collections.abc import Sequence

from nmode.algebra.arrays import nonzero_or_one, real_dot
from nmode.cp.problem import Equations, Problem
from nmode_backends import Array


class Updates:
    """Solves the normal equations of a problem's modes."""

    def __init__(self, problem: Problem, rank: int) -> None:
        operand = problem.operand
        self.problem, self.backend, self.xp = problem, operand.backend, operand.xp
        self.eye = self.xp.eye(rank, dtype=operand.dtype, device=operand.device)
        self.hold_back(0.0)
        self.solves_rows = False  # whether non-negative rows with holes get more than HALS
        self.zero = self.eye[0, 0] * 0
        self._floor = self.eye * operand.eps**3

    def hold_back(self, share: float) -> None:
        """Keep factors nearer to what they were, by adding this share to each Gram's diagonal.

        There is always just enough to make any Gram matrix invertible, whatever its scale.
        """
        least = 4 * max(self.eye.shape[0], 4) * self.problem.operand.eps
        self._held_back, self._boost = share > 0, 1 + self.eye * max(share, least)

    def invertible(self, gram: Array) -> Array:
        """The matrix with the share that is held back on its diagonal."""
        return gram * self._boost + self._floor

    def __call__(self, mode: int, equations: Equations, factor: Array, raw: bool = False) -> Array:
        """The new factor of `mode`, in place of one that may be a `raw` start."""
        equations = self.penalized(equations)
        if mode not in self.problem.nonnegative:
            # A raw start is so far off that correcting it loses digits; once more wins them back.
            return self.least_squares(equations, factor, 1 + (raw and mode == self.problem.free[0]))
        if equations.by_row and self.solves_rows:
            return self._solved_on_support(equations, self.hals(equations, factor))
        # Passes over the components are worth repeating if the data costs far more than they do.
        rank, size = factor.shape[-2:]
        passes = min(1 + self.problem.operand.pass_cost // (4 * rank * size + 10**5), 4)
        return self.hals(equations, factor, passes)

    def penalized(self, equations: Equations) -> Equations:
        """The equations with the ridge on their diagonal."""
        ridge = self.problem.ridge
        if ridge is None:
            return equations
        ridge = ridge[(..., *[None] * (2 + equations.by_row))]
        return Equations(equations.gram + ridge * self.eye, equations.mttkrp)

    def least_squares(self, equations: Equations, factor: Array, passes: int = 1) -> Array:
        """Solve the equations, by that many corrections to `factor`.

        So the regularization leaves no bias at the solution, and where the equations are
        singular the factor stays as it is. That needs no pseudo-inverse, check or sync.
        """
        gram = self.invertible(equations.gram)
        inverse = None if equations.by_row else self.backend.inverse(gram)
        if equations.is_long and not self._held_back and self._is_well_posed(gram, inverse):
            return equations.product(self.backend.inverse(equations.gram), equations.mttkrp)
        for _ in range(passes):
            residual = equations.residual(factor)
            if inverse is None:
                factor = factor + self.backend.solve(gram, residual.mT[..., None])[..., 0].mT
            else:
                better = equations.product(inverse, residual)
                better += factor  # in place: on a long mode, fresh memory costs most
                factor = better
        return factor

    def _is_well_posed(self, gram: Array, inverse: Array) -> bool:
        """Whether the plain solution, which takes a third of the time, loses under two digits."""
        if not self.backend.on_host(gram):
            return False
        inflation = self.xp.abs(self.xp.linalg.diagonal(gram * inverse))
        filled = self.xp.abs(self.xp.linalg.diagonal(gram)) > self.problem.operand.eps**2
        return bool(self.xp.all(filled & (inflation < 30)))

    def hals(self, equations: Equations, factor: Array, passes: int = 1) -> Array:
        """Give each component in turn its best non-negative values (Cichocki and Phan)."""
        xp, gram = self.xp, equations.gram + self._floor
        gram = xp.moveaxis(gram, -3, -1) if equations.by_row else gram[..., None]
        diagonal = xp.sum(gram * self.eye[..., None], axis=-2)
        couplings = xp.unstack(gram / diagonal[..., None, :], axis=-2)
        # The best change of each component, if it alone could move and had no bound.
        wanted = equations.residual(factor) / diagonal
        for _ in range(passes):
            bounds, changes = -factor, []
            for r, coupling in enumerate(couplings):
                row = (..., slice(r, r + 1), slice(None))
                changes.append(xp.maximum(wanted[row], bounds[row]))
                wanted = wanted - coupling * changes[r]
            factor = factor + xp.concat(changes, axis=-2)
        return factor

    def on_support(self, equations: Equations, factor: Array) -> Equations:
        """Equations for each row, in which the entries that are zero in `factor` stay zero."""
        support = self.xp.astype(factor > 0, factor.dtype)
        gram = equations.gram if equations.by_row else equations.gram[..., None, :, :]
        pairs = support.mT[..., :, None] * support.mT[..., None, :]
        return Equations(gram * pairs, equations.mttkrp * support)

    def _solved_on_support(self, equations: Equations, factor: Array) -> Array:
        """Solve each row for its positive entries, and keep that where it is better once clipped.

        HALS alone creeps where components overlap, as spectra do.
        """
        xp = self.xp
        solved = xp.maximum(
            self.least_squares(self.on_support(equations, factor), factor), self.zero
        )
        slopes = equations.residual(factor) + equations.residual(solved)
        return xp.where(
            xp.sum((solved - factor) * slopes, axis=-2, keepdims=True) > 0, solved, factor
        )

    def balanced(self, factors: Sequence[Array]) -> list[Array]:
        """The same model with the least penalty: each weight spread evenly over the free modes."""
        xp, free, factors = self.xp, self.problem.free, list(factors)
        if self.problem.ridge is None:
            return factors
        norms = xp.sqrt(xp.stack([real_dot(xp, factors[n], factors[n]) for n in free]))
        gains = xp.prod(norms ** (1 / len(free)), axis=0) / nonzero_or_one(xp, norms)
        for index, n in enumerate(free):
            factors[n] = factors[n] * gains[index, ..., None]
        return factors
