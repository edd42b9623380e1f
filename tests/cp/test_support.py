"""What the holes hide of localized components is held at zero, and nothing else is."""

import numpy as np
import pytest

import nmode
from benchmarks import measurements
from tests.cp.helpers import host, true_error
from tests.reference import normal


@pytest.mark.parametrize("seed", [24010, 24015])
def test_similar_dyes_keep_their_weights(seed):
    truth, x = measurements.fluorescence(3 + seed % 4, seed)
    assert nmode.factor_match(truth, nmode.cp_als(x, truth.rank)).score > 0.98


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("noise", [1e-3, 1e-6])
def test_no_zero_contradicts_precise_data(seed, noise):
    truth, x = measurements.fluorescence(4, seed, noise)
    model = nmode.cp_als(x, 4)
    assert true_error(x, model, ~np.isnan(x)) < true_error(x, truth, ~np.isnan(x))


def test_zeros_are_nearer_to_the_true_spectra_than_what_the_data_gives(on):
    truth, x = measurements.fluorescence(3, 1)
    model = host(nmode.cp_als(on(x), 3))
    free = nmode.cp_als(x, 3, init=model, ridge=model.info.ridge)
    assert true_error(truth.to_dense(), model) < true_error(truth.to_dense(), free) / 2


def test_profiles_that_are_not_localized_get_no_zeros(rng):
    truth = measurements.positive_model((150, 45, 40), 3, rng)
    x = measurements.noisy(truth, 0.5, rng)
    x[1:, 1:, 30:] = x[0, :, 30:] = np.nan
    x[8:, 0, 30:] = np.nan
    assert all(factor.all() for factor in nmode.cp_als(x, 3).factors)


@pytest.mark.parametrize("form", ["sparse", "batch", "starts", "float32"])
def test_every_form_of_data_gets_the_zeros(rng, form):
    truth, x = measurements.fluorescence(3, 1)
    x = x[:5]
    data, options, seen = x.astype(np.float32 if form == "float32" else float), {}, ~np.isnan(x)
    if form == "sparse":
        data = nmode.SparseTensor(np.nonzero(seen), x[seen], x.shape, fill_value=np.nan)
    elif form == "batch":
        data, options = np.stack([measurements.noisy(truth, 0.01, rng)[:5], x]), {"batch_dims": 1}
    elif form == "starts":
        options = {"starts": 3}
    found = nmode.cp_als(data, 3, **options).to_dense()
    found, expected = found[1] if form == "batch" else found, nmode.cp_als(x, 3).to_dense()
    assert np.mean((found == 0) == (expected == 0)) > 0.99
    np.testing.assert_allclose(found, expected, atol=2e-3 * np.nanmax(x))


def test_the_gradient_leaves_held_entries_at_zero(on_torch, rng):
    x = measurements.fluorescence(3, 1)[1][:5]
    observed, x = ~np.isnan(x), np.nan_to_num(x)
    direction, probe = normal(rng, (2, *x.shape))
    data = on_torch(x).requires_grad_()
    model = nmode.cp_als(data, 3, mask=observed, tol=1e-15)
    assert (model.factors[1] == 0).any()
    (model.to_dense() * on_torch(probe)).sum().backward()
    ahead, behind = (
        nmode.cp_als(x + step * direction, 3, mask=observed, tol=1e-15).to_dense()
        for step in (1e-6, -1e-6)
    )
    found = np.vdot(on_torch.numpy(data.grad), direction)
    assert found == pytest.approx(np.vdot(probe, ahead - behind) / 2e-6, rel=5e-3)
