"""The best factor of one mode while the others are held: its normal equations, and their solver.

Factors are rank-first, (..., R, I).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from nmode.algebra.arrays import nonzero_or_one, real_dot
from nmode.constraints.carrier import Carrier, Shares
from nmode.constraints.combination import Combination
from nmode.constraints.hard import Simplex
from nmode.constraints.penalties import wiggles
from nmode_backends import Array, Backend, Device, DType, backend_of

_LONG = 2048
_SHORT = 512  # an eigendecomposition of this size takes as long as a few sweeps
_MAX_ROUNDS = 200
# Proximal steps on a whole factor, and passes over its columns, between two sets of equations.
_STEPS, _PASSES = 10, 2


class Equations(NamedTuple):
    """The normal equations `gram @ factor = mttkrp` of one mode.

    With missing entries each row of the mode has its own matrix, and `gram` is (..., I, R, R).
    """

    gram: Array
    mttkrp: Array

    @property
    def by_row(self) -> bool:
        """Whether each row has its own matrix."""
        return bool(self.gram.ndim > self.mttkrp.ndim)

    @property
    def is_long(self) -> bool:
        """Whether a pass over the factor costs far more than all work on the one matrix."""
        return self.mttkrp.shape[-1] > _LONG and not self.by_row

    def residual(self, factor: Array) -> Array:
        """`mttkrp - gram @ factor`, the direction of steepest descent."""
        return self.plus_product(self.mttkrp, self.gram, factor, -1)

    def plus_product(
        self, start: Array, matrix: Array, rows: Array, sign: int = 1, copies: int = 1
    ) -> Array:
        """`copies * start + sign * product(matrix, rows)`."""
        if matrix.ndim <= rows.ndim and not self._is_transposed:
            return backend_of(rows).plus_matmul(start, matrix, rows, sign, copies)
        start, product = start if copies == 1 else copies * start, self.product(matrix, rows)
        return start + product if sign > 0 else start - product

    def in_units(self, units: Array) -> "Equations":
        """The equations of the factor over `units`, (..., R, 1)."""
        pairs = units * units.mT
        pairs = pairs[..., None, :, :] if self.by_row else pairs
        return Equations(self.gram * pairs, self.mttkrp * units)

    def product(self, matrix: Array, rows: Array) -> Array:
        """`times`, in the layout of a long `mttkrp`: a sum of two layouts takes thrice as long."""
        return (rows.mT @ matrix.mT).mT if self._is_transposed else times(matrix, rows)

    @property
    def _is_transposed(self) -> bool:
        return self.is_long and not backend_of(self.mttkrp).is_contiguous(self.mttkrp)


def times(gram: Array, factor: Array) -> Array:
    """`gram @ factor`, with one matrix or one for each row."""
    if gram.ndim > factor.ndim:
        return (gram @ factor.mT[..., None])[..., 0].mT
    return gram @ factor


class BlockSolver:
    """Solves equations of `rank` components, with or without constraints."""

    def __init__(self, backend: Backend, dtype: DType, device: Device, rank: int) -> None:
        self.backend, self.xp, self.eps = backend, backend.xp, float(backend.xp.finfo(dtype).eps)
        self.eye = self.xp.eye(rank, dtype=dtype, device=device)
        self.hold_back(0.0)
        self.zero = self.eye[0, 0] * 0
        self._floor = self.eye * self.eps**3

    def hold_back(self, share: float) -> None:
        """Keep factors nearer to what they were, by adding this share to each Gram's diagonal.

        There is always just enough to make any Gram matrix invertible, whatever its scale.
        """
        least = 4 * max(self.eye.shape[0], 4) * self.eps
        self._held_back, self._boost = share > 0, 1 + self.eye * max(share, least)

    def invertible(self, gram: Array) -> Array:
        """The matrix with the share that is held back on its diagonal."""
        return self.backend.plus_product(self._floor, gram, self._boost)

    def with_diagonal(self, equations: Equations, values: Array) -> Equations:
        """The equations with a ridge on each component: (..., R), or (..., I, R) by row."""
        ridge = values[..., None, :] * self.eye
        if equations.by_row and ridge.ndim < equations.gram.ndim:
            ridge = ridge[..., None, :, :]
        return Equations(equations.gram + ridge, equations.mttkrp)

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
                factor = equations.plus_product(factor, inverse, residual)
        return factor

    def _is_well_posed(self, gram: Array, inverse: Array) -> bool:
        """Whether the plain solution, which takes a third of the time, loses under two digits."""
        if not self.backend.on_host(gram):
            return False
        inflation = self.xp.abs(self.xp.linalg.diagonal(gram * inverse))
        filled = self.xp.abs(self.xp.linalg.diagonal(gram)) > self.eps**2
        return bool(self.xp.all(filled & (inflation < 30)))

    def hals(self, equations: Equations, factor: Array, passes: int = 1) -> Array:
        """Give each component in turn its best non-negative values (Cichocki and Phan)."""
        _, best_row, factor = self._by_component(equations, factor)
        for r in [*range(factor.shape[-2])] * passes:
            factor = self.backend.with_row(factor, r, best_row(r, factor), self.zero)
        return factor

    def _by_component(
        self, equations: Equations, factor: Array
    ) -> tuple[Array, Callable[[int, Array], Array], Array]:
        """Each entry's curvature, a function for the best unbounded values of one component while
        the others are held, and a copy of `factor` whose rows may be overwritten."""
        backend, xp, by_row = self.backend, self.xp, equations.by_row
        diagonal = xp.linalg.diagonal(equations.gram) + self.eps**3
        curvature = diagonal.mT if by_row else diagonal[..., None]
        couplings = self.eye - equations.gram / diagonal[..., None]
        alone = backend.contiguous(equations.mttkrp / curvature)

        def best_row(r: int, rows: Array) -> Array:
            own, weights = alone[..., r : r + 1, :], couplings[..., r : r + 1, :]
            return own + times(weights, rows) if by_row else backend.plus_matmul(own, weights, rows)

        return curvature, best_row, backend.contiguous(xp.astype(factor, alone.dtype, copy=True))

    def on_support(self, equations: Equations, factor: Array) -> Equations:
        """Equations for each row, in which the entries that are zero in `factor` stay zero."""
        support = self.xp.astype(factor > 0, factor.dtype)
        gram = equations.gram if equations.by_row else equations.gram[..., None, :, :]
        pairs = support.mT[..., :, None] * support.mT[..., None, :]
        return Equations(gram * pairs, equations.mttkrp * support)

    def solved_on_support(self, equations: Equations, factor: Array) -> Array:
        """Solve each row for its positive entries, and keep that where it is better once clipped.

        HALS alone creeps where components overlap, as spectra do.
        """
        solved = self.least_squares(self.on_support(equations, factor), factor)
        return self._better_rows(equations, factor, self.xp.maximum(solved, self.zero))

    def _solved_on_simplex(self, equations: Equations, shares: Array) -> Array:
        """The same for rows that sum to 1, on which gradient steps creep as much."""
        xp, gram = self.xp, equations.gram
        # Steps whose sum is zero do not feel a constant, with which a spectrum may be zero.
        gram = gram + xp.mean(xp.abs(gram), axis=(-2, -1), keepdims=True)
        gram = self.on_support(equations._replace(gram=gram), shares).gram
        support, descent = xp.sign(shares), equations.residual(shares)
        # Without most of the multiplier, the two solutions below hardly cancel.
        descent = descent - xp.sum(shares * descent, axis=-2, keepdims=True)
        free, push = (
            self.least_squares(Equations(gram, right), shares * 0)
            for right in (descent * support, support)
        )
        step = free - push * (xp.sum(free, axis=-2) / xp.sum(push, axis=-2))[..., None, :]
        solved = xp.maximum(_up_to_bound(xp, shares, step)[0], self.zero)
        return self._better_rows(equations, shares, solved / xp.sum(solved, axis=-2, keepdims=True))

    def _better_rows(self, equations: Equations, old: Array, new: Array) -> Array:
        slopes = equations.residual(old) + equations.residual(new)
        return self.xp.where(
            self.xp.sum((new - old) * slopes, axis=-2, keepdims=True) > 0, new, old
        )

    def solved(self, equations: Equations, nonnegative: bool) -> Array:
        """The exact solution from no start, as a differentiable function of the equations."""
        xp, zeros = self.xp, self.xp.zeros_like(equations.mttkrp)
        if nonnegative:
            equations = self.on_support(equations, self._nonnegative_rows(equations))
        # Each pass removes the regularization's share of the last.
        rows = self.least_squares(equations, zeros, passes=3)
        return xp.where(rows > 0, rows, zeros) if nonnegative else rows

    def _nonnegative_rows(self, equations: Equations) -> Array:
        """Non-negative least squares: HALS frees entries, and Newton steps settle the free ones."""
        backend, xp = self.backend, self.xp
        equations = Equations(*map(backend.detach, equations))
        rows = xp.zeros_like(equations.mttkrp)
        for _ in range(_MAX_ROUNDS):
            before, rows = rows, self.hals(equations, rows)
            step = self.least_squares(self.on_support(equations, rows), rows) - rows
            rows, length = _up_to_bound(xp, rows, step)
            change, size = (real_dot(xp, part.mT, part.mT) for part in (rows - before, rows))
            if bool(xp.all((change <= self.eps * size) & (length[..., 0, :] == 1))):
                break
        return rows

    def constrained(
        self, equations: Equations, factor: Array, constraints: Combination, sizes: Array = None
    ) -> Array:
        """A factor that meets `constraints`, and is better than one that met them before.

        Args:
            sizes: For penalties, (..., R): the norm of the rest of each component, over the data's.
        """
        xp = self.xp
        sizes = xp.ones_like(factor[..., 0]) if sizes is None else xp.clip(sizes, min=self.eps**2)
        if isinstance(constraints, Carrier):
            return self._with_weights(equations, factor, constraints, sizes)
        strength = constraints.only_smoothness
        if strength and not equations.by_row and factor.shape[-1] <= _SHORT:
            return self._smoothest(equations, factor, strength * sizes**2)
        if not constraints.by_column:
            return self._proximal_gradient(equations, factor, constraints, sizes[..., None, :])
        curvature, best_row, factor = self._by_component(equations, factor)
        for r in [*range(factor.shape[-2])] * _PASSES:
            old, size = factor[..., r, :, None], sizes[..., r, None, None]
            target = best_row(r, factor).mT
            column = constraints.column(r).step(old, target, curvature[..., r, :, None], size)
            factor = self.backend.with_row(factor, r, column.mT)
        return factor

    def _smoothest(self, equations: Equations, factor: Array, strengths: Array) -> Array:
        """The exact solution under `Smooth` alone, in the basis where that penalty is a ridge."""
        like = factor.device, factor.dtype
        ridges, basis = (self.backend.from_numpy(a, *like) for a in wiggles(factor.shape[-1]))
        diagonals = (ridges[:, None] * strengths[..., None, :])[..., None] * self.eye
        turned = Equations(equations.gram[..., None, :, :] + diagonals, equations.mttkrp @ basis)
        return self.least_squares(turned, factor @ basis) @ basis.mT

    def _with_weights(
        self, equations: Equations, factor: Array, carrier: Carrier, sizes: Array
    ) -> Array:
        """Improve the factor that meets the constraints, and then the weights that it carries."""
        xp, weights = self.xp, carrier.weights(factor.mT).mT
        own, sizes_of_own = factor / weights, sizes * xp.abs(weights[..., 0])
        of_own = equations.in_units(weights)
        own = self.constrained(of_own, own, carrier.own, sizes_of_own)
        if isinstance(carrier, Shares):
            for _ in range(_PASSES * all(isinstance(part, Simplex) for part in carrier.parts)):
                own = self._solved_on_simplex(of_own, own)
            return weights * own
        factor = weights * own
        scaled = carrier.scaled_part(factor.mT)
        rest = factor - scaled.mT
        if equations.by_row:
            gram = xp.sum(scaled[..., None] * equations.gram * scaled[..., None, :], axis=-3)
        else:
            gram = equations.gram * (scaled.mT @ scaled)
        of_gains = Equations(gram, real_dot(xp, scaled.mT, equations.residual(rest))[..., None])
        for part in carrier.penalties:  # each lies below a ridge
            ridge = part.degree / 2 * part.penalty(factor.mT) * sizes**part.degree
            of_gains = self.with_diagonal(of_gains, ridge)
        # A weight of zero would lose the column, so one that is not needed only becomes negligible.
        squares = nonzero_or_one(xp, xp.linalg.diagonal(gram))[..., None]
        least = xp.clip(self.eps**1.5 / xp.sqrt(squares), min=self.eps**0.5, max=1.0)
        shifted = Equations(of_gains.gram, of_gains.residual(least))
        spare = self.solved_on_support(shifted, self.hals(shifted, 1 - least))
        return rest + scaled.mT * (least + spare)

    def _proximal_gradient(
        self, equations: Equations, factor: Array, constraints: Combination, sizes: Array
    ) -> Array:
        """FISTA (Beck and Teboulle), unless its first step, which is safe, is better."""
        xp, gram = self.xp, equations.gram + self._floor
        gram = gram if equations.by_row else gram[..., None, :, :]
        if constraints.orthogonal and constraints.nonnegative:
            # A row has one component, so nothing couples them and one projection is exact.
            curvature = xp.linalg.diagonal(gram)
            return constraints.step(factor.mT, equations.mttkrp.mT / curvature, curvature, sizes).mT
        units = xp.ones_like(sizes)
        if constraints.rescaling != "none":  # give every column the same curvature
            units = xp.sqrt(xp.mean(xp.linalg.diagonal(gram), axis=-2, keepdims=True))
            gram = gram / (units.mT * units)[..., None, :, :]
        bound = xp.max(xp.sum(xp.abs(gram), axis=-1), axis=(-2, -1), keepdims=True)  # Gershgorin's
        if constraints.sums_rows and sum(not part.by_column for part in constraints.parts) == 1:
            bound = _bound_on_simplex(xp, gram, bound * self.eps**0.4)
            factor = constraints.prox(factor.mT, bound).mT
        guess, steps = factor, []
        for k in range(_STEPS):
            current = guess.mT * units
            target = current + equations.residual(guess).mT / (units * bound)
            steps.append((constraints.step(current, target, bound, sizes / units) / units).mT)
            guess = steps[k] + k / (k + 3) * (steps[k] - steps[k - 1])
        first, last = steps[0], steps[-1]
        slopes = equations.residual(first) + equations.residual(last)
        gain = real_dot(xp, last - first, slopes, axes=2)
        if constraints.penalties:
            saved = constraints.penalty(first.mT, sizes) - constraints.penalty(last.mT, sizes)
            gain = gain + xp.sum(saved, axis=-1)
        return xp.where(gain[..., None, None] >= 0, last, first)


def _up_to_bound(xp: Any, rows: Array, step: Array) -> tuple[Array, Array]:
    """Take as much of each row's step as keeps its entries non-negative. Also return how much."""
    room = xp.where(rows + step < 0, rows / nonzero_or_one(xp, -step), xp.ones_like(rows))
    length = xp.min(room, axis=-2, keepdims=True)
    return xp.where((room == length) & (length < 1), 0.0, rows + length * step), length


def _bound_on_simplex(xp: Any, gram: Array, least: Array) -> Array:
    """A curvature for each component that is above `gram`'s along all steps whose sum is zero.

    Such steps do not feel what the components have in common, which for spectra is the most.
    """
    shares = 1 / xp.linalg.diagonal(gram)[..., None]
    shares = shares / xp.sum(shares, axis=-2, keepdims=True)
    common = gram @ shares
    gram = xp.abs(gram - common - common.mT + shares.mT @ common)
    roots = xp.sqrt(xp.linalg.diagonal(gram) + least)
    return roots * (gram @ (1 / roots)[..., None])[..., 0] + least
