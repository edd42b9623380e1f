"""Planted data for each loss, and deviances from their distributions."""

import numpy as np
from scipy import special, stats

import nmode
from nmode import losses

SHAPE = (12, 10, 8)
LOSSES = {
    "poisson": losses.Poisson(),
    "bernoulli": losses.Bernoulli(),
    "gamma": losses.Gamma(),
    "negative_binomial": losses.NegativeBinomial(0.25),
    "huber": losses.Huber(0.2),
}


def planted(name, shape=SHAPE, rank=2, seed=0):
    """Data, and the model that it was drawn from."""
    rng = np.random.default_rng(seed)
    draw = rng.standard_exponential if LOSSES[name].nonnegative else rng.standard_normal
    model = nmode.CPTensor(np.full(rank, 2.0), [draw((size, rank)) for size in shape])
    m = model.to_dense()
    x = {
        "poisson": lambda: rng.poisson(m),
        "bernoulli": lambda: rng.random(shape) < special.expit(m),
        "gamma": lambda: rng.gamma(10, m / 10),
        "negative_binomial": lambda: rng.negative_binomial(4, 4 / (4 + m)),
        "huber": lambda: m + rng.normal(0, np.where(rng.random(shape) < 0.1, 50, 0.1)),
    }[name]()
    return x.astype(float), model


def deviances(name, x, m):
    """Twice the log-likelihood of a perfect model, minus twice that of m."""
    if name == "huber":
        return 2 * special.huber(0.2, x - m)
    if name == "bernoulli":
        return -2 * special.log_expit(np.where(x == 1, m, -m))
    likelihood = {
        "poisson": lambda mean: stats.poisson.logpmf(x, mean),
        "gamma": lambda mean: stats.expon.logpdf(x, scale=mean),
        "negative_binomial": lambda mean: stats.nbinom.logpmf(x, 4, 4 / (4 + mean)),
    }[name]
    return 2 * (likelihood(x) - likelihood(m))


def sparse(x, observed=None):
    kept = x != 0 if observed is None else observed
    fill = 0 if observed is None else np.nan
    return nmode.SparseTensor(np.nonzero(kept), x[kept], x.shape, fill_value=fill)
