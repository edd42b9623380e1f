"""Losses and sums over data, against their definitions."""

import numpy as np
import pytest

import nmode
from nmode.generalized import scan, zeros
from nmode.generalized.listed import ListedTerm
from tests.generalized.problems import LOSSES, deviances, planted, sparse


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


@pytest.mark.parametrize("name", ["bernoulli", "negative_binomial", "huber"])
@pytest.mark.parametrize(("scanned", "error"), [(2**14, 0.01), (20, 0.1), (None, 0.1)])
def test_sampled_zeros_give_unbiased_sums(rng, monkeypatch, name, scanned, error):
    """With all cells scanned, a part of them, and none."""
    monkeypatch.setattr(zeros, "_SCANNED", scanned)
    monkeypatch.setattr(scan, "_BLOCK", 2**14)
    shape = (100, 150, 40)
    x = 1.0 * (rng.random(shape) < 0.02 * rng.random((100, 1, 1)) ** 4)
    factors = [1.5 * rng.random((3, size)) ** 2 for size in shape]
    if name == "bernoulli":
        factors = [np.vstack([rows, np.full_like(rows[0], -2)]) for rows in factors]
    cells, weights = zeros.sampled_zeros(sparse(x), LOSSES[name], scanned and factors, rng)
    assert not x[*cells].any()
    losses = deviances(name, 0 * x, nmode.CPTensor(None, [f.T for f in factors]).to_dense())
    if scanned is None:
        losses = np.broadcast_to(losses.mean(axis=(1, 2), keepdims=True), shape)
    assert weights @ losses[*cells] == pytest.approx(losses[x == 0].sum(), rel=error)
