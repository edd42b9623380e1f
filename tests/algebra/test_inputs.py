"""Types, layouts, awkward shapes and bad arguments."""

import numpy as np
import pytest

import nmode
from benchmarks.harness import peak_bytes
from tests.algebra.test_measures import reference_mttkrp
from tests.algebra.test_properties import reference_product
from tests.reference import normal


@pytest.mark.parametrize(
    ("first", "second", "summed", "multiplied"),
    [
        ("float32", "float64", "float64", "float64"),
        ("float32", "int64", "float32", "float32"),
        ("bool", "float32", "float32", "float32"),
        ("float64", "complex64", "complex128", "complex128"),
        ("uint8", "uint8", "float64", "int64"),
        ("bool", "int8", "float64", "int64"),
        ("bool", "bool", "float64", "bool"),
    ],
)
def test_promotion_is_the_same_on_every_backend(on, first, second, summed, multiplied):
    a, b = (np.full((3, 3), 127).astype(dtype) for dtype in (first, second))
    entry = complex(a[0, 0]) * complex(b[0, 0])
    for result, dtype, terms in [
        (nmode.mode_product(on(a), on(b), 0), summed, 3),
        (nmode.mttkrp(on(a), [None, on(b)], 0), summed, 3),
        (nmode.inner(on(a), on(b)), summed, 9),
        (nmode.kronecker([on(a), on(b)]), multiplied, 1),
        (nmode.khatri_rao([on(a), on(b)]), multiplied, 1),
        (nmode.hadamard([on(a), on(b)]), multiplied, 1),
        (nmode.outer([on(a[0]), on(b[0])]), multiplied, 1),
    ]:
        assert on.numpy(result).dtype == dtype
        assert np.all(on.numpy(result) == terms * entry)


def test_lists_follow_the_precision_of_arrays(on):
    x = on(np.ones((2, 2), np.float32))
    assert on.numpy(nmode.mode_product(x, [0.5, 0.25], 0)).dtype == np.float32
    assert on.numpy(nmode.hadamard([[[1j, 1], [1, 1]], x])).dtype == np.complex64


def test_half_precision_is_computed_in_single(on_native):
    x = on_native(np.full((300, 300), 300, np.float16))
    assert on_native.numpy(nmode.mode_product(x, x, 0))[0, 0] == 300**3
    assert on_native.numpy(nmode.hadamard([x, x]))[0, 0] == 300**2
    assert on_native.numpy(nmode.norm(x)) == np.float32(300**2)


def test_unusual_numpy_arrays(rng, tmp_path):
    x, u = normal(rng, (4, 5, 6)), normal(rng, (2, 5))
    np.save(tmp_path / "x.npy", x)
    read_only = x.copy()
    read_only.flags.writeable = False
    for given in (x.astype(">f8"), np.load(tmp_path / "x.npy", "r"), read_only, np.ma.array(x)):
        result = nmode.mode_product(given, u, np.int64(1))
        assert (type(result), result.dtype) == (np.ndarray, np.float64)
        np.testing.assert_allclose(result, reference_product(x, u, 1))
        assert nmode.norm(given) == pytest.approx(np.linalg.norm(x))


def test_empty_modes_give_empty_sums(on):
    x = on(np.ones((2, 0, 3)))
    on.assert_close(nmode.mode_product(x, on(np.ones((4, 0))), 1), np.zeros((2, 4, 3)))
    assert nmode.unfold(x, 1).shape == (0, 6)
    assert nmode.khatri_rao([on(np.ones((0, 2))), on(np.ones((3, 2)))]).shape == (0, 2)
    assert nmode.diagonal_tensor(on(np.ones(0)), 2).shape == (0, 0)
    assert float(nmode.inner(x, x)) == 0


def test_none_skips_a_mode(on, rng):
    x, u = normal(rng, (3, 4, 2)), normal(rng, (5, 4))
    on.assert_close(
        nmode.multi_mode_product(on(x), (None, on(u), None)), reference_product(x, u, 1)
    )


def test_an_image_is_multiplied_in_blocks_that_keep_nan_to_its_fiber(on, rng):
    x, u = normal(rng, (701, 100, 3)), normal(rng, (7, 100))
    x[5, 5, 1] = np.nan
    result = on.numpy(nmode.mode_product(on(x), on(u), 1))
    np.testing.assert_allclose(result, reference_product(x, u, 1), atol=1e-12)
    assert np.isnan(result).sum() == 7


@pytest.mark.parametrize(
    ("shape", "rank"), [((30, 31, 32), 40), ((9, 10, 11, 12, 4), 7), ((2, 40_000, 2), 50)]
)
def test_mttkrp_of_larger_tensors(on, rng, shape, rank):
    x, factors = normal(rng, shape), [normal(rng, (size, rank)) for size in shape]
    for mode in range(len(shape)):
        result = nmode.mttkrp(on(x), [on(factor) for factor in factors], mode)
        on.assert_close(result, reference_mttkrp(x, factors, mode))


@pytest.mark.parametrize("order", "CF")
def test_products_of_larger_tensors(on, rng, order):
    x = np.asarray(normal(rng, (40, 50, 60), np.complex128), order=order)
    us = [normal(rng, (3, size)) for size in x.shape]
    expected = np.einsum("ijk,ai,bj,ck->abc", x, *us, optimize=True)
    on.assert_close(nmode.multi_mode_product(on(x), [on(u) for u in us]), expected)
    for mode, u in enumerate(us):
        on.assert_close(nmode.mode_product(on(x), on(u), mode), reference_product(x, u, mode))
        on.assert_close(nmode.mode_product(on(x), on(u[0]), mode), reference_product(x, u[0], mode))
    a, b = x[0, :, :9], x[:, 0, :5]
    on.assert_close(nmode.kronecker([on(a), on(b)]), np.kron(a, b))
    columns = np.einsum("ri,rj,rk->ijkr", *us).reshape(-1, 3)
    on.assert_close(nmode.khatri_rao([on(u.T) for u in us]), columns)


@pytest.mark.parametrize("size", [2**16, 40_001])
def test_a_long_mode_is_summed_in_runs(on, rng, size):
    x, u = normal(rng, (size, 2, 3)), normal(rng, (size, 4))
    on.assert_close(nmode.mode_product(on(x), on(u).mT, 0), reference_product(x, u.T, 0))


@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
def test_mttkrp_of_larger_tensors_in_other_types(on, rng, dtype):
    x = normal(rng, (60, 50, 70), dtype)
    factors = [normal(rng, (size, 8), dtype) for size in x.shape]
    for mode in range(3):
        result = nmode.mttkrp(on(x), [on(factor) for factor in factors], mode)
        on.assert_close(result, reference_mttkrp(x, factors, mode), 1e-4)


def test_no_full_khatri_rao_product_is_formed(rng):
    x = rng.random((3, 150, 150))
    factors = [rng.random((size, 20)) for size in x.shape]
    assert peak_bytes(lambda: nmode.mttkrp(x, factors, 0)) < x.nbytes
    assert peak_bytes(nmode.CPTensor(None, factors).to_dense) < 2 * x.nbytes


def test_sums_copy_no_strided_or_differently_ordered_array(rng):
    x, y = rng.random((100, 100, 200))[::2, :, :150], rng.random((150, 100, 50)).T
    assert peak_bytes(lambda: (nmode.norm(x), nmode.inner(x, y))) < 0.1 * x.nbytes
    assert nmode.inner(x, y) == pytest.approx(np.sum(x * y))


def test_what_is_not_diagonal_or_symmetric(on):
    assert nmode.is_diagonal(on(np.eye(2, 3)))
    assert not nmode.is_diagonal(on([[1, 1e-300], [0, 1]]))
    assert not nmode.is_diagonal(on([[1, np.nan], [0, 1]]))
    assert not nmode.is_diagonal(on(np.stack([np.eye(2)] * 2)))
    assert not nmode.is_symmetric(on(np.ones((2, 3))))
    assert not nmode.is_symmetric(on([[1, 1 + 1e-12], [1, 1]]))
    assert not nmode.is_symmetric(on([[0, 1e-200], [2e-200, 0]]))
    assert not nmode.is_symmetric(on([[0, 2**60], [2**60 + 1, 0]]))
    assert not nmode.is_symmetric(on([[0, 1j], [-1j, 0]]))
    assert not nmode.is_symmetric(on([[np.inf, 1], [2, 0]]))
    assert not nmode.is_symmetric(on([[0, np.nan], [2, 0]]))
    assert nmode.is_symmetric(on([[np.nan, np.inf], [np.inf, 0]]))
    assert nmode.is_symmetric(on(np.eye(3, dtype=bool)))


X, LONG = np.ones((2, 3, 4)), np.ones((10**4, 1))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nmode.unfold(X, 3), ValueError, "mode 3 is out of range.*use -3 to 2"),
        (lambda: nmode.unfold(X, 1.0), TypeError, "mode must be an integer"),
        (lambda: nmode.unfold(X, True), TypeError, "mode must be an integer"),
        (lambda: nmode.unfold(1.0, 0), ValueError, "order 0"),
        (lambda: nmode.unfold(X, 0, order="K"), ValueError, "order must be 'F'"),
        (lambda: nmode.unfold(nmode.CPTensor(None, [LONG]), 0), TypeError, "got a CPTensor"),
        (lambda: nmode.fold(np.ones((3, 8)), 0, X.shape), ValueError, r"shape \(2, 12\)"),
        (lambda: nmode.fold(np.ones((3, 8)), 0, (3, -1)), ValueError, "shape must be at least 0"),
        (lambda: nmode.fiber(X, 0, (1,)), ValueError, "index must fix the 2 other modes"),
        (lambda: nmode.fiber(X, 0, (1, 4)), ValueError, "index has 4 for mode 2"),
        (lambda: nmode.slices(X, -4), ValueError, "mode -4"),
        (lambda: nmode.mode_product(X, np.ones((3, 5)), 1), ValueError, r"u for mode 1.*\(J, 3\)"),
        (lambda: nmode.mode_product(X, X, 2), ValueError, "u for mode 2"),
        (lambda: nmode.mode_product(X, ["a", "b"], 0), TypeError, "must hold numbers"),
        (lambda: nmode.multi_mode_product(X, [X[0]]), ValueError, "one item for each"),
        (lambda: nmode.multi_mode_product(X, [X[0]] * 2, [2, -1]), ValueError, "repeat a mode"),
        (lambda: nmode.multi_mode_product(X, X[0], [2]), TypeError, "us must be a list"),
        (lambda: nmode.multi_mode_product(X[:1, :1, :1], [LONG] * 3), ValueError, "limit"),
        (lambda: nmode.kronecker([]), ValueError, "arrays must not be empty"),
        (lambda: nmode.kronecker([LONG] * 3), ValueError, "limit"),
        (lambda: nmode.khatri_rao(X), TypeError, "matrices must be a list"),
        (lambda: nmode.khatri_rao([X[0], LONG]), ValueError, "same number of columns"),
        (lambda: nmode.khatri_rao([LONG] * 3), ValueError, "limit"),
        (lambda: nmode.hadamard([X, X[0]]), ValueError, "one shape"),
        (lambda: nmode.outer([X[0]]), ValueError, "one axis"),
        (lambda: nmode.outer([LONG[:, 0]] * 3), ValueError, "limit"),
        (lambda: nmode.diagonal_tensor(X, 2), ValueError, "values must be a vector"),
        (lambda: nmode.diagonal_tensor([1], 0), ValueError, "ndim must be at least 1"),
        (lambda: nmode.diagonal_tensor([1, 2], 10**9), ValueError, "limit"),
        (lambda: nmode.symmetrize(X), ValueError, "same size"),
        (lambda: nmode.is_symmetric(X, (0, 0)), ValueError, "repeat a mode"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_positions_may_be_what_argmax_returns(on_native):
    x = on_native(np.arange(24.0).reshape(2, 3, 4))
    row = x[0, :, 0].argmax()
    assert nmode.fiber(x, 0, (row, 1)).tolist() == [9, 21]
    with pytest.raises(TypeError, match="index"):
        nmode.fiber(x, 0, (row > 0, 1))


def test_a_field_of_records_moves_to_any_backend(on_native):
    records = np.array([(1.5, 1), (2.5, 2)], dtype=[("value", "f8"), ("flag", "i1")])
    moved = nmode.asarray(records["value"], on_native.backend)
    assert moved.tolist() == [1.5, 2.5]
