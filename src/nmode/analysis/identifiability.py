"""Whether a CP model is the only one of its rank that gives its tensor."""

import math
from dataclasses import dataclass
from functools import cache, reduce
from itertools import islice, permutations, product
from typing import Any, NamedTuple

import numpy as np

from nmode.algebra.matrix_products import khatri_rao
from nmode.analysis.arguments import cp_model, tolerance
from nmode.analysis.kruskal import (
    MAX_SEARCH,
    KRank,
    numerical_rank,
    search_k_rank,
    unit_columns,
    without_spare_rows,
)

# Every way to merge up to eight modes into three is tried; above that, as many ways.
_MAX_GROUPINGS = 3**7


class Condition(NamedTuple):
    """One condition for uniqueness.

    Attributes:
        kind: "sufficient", "necessary", or "generic" for one that speaks of almost all models of
            this shape and rank, and so proves nothing about this one.
        holds: None if a k-rank that it needs was too costly to find.
        statement: The condition in words.
    """

    kind: str
    holds: bool | None
    statement: str


@dataclass(frozen=True)
class Uniqueness:
    """What the known conditions say of a CP model.

    Attributes:
        unique: True if a sufficient condition holds, False if a necessary one fails, else None.
        k_ranks: The k-rank of each factor, or None where it was too costly to find.
        conditions: The conditions that apply to the model, by name.
    """

    unique: bool | None
    k_ranks: tuple[int | None, ...]
    conditions: dict[str, Condition]

    def __bool__(self) -> bool:
        raise TypeError("uniqueness can be undecided; test .unique, which is True, False or None")

    def __str__(self) -> str:
        verdict = {True: "unique", False: "not unique", None: "undecided"}[self.unique]
        outcome = {True: "holds", False: "fails", None: "unknown"}
        lines = [f"  {c.kind}, {outcome[c.holds]}: {c.statement}" for c in self.conditions.values()]
        return "\n".join([f"{verdict}; k-ranks {self.k_ranks}", *lines])


def uniqueness(model: Any, *, rtol: float | None = None) -> Uniqueness:
    """Test whether a CP model is unique, but for the order and the scaling of its components.

    Kruskal's condition is sufficient: the k-ranks of the N factors sum to at least 2R + N - 1.
    It is also tried with the modes merged into three. It is necessary that every Khatri-Rao
    product of all factors but one has rank R, and that any two components differ in three modes.
    Between the two the answer is None. A Tucker model is never unique: see its `change_basis`.

    Args:
        model: A `CPTensor` or a `(weights, factors)` pair.
        rtol: When columns count as dependent, as in `k_rank`. For a fit to noisy data, raise it
            to the accuracy that you expect of the factors.

    Example:
        >>> import numpy as np, nmode
        >>> nmode.uniqueness(nmode.CPTensor(None, [np.eye(3)] * 3)).unique
        True
        >>> nmode.uniqueness(nmode.CPTensor(None, [np.eye(3)] * 2)).unique
        False
    """
    model = cp_model(model)
    present = unit_columns(model.weights[None, :], "model.weights")[0].any(axis=0)
    pairs = [unit_columns(f, f"model.factors[{n}]") for n, f in enumerate(model.factors)]
    factors = [columns for columns, _ in pairs]
    rtol = tolerance(rtol, max(rounding for _, rounding in pairs))
    found = [search_k_rank(factor, rtol) for factor in factors]
    nonzero = bool(present.all()) and all(k.low for k in found)
    conditions = {"nonzero": Condition("necessary", nonzero, "no component is zero")}
    if nonzero and model.rank == 1:
        conditions["rank one"] = Condition("sufficient", True, "there is one component")
    elif nonzero:
        conditions |= _necessary(factors, found, rtol) | _sufficient(factors, found, rtol)
    if model.ndim == 3:
        conditions["generic"] = _generic(model.shape, model.rank)
    k_ranks = tuple(k.low if k.low == k.high else None for k in found)
    outcomes = {(condition.kind, condition.holds) for condition in conditions.values()}
    unique = False if ("necessary", False) in outcomes else ("sufficient", True) in outcomes or None
    return Uniqueness(unique, k_ranks, conditions)


def _necessary(factors: list[np.ndarray], found: list[KRank], rtol: float) -> dict[str, Condition]:
    rank, ranks = factors[0].shape[1], [k.rank for k in found]
    rests = ([*factors[:n], *factors[n + 1 :]] for n in range(len(factors)))
    # A Khatri-Rao product has rank R if one of its factors has.
    full = ranks.count(rank) > 1 or all(
        numerical_rank(_merged(rest, rank), rtol) == rank for rest in rests
    )
    differences = sum(
        1 if k.low > 1 else _not_parallel(factor, rtol).astype(int)
        for factor, k in zip(factors, found, strict=True)
    )
    # Two components that differ in two modes alone form a matrix, which has many factorings.
    apart = bool(np.all(differences + 3 * np.eye(rank) >= 3))
    spanning, others = math.prod(ranks) // max(ranks) >= rank, "all factors but any one"
    tests: dict[str, tuple[bool | None, str]] = {
        "rank product": (spanning, f"the ranks of {others} multiply to at least {rank}"),
        "khatri-rao": (full, f"the Khatri-Rao product of {others} has rank {rank}"),
        "pairs": (apart, "any two components differ in at least three modes"),
    }
    if rank <= 3 and sum(r > 1 for r in ranks) == 3:
        statement = "Kruskal's condition, at three modes and rank 2 or 3"
        tests["small rank"] = _kruskal(found, rank), statement
    return {name: Condition("necessary", *test) for name, test in tests.items()}


def _sufficient(factors: list[np.ndarray], found: list[KRank], rtol: float) -> dict[str, Condition]:
    rank, ndim = factors[0].shape[1], len(factors)
    holds = _kruskal(found, rank)
    statement = f"the k-ranks sum to at least 2R + N - 1 = {2 * rank + ndim - 1} (Kruskal)"
    conditions = {"kruskal": Condition("sufficient", holds, statement)}
    if ndim > 3 and not holds:
        holds = _kruskal_after_merging(factors, found, rtol)
        statement = "Kruskal's condition, with the modes merged into three"
        conditions["merged kruskal"] = Condition("sufficient", holds, statement)
    return conditions


def _generic(shape: tuple[int, ...], rank: int) -> Condition:
    holds = any(
        rank <= k and 2 * rank * (rank - 1) <= i * (i - 1) * j * (j - 1)
        for i, j, k in permutations(shape)
    )
    return Condition("generic", holds, "R <= K and R(R - 1) <= I(I - 1)J(J - 1) / 2")


def _kruskal(found: list[KRank], rank: int) -> bool | None:
    needed = 2 * rank + len(found) - 1
    if sum(k.low for k in found) >= needed:
        return True
    return None if sum(k.high for k in found) >= needed else False


def _kruskal_after_merging(
    factors: list[np.ndarray], found: list[KRank], rtol: float
) -> bool | None:
    """A second model of the tensor would also be one of the tensor with merged modes."""
    rank, modes = factors[0].shape[1], range(len(factors))

    @cache
    def of_group(group: tuple[int, ...]) -> KRank:
        if len(group) == 1:
            return found[group[0]]
        merged = _merged([factors[mode] for mode in group], rank)
        return search_k_rank(merged, rtol, MAX_SEARCH // 2 ** len(factors))

    outcome: bool | None = False
    for shifts in islice(product(range(3), repeat=len(factors) - 1), _MAX_GROUPINGS):
        # Dealing the modes out in turn puts even groups, the most promising, first.
        places = [(mode + shift) % 3 for mode, shift in enumerate((0, *shifts))]
        groups = [tuple(mode for mode in modes if places[mode] == n) for n in range(3)]
        if all(groups):
            holds = _kruskal([of_group(group) for group in groups], rank)
            if holds:
                return True
            outcome = None if holds is None else outcome
    return outcome


def _merged(factors: list[np.ndarray], rank: int) -> np.ndarray:
    """The Khatri-Rao product, in a basis in which it has at most `rank` rows."""
    short = map(without_spare_rows, factors)
    return reduce(lambda a, b: without_spare_rows(khatri_rao([a, b])), short, np.ones((1, rank)))


def _not_parallel(columns: np.ndarray, rtol: float) -> np.ndarray:
    """For each pair of unit columns, whether they are independent."""
    columns = without_spare_rows(columns)
    cosines = columns.conj().T @ columns
    apart: np.ndarray = np.abs(cosines) < 1 - 2 * rtol**2 - 1e-8
    first, second = np.nonzero(~apart)  # here a cosine has too few digits to tell
    sines = np.linalg.norm(columns[:, second] - columns[:, first] * cosines[first, second], axis=0)
    apart[first, second] = sines > 2 * rtol
    return apart
