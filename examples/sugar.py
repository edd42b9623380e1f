"""Find the fluorophores in sugar samples, and score samples that the model has not seen.

Usage: python examples/sugar.py sugar.npz

The file holds fluorescence landscapes `X` (sample, emission, excitation), with NaN where scatter
hides the signal, and each sample's `color`. The data is from Rasmus Bro's N-way toolbox.
"""

import sys

import numpy as np

import nmode


def main(path):
    data = np.load(path)
    landscapes, color = data["X"], data["color"].ravel()
    held_out = np.arange(len(landscapes)) % 5 == 0

    one_peak = {1: nmode.constraints.Unimodal()}  # as the emission of one fluorophore has
    model = nmode.cp_als(landscapes[~held_out], 4, nonnegative=True, constraints=one_peak)
    info = model.info
    print(f"{info.missing:,} holes; the model explains {1 - info.error**2:.3%} of what is observed")
    print(f"{info.starts_at_best} of {info.starts} starts reached it")
    print("the emission spectra peak at the indices", *model.factors[1].argmax(axis=0))

    scores = model.transform(landscapes[held_out])
    fitted = nmode.CPTensor(model.weights, [scores, *model.factors[1:]]).to_dense()
    residual = np.nansum((landscapes[held_out] - fitted) ** 2) / np.nansum(
        landscapes[held_out] ** 2
    )
    print(f"it explains {1 - residual:.3%} of the {held_out.sum()} samples that were held out")

    # Calibrate color on the training scores, and predict it from the new ones.
    known, new = (
        np.column_stack([part, np.ones(len(part))]) for part in (model.factors[0], scores)
    )
    predicted = new @ np.linalg.lstsq(known, color[~held_out])[0]
    correlation = np.corrcoef(predicted, color[held_out])[0, 1]
    print(f"their predicted color correlates {correlation:.2f} with the laboratory's")
    return model, scores, residual**0.5, correlation


if __name__ == "__main__":
    main(sys.argv[1])
