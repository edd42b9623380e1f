"""Facts by name, in models, files and plots."""

import numpy as np
import pytest

import nmode

DAYS = np.array(["2024-01-01", "2024-01-02"], "M8[D]")
LABELS = {"mode_names": ["who", "room", "day"], "mode_labels": [["ann", "bo", "cy"], [1, 0], DAYS]}
X = np.array([[[1, 0], [0, 0]], [[1, 0], [0, 1]], [[0, 0], [0, 1]]], bool)


def facts(on=np.asarray):
    return nmode.SparseTensor(on(np.argwhere(X).T), on(X[X]), X.shape, **LABELS)


def test_entries_by_label(on):
    for model in (
        facts(on),
        nmode.BooleanTucker(on(X), [on(np.eye(n)) for n in X.shape], **LABELS),
    ):
        found = model.entries([["cy", "ann", "bo"], [1, 1, 0], DAYS[[1, 1, 0]]])
        assert on.numpy(found).tolist() == [True, False, True]  # integers are positions
        found = model.entries({"day": "2024-01-02", "room": 0, "who": ["ann", "bo"]})
        assert on.numpy(found).tolist() == [False, True]  # but labels in a dict
        assert on.numpy(model.entries(["ann", 0, 0])).tolist() is True


@pytest.mark.parametrize(
    ("coords", "message"),
    [
        (["di", 0, 0], "'who' has the label 'di'"),
        ({"who": "ann"}, "keys"),
        ([["ann", "bo"], [0, 0, 0], 0], "one length"),
    ],
)
def test_bad_labels_are_named(coords, message):
    with pytest.raises(ValueError, match=message):
        facts().entries(coords)


def test_predict_by_label(on):
    model = nmode.saboteur(facts(), 3, mode="who").to(on(X))
    ann, _, cy = on.numpy(model.labels).tolist()
    assert on.numpy(model.predict(["cy", "ann"])).tolist() == [cy, ann] != [ann, cy]
    assert on.numpy(model.predict("cy")).tolist() == cy
    labels = {"mode_names": ["day", "room", "who"], "mode_labels": [DAYS[1:], [0], ["di"]]}
    new = nmode.SparseTensor(on([[0], [0], [0]]), on(np.ones(1, bool)), (1, 1, 1), **labels)
    assert X[on.numpy(model.predict(new))[0], 1, 1]


def test_a_tucker_model_with_holes_is_saved_whole(tmp_path):
    model = nmode.boolean_tucker(facts(), 2, mask=np.arange(12).reshape(X.shape) != 1)
    nmode.save(tmp_path / "model.npz", model)
    loaded = nmode.load(tmp_path / "model.npz")
    assert (loaded.info, loaded.info.missing) == (model.info, 1)
    np.testing.assert_array_equal(loaded.core, model.core)
    assert nmode.factor_table(loaded, "who").sum().tolist() == [2, 2]


def test_the_plot_marks_each_one_of_the_core(on):
    pyplot = pytest.importorskip("matplotlib.pyplot")
    core = np.array([[[1, 0], [1, 0]], [[0, 0], [1, 1]]], bool)
    factors = [np.array([[1, 0], [1, 0], [0, 1]], bool), np.eye(2) > 0, np.eye(2) > 0]
    model = nmode.BooleanTucker(on(core), [*map(on, factors)], **LABELS)
    first, second = nmode.plot.groups(model, "day")
    assert first.collections[0].get_offsets().tolist() == [[0, 0], [1, 0], [1, 1]]
    assert [tick.get_text() for tick in first.get_yticklabels()] == ["0: ann, bo (2)", "1: cy (1)"]
    assert [tick.get_text() for tick in second.get_xticklabels()] == ["1: 0 (1)"]
    assert second.get_title() == "1: 2024-01-02 (1)"
    assert len(nmode.plot.factors(model, 0)) == 1
    pyplot.close("all")
