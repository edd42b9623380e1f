"""The gradient of the constrained rows that `transform` gives new slices."""

from collections.abc import Sequence
from typing import Any, cast

from nmode.algebra.arrays import nonzero_or_one
from nmode.algebra.implicit import solve_hessian
from nmode.constraints.combination import Combination
from nmode.cp.faces import Face, loose
from nmode.fitting.blocks import Equations, times
from nmode_backends import Array, backend_of


def rows_with_gradient(equations: Equations, rows: Array, each: Combination, sizes: Array) -> Array:
    """The `rows` that solve one mode's equations under constraints, as a function of those."""
    backend = backend_of(rows)
    xp, gram, penalties = backend.xp, backend.detach(equations.gram), cast(Any, each.penalties)
    face = Face(rows, xp.astype(loose(rows, each), rows.dtype), each)
    diagonal = (
        xp.linalg.diagonal(gram).mT if equations.by_row else xp.linalg.diagonal(gram)[..., None]
    )

    def pull(part: Any, rows: Array) -> Array:
        return sizes[..., None] ** part.degree * part._half_gradient(rows.mT).mT

    def hessian(steps: Sequence[Array]) -> list[Array]:
        bends = (backend.detach(pull(part, steps[0])) for part in penalties if part.degree == 2)
        return [sum(bends, times(gram, steps[0]))]

    def along(step: Array) -> Array:
        step = face.along(step)
        if not each.sums_rows:
            return step
        return step - face.movable * xp.sum(step, axis=-2, keepdims=True) / counts

    def preconditioner(steps: Sequence[Array]) -> list[Array]:
        return [along(along(steps[0]) / nonzero_or_one(xp, diagonal))]

    def slope_bar(bars: Sequence[Array]) -> Array:
        return solve_hessian(backend, hessian, preconditioner, bars, [rows * 0])[0]

    counts = xp.sum(face.movable, axis=-2, keepdims=True)
    slope = equations.residual(rows) - sum(pull(part, rows) for part in penalties)
    return backend.with_gradient(slope, [rows], slope_bar)[0]
