"""Starts, stopping, holes and batches."""

import numpy as np
import pytest

import nmode
from tests.reference import cp_dense, low_rank, normal, relative_error
from tests.tucker.helpers import checked_error, every_fit, tucker_tensor


@pytest.fixture
def noise(rng):
    return normal(rng, (8, 7, 6))


def test_the_error_never_rises_and_the_fit_stops_at_tol(on, noise):
    info = nmode.hooi(on(noise), 3, init="random", tol=1e-6).info
    gains = -np.diff(info.history) / info.history[1:]
    assert info.converged
    assert info.history[-1] == info.error
    assert np.all(gains[:-1] > 1e-6)
    assert 0 <= gains[-1] <= 1e-6


def test_the_default_tol_seldom_stops_on_a_plateau(rng):
    x = normal(rng, (100, 12, 10, 9))
    errors = nmode.hooi(x, 3, batch_dims=1).info.error
    best = nmode.hooi(x, 3, batch_dims=1, tol=0, max_iter=150).info.error
    assert np.quantile(errors / best, 0.8) < 1 + 6e-5


def test_max_iter_gives_a_model_and_a_warning(noise):
    with pytest.warns(nmode.ConvergenceWarning, match="max_iter=2"):
        info = nmode.hooi(noise, 3, init="random", max_iter=2).info
    assert (info.converged, info.iterations) == (False, 2)


def test_a_callback_stops_the_fit(noise):
    model = nmode.hooi(noise, 3, tol=1e-12, callback=lambda model: model.info.iterations == 2)
    assert (model.info.converged, model.info.iterations) == (False, 2)


@pytest.mark.parametrize("fit", [nmode.hosvd, nmode.hooi])
def test_only_a_requested_progress_bar_is_printed(noise, capsys, fit):
    fit(noise, 2)
    assert capsys.readouterr() == ("", "")
    fit(noise, 2, progress=True)
    assert fit.__name__ in capsys.readouterr().err


def test_the_seed_sets_the_random_start_on_every_backend(on, noise):
    def start(x, seed):
        return nmode.hooi(x, 3, init="random", seed=seed, max_iter=0).factors[0]

    on.assert_close(start(on(noise), np.random.default_rng(5)), start(noise, 5))
    assert not np.allclose(start(noise, 5), start(noise, 6))


def test_a_warm_start_takes_one_sweep_whatever_its_basis(on, rng, noise):
    model = nmode.hooi(noise, (3, None, 2), tol=1e-9)
    skewed = model.change_basis([normal(rng, (3, 3)), None, normal(rng, (2, 2))])
    again = nmode.hooi(on(noise), init=skewed)
    assert again.info.iterations == 1
    on.assert_close(again.to_dense(), model.to_dense(), rtol=1e-3)


def test_no_sweeps_give_the_start_back_with_its_error(on, rng, noise):
    core, factors = normal(rng, (2, 2, 2)), [normal(rng, (size, 2)) for size in noise.shape]
    model = nmode.hooi(on(noise), 2, init=(core, factors), max_iter=0)
    on.assert_close(model.core, core, rtol=0)
    assert model.info.error == pytest.approx(relative_error(noise, on.numpy(model.to_dense())))


def test_a_cp_model_can_be_the_start(rng):
    x = low_rank(rng, (8, 7, 6), 2)
    start = nmode.CPTensor(np.ones(2), [normal(rng, (size, 2)) for size in x.shape])
    assert nmode.hooi(x, init=start).info.error < 1e-13


def ones(ranks, shape=(8, 7, 6), value=1.0):
    return np.ones(ranks), [np.full(size, value) for size in zip(shape, ranks, strict=True)]


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"init": "svd"}, ValueError),
        ({"init": 3}, TypeError),
        ({"init": ones((2, 2, 3))}, ValueError),
        ({"init": ones((2, 2, 2), (8, 7, 5))}, ValueError),
        ({"init": ones((2, 2, 2), value=np.nan)}, ValueError),
        ({"init": ones((2, 2, 2), value=1j)}, TypeError),
        ({"init": (np.ones((3, 3, 3)), ones((2, 2, 2))[1])}, ValueError),
        ({"tol": -1}, ValueError),
        ({"max_iter": -1}, ValueError),
        ({"seed": None}, TypeError),
        ({"callback": 1}, TypeError),
        ({"mask": np.ones((8, 7), bool)}, ValueError),
    ],
)
def test_bad_options_are_named(noise, options, error):
    with pytest.raises(error, match=next(iter(options))):
        nmode.hooi(noise, 2, **options)


@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
def test_hidden_entries_are_recovered_whatever_they_hold(on, rng, dtype):
    x = low_rank(rng, (8, 7, 6), 2, dtype=dtype)
    mask = rng.random(x.shape) > 0.2
    model = nmode.hooi(on(np.where(mask, x, np.nan)), 2)
    assert model.info.missing == np.sum(~mask)
    checked_error(on, model, x, mask)
    assert relative_error(x, on.numpy(model.to_dense())) < 200 * np.finfo(dtype).eps
    other = nmode.hooi(on(np.where(mask, x, -999)), 2, mask=mask)
    on.assert_close(other.core, on.numpy(model.core), rtol=0)


def test_small_tensors_with_holes_do_not_end_in_local_minima():
    for seed in range(40):
        rng = np.random.default_rng(seed)
        x = low_rank(rng, (8, 7, 6), 2)
        hidden = np.ma.masked_array(x, rng.random(x.shape) < 0.2)
        assert nmode.hooi(hidden, 2, tol=0, max_iter=15).info.error < 2e-3


@pytest.mark.parametrize(("ranks", "init"), [((3, 3, 2), "auto"), ((3, None, 2), "random")])
def test_a_fit_with_holes_is_a_fixed_point_of_imputation(on_native, rng, ranks, init):
    x = tucker_tensor(rng, (12, 11, 10), (3, 3, 2), noise=0.1)
    mask = rng.random(x.shape) > 0.3
    options = {"init": init, "shrinkage": 0, "tol": 1e-12, "max_iter": 500}
    model = nmode.hooi(on_native(x), ranks, mask=mask, **options)
    assert np.all(np.diff(model.info.history) < 1e-14)
    assert checked_error(on_native, model, x, mask) < 0.1
    fitted = on_native.numpy(model.to_dense())
    refitted = nmode.hooi(np.where(mask, x, fitted), ranks, tol=1e-12).to_dense()
    assert relative_error(fitted, refitted) < 1e-5


def test_real_holes_converge_with_default_settings(data_dir):
    x = np.load(data_dir / "dense/sugar.npz")["X"]
    model = nmode.hooi(x, 4)
    assert model.info.converged
    assert model.info.error < 1.01 * nmode.hooi(x, init=model, tol=0, max_iter=100).info.error


def test_smooth_data_with_holes_is_completed_as_well_as_its_ranks_allow(rng):
    i, j, k = np.indices((30, 25, 20)) / 20
    x = np.exp(-((i - j) ** 2) - (j - k) ** 2)
    model = nmode.hooi(x, 6, mask=rng.random(x.shape) > 0.4)
    assert relative_error(x, model.to_dense()) < 3 * nmode.hosvd(x, 6).info.error


def test_a_missing_block_is_not_fitted_as_zeros(rng):
    x = cp_dense([rng.random((size, 3)) for size in (30, 25, 20)])
    mask = np.ones(x.shape, bool)
    mask[:15, :12, :10] = False
    assert relative_error(x, nmode.hooi(x, 3, mask=mask).to_dense()) < 1e-8


@pytest.mark.parametrize("share", [0.1, 0.03])
def test_few_entries_are_enough(rng, share):
    x = low_rank(rng, (60, 60, 60), 3)
    model = nmode.hooi(x, 3, mask=rng.random(x.shape) < share, tol=0, max_iter=40)
    assert relative_error(x, model.to_dense()) < 1e-3


@pytest.mark.parametrize(("ranks", "init"), [(2, "auto"), (2, "random"), ((3, 7, 3), "auto")])
def test_an_unobserved_slice_gets_a_zero_row_and_a_warning(on, rng, ranks, init):
    x = low_rank(rng, (8, 7, 6), 2)
    x[:, 1] = np.nan
    with pytest.warns(UserWarning, match="slice 1 of mode 1"):
        model = nmode.hooi(on(x), ranks, init=init)
    assert not on.numpy(model.factors[1])[1].any()
    assert checked_error(on, model, x, ~np.isnan(x)) < 1e-12


@every_fit
def test_each_item_of_a_batch_gets_its_own_answer(on, rng, fit):
    x = normal(rng, (2, 3, 7, 6, 5))
    x[0, 0], x[0, 1], x[1, 0] = 0, low_rank(rng, (7, 6, 5), 1), 1e150 * x[1, 0]
    model = fit(on(x), (3, None, 2), batch_dims=2)
    assert model.info.error.shape == model.info.converged.shape == (2, 3)
    for item in np.ndindex(2, 3):
        alone = fit(x[item], (3, None, 2))
        on.assert_close(model[item], alone.to_dense())
        assert model.info.error[item] == pytest.approx(alone.info.error, abs=1e-13)


def test_items_of_a_batch_with_holes_get_the_starts_that_they_would_alone(rng):
    x = np.stack([tucker_tensor(rng, (24, 22, 20), (2, 2, 2), decay=d) for d in (1, 0.1, 1)])
    mask = rng.random(x.shape) > np.array([0.1, 0.4, 0.94])[:, None, None, None]
    starts = nmode.hooi(x, 2, mask=mask, batch_dims=1, max_iter=0)
    for item in range(3):
        alone = nmode.hooi(x[item], 2, mask=mask[item], max_iter=0)
        assert relative_error(alone.to_dense(), starts[item]) < 1e-6


def test_a_batch_with_holes(on, rng):
    x = np.stack([tucker_tensor(rng, (8, 7, 6), (2, 2, 2), noise) for noise in (0.01, 0.1, 0.5)])
    mask = rng.random(x.shape) > np.array([0.1, 0.4, 0.2])[:, None, None, None]
    model = nmode.hooi(on(x), 2, mask=mask, batch_dims=1)
    for item in range(3):
        on.assert_close(model[item], nmode.hooi(x[item], 2, mask=mask[item]).to_dense(), rtol=1e-7)


@every_fit
def test_labels_pass_to_the_model(noise, fit):
    xarray = pytest.importorskip("xarray")
    data = xarray.DataArray(noise, {"b": list("abcdefg")}, dims=("a", "b", "c"))
    model = fit(data, max_error=0.7)
    assert model.mode_names == ("a", "b", "c")
    assert list(model.mode_labels[1]) == list("abcdefg")
