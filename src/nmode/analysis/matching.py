"""How alike two CP models are, whatever the order and the scaling of their components."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from nmode import checks
from nmode.algebra.arrays import moved_to
from nmode.algebra.assignment import best_assignment
from nmode.analysis.arguments import cp_model
from nmode.models.cp import CPTensor
from nmode.models.foreign import with_factors
from nmode.models.labels import Labels
from nmode.operands.alignment import check_same_order


@dataclass(frozen=True)
class FactorMatch:
    """The best pairing of the components of two models.

    Attributes:
        score: The mean of `scores` over the pairs, from 0 to 1.
        permutation: For each component of `a` its partner in `b`, so that
            `b.factors[n][:, permutation]` lines up with `a.factors[n]`. None stands for the
            components that are left over if `a` has more.
        scores: For each component of `a`, how well its partner matches it, or 0.
    """

    score: float
    permutation: list[int | None]
    scores: list[float]


def factor_match(a: Any, b: Any, *, skip: Any = (), weights: bool = True) -> FactorMatch:
    """Pair the components of two CP models so that they match best: the factor match score.

    A pair scores the product, over the modes, of the absolute cosines between its two columns,
    times the ratio of the smaller to the larger component's norm.

    Args:
        a: A `CPTensor` or a `(weights, factors)` pair; coupled models; or a PARAFAC2 model, whose
            profiles count as one long column.
        b: Another, of the same shape and any rank.
        skip: Modes to leave out, which may differ in size and labels: the samples, if the models
            were fitted to different ones. The norms depend on those, so they are left out too.
        weights: False leaves the norms out, and compares directions alone.

    Example:
        >>> import numpy as np, nmode
        >>> a = nmode.CPTensor(None, [np.eye(3)] * 3)
        >>> b = nmode.CPTensor(None, [np.eye(3)[:, [2, 0, 1]]] * 3)
        >>> match = nmode.factor_match(a, b)
        >>> match.score, match.permutation
        (1.0, [1, 2, 0])
    """
    a, b = cp_model(with_factors(a), "a"), cp_model(with_factors(b), "b")
    skipped = checks.modes(skip, a.ndim, "skip", a.mode_names or b.mode_names)
    kept = [n for n in range(a.ndim) if n not in skipped]
    if not kept:
        raise ValueError(f"skip must leave a mode to compare, got {skip!r}")
    labels = a.mode_labels and tuple(a.mode_labels[n] if n in kept else None for n in range(a.ndim))
    check_same_order(b, Labels(a.mode_names, labels), "b")
    if a.ndim != b.ndim or any(a.shape[n] != b.shape[n] for n in kept):
        raise ValueError(
            f"a and b must have one shape, but for the modes in skip, got {a.shape} and {b.shape}"
        )
    scores = _pair_scores(a, b, kept, weights and not skipped)
    if a.rank <= b.rank:
        partners = dict(enumerate(best_assignment(scores)))
    else:
        partners = {row: column for column, row in enumerate(best_assignment(scores.T))}
    matched = [float(scores[r, partners[r]]) if r in partners else 0.0 for r in range(a.rank)]
    permutation = [partners.get(r) for r in range(a.rank)]
    return FactorMatch(sum(matched) / len(partners), permutation, matched)


def least_cosine(model: CPTensor) -> float:
    """The least cosine between two components, which is near −1 if they cancel each other."""
    with np.errstate(divide="ignore"):
        weights = np.sign(model.backend.to_numpy(model.weights))
        cosines = [rows.conj() @ rows.T for rows in _normalized(model, "model")[0]]
    return float((np.outer(weights.conj(), weights) * np.prod(cosines, axis=0)).real.min())


def _pair_scores(a: CPTensor, b: CPTensor, modes: list[int], weights: bool) -> np.ndarray:
    """The score of every pair. Norms are compared as logarithms, which cannot overflow."""
    host, other = (b, a) if a.backend.name == "numpy" else (a, b)
    moved_to(other.weights, host.backend, host.device)  # two libraries or devices are an error
    with np.errstate(divide="ignore", invalid="ignore"):
        (left, left_norms), (right, right_norms) = _normalized(a, "a"), _normalized(b, "b")
        scores: np.ndarray = np.ones((a.rank, b.rank))
        for n in modes:
            scores *= np.abs(left[n].conj() @ right[n].T)
        if weights:
            scores *= np.exp(-np.abs(left_norms[:, None] - right_norms))
    scores[np.minimum.outer(left_norms, right_norms) == -np.inf] = 0  # zero has no direction
    scores[np.maximum.outer(left_norms, right_norms) == -np.inf] = 1  # both are zero
    return scores.clip(max=1)


def _normalized(model: CPTensor, name: str) -> tuple[list[np.ndarray], np.ndarray]:
    """On the host, the unit columns of each factor as rows, and the log-norms of the components."""
    parts = [model.backend.to_numpy(part).T for part in (model.weights[None, :], *model.factors)]
    sizes = [part.shape[1] for part in parts]
    starts = np.cumsum([0, *sizes])
    rows = np.concatenate(parts, axis=1, dtype=np.result_type(*parts, np.float64))
    magnitudes = np.abs(rows)
    peaks = np.maximum.reduceat(magnitudes, starts[:-1], axis=1)
    if not np.isfinite(peaks).all():
        raise ValueError(f"{name} must have finite weights and factors, got NaN or inf")
    magnitudes /= np.repeat(np.where(peaks, peaks, 1), sizes, axis=1)
    norms = peaks * np.sqrt(np.add.reduceat(magnitudes**2, starts[:-1], axis=1))
    rows /= np.repeat(np.where(norms, norms, 1), sizes, axis=1)
    return [rows[:, i:j] for i, j in pairwise(starts[1:])], np.log(norms).sum(1)
