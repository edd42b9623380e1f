"""Gradients of Tucker fits, taken at their solutions.

A factor U moves by dU = Z + U Ω. The part Z, orthogonal to U, turns the subspace, and depends
only on gaps between kept and discarded singular values. The rotation Ω keeps the core's slices
orthogonal. It matters only to a loss that looks at single columns, and ties leave it out.

As usual in reverse mode, `a_bar` is the gradient of the loss with respect to `a`.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from nmode.algebra.arrays import adjoint, is_complex, real_dot
from nmode.algebra.implicit import (
    inverse_where,
    over_gaps,
    phase_gradient,
    resolution,
    significant,
    solve_hessian,
)
from nmode.algebra.products import multiply_modes
from nmode.models.tucker import TuckerTensor
from nmode.operands.intake import Intake
from nmode_backends import Array, Backend

# One matrix for each of some modes.
Matrices = Mapping[int, Array]


def with_hooi_gradient(intake: Intake, model: TuckerTensor) -> TuckerTensor:
    """Return the result of `hooi` as a function of `intake.tracked`."""
    if intake.operand.missing:
        raise NotImplementedError(
            "hooi has no gradient for data with missing entries; pass x.detach(), or use cp_als"
        )
    return _attach(intake, model, _optimal_pullback)


def with_hosvd_gradient(
    intake: Intake, model: TuckerTensor, order: Sequence[int] | None
) -> TuckerTensor:
    """Return the result of `hosvd`, which truncated the modes in `order` or else all at once."""
    if order is None:
        return _attach(intake, model, _classic_pullback)
    order = [mode for mode in order if model.factors[mode] is not None]
    return _attach(intake, model, partial(_sequential_pullback, order=order))


class _Modes:
    """Products along the modes of tensors of one order and batch shape."""

    def __init__(self, backend: Backend, batch: tuple[int, ...], ndim: int) -> None:
        self.backend, self.xp, self.batch, self.ndim = backend, backend.xp, batch, ndim

    def expand(self, x: Array, matrices: Matrices) -> Array:
        return multiply_modes(self.backend, x, [matrices.get(n) for n in range(self.ndim)])

    def project(self, x: Array, bases: Matrices, but: Sequence[int] = ()) -> Array:
        return self.expand(x, {n: adjoint(self.xp, u) for n, u in bases.items() if n not in but})

    def unfold(self, x: Array, mode: int) -> Array:
        moved = self.xp.moveaxis(x, len(self.batch) + mode, len(self.batch))
        return self.xp.reshape(moved, (*moved.shape[: len(self.batch) + 1], -1))

    def contract(self, x: Array, y: Array, mode: int) -> Array:
        """X_(mode) Y_(mode)^H."""
        return self.unfold(x, mode) @ adjoint(self.xp, self.unfold(y, mode))


def _attach(intake: Intake, model: TuckerTensor, pullback: Callable[..., Array]) -> TuckerTensor:
    operand, xp = intake.operand, intake.operand.xp
    modes = _Modes(operand.backend, intake.batch_shape, len(model.factors))
    factors = {n: factor for n, factor in enumerate(model.factors) if factor is not None}

    def x_bar(gradients: Sequence[Array]) -> Array:
        # Subspaces do not depend on the scale, so they are differentiated at x / scale.
        x = xp.reshape(operand.project([None] * modes.ndim), model.shape)
        scale = xp.reshape(xp.astype(operand.scale, x.dtype), (*modes.batch, 1, 1))
        bars = {n: bar / scale for n, bar in zip(factors, gradients[1:], strict=True)}
        return pullback(modes, x, factors, gradients[0], bars)

    outputs = [model.core, *factors.values()]
    core, *tracked = operand.backend.with_gradient(intake.tracked, outputs, x_bar)
    return TuckerTensor(
        core,
        [None if factor is None else tracked.pop(0) for factor in model.factors],
        info=model.info,
        **intake.labels._asdict(),
    )


def _sequential_pullback(
    modes: _Modes, x: Array, factors: Matrices, core_bar: Array, bars: Matrices, order: list[int]
) -> Array:
    """Each step is the best fit of one mode to what the steps before it have left."""
    if not order:
        return core_bar
    step = {order[0]: factors[order[0]]}
    rest_bar = _sequential_pullback(
        modes, modes.project(x, step), factors, core_bar, bars, order[1:]
    )
    return _optimal_pullback(modes, x, step, rest_bar, bars)


def _classic_pullback(
    modes: _Modes, x: Array, factors: Matrices, core_bar: Array, bars: Matrices
) -> Array:
    """Each factor is the best fit of one mode to x itself."""
    x_bar = modes.expand(core_bar, factors)
    for n, factor in factors.items():
        bar = bars[n] + modes.contract(modes.project(x, factors, but=[n]), core_bar, n)
        unused = modes.xp.zeros_like(modes.project(x, {n: factor}))
        x_bar = x_bar + _optimal_pullback(modes, x, {n: factor}, unused, {n: bar})
    return x_bar


def _optimal_pullback(
    modes: _Modes, x: Array, factors: Matrices, core_bar: Array, bars: Matrices
) -> Array:
    """The gradient with respect to x, for factors that maximize the norm of the core."""
    xp, core = modes.xp, modes.project(x, factors)
    bars, total_bar = dict(bars), core_bar
    for n, factor in factors.items():
        through_core = modes.contract(core, core_bar, n)
        if is_complex(xp, x.dtype):
            phases_bar = xp.imag(xp.linalg.diagonal(adjoint(xp, factor) @ bars[n] + through_core))
            bars[n] = bars[n] - phase_gradient(xp, factor.mT).mT * phases_bar[..., None, :]
        rotation_bar = adjoint(xp, factor) @ bars[n] + through_core
        rows = modes.unfold(core, n)
        gram_bar = over_gaps(xp, rotation_bar - adjoint(xp, rotation_bar), real_dot(xp, rows, rows))
        total_bar = total_bar + modes.expand(core, {n: gram_bar})

    spaces = {
        n: _Subspace(modes, modes.project(x, factors, but=[n]), factor, n)
        for n, factor in factors.items()
        if factor.shape[-1] < factor.shape[-2]
    }
    turns_bar = [bars[n] + s.discarded_with(total_bar) for n, s in spaces.items()]
    turns = _solve_turns(modes, x, factors, core, spaces, turns_bar)

    # The product rule for total_bar x U + sum_n core x_n Z_n x U, one mode at a time.
    x_bar = sum((modes.project(spaces[n].discarded, {n: z}) for n, z in turns.items()), total_bar)
    for count, (n, factor) in enumerate(factors.items(), 1):
        x_bar = modes.expand(x_bar, {n: factor})
        if n in turns:
            x_bar = x_bar + modes.expand(core, {n: turns[n]})
        if count < len(factors):
            core = modes.expand(core, {n: factor})
    return x_bar


class _Subspace:
    """The span of `factor` as the leading singular subspace of an unfolding of `y`.

    Attributes:
        discarded: The part of y outside the span.
        kept: The squared singular values inside it, as a row.
    """

    def __init__(self, modes: _Modes, y: Array, factor: Array, mode: int) -> None:
        xp, core = modes.xp, modes.project(y, {mode: factor})
        self.modes, self.factor, self.mode = modes, factor, mode
        self.discarded = y - modes.expand(core, {mode: factor})
        rows, self.rest = modes.unfold(core, mode), modes.unfold(self.discarded, mode)
        self.kept = real_dot(xp, rows, rows)[..., None, :]

        self.tall = self.rest.shape[-2] > self.rest.shape[-1]
        short = adjoint(xp, self.rest) if self.tall else self.rest
        dropped, vectors = xp.linalg.eigh(short @ adjoint(xp, short))
        self.vectors = self.rest @ vectors if self.tall else vectors
        gaps, alive = self.kept - dropped[..., :, None], significant(xp, self.kept)
        separated = alive & (gaps > resolution(xp, y.dtype) * self.kept)
        self.inverse_gaps = inverse_where(xp, separated, gaps)
        self.inverse_kept = inverse_where(xp, alive, self.kept)

    def outside(self, matrix: Array) -> Array:
        """The part of `matrix` that is orthogonal to the span."""
        return matrix - self.factor @ (adjoint(self.modes.xp, self.factor) @ matrix)

    def discarded_with(self, core: Array) -> Array:
        """The discarded part, contracted with a core along all other modes."""
        return self.rest @ adjoint(self.modes.xp, self.modes.unfold(core, self.mode))

    def resolve(self, matrix: Array) -> Array:
        """Solve Z kept - rest rest^H Z = matrix outside the span: the Hessian of this mode."""
        matrix = self.outside(matrix)
        turn = self.vectors @ (self.inverse_gaps * (adjoint(self.modes.xp, self.vectors) @ matrix))
        if self.tall:  # Woodbury's identity, so that no mode's size is squared
            turn = (matrix + turn) * self.inverse_kept
        return self.outside(turn)


def _solve_turns(
    modes: _Modes,
    x: Array,
    factors: Matrices,
    core: Array,
    spaces: Mapping[int, _Subspace],
    right_side: Sequence[Array],
) -> dict[int, Array]:
    """Solve with the Hessian of -|core|^2 / 2 on the product of the subspaces' manifolds."""

    def each_alone(matrices: Sequence[Array]) -> list[Array]:
        return [s.resolve(matrix) for s, matrix in zip(spaces.values(), matrices, strict=True)]

    if len(spaces) < 2:
        return dict(zip(spaces, each_alone(right_side), strict=True))
    pairs = {
        frozenset(pair): modes.project(x, factors, but=pair)
        for pair in itertools.combinations(spaces, 2)
    }
    cores = {n: adjoint(modes.xp, modes.unfold(core, n)) for n in spaces}

    def hessian(matrices: Sequence[Array]) -> list[Array]:
        turns = dict(zip(spaces, matrices, strict=True))
        d_core = sum(modes.project(s.discarded, {n: turns[n]}) for n, s in spaces.items())
        products = []
        for n, space in spaces.items():
            d_y = sum(
                modes.project(pairs[frozenset((n, m))], {m: turns[m]}) for m in spaces if m != n
            )
            coupling = modes.unfold(d_y, n) @ cores[n] + space.discarded_with(d_core)
            products.append(space.outside(turns[n] * space.kept - coupling))
        return products

    slope = [space.discarded_with(core) for space in spaces.values()]
    right_side = [s.outside(bar) for s, bar in zip(spaces.values(), right_side, strict=True)]
    solution = solve_hessian(modes.backend, hessian, each_alone, right_side, slope)
    return dict(zip(spaces, solution, strict=True))
