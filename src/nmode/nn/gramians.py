"""The covariances of the signal and of the gradient, at a layer's outputs and inputs.

To second order, an error e in the channels at some place changes the network's outputs by
Σ eᵀ H e, where H sums g gᵀ over the gradients g of a random projection of those outputs.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from nmode.nn.calibration import Output, channel_axis, hooked, run, widened
from nmode.nn.dense import channels
from nmode.progress import Progress
from nmode_backends import backend_of


class Moments:
    """Running sums over vectors of channels, for each group of a layer.

    Attributes:
        mean: (groups, 1, channels).
        scatter: Σ (x - mean)(x - mean)ᵀ if `full`, and otherwise its diagonal, shaped as `mean`.
    """

    def __init__(self, layer: Any, width: int, full: bool) -> None:
        self.axis, self.full, self.count = channel_axis(layer), full, 0
        # Allocated among a pass's temporaries, they would pin twice their size of the heap.
        self.mean = widened(layer.weight.new_zeros(getattr(layer, "groups", 1), 1, width))
        self.scatter = self.mean.new_zeros(len(self.mean), width if full else 1, width)

    def add(self, x: torch.Tensor) -> None:
        """Merge a batch by the update of Chan et al., in which a large mean costs no digits."""
        if not x.numel():
            return
        groups, _, width = self.mean.shape
        with backend_of(x).fitting(x.device):
            rows = x.detach().to(self.mean).movedim(self.axis, -1)
            rows = rows.reshape(-1, groups, width).transpose(0, 1)
            mean, new = rows.mean(1, keepdim=True), rows.shape[1]
            shift, part = mean - self.mean, new / (self.count + new)
            # Centred rows sum to zero, so an offset in them adds just its own square.
            rows = rows - (mean - shift * (self.count * part / new) ** 0.5)
            if self.full:
                self.scatter.baddbmm_(rows.mT, rows)
            else:
                self.scatter += self._squares(rows)
            self.mean += part * shift
            self.count += new

    def _squares(self, rows: torch.Tensor) -> torch.Tensor:
        return rows.mT @ rows if self.full else rows.square().sum(1, keepdim=True)

    def sums(self, centred: bool = False) -> torch.Tensor:
        """The scatter about the mean, or about zero."""
        offset = 0 if centred else self.count * self._squares(self.mean)
        return self.scatter + offset


class Gramians:
    """The moments of one layer, at its outputs (mode 0 of the weight) and its inputs (mode 1).

    Args:
        modes: Where whole matrices are needed. Elsewhere their diagonals do.
    """

    def __init__(self, layer: nn.Module, modes: tuple[int, ...]) -> None:
        widths = channels(layer)
        self.signals = [Moments(layer, widths[mode], mode in modes) for mode in range(2)]
        self.gradients = [Moments(layer, widths[mode], mode in modes) for mode in range(2)]


class _Tap(torch.autograd.Function):
    """Shows a gradient to `record`. Depending on `anchor` puts it on the way back."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, anchor: Any, record: Callable[..., None]) -> Any:
        ctx.record = record
        return x.clone()  # the network may go on in place

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        ctx.record(gradients[0])
        return gradients[0], None, None


class SkippedPositions(TorchFunctionMode):
    """Makes each lookup of consecutive rows jump ahead, from a random point on.

    Short batches then meet the whole of a table of positions. Otherwise the layers after it would
    drop the directions of the later positions, and fail on longer inputs.
    """

    def __init__(self, rng: np.random.Generator) -> None:
        super().__init__()
        self.rng = rng

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.embedding:
            args = self._jumped(args[0], len(args[1])), *args[1:]
        return func(*args, **(kwargs or {}))

    def _jumped(self, rows: torch.Tensor, size: int) -> torch.Tensor:
        length = rows.shape[-1] if rows.ndim else 1
        if length < 2 or not (consecutive := (rows.diff() == 1).all(-1, keepdim=True)).any():
            return rows
        start, jump = self.rng.integers([1, 0], [length, size - int(rows.max())]).tolist()
        return torch.cat([rows[..., :start], rows[..., start:] + jump * consecutive], -1)


def collect(
    network: nn.Module,
    modes: Mapping[str, tuple[int, ...]],
    batches: Iterable[Any],
    direction: Callable[[Output], torch.Tensor],
    bar: Progress,
) -> dict[str, Gramians]:
    """The Gramians of the layers named in `modes`, from a forward and a backward pass a batch."""
    layers = {name: network.get_submodule(name) for name in modes}
    gramians = {name: Gramians(layers[name], modes[name]) for name in modes}
    anchor = torch.zeros((), requires_grad=True)

    def tap(name: str, mode: int, x: torch.Tensor) -> Any:
        if not x.is_floating_point():  # the indices of an embedding
            return x
        gramians[name].signals[mode].add(x)
        return _Tap.apply(x, anchor, gramians[name].gradients[mode].add)  # type: ignore[no-untyped-call]

    with hooked(layers, lambda n, x: tap(n, 1, x), lambda n, y: tap(n, 0, y)), torch.enable_grad():
        for batch in batches:
            if outputs := [output for output in run(network, batch) if output.values.requires_grad]:
                values = [output.values for output in outputs]
                torch.autograd.grad(values, anchor, [*map(direction, outputs)], allow_unused=True)
            bar.update(1, "calibrating")
    return gramians


def random_direction(output: Output, rng: np.random.Generator, softmax: bool) -> torch.Tensor:
    """A random vector whose covariance is the metric in which an output's change is measured.

    That is the identity, or for logits the Fisher matrix diag(p) - p pᵀ of their softmax p.
    """
    y = output.values.detach()
    bits = np.unpackbits(np.frombuffer(rng.bytes(y.numel() // 8 + 1), np.uint8), count=y.numel())
    signs = torch.from_numpy(bits).to(y).view(y.shape).mul_(2).sub_(1)
    if not (softmax and output.is_logits):
        return signs
    p = widened(y).softmax(-1)
    z = p.sqrt().mul_(signs)
    return z.addcmul_(p, z.sum(-1, keepdim=True), value=-1).to(y.dtype)
