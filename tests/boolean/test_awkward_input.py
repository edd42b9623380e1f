import numpy as np
import pytest
import scipy.sparse

import nmode
from tests.boolean.definitions import checked, planted, sparse

FITS = pytest.mark.parametrize("fit", [nmode.saboteur, nmode.boolean_cp])
X, _ = planted(np.random.default_rng(0), (8, 7, 6), 3, noise=0.1)


def with_empty_slice():
    x = np.ones((3, 4, 3), bool)
    x[:, :, 1] = False
    return x


@FITS
@pytest.mark.parametrize(
    ("x", "k"),
    [
        (np.zeros((3, 4, 5), bool), 2),
        (np.ones((3, 4, 5), bool), 5),
        (with_empty_slice(), 2),
        (np.eye(3, dtype=bool)[None], 3),
        (np.ones((3, 4, 1), bool), 1),
        (np.eye(4, dtype=bool), 4),
        (planted(np.random.default_rng(1), (2,) * 7 + (3,), 2, 0.9)[0], 3),
    ],
    ids=["zeros", "equal", "empty slice", "one row", "one slice", "order 2", "order 8"],
)
def test_exact_cases(on_native, storage, fit, x, k):
    model = fit(on_native(x), k)
    np.testing.assert_array_equal(checked(on_native, model, x), x)
    assert model.rank == k


@FITS
def test_forms_of_one_tensor_give_one_model(fit, storage, tmp_path):
    np.save(tmp_path / "x.npy", X)
    stored_zeros = nmode.SparseTensor(np.indices(X.shape).reshape(3, -1), X.ravel() * 1.0, X.shape)
    forms = [
        *(X.astype(dtype) for dtype in ("u1", "i8", "f2", ">f8", "c8")),
        X.tolist(),
        np.asfortranarray(X),
        X[::-1].copy()[::-1],
        np.repeat(X, 2, axis=1)[:, ::2],
        np.load(tmp_path / "x.npy", mmap_mode="r"),
        scipy.sparse.coo_array(X),
        stored_zeros,
    ]
    expected = fit(X, 3, samples=2).to_dense()
    for form in forms:
        model = fit(form, np.int64(3), samples=2, seed=np.random.default_rng(0))
        np.testing.assert_array_equal(model.to_dense(), expected)


@FITS
def test_torch_forms_and_modes(on_torch, fit):
    import torch

    x, expected = on_torch(X), fit(X, 3).info
    assert fit(x.to_sparse(), 3).info == expected
    assert fit(x.float().requires_grad_(), 3).info == expected
    with torch.autocast(x.device.type), torch.inference_mode():
        assert fit(x.bfloat16(), 3).info == expected


@FITS
def test_input_is_unchanged_and_nothing_is_printed(fit, storage, capsys):
    x = X.copy()
    fit(x, 2)
    np.testing.assert_array_equal(x, X)
    assert x.flags.writeable
    assert capsys.readouterr() == ("", "")
    fit(x, 2, progress=True)
    assert fit.__name__ in capsys.readouterr().err


@FITS
@pytest.mark.parametrize("value", [2.0, -1.0, 0.5, np.inf])
def test_other_values_are_an_error_that_says_how_to_threshold(on, fit, value):
    x = X.astype(float)
    x[1, 2, 3] = value
    counts = nmode.SparseTensor(on([[0], [0], [0]]), on([value]), X.shape)
    for form in (on(x), counts):
        with pytest.raises(ValueError, match=f"only 0 and 1, got {value}; threshold it.* x > 0"):
            fit(form, 2)


@FITS
@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"mode": 3}, ValueError),
        ({"mode": "time"}, ValueError),
        ({"samples": 0}, ValueError),
        ({"samples": 10**9}, ValueError),
        ({"weight": 0}, ValueError),
        ({"weight": np.nan}, ValueError),
        ({"weight": "1"}, TypeError),
        ({"seed": 0.5}, TypeError),
        ({"progress": "yes"}, TypeError),
    ],
)
def test_bad_options_are_named(fit, options, error):
    with pytest.raises(error, match=next(iter(options))):
        fit(X, 2, **options)


@pytest.mark.parametrize("count", [0, -1, 2.0, True, "auto", 10**9])
def test_bad_counts_are_named(count):
    for fit, name in [(nmode.saboteur, "k"), (nmode.boolean_cp, "rank")]:
        with pytest.raises((TypeError, ValueError), match=f"^{name} must"):
            fit(X, count)


def test_more_clusters_than_slices(on):
    for x in (on(X), sparse(on, X)):
        with pytest.raises(ValueError, match="at most the number of slices, 6, got 7"):
            nmode.saboteur(x, 7)
    with pytest.raises(TypeError, match="refine"):
        nmode.saboteur(on(X), 2, refine="no")


@FITS
@pytest.mark.parametrize(
    ("x", "message"),
    [
        (np.zeros((2, 0, 3)), "size 0"),
        (np.zeros(3), "at least 2 modes"),
        (np.full((2, 2), "1"), "Booleans or numbers"),
        (np.full((2, 2), np.nan), "no observed entry"),
        (nmode.BooleanCP([[1], [1]]), "to_dense"),
        (nmode.SparseTensor([[0], [0]], [True], (10**13, 2)), "limit"),
        (nmode.SparseTensor([[0], [0]], [True], (2, 10**13)), "limit"),
    ],
)
def test_unusable_data(fit, x, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(x, 1)


def test_chunked_data_is_refused():
    with pytest.raises(TypeError, match="in memory"):
        nmode.saboteur(pytest.importorskip("dask.array").from_array(X), 2)
