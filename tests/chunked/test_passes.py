"""What is read, how often, and what happens when a read fails."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nmode
from nmode.operands.chunked import storage
from nmode.progress import Progress
from tests.chunked.stores import Recorded
from tests.reference import low_rank

pytestmark = pytest.mark.usefixtures("small_blocks")


@pytest.mark.parametrize("chunks", [(1, 60, 50), (8, 8, 8), (35, 30, 25)])
@pytest.mark.parametrize("noise", [0, 1e-6, 0.1])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_hosvd_takes_three_passes_and_one_for_a_tiny_error(rng, chunks, noise, dtype):
    data = Recorded(low_rank(rng, (70, 60, 50), 3, noise, dtype), chunks)
    assert nmode.hosvd(data, 3).info.error < 1.01 * noise + 100 * np.finfo(dtype).eps
    assert data.passes <= 3 + (noise < 0.1)


@pytest.mark.parametrize("fit", [nmode.hosvd, nmode.hooi])
def test_a_large_tensor_with_a_gap_takes_three_passes(rng, fit):
    data = Recorded(low_rank(rng, (140, 130, 120), 3, noise=0.05), (70, 65, 60))
    assert fit(data, 3).info.error < 0.05
    assert data.passes <= 3


@pytest.mark.parametrize("shape", [(900, 60, 50), (40, 250, 220), (130, 120, 110)])
def test_ranks_that_cut_between_similar_components_keep_the_error_in_memory(rng, shape):
    x = low_rank(rng, shape, 10, noise=0.1)
    for ranks in (5, 8, (8, 4, 6)):
        data = Recorded(x, [size // 2 for size in shape])
        assert nmode.hosvd(data, ranks).info.error < 1.01 * nmode.hosvd(x, ranks).info.error
        assert data.passes <= 3


@pytest.mark.parametrize("holes", [False, True])
def test_a_sweep_of_als_shares_its_passes(rng, holes):
    x = low_rank(rng, (60, 60, 60), 2, noise=0.1)
    data = Recorded(np.where(holes & (x > 2), np.nan, x), (30, 30, 30))
    nmode.cp_als(data, 2, init="random", accelerate=False, tol=0, max_iter=8)
    assert data.passes <= 1 + 1.5 * 8


def test_a_sweep_of_hooi_shares_its_passes(rng):
    data = Recorded(low_rank(rng, (60, 60, 60), 2, noise=0.1), (30, 30, 30))
    nmode.hooi(data, 2, init="random", tol=0, max_iter=8)
    assert data.passes <= 2 + 1.5 * 8


@pytest.mark.parametrize("shape", [(130, 120, 110), (110, 130, 120)])
def test_hooi_starts_so_well_that_one_sweep_confirms_it(rng, shape):
    data = Recorded(low_rank(rng, shape, 2, noise=0.1), [size // 2 for size in shape])
    assert nmode.hooi(data, 2).info.iterations == 1
    assert data.passes <= 5


def test_cp_does_most_sweeps_on_a_core(rng):
    data = Recorded(low_rank(rng, (130, 120, 110), 5, noise=0.1), (65, 60, 55))
    model = nmode.cp_als(data, 5)
    assert model.info.error < 0.1
    assert data.passes <= 8


@given(st.lists(st.tuples(st.integers(1, 30), st.integers(1, 12)), min_size=1, max_size=4))
def test_blocks_are_whole_chunks_of_bounded_size_that_cover_the_data_once(axes):
    shape, chunks = zip(*axes, strict=True)
    data, covered = Recorded(np.ones(shape), chunks), np.zeros(shape)
    assert nmode.norm(data) == pytest.approx(covered.size**0.5)
    for region in data.reads:
        covered[region] += 1
        assert covered[region].size <= max(storage.BLOCK_ENTRIES, np.prod(chunks))
        assert all(span.start % chunk == 0 for span, chunk in zip(region, chunks, strict=True))
    assert (covered == 1).all()


@pytest.mark.parametrize("fit", [nmode.cp_als, nmode.hosvd, nmode.hooi])
def test_memory_stays_far_below_the_data(rng, fit, monkeypatch):
    monkeypatch.setattr(storage, "BLOCK_ENTRIES", 2**16)
    data = Recorded((100 * low_rank(rng, (200, 200, 200), 2, 0.1)).astype(np.int16), (1, 50, 50))
    tracemalloc.start()
    try:
        fit(data, 2)
        assert tracemalloc.get_traced_memory()[1] < 8 * data.x.size / 6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("fit", [nmode.cp_als, nmode.hosvd, nmode.hooi])
def test_a_failed_read_raises_whenever_it_comes(x, fit):
    healthy = Recorded(x, (9, 7, 11))
    fit(healthy, 2)
    for read in (0, len(healthy.reads) // 2, len(healthy.reads) - 1):
        with pytest.raises(OSError, match="disk is gone"):
            fit(Recorded(x, (9, 7, 11), fails_at=read), 2)


def test_a_damaged_chunk_raises(tmp_path, x):
    data = pytest.importorskip("zarr").create_array(tmp_path, data=x, chunks=(9, 7, 11))
    (tmp_path / "c/1/1/1").write_bytes(b"not zstd")
    with pytest.raises(RuntimeError, match="decompression"):
        nmode.hosvd(data, 2)


@pytest.mark.parametrize("work", [nmode.norm, lambda x: nmode.hosvd(x, 2)])
@pytest.mark.parametrize("size", [4, 18])
def test_a_short_read_raises(x, work, size):
    data = Recorded(x[:-1, :size], (9, 7, 11))
    data.shape = x[:, :size].shape
    with pytest.raises(ValueError, match="gave shape"):
        work(data)


@pytest.mark.parametrize("kind", ["memmap", "dask"])
def test_progress_moves_within_a_pass(store_as, x, kind, monkeypatch):
    notes = []
    monkeypatch.setattr(Progress, "update", lambda self, steps=0, note="": notes.append(note))
    nmode.hosvd(store_as(kind, x), 2)
    assert len({note for note in notes if note.startswith("pass 1: ")}) > 3
