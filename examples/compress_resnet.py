"""Compress a pretrained ResNet-18, fine-tune it, and report size, latency and agreement.

Needs huggingface_hub and safetensors, and downloads timm/resnet18.a1_in1k (47 MB; Wightman,
Touvron and Jégou, Apache 2.0). So that no data set is needed, the small network learns to copy
the original on synthetic pictures. For real use, let `pictures` return batches of your own.
"""

import statistics
import time
from collections import OrderedDict

import torch
from torch import nn

import nmode.nn


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(outputs), nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.append(nn.Conv2d(inputs, outputs, 1, stride, bias=False))
            self.downsample.append(nn.BatchNorm2d(outputs))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        return (y + self.downsample(x)).relu()


def resnet18(width: int = 64) -> nn.Module:
    """ResNet-18 with random weights, and the parameter names of timm's checkpoints."""
    layers = OrderedDict(conv1=nn.Conv2d(3, width, 7, 2, 3, bias=False), bn1=nn.BatchNorm2d(width))
    layers.update(relu=nn.ReLU(), maxpool=nn.MaxPool2d(3, 2, 1))
    for stage, inputs in enumerate([width, width, 2 * width, 4 * width]):
        outputs = width * 2**stage
        layers[f"layer{stage + 1}"] = nn.Sequential(Block(inputs, outputs), Block(outputs, outputs))
    layers.update(pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(8 * width, 1000))
    return nn.Sequential(layers).eval()


def pretrained() -> nn.Module:
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    network = resnet18()
    network.load_state_dict(
        load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    )
    return network


def pictures(count: int, size: int) -> torch.Tensor:
    """Heaps of coloured discs of all sizes, whose edges and scales resemble a photograph's."""
    axis, images = torch.linspace(0, 1, size), torch.zeros(count, 3, size, size)
    for disc in range(1, 60):
        row, column, radius = torch.rand(3, count, 1, 1, 1)
        inside = (axis[:, None] - row) ** 2 + (axis - column) ** 2 < radius / disc**1.5
        images = torch.where(inside, torch.randn(count, 3, 1, 1), images)
    return images


def fine_tune(small: nn.Module, original: nn.Module, steps: int, size: int) -> None:
    """Teach `small` the outputs of `original`. Batch norms keep their statistics."""
    optimizer = torch.optim.Adam(small.parameters(), lr=1e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        images = pictures(8, size)
        with torch.no_grad():
            target = original(images)
        optimizer.zero_grad()
        nn.functional.mse_loss(small(images), target).backward()
        optimizer.step()
        schedule.step()


@torch.no_grad()
def measure(name: str, network: nn.Module, images: torch.Tensor, expected: torch.Tensor) -> dict:
    logits, times = network(images), []
    for image in images[:15]:
        start = time.perf_counter()
        network(image[None])
        times.append(time.perf_counter() - start)
    row = {
        "parameters": sum(parameter.numel() for parameter in network.parameters()),
        "latency": 1000 * statistics.median(times),
        "same_class": float((logits.argmax(1) == expected.argmax(1)).float().mean()),
        "distance": float((logits - expected).square().mean().sqrt() / expected.std(1).mean()),
    }
    print(
        f"{name:11} {row['parameters']:11,} parameters {row['latency']:6.1f} ms an image  "
        f"same top class {row['same_class']:4.0%}  logits off by {row['distance']:.2f} deviations"
    )
    return row


def main(original: nn.Module | None = None, steps: int = 100, size: int = 128) -> list[dict]:
    """Return the measurements of the original, the compressed and the fine-tuned network."""
    torch.manual_seed(0)
    original = original or pretrained()
    small, report = nmode.nn.compress(original, ratio=2)
    print(report, end="\n\n")

    held_out = pictures(100, size)
    with torch.no_grad():
        test = held_out, original(held_out)
    rows = [measure("original", original, *test), measure("compressed", small, *test)]
    fine_tune(small, original, steps, size)
    return [*rows, measure("fine-tuned", small, *test)]


if __name__ == "__main__":
    main()
