"""Zero factor rows for the slices of which nothing is observed."""

from collections.abc import Sequence

import numpy as np

from nmode.algebra.products import multiply_modes
from nmode.operands.base import Operand
from nmode.tucker.bases import orthonormal, overlaps
from nmode.tucker.fit import Fit
from nmode.tucker.ranks import lowered
from nmode.tucker.subspaces import recompressed
from nmode_backends import Array


def with_zero_rows(operand: Operand, fit: Fit, unobserved: Sequence[np.ndarray]) -> Fit:
    """The same fit of the observed entries, with ranks that the remaining rows allow."""
    bases = [
        u if u is None else _basis_of_seen_rows(operand, u, hidden)
        for u, hidden in zip(fit.bases, unobserved, strict=True)
    ]
    core = multiply_modes(operand.backend, fit.core, overlaps(operand.xp, bases, fit.bases))
    within = Fit(core, bases)
    return recompressed(operand, within, lowered(within.ranks, operand.shape))


def _basis_of_seen_rows(operand: Operand, basis: Array, hidden: np.ndarray) -> Array:
    """An orthonormal basis that spans `basis` without its `hidden` rows, and is zero in those."""
    backend, xp = operand.backend, operand.xp
    basis = basis[..., : min(basis.shape[-1], int(np.max(np.sum(~hidden, axis=-1))))]
    seen = backend.from_numpy(~hidden[..., None], operand.device, operand.dtype)

    def reordered(matrix: Array, order: np.ndarray) -> Array:
        rows = backend.from_numpy(order[..., None], operand.device)
        return xp.take_along_axis(matrix, xp.broadcast_to(rows, matrix.shape), axis=-2)

    # QR leaves zero rows alone if they come last, even where the columns are dependent.
    order = np.argsort(hidden, axis=-1, kind="stable")
    q = orthonormal(backend, reordered(basis * seen, order))
    return reordered(q, np.argsort(order, axis=-1)) * seen
