import numpy as np
import pytest
from scipy import stats

import nmode
from nmode.analysis.quantiles import student
from tests.reference import cp_dense, low_rank, normal


@pytest.mark.parametrize(("level", "least", "most"), [(0.95, 0.91, 0.99), (0.6, 0.52, 0.7)])
def test_bands_cover_the_true_factors_as_often_as_they_say(rng, level, least, most):
    covered = []
    for _ in range(8):
        truth = nmode.CPTensor(None, [rng.random((size, 2)) ** 2 for size in (25, 14, 12)])
        x = truth.to_dense() + 0.02 * normal(rng, truth.shape)
        truth, model = truth.normalize(), nmode.cp_als(x, 2, starts=1)
        bands = nmode.bootstrap(x, model, draws=60, level=level)
        for n in (1, 2):
            true = truth.factors[n][:, nmode.factor_match(model, truth).permutation]
            covered += [*((bands.low[n] <= true) & (true <= bands.high[n])).flat]
    assert least < np.mean(covered) < most


def test_draws_are_fits_in_the_order_signs_and_scale_of_the_model(on, rng):
    x = low_rank(rng, (6, 12, 5), 2, 0.05)
    fit = nmode.cp_als(x, 2)
    a, b, c = (factor[:, ::-1] for factor in fit.factors)
    model = nmode.CPTensor(fit.weights[::-1] / -3, [-3 * a, b, c])
    bands = nmode.bootstrap(on(x), model, mode=1, draws=3, seed=5)
    first = nmode.cp_als(x[:, np.random.default_rng(5).integers(12, size=12)], 2)
    expected = first.factors[0][:, nmode.factor_match(model, first, skip=1).permutation]
    expected = -3 * expected * np.sign(np.sum(expected * a, axis=0))
    on.assert_close(bands.factors[0][0, ...], expected, 1e-4)
    assert bands.low[1] is bands.high[1] is None
    assert np.all(on.numpy(bands.low[2]) < on.numpy(bands.high[2]))


def test_draws_that_begin_on_a_core_are_fits_of_the_data(on, rng, monkeypatch):
    monkeypatch.setattr("nmode.analysis.bands._CORE_COST", 1)
    x = low_rank(rng, (20, 8, 18), 2, 0.3)
    model = nmode.cp_als(x, 2, starts=1)
    bands = nmode.bootstrap(on(x), model, mode=1, draws=3, seed=5)
    first = nmode.cp_als(x[:, np.random.default_rng(5).integers(8, size=8)], 2, starts=1)
    expected = first.factors[2][:, nmode.factor_match(model, first, skip=1).permutation]
    on.assert_close(abs(bands.factors[2][0, ...]), np.abs(expected), 1e-3)


def test_constraints_holes_labels_and_precision_carry_over(rng):
    xarray = pytest.importorskip("xarray")
    x = cp_dense([rng.random((10, 2)) * (rng.random((10, 2)) < 0.7) for _ in range(3)])
    x = np.where(rng.random(x.shape) < 0.9, x + 0.02 * normal(rng, x.shape), np.nan)
    data = xarray.DataArray(x.astype(np.float32), dims=["band", "day", "site"])
    model = nmode.cp_als(data, 2, nonnegative=True, starts=1)
    bands = nmode.bootstrap(data.transpose("site", "day", "band"), model, mode="site", draws=10)
    assert (bands.mode, bands.low[0].dtype) == (2, np.float32)
    assert bands.factors[0].min() == bands.low[0].min() == 0


@pytest.mark.parametrize("freedom", [1, 2.5, 30, 10**6])
def test_quantiles_are_those_of_scipy(freedom):
    for p in (0.1, 0.9, 0.995):
        assert student(p, freedom) == pytest.approx(stats.t.ppf(p, freedom), rel=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"draws": 1}, "draws must be at least 2"),
        ({"draws": 10**9}, "limit"),
        ({"level": 95}, "level must be between 0 and 1"),
        ({"mode": 2}, "more slices than the rank"),
        ({"x": np.ones((5, 3, 1))}, "shape of x"),
        ({"x": np.ones((4, 3, 1), complex)}, "real"),
        ({"fit": lambda x, rank: None}, "init"),
    ],
)
def test_bad_arguments_are_named(options, message):
    model = nmode.CPTensor(None, [np.ones(4), np.ones(3), np.ones(1)])
    with pytest.raises((TypeError, ValueError), match=message):
        nmode.bootstrap(**{"x": np.ones((4, 3, 1)), "model": model} | options)
