"""Zero factor rows for the slices of which nothing is observed."""

from collections.abc import Sequence

import numpy as np

from nmode.algebra.products import multiply_modes
from nmode.operands.base import Operand
from nmode.tucker.bases import Bases, orthonormal, overlaps, random_columns
from nmode.tucker.fit import Fit
from nmode.tucker.ranks import lowered
from nmode.tucker.subspaces import recompressed


def with_zero_rows(operand: Operand, fit: Fit, unobserved: Sequence[np.ndarray]) -> Fit:
    """The same fit of the observed entries, with ranks that the remaining rows allow."""
    backend, rng = operand.backend, np.random.default_rng(0)
    seen = [backend.from_numpy(~u[..., None], operand.device, operand.dtype) for u in unobserved]

    def zeroed(bases: Bases) -> Bases:
        return [u if u is None else u * rows for u, rows in zip(bases, seen, strict=True)]

    # Noise keeps the columns independent, so that QR has no need of the zero rows.
    noisy = [
        u if u is None else u + operand.eps * random_columns(operand, rng, *u.shape[-2:])
        for u in fit.bases
    ]
    bases = [u if u is None else orthonormal(backend, u) for u in zeroed(noisy)]
    core = multiply_modes(backend, fit.core, overlaps(operand.xp, bases, zeroed(fit.bases)))
    sizes = [int(np.max(np.sum(~slices, axis=-1))) for slices in unobserved]
    core, bases = recompressed(operand, Fit(core, bases), lowered(fit.ranks, sizes))
    return Fit(core, zeroed(bases))
