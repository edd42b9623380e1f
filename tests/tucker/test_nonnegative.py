"""`nonnegative_tucker` against optimality conditions, SciPy and TensorLy."""

import numpy as np
import pytest
from scipy.optimize import nnls

import nmode

SHAPE, RANKS = (12, 10, 8), (3, 2, 2)


def planted(noise=0.0, shape=SHAPE):
    rng = np.random.default_rng(0)
    factors = [
        rng.random(pair) * (rng.random(pair) < 0.6) for pair in zip(shape, RANKS, strict=True)
    ]
    x = nmode.TuckerTensor(rng.random(RANKS) ** 3, factors).to_dense()
    return x + noise * x.std() * rng.standard_normal(shape)


def design(model, mode):
    """The matrix whose product with a row of that mode's factor is the row's slice."""
    rest = nmode.TuckerTensor(
        model.core, [None if n == mode else f for n, f in enumerate(model.factors)]
    )
    return nmode.unfold(rest.to_dense(), mode).T


@pytest.mark.parametrize("share", [0, 0.3])
def test_no_block_can_be_improved(on, rng, share):
    x, seen = planted(0.3), rng.random(SHAPE) >= share
    options = {"shrinkage": 0, "tol": 3e-4, "starts": 1 if share else None}
    fitted = nmode.nonnegative_tucker(on(x), RANKS, mask=on(seen), **options)
    assert on.numpy(fitted.core).min() >= 0
    model = fitted.to("numpy")
    residual = np.linalg.norm((x - model.to_dense())[seen])
    assert model.info.converged
    assert model.info.error == pytest.approx(residual / np.linalg.norm(x[seen]))
    for mode, factor in enumerate(model.factors):
        assert factor.min() >= 0
        np.testing.assert_allclose(np.linalg.norm(factor, axis=0), 1)
        rows = zip(nmode.unfold(x, mode), nmode.unfold(seen, mode), strict=True)
        least = [nnls(design(model, mode)[kept], row[kept])[1] for row, kept in rows]
        assert residual < 1.001 * np.linalg.norm(least)
    assert residual < 1.001 * nnls(nmode.kronecker(model.factors)[seen.ravel()], x[seen])[1]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("unit", [1e-20, 1])
def test_exact_data_is_recovered_in_its_holes(rng, dtype, unit):
    x = (planted() * unit).astype(dtype)
    model = nmode.nonnegative_tucker(np.where(rng.random(SHAPE) < 0.4, np.nan, x), RANKS)
    assert model.dtype == dtype
    np.testing.assert_allclose(model.to_dense(), x, atol=2e-3 * x.max())


def test_spare_components_do_not_fill_holes_wildly(rng):
    truth, x = planted(shape=(20, 15, 10)), planted(0.3, (20, 15, 10))
    seen = (rng.random((20, 15, 1)) < 0.6) & (rng.random(x.shape) < 0.7)
    model = nmode.nonnegative_tucker(x, 4, mask=seen, tol=1e-4)
    assert np.std((model.to_dense() - truth)[~seen]) < 0.4 * truth.std()


def test_exact_data_with_similar_columns_is_fitted(rng):
    x = nmode.TuckerTensor(rng.random((4, 4, 4)), [rng.random((n, 4)) for n in SHAPE]).to_dense()
    assert nmode.nonnegative_tucker(x, 4).info.error < 1e-5


def test_the_race_finds_what_one_start_misses():
    x = np.random.default_rng(5).random((7, 6, 5)) ** 4
    single, raced, best = (nmode.nonnegative_tucker(x, 2, starts=n).info for n in (1, None, 6))
    assert (single.starts, raced.starts, best.starts) == (1, 8, 6)
    assert raced.error < min(0.99 * single.error, 1.001 * best.error)


def test_storage_does_not_change_the_answer(rng):
    x, seen = np.maximum(planted(0.3), 0), rng.random(SHAPE) < 0.7
    zeros = nmode.SparseTensor(np.nonzero(x), x[x > 0], SHAPE)
    holes = nmode.SparseTensor(np.nonzero(seen), x[seen], SHAPE, fill_value=np.nan)
    for data, mask in [(zeros, None), (holes, seen)]:
        expected = nmode.nonnegative_tucker(np.asfortranarray(x), RANKS, mask=mask).info.error
        assert nmode.nonnegative_tucker(data, RANKS).info.error == pytest.approx(expected, 1e-3)


def test_new_rows_are_non_negative_after_a_file(on_native, tmp_path):
    model = nmode.nonnegative_tucker(planted(0.1), (3, 2, None))
    nmode.save(tmp_path / "model.npz", model)
    new = planted(2.0)[:, :4]
    rows = nmode.load(tmp_path / "model.npz").transform(on_native(new), 1)
    expected = [nnls(design(model, 1), row)[0] for row in nmode.unfold(new, 1)]
    on_native.assert_close(rows, expected, 1e-8)
    assert not on_native.numpy(model.transform(on_native(-np.abs(new)), 1)).any()


def test_tensorly_ends_no_lower():
    peer = pytest.importorskip("tensorly.decomposition")
    x = np.abs(planted(0.3))
    theirs = nmode.TuckerTensor(*peer.non_negative_tucker_hals(x, list(RANKS), n_iter_max=30))
    ours = nmode.nonnegative_tucker(x, RANKS)
    assert np.linalg.norm(x - ours.to_dense()) <= 1.0001 * np.linalg.norm(x - theirs.to_dense())


def test_stopping_starts_and_refusals():
    x = planted(0.3)
    start = nmode.TuckerTensor.random(SHAPE, RANKS)
    with pytest.warns(nmode.ConvergenceWarning, match="nonnegative_tucker reached"):
        rough = nmode.nonnegative_tucker(x, init=start, max_iter=5)
    assert np.all(np.diff(rough.info.history) <= 1e-15)
    same = nmode.nonnegative_tucker(x, init=rough, max_iter=0)
    np.testing.assert_allclose(same.to_dense(), rough.to_dense())
    assert nmode.nonnegative_tucker(x, RANKS, callback=lambda model: True).info.iterations == 1
    assert nmode.nonnegative_tucker(x, RANKS, starts=2).info.starts_at_best == 2
    for hopeless in (0 * x, -np.abs(x)):
        assert not nmode.nonnegative_tucker(hopeless, RANKS).to_dense().any()
    with pytest.raises(TypeError, match="real data"):
        nmode.nonnegative_tucker(x * 1j, RANKS)
    with pytest.raises(ValueError, match="has no gradient"):
        nmode.nonnegative_tucker(pytest.importorskip("torch").tensor(x, requires_grad=True), RANKS)


def test_a_warm_start_keeps_its_order(on_native):
    x = planted(0.01)
    first = nmode.nonnegative_tucker(x, RANKS)
    init = nmode.TuckerTensor(np.flip(first.core), [f[:, ::-1].copy() for f in first.factors])
    model = nmode.nonnegative_tucker(on_native(x), init=(init.core.copy(), init.factors))
    for new, old in zip(model.factors, init.factors, strict=True):
        np.testing.assert_allclose(on_native.numpy(new), old, atol=0.05)
