"""Fits to a tensor with some entries held out, and their errors on those entries."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from nmode.analysis import hiding
from nmode.analysis.arguments import loss_of
from nmode.analysis.at_holes import forecast, on_host
from nmode.analysis.observations import SMALL_CELLS
from nmode.analysis.refits import Fitter, with_rows
from nmode.analysis.subsets import Dataset
from nmode.losses import Loss
from nmode.models.multilinear import MultilinearModel
from nmode_backends import Array, asarray

HOLD_OUTS = ("holes", "entries", "fibers", "samples")
# By default there are enough folds to hold out this many entries.
_ENOUGH_ENTRIES = 2000
# Errors at patterns vary much more, and get this many folds, as long as those have so many cells.
_PATTERN_FOLDS, _PATTERN_CELLS = 5, 2**21


def relative_losses(
    loss: Loss | None, values: np.ndarray, predicted: np.ndarray, weights: Any
) -> np.ndarray:
    """The loss of each held-out entry, over the mean loss of zeros or, for `gcp`, of a constant.

    This alone says how a prediction is scored. The root of its mean is the held-out error.
    """
    if loss is not None:
        constant = loss.link(np, np.full_like(predicted, values.mean()))
        losses, null = (np.abs(loss.evaluate(np, values, m)[0]) for m in (predicted, constant))
        return np.asarray(weights * losses / (np.mean(weights * null) or 1))
    unit = np.abs(values).max() or 1
    losses = weights * np.abs((values - predicted) / unit) ** 2
    return np.asarray(losses / (np.mean(weights * np.abs(values / unit) ** 2) or 1))


class Fold(NamedTuple):
    """One division of the data.

    Attributes:
        fitted: What the model is fitted to.
        coords: Where it is tested.
        values: The true entries there, on the host.
        draws: For each of them, a number that it shares with those that were hidden with it.
        new: If whole samples are held out, the half of their entries that gives their scores.
    """

    fitted: Dataset
    coords: Array
    values: np.ndarray
    draws: np.ndarray
    new: Dataset | None = None


class Trial(NamedTuple):
    """What cross-validation found at one rank: each entry's loss, and each fold's model."""

    losses: np.ndarray
    models: list[Any]


class Folds:
    """The sets of held-out entries, which all ranks share."""

    # The data, if the error that is asked for is that at its holes.
    with_holes: Dataset | None = None

    def __init__(
        self, data: Dataset, hold_out: str, mode: int, count: int | None, rng: np.random.Generator
    ) -> None:
        self.mode, self.folds = mode, list[Fold]()
        self.loss: Loss | None = None
        if not _stays_sparse(data, hold_out):
            data = data.dense()
            if (seen := np.count_nonzero(data.observed)) < 2:
                raise ValueError(f"x must have at least 2 observed entries, got {seen}")
            if hold_out == "holes" and data.weights is None and hiding.has_holes(data.observed):
                self.with_holes = data
            if hold_out == "holes" and not hiding.has_pattern(data.observed):
                hold_out = "entries"
        self.is_patterned = hold_out != "entries" and not data.is_sparse
        fewest = min(_PATTERN_FOLDS, _PATTERN_CELLS // math.prod(data.shape)) * self.is_patterned
        draws, entries, groups = list[np.ndarray](), 0, 0
        for fold in islice(_folds(data, hold_out, mode, rng), count):
            self.folds.append(fold)
            draws.append(groups + np.unique(fold.draws, return_inverse=True)[1])
            entries, groups = entries + len(fold.values), draws[-1].max() + 1
            if count is None and entries >= _ENOUGH_ENTRIES and len(draws) >= fewest:
                break
        if not draws:
            raise ValueError(f"holding out {hold_out} would leave slices of x empty")
        self.draws = np.concatenate(draws)
        self.values = np.concatenate([fold.values for fold in self.folds])
        self.weights = 1 if data.weights is None else np.concatenate([*map(_weights, self.folds)])

    def trial(self, fitter: Fitter, rank: Any, **wishes: Any) -> Trial:
        """Fit every fold, and score its predictions."""
        models = list(fitter.each((fold.fitted for fold in self.folds), rank, **wishes))
        predicted = np.concatenate(list(map(self._predicted, models, self.folds)))
        self.loss = self.loss or loss_of(models[0])  # all ranks are scored with one parameter
        return Trial(relative_losses(self.loss, self.values, predicted, self.weights), models)

    def _predicted(self, model: Any, fold: Fold) -> np.ndarray:
        if not hasattr(model, "entries"):
            raise TypeError(f"fit must return a model, got {type(model).__name__}")
        if fold.new is not None:
            if not isinstance(model, MultilinearModel):
                raise TypeError(f"a {type(model).__name__} cannot score samples that are held out")
            model = with_rows(model, model.transform(fold.new.argument, self.mode), self.mode)
        return on_host(model.entries(fold.coords))

    def errors(self, trials: list[Trial], models: list[Any]) -> list[tuple[float, float]]:
        """For each trial's fit to all entries, the held-out error and its standard error."""
        errors = np.sqrt([trial.losses.mean() for trial in trials])
        shares = [self._uncertainty(trial.losses) for trial in trials] / np.where(
            errors, 2 * errors**2, 1
        )
        if self.with_holes and not self.loss and errors.any():
            x = on_host(self.with_holes.values)
            coords = [asarray(fold.coords, "numpy") for fold in self.folds]
            found = [
                forecast(x, model, zip(coords, trial.models, strict=True))
                for trial, model in zip(trials, models, strict=True)
            ]
            # One size for all, or a fit would gain by filling the holes with large values.
            errors = np.array([each.error for each in found]) / min(found).size
            shares = np.maximum(shares, [each.scatter for each in found])
        return [*zip(errors.tolist(), (errors * shares).tolist(), strict=True)]

    def standard_error(self, losses: np.ndarray) -> float:
        """That of the mean loss on these samples. Entries hidden together count as one draw."""
        return _standard_error(losses, self.draws)

    def _uncertainty(self, losses: np.ndarray) -> float:
        """The same, allowing that a pattern may have hit other samples than the real holes."""
        if not self.is_patterned or self.folds[0].new is not None:
            return self.standard_error(losses)
        samples = np.concatenate([asarray(f.coords[self.mode, :], "numpy") for f in self.folds])
        by_sample = _standard_error(losses, np.unique(samples, return_inverse=True)[1])
        return max(self.standard_error(losses), by_sample)


def _standard_error(values: np.ndarray, groups: np.ndarray) -> float:
    totals = np.bincount(groups, values - values.mean())
    return math.sqrt(totals @ totals * len(totals) / max(len(totals) - 1, 1)) / len(values)


def _weights(fold: Fold) -> np.ndarray:
    coords = tuple(asarray(fold.coords, "numpy"))
    return np.asarray(on_host((fold.new or fold.fitted).weights)[coords])


def _stays_sparse(data: Dataset, hold_out: str) -> bool:
    if not (data.is_sparse and data.values.fill_value) or hold_out == "samples":
        return False
    return bool(math.prod(data.shape) > max(SMALL_CELLS, 4 * data.values.nnz))


def _folds(data: Dataset, hold_out: str, mode: int, rng: np.random.Generator) -> Iterator[Fold]:
    if data.is_sparse:
        return _sparse_folds(data, mode if hold_out == "fibers" else None, rng)
    if hold_out == "samples":
        return _sample_folds(data, mode, rng)
    if hold_out == "holes":
        return _dense_folds(data, hiding.like_holes(data.observed, mode, rng))
    cells: Any = data.observed.any(mode, keepdims=True) if hold_out == "fibers" else data.observed
    return _dense_folds(data, hiding.random_cells(cells, rng))


def _dense_folds(data: Dataset, masks: Iterator[np.ndarray]) -> Iterator[Fold]:
    for mask in masks:
        hidden = hiding.sparing_slices(mask & data.observed, data.observed)
        if hidden.any():
            rest, coords, values = data.hide(hidden)
            draws = np.broadcast_to(np.arange(mask.size).reshape(mask.shape), data.shape)[hidden]
            yield Fold(rest, coords, on_host(values), draws)


def _sparse_folds(data: Dataset, mode: int | None, rng: np.random.Generator) -> Iterator[Fold]:
    """Hide stored entries: single ones, or those of whole fibers along `mode`."""
    draws = np.arange(data.values.nnz)
    if mode is not None:
        others = np.delete(data.backend.to_numpy(data.values.coords), mode, axis=0)
        draws = np.unique(others, axis=1, return_inverse=True)[1]
    for mask in hiding.random_cells(np.ones(draws.max() + 1, bool), rng):
        rest, coords, values = data.hide(mask[draws])
        yield Fold(rest, coords, on_host(values), draws[mask[draws]])


def _sample_folds(data: Dataset, mode: int, rng: np.random.Generator) -> Iterator[Fold]:
    """Leave samples out. Their scores come from half their entries, and predict the other half."""
    others = tuple(n for n in range(len(data.shape)) if n != mode)
    testable = data.observed.sum(others) > 1
    for mask in hiding.random_cells(testable, rng) if testable.sum() > 1 else ():
        samples = data.take(np.flatnonzero(mask), mode)
        hidden = samples.observed & (rng.random(samples.shape) < 0.5)
        hidden &= (samples.observed & ~hidden).any(others, keepdims=True)
        if hidden.any():
            new, coords, values = samples.hide(hidden)
            rest = data.take(np.flatnonzero(~mask), mode)
            yield Fold(rest, coords, on_host(values), np.nonzero(hidden)[mode], new)
