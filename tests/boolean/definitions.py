"""Boolean models and their costs by definition and by brute force, in plain NumPy."""

import itertools

import numpy as np

import nmode
from tests.reference import cp_dense


def dense(factors):
    return cp_dense([np.asarray(factor, float) for factor in factors]) > 0


def tucker(core, factors):
    """The OR of one block for each True of the core."""
    return dense([f[:, groups] for f, groups in zip(factors, np.nonzero(core), strict=True)])


def cost(x, fitted, weight=1.0, axis=None):
    return weight * np.sum(x & ~fitted, axis=axis) + np.sum(~x & fitted, axis=axis)


def sparse(on, x):
    coords = np.stack(np.nonzero(x))
    return nmode.SparseTensor(on(coords), on(np.ones(coords.shape[1], bool)), x.shape)


def planted(rng, shape, k, density=0.4, noise=0.0):
    """A noisy tensor with k clusters along its last mode, and the same without noise."""
    members = rng.permutation(np.arange(shape[-1]) % k)[:, None] == np.arange(k)
    clean = dense([*(rng.random((size, k)) < density for size in shape[:-1]), members])
    return clean ^ (rng.random(shape) < noise), clean


def best_row_fit(matrix, weight=1.0):
    """Every row as b, with the rows that are closer to it than to zero; the first of the best."""
    fits = []
    for b in matrix:
        a = cost(matrix, b, weight, axis=1) < weight * matrix.sum(axis=1)
        fits.append(np.outer(a, b))
    return min(fits, key=lambda fit: cost(matrix, fit, weight))


def published(slices, k, samples, seed, weight=1.0):
    """SaBoTeur with every centroid built. It returns the fitted slices."""
    rng, fits = np.random.default_rng(seed), []
    for _ in range(samples):
        drawn = rng.choice(len(slices), k, replace=False)
        centroids = [best_row_fit(slices[n], weight) for n in drawn]
        fits.append(np.stack([min(centroids, key=lambda c: cost(s, c, weight)) for s in slices]))
    return min(fits, key=lambda fit: cost(slices, fit, weight))


def _agreements(matrix):
    """For every binary vector, the cells in which it agrees with each row."""
    vectors = np.array(list(itertools.product([False, True], repeat=matrix.shape[1])))
    return (vectors[:, None, :] == matrix).sum(axis=2)


def best_rank_one_similarity(matrix):
    table = _agreements(matrix)
    return np.maximum(table, table[0]).sum(axis=1).max()


def best_segmentation_similarity(rows, k):
    table = _agreements(rows)
    choices = np.array(list(itertools.combinations_with_replacement(range(len(table)), k)))
    return table[choices].max(axis=1).sum(axis=1).max()


def checked(on, model, x, mask=True):
    """The model as a NumPy tensor, after comparing its info with a recount of observed cells."""
    factors = [on.numpy(factor) for factor in model.factors]
    fitted = tucker(on.numpy(model.core), factors) if hasattr(model, "core") else dense(factors)
    assert model.dtype == on.xp.bool
    assert fitted.shape == x.shape
    mask = np.broadcast_to(mask, x.shape)
    assert (model.info.ones, model.info.missing) == (x[mask].sum(), (~mask).sum())
    assert model.info.mismatches == (fitted != x)[mask].sum()
    assert model.info.missed == (x & ~fitted)[mask].sum()
    np.testing.assert_allclose(model.info.similarity, (fitted == x)[mask].mean())
    return fitted
