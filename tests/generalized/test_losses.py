"""Losses and sums over data, against their definitions."""

import numpy as np
import pytest

import nmode
from nmode.generalized.listed import ListedTerm
from nmode.generalized.zeros import sampled_zeros
from nmode_backends import get_backend
from tests.generalized.problems import LOSSES, deviances, planted


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_is_its_distributions_deviance(on, name):
    x, model = planted(name)
    m = model.to_dense() * 1.3
    value, slope = LOSSES[name].evaluate(on.xp, on(x), on(m))
    on.assert_close(value, deviances(name, x, m))
    step = 1e-6 * np.abs(m)
    expected = (deviances(name, x, m + step) - deviances(name, x, m - step)) / (2 * step)
    np.testing.assert_allclose(on.numpy(slope), expected, rtol=1e-3, atol=1e-3)


def test_extreme_log_odds_have_exact_deviances():
    x, m = np.array([0, 1, 0, 1], np.float32), np.array([500, -500, -500, 500], np.float32)
    value, slope = nmode.losses.Bernoulli().evaluate(np, x, m)
    np.testing.assert_allclose(value, [1000, 1000, 0, 0], atol=1e-6)
    np.testing.assert_allclose(slope, [2, -2, 0, 0], atol=1e-6)


@pytest.mark.parametrize(("shape", "rank"), [((3, 4, 50, 2, 3), 3), ((30, 2, 40), 19)])
def test_sums_over_a_list_are_those_over_the_array(on, rng, shape, rank):
    """Short adjacent modes are merged, and the compiled loop takes 16 components at a time."""
    seen = rng.random(shape) < 0.5
    x, factors = rng.poisson(2, shape) * 1.0, [rng.random((rank, size)) for size in shape]
    term = ListedTerm(on.backend, shape, on(np.argwhere(seen).T), on(x[seen]))
    modes = range(len(shape))
    total, gradients = term.gradients(LOSSES["poisson"], [*map(on, factors)], modes)
    m = nmode.CPTensor(None, [f.T for f in factors]).to_dense()
    assert float(total) == pytest.approx(deviances("poisson", x, m)[seen].sum())
    for n in modes:
        expected = nmode.mttkrp((2 - 2 * x / m) * seen, [f.T for f in factors], n)
        on.assert_close(gradients[n], expected.T)


def test_sampled_zeros_give_unbiased_sums(rng):
    shape = (150, 100, 40)
    stored = rng.random(shape) < 0.02 * rng.random((150, 1, 1)) ** 4
    cells, weights = sampled_zeros(get_backend("numpy"), np.argwhere(stored).T, shape, rng)
    assert not stored[*cells].any()
    for values in (np.ones(shape), stored.sum(axis=(1, 2), keepdims=True) * np.ones(shape)):
        assert weights @ values[*cells] == pytest.approx(values[~stored].sum(), rel=0.02)
