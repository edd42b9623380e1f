"""Fits of data on disk and on Dask, against the same fits in memory and the true error."""

import numpy as np
import pytest

import nmode
from nmode.operands.chunked import storage
from tests.chunked.stores import assert_same_model
from tests.reference import low_rank, normal, relative_error

TEXTBOOK = {"init": "random", "tol": 0, "max_iter": 3}


def textbook_cp(x, **options):
    return nmode.cp_als(x, 3, accelerate=False, **TEXTBOOK | options)


def textbook_hooi(x, **options):
    return nmode.hooi(x, (3, 4, 2), **TEXTBOOK | options)


def textbook_hosvd(x):
    return nmode.hosvd(x, (3, 4, 2), sequential=False)


@pytest.mark.parametrize("fit", [textbook_cp, textbook_hooi, textbook_hosvd])
def test_textbook_fits_take_the_same_steps_as_in_memory(store, x, fit):
    assert_same_model(fit(store(x)), fit(x))


@pytest.mark.parametrize("fit", [nmode.cp_als, nmode.hosvd, nmode.hooi])
def test_default_fits_reach_the_error_in_memory_and_report_it(store, x, fit):
    model = fit(store(x), 3)
    assert type(model.factors[0]) is np.ndarray
    assert model.info.error == pytest.approx(relative_error(x, model.to_dense()), rel=1e-6)
    assert model.info.error <= 1.01 * fit(x, 3).info.error


@pytest.mark.parametrize(
    "options",
    [{"starts": 3}, {"nonnegative": True}, {"ridge": 0.1}, {"init": "svd"}],
    ids=str,
)
@pytest.mark.parametrize("holes", [False, True])
def test_options_of_cp_als(store_as, x, options, holes):
    x = np.where(holes & (x > 3), np.nan, x)
    assert_same_model(textbook_cp(store_as("h5py", x), **options), textbook_cp(x, **options))


@pytest.mark.parametrize("shape", [(70, 60), (9, 8, 7, 6), (1, 60, 50), (5, 4, 6, 5, 4)])
@pytest.mark.parametrize("kind", ["fortran", "dask"])
def test_complex_data_of_any_order(store_as, rng, shape, kind):
    x = low_rank(rng, shape, 2, noise=0.1, dtype=np.complex128)
    chunked = store_as(kind, x, chunks=[(size + 1) // 2 for size in shape])
    assert_same_model(textbook_cp(chunked), textbook_cp(x))
    assert_same_model(nmode.hooi(chunked, 2, **TEXTBOOK), nmode.hooi(x, 2, **TEXTBOOK))


@pytest.mark.parametrize("dtype", ["uint8", ">i2", "bool", "float16", ">f8", ">f4"])
@pytest.mark.parametrize("kind", ["memmap", "h5py", "dask"])
def test_any_type_of_storage(store_as, x, dtype, kind):
    x = np.clip(30 * x, 0, 255).astype(dtype)
    assert_same_model(textbook_cp(store_as(kind, x)), textbook_cp(x), rtol=1e-3)


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [(np.float32, 1e-25), (np.float32, 1e20), (np.float64, 1e-200), (np.float64, 1e200)],
)
@pytest.mark.parametrize("fit", [nmode.cp_als, nmode.hosvd, nmode.hooi])
def test_extreme_scales_beside_blocks_of_zeros(store_as, x, dtype, scale, fit):
    x[:9] = 0
    scaled = (x * scale).astype(dtype)
    model = fit(store_as("h5py", scaled), 3)
    assert model.dtype == dtype
    assert relative_error(scaled, model.to_dense()) == pytest.approx(model.info.error, rel=1e-3)
    assert model.info.error == pytest.approx(fit(x, 3).info.error, rel=0.01)


@pytest.mark.parametrize("fit", [nmode.cp_als, nmode.hosvd, nmode.hooi])
def test_zeros_and_exact_data_are_fitted_exactly(store_as, rng, fit):
    zeros = fit(store_as("memmap", np.zeros((20, 15, 10))), 2)
    assert zeros.info.error == 0
    assert not zeros.to_dense().any()
    x = low_rank(rng, (20, 15, 10), 2)
    model = fit(store_as("memmap", x), 2)
    assert max(model.info.error, relative_error(x, model.to_dense())) < 1e-13


@pytest.mark.parametrize("fit", [nmode.hosvd, nmode.hooi])
@pytest.mark.parametrize("target", [1e-2, 1e-10])
def test_max_error_is_met_with_the_ranks_that_memory_needs(store_as, fit, target):
    x = 1 / (1 + np.indices((60, 60, 60)).sum(axis=0))
    model = fit(store_as("h5py", x, chunks=(30, 30, 30)), max_error=target)
    assert relative_error(x, model.to_dense()) <= target
    assert sum(model.ranks) <= sum(fit(x, max_error=target).ranks) + 1


@pytest.mark.parametrize("fit", [textbook_cp, textbook_hooi])
def test_every_way_to_mark_holes_gives_the_model_in_memory(store, store_as, rng, x, fit):
    observed = rng.random(x.shape) < 0.8
    observed[:9, :7], observed[9:18, :7] = False, True  # whole chunks
    expected, junk = fit(x, mask=observed, max_iter=2), np.where(observed, x, np.inf)
    for data, mask in [
        (store(np.where(observed, x, np.nan)), None),
        (store(junk), observed),
        (store(junk), store_as("h5py", observed.astype(np.uint8), chunks=(22, 5, 16))),
        (store(junk), store_as("dask", observed, chunks=(22, 18, 9))),
    ]:
        assert_same_model(fit(data, mask=mask, max_iter=2), expected)


@pytest.mark.parametrize("fit", [nmode.cp_als, nmode.hooi])
def test_default_fits_recover_hidden_entries_and_name_empty_slices(store_as, rng, fit):
    x = low_rank(rng, (20, 15, 10), 2)
    holed = np.where(rng.random(x.shape) < 0.8, x, np.nan)
    holed[13] = np.nan
    with pytest.warns(UserWarning, match="slice 13 of mode 0"):
        model = fit(store_as("memmap", holed), 2)
    x[13] = 0
    assert relative_error(x, model.to_dense()) < 1e-8


def test_bad_entries_are_refused(store, x):
    x[20, 9, 12] = np.nan
    with pytest.raises(ValueError, match="1 missing"):
        nmode.hosvd(store(x), 2)
    x[20, 9, 12] = -np.inf
    for fit in (nmode.cp_als, nmode.hosvd):
        with pytest.raises(ValueError, match=r"infinite.*\(20, 9, 12\)"):
            fit(store(x), 2)
    with pytest.raises(ValueError, match="no observed entry"):
        nmode.cp_als(store(np.full(x.shape, np.nan)), 2)


def test_bad_arguments_are_refused(store_as, x):
    with pytest.raises(ValueError, match="mask must have the shape"):
        nmode.cp_als(store_as("memmap", x), 2, mask=x[1:] > 0)
    with pytest.raises(ValueError, match="mask must hold only"):
        nmode.cp_als(store_as("memmap", x), 2, mask=np.abs(x))
    with pytest.raises(ValueError, match="at least 2 modes"):
        nmode.hosvd(store_as("memmap", x.ravel()), 2)
    with pytest.raises(TypeError, match="must hold numbers"):
        nmode.hosvd(store_as("memmap", x.astype("S3")), 2)
    with pytest.raises(ValueError, match="norm of x is above"):
        nmode.cp_als(store_as("memmap", np.full(x.shape, 6e36, np.float32)), 1)


def test_batches_are_read_into_memory_up_to_a_limit(store, x, monkeypatch):
    assert_same_model(nmode.hosvd(store(x), 2, batch_dims=1), nmode.hosvd(x, 2, batch_dims=1))
    monkeypatch.setattr(storage, "HELD_ENTRIES", x.size - 1)
    with pytest.raises(ValueError, match="fit it in groups"):
        nmode.hosvd(store(x), 2, batch_dims=1)


@pytest.mark.parametrize("fit", [nmode.cp_als, nmode.hosvd, nmode.hooi])
def test_a_small_memory_map_gives_exactly_the_model_in_memory(tmp_path, x, fit):
    np.save(tmp_path / "x.npy", x.astype(">f8"))
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    np.testing.assert_array_equal(fit(mapped, 3).to_dense(), fit(x, 3).to_dense())


def test_a_strided_view_of_a_memory_map(store_as, x):
    view = np.s_[::-1, 1:, ::2]
    mapped = store_as("memmap", x)[view].transpose(1, 2, 0)
    assert_same_model(textbook_cp(mapped), textbook_cp(x[view].transpose(1, 2, 0)))


@pytest.mark.parametrize("fit", [nmode.cp_als, nmode.hooi])
def test_new_slices_may_be_chunked(store, x, fit):
    model = fit(x, 3)
    np.testing.assert_allclose(model.transform(store(x), 1), model.transform(x, 1), atol=1e-10)


@pytest.mark.parametrize(
    ("shape", "ranks", "room"),
    [
        ((40, 36, 32), (2, 2, 2), 2**25),  # projections are held
        ((40, 36, 32), (2, 2, 2), 2000),  # no room for them
        ((60, 56, 52), (2, None, None), 160_000),  # nor for whole modes
        ((900, 12, 10), (2, 2, 2), 2000),  # nor for a long mode
        ((900, 60), (None, 2), 4000),
    ],
)
def test_every_route_of_the_hosvd(store_as, rng, monkeypatch, shape, ranks, room):
    monkeypatch.setattr(storage, "HELD_ENTRIES", room)
    x = low_rank(rng, shape, 2, noise=0.1, dtype=np.complex128)
    model = nmode.hosvd(store_as("h5py", x, chunks=[size // 2 for size in shape]), ranks)
    assert model.info.error == pytest.approx(relative_error(x, model.to_dense()))
    assert model.info.error <= 1.01 * nmode.hosvd(x, ranks).info.error


def test_a_slowly_falling_spectrum_keeps_the_error_in_memory(store_as, rng):
    left, right = (np.linalg.qr(normal(rng, (200, 200)))[0] for _ in range(2))
    scene = (left / np.arange(1, 201)) @ right
    x = scene[:, :, None] * np.ones(200) + 1e-5 * normal(rng, (200, 200, 200))
    model = nmode.hosvd(store_as("dask", x, chunks=x.shape), 5)
    assert model.info.error <= 1.01 * nmode.hosvd(x, 5, sequential=False).info.error
