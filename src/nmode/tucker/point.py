"""A Tucker fit in progress: its error, and the model that a user gets for it."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nmode.algebra.arrays import Bases, along, composed, conj, is_complex, overlaps, real_dot
from nmode.algebra.columns import order_like, signs_like, take_columns
from nmode.algebra.norms import squared_norm
from nmode.algebra.products import multiply_modes
from nmode.algebra.subspace import column_phases
from nmode.models.info import FitInfo
from nmode.models.tucker import TuckerTensor
from nmode.operands.base import Operand
from nmode.operands.dense import DenseOperand
from nmode.operands.intake import Intake
from nmode_backends import Array, Backend


class Point(NamedTuple):
    """Where a fit is: a core and orthonormal bases, at unit scale and with one batch axis."""

    core: Array
    bases: Bases

    @staticmethod
    def zipped(function: Callable[..., Array], *fits: "Point") -> "Point":
        """The fit whose arrays are `function` of those of several fits."""
        columns = zip(*(fit.state() for fit in fits), strict=True)
        core, *bases = (None if arrays[0] is None else function(*arrays) for arrays in columns)
        return Point(core, bases)

    def state(self) -> list[Array | None]:
        """The arrays, as a solver hands them to the driver."""
        return [self.core, *self.bases]

    def model(self) -> TuckerTensor:
        """The fit as a tensor."""
        return TuckerTensor._of(self.core, self.bases)

    @property
    def ranks(self) -> list[int | None]:
        """The widths of the bases."""
        return [None if basis is None else basis.shape[-1] for basis in self.bases]

    @property
    def modes(self) -> list[int]:
        """The modes that have a basis."""
        return [mode for mode, basis in enumerate(self.bases) if basis is not None]

    @property
    def narrow_modes(self) -> list[int]:
        """Those whose basis is not square, and so leaves something out."""
        return [n for n, u in enumerate(self.bases) if u is not None and u.shape[-1] < u.shape[-2]]

    def within(self, outer: "Point") -> "Point":
        """This fit of the core of `outer`, as a fit of the tensor."""
        return Point(self.core, composed(outer.bases, self.bases))

    def map(self, function: Callable[[Array], Array]) -> "Point":
        """The fit with `function` applied to each array."""
        return Point(function(self.core), [u if u is None else function(u) for u in self.bases])

    def take(self, xp: Any, items: Array) -> "Point":
        """The fit of some items of a batch."""
        return self.map(lambda array: xp.take(array, items, axis=0))

    def where(self, backend: Backend, items: np.ndarray, other: "Point") -> "Point":
        """This fit for the `items` that are True on the host, and `other` for the rest."""
        if items.all() or not items.any():
            return self if items.all() else other
        xp, chosen = backend.xp, backend.from_numpy(items, self.core.device)
        return Point.zipped(
            lambda a, b: xp.where(chosen[(..., *[None] * (a.ndim - 1))], a, b), self, other
        )

    def project(self, backend: Backend, bases: Sequence[Array | None]) -> Array:
        """The model's tensor projected on `bases`, without building it."""
        return multiply_modes(backend, self.core, overlaps(backend.xp, bases, self.bases))

    def cut(self, xp: Any, ranks: Sequence[int | None]) -> "Point":
        """The fit with only the first `ranks` columns of each basis, as copies."""
        pairs = zip(self.bases, ranks, strict=True)
        bases = [None if basis is None else basis[..., :rank] for basis, rank in pairs]
        return Point(self.core[(..., *map(slice, ranks))], bases).map(
            lambda a: xp.astype(a, a.dtype)
        )


# A fit, and the error of each item.
Measured = tuple[Point, np.ndarray]


def projected(operand: Operand, bases: Sequence[Array | None]) -> Operand:
    """The operand of x ×_n bases[n]^H."""
    if all(basis is None for basis in bases):
        return operand
    implicit = operand.implicit_projection(bases)
    return implicit or DenseOperand.part_of(operand, operand.project(bases))


def projected_entries(operand: Operand, bases: Sequence[Array | None]) -> int:
    """How many entries that has, for each item."""
    pairs = zip(operand.shape, bases, strict=True)
    return math.prod([size if basis is None else basis.shape[-1] for size, basis in pairs])


def noise_level(operand: Operand, rough: bool = False) -> float:
    """The squared error below which |x|^2 - |core|^2 is too noisy to report, or to stop on."""
    return 300 * operand.eps if rough and not operand.is_double else 2 * math.sqrt(operand.eps)


def lost_energy(operand: Operand, core: Array) -> np.ndarray:
    """|x|^2 - |core|^2 on the host: the squared error, but for rounding."""
    backend = operand.backend
    return backend.to_numpy(operand.energy - squared_norm(backend, core, len(operand.batch)))


def relative_errors(operand: Operand, fit: Point, rough: bool = False) -> np.ndarray:
    """The error of each item on the host. Near an exact fit it takes a pass over the data."""
    squares = np.zeros(operand.batch) if operand.missing else lost_energy(operand, fit.core)
    unclear = squares < noise_level(operand, rough)
    if unclear.any():
        exact = operand.backend.to_numpy(operand.squared_residual(fit.model()))
        squares = np.where(unclear, exact, squares)
    return np.sqrt(squares, dtype=np.float64)


def lost_squares(
    operand: Operand, fit: Point, exact: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """The squared errors on the host, and their rounding. Unless `exact`, that takes no pass."""
    squares = relative_errors(operand, fit, True) ** 2 if exact else lost_energy(operand, fit.core)
    from_residual = exact & (squares < noise_level(operand, rough=True))
    return np.maximum(squares, 0), np.where(
        from_residual, (30 * operand.eps) ** 2, 30 * operand.eps
    )


def slice_energies(backend: Backend, core: Array, mode: int, batch_dims: int) -> np.ndarray:
    """The squared norms of the slices along a mode, as a host array (items, size)."""
    xp, axis = backend.xp, batch_dims + mode
    inner = core.ndim - (2 if axis == core.ndim - 1 else 1)
    fibers = xp.moveaxis(core, inner, -1)
    squares = xp.astype(real_dot(xp, fibers, fibers), backend.widest_float(core.device))
    squares = xp.moveaxis(squares, min(axis, core.ndim - 2), batch_dims)
    squares = xp.reshape(squares, (math.prod(core.shape[:batch_dims]), core.shape[axis], -1))
    return backend.to_numpy(xp.sum(squares, axis=-1))


def with_fixed_signs(
    operand: Operand, fit: Point, scale: Any = 1.0, start: Point | None = None
) -> Point:
    """The fit times `scale`, with the signs of `start`, or else each largest entry positive."""
    xp, ndim, bases = operand.xp, len(fit.bases), list(fit.bases)
    for mode, basis in enumerate(fit.bases):
        if basis is not None:
            old = start and start.bases[mode]
            if old is not None and old.shape == basis.shape and not is_complex(xp, old.dtype):
                phases = signs_like(xp, basis, old)
            else:
                phases = column_phases(xp, basis)
            bases[mode] = basis * conj(xp, phases)
            scale = scale * along(xp, phases[..., 0, :], mode, ndim)
    return Point(operand.backend.contiguous(fit.core * scale), bases)


def in_order_of(operand: Operand, fit: Point, start: Point) -> Point:
    """The same model, with the columns of each basis that kept its width in their old order."""
    xp, core, bases = operand.xp, fit.core, list(fit.bases)
    for mode, (new, old) in enumerate(zip(fit.bases, start.bases, strict=True)):
        if new is not None and old is not None and new.shape == old.shape:
            order, axis = order_like(operand.backend, [new], [old]), len(operand.batch) + mode
            core = xp.moveaxis(take_columns(xp, xp.moveaxis(core, axis, -1), order), -1, axis)
            bases[mode] = take_columns(xp, new, order)
    return Point(core, bases)


def core_scale(operand: Operand) -> Array:
    """The operand's scale, in a type and shape that multiply a core."""
    return operand.xp.astype(operand.scale, operand.dtype)[(..., *[None] * len(operand.shape))]


def user_model(
    intake: Intake, fit: Point, info: FitInfo, start: Point | None = None
) -> TuckerTensor:
    """The fit with the data's scale, batch axes and labels, and the order and signs of `start`."""
    operand, batch = intake.operand, intake.batch_shape
    fit = fit if start is None else in_order_of(operand, fit, start)
    fit = with_fixed_signs(operand, fit, core_scale(operand), start)
    if len(batch) > 1:
        fit = fit.map(lambda array: operand.xp.reshape(array, (*batch, *array.shape[1:])))
    return labelled(intake, Point(fit.core, intake.with_all_rows(fit.bases)), info)


def labelled(intake: Intake, fit: Point, info: FitInfo | None) -> TuckerTensor:
    """The model of a fit's arrays, with the names and labels of the data."""
    return TuckerTensor._of(fit.core, fit.bases, info, *intake.labels)


def arrays_of(model: TuckerTensor) -> Point:
    """A user's model as a fit, though its factors are as they were given."""
    return Point(model.core, list(model.factors))


def unit_fit(operand: Operand, model: TuckerTensor) -> Point:
    """A user's model at the operand's scale and with its batch axis."""
    core, factors = arrays_of(model).map(lambda array: operand.stacked(array, model.batch_dims))
    return Point(core / core_scale(operand), factors)
