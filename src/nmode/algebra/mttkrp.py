"""MTTKRPs of a dense tensor, which share partial contractions in a dimension tree.

Factors are rank-first, (..., R, I_n), and the tensor is C-ordered, so that every contraction
is one matmul on a view.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from operator import is_
from typing import Any, NamedTuple

from nmode.algebra.arrays import memory_order, permute_modes
from nmode.algebra.matrix_products import column_khatri_rao
from nmode.algebra.products import row_khatri_rao
from nmode_backends import Array, Backend, backend_of

# An array of this many entries is made faster than a way around it is planned.
_SMALL = 2**14
# The cost of one entry of a temporary, in units of one entry of the tensor in a pass.
_TEMPORARY_COST = 3.0
# Temporaries may take this share of the tensor's size, or this many entries if that is more.
_TEMPORARY_SHARE = 0.22
_LEAST_BUDGET = 25 * 10**5


class Partial(NamedTuple):
    """The tensor contracted with `factors` along the adjacent `axes`."""

    axes: range
    factors: list[Array]
    values: Array

    def serves(self, factors: Sequence[Array], axis: int) -> bool:
        """Whether the MTTKRP of `axis` with these factors can start from here."""
        return axis not in self.axes and all(map(is_, self.factors, factors[self.axes.start :]))

    def finish(self, xp: Any, factors: list[Array], axis: int) -> Array:
        """Contract the modes that remain, as matrix-vector products for each component."""
        axes, used, values = self
        rest, lead = factors[: axes.start] + factors[axes.stop :], used[0].shape[:-1]
        place = axis if axis < axes.start else axis - len(axes)
        before, after = rest[:place], rest[place + 1 :]
        if after:
            rows = row_khatri_rao(xp, after)
            values = xp.matmul(xp.reshape(values, (*lead, -1, rows.shape[-1])), rows[..., None])
        if before:
            rows = row_khatri_rao(xp, before)
            values = xp.matmul(rows[..., None, :], xp.reshape(values, (*lead, rows.shape[-1], -1)))
        return xp.reshape(values, (*lead, -1))


def contract(
    xp: Any, x: Array, factors: Sequence[Array], axes: range, gain: Array = None, tall: bool = False
) -> Partial:
    """One pass over `x`, whose last axes are those of `factors`. `gain` is (*batch, 1, 1).

    With `tall`, a product with a wide matrix is taken as its transpose, which a GPU does faster
    above rank 16.
    """
    batch, shape = x.shape[: -len(factors)], x.shape[-len(factors) :]
    used = list(factors[axes.start : axes.stop])
    rows = row_khatri_rao(xp, used if gain is None else [used[0] * gain, *used[1:]])
    lead, size = rows.shape[:-1], rows.shape[-1]
    if len(lead) > len(batch) + 1:  # several starts share one matmul
        rows = xp.reshape(rows, (*batch, -1, size))
    before, after = shape[: axes.start], shape[axes.stop :]
    left, right = math.prod(before), math.prod(after)
    if left == 1 and tall and not batch and 128 < 8 * rows.shape[0] <= size <= right:
        product = xp.matmul(xp.reshape(x, (size, right)).mT, rows.mT)
        values = backend_of(x).contiguous(product.mT)
    elif left == 1:
        values = xp.matmul(rows, xp.reshape(x, (*batch, size, right)))
    elif right == 1 and tall and batch:  # CuPy would copy a stack of transposed matrices
        product = xp.matmul(xp.reshape(x, (*batch, left, size)), rows.mT)
        values = backend_of(x).contiguous(product.mT)
    elif right == 1:
        values = xp.matmul(rows, xp.reshape(x, (*batch, left, size)).mT)
    else:
        stacked = xp.matmul(rows[..., None, :, :], xp.reshape(x, (*batch, left, size, right)))
        values = xp.moveaxis(stacked, -3, -2)
    return Partial(axes, used, xp.reshape(values, (*lead, *before, *after)))


class DimensionTree:
    """Computes MTTKRPs, and reuses the last pass over the data while its factors are the same.

    Args:
        x: The tensor, with the modes of `order` last. Any axes before them are a batch.
        order: The mode that each axis of `x` stands for.
        gain: A number for each item of the batch, which multiplies the results.
    """

    def __init__(self, xp: Any, x: Array, order: Sequence[int], gain: Array = None) -> None:
        self.xp, self.x, self.order = xp, x, tuple(order)
        self.batch, self.shape = tuple(x.shape[: -len(order)]), tuple(x.shape[-len(order) :])
        self.gain = None if gain is None else gain[..., None, None]
        self.tall = not backend_of(x).on_host(x)
        self.partial: Partial | None = None

    def mttkrp(self, factors: Sequence[Array], mode: int) -> Array:
        """Contract all modes but one, component by component. The result is (..., R, I_mode)."""
        factors = [factors[n] for n in self.order]
        axis = self.order.index(mode)
        if self.partial is None or not self.partial.serves(factors, axis):
            self.partial = None  # frees its memory before the next one is made
            columns = math.prod(factors[axis - 1].shape[len(self.batch) : -1])
            axes, step = plan_contraction(self.shape, self.order, mode, columns)
            if step < self.shape[0]:
                return self._in_blocks(factors, axis, axes, step)
            self.partial = contract(self.xp, self.x, factors, axes, self.gain, self.tall)
        return self.partial.finish(self.xp, factors, axis)

    def _in_blocks(self, factors: list[Array], axis: int, axes: range, step: int) -> Array:
        """The MTTKRP of a shape whose partial contractions would rival the tensor in size."""
        parts: list[Array] = []
        for start in range(0, self.shape[0], step):
            rows = slice(start, min(start + step, self.shape[0]))
            block = self.x[(..., rows, *[slice(None)] * (len(self.shape) - 1))]
            cut = [factors[0][..., rows] if axis else None, *factors[1:]]
            part = contract(self.xp, block, cut, axes, self.gain, self.tall).finish(
                self.xp, cut, axis
            )
            parts.append(parts.pop() + part if axis and parts else part)
        return self.xp.concat(parts, axis=-1)


def dense_mttkrp(backend: Backend, x: Array, factors: Sequence[Any], mode: int) -> Array:
    """Contract `x` with the columns of all factors (..., I_n, R) but one, giving (..., I_mode, R).

    All arrays have one type. Axes of `x` before its modes are a batch.
    """
    xp, ndim, shape = backend.xp, len(factors), tuple(x.shape)
    size, rank = math.prod(shape), factors[mode - 1].shape[-1]
    if size > _SMALL and not backend.is_contiguous(x):
        order = memory_order(backend, x, len(shape) - ndim)
        x, mode = permute_modes(xp, x, order), order.index(mode)
        factors, shape = [factors[n] for n in order], tuple(x.shape)
    if len(shape) == ndim and (size <= _SMALL or mode in (0, ndim - 1)):  # cheap to unfold
        # The definition is fastest with a small Khatri-Rao product. BLAS takes its tall matmul
        # faster than a wide one in all types but float64, where a modest product pays too.
        columns = size // shape[mode]
        if columns * rank <= _SMALL or (
            4 * rank <= shape[mode] and x.dtype != xp.float64 and backend.on_host(x)
        ):
            others = column_khatri_rao(xp, [*factors[:mode], *factors[mode + 1 :]])
            return xp.matmul(_unfolded(xp, x, mode, columns), others)
    rows = [None if n == mode else factor.mT for n, factor in enumerate(factors)]
    axes, temporaries = plan_single_pass(shape[-ndim:], mode)
    if rank * temporaries > temporary_budget(math.prod(shape[-ndim:])) and not backend.is_traced(x):
        return DimensionTree(xp, x, range(ndim)).mttkrp(rows, mode).mT  # it works in blocks
    return contract(xp, x, rows, axes).finish(xp, rows, mode).mT


def _unfolded(xp: Any, x: Array, mode: int, columns: int) -> Array:
    """The unfolding in C order, which is a view for the first and the last mode."""
    if mode == x.ndim - 1:
        return xp.reshape(x, (columns, -1)).mT
    return xp.reshape(xp.moveaxis(x, mode, 0) if mode else x, (-1, columns))


def temporary_budget(size: int) -> int:
    """How many entries the temporaries of a pass over `size` entries may take."""
    return max(int(_TEMPORARY_SHARE * size), _LEAST_BUDGET)


@lru_cache(maxsize=1024)
def plan_contraction(
    shape: tuple[int, ...], order: tuple[int, ...], mode: int, columns: int, limit: float = math.inf
) -> tuple[range, int]:
    """Return the adjacent axes to contract first, and how many leading slices to take at once.

    A partial contraction serves `mode` and the modes after it, until one of its own is updated.
    The plan has the least cost for each mode served. That is a split in two halves, or two
    passes a sweep, at high orders. At order 3 it rotates, and needs 1.5 (Ma and Solomonik).
    Its temporaries take at most `limit` entries.
    """
    size, ndim = math.prod(shape), len(shape)
    budget = min(temporary_budget(size), limit)

    def temporaries(axes: range) -> int:
        contracted = math.prod(shape[axes.start : axes.stop])
        return columns * (size // contracted + (contracted if len(axes) > 1 else 0))

    def cost(axes: range) -> float:
        served = min((order[axis] - mode) % ndim for axis in axes)
        work = size + _TEMPORARY_COST * temporaries(axes)
        left, right = math.prod(shape[: axes.start]), math.prod(shape[axes.stop :])
        if left > 1 and right > 1:  # one matmul for each leading slice, each reading the factor
            work += 0.2 * size + columns * size / right
        return work / served

    candidates = [
        range(start, stop)
        for start in range(ndim)
        for stop in range(start + 1, ndim + 1)
        if mode not in order[start:stop]
    ]
    fitting = [axes for axes in candidates if temporaries(axes) <= budget]
    if fitting:
        return min(fitting, key=cost), shape[0]
    axes = min(
        (axes for axes in candidates if axes.start or axes.stop > 1),
        key=temporaries,
        default=candidates[0],
    )
    return axes, max(1, int(shape[0] * budget / (3 * temporaries(axes))))


def plan_single_pass(shape: tuple[int, ...], mode: int) -> tuple[range, int]:
    """Return the leading or trailing axes to contract first, and the entries a component takes.

    A Khatri-Rao product is made entry by entry, so it costs more than a matmul's result.
    """
    ndim, size = len(shape), math.prod(shape)
    best, least, entries = range(0), math.inf, 0
    for n in range(ndim):
        if n != mode:
            axes = range(n + 1) if n < mode else range(n, ndim)
            contracted = math.prod(shape[axes.start : axes.stop])
            if (cost := 2 * contracted + size // contracted) < least:
                best, least, entries = axes, cost, contracted + size // contracted
    return best, entries
