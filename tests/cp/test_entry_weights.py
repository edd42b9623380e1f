"""Weighted least squares, against its conditions for an optimum."""

import numpy as np
import pytest

import nmode
from tests.reference import cp_dense

SHAPE = (9, 8, 7)


@pytest.fixture
def case(rng):
    truth = cp_dense([rng.standard_normal((size, 2)) for size in SHAPE])
    spread = 0.02 * np.exp(2 * rng.random(SHAPE) ** 2 * 2)
    return truth, truth + spread * rng.standard_normal(SHAPE), spread**-2


@pytest.mark.parametrize("order", ["C", "F"])
def test_the_weighted_gradient_vanishes(on, case, order):
    _, x, weights = case
    model = nmode.cp_als(on(np.asarray(x, order=order)), 2, entry_weights=weights, tol=1e-14)
    model = model.to("numpy")
    residual = x - model.to_dense()
    for mode in range(3):
        slope, size = (nmode.mttkrp(weights * a, model.factors, mode) for a in (residual, x))
        assert np.abs(slope).max() < 1e-6 * np.abs(size).max()
    assert model.info.error == pytest.approx(np.linalg.norm(residual) / np.linalg.norm(x))
    assert (model.info.ridge, model.info.missing) == (0, 0)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_inverse_variances_recover_the_truth_better(case, dtype):
    truth, x, weights = case
    plain, weighted = (nmode.cp_als(x.astype(dtype), 2, entry_weights=w) for w in (None, weights))
    assert weighted.dtype == dtype
    assert np.std(weighted.to_dense() - truth) < 0.3 * np.std(plain.to_dense() - truth)


def test_a_weight_of_zero_is_a_hole_and_the_scale_does_not_matter(case, rng):
    x, observed = case[1], rng.random(SHAPE) > 0.3
    masked = nmode.cp_als(x, 2, mask=observed)
    weighted = nmode.cp_als(np.where(observed, x, np.inf), 2, entry_weights=1e30 * observed)
    np.testing.assert_allclose(weighted.to_dense(), masked.to_dense(), atol=1e-4)
    assert weighted.info.missing == masked.info.missing


def test_weights_broadcast_over_a_batch(case):
    _, x, weights = case
    both = nmode.cp_als(np.stack([x, x[::-1] * 5]), 2, entry_weights=weights[0], batch_dims=1)
    alone = nmode.cp_als(x[::-1] * 5, 2, entry_weights=np.broadcast_to(weights[0], SHAPE))
    np.testing.assert_allclose(both.to_dense()[1], alone.to_dense(), atol=1e-3)
    assert both.info.error[1] == pytest.approx(alone.info.error, rel=1e-4)


@pytest.mark.parametrize("holes", [0, 0.3])
def test_the_gradient_against_differences(on_torch, case, rng, holes):
    _, x, weights = case
    options = {"entry_weights": weights * (rng.random(SHAPE) >= holes), "tol": 1e-15}
    direction, probe = rng.standard_normal((2, *SHAPE))
    data = on_torch(x).requires_grad_()
    (nmode.cp_als(data, 2, **options).to_dense() * on_torch(probe)).sum().backward()
    up, down = (nmode.cp_als(x + h * direction, 2, **options).to_dense() for h in (1e-4, -1e-4))
    slope = float((data.grad * on_torch(direction)).sum())
    assert slope == pytest.approx(np.sum((up - down) * probe) / 2e-4, rel=1e-3)


def test_bad_weights_are_named(case):
    _, x, weights = case
    weights[1, 2, 3] = -1
    with pytest.raises(ValueError, match=r"entry_weights .* at \(1, 2, 3\)"):
        nmode.cp_als(x, 2, entry_weights=weights)
    with pytest.raises(ValueError, match="entry_weights must have the shape"):
        nmode.cp_als(x, 2, entry_weights=np.ones(5))
    with pytest.raises(TypeError, match="SparseTensor"):
        nmode.cp_als(nmode.SparseTensor([[0], [0], [0]], [1.0], SHAPE), 2, entry_weights=np.ones(7))


def test_each_tensor_of_a_batch_has_its_own_scale_of_weights(rng):
    x, weights = rng.random((2, 6, 5, 4))
    both = np.stack([x, x]).astype(np.float32), np.stack([1e-30 * weights, 1e30 * weights])
    model = nmode.cp_als(both[0], 1, entry_weights=both[1], batch_dims=1)
    expected = nmode.cp_als(x, 1, entry_weights=weights).info.error
    np.testing.assert_allclose(model.info.error, expected, rtol=1e-4)
