"""`norm`, `inner` and `mttkrp` of arrays and models, against the dense definitions."""

import itertools

import numpy as np
import pytest

import nmode
from benchmarks.harness import peak_bytes
from tests.models.samples import KINDS, SHAPE, sample
from tests.reference import normal

DTYPES = [np.float64, np.complex128]


def reference_mttkrp(x, factors, mode):
    others = [part for n, f in enumerate(factors) if n != mode for part in (f, [n, 30])]
    return np.einsum(x, list(range(x.ndim)), *others, [mode, 30])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", KINDS)
def test_norm_and_mttkrp_of_every_kind(on, rng, kind, dtype):
    x, dense = sample(on, rng, kind, dtype)
    on.assert_close(nmode.norm(x), np.linalg.norm(dense))
    factors = [normal(rng, (size, 3), dtype) for size in SHAPE]
    for mode in range(-1, len(SHAPE) - 1):
        result = nmode.mttkrp(x, [on(f) for f in factors], mode)
        on.assert_close(result, reference_mttkrp(dense, factors, mode % len(SHAPE)))


@pytest.mark.parametrize("dtypes", [(np.complex128,) * 2, (np.float32, np.complex128)])
def test_inner_of_all_pairs_conjugates_its_first_argument(on, rng, dtypes):
    for kinds in itertools.product(KINDS, repeat=2):
        (x, a), (y, b) = (sample(on, rng, *pair) for pair in zip(kinds, dtypes, strict=True))
        on.assert_close(nmode.inner(x, y), np.vdot(a, b), 1e-5 if np.float32 in dtypes else 1e-10)


@pytest.mark.parametrize("shape", [(5, 4), (1, 4, 1), (2, 3, 1, 4, 2, 3), (2, 2, 300)])
@pytest.mark.parametrize("order", "CF")
def test_mttkrp_at_any_order_and_layout(on, rng, shape, order):
    x = np.asarray(normal(rng, shape, np.complex128), order=order)
    factors = [normal(rng, (size, 5), np.complex128) for size in shape]
    for mode in range(len(shape)):
        given = [None if n == mode else on(f) for n, f in enumerate(factors)]
        on.assert_close(nmode.mttkrp(on(x), given, mode), reference_mttkrp(x, factors, mode))


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [(np.float32, 1e-25), (np.float32, 1e20), (np.float64, 1e-200), (np.complex128, 1e200)],
)
@pytest.mark.parametrize("kind", KINDS)
def test_norm_at_extreme_scales(on, kind, dtype, scale):
    x, _ = sample(on, np.random.default_rng(1), kind, dtype, scale)
    _, unscaled = sample(on, np.random.default_rng(1), kind, dtype)
    result = on.numpy(nmode.norm(x))
    assert result.dtype == np.finfo(dtype).dtype
    np.testing.assert_allclose(result / scale, np.linalg.norm(unscaled), 20 * np.finfo(dtype).eps)


def test_norm_of_models_whose_factors_have_opposite_scales(on):
    factors = [on([[3e-170, 1], [4e-170, 0]]), on([[1e170, 0], [0, 12]])]
    on.assert_close(nmode.norm(nmode.CPTensor(None, factors)), 13.0)
    on.assert_close(nmode.norm(nmode.TuckerTensor(on(np.eye(2)), factors)), 13.0)


@pytest.mark.parametrize("tucker", [False, True])
@pytest.mark.parametrize(
    ("weights", "factor"),
    [([1000, -1000], [[1, 1.001], [1, 1]]), ([1e-24], [[1e8]] * 10)],
    ids=["components cancel", "factors are huge"],
)
def test_inner_of_single_precision_models(on, weights, factor, tucker):
    weights, factor = np.float32(weights), np.float32(factor)
    model = nmode.CPTensor(on(weights), [on(factor)] * 3)
    result = nmode.inner(model, model.to_tucker() if tucker else model)
    dense = np.einsum("r,ir,jr,kr->ijk", weights, *[factor.astype(float)] * 3)
    on.assert_close(result, np.sum(dense**2), 1e-6)
    assert result.dtype == model.dtype


def test_ten_million_equal_entries(on):
    x = on(np.full((100, 100, 1000), 0.1, np.float32))
    squares = float(np.float32(0.1)) ** 2 * 1e7
    on.assert_close(nmode.norm(x), squares**0.5, 1e-6)
    on.assert_close(nmode.inner(x, x), squares, 1e-6)


def test_norm_of_zero_subnormal_and_non_finite_entries(on):
    assert float(nmode.norm(on(np.zeros((2, 3))))) == 0
    assert float(nmode.norm(on(np.zeros((2, 0))))) == 0
    assert float(nmode.norm(on(-2.0))) == 2
    if on.name != "jax.numpy":  # XLA flushes subnormal numbers to zero
        assert float(nmode.norm(on([3e-310, 4e-310j]))) == pytest.approx(5e-310, abs=0, rel=1e-10)
    assert float(nmode.norm(on([1, np.inf]))) == np.inf
    assert np.isnan(float(nmode.norm(on([1, np.nan]))))
    assert float(nmode.norm(nmode.CPTensor(on([1.0, -1.0]), [on(np.ones((3, 2)))] * 3))) < 1e-14


def test_integers_do_not_wrap(on):
    x = on(np.full((20, 20), 255, np.uint8))
    assert float(nmode.inner(x, x)) == 400 * 255**2
    assert float(nmode.norm(x)) == pytest.approx(20 * 255, rel=1e-15)
    assert float(nmode.inner(x > 0, x > 0)) == 400


def test_models_of_a_huge_tensor_are_never_made_dense(on):
    ones = on(np.ones((10**4, 1)))
    cp = nmode.CPTensor(None, [ones] * 4)
    for x, y in itertools.product([cp, cp.to_tucker()], repeat=2):
        on.assert_close(nmode.norm(x), 1e8)
        on.assert_close(nmode.inner(x, y), 1e16)
        on.assert_close(nmode.mttkrp(x, [ones] * 4, 2), np.full((10**4, 1), 1e12))


@pytest.mark.parametrize("axes", [(0, 1, 2), (2, 1, 0), (1, 2, 0)])
def test_no_layout_is_copied(rng, axes):
    x = rng.random((150, 160, 170)).transpose(axes)
    factors = [rng.random((size, 4)) for size in x.shape]
    for work in (
        lambda: nmode.norm(x),
        lambda: nmode.inner(x, x),
        *(lambda mode=mode: nmode.mttkrp(x, factors, mode) for mode in range(3)),
        *(lambda mode=mode: nmode.mode_product(x, factors[mode].T, mode) for mode in range(3)),
    ):
        assert peak_bytes(work) < 0.1 * x.nbytes


def test_a_numpy_model_and_lists_move_to_the_data(on, rng):
    x, dense = sample(on, rng, "dense", np.float64)
    model = nmode.CPTensor(None, [normal(rng, (size, 2)) for size in SHAPE])
    on.assert_close(nmode.inner(x, model), np.vdot(dense, model.to_dense()))
    on.assert_close(nmode.inner(model, x), np.vdot(dense, model.to_dense()))
    expected = reference_mttkrp(model.to_dense(), model.factors, 0)
    on.assert_close(nmode.mttkrp(model, [on(f) for f in model.factors], 0), expected)
    moved = model.to(on.backend, device=on.device)
    on.assert_close(nmode.mttkrp(moved, [f.tolist() for f in model.factors], 0), expected)
    on.assert_close(nmode.inner(dense.tolist(), moved), np.vdot(dense, model.to_dense()))


def test_labelled_data_is_matched_by_name(rng):
    xarray = pytest.importorskip("xarray")
    x = xarray.DataArray(normal(rng, (3, 3)), dims=("a", "b"))
    assert nmode.norm(x) == pytest.approx(np.linalg.norm(x.data))
    assert nmode.inner(x, x.T) == pytest.approx(np.sum(x.data**2))
    np.testing.assert_allclose(nmode.mttkrp(x, [None, np.eye(3)], 0), x.data)


X, F = np.ones((2, 3)), [np.ones((2, 4)), np.ones((3, 4))]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nmode.inner(X, X.T), ValueError, r"same shape, got \(2, 3\) and \(3, 2\)"),
        (lambda: nmode.inner(X.T, nmode.CPTensor(None, F)), ValueError, "same shape"),
        (lambda: nmode.norm("text"), TypeError, "x must hold numbers"),
        (lambda: nmode.norm(None), TypeError, "got None"),
        (lambda: nmode.norm(np.ma.masked_equal(X, 1)), TypeError, "masked"),
        (lambda: nmode.norm([[X, np.ma.masked_equal(X, 1)]]), TypeError, "masked"),
        (lambda: nmode.mttkrp(X, F, 2), ValueError, "mode 2 is out of range"),
        (lambda: nmode.mttkrp(X, F[:1], 0), ValueError, "each of the 2 modes"),
        (lambda: nmode.mttkrp(X, F[::-1], 0), ValueError, r"factors\[1\] must have shape \(3, 4\)"),
        (lambda: nmode.mttkrp(X, nmode.CPTensor(None, F), 0), TypeError, "list or tuple"),
        (lambda: nmode.mttkrp(X[0], F[:1], 0), ValueError, "at least 2 modes"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
