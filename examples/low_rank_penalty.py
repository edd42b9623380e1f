"""Train with a penalty that pulls a convolution toward low Tucker rank, then factorize it.

The penalty is the share of the weight's squared norm that its best Tucker fit leaves out.
Autograd differentiates it through `hooi`, and each step's fit starts from the one before.
"""

import torch
from torch import nn

import nmode
import nmode.nn

RANKS = (4, 4, None, None)


def gratings(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Noisy 12 x 12 images of stripes, each labelled with one of eight directions."""
    labels = torch.randint(8, (count,))
    angles = labels[:, None, None, None] * torch.pi / 8
    axis = torch.arange(12.0)
    phases = axis[:, None] * angles.sin() + axis * angles.cos() + 7 * torch.rand(count, 1, 1, 1)
    return phases.sin() + torch.randn(count, 1, 12, 12), labels


def train(penalty: float, steps: int) -> nn.Sequential:
    network = nn.Sequential(
        *(nn.Conv2d(1, 16, 5), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 8)),
    )
    optimizer = torch.optim.Adam(network.parameters(), lr=0.01)
    weight, model = network[2].weight, "auto"
    for _ in range(steps):
        images, labels = gratings(32)
        loss = nn.functional.cross_entropy(network(images), labels)
        if penalty:
            model = nmode.hooi(weight, RANKS, init=model)
            loss = loss + penalty * (1 - model.core.square().sum() / weight.square().sum())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return network


def accuracy(network: nn.Module, images: torch.Tensor, labels: torch.Tensor) -> float:
    return float((network(images).argmax(1) == labels).float().mean())


def main(steps: int = 150) -> dict[float, tuple[float, float, float]]:
    """For each penalty, return the weight's error at RANKS and the accuracy before and after."""
    results = {}
    for penalty in (0.0, 3.0):
        torch.manual_seed(0)
        test = gratings(1000)
        network = train(penalty, steps)
        small, report = nmode.nn.compress(network, ranks={"2": RANKS})
        results[penalty] = report["2"].error, accuracy(network, *test), accuracy(small, *test)
        print(
            "penalty {}: weight error {:.3f}, accuracy {:.1%} dense and {:.1%} factorized".format(
                penalty, *results[penalty]
            )
        )
    return results


if __name__ == "__main__":
    main()
