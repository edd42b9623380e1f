import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nmode
from tests.reference import cp_dense, normal, relative_error


def planted(rng, size=5, ndim=3, weights=(2, -1.5, 1), dtype=np.float64):
    factor = normal(rng, (size, len(weights)), dtype)
    return np.array(weights, dtype), [factor / np.linalg.norm(factor, axis=0)] * ndim


def dense(pair):
    return cp_dense(pair[1], pair[0])


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex64, np.complex128])
@pytest.mark.parametrize("ndim", [3, 4])
def test_planted_models_are_recovered_with_one_factor(on, rng, ndim, dtype):
    truth = planted(rng, ndim=ndim, dtype=dtype)
    model = nmode.symmetric_cp(on(dense(truth)), 3)
    assert relative_error(dense(truth), on.numpy(model.to_dense())) < 200 * np.finfo(dtype).eps
    assert nmode.factor_match(model, truth).score > 0.999
    first, *others = (on.numpy(factor) for factor in model.factors)
    assert first.dtype == dtype
    assert all(np.array_equal(first, other) for other in others)
    signed = ndim == 4 and np.isrealobj(first)
    on.assert_close(model.weights, [2, -1.5 if signed else 1.5, 1], 1e-4)


@settings(max_examples=10)
@given(st.integers(2, 4), st.integers(2, 4), st.integers(0, 99))
def test_a_fit_is_symmetric_stationary_and_reports_its_error(size, ndim, seed):
    rng = np.random.default_rng(seed)
    x = dense(planted(rng, size, ndim, (3,))) + 0.1 * nmode.symmetrize(normal(rng, (size,) * ndim))
    model = nmode.symmetric_cp(x, 1, tol=1e-13)
    assert model.info.error == pytest.approx(relative_error(x, model.to_dense()))
    vector = model.factors[0][:, 0]
    image = nmode.multi_mode_product(x, [vector] * (ndim - 1), range(1, ndim))
    np.testing.assert_allclose(image, model.weights[0] * vector, atol=1e-5)


def test_a_matrix_gets_its_largest_eigenvalues(rng):
    x = nmode.symmetrize(normal(rng, (6, 6)))
    largest = sorted(np.linalg.eigvalsh(x), key=abs, reverse=True)[:2]
    np.testing.assert_allclose(nmode.symmetric_cp(x, 2).weights, largest, rtol=1e-4)


@pytest.mark.parametrize(
    ("x", "rank"),
    [
        ([[0, 1], [1, 0]], 2),
        (np.ones((3, 3, 3)), 2),
        (np.zeros((3, 3, 3)), 2),
        (np.ones((1, 1, 1)), 1),
        (1.0 * (np.indices((2, 2, 2)).sum(axis=0) == 1) + 0j, 3),
    ],
)
def test_exact_where_ordinary_models_need_not_be_symmetric(on_native, x, rank):
    model = nmode.symmetric_cp(on_native(x, np.result_type(np.asarray(x), float)), rank)
    on_native.assert_close(model.to_dense(), x)


def test_a_generic_ternary_cubic_has_symmetric_rank_four_over_the_complex_numbers(rng):
    x = nmode.symmetrize(normal(rng, (3, 3, 3), np.complex128))
    assert nmode.symmetric_cp(x, 4).info.error < 1e-10
    assert nmode.symmetric_cp(x, 3, tol=0, max_iter=20).info.error > 1e-3


@pytest.mark.parametrize(("dtype", "scale"), [(np.float32, 1e-25), (np.float64, 1e200)])
def test_any_scale(on, rng, dtype, scale):
    x = dense(planted(rng, dtype=dtype)) * scale
    on.assert_close(nmode.symmetric_cp(on(x), 3).to_dense(), x, 100 * np.finfo(dtype).eps)


def test_holes_need_not_be_symmetric(on, rng):
    x = dense(planted(rng, 7))
    observed = rng.random(x.shape) < 0.7
    model = nmode.symmetric_cp(on(np.where(observed, x, -999)), 3, mask=observed)
    on.assert_close(model.to_dense(), x)
    assert model.info.missing == np.sum(~observed)


@pytest.mark.parametrize("size", [4, 200])
def test_observed_entries_must_agree_though_holes_lie_between_them(on_native, size):
    coords = [
        [0, 2, 3],
        [1, 1, 3],
        [2, 0, 3],
    ]  # no swap of neighbors or rotation joins the first two

    def fit(*values):
        x = nmode.SparseTensor(coords, on_native(values), (size,) * 3, fill_value=np.nan)
        return nmode.symmetric_cp(x, 1, starts=1, max_iter=0)

    assert fit(1.0, 1.0, 5.0).info.missing == size**3 - 3
    with pytest.raises(ValueError, match="x must be symmetric"):
        fit(1.0, 1.001, 5.0)


@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
def test_the_mean_that_the_message_offers_is_accepted(on, rng, dtype):
    x, observed = normal(rng, (4, 4, 4), dtype), rng.random((4, 4, 4)) < 0.7
    with pytest.raises(ValueError, match=r"x must be symmetric.*symmetrize\(observed\)"):
        nmode.symmetric_cp(on(x), 1, mask=observed)
    with np.errstate(invalid="ignore"):
        mean = nmode.symmetrize(np.where(observed, x, 0)) / nmode.symmetrize(observed)
    assert nmode.symmetric_cp(on(mean, dtype), 1, mask=observed).info.error < 1


def test_sparse_data(on_native):
    x = nmode.SparseTensor([[0, 4]] * 3, on_native([2.0, -1.0]), (6, 6, 6))
    on_native.assert_close(nmode.symmetric_cp(x, 2).weights, [2, 1], 1e-6)


def test_max_iter_warns_and_a_model_can_be_the_start(rng):
    x = nmode.symmetrize(normal(rng, (6, 6, 6)))
    with pytest.warns(nmode.ConvergenceWarning, match="symmetric_cp"):
        assert not nmode.symmetric_cp(x, 1, max_iter=1).info.converged
    given = nmode.CPTensor(None, [normal(rng, 6)] * 3)
    start = nmode.symmetric_cp(x, 1, init=given, starts=1, max_iter=0)
    assert nmode.factor_match(start, given, weights=False).score == pytest.approx(1)
    assert start.info.error == pytest.approx(relative_error(x, start.to_dense()))


def test_bad_arguments_are_named(on, rng):
    x = normal(rng, (4, 4, 4))
    for skewed in (x, nmode.symmetrize(x, (0, 1)), nmode.symmetrize(x, (1, 2))):
        with pytest.raises(ValueError, match=r"x must be symmetric.*symmetrize"):
            nmode.symmetric_cp(on(skewed), 2)
    with pytest.raises(ValueError, match="one size"):
        nmode.symmetric_cp(on(x[1:]), 2)
    with pytest.raises(ValueError, match="rank"):
        nmode.symmetric_cp(on(x), 0)
