from functools import reduce
from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.linalg import orth

import nmode
from tests.reference import cp_dense, normal


def noisy(rng, shape=(8, 7, 6), rank=3, dtype=np.float64):
    weights = rng.uniform(1, 2, rank).astype(dtype)
    factors = [normal(rng, (size, rank), dtype) for size in shape]
    return cp_dense(factors, weights) + normal(rng, shape, dtype), (weights, factors)


def defined_consistency(x, pair):
    weights, (first, *others) = pair
    if np.isnan(x).any():  # least squares on the rest; what it leaves open is as small as can be
        seen, design = ~np.isnan(x), reduce(np.kron, map(orth, pair[1]))
        x = (design @ np.linalg.lstsq(design[seen.ravel()], x[seen], 1e-8)[0]).reshape(x.shape)
    core = x
    for factor in (first * weights, *others):
        core = np.tensordot(core, np.linalg.pinv(factor), (0, 1))
    core[np.diag_indices(len(weights), x.ndim)] -= 1
    return 100 * (1 - np.sum(np.abs(core) ** 2) / len(weights))


def defined_residuals(x, fitted, mode):
    squares = np.moveaxis(np.abs(x - fitted) ** 2, mode, 0).reshape(x.shape[mode], -1)
    return np.sqrt(np.nanmean(squares, axis=1))


@pytest.mark.parametrize(("shape", "rank"), [((8, 7, 6), 3), ((3, 7, 6), 5), ((5, 4, 3, 4), 2)])
def test_diagnostics_are_those_of_tlviz(on, rng, shape, rank):
    tlviz = pytest.importorskip("tlviz")
    x, pair = noisy(rng, shape, rank)
    expected = tlviz.model_evaluation.core_consistency(pair, x)
    assert nmode.core_consistency(on(x), pair) == pytest.approx(expected)
    found = nmode.slice_diagnostics(on(x), pair, 1)
    table = tlviz.outliers.compute_outlier_info(pair, x, normalise_sse=False, mode=1)
    on.assert_close(found.leverage, table["Leverage score"])
    squares = on.numpy(found.residual) ** 2 * on.numpy(found.observed)
    np.testing.assert_allclose(squares, table["Slabwise SSE"])


@given(
    st.lists(st.integers(1, 5), min_size=2, max_size=5),
    st.integers(1, 4),
    st.sampled_from([np.float64, np.complex128]),
    st.sampled_from("CF"),
    st.booleans(),
)
def test_diagnostics_follow_their_definitions(on, shape, rank, dtype, order, holes):
    rng = np.random.default_rng(0)
    x, pair = noisy(rng, shape, rank, dtype)
    x, fitted = np.asarray(x, order=order), cp_dense(pair[1], pair[0])
    if holes and min(shape) > 1 and max(shape) > rank:
        x[(0,) * len(shape)] = np.nan
    model = nmode.CPTensor(on(pair[0]), [on(factor) for factor in pair[1]])
    expected = defined_consistency(x, pair)
    assert nmode.core_consistency(on(x), model) == pytest.approx(expected, rel=1e-6, abs=1e-6)
    for mode, factor in enumerate(pair[1]):
        found = nmode.slice_diagnostics(on(x), model, mode - len(shape))
        on.assert_close(found.residual, defined_residuals(x, fitted, mode))
        on.assert_close(found.leverage, np.diag(factor @ np.linalg.pinv(factor)).real)


@pytest.mark.parametrize(
    ("dtype", "scale"), [(np.float32, 1e-25), (np.float32, 1e20), (np.float64, 1e200)]
)
def test_any_scale(on, rng, dtype, scale):
    x, (weights, factors) = noisy(rng, dtype=dtype)
    scaled = on(x * scale), (weights * scale, factors)
    expected = defined_consistency(x, (weights, factors))
    assert nmode.core_consistency(*scaled) == pytest.approx(expected, abs=1e-3)
    residual = nmode.slice_diagnostics(*scaled).residual
    assert on.numpy(residual).dtype == dtype
    on.assert_close(residual, defined_residuals(x, cp_dense(factors, weights), 0) * scale, 1e-5)


def test_hidden_values_have_no_effect_and_an_empty_slice_has_no_residual(on, rng):
    x, pair = noisy(rng)
    observed = rng.random(x.shape) < 0.8
    observed[2] = False
    holes, masked = on(np.where(observed, x, np.nan)), on(np.where(observed, x, -999))
    assert nmode.core_consistency(masked, pair, mask=observed) == nmode.core_consistency(
        holes, pair
    )
    found = nmode.slice_diagnostics(masked, pair, mask=observed)
    assert on.numpy(found.observed).tolist() == observed.sum(axis=(1, 2)).tolist()
    assert np.flatnonzero(np.isnan(on.numpy(found.residual))).tolist() == [2]


def test_residuals_of_a_tensor_of_many_blocks(rng):
    x, (weights, factors) = noisy(rng, (2, 700, 400), 2)
    for mode in range(3):
        found = nmode.slice_diagnostics(x, (weights, factors), mode)
        expected = defined_residuals(x, cp_dense(factors, weights), mode)
        np.testing.assert_allclose(found.residual, expected)


@pytest.mark.parametrize("fill", [0, np.nan])
@pytest.mark.parametrize("shape", [(8, 7, 6), (8, 7, 20)], ids=["made dense", "kept sparse"])
def test_sparse_tensors_give_what_their_dense_forms_do(on_native, rng, monkeypatch, shape, fill):
    monkeypatch.setattr("nmode.analysis.observations.SMALL_CELLS", 1000)
    coords = rng.integers(6, size=(3, 200))
    values = on_native(normal(rng, 200, np.complex128))
    x = nmode.SparseTensor(coords, values, shape, fill_value=fill, repeated="sum")
    factors = [normal(rng, (size, 2), np.complex128) for size in shape]
    cp, dense = nmode.CPTensor(None, factors), x.to_dense()
    expected = nmode.core_consistency(dense, cp)
    assert nmode.core_consistency(x, cp) == pytest.approx(expected, rel=1e-5)
    tucker = nmode.TuckerTensor(
        normal(rng, (2, 7, 2), np.complex128), [factors[0], None, factors[2]]
    )
    for model, mode in [(cp, 0), (tucker, 0), (tucker, 1)]:
        found, expected = (nmode.slice_diagnostics(y, model, mode).residual for y in (x, dense))
        np.testing.assert_allclose(on_native.numpy(found), on_native.numpy(expected))


def test_dependent_columns_give_the_same_results_on_torch(on_torch, rng):
    x, pair = noisy(rng, (2, 7, 6), 3, np.complex64)
    pair[1][1][:, 1] = pair[1][1][:, 0]
    for data in (x, np.where(rng.random(x.shape) < 0.9, x, np.nan)):
        expected = nmode.core_consistency(data, pair)
        assert nmode.core_consistency(on_torch(data), pair) == pytest.approx(expected, abs=0.01)
        ours, theirs = (nmode.slice_diagnostics(y, pair, 1) for y in (on_torch(data), data))
        on_torch.assert_close(ours.residual, theirs.residual, 1e-5)
        on_torch.assert_close(ours.leverage, theirs.leverage, 1e-5)


def test_tucker_models(on, rng):
    x, core, factor = normal(rng, (6, 5, 4)), normal(rng, (2, 5, 4)), normal(rng, (6, 2))
    model = nmode.TuckerTensor(core, [factor, None, None])
    found = nmode.slice_diagnostics(on(x), model)
    on.assert_close(found.residual, defined_residuals(x, np.tensordot(factor, core, 1), 0))
    on.assert_close(nmode.slice_diagnostics(on(x), model, 1).leverage, np.ones(5))


def test_labelled_data_is_matched_by_name_and_label(rng):
    xarray = pytest.importorskip("xarray")
    x, pair = noisy(rng)
    data = xarray.DataArray(x, dims=list("ijk"), coords={"k": list("abcdef")})
    model = nmode.CPTensor(*pair, mode_names=list("ijk"), mode_labels=[None, None, list("abcdef")])
    shuffled = data.transpose("k", "i", "j")[::-1]
    assert nmode.core_consistency(shuffled, model) == pytest.approx(defined_consistency(x, pair))
    for found in (
        nmode.slice_diagnostics(*both, "k") for both in [(shuffled, model), (data, pair)]
    ):
        assert (found.mode, found.mode_name, list(found.labels)) == (2, "k", list("abcdef"))
        np.testing.assert_allclose(found.residual, defined_residuals(x, model.to_dense(), 2))


@pytest.mark.parametrize("diagnostic", [nmode.core_consistency, nmode.slice_diagnostics])
def test_a_model_that_does_not_suit_the_data_is_refused(rng, diagnostic):
    x, (weights, factors) = noisy(rng)
    with pytest.raises(ValueError, match="model must have the shape of x"):
        diagnostic(x[1:, 1:], (weights, factors))
    with pytest.raises(ValueError, match="model must hold finite"):
        diagnostic(x, (weights * np.nan, factors))
    with pytest.raises(ValueError, match=r"infinite .* at \(0, 0, 0\)"):
        diagnostic(x + np.inf, (weights, factors))
    with pytest.raises(TypeError, match="model is complex"):
        diagnostic(x, (weights, [1j * factor for factor in factors]))


def test_a_component_that_lies_in_the_holes_does_not_vouch_for_itself(on, rng):
    true = [rng.random((size, 3)) for size in (10, 12, 14)]
    x = cp_dense(true)
    x[:, :4, 10:] = np.nan
    false = [rng.random(10), np.where(np.arange(12) < 4, 1, 1e-3), 1e-3 + (np.arange(14) >= 10)]
    factors = [np.column_stack(pair) for pair in zip(true, false, strict=True)]
    assert nmode.core_consistency(on(x), (None, factors)) == pytest.approx(75, abs=0.1)


def test_a_core_too_large_to_solve_for_directly(rng):
    factors = [orth(normal(rng, (13, 12))) for _ in range(3)]
    core = nmode.diagonal_tensor(np.ones(12), 3)
    core[0, 1, 2] = 3**0.5
    x = nmode.TuckerTensor(core, factors).to_dense()
    x[rng.random(x.shape) < 0.02] = np.nan
    assert nmode.core_consistency(x, (None, factors)) == pytest.approx(75, abs=1e-3)


def test_new_slices_get_their_least_squares_rows(on, rng):
    x, (weights, factors) = noisy(rng)
    new = normal(rng, (8, 3, 6))
    found = nmode.slice_diagnostics(on(new), (weights, factors), 1, reference=on(x), level=0.9)
    design = np.einsum("r,ir,kr->ikr", weights, factors[0], factors[2]).reshape(-1, 3)
    rows, squares = np.linalg.lstsq(design, np.moveaxis(new, 1, 2).reshape(-1, 3))[:2]
    on.assert_close(found.scores, rows.T)
    on.assert_close(found.residual, np.sqrt(squares / 48))
    on.assert_close(
        found.leverage, np.diag(rows.T @ np.linalg.inv(factors[1].T @ factors[1]) @ rows)
    )
    assert found.leverage_limit == pytest.approx(3 / 5 * stats.f.ppf(0.9, 3, 5), rel=1e-4)
    fitted = nmode.slice_diagnostics(on(x), (weights, factors), 1, level=0.9)
    assert fitted.leverage_limit == pytest.approx(stats.beta.ppf(0.9, 1.5, 2), rel=1e-4)


def test_control_limits_pass_ordinary_samples_and_catch_others(rng):
    x = cp_dense([normal(rng, (size, 2)) for size in (1200, 8, 7)])
    x += 0.1 * normal(rng, x.shape)
    fitted, new = x[:600], x[600:].copy()
    new[0] += 0.2 * normal(rng, (8, 7))
    new[1] = 8 * new[1]
    model = nmode.cp_als(fitted, 2)
    for data, reference in [(fitted, None), (new, fitted)]:
        found = nmode.slice_diagnostics(data, model, reference=reference, level=0.95)
        assert 0.025 < np.mean(found.residual > found.residual_limit) < 0.08
        assert 0.025 < np.mean(found.leverage > found.leverage_limit) < 0.08
    alone = nmode.slice_diagnostics(new, model)  # of the same shape, but seen to be other data
    assert alone.is_new
    assert np.flatnonzero(alone.residual > alone.residual_limit).tolist() == [0, 1]
    with pytest.raises(ValueError, match="reference must be the data"):
        nmode.slice_diagnostics(fitted, model, reference=new)


def test_new_slices_are_known_by_their_labels(rng):
    xarray = pytest.importorskip("xarray")
    x, pair = noisy(rng)
    model = nmode.CPTensor(*pair, mode_names=list("ijk"), mode_labels=[None, None, list("abcdef")])
    data = xarray.DataArray(x, dims=list("ijk"), coords={"k": list("uvwxyz")})
    found = nmode.slice_diagnostics(data.transpose("k", "j", "i"), model, "k")
    assert (found.is_new, list(found.labels)) == (True, list("uvwxyz"))
    np.testing.assert_allclose(found.scores, model.transform(x, 2))


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_explained_variance_is_the_mean_gain_over_all_orders(on, rng, dtype):
    x, (weights, factors) = noisy(rng, dtype=dtype)
    x[rng.random(x.shape) < 0.2] = np.nan
    gains = np.zeros(3)
    for order in permutations(range(3)):
        parts = [weights * np.isin(range(3), order[:n]) for n in range(4)]
        left = [np.nansum(np.abs(x - cp_dense(factors, part)) ** 2) for part in parts]
        gains[list(order)] -= np.diff(left) / left[0] / 6
    model = nmode.CPTensor(weights, factors)
    for each in (model, model.to_tucker()):
        found = nmode.explained_variance(on(x), each, 1)
        np.testing.assert_allclose(found.components, gains)
        assert found.total == pytest.approx(1 - left[-1] / left[0])


def test_zeros_and_other_kinds_of_model_are_refused(on, rng):
    x, pair = noisy(rng)
    with pytest.raises(ValueError, match="nothing to explain"):
        nmode.explained_variance(on(0 * x), pair)
    with pytest.raises(TypeError, match=r"a TuckerTensor .* got TTTensor"):
        nmode.slice_diagnostics(x, nmode.tt_svd(x, 2))


def test_the_models_of_peers(rng):
    tensorly, pyttb = pytest.importorskip("tensorly"), pytest.importorskip("pyttb")
    x, (weights, factors) = noisy(rng)
    for model in (tensorly.cp_tensor.CPTensor((weights, factors)), pyttb.ktensor(factors, weights)):
        expected = 1 - np.sum((x - cp_dense(factors, weights)) ** 2) / np.sum(x**2)
        assert nmode.explained_variance(x, model).total == pytest.approx(expected)
        assert nmode.slice_diagnostics(x[:2], model).scores.shape == (2, 3)
        assert nmode.bootstrap(x, model, draws=2).low[1].shape == (7, 3)
