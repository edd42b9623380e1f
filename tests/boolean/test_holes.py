"""Unobserved cells cost nothing. Expected values come from recounts and from brute force."""

import itertools

import numpy as np
import pytest

import nmode
from tests.boolean.definitions import checked, cost, dense, planted

FITS = pytest.mark.parametrize("fit", [nmode.saboteur, nmode.boolean_cp])
HIDDEN = pytest.mark.parametrize("hidden", [0.2, 0.6])


def forms(on, x, mask):
    """The data and the options of each way to say that the cells outside `mask` are unknown."""
    holed = np.where(mask, x, np.nan)

    def stored(cells, values=holed, **options):
        return nmode.SparseTensor(on(np.argwhere(cells).T), on(values[cells]), x.shape, **options)

    return [
        (on(x), {"mask": on(mask)}),
        (on(np.where(mask, x, 7.0)), {"mask": mask.astype(int)}),
        (on(holed), {}),
        (stored(holed != 0), {}),
        (stored(mask, fill_value=np.nan), {}),
        (stored(x, x), {"mask": on(mask)}),
    ]


@pytest.mark.parametrize(("fit", "hidden"), [(nmode.saboteur, 0.2), (nmode.boolean_cp, 0.6)])
def test_counts_leave_out_holes_on_every_backend(on, rng, fit, hidden):
    x, mask = rng.random((5, 4, 6)) < 0.4, rng.random((5, 4, 6)) > hidden
    model = fit(on(x), 2, mask=on(mask), weight=1.5, samples=2)
    fitted = checked(on, model, x, mask)
    other = fit(x ^ ~mask, 2, mask=mask, weight=1.5, samples=2)
    np.testing.assert_array_equal(fitted, other.to_dense())


@HIDDEN
def test_forms_and_storages_give_one_model(on_native, storage, rng, hidden):
    x, _ = planted(rng, (9, 8, 7), 3, noise=0.1)
    mask = rng.random(x.shape) > hidden
    x[..., :3], mask[..., :2] = False, hidden < 0.5  # slices with nothing stored are merged
    expected = nmode.saboteur(np.ma.masked_array(x, ~mask), 3).to_dense()
    for data, options in forms(on_native, x, mask):
        model = nmode.saboteur(data, 3, **options)
        np.testing.assert_array_equal(checked(on_native, model, x, mask), expected)
    checked(on_native, nmode.boolean_cp(data, 3, **options), x, mask)


@FITS
@pytest.mark.parametrize("shape", [(50, 40, 20), (200, 60), (14, 13, 12, 12)])
def test_recovers_a_clustering_of_which_most_is_hidden(storage, rng, fit, shape):
    x, clean = planted(rng, shape, 3, noise=0.01)
    model = fit(x, 3, mask=rng.random(shape) > 0.6)
    np.testing.assert_array_equal(model.to_dense(), clean)


@FITS
@HIDDEN
def test_one_block_is_the_best_of_all_in_tiny_tensors(rng, fit, hidden):
    vectors = [itertools.product([False, True], repeat=n) for n in (3, 3, 1)]
    blocks = np.array(
        [dense([np.array(v)[:, None] for v in f]) for f in itertools.product(*vectors)]
    )
    for _ in range(10):
        x, mask = rng.random((2, 3, 3, 1)) < np.reshape([0.5, 1 - hidden], (2, 1, 1, 1))
        x = blocks[rng.integers(len(blocks))] | (x & ~mask)
        least = cost(x & mask, blocks & mask, axis=(1, 2, 3)).min()
        assert fit(x, 1, mask=mask).info.mismatches == least


@HIDDEN
def test_no_single_flip_helps(rng, hidden):
    x, mask = rng.random((6, 5, 7)) < 0.45, rng.random((6, 5, 7)) > hidden
    factors = [f.copy() for f in nmode.boolean_cp(x, 4, mask=mask, weight=1.5).factors]
    least = cost(x & mask, dense(factors) & mask, 1.5)
    for factor in factors:
        for index in np.ndindex(factor.shape):
            factor[index] ^= True
            assert cost(x & mask, dense(factors) & mask, 1.5) >= least
            factor[index] ^= True


@FITS
def test_a_few_observed_cells_of_a_huge_tensor(fit):
    coords = [[7, 7, 9, 5], [1, 2, 1, 1], [0, 0, 0, 0]]
    x = nmode.SparseTensor(coords, [1, 1, 1, 0], (10**5, 10**5, 3), fill_value=np.nan)
    model = fit(x, 1)
    assert (model.info.mismatches, model.info.missing) == (0, 3 * 10**10 - 4)
    assert model.entries([[9, 5], [2, 1], [0, 0]]).tolist() == [True, False]


def test_predict_looks_only_at_observed_cells(rng):
    x, _ = planted(rng, (30, 20, 12), 3)
    model, mask = nmode.saboteur(x, 3), rng.random((30, 20, 1)) > 0.7
    np.testing.assert_array_equal(model.predict(x & mask, mask=mask), model.labels)
    np.testing.assert_array_equal(model.predict(np.where(mask, x, np.nan)), model.labels)


def test_a_mask_without_holes_changes_nothing(rng):
    x = rng.random((6, 5, 7)) < 0.45
    assert nmode.saboteur(x, 2, mask=np.ones(7, bool)).info == nmode.saboteur(x, 2).info


ONE = nmode.SparseTensor([[0], [0]], [True], (10**6, 10**6))


@FITS
@pytest.mark.parametrize(
    ("x", "mask", "message"),
    [
        (np.eye(2), np.full((2, 2), 0.5), "not weights"),
        (np.eye(2), np.ones(3, bool), "shape of x"),
        (np.eye(2), np.zeros(2, bool), "no observed entry"),
        (np.array([[np.nan, 2]]), None, "only 0 and 1, got 2"),
        (ONE, ONE, "store NaN in the holes"),
    ],
)
def test_bad_holes_are_named(fit, x, mask, message):
    with pytest.raises(ValueError, match=message):
        fit(x, 1, mask=mask)


def test_fits_with_a_guarantee_refuse_holes():
    with pytest.raises(ValueError, match="1 missing"):
        nmode.boolean_rank_one([[1, np.nan], [0, 1]])


def test_a_mask_that_broadcasts(on_native, storage, rng):
    x, mask = planted(rng, (9, 8, 7), 2, noise=0.1)[0], rng.random((8, 1)) > 0.3
    checked(on_native, nmode.saboteur(on_native(x), 2, mask=on_native(mask)), x, mask)
