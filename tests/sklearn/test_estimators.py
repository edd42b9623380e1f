import pickle

import numpy as np
import pytest

import nmode
from tests.reference import cp_dense, normal

pytest.importorskip("sklearn")
from sklearn.base import clone
from sklearn.cross_decomposition import PLSRegression
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

from nmode.sklearn import CP, NPLS, TensorScaler, Tucker


def mixtures(rng, shape=(30, 8, 7), noise=0.02, holes=0.0):
    factors = [normal(rng, (size, 3)) for size in shape]
    x = cp_dense(factors) + noise * normal(rng, shape)
    return np.where(rng.random(shape) < holes, np.nan, x), factors[0]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "estimator", [CP(), Tucker(), Tucker([2]), NPLS(), TensorScaler()], ids=repr
)
def test_the_checks_of_scikit_learn(estimator):
    check_estimator(estimator)


@pytest.mark.parametrize("targets", [1, 3])
@pytest.mark.parametrize("shape", [(30, 9), (30, 8, 7), (30, 4, 6, 5)])
def test_npls_predicts_what_tensorly_does(rng, shape, targets):
    regression = pytest.importorskip("tensorly.regression")
    x, amounts = mixtures(rng, shape, 0.3)
    y = amounts[:, :targets] + 0.1 * normal(rng, (30, targets))
    expected = regression.CP_PLSR(4).fit(x[:20], y[:20]).predict(x[20:])
    np.testing.assert_allclose(NPLS(4).fit(x[:20], y[:20]).predict(x[20:]), expected, atol=1e-6)


def test_npls_of_exact_data_stops_when_nothing_is_left(rng):
    x, y = normal(rng, (20, 2)), normal(rng, 20)
    expected = PLSRegression(2, scale=False).fit(x, y).predict(x)
    np.testing.assert_allclose(NPLS(9).fit(x, y).predict(x), expected, atol=1e-9)
    assert NPLS().fit(x, np.ones(20)).predict(x[:1]) == 1


def test_npls_with_holes_deflates_as_the_definition_does(rng):
    x, amounts = mixtures(rng, holes=0.2)
    model = NPLS(3).fit(x, amounts)
    rest = x - np.nanmean(x, axis=0)
    for r in range(3):
        w = np.outer(*(weights[:, r] for weights in model.x_weights_))
        scores = np.nansum(rest * w, axis=(1, 2)) / np.sum(~np.isnan(x) * w**2, axis=(1, 2))
        np.testing.assert_allclose(model.transform(x)[:, r], scores)
        rest = rest - scores[:, None, None] * w
    assert model.score(x, amounts) > 0.9


@pytest.mark.parametrize(
    ("steps", "name"),
    [
        ([CP(starts=1), LinearRegression()], "cp__rank"),
        ([Tucker(), LinearRegression()], "tucker__ranks"),
        ([NPLS()], "npls__n_components"),
    ],
)
def test_a_grid_search_with_holes_finds_the_rank(rng, steps, name):
    x, amounts = mixtures(rng, holes=0.1)
    search = GridSearchCV(make_pipeline(TensorScaler(scale=1), *steps), {name: [2, 3]}, cv=2)
    search.fit(x, amounts)
    assert (search.best_params_[name], search.best_score_ > 0.85) == (3, True)
    assert np.array_equal(pickle.loads(pickle.dumps(search)).predict(x), search.predict(x))


@pytest.mark.parametrize("estimator", [CP(3), Tucker(3), Tucker((3, 3))], ids=repr)
def test_scores_give_back_the_samples_and_fill_their_holes(rng, estimator):
    x, _ = mixtures(rng, noise=0)
    holed = np.ma.masked_array(x[20:], rng.random((10, 8, 7)) < 0.2)
    fitted = clone(estimator).fit(x[:20])
    np.testing.assert_allclose(fitted.inverse_transform(fitted.transform(holed)), x[20:], atol=1e-6)


def test_rows_of_a_frame_are_folded_and_features_named(rng):
    pandas = pytest.importorskip("pandas")
    x, _ = mixtures(rng)
    frame = pandas.DataFrame(x.reshape(30, -1)).add_prefix("nm")
    scores = CP(3, shape=(8, 7)).set_output(transform="pandas").fit_transform(frame)
    assert list(scores) == ["cp0", "cp1", "cp2"]
    model = nmode.cp_als(x, 3)
    np.testing.assert_allclose(scores, model.factors[0] * model.weights, atol=1e-4)
    with pytest.raises(ValueError, match="shape must fold"):
        CP(shape=(8, 8)).fit(frame)
    with pytest.raises(ValueError, match=r"samples of shape \(8, 7\)"):
        NPLS().fit(x, x[:, 0, 0]).predict(x[:, :, :3])


def test_labelled_samples_are_matched(rng):
    xarray = pytest.importorskip("xarray")
    data = xarray.DataArray(mixtures(rng)[0], {"nm": range(8)}, ["sample", "nm", "time"])
    estimator = CP(3, starts=1).fit(data)
    assert estimator.model_.mode_names == data.dims
    np.testing.assert_allclose(estimator.transform(data[:4, ::-1]), estimator.transform(data)[:4])
