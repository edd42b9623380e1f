"""Definitions written out with einsum, from which tests take their expected values."""

import numpy as np


def normal(rng, shape, dtype=np.float64):
    values = rng.standard_normal(shape)
    if np.issubdtype(dtype, np.complexfloating):
        values = values + 1j * rng.standard_normal(shape)
    return values.astype(dtype)


def cp_dense(factors, weights=None):
    modes = range(len(factors))
    weights = np.ones(factors[0].shape[1], factors[0].dtype) if weights is None else weights
    operands = [part for mode in modes for part in (factors[mode], [mode, 30])]
    return np.einsum(weights, [30], *operands, list(modes))


def low_rank(rng, shape, rank, noise=0.0, dtype=np.float64):
    """A tensor of CP rank `rank`, plus noise of that relative norm."""
    x = cp_dense([normal(rng, (size, rank), dtype) for size in shape])
    extra = normal(rng, shape, dtype)
    return (x + noise * np.linalg.norm(x) / np.linalg.norm(extra) * extra).astype(dtype)


def relative_error(x, fitted, observed=True):
    """In double precision, and safe at any scale."""
    x = np.where(observed, x, 0).astype(np.complex128)
    peak = np.abs(x).max()
    return np.linalg.norm(np.where(observed, x - fitted, 0) / peak) / np.linalg.norm(x / peak)
