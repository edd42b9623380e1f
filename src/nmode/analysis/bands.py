"""Confidence bands for the factors of a CP model, by resampling its samples."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from statistics import NormalDist
from typing import Any

import numpy as np

from nmode import checks
from nmode.algebra.arrays import is_complex, moved_to
from nmode.algebra.assignment import best_assignment
from nmode.analysis.arguments import cp_model, loss_of
from nmode.analysis.quantiles import checked_level, student
from nmode.analysis.refits import Fitter
from nmode.analysis.subsets import Dataset, resized
from nmode.constraints import Known, Monotone, Smooth, Unimodal
from nmode.cp import cp_als
from nmode.cp.core import core_shape
from nmode.generalized import gcp
from nmode.models.cp import CPTensor
from nmode.models.labels import Labels
from nmode.operands.data import read_data
from nmode.progress import Progress
from nmode.tucker import hosvd
from nmode_backends import Array

_MAX_DRAWS = 10**5
# A draw lowers the error by about the share of parameters among the entries. Its fit goes on until
# a sweep gains this little of that, since stopping sooner would make the bands too narrow.
_SETTLED, _MAX_SWEEPS = 0.005, 200
# A core for the draws has room for so many times the rank. To begin there and finish on the data
# costs about so many sweeps.
_CORE_RANKS, _CORE_COST = 3, 5


@dataclass(frozen=True, eq=False)
class Bands:
    """Where each entry of a model's factors lies, with a given confidence.

    Attributes:
        mode: The mode that was resampled. The tuples hold None for it.
        level: The confidence of each single interval.
        low: For each mode the lower ends, in the shape, order and scaling of the model's factor.
        high: The upper ends.
        factors: For each mode the factor of every draw, of shape (draws, size, rank).
    """

    mode: int
    level: float
    low: tuple[Array | None, ...] = field(repr=False)
    high: tuple[Array | None, ...] = field(repr=False)
    factors: tuple[Array | None, ...] = field(repr=False)


def bootstrap(
    x: Any,
    model: Any,
    *,
    mode: int | str = 0,
    draws: int = 200,
    level: float = 0.95,
    fit: Callable[..., Any] = cp_als,
    seed: checks.Seed = 0,
    mask: Any = None,
    progress: bool | None = None,
    **options: Any,
) -> Bands:
    """Find confidence bands for a CP model's factors, by refitting it to resampled samples.

    Each draw takes as many slices of `mode` as there are, with replacement. Its fit starts from
    the model and keeps its constraints and ridge. Its components are then given the order, signs
    and lengths of the model's (Kiers 2004). The bands are percentiles of the draws, widened for
    few samples as Student's t widens a normal interval (Hesterberg 2015).

    Args:
        x: The data of the model: dense, sparse or labelled, and real. NaN marks a hole.
        model: A `CPTensor` or a `(weights, factors)` pair.
        mode: The mode of the samples, by number or by name. They must be independent.
        draws: The number of refits.
        level: The confidence of each single interval.
        fit: The function that fitted the model. It must take `init`.
        seed: Fixes the draws.
        mask: True where `x` is observed.
        progress: Show a bar; by default after two seconds, in a terminal or notebook.
        **options: For `fit`, beyond those that `model.info` tells.

    Example:
        >>> import numpy as np, nmode
        >>> rng = np.random.default_rng(0)
        >>> x = np.einsum("i,j,k->ijk", rng.random(30), [0.6, 0.8], [1.0, 2.0, 3.0])
        >>> x += 0.05 * rng.standard_normal(x.shape)
        >>> bands = nmode.bootstrap(x, nmode.cp_als(x, 1))
        >>> bands.low[1][:, 0].round(1), bands.high[1][:, 0].round(1)
        (array([0.6, 0.8]), array([0.6, 0.8]))
    """
    model, level, rng = cp_model(model), checked_level(level), checks.generator(seed)
    if checks.integer(draws, "draws", 2) > _MAX_DRAWS:
        raise ValueError(f"draws must be at most the limit of {_MAX_DRAWS}, got {draws}")
    data = Dataset.read(read_data(x, "x", mask, model), None, options.pop("entry_weights", None))
    backend, device = data.backend, data.values.device
    if data.shape != model.shape:
        raise ValueError(f"model must have the shape of x, {data.shape}, got {model.shape}")
    if is_complex(backend.xp, data.values.dtype) or is_complex(model.backend.xp, model.dtype):
        raise TypeError("bootstrap needs real data and a real model, since a band is an interval")
    mode = checks.mode(mode, model.ndim, names=model.mode_names or data.labels.mode_names)
    if (size := data.shape[mode]) <= model.rank:
        raise ValueError(f"mode must have more slices than the rank, {model.rank}, got {size}")
    model = model.detach()._map(lambda array: moved_to(array, backend, device))
    picks = [rng.integers(size, size=size) for _ in range(draws)]
    with Progress("bootstrap", draws, progress) as bar:
        fitter = Fitter(gcp if fit is cp_als and loss_of(model) else fit, options, seed, bar)
        if "init" not in fitter.open:
            raise TypeError("fit must take an argument init, from which each draw starts")
        refits = _refits(data, model, mode, picks, fitter)
        modes = [n for n in range(model.ndim) if n != mode]
        stacks = zip(*([cp_model(m).factors[n] for n in modes] for m in refits), strict=True)
        drawn = [backend.to_numpy(backend.xp.stack(stack)) for stack in stacks]
    own = [backend.to_numpy(model.factors[n]) for n in modes]
    precision, drawn = drawn[0].dtype, _aligned(drawn, own)
    ends = [_interval(each, level, size) for each in drawn]

    def by_mode(arrays: Any) -> tuple[Array | None, ...]:
        moved = [backend.from_numpy(a.astype(precision), device) for a in arrays]
        return (*moved[:mode], None, *moved[mode:])

    low, high = zip(*ends, strict=True)
    return Bands(mode, level, by_mode(low), by_mode(high), by_mode(drawn))


def _refits(
    data: Dataset, model: CPTensor, mode: int, picks: list[np.ndarray], fitter: Fitter
) -> list[Any]:
    """The model of each draw.

    In least squares, a slice that was drawn c times is as good as one that is √c times as large,
    which leaves a third of the data out. Zeros pad the draws to a few sizes, for their batches.
    """
    size, wishes = data.shape[mode], _settings(model, mode)
    entries = data.values.nnz if data.is_sparse else math.prod(data.shape)
    share = min(model.rank * (sum(data.shape) - size) / entries, 0.02)
    wishes |= {"tol": _SETTLED * share, "max_iter": _MAX_SWEEPS}
    constraints = wishes.get("constraints", {})
    is_free = "constraints" in fitter.open and not constraints.get(mode)
    if fitter.fit is not cp_als or data.is_sparse or not is_free:
        return list(fitter.of_samples(data, model, mode, picks, **wishes))
    counts, step = (
        np.array([np.bincount(p, minlength=size) for p in picks]),
        math.isqrt(size // 4) or 1,
    )
    sizes = -(-np.count_nonzero(counts, axis=1) // step) * step
    order = np.argsort(sizes, kind="stable")
    distinct = [np.argsort(counts[n] == 0, kind="stable")[: sizes[n]] for n in order]
    scales = [np.sqrt(counts[n, slices]) for n, slices in zip(order, distinct, strict=True)]
    restrictions = [*map(wishes.get, ("nonnegative", "fixed_modes")), *constraints.values()]
    starts = None
    if not (fitter.options or any(restrictions)) and data.weights is None and data.observed.all():
        starts = _from_core(data, model, mode, distinct, scales, wishes)
    models = list(fitter.of_samples(data, model, mode, distinct, scales, starts, **wishes))
    return [models[place] for place in np.argsort(order)]


def _from_core(
    data: Dataset, model: CPTensor, mode: int, picks: Any, scales: Any, wishes: dict[str, Any]
) -> Iterator[CPTensor] | None:
    """The draws' fits to a Tucker core of the data, if a pilot shows that they save sweeps."""
    sizes = resized(tuple(core_shape(data.shape, _CORE_RANKS * model.rank)), mode, data.shape[mode])
    if (share := math.prod(sizes) / math.prod(data.shape)) > 1 / _CORE_COST:
        return None
    fits: Any = partial(Fitter(cp_als, {}, 0, Progress("", None, False)).of_samples, **wishes)
    pilot = next(fits(data, model, mode, picks[-1:], scales[-1:]))
    if len(pilot.info.history) * (1 - share) <= _CORE_COST:
        return None
    ranks = [kept if kept < size else None for kept, size in zip(sizes, data.shape, strict=True)]
    tucker = hosvd(data.values, ranks, progress=False)

    def moved(fit: CPTensor, back: bool) -> CPTensor:
        pairs = zip(tucker.factors, fit.factors, strict=True)
        factors = [f if u is None else (u if back else u.mT) @ f for u, f in pairs]
        return CPTensor._of(fit.weights, factors)

    core, start = Dataset(tucker.core, Labels()), moved(model, back=False)
    return (moved(fit, back=True) for fit in fits(core, start, mode, picks, scales))


def _settings(model: CPTensor, mode: int) -> dict[str, Any]:
    """The options that made a model what it is."""
    if (info := model.info) is None:
        return {}
    constraints = dict(enumerate(info.constraints))
    for part in constraints.get(mode, ()):
        if isinstance(part, Known | Monotone | Smooth | Unimodal):
            raise ValueError(f"mode {mode} cannot be resampled, since it is constrained by {part}")
    settings = {"nonnegative": info.nonnegative, "fixed_modes": info.fixed_modes, "loss": info.loss}
    ridge = None if info.centering else info.ridge  # alone, it is too weak for what holes hide
    return settings | {"ridge": ridge, "constraints": constraints}


def _aligned(drawn: list[np.ndarray], own: list[np.ndarray]) -> list[np.ndarray]:
    """The draws of each factor, with the order, the signs and the lengths of its own columns."""
    lengths = [np.linalg.norm(factor.astype(float), axis=0) for factor in own]
    units = [d / np.maximum(np.linalg.norm(d, axis=1, keepdims=True), 1e-30) for d in drawn]
    cosines = [(f / np.where(n, n, 1)).T @ u for f, n, u in zip(own, lengths, units, strict=True)]
    orders = np.array([best_assignment(scores) for scores in np.abs(np.prod(cosines, axis=0))])
    aligned = []
    for unit, cosine, length in zip(units, cosines, lengths, strict=True):
        signs = np.where(np.take_along_axis(cosine, orders[:, :, None], 2).mT < 0, -1, 1)
        aligned.append(np.take_along_axis(unit, orders[:, None, :], 2) * signs * length)
    return aligned


def _interval(draws: np.ndarray, level: float, samples: int) -> np.ndarray:
    """Percentiles, moved apart by what the bootstrap understates with few samples."""
    upper = (1 + level) / 2
    low, center, high = np.quantile(draws, [1 - upper, 0.5, upper], axis=0, method="weibull")
    widening = student(upper, samples - 1) / NormalDist().inv_cdf(upper)
    ends = center + widening * math.sqrt(samples / (samples - 1)) * (np.stack([low, high]) - center)
    return np.asarray(np.maximum(ends, 0) if draws.min() >= 0 else ends)
