"""Completion by trains and rings, judged at the holes."""

import warnings

import numpy as np
import pytest

import nmode
from tests.reference import normal
from tests.tt.helpers import dense, distance, random_cores, smooth, textbook


def planted(rng, shape, rank, share, noise=0.0, outer=1, dtype=np.float64):
    true = dense(random_cores(rng, shape, rank, outer, dtype))
    true = true / true.std()
    seen = rng.random(shape) < share
    return true, np.where(seen, true + noise * normal(rng, shape, dtype), np.nan).astype(dtype)


@pytest.mark.parametrize(
    ("dtype", "outer"), [(np.float32, 1), (np.complex128, 1), (np.complex128, 2)]
)
def test_exact_data_is_completed_exactly(on, rng, dtype, outer):
    true, x = planted(rng, (8, 9, 8), 2, 0.7, outer=outer, dtype=dtype)
    model = nmode.tt_als(on(np.asfortranarray(x)), 2, ring=outer > 1, starts=1)
    assert (model.dtype, model.device, model.outer_rank) == (on(x).dtype, on.device, outer)
    assert distance(true, dense(model)) < (1e-5 if dtype == np.float32 else 1e-11)
    assert (model.info.converged, model.info.missing) == (True, np.isnan(x).sum())


@pytest.mark.parametrize(("shape", "share", "rank"), [((10,) * 4, 0.06, 2), ((8,) * 4, 0.25, 4)])
def test_few_entries_or_too_high_ranks_are_still_exact(rng, shape, share, rank):
    true, x = planted(rng, shape, 2, share)
    assert distance(true, dense(nmode.tt_als(x, rank))) < 1e-9


@pytest.mark.parametrize("holes", ["random", "fibers", "block"])
def test_noise_is_not_fitted_into_the_holes(rng, holes):
    true, x = planted(rng, (14, 12, 10, 8), 3, 0.15 if holes == "random" else 1, noise=0.1)
    if holes == "fibers":
        x[rng.random((14, 12, 10)) < 0.6] = np.nan
    if holes == "block":
        x[:7, :6] = np.nan
    model, absent = nmode.tt_als(x, 5), np.isnan(x)
    assert distance(true[absent], dense(model)[absent]) < 0.06
    assert model.info.error == pytest.approx(distance(x[~absent], dense(model)[~absent]))
    assert model.info.history[-1] == model.info.error


def test_real_data_is_filled_better_than_by_its_mean_or_without_the_ridge(data_dir, rng):
    x = max(np.load(data_dir / "dense/covid_serology.npz").values(), key=np.size)[:120]
    seen = np.broadcast_to(rng.random((120, 1, x.shape[2])) < 0.5, x.shape)
    with warnings.catch_warnings(action="ignore"):
        models = [nmode.tt_als(x, 4, mask=seen, shrinkage=s, max_iter=40) for s in (1, 0)]
    ours, plain = (distance(x[~seen], dense(model)[~seen]) for model in models)
    assert ours < min(plain / 2, distance(x[~seen], x[seen].mean()))


def test_complete_data_is_fitted_no_worse_than_by_the_tt_svd(rng):
    x = rng.standard_normal((6, 5, 4, 5))
    assert nmode.tt_als(x, 3).info.error < textbook(x, 3)[1]


def test_sparse_observations_give_the_fit_of_the_dense_ones(on, rng):
    _, x = planted(rng, (6, 7, 5), 2, 0.6, noise=0.05)
    coords = np.array(np.nonzero(~np.isnan(x)))
    sparse = nmode.SparseTensor(on(coords), on(x[tuple(coords)]), x.shape, fill_value=np.nan)
    on.assert_close(nmode.tt_als(sparse, 2).to_dense(), dense(nmode.tt_als(x, 2)), 1e-4)


def test_a_function_of_more_modes_than_an_array_can_have(rng, monkeypatch):
    monkeypatch.setattr("nmode.tt.als._LEAST_SAMPLE", 0)
    monkeypatch.setattr("nmode.tt.als._SAMPLE", 4)
    coords, new = rng.integers(2, size=(2, 70, 800))
    x = nmode.SparseTensor(coords, 1.02 ** coords.sum(axis=0), (2,) * 70, fill_value=np.nan)
    model = nmode.tt_als(x, 1, tol=1e-2, starts=2)
    assert distance(1.02 ** new.sum(axis=0), model.entries(new)) < 1e-8


def test_options(rng):
    _, x = planted(rng, (6, 7, 5), 2, 0.6, noise=0.05)
    best = nmode.tt_als(x, 2, starts=4)
    assert (best.info.starts, best.info.starts_at_best >= 2) == (4, True)
    with pytest.warns(nmode.ConvergenceWarning, match="max_iter=2"):
        short = nmode.tt_als(x, 2, max_iter=2)
    assert (short.info.converged, short.info.iterations) == (False, 2)
    assert nmode.tt_als(x, init=short).info.error == pytest.approx(best.info.error, rel=1e-3)
    assert distance(dense(short), dense(nmode.tt_als(x, init=short, max_iter=0))) < 1e-12
    assert nmode.tt_als(x, 2, tol=0, max_iter=35, starts=1).info.iterations == 35
    stopped = nmode.tt_als(x, 2, callback=lambda model: model.info.iterations == 3)
    assert (stopped.info.iterations, stopped.info.converged) == (3, False)
    a, b = (nmode.tt_als(x, 2, init="random", seed=n, max_iter=0) for n in (1, 2))
    assert distance(dense(a), dense(b)) > 0.1


def test_an_interrupt_carries_the_model(rng):
    def interrupt(model):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as caught:
        nmode.tt_als(smooth((4, 5, 6)), 2, callback=interrupt)
    assert caught.value.model.ranks == (2, 2)


@pytest.mark.parametrize("scale", [0, 1e-200, 1e200])
def test_extreme_scales_and_empty_slices(scale):
    x = np.indices((5, 4, 6)).sum(axis=0) * float(scale)
    holed = x.copy()
    holed[2] = holed[0, 1, 3] = np.nan
    with pytest.warns(UserWarning, match="slice 2 of mode 0"):
        model = nmode.tt_als(holed, 2)
    x[2] = 0
    np.testing.assert_allclose(dense(model), x, atol=1e-8 * scale)


def test_refusals(on_torch):
    x, model = smooth((4, 5, 6)), nmode.TTTensor.random((4, 5, 6), 2)
    lazy = pytest.importorskip("dask.array").from_array(x)
    for data, options, message in [
        (x, {}, "give ranks"),
        (x, {"ranks": (2, 2), "ring": True}, "the 3 ranks after each mode"),
        (x, {"ranks": 3, "init": model}, "omit ranks"),
        (x, {"ranks": 2, "init": "svd"}, "init must be"),
        (x, {"ranks": 200, "ring": True}, "above the limit"),
        (lazy, {"ranks": 2}, "on Dask"),
        (nmode.SparseTensor([[0], [0]], [1.0], (2, 2)), {"ranks": 1}, "fill_value=nan"),
        (on_torch(x).requires_grad_(), {"ranks": 2}, "detach"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            nmode.tt_als(data, **options)
