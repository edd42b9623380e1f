"""Fits on worker processes, which the tests start on the loopback interface."""

import logging

import numpy as np
import pytest

import nmode
from nmode.progress import Progress
from tests.chunked.stores import Recorded, assert_same_model, stored
from tests.reference import low_rank

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")
distributed = pytest.importorskip("distributed")

# A busy machine must not pass for a lost worker.
PATIENT = {"distributed.scheduler.worker-ttl": None, "distributed.comm.timeouts.connect": "300s"}


@pytest.fixture(scope="module")
def client():
    with (
        dask.config.set(PATIENT),
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            silence_logs=logging.CRITICAL,
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def x():
    return low_rank(np.random.default_rng(0), (120, 100, 90), 3, noise=0.1)


@pytest.fixture
def spread(client, x):
    # Data inside the graph can be sent again, as data in a file can be read again.
    blocks = da.from_array(x, (30, 50, 90)).map_blocks(np.copy).persist()
    distributed.wait(blocks)
    return blocks


def cp(x, **options):
    return nmode.cp_als(x, 3, init="random", accelerate=False, tol=0, max_iter=6, **options)


def received_bytes(client):
    def count(dask_worker):
        return sum(transfer["total"] for transfer in dask_worker.transfer_incoming_log)

    return sum(client.run(count).values())


@pytest.mark.parametrize("fit", [nmode.cp_als, nmode.hosvd, nmode.hooi])
def test_blocks_stay_where_they_are(client, spread, x, fit):
    before = received_bytes(client)
    assert fit(spread, 3).info.error == pytest.approx(fit(x, 3).info.error, rel=0.01)
    assert received_bytes(client) - before < x.nbytes / spread.npartitions


def test_holes_and_measures(spread, x):
    assert_same_model(cp(spread, mask=x < 3), cp(x, mask=x < 3))
    assert nmode.norm(spread) == pytest.approx(np.linalg.norm(x))


@pytest.mark.parametrize("kind", ["h5py", "zarr"])
def test_a_mask_on_disk(spread, x, kind, tmp_path):
    mask = stored(kind, x < 3, tmp_path / "mask", (40, 50, 90))
    assert_same_model(cp(spread, mask=mask), cp(x, mask=x < 3))


def test_annotations_are_kept(client, x, tmp_path):
    def fails_once(block, block_id=None):
        if not (seen := tmp_path / str(block_id)).exists():
            seen.touch()
            raise OSError("try again")
        return block

    part = x[:20, :20, :20]
    with dask.annotate(retries=3):
        flaky = da.from_array(part, (10, 20, 20)).map_blocks(fails_once, meta=part)
    assert_same_model(cp(flaky + 1, mask=part < 3), cp(part + 1, mask=part < 3))


def test_many_blocks_that_are_not_persisted_show_progress(client, x, monkeypatch):
    notes = set()
    monkeypatch.setattr(Progress, "update", lambda self, steps=0, note="": notes.add(note))
    model = nmode.hosvd(da.from_array(x[:40, :40, :40], 10) * 2, 3)
    assert model.info.error == pytest.approx(nmode.hosvd(x[:40, :40, :40], 3).info.error, rel=0.01)
    assert len({note for note in notes if note.startswith("pass 1: ")}) > 2


def test_the_scheduler_forgets_finished_sweeps(client, spread):
    counts = []
    tasks = client.cluster.scheduler.tasks
    nmode.cp_als(
        spread,
        3,
        accelerate=False,
        tol=0,
        max_iter=20,
        callback=lambda model: counts.append(len(tasks)),
    )
    assert max(counts[10:]) <= 5 * spread.npartitions


def test_a_model_is_rebuilt_on_the_workers(spread, x):
    model = nmode.hosvd(x, 3)
    error = nmode.norm(spread - model.to_dask(spread.chunks)) / nmode.norm(spread)
    assert error == pytest.approx(model.info.error)


def test_a_failed_read_raises(client, x):
    source = Recorded(x[:20, :20, :20], (10, 10, 10), fails_at=0)
    with pytest.raises(OSError, match="disk is gone"):
        cp(da.from_array(source, 10, name=False, meta=x))


def test_a_worker_that_dies_in_mid_fit_changes_nothing(client, spread, x):
    holders = client.who_has(spread)
    victim = next(
        w for w in client.cluster.workers.values() if w.worker_address == min(holders.values())[0]
    )
    address = victim.worker_address

    def kill_after_two_sweeps(model):
        if model.info.iterations == 2:
            client.sync(victim.process.process.kill)

    assert_same_model(cp(spread, callback=kill_after_two_sweeps), cp(x), rtol=1e-10)
    assert address not in client.nthreads()
