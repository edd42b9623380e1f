"""What `hooi` and `transform` predict in the holes."""

import numpy as np
import pytest

import nmode
from benchmarks import measurements
from tests.reference import cp_dense, low_rank, normal, relative_error
from tests.tucker.helpers import checked_error, tucker_tensor, unfolded

SHAPE = (30, 26, 22)


def observed(kind, rng, shape=SHAPE):
    i, j, k = np.indices(shape)
    return {
        "random": rng.random(shape) > 0.9,
        "fibers": np.broadcast_to(rng.random((*shape[:2], 1)) > 0.6, shape),
        "block": (i < 0.4 * shape[0]) | (j < 0.4 * shape[1]),
        "dropout": k < rng.integers(5, shape[2] + 3, (shape[0], 1, 1)),
        "bands": (j > 0.6 * k - 1) & (abs(j - k - 14) > 1),
    }[kind]


def noisy(rng, truth, level=0.1):
    return truth + level * truth.std() * rng.standard_normal(truth.shape)


@pytest.mark.parametrize("kind", ["random", "fibers", "block", "dropout", "bands"])
def test_ranks_above_the_true_ones_fill_holes_within_the_noise(rng, kind):
    truth = tucker_tensor(rng, SHAPE, (3, 3, 3))
    x, seen = noisy(rng, truth), observed(kind, rng)
    model = nmode.hooi(x, 5, mask=seen)
    assert relative_error(truth, model.to_dense(), ~seen) < 0.06
    assert model.info.error == pytest.approx(relative_error(x, model.to_dense(), seen))


@pytest.mark.parametrize("kind", ["fibers", "block", "bands"])
@pytest.mark.parametrize("mean", [0, 1e4])
def test_exact_data_is_completed_exactly(rng, kind, mean):
    x, seen = low_rank(rng, SHAPE, 3), observed(kind, rng)
    model = nmode.hooi(x + mean, 3 + bool(mean), mask=seen)
    assert relative_error(x, model.to_dense() - mean) < 1e-8


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("draw", ["standard_normal", "random"])
def test_four_entries_for_each_unknown_are_enough(seed, draw):
    rng = np.random.default_rng(seed)
    x = cp_dense([getattr(rng, draw)((size, 2)) for size in (30, 25, 20)])
    model = nmode.hooi(x, 2, mask=rng.random(x.shape) < 0.04, tol=0, max_iter=100)
    assert relative_error(x, model.to_dense()) < 1e-4


@pytest.mark.parametrize(("rank", "share"), [(3, 0.6), (3, 0.9), (6, 0.6)])
def test_real_holes_are_filled_as_well_as_by_tensorly_and_beat_the_mean(rng, rank, share):
    tensorly = pytest.importorskip("tensorly")
    from tensorly.datasets import load_covid19_serology
    from tensorly.decomposition import tucker

    with tensorly.backend_context("numpy"):
        x = np.array(load_covid19_serology().tensor[::2])
        x -= x.mean(axis=0)
        seen = rng.random(x.shape) > share
        seen[:, 0, 0] = True
        peer = tensorly.tucker_to_tensor(tucker(x * seen, [rank] * 3, mask=seen, random_state=0))
    filled = nmode.hooi(x, rank, mask=seen).to_dense()
    assert relative_error(x, filled, ~seen) < min(1.15 * relative_error(x, peer, ~seen), 0.8)
    assert np.abs(filled).max() < 1.5 * np.abs(x).max()


@pytest.mark.parametrize("kind", ["fibers", "block", "dropout"])
def test_white_noise_is_filled_as_well_as_by_least_squares_from_the_truth(rng, kind):
    truth = tucker_tensor(rng, SHAPE, (3, 3, 3))
    x, seen = noisy(rng, truth, 0.5), observed(kind, rng)
    best = nmode.hooi(x, mask=seen, init=nmode.hosvd(truth, 3), shrinkage=0).to_dense()
    filled = nmode.hooi(x, 3, mask=seen).to_dense()
    assert relative_error(truth, filled, ~seen) < 1.15 * relative_error(truth, best, ~seen)


def test_bands_do_not_lead_the_start_astray():
    rng = np.random.default_rng(21050)  # a draw on which one way of growing the ranks fails
    factors = [rng.normal(size=(size, 3)) for size in (50, 45, 40)]
    truth = nmode.TuckerTensor(rng.normal(size=(3, 3, 3)), factors).to_dense()
    _, j, k = np.indices(truth.shape)
    seen = (2 * (j / 45 - k / 40) + rng.random()) % 1 >= 0.6
    assert relative_error(truth, nmode.hooi(noisy(rng, truth), 3, mask=seen).to_dense()) < 0.03


def traffic(rng, size=20, hours=100):
    """Routes of very unequal volume, far from low rank, that all follow nearly the same day."""
    volumes = np.outer(*rng.lognormal(0, 0.7, (2, size))) * rng.lognormal(0, 0.7, (size, size))
    return rng.poisson(volumes[..., None] * (2 + np.sin(np.arange(hours) / 4))) * 1.0


@pytest.mark.parametrize("init", ["auto", "random"])
@pytest.mark.parametrize("seed", range(3))
def test_missing_time_series_are_filled_better_than_by_zeros(seed, init):
    x = traffic(rng := np.random.default_rng(seed))
    seen = observed("fibers", rng, x.shape)
    assert relative_error(x, nmode.hooi(x, 4, mask=seen, init=init).to_dense(), ~seen) < 0.95


@pytest.mark.parametrize("strength", [1, 3])
def test_the_fit_minimizes_the_objective_in_the_manual(on_native, rng, strength):
    x = tucker_tensor(rng, (10, 9, 8), (2, 2, 2), 0.3, np.complex128)
    seen = rng.random(x.shape) > 0.5

    def objective(dense):
        squares, share = np.sum(abs(x - dense)[seen] ** 2), seen.mean()
        total = np.log(squares)
        for mode, size in enumerate(x.shape):
            c = strength * (1 - share) * (size + 9) / (seen.sum() - 81)  # its unknowns
            values = np.linalg.svd(unfolded(dense, mode), compute_uv=False)[:3]
            total += c * np.log(values**2 + 0.3 * c * squares / share).sum()
        return total

    model = nmode.hooi(on_native(x), 3, mask=seen, shrinkage=strength, tol=0, max_iter=150)
    checked_error(on_native, model, x, seen)
    arrays = [on_native.numpy(a) for a in (model.core, *model.factors)]
    pushes = [1e-5 * abs(a).max() * normal(rng, a.shape, a.dtype) for a in arrays]

    def pushed(sign):
        core, *factors = (a + sign * push for a, push in zip(arrays, pushes, strict=True))
        return objective(nmode.TuckerTensor(core, factors).to_dense())

    assert min(pushed(1), pushed(-1)) > pushed(0)


def test_one_hole_brings_next_to_no_shrinkage(rng):
    x = tucker_tensor(rng, SHAPE, (4, 4, 4), noise=0.5, decay=0.7)
    x[1, 2, 3] = np.nan
    filled = nmode.hooi(x, 4, tol=1e-10).to_dense()
    complete = np.where(np.isnan(x), filled, x)
    assert relative_error(nmode.hooi(complete, 4, tol=1e-10).to_dense(), filled) < 1e-4


def test_sparse_data_and_batches_get_the_same_fills(on_native, rng):
    x = noisy(rng, tucker_tensor(rng, (16, 14, 12), (2, 2, 2)))
    masks = np.stack([observed("block", rng, x.shape), rng.random(x.shape) > 0.01])
    options = {"tol": 0, "max_iter": 10}
    batch = nmode.hooi(on_native(np.where(masks, x, np.nan)), 2, batch_dims=1, **options)
    for item, seen in enumerate(masks):
        coords, values = on_native(np.stack(np.nonzero(seen))), on_native(x[seen])
        sparse = nmode.SparseTensor(coords, values, x.shape, fill_value=np.nan)
        expected = nmode.hooi(x, 2, mask=seen, **options).to_dense()
        on_native.assert_close(nmode.hooi(sparse, 2, **options).to_dense(), expected, rtol=1e-5)
        on_native.assert_close(batch[item], expected, rtol=1e-5)


def test_a_target_below_the_noise_is_met(rng):
    x = tucker_tensor(rng, (8, 7, 6), (2, 2, 2), noise=0.3)
    seen = rng.random(x.shape) > 0.5
    model = nmode.hooi(x, max_error=0.1, mask=seen, tol=1e-3)
    assert relative_error(x, model.to_dense(), seen) <= 0.1


def test_a_model_without_factors_keeps_the_observed_entries(rng):
    x, seen = normal(rng, (6, 5)), rng.random((6, 5)) > 0.2
    np.testing.assert_allclose(nmode.hooi(x, (None, None), mask=seen).to_dense(), x * seen)


def test_a_negative_shrinkage_is_refused():
    with pytest.raises(ValueError, match="shrinkage"):
        nmode.hooi(np.ones((3, 3)), 1, shrinkage=-1)


def test_new_slices_with_few_entries_are_not_fitted_to_their_noise(on, rng):
    truth = tucker_tensor(rng, (80, 9, 8), (3, 3, 3))
    x, seen = noisy(rng, truth, 0.3), np.zeros((40, 9, 8), dtype=bool)
    seen[1:, :3, :2], seen[0] = True, True
    model = nmode.hooi(x[:40], 5)
    rows = on.numpy(model.transform(on(x[40:]), mask=seen))
    filled = nmode.TuckerTensor(model.core, [rows, *model.factors[1:]]).to_dense()
    assert relative_error(truth[40:], filled, ~seen) < 0.8
    design = unfolded(nmode.TuckerTensor(model.core, [None, *model.factors[1:]]).to_dense(), 0)
    np.testing.assert_allclose(rows[0], np.linalg.lstsq(design.T, x[40].ravel())[0], atol=1e-10)


def test_new_slices_of_exact_data_get_their_exact_rows(on, rng):
    x = np.stack([tucker_tensor(rng, (9, 8, 7), (2, 2, 2)) for _ in range(2)])
    model = nmode.hosvd(x, 2, batch_dims=1)
    on.assert_close(model.transform(on(x), mask=rng.random(x.shape) > 0.7), model.factors[0])


@pytest.mark.parametrize("units", [1e-6, 0.01, 100])
def test_a_start_in_other_units_does_not_stay_in_the_holes(on, rng, units):
    truth = nmode.CPTensor(None, [rng.random((size, 2)) for size in (6, 7, 5)])
    x, observed = units * truth.to_dense(), rng.random(truth.shape) > 0.2
    model = nmode.hooi(on(x), 2, mask=observed, init=truth)
    np.testing.assert_allclose(on.numpy(model.to_dense()), x, atol=1e-3 * units)


def test_a_few_missing_time_series_of_real_counts_are_filled_better_than_by_zeros(data_dir):
    x = measurements.real_set(data_dir / "dense", "nyc_taxi")[:, :, :300]
    hidden = measurements.holes("fibers 2", x.shape, 0.03, np.random.default_rng(2))
    fills = nmode.hooi(x, 5, mask=~hidden).to_dense()[hidden]
    assert np.linalg.norm(fills - x[hidden]) < np.linalg.norm(x[hidden])
