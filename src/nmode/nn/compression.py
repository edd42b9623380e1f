"""Replaces the dense layers of a network by factorized ones."""

import copy
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from nmode import checks
from nmode.algebra.norms import safe_norm
from nmode.nn.attention import SplitAttention, split_attention
from nmode.nn.base import FactorizedLayer
from nmode.nn.by_outputs import Calibrated
from nmode.nn.by_weights import factorized
from nmode.nn.calibration import Batches, own_rng
from nmode.nn.copying import Network, copy_with
from nmode.nn.dense import grouped_weight
from nmode.nn.report import CompressionReport, LayerReport
from nmode.nn.selection import Selection, checked_network, checked_patterns, matching, size
from nmode.progress import Progress
from nmode_backends import backend_of

# A matrix with this share of the parameters is reported if it is left alone.
_LARGE = 1e-3


def compress(
    network: Network,
    *,
    ratio: float | None = None,
    flops: float | None = None,
    max_error: float | None = None,
    ranks: Mapping[str, Any] | None = None,
    calibration: Iterable[Any] | None = None,
    skip: str | Iterable[str] = (),
    seed: checks.Seed = 0,
    progress: bool | None = None,
) -> tuple[Network, CompressionReport]:
    """Return a copy of `network` with factorized layers, and a report.

    Convolutions become `TuckerConv`, linear layers `LowRankLinear`, and embeddings
    `LowRankEmbedding`. Give one of `ratio`, `flops`, `max_error` and `ranks`.

    With `calibration`, factors and ranks minimize Σ tr(G ΔW A ΔWᵀ) over the layers, which is the
    change of the outputs to second order: A is the covariance of a layer's inputs, and G that of
    the gradients at its outputs. Without it they minimize ‖ΔW‖, which harms a network far more.
    Calibration also splits `MultiheadAttention` into the layers `q_proj`, `k_proj` and `v_proj`.

    Args:
        ratio: How many times fewer parameters the whole network must have.
        flops: How many times fewer multiply-adds it must take on `calibration`.
        max_error: The largest relative error of the outputs on data like the held-out batches,
            or without `calibration` that of any layer's weight.
        ranks: The ranks of the layers to replace, by their names in `named_modules()`.
        calibration: Batches like those that the network will meet, each a tensor, a tuple of
            arguments or a dict of keywords. The last, and every eighth before it, is held out.
        skip: Names of modules to leave alone, with all inside them. Shell patterns work.
        seed: For the random projections of the outputs whose gradients give G.
        progress: True or False, or None for a bar after two seconds in a terminal or notebook.

    Raises:
        ValueError: If no layer would be replaced. It gives the reasons.

    Example:
        >>> import torch, nmode.nn
        >>> network = torch.nn.Sequential(torch.nn.Conv2d(32, 32, 3), torch.nn.Conv2d(32, 2, 1))
        >>> batches = torch.randn(16, 32, 8, 8).split(4)
        >>> small, report = nmode.nn.compress(network, ratio=4, calibration=batches, skip="1")
        >>> report.ratio >= 4, type(small[0]).__name__, report["1"].note
        (True, 'TuckerConv', 'skipped')
        >>> report.output_error < 0.01  # only two directions reach the outputs
        True
    """
    goal, value = _checked_goal(ratio=ratio, flops=flops, max_error=max_error, ranks=ranks)
    batches, rng = _checked_batches(calibration, goal), checks.generator(seed)
    skip = checked_patterns(skip)
    if batches:  # it must see the inputs of each projection
        skipped = matching(checked_network(network), skip)
        network = split_attention(network, lambda module: module not in skipped)
    selection = Selection(network, skip, None if batches else ranks or ())
    if ranks is not None:
        value = selection.keep_only(ranks)
    if not selection.groups:
        raise _nothing_compressed(network, selection, goal)

    measured: dict[str, Any] = {}
    with Progress("compress", None, progress) as bar, torch.inference_mode(False), own_rng(network):
        if batches is None:
            weights = {name: selection.weight(name) for name in selection.groups}
            layers = selection.replacements(factorized(weights, goal, value, size(network), bar))
        else:
            calibrated = Calibrated(network, selection, batches, bar)
            # A bound on the outputs' error is best met by minimizing that very error.
            calibrated.balance(rng, softmax=goal != "max_error", any_rank=goal == "ranks")
            layers = selection.replacements(calibrated.fits(calibrated.choose(goal, value)))
            measured = calibrated.measure(layers)
    for name in [name for name in selection.groups if name not in layers]:
        selection.leave(name, _reason(goal, batches is not None))
    if not layers:
        raise _nothing_compressed(network, selection, goal)

    rows = tuple(_row(name, selection, layers.get(name)) for name in selection.layers)
    small = _replaced(network, {id(selection.layers[name]): new for name, new in layers.items()})
    sizes = size(network), size(small), _bytes(network), _bytes(small)
    return small, CompressionReport(rows, *sizes, _untouched(network, selection), **measured)


def _checked_goal(**goals: Any) -> tuple[str, Any]:
    given = [name for name, value in goals.items() if value is not None]
    if len(given) != 1:
        raise ValueError(f"give one of ratio, flops, max_error and ranks, got {given or 'none'}")
    goal, value = given[0], goals[given[0]]
    if goal == "max_error":
        return goal, checks.max_error(value)
    if goal == "ranks" and not isinstance(value, Mapping):
        raise TypeError(f"ranks must map the names of layers to their ranks, got {value!r}")
    if goal != "ranks" and checks.non_negative(value, goal) < 1:
        raise ValueError(f"{goal} is the cost before over the cost after: at least 1, got {value}")
    return goal, value


def _checked_batches(calibration: Any, goal: str) -> Batches | None:
    if calibration is None:
        if goal == "flops":
            raise ValueError("flops needs calibration, since the work depends on the inputs' sizes")
        return None
    batches = Batches(calibration)
    if goal == "max_error" and not batches.held_out:
        raise ValueError("max_error needs at least 2 batches of calibration, to hold one out")
    return batches


def _replaced(network: Network, layers: Mapping[int, nn.Module]) -> Network:
    """A copy with the new layers, by the ids of the old. Attention without any is fused again."""
    split = (module for module in network.modules() if isinstance(module, SplitAttention))
    whole = {id(m): m.fused() for m in split if layers.keys().isdisjoint(map(id, m.children()))}
    return copy_with(network, {**layers, **whole})


def _reason(goal: str, calibrated: bool) -> str:
    """Why a layer that could be factorized was not."""
    if goal == "max_error" and calibrated:
        return "would not shrink within max_error"
    reasons = {"ratio": "not needed for the ratio", "flops": "not needed for flops"}
    return reasons.get(goal, "would not shrink")


def _nothing_compressed(network: nn.Module, selection: Selection, goal: str) -> ValueError:
    counts = Counter(selection.notes.values()).most_common()
    reasons = [f"{note} ({count} of {len(selection.layers)} layers)" for note, count in counts]
    if not reasons:
        kinds = sorted({type(m).__name__ for m in network.modules() if m._parameters}) or "nothing"
        reasons = [f"it has no linear layer, convolution or embedding; parameters are in {kinds}"]
    return ValueError(f"this {goal} would compress nothing in the network: {'; '.join(reasons)}")


def _row(name: str, selection: Selection, new: FactorizedLayer | None) -> LayerReport:
    old = selection.layers[name]
    if new is None:
        return LayerReport(name, None, size(old), size(old), 0, selection.notes[name])
    return LayerReport(name, new.ranks, size(old), size(new), _error(old, new))


def _error(dense: Any, layer: FactorizedLayer) -> float:
    """The relative error of the factors as they are stored, multiplied in at least float32."""
    backend, wide = backend_of(dense.weight), torch.promote_types(dense.weight.dtype, torch.float32)
    with backend.fitting(dense.weight.device):
        weight = grouped_weight(dense, "a layer").flatten(0, 1).to(wide)
        layer = layer if dense.weight.dtype == wide else copy.deepcopy(layer).to(wide)
        norm = float(safe_norm(backend, weight))
        return float(safe_norm(backend, layer._product().sub_(weight))) / norm if norm else 0.0


def _bytes(network: nn.Module) -> int:
    tensors = (*network.parameters(), *network.buffers())
    return sum(x.numel() * x.itemsize for x in tensors if not nn.parameter.is_lazy(x))


def _untouched(network: nn.Module, selection: Selection) -> dict[str, str]:
    """The large parameters that the new network still has, each with the reason."""
    reasons, large = {}, _LARGE * size(network)
    for name, p in network.named_parameters():
        if nn.parameter.is_lazy(p) or p.ndim < 2 or p.numel() < large:
            continue
        owner = name.rpartition(".")[0].partition(".parametrizations.")[0]
        if owner in selection.notes:
            reasons[name] = selection.notes[owner]
        elif owner not in selection.layers:
            kind = type(network.get_submodule(owner)).__name__
            reasons[name] = f"the parameters of {kind} are not factorized"
    return reasons
