import numpy as np
import pytest

import nmode
from tests.reference import low_rank

matplotlib = pytest.importorskip("matplotlib")
matplotlib.use("agg")
pyplot = pytest.importorskip("matplotlib.pyplot")
plot = pytest.importorskip("nmode.plot")

# Mathtext would refuse the first of these, and a legend would hide the second.
AWKWARD = [r"$\nonsense$", "_private", "a_b^c 5%"]
LABELS = {"mode_names": AWKWARD, "mode_labels": [AWKWARD] * 3}


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


def texts(axes):
    """All text that is drawn."""
    figure = np.ravel(axes)[0].figure
    figure.draw_without_rendering()
    return {text.get_text() for text in figure.findobj(matplotlib.text.Text) if text.get_visible()}


def test_factors_are_drawn_against_their_labels(on, rng):
    factors = [rng.random((3, 2)) for _ in range(4)]
    days = np.array(["2024-01-01", "2024-01-02", "2024-03-01"], "M8[D]")
    labels = [AWKWARD, [30.0, 10.0, 20.0], days, None]
    model = nmode.CPTensor(
        None, [on(f) for f in factors], mode_names=[*AWKWARD, "n"], mode_labels=labels
    )
    bars, curves, dated, plain = axes = plot.factors(model)
    assert [bar.get_height() for bar in bars.patches] == list(factors[0].T.flat)
    assert [tick.get_text() for tick in bars.get_xticklabels()] == AWKWARD
    expected = np.column_stack([[10, 20, 30], factors[1][[1, 2, 0], 1]])
    np.testing.assert_array_equal(curves.lines[-1].get_xydata(), expected)
    np.testing.assert_array_equal(dated.lines[-1].get_xdata(), days)
    assert [bar.get_height() for bar in plain.patches] == list(factors[3].T.flat)
    assert set(AWKWARD) <= texts(axes)


def test_complex_boolean_and_absent_factors():
    tucker = nmode.TuckerTensor(np.ones((2, 1), complex), [None, np.array([[1 + 2j], [3 + 4j]])])
    (ax,) = plot.factors(tucker, ordered=1)
    assert [line.get_ydata().tolist() for line in ax.lines[-2:]] == [[1, 3], [2, 4]]
    (ax,) = plot.factors(nmode.BooleanCP([[1, 0, 1]] * 3, **LABELS), "_private")
    assert ax.images[0].get_array().tolist() == [[True, False, True]]


def test_many_labels_are_thinned_out_and_stay_in_place():
    names = [f"sample {n}" for n in range(1000)]
    model = nmode.CPTensor(None, [np.ones((1000, 12))] * 2, mode_labels=[names, None])
    ticks = plot.factors(model, 0)[-1].get_xticklabels()
    assert 10 < len(ticks) <= 24
    assert all(tick.get_text() == names[int(tick.get_position()[0])] for tick in ticks)


def test_given_axes_are_used_and_no_figure_is_made(rng):
    model, settings = nmode.hooi(rng.random((3, 3, 3)), 2), dict(matplotlib.rcParams)
    axes = matplotlib.figure.Figure().subplots(2, 2)
    assert list(plot.factors(model, [0, -1], axes=axes[0])) == list(axes[0])
    assert plot.spectra(model, ax=axes[1, 0]) is axes[1, 0]
    assert plot.convergence(model, ax=axes[1, 1]) is axes[1, 1]
    assert all(ax.lines for ax in axes.flat)
    assert (pyplot.get_fignums(), dict(matplotlib.rcParams)) == ([], settings)


def test_spectra_are_those_of_the_unfoldings(on, rng):
    factors = [on(rng.random((3, 2))), None, on(rng.random((3, 2)))]
    model = nmode.TuckerTensor(on(rng.random((2, 3, 2))), factors, **LABELS)
    ax, x = plot.spectra(model), on.numpy(model.to_dense())
    for mode, line in enumerate(ax.lines):
        expected = np.linalg.svdvals(np.moveaxis(x, mode, 0).reshape(3, 9))
        np.testing.assert_allclose(line.get_ydata(), expected[: model.ranks[mode]])
    assert set(AWKWARD) <= texts(ax)


def test_convergence(on, rng):
    model = nmode.cp_als(on(rng.random((2, 4, 4, 4))), 2, batch_dims=1, tol=0, max_iter=5)
    drawn = [line.get_ydata() for line in plot.convergence(model).lines]
    np.testing.assert_array_equal(drawn, np.transpose(model.info.history))
    assert "sweep" in texts(plot.convergence(nmode.cp_als(on(np.zeros((2, 2, 2))), 1)))


def test_rank_choice(rng):
    selection = nmode.select_rank(low_rank(rng, (6, 6, 6), 2, 0.05), [1, 2, 3], starts=1, folds=2)
    errors, trust = plot.rank_choice(selection)
    rows = selection.rows
    assert errors.lines[0].get_xydata().tolist() == [[r.rank, r.error] for r in rows]
    assert list(errors.lines[1].get_ydata()) == [r.held_out_error for r in rows]
    assert list(trust.lines[1].get_ydata()) == [max(r.core_consistency, 0) for r in rows]
    assert errors.patches[0].get_center()[0] == pytest.approx(2)


def test_residuals_name_the_outlier(on):
    model = nmode.CPTensor(None, [on([1.0, 2.0, 2.0])] * 3, **LABELS)
    x = on.numpy(model.to_dense()) + np.array([5.0, 0, 0])[:, None]
    ax = plot.residuals(on(x), model, "_private")
    points = [[1 / 9, 5], [4 / 9, 0], [4 / 9, 0]]
    np.testing.assert_allclose(ax.collections[0].get_offsets(), points, atol=1e-12)
    assert ax.texts[0].get_text() == AWKWARD[0]
    assert {AWKWARD[0], "_private"} <= texts(ax)


@pytest.mark.parametrize("sparse", [False, True])
def test_clusters_show_reordered_slices(on, sparse):
    factors = [[[1, 0], [0, 1], [1, 0]], [[0, 1], [0, 0], [1, 0]], [[0, 1], [1, 0], [1, 0]]]
    model = nmode.BooleanClustering([on(f, bool) for f in factors], 0, **LABELS)
    x = on.numpy(model.to_dense()).copy()
    x[2, 0, 0] = True
    data = nmode.SparseTensor(np.nonzero(x), on(x[x]), x.shape) if sparse else on(x)
    first, _ = axes = plot.clusters(data, model)
    assert first.images[0].get_array().tolist() == [[1, 1, 0], [0, 0, 0.5]]
    assert [tick.get_text() for tick in first.get_yticklabels()] == [AWKWARD[2], AWKWARD[0]]
    assert (first.patches[0].get_height(), first.patches[0].get_width()) == (1, 2)
    assert {*AWKWARD, "cluster 1: 1 slice\n_private"} <= texts(axes)


def test_clusters_of_a_large_sparse_tensor_are_never_dense():
    n = np.arange(10**5)
    x = nmode.SparseTensor([n, n, 0 * n], np.ones(len(n), bool), (len(n), len(n), 1))
    (ax,) = plot.clusters(x, nmode.BooleanCP([n < 500, n < 500, [True]]))
    np.testing.assert_allclose(ax.images[0].get_array(), np.eye(200) / 500)


def test_components_that_would_hide_each_other_get_rows(rng):
    hours = np.sin(np.arange(1000)[:, None] / [3, 4, 5])
    model = nmode.CPTensor(None, [rng.random((200, 3)), hours])
    shares = nmode.explained_variance(model.to_dense(), model).components
    grid = plot.factors(model, x=model.to_dense()).reshape(3, 2)
    for r, (samples, time) in enumerate(grid):
        dots = samples.collections[0].get_offsets()
        np.testing.assert_array_equal(dots[:, 1], model.factors[0][:, r])
        np.testing.assert_array_equal(time.lines[-1].get_ydata(), hours[:, r])
        assert samples.get_ylabel() == f"{r}\n{shares[r]:.1%}"
    assert len(plot.factors(model, separate=False)) == 2


def test_dilutions_bands_and_classes(rng):
    x = low_rank(rng, (6, 5, 4), 1, 0.1)
    labels = [[101, 105, 107, 108, 120, 300], [0, 0.01, 0.1, 1, 10], [1.0, 3.0, 10.0, 100.0]]
    model = nmode.CPTensor(
        None, nmode.cp_als(x, 1).factors, mode_names=["sample", "dose", "t"], mode_labels=labels
    )
    bands = nmode.bootstrap(x, model, draws=5)
    samples, dose, time = axes = plot.factors(model, bands=bands, classes=[*"abaab", "_c"])
    colors = [bar.get_facecolor() for bar in samples.patches]
    assert colors[0] == colors[2] != colors[1] == colors[4]
    assert {"a", "b", "_c", "300"} <= texts(axes)
    assert (dose.get_xscale(), time.get_xscale()) == ("symlog", "log")
    drawn = dose.collections[0].get_paths()[0].vertices[:, 1]
    assert set(drawn) == {*bands.low[1][:, 0], *bands.high[1][:, 0]}


def test_the_ellipse_of_scores_holds_its_share_and_limits_are_drawn(rng):
    rows = rng.standard_normal((2000, 2)) @ [[1, 0.5], [0, 2]] + 3
    model = nmode.CPTensor(None, [rows, np.eye(2)])
    ellipse = plot.scores(model, (1, 0), level=0.9).lines[0].get_path()
    assert ellipse.contains_points(rows[:, ::-1]).mean() == pytest.approx(0.9, abs=0.02)
    x = rows + 0.1 * rng.standard_normal(rows.shape)
    found, (upright, level) = nmode.slice_diagnostics(x, model), plot.residuals(x, model).lines
    assert upright.get_xdata()[0] == found.leverage_limit
    assert level.get_ydata()[0] == found.residual_limit


def test_many_clusters_fit_a_page_and_holes_are_no_ones():
    model = nmode.BooleanClustering([np.eye(13, dtype=bool)] * 3)
    x = np.where(model.to_dense(), 1, np.nan)
    axes = plot.clusters(x, model)
    assert (axes[12].get_xlabel(), axes[0].figure.get_figheight() < 8) == ("1 × 1 of 1 × 1", True)
    assert plot.clusters(x, model, 5)[0].get_title() == "cluster 5: 1 slice"


CP = nmode.CPTensor(None, [np.ones(2)] * 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: plot.factors(np.ones((2, 2))), "model must be a CPTensor"),
        (lambda: plot.factors(CP, "day"), "mode must be"),
        (lambda: plot.factors(CP, axes=[None] * 3), "axes must be 3"),
        (lambda: plot.factors(nmode.CPTensor(None, [np.ones((2, 2, 1))] * 2)), "batch axes"),
        (lambda: plot.factors(CP, classes="abc"), "labels of a mode must be a list"),
        (lambda: plot.factors(CP, classes=[1, 2, 3]), "each of the 2 slices"),
        (lambda: plot.factors(CP, bands=(0, 1)), "from bootstrap"),
        (lambda: plot.scores(CP), "components has 1"),
        (lambda: plot.spectra(CP), "must be a TuckerTensor"),
        (lambda: plot.convergence(CP), "no info.history"),
        (lambda: plot.rank_choice(CP), "select_rank"),
        (lambda: plot.clusters(np.ones((2, 2, 2)), nmode.BooleanCP([[1]] * 3)), "model's shape"),
        (lambda: plot.clusters([[[2]]], nmode.BooleanCP([[1]] * 3)), "threshold"),
    ],
)
def test_bad_arguments_leave_no_figure_behind(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
    assert not pyplot.get_fignums()
