"""Contractions of a sweep, which share passes as those in memory do.

A pass contracts some modes of every block, and the results stay beside their blocks. They serve
each update until a matrix of those modes is replaced.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from operator import methodcaller
from typing import Any, NamedTuple

from nmode.algebra.arrays import adjoint, conj
from nmode.algebra.mttkrp import DimensionTree, Partial, contract
from nmode.algebra.products import multiply_modes
from nmode.algebra.tree_plan import plan_contraction
from nmode.operands.chunked.blocks import Blocks, Job, Layout, cutter
from nmode.operands.chunked.passes import Passes
from nmode.operands.dense import DenseOperand
from nmode.operands.masked import MaskedOperand
from nmode.operands.pairs import ComponentPairs
from nmode_backends import Array, backend_of

Matrices = Sequence[Array | None]


class _Kept(NamedTuple):
    """Blocks whose modes in `used` are contracted with those matrices, but for a `gain`."""

    used: dict[int, Array]
    blocks: Blocks
    gain: float

    def serves(self, matrices: Matrices) -> bool:
        return all(matrices[mode] is matrix for mode, matrix in self.used.items())

    def rest(self, matrices: Matrices) -> Matrices:
        return [None if mode in self.used else matrix for mode, matrix in enumerate(matrices)]


class Contractions:
    """MTTKRPs of the tensor, and in the same pass those of its pattern of holes, if it has any."""

    def __init__(self, passes: Passes) -> None:
        self._passes, self.pairs = passes, ComponentPairs(backend_of(passes.like))
        self._kept: _Kept | None = None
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
            shape, room = passes.largest_block()
            stored = tuple(shape[n] for n in survey.order)
            columns = sum(math.prod(rows[mode - 1].shape[:-1]) for rows in sets)
            axes, step = plan_contraction(stored, survey.order, mode, columns, room)
            used = {n: factors[n] for n in survey.order[axes.start : axes.stop]}
            if step < stored[0] or (mode + 1) % len(modes) in used:
                return passes.add_up(job(_mttkrps, modes, mode), layouts)
            self._kept = _Kept(used, *passes.keep(job(_partials, list(used), axes)))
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


class Projections:
    """Projections of the tensor on bases, as a sweep of HOOI asks for them."""

    def __init__(self, passes: Passes) -> None:
        self._passes = passes
        self._kept: _Kept | None = None

    def holdable_modes(self, ranks: Sequence[int | None], share: float = 0.25) -> list[int]:
        """The modes whose projections have room and at most this share of the data, least first."""
        shape, room = self._passes.largest_block()
        shares = {n: rank / shape[n] for n, rank in reversed(list(enumerate(ranks))) if rank}
        limit = min(room / math.prod(shape), share)
        return sorted((mode for mode in shares if shares[mode] <= limit), key=shares.__getitem__)

    def hold(self, bases: Matrices) -> None:
        """Make the pass that projects on `bases`, for later calls to start from."""
        self._kept = None
        used = {mode: basis for mode, basis in enumerate(bases) if basis is not None}
        self._kept = _Kept(used, *self._passes.keep(projecting([bases])))

    def __call__(self, bases: Matrices) -> Array:
        """x ×_n bases[n]^H, where None skips a mode."""
        if not (self._kept and self._kept.serves(bases)):
            self._kept = None
            self._hold_for_sweep(bases)
        if not self._kept:
            return self._passes.linear(projecting([bases]), [layout(bases)])[0]
        rest, cut = self._kept.rest(bases), cutter(-2)
        (result,) = self._passes.finish(
            self._kept.blocks, lambda at: partial(_projected, cut(rest, at)), [layout(bases)]
        )
        return result * self._kept.gain

    def _hold_for_sweep(self, bases: Matrices) -> None:
        """Hold the projection that serves the most updates, if any serves more than this one."""
        skipped = [mode for mode, basis in enumerate(bases) if basis is None]
        ranks = [None if basis is None else basis.shape[-1] for basis in bases]
        uses = {
            mode: min(((mode - n) % len(bases) for n in skipped), default=1)
            for mode in self.holdable_modes(ranks, share=0.1)  # a larger one costs what it saves
        }
        if max(uses.values(), default=0) > 1:
            best = max(uses, key=uses.__getitem__)
            self.hold([basis if mode == best else None for mode, basis in enumerate(bases)])


def layout(bases: Matrices) -> Layout:
    """That of a projection."""
    return [mode if basis is None else None for mode, basis in enumerate(bases)]


def projecting(choices: Sequence[Matrices]) -> Job:
    """The job that projects each block on every choice of bases."""
    cut = cutter(-2)
    return lambda region: methodcaller("project_each", [cut(bases, region) for bases in choices])


def _projected(bases: Matrices, kept: list[Array]) -> list[Array]:
    backend = backend_of(kept[0])
    adjoints = [None if basis is None else adjoint(backend.xp, basis) for basis in bases]
    return [multiply_modes(backend, kept[0], adjoints)]
