"""Split-half analysis: do two halves of the samples give the same components?"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nmode import checks
from nmode.analysis.arguments import cp_model, misfit
from nmode.analysis.matching import factor_match
from nmode.analysis.refits import Fitter
from nmode.analysis.several import read_for
from nmode.analysis.subsets import Dataset
from nmode.cp import cp_als
from nmode.models.cp import CPTensor
from nmode.models.labels import holds_labels, label_array, label_positions
from nmode.models.parafac2 import Parafac2Tensor
from nmode.progress import Progress

_MAX_SPLITS = 10**4


@dataclass(frozen=True)
class SplitHalf:
    """How well the components of two halves of the data agree.

    Attributes:
        score: The mean of `scores`, from 0 to 1.
        scores: For each component its factor match between the halves, averaged over the splits.
        by_split: Those matches, with a row for each split.
        models: For each split, the models of its two halves. All have their components in one
            order, that of `scores`, in which the mean weight descends.
        halves: For each split, the indices of the slices in its two halves.
    """

    score: float
    scores: list[float]
    by_split: np.ndarray = field(repr=False, compare=False)
    models: tuple[tuple[CPTensor, CPTensor], ...] = field(repr=False, compare=False)
    halves: tuple[tuple[np.ndarray, np.ndarray], ...] = field(repr=False, compare=False)


def split_half(
    x: Any,
    rank: int,
    *,
    mode: int | str = 0,
    splits: int | Sequence[Any] = 3,
    fit: Callable[..., Any] = cp_als,
    seed: checks.Seed = 0,
    mask: Any = None,
    progress: bool | None = None,
    **options: Any,
) -> SplitHalf:
    """Fit two halves of the samples independently, and compare their other factors.

    A component that belongs to the population appears in both halves, and one that fits noise or a
    single sample does not (Harshman and De Sarbo 1984). It scores the product, over the modes but
    `mode`, of the absolute cosines between its columns in the two models.

    Args:
        x: A dense, sparse or labelled tensor that fits in memory. NaN marks a hole.
        rank: The number of components.
        mode: The mode of the samples, by number or by name.
        splits: How many splits to make: the first takes alternate samples, and the others random
            ones. Or a list of splits, each a pair of lists of indices or labels, to keep
            replicates together.
        fit: Any function `fit(x, rank, **options)` that returns a CP model. With `parafac2`,
            `x` is what that takes, and the halves of its slices are compared in the last mode.
        seed: Fixes the splits and the starts.
        mask: True where `x` is observed.
        progress: Show a bar; by default after two seconds, in a terminal or notebook.
        **options: For `fit`, such as `nonnegative=True`.

    Example:
        >>> import numpy as np, nmode
        >>> rng = np.random.default_rng(0)
        >>> x = np.einsum("ir,jr,kr->ijk", *rng.standard_normal((3, 16, 2)))
        >>> x += 0.1 * rng.standard_normal(x.shape)
        >>> [score > 0.95 for score in nmode.split_half(x, 3).scores]
        [True, True, False]
    """
    rank, rng = checks.integer(rank, "rank", 1), checks.generator(seed)
    data = read_for(fit, x, mask, options)
    mode = data.mode(mode)
    halves = checked_splits(splits, data, mode, rng)
    with Progress("split_half", 2 * len(halves), progress) as bar:
        return compare_halves(data, Fitter(fit, options, seed, bar), rank, mode, halves)


def checked_splits(splits: Any, data: Dataset, mode: int, rng: np.random.Generator) -> list[Any]:
    """The pairs of index arrays that `splits` stands for."""
    size, labels = data.shape[mode], data.labels.mode_labels and data.labels.mode_labels[mode]
    if size < 2:
        raise ValueError(f"mode must have at least 2 slices to be split, got {size}")
    if checks.is_sequence(splits):
        return [_checked_pair(pair, size, labels) for pair in checks.sequence(splits, "splits")]
    if checks.integer(splits, "splits", 1) > _MAX_SPLITS:
        raise ValueError(f"splits must be at most the limit of {_MAX_SPLITS}, got {splits}")
    orders = [np.arange(size), *(rng.permutation(size) for _ in range(splits - 1))]
    return [(np.sort(order[::2]), np.sort(order[1::2])) for order in orders]


def _checked_pair(pair: Any, size: int, labels: Any) -> tuple[np.ndarray, np.ndarray]:
    def indices(half: Any) -> Any:
        if not holds_labels(half) or np.ndim(half) != 1:
            return half
        if labels is None:
            raise ValueError(f"splits holds the labels {half!r}, but the mode has no labels")
        return label_positions(label_array(half), labels, "splits")

    halves = [*map(indices, pair)] if isinstance(pair, Iterable) else []
    try:
        first, second = (np.arange(size)[np.asarray(half)] for half in halves)
    except (TypeError, ValueError, IndexError):
        first = second = np.zeros(0, int)
    if not (first.ndim == second.ndim == 1 and first.size and second.size):
        raise ValueError(
            "splits must be like [(first, second), ...], where each half lists labels or indices "
            f"below {size}, got {pair!r} for one split"
        )
    if np.intersect1d(first, second).size:
        raise ValueError(f"the halves of each of splits must share no slice, got {pair!r}")
    return first, second


def compare_halves(
    data: Dataset,
    fitter: Fitter,
    rank: int,
    mode: int,
    splits: Sequence[Any],
    whole: CPTensor | None = None,
    **wishes: Any,
) -> SplitHalf:
    """Fit all first halves and then all second ones, so that equal shapes are side by side.

    A half that ends in a worse minimum than it reaches from the `whole` model takes that one.
    """
    halves = [half for side in zip(*splits, strict=True) for half in side]
    fits = fitter.each((data.take(half, mode) for half in halves), rank, **wishes)
    models = [
        m if isinstance(m, Parafac2Tensor) else cp_model(m, "the result of fit") for m in fits
    ]
    if whole is not None:
        warm = fitter.of_samples(data, whole, mode, halves, **wishes)
        models = [min(both, key=misfit) for both in zip(models, warm, strict=True)]
    pairs, scores, skip = [], [], data.own_modes(mode)
    for first, second in zip(models, models[len(splits) :], strict=False):
        first = _reordered(first, factor_match(models[0], first, skip=skip).permutation)
        match = factor_match(first, second, skip=skip)
        pairs.append((first, _reordered(second, match.permutation)))
        scores.append(match.scores)
    weights = sum(np.abs(m.backend.to_numpy(m.weights)) for pair in pairs for m in pair)
    order = np.argsort(-weights, kind="stable")
    by_split = np.array(scores)[:, order]
    ordered = tuple((_reordered(a, order), _reordered(b, order)) for a, b in pairs)
    means = by_split.mean(axis=0)
    return SplitHalf(float(means.mean()), means.tolist(), by_split, ordered, tuple(splits))


def _reordered(model: Any, order: Any) -> Any:
    backend = model.backend
    columns = backend.from_numpy(np.array(order), model.device)
    return model._map(lambda array: backend.xp.take(array, columns, axis=array.ndim - 1))
