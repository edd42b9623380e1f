"""MTTKRPs of a sweep, which share passes as those in memory do.

A pass contracts some modes of every block, and the results stay beside their blocks. They serve
each update until a matrix of those modes is replaced.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from nmode.algebra.arrays import conj
from nmode.algebra.mttkrp import DimensionTree, Partial, contract, plan_contraction
from nmode.operands.chunked.blocks import Blocks, cutter
from nmode.operands.chunked.passes import Passes
from nmode.operands.dense import DenseOperand
from nmode.operands.masked import MaskedOperand
from nmode.operands.pairs import ComponentPairs
from nmode_backends import Array, backend_of

Matrices = Sequence[Array | None]


class Kept(NamedTuple):
    """Blocks whose modes in `used` are contracted with those matrices, but for a `gain`."""

    used: dict[int, Array]
    blocks: Blocks
    gain: float

    def serves(self, matrices: Matrices) -> bool:
        """Whether a contraction with `matrices` can start from here."""
        return all(matrices[mode] is matrix for mode, matrix in self.used.items())


class Contractions:
    """MTTKRPs of the tensor, and in the same pass those of its pattern of holes, if it has any."""

    def __init__(self, passes: Passes) -> None:
        self._passes, self.pairs = passes, ComponentPairs(backend_of(passes.like))
        self._kept: Kept | None = None
        self._last: tuple[Matrices, list[Array]] | None = None

    def __call__(self, factors: Sequence[Array], mode: int) -> list[Array]:
        """The MTTKRP with the factors' conjugates, and that of the pattern with their pairs."""
        others = [None if n == mode else factor for n, factor in enumerate(factors)]
        if not self._last or any(a is not b for a, b in zip(others, self._last[0], strict=True)):
            sets = [[rows if rows is None else conj(self._passes.xp, rows) for rows in others]]
            if self._passes.survey().missing:
                sets.append(self.pairs.products(factors, mode))
            self._last = others, self._contract(others, sets, mode)
        return self._last[1]

    def _contract(self, factors: Matrices, sets: list[Any], mode: int) -> list[Array]:
        passes, survey, cut = self._passes, self._passes.survey(), cutter(-1)

        def job(function: Callable[..., Any], needed: Sequence[int], *arguments: Any) -> Any:
            sent = [[f if n in needed else None for n, f in enumerate(rows)] for rows in sets]
            return lambda region: partial(function, [cut(s, region) for s in sent], *arguments)

        modes, layouts = range(len(factors)), [[mode]] * len(sets)
        if not (self._kept and self._kept.serves(factors)):
            self._kept = None
            shape, budget = passes.largest_block()
            stored = tuple(shape[n] for n in survey.order)
            columns = sum(math.prod(rows[mode - 1].shape[:-1]) for rows in sets)
            axes, step = plan_contraction(stored, survey.order, mode, columns, budget)
            used = {n: factors[n] for n in survey.order[axes.start : axes.stop]}
            if step < stored[0] or (mode + 1) % len(modes) in used:
                return passes.add_up(job(_mttkrps, modes, mode), layouts)
            self._kept = Kept(used, *passes.keep(job(_partials, list(used), axes)))
        rest = [n for n in modes if n not in self._kept.used]
        return passes.finish(self._kept.blocks, job(_finished, rest, survey.order, mode), layouts)


def _trees(block: DenseOperand, count: int) -> list[DimensionTree]:
    trees = [DimensionTree(block.xp, block.data, block.order, block.gain)]
    if count > 1:
        xp = block.xp
        pattern = block.observed if isinstance(block, MaskedOperand) else xp.ones_like(block.data)
        trees.append(DimensionTree(block.xp, pattern, block.order))
    return trees


def _mttkrps(sets: list[Matrices], mode: int, block: DenseOperand) -> list[Array]:
    pairs = zip(_trees(block, len(sets)), sets, strict=True)
    return [tree.mttkrp(rows, mode) for tree, rows in pairs]


def _partials(sets: list[Matrices], axes: range, block: DenseOperand) -> list[Any]:
    """Each `Partial` as a tuple. Dask sees the size of those, and so leaves them where they are."""
    partials = (
        contract(tree.xp, tree.x, [rows[n] for n in tree.order], axes, tree.gain)
        for tree, rows in zip(_trees(block, len(sets)), sets, strict=True)
    )
    return [(axes, kept.factors, kept.values) for kept in partials]


def _finished(
    sets: list[Matrices], order: Sequence[int], mode: int, kept: list[Any]
) -> list[Array]:
    partials = [Partial(*fields) for fields in kept]
    xp, axis = backend_of(partials[0].values).xp, order.index(mode)
    pairs = zip(partials, sets, strict=True)
    return [begun.finish(xp, [rows[n] for n in order], axis) for begun, rows in pairs]
