"""Boolean Tucker: its arguments, and the user's model."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from nmode import checks
from nmode.algebra.arrays import inverse_order
from nmode.boolean.data import checked_data
from nmode.boolean.intake import held_as_slices
from nmode.boolean.tucker_counts import Tucker
from nmode.boolean.tucker_search import MAX_CORE_SIZE, SPARE_GROUPS, Search
from nmode.models.boolean_tucker import BooleanTucker
from nmode.progress import Progress


def boolean_tucker(
    x: Any,
    ranks: int | Sequence[int] | Literal["mdl"],
    *,
    mask: Any = None,
    mode: int | str = -1,
    samples: int = 20,
    weight: float = 1.0,
    seed: checks.Seed = 0,
    progress: bool | None = None,
) -> BooleanTucker:
    """Find groups of indices in each mode of a binary tensor, and which of them go together.

    For three modes, it seeks a binary core G and binary A, B and C that minimize
    `weight` * (missed ones) + (false ones), where x[i, j, l] is predicted as the OR over p, q and r
    of G[p, q, r] AND A[i, p] AND B[j, q] AND C[l, r] (Miettinen, "Boolean Tensor Factorizations",
    2011). It starts from `boolean_cp` with the same arguments at the least of the ranks, and is
    never worse than that.

    Args:
        x: Booleans, or zeros and ones, with two or more modes; dense or sparse. NaN is a hole.
        ranks: The number of groups, for all modes or for each. Groups come in descending order of
            size, and any that the data does not need are empty. "mdl" chooses the numbers that
            give a short description of x.
        mask: True where x is observed. Holes cost nothing, whatever the model puts there.
        mode: The mode that the start clusters.
        samples: The samples of the start.
        weight: What a missed one costs, where a false one costs 1.
        seed: An integer or a `numpy.random.Generator`.
        progress: Whether to show a bar; by default after two seconds in a terminal or notebook.

    Example:
        >>> import numpy as np, nmode
        >>> x = np.zeros((6, 6, 4), dtype=bool)
        >>> x[:3, :3, :2] = x[3:, 3:, :2] = x[:3, 3:, 2:] = x[3:, :3, 2:] = True
        >>> model = nmode.boolean_tucker(x, 2)  # four blocks, from two groups in each mode
        >>> int(model.core.sum()), model.info.mismatches, nmode.boolean_cp(x, 2).info.mismatches
        (4, 0, 36)
    """
    x, labels = checked_data(x, "x", mask)
    x = x.with_shorter_list()  # the search visits each listed cell
    wanted = _checked_ranks(ranks, x.ndim)
    mode = checks.mode(mode, x.ndim, names=labels.mode_names)
    with Progress("boolean_tucker", None, progress) as bar, held_as_slices(x, mode, weight) as data:
        search, slices = Search(data, samples, checks.generator(seed), bar), data.objective.slices
        held = wanted and [wanted[n] for n in data.order]
        best = search.at_ranks(held) if held else search.shortest()
        core, (first, *others) = _in_order_of_size(best.model, held or best.model.core.shape)
        core = slices.beside(core.transpose(inverse_order(data.order)).copy())
        factors = data.model_factors(first, [*map(slices.beside, others)])
        info = data.info(best.hits, best.cells)
        return BooleanTucker(core, factors, info=info, **labels._asdict())


def _checked_ranks(ranks: Any, ndim: int) -> list[int] | None:
    """One rank for each mode, or None for "mdl"."""
    if isinstance(ranks, str):
        if ranks != "mdl":
            raise ValueError(f"ranks must be integers or 'mdl', got {ranks!r}")
        return None
    given = checks.ranks(ranks, ndim)
    if math.prod(rank + SPARE_GROUPS for rank in given) > MAX_CORE_SIZE:
        raise ValueError(
            f"ranks must leave the core, with {SPARE_GROUPS} more slices in each mode, within the "
            f"limit of {MAX_CORE_SIZE:.1e} entries, got {tuple(given)}; boolean_cp has no core"
        )
    return given


def _in_order_of_size(model: Tucker, ranks: Sequence[int]) -> tuple[np.ndarray, list[np.ndarray]]:
    """The core and the factors with the largest groups first, and empty ones up to `ranks`."""
    orders = [np.argsort(-factor.members.sum(axis=1), kind="stable") for factor in model.factors]
    spare = [(0, rank - len(order)) for rank, order in zip(ranks, orders, strict=True)]
    parts = zip(model.factors, orders, spare, strict=True)
    factors = [np.pad(factor.members[order], (more, (0, 0))) for factor, order, more in parts]
    return np.pad(model.core[np.ix_(*orders)], spare), factors
