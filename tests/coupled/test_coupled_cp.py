import pickle

import numpy as np
import pytest

import nmode
from benchmarks.slices import tensor_and_matrix


def error(x, model):
    seen = ~np.isnan(x)
    return np.linalg.norm((x - model.to("numpy").to_dense())[seen]) / np.linalg.norm(x[seen])


def cp(*factors):
    return nmode.CPTensor(None, factors).to_dense()


def test_an_exact_model_of_three_inputs_is_found(on_native, rng):
    on = on_native
    a, b, c, d, e = (rng.standard_normal((size, 2)) for size in (7, 6, 5, 4, 3))
    tensors = [cp(a, b, c), cp(d, a * [1, -5]), cp(e, c, d)]
    models = nmode.coupled_cp([*map(on, tensors)], 2, modes=["abc", "da", "ecd"])
    assert models.info.converged
    assert max(*map(error, tensors, models), models.info.error) < 1e-10
    assert models[0].factors[0] is models[1].factors[1]
    assert min(on.numpy(model.weights).min() for model in models) > 0
    truth = nmode.CPTensor(None, [a, b, c, d, e])
    assert nmode.factor_match(models.to("numpy"), truth, weights=False).score > 1 - 1e-9
    new = models.transform([on(tensors[0][:3]), on(tensors[1][:, :3]), None], "a")
    on.assert_close(new, on.numpy(models[0].factors[0])[:3], 1e-7)


@pytest.mark.filterwarnings("ignore::nmode.ConvergenceWarning", "ignore::nmode.DegeneracyWarning")
def test_every_backend_takes_the_same_steps(on):
    (x, y), _ = tensor_and_matrix((8, 5, 4), 5, 2)
    x[0, 0, 0] = y[1] = np.nan
    options = {"nonnegative": [3], "max_iter": 2}
    expected, models = (nmode.coupled_cp(t, 2, **options) for t in ([x, y], [on(x), on(y)]))
    on.assert_close(models[1].to_dense(), expected[1].to_dense(), 1e-6)
    on.assert_close(models.transform([on(x), None]), expected.transform([x, None]), 1e-6)


def test_units_do_not_matter_and_importance_does(on_native):
    on = on_native
    (x, y), _ = tensor_and_matrix((12, 40, 40), 5, 2, noise=0.3)
    plain = nmode.coupled_cp([x, y], 2)
    scaled = nmode.coupled_cp([on(x * 1e-15, np.float32), on(y * 1e15, np.float32)], 2)
    assert scaled[0].dtype == on.xp.float32
    on.assert_close(scaled[0].factors[0], plain[0].factors[0], 2e-2)
    on.assert_close(scaled[1].weights, plain[1].weights * 1e15, 2e-2)
    for tensor, model in zip((x, y), plain, strict=True):
        assert model.info.error == pytest.approx(error(tensor, model), rel=1e-9)
    tilted = nmode.coupled_cp([x, y], 2, importance=[1, 20])
    assert tilted[1].info.error < plain[1].info.error
    assert tilted[0].info.error > plain[0].info.error


def test_the_error_is_no_more_than_tensorlys():
    peer = pytest.importorskip("tensorly.decomposition._cmtf_als")
    (x, y), _ = tensor_and_matrix((15, 12, 10), 8, 3)
    *_, errors = peer.coupled_matrix_tensor_3d_factorization(x, y, 3)
    assert 2 * nmode.coupled_cp([x, y], 3).info.error ** 2 <= errors[-1]


@pytest.mark.parametrize("seed", range(4))
def test_a_component_may_be_absent_from_one_input(seed):
    rng = np.random.default_rng(seed)
    a, b, c, d = (rng.standard_normal((size, 3)) for size in (30, 12, 10, 15))
    tensors = [cp(a * [1, 1, 0], b, c), cp(a * [1, 0, 1], d)]
    models = nmode.coupled_cp([x + rng.normal(0, 0.03, x.shape) for x in tensors], 3)
    assert max(map(error, tensors, models)) < 0.02
    absent = [np.flatnonzero(model.weights < 0.05 * model.weights.max()) for model in models]
    assert [len(each) for each in absent] == [1, 1]
    assert absent[0] != absent[1]


@pytest.mark.parametrize("seed", range(3))
def test_a_weak_component_is_found(seed):
    a, b, c, d = np.random.default_rng(seed).standard_normal((4, 14, 3))
    models = nmode.coupled_cp([cp(a * [1, 0.3, 0.02], b, c), cp(a * [1, 1, 0.02], d)], 3)
    assert models.info.error < 1e-9


def test_holes_and_sparse_inputs(on_native, rng):
    on, ((x, y), _) = on_native, tensor_and_matrix((15, 12, 10), 8, 2, noise=0.02)
    seen = rng.random(x.shape) < 0.4
    stored = nmode.SparseTensor(on(np.nonzero(seen)), on(x[seen]), x.shape, fill_value=np.nan)
    matrix = nmode.SparseTensor(on(np.nonzero(y)), on(y.ravel()), y.shape)
    masked = nmode.coupled_cp([on(x), on(y)], 2, mask=[on(seen), None])
    assert masked[0].info.missing == (~seen).sum()
    assert error(np.where(seen, np.nan, x), masked[0]) < 0.03
    assert masked[0].info.error == pytest.approx(error(np.where(seen, x, np.nan), masked[0]))
    sparse = nmode.coupled_cp([stored, matrix], 2)
    assert sparse.info.error == pytest.approx(masked.info.error, rel=1e-3)


def test_nonnegative(on_native, rng):
    on = on_native
    a, b, c, d = (rng.random((size, 2)) ** 3 for size in (9, 8, 7, 6))
    tensors = [x + rng.normal(0, 0.01, x.shape) for x in (cp(a, b, c), cp(a, d))]
    models = nmode.coupled_cp([*map(on, tensors)], 2, nonnegative=True)
    assert min(on.numpy(part).min() for m in models for part in (m.weights, *m.factors)) >= 0
    assert max(map(error, (cp(a, b, c), cp(a, d)), models)) < 0.08


def test_labels_join_inputs_and_lacking_samples_are_predicted(tmp_path):
    pd, xr = pytest.importorskip("pandas"), pytest.importorskip("xarray")
    (x, y), _ = tensor_and_matrix((20, 8, 7), 9, 2, noise=0.02)
    names = np.array([f"s{i}" for i in range(20)])
    tensor = xr.DataArray(x, {"sample": names}, ("sample", "em", "ex"))[:17].transpose(
        "em", "sample", "ex"
    )
    frame = pd.DataFrame(y, pd.Index(names, name="sample"))[:3:-1]
    models = nmode.coupled_cp({"light": tensor, "assay": frame}, 2)
    order = [*range(17), 19, 18, 17]
    assert list(nmode.factor_table(models, "sample").index) == list(names[order])
    lacking = np.moveaxis(models[0][:, 17:], 1, 0), models[1][:4]
    for predicted, true in zip(lacking, (x[order[17:]], y[:4]), strict=True):
        assert np.linalg.norm(predicted - true) < 0.05 * np.linalg.norm(true)
    study = nmode.select_rank([tensor, frame], range(1, 4), fit=nmode.coupled_cp, folds=1)
    assert study.best == 2
    assert study.rows[1].held_out_error < 0.03
    axes = pytest.importorskip("matplotlib.figure").Figure().subplots(1, 4)
    assert [ax.get_xlabel() for ax in nmode.plot.factors(models, axes=axes)][:2] == ["em", "sample"]
    nmode.save(tmp_path / "models", models)
    for twin in (nmode.load(tmp_path / "models"), pickle.loads(pickle.dumps(models))):
        rows = twin.transform([tensor, frame.iloc[:, ::-1]], "sample")
        np.testing.assert_allclose(rows, models[1].factors[0], atol=1e-3)


def test_a_score_that_nothing_shows_is_not_wild(rng):
    a, b, c, d = (rng.random((size, 3)) + 0.2 for size in (40, 10, 9, 6))
    x, y = (
        t + rng.normal(0, 0.02, t.shape)
        for t in (cp(a, b - 0.7, c - 0.7), cp(a * [1, 1, 0], d - 0.7))
    )
    lacking = np.arange(40)[:, None, None] >= 30
    models = nmode.coupled_cp([np.where(lacking, np.nan, x), y], 3)
    by_mean = np.linalg.norm(x[30:] - x[:30].mean(axis=0))
    assert np.linalg.norm(x[30:] - models[0][30:]) < by_mean


def test_starts_sweeps_and_callbacks():
    tensors, seen = tensor_and_matrix((8, 7, 6), 5, 2)[0], []
    models = nmode.coupled_cp(tensors, 2)
    again = nmode.coupled_cp(tensors, 2, init=models, max_iter=0)
    assert again.info.error == pytest.approx(models.info.error)
    several = nmode.coupled_cp(tensors, 2, init="random", starts=3, ridge=0)
    assert several.info.error == pytest.approx(models.info.error, rel=1e-4)
    stopped = nmode.coupled_cp(
        tensors, 2, starts=1, callback=lambda m: seen.append(m) or len(seen) > 1
    )
    assert (stopped.info.iterations, stopped.info.converged) == (2, False)
    with pytest.warns(nmode.ConvergenceWarning):
        assert not nmode.coupled_cp(tensors, 2, max_iter=1).info.converged
    assert nmode.coupled_cp([tensors[0], tensors[1] * 0], 2)[1].weights.max() < 1e-9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"modes": ["ijk", "jl"]}, r"mode 'j' has 3 slices, but 4 in tensors\[1\]"),
        ({"modes": ["ijk", "lm"]}, "shares none"),
        ({"modes": ["ij", "il"]}, r"tensors\[0\] 3 distinct names"),
        ({"modes": "ijk"}, "one item for each of 2"),
        ({"importance": [1, 0]}, "positive"),
        ({"init": "best"}, "init must be"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        nmode.coupled_cp([np.ones((4, 3, 2)), np.ones((4, 5))], 1, **options)


def test_labels_that_cannot_be_joined_are_refused():
    pd = pytest.importorskip("pandas")
    first = pd.DataFrame(np.ones((3, 2)), [1, 2, 3])
    for index, message in [(["1", "2", "3"], "nothing couples"), ([1, 1, 2], "repeated")]:
        with pytest.raises(ValueError, match=message):
            nmode.coupled_cp([first, first.set_axis(index)], 1)


def test_models_go_through_a_checkpoint(tmp_path):
    torch = pytest.importorskip("torch")
    tensors = tensor_and_matrix((8, 7, 6), 5, 2)[0]
    models = nmode.coupled_cp([*map(torch.tensor, tensors)], 2, max_iter=0).detach()
    torch.save(models, tmp_path / "models.pt")
    loaded = torch.load(tmp_path / "models.pt")
    assert torch.equal(loaded[1].to_dense(), models[1].to_dense())
    assert (loaded.modes, loaded.nbytes) == (models.modes, 8 * 2 * (8 + 7 + 6 + 1 + 8 + 5 + 1))


def test_the_example(data_dir):
    pytest.importorskip("xarray")
    from examples import two_instruments

    models, held_out_error = two_instruments.main(data_dir / "dense/dorrit_raw.npz")
    assert held_out_error < 0.15
    assert sorted(models[1].factors[1].argmax(axis=0)) == [0, 1, 2, 3]  # one for each analyte


@pytest.mark.parametrize("options", [{}, {"starts": 3}, {"nonnegative": ["k"]}])
def test_a_warm_start_keeps_its_order_and_signs(on_native, rng, options):
    on = on_native
    a, b, c, d = (rng.standard_normal((size, 3)) for size in (9, 6, 5, 4))
    a, c = a * [1, 3, 2], np.abs(c)
    tensors = [on(cp(a, b, c)), on(cp(a, d))]
    rough = a + 0.1 * rng.standard_normal(a.shape)
    init = [nmode.CPTensor(None, own) for own in ([rough, b, c], [rough, d])]
    models = nmode.coupled_cp(tensors, 3, modes=["ijk", "il"], init=init, **options).to("numpy")
    for new, old in zip([*models[0].factors, models[1].factors[1]], [a, b, c, d], strict=True):
        np.testing.assert_allclose(new, old / np.linalg.norm(old, axis=0), atol=1e-5)
