"""Runs a network on the user's batches: what it computes, what that costs, and how it changed."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from nmode.nn.work import work_counter
from nmode.progress import Progress

# One batch in so many is kept from the fit, to measure the result on.
_HOLD_OUT = 8
# What a Hugging Face model returns beside its logits, and is not judged by.
_BY_PRODUCTS = ("loss", "hidden_state", "hidden_states", "attentions", "past_key_values")
# The search for `max_error` allows for so many standard errors of the held-out examples' mean.
_STANDARD_ERRORS = 3


class Output(NamedTuple):
    """One tensor that a network returns, and whether a softmax of its last axis is what counts."""

    values: torch.Tensor
    is_logits: bool


class Change(NamedTuple):
    """How far a network's outputs have moved.

    Attributes:
        error: Relative to their norm.
        divergence: The mean Kullback-Leibler divergence of any logits.
        bound: An error that further data like these is unlikely to exceed.
    """

    error: float
    divergence: float | None
    bound: float


class Survey(NamedTuple):
    """What a network does on all batches.

    Attributes:
        multiply_adds: Those of matrix products and convolutions.
        positions: For each layer that ran, how many vectors of channels it gave and took.
        borrowed: The layers whose weight was computed with outside their `forward`.
    """

    multiply_adds: int
    positions: dict[str, list[int]]
    borrowed: set[str]


class Batches:
    """Calibration data, split into the batches to fit and those held out."""

    def __init__(self, calibration: Any) -> None:
        single = isinstance(calibration, torch.Tensor | Mapping | str)
        if single or not isinstance(calibration, Iterable):
            raise TypeError(
                f"calibration must be a list of batches, got a {type(calibration).__name__}; "
                "write [batch] for one batch, or x.split(8) to cut a tensor into several"
            )
        # A generator may fill the same memory again for its next batch.
        stored = isinstance(calibration, Sequence)
        self.all = list(calibration if stored else map(_copied, calibration))
        if not self.all:
            raise ValueError("calibration holds no batches")
        for batch in self.all:
            if not isinstance(batch, torch.Tensor | tuple | list | Mapping):
                raise TypeError(
                    "each batch of calibration must be a tensor, a tuple of arguments or a dict "
                    f"of keywords, got a {type(batch).__name__}"
                )
        held = range(len(self.all) - 1, 0, -_HOLD_OUT)
        self.held_out = [self.all[i] for i in held]
        self.fitted = [batch for i, batch in enumerate(self.all) if i not in held]


class _Unfused(TorchFunctionMode):
    """Shows each call to `watch`. Under any mode, torch's transformers call their own layers."""

    def __init__(self, watch: Callable[[Any], None] | None) -> None:
        super().__init__()
        self.watch = watch

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if (
            self.watch
            and isinstance(result, torch.Tensor | tuple)
            and type(result) is not torch.Size
        ):
            self.watch((args, kwargs))
        return result


class WritesParametersError(Exception):
    """The network was about to change a parameter, as an embedding with `max_norm` does."""


class WriteGuard(TorchDispatchMode):
    """Stops a run before it writes to the memory of the parameters of `network`."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.addresses = _addresses(network.parameters())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        written = tree_leaves(kwargs.get("out", args[:1])) if func._schema.is_mutable else ()
        if self.addresses & _addresses(written):
            raise WritesParametersError
        return func(*args, **kwargs)


def _addresses(values: Iterable[Any]) -> set[int]:
    plain = (x for x in values if type(x) in (torch.Tensor, nn.Parameter))
    return {x.untyped_storage().data_ptr() for x in plain if x.layout is torch.strided}


def own_rng(network: nn.Module) -> AbstractContextManager[Any]:
    """A context that takes back the random numbers that `network` draws in it."""
    devices = list({p.device for p in network.parameters() if not (p.is_cpu or p.is_meta)})
    fork: Any = torch.random.fork_rng(devices, device_type=devices[0].type if devices else "cuda")
    return fork  # type: ignore[no-any-return]


def run(network: nn.Module, batch: Any, watch: Callable[[Any], None] | None = None) -> list[Output]:
    """The floating-point outputs for a batch."""
    args, kwargs = ((), batch) if isinstance(batch, Mapping) else (batch, {})
    args = [args] if isinstance(args, torch.Tensor) else args
    try:
        with _Unfused(watch):  # on copies, since a network may start with an operation in place
            result = network(*_copied(args), **_copied(kwargs))
    except Exception as error:
        error.add_note(
            "compress ran the network on a batch of calibration: a tensor is its one argument, "
            "a tuple or list holds its arguments, without labels, and a dict its keywords"
        )
        raise
    logits = result.get("logits") if isinstance(result, Mapping) else None
    if logits is not None:
        result = [value for key, value in result.items() if not str(key).endswith(_BY_PRODUCTS)]
    outputs = [
        Output(_unpadded(x, kwargs), x.ndim > 0 and x.shape[-1] > 1 and x is logits)
        for x in tree_leaves(list(result.values()) if isinstance(result, Mapping) else result)
        if isinstance(x, torch.Tensor) and x.is_floating_point()
    ]
    if not outputs:
        raise TypeError(
            "with calibration, the network must return floating-point tensors, alone or in "
            f"tuples, lists or dicts, got a {type(result).__name__} without any"
        )
    return outputs


def _unpadded(x: torch.Tensor, keywords: Mapping[str, Any]) -> torch.Tensor:
    """An output of a Hugging Face model without the positions that its mask calls padding."""
    decodes = any(key.startswith("decoder_") for key in keywords)
    mask = keywords.get("decoder_attention_mask" if decodes else "attention_mask")
    if not isinstance(mask, torch.Tensor) or mask.dtype != torch.int64:  # not a tokenizer's
        return x
    return x[mask.to(x.device, torch.bool)] if x.ndim > 2 and x.shape[:2] == mask.shape else x


def _copied(batch: Any) -> Any:
    batch = dict(batch) if isinstance(batch, Mapping) else batch
    return tree_map_only(torch.Tensor, lambda x: x.detach().clone(), batch)


@contextmanager
def hooked(
    layers: Mapping[str, nn.Module], before: Callable[..., Any], after: Callable[..., Any]
) -> Iterator[None]:
    """Pass the input of each layer through `before(name, x)`, and its output through `after`."""

    def enter(name: str, args: Any, kwargs: Any) -> Any:
        return (before(name, *args, *kwargs.values()),), {}

    with ExitStack() as stack:
        for name, layer in layers.items():
            stack.enter_context(
                layer.register_forward_pre_hook(
                    lambda _, args, kwargs, name=name: enter(name, args, kwargs), with_kwargs=True
                )
            )
            stack.enter_context(layer.register_forward_hook(lambda _, x, y, n=name: after(n, y)))
        yield


def channel_axis(layer: nn.Module) -> int:
    """Where a layer's inputs and outputs have their channels."""
    return -1 - len(getattr(layer, "kernel_size", ()))


@torch.no_grad()
def survey(network: nn.Module, names: Iterable[str], batches: Batches, bar: Progress) -> Survey:
    """Run all batches, and watch the layers with these names."""
    layers = {name: network.get_submodule(name) for name in names}
    owners = {id(layer.weight): name for name, layer in reversed(layers.items())}
    positions: dict[str, list[int]] = defaultdict(lambda: [0, 0])
    borrowed: set[str] = set()
    running: list[str] = []

    def count(name: str, side: int, x: torch.Tensor) -> torch.Tensor:
        if x.is_floating_point():
            positions[name][side] += x.numel() // x.shape[channel_axis(layers[name])]
        return x

    def before(name: str, x: torch.Tensor) -> torch.Tensor:
        running.append(name)
        return count(name, 1, x)

    def watch(arguments: Any) -> None:
        if not running:
            borrowed.update(owners[id(x)] for x in tree_leaves(arguments) if id(x) in owners)

    total = 0
    with hooked(layers, before, lambda _, y: count(running.pop(), 0, y)):
        for number, batch in enumerate(batches.all):
            with work_counter() as counter:
                outputs = run(network, batch, watch)
            total += counter.get_total_flops() // 2
            if not all(x.isfinite().all() for x, _ in outputs):
                raise ValueError(f"batch {number} of calibration gives NaN or infinite outputs")
            bar.update(1, "surveying")
    return Survey(total, dict(positions), borrowed)


@torch.no_grad()
def change(original: nn.Module, new: nn.Module, batches: Iterable[Any]) -> Change:
    """How far the outputs of `new` are from those of `original`, over all these batches."""
    squares, divergence, predictions = [], 0.0, 0
    for batch in batches:
        with own_rng(original):  # so that both networks meet the same noise
            outputs = run(original, batch)
        for (y, is_logits), (z, _) in zip(outputs, run(new, batch), strict=True):
            y, z = widened(y), widened(z)
            squares.append(torch.stack([_row_squares(y - z), _row_squares(y)]).cpu())
            if is_logits:
                y, z = y.log_softmax(-1), z.log_softmax(-1)
                divergence += float((y.exp() * (y - z)).sum())
                predictions += math.prod(y.shape[:-1])
    error, bound = _relative_error(*torch.cat(squares, 1))
    return Change(error, max(0.0, divergence / predictions) if predictions else None, bound)


def _row_squares(x: torch.Tensor) -> torch.Tensor:
    """The squared norm of each example, or of each part of the only one."""
    rows: torch.Tensor = torch.atleast_1d(x.squeeze())[..., None].flatten(1)
    return rows.double().square().sum(1)


def _relative_error(lost: torch.Tensor, total: torch.Tensor) -> tuple[float, float]:
    """From the examples' squares: the error, and a bound by the variance of a ratio of means."""
    if not total.any():
        return (math.inf, math.inf) if lost.any() else (0.0, 0.0)
    lost, total = lost / total.sum(), total / total.sum()
    square, count = float(lost.sum()), len(lost)
    spread = float((lost - square * total).norm()) * math.sqrt(count / max(1, count - 1))
    return math.sqrt(square), math.sqrt(square + _STANDARD_ERRORS * spread)


def widened(x: torch.Tensor) -> torch.Tensor:
    """The same values in at least float32, outside any graph."""
    return x.detach().to(torch.promote_types(x.dtype, torch.float32))
