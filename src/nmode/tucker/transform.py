"""The factor rows of new slices, for `TuckerTensor.transform`.

With the rest of the model fixed, each new slice is a linear least squares problem. It is solved
in coordinates in which the model's slices are orthonormal, so that its normal matrix is the
identity but for the slice's holes. Those bring a ridge, as they do in `hooi`.
"""

import math
from typing import Any

import numpy as np

from nmode.algebra.arrays import adjoint, moved_to, only, without
from nmode.algebra.implicit import inverse_where
from nmode.algebra.norms import peak
from nmode.algebra.products import multiply_modes
from nmode.algebra.subspace import eigenpairs
from nmode.fitting.blocks import BlockSolver, Equations
from nmode.models.base import fit_rows
from nmode.models.tucker import TuckerTensor
from nmode.operands.base import Operand, slice_shares
from nmode.operands.intake import take_new_slices
from nmode.tucker.modes import Modes
from nmode.tucker.plan import MISFIT
from nmode.tucker.point import Point
from nmode.tucker.shrinkage import Shrinkage, rounding_floor, unknowns
from nmode_backends import Array


@fit_rows.register
def fit_tucker_rows(model: TuckerTensor, x_new: Any, mode: int, mask: Any) -> Array:
    """The least squares rows (*batch, new slices, rank) of the slices of `x_new` along `mode`."""
    if model.factors[mode] is None:
        raise ValueError(f"mode {mode} was left whole and has no factor; choose another mode")
    operand = take_new_slices(model, x_new, mode, mask)
    backend, xp = operand.backend, operand.xp
    fit = Point(model.core, list(model.factors)).map(lambda a: moved_to(a, backend, operand.device))
    error = np.reshape(model.info.error, operand.batch) if model.info else None
    nonnegative = bool(model.info and mode in model.info.nonnegative)
    with backend.computing(operand.device):
        fit = fit.map(lambda array: operand.stacked(array, model.batch_dims))
        rows = _least_squares(operand, fit, mode, error, nonnegative)
    return xp.reshape(rows, (*model.shape[: model.batch_dims], *rows.shape[-2:]))


def _least_squares(
    operand: Operand, fit: Point, mode: int, error: np.ndarray | None, nonnegative: bool
) -> Array:
    """`error` is that of the model on its own data, if it was fitted."""
    backend, xp, rest = operand.backend, operand.xp, Point(fit.core, without(fit.bases, mode))
    bases = [None if factor is None else xp.linalg.qr(factor)[0] for factor in rest.bases]
    core = rest.project(backend, bases)
    whitener = _whitener(operand, backend.detach(core), mode)
    white = Point(multiply_modes(backend, core, only(whitener, mode, len(bases))), bases)
    inner = Modes(operand).contract(operand.project(bases), white.core, mode)
    matrices = _normal_matrices(operand, white, inner, mode)
    whitened = Modes(operand).contract(core, white.core, mode)  # rows times this are the unknowns
    if operand.missing and error is not None:
        known = fit.bases[mode] @ whitened
        matrices = matrices + _ridges(operand, fit, backend.detach(known), mode, error)
    if nonnegative:
        size = peak(backend, whitened, (-2, -1))
        whitened, scale = whitened / size, xp.astype(operand.scale, operand.dtype) / size
        solver = BlockSolver(backend, operand.dtype, operand.device, inner.shape[-1])
        equations = Equations(whitened @ matrices @ whitened.mT, whitened @ inner.mT)
        return solver.solved(equations, nonnegative=True).mT * scale
    inverses = xp.linalg.pinv(matrices, rtol=256 * operand.eps)
    rows = (inner[..., None, :] @ inverses)[..., 0, :] if operand.missing else inner @ inverses
    return rows @ (whitener * xp.astype(operand.scale, operand.dtype)[..., None, None])


def _ridges(operand: Operand, fit: Point, known: Array, mode: int, error: np.ndarray) -> Array:
    """For each new slice, a ridge like that of `hooi` if all slices had its holes.

    The `known` rows of the model tell how large each component tends to be.
    """
    backend, xp = operand.backend, operand.xp
    known = known / peak(backend, known, (-2, -1))
    energies, vectors = eigenpairs(backend, adjoint(xp, known) @ known)
    energies = backend.to_numpy(energies)[..., None, :]
    energies = energies / np.maximum(energies.sum(axis=-1, keepdims=True), operand.eps)
    shape = [known.shape[-2] if n == mode else size for n, size in enumerate(operand.shape)]
    share = np.maximum(slice_shares(operand, [mode]), 1 / math.prod(shape))
    coefficient = MISFIT / known.shape[-1] + unknowns(shape, fit.ranks, mode) / share
    shrinkage = Shrinkage(share, {mode: (1 - share) * coefficient}, rounding_floor(operand))
    weights = shrinkage.weights({mode: energies}, share * error[..., None] ** 2)[mode]
    vectors = xp.astype(vectors, operand.dtype)[..., None, :, :]
    weights = backend.from_numpy(weights[..., None, :], operand.device, operand.dtype)
    return (vectors * weights) @ adjoint(xp, vectors)


def _whitener(operand: Operand, core: Array, mode: int) -> Array:
    """The matrix that makes the core's slices along `mode` orthonormal, or zero."""
    xp, slices = operand.xp, Modes(operand).unfold(core, mode)
    scale = peak(operand.backend, slices, (-2, -1))
    triangle = xp.linalg.qr(adjoint(xp, slices / scale))[1]
    _, values, vectors = xp.linalg.svd(triangle, full_matrices=False)
    inverse = inverse_where(xp, values > 8 * operand.eps * values[..., :1], values)
    return inverse[..., None] / scale * vectors


def _normal_matrices(operand: Operand, white: Point, inner: Array, mode: int) -> Array:
    """The inner products of the model's slices; with holes, on each new slice's own entries."""
    if not operand.missing:
        return Modes(operand).contract(white.core, white.core, mode)
    xp, rows = operand.xp, []
    identity = xp.eye(inner.shape[-1], dtype=operand.dtype, device=operand.device)
    for component in range(inner.shape[-1]):
        # What subtracting one component from every slice takes away is that component's row.
        factors = list(white.bases)
        factors[mode] = xp.broadcast_to(identity[component, :], inner.shape)
        y = operand.residual(TuckerTensor(white.core, factors)).project(white.bases)
        rows.append(inner - Modes(operand).contract(y, white.core, mode))
    return xp.stack(rows, axis=-2)
