"""The updates of a Boolean Tucker model: a factor, the core, and groups more or fewer."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from nmode.boolean.covering import free_gains, losses, refitted
from nmode.boolean.tucker_counts import Counter, Tucker

# What a one of the core must gain: more than nothing, and less than the least weight.
_PRICE = 1e-7


def with_best_factor(counter: Counter, model: Tucker, mode: int) -> Tucker:
    """Refit each column of one factor to the cells that the other columns leave."""
    gains, basis = counter.by_index(model, mode)
    return counter.with_factor(model, mode, refitted(gains, model.factors[mode].members, basis))


def with_best_core(counter: Counter, model: Tucker) -> Tucker:
    """Refit each slice of the core to the cells that the other slices leave."""
    mode, core = model.finest_mode, model.core.copy()
    gains, basis = counter.by_class(model, mode, merge=False)
    others = [factor.patterns.astype(float) for factor in model.others(mode)]
    frees = free_gains(gains.transposed, basis, model.factors[mode].patterns)
    for entries, covered, free in zip(np.moveaxis(core, mode, 0), basis, frees, strict=True):
        covered[:] = _flip(entries, others, free)
    return model if np.array_equal(core, model.core) else model._replace(core=core)


def _flip(entries: np.ndarray, factors: Sequence[np.ndarray], free: np.ndarray) -> np.ndarray:
    """Flip the entry of a core's slice that gains most, until none does; return what they cover."""
    depth, flips = _multiplied(entries.astype(float), [factor.T for factor in factors]), 0
    while flips < 2 * entries.size:
        lost, won = (_multiplied(free * (depth == n), factors) - _PRICE for n in (1, 0))
        changes = np.where(entries.ravel(), -lost, won)
        if changes.max() <= 0:
            break
        best, flips = np.unravel_index(changes.argmax(), entries.shape), flips + 1
        block = reduce(np.multiply.outer, (f[n] for f, n in zip(factors, best, strict=True)))
        depth += -block.ravel() if entries[best] else block.ravel()
        entries[best] ^= True
    return depth > 0


def _multiplied(x: np.ndarray, matrices: Sequence[np.ndarray]) -> np.ndarray:
    """A small tensor times a matrix in each mode. Both may be flat."""
    for matrix in matrices:
        x = x.reshape(matrix.shape[1], -1).T @ matrix.T
    return x.ravel()


def without_weakest(counter: Counter, model: Tucker, mode: int, scales: np.ndarray) -> Tucker:
    """Drop the group of `mode` whose loss, times its scale, is least, and refit the core."""
    (gains, basis), factor = counter.by_class(model, mode, merge=True), model.factors[mode]
    lost, patterns = losses(gains, factor.patterns, basis)
    weakest = (lost * scales).argmin()
    model = model._replace(core=np.delete(model.core, weakest, axis=mode))
    members = np.delete(patterns, weakest, axis=0).take(factor.classes, axis=1)
    return with_best_core(counter, counter.with_factor(model, mode, members))


def with_split(
    counter: Counter, model: Tucker, entry: Sequence[int], part: Sequence[np.ndarray]
) -> Tucker:
    """The same tensor, with each group of a core's `entry` cut into its `part` and the rest."""
    core, factors = model.core, []
    for mode, (factor, group, inside) in enumerate(zip(model.factors, entry, part, strict=True)):
        members = factor.members
        if (rest := members[group] & ~inside).any():
            core = np.concatenate([core, core.take([group], axis=mode)], axis=mode)
            members = np.vstack([members[:group], rest, members[group + 1 :], inside])
        factors.append(members)
    return counter.model(core, factors)


def with_blocks(counter: Counter, model: Tucker, blocks: Sequence[np.ndarray]) -> Tucker:
    """Add a group to each mode, and a one to the core's diagonal, for each block."""
    count = len(blocks[0])
    core = np.pad(model.core, (0, count))
    core[(np.arange(-count, 0),) * core.ndim] = True
    pairs = zip(model.factors, blocks, strict=True)
    return counter.model(core, [np.concatenate([old.members, new]) for old, new in pairs])


def without_unused(counter: Counter, model: Tucker) -> Tucker:
    """The same tensor without the groups that no one of the core joins, if it has any ones."""
    used = [np.unique(groups) for groups in model.core.nonzero()]
    kept = [groups if len(groups) else np.zeros(1, int) for groups in used]
    model = model._replace(core=model.core[np.ix_(*kept)])
    for mode, groups in enumerate(kept):
        model = counter.with_factor(model, mode, model.factors[mode].members[groups])
    return model
