"""What the gradients of all fits share.

A fit ends at parameters t(x) where the gradient g(t, x) of its objective is zero. By the implicit
function theorem, the gradient of a loss with respect to x is -(dg/dx)^H H^-1 dloss/dt, where H
is the objective's Hessian. That takes one linear system, however many sweeps the fit took.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from nmode.algebra.arrays import nonzero_or_one, real_dot
from nmode.notices import ConvergenceWarning, warn
from nmode_backends import Array, Backend, DType

# A linear map on one stack of matrices for each mode.
Operator = Callable[[Sequence[Array]], list[Array]]

_MAX_STEPS = 2000
# However rough a fit is, no larger residual is accepted and no larger curvature is ignored.
_LOOSEST = 1e-3


def resolution(xp: Any, dtype: DType) -> float:
    """The relative gap or curvature below which rounding decides, and which counts as none."""
    return float(float(xp.finfo(dtype).eps) ** 0.6)


def inverse_where(xp: Any, usable: Array, values: Array) -> Array:
    """`1 / values` where `usable`, and zero elsewhere."""
    return 1 / xp.where(usable, values, math.inf)


def significant(xp: Any, squares: Array) -> Array:
    """Which squared weights or singular values, of a tensor of norm 1, are more than rounding."""
    return squares > (32 * float(xp.finfo(squares.dtype).eps)) ** 2


def over_gaps(xp: Any, matrix: Array, squares: Array) -> Array:
    """Divide entry (i, j) by squares[j] - squares[i], and give zero for ties."""
    gaps = squares[..., None, :] - squares[..., :, None]
    sums = squares[..., None, :] + squares[..., :, None]
    distinct = (xp.abs(gaps) > resolution(xp, squares.dtype) * sums) & significant(xp, sums)
    return matrix * inverse_where(xp, distinct, gaps)


def phase_gradient(xp: Any, rows: Array) -> Array:
    """For each of `rows`, the gradient of the phase of its largest entry, which is positive."""
    sizes = xp.real(rows)
    largest = xp.argmax(sizes, axis=-1, keepdims=True)
    chosen = xp.arange(rows.shape[-1], device=rows.device) == largest
    return 1j * xp.astype(inverse_where(xp, chosen & (sizes > 0), sizes), rows.dtype)


def solve_hessian(
    backend: Backend,
    hessian: Operator,
    preconditioner: Operator,
    right_side: Sequence[Array],
    slope: Sequence[Array],
) -> list[Array]:
    """Solve hessian(v) = right_side, in the least-squares sense if the Hessian is singular.

    Args:
        preconditioner: Close to the Hessian's inverse, and positive semidefinite.
        slope: The objective's gradient. It tells how far the fit stopped from the solution, and
            so how many digits are worth finding, and which curvatures cannot be told from zero.
    """
    xp, batch = backend.xp, right_side[0].shape[:-2]
    shapes = [part.shape for part in right_side]
    ends = [0, *itertools.accumulate(math.prod(shape[-2:]) for shape in shapes)]

    def joined(parts: Sequence[Array]) -> Array:
        return xp.concat([xp.reshape(part, (*batch, -1)) for part in parts], axis=-1)

    def split(vector: Array) -> list[Array]:
        spans = zip(itertools.pairwise(ends), shapes, strict=True)
        return [xp.reshape(vector[..., start:stop], shape) for (start, stop), shape in spans]

    distance = xp.linalg.vector_norm(joined(preconditioner(slope)), axis=-1)
    tolerance = xp.clip(distance / 100, resolution(xp, distance.dtype), _LOOSEST)
    flat = xp.clip(10 * distance, resolution(xp, distance.dtype), _LOOSEST)
    b = joined(right_side)
    peak = nonzero_or_one(xp, xp.max(xp.abs(b), axis=-1, keepdims=True))
    solution = _conjugate_residuals(
        backend,
        lambda vector: joined(hessian(split(vector))),
        lambda vector: joined(preconditioner(split(vector))),
        b / peak,
        tolerance,
        flat,
    )
    return split(solution * peak)


def _conjugate_residuals(
    backend: Backend,
    multiply: Callable[[Array], Array],
    precondition: Callable[[Array], Array],
    residual: Array,
    tolerance: Array,
    flat: Array,
) -> Array:
    """Stiefel's method, for each vector of a stack.

    Unlike conjugate gradients it never lets the residual grow, so it stays finite on the singular
    and indefinite Hessians of degenerate and unfinished fits. It stops once the residual has shrunk
    by `tolerance`, or lies in directions whose curvature is below `flat`.
    """
    xp, interval = backend.xp, 1 if backend.on_host(residual) else 8
    solution = direction = image = xp.zeros_like(residual)
    smoothed = precondition(residual)
    size = previous = real_dot(xp, residual, smoothed)
    goal = tolerance**2 * size
    running = size > 0
    for step in range(_MAX_STEPS):
        running = running & (size > goal)
        if step % interval == 0 and not bool(xp.any(running)):
            return solution
        product = multiply(smoothed)
        curvature = real_dot(xp, smoothed, product)
        running = running & (xp.abs(curvature) > flat * size)
        momentum = (curvature / xp.where(running, previous, math.inf))[..., None]
        direction, image = smoothed + momentum * direction, product + momentum * image
        smoothed_image = precondition(image)
        energy = real_dot(xp, image, smoothed_image)
        length = (curvature / xp.where(running & (energy > 0), energy, math.inf))[..., None]
        solution = solution + length * direction
        residual, smoothed = residual - length * image, smoothed - length * smoothed_image
        size, previous = real_dot(xp, residual, smoothed), curvature
    warn(
        f"the gradient of a fit is inexact after {_MAX_STEPS} steps, since the data hardly "
        "determines this model; lower the rank, or let the fit converge",
        ConvergenceWarning,
    )
    return solution
