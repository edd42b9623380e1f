"""Data as scientists bring it: public sets, made-up fluorescence, and the ways of having holes."""

from pathlib import Path

import numpy as np

import nmode

# For each dense set, the rank that its users fit, and the mode along which subjects drop out.
SETS = {
    "amino": (3, 1),
    "bread": (2, 2),
    "covid_serology": (3, 2),
    "dorrit_raw": (4, 1),
    "hangzhou_metro": (5, 1),
    "il2": (3, 2),
    "indian_pines": (5, 2),
    "kinetic": (4, 3),
    "nyc_taxi": (5, 2),
    "sugar": (4, 1),
}
HOLES = ("random", "fibers 0", "fibers 1", "fibers 2", "block", "dropout", "bands")


class EmptySliceError(ValueError):
    """So many holes of this kind leave nothing of some slice."""


def scatter(emission, excitation):
    """Where Rayleigh scatter of the first and second order lies, and all below the first."""
    emission = emission[:, None]
    return (emission < excitation + 12) | (abs(emission - 2 * excitation) < 15)


def real_set(folder: Path, name: str) -> np.ndarray:
    """A dense set with NaN in its own holes. Dorrit's scatter is cut out."""
    data = np.load(folder / f"{name}.npz")
    x = np.where(data.get("missing", False), np.nan, data["X"].astype(float))
    if name == "dorrit_raw":
        x[:, scatter(data["emission_nm"], data["excitation_nm"])] = np.nan
        x = x[:, ::4][:, :, data["excitation_nm"] >= 230]
        x = x[:, ~np.isnan(x).all(axis=(0, 2))]
    return x


def fluorescence(dyes: int, seed: int, noise: float = 0.01):
    """The true model of 15 mixtures of dyes with bell-shaped spectra, and its noisy measurement."""
    rng = np.random.default_rng(seed)
    emission, excitation = np.arange(260.0, 520, 5), np.arange(230.0, 400, 5)
    amounts, absorbed = rng.random((15, dyes)) ** 2, rng.uniform(250, 360, dyes)
    bands = [
        (emission, absorbed + rng.uniform(30, 90, dyes), 15, 35),
        (excitation, absorbed, 12, 25),
    ]
    spectra = [
        np.exp(-(np.subtract.outer(axis, peaks) ** 2) / (2 * rng.uniform(*widths, dyes) ** 2))
        for axis, peaks, *widths in bands
    ]
    truth = nmode.CPTensor(None, [amounts, *spectra])
    x = noisy(truth, noise, rng)
    x[:, scatter(emission, excitation)] = np.nan
    return truth, x


def positive_model(shape, rank: int, rng) -> nmode.CPTensor:
    """Uniform factors, which overlap as measured profiles do."""
    return nmode.CPTensor(None, [rng.random((size, rank)) for size in shape])


def noisy(model, noise: float, rng) -> np.ndarray:
    """A model's tensor plus Gaussian noise of that share of its spread."""
    x = model.to_dense()
    return x + noise * x.std() * rng.standard_normal(x.shape)


def holes(kind: str, shape, share: float, rng, time: int = 2) -> np.ndarray:
    """True at about that share of the cells. Every slice keeps some."""
    index, sizes = np.indices(shape, sparse=True), np.array(shape)
    for _ in range(200):
        if kind == "random":
            hidden = rng.random(shape) < share
        elif kind.startswith("fibers"):
            hidden = rng.random(np.where(np.arange(len(shape)) == int(kind[-1]), 1, sizes)) < share
        elif kind == "block":
            first, second = (rng.permutation(shape[n])[index[n]] for n in (0, 1))
            cuts = np.ceil(sizes * (1 - share**0.5))
            hidden = (first >= cuts[0]) & (second >= cuts[1])
        elif kind == "dropout":
            stays = rng.random(shape[0]) ** (share / (1 - share))
            hidden = index[time] >= shape[time] * np.maximum(stays / stays.max(), 0.07)[index[0]]
        else:  # two diagonal bands across modes 1 and 2
            diagonal = 2 * (index[1] / shape[1] - index[2] / shape[2]) + rng.random()
            hidden = diagonal % 1 < share
        hidden = np.broadcast_to(hidden, shape)
        slices = (np.moveaxis(hidden, n, 0).reshape(size, -1) for n, size in enumerate(shape))
        if not any(part.all(axis=1).any() for part in slices):
            return hidden
    raise EmptySliceError(f"{share:.0%} of {kind} leaves a slice of {shape} empty")
