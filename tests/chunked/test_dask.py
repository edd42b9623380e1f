"""What only Dask arrays can be, and a model's tensor as one."""

import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest

import nmode
from benchmarks.harness import peak_bytes
from nmode.algebra.subspace import leading_subspace
from nmode.operands.chunked import storage
from nmode.operands.intake import take_in
from nmode.progress import Progress
from tests.chunked.stores import Recorded, assert_same_model
from tests.reference import low_rank, relative_error
from tests.tucker.helpers import leading

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")


def cp(x, **options):
    return nmode.cp_als(x, 3, init="random", tol=0, max_iter=3, accelerate=False, **options)


@pytest.mark.parametrize("chunks", [-1, (1, -1, -1), (3, 4, 5), ((1, 0, 21), (17, 1), (2, 14))])
def test_any_chunks(x, chunks):
    assert_same_model(cp(da.from_array(x, chunks)), cp(x))
    assert nmode.hosvd(da.from_array(x, chunks), 3).info.error < 0.0505


def test_blocks_in_different_memory_orders(x):
    mixed = da.concatenate([da.from_array(x[:9].T.copy(), 9).T, da.from_array(x[9:], 9)])
    assert_same_model(cp(mixed), cp(x))
    assert_same_model(cp(mixed, mask=x < 3), cp(x, mask=x < 3))


def test_masked_blocks(x):
    masked = da.ma.masked_greater(da.from_array(x, 9), 3)
    assert_same_model(cp(masked), cp(x, mask=x <= 3))
    with pytest.raises(TypeError, match="masked array"):
        nmode.norm(masked)


def test_xarray_is_never_computed_whole_and_keeps_its_labels(x):
    xarray, source = pytest.importorskip("xarray"), Recorded(x, (9, 9, 9))
    labelled = xarray.DataArray(da.from_array(source, 9, name=False), dims=["time", "y", "x"])
    model = cp(labelled, mask=(labelled < 3).transpose("x", "time", "y"))
    assert model.mode_names == ("time", "y", "x")
    assert_same_model(model, cp(x, mask=x < 3))
    assert max(x[region].size for region in source.reads) == 9**3


@pytest.mark.parametrize("holes", [False, True])
@pytest.mark.parametrize("fit", [nmode.cp_als, nmode.hooi])
def test_the_model_has_the_type_of_the_blocks(on, x, fit, holes):
    mask = x < 3 if holes else None
    blocks = da.from_array(x, (11, 18, 16)).map_blocks(on, meta=on(np.empty((0, 0, 0))))
    model = fit(blocks, 3, mask=mask)
    error = relative_error(x, on.numpy(model.to_dense()), x < 3 if holes else True)
    assert error == pytest.approx(fit(x, 3, mask=mask).info.error, rel=1e-3)
    on.assert_close(nmode.norm(blocks), np.linalg.norm(x))


def test_unknown_sizes_are_refused(x):
    data = da.from_array(x, 9)
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        cp(data[data[:, 0, 0] > 0])


def test_a_failed_read_raises(x):
    with pytest.raises(OSError, match="disk is gone"):
        cp(da.from_array(Recorded(x, (9, 9, 9), fails_at=30), 9, name=False))


@pytest.mark.parametrize("fit", [nmode.cp_als, nmode.hooi])
def test_the_active_scheduler_is_used_and_graphs_do_not_grow(x, fit):
    def sizes(sweeps):
        seen = []

        def scheduler(graph, keys, **options):
            seen.append(len(graph))
            return dask.get(graph, keys, **options)

        with dask.config.set(scheduler=scheduler):
            fit(da.from_array(x, 11), 2, tol=0, max_iter=sweeps)
        return seen

    short, long = sizes(2), sizes(10)
    assert len(long) > len(short)
    assert max(long) == max(short)


def test_dask_is_not_imported_for_other_data(tmp_path):
    np.save(tmp_path / "x.npy", np.ones((3, 4, 5)))
    script = (
        f"import sys; sys.path[:] = {sys.path!r}; import numpy as np, nmode;"
        "x = np.load('x.npy', mmap_mode='r'); nmode.norm(x); nmode.hosvd(x, 1);"
        "assert 'dask' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.parametrize("fit", [nmode.cp_als, nmode.hosvd])
@pytest.mark.parametrize("batch_dims", [0, 1])
def test_a_model_builds_its_tensor_in_blocks(on, x, fit, batch_dims):
    model = fit(
        on(x), 2, batch_dims=batch_dims, **{"tol": 0, "max_iter": 2} if fit is nmode.cp_als else {}
    )
    lazy = model.to_dask((9, 7, -1))
    assert lazy.chunks == ((9, 9, 4), (7, 7, 4), (16,))
    np.testing.assert_allclose(
        nmode.asarray(lazy.compute(), "numpy"), on.numpy(model.to_dense()), atol=1e-12
    )


@pytest.mark.skipif(not find_spec("dask.array._array_expr"), reason="this Dask has none for arrays")
def test_with_query_planning():
    script = (
        f"import sys; sys.path[:] = {sys.path!r}; import dask, numpy as np, nmode;"
        "dask.config.set({'array.query-planning': True});"
        "model = nmode.CPTensor(None, [np.arange(1.0, 5.0)] * 3); x = model.to_dask(2);"
        "assert np.array_equal(x.compute(), model.to_dense());"
        "fits = [nmode.hooi(x, 1, mask=mask) for mask in (x < 60, x.compute() < 60)];"
        "assert [fit.info.missing for fit in fits] == [1, 1];"
        "assert nmode.hosvd(x, 1, sequential=False).info.error < 1e-12"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_tensor_beyond_any_memory_is_lazy():
    model = nmode.CPTensor(None, [np.arange(5000.0)] * 3)
    assert model.to_dask()[7, 4000, 3].compute() == 7 * 4000 * 3


@pytest.mark.parametrize("work", [cp, nmode.norm])
def test_sparse_blocks_are_refused(x, work):
    with pytest.raises(TypeError, match="dense blocks"):
        work(da.from_array(x, 9).map_blocks(pytest.importorskip("sparse").COO))


@pytest.mark.parametrize("size", [12, 480], ids=["Gram matrix", "range finder"])
@pytest.mark.parametrize("mean", [0, 1e8])
def test_a_mode_that_is_cut_into_slices_is_never_gathered(rng, monkeypatch, size, mean):
    monkeypatch.setattr(storage, "HELD_ENTRIES", 2**18)
    x = low_rank(rng, (size, 12000 // size, 200), 3, noise=0.1) + mean
    slices = da.from_array(x, (size // 12, -1, -1), name=False).map_blocks(np.array)
    operand, found = take_in(slices, Progress("", None, show=False)).operand, []
    with dask.config.set(scheduler="sync"):
        peak = peak_bytes(lambda: found.append(leading_subspace(operand, 0, 2, 1e-6)))
    assert peak < 0.6 * x.nbytes
    assert np.linalg.svd(found[0].T @ leading(x, 0, 2), compute_uv=False).min() > 0.9999
