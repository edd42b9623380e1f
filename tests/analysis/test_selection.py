import math
from itertools import product

import numpy as np
import pytest

import nmode
from benchmarks.measurements import HOLES, holes, real_set
from nmode.analysis.at_holes import _leverage
from nmode.analysis.hiding import like_holes
from tests.reference import cp_dense, low_rank, normal, relative_error

# For tests of what a study does with its fits, and not of how good those are.
QUICK = {"starts": 1, "ridge": 0, "tol": 1e-2}


@pytest.mark.parametrize(
    ("shape", "rank", "noise"),
    [
        ((20, 20, 20), 4, 1.0),
        ((20, 15, 10), 1, 0.5),
        ((8, 7, 6), 2, 0.0),
        ((8, 7, 6), 2, 0.2),
        ((3, 30, 30), 4, 0.1),
        ((8, 8, 8, 8), 3, 0.3),
        ((50, 40), 3, 0.2),
    ],
)
def test_planted_ranks_are_found(rng, shape, rank, noise):
    x = low_rank(rng, shape, rank, noise)
    study = nmode.select_rank(x, range(max(1, rank - 1), rank + 2), folds=2)
    assert study.best == study.predictive == rank


@pytest.mark.parametrize("last", [3, 5])
def test_minor_components_count_if_they_leave_only_noise(rng, last):
    x = cp_dense([normal(rng, (20, 3)) for _ in range(3)], np.array([1, 0.01, 0.01]))
    assert (
        nmode.select_rank(x + 0.015 * normal(rng, x.shape), range(1, last + 1), folds=1).best == 3
    )


def test_minor_components_do_not_count_if_they_chase_a_ridge(rng):
    i, j, _ = np.indices((40, 40, 8))
    x = low_rank(rng, (40, 40, 8), 2) + 0.1 * np.exp(-((i - j) ** 2) / 20)
    study = nmode.select_rank(x, range(1, 6), folds=1)
    assert study.rows[-1].held_out_error < 0.9 * study.rows[1].held_out_error
    assert (study.best, study.predictive) == (2, 5)


@pytest.mark.parametrize(("last", "seed"), [(3, 1), (5, 0)])
def test_amino_has_three_components(data_dir, last, seed):
    x = np.load(data_dir / "dense/amino.npz")["X"]
    study = nmode.select_rank(x, range(1, last + 1), seed=seed)
    assert study.best == 3
    assert study.model.info.error == pytest.approx(0.0250485, rel=1e-5)
    assert study.rows[2].core_consistency > 99


def test_rows_hold_the_evidence(on, rng):
    x = low_rank(rng, (20, 18, 16), 2, 0.3)
    study = nmode.select_rank(on(x), [np.int64(3), 1, 2, 2], **QUICK)
    assert (study.best, [row.rank for row in study.rows]) == (2, [1, 2, 3])
    for row in study.rows:
        assert row.error == pytest.approx(
            relative_error(x, on.numpy(row.model.to_dense())), rel=1e-4
        )
        assert row.core_consistency == pytest.approx(nmode.core_consistency(on(x), row.model))
    right = study.rows[1]
    assert study.model is right.model
    assert right.agreement > 0.99 > study.rows[2].agreement
    assert right.held_out_error == pytest.approx(0.3 / math.hypot(1, 0.3), rel=0.1)
    # The root mean square of n Gaussians has a relative standard error of 1 / sqrt(2 n).
    assert right.standard_error == pytest.approx(right.held_out_error / math.sqrt(4000), rel=0.2)
    assert str(study).splitlines()[2].endswith("<- best")


def test_held_out_entries_are_never_seen(rng):
    with pytest.warns(UserWarning, match="none has components that both halves"):
        study = nmode.select_rank(normal(rng, (10, 10, 10)), [1, 4], starts=1, folds=10, ridge=0)
    assert all(row.held_out_error > 1 > row.error for row in study.rows)
    assert (study.best, study.predictive, study.model.rank) == (None, 1, 1)


@pytest.mark.parametrize(
    ("dtype", "scale", "noise"),
    [
        (np.float32, 1e-25, 0.1),
        (np.float32, 1, 0),
        (np.float64, 1e200, 0.1),
        (np.complex64, 1e20, 0.1),
    ],
)
def test_any_type_and_scale(on_native, rng, dtype, scale, noise):
    x = low_rank(rng, (15, 14, 13), 2, noise, dtype) * scale
    study = nmode.select_rank(on_native(x), range(1, 4), folds=1, **QUICK)
    assert study.best == 2
    assert on_native.numpy(study.model.weights).dtype == dtype
    assert study.rows[1].held_out_error == pytest.approx(noise, rel=0.25, abs=1e-4)


def test_every_way_to_give_holes_and_layouts_makes_the_same_study(on_native, rng):
    x, on = low_rank(rng, (9, 8, 7), 1, 0.1), on_native
    observed = rng.random(x.shape) < 0.7
    studies = [
        nmode.select_rank(data, [1], folds=1, mask=mask, **QUICK)
        for data, mask in [
            (on(np.where(observed, x, np.nan)), None),
            (on(np.asfortranarray(np.where(observed, x, -999))), observed),
            (np.ma.masked_array(x, ~observed), None),
            (
                nmode.SparseTensor(
                    np.nonzero(observed), on(x[observed]), x.shape, fill_value=np.nan
                ),
                None,
            ),
        ]
    ]
    errors = [study.rows[0].held_out_error for study in studies]
    assert errors == pytest.approx([errors[0]] * 4, rel=1e-3)


def test_few_entries_of_a_large_tensor(on_native, rng, monkeypatch):
    for module in ("observations", "cross_validation"):
        monkeypatch.setattr(f"nmode.analysis.{module}.SMALL_CELLS", 1000)
    shape, coords = (30,) * 3, rng.integers(30, size=(3, 6000))
    coords = np.unique(coords, axis=1)
    truth = nmode.CPTensor(None, list(normal(rng, (3, 30, 2))))
    values = truth.entries(coords)
    values = on_native(values + 0.1 * normal(rng, values.shape))
    x = nmode.SparseTensor(coords, values, shape, fill_value=np.nan, mode_names=list("ijk"))
    study = nmode.select_rank(x, [2], starts=1, folds=1, ridge=0, tol=1e-2)
    assert study.rows[0].held_out_error == pytest.approx(0.1 / truth.entries(coords).std(), 0.1)
    assert (study.best, study.model.mode_names) == (2, ("i", "j", "k"))


def test_constraints_reach_every_model(rng):
    x = cp_dense([rng.random((15, 2)) ** 3 for _ in range(3)]) + 0.01 * normal(rng, (15, 15, 15))
    study = nmode.select_rank(x, range(1, 4), nonnegative=True, ridge=1e-3, folds=1, starts=1)
    assert study.best == 2
    assert all(factor.min() >= 0 for row in study.rows for factor in row.model.factors)
    assert {row.model.info.ridge for row in study.rows} == {1e-3}


def test_zeros_have_the_least_rank_and_an_empty_slice_is_named_once(rng):
    assert nmode.select_rank(np.zeros((4, 3, 2)), [1, 2]).best == 1
    x = low_rank(rng, (8, 7, 6), 1, 0.1)
    x[3] = np.nan
    with pytest.warns(UserWarning, match="slice 3") as caught:
        assert nmode.select_rank(x, [1, 2], folds=2, **QUICK).best == 1
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ranks": 3}, "ranks must be several"),
        ({"ranks": []}, "ranks must hold"),
        ({"ranks": range(1, 10**12)}, "limit"),
        ({"ranks": [0, 1]}, "ranks must be at least 1"),
        ({"ranks": [2.0]}, "ranks must be an integer"),
        ({"ranks": [10**6]}, "limit"),
        ({"starts": 0}, "starts"),
        ({"folds": 11}, "folds"),
        ({"hold_out": "rows"}, "hold_out must be one of"),
        ({"fit": "cp"}, "fit must be a function"),
        ({"fit": lambda x, rank: x}, "fit must return a model"),
        ({"init": nmode.CPTensor.random((3, 3, 3), 1)}, "init must name a method"),
        ({"batch_dims": 1}, "one tensor"),
        ({"nonnegativ": True}, "nonnegativ"),
        ({"x": np.ones((1, 1))}, "2 observed entries"),
        ({"x": np.full((2, 2), np.inf)}, "inf"),
        ({"x": nmode.SparseTensor([[0]] * 3, [1.0], (1000,) * 3)}, "limit"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        nmode.select_rank(**{"x": np.ones((3, 3, 3)), "ranks": [1]} | options)


def test_labels_follow_into_the_models_and_a_memory_map_is_an_array(rng, tmp_path):
    xarray = pytest.importorskip("xarray")
    x = low_rank(rng, (15, 14, 13), 2, 0.1)
    np.save(tmp_path / "x.npy", x)
    labelled, mapped = (
        nmode.select_rank(data, [1, 2], folds=1, **QUICK)
        for data in (
            xarray.DataArray(x, dims=list("ijk")),
            np.load(tmp_path / "x.npy", mmap_mode="r"),
        )
    )
    assert labelled.model.mode_names == ("i", "j", "k")
    assert labelled.rows == mapped.rows


def test_autocast_and_gradients_change_no_analysis(on_torch, rng):
    import torch

    factor = normal(rng, (12, 2), np.float32)
    x = on_torch(cp_dense([factor] * 3)).requires_grad_()
    with torch.autocast(x.device.type, torch.bfloat16):
        study = nmode.select_rank(x, [1, 2, 3], folds=1, starts=1)
        assert study.best == nmode.estimate_rank(x).rank == nmode.multilinear_rank(x)[0] == 2
        assert nmode.symmetric_cp(x.detach(), 2).info.error < 1e-5
        assert nmode.core_consistency(x, study.model) > 99.99
        assert nmode.slice_diagnostics(x, study.model).residual.max() < 1e-4


def test_a_run_of_minor_components_is_followed_to_its_end(rng):
    x = cp_dense([normal(rng, (20, 6)) for _ in range(3)], np.array([1, *[0.01] * 5]))
    study = nmode.select_rank(x + 0.01 * normal(rng, x.shape), range(1, 8), folds=1)
    assert study.best == 6


def test_the_last_rank_is_not_best_while_the_error_is_falling(rng):
    with pytest.warns(UserWarning, match="still falling"):
        study = nmode.select_rank(low_rank(rng, (20, 15, 10), 3, 0.05), [1, 2], folds=1)
    assert (study.best, study.predictive, study.model.rank) == (None, 2, 2)


def test_a_component_of_one_sample_predicts_but_is_not_interpreted(rng):
    factors = [normal(rng, (size, 3)) for size in (20, 15, 10)]
    factors[0][:, 2] = 2 * (np.arange(20) == 4)
    x = cp_dense(factors) + 0.05 * normal(rng, (20, 15, 10))
    study = nmode.select_rank(x, [2, 3, 4], folds=1)
    assert (study.best, study.interpretable, study.predictive) == (2, 2, 3)
    assert str(study).splitlines()[2].endswith("<- predicts best")


@pytest.mark.parametrize("kind", ["fibers 1", "dropout"])
def test_the_error_is_that_at_the_holes(rng, kind):
    # Each fiber has an offset of its own, which the entries of a missing one cannot show.
    x = low_rank(rng, (60, 8, 8), 2, 0.02)
    x = x + 0.3 * x.std() * normal(rng, (60, 1, 8) if kind == "fibers 1" else (60, 8, 1))
    hidden = holes(kind, x.shape, 0.3, rng, time=1)
    pattern, single = (
        nmode.select_rank(x, [6], fit=nmode.hooi, mask=~hidden, hold_out=way, tol=1e-2)
        for way in ("holes", "entries")
    )
    true = relative_error(x[hidden], pattern.model.to_dense()[hidden])
    assert 1 / 1.5 < pattern.rows[0].held_out_error / true < 1.5
    assert single.rows[0].held_out_error < true / 1.5


def test_copies_of_a_block_leave_as_many_samples_as_there_are_components(rng):
    truth = cp_dense([normal(rng, (size, 3)) for size in (5, 40, 8)])
    x, hidden = truth + 0.02 * normal(rng, truth.shape), np.zeros(truth.shape, bool)
    hidden[:2, :22] = True
    study = nmode.select_rank(x, [3], mask=~hidden)
    true = relative_error(x[hidden], study.model.to_dense()[hidden])
    assert 1 / 1.5 < study.rows[0].held_out_error / true < 1.5


@pytest.mark.parametrize("kind", HOLES[1:])
def test_copies_of_holes_starve_no_slice(rng, kind):
    observed = ~holes(kind, (5, 30, 12), 0.3, rng, time=1)
    masks = [mask & observed for mask in like_holes(observed, 0, rng)]
    assert masks
    for mask, others in product(masks, [(1, 2), (0, 2), (0, 1)]):
        assert (observed & ~mask).sum(others).min() > 2 / 3 * observed.sum(others).min()


def test_fibers_and_samples_are_hidden_whole(on, rng):
    x, seen = 1 + 0.1 * normal(rng, (20, 9, 8)), []

    def fit(part, rank):
        seen.append(np.isnan(on.numpy(part)))
        return nmode.cp_als(part, rank, **QUICK)

    for way in ("fibers", "samples"):
        study = nmode.select_rank(on(x), [1], fit=fit, hold_out=way, mode=1, folds=1)
        assert study.rows[0].held_out_error == pytest.approx(0.1, rel=0.25)
        first, seen = seen[0], []
        if way == "fibers":
            assert first.all(axis=1).sum() == first.any(axis=1).sum() == 16
        else:
            assert (first.shape, first.any()) == ((20, 8, 8), False)


def test_tucker_ranks_and_a_fit_of_a_peer(rng):
    x = low_rank(rng, (12, 11, 10), 2, 0.1)
    study = nmode.select_rank(x, [(2, None, 3), (1, 1, 1), (2, 2, 2)], fit=nmode.hooi, folds=2)
    assert (study.best, study.interpretable, study.model.ranks) == ((2, 2, 2), None, (2, 2, 2))
    parafac = pytest.importorskip("tensorly.decomposition").parafac

    def fit(part, rank):
        return parafac(np.nan_to_num(part), rank, mask=~np.isnan(part), tol=1e-4)

    study = nmode.select_rank(x, [1, 2, 3], fit=fit, folds=1)
    assert study.best == 2
    assert study.rows[1].error == pytest.approx(relative_error(x, study.model.to_dense()))


def test_sugar_has_four_components(data_dir):
    x = real_set(data_dir / "dense", "sugar")
    study = nmode.select_rank(x[::8], [3, 4, 5], folds=1)
    assert study.best == 4
    # Three components fill the dark corner of scatter with a peak, which must not count for them.
    assert study.rows[0].held_out_error > 2 * study.rows[1].held_out_error


def test_components_that_cancel_are_not_interpreted(rng):
    (a, b), (c, d), (e, f) = (normal(rng, (2, size)) for size in (20, 9, 8))
    x = cp_dense([np.stack(columns, 1) for columns in [(b, a, a), (c, d, c), (e, e, f)]])
    study = nmode.select_rank(x + 0.01 * normal(rng, x.shape), [1, 2], folds=1)
    assert (study.best, study.predictive) == (1, 2)


def test_the_error_is_that_of_the_slices_with_the_holes(rng):
    # No entry can be hidden in the noisy sample, which has all the holes.
    x = low_rank(rng, (12, 20, 10), 2, 0.02)
    x[0] += 0.3 * x.std() * normal(rng, x[0].shape)
    hidden = np.zeros(x.shape, bool)
    hidden[0, ::2] = True
    study = nmode.select_rank(x, [2], mask=~hidden, folds=2)
    true = relative_error(x[hidden], study.model.to_dense()[hidden])
    assert 1 / 1.5 < study.rows[0].held_out_error / true < 1.5


@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
def test_the_error_at_holes_is_the_noise_in_any_units(on, rng, dtype):
    x = low_rank(rng, (12, 11, 10), 2, 0.1, dtype) * 1e-20
    study = nmode.select_rank(on(x), [2], mask=on(rng.random(x.shape) < 0.8), folds=2, **QUICK)
    assert study.rows[0].held_out_error == pytest.approx(0.1, rel=0.25)


def test_leverage_is_the_variance_of_least_squares(rng):
    model = nmode.CPTensor(None, [normal(rng, (size, 2), complex) for size in (6, 5, 4)])
    seen, variances = rng.random(model.shape) < 0.85, 0
    for mode, size in enumerate(model.shape):
        design = np.einsum("ir,jr->ijr", *(f for n, f in enumerate(model.factors) if n != mode))
        for known in (seen.take(i, mode) for i in range(size)):
            variances += np.linalg.norm(design[~known] @ np.linalg.pinv(design[known])) ** 2
    assert _leverage(model, seen, ~seen, 1e-6) == pytest.approx(variances / (~seen).sum())
