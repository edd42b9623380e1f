import numpy as np
import pytest

import nmode
from benchmarks.slices import planted_slices
from tests.reference import cp_dense, low_rank, normal


def test_scores_are_the_cosines_of_independent_fits(on, rng):
    x = low_rank(rng, (7, 13, 6), 2, 0.1)
    found = nmode.split_half(on(x), 2, mode=1, splits=2, starts=1)
    assert [half.tolist() for half in found.halves[0]] == [[*range(0, 13, 2)], [*range(1, 13, 2)]]
    for (a, b), halves, scores in zip(found.models, found.halves, found.by_split, strict=True):
        assert sorted([*halves[0], *halves[1]]) == [*range(13)]
        cosines = [np.sum(on.numpy(a.factors[n] * b.factors[n]), axis=0) for n in (0, 2)]
        np.testing.assert_allclose(scores, np.abs(np.prod(cosines, axis=0)))
        assert b.info.error == pytest.approx(nmode.cp_als(x[:, halves[1]], 2).info.error, rel=1e-4)
    assert found.score == pytest.approx(found.by_split.mean())


def test_only_the_component_of_a_single_sample_fails(rng):
    factors = [normal(rng, (size, 3)) for size in (16, 15, 10)]
    factors[0][:, 2] = np.arange(16) == 4
    x = cp_dense(factors) + 0.05 * normal(rng, (16, 15, 10))
    first, second, third = nmode.split_half(x, 3).scores
    assert min(first, second) > 0.99 > 0.5 > third


def test_labels_holes_options_and_given_splits(rng):
    xarray = pytest.importorskip("xarray")
    x = cp_dense([rng.random((8, 2)) ** 2 for _ in range(3)])
    x[0, 1, 2] = np.nan
    data = xarray.DataArray(x, dims=["band", "site", "day"], coords={"site": list("abcdefgh")})
    splits = [(range(4), range(4, 8)), ([0, 1, 4, 5], list("cdgh"))]
    found = nmode.split_half(data, 2, mode="site", splits=splits, nonnegative="band", starts=1)
    first, second = found.models[1]
    assert found.score == pytest.approx(1)
    assert (list(second.mode_labels[1]), second.info.nonnegative) == (list("cdgh"), (0,))
    assert (first.info.missing, second.info.missing) == (1, 0)


def test_sparse_data_gives_what_its_dense_form_does(on_native, rng):
    x = cp_dense([rng.random((9, 2)) * (rng.random((9, 2)) < 0.7) for _ in range(3)])
    x *= 1 + 0.1 * normal(rng, x.shape)
    sparse = nmode.SparseTensor(np.nonzero(x), on_native(x[x != 0]), x.shape)
    scores = [nmode.split_half(data, 2, mode=1, splits=1).scores for data in (sparse, x)]
    np.testing.assert_allclose(*scores, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"splits": 0}, "splits must be at least 1"),
        ({"splits": 10**9}, "limit"),
        ({"splits": [([0, 1], [1, 2])]}, "share no slice"),
        ({"splits": [([0], [7])]}, "indices below 4"),
        ({"splits": [(["a"], ["b"])]}, "has no labels"),
        ({"fit": nmode.parafac2, "mode": 2}, "splits the slices"),
        ({"mode": 1}, "at least 2 slices"),
        ({"fit": nmode.hooi}, "must be a CPTensor"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        nmode.split_half(np.ones((4, 1, 3)), 1, **options)


def test_entry_weights_follow_their_entries_in_every_study(rng):
    x, spoiled = low_rank(rng, (16, 9, 8), 1, 0.02), rng.random((16, 1, 8)) < 0.2
    x = x + 30 * x.std() * spoiled * normal(rng, x.shape)
    options = {"entry_weights": np.where(spoiled, 1e-8, 1), "starts": 1}
    assert nmode.split_half(x, 1, **options).score > 0.99
    study = nmode.select_rank(x, [1], folds=2, **options)
    assert study.rows[0].held_out_error == pytest.approx(0.02, rel=0.3)
    bands = nmode.bootstrap(x, study.model, draws=5, **options)
    assert np.max(bands.high[1] - bands.low[1]) < 0.03


def test_the_choice_of_a_parafac2_rank_compares_halves():
    slices, _ = planted_slices(16, (8, 10), 9, 2, 0.02)
    study = nmode.select_rank(slices, [2], fit=nmode.parafac2, folds=1, starts=1, tol=1e-3)
    assert study.interpretable == 2
    assert study.rows[0].agreement > 0.95


def test_parafac2_halves_are_compared_in_their_shared_columns():
    slices = dict(zip("abcdefghij", planted_slices(10, (8, 14), 9, 2, 0.02)[0], strict=True))
    splits = [(list("abcde"), list("fghij"))]
    found = nmode.split_half(slices, 2, fit=nmode.parafac2, splits=splits, starts=1, tol=1e-4)
    ((first, second),) = found.models
    assert second.lengths.tolist() == [len(slices[key]) for key in "fghij"]
    cosines = np.sum(first.factors[2] * second.factors[2], axis=0)
    np.testing.assert_allclose(found.scores, np.abs(cosines))
    assert found.score > 0.99
