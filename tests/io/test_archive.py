import datetime as dt
import json
import os
import pickle
import zipfile
from decimal import Decimal
from pathlib import Path
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nmode
from benchmarks.harness import peak_bytes
from tests.io.models import assert_same, models


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.v1"


def labelled(labels):
    return nmode.CPTensor(None, [np.ones(len(labels)), np.ones(1)], mode_labels=[labels, None])


@pytest.mark.parametrize("name", models())
def test_a_model_comes_back_whole_on_any_backend(path, name, on):
    model = models()[name]
    nmode.save(path, model.to(on.backend, device=on.device))
    assert list(path.parent.iterdir()) == [path]
    assert_same(nmode.load(path), model)
    moved = nmode.load(path, on.backend, device=on.device)
    np.testing.assert_allclose(on.numpy(moved.to_dense()), model.to_dense(), rtol=1e-6)


def test_numpy_opens_the_file_without_pickle(path):
    model = models()["cp"]
    nmode.save(path, model)
    with np.load(path, allow_pickle=False) as archive:
        arrays = dict(archive)
    assert json.loads(arrays["nmode"].item())["format"] == 2
    np.testing.assert_array_equal(arrays["model.factors.1"], model.factors[1])


SCALARS = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.floats(), st.complex_numbers()),
    *(st.text(), st.binary(), st.dates(), st.times(), st.datetimes(), st.timedeltas()),
    *(st.decimals(), st.uuids()),
).filter(lambda x: not getattr(x, "fold", 0))  # it means nothing without a time zone


@given(st.lists(SCALARS | st.tuples(SCALARS, SCALARS), min_size=1, max_size=4))
def test_labels_keep_their_type_and_value(path, labels):
    nmode.save(path, labelled(labels))
    assert repr(nmode.load(path).mode_labels[0].tolist()) == repr(labels)


@pytest.mark.parametrize(
    "labels",
    [
        ["1", "null", "NaN", "2024-01-01", '{"array": "model.weights"}', "a\0", "\ud800", ""],
        [1, "1", 1.0, True, 2**70, Path("a/b"), UUID(int=1), Decimal("1.10")],
        [dt.datetime(2024, 10, 27, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris"))],
        [np.datetime64("2024-01"), np.timedelta64(1, "ns"), "a"],
        np.array(["2024-01-01T00:00:00.000000001", "NaT"], "M8[ns]"),
        np.array(["é", "b"]),
        np.array([0.1, np.nan], np.float32),
    ],
)
def test_awkward_labels(path, labels):
    nmode.save(path, labelled(labels))
    assert repr(list(nmode.load(path).mode_labels[0])) == repr(list(labels))


def test_labels_of_pandas_and_of_numpy_strings(path):
    pd = pytest.importorskip("pandas")
    days = pd.date_range("2024-01-01 00:00:00.000000001", periods=2, tz="Asia/Tokyo")
    for labels in [
        days,
        pd.period_range("2024Q1", periods=2, freq="Q"),
        pd.interval_range(0.0, 1.0, 2),
        pd.MultiIndex.from_arrays([days, ["a", "b"], pd.to_timedelta([1, 2])]),
        pd.CategoricalIndex(["b", "a"]),
        pd.Index([1, None], dtype=object),
        np.array(["a", "b"], np.dtypes.StringDType()),
    ]:
        nmode.save(path, labelled(labels))
        assert list(map(repr, nmode.load(path).mode_labels[0])) == list(map(repr, labels))


def test_a_model_in_a_graph_or_in_bfloat16(path, on_torch):
    factor = on_torch([[0.5], [2.0]]).requires_grad_()
    nmode.save(path, nmode.CPTensor(None, [factor.bfloat16()] * 2))
    assert nmode.load(path).to_dense().tolist() == [[0.25, 1], [1, 4]]


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    def disk_full(_):
        raise OSError("no space left")

    path.write_text("old")
    with pytest.raises(TypeError, match=r"cannot save model\.mode_labels\.0\.0, the object"):
        nmode.save(path, labelled([object()]))
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="no space"):
        nmode.save(path, labelled(["a"]))
    assert [file.read_text() for file in path.parent.iterdir()] == ["old"]


@pytest.mark.skipif(os.name != "posix", reason="needs links and permission bits")
def test_saving_follows_a_link_and_keeps_permissions(path):
    path.touch(0o600)
    link = path.with_name("latest")
    link.symlink_to(path)
    nmode.save(link, labelled(["a"]))
    assert (link.is_symlink(), path.stat().st_mode & 0o777) == (True, 0o600)
    assert nmode.load(path).mode_labels[0].tolist() == ["a"]


def test_bad_arguments(path):
    model = labelled(["a"])
    with pytest.raises(TypeError, match="path, the first argument"):
        nmode.save(model, path)
    with pytest.raises(TypeError, match="model must be"):
        nmode.save(path, np.ones(2))
    with pytest.raises(ValueError, match="folder"):
        nmode.save(path.parent, model)
    with pytest.raises(FileNotFoundError, match="no folder"):
        nmode.save(path / "x", model)
    with pytest.raises(FileNotFoundError):
        nmode.load(path)


def test_a_truncated_file(path):
    nmode.save(path, models()["cp"])
    whole = path.read_bytes()
    for length in range(0, len(whole), 97):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="truncated or damaged"):
            nmode.load(path)


def test_a_changed_number_is_noticed(path):
    nmode.save(path, labelled([0.1]))
    path.write_bytes(path.read_bytes().replace(np.array(0.1).tobytes(), np.array(0.2).tobytes()))
    with pytest.raises(ValueError, match="damaged"):
        nmode.load(path)


@pytest.mark.parametrize(
    "write",
    [
        lambda file: np.savez(file, weights=np.ones(2)),
        lambda file: np.save(file, np.ones(2)),
        lambda file: pickle.dump([1], file),
        lambda file: file.write(b"1 1 1 1.0\n"),
    ],
)
def test_a_foreign_file(path, write):
    with path.open("wb") as file:
        write(file)
    with pytest.raises(ValueError, match=r"not a model that nmode\.save wrote"):
        nmode.load(path)


def test_a_newer_file(tmp_path):
    np.savez(tmp_path / "x.npz", nmode=b'{"format": 99, "model": {"tensor_train": {}}}')
    with pytest.raises(ValueError, match=r"format 99.*upgrade nmode"):
        nmode.load(tmp_path / "x.npz")


def test_a_shortage_of_memory_is_not_taken_for_damage(path, monkeypatch):
    def read_array(member, **options):
        raise MemoryError

    nmode.save(path, models()["cp"])
    monkeypatch.setattr(np.lib.format, "read_array", read_array)
    with pytest.raises(MemoryError):
        nmode.load(path)


def test_a_shape_that_the_file_cannot_hold_is_damage(path):
    with zipfile.ZipFile(path, "w") as archive, archive.open("nmode.npy", "w") as member:
        header = {"descr": "<f8", "fortran_order": False, "shape": (10**17,)}
        np.lib.format.write_array_header_1_0(member, header)
    with pytest.raises(ValueError, match=r"damaged.*larger than the file"):
        nmode.load(path)


def test_a_compressed_member_is_not_inflated(tmp_path):
    np.savez_compressed(tmp_path / "x.npz", nmode=np.zeros(10**7, np.uint8))

    def load():
        with pytest.raises(ValueError, match="has been compressed"):
            nmode.load(tmp_path / "x.npz")

    assert peak_bytes(load) < 10**6


def test_a_pickled_member_is_not_unpickled(tmp_path):
    header = b'{"format": 1, "model": {"array": "a"}}'
    np.savez(tmp_path / "x.npz", nmode=header, a=np.array([{}]))
    with pytest.raises(ValueError, match="allow_pickle=False"):
        nmode.load(tmp_path / "x.npz")
