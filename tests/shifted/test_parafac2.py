import numpy as np
import pytest

import nmode
from benchmarks.slices import chromatograms, planted_slices
from nmode.constraints import (
    Known,
    Monotone,
    NonNegative,
    Orthogonal,
    Simplex,
    Smooth,
    Sparse,
    Unimodal,
)


def error(slices, model, masks=None):
    a, b, c = (model := model.to("numpy")).factors
    parts = [
        (x[seen], (x - b[i] @ np.diag(model.weights * a[i]) @ c.T)[seen])
        for i, x in enumerate(slices)
        for seen in [~np.isnan(x) if masks is None else masks[i]]
    ]
    data, residual = map(np.concatenate, zip(*parts, strict=True))
    return np.linalg.norm(residual) / np.linalg.norm(data)


def match(model, factors, skip=1):
    truth = nmode.Parafac2Tensor(None, factors)
    return nmode.factor_match(model.to("numpy"), truth, skip=skip, weights=False).score


def spread(model):
    """How far the profiles' cross products differ between slices."""
    return np.ptp([b.T @ b for b in model.to("numpy").factors[1]], axis=0).max()


@pytest.mark.parametrize(("count", "rows"), [(6, (3, 12)), (5, (40, 150)), (40, (4, 6))])
def test_an_exact_model_is_found(on_native, count, rows):
    on = on_native
    slices, factors = planted_slices(count, rows, 6, 3, noise=0)
    model = nmode.parafac2([*map(on, slices)], 3)
    assert model.info.converged
    assert max(model.info.error, error(slices, model)) < 1e-7
    assert match(model, factors, skip=()) > 1 - 1e-6
    a, b, c = model.factors
    assert [tuple(part.shape) for part in b] == [(len(x), 3) for x in slices]
    for factor in (a, c, *b):
        np.testing.assert_allclose(np.linalg.norm(on.numpy(factor), axis=0), 1)
    assert spread(model) < 1e-10
    assert np.all(np.diff(on.numpy(model.weights)) <= 0)
    on.assert_close(model.transform([*map(on, slices[:3])]), on.numpy(a)[:3], 1e-5)


@pytest.mark.parametrize("awkward", [False, True])
@pytest.mark.filterwarnings("ignore::nmode.ConvergenceWarning")
def test_every_backend_takes_the_same_steps(on, awkward):
    slices, _ = planted_slices(4, (5, 30), 5, 2, positive=True)
    slices[1][0, 0] = np.nan if awkward else 0
    options = {"nonnegative": awkward, "max_iter": 3}
    expected, model = (nmode.parafac2(x, 2, **options) for x in (slices, [*map(on, slices)]))
    on.assert_close(model.to_dense(), expected.to_dense(), 1e-6)
    if not awkward:
        on.assert_close(model.transform([on(slices[2])]), expected.transform(slices[2:3]), 1e-5)


def test_single_precision_in_tiny_units(on_native):
    slices, _ = planted_slices(8, (10, 30), 9, 3)
    expected = nmode.parafac2(slices, 3)
    single = nmode.parafac2([on_native(x * 1e-20, np.float32) for x in slices], 3)
    assert single.dtype == on_native.xp.float32
    assert single.info.error == pytest.approx(expected.info.error, rel=1e-4)
    on_native.assert_close(single.factors[2], expected.factors[2], 1e-2)


@pytest.mark.parametrize("seed", range(10))
def test_shifted_chromatograms_give_amounts_and_spectra(seed):
    slices, factors = chromatograms(seed=100 + seed, jitter=0.5 * (seed % 2))
    model = nmode.parafac2(slices, 3)
    assert match(model, factors) > 0.99
    assert model.info.error == pytest.approx(error(slices, model), rel=1e-9)
    a, b, c = model.factors
    assert min(a.min(), c.sum(axis=0).min(), min(part.sum(axis=0).min() for part in b)) > 0


def test_peaks_that_do_not_overlap_get_positive_amounts(rng):
    c, amounts = rng.random((12, 2)), rng.uniform(0.2, 1, (15, 2))
    peaks = [np.exp(-((np.arange(30)[:, None] - [8 + s, 20 + s]) ** 2) / 4) for s in range(-7, 8)]
    slices = [
        b * a @ c.T + rng.normal(0, 0.01, (30, 12)) for a, b in zip(amounts, peaks, strict=True)
    ]
    assert nmode.parafac2(slices, 2).factors[0].min() > 0


@pytest.mark.parametrize("seed", range(3))
def test_amounts_of_mixed_signs_are_found(seed):
    _, (a, b, c) = planted_slices(12, (8, 12), 10, 3, seed=seed)
    a = a * np.random.default_rng(seed).choice([-1, 1], a.shape)
    slices = [b_i * a_i @ c.T for a_i, b_i in zip(a, b, strict=True)]
    model = nmode.parafac2(slices, 3)
    assert model.info.error < 1e-7
    np.testing.assert_allclose(model.transform(slices), model.factors[0], atol=1e-6)


def test_the_error_is_no_more_than_tensorlys():
    decomposition = pytest.importorskip("tensorly.decomposition")
    slices, _ = chromatograms(8, 30, 15, jitter=0.5)
    _, errors = decomposition.parafac2(slices, 3, random_state=0, return_errors=True)
    assert nmode.parafac2(slices, 3).info.error <= errors[-1] * (1 + 1e-7)


def test_holes_are_predicted(on_native, rng):
    on = on_native
    clean, factors = chromatograms(8, 30, 15, noise=0)
    masks = [rng.random(x.shape) > 0.3 for x in clean]
    noisy = [
        np.where(m, x + rng.normal(0, 0.002, x.shape), np.nan)
        for x, m in zip(clean, masks, strict=True)
    ]
    model = nmode.parafac2([*map(on, noisy)], 3)
    assert model.info.missing == sum((~m).sum() for m in masks)
    assert model.info.error == pytest.approx(error(noisy, model), rel=1e-8)
    assert error(clean, model, [~m for m in masks]) < 2 * model.info.error < 0.03
    assert match(model, factors) > 0.99
    assert spread(model) < 1e-10
    new = model.transform([on(np.nan_to_num(x, nan=7)) for x in noisy], mask=[*map(on, masks)])
    on.assert_close(new, on.numpy(model.factors[0]), 1e-2)


def test_arrays_padding_and_sparse_slices_give_the_same_model(on_native):
    sparse = pytest.importorskip("scipy.sparse")
    slices = [x * (x > 0) for x in planted_slices(5, (30, 70), 5, 2, positive=True)[0]]
    expected, padded = nmode.parafac2(slices, 2), np.full((5, 75, 5), np.nan)
    for i, x in enumerate(slices):
        padded[i, : len(x)] = x
    zeros = np.nan_to_num(padded)
    whole = nmode.SparseTensor(
        on_native(np.nonzero(zeros)), on_native(zeros[zeros != 0]), zeros.shape
    )
    for given in (
        on_native(padded),
        np.ma.masked_invalid(padded),
        whole,
        [*map(sparse.csr_array, slices)],
    ):
        model = nmode.parafac2(given, 2).to("numpy")
        assert model.info.error == pytest.approx(expected.info.error, rel=1e-6)
        np.testing.assert_allclose(model[1][: len(slices[1])], expected[1], atol=1e-3)
        assert model.info.route == "race, roots"


def test_nonnegative_in_all_modes(on_native):
    on = on_native
    slices, factors = chromatograms(6, 30, 12, noise=0.1)
    model = nmode.parafac2([*map(on, slices)], 3, nonnegative=True)
    assert model.info.converged
    assert min(on.numpy(part).min() for part in model.stacked) >= 0
    assert spread(model) < 1e-4
    assert model.info.error == pytest.approx(error(slices, model))
    assert model.info.error < error(slices, nmode.Parafac2Tensor(None, factors))
    on.assert_close(model.transform([*map(on, slices)]), on.numpy(model.factors[0]), 5e-3)


def has_one_peak(factor):
    signs = [np.sign(steps[steps != 0]) for steps in np.diff(factor, axis=0).T]
    return all(np.all(np.diff(each) <= 0) for each in signs)


def roughness(model):
    return sum(np.sum(np.diff(b, 2, axis=0) ** 2) for b in model.factors[1])


SLICES, FACTORS = chromatograms(5, 20, 8, rank=2, noise=0.1)
PURE = np.column_stack([FACTORS[2][:, 1], np.full(8, np.nan)])
CONSTRAINED = {
    "unimodal": (
        {1: [Unimodal(), NonNegative()], 0: NonNegative(), 2: NonNegative()},
        lambda m: all(map(has_one_peak, m.factors[1])),
    ),
    "smooth": (
        {1: Smooth(0.3)},
        lambda m: roughness(m) < roughness(nmode.parafac2(SLICES, 2)) / 1.1,
    ),
    "sparse": ({1: Sparse(0.05)}, lambda m: np.mean(m.stacked[1] == 0) > 0.3),
    "sums": ({1: Simplex()}, lambda m: np.allclose([b.sum(0) for b in m.factors[1]], 1)),
    "orthogonal": (
        {1: Orthogonal()},
        lambda m: np.allclose([b.T @ b for b in m.factors[1]], np.eye(2), atol=1e-4),
    ),
    "rising": ({0: Monotone()}, lambda m: np.diff(m.factors[0], axis=0).min() >= 0),
    "known": ({2: Known(PURE)}, lambda m: np.array_equal(m.factors[2][:, 0], PURE[:, 0])),
}


@pytest.mark.filterwarnings("ignore::nmode.DegeneracyWarning")
@pytest.mark.parametrize("name", CONSTRAINED)
def test_constraints_on_each_mode(name):
    constraints, is_met = CONSTRAINED[name]
    model = nmode.parafac2(SLICES, 2, constraints=constraints)
    assert is_met(model)
    assert model.info.error == pytest.approx(error(SLICES, model))
    assert model.info.error < (0.45 if name == "rising" else 0.17)
    if name != "rising":
        np.testing.assert_allclose(model.transform(SLICES), model.factors[0], atol=0.02)


def test_shares_that_sum_to_one():
    a, b, c = FACTORS
    shares = a / a.sum(axis=1, keepdims=True)
    slices = [b_i * a_i @ c.T for a_i, b_i in zip(shares, b, strict=True)]
    model = nmode.parafac2(slices, 2, constraints={0: Simplex(rows=True)}, tol=1e-3)
    for found in (model.factors[0], model.transform(slices)):
        np.testing.assert_allclose(np.sort(found), np.sort(shares), atol=1e-3)


def test_frames_keep_their_labels(tmp_path):
    pd = pytest.importorskip("pandas")
    masses = pd.Index([*"abcdefgh"], name="mass")
    frames = {
        f"run {i}": pd.DataFrame(x, pd.Index(np.arange(len(x)) / 2 + i, name="time"), masses)
        for i, x in enumerate(SLICES)
    }
    frames["run 3"] = frames["run 3"].iloc[:, ::-1]
    model = nmode.parafac2(frames, 2, nonnegative=["mass"])
    assert model.info.error == pytest.approx(error(SLICES, model))
    table = nmode.factor_table(model, "time")
    assert table.loc["run 2"].index.equals(frames["run 2"].index)
    np.testing.assert_array_equal(table.loc["run 2"], model.factors[1][2])
    assert list(nmode.factor_table(model, 0).index) == list(frames)
    nmode.save(tmp_path / "model", model)
    new = nmode.load(tmp_path / "model").transform([frames["run 3"]])
    np.testing.assert_allclose(new, model.factors[0][3:4], rtol=1e-3)


def test_starts_sweeps_and_callbacks():
    model, seen = nmode.parafac2(SLICES, 2), []
    again = nmode.parafac2(SLICES, 2, init=model, max_iter=0)
    assert again.info.error == pytest.approx(model.info.error)
    several = nmode.parafac2(SLICES, 2, init="random", starts=3, nonnegative=True)
    assert (several.info.starts, several.info.converged) == (3, True)
    stopped = nmode.parafac2(
        SLICES, 2, starts=1, callback=lambda m: seen.append(m) or len(seen) > 2
    )
    assert (stopped.info.iterations, stopped.info.converged) == (3, False)
    assert seen[1].info.error == pytest.approx(error(SLICES, seen[1]))
    with pytest.warns(nmode.ConvergenceWarning):
        assert not nmode.parafac2(SLICES, 2, max_iter=1).info.converged
    assert np.all(np.diff(nmode.parafac2(SLICES, 2, tol=0, max_iter=9).info.history) <= 1e-12)


def test_a_runaway_meets_ridges_that_at_least_triple():
    # This tensor has rank 3, and is a limit of models of rank 2 whose weights grow without bound.
    rng, ridges = np.random.default_rng(2), []
    a, b, c, d, e, f = rng.standard_normal((6, 6))
    x = np.einsum("ri,rj,rk->ijk", [d, a, a], [b, e, b], [c, c, f])
    noise = 0.01 * rng.standard_normal(x.shape)
    with pytest.warns(nmode.DegeneracyWarning):
        model = nmode.parafac2(x + noise, 2, callback=lambda m: ridges.append(m.info.ridge))
    steps = np.unique(ridges)[1:]
    assert len(steps) > 2
    assert np.all(steps[1:] >= 3 * steps[:-1])
    assert model.weights.max() <= 9 * np.linalg.norm(x + noise)
    assert error(x + noise, model) < np.linalg.norm(noise) / np.linalg.norm(x + noise)


@pytest.mark.parametrize("options", [{}, {"nonnegative": True}])
def test_degenerate_data(options):
    assert nmode.parafac2(np.zeros((3, 4, 5)), 2, **options).info.error == 0
    assert nmode.parafac2(np.ones((3, 4, 5)), 1, **options).info.error < 1e-7
    assert nmode.parafac2(np.ones((1, 2, 2)), 2, **options).info.error < 1e-6
    model = nmode.parafac2([*SLICES, SLICES[0] * 0], 2, **options)
    assert np.abs(model[5]).max() < 1e-6


@pytest.mark.parametrize(
    ("slices", "message"),
    [
        ({"long": np.ones((5, 3)), "short": np.ones((1, 3))}, r"slices\['short'\] has 1 rows"),
        ([np.ones((3, 3)), np.array([[1, 1, 1], [np.nan] * 3])], r"slices\[1\] has 1 rows with"),
        ([np.ones((3, 3)), np.ones((3, 4))], "not in columns"),
        ([np.ones((3, 3)), np.full((3, 3), np.inf)], r"slices\[1\].*infinite"),
        ([np.ones((3, 1))], "number of columns"),
        ([np.ones((3, 3), complex)], "real"),
        (np.ones((3, 3)), "order 3"),
        ([], "at least one"),
    ],
)
def test_bad_slices_are_named(slices, message):
    with pytest.raises((TypeError, ValueError), match=message):
        nmode.parafac2(slices, 2)


def test_a_gradient_is_refused(on_torch):
    with pytest.raises(ValueError, match="parafac2 has no gradient"):
        nmode.parafac2([on_torch(x).requires_grad_() for x in SLICES], 2)


def test_the_rank_is_chosen_by_held_out_entries():
    slices, _ = planted_slices(6, (8, 20), 9, 2)
    study = nmode.select_rank(slices, range(1, 4), fit=nmode.parafac2, folds=1)
    assert study.best == 2
    assert study.model.info.error == pytest.approx(error(slices, study.model))


def test_each_slice_is_a_curve_in_the_plot():
    figure = pytest.importorskip("matplotlib.figure").Figure()
    model = nmode.parafac2(SLICES, 2)
    axes = nmode.plot.factors(model, 1, ordered=1, axes=figure.subplots(2))
    places, values = axes[1].lines[-1].get_data()
    assert places.max() == max(map(len, SLICES)) - 1
    assert np.isnan(values).sum() == len(SLICES) - 1
    np.testing.assert_array_equal(values[: len(SLICES[0])], model.factors[1][0][:, 1])


def test_a_column_that_is_never_observed_is_named():
    with pytest.warns(UserWarning, match="slice 3 of mode 2"):
        model = nmode.parafac2(SLICES, 2, mask=np.arange(8) != 3)
    assert np.abs(model.factors[2][3]).max() < 1e-9


def test_the_bikes_example():
    pytest.importorskip("matcouply")
    from examples import bikes

    model, peaks = bikes.main(bikes.load())
    assert model.info.converged
    assert model.info.error < 0.56734  # MatCoupLy's
    assert min(peaks) <= 9 < 15 <= max(peaks)  # to work, and home again


@pytest.mark.parametrize(
    ("options", "of_a", "of_c"),
    [
        ({}, [-1, 1, 1], [1, -1, 1]),
        ({"starts": 2}, 1, [1, -1, 1]),
        ({"nonnegative": [0]}, 1, [-1, -1, 1]),
        ({"nonnegative": [2]}, [-1, -1, 1], 1),
    ],
)
def test_a_warm_start_keeps_its_order_and_signs(on_native, options, of_a, of_c):
    on = on_native
    slices, (a, b, c) = planted_slices(6, (4, 30), 5, 3, noise=0, positive=True)
    for order in ([0, 1, 2], [2, 0, 1]):
        start = [
            (a * of_a)[:, order],
            [(x * of_a * of_c)[:, order] for x in b],
            (c * of_c)[:, order],
        ]
        init = nmode.Parafac2Tensor(None, start)
        model = nmode.parafac2([*map(on, slices)], 3, init=init, max_iter=20, **options)
        for new, old in zip(model.to("numpy").stacked, init.stacked, strict=True):
            cosines = np.vecdot(new.T, old.T) / np.linalg.norm([new, old], axis=1).prod(axis=0)
            assert cosines.min() > 0.9


def test_a_mask_of_no_slice_and_a_lazy_collection_are_refused():
    slices = dict(zip("ab", planted_slices(2, (4, 6), 3, 2)[0], strict=True))
    with pytest.raises(ValueError, match="mask has the key 'B'"):
        nmode.parafac2(slices, 2, mask={"B": slices["b"] > 0})
    with pytest.raises(TypeError, match="a list or a dict of matrices"):
        nmode.parafac2(slices.items(), 2)


@pytest.mark.parametrize(("fit", "rows"), [(nmode.parafac2, False), (nmode.cp_als, True)])
def test_one_known_share_finds_its_component(fit, rows):
    _, (a, b, c) = planted_slices(8, (6, 6), 5, 3, noise=0)
    a = a / a.sum(axis=int(rows), keepdims=True)
    b = b if fit is nmode.parafac2 else [b[0]] * 8
    x = np.stack([b_i * a_i @ c.T for a_i, b_i in zip(a, b, strict=True)])
    for r in range(3):
        known = np.full(a.shape, np.nan)
        known[0, 0] = a[0, r]
        model = fit(x, 3, constraints={0: [Simplex(rows=rows), Known(known)]})
        np.testing.assert_allclose(model.factors[0][:, 0], a[:, r], atol=1e-4)


@pytest.mark.parametrize("seed", [1, 4, 5])
def test_a_trace_keeps_its_sign(seed):
    rng = np.random.default_rng(seed)
    a, c = rng.dirichlet([1] * 6, 3).T, rng.standard_normal((7, 3))
    h = np.eye(3) + 0.3 * rng.random((3, 3))
    slices = [np.linalg.qr(rng.standard_normal((9, 3)))[0] @ h * a_i @ c.T for a_i in a]
    assert error(slices, nmode.parafac2(slices, 3)) < 1e-7
