"""From raw fluorescence to validated spectra and concentrations.

Usage: python examples/dorrit.py dorrit_raw.npz [FOLDER]

The file holds 27 landscapes `X` (sample, emission, excitation) of mixtures of four fluorophores,
with their wavelengths and `concentrations`. The data is Dorrit Baunsgaard's (1999), from Rasmus
Bro's N-way toolbox.
"""

import sys
from pathlib import Path

import numpy as np
import xarray
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.pipeline import make_pipeline

import nmode


def main(path, folder="."):
    raw = np.load(path)
    axes = {"sample": range(27), "emission": raw["emission_nm"], "excitation": raw["excitation_nm"]}
    x = xarray.DataArray(raw["X"], axes, list(axes))
    x = x.sel(emission=slice(250, 480, 5), excitation=slice(230, None))  # where the dyes are

    # Scattered light is not trilinear, so its first and second order become holes.
    x = x.where((x.emission > x.excitation + 12) & (abs(x.emission - 2 * x.excitation) > 15))

    # A first model shows the samples that do not follow it, or that bend it to themselves.
    first = nmode.cp_als(x, 4, nonnegative=True)
    nmode.plot.residuals(x, first, "sample").figure.savefig(Path(folder, "outliers.png"))
    outliers = nmode.slice_diagnostics(x, first, "sample").outliers
    x, known = x.drop_isel(sample=outliers), np.delete(raw["concentrations"], outliers, axis=0)

    study = nmode.select_rank(x, range(3, 6), nonnegative=True)
    halves = nmode.split_half(x, study.best, nonnegative=True)
    print(f"outliers: {outliers}\n{study}\nsplit-half scores: {np.round(halves.scores, 3)}")

    bands = nmode.bootstrap(x, study.model)
    panels = nmode.plot.factors(study.model, ["emission", "excitation"], x=x, bands=bands)
    panels[0].figure.savefig(Path(folder, "spectra.png"))

    # Each sample is predicted by a model and a calibration that have not seen it.
    calibration = make_pipeline(nmode.sklearn.CP(study.best, nonnegative=True), LinearRegression())
    predicted = cross_val_predict(calibration, x, known, cv=KFold(6, shuffle=True, random_state=0))
    r2 = r2_score(known, predicted, multioutput="raw_values")
    print(f"cross-validated R² of {', '.join(raw['analytes'])}: {r2.round(3)}")
    return outliers, study, halves, r2


if __name__ == "__main__":
    main(*sys.argv[1:])
