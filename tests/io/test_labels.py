import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nmode
from nmode.operands.data import read_data
from tests.reference import low_rank

xr = pytest.importorskip("xarray")
DAYS = np.arange("2024-01-01", "2024-01-05", dtype="M8[D]").astype("M8[ns]")
COORDS = {"site": ["d", "a", "c", "b"], "day": DAYS, "nm": [0.5, 1.5, 2.5, 3.5]}


@pytest.fixture
def data(rng):
    """Its modes have one size, so that matching by position would go unnoticed."""
    return xr.DataArray(low_rank(rng, (4, 4, 4), 2, 0.01), coords=COORDS)


def shuffled(x):
    return x.transpose("nm", "site", "day").isel(nm=[2, 0, 3, 1], day=[1, 2, 3, 0])


def assert_aligns_to(x, data):
    values, (names, labels), _ = read_data(x, like=data)
    assert xr.DataArray(values, labels, names).identical(data)


def as_table(x):
    return nmode.from_table(x.to_dataframe("v").reset_index(), list(x.dims), "v")


FITS = {
    "cp_als": lambda x: nmode.cp_als(x, 2),
    "hosvd": lambda x: nmode.hosvd(x, 2),
    "hooi": lambda x: nmode.hooi(x, (2, None, 2)),
    "batch": lambda x: nmode.cp_als(x, 1, batch_dims=1),
    "select_rank": lambda x: nmode.select_rank(x, [1], starts=1).model,
    "saboteur": lambda x: nmode.saboteur(x > 0, 2, mode=0),
    "boolean_cp": lambda x: nmode.boolean_cp(x > 0, 2),
}


@pytest.mark.parametrize("name", FITS)
def test_labels_follow_every_fit_into_its_file(data, tmp_path, name):
    nmode.save(tmp_path / "model", FITS[name](data))
    model = nmode.load(tmp_path / "model")
    np.testing.assert_array_equal(model.to_dense(), FITS[name](data.values).to_dense())
    assert model.mode_names == ("site", "day", "nm")
    for labels, expected in zip(model.mode_labels, COORDS.values(), strict=True):
        np.testing.assert_array_equal(labels, expected)


@pytest.mark.parametrize("fit", ["cp_als", "hosvd", "hooi"])
def test_a_complete_table_gives_the_model_of_its_array(data, fit):
    data = data.sortby("site")
    model = FITS[fit](as_table(data))
    assert model.mode_names == data.dims
    np.testing.assert_allclose(model.to_dense(), FITS[fit](data).to_dense(), atol=1e-3)


@pytest.mark.parametrize(
    "fit",
    [
        lambda x, mask: nmode.cp_als(x, 2, mask=mask),
        lambda x, mask: nmode.hooi(x, 2, mask=mask),
        lambda x, mask: nmode.select_rank(x, [1], starts=1, mask=mask).model,
    ],
)
def test_a_mask_is_matched_by_name_and_label(data, rng, fit):
    mask = data.copy(data=rng.random(data.shape) < 0.9)
    expected = fit(data.values, mask.values).to_dense()
    np.testing.assert_allclose(fit(data, shuffled(mask)).to_dense(), expected, atol=1e-10)


@pytest.mark.parametrize("fit", ["cp_als", "hooi"])
@pytest.mark.parametrize("form", [shuffled, lambda x: as_table(shuffled(x))])
def test_new_data_is_matched_by_name_and_label(data, fit, form):
    model, new = FITS[fit](data), data.assign_coords(site=["w", "x", "y", "z"])
    expected = model.transform(data.values)
    np.testing.assert_allclose(model.transform(form(new), "site"), expected, atol=1e-8)


@pytest.mark.parametrize("form", [lambda mask: mask.values, lambda mask: mask.T])
def test_a_mask_moves_with_its_data(data, rng, form):
    model, mask = FITS["cp_als"](data), data.copy(data=rng.random(data.shape) < 0.8)
    data = data.where(mask, -999)
    for measure in (
        lambda x, mask: model.transform(x, mask=mask),
        lambda x, mask: nmode.core_consistency(x, model, mask=mask),
        lambda x, mask: nmode.slice_diagnostics(x, model, mask=mask).residual,
    ):
        expected = measure(data.values, mask.values)
        np.testing.assert_allclose(measure(shuffled(data), form(shuffled(mask))), expected)


def test_predictions_and_diagnostics_are_matched_too(data):
    clustering, model = FITS["saboteur"](data), FITS["cp_als"](data)
    np.testing.assert_array_equal(clustering.predict(shuffled(data > 0)), clustering.labels)
    for measure in (
        lambda x: nmode.core_consistency(x, model),
        lambda x: nmode.slice_diagnostics(x, model, 1).residual,
        lambda x: nmode.inner(model, x),
    ):
        np.testing.assert_allclose(measure(shuffled(data)), measure(data.values))


@given(st.permutations(list(COORDS)), st.permutations(range(4)), st.sampled_from(list(COORDS)))
def test_alignment_undoes_any_order(data, dims, order, dim):
    assert_aligns_to(data.transpose(*dims).isel({dim: order}), data)


def test_a_sparse_tensor_may_lack_slices(on):
    like = nmode.CPTensor(
        None, [np.ones(3), np.ones(2)], mode_names=["a", "b"], mode_labels=[[7, 8, 9], ["p", "q"]]
    )
    x = nmode.SparseTensor(
        [[0, 0], [0, 1]], on([1.0, 2.0]), (1, 2), mode_names=["b", "a"], mode_labels=[["q"], [9, 7]]
    )
    on.assert_close(read_data(x, like=like).values.to_dense(), [[0, 2], [0, 0], [0, 1]])


def test_repeated_labels_match_only_in_the_same_order(data):
    data = data.assign_coords(nm=[1.0, 1.0, np.nan, 2.0])
    assert_aligns_to(data.T, data)
    with pytest.raises(ValueError, match="labels are repeated"):
        read_data(shuffled(data), like=data)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.assign_coords(nm=[0.5, 1.5, 2.5, 9.0]), "mode 'nm' of mask has the label 9.0"),
        (lambda x: x.isel(site=[0, 1, 2]), "but not mask, has the label 'b'"),
        (lambda x: x.expand_dims("year"), "mask must have the modes"),
        (lambda x: x.to_dataset(name="v"), "Dataset"),
    ],
)
def test_a_mask_that_does_not_match(data, change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        nmode.cp_als(data, 1, mask=change(data.notnull()))


@pytest.mark.parametrize(
    "call",
    [
        nmode.unfold,
        lambda x, mode: nmode.fiber(x, mode, (1, 2)),
        nmode.slices,
        lambda x, mode: nmode.mode_product(x, np.arange(4.0), mode),
        lambda x, mode: nmode.multi_mode_product(x, [np.arange(4.0)], mode),
        lambda x, mode: nmode.symmetrize(x, [0, mode]),
        lambda x, mode: nmode.is_symmetric(x + x.values.swapaxes(0, 1), [0, mode]),
        lambda x, mode: nmode.mttkrp(x, [np.eye(4)] * 3, mode),
        lambda x, mode: nmode.hosvd(x, 2).transpose([mode, 2, 0]).to_dense(),
        lambda x, mode: nmode.saboteur(x > 0, 2, mode=mode).labels,
        lambda x, mode: nmode.BooleanClustering([np.eye(4)] * 3, mode, mode_names=x.dims).mode,
    ],
)
def test_a_mode_may_be_named(data, call):
    np.testing.assert_array_equal(call(data, "day"), call(data, 1))
    with pytest.raises(ValueError, match=r"one of the names \['site', 'day', 'nm'\], got 'year'"):
        call(data, "year")


def test_names_of_modes_skip_batch_axes(data):
    model = FITS["batch"](data)
    assert model.transpose(["nm", "day"]).mode_names == ("site", "nm", "day")
    with pytest.raises(ValueError, match=r"names \['day', 'nm'\], got 'site'"):
        model.transform(data, "site")
    with pytest.raises(ValueError, match="modes have no names"):
        nmode.unfold(data.values, "day")


def test_a_model_keeps_its_own_labels():
    labels = np.array([1, 2])
    model = nmode.CPTensor(None, [np.ones(2)] * 2, mode_labels=[labels, [1, "a"]])
    labels[0] = 5
    assert [part.tolist() for part in model.mode_labels] == [[1, 2], [1, "a"]]


@pytest.mark.parametrize(
    "options", [{"mode_names": ["a", "a"]}, {"mode_names": "ab"}, {"mode_labels": [[1], None]}]
)
def test_bad_names_and_labels(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        nmode.CPTensor(None, [np.ones(2)] * 2, **options)
