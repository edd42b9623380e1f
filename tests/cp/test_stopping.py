import numpy as np
import pytest

import nmode
from tests.cp.helpers import collinear, dense, true_error
from tests.reference import cp_dense, low_rank


@pytest.fixture
def x(rng):
    return low_rank(rng, (8, 7, 6), 3, 0.1)


def test_max_iter_warns_at_the_callers_line(on, x):
    with pytest.warns(nmode.ConvergenceWarning, match="max_iter=2") as caught:
        model = nmode.cp_als(on(x), 3, max_iter=2)
    assert caught[0].filename == __file__
    assert (model.info.converged, model.info.iterations) == (False, 2)


@pytest.mark.parametrize("accelerate", [True, False])
def test_tol_zero_runs_every_sweep(on, rng, accelerate):
    x = low_rank(rng, (5, 4, 3), 1)
    model = nmode.cp_als(on(x), 1, tol=0, max_iter=13, accelerate=accelerate)
    assert len(model.info.history) == model.info.iterations == 13


def test_a_callback_stops_the_fit(on, x):
    model = nmode.cp_als(on(x), 3, callback=lambda model: model.info.iterations == 3)
    assert (model.info.converged, model.info.iterations) == (False, 3)


def test_no_sweep_gives_the_start_back(on, rng, x):
    start = nmode.CPTensor(on(rng.random(3)), [on(rng.random((n, 3))) for n in x.shape])
    model = nmode.cp_als(on(x), 3, init=start, max_iter=0)
    np.testing.assert_array_equal(on.numpy(model.factors[1]), on.numpy(start.factors[1]))
    np.testing.assert_array_equal(dense(model), dense(start))
    assert model.info.error == pytest.approx(true_error(x, start))


@pytest.mark.parametrize("options", [{}, {"nonnegative": True}, {"ridge": 0.5}])
def test_a_warm_start_costs_a_sweep_or_two(x, options):
    x = np.abs(x)
    first = nmode.cp_als(x, 2, **options)
    assert nmode.cp_als(x, 2, init=first, **options).info.iterations <= 2


def test_progress(x, capsys):
    nmode.cp_als(x, 3)
    assert capsys.readouterr() == ("", "")
    nmode.cp_als(x, 3, progress=True)
    assert "cp_als" in capsys.readouterr().err


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("shape", "rank"), [((20, 22, 18), 5), ((20, 22, 18), 9), ((9, 8, 7, 6), 4)]
)
def test_a_swamp_is_crossed_and_the_error_never_rises(on, rng, shape, rank, dtype):
    x = collinear(rng, shape, rank, 0.9, 0.005).astype(dtype)
    model = nmode.cp_als(on(x), rank, init="random")
    assert model.info.error < 0.005
    assert model.info.iterations < 100
    assert model.info.error == pytest.approx(true_error(x, model), rel=1e-4)
    assert np.diff(model.info.history).max() <= 0


@pytest.mark.parametrize(
    ("shape", "noise"), [((110, 100, 120), 0), ((110, 100, 120), 0.02), ((140, 130, 120), 0.02)]
)
def test_a_fit_through_a_core_reports_errors_on_the_data(on_native, rng, shape, noise):
    x = collinear(rng, shape, 5, 0.7, noise)
    errors = []
    model = nmode.cp_als(
        on_native(x), 5, callback=lambda now: errors.append((now.info.error, true_error(x, now)))
    )
    np.testing.assert_allclose(*np.transpose(errors), rtol=1e-3, atol=1e-7)
    assert np.diff(model.info.history).max() <= 0
    assert model.info.error < max(noise, 1e-13)


@pytest.mark.parametrize("seed", range(5))
def test_amino_acids(on_native, data_dir, seed):
    data = np.load(data_dir / "dense/amino.npz")
    model = nmode.cp_als(on_native(data["X"]), 3, seed=seed)
    assert 100 * (1 - model.info.error**2) == pytest.approx(99.937, abs=5e-4)
    correlations = np.corrcoef(on_native.numpy(model.factors[0]).T, data["concentrations"].T)
    assert correlations[:3, 3:].max(axis=0).min() > 0.998


def test_the_default_start_finds_all_of_several_equal_components():
    for seed in range(12):
        rng = np.random.default_rng(seed)
        factors = [np.linalg.qr(rng.standard_normal((size, 10)))[0] for size in (30, 32, 34)]
        assert nmode.cp_als(cp_dense(factors), 10).info.error < 1e-12


def test_scale_does_not_drift_until_single_precision_overflows(data_dir):
    x = np.load(data_dir / "dense/amino.npz")["X"].astype(np.float32)
    assert nmode.cp_als(x, 3, init="random", seed=21).info.error == pytest.approx(0.0250485, 1e-3)


@pytest.mark.parametrize("seed", range(6))
def test_the_default_start_finds_weak_components(seed):
    rng = np.random.default_rng(seed)
    x = cp_dense([rng.standard_normal((size, 3)) for size in (10, 9, 8)], np.array([1, 1e-2, 1e-4]))
    assert nmode.cp_als(x, 3).info.error < 1e-13


def test_a_zero_column_of_the_start_revives(on, rng):
    start = [rng.random((size, 2)) * [1, 0] for size in (8, 7, 6)]
    assert nmode.cp_als(on(low_rank(rng, (8, 7, 6), 2)), 2, init=(None, start)).info.error < 1e-12


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("seed", range(6))
def test_spare_components_do_not_cancel(seed, dtype):
    rng = np.random.default_rng(seed)
    x = cp_dense([rng.random((size, 2)) for size in (8, 7, 6)]).astype(dtype)
    assert nmode.cp_als(x, 4).info.error < 200 * np.finfo(dtype).eps


@pytest.mark.parametrize(
    ("shape", "rank", "cosine", "noise"),
    [
        ((20, 22, 18), 4, 0.98, 1e-3),
        ((12, 13, 14), 3, 0.99, 3e-4),
        ((140, 130, 120), 5, 0.99, 5e-4),
    ],
)
def test_single_precision_does_not_stop_on_a_saddle(on_native, rng, shape, rank, cosine, noise):
    x = on_native(collinear(rng, shape, rank, cosine, noise).astype(np.float32))
    for seed in range(6):
        model = nmode.cp_als(x, rank, init="random", seed=seed)
        assert model.info.error < 1.01 * noise  # the error of the planted model
        assert (model.dtype, model.info.converged) == (x.dtype, True)


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
@pytest.mark.parametrize("options", [{}, {"ridge": 1e-6}, {"starts": 2}, {"accelerate": False}])
def test_a_stage_in_double_precision_shows_only_in_the_error(on, rng, dtype, options):
    x, seen = collinear(rng, (7, 6, 5), 2, 0.7, 1e-3).astype(dtype), set()
    observed = rng.random(x.shape) > 0.1
    data = on(np.where(observed, x, np.nan).astype(dtype))
    model = nmode.cp_als(data, 2, callback=lambda now: seen.add(now.dtype), **options)
    assert seen == {model.dtype} == {data.dtype}
    assert model.info.error == pytest.approx(true_error(x, model, observed), rel=1e-3)
    assert model.info.error < 1.1e-3


def test_only_the_tensors_that_need_double_precision_go_on_in_it(rng):
    x = np.stack([collinear(rng, (9, 8, 7), 2, 0, noise) for noise in (0.1, 1e-3, 0.1, 0.1)])
    x = x.astype(np.float32)
    together = nmode.cp_als(x, 2, batch_dims=1)
    assert together.info.converged.all()
    for n, tensor in enumerate(x):
        np.testing.assert_allclose(dense(together)[n], dense(nmode.cp_als(tensor, 2)), atol=1e-4)


@pytest.mark.parametrize(("shape", "rank", "seed"), [((20, 20, 20), 5, 2), ((30, 30, 30), 3, 2)])
def test_the_gradient_of_a_slow_fit_in_single_precision(on_torch, shape, rank, seed):
    """On pure noise, against central differences of fits that are run to the end in double."""
    x, direction, probe = np.random.default_rng(seed).standard_normal((3, *shape), np.float32)
    data = on_torch(x).requires_grad_()
    model = nmode.cp_als(data, rank)
    (model.to_dense() * on_torch(probe)).sum().backward()
    options = {"init": model.to("numpy"), "tol": 0, "max_iter": 600}
    ahead, behind = (
        dense(nmode.cp_als(x + np.float64(step) * direction, rank, **options))
        for step in (1e-4, -1e-4)
    )
    change = (ahead - behind) / 2e-4
    found = np.vdot(on_torch.numpy(data.grad), direction)
    assert abs(found - np.vdot(probe, change)) < 2e-3 * np.linalg.norm(change)


@pytest.mark.parametrize("seed", range(3))
def test_the_core_keeps_a_weak_component_under_heavy_noise(seed):
    rng, shape = np.random.default_rng(seed), (140, 130, 120)
    factors = [np.linalg.qr(rng.standard_normal((size, 2)))[0] for size in shape]
    x = cp_dense(factors, np.array([1, 0.03])) + rng.standard_normal(shape) / np.prod(shape) ** 0.5
    found = nmode.cp_als(x, 3, tol=1e-6).factors[0]
    assert np.abs(factors[0][:, 1] @ found).max() > 0.9
