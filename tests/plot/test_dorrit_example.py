import pytest


def test_the_tutorial_finds_the_four_fluorophores(data_dir, tmp_path):
    pytest.importorskip("matplotlib").use("agg")
    dorrit = pytest.importorskip("examples.dorrit", exc_type=ModuleNotFoundError)

    outliers, study, halves, r2 = dorrit.main(data_dir / "dense/dorrit_raw.npz", tmp_path)
    pytest.importorskip("matplotlib.pyplot").close("all")
    assert outliers.tolist() == [1, 2, 4]  # among the four that Bro leaves out
    assert (study.best, min(halves.scores) > 0.95, min(r2) >= 0.9) == (4, True, True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["outliers.png", "spectra.png"]
