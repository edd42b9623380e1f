import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

import nmode
from nmode import SparseTensor
from nmode.operands.in_memory import in_memory_operand
from nmode.operands.sparse import sparse_operand
from tests.reference import cp_dense, low_rank, normal, relative_error
from tests.targets import find_target

DTYPES = [np.float64, np.float32, np.complex128]


def stored(on, dense, where=None, shape=None, **options):
    coords = np.array(np.nonzero(dense if where is None else where))
    return SparseTensor(on(coords), on(dense[tuple(coords)]), shape or dense.shape, **options)


def thinned(rng, shape, density=0.3, dtype=np.float64):
    return normal(rng, shape, dtype) * (rng.random(shape) < density)


def blocks(rng, shape=(12, 11, 10), dtype=np.float64):
    """A sparse tensor of rank 2."""
    return cp_dense([thinned(rng, (size, 2), 0.6, dtype) for size in shape])


def true_error(on, dense, model, observed=True):
    return relative_error(dense, on.numpy(model.to_dense()), observed)


@given(
    shape=array_shapes(min_dims=2, max_dims=4, max_side=4),
    whole=st.sets(st.integers(0, 3)),
    density=st.sampled_from([0, 0.2, 1]),
)
def test_products_match_those_of_the_dense_operand(on, shape, whole, density):
    rng = np.random.default_rng(0)
    dense = thinned(rng, shape, density, np.complex128)
    ours, theirs = (
        sparse_operand(stored(on, dense), None, 0),
        in_memory_operand(on.backend, on(dense)),
    )
    bases = [on(normal(rng, (size, 2 + n % 2), complex)) for n, size in enumerate(shape)]
    some = [None if n in whole else basis for n, basis in enumerate(bases)]
    on.assert_close(ours.project(some), on.numpy(theirs.project(some)))
    mode = len(whole) % len(shape)
    for name, argument in [("gram", None), ("gram", bases[mode]), ("gram_product", bases[mode])]:
        expected = getattr(theirs, name)(mode, argument)
        on.assert_close(getattr(ours, name)(mode, argument), on.numpy(expected))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(9, 8), (7, 1, 6, 5)])
def test_cp_takes_the_steps_of_the_dense_fit(on, rng, shape, dtype):
    dense = thinned(rng, shape, dtype=dtype)
    options = {"init": "random", "accelerate": False, "tol": 0, "max_iter": 4, "starts": 2}
    model, expected = (
        nmode.cp_als(stored(on, dense), 3, **options),
        nmode.cp_als(dense, 3, **options),
    )
    rtol = 3e3 * float(np.finfo(dtype).eps)
    on.assert_close(model.to_dense(), expected.to_dense(), rtol)
    assert model.info.error == pytest.approx(true_error(on, dense, model), rel=rtol)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("ranks", [(3, 2, 4), (2, None, 3)])
@pytest.mark.parametrize("fit", [nmode.hosvd, nmode.hooi])
def test_tucker_fits_match_the_dense_ones(on, rng, fit, ranks, dtype):
    dense = blocks(rng, dtype=dtype) + 0.1 * thinned(rng, (12, 11, 10), 0.1, dtype)
    model = fit(stored(on, dense), ranks)
    assert model.info.error == pytest.approx(fit(dense, ranks).info.error, rel=1e-3)
    assert model.info.error == pytest.approx(true_error(on, dense, model), rel=1e-3)


def test_long_modes_get_the_leading_singular_vectors(on_native, rng):
    dense = thinned(rng, (700, 30, 20), 0.01) * 0.7 ** np.arange(700)[:, None, None]
    model = nmode.hosvd(stored(on_native, dense), (3, None, None))
    tail = np.linalg.svd(dense.reshape(700, -1), compute_uv=False)[3:]
    assert model.info.error == pytest.approx(np.linalg.norm(tail) / np.linalg.norm(dense), rel=1e-3)


@pytest.mark.parametrize("shape", [(12, 11, 10), (5000, 300, 200)])
def test_max_error_chooses_the_ranks(rng, shape):
    model = nmode.hosvd(stored(np.asarray, blocks(rng), shape=shape), max_error=1e-10)
    assert model.ranks == (2, 2, 2)
    assert model.info.error < 1e-10


@pytest.mark.parametrize("fit", [nmode.cp_als, nmode.hooi])
@pytest.mark.parametrize(
    ("dtype", "scale"), [("f8", 1e-200), ("f8", 1e200), ("f4", 1e20), ("c8", 1e-25)]
)
def test_exact_data_at_any_scale(on_native, rng, fit, dtype, scale):
    dense = (blocks(rng) * scale).astype(dtype)
    model = fit(stored(on_native, dense), 2)
    assert true_error(on_native, dense, model) < 300 * np.finfo(dtype).eps
    assert model.info.error < 300 * np.finfo(dtype).eps


@pytest.mark.parametrize("tucker", [False, True])
@pytest.mark.parametrize("distance", [1e-2, 1e-5, 1e-8, 1e-12])
@pytest.mark.parametrize(("size", "rtol"), [(12, 1e-3), (500, 0.25)])
def test_the_error_is_true_near_an_exact_fit(on_native, rng, size, rtol, distance, tucker):
    """The models err in cells that are not stored, where only norms could show it."""
    on, factors = on_native, [thinned(rng, (12, 2), 0.5) for _ in range(3)]
    dense = cp_dense(factors)
    nearby = [factor + distance * normal(rng, (12, 2)) for factor in factors]
    model = nmode.CPTensor(None, [on(np.pad(f, [(0, size - 12), (0, 0)])) for f in nearby])
    operand = sparse_operand(stored(on, dense / np.linalg.norm(dense), shape=(size,) * 3), None, 0)
    model = nmode.CPTensor(model.weights / float(np.linalg.norm(dense)), model.factors)
    error = float(operand.squared_residual(model.to_tucker() if tucker else model)) ** 0.5
    expected = relative_error(dense, cp_dense(nearby))
    assert error == pytest.approx(expected, rel=rtol if distance < 1e-6 else 1e-3, abs=0)


@pytest.mark.parametrize("fit", [nmode.cp_als, nmode.hosvd, nmode.hooi])
def test_a_huge_tensor_is_never_dense(rng, fit):
    x = stored(np.asarray, blocks(rng, (5, 5, 5, 5, 5)), shape=(7000,) * 5)
    fit(x, 2)  # so that imports and compilation are not counted
    tracemalloc.start()
    model = fit(x, 2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6
    np.testing.assert_allclose(model.entries(x.coords), x.values, atol=1e-9)
    assert model.info.error < 1e-11


@pytest.mark.parametrize("fit", [nmode.cp_als, nmode.hosvd, nmode.hooi])
def test_no_entries_at_all(on, fit):
    model = fit(stored(on, np.zeros((4, 3, 2))), 2)
    on.assert_close(model.to_dense(), np.zeros((4, 3, 2)))
    assert model.info.error == 0


@pytest.mark.parametrize("dtype", [bool, np.uint8])
def test_integers_and_scipy_arrays_give_the_model_of_floats(rng, dtype):
    dense = (rng.integers(250, 256, (6, 5, 4)) * (rng.random((6, 5, 4)) < 0.3)).astype(dtype)
    model = nmode.cp_als(scipy.sparse.coo_array(dense), 2, tol=0, max_iter=5)
    expected = nmode.cp_als(stored(np.asarray, dense.astype(float)), 2, tol=0, max_iter=5)
    np.testing.assert_allclose(model.to_dense(), expected.to_dense())


@pytest.mark.parametrize("dtype", DTYPES)
def test_completion_recovers_the_absent_entries(on_native, rng, dtype):
    dense = low_rank(rng, (20, 18, 16), 2, dtype=dtype)
    observed = rng.random(dense.shape) < 0.15
    model = nmode.cp_als(stored(on_native, dense, observed, fill_value=np.nan), 2)
    assert true_error(on_native, dense, model) < 1e3 * np.finfo(dtype).eps
    assert model.info.missing == np.count_nonzero(~observed)


def test_completion_takes_the_steps_of_the_masked_fit(on, rng):
    """Stored zeros are observations, and stored NaNs are not."""
    dense, observed = thinned(rng, (7, 6, 5), 0.7), rng.random((7, 6, 5)) < 0.7
    dense[rng.random(dense.shape) < 0.1] = np.nan
    options = {"init": "random", "accelerate": False, "tol": 0, "max_iter": 3, "starts": 2}
    model = nmode.cp_als(stored(on, dense, observed, fill_value=np.nan), 2, **options)
    expected = nmode.cp_als(dense, 2, mask=observed, **options)
    on.assert_close(model.to_dense(), expected.to_dense(), 1e-8)
    assert model.info.error == pytest.approx(expected.info.error)
    assert model.info.missing == expected.info.missing


def test_an_unobserved_slice_gets_a_zero_row_and_a_warning(on, rng):
    dense, observed = low_rank(rng, (6, 5, 4), 1), np.ones((6, 5, 4), dtype=bool)
    observed[:, 3] = False
    with pytest.warns(UserWarning, match="slice 3 of mode 1"):
        model = nmode.cp_als(stored(on, dense, observed, fill_value=np.nan), 1)
    on.assert_close(model.to_dense(), dense * observed, 1e-8)


@pytest.mark.parametrize("fit", [nmode.cp_als, nmode.hooi])
def test_new_sparse_slices_are_scored(on_native, rng, fit):
    x = stored(on_native, blocks(rng))
    model = fit(x, 2)
    on_native.assert_close(model.transform(x, 1), on_native.numpy(model.factors[1]), 1e-7)


@pytest.mark.parametrize(
    ("value", "fill_value", "options", "message"),
    [
        (np.inf, 0, {}, r"infinite \(inf\) at \(1, 2, 0\)"),
        (-np.inf, np.nan, {}, r"infinite \(inf\) at \(1, 2, 0\)"),
        (np.nan, 0, {}, r"NaN at \(1, 2, 0\)"),
        (np.nan, np.nan, {}, "no observed entry"),
        (1.0, 0, {"mask": np.ones((2, 3, 2), dtype=bool)}, "mask cannot"),
        (1.0, 0, {"batch_dims": 1}, "batch_dims must be 0"),
    ],
)
def test_refusals(on, value, fill_value, options, message):
    x = SparseTensor([[1], [2], [0]], on([value]), (2, 3, 2), fill_value=fill_value)
    with pytest.raises(ValueError, match=message):
        nmode.cp_als(x, 1, **options)


def test_hosvd_refuses_unobserved_entries():
    with pytest.raises(ValueError, match="missing"):
        nmode.hosvd(SparseTensor([[0], [0]], [1.0], (2, 2), fill_value=np.nan), 1)


def test_a_gradient_is_refused_rather_than_dropped(on_torch, rng):
    import torch

    dense = blocks(rng)
    x = on_torch(dense).requires_grad_().to_sparse()
    with pytest.raises(TypeError, match="gradient"):
        nmode.cp_als(x, 2)
    with torch.no_grad(), torch.autocast(x.device.type):
        on_torch.assert_close(nmode.cp_als(x, 2).to_dense(), dense)


def test_completion_from_one_entry_in_a_hundred(rng):
    dense = low_rank(rng, (100, 100, 100), 3)
    x = stored(np.asarray, dense, rng.random(dense.shape) < 0.01, fill_value=np.nan)
    assert true_error(find_target("numpy"), dense, nmode.cp_als(x, 3)) < 1e-10


def test_hooi_completes_too(on_native, rng):
    dense = low_rank(rng, (12, 11, 10), 2)
    x = stored(on_native, dense, rng.random(dense.shape) < 0.5, fill_value=np.nan)
    assert true_error(on_native, dense, nmode.hooi(x, 2)) < 1e-9


def test_the_default_start_mostly_finds_all_blocks():
    """From plain random factors, nearly all of these fits miss a block."""
    found = 0
    for seed in range(6):
        rng = np.random.default_rng(seed)
        places = rng.permuted(np.tile(np.arange(600), (3, 1)), axis=1)[:, :60].reshape(3, 10, 6)
        coords = [np.meshgrid(*places[:, block], indexing="ij") for block in range(10)]
        values = [cp_dense(list(rng.random((3, 6, 1)) + 0.2)) for _ in range(10)]
        x = SparseTensor(np.stack(coords, axis=1).reshape(3, -1), np.ravel(values), (600,) * 3)
        found += nmode.cp_als(x, 10, tol=0, max_iter=15).info.error < 1e-3
    assert found >= 3


@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
@pytest.mark.parametrize(
    "fit",
    [
        lambda x: nmode.cp_als(x, 2, starts=3),
        lambda x: nmode.cp_als(x, 2, init="svd"),
        lambda x: nmode.hosvd(x, (2, None, 2)),
        lambda x: nmode.hosvd(x, max_error=1e-3),
        lambda x: nmode.hooi(x, max_error=1e-3),
        lambda x: nmode.hooi(x, (13, 11, 12)),
    ],
)
def test_a_tensor_spread_over_long_modes_gets_the_model_of_its_entries(on, fit, dtype):
    rng = np.random.default_rng(0)
    dense = blocks(rng, dtype=dtype)
    cells = np.indices(dense.shape).reshape(3, -1)
    spread = cells * [[300], [1], [400]] + [[7], [0], [0]]
    ones = dense.ravel() != 0
    model = fit(SparseTensor(on(spread[:, ones]), on(dense.ravel()[ones]), (5000, 11, 4000)))
    assert model.shape == (5000, 11, 4000)
    on.assert_close(model.entries(spread), dense.ravel(), rtol=2e-3)
    assert float(nmode.norm(model)) == pytest.approx(np.linalg.norm(dense), rel=2e-3)
    if isinstance(model, nmode.TuckerTensor):
        assert model.ranks in [(2, 11, 2), (2, 2, 2), (13, 11, 12)]
        factor = on.numpy(model.factors[0])
        np.testing.assert_allclose(factor.conj().T @ factor, np.eye(model.ranks[0]), atol=1e-5)


@pytest.mark.parametrize("fit", [nmode.cp_als, nmode.hosvd, nmode.hooi])
def test_empty_slices_take_no_memory_but_their_factor_rows(fit):
    rng, size = np.random.default_rng(0), 10**6
    x = SparseTensor(rng.integers(size, size=(3, 100)), rng.random(100), (size,) * 3)
    tracemalloc.start()
    model = fit(x, 2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * sum(factor.nbytes for factor in model.factors)
