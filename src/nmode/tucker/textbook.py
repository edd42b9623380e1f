"""The three algorithms, as De Lathauwer et al. (2000) and Vannieuwenhoven et al. (2012) give them.

`x.project(bases)` is x ×_0 U_0^H ×_1 U_1^H ..., without the modes whose basis is None, and
`projected` is the same tensor as an operand.
"""

from collections.abc import Callable, Sequence

from nmode.algebra.arrays import Bases, only, without
from nmode.algebra.subspace import leading_subspace
from nmode.operands.base import Operand
from nmode.tucker.fit import Fit, projected, projected_entries
from nmode_backends import Array

# Gives the leading left singular vectors of a tensor's unfolding, and decides how many.
Leading = Callable[[Operand, int], Array]


def to_ranks(ranks: Sequence[int | None], accuracy: float = 0.0) -> Leading:
    """The leading vectors at fixed ranks, to the `accuracy` of `leading_subspace`."""
    return lambda x, mode: leading_subspace(x, mode, ranks[mode] or 0, accuracy)


def classic_hosvd(x: Operand, modes: Sequence[int], leading: Leading) -> Fit:
    """Take the basis of each of `modes` from the whole tensor."""
    bases: Bases = [None] * len(x.shape)
    for mode in modes:
        bases[mode] = leading(x, mode)
    return Fit(x.project(bases), bases)


def sequential_hosvd(x: Operand, modes: Sequence[int], leading: Leading, budget: float) -> Fit:
    """Take each basis from the tensor projected on those before it.

    A projection of more than `budget` entries waits, and is made together with the next.
    """
    bases: Bases = [None] * len(x.shape)
    waiting = list(bases)
    for mode in modes:
        bases[mode] = waiting[mode] = leading(x, mode)
        if mode != modes[-1] and projected_entries(x, waiting) <= budget:
            x, waiting = projected(x, waiting), [None] * len(bases)
    return Fit(x.project(waiting), bases)


def hooi_sweep(
    project: Callable[[Bases], Operand], bases: Bases, modes: Sequence[int], accuracy: float
) -> Fit:
    """Replace the basis of each of `modes` by the best one for the others, and find the core.

    Args:
        project: Gives the tensor projected on some bases, which is all that HOOI needs of it.
        accuracy: The share of the squared error that a basis may leave to later sweeps.
    """
    bases = list(bases)
    for mode in modes:
        old: Array = bases[mode]
        y = project(without(bases, mode))
        bases[mode] = leading_subspace(y, mode, old.shape[-1], accuracy, guess=old)
        if mode != modes[-1]:
            del y  # so that two of them are never held
    return Fit(y.project(only(bases[mode], mode, len(bases))), bases)
