"""Default calls give the right answer: at the holes, among local minima, and where fits diverge."""

import warnings

import numpy as np
import pytest

import nmode
from benchmarks import measurements
from tests.cp.helpers import collinear, dense, host, true_error
from tests.reference import cp_dense, low_rank, normal

STRUCTURED = [("fibers 2", 0.8), ("block", 0.5), ("dropout", 0.45), ("bands", 0.6)]


def with_holes(kind, share, seed, shape=(50, 45, 40)):
    """A rank-3 tensor, its measurement with 10% noise and holes, and where those are."""
    rng = np.random.default_rng(seed)
    truth = measurements.positive_model(shape, 3, rng)
    hidden = measurements.holes(kind, shape, share, rng)
    return truth.to_dense(), np.where(hidden, np.nan, measurements.noisy(truth, 0.1, rng)), hidden


def border_tensor(rng, noise):
    """A limit of rank-2 tensors that has rank 3 (de Silva and Lim, 2008)."""
    a, b, c = (np.linalg.qr(rng.standard_normal((size, 2)))[0] for size in (6, 5, 4))
    x = cp_dense([a[:, [0, 0, 1]], b[:, [0, 1, 0]], c[:, [1, 0, 0]]])
    return x + noise * x.std() * rng.standard_normal(x.shape)


@pytest.mark.parametrize("nonnegative", [False, True])
@pytest.mark.parametrize(("dyes", "seed"), [(3, 0), (4, 0), (4, 11), (5, 2), (6, 7)])
def test_dyes_are_recovered_with_the_scatter_cut_out(dyes, seed, nonnegative):
    truth, x = measurements.fluorescence(dyes, seed)
    model = nmode.cp_als(x, dyes, nonnegative=nonnegative)
    assert nmode.factor_match(truth, model).score > 0.98
    assert np.abs(model.to_dense()).max() < 3 * np.nanmax(x)


@pytest.mark.parametrize(("seed", "scatter"), [(6002, False), (6087, False), (6099, True)])
def test_overlapping_dyes_do_not_stall_a_non_negative_fit(seed, scatter):
    truth, x = measurements.fluorescence(3 + seed % 4, seed)
    x = x if scatter else measurements.noisy(truth, 0.01, np.random.default_rng(seed - 6000))
    model = nmode.cp_als(x, truth.rank, nonnegative=True)
    assert nmode.factor_match(truth, model).score > 0.98


@pytest.mark.parametrize(("share", "rank"), [(0.95, 4), (0.8, 6)])
def test_as_many_parameters_as_entries_fill_no_hole_wildly(rng, share, rank):
    x = 1 + 0.7 * rng.standard_normal((10, 11, 8))
    hidden = measurements.holes("random", x.shape, share, rng)
    model = nmode.cp_als(np.where(hidden, np.nan, x), rank)
    assert np.abs(model.to_dense()).max() < 1.5 * x.max()


def test_a_cross_of_entries_determines_a_matrix_of_rank_one(rng):
    x = np.outer(1 + rng.random(7), 1 + rng.random(6))
    cross = np.minimum(*np.indices(x.shape)) == 0
    assert true_error(x, nmode.cp_als(x, 1, mask=cross)) < 1e-6


@pytest.mark.parametrize("share", [0.02, 0.1])
def test_whole_time_series_of_real_counts_are_predicted_better_than_by_the_mean(data_dir, share):
    x = measurements.real_set(data_dir / "dense", "nyc_taxi")[:, :, :400]
    hidden = measurements.holes("fibers 2", x.shape, share, np.random.default_rng(0))
    mean = np.linalg.norm(x[hidden] - x[~hidden].mean()) / np.linalg.norm(x[hidden])
    assert true_error(x, nmode.cp_als(np.where(hidden, np.nan, x), 5), hidden) < mean


@pytest.mark.parametrize("rank", [3, 4])
@pytest.mark.parametrize(("kind", "share"), STRUCTURED)
def test_structured_holes_are_filled_near_the_noise(kind, share, rank):
    truth, x, hidden = with_holes(kind, share, seed=rank)
    assert true_error(truth, nmode.cp_als(x, rank), hidden) < 0.03


@pytest.mark.parametrize("form", ["sparse", "dask", "batch", "float32", "random start"])
def test_every_form_of_data_gets_the_same_ridge(form):
    truth, x, hidden = with_holes("fibers 2", 0.7, seed=0, shape=(30, 25, 20))
    data, options = x.astype(np.float32 if form == "float32" else float), {}
    if form == "sparse":
        data = nmode.SparseTensor(np.nonzero(~hidden), x[~hidden], x.shape, fill_value=np.nan)
    elif form == "dask":
        data = pytest.importorskip("dask.array").from_array(x, chunks=(15, 25, 20))
    elif form == "batch":
        data, options = x[None], {"batch_dims": 1}
    elif form == "random start":
        options = {"init": "random"}
    model = nmode.cp_als(data, 3, **options)
    assert model.info.ridge == pytest.approx(nmode.cp_als(x, 3).info.ridge, rel=0.01)
    assert true_error(truth, model, hidden) < 0.03


def test_the_chosen_ridge_is_the_one_reported_in_any_units(on):
    _, x, _ = with_holes("block", 0.4, seed=0, shape=(12, 11, 10))
    model = nmode.cp_als(on(x), 2, tol=1e-13)
    given = nmode.cp_als(x, 2, init=host(model), ridge=model.info.ridge, tol=1e-13)
    on.assert_close(model.to_dense(), given.to_dense(), 1e-5)
    on.assert_close(model.transform(on(x)), given.factors[0], 1e-5)
    scaled = nmode.cp_als(1e6 * x, 2, tol=1e-13)
    np.testing.assert_allclose(scaled.to_dense() / 1e6, given.to_dense(), atol=1e-5)
    assert scaled.info.ridge == pytest.approx(1e8 * model.info.ridge, rel=1e-4)


@pytest.mark.parametrize("seed", [6030, 6035])
def test_times_that_one_subject_reaches_are_not_shrunk_away(seed):
    rng = np.random.default_rng(seed)
    truth = measurements.positive_model((50, 45, 40), 3, rng)
    hidden = measurements.holes("dropout", truth.shape, 0.45, rng)
    model = nmode.cp_als(measurements.noisy(truth, 0.1, rng), 3, mask=~hidden)
    assert true_error(truth.to_dense(), model, hidden) < 0.03


@pytest.mark.parametrize("mean", [0, 1e3])
def test_stray_holes_in_large_data_make_no_component(rng, mean):
    x = low_rank(rng, (120, 110, 100), 3 + (not mean)) + mean
    measured, observed = x + 0.1 * rng.standard_normal(x.shape), rng.random(x.shape) > 0.005
    assert np.std(nmode.cp_als(measured, 4, mask=observed).to_dense() - x) < 0.01


def test_one_hole_changes_next_to_nothing(rng):
    x = low_rank(rng, (30, 25, 20), 3, 1.0)
    whole = nmode.cp_als(x, 3)
    x[0, 0, 0] = np.nan
    np.testing.assert_allclose(nmode.cp_als(x, 3).weights, whole.weights, rtol=2e-3)


@pytest.mark.parametrize("draw", ["random", "standard_normal"])
@pytest.mark.parametrize("seed", range(4))
def test_scarce_exact_data_is_completed_exactly(seed, draw):
    rng = np.random.default_rng(seed)
    x = cp_dense([getattr(rng, draw)((size, 2)) for size in (30, 25, 20)])
    model = nmode.cp_als(x, 2, mask=rng.random(x.shape) < 0.04)
    assert true_error(x, model) < 1e-10
    assert model.info.ridge == 0


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_large_mean_hides_no_component(rng, dtype):
    signal = low_rank(rng, (30, 25, 20), 3)
    x = signal / signal.std() + 1e4
    measured, observed = x + 0.05 * rng.standard_normal(x.shape), rng.random(x.shape) > 0.5
    model = nmode.cp_als(measured.astype(dtype), 4, mask=observed)
    assert np.std(model.to_dense() - x) < 0.02


@pytest.mark.parametrize(("seed", "share"), [(1, 0.5), (3, 0.8)])
def test_a_large_mean_grows_no_spike_in_the_holes(seed, share):
    rng = np.random.default_rng(seed)
    signal = cp_dense([rng.standard_normal((size, 2)) for size in (30, 25, 20)])
    x, observed = signal / signal.std() + 1e4, rng.random(signal.shape) >= share
    model = nmode.cp_als(x + 0.01 * rng.standard_normal(x.shape), 3, mask=observed)
    assert np.std(model.to_dense() - x) < 0.01


@pytest.mark.parametrize("share", [0, 0.3])
@pytest.mark.parametrize("weights", [(1, 1, 1e-5), (1, 1e-3, 1e-6)])
def test_very_weak_components_are_found(rng, weights, share):
    x = cp_dense([rng.random((size, 3)) for size in (14, 12, 11)], np.array(weights))
    assert true_error(x, nmode.cp_als(x, 3, mask=rng.random(x.shape) >= share)) < 1e-11


def test_new_slices_with_few_entries_get_scores_of_the_usual_size(on, rng):
    truth = measurements.positive_model((60, 8, 9), 4, rng)
    x = measurements.noisy(truth, 0.3, rng)
    model = nmode.cp_als(on(x[:40]), 4, nonnegative=[1, 2])
    observed = np.zeros((20, 8, 9), dtype=bool)
    observed[:, :2, :2] = True  # as many entries as components
    scores = on.numpy(model.transform(on(x[40:]), mask=observed))
    filled = nmode.CPTensor(host(model).weights, [scores, *host(model).factors[1:]])
    of_mean = np.linalg.norm(x[40:] - x[:40].mean(axis=0))
    assert np.linalg.norm(x[40:] - filled.to_dense()) < of_mean


@pytest.mark.parametrize("noise", [0, 0.05])
@pytest.mark.parametrize("init", ["auto", "random"])
def test_a_diverging_fit_returns_bounded_components(on_native, rng, noise, init):
    x = border_tensor(rng, noise)
    with pytest.warns(nmode.DegeneracyWarning, match="may not exist"):
        model = nmode.cp_als(on_native(x), 2, init=init)
    assert model.info.converged
    assert host(model).weights[0] < 10 * np.linalg.norm(x)
    assert model.info.error < noise + 0.01  # the infimum is at most the noise


@pytest.mark.parametrize("seed", [3, 5])
@pytest.mark.filterwarnings("ignore::nmode.DegeneracyWarning")
def test_steps_that_rounding_rejects_do_not_end_a_diverging_fit(seed):
    x = border_tensor(np.random.default_rng(seed), 0)
    assert nmode.cp_als(x, 2).weights[0] < 10 * np.linalg.norm(x)


@pytest.mark.filterwarnings("ignore::nmode.DegeneracyWarning")
@pytest.mark.parametrize("cosine", [0.9, 0.999])
def test_a_finite_optimum_is_returned_however_its_components_cancel(rng, cosine):
    mix = np.array([[1, cosine], [0, np.sqrt(1 - cosine**2)]])
    factors = [np.linalg.qr(rng.standard_normal((size, 2)))[0] @ mix for size in (7, 6, 5)]
    x = cp_dense(factors, np.array([1.0, -1.0]))
    model = nmode.cp_als(x, 2)
    np.testing.assert_allclose(model.weights, 1, rtol=1e-6)
    assert model.info.ridge == 0


def test_complete_data_gets_the_least_squares_fit(on, rng):
    x = collinear(rng, (12, 11, 10), 3, 0.5, 0.1)
    model, plain = nmode.cp_als(on(x), 3), nmode.cp_als(x, 3, starts=1, ridge=0)
    assert (model.info.ridge, plain.info.starts) == (0, 1)
    assert model.info.starts >= model.info.starts_at_best > 1
    on.assert_close(model.to_dense(), dense(plain), 1e-4)


def test_sparse_blocks_get_the_error_of_their_dense_form(rng):
    factors = [rng.random((size, 8)) * (rng.random((size, 8)) < 0.12) for size in (60, 50, 40)]
    x = cp_dense(factors)
    x *= 1 + 0.1 * rng.standard_normal(x.shape)
    sparse = nmode.SparseTensor(np.nonzero(x), x[x != 0], x.shape)
    planted = nmode.cp_als(x, 8, init=(None, factors)).info.error
    assert nmode.cp_als(sparse, 8).info.error < 1.001 * planted


@pytest.mark.filterwarnings("ignore::nmode.DegeneracyWarning")
@pytest.mark.parametrize(
    ("name", "rank", "nonnegative", "best"),  # the best of 30 plain fits from random starts
    [("amino", 5, False, 0.01723), ("sugar", 4, True, 0.03429), ("dorrit_raw", 4, False, 0.0522)],
)
def test_real_data_reaches_its_best_minimum(data_dir, name, rank, nonnegative, best):
    x = measurements.real_set(data_dir / "dense", name)
    assert nmode.cp_als(x, rank, nonnegative=nonnegative).info.error < 1.002 * best


@pytest.mark.parametrize("case", ["holes", "complex", "batch", "non-negative", "divergence"])
def test_the_gradient_follows_the_chosen_ridge(on_torch, rng, case):
    dtype = complex if case == "complex" else float
    x = (
        border_tensor(rng, 0.01)
        if case == "divergence"
        else low_rank(rng, (6, 5, 4), 2, 0.4, dtype)
    )
    x = np.stack([x, 3 * x + 1]) if case == "batch" else np.abs(x) if case == "non-negative" else x
    observed = (rng.random(x.shape) > 0.3) | (case == "divergence")
    options = {"batch_dims": x.ndim - 3, "nonnegative": case == "non-negative", "mask": observed}
    options["tol"] = None if case == "divergence" else 1e-15
    direction, probe = normal(rng, (2, *x.shape), dtype)
    data = on_torch(x).requires_grad_()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", nmode.DegeneracyWarning)
        model = nmode.cp_als(data, 2, **options)
        ahead, behind = (
            on_torch.numpy(
                nmode.cp_als(on_torch(x + step * direction).requires_grad_(), 2, **options)
                .to_dense()
                .detach()
            )
            for step in (1e-4, -1e-4)
        )
    assert np.all(model.info.ridge > 0)
    (model.to_dense() * on_torch(probe).conj()).real.sum().backward()
    found = np.vdot(on_torch.numpy(data.grad), direction).real
    assert found == pytest.approx(np.vdot(probe, ahead - behind).real / 2e-4, rel=2e-3)


@pytest.mark.parametrize(
    ("fit", "options"),
    [(nmode.cp_als, {}), (nmode.cp_als, {"starts": 3}), (nmode.hooi, {"init": "random"})],
)
def test_ctrl_c_keeps_the_model_so_far(on, rng, monkeypatch, fit, options):
    x, reports = rng.standard_normal((8, 7, 6)), []

    def interrupt(bar, steps=0, note=""):
        reports.extend([note] * (bar._name == fit.__name__ and steps > 0))
        if len(reports) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr("nmode.progress.Progress.update", interrupt)
    with pytest.raises(KeyboardInterrupt) as caught:
        fit(on(x), 4, tol=0, **options)
    model = caught.value.model
    assert model.info.error == pytest.approx(true_error(x, model))
    assert model.info.error < 0.9
    assert ".model" in caught.value.__notes__[0]


def test_options_take_the_names_of_modes(rng):
    xarray = pytest.importorskip("xarray")
    x = xarray.DataArray(np.abs(low_rank(rng, (6, 5, 4), 2)), dims=("sample", "band", "time"))
    model = nmode.cp_als(x, 1, nonnegative=["time", 0])
    assert model.info.nonnegative == (0, 2)
    assert nmode.cp_als(x, 1, init=model, fixed_modes="band").info.fixed_modes == (1,)
    assert nmode.select_rank(x, [1], nonnegative="band").model.info.nonnegative == (1,)


@pytest.mark.parametrize("lengths", [(1, 1, 0.01), (1000, 1, 1)])
@pytest.mark.parametrize("fixed_modes", [[1], [1, 2]])
def test_the_lengths_of_fixed_columns_do_not_matter(rng, lengths, fixed_modes):
    a, b, c = (rng.random((size, 3)) for size in (10, 40, 20))
    x, start = cp_dense([a, b, c]), (None, [np.ones_like(a), b * lengths, c])
    options = {"init": start, "fixed_modes": fixed_modes, "mask": rng.random(x.shape) > 0.1}
    assert true_error(x, nmode.cp_als(x, 3, **options)) < 1e-10


@pytest.mark.parametrize("kind", ["cold", "several", "with a zero weight"])
@pytest.mark.parametrize("seed", range(3))
def test_the_ridge_takes_no_component_from_a_given_start(kind, seed):
    rng, weights = np.random.default_rng(seed), np.array([1, 0.5, 0.2])
    factors = [rng.standard_normal((20, 3)) for _ in range(3)]
    x, start = cp_dense(factors, weights), (None, list(rng.random((3, 20, 3))))
    start = (weights * [1, 1, 0], factors) if kind == "with a zero weight" else start
    options = {"starts": 3 if kind == "several" else 1, "mask": rng.random(x.shape) > 0.5}
    assert true_error(x, nmode.cp_als(x, 3, init=start, **options)) < 1e-10


@pytest.mark.filterwarnings("ignore::nmode.DegeneracyWarning")
def test_a_hole_in_one_tensor_leaves_the_others_of_its_batch_their_starts(rng):
    x = rng.random((4, 10, 9, 8))
    x[0, 0, 0, 0] = np.nan
    starts = [nmode.cp_als(tensor, 3).info.history[0] for tensor in x]
    np.testing.assert_allclose(nmode.cp_als(x, 3, batch_dims=1).info.history[0], starts, rtol=1e-5)


@pytest.mark.filterwarnings("ignore:nothing is observed")
def test_three_entries_a_row_predict_better_than_their_mean(rng):
    truth = measurements.positive_model((1500, 60, 20), 3, rng)
    seen, hidden = np.stack([rng.integers(size, size=(2, 4500)) for size in truth.shape], axis=1)
    x = nmode.SparseTensor(
        seen, truth.entries(seen), truth.shape, fill_value=np.nan, repeated="mean"
    )
    expected = truth.entries(hidden)
    assert np.std(nmode.cp_als(x, 2).entries(hidden) - expected) < np.std(expected)


def test_a_model_that_the_ridge_has_emptied_is_no_surprise(rng):
    x = np.where(rng.random((20, 20, 20)) < 0.5, rng.choice([-1.0, 1.0], (20, 20, 20)), np.nan)
    with pytest.warns(UserWarning, match="ridge=0"):
        assert not nmode.cp_als(x, 1).weights.any()


def test_ctrl_c_in_a_race_on_the_data_keeps_a_start(on, rng, monkeypatch):
    x, observed, notes = low_rank(rng, (8, 7, 6), 2), rng.random((8, 7, 6)) > 0.2, []

    def interrupt(bar, steps=0, note=""):
        notes.append(note)
        if notes.count("finding a start") == 8:
            raise KeyboardInterrupt

    monkeypatch.setattr("nmode.progress.Progress.update", interrupt)
    with pytest.raises(KeyboardInterrupt) as caught:
        nmode.cp_als(on(x), 2, mask=observed)
    model = caught.value.model
    assert (model.rank, model.info.converged) == (2, False)
    assert model.info.error == pytest.approx(true_error(x, model, observed))
    assert model.info.error < 0.9


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
@pytest.mark.parametrize("seed", range(12))
def test_the_best_single_component_is_found_with_or_without_a_race(seed, dtype):
    rng = np.random.default_rng(seed)
    shape = (5, 4, 6, 3)[: 3 + seed % 2]
    x = low_rank(rng, shape, 1, 0.4 + 0.1 * seed, dtype)
    plain = nmode.cp_als(x, 1, init="random", starts=50, accelerate=False)
    info = nmode.cp_als(x, 1).info
    assert info.error <= plain.info.error * (1 + 1e-6)
    assert info.route == "race" or info.error**2 <= 1 / 3


@pytest.mark.parametrize(("second", "route"), [(0.65, "auto"), (0.75, "race"), (0.99, "race")])
def test_only_a_component_with_two_thirds_of_the_squares_needs_no_race(rng, second, route):
    factors = [np.linalg.qr(normal(rng, (size, 2)))[0] for size in (7, 6, 5)]
    model = nmode.cp_als(cp_dense(factors, np.array([1, second])), 1)
    assert model.info.route == route
    assert model.weights[0] == pytest.approx(1)
