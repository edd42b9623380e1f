import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nmode
from tests.reference import low_rank, normal


def measurements(rng, shape=(9, 6, 5), holes=0.15):
    x = (3 + normal(rng, shape)) * np.logspace(0, 3, shape[1])[:, None]
    return np.where(rng.random(shape) < holes, np.nan, x)


def test_new_samples_get_the_means_and_scales_of_the_old(on, rng):
    x, new = measurements(rng), measurements(rng, (2, 6, 5))
    mean = np.nanmean(x, axis=0)
    expected = (new - mean) / np.sqrt(np.nanmean((x - mean) ** 2, axis=(0, 2), keepdims=True))
    scaling = nmode.Scaling(on(np.nan_to_num(x)), center=0, scale=1, mask=~np.isnan(x))
    np.testing.assert_allclose(on.numpy(scaling.apply(on(new))), expected)
    np.testing.assert_allclose(on.numpy(scaling.undo(on(expected))), new)


@settings(max_examples=10)
@given(st.lists(st.sampled_from(["center", "scale", ""]), min_size=3, max_size=3), st.booleans())
def test_every_mean_is_zero_and_every_scale_one(on_native, roles, holes):
    x = measurements(np.random.default_rng(0), holes=0.15 * holes)
    center, scale = ([n for n in range(3) if roles[n] == role] for role in ("center", "scale"))
    scaling = nmode.Scaling(on_native(x), center, scale)
    y = on_native.numpy(scaling.apply(on_native(x)))
    for mode in center:
        assert np.abs(np.nanmean(y, axis=mode)).max() < 1e-9 * np.nanmax(np.abs(y))
    for mode in scale:
        np.testing.assert_allclose(np.nanmean(y**2, axis=tuple({0, 1, 2} - {mode})), 1, 1e-8)
    np.testing.assert_allclose(on_native.numpy(scaling.undo(on_native(y))), x)


def test_the_rank_stays_and_a_model_is_undone(rng):
    x = low_rank(rng, (9, 6, 5), 2) + normal(rng, (6, 5))
    scaling = nmode.Scaling(x, center=0, scale=[1, 2])
    np.testing.assert_allclose(scaling.undo(nmode.cp_als(scaling.apply(x), 2)), x, atol=1e-8)


def test_what_belongs_to_single_samples_comes_from_the_new_ones(rng):
    x = measurements(rng, holes=0)
    scaling = nmode.Scaling(x, center=[0, 2], scale=0)
    np.testing.assert_allclose(scaling.apply(x[:3]), scaling.apply(x)[:3], atol=1e-7)
    with pytest.raises(ValueError, match="cannot be undone for new ones"):
        scaling.undo(x[:3])
    with pytest.raises(ValueError, match="new slices along one mode"):
        scaling.apply(x[:3, :3])


def test_constant_empty_and_huge_slices(rng):
    x = (1e30 * measurements(rng, holes=0)).astype(np.float32)
    x[:, 0], x[:, 1] = 0.1, np.nan
    y = nmode.Scaling(x, center=0, scale=1).apply(x)
    assert y.dtype == np.float32
    np.testing.assert_allclose(np.mean(y**2, axis=(0, 2)), [0, np.nan, 1, 1, 1, 1], atol=1e-5)


def test_labels_stay_and_are_matched(rng):
    xarray, pandas = pytest.importorskip("xarray"), pytest.importorskip("pandas")
    x, coords = measurements(rng), {"site": range(9), "gas": list("abcdef")}
    data = xarray.DataArray(x, coords | {"kind": ("site", [*"uuuvvvwww"])}, ["site", "gas", "day"])
    scaling = nmode.Scaling(data, center="site", scale="gas")
    expected = data.copy(data=nmode.Scaling(x, 0, 1).apply(x))
    xarray.testing.assert_allclose(scaling.apply(data[:4, ::-1].transpose()), expected[:4])
    frames = {n: pandas.DataFrame(x[n], coords["gas"]) for n in range(9)}
    stacked = nmode.Scaling(frames, 0, 1).apply(frames)
    np.testing.assert_allclose(stacked.to_dense(), expected)
    assert list(stacked.mode_labels[1]) == coords["gas"]
    assert list(nmode.Scaling(frames[0], 0).apply(frames[0]).index) == coords["gas"]


def test_sparse_data_keeps_its_zeros_unless_it_is_centered():
    x = nmode.SparseTensor([[0, 1], [0, 0]], [3.0, 4.0], (2, 2))
    scaled = nmode.Scaling(x, scale=0).apply(x)
    assert (scaled.nnz, scaled.fill_value) == (2, 0)
    assert nmode.Scaling(x, 0).apply(x).to_dense().tolist() == [[-0.5, 0], [0.5, 0]]
