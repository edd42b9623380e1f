"""Ragged slices and coupled tensors as the data of a study, which hides entries of each."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nmode.analysis.cross_validation import Folds, Trial, relative_losses
from nmode.analysis.refits import Fitter
from nmode.analysis.subsets import MAX_DENSE_CELLS, Dataset
from nmode.coupled import coupled_cp
from nmode.coupled.inputs import checked_shares, for_each, listed
from nmode.models.labels import Labels, label_positions, same_labels
from nmode.operands.coo.tensor import SparseTensor
from nmode.shifted import parafac2
from nmode.shifted.slices import Slices, read_slices
from nmode_backends import asarray, backend_of

# A small input has few entries to test in one fold.
_COUPLED_FOLDS = 3


def data_and_folds(
    fit: Any, x: Any, mask: Any, options: dict[str, Any], hold_out: str, count: int | None, rng: Any
) -> tuple[Dataset, Folds] | None:
    """Those of a study of `parafac2` or `coupled_cp`; None for any other fit."""
    options, fit = getattr(fit, "keywords", {}) | options, getattr(fit, "func", fit)
    if fit not in (parafac2, coupled_cp):
        return None
    if hold_out not in ("holes", "entries"):
        raise ValueError(f"a study of {fit.__name__} holds out entries, got {hold_out!r}")
    if fit is parafac2:
        data = Padded.of(read_slices(x, mask))
        return data, Folds(data, "entries", 0, count, rng)
    items, keys = listed(x)
    parts = list(map(Dataset.read, items.values(), for_each(mask, len(items), "mask", keys)))
    shares = checked_shares(options.get("importance"), x)
    return Bundle.of(parts, keys), JointFolds(parts, keys, shares, count or _COUPLED_FOLDS, rng)


@dataclass(frozen=True, eq=False)
class Padded(Dataset):
    """Slices in one array, with holes past their ends. A fit gets them as they were."""

    slices: Slices = field(kw_only=True)

    @classmethod
    def of(cls, slices: Slices) -> "Padded":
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
        return cls(values, Labels(), slices=slices)

    @property
    def argument(self) -> Slices:
        lengths = self.slices.lengths.tolist()
        return self.slices._replace(matrices=[self.values[i, :n, :] for i, n in enumerate(lengths)])

    @property
    def highest_rank(self) -> int:
        return int(min(self.slices.lengths.min(), self.shape[2]))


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
        return Trial(np.concatenate(losses), fits[0])


def _predicted(model: Any, fold: Any) -> np.ndarray:
    """A model's entries at a fold's coordinates. It may have more labels than its input."""
    coords = list(asarray(fold.coords, "numpy"))
    for k, own in enumerate(fold.fitted.labels.mode_labels or ()):
        if own is not None and not same_labels(own, model.mode_labels[k]):
            coords[k] = label_positions(own, model.mode_labels[k], f"mode {k}")[coords[k]]
    return np.asarray(asarray(model.entries(np.stack(coords)), "numpy"), float)
