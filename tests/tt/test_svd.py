"""The TT-SVD against the textbook's, on every route and storage."""

import tracemalloc

import numpy as np
import pytest

import nmode
from nmode.operands.chunked import storage
from nmode.tt import sketch, svd
from tests.reference import normal
from tests.tt.helpers import dense, distance, random_cores, smooth, textbook


@pytest.fixture
def as_if_large(monkeypatch):
    monkeypatch.setattr(svd, "_SMALL", 64)
    monkeypatch.setattr(svd, "_FEW_ROWS", 32)
    monkeypatch.setattr(svd, "_ROWS_PER_RANK", 3)
    monkeypatch.setattr(sketch, "_LARGE", 64)


def planted(rng, shape, rank, noise, dtype=np.float64):
    x = dense(random_cores(rng, shape, rank, dtype=dtype))
    return x / x.std() + noise * normal(rng, shape, dtype)


def checked(x, model):
    error = distance(x, dense(model))
    assert model.info.error == pytest.approx(error, rel=1e-2, abs=1e-15)
    return error


@pytest.mark.usefixtures("as_if_large")
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("shape", [(90, 100), (3, 1, 300, 4), (10,) * 4, (2,) * 14])
def test_ranks_give_the_textbook_error(on, rng, shape, order):
    for noise, rank, dtype in [(0, 3, float), (0, 5, float), (1e-3, 3, complex), (1, 4, float)]:
        x = np.asarray(planted(rng, shape, 3, noise, dtype), order=order)
        model, (ranks, error) = nmode.tt_svd(on(x), rank), textbook(x, rank)
        assert model.ranks == ranks
        assert checked(x, model) <= 1.002 * error + 2e-14
        for core in model.cores[:-1]:
            columns = on.numpy(core).reshape(-1, core.shape[2])
            assert np.allclose(columns.conj().T @ columns, np.eye(core.shape[2]))


@pytest.mark.usefixtures("as_if_large")
@pytest.mark.parametrize("shape", [(15,) * 4, (4,) * 8])
@pytest.mark.parametrize(
    ("dtype", "target"),
    [(np.float64, 1e-3), (np.float64, 1e-8), (np.float64, 1e-14), (np.float32, 2e-6)],
)
def test_max_error_holds_at_the_textbook_ranks(on_native, shape, dtype, target):
    x = smooth(shape).astype(dtype)
    model = nmode.tt_svd(on_native(x), max_error=target)
    assert model.dtype == on_native(x).dtype
    assert distance(x, dense(model)) <= target
    spare = target < 100 * np.finfo(dtype).eps  # there, rounding takes a part of the target
    assert np.all(np.array(model.ranks) - spare <= textbook(1.0 * x, max_error=target)[0])


@pytest.mark.usefixtures("as_if_large")
def test_a_component_that_the_drawn_rows_miss_is_found(rng):
    for noise in (0, 1e-3):
        x = planted(rng, (15,) * 4, 2, noise)
        x[7, 3, 2, 9] += 300
        assert checked(x, nmode.tt_svd(x, 2)) <= 1.002 * textbook(x, 2)[1]
        assert checked(x, nmode.tt_svd(x, max_error=0.01)) <= 0.01


@pytest.mark.usefixtures("as_if_large")
@pytest.mark.parametrize("kind", ["permuted", "strided", "memmap", "fortran", "h5py", "dask"])
def test_storage_does_not_matter(rng, kind, tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "BLOCK_ENTRIES", 2000)
    x = smooth((5, 4, 6, 5, 4, 3)) + 1e-11 * rng.random((5, 4, 6, 5, 4, 3))
    if kind == "permuted":
        stored = np.moveaxis(np.moveaxis(x, 1, 4).copy(), 4, 1)
    elif kind == "strided":
        stored = np.repeat(x, 2, axis=2)[:, :, ::2]
    elif kind == "dask":
        stored = pytest.importorskip("dask.array").from_array(x, (3, 4, 3, 5, 4, 3))
    elif kind == "h5py":
        file = pytest.importorskip("h5py").File(tmp_path / "x.h5", "w")
        stored = file.create_dataset("x", data=x, chunks=(2, 2, 3, 5, 2, 3))
    else:
        np.save(tmp_path / "x.npy", np.asfortranarray(x) if kind == "fortran" else x)
        stored = np.load(tmp_path / "x.npy", mmap_mode="r")
    assert checked(x, nmode.tt_svd(stored, 3)) == pytest.approx(textbook(x, 3)[1], rel=1e-3)
    model = nmode.tt_svd(stored, max_error=1e-9)
    assert checked(x, model) <= 1e-9
    assert model.ranks == nmode.tt_svd(x, max_error=1e-9).ranks


@pytest.mark.parametrize("order", "CF")
def test_memory_stays_below_half_of_the_data(rng, order):
    x = np.asarray(rng.random((2,) * 21), order=order)
    tracemalloc.start()
    nmode.tt_svd(x, 4)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    share = peak / x.nbytes
    assert share < 0.5


@pytest.mark.parametrize("scale", [0, 1e-200, 1e200])
def test_extreme_scales(on, rng, scale):
    x = planted(rng, (4, 5, 6), 2, 0)
    model = nmode.tt_svd(on(x * scale), max_error=1e-9)
    assert model.ranks == ((2, 2) if scale else (1, 1))
    on.assert_close(model.to_dense(), x * scale)


def test_gradients(on_torch, rng):
    import torch

    def fit(x):
        model = nmode.tt_svd(x, (2, 3, 2))
        return model.to_dense(), *model.cores

    x = on_torch(rng.standard_normal((3, 2, 3, 3))).requires_grad_()
    assert torch.autograd.gradcheck(fit, x, fast_mode=True)
    ones = on_torch(np.ones((3, 3, 3))).requires_grad_()  # whose singular values tie at zero
    nmode.tt_svd(ones, max_error=0.1).to_dense().sum().backward()
    on_torch.assert_close(ones.grad, np.ones((3, 3, 3)))


def test_labels_and_refusals(rng):
    x = rng.random((3, 4, 5))
    labelled = pytest.importorskip("xarray").DataArray(x, dims=["a", "b", "c"])
    model = nmode.tt_svd(labelled, 20)
    assert (model.mode_names, model.ranks) == (("a", "b", "c"), (3, 5))
    assert nmode.inner(labelled.T, model) == pytest.approx(np.sum(x**2))
    with pytest.warns(UserWarning, match="omit ranks"):
        nmode.tt_svd(x, 1, max_error=0.01)
    for arguments, message in [
        ((x,), "give ranks"),
        ((np.where(x > 0.5, x, np.nan), 2), "tt_als"),
        ((nmode.SparseTensor([[0], [0]], [1.0], (2, 2)), 2), "sparse"),
        ((model, 2), "round"),
        ((x, (2, 2, 2)), "the 2 ranks"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            nmode.tt_svd(*arguments)
