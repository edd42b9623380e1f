"""Fit fluorescence and reference concentrations together, and predict those that were not measured.

Usage: python examples/two_instruments.py dorrit_raw.npz

The file holds landscapes `X` (sample, emission, excitation) of mixtures of four analytes, and their
`concentrations`. The data is Dorrit Baunsgaard's (1999), from Rasmus Bro's N-way toolbox.
"""

import sys

import numpy as np
import pandas as pd
import xarray as xr

import nmode


def main(path):
    data = np.load(path)
    axes = {"emission": data["emission_nm"], "excitation": data["excitation_nm"]}
    samples = pd.Index([f"mixture {n}" for n in range(len(data["X"]))], name="sample")
    light = xr.DataArray(data["X"], {"sample": samples, **axes}, ("sample", *axes))
    light = light[
        data["include_samples"], data["include_emission"][::3], data["include_excitation"]
    ]
    scatter = (light.emission < light.excitation + 12) | (
        abs(light.emission - 2 * light.excitation) < 15
    )
    amounts = pd.DataFrame(
        data["concentrations"], samples, pd.Index(data["analytes"], name="analyte")
    )
    amounts = amounts.loc[light["sample"].values]
    amounts = amounts / amounts.std()  # within one input, units do matter

    unknown = amounts.index[1::3]
    models = nmode.coupled_cp([light.where(~scatter), amounts.drop(unknown)], 4, nonnegative=True)
    print("errors:", *(f"{model.info.error:.3f}" for model in models))
    print(nmode.factor_table(models, "analyte").round(2))

    predicted = pd.DataFrame(models[1].to_dense(), *models[1].mode_labels).loc[unknown]
    error = np.linalg.norm(predicted - amounts.loc[unknown]) / np.linalg.norm(amounts.loc[unknown])
    print(
        f"the concentrations of {len(unknown)} mixtures are predicted with an error of {error:.0%}"
    )
    return models, error


if __name__ == "__main__":
    main(sys.argv[1])
