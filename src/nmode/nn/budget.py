"""Shares a number of parameters among layers."""

import heapq
from collections.abc import Sequence

from nmode.nn.channels import Choice


def share_parameters(frontiers: Sequence[Sequence[Choice]], budget: float) -> list[Choice]:
    """Take one choice from each frontier, with at most `budget` parameters in all.

    All layers start at their smallest. The one with the largest error grows, until none can.
    """
    steps = [0] * len(frontiers)
    spare = budget - sum(choices[0].parameters for choices in frontiers)
    queue = sorted((-choices[0].error, layer) for layer, choices in enumerate(frontiers))
    while queue:
        _, layer = heapq.heappop(queue)
        now, *after = frontiers[layer][steps[layer] : steps[layer] + 2]
        if after and after[0].parameters - now.parameters <= spare:
            spare -= after[0].parameters - now.parameters
            steps[layer] += 1
            heapq.heappush(queue, (-after[0].error, layer))
    return [choices[step] for choices, step in zip(frontiers, steps, strict=True)]
