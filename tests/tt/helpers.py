"""Trains by their definitions, in NumPy."""

import numpy as np

import nmode
from tests.reference import normal


def random_cores(rng, shape, rank, outer=1, dtype=np.float64):
    ranks = [outer, *[rank] * (len(shape) - 1), outer]
    return [normal(rng, (ranks[n], size, ranks[n + 1]), dtype) for n, size in enumerate(shape)]


def train(on, cores, **labels):
    return nmode.TTTensor([on(core) for core in cores], **labels)


def dense(cores):
    """The trace of the product of one matrix from each core, for every entry."""
    cores = [nmode.asarray(core, "numpy") for core in getattr(cores, "cores", cores)]
    product = cores[0].astype(np.result_type(cores[0], np.float64))
    for core in cores[1:]:
        product = np.tensordot(product, core, 1)
    return np.trace(product, axis1=0, axis2=-1)


def distance(x, y):
    return np.linalg.norm(x - y) / np.linalg.norm(x)


def textbook(x, rank=None, max_error=None):
    """The ranks and the error of algorithm 1 of Oseledets (2011)."""
    ranks, rest, lost = [1], x / np.linalg.norm(x), 0.0
    for size in x.shape[:-1]:
        _, values, rows = np.linalg.svd(rest.reshape(ranks[-1] * size, -1), full_matrices=False)
        tails = np.append(np.cumsum(values[::-1] ** 2)[::-1], 0)[1:]
        kept = min(rank or 1 + np.sum(tails > max_error**2 / (x.ndim - 1)), len(values))
        ranks.append(int(kept))
        rest, lost = values[:kept, None] * rows[:kept], lost + tails[kept - 1]
    return tuple(ranks[1:]), lost**0.5


def smooth(shape):
    return 1 / (0.1 + sum(np.ix_(*[np.linspace(0, 1, size) for size in shape])))
