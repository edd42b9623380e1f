"""From a CSV file of measurements to a chosen rank, a labelled model, plots and a saved file.

Usage: python examples/measurements.py [FOLDER]
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

import nmode


def analyze(csv: Path, folder: Path) -> None:
    # One row for each measurement. Those that are absent count as unobserved, not as zeros.
    x = nmode.from_table(pd.read_csv(csv), ["sample", "wavelength (nm)", "minute"], "signal")

    selection = nmode.select_rank(x, range(1, 6), nonnegative=True)
    model = selection.model
    print(selection)
    print(nmode.factor_table(model, "sample").round(2))

    nmode.plot.rank_choice(selection)[0].figure.savefig(folder / "rank_choice.png")
    nmode.plot.factors(model)[0].figure.savefig(folder / "factors.png")
    nmode.plot.residuals(x, model, "sample").figure.savefig(folder / "residuals.png")
    nmode.save(folder / "model.npz", model)


def make_up_measurements(csv: Path) -> None:
    """Mixtures of three dyes, each with its spectrum and its time course, with noise and gaps."""
    rng = np.random.default_rng(0)
    samples, nm, minutes = list("ABCDEFGH"), np.arange(400, 701, 10), np.arange(0, 61, 3)
    amounts = rng.random((len(samples), 3))
    spectra = np.exp(-(((nm[:, None] - [470, 540, 610]) / [35, 45, 40]) ** 2))
    courses = (minutes[:, None] / 10) ** [0, 1, 2] * np.exp(-minutes[:, None] / [15, 12, 18])
    signal = nmode.CPTensor([2, 3, 1], [amounts, spectra, courses]).to_dense().ravel()
    cells = pd.MultiIndex.from_product([samples, nm, minutes])
    table = cells.to_frame(name=["sample", "wavelength (nm)", "minute"])
    table["signal"] = signal + 0.03 * rng.standard_normal(len(signal))
    table.sample(frac=0.85, random_state=0).to_csv(csv, index=False)


def main(folder: str | Path = "measurements") -> None:
    folder = Path(folder)
    folder.mkdir(exist_ok=True)
    make_up_measurements(folder / "dyes.csv")
    analyze(folder / "dyes.csv", folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
