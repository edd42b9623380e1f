"""Synthetic tensors that several suites fit."""

import numpy as np

import nmode


def uniform_start(shape, rank, seed=0, dtype=np.float64):
    """Factors like those of the peers' random starts."""
    rng = np.random.default_rng(seed)
    return [rng.random((size, rank)).astype(dtype) for size in shape]


def with_noise(x, noise, rng):
    """`x` plus noise of that relative norm."""
    extra = rng.random(x.shape, dtype=x.dtype) - x.dtype.type(0.5)
    extra *= noise * np.linalg.norm(x) / np.linalg.norm(extra)
    extra += x
    return extra


def planted(shape, rank, noise=0.1, dtype=np.float64, cosine=0.0, seed=0):
    """A tensor of CP rank `rank` plus noise, whose components have about `cosine` in each mode."""
    rng = np.random.default_rng(seed + 1000)
    mix = np.linalg.cholesky(cosine + (1 - cosine) * np.eye(rank)).T
    factors = [(rng.standard_normal((size, rank)) @ mix).astype(dtype) for size in shape]
    return with_noise(nmode.CPTensor(None, factors).to_dense(), noise, rng)


def name(shape):
    """A shape as the tables show it."""
    return "x".join(map(str, shape))
