"""`gcp` against optimality conditions, other solvers and planted models."""

import numpy as np
import pytest
from scipy import optimize, special

import nmode
from nmode import constraints as c
from nmode.generalized import intake, scan, zeros
from tests.generalized.problems import LOSSES, SHAPE, deviances, planted, sparse
from tests.targets import find_target


def least_objective_near(model, name, x, weights=1.0, ridge=0.0):
    """The objective at a model, and where SciPy's L-BFGS-B ends from there."""
    sizes = model.weights ** (1 / 3)
    start, cuts = np.vstack(model.factors) * sizes, np.cumsum(x.shape)[:-1]

    def objective(flat):
        factors = np.split(flat.reshape(start.shape), cuts)
        m = np.einsum("ir,jr,kr->ijk", *factors)
        slope = LOSSES[name].evaluate(np, x, m)[1] * weights
        gradient = np.vstack([nmode.mttkrp(slope, factors, n) for n in range(3)]).ravel()
        value = np.sum(deviances(name, x, m) * weights) + ridge * flat @ flat
        return value, gradient + 2 * ridge * flat

    bounds = [(1e-12 if LOSSES[name].nonnegative else None, None)] * start.size
    options = {"jac": True, "bounds": bounds, "options": {"maxiter": 30}}
    return objective(start.ravel())[0], optimize.minimize(objective, start.ravel(), **options).fun


@pytest.mark.parametrize("name", ["poisson", "bernoulli"])
def test_every_backend_ends_at_a_minimum(on, name):
    check_default_fit(on, name)


@pytest.mark.parametrize("name", ["gamma", "negative_binomial", "huber"])
def test_every_loss_ends_at_a_minimum(name):
    check_default_fit(find_target("numpy"), name)


def check_default_fit(on, name):
    x, _ = planted(name)
    model = nmode.gcp(on(x), 2, LOSSES[name], starts=1 if "strict" in on.name else None)
    m, info = on.numpy(model.to_dense()), model.info
    assert info.converged
    assert info.deviance == pytest.approx(deviances(name, x, m).sum())
    predicted = special.expit(m) if name == "bernoulli" else m
    assert info.error == pytest.approx(np.linalg.norm(x - predicted) / np.linalg.norm(x))
    ours, least = least_objective_near(model.to("numpy"), name, x, ridge=info.ridge)
    assert ours <= least * (1 + 1e-5)


@pytest.mark.parametrize("name", LOSSES)
def test_weights_multiply_the_deviance_and_zero_is_a_hole(rng, name):
    x, _ = planted(name)
    weights = rng.random(SHAPE) * (rng.random(SHAPE) < 0.8)
    weights /= weights[weights > 0].mean()
    spoiled = np.where(weights > 0, x, -7.5)
    model = nmode.gcp(spoiled, 2, LOSSES[name], entry_weights=weights, ridge=0.5)
    assert model.info.missing == np.count_nonzero(weights == 0)
    ours, least = least_objective_near(model, name, x, weights, 0.5)
    assert ours <= least * (1 + 1e-5)


@pytest.mark.parametrize("name", ["poisson", "bernoulli"])
def test_storage_does_not_change_the_answer(on_native, rng, name):
    x, _ = planted(name)
    seen = rng.random(SHAPE) < 0.7
    turned = on_native(np.asfortranarray(x))
    for mask, listed in [(None, sparse(x)), (on_native(seen), sparse(x, seen))]:
        dense = nmode.gcp(turned, 2, LOSSES[name], mask=mask)
        other = nmode.gcp(listed.to(turned), 2, LOSSES[name])
        assert other.info.deviance == pytest.approx(dense.info.deviance, rel=1e-3)


@pytest.mark.parametrize("name", ["poisson", "bernoulli"])
def test_sweeps_in_single_precision_leave_no_trace(name):
    x, _ = planted(name, (40, 30, 30))
    reports = []
    model = nmode.gcp(x, 2, name, init="random", callback=reports.append)
    for each in (reports[0], model):
        assert each.info.deviance == pytest.approx(deviances(name, x, each.to_dense()).sum(), 1e-11)
    ours, least = least_objective_near(model, name, x, ridge=model.info.ridge)
    assert ours <= least * (1 + 1e-6)


def test_rank_one_counts_are_the_product_of_their_margins(on, rng):
    x = rng.poisson(0.1, (8, 6, 5)) * 1.0
    margins = [x.sum(axis=axes) for axes in [(1, 2), (0, 2), (0, 1)]]
    for data in (on(x), sparse(x).to(on(x))):
        model = nmode.gcp(data, 1, "poisson", starts=1)
        on.assert_close(model.to_dense(), nmode.outer(margins) / x.sum() ** 2, 1e-4)


def test_sparse_counts_never_meet_their_zeros(rng):
    shape = (30000,) * 6
    x = nmode.SparseTensor(rng.integers(30000, size=(6, 500)), rng.integers(1, 9, 500), shape)
    model = nmode.gcp(x, 2, "poisson", starts=1)
    rates, total = (
        model.entries(x.coords),
        model.weights @ np.prod([f.sum(0) for f in model.factors], 0),
    )
    assert rates.min() > 0
    assert total == pytest.approx(x.values.sum(), rel=1e-2)  # as at any maximum of the likelihood
    expected = 2 * (x.values @ np.log(x.values / rates) - x.values.sum() + total)
    assert model.info.deviance == pytest.approx(expected)


@pytest.mark.parametrize("name", ["bernoulli", "negative_binomial"])
def test_sampled_zeros_come_near_the_exact_fit(rng, monkeypatch, name):
    blocks = [(rng.random((size, 2)) < 0.2) * 1.0 for size in (60, 50, 20)]
    x = (rng.random((60, 50, 20)) < 0.001 + 0.6 * nmode.CPTensor(None, blocks).to_dense()) * 1.0
    exact = nmode.gcp(x, 3, LOSSES[name], tol=1e-3)
    monkeypatch.setattr(intake, "_SMALL", 0)
    monkeypatch.setattr(intake, "_CELLS_PER_ENTRY", 0)
    monkeypatch.setattr(zeros, "_FEWEST", 0)
    monkeypatch.setattr(scan, "_BLOCK", 2**12)
    model = nmode.gcp(sparse(x), 3, LOSSES[name])
    true = deviances(name, x, model.to_dense()).sum()
    assert model.info.converged
    assert true < 1.01 * exact.info.deviance
    assert model.info.deviance == pytest.approx(true, rel=0.01)
    assert model.info.deviance != pytest.approx(true, rel=1e-9)


@pytest.mark.parametrize("name", LOSSES)
def test_holes_are_filled_better_than_by_a_constant(rng, name):
    """With spare components, and whole fibers missing."""
    x, _ = planted(name, (20, 15, 10))
    seen = (rng.random((20, 15, 1)) < 0.6) & (rng.random(x.shape) < 0.8)
    model = nmode.gcp(x, 4, LOSSES[name], mask=seen)
    constant = np.median(x[seen]) if name == "huber" else LOSSES[name].link(np, x[seen].mean())
    ours, null = (deviances(name, x, m)[~seen].sum() for m in (model.to_dense(), constant))
    assert ours < null


def test_a_fit_with_a_parameter_for_each_entry_keeps_its_ridge(rng):
    x, _ = planted("gamma", (20, 15, 10))
    seen = rng.random(x.shape) < 0.08
    model = nmode.gcp(x, 5, "gamma", mask=seen)
    ours, null = (deviances("gamma", x, m)[~seen].sum() for m in (model.to_dense(), x[seen].mean()))
    assert ours < null / 3


def test_a_slice_whose_only_count_is_hidden_keeps_a_rate():
    x, _ = planted("poisson")
    x[0], x[0, 0, 0] = 0, np.nan
    assert 1e-4 < nmode.gcp(x, 2, "poisson")[0, 0, 0] < 1


def test_separable_data_has_finite_log_odds():
    x = nmode.outer([np.arange(8) < 4] * 3)
    m = nmode.gcp(x, 2, "bernoulli").to_dense()
    assert np.array_equal(m > 0, x > 0)
    assert np.abs(m).max() < 15


def test_the_ridge_leaves_rare_ones_rare():
    x = np.zeros((200, 150))
    x[:4, :5] = 1
    assert special.expit(nmode.gcp(x, 2, "bernoulli").to_dense()).sum() < 3 * x.sum()


def test_spare_components_do_not_follow_outliers():
    x, truth = planted("huber", (20, 15, 10))
    assert np.abs(nmode.gcp(x, 4, "huber").to_dense() - truth.to_dense()).max() < 1


def test_open_parameters_are_estimated():
    x, _ = planted("negative_binomial", (25, 20, 15))
    assert nmode.gcp(x, 2, "negative_binomial").info.loss.dispersion == pytest.approx(0.25, 0.15)
    x, truth = planted("huber", (25, 20, 15))
    for unit in (1, 1e-6):
        model = nmode.gcp(x * unit, 2, "huber")
        assert 0.13 < model.info.loss.threshold / unit < 0.17  # 1.345 of 0.1, and some outliers
        assert np.abs(model.to_dense() / unit - truth.to_dense()).max() < 0.3


def test_exact_data_is_recovered_beside_gross_outliers(rng):
    truth = planted("huber", (15, 12, 10))[1].to_dense()
    x = np.where(rng.random(truth.shape) < 0.05, 1e3, truth)
    assert np.abs(nmode.gcp(x, 2, "huber").to_dense() - truth).max() < 1e-2


@pytest.mark.parametrize("name", ["poisson", "gamma", "huber"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_exact_data_converges(name, dtype):
    x = planted(name)[1].to_dense().astype(dtype)
    model = nmode.gcp(x, 2, name)
    assert model.dtype == dtype
    assert model.info.converged
    assert model.info.error < 30 * np.finfo(dtype).eps ** 0.5


def test_squares_as_a_users_loss_give_least_squares():
    class Squares(nmode.Loss):
        def evaluate(self, xp, x, m):
            return (m - x) ** 2, 2 * (m - x)

    x, _ = planted("poisson")
    for options in (
        {},
        {"nonnegative": [1]},
        {"nonnegative": True, "constraints": {1: c.Unimodal()}},
    ):
        expected = nmode.cp_als(x, 2, ridge=0, **options)
        model = nmode.gcp(x, 2, Squares(), ridge=0, init=expected if options else "auto", **options)
        assert model.info.error == pytest.approx(expected.info.error, rel=1e-4)


@pytest.mark.parametrize("name", ["poisson", "bernoulli"])
def test_a_constraint_that_does_not_bind_changes_nothing(on, name):
    """Newton steps from a poor start end where L-BFGS does."""
    x, _ = planted(name)
    free = nmode.gcp(x, 2, name)
    start = nmode.CPTensor(free.weights, [np.abs(f) * 0.3 + f for f in free.factors])
    loose = {0: c.Known(np.full((12, 2), np.nan))}
    model = nmode.gcp(on(x), 2, name, init=start, constraints=loose)
    assert model.info.deviance == pytest.approx(free.info.deviance, rel=1e-3)


def test_hard_constraints_are_met_and_no_count_loses_its_rate():
    x, _ = planted("poisson")
    limits = {0: c.Simplex(rows=True), 1: c.Unimodal(), 2: c.Sparse(0.01)}
    model = nmode.gcp(sparse(x), 2, "poisson", constraints=limits, tol=1e-3)
    np.testing.assert_allclose(model.factors[0].sum(axis=1), 1)
    for column in model.factors[1].T:
        peak = column.argmax()
        assert np.all(np.diff(column[: peak + 1]) >= 0)
        assert np.all(np.diff(column[peak:]) <= 0)
    assert model.to_dense()[x > 0].min() > 1e-6
    assert model.info.deviance == pytest.approx(deviances("poisson", x, model.to_dense()).sum())
    np.testing.assert_allclose(model.transform(x, 0), model.factors[0], atol=5e-2)


@pytest.mark.parametrize("name", ["poisson", "bernoulli"])
def test_fixed_modes_give_a_regression(name):
    x, truth = planted(name)
    model = nmode.gcp(x, 2, name, init=truth, fixed_modes=[1, 2], ridge=0, tol=1e-10)
    assert all(np.array_equal(model.factors[n], truth.factors[n]) for n in (1, 2))
    design = nmode.khatri_rao(truth.factors[1:])
    bounds = [(1e-9 if name == "poisson" else None, None)] * 2
    best = optimize.minimize(
        lambda row: deviances(name, x[3].ravel(), design @ row).sum(), [1, 1], bounds=bounds
    )
    np.testing.assert_allclose(model.factors[0][3] * model.weights, best.x, atol=1e-3)


def test_pyttb_ends_no_lower():
    pyttb = pytest.importorskip("pyttb")
    x, truth = planted("poisson")
    start = pyttb.ktensor([np.asfortranarray(f) for f in truth.factors], truth.weights)
    theirs = pyttb.cp_apr(pyttb.tensor(x), 2, init=start, printitn=0)[0].full().data
    assert (
        nmode.gcp(x, 2, "poisson").info.deviance < 1.00001 * deviances("poisson", x, theirs).sum()
    )


@pytest.mark.parametrize("fixed_modes", [(), (1,)])
@pytest.mark.parametrize("units", [0.01, 0.3, 100])
def test_a_start_in_other_units_loses_no_component(rng, units, fixed_modes):
    truth = nmode.CPTensor(None, [rng.random((size, 2)) for size in (6, 7, 5)])
    x = units * (truth.to_dense() + 1e-3 * rng.standard_normal(truth.shape))
    observed = rng.random(x.shape) > 0.2
    model = nmode.gcp(x, 2, "huber", mask=observed, init=truth, fixed_modes=fixed_modes)
    assert model.info.error < 0.01


def test_overdispersed_counts_get_more_than_the_least_squares_start(data_dir):
    x = np.load(data_dir / "dense/nyc_taxi.npz")["X"][:, :, :100].astype(float)
    single = nmode.gcp(x, 5, "poisson", starts=1)
    assert nmode.gcp(x, 5, "poisson").info.deviance < 0.98 * single.info.deviance
