"""What the holes hide is held at zero in localized factors, and drawn to the mean row in others."""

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


def test_bands_hold_the_model_that_has_zeros():
    x = measurements.fluorescence(3, 0)[1]
    model = nmode.cp_als(x, 3)
    bands, spectra = nmode.bootstrap(x, model, draws=30), model.factors[1]
    assert np.mean((bands.low[1] <= spectra) & (spectra <= bands.high[1])) > 0.97


def one_late_subject(rng, shape=(25, 8, 7), noise=0.3):
    """Only the first subject is measured at the last two times."""
    truth = measurements.positive_model(shape, 2, rng)
    x = measurements.noisy(truth, noise, rng)
    x[1:, :, -2:] = np.nan
    return truth, x


def test_a_component_that_the_only_subject_lacks_is_guessed_from_the_other_times(rng):
    subjects, variables, times = (0.5 + rng.random((size, 2)) for size in (30, 12, 10))
    subjects[0, 1], variables[:6, 0], variables[6:, 1] = 0.005, 0.3, 0.3
    truth = nmode.CPTensor(None, [subjects, variables, times])
    x = measurements.noisy(truth, 0.1, rng)
    x[1:, :, -1] = np.nan
    model = nmode.cp_als(x, 2)
    towards_zero = nmode.cp_als(x, 2, init=model, ridge=model.info.ridge)
    errors = [true_error(truth.to_dense(), each, np.isnan(x)) for each in (model, towards_zero)]
    assert errors[0] < 0.7 * errors[1]


@pytest.mark.filterwarnings("ignore:nothing is observed")
@pytest.mark.parametrize("nonnegative", [False, True])
def test_the_fit_minimizes_the_objective_that_its_info_describes(on, rng, nonnegative):
    x = one_late_subject(rng)[1]
    x[:, :, 0] = np.nan
    model = host(nmode.cp_als(on(x), 2, nonnegative=nonnegative, tol=1e-14))
    assert model.info.centering[2] == pytest.approx(0.8 / 6)
    assert not model.factors[2][0].any()

    def objective(factors):
        weighed = [
            np.sum(f**2, axis=0) - c * np.sum(f, axis=0) ** 2
            for f, c in zip(factors, model.info.centering, strict=True)
        ]
        penalty = 3 * np.sum((model.weights**2 * np.prod(weighed, axis=0)) ** (1 / 3))
        residual = x - nmode.CPTensor(model.weights, factors).to_dense()
        return np.nansum(residual**2) + model.info.ridge * penalty

    for _ in range(20):
        steps = [1e-4 * f * rng.standard_normal(f.shape) for f in model.factors]
        moved = [f + step for f, step in zip(model.factors, steps, strict=True)]
        assert objective(moved) > objective(model.factors)


@pytest.mark.parametrize("batch", [False, True])
def test_transform_gives_back_the_rows_of_every_mode(on, rng, batch, tmp_path):
    x = one_late_subject(rng)[1] * 1e3
    x = np.stack([np.nan_to_num(x), x]) if batch else x
    model = nmode.cp_als(on(x), 2, tol=1e-14, batch_dims=int(batch))
    assert np.any(model.info.centering)
    for mode in range(3):
        on.assert_close(model.transform(on(x), mode), host(model).factors[mode], 1e-4)
    nmode.save(tmp_path / "model.npz", host(model))
    np.testing.assert_equal(nmode.load(tmp_path / "model.npz").info.centering, model.info.centering)


def test_the_centering_follows_its_mode(rng):
    x = one_late_subject(rng)[1]
    model = nmode.cp_als(x, 2, tol=1e-14).transpose([2, 0, 1])
    np.testing.assert_allclose(model.transform(np.moveaxis(x, 2, 0)), model.factors[0], atol=1e-5)


@pytest.mark.parametrize("case", ["zeros", "centered", "complex", "batch"])
def test_the_gradient_is_that_of_the_fit_with_its_priors(on_torch, rng, case):
    x = measurements.fluorescence(3, 1)[1][:5] if case == "zeros" else one_late_subject(rng)[1]
    x = np.stack([x, 2 * x[::-1]]) if case == "batch" else x * (1 + 1j if case == "complex" else 1)
    options = {"mask": ~np.isnan(x), "tol": 1e-15, "batch_dims": x.ndim - 3}
    direction, probe = normal(rng, (2, *x.shape), x.dtype)
    data = on_torch(x := np.nan_to_num(x)).requires_grad_()
    model = nmode.cp_als(data, 3 if case == "zeros" else 2, **options)
    assert (model.factors[1] == 0).any() if case == "zeros" else np.any(model.info.centering)
    (model.to_dense() * on_torch(probe).conj()).real.sum().backward()
    step = 1e-6 if case == "zeros" else 1e-4
    ahead, behind = (
        nmode.cp_als(x + sign * step * direction, model.rank, **options).to_dense()
        for sign in (1, -1)
    )
    found = np.vdot(on_torch.numpy(data.grad), direction).real
    assert found == pytest.approx(np.vdot(probe, ahead - behind).real / (2 * step), rel=5e-3)
