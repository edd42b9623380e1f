"""Whatever form data and masks come in, every function reads the same entries and labels."""

import numpy as np
import pytest
import scipy.io
import scipy.sparse
import tensorly

import nmode
from tests.reference import cp_dense

SHAPE = (4, 4, 4)  # of one size, so that matching by position would go unnoticed
FACTORS = [np.random.default_rng(n).random((4, 1)) + 0.5 for n in range(3)]
X = cp_dense(FACTORS)
HIDDEN = np.arange(64).reshape(SHAPE) % 7 == 0
HOLES = np.where(HIDDEN, np.nan, X)
MODEL = nmode.CPTensor([1.5], FACTORS)
ROWS, COLUMNS = [400, 410, 420, 430], ["a", "b", "c", "d"]


def written(x, path):
    nmode.write_tensor(path, x)
    return nmode.read_tensor(path)


# Each gives what follows from the definitions for the observed entries of X, of rank one.
CHECKS = {
    "cp_als": lambda x, **mask: (nmode.cp_als(x, 1, ridge=0, **mask).to_dense(), X),
    "hooi": lambda x, **mask: (nmode.hooi(x, 1, tol=1e-12, **mask).to_dense(), X),
    "transform": lambda x, **mask: (MODEL.transform(x, **mask), FACTORS[0] / 1.5),
    "core_consistency": lambda x, **mask: (nmode.core_consistency(x, (None, FACTORS), **mask), 100),
    "slice_diagnostics": lambda x, **mask: (
        1 + nmode.slice_diagnostics(x, (None, FACTORS), **mask).residual,
        1,
    ),
}


class Lazy:
    def __init__(self, array):
        self.array, self.shape = array, array.shape

    def __array__(self, dtype=None, copy=None):
        return self.array


@pytest.fixture(params=["netCDF4", "__array__", "list", "list of lazy", "dict", "dask"])
def masked(request, tmp_path):
    array = np.ma.array(np.where(HIDDEN, -9999.0, X), mask=HIDDEN)
    if request.param == "netCDF4":
        with pytest.importorskip("netCDF4").Dataset(tmp_path / "x.nc", "w") as file:
            dims = [file.createDimension(name, 4).name for name in "ijk"]
            variable = file.createVariable("x", "f8", dims, fill_value=-9999.0)
            variable[...] = array
            yield variable
    elif request.param == "dask":
        yield pytest.importorskip("dask.array").from_array(array, (2, 4, 4), asarray=False)
    else:
        forms = {"__array__": Lazy(array), "list": list(array), "dict": dict(enumerate(array))}
        yield forms.get(request.param, [*map(Lazy, array)])


@pytest.mark.parametrize("check", CHECKS)
def test_hidden_entries_are_holes(masked, check):
    np.testing.assert_allclose(*CHECKS[check](masked), rtol=1e-4)


@pytest.mark.filterwarnings("ignore:text has no place")
def test_hidden_entries_are_written_as_nan(masked, tmp_path):
    np.testing.assert_array_equal(written(masked, tmp_path / "x"), HOLES)


@pytest.mark.parametrize(
    "call",
    [nmode.norm, nmode.multilinear_rank, lambda x: nmode.hosvd(x, 1), lambda x: nmode.inner(X, x)],
)
def test_hidden_entries_are_refused_where_all_are_needed(masked, call):
    with pytest.raises((TypeError, ValueError), match=r"missing.* entries"):
        call(masked)


def test_the_algebra_drops_no_mask_and_no_labels(frames):
    for x in (Lazy(np.ma.array(X, mask=HIDDEN)), [Lazy(np.ma.array(X, mask=HIDDEN))]):
        with pytest.raises(TypeError, match="masked array"):
            nmode.unfold(x, 0)
    with pytest.raises(TypeError, match="match by label"):
        nmode.unfold(frames, 0)


@pytest.fixture
def pd():
    return pytest.importorskip("pandas")


@pytest.fixture
def frames(pd):
    first, *others = (pd.DataFrame(m, pd.Index(ROWS, name="nm"), COLUMNS) for m in X)
    return [first, others[0].iloc[::-1], others[1].iloc[:, [2, 0, 3, 1]], others[2].T]


@pytest.mark.parametrize("check", CHECKS)
def test_frames_are_matched_by_label(frames, check):
    np.testing.assert_allclose(*CHECKS[check](frames), rtol=1e-6)


def test_frames_label_the_model(frames, tmp_path):
    model = nmode.hosvd(dict(zip("wxyz", frames, strict=True)), 1)
    assert model.mode_names == ("mode 0", "nm", "mode 2")
    assert [part.tolist() for part in model.mode_labels] == [list("wxyz"), ROWS, COLUMNS]
    assert nmode.cp_als(frames, 1).mode_labels[0] is None
    assert nmode.cp_als([frames, frames], 1).mode_names == ("mode 0", "mode 1", "nm", "mode 3")
    assert nmode.cp_als(frames[1], 1).mode_labels[0].tolist() == ROWS[::-1]
    scores = model.transform({"new": frames[1], "newer": frames[2]})
    np.testing.assert_allclose(scores, model.factors[0][1:3])
    assert nmode.inner(
        model, dict(zip("xwyz", [frames[1], frames[0], *frames[2:]], strict=True))
    ) == pytest.approx(np.sum(X**2))
    with pytest.warns(UserWarning, match="labels"):
        np.testing.assert_array_equal(written(frames, tmp_path / "x"), X)


@pytest.mark.parametrize("form", ["unnamed", "nullable", "corners", "xarray", "polars", "series"])
def test_other_labelled_items(pd, form):
    items = [pd.DataFrame(matrix) for matrix in HOLES]
    items[1] = items[1].iloc[::-1]
    if form == "nullable":
        items = [item.astype("Float64") for item in items]
    elif form == "corners":
        items = [item.rename_axis(f"sample {n}") for n, item in enumerate(items)]
    elif form == "xarray":
        items = [pytest.importorskip("xarray").DataArray(item, dims=["i", "j"]) for item in items]
    elif form == "polars":
        frame = pytest.importorskip("polars").DataFrame
        columns = ({"row": [*map(str, i.index)]} | {str(c): i[c].values for c in i} for i in items)
        items = [frame(part, nan_to_null=True) for part in columns]
    elif form == "series":
        items = [
            [row.iloc[::-1] if n else row for n, row in item.sort_index().iterrows()]
            for item in items
        ]
    model = nmode.cp_als(items, 1, ridge=0)
    np.testing.assert_allclose(model.to_dense(), X, rtol=1e-4)
    assert model.info.missing == HIDDEN.sum()
    assert "sample 0" not in (model.mode_names or ())


def test_a_list_or_dict_of_arrays_stays_in_their_library(on):
    items = [on(matrix) for matrix in X]
    on.assert_close(nmode.hosvd(items, 1).to_dense(), X)
    model = nmode.hosvd(dict(enumerate(items)), 1)
    on.assert_close(nmode.inner(model, dict(reversed([*enumerate(items)]))), np.sum(X**2))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda f: f.rename(index={410: 411}), r"mode 'nm' of x\[1\] has the label 411"),
        (lambda f: f.drop(columns="c"), r"but not x\[1\], has the label 'c'"),
        (lambda f: f.assign(b="high"), r"x\[1\] must hold numbers, got 'high' .*'b'.*index_col"),
        (lambda f: f.to_numpy()[:3], r"x\[0\] has \(4, 4\) and x\[1\] has \(3, 4\)"),
        (lambda f: scipy.sparse.coo_array(f.to_numpy()), r"x\[1\] must be dense"),
    ],
)
def test_items_that_do_not_match(frames, change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        nmode.cp_als([frames[0], change(frames[1])], 1)


@pytest.mark.parametrize("call", [nmode.norm, lambda x: nmode.cp_als(x, 1), MODEL.transform])
def test_unequal_matrices_and_a_whole_mat_file(call):
    with pytest.raises(ValueError, match=r"one shape .*\(4, 4\) and \(3, 4\); pad"):
        call([X[0], X[1, :3]])
    with pytest.raises(TypeError, match="loadmat, pass the one variable"):
        call({"__header__": b"MATLAB", "X": X})


def test_a_cell_array_is_stacked_and_a_file_is_no_tensor(tmp_path):
    cells = np.fromiter(X, object, len(X))
    scipy.io.savemat(tmp_path / "x.mat", {"cells": cells})
    model = nmode.hosvd(scipy.io.loadmat(tmp_path / "x.mat")["cells"], 1)
    np.testing.assert_allclose(model.to_dense(), X)
    np.savez(path := tmp_path / "x.npz", X=X)
    with np.load(path) as file, pytest.raises(TypeError, match=r"one of .* arrays, \['X'\]"):
        nmode.hosvd(file, 1)
    with pytest.raises(TypeError, match="read a file with"):
        nmode.hosvd(path, 1)


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("shape", [(4, 4), (4, 1, 4), (4, 4, 1)])
def test_a_mask_broadcasts(on, check, shape):
    observed = ~np.eye(4, dtype=bool).reshape(shape)
    actual, expected = CHECKS[check](on(np.where(observed, X, -9999)), mask=on(observed))
    np.testing.assert_allclose(nmode.asarray(actual, "numpy"), expected, rtol=1e-4)


@pytest.mark.parametrize("data", ["memory", "dask"])
@pytest.mark.parametrize("form", ["masked", "masked dask", "dask", "sparse", "list"])
def test_forms_of_a_mask(data, form):
    da, observed = pytest.importorskip("dask.array"), ~np.eye(4, dtype=bool)
    x = np.where(observed, X, -9999)
    masked = np.ma.array(np.ones((4, 4), bool), mask=~observed)
    mask = {
        "masked": masked,
        "masked dask": da.from_array(masked, 2, asarray=False),
        "dask": da.from_array(observed, 2),
        "sparse": scipy.sparse.coo_array(observed),
        "list": observed.tolist(),
    }[form]
    rows = MODEL.transform(da.from_array(x, (2, 4, 4)) if data == "dask" else x, mask=mask)
    np.testing.assert_allclose(rows, FACTORS[0] / 1.5)


def test_a_labelled_mask_broadcasts_by_name_and_label(frames):
    xr, observed = pytest.importorskip("xarray"), ~np.eye(4, k=1, dtype=bool)
    coords = {"sample": list("wxyz"), "nm": ROWS, "site": COLUMNS}
    x = xr.DataArray(np.where(observed[:, :, None], X, -9999), coords)
    mask = xr.DataArray(observed, {"sample": list("wxyz"), "nm": ROWS}).T.isel(nm=[3, 0, 1, 2])
    np.testing.assert_allclose(MODEL.transform(x, mask=mask), FACTORS[0] / 1.5)
    scatter = frames[0] * 0 + observed == 1
    spoilt = [frame.where(scatter, -9999) for frame in frames[:3]]
    rows = MODEL.transform(spoilt, mask=scatter.iloc[::-1])
    np.testing.assert_allclose(rows, FACTORS[0][:3] / 1.5)


def test_a_mask_that_does_not_broadcast():
    for shape in [(4, 3), (2, 4, 4, 4)]:
        with pytest.raises(ValueError, match=r"shape of x, \(4, 4, 4\), or one that broadcasts"):
            nmode.cp_als(X, 1, mask=np.ones(shape, bool))


@pytest.mark.parametrize("library", ["tensorly", "pyttb"])
def test_models_of_other_libraries(library, tmp_path):
    weights, core = np.array([2.0]), np.full((1, 1, 1), 2.0)
    if library == "tensorly":
        cp = tensorly.cp_tensor.CPTensor((weights, FACTORS))
        tucker = tensorly.tucker_tensor.TuckerTensor((core, FACTORS))
    else:
        ttb = pytest.importorskip("pyttb")
        cp, tucker = ttb.ktensor(FACTORS, weights), ttb.ttensor(ttb.tensor(core), FACTORS)
    assert nmode.core_consistency(2 * X, cp) == pytest.approx(100)
    assert nmode.factor_match(cp, MODEL).score == pytest.approx(0.75)
    for model in (cp, tucker):
        found = nmode.slice_diagnostics(X, model)
        np.testing.assert_allclose(found.residual, np.sqrt(np.mean(X**2, axis=(1, 2))))
        assert nmode.inner(X, model) == pytest.approx(2 * np.sum(X**2))
        nmode.save(tmp_path / "model", model)
        np.testing.assert_allclose(nmode.load(tmp_path / "model").to_dense(), 2 * X)
