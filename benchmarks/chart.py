"""Draw the chart of docs/benchmarks.md from the results of the scoreboard.

Usage: python -m benchmarks.chart benchmarks/results/latest.json docs/images/default-calls.png
"""

import json
import statistics
import sys
from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure


def main(results: str, picture: str) -> None:
    ratios = defaultdict(list)
    for row in json.loads(Path(results).read_text())["rows"]:
        if row["case"].startswith("real: ") and "non-negative" not in row["case"]:
            name = row["case"].removeprefix("real: ").split(",")[0].replace("_", " ")
            ratios[name].append(row["peers"]["TensorLy"][0] / row["ours"][0])
    figure = Figure(figsize=(6, 3.2), layout="constrained")
    axes = figure.subplots()
    for name in sorted(ratios, key=lambda name: statistics.geometric_mean(ratios[name])):
        axes.plot(ratios[name], [name] * len(ratios[name]), "o", color="C0", alpha=0.6)
    axes.axvline(1, color="0.5", linewidth=1)
    ticks = [0.25, 0.5, 1, 2, 4, 8, 16, 32]
    axes.set(xscale="log", xlabel="TensorLy's time over nmode's; a dot for each rank")
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.minorticks_off()
    figure.savefig(picture, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
