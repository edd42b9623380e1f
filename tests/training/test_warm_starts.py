"""Fits from a model: the order and signs of their columns, and the refresh by one sweep."""

from functools import partial

import numpy as np
import pytest
import torch

import nmode
from nmode.constraints import Unimodal

SIGNS, ORDER = np.array([-1, 1, -1]), [2, 0, 1]


def shuffled(factors, signs=SIGNS):
    return [None if u is None else u[..., ORDER] * signs for u in factors]


def cosines(new, old):
    return np.sum(old.conj() * new, axis=-2)


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize("kind", [float, complex])
@pytest.mark.parametrize("fit", [nmode.cp_als, nmode.hooi])
def test_a_warm_start_keeps_the_order_and_signs_of_init(on, fit, kind, batch):
    rng = np.random.default_rng(0)
    factors = [np.linalg.qr(rng.normal(size=(*batch, size, 3)))[0] for size in (9, 8, 7)]
    weights = np.broadcast_to([3.0, 2, 1], (*batch, 3))
    x = nmode.CPTensor(weights, factors).to_dense() + 0.002 * rng.normal(size=(*batch, 9, 8, 7))
    start = shuffled(factors[:2]) + shuffled(factors[2:], 1)
    init = nmode.CPTensor(weights[..., ORDER], start)
    model = fit(on(x.astype(kind)), 3, init=init, batch_dims=len(batch)).to("numpy")
    for new, old in zip(model.factors, start, strict=True):
        assert (np.abs if kind is complex else np.real)(cosines(new, old)).min() > 0.99
    np.testing.assert_allclose(model.to_dense(), x, atol=0.01)


@pytest.mark.parametrize("fit", [nmode.cp_als, partial(nmode.gcp, loss="huber")])
def test_constrained_modes_keep_their_signs(fit):
    rng = np.random.default_rng(0)
    peaks = np.exp(-((np.arange(9)[:, None] - [1, 4, 7]) ** 2) / 4)
    factors = [peaks, rng.normal(size=(8, 3)), rng.normal(size=(7, 3))]
    x = nmode.CPTensor([30, 10, 3], factors).to_dense()
    start = shuffled(factors[:1], 1) + shuffled(factors[1:])
    model = fit(x, 3, init=([3, 30, 10], start), constraints={0: Unimodal()})
    for new, old in zip(model.factors, start, strict=True):
        assert cosines(new, old / np.linalg.norm(old, axis=0)).min() > 0.99


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("fit", [nmode.cp_als, nmode.hooi])
def test_the_gradient_follows_the_columns(fit, dtype):
    torch.manual_seed(0)
    factors = [torch.linalg.qr(torch.randn(size, 3, dtype=dtype))[0] for size in (6, 5, 4)]
    x = nmode.CPTensor(torch.tensor([3, 2, 1]).to(dtype), factors).to_dense()
    x, step = x + 0.01 * torch.randn_like(x), 1e-5 * torch.randn_like(x)
    init = nmode.CPTensor(None, shuffled(factors, torch.tensor(SIGNS)))
    probe = torch.randn(5, 3, dtype=dtype)

    def loss(x):
        return (fit(x, 3, init=init, tol=0, max_iter=15).factors[1] * probe).sum().real

    (gradient,) = torch.autograd.grad(loss(x.requires_grad_()), x)
    slope = (loss(x + step) - loss(x - step)).item() / 2
    assert (gradient.conj() * step).sum().real.item() == pytest.approx(slope, rel=1e-3)


@pytest.mark.parametrize("ranks", [(6, None), (None, 6)])
def test_a_refresh_of_one_large_basis_is_a_power_step(on, ranks):
    rng, mode = np.random.default_rng(0), ranks.index(6)
    x = rng.normal(size=(1100, 480)) / np.arange(1, 481)
    rows = x.T if mode else x
    start = [rank and rng.normal(size=(len(rows), rank)) for rank in ranks]
    init = np.ones([rank or size for rank, size in zip(ranks, x.shape, strict=True)]), start
    model = nmode.hooi(on(x), init=init, max_iter=1).to("numpy")
    q = np.linalg.qr(rows @ (rows.T @ start[mode]))[0]
    error = np.linalg.norm(rows - q @ (q.T @ rows)) / np.linalg.norm(x)
    np.testing.assert_allclose(q @ (q.T @ model.factors[mode]), model.factors[mode], atol=1e-8)
    assert np.linalg.norm(x - model.to_dense()) / np.linalg.norm(x) == pytest.approx(error)
    assert (model.info.error, model.info.iterations) == (pytest.approx(error), 1)
    assert not model.info.converged


def test_a_refresh_keeps_components_whose_squares_would_drown():
    rng = np.random.default_rng(0)
    left, right, turn = (np.linalg.qr(rng.normal(size=(n, 6)))[0] for n in (1100, 480, 6))
    x = (left * np.logspace(0, -4, 6) @ right.T).astype(np.float32)
    assert (
        nmode.hooi(x, init=(np.ones((6, 480)), [left @ turn, None]), max_iter=1).info.error < 1e-5
    )


@pytest.mark.parametrize("fit", [nmode.cp_als, nmode.hooi])
def test_only_a_refresh_may_end_unconverged_in_silence(fit):
    x, y = np.random.default_rng(0).normal(size=(2, 9, 8, 7))
    with pytest.warns(nmode.ConvergenceWarning):
        model = fit(x, 2, init="random", max_iter=1)
    assert not fit(y, 2, init=model, max_iter=1).info.converged
    with pytest.warns(nmode.ConvergenceWarning):
        fit(y, 2, init=model, max_iter=2)
