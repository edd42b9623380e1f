import warnings

import numpy as np
import pytest

import nmode
from tests.cp.helpers import dense, host, true_error
from tests.reference import cp_dense, low_rank


@pytest.fixture
def x(rng):
    return low_rank(rng, (8, 7, 6), 2)


@pytest.mark.parametrize("accelerate", [True, False])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("make", "rank"),
    [
        (lambda rng: np.ones((2, 3, 4)), 2),
        (lambda rng: rng.standard_normal((10, 2, 2)), 5),
        (lambda rng: low_rank(rng, (8, 7, 6), 2) * (np.arange(6) != 2), 2),
        (lambda rng: low_rank(rng, (8, 1, 6), 2), 2),
        (lambda rng: np.full((1, 1, 1), -3.0), 2),
        (lambda rng: low_rank(rng, (8, 6), 2), 2),
        (lambda rng: rng.standard_normal((4, 3)), 5),
        (lambda rng: low_rank(rng, (3, 2) * 4, 2), 2),
        (lambda rng: low_rank(rng, (8, 7, 6), 2), 2),
    ],
)
def test_exact_fits(on, rng, make, rank, dtype, accelerate):
    x = make(rng).astype(dtype)
    model = nmode.cp_als(on(x), rank, accelerate=accelerate)
    eps = float(np.finfo(dtype).eps)
    assert model.info.converged
    assert on.numpy(model.weights).dtype == dtype
    assert true_error(x, model) < 100 * eps
    assert model.info.error == pytest.approx(true_error(x, model), abs=10 * eps)


@pytest.mark.parametrize("options", [{}, {"nonnegative": True}, {"ridge": 0.1}, {"starts": 2}])
def test_all_zeros(on, options):
    model = nmode.cp_als(on(np.zeros((3, 4, 5))), 2, **options)
    assert (model.info.error, model.info.converged) == (0, True)
    assert not dense(model).any()


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [(np.float32, 1e-25), (np.float32, 1e20), (np.float64, 1e-200), (np.float64, 1e200)],
)
@pytest.mark.parametrize("init", ["auto", "given"])
def test_extreme_scales(on, rng, dtype, scale, init):
    x = low_rank(rng, (8, 7, 6), 2, 0.1, dtype)
    if init == "given":
        init = (None, [f + 0.2 * rng.random(f.shape) for f in nmode.cp_als(x, 2).factors])
    model = nmode.cp_als(on(x * dtype(scale)), 2, init=init)
    assert model.info.error == pytest.approx(nmode.cp_als(x, 2).info.error, rel=1e-4)
    assert true_error(x * dtype(scale), model) == pytest.approx(model.info.error, rel=1e-4)


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
@pytest.mark.parametrize("rank", [2, 8])
def test_complex(on, rng, dtype, rank):
    x = low_rank(rng, (10, 11, 9), rank, dtype=dtype)
    assert true_error(x, nmode.cp_als(on(x), rank)) < 100 * np.finfo(dtype).eps


@pytest.mark.parametrize("dtype", [np.int64, np.uint8, bool])
def test_integers_are_fitted_as_floats(on, dtype):
    x = (255 - np.arange(24).reshape(2, 3, 4) ** 2 % 7 * (dtype is not bool or 51)).astype(dtype)
    model = nmode.cp_als(on(x), 1)
    floats = on.xp.astype(on(x), on.backend.default_float(on.device))
    np.testing.assert_array_equal(dense(model), dense(nmode.cp_als(floats, 1)))


def test_layouts(rng, tmp_path):
    x = low_rank(rng, (8, 7, 6), 2, 0.1)
    np.save(tmp_path / "x.npy", x)
    layouts = [
        np.asfortranarray(x),
        x.transpose(1, 2, 0).copy().transpose(2, 0, 1),
        np.repeat(x, 2, axis=1)[:, ::2],
        x[::-1].copy()[::-1],
        np.broadcast_to(x, x.shape),
        x.astype(">f8"),
        np.load(tmp_path / "x.npy", mmap_mode="r"),
        x.tolist(),
    ]
    expected = nmode.cp_als(x, 2, tol=0, max_iter=6)
    for layout in layouts:
        model = nmode.cp_als(layout, np.int64(2), tol=0, max_iter=6)
        np.testing.assert_allclose(model.factors[0], expected.factors[0], atol=1e-9)


@pytest.mark.parametrize(
    ("options", "match"),
    [
        *[({"rank": rank}, "rank") for rank in (0, -1, 2.0, True, None)],
        ({"rank": 10**9}, "limit"),
        ({"x": np.ones((0, 2, 2))}, "size 0"),
        ({"x": np.ones(3)}, "at least 2 modes"),
        ({"x": 1.0}, "at least 2 modes"),
        ({"x": np.full((2, 2), "a")}, "numbers"),
        ({"x": np.full((2, 2), np.nan)}, "no observed entry"),
        ({"x": np.ones((2, 2), complex), "nonnegative": True}, "real"),
        ({"batch_dims": 2}, "batch_dims"),
        ({"init": "hosvd"}, "init"),
        ({"init": (None, [np.ones((8, 2)), np.ones((7, 2))])}, "init"),
        ({"init": (None, [np.ones((n, 3)) for n in (8, 7, 6)])}, "init"),
        ({"init": (None, [np.full((n, 2), np.nan) for n in (8, 7, 6)])}, "finite"),
        ({"fixed_modes": [0]}, "init"),
        ({"fixed_modes": [0, 1, 2]}, "fixed_modes"),
        ({"nonnegative": [0, -3]}, "nonnegative"),
        ({"nonnegative": [3]}, "nonnegative"),
        ({"mask": np.ones((8, 7), bool)}, "mask"),
        ({"mask": np.full((8, 7, 6), 0.5)}, "mask"),
        *[({name: -1}, name) for name in ("tol", "max_iter", "ridge", "starts", "seed")],
        ({"callback": 3}, "callback"),
        ({"progress": "yes"}, "progress"),
    ],
)
def test_bad_arguments_are_named(x, options, match):
    with pytest.raises((ValueError, TypeError), match=match):
        nmode.cp_als(**{"x": x, "rank": 2, **options})


def test_infinity_is_located(on, x):
    x = np.asfortranarray(x)
    x[3, 2, 1] = -np.inf
    with pytest.raises(ValueError, match=r"\(3, 2, 1\)"):
        nmode.cp_als(on(x), 2)
    assert nmode.cp_als(on(x), 2, mask=np.isfinite(x)).info.error < 1e-12


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("basis", ["identity", "random"])
def test_border_rank_warns(on, rng, dtype, basis):
    a, b, c = [np.eye(2)] * 3 if basis == "identity" else rng.standard_normal((3, 4, 2))
    x = cp_dense([a[:, [0, 0, 1]], b[:, [0, 1, 0]], c[:, [1, 0, 0]]]).astype(dtype)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = nmode.cp_als(on(x), 2, max_iter=100)
    assert nmode.DegeneracyWarning in [warning.category for warning in caught]
    assert true_error(x, model) < 1e-2


def test_result_is_in_normal_form_on_every_backend(on, rng):
    x = low_rank(rng, (8, 7, 6), 3, 0.05)
    before = x.copy()
    model = host(nmode.cp_als(on(x), 3, init="random", seed=np.random.default_rng(5)))
    assert (np.diff(model.weights) <= 0).all()
    expected = nmode.cp_als(x, 3, init="random", seed=5)
    for factor, same in zip(model.factors, expected.factors, strict=True):
        np.testing.assert_allclose(np.linalg.norm(factor, axis=0), 1)
        np.testing.assert_allclose(factor, same, atol=1e-5)
    np.testing.assert_array_equal(x, before)


@pytest.mark.parametrize(("true_rank", "rank"), [(3, 3), (2, 4)])
@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
def test_a_long_mode_reaches_an_exact_fit(on, rng, true_rank, rank, dtype):
    x = low_rank(rng, (3, 2500, 4), true_rank, dtype=dtype)
    assert nmode.cp_als(on(x), rank).info.error < 200 * np.finfo(dtype).eps
    assert nmode.cp_als(on(x * 0), rank).info.error == 0
