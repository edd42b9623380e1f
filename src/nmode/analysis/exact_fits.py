"""Searches a stack of small tensors for exact CP models, and for models that tend to be exact."""

import math
from typing import Any

import numpy as np

from nmode.algebra.arrays import adjoint, is_complex, real_dot
from nmode.algebra.products import multiply_mode
from nmode.analysis.observations import operand_of
from nmode.cp.limits import Constraints
from nmode.cp.multistart import Multistart
from nmode.cp.plan import Plan
from nmode.fitting.driver import Stopping, read
from nmode.models.cp import CPTensor
from nmode.progress import Progress
from nmode_backends import Array, Backend

# Whitening ends after this many sweeps, or once no step changes a tensor by more than this.
_WHITENING_SWEEPS, _WHITE = 20, 0.03
# Tensors that are still without an exact model get further starts, in rounds of this many.
_ROUNDS = (1, 3, 12)
# After the first round, a stage with this ridge steers each start away from diverging components.
_RIDGE = 1e-3
_TOL, _RIDGE_SWEEPS, _SWEEPS = 1e-3, 20, 300
# On the way to a limit of higher rank, rounding stops a fit below this error and above this weight.
_NEAR, _DIVERGING = 2e-3, 10.0


def gaussian(backend: Backend, rng: np.random.Generator, shape: Any, like: Array) -> Array:
    """Standard normal entries, real or complex, in the type and on the device of `like`."""
    draw = rng.standard_normal(shape)
    if is_complex(backend.xp, like.dtype):
        draw = draw + 1j * rng.standard_normal(shape)
    return backend.from_numpy(draw, like.device, like.dtype)


class ExactFits:
    """Tensors (n, I, J, ...) whose unfoldings have independent rows.

    Args:
        rounding: The relative size of the errors that the entries may hold.
    """

    def __init__(
        self, backend: Backend, tensors: Array, rounding: float, rng: np.random.Generator
    ) -> None:
        self.backend, self.xp, self.rng = backend, backend.xp, rng
        self.eps = float(self.xp.finfo(tensors.dtype).eps)
        self.tensors, self.noise = self._whitened(tensors, rounding)

    def _norms(self, tensors: Array) -> Array:
        norms = self.xp.sqrt(real_dot(self.xp, tensors, tensors, axes=tensors.ndim - 1))
        return norms[(..., *[None] * (tensors.ndim - 1))]

    def _whitened(self, x: Array, rounding: float) -> tuple[Array, np.ndarray]:
        """Tensors of norm 1 and of the same ranks, whose unfoldings have nearly orthogonal rows.

        No change of basis alters a rank, and this one moves a tensor as far as possible from those
        of other ranks. It also magnifies rounding errors, so a random one is carried along: a step
        is not taken if it leaves under half the digits. Its size is the second result.
        """
        xp, x = self.xp, x / self._norms(x)
        noise = gaussian(self.backend, self.rng, x.shape, x)
        noise = noise * (rounding / self._norms(noise))
        settled = 0
        for mode in [*range(x.ndim - 1)] * _WHITENING_SWEEPS:
            rows = xp.reshape(xp.moveaxis(x, mode + 1, 1), (x.shape[0], x.shape[mode + 1], -1))
            squares, vectors = xp.linalg.eigh(rows @ adjoint(xp, rows))
            gains = ((xp.abs(squares) + 100 * self.eps) * rows.shape[1]) ** -0.5
            matrix = adjoint(xp, vectors) * gains[..., None]
            new_x, new_noise = (multiply_mode(xp, part, matrix, mode, 1) for part in (x, noise))
            safe = self._norms(new_noise) <= math.sqrt(rounding) / 10
            x, noise = xp.where(safe, new_x, x), xp.where(safe, new_noise, noise)
            moved = bool(xp.any(xp.reshape(safe, (-1, 1)) & (xp.abs(gains - 1) > _WHITE)))
            settled = 0 if moved else settled + 1
            if settled == x.ndim - 1:
                break
        return x, read([self._norms(noise)])[0]

    def search(self, items: np.ndarray, rank: int, bar: Progress) -> tuple[np.ndarray, np.ndarray]:
        """For each of `items`, whether a model of this rank is exact, and whether it nearly is."""
        exact, approached = np.zeros((2, len(items)), dtype=bool)
        for starts in _ROUNDS:
            (pending,) = np.nonzero(~exact)
            if not len(pending):
                break
            copies = np.repeat(items[pending], starts)
            errors, weights = self._fit(copies, rank, starts > 1, bar)
            diverging = weights > _DIVERGING
            reached = (errors <= self.eps**0.65) | ((errors <= self.noise[copies]) & ~diverging)
            exact[pending] = reached.reshape(-1, starts).any(axis=1)
            approached[pending] |= (diverging & (errors < _NEAR)).reshape(-1, starts).any(axis=1)
        return exact, approached | exact

    def _fit(
        self, items: np.ndarray, rank: int, steered: bool, bar: Progress
    ) -> tuple[np.ndarray, np.ndarray]:
        """The error and the largest weight that each item reaches from a random start."""
        backend, xp, x = self.backend, self.xp, self.tensors
        operand = operand_of(xp.take(x, backend.from_numpy(items, x.device), axis=0), batch_dims=1)
        rows = [gaussian(backend, self.rng, (len(items), rank, size), x) for size in operand.shape]
        for ridge, sweeps in [(_RIDGE, _RIDGE_SWEEPS)] * steered + [(0.0, _SWEEPS)]:
            stopping, start = Stopping(_TOL, sweeps, self.eps**0.7), [part.mT for part in rows]
            constraints = Constraints.checked(operand, False, ridge, ())
            plan = Plan(rank, stopping, self.rng, CPTensor(None, start), constraints=constraints)
            runs = Multistart(operand, plan, bar).run()
            rows = runs.factors
        squares = math.prod(real_dot(xp, part, part) for part in rows)
        return runs.errors, np.sqrt(read([xp.max(squares, axis=-1)])[0])
