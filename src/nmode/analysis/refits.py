"""Many fits of one kind, side by side where the fit takes a batch."""

import inspect
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import fields, replace
from functools import partial
from itertools import groupby, islice
from typing import Any

import numpy as np

from nmode.analysis.subsets import Dataset
from nmode.models.base import Model
from nmode.models.cp import CPTensor
from nmode.models.foreign import own_model
from nmode.models.labels import Labels
from nmode.models.multilinear import MultilinearModel
from nmode.progress import Progress

# A batch saves Python's overhead. Beyond this many entries it only falls out of the cache.
_BATCH_ENTRIES = 2**20


class Fitter:
    """A fit such as `cp_als`, with the user's options.

    A study's own wishes, such as a looser `tol`, reach only a fit that names them as parameters,
    and never replace what the user chose.
    """

    def __init__(
        self, fit: Callable[..., Any], options: dict[str, Any], seed: Any, progress: Progress
    ) -> None:
        if not callable(fit):
            raise TypeError(f"fit must be a function such as cp_als, got {fit!r}")
        if "batch_dims" in options:
            raise TypeError("a study takes one tensor, and no batch_dims")
        if isinstance(own_model(options.get("init")), Model | list | tuple):
            raise TypeError(
                "init must name a method, such as 'svd', got a model; a study fits parts of the "
                "data, to which one model is no start. Pass it to the fit itself"
            )
        self.fit, self.options, self.progress = fit, options, progress
        self.defaults = {"seed": seed, "progress": False}
        bound = fit.keywords if isinstance(fit, partial) else {}
        self.open = set(inspect.signature(fit).parameters) - set(bound) - set(options)

    def __call__(self, data: Dataset, rank: Any, **wishes: Any) -> Any:
        """One model, with the warnings of its fit."""
        granted = {k: v for k, v in (self.defaults | wishes).items() if k in self.open}
        if data.weights is not None:
            granted["entry_weights"] = data.weights
        return own_model(self.fit(data.argument, rank, **self.options, **granted))

    def each(
        self, parts: Iterable[Dataset], rank: Any, inits: Iterable[Any] = (), **wishes: Any
    ) -> Iterator[Any]:
        """The model of each part, from its CP model in `inits` if there are any, in silence."""
        inits = iter(inits)
        for batch in self._batches(parts):
            starts = list(islice(inits, len(batch)))
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", UserWarning)
                models = self._side_by_side(batch, rank, starts, wishes)
            self.progress.update(len(models))
            yield from models

    def of_samples(
        self,
        data: Dataset,
        model: CPTensor,
        mode: int,
        picks: Sequence[np.ndarray],
        scales: Sequence[np.ndarray] = (),
        starts: Iterable[CPTensor] | None = None,
        **wishes: Any,
    ) -> Iterator[Any]:
        """Fit each selection of slices, times its `scales`, from its start or the model of all."""
        xp, rows = data.backend.xp, model.factors[mode]

        def scaled(array: Any, n: int, later_axes: int) -> Any:
            if not scales:
                return array
            gains = data.beside(scales[n].reshape(-1, *[1] * later_axes))
            return array * xp.astype(gains, array.dtype)

        def part(n: int) -> Dataset:
            taken = data.take(picks[n], mode)
            return replace(taken, values=scaled(taken.values, n, model.ndim - mode - 1))

        def start(n: int) -> Any:
            return with_rows(
                model, scaled(xp.take(rows, data.beside(picks[n]), axis=0), n, 1), mode
            )

        numbers = range(len(picks))
        return self.each(map(part, numbers), model.rank, starts or map(start, numbers), **wishes)

    def _batches(self, parts: Iterable[Dataset]) -> Iterator[list[Dataset]]:
        for (shape, sparse), run in groupby(parts, lambda part: (part.shape, part.is_sparse)):
            stacks = "batch_dims" in self.open and not sparse
            size = max(1, stacks * _BATCH_ENTRIES // math.prod(shape))
            while batch := list(islice(run, size)):
                yield batch

    def _side_by_side(
        self, batch: list[Dataset], rank: Any, starts: list[CPTensor], wishes: dict[str, Any]
    ) -> list[Any]:
        if len(batch) == 1:
            return [self(batch[0], rank, **wishes, **({"init": starts[0]} if starts else {}))]
        xp, names = batch[0].backend.xp, batch[0].labels.mode_names
        if starts:
            arrays = zip(*((start.weights, *start.factors) for start in starts), strict=True)
            weights, *factors = map(xp.stack, arrays)
            wishes = wishes | {"init": CPTensor(weights, factors)}
        stack = xp.stack([part.values for part in batch])
        labels = Labels(names and (" ".join(names), *names), _shared_labels(batch))
        each = None if batch[0].weights is None else xp.stack([part.weights for part in batch])
        model = self(Dataset(stack, labels, each), rank, batch_dims=1, **wishes)
        return [_item(model, n, part) for n, part in enumerate(batch)]


def _shared_labels(batch: Sequence[Dataset]) -> Any:
    """For the axes of a stack, the labels that all its items have."""
    first, last = batch[0].labels.mode_labels, batch[-1].labels.mode_labels
    if first is None or last is None:
        return None
    return (None, *(a if a is b else None for a, b in zip(first, last, strict=True)))


def _item(model: MultilinearModel, n: int, data: Dataset) -> Any:
    """One model of a batch, as a fit of `data` alone would report it."""
    info = model.info
    if info is not None:
        values = {field.name: getattr(info, field.name) for field in fields(info)}
        own = {k: v[n].item() for k, v in values.items() if isinstance(v, np.ndarray)}
        missing = int(np.count_nonzero(~data.observed)) if info.missing else 0
        history = tuple(float(errors[n]) for errors in info.history)
        centering = tuple(float(values[n]) for values in info.centering)
        info = replace(info, **own, missing=missing, history=history, centering=centering)
    factors = [None if factor is None else factor[n, ...] for factor in model.factors]
    return model._of(model._first_array[n, ...], factors, info, *data.labels)


def with_rows(model: MultilinearModel, rows: Any, mode: int) -> Any:
    """The model of other slices along a mode, without labels."""
    factors = [rows if n == mode else factor for n, factor in enumerate(model.factors)]
    return model._of(model._first_array, factors)
