import gzip

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import nmode
from tests.reference import cp_dense

TYPES = st.sampled_from([np.float64, np.float32, np.float16, np.int32, np.uint8, np.bool_])


@given(arrays(TYPES, array_shapes(max_dims=4)), st.sampled_from(["x.tns", "x.tns.gz"]))
def test_round_trips_keep_the_shape_and_every_digit(tmp_path, x, name):
    path, expected = tmp_path / name, x.astype(np.float64)
    nmode.write_tensor(path, x)
    np.testing.assert_array_equal(nmode.read_tensor(path), expected, strict=True)
    sparse = nmode.SparseTensor(np.nonzero(x), x[np.nonzero(x)], x.shape)
    for source, format in [(sparse, "toolbox"), (sparse, "frostt"), (x, "frostt")]:
        nmode.write_tensor(path, source, format=format)
        read = nmode.read_tensor(path)
        np.testing.assert_array_equal(read.to_dense(), expected, strict=True)
        assert read.nnz == sparse.nnz


def test_a_large_round_trip(tmp_path, rng):
    x = rng.standard_normal((50, 50, 50)) * 10.0 ** rng.integers(-300, 300, (50, 50, 50))
    nmode.write_tensor(tmp_path / "x", x)
    np.testing.assert_array_equal(nmode.read_tensor(tmp_path / "x"), x)


def test_pyttb_reads_what_any_backend_writes(tmp_path, rng, on):
    pyttb, path = pytest.importorskip("pyttb"), str(tmp_path / "x.tns")
    x, factors = rng.standard_normal((2, 3, 4)), [rng.standard_normal((n, 2)) for n in (2, 3, 4)]
    sparse = nmode.SparseTensor(np.nonzero(x > 0), on(x[x > 0]), (3, 4, 5))
    model = nmode.CPTensor(on([2.0, 3.0]), [on(factor) for factor in factors])
    for source, expected in [
        (on(x), x),
        (sparse, np.pad(np.maximum(x, 0), (0, 1))),
        (model, cp_dense(factors, np.array([2.0, 3.0]))),
    ]:
        nmode.write_tensor(path, source)
        np.testing.assert_allclose(pyttb.import_data(path).full().data, expected, atol=1e-14)


def test_a_cp_model_keeps_every_digit(tmp_path, rng, on):
    factors = [rng.standard_normal((n, 3)) for n in (2, 1, 4)]
    nmode.write_tensor(tmp_path / "x", nmode.CPTensor(on([1 / 3, 2, 3]), [on(f) for f in factors]))
    model = nmode.read_tensor(tmp_path / "x")
    assert model.weights.tolist() == [1 / 3, 2, 3]
    assert [f.tolist() for f in model.factors] == [f.tolist() for f in factors]


def test_frostt_gives_the_shape_to_any_reader(tmp_path):
    nmode.write_tensor(tmp_path / "x.gz", [[1, 0, 0], [0, 0, 0]], format="frostt")
    assert gzip.decompress((tmp_path / "x.gz").read_bytes()) == b"1 1 1\n2 3 0\n"


@pytest.mark.parametrize(
    "x",
    [
        [[1.0, 8.98e-21]],
        nmode.SparseTensor([[0], [1]], [8.98e-21], (1, 2)),
        nmode.CPTensor(None, [[1.0], [1.0, 8.98e-21]]),
    ],
)
def test_a_file_that_is_cut_anywhere_is_refused(tmp_path, x):
    nmode.write_tensor(path := tmp_path / "x", x)
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=r"cut short|line \d"):
            nmode.read_tensor(path)


def test_a_dask_array(tmp_path):
    nmode.write_tensor(tmp_path / "x", pytest.importorskip("dask.array").eye(3, chunks=2))
    np.testing.assert_array_equal(nmode.read_tensor(tmp_path / "x"), np.eye(3))


def test_masked_entries_are_written_as_nan(tmp_path):
    nmode.write_tensor(tmp_path / "x", np.ma.masked_equal([[1, -999]], -999))
    np.testing.assert_array_equal(nmode.read_tensor(tmp_path / "x"), [[1, np.nan]])


def test_the_loss_of_labels_is_told(tmp_path):
    x = nmode.SparseTensor([[0], [0]], [1.0], (1, 1), mode_names=["a", "b"])
    with pytest.warns(UserWarning, match="names and labels"):
        nmode.write_tensor(tmp_path / "x", x)


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (np.ones((2, 2), complex), {}, "only real numbers"),
        ([["a"]], {}, "only real numbers"),
        ([[2**53 + 1]], {}, "would round"),
        (1.0, {}, "at least 1 mode"),
        (nmode.SparseTensor([[0]], [1.0], (2,), fill_value=np.nan), {}, "unobserved"),
        (nmode.TuckerTensor(np.ones((1, 1)), [None, None]), {}, "nmode.save"),
        (nmode.CPTensor(None, [np.ones((2, 3, 1))] * 2), {}, "batch axes"),
        (nmode.CPTensor(None, [np.ones(2)] * 2), {"format": "frostt"}, "use 'toolbox'"),
        ([[1.0]], {"format": "csv"}, "format must be"),
    ],
)
def test_what_text_cannot_hold_is_refused_and_the_old_file_stays(tmp_path, x, options, message):
    (tmp_path / "x").write_text("old")
    with pytest.raises((TypeError, ValueError), match=message):
        nmode.write_tensor(tmp_path / "x", x, **options)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
