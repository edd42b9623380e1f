"""Ragged slices and coupled tensors as the data of a study, which hides entries of each."""

import math
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from nmode.analysis.cross_validation import Folds, Trial, relative_losses
from nmode.analysis.refits import Fitter
from nmode.analysis.subsets import ENOUGH_SAMPLES, MAX_DENSE_CELLS, Dataset
from nmode.coupled import coupled_cp
from nmode.coupled.inputs import checked_shares, for_each, listed
from nmode.models.labels import label_positions, same_labels
from nmode.operands.coo.tensor import SparseTensor
from nmode.shifted import parafac2
from nmode.shifted.slices import Slices, read_slices
from nmode_backends import asarray, backend_of

# A small input has few entries to test in one fold.
_COUPLED_FOLDS = 3


def read_for(fit: Any, x: Any, mask: Any, options: dict[str, Any]) -> Dataset:
    """The data of a study of a fit that has one input. It takes over any `entry_weights`."""
    if getattr(fit, "func", fit) is parafac2:
        return Padded.of(read_slices(x, mask))
    return Dataset.read(x, mask, options.pop("entry_weights", None))


def data_and_folds(
    fit: Any,
    x: Any,
    mask: Any,
    options: dict[str, Any],
    hold_out: str,
    mode: Any,
    count: int | None,
    rng: np.random.Generator,
) -> tuple[Dataset, Folds]:
    """Those of a study of any fit."""
    function = getattr(fit, "func", fit)
    if function in (parafac2, coupled_cp):
        if hold_out not in ("holes", "entries"):
            raise ValueError(f"a study of {function.__name__} holds out entries, got {hold_out!r}")
        hold_out = "entries"
    if function is not coupled_cp:
        data = read_for(fit, x, mask, options)
        return data, Folds(data, hold_out, data.mode(mode), count, rng)
    items, keys = listed(x)
    parts = list(map(Dataset.read, items.values(), for_each(mask, len(items), "mask", keys)))
    shares = checked_shares((getattr(fit, "keywords", {}) | options).get("importance"), x)
    return Bundle.of(parts, keys), JointFolds(parts, keys, shares, count or _COUPLED_FOLDS, rng)


@dataclass(frozen=True, eq=False)
class Padded(Dataset):
    """Slices in one array, with holes past their ends. A fit gets them as they were."""

    slices: Slices = field(kw_only=True)

    @classmethod
    def of(cls, slices: Slices) -> Self:
        shape = len(slices.matrices), int(slices.lengths.max()), slices.matrices[0].shape[1]
        if math.prod(shape) > MAX_DENSE_CELLS:
            raise ValueError(
                f"x has shape {shape} once padded, above the limit of {MAX_DENSE_CELLS:.0e} cells "
                "for a study; pass some of the rows"
            )
        parts = [
            Dataset.read(x.to_dense() if isinstance(x, SparseTensor) else x).values
            for x in slices.matrices
        ]
        xp, like = backend_of(parts[0]).xp, {"dtype": parts[0].dtype, "device": parts[0].device}
        holes = xp.full(shape[1:], math.nan, **like)
        values = xp.stack([xp.concat([x, holes[: shape[1] - x.shape[0], :]]) for x in parts])
        return cls(values, slices.labels, slices=slices)

    @property
    def argument(self) -> Slices:
        lengths = self.slices.lengths.tolist()
        return self.slices._replace(matrices=[self.values[i, :n, :] for i, n in enumerate(lengths)])

    @property
    def highest_rank(self) -> int:
        return int(min(self.slices.lengths.min(), self.shape[2]))

    def mode(self, mode: Any) -> int:
        if super().mode(mode):
            raise ValueError(f"a study of parafac2 splits the slices, mode 0, got mode {mode!r}")
        return 0

    def own_modes(self, mode: int) -> tuple[int, ...]:
        return 0, 1

    def split_mode(self, mode: int) -> int | None:
        return 0 if self.shape[0] >= ENOUGH_SAMPLES else None

    def take(self, indices: np.ndarray, mode: int) -> Self:
        (matrices, _, rows), lengths = self.argument, self.slices.lengths
        if rows is not None:
            rows = np.concatenate([*map(np.split(rows, lengths.cumsum()).__getitem__, indices)])
        return self.of(Slices([matrices[i] for i in indices], self.labels_of(indices, 0), rows))


@dataclass(frozen=True, eq=False)
class Bundle(Dataset):
    """Several inputs, of which the first gives the shape and the precision."""

    parts: list[Dataset] = field(kw_only=True)
    keys: Any = None

    @classmethod
    def of(cls, parts: list[Dataset], keys: Any) -> "Bundle":
        return cls(parts[0].values, parts[0].labels, parts=parts, keys=keys)

    @property
    def argument(self) -> Any:
        tensors = [part.argument for part in self.parts]
        return tensors if self.keys is None else dict(zip(self.keys, tensors, strict=True))


class JointFolds(Folds):
    """Folds of every input at once. An input's losses count by its share of the importance."""

    def __init__(
        self, parts: list[Dataset], keys: Any, shares: np.ndarray, count: int, rng: Any
    ) -> None:
        each = [Folds(part, "entries", 0, count, rng).folds for part in parts]
        self.by_fold, self.keys, self.shares = list(zip(*each, strict=False)), keys, shares
        self.mode, self.loss, self.is_patterned = 0, None, False
        self.draws = np.arange(sum(len(fold.values) for folds in self.by_fold for fold in folds))

    def trial(self, fitter: Fitter, rank: Any, **wishes: Any) -> Trial:
        bundles = (Bundle.of([fold.fitted for fold in folds], self.keys) for folds in self.by_fold)
        fits, losses = list(fitter.each(bundles, rank, **wishes)), []
        for t, share in enumerate(self.shares):
            folds = [folds[t] for folds in self.by_fold]
            values = np.concatenate([fold.values for fold in folds])
            predicted = [
                _predicted(models[t], fold) for models, fold in zip(fits, folds, strict=True)
            ]
            own = relative_losses(None, values, np.concatenate(predicted), 1)
            losses.append(own * share * len(self.draws) / len(values))
        return Trial(np.concatenate(losses), fits)


def _predicted(model: Any, fold: Any) -> np.ndarray:
    """A model's entries at a fold's coordinates. It may have more labels than its input."""
    coords = list(asarray(fold.coords, "numpy"))
    for k, own in enumerate(fold.fitted.labels.mode_labels or ()):
        if own is not None and not same_labels(own, model.mode_labels[k]):
            coords[k] = label_positions(own, model.mode_labels[k], f"mode {k}")[coords[k]]
    return np.asarray(asarray(model.entries(np.stack(coords)), "numpy"), float)
